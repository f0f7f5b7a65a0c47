"""Engines turn texts into ids. The reference defines the right ones; a probe admits the others."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, product
from typing import Any, TypeVar

import numpy as np
import orjson
from numpy.typing import NDArray

from tokassets.base.errors import TokassetsError
from tokassets.tokenizers.engines.digits import cut_at_digits, without_digits_step
from tokassets.tokenizers.engines.normalizing import after_normalizing, steps_in
from tokassets.tokenizers.engines.words import by_words
from tokassets.tokenizers.frozen import Frozen, vocabulary

T = TypeVar("T")
Ids = NDArray[np.uint32]
Lengths = NDArray[np.int64]
Encode = Callable[[list[str]], tuple[Ids, Lengths]]

REFERENCE = "reference"
PROBE_VERSION = 4  # raise it when the probe changes, or an engine that is written here
PARTS = 8

_SENTENCES = (
    "",
    "Hello, world! It's a test; they'RE sure we'll DON'T I'm he'd you'Ve it’s 'ſ 'K.",
    "a  12 b",
    "1 12 123 1234 12345 1,234,567.890 3.14e-10 ٣٤٥٦ １２３４ ½ Ⅷ x² 2020-01-01",
    "def f(x):\n\tif x:\r\n        return {'a': [1, 2]}  # note\n\n\n    pass\n",
    "camelCase HTTPServer snake_case ÉCOLE İstanbul straße ǅungla ΟΔΟΣ",
    "e\u0301 é A\u030a \u212b ﬁ ｆｕｌｌ ㍿ \u1112\u1161\u11ab 한 a\u0301\u0323 \u0958",
    "汉字，标点。ひらがなカタカナ ไทยภาษา हिन्दी العربية עברית Привет",
    "👩‍👩‍👧‍👦 🇫🇷 👍🏽 ❤️ \U0001fae8",
    "\ufeffmark\u200b\u200d\u00ad\u2028\u2029\u0085\u00a0\u3000\u180e\ufffd end",
    "\x00\x01\x0b\x0c\x1c\x1f\x7f",
    "▁a ▁▁b Ġc ##d <0x41> </w>",
    "https://example.org/a/b?c=d&e=f#g ...!!!??? ---\n/// */\n/",
)
_ATOMS = (" ", "  ", "\n", "\r\n", "\t", "\u00a0", "a", "The", "12", ".", "'s", "/", "中", "é")
_RUN_LENGTHS = (2, 3, 5, 8, 15, 16, 17, 31, 33, 64, 101, 257, 1025)
# Every script and symbol is swept; blocks whose members all behave alike are sampled.
_SWEEP = (
    (0, 0x3400, 1),
    (0x3400, 0xA000, 16),
    (0xA000, 0xAC00, 1),
    (0xAC00, 0xD7A0, 16),
    (0xD7A0, 0xD800, 1),
    (0xE000, 0xF900, 64),
    (0xF900, 0x17000, 1),
    (0x17000, 0x187F0, 16),
    (0x187F0, 0x20000, 1),
    (0x20000, 0x34000, 16),
    (0x34000, 0x110000, 1021),
    (0xE0000, 0xE0200, 1),
)
_POINTS_PER_TEXT = 32
_VOCABULARY_SAMPLE = 8192


class EngineError(Exception):
    """An engine could not load a tokenizer or encode a text."""


@dataclass(frozen=True)
class Engine:
    """An engine.

    `load` gives a thread-safe function from texts to their joined ids and their lengths.
    """

    package: str  # a new version of it is probed anew
    load: Callable[[Frozen], Encode]
    batch_characters: int  # bounds the memory of one call


def _load_reference(frozen: Frozen) -> Encode:
    tokenizer = vocabulary(frozen)

    def encode(texts: list[str]) -> tuple[Ids, Lengths]:
        rows = [row.ids for row in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return np.fromiter(chain.from_iterable(rows), np.uint32, int(lengths.sum())), lengths

    return encode


def _fastokens(content: str, specials_as_text: bool) -> Encode:
    from fastokens._native import Tokenizer

    tokenizer = Tokenizer.from_json_str(content)

    def encode(texts: list[str]) -> tuple[Ids, Lengths]:
        ids, offsets = tokenizer.encode_batch_flat(
            texts, add_special_tokens=False, split_special_tokens=specials_as_text
        )
        return np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(offsets, "<i8"))

    return encode


def _load_fastokens(frozen: Frozen) -> Encode:
    content = frozen.read_tokenizer()
    if '"Digits"' in content and (simpler := without_digits_step(orjson.loads(content))):
        return cut_at_digits(_fastokens(orjson.dumps(simpler).decode(), frozen.specials_as_text))
    return _fastokens(content, frozen.specials_as_text)


def metaspace_engine(reference: Any) -> Encode:
    """Return fastokens for a Metaspace tokenizer.

    fastokens has no Metaspace step, so it is given texts whose words are marked already.
    """
    steps = steps_in(reference.pre_tokenizer)
    if [step["type"] for step in steps] != ["Metaspace"] or type(reference.model).__name__ != "BPE":
        raise ValueError("it is not a BPE with only a Metaspace step")
    marker, scheme = steps[0]["replacement"], steps[0]["prepend_scheme"]
    if scheme == "first" and steps_in(reference.normalizer):
        raise ValueError("its normalizer may decide whether the first word is marked")
    split = {"type": "Split", "pattern": {"String": marker}, "behavior": "MergedWithNext"}
    content = orjson.loads(reference.to_str()) | {"added_tokens": [], "normalizer": None}
    content["pre_tokenizer"] = split | {"invert": False} if steps[0]["split"] else None
    encode = _fastokens(orjson.dumps(content).decode(), specials_as_text=False)

    def marked(normalized: bytes) -> str:
        text = normalized.replace(b" ", marker.encode()).decode()
        return text if scheme == "never" or text[:1] in ("", marker) else marker + text

    return after_normalizing(reference, lambda texts: encode(list(map(marked, texts))))


def words_engine(reference: Any) -> Encode:
    return after_normalizing(reference, by_words(reference).encode)


# In order of preference. Any but the reference must pass the probe, and is audited.
ENGINES = {
    "fastokens": Engine("fastokens", _load_fastokens, 1 << 21),
    "metaspace": Engine("fastokens", lambda frozen: metaspace_engine(vocabulary(frozen)), 1 << 20),
    "words": Engine("tokenizers", lambda frozen: words_engine(vocabulary(frozen)), 1 << 21),
    REFERENCE: Engine("tokenizers", _load_reference, 1 << 17),
}


def guarded(action: Callable[[], T]) -> T:
    """Run native code, with its errors and panics as `EngineError`."""
    try:
        return action()
    except BaseException as error:
        if isinstance(error, TokassetsError | OSError | MemoryError):
            raise
        if isinstance(error, Exception) or type(error).__name__ == "PanicException":
            raise EngineError(str(error).partition("\n")[0][:200]) from error
        raise


@lru_cache(maxsize=4)
def load_engine(frozen: Frozen, engine: Engine) -> Encode:
    """Return the engine's function for this tokenizer.

    Loading it and calling it raise `EngineError`.
    """
    encode = guarded(lambda: engine.load(frozen))
    return lambda texts: guarded(lambda: encode(texts))


@dataclass
class Finding:
    """What one part of the probe showed."""

    compared: int = 0
    raised: int = 0
    objection: str | None = None


def hard_strings(added_tokens: Iterable[str]) -> list[str]:
    """Return short texts on which tokenizers tend to disagree."""
    texts = [*_SENTENCES, *map("".join, product(_ATOMS, repeat=3))]
    texts += [f"x{atom * length}y" for atom in _ATOMS for length in _RUN_LENGTHS]
    tokens = sorted(added_tokens)
    for token in tokens[:: 1 + len(tokens) // 512]:
        texts += [token, f"a{token}b", f"a  {token}  b", f"{token}{token}\n{token[:-1]} {token}."]
    return texts


def probe_part(frozen: Frozen, engine: str, part: int) -> Finding:
    """Compare an engine with the reference on one of `PARTS` shares of the probe.

    Samples of a corpus miss nearly every mismatch: those hide in rare code points, in runs of white
    space and around added tokens.
    """
    try:
        load_engine(frozen, ENGINES[engine])
    except EngineError as error:
        return Finding(objection=f"cannot load this tokenizer ({error})")
    tokenizer = vocabulary(frozen)
    hard = hard_strings(token.content for token in tokenizer.get_added_tokens_decoder().values())
    step = 1 + frozen.max_id // _VOCABULARY_SAMPLE
    words = [frozen.decode([id_]) for id_ in range(part, frozen.max_id + 1, step * PARTS)]
    texts = [*hard[part::PARTS], *words, "".join(words), *_sweep(part)]
    # Text that spells the piece of a byte is not that byte, though a look-up would find it.
    texts += [f"\n<0x{byte:02X}>\n" for byte in range(part, 256, PARTS)]
    if part == 0:  # an engine may take another path for a large input
        texts.append("".join(_SENTENCES[:9]) * 200)
    finding = Finding()
    _compare(frozen, engine, texts, finding)
    if frozen.specials_as_text:  # a chat's own control tokens are parsed all the same
        _compare(replace(frozen, specials_as_text=False), engine, hard[part::PARTS], finding)
    return finding


def _sweep(part: int) -> list[str]:
    """Return each code point where its being a letter, a digit or a space would move a token's
    edge.
    """
    points = [point for span in _SWEEP for point in range(*span)]
    return [
        "".join(f"{c}'s  {c}123" for c in map(chr, points[start : start + _POINTS_PER_TEXT]))
        for start in range(part * _POINTS_PER_TEXT, len(points), PARTS * _POINTS_PER_TEXT)
    ]


def _compare(frozen: Frozen, engine: str, texts: list[str], finding: Finding) -> None:
    encode, reference = (load_engine(frozen, ENGINES[name]) for name in (engine, REFERENCE))
    for text in texts:
        if finding.objection:
            return
        try:
            ids = encode([text])[0]
        except EngineError:
            finding.raised += 1  # in a build, too, such a text goes to the reference
            continue
        finding.compared += 1
        try:
            agrees = np.array_equal(ids, reference([text])[0])
        except EngineError:
            agrees = False
        if not agrees:
            finding.objection = f"differs from the reference on {text[:40]!a}"

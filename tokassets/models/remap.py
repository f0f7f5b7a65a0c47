"""Giving a trained model another tokenizer: which old rows make each row of the new vocabulary."""

import re
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import orjson
import torch
from numpy.typing import NDArray

from tokassets.base.errors import RecipeError
from tokassets.models.pretrained import load_model, load_tokenizer, save
from tokassets.models.settings import Remap
from tokassets.tokenizers.frozen import pipeline_of, steps_of

ROLES = ("eos", "bos", "pad", "unk")  # a token with several roles takes the first

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_LETTER_OF_BYTE = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(256 + place) for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_BYTE_OF_LETTER = {letter: byte for byte, letter in _LETTER_OF_BYTE.items()}
_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
_UTF8_BYTES = [byte for byte in range(0xF5) if byte not in (0xC0, 0xC1)]
Rule = Literal["same_token", "special_role", "decoded_bytes", "raw_pieces", "global_mean"]
Matrix = NDArray[np.float32]

_COPYING: tuple[Rule, ...] = ("same_token", "special_role")
REPORT = "remap_report.json"

_NUMBER = "1234567890"
_LISTS_OF_IDS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")


class Vocabulary:
    """The tokens of a `tokenizer.json` as bytes, and those of them that have a role.

    `Ġthe` and `▁the` are one token. A byte-level `é` is the byte 0xE9, and not the letter.
    """

    def __init__(self, definition: str, roles: dict[str, int]) -> None:
        content = orjson.loads(definition) | {"truncation": None, "padding": None}
        steps = [
            step
            for part in ("normalizer", "pre_tokenizer", "decoder")
            for step in steps_of(content.get(part))
        ]
        self._model = content["model"]
        self._byte_level = any(step["type"] == "ByteLevel" for step in steps)
        for step in steps:
            _add_no_space(step)
        self._tokenizer = pipeline_of(orjson.dumps(content).decode())
        self.roles = roles
        self.ids: dict[str, int] = self._tokenizer.get_vocab(with_added_tokens=True)
        self.size = max(self.ids.values()) + 1
        self.spellings = {id_: token for token, id_ in sorted(self.ids.items())}
        added = self._tokenizer.get_added_tokens_decoder()
        self.bytes = {
            id_: token.encode() if id_ in added and added[id_].special else self._bytes_of(token)
            for id_, token in sorted(self.spellings.items())
        } | {id_: t.content.encode() for id_, t in added.items() if "▁" not in t.content}
        self._by_bytes: dict[bytes, int] = {}
        # `A` before `<0x41>`: the model has hardly seen the second.
        for id_ in sorted(self.bytes, key=lambda i: bool(_FALLBACK.fullmatch(self.spellings[i]))):
            self._by_bytes.setdefault(self.bytes[id_], id_)
        self._unknown = self._model.get("unk_id", self.ids.get(self._model.get("unk_token") or ""))

    @classmethod
    def of(cls, tokenizer: Any) -> "Vocabulary":
        """Return the vocabulary of a transformers tokenizer."""
        roles = {role: getattr(tokenizer, f"{role}_token_id") for role in ROLES}
        known = {role: id_ for role, id_ in roles.items() if id_ is not None}
        return cls(tokenizer.backend_tokenizer.to_str(), known)

    def find(self, spelling: str, content: bytes) -> int | None:
        """Return the token with these bytes; of several, the one spelled alike."""
        alike = self.ids.get(spelling)
        if alike is not None and self.bytes[alike] == content:
            return alike
        return self._by_bytes.get(content)

    def encode(self, text: str) -> list[int]:
        """Return the tokens of `text` with no space put before it; none if a part is unknown."""
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return [] if self._unknown in ids else ids

    def split(self, content: bytes) -> list[int]:
        """Return the known pieces of bytes that need not be text, such as half a character."""
        if self._byte_level:
            letters = "".join(_LETTER_OF_BYTE[byte] for byte in content)
            ids = [token.id for token in self._tokenizer.model.tokenize(letters)]
        else:
            ids = []
            while content:
                ends = range(len(content), 0, -1)
                end = next((end for end in ends if content[:end] in self._by_bytes), None)
                if end is not None:
                    ids.append(self._by_bytes[content[:end]])
                content = content[end or 1 :]
        return [id_ for id_ in ids if id_ != self._unknown]

    def missing_bytes(self) -> list[int]:
        """Return the bytes of UTF-8 that have no token: text with one may be dropped or unknown."""
        return [byte for byte in _UTF8_BYTES if bytes([byte]) not in self._by_bytes]

    def digit_groups(self, number: str) -> list[str]:
        """Return how the tokenizer cuts a number."""
        groups = (self.bytes[id_].decode(errors="replace").strip() for id_ in self.encode(number))
        return [group for group in groups if group]

    def _bytes_of(self, token: str) -> bytes:
        if suffix := self._model.get("end_of_word_suffix"):
            token = token.removesuffix(suffix) + " " if token.endswith(suffix) else token
        if self._byte_level:
            if all(letter in _BYTE_OF_LETTER for letter in token):
                return bytes(_BYTE_OF_LETTER[letter] for letter in token)
            return token.encode()
        if self._model.get("byte_fallback") and (match := _FALLBACK.fullmatch(token)):
            return bytes.fromhex(match[1])
        if prefix := self._model.get("continuing_subword_prefix"):
            word = token.removeprefix(prefix) if token.startswith(prefix) else f" {token}"
            return word.encode()
        return token.replace("▁", " ").encode()


def _add_no_space(step: dict[str, Any]) -> None:
    """Keep a step from adding a space.

    Otherwise the ending `ing` would be read as the word `▁ing`.
    """
    if step["type"] == "Prepend":
        step["prepend"] = ""
    elif step["type"] == "Metaspace":
        step["prepend_scheme"] = "never"
    elif step["type"] == "ByteLevel":
        step["add_prefix_space"] = False


@dataclass(frozen=True)
class RowOrigin:
    """A new row is the mean of the old rows `ids`, or of every token's if there are none."""

    rule: Rule
    ids: list[int]


def find_origins(old: Vocabulary, new: Vocabulary, mapping: dict[str, str]) -> list[RowOrigin]:
    """Return the origin of every row of `new`, by the first rule that applies."""
    special = {
        new.roles[role]: old.roles[role]
        for role in reversed(ROLES)
        if role in new.roles and role in old.roles
    }
    for theirs, ours in mapping.items():
        for token, vocabulary, side in ((theirs, new, "new"), (ours, old, "old")):
            if token not in vocabulary.ids:
                raise RecipeError(
                    f"`special_tokens` names {token!r}, which the {side} tokenizer does not have. "
                    "Write each entry as `new token: old token`."
                )
        special[new.ids[theirs]] = old.ids[ours]
    return [_origin(id_, old, new, special) for id_ in range(new.size)]


def _origin(id_: int, old: Vocabulary, new: Vocabulary, special: dict[int, int]) -> RowOrigin:
    if id_ not in new.bytes:
        return RowOrigin("global_mean", [])
    content = new.bytes[id_]
    if (same := old.find(new.spellings[id_], content)) is not None:
        return RowOrigin("same_token", [same])
    if id_ in special:
        return RowOrigin("special_role", [special[id_]])
    try:
        if ids := old.encode(content.decode()):
            return RowOrigin("decoded_bytes", ids)
    except UnicodeDecodeError:
        pass  # the token starts or ends inside a character
    if ids := old.split(content):
        return RowOrigin("raw_pieces", ids)
    return RowOrigin("global_mean", [])


def count_rules(origins: list[RowOrigin]) -> dict[str, int]:
    counts = Counter(origin.rule for origin in origins)
    return {rule: counts[rule] for rule in get_args(Rule)}


@dataclass(frozen=True)
class RidgeFit:
    shared_rows: int
    penalty: float
    explained_variance: float  # of rows not fitted on, by generalised cross-validation


def rebuild(
    rows: Matrix,
    origins: list[RowOrigin],
    tokens: list[int],
    *,
    shrink: float = 1.0,
    donor: Matrix | None = None,
) -> tuple[Matrix, RidgeFit | None]:
    """Return the matrix for the new vocabulary. Copied rows stay exact.

    `tokens` are the old ids that stand for a token; the padding beyond them was never trained, and
    stays out of the mean. `donor` has a row for each new id, and predicts the rows not copied.
    """
    mean = rows[tokens].mean(axis=0, dtype=np.float64).astype(np.float32)
    rebuilt = np.stack([rows[o.ids].mean(axis=0) if o.ids else mean for o in origins])
    made = [id_ for id_, origin in enumerate(origins) if origin.rule not in _COPYING]
    fit = None
    if donor is not None and made:
        shared = [id_ for id_, origin in enumerate(origins) if origin.rule == "same_token"]
        rebuilt[made], fit = _predict(donor[shared], rebuilt[shared], donor[made])
    if shrink != 1:
        rebuilt[made] = mean + shrink * (rebuilt[made] - mean)
    return rebuilt, fit


def _predict(inputs: Matrix, targets: Matrix, wanted: Matrix) -> tuple[Matrix, RidgeFit]:
    """Predict by ridge regression on centred rows.

    Generalised cross-validation picks the penalty.
    """
    count = len(inputs)
    if count < 3:
        raise RecipeError(
            f"`method: ridge` learns from the tokens that both vocabularies have, and there are "
            f"{count}. Use `method: v2`."
        )
    input_mean, target_mean = inputs.mean(axis=0), targets.mean(axis=0)
    x, y = (inputs - input_mean).astype(np.float64), (targets - target_mean).astype(np.float64)
    spectrum, basis = np.linalg.eigh(x.T @ x)
    spectrum = spectrum.clip(min=0)
    projected = basis.T @ (x.T @ y)
    total, energy = np.vdot(y, y), np.square(projected).sum(axis=1)

    penalties = np.logspace(-6, 2, 33) * spectrum.mean()
    damped = spectrum + penalties[:, None]
    residuals = total - (energy * (damped + penalties[:, None]) / damped**2).sum(axis=1)
    freedom = (count - 1 - (spectrum / damped).sum(axis=1)).clip(min=1e-9)
    errors = residuals.clip(min=0) * (count / freedom) ** 2
    best = int(errors.argmin())

    weights = (basis @ (projected / damped[best][:, None])).astype(np.float32)
    fit = RidgeFit(count, float(penalties[best]), float(1 - errors[best] / total))
    return (wanted - input_mean) @ weights + target_mean, fit


def remap(
    parent: Path, tokenizer: Path, donor: Path | None, settings: Remap, output: Path
) -> dict[str, Any]:
    """Write the model in `parent` with embeddings and head for `tokenizer`; return the report."""
    target = load_tokenizer(tokenizer)
    old, new = Vocabulary.of(load_tokenizer(parent)), Vocabulary.of(target)
    origins = find_origins(old, new, settings.special_tokens)
    given = _donor_matrices(donor, new, settings) if donor else {}
    model = load_model(parent, "auto")

    # Every matrix is read before any is written, and a tied head is not a matrix of its own.
    before = {name: _as_array(weight) for name, weight in _parameters(model).items()}
    rows = len(before["embeddings"])
    if old.size > rows:
        raise RecipeError(
            f"The model has {rows:,} embeddings, but its own tokenizer has {old.size:,} tokens. "
            "Save it with the tokenizer that it was trained with."
        )
    fits = {}
    if (old.spellings, old.bytes) != (new.spellings, new.bytes):  # else its padding stays too
        model.resize_token_embeddings(new.size, mean_resizing=False)
        for name, weight in _parameters(model).items():
            matrix, fit = rebuild(
                before[name], origins, [*old.bytes], shrink=settings.shrink, donor=given.get(name)
            )
            weight.data.copy_(torch.from_numpy(matrix).view_as(weight))
            if fit is not None:
                fits[name] = asdict(fit)
        for name in _LISTS_OF_IDS:
            setattr(model.generation_config, name, None)
    _set_special_ids(model, new, origins)

    report = {
        "method": settings.method,
        "shrink": settings.shrink,
        "tied": "head" not in before,
        "old_tokens": len(old.bytes),
        "new_tokens": len(new.bytes),
        "rows_by_rule": count_rules(origins),
        "ridge": fits or None,
        "special_tokens": {
            new.spellings[id_]: old.spellings[origin.ids[0]]
            for id_, origin in enumerate(origins)
            if origin.rule == "special_role"
        },
        "digits": {"old": old.digit_groups(_NUMBER), "new": new.digit_groups(_NUMBER)},
        "digits_differ": old.digit_groups(_NUMBER) != new.digit_groups(_NUMBER),
        "unencodable_bytes": [f"0x{byte:02X}" for byte in new.missing_bytes()],
    }
    report["warnings"] = _warnings(report, settings) + save(model, target, output)
    (output / REPORT).write_bytes(orjson.dumps(report, option=orjson.OPT_INDENT_2))
    return report


def _parameters(model: Any) -> dict[str, torch.Tensor]:
    """Return the distinct parameters that have a row for each token."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    matrices = {"embeddings": embeddings.weight}
    if head.weight.data_ptr() != embeddings.weight.data_ptr():
        matrices["head"] = head.weight
    if head.bias is not None:
        matrices["bias"] = head.bias
    return matrices


def _as_array(weight: torch.Tensor) -> Matrix:
    return weight.detach().to(torch.float32, copy=True).reshape(len(weight), -1).numpy()


def _donor_matrices(donor: Path, new: Vocabulary, settings: Remap) -> dict[str, Matrix]:
    if load_tokenizer(donor).get_vocab() != new.ids:
        raise RecipeError(
            f"The donor {settings.donor!r} does not have the vocabulary of tokenizer "
            f"{settings.tokenizer!r}. Name a model that was trained with it, or use `method: v2`."
        )
    donor_matrices = _parameters(load_model(donor, "auto"))
    embeddings = _as_array(donor_matrices["embeddings"])
    head = _as_array(donor_matrices["head"]) if "head" in donor_matrices else embeddings
    return {"embeddings": embeddings, "head": head}


def _set_special_ids(model: Any, new: Vocabulary, origins: list[RowOrigin]) -> None:
    """Give the model the new special ids.

    Both configurations would otherwise keep ids of the old vocabulary.
    """
    config, generation = model.config.get_text_config(), model.generation_config
    bos, eos, pad = (new.roles.get(role) for role in ("bos", "eos", "pad"))
    moved = {o.ids[0]: id_ for id_, o in enumerate(origins) if o.rule == "same_token"}
    stops = generation.eos_token_id
    kept = [moved.get(id_) for id_ in (stops if isinstance(stops, list) else [stops])]
    stops = [id_ for id_ in dict.fromkeys([eos, *kept]) if id_ is not None]
    generation.eos_token_id = stops if len(stops) > 1 else next(iter(stops), None)
    generation.bos_token_id, generation.pad_token_id = bos, eos if pad is None else pad
    generation.forced_bos_token_id = generation.forced_eos_token_id = None
    generation._from_model_config = False  # or loading would derive it from `config` again
    config.bos_token_id, config.eos_token_id = bos, eos
    # The row of `config.pad_token_id` gets no gradient, which a token that ends turns needs.
    config.pad_token_id = None if pad in (bos, eos) else pad


def _warnings(report: dict[str, Any], settings: Remap) -> list[str]:
    warnings = []
    if missing := report["unencodable_bytes"]:
        warnings.append(
            f"The new tokenizer has no token for {len(missing)} bytes, such as {missing[0]}; "
            f"{REPORT} lists them. Use another tokenizer if your text has them."
        )
    for token in sorted(settings.special_tokens.keys() - report["special_tokens"].keys()):
        warnings.append(f"{token!r} has a row of its own; remove it from `special_tokens`.")
    return warnings

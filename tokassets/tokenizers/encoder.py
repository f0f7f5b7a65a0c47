"""Texts to bare ids, and the audit that checks a fast engine as it works."""

import ctypes
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress, groupby, pairwise, repeat
from operator import contains, itemgetter
from os.path import commonprefix
from typing import Any, Protocol, cast

import numpy as np
import orjson
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from tokassets.compute.pool import grouped
from tokassets.tokenizers.engines.admission import (
    ENGINES,
    REFERENCE,
    Encode,
    EngineError,
    Ids,
    load_engine,
)
from tokassets.tokenizers.frozen import Frozen, any_of, vocabulary

PART_CHARACTERS = 1 << 18
LONG_CHARACTERS = 2 * PART_CHARACTERS
MAX_RUN_CHARACTERS = 1 << 22
CHOSEN, REJECTED = 1, 2  # in the mask of a pair, the tokens of its two replies
UNTRAINED_IN_SIDE = 4  # added to either of those for a later turn that is no reply
_CONTEXT_CHARACTERS = 256
_WORD_END = re.compile(r"\w\W|\S\s")


class UnbrokenRunError(Exception):
    """A text has no place to cut it within the limit."""


def is_trained(mask: NDArray[np.uint8]) -> NDArray[np.bool_]:
    return np.asarray((mask != 0) & (mask < UNTRAINED_IN_SIDE))


def encode_long(text: str, encode: Encode, part_characters: int = PART_CHARACTERS) -> Ids:
    """Return the ids of `text`, part by part. Raise `UnbrokenRunError` without encoding the run.

    A part ends after a word, where a token ends whether or not the text goes on. The next part is
    encoded with the text before it as context, and the context's ids are dropped. Both parts must
    agree on the token before the cut, so each pair of neighbouring ids was seen side by side.
    """
    parts: list[Ids] = []
    context: Ids = np.empty(0, np.uint32)
    start = stop = 0
    while start < len(text):
        limit = start + part_characters + MAX_RUN_CHARACTERS
        stop, next_context = _next_cut(text, stop + part_characters, limit, encode)
        ids = encode([text[max(0, start - _CONTEXT_CHARACTERS) : stop]])[0]
        if not np.array_equal(ids[: len(context)], context):
            raise EngineError(f"its tokens near character {start:,} depend on distant text")
        if stop == len(text) or np.array_equal(ids[-1:], next_context[-1:]):
            parts.append(ids[len(context) :])
            start, context = stop, next_context
    return np.concatenate(parts)


def _next_cut(text: str, place: int, limit: int, encode: Encode) -> tuple[int, Ids]:
    """Return the first cut from `place` on, or the text's end, and the ids of the context before
    it.
    """
    while match := _WORD_END.search(text, place, limit):
        cut = match.start() + 1
        first = max(0, cut - _CONTEXT_CHARACTERS)
        ids, (count, _) = encode([text[first:cut], text[first : cut + _CONTEXT_CHARACTERS]])
        if count and np.array_equal(ids[:count], ids[count : 2 * count]):
            return cut, ids[:count]
        # Coprime steps, so that periodic text does not fail at the same phase every time.
        place = cut + 4 * _CONTEXT_CHARACTERS + cut % 61
    if len(text) > limit:
        raise UnbrokenRunError
    return len(text), np.empty(0, np.uint32)


@dataclass
class Encoded:
    """A batch's ids, end to end."""

    ids: NDArray[np.integer[Any]]
    lengths: NDArray[np.int64]  # one for each input; 0 if it gave no token or was refused
    mask: NDArray[np.uint8] | None = None  # one for each token of a chat; 0 is not trained
    refused: dict[int, str] = field(default_factory=dict)  # place in the batch: reason and remedy
    stopped_at: int | None = None  # a refusal that is the template's fault, and ended the batch
    notes: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)  # inputs left with no token, by reason
    longer_sides: NDArray[np.int64] | None = None  # of each pair, with its prompt
    characters: NDArray[np.int64] | None = None  # of each input, if it is a text
    contents: list[Any] | None = None  # each input's `Encoder.content`, where it came on the way
    defers_hashes: bool = False  # the ids decode to each `content`, which can therefore wait
    # Where documents are put together from several texts: those, and what an encoder gave for them.
    made_from: "list[tuple[WholeEncoder, Sequence[Any], Encoded]]" = field(default_factory=list)

    def rows(self) -> list[Ids]:
        """Return the ids of each input."""
        edges = [0, *np.cumsum(self.lengths).tolist()]
        ids = self.ids.astype(np.uint32, copy=False)
        return [ids[start:stop] for start, stop in pairwise(edges)]


class EngineMismatch(Exception):
    """A fast engine gave other ids than the reference."""


class TextEncoder:
    """A thread-safe encoder of texts. Ids and refusals depend on neither engine nor batching."""

    def __init__(self, frozen: Frozen, engine: str) -> None:
        self.frozen, self.engine = frozen, engine
        self._batch_characters = ENGINES[engine].batch_characters
        self._encode = load_engine(frozen, ENGINES[engine])
        self._reference = load_engine(frozen, ENGINES[REFERENCE])
        added = vocabulary(frozen).get_added_tokens_decoder().values()
        controls = sorted({token.content for token in added if token.special} - {""})
        self.controls = any_of(controls)
        by_initial = groupby(controls, key=itemgetter(0))
        self._control_starts = [commonprefix(list(group)) for _, group in by_initial]  # noqa: RUF071

    def encode(self, texts: list[str]) -> Encoded:
        """Return bare ids, without markers, and count the control tokens that the texts spell."""
        encoded = self.encode_uncounted(texts)
        if count := self.count_controls(texts):
            encoded.notes["control_tokens_in_text"] = count
        return encoded

    def encode_uncounted(self, texts: list[str]) -> Encoded:
        """Encode text whose control tokens are meant, as a chat template's are."""
        encoded = Encoded(np.empty(0, np.uint32), np.zeros(len(texts), np.int64))
        most = self._batch_characters
        sizes = encoded.characters = np.fromiter(map(len, texts), np.int64, len(texts))
        # A long text outweighs any batch, and so is alone in its group.
        weights = np.where(sizes <= LONG_CHARACTERS, sizes, most + 1)
        parts: list[Ids] = []
        start = 0
        is_one = 0 < weights.sum() <= most
        for group in [texts] if is_one else grouped(texts, weights.tolist(), most):
            ids, encoded.lengths[start : start + len(group)] = self._group(group, start, encoded)
            parts.append(ids)
            start += len(group)
        if parts:
            encoded.ids = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return encoded

    def count_controls(self, texts: Sequence[str]) -> int:
        places: set[int] = set()
        for start in self._control_starts:  # each test is far cheaper than the next
            hopeful = compress(range(len(texts)), map(contains, texts, repeat(start[0])))
            places.update(place for place in hopeful if start in texts[place])
        return sum(len(self.controls.findall(texts[place])) for place in places)

    def reference_ids(self, text: str) -> Ids:
        return self._reference([text])[0]

    def engine_ids(self, text: str) -> Ids:
        return self._group([text], 0, Encoded(np.empty(0, np.uint32), np.zeros(1, np.int64)))[0]

    def _group(
        self, texts: list[str], start: int, report: Encoded
    ) -> tuple[Ids, NDArray[np.int64]]:
        if len(texts) == 1:
            ids = self._one(texts[0], start, report)
            return ids, np.array([len(ids)], np.int64)
        try:
            return self._encode(texts)
        except EngineError:
            rows = [self._one(text, place, report) for place, text in enumerate(texts, start)]
            return np.concatenate(rows), np.fromiter(map(len, rows), np.int64)

    def _one(self, text: str, place: int, report: Encoded) -> Ids:
        fallbacks = [] if self.engine == REFERENCE else [self._reference]
        for attempt, encode in enumerate([self._encode, *fallbacks]):
            try:
                is_long = len(text) > LONG_CHARACTERS
                ids = encode_long(text, encode) if is_long else encode([text])[0]
            except UnbrokenRunError:
                reason = (
                    f"it runs for more than {MAX_RUN_CHARACTERS:,} characters without a break "
                    "between words. Split or remove the document"
                )
            except EngineError as error:
                reason = f"the tokenizer cannot encode it ({error}). Mend the text"
            else:
                if attempt:
                    report.notes["reference_fallbacks"] += 1
                return ids
        report.refused[place] = reason
        return np.empty(0, np.uint32)

    # The rest of `Encoder`.

    content = staticmethod(str.encode)

    @property
    def plain(self) -> "TextEncoder":
        return self

    def sizes(self, items: Sequence[str], encoded: Encoded) -> NDArray[np.int64]:
        if encoded.characters is not None:
            return encoded.characters.copy()
        return np.fromiter(map(len, items), np.int64, len(items))

    def text_of(self, item: str) -> str:
        return item


@lru_cache(maxsize=2)
def text_encoder(frozen: Frozen, engine: str) -> TextEncoder:
    """Return this process's encoder for the tokenizer."""
    return TextEncoder(frozen, engine)


class Encoder(Protocol):
    """The encoder of one kind of document. It is a `WholeEncoder`, or has `made_from`."""

    def encode(self, documents: list[Any], /) -> Encoded: ...

    def content(self, item: Any, /) -> bytes:
        """Return bytes that are equal for copies. Their hash serves dedup, exclude and holdout."""

    @property
    def plain(self) -> TextEncoder: ...


class WholeEncoder(Encoder, Protocol):
    """A document's ids are those of one text, which an audit encodes again."""

    def sizes(self, items: Sequence[Any], encoded: Encoded) -> NDArray[np.int64]:
        """Return about how many characters each input has."""

    def text_of(self, item: Any) -> str: ...


class Audit:
    """Re-encodes a thousandth of one shard with the reference, and some of even the smallest.

    The same batches give the same sample. A check costs at least one short document or excerpt,
    and that debt is paid off before the next.
    """

    _SHARE = 0.001
    _WHOLE_CHARACTERS = 1024
    _EXCERPT_CHARACTERS = (384, 4096)
    _EDGE_TOKENS = 8  # an excerpt's first and last ids depend on where it was cut

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._credit = 0.0
        self.characters_checked = 0

    def check(self, items: Sequence[Any], encoded: Encoded) -> None:
        """Raise `EngineMismatch` if the sample of this batch is not what the reference gives."""
        if self._encoder.plain.engine != REFERENCE:
            for batch in encoded.made_from or [(cast(WholeEncoder, self._encoder), items, encoded)]:
                self._check(*batch)

    def _check(self, encoder: WholeEncoder, items: Sequence[Any], encoded: Encoded) -> None:
        if not items:
            return
        sizes = encoder.sizes(items, encoded)
        sizes[list(encoded.refused)] = 0
        ends, token_ends = np.cumsum(sizes), np.cumsum(encoded.lengths)
        total = int(ends[-1])
        self._credit += total * self._SHARE
        while total and self._credit > 0:
            draw = xxh3_64_intdigest(orjson.dumps([total, self.characters_checked]))
            place = int(np.searchsorted(ends, draw % total, side="right"))
            ids = encoded.ids[token_ends[place] - encoded.lengths[place] : token_ends[place]]
            cost = self._compare(encoder.plain, encoder.text_of(items[place]), ids, draw >> 24)
            self._credit -= cost
            self.characters_checked += cost

    def _compare(
        self, plain: TextEncoder, text: str, ids: NDArray[np.integer[Any]], draw: int
    ) -> int:
        """Check `ids` against `text`, or part of it, and return the characters that took."""
        least, most = self._EXCERPT_CHARACTERS
        size = min(max(least, int(self._credit)), most)
        if len(text) > max(size, self._WHOLE_CHARACTERS):
            start = draw % (len(text) - size + 1)
            excerpt = text[start : start + size]
            inner = self._expected(plain, excerpt)[self._EDGE_TOKENS : -self._EDGE_TOKENS]
            if len(inner) and inner.astype(ids.dtype).tobytes() in ids.tobytes():
                return size
            # Inside a long word or number an excerpt may rightly differ, so this proves nothing.
            if len(text) > LONG_CHARACTERS // 8:
                text, ids = excerpt, plain.engine_ids(excerpt)
        if not np.array_equal(ids, self._expected(plain, text)):
            raise EngineMismatch(f"{plain.engine} and the reference differ on {text[:60]!r}")
        return max(1, len(text))

    def _expected(self, plain: TextEncoder, text: str) -> Ids:
        try:
            return plain.reference_ids(text)
        except EngineError as error:
            raise EngineMismatch(f"only the reference rejects {text[:60]!r}: {error}") from error


LOADED: list[Any] = [text_encoder, load_engine, vocabulary]  # the caches that hold engines


def unload_encoders() -> None:
    """Give their memory back, which would add to that of mixing and exporting."""
    for cached in LOADED:
        cached.cache_clear()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # glibc alone keeps what is freed

"""The measured fields that a document's own tokens give. `measured.copies` needs the others."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, batches_of, starts_of
from tokassets.reading.spans import ranges
from tokassets.shards.annotations import AnnotatedShard
from tokassets.shards.repetition import repeated_tokens
from tokassets.shards.row_values import BLOCK_ROWS, FieldAnnotation, field_table
from tokassets.sources.file_settings import BYTES_PER_TOKEN, MOJIBAKE, REPETITION, TOKENS
from tokassets.store.annotations import ArrowTable
from tokassets.store.shard_file import Shard
from tokassets.tokenizers.decoding import TextDecoder, text_decoder
from tokassets.tokenizers.frozen import Frozen

_BATCH_TOKENS = 1 << 17
_LONGEST_PART = 1 << 20  # tokens; a longer document is measured in parts of this size
_DIGITS = 3

# In UTF-8: U+FFFD, or a character whose own bytes were read as Latin-1 or Windows-1252.
_WINDOWS = bytes(range(0x80, 0xA0)).decode("cp1252", "replace")
_FOLLOWER = rb"(?:\xc2[\x80-\xbf]|%b)" % b"|".join(sorted({c.encode() for c in _WINDOWS}))
_MISREAD = re.compile(
    rb"\xef\xbf\xbd|\xc3(?:[\x82-\x9f]%b|[\xa0-\xaf]%b{2}|[\xb0-\xb4]%b{3})" % ((_FOLLOWER,) * 3)
)


def _bytes_per_token(decoder: TextDecoder, ids: NDArray[Any], edges: Integers) -> list[Integers]:
    return [np.array([*map(len, decoder.decode(ids, edges))], np.int64), np.diff(edges)]


def _repetition(decoder: TextDecoder, ids: NDArray[Any], edges: Integers) -> list[Integers]:
    shown = np.flatnonzero(~decoder.is_blank.take(ids))
    edges = shown.searchsorted(edges)
    return [repeated_tokens(ids.take(shown), edges), np.diff(edges)]


def _mojibake(decoder: TextDecoder, ids: NDArray[Any], edges: Integers) -> list[Integers]:
    texts = [bytes(text) for text in decoder.decode(ids, edges)]
    misread = (0 if t.isascii() else sum(map(len, _MISREAD.findall(t))) for t in texts)
    return [np.fromiter(misread, np.int64), np.array([*map(len, texts)], np.int64)]


# Each gives the two terms of a ratio, for each part of a document.
_RATIOS = {BYTES_PER_TOKEN: _bytes_per_token, REPETITION: _repetition, MOJIBAKE: _mojibake}
OWN_MEASURES = (TOKENS, *_RATIOS)


def measure_documents(
    field: str, frozen: Frozen, shard: Shard, offset: int, lengths: NDArray[Any]
) -> NDArray[np.float64]:
    """Return one of `OWN_MEASURES` for consecutive documents, of which the first is at `offset`."""
    if field == TOKENS or not len(lengths):
        return lengths.astype(np.float64)
    starts, parts = (
        offset + starts_of(lengths),
        np.maximum(1, -(-lengths.astype(int) // _LONGEST_PART)),
    )
    within = ranges(np.zeros(len(parts)), parts) * _LONGEST_PART
    edges = np.append(np.repeat(starts[:-1], parts) + within, starts[-1])
    terms = [
        _RATIOS[field](text_decoder(frozen), shard.ids(int(part[0]), int(part[-1])), part - part[0])
        for part in batches_of(edges, _BATCH_TOKENS)
    ]
    above, below = np.add.reduceat(np.concatenate(terms, axis=1), starts_of(parts)[:-1], axis=1)
    ratios: NDArray[np.float64] = np.round(above / np.maximum(below, 1), _DIGITS)
    return ratios


@dataclass(frozen=True)
class MeasuredValues(FieldAnnotation):
    name = "measured"

    def compute(self, subject: AnnotatedShard) -> Iterator[ArrowTable]:
        from tokassets.sources.values import FieldBlock  # it needs Arrow

        shard, done, offset = subject.open(), 0, 0
        for first in range(0, shard.footer.rows, BLOCK_ROWS):
            numbers = np.full(min(BLOCK_ROWS, shard.footer.rows - first), np.nan)
            index = shard.index(done, min(done + BLOCK_ROWS, shard.footer.documents))
            index = index[index["row"] < first + BLOCK_ROWS]
            numbers[index["row"].astype(np.int64) - first] = measure_documents(
                self.field, subject.frozen, shard, offset, index["length"]
            )
            done, offset = done + len(index), offset + int(index["length"].sum())
            yield field_table(FieldBlock.of_numbers(numbers), first)

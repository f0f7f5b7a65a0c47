"""A document's shingles, and the band keys that near copies of it are likely to share.

Each shingle is hashed once, into one of `_BINS`, and each bin keeps its least hash. Two documents
of Jaccard similarity s share a band with probability 1 - (1 - s^9)^32: 99% at 0.8.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, starts_of
from tokassets.base.arrow import table_from, to_arrow
from tokassets.base.randomness import derive_seed, random_keys
from tokassets.compute.shuffle import range_of
from tokassets.shards.annotations import AnnotatedShard, ShardAnnotation
from tokassets.store.annotations import ArrowTable
from tokassets.store.shard_file import Shard

SHINGLE = 5  # tokens; a shorter document has no signature
BANDS = 32
LEAST_SIMILARITY = 0.7  # below it, too few pairs share a band
_BAND_BINS = 9
_BINS = BANDS * _BAND_BINS
_EMPTY = np.uint32(2**32 - 1)
_WINDOW_TOKENS = 1 << 15  # so that the work stays in the processor's cache
_READ_TOKENS = 1 << 19
_BLOCK_DOCUMENTS = 1024

_FACTORS = random_keys(derive_seed("shingles"), range(SHINGLE + 1)) | np.uint64(1)
_BIN_FACTORS = random_keys(derive_seed("bands"), range(_BINS)) | np.uint64(1)
# An empty bin borrows from the bin that each of these gives it, in turn. That one may have
# borrowed already, so the filled bins double each time.
_LENDERS = [np.argsort(random_keys(derive_seed("lenders", n), range(_BINS))) for n in range(24)]


def shingles_in(ids: NDArray[Any]) -> NDArray[np.uint64]:
    """Return the hash of each `SHINGLE` consecutive ids."""
    wide, count = ids.astype(np.uint64), max(0, len(ids) - SHINGLE + 1)
    hashes: NDArray[np.uint64] = wide[:count] * _FACTORS[0]
    for place in range(1, SHINGLE):
        hashes += wide[place : place + count] * _FACTORS[place]
    hashes ^= hashes >> np.uint64(29)
    hashes *= _FACTORS[SHINGLE]
    return hashes


def _least_hashes(shard: Shard, edges: Integers) -> NDArray[np.uint32]:
    """Return the bins of each of consecutive documents."""
    count, first, last = len(edges) - 1, int(edges[0]), int(edges[-1])
    bins = np.full(count * _BINS, _EMPTY)
    # Where a shingle would run into the next document.
    crossing = (edges[1:, None] - np.arange(SHINGLE - 1, 0, -1)).clip(edges[:-1, None]).ravel()
    for read_at in range(first, last, _READ_TOKENS):
        ids = shard.ids(read_at, min(read_at + _READ_TOKENS + SHINGLE - 1, last))
        for at in range(0, min(_READ_TOKENS, len(ids)), _WINDOW_TOKENS):
            hashes = shingles_in(ids[at : at + _WINDOW_TOKENS + SHINGLE - 1])
            start, stop = read_at + at, read_at + at + len(hashes)
            cells = range_of(hashes, _BINS).view(np.int64)
            cells += np.repeat(np.arange(count) * _BINS, np.diff(edges.clip(start, stop)))
            values = (hashes >> np.uint64(8)).astype(np.uint32)
            values[crossing[slice(*crossing.searchsorted([start, stop]))] - start] = _EMPTY
            np.minimum.at(bins, cells, values)
    return bins.reshape(count, _BINS)


def _fill_empty(bins: NDArray[np.uint32]) -> None:
    waiting = np.flatnonzero((bins != _EMPTY).any(axis=1))
    for lenders in _LENDERS:
        waiting = waiting[(bins[waiting] == _EMPTY).any(axis=1)]
        part = bins[waiting]
        bins[waiting] = np.where(part == _EMPTY, part[:, lenders], part)


@dataclass(frozen=True)
class BandKeys(ShardAnnotation):
    """Each document's `offset` and `keys`. Those of a document with no shingle mean nothing."""

    name = "bands"

    def compute(self, subject: AnnotatedShard) -> Iterator[ArrowTable]:
        import pyarrow as pa

        shard, offset = subject.open(), 0
        for first in range(0, shard.footer.documents, _BLOCK_DOCUMENTS):
            index = shard.index(first, min(first + _BLOCK_DOCUMENTS, shard.footer.documents))
            edges = offset + starts_of(index["length"])
            offset, bins = int(edges[-1]), _least_hashes(shard, edges)
            _fill_empty(bins)
            sums = (bins * _BIN_FACTORS).reshape(-1, _BAND_BINS).sum(axis=1)
            keys = pa.FixedSizeListArray.from_arrays(to_arrow(random_keys(0, sums)), BANDS)
            yield table_from(row=index["row"].astype(np.uint32), offset=edges[:-1], keys=keys)

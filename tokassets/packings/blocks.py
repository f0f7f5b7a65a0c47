"""Blocks on disk, and the ways in which they are filled and reordered there."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, starts_of
from tokassets.base.randomness import random_keys
from tokassets.compute import disk_arrays
from tokassets.compute.disk_arrays import DiskArray, Spill, chunks, numbers_in, sorted_by
from tokassets.packings import methods
from tokassets.reading.spans import PADDING, SPAN, Rows

Kept = TypeVar("Kept", bound=DiskArray, covariant=True)


@dataclass(frozen=True)
class DiskBlocks(Generic[Kept]):
    """Rows of spans, as in `Rows`, that stay on disk."""

    spans: Kept
    bounds: Kept

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __iter__(self) -> Iterator[Rows]:
        for chunk in chunks(len(self)):
            for part in _by_spans(self.bounds.read(slice(chunk.start, chunk.stop + 1))):
                yield self.rows(chunk.start + part.start, chunk.start + part.stop)

    def rows(self, start: int, stop: int) -> Rows:
        bounds = self.bounds.read(slice(start, stop + 1))
        return Rows(self.spans.read(slice(bounds[0], bounds[-1])), bounds - bounds[0])

    def take(self, places: Integers) -> Rows:
        starts, counts = self._extents(places)
        return Rows(self.spans.runs(starts, counts), starts_of(counts))

    def taken(self, places: Iterable[Integers]) -> Iterator[Rows]:
        """Yield the rows at those indexes, a chunk of spans at a time."""
        for chunk in places:
            for part in _by_spans(starts_of(self._extents(chunk)[1])):
                yield self.take(chunk[part])

    def _extents(self, places: Integers) -> tuple[Integers, Integers]:
        edges = self.bounds.runs(places, np.full(len(places), 2))
        return edges[::2], edges[1::2] - edges[::2]


def _by_spans(bounds: Integers) -> Iterator[slice]:
    """Yield runs of these rows that have about a chunk of spans each."""
    firsts = np.flatnonzero(np.diff(bounds[:-1] // disk_arrays.CHUNK, prepend=-1)).tolist()
    return (slice(*edges) for edges in pairwise([*firsts, len(bounds) - 1]))


def spilled(parts: Iterable[Rows]) -> DiskBlocks[Spill]:
    spans = Spill(SPAN)

    def counts() -> Iterator[Integers]:
        for rows in parts:
            spans.append(rows.spans)
            yield np.diff(rows.bounds)

    return DiskBlocks(spans, disk_arrays.starts_on_disk(counts()))


def filled(
    spans: DiskArray, bin_of: DiskArray, pad_multiple: int, pad_id: int
) -> DiskBlocks[Spill]:
    """Return a block for each bin, in the order of their numbers.

    Each span is followed by its padding.
    """
    bins, by_bin = sorted_by(zip(bin_of, spans, strict=True), SPAN)
    blocks = DiskBlocks(by_bin, Spill(np.int64, chain(_firsts(bins), [np.array([len(bins)])])))
    if pad_multiple == 1:
        return blocks
    return spilled(methods.pad(rows, pad_multiple, pad_id) for rows in blocks)


def _firsts(ascending: DiskArray) -> Iterator[Integers]:
    """Yield, in chunks, the indexes of the values that differ from the one before."""
    for chunk in chunks(len(ascending)):
        before = ascending.at(chunk.start - 1) if chunk.start else -1
        steps = np.diff(ascending.read(chunk).astype(np.int64), prepend=before)
        yield chunk.start + np.flatnonzero(steps)


def in_order_of_appearance(bin_of: DiskArray) -> Spill:
    """Return the same bins, each numbered as its first sample is."""
    bins, samples = sorted_by(_numbered(bin_of))
    firsts = Spill(np.int64, map(samples.take, _firsts(bins)))
    return Spill(np.int64, map(firsts.take, bin_of))


def _numbered(keys: DiskArray) -> Iterator[tuple[NDArray[Any], Integers]]:
    return zip(keys, map(numbers_in, chunks(len(keys))), strict=True)


def unpacked(blocks: DiskBlocks[DiskArray], pad_multiple: int) -> tuple[Spill, Spill, Spill]:
    """Return the spans that are no padding, the seats that each takes, and its block."""
    spans, seats, bin_of, first = Spill(SPAN), Spill(np.int64), Spill(np.int64), 0
    for rows in blocks:
        is_document = rows.spans["shard"] != PADDING
        spans.append(documents := rows.spans.compress(is_document))
        seats.append(methods.seats(documents, pad_multiple))
        bin_of.append(np.repeat(first + np.arange(len(rows)), np.diff(rows.bounds))[is_document])
        first += len(rows)
    return spans, seats, bin_of


def shuffled_within_buckets(blocks: DiskBlocks[DiskArray], seed: int) -> Spill:
    """Return an order in which every place keeps its bucket, and so every prefix its ratios."""
    buckets = Spill(np.int64, (rows.spans["bucket"][rows.bounds[:-1]] for rows in blocks))
    shuffled = sorted_by(
        (random_keys(seed, n), chunk_buckets) for chunk_buckets, n in _numbered(buckets)
    )[1]
    order = disk_arrays.permutation_on_disk(seed, len(blocks))
    dealt = sorted_by(zip(shuffled, order, strict=True))[1]
    return sorted_by(zip(sorted_by(_numbered(buckets))[1], dealt, strict=True))[1]

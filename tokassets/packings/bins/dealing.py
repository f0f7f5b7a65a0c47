"""The packer's two deals for lengths that stay on disk. They give the very bins that it gives."""

from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from tokassets.base.arrays import Integers, starts_of
from tokassets.base.randomness import derive_seed, random_keys
from tokassets.compute.disk_arrays import DiskArray, Spill, chunks, numbers_in, sorted_by
from tokassets.packings.bins import packer
from tokassets.packings.bins.problem import PatternCounts, count_bins, histogram

_Sliced = Callable[[slice], Integers]


def histogram_on_disk(lengths: DiskArray) -> tuple[Integers, Integers]:
    counted = Counter[int]()
    for sizes, counts in map(histogram, lengths):
        counted.update(dict(zip(sizes.tolist(), counts.tolist(), strict=True)))
    sizes, counts = np.array(sorted(counted.items()), dtype=np.int64).T.copy()
    return sizes, counts


def deal(lengths: DiskArray, longest: int, plan: PatternCounts, seed: int) -> Spill:
    """Return the `bin_of` of `pack_lengths`, given its plan."""
    firsts, repeats = packer.seat_runs(plan, seed)
    starts = starts_of(repeats)
    bins = _shuffled(count_bins(plan), derive_seed("bins", seed))

    def seats(ranks: Integers) -> Integers:
        runs = starts.searchsorted(ranks, "right") - 1
        return bins.take(firsts[runs] + ranks - starts[runs])

    ranked = map(seats, map(numbers_in, chunks(len(lengths))))
    return _seated(lengths, longest, derive_seed("samples", seed), ranked)


def deal_again(
    lengths: DiskArray, bin_of: DiskArray, bins: int, capacity: int, seed: int, most: int | None
) -> Spill:
    """Return what `repack` would, from arrays on disk."""
    sizes, counts = histogram_on_disk(lengths)
    if packer.has_few_equals(counts):
        # Each round of trades looks at every bin. The samples are fewer than 100 for each length.
        every, stored = (array.read(slice(None)) for array in (lengths, bin_of))
        return Spill(np.int64, [packer.repack(every, stored, capacity, seed, most)])
    longest, order = int(sizes[-1]), _shuffled(bins, derive_seed("order", seed))
    left = _ordered(bin_of.read, lengths.read, len(lengths), longest, derive_seed("leave", seed))
    return _seated(lengths, longest, derive_seed("arrive", seed), map(order.take, left))


def _seated(lengths: DiskArray, longest: int, seed: int, seats: Iterable[Integers]) -> Spill:
    """Return the seat of each sample, given the chunks of the seats by rank of length."""
    samples = _ordered(numbers_in, lengths.read, len(lengths), longest, seed)
    return sorted_by(zip(samples, seats, strict=True))[1]


def _shuffled(count: int, seed: int) -> Spill:
    return _ordered(numbers_in, lambda chunk: 0 * numbers_in(chunk), count, 0, seed)


def _ordered(items: _Sliced, values: _Sliced, count: int, largest: int, seed: int) -> Spill:
    """Return `items[order_by(values, seed)]`."""
    if packer.fits_words(count, largest):
        return sorted_by(
            (packer.words_of(values(chunk), chunk.start, count, largest, seed), items(chunk))
            for chunk in chunks(count)
        )[1]
    keys, shuffled = (
        sorted_by((random_keys(seed, numbers_in(chunk)), read(chunk)) for chunk in chunks(count))[1]
        for read in (values, items)
    )
    return sorted_by(zip(keys, shuffled, strict=True))[1]

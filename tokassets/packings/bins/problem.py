"""A packing problem as a histogram, and the plans that answer it."""

from dataclasses import dataclass

import numpy as np

from tokassets.base.arrays import Integers

Pattern = tuple[int, ...]  # the lengths that share a bin
PatternCounts = list[tuple[Pattern, int]]  # each with the number of bins that follow it


@dataclass(frozen=True)
class BinProblem:
    """A problem of bin packing.

    `counts[i]` samples are `sizes[i]` long, ascending. A bin holds at most `seats` of them.
    """

    sizes: Integers
    counts: Integers
    capacity: int
    seats: int

    @classmethod
    def of(cls, lengths: Integers, capacity: int, max_documents: int | None) -> "BinProblem":
        return cls.counted(*histogram(lengths), capacity, max_documents)

    @classmethod
    def counted(
        cls, sizes: Integers, counts: Integers, capacity: int, max_documents: int | None
    ) -> "BinProblem":
        """Return the histogram of at least one length, with limits cut down to what can be
        reached.
        """
        capacity = min(int(capacity), int(sizes @ counts))
        seats = min(capacity // int(sizes[0]), int(max_documents or capacity))
        return cls(sizes, counts, capacity, seats)

    @property
    def samples(self) -> int:
        return int(self.counts.sum())

    @property
    def tokens(self) -> int:
        return int(self.sizes @ self.counts)

    def counting_bound(self) -> int:
        """Return the largest of Martello and Toth's L2 and the bounds from how many fit a bin."""
        sizes, counts, capacity = self.sizes, self.counts, self.capacity
        samples_below = np.concatenate(([0], np.cumsum(counts)))
        tokens_below = np.concatenate(([0], np.cumsum(counts * sizes)))
        samples_from = samples_below[-1] - samples_below[:-1]
        by_seats = -(-samples_from // np.minimum(capacity // sizes, self.seats))

        # For each short size s: a sample longer than capacity - s shares its bin with none of s
        # or more, and the samples between the two need at least the bins that their tokens fill.
        short = np.flatnonzero(sizes <= capacity // 2)
        alone = np.searchsorted(sizes, capacity - sizes[short], side="right")
        between = tokens_below[alone] - tokens_below[short]
        by_tokens = samples_below[-1] - samples_below[alone] - (-between // capacity)
        return int(max(by_seats.max(), by_tokens.max(initial=0)))

    def with_counts(self, counts: Integers) -> "BinProblem":
        """Return the same bins for other numbers of samples."""
        return BinProblem(self.sizes[counts > 0], counts[counts > 0], self.capacity, self.seats)

    def rounded_up(self, unit: int) -> "BinProblem":
        """Return the problem in multiples of `unit`, such that any plan for it also fits this
        one.
        """
        # A length cut down to the capacity has a bin to itself, so it still fits.
        return self._resized(np.minimum(-(-self.sizes // unit), self.capacity // unit), unit)

    def rounded_down(self, unit: int) -> "BinProblem":
        """Return the problem in multiples of `unit`, such that any bound for it also bounds this
        one.
        """
        return self._resized(self.sizes // unit, unit)

    def _resized(self, sizes: Integers, unit: int) -> "BinProblem":
        distinct, starts = np.unique(sizes, return_index=True)
        counts = np.add.reduceat(self.counts, starts)
        kept = distinct > 0
        return BinProblem(distinct[kept], counts[kept], self.capacity // unit, self.seats)


def histogram(lengths: Integers) -> tuple[Integers, Integers]:
    """Return the distinct lengths, ascending, and how often each occurs."""
    if lengths.max() > len(lengths):
        return np.unique(lengths, return_counts=True)
    counts = np.bincount(lengths)
    return np.flatnonzero(counts), counts[counts > 0]


def count_bins(plan: PatternCounts) -> int:
    return sum(repeats for _, repeats in plan)

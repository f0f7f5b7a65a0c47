"""A packing problem as a histogram, the plans that answer it, and the checks on its input."""

from dataclasses import dataclass
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from tokassets.rows.spans import Integers

Pattern = tuple[int, ...]
"""The lengths that share a bin."""
PatternCounts = list[tuple[Pattern, int]]
"""Patterns, each with the number of bins that follow it."""


@dataclass(frozen=True)
class BinProblem:
    """`counts[i]` samples are `sizes[i]` long, ascending. A bin holds at most `seats` of them."""

    sizes: Integers
    counts: Integers
    capacity: int
    seats: int

    @classmethod
    def of(cls, lengths: Integers, capacity: int, max_documents: int | None) -> "BinProblem":
        """The histogram of at least one length, with limits cut down to what can be reached."""
        sizes, counts = histogram(lengths)
        capacity = min(int(capacity), int(sizes @ counts))
        seats = min(capacity // int(sizes[0]), int(max_documents or capacity))
        return cls(sizes, counts, capacity, seats)

    @property
    def samples(self) -> int:
        return int(self.counts.sum())

    @property
    def tokens(self) -> int:
        return int(self.sizes @ self.counts)

    def with_counts(self, counts: Integers) -> "BinProblem":
        """The same bins for other numbers of samples."""
        return BinProblem(self.sizes[counts > 0], counts[counts > 0], self.capacity, self.seats)

    def rounded_up(self, unit: int) -> "BinProblem":
        """In multiples of `unit`, such that any plan for the result also fits this problem."""
        # A length cut down to the capacity has a bin to itself, so it still fits.
        return self._resized(np.minimum(-(-self.sizes // unit), self.capacity // unit), unit)

    def rounded_down(self, unit: int) -> "BinProblem":
        """In multiples of `unit`, such that any bound for the result also bounds this problem."""
        return self._resized(self.sizes // unit, unit)

    def _resized(self, sizes: Integers, unit: int) -> "BinProblem":
        distinct, starts = np.unique(sizes, return_index=True)
        counts = np.add.reduceat(self.counts, starts)
        kept = distinct > 0
        return BinProblem(distinct[kept], counts[kept], self.capacity // unit, self.seats)


def histogram(lengths: Integers) -> tuple[Integers, Integers]:
    """The distinct lengths, ascending, and how often each occurs."""
    if lengths.max() > len(lengths):
        return np.unique(lengths, return_counts=True)
    counts = np.bincount(lengths)
    return np.flatnonzero(counts), counts[counts > 0]


def count_bins(plan: PatternCounts) -> int:
    return sum(repeats for _, repeats in plan)


def checked_integers(name: str, values: ArrayLike) -> Integers:
    """`values` as a flat int64 array, or a ValueError that calls them `name`."""
    array = np.asarray(values)
    if array.ndim != 1:
        raise ValueError(f"{name} must be one-dimensional, but has shape {array.shape}.")
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"{name} must be integers of at most 64 bits, not {array.dtype}.")
    if array.size and array.dtype == np.uint64 and int(array.max()) >= 2**63:
        raise ValueError(f"{name} must be below 2**63, but one is {int(array.max()):,}.")
    return array.astype(np.int64, copy=False)


def checked_lengths(lengths: ArrayLike, capacity: int, max_documents: int | None) -> Integers:
    """`lengths` as int64, or a ValueError unless every one of them can be packed."""
    _require_positive("capacity", capacity)
    if max_documents is not None:
        _require_positive("max_documents", max_documents)
    array = checked_integers("lengths", lengths)
    if not array.size:
        return array
    shortest, longest = int(array.argmin()), int(array.argmax())
    if array[shortest] < 1:
        raise ValueError(
            f"lengths must be positive, but lengths[{shortest}] is {array[shortest]:,}; "
            "drop empty samples first."
        )
    if int(array[longest]) > capacity:
        raise ValueError(
            f"lengths[{longest}] is {array[longest]:,}, over the capacity of {capacity:,}; "
            "split, truncate or drop it first."
        )
    if int(array[longest]) * array.size >= 2**61:
        raise ValueError(f"lengths up to {array[longest]:,} are too large to sum in 64 bits.")
    return array


def _require_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")


def counting_bound(problem: BinProblem) -> int:
    """The largest of Martello and Toth's L2 and the bounds from how many samples fit a bin."""
    sizes, counts, capacity = problem.sizes, problem.counts, problem.capacity
    samples_below = np.concatenate(([0], np.cumsum(counts)))
    tokens_below = np.concatenate(([0], np.cumsum(counts * sizes)))
    samples_from = samples_below[-1] - samples_below[:-1]
    by_seats = -(-samples_from // np.minimum(capacity // sizes, problem.seats))

    # For each short size s: a sample longer than capacity - s shares its bin with none of s or
    # more, and the samples between the two need at least the bins that their tokens fill.
    short = np.flatnonzero(sizes <= capacity // 2)
    alone = np.searchsorted(sizes, capacity - sizes[short], side="right")
    between = tokens_below[alone] - tokens_below[short]
    by_tokens = samples_below[-1] - samples_below[alone] - (-between // capacity)
    return int(max(by_seats.max(), by_tokens.max(initial=0)))

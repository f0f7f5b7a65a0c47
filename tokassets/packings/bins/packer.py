"""From lengths to bins, and from stored bins to another epoch's: as many, with other companions."""

from dataclasses import dataclass
from itertools import chain
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokassets.base.arrays import Integers
from tokassets.base.randomness import derive_seed, random_keys
from tokassets.packings.bins.greedy import best_fit_decreasing, mixed_fill
from tokassets.packings.bins.problem import BinProblem, PatternCounts, count_bins, histogram
from tokassets.reading.spans import ranges

_CHUNK = 1 << 16
_MIN_RANDOM_BITS = 12
_PLENTY = 100  # samples of each length, on average, from which trading equals is enough
_MAX_ROUNDS = 48
_SAMPLE_ROUNDS = 3_000_000  # bounds the work of all rounds together
_OFFERS = 8192


def order_by(values: Integers, seed: int) -> Integers:
    """Return the indexes that sort non-negative `values`, with equal values in a seeded random
    order.
    """
    count, largest = len(values), int(values.max(initial=0))
    if not fits_words(count, largest):
        return np.lexsort((random_keys(seed, np.arange(count)), values))
    words = np.empty(count, dtype=np.uint64)
    for start in range(0, count, _CHUNK):
        chunk = slice(start, start + _CHUNK)
        words[chunk] = words_of(values[chunk], start, count, largest, seed)
    words.sort()
    words &= np.uint64((1 << count.bit_length()) - 1)
    return words.view(np.int64)


def fits_words(count: int, largest: int) -> bool:
    return count.bit_length() + max(1, largest.bit_length()) + _MIN_RANDOM_BITS <= 64


def words_of(
    values: Integers, first: int, count: int, largest: int, seed: int
) -> NDArray[np.uint64]:
    """Return words that sort as the values do.

    A word is the value, random bits and the index. No two are equal, so any sort agrees.

    `values` are those from the index `first` on, of `count` in all.
    """
    index_bits, value_bits = count.bit_length(), max(1, largest.bit_length())
    indexes = np.arange(first, first + len(values), dtype=np.uint64)
    noise = random_keys(seed, indexes) >> np.uint64(value_bits + index_bits)
    high = values.astype(np.uint64) << np.uint64(64 - value_bits)
    words: NDArray[np.uint64] = high | noise << np.uint64(index_bits) | indexes
    return words


def shuffled(count: int, seed: int) -> Integers:
    """Return the numbers below `count` in a seeded random order."""
    return order_by(np.broadcast_to(np.int64(0), count), seed)


@dataclass(frozen=True, eq=False)
class BinPacking:
    """Where each sample goes, and how far that can be from the optimum."""

    bin_of: Integers
    """For each sample, a number below `bins`. Bins are in shuffled order, and none is empty."""
    bins: int
    lower_bound: int
    """No packing of these lengths has fewer bins. Proved in integer arithmetic."""
    solver: str | None
    """The version of highspy if it shaped the plan; another version may give another plan."""


def pack_lengths(
    lengths: ArrayLike, capacity: int, seed: int = 0, max_documents: int | None = None
) -> BinPacking:
    """Pack samples whole into bins of `capacity`, with at most `max_documents` in each.

    Never uses more bins than best-fit-decreasing. The same arguments give the same packing on any
    machine, unless `solver` is set. Raise ValueError unless the lengths are a flat sequence of
    integers from 1 to `capacity`.
    """
    lengths = checked_lengths(lengths, capacity, max_documents)
    if not lengths.size:
        return BinPacking(np.empty(0, dtype=np.int64), bins=0, lower_bound=0, solver=None)
    plan, lower_bound, solver = plan_bins(BinProblem.of(lengths, capacity, max_documents), seed)
    return BinPacking(_deal(lengths, plan, seed), count_bins(plan), lower_bound, solver)


def plan_bins(problem: BinProblem, seed: int) -> tuple[PatternCounts, int, str | None]:
    """Return a plan, with the `lower_bound` and the `solver` of a `BinPacking`."""
    lower_bound, solver = problem.counting_bound(), None
    plan = mixed_fill(problem, derive_seed("mixed fill", seed))
    if count_bins(plan) > lower_bound:
        plan = min(plan, best_fit_decreasing(problem), key=count_bins)
    # A last bin is not worth the solver's time, nor a plan that depends on its version.
    if count_bins(plan) > lower_bound + 1:
        from tokassets.packings.bins.solver import refine

        plan, lower_bound, solver = refine(problem, plan, lower_bound)
    return plan, lower_bound, solver


def seat_runs(plan: PatternCounts, seed: int) -> tuple[Integers, Integers]:
    """Return the plan's seats by length, as runs of bins: the first of each run, and how many."""
    sizes = np.fromiter(chain.from_iterable(pattern for pattern, _ in plan), dtype=np.int64)
    repeats = np.array([repeats for _, repeats in plan], dtype=np.int64)
    pattern_of = np.repeat(np.arange(len(plan)), [len(pattern) for pattern, _ in plan])
    pattern_of = pattern_of[order_by(sizes, derive_seed("seats", seed))]
    return (np.cumsum(repeats) - repeats)[pattern_of], repeats[pattern_of]


def _deal(lengths: Integers, plan: PatternCounts, seed: int) -> Integers:
    """Match samples to seats by rank of length, which also serves a plan in coarser units."""
    seats = ranges(*seat_runs(plan, seed))
    seats = shuffled(count_bins(plan), derive_seed("bins", seed))[seats]
    bin_of = np.empty(len(lengths), dtype=np.int64)
    bin_of[order_by(lengths, derive_seed("samples", seed))] = seats
    return bin_of


def repack(
    lengths: ArrayLike,
    bin_of: ArrayLike,
    capacity: int,
    seed: int,
    max_documents: int | None = None,
) -> Integers:
    """Return a new bin for each sample: valid, in the same number of bins, none of them empty.

    Samples of equal length trade places. Where those are few, bins also trade groups of samples
    whose sums are equal or within their slack. The result depends on the arguments alone. Raise
    ValueError unless `bin_of` is itself a valid packing.
    """
    lengths = checked_lengths(lengths, capacity, max_documents)
    stored = checked_integers("bin_of", bin_of)
    seats = min(int(max_documents or len(lengths)), len(lengths))
    bins = _checked_bins(lengths, stored, capacity, seats)
    if not bins:
        return stored.copy()
    places = stored[order_by(lengths, derive_seed("leave", seed))]
    places = shuffled(bins, derive_seed("order", seed))[places]
    result = np.empty_like(stored)
    result[order_by(lengths, derive_seed("arrive", seed))] = places
    if bins > 1 and has_few_equals(histogram(lengths)[1]):
        capacity = min(int(capacity), int(lengths.sum()))
        for turn in range(min(_MAX_ROUNDS, 1 + _SAMPLE_ROUNDS // len(lengths))):
            _trade(lengths, result, capacity, seats, derive_seed("trade", seed, turn))
    return result


def has_few_equals(counts: Integers) -> bool:
    """Say whether `repack` trades groups, given how often each length occurs."""
    return int(counts.sum()) < _PLENTY * len(counts)


def _checked_bins(lengths: Integers, bin_of: Integers, capacity: int, seats: int) -> int:
    if len(bin_of) != len(lengths):
        raise ValueError(f"bin_of has {len(bin_of):,} entries for {len(lengths):,} lengths.")
    if not len(bin_of):
        return 0
    if bin_of.min() < 0 or bin_of.max() >= len(bin_of) or not (held := np.bincount(bin_of)).all():
        raise ValueError("bin_of must number its bins from 0, and leave none empty.")
    if held.max() > seats:
        raise ValueError(f"bin {held.argmax()} holds {held.max():,} samples, over max_documents.")
    fill = np.zeros(len(held), dtype=np.int64)
    np.add.at(fill, bin_of, lengths)
    if int(fill.max()) > capacity:
        raise ValueError(f"bin {fill.argmax()} holds {fill.max():,}, over the capacity.")
    return len(held)


def _trade(lengths: Integers, bin_of: Integers, capacity: int, seats: int, seed: int) -> None:
    """Trade samples between bins.

    Each bin offers random groups of its samples, and trades at most one, in place.
    """
    members = order_by(bin_of, derive_seed("members", seed))
    held = np.bincount(bin_of)
    firsts = np.cumsum(held) - held
    before = np.concatenate(([0], np.cumsum(lengths[members])))
    slack = capacity - (before[firsts + held] - before[firsts])

    # An offer is a stretch of a bin's shuffled members: never all of them, unless there is one.
    offers_each = max(2, min(_OFFERS, 8 * len(lengths)) // len(held))
    owner = np.tile(np.arange(len(held)), offers_each)
    keys = random_keys(derive_seed("offers", seed), np.arange(len(owner)))
    noise = (keys >> np.uint64(1)).astype(np.int64)
    size = 1 + (noise >> 32) % np.maximum(1, held[owner] - 1)
    start = firsts[owner] + noise % (held[owner] - size + 1)
    tokens = before[start + size] - before[start]

    by_tokens = order_by(tokens, derive_seed("match", seed))
    light, heavy = by_tokens[:-1], by_tokens[1:]
    extra = size[heavy] - size[light]
    possible = np.flatnonzero(
        (owner[light] != owner[heavy])
        & (tokens[heavy] - tokens[light] <= slack[owner[light]])
        & (held[owner[light]] + extra <= seats)
        & (held[owner[heavy]] - extra <= seats)
    )
    possible = possible[shuffled(len(possible), derive_seed("priority", seed))]
    light, heavy = light[possible], heavy[possible]

    # A trade goes ahead if it is the first choice of both its bins.
    rank = np.arange(len(possible))
    first_choice = np.full(len(held), len(possible))
    np.minimum.at(first_choice, owner[light], rank)
    np.minimum.at(first_choice, owner[heavy], rank)
    agreed = (first_choice[owner[light]] == rank) & (first_choice[owner[heavy]] == rank)
    for given, to in ((light[agreed], heavy[agreed]), (heavy[agreed], light[agreed])):
        bin_of[members[ranges(start[given], size[given])]] = np.repeat(owner[to], size[given])


def checked_integers(name: str, values: ArrayLike) -> Integers:
    """Return `values` as a flat int64 array, or a ValueError that calls them `name`."""
    array = np.asarray(values)
    if array.ndim != 1:
        raise ValueError(f"{name} must be one-dimensional, but has shape {array.shape}.")
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"{name} must be integers of at most 64 bits, not {array.dtype}.")
    if array.size and array.dtype == np.uint64 and int(array.max()) >= 2**63:
        raise ValueError(f"{name} must be below 2**63, but one is {int(array.max()):,}.")
    return array.astype(np.int64, copy=False)


def checked_lengths(lengths: ArrayLike, capacity: int, max_documents: int | None) -> Integers:
    """Return `lengths` as int64, or a ValueError unless every one of them can be packed."""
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

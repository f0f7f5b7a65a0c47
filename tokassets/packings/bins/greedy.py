"""The two quick planners: best-fit-decreasing, and mixed fill."""

from collections import Counter
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import chain, count
from typing import NamedTuple

import numpy as np

from tokassets.base.randomness import random_keys
from tokassets.packings.bins.problem import BinProblem, Pattern, PatternCounts

_MAX_CAPACITY = 1 << 20  # the stock has an entry for every length; above this, lengths are coarser
_PATTERNS = 4096  # a pattern fills at most this fraction of the bins, so that bins stay varied
_DRAW_TRIES = 8
_LOOSE_TRIES = 12
_PAIR_WINDOW = 2048
_PAIR_WINDOWS = 16  # searched at most, so that a room no pair fills stays cheap


class _Contents(NamedTuple):
    """A linked list, so that adding to a bin never copies what it holds."""

    size: int
    copies: int
    earlier: "_Contents | None"


class _BinGroup(NamedTuple):
    """Bins opened one after another that hold the same lengths. Ordered by fit, then by age."""

    room: int
    first: int
    bins: int
    seats: int
    contents: _Contents | None


def best_fit_decreasing(problem: BinProblem) -> PatternCounts:
    """Return the bins given by placing each sample, longest first, in the oldest of the tightest
    bins.
    """
    shortest = int(problem.sizes[0])
    fitting = [_BinGroup(problem.capacity, 0, problem.samples, problem.seats, None)]
    waiting: list[tuple[int, _BinGroup]] = []  # too full for the present size, the roomiest first
    closed: list[_BinGroup] = []
    for size, left in zip(problem.sizes[::-1].tolist(), problem.counts[::-1].tolist(), strict=True):
        while waiting and -waiting[0][0] >= size:
            heappush(fitting, heappop(waiting)[1])
        while left:
            room, first, bins, seats, contents = heappop(fitting)
            # A bin that takes a sample becomes the tightest, so it takes all that it can.
            copies = min(room // size, seats, left)
            used = min(bins, left // copies)
            left -= used * copies
            if used < bins:
                heappush(fitting, _BinGroup(room, first + used, bins - used, seats, contents))
            contents = _Contents(size, copies, contents)
            run = _BinGroup(room - copies * size, first, used, seats - copies, contents)
            if not run.seats or run.room < shortest:
                closed.append(run)
            elif run.room < size:
                heappush(waiting, (-run.room, run))
            else:
                heappush(fitting, run)
    runs = closed + fitting + [run for _, run in waiting]
    return [(_pattern(run.contents), run.bins) for run in runs if run.contents]


def _pattern(contents: _Contents | None) -> Pattern:
    sizes: list[int] = []
    while contents:
        size, copies, contents = contents
        sizes += [size] * copies
    return tuple(sizes)


def mixed_fill(problem: BinProblem, seed: int) -> PatternCounts:
    """Return a plan whose lengths, in sorted order, stand for the problem's.

    Integer arithmetic only.
    """
    if problem.capacity > _MAX_CAPACITY:
        problem = problem.rounded_up(-(-problem.capacity // _MAX_CAPACITY))
    stock = _Stock(problem, seed)
    bins = max(stock.tokens // problem.capacity, stock.samples // problem.seats)
    max_repeats = max(1, bins // _PATTERNS)
    plan: PatternCounts = []
    while stock.samples:
        pattern = stock.take_pattern()
        plan.append((tuple(pattern), stock.repeat(pattern, max_repeats)))
    return plan


class _Stock:
    """The samples not yet planned, by length."""

    def __init__(self, problem: BinProblem, seed: int) -> None:
        self.samples, self.tokens = problem.samples, problem.tokens
        self._problem = problem
        self._array = np.zeros(problem.capacity + 1, dtype=np.int64)
        self._array[problem.sizes] = problem.counts
        # Two more views of the counts: one quick to index from Python, one quick to search.
        self._counts = self._array.data
        self._present = bytearray((self._array > 0).tobytes())
        self._shortest, self._longest = int(problem.sizes[0]), int(problem.sizes[-1])
        self._draws = chain.from_iterable(self._batches(seed))

    def take_pattern(self) -> list[int]:
        """Remove one bin's worth: the longest sample, drawn ones, and those that close it."""
        capacity, seats = self._problem.capacity, self._problem.seats
        mean = self.tokens // self.samples
        self._shortest = self._present.find(1, self._shortest)
        self._longest = self._present.rfind(1, 0, self._longest + 1)
        pattern: list[int] = []
        room = capacity - self._take(self._longest, pattern)
        if seats * mean < 2 * capacity and seats < capacity // self._shortest:
            room = self._draw_for_seats(pattern, room, mean)
        else:
            room = self._draw_for_room(pattern, room, mean)
        while room and len(pattern) < seats:
            closers = self._closers(room, seats - len(pattern))
            if not closers:
                break
            for size in closers:
                room -= self._take(size, pattern)
        self.samples -= len(pattern)
        self.tokens -= capacity - room
        return pattern

    def repeat(self, pattern: list[int], max_repeats: int) -> int:
        """Remove further copies of a pattern just taken, and return how many bins it now fills."""
        counts = self._counts
        more = max_repeats - 1
        for size in pattern:
            if counts[size] < more:
                more = counts[size]
            if not more:
                return 1
        if len(set(pattern)) < len(pattern):
            more = min(more, *(counts[size] // each for size, each in Counter(pattern).items()))
        for size in pattern:
            counts[size] = left = counts[size] - more
            if not left:
                self._present[size] = 0
        self.samples -= more * len(pattern)
        self.tokens -= more * sum(pattern)
        return 1 + more

    def _batches(self, seed: int) -> Iterator[list[int]]:
        """Yield lengths in proportion to their counts when the batch was drawn.

        Some run out later.
        """
        sizes = self._problem.sizes
        batch = max(64, len(sizes) // 8)
        for start in count(0, batch):
            ends = np.cumsum(self._array[sizes])
            places = random_keys(seed, np.arange(start, start + batch)) % np.uint64(ends[-1] or 1)
            yield sizes[np.searchsorted(ends[:-1], places.astype(np.int64), side="right")].tolist()

    def _take(self, size: int, pattern: list[int]) -> int:
        pattern.append(size)
        self._counts[size] -= 1
        if not self._counts[size]:
            self._present[size] = 0
        return size

    def _draw(self, limit: int) -> int:
        """Return a length in stock of at most `limit`, or 0 if a few draws find none."""
        if limit >= self._shortest:
            for _ in range(_DRAW_TRIES):
                size = next(self._draws)
                if size <= limit and self._present[size]:
                    return size
        return 0

    def _draw_for_room(self, pattern: list[int], room: int, mean: int) -> int:
        """Draw until about two samples' room is left, and return that room."""
        enough, seats = 5 * mean // 2, self._problem.seats - len(pattern) - 2
        if room <= enough or seats <= 0:
            return room
        # Most samples pass through here, so `_draw` and `_take` are written out, for speed.
        counts, misses = self._counts, 0
        for size in self._draws:
            left = counts[size]
            if left and size + mean <= room:
                pattern.append(size)
                counts[size] = left - 1
                if left == 1:
                    self._present[size] = 0
                room -= size
                seats -= 1
                misses = 0
                if room <= enough or not seats:
                    break
            elif (misses := misses + 1) == _DRAW_TRIES:
                break
        return room

    def _draw_for_seats(self, pattern: list[int], room: int, mean: int) -> int:
        """Draw so that room and seats run out together, until two seats are left."""
        seats = min(self._problem.seats, -(-self._problem.capacity // mean))
        for left in range(seats - 1, 2, -1):
            share = room // left
            limit = min(room, 2 * share - self._shortest)
            drawn = [self._draw(limit) for _ in range(3 if share > mean else 1)]
            size = min((abs(size - share), size) for size in drawn if size)[1] if any(drawn) else 0
            size = size or self._longest_within(share)
            if not size:
                break
            room -= self._take(size, pattern)
        return room

    def _longest_within(self, room: int) -> int:
        return max(0, self._present.rfind(1, self._shortest, min(room, self._longest) + 1))

    def _closers(self, room: int, seats: int) -> tuple[int, ...]:
        """Return one or two lengths that fill `room`, else that leave little; none if nothing
        fits.
        """
        single = room if self._present[room] else self._longest_within(room)
        if not single:
            return ()
        # Where seats are what runs out, a pair is better than one sample of the same length.
        crowded = self.samples * self._problem.capacity > self.tokens * self._problem.seats
        if seats == 1 or room < 2 * self._shortest or (single == room and not crowded):
            return (single,)
        return self._exact_pair(room) or self._loose_fit(room, single)

    def _exact_pair(self, room: int) -> tuple[int, ...]:
        """Return the most plentiful two lengths that sum to `room`, from the first such window."""
        half = room // 2
        starts = range(max(self._shortest, room - self._longest), half + 1, _PAIR_WINDOW)
        for start in starts[:: 1 + len(starts) // _PAIR_WINDOWS]:
            stop = min(start + _PAIR_WINDOW, half + 1)
            pairs = self._array[start:stop] * self._array[room - start : room - stop : -1]
            if 2 * (stop - 1) == room and self._counts[half] == 1:
                pairs[-1] = 0
            best = int(pairs.argmax())
            if pairs[best]:
                return (start + best, room - start - best)
        return ()

    def _loose_fit(self, room: int, single: int) -> tuple[int, ...]:
        """Return the fullest of `single` and of a few pairs, spread over the lengths that fit."""
        best: tuple[int, ...] = (single,)
        first = self._longest_within(room - self._shortest)
        step = max(1, (first - room // 2) // _LOOSE_TRIES)
        for _ in range(_LOOSE_TRIES + 1):
            if not first:
                break
            second = self._longest_within(room - first)
            if second == first and self._counts[first] == 1:
                second = self._longest_within(first - 1)
            if second and first + second > sum(best):
                best = (first, second)
            first = self._longest_within(max(0, first - step))
        return best

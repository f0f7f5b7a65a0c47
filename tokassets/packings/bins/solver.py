"""Plans and bounds from the LP relaxation, whose columns an exact knapsack finds."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import highspy
import numpy as np

from tokassets.base.arrays import Integers
from tokassets.packings.bins.greedy import best_fit_decreasing
from tokassets.packings.bins.problem import BinProblem, Pattern, PatternCounts, count_bins

_MAX_COUNTED_SEATS = 16  # each counted seat costs a pass over every size and room
_SCALE = 1 << 30  # duals become integers, so that the bound does not rest on the solver's rounding
_ROUNDS = 150
_PIVOTS = 30_000
_PRICING_CELLS = 400_000_000  # of all the knapsack tables together
_COLUMNS_PER_ROUND = 150
_PRIMAL_SIMPLEX = 4
_MAX_SIZES = 512
_MAX_CAPACITY = 4096
_MAX_DIVES = 40


def table_cells(problem: BinProblem) -> int:
    """Return the most work that one call of `best_fillings` does."""
    passes = problem.seats if problem.seats <= _MAX_COUNTED_SEATS else 1
    return passes * problem.capacity * len(problem.sizes)


def best_fillings(problem: BinProblem, values: Integers, above: int) -> tuple[int, list[list[int]]]:
    """Return a value that no bin exceeds, and valid bins worth more than `above`, the best first.

    A bin is a list of indexes into `problem.sizes`. At most one is built around each size.
    """
    # A size worth no more than a shorter one is never needed to complete a bin.
    useful = np.flatnonzero(values > np.maximum.accumulate(np.concatenate(([0], values[:-1]))))
    sizes, capacity = problem.sizes, problem.capacity
    if not useful.size:
        return 0, []
    if problem.seats <= _MAX_COUNTED_SEATS:
        best, choices = _by_seat(sizes[useful], values[useful], capacity, problem.seats - 1)
    else:
        best, choice = _by_room(sizes[useful], values[useful], capacity)
        choices = [choice] * min(problem.seats - 1, capacity)
    totals = values + best[capacity - sizes]
    rows, size_of, fillings = useful.tolist(), sizes.tolist(), []
    for row in np.argsort(-totals, kind="stable")[: int((totals > above).sum())].tolist():
        filling, room = [row], capacity - size_of[row]
        for choice in choices:
            if choice[room] < 0:
                break
            filling.append(rows[choice[room]])
            room -= size_of[filling[-1]]
        fillings.append(filling)
    return int(totals.max()), fillings


def _by_room(sizes: Integers, values: Integers, capacity: int) -> tuple[Integers, list[int]]:
    """Return, for each room, the best value of any number of samples, and one of them (or -1)."""
    best = np.zeros(capacity + 1, dtype=np.int64)
    choice = [-1] * (capacity + 1)
    fitting = np.searchsorted(sizes, np.arange(capacity + 1), side="right").tolist()
    for room in range(int(sizes[0]), capacity + 1):
        totals = values[: fitting[room]] + best[room - sizes[: fitting[room]]]
        choice[room] = int(totals.argmax())
        best[room] = totals[choice[room]]
    return best, choice


def _by_seat(
    sizes: Integers, values: Integers, capacity: int, seats: int
) -> tuple[Integers, list[list[int]]]:
    """Return the best values of at most `seats` samples, and the choices for each count of
    seats.
    """
    rest = np.arange(capacity + 1)[:, None] - sizes
    gains = np.where(rest >= 0, values, 0)
    rest = np.maximum(rest, 0)
    best = np.zeros(capacity + 1, dtype=np.int64)
    choices = []
    for _ in range(seats):
        totals = gains + best[rest]
        best = totals.max(axis=1)
        choices.append(np.where(best > 0, totals.argmax(axis=1), -1).tolist())
    return best, choices[::-1]


class Relaxation:
    """Fractional bins that cover a problem. A seat may go to a sample shorter than planned."""

    def __init__(self, problem: BinProblem, patterns: Iterable[Pattern]) -> None:
        self._problem = problem
        self._rounds_left = min(_ROUNDS, _PRICING_CELLS // table_cells(problem))
        self._pivots_left = _PIVOTS
        self._columns: dict[Pattern, None] = {}
        self._highs = highspy.Highs()
        self._highs.setOptionValue("output_flag", False)
        self._highs.setOptionValue("solver", "simplex")
        self._highs.setOptionValue("simplex_strategy", _PRIMAL_SIMPLEX)
        self._highs.setOptionValue("presolve", "off")
        for _ in problem.sizes:
            self._highs.addRow(0, highspy.kHighsInf, 0, [], [])
        # Handing a seat down keeps the duals in order of length, which saves most of the rounds.
        for row in range(1, len(problem.sizes)):
            self._highs.addCol(0, 0, highspy.kHighsInf, 2, [row - 1, row], [1, -1])
        for row, size in enumerate(problem.sizes.tolist()):
            self._add([row] * min(problem.capacity // size, problem.seats))
        for pattern in patterns:
            self._add(np.searchsorted(problem.sizes, pattern).tolist())

    @property
    def solver(self) -> str:
        return str(self._highs.version())

    def solve(self, counts: Integers) -> tuple[int, list[tuple[Pattern, float]]]:
        """Return a certified bound for these counts, and patterns with their fractional repeats.

        Once the budget is spent the bound may be weak, and there may be no patterns.
        """
        highs, sizes = self._highs, self._problem.sizes
        for row, count in enumerate(counts.tolist()):
            highs.changeRowBounds(row, count, highspy.kHighsInf)
        bound = 0
        repeats: list[float] = []
        while self._pivots_left > 0:
            highs.setOptionValue("simplex_iteration_limit", self._pivots_left)
            highs.run()
            self._pivots_left -= max(1, highs.getInfo().simplex_iteration_count)
            if highs.getModelStatus() != highspy.HighsModelStatus.kOptimal:
                break
            solution = highs.getSolution()
            repeats = solution.col_value[len(sizes) - 1 :]
            if not self._rounds_left:
                break
            self._rounds_left -= 1
            values = (np.clip(solution.row_dual, 0, 1) * _SCALE).astype(np.int64)
            most, fillings = best_fillings(self._problem, values, above=_SCALE + 128)
            # Whatever the values, no bin holds more than `most` of their total (Farley's bound).
            total = sum(v * c for v, c in zip(values.tolist(), counts.tolist(), strict=True))
            bound = max(bound, -(-total // max(1, most)))
            if sum(repeats) <= bound - 0.5 or not self._add_some(fillings):
                break
        return bound, [
            (tuple(sizes[list(rows)].tolist()), share)
            for rows, share in zip(self._columns, repeats, strict=False)
            if share > 1e-6
        ]

    def _add_some(self, fillings: list[list[int]]) -> bool:
        step = -(-len(fillings) // _COLUMNS_PER_ROUND) or 1
        return sum(self._add(filling) for filling in fillings[::step]) > 0

    def _add(self, rows: list[int]) -> bool:
        column = tuple(sorted(rows, reverse=True))
        if column in self._columns:
            return False
        self._columns[column] = None
        copies = Counter(column)
        self._highs.addCol(1, 0, highspy.kHighsInf, len(copies), [*copies], [*copies.values()])
        return True


class Refinement(NamedTuple):
    """A plan and a bound. `solver` is None where the plan is the one that was given."""

    plan: PatternCounts
    lower_bound: int
    solver: str | None


def refine(problem: BinProblem, plan: PatternCounts, lower_bound: int) -> Refinement:
    """Return a plan and a bound, neither worse than those given."""
    unit = -(-problem.capacity // _MAX_CAPACITY)
    if len(problem.rounded_up(unit).sizes) > _MAX_SIZES:
        unit = -(-problem.capacity // _MAX_SIZES)
    result = Refinement(plan, lower_bound, None)
    coarse = problem.rounded_up(unit)
    if coarse.counting_bound() < count_bins(plan):
        relaxation = _seeded(coarse)
        bound, rounded = _dive(relaxation, coarse)
        if count_bins(rounded) < count_bins(plan):
            result = Refinement(rounded, lower_bound, relaxation.solver)
        if unit == 1:
            return result._replace(lower_bound=max(lower_bound, bound))
    relaxed = problem.rounded_down(unit)
    if (
        count_bins(result.plan) > lower_bound + 1
        and relaxed.samples
        and count_bins(best_fit_decreasing(relaxed)) > lower_bound
    ):
        bound, _ = _seeded(relaxed).solve(relaxed.counts)
        result = result._replace(lower_bound=max(lower_bound, bound))
    return result


def _seeded(problem: BinProblem) -> Relaxation:
    return Relaxation(problem, (pattern for pattern, _ in best_fit_decreasing(problem)))


def _dive(relaxation: Relaxation, problem: BinProblem) -> tuple[int, PatternCounts]:
    """Return the relaxation's bound, and the best plan met while fixing its bins and solving
    again.
    """
    counts = problem.counts.copy()
    bound, shares = relaxation.solve(counts)
    best = best_fit_decreasing(problem)
    fixed: PatternCounts = []
    for _ in range(_MAX_DIVES):
        if not shares:
            break
        whole = [(pattern, int(share + 1e-6)) for pattern, share in shares if share + 1e-6 >= 1]
        if not whole:
            shares.sort(key=lambda entry: -entry[1])
            whole = [(pattern, 1) for pattern, _ in shares[: 1 + len(shares) // 12]]
        fixed += _seat(whole, problem.sizes, counts)
        rest = best_fit_decreasing(problem.with_counts(counts)) if counts.any() else []
        best = min(best, fixed + rest, key=count_bins)
        if count_bins(best) <= bound or not rest:
            break
        rest_bound, shares = relaxation.solve(counts)
        if count_bins(fixed) + rest_bound >= count_bins(best):
            break
    return bound, best


def _seat(wanted: PatternCounts, sizes: Integers, counts: Integers) -> PatternCounts:
    """Give each seat the longest sample left that fits it, taking the samples from `counts`."""
    left = Counter(dict(zip(sizes.tolist(), counts.tolist(), strict=True)))
    present = sizes[counts > 0].tolist()
    plan: PatternCounts = []
    for seats, bins in wanted:
        while bins:
            taken: list[int] = []
            for seat in seats:
                if place := bisect_right(present, seat):
                    taken.append(present[place - 1])
                    left[taken[-1]] -= 1
                    if not left[taken[-1]]:
                        del present[place - 1]
            if not taken:
                break
            copies = Counter(taken)
            more = min(bins - 1, *(left[size] // each for size, each in copies.items()))
            for size, each in copies.items():
                left[size] -= more * each
                if more and not left[size]:
                    present.remove(size)
            plan.append((tuple(taken), 1 + more))
            bins -= 1 + more
    counts[:] = np.fromiter(left.values(), dtype=np.int64)
    return plan

"""The packer's two deals, on the workers. They give the very bins that it gives in memory.

A plan has a seat for each rank of length. So the samples are sorted by length, with equal ones in a
seeded order, and each task then knows the ranks, and so the bins, of its own.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from tokassets.base.arrays import Integers, Records, starts_of
from tokassets.base.randomness import derive_seed, random_keys
from tokassets.compute.disk_arrays import ScratchArray
from tokassets.compute.shuffle import Group
from tokassets.packings import methods, sorting
from tokassets.packings.bins import packer
from tokassets.packings.bins.problem import BinProblem, count_bins, histogram
from tokassets.packings.settings import ResolvedPacking
from tokassets.packings.sorting import Places, Spread, Workspace, entries, placed
from tokassets.reading.spans import SPAN, joined
from tokassets.store.manifest import Ledger

# Yields spans that fit a block, each with the bin that it has so far. Before any deal that is 0.
SampleReader = Callable[[Ledger], Iterable[tuple[Records, Integers]]]
_Task = tuple[SampleReader, int]  # with the number of its first sample
_Seats = Callable[[Integers], Integers]  # the bins of some consecutive ranks


@dataclass(frozen=True)
class Samples:
    tasks: list[_Task]
    sizes: Integers  # the distinct lengths, in multiples and ascending
    counts: Integers
    settings: ResolvedPacking

    def __len__(self) -> int:
        return int(self.counts.sum())

    @property
    def capacity(self) -> int:
        return self.settings.seq_len // self.settings.pad_multiple

    def ranking(self, seed: int) -> "_Ranking":
        return _Ranking(len(self), int(self.sizes[-1]), seed)


def counted(
    work: Workspace, readers: list[SampleReader], settings: ResolvedPacking, ledger: Ledger
) -> Samples:
    by_size = np.zeros(settings.seq_len // settings.pad_multiple + 1, np.int64)
    by_reader = np.zeros(len(readers), np.int64)
    with closing(work.pool.start(partial(_count, settings.pad_multiple), readers)) as finished:
        ledgers = {}
        for number, (histograms, ledgers[number]) in finished:
            for sizes, counts in histograms:
                by_size[sizes] += counts
                by_reader[number] += counts.sum()
    for number in sorted(ledgers):
        ledger.absorb(ledgers[number])
    tasks = [*zip(readers, starts_of(by_reader).tolist(), strict=False)]
    return Samples(tasks, np.flatnonzero(by_size), by_size[by_size > 0], settings)


def _count(multiple: int, read: SampleReader) -> tuple[list[tuple[Integers, Integers]], Ledger]:
    ledger = Ledger()
    parts = (spans for spans, _ in read(ledger) if len(spans))
    return [histogram(methods.seats(spans, multiple)) for spans in parts], ledger


@dataclass(frozen=True)
class _Ranking:
    """The order of `packer.order_by`, for so many values."""

    count: int
    largest: int
    seed: int

    @property
    def _value_bits(self) -> int:
        return max(1, self.largest.bit_length())

    def _least_places(self, values: Integers) -> Places:
        return values.astype(np.uint64) << np.uint64(64 - self._value_bits)

    def places(self, values: Integers, first: int) -> Places:
        """Return the places of the values from the index `first` on."""
        if packer.fits_words(self.count, self.largest):
            return packer.words_of(values, first, self.count, self.largest, self.seed)
        keys = random_keys(self.seed, np.arange(first, first + len(values)))
        return self._least_places(values) | keys >> np.uint64(self._value_bits)

    def spread(self, values: Integers, counts: Integers) -> Spread:
        return Spread(self._least_places(values), 2.0 ** (64 - self._value_bits), counts)

    def sorted(self, records: Records) -> Records:
        if packer.fits_words(self.count, self.largest):  # so no two places are equal
            return records.take(records["place"].argsort())
        return sorting.sorted_by_place(records, random_keys(self.seed, records["number"]))


def _numbered(task: _Task) -> Iterator[tuple[Records, Integers, Integers]]:
    read, first = task
    for spans, bins in read(Ledger()):
        if len(spans):
            yield spans, bins, np.arange(first, first := first + len(spans))


def _shuffled(work: Workspace, count: int, seed: int) -> ScratchArray:
    """Return `packer.shuffled(count, seed)`."""
    ranking = _Ranking(count, 0, seed)
    tasks = [range(start, min(start + work.chunk, count)) for start in range(0, count, work.chunk)]
    spread = ranking.spread(np.zeros(1, np.int64), np.array([count]))
    return work.table("bins", partial(_by_noise, ranking), tasks, spread, ranking.sorted)


def _by_noise(ranking: _Ranking, task: range, ledger: Ledger) -> Iterator[Records]:
    numbers = np.arange(task.start, task.stop)
    yield entries(ranking.places(np.zeros_like(numbers), task.start), numbers, numbers)


def deal(work: Workspace, samples: Samples) -> tuple[list[Group], int, str | None]:
    """Return the groups of a packing's own bins, and its plan's `lower_bound` and `solver`."""
    seed, most = derive_seed(samples.settings.seed, "bins"), samples.settings.max_documents
    sizes = packer.checked_lengths(samples.sizes, samples.capacity, most)
    problem = BinProblem.counted(sizes, samples.counts, samples.capacity, most)
    [(runs, bins, lower_bound, solver)] = work.pool.map(partial(_plan, seed), [problem])
    seats = partial(_planned_seats, *runs, _shuffled(work, bins, derive_seed("bins", seed)))
    groups = _seated(work, samples, derive_seed("samples", seed), seats, bins)
    if not samples.settings.shuffle:
        [spread] = work.pool.map(partial(_spread_of_firsts, len(samples)), groups[:1])
        groups = work.sort("appearing", _by_first_sample, groups, spread)
    return groups, lower_bound, solver


def _plan(seed: int, problem: BinProblem) -> tuple[tuple[Integers, Integers], int, int, str | None]:
    plan, lower_bound, solver = packer.plan_bins(problem, seed)
    firsts, repeats = packer.seat_runs(plan, seed)
    return (firsts, starts_of(repeats)), count_bins(plan), lower_bound, solver


def _planned_seats(
    firsts: Integers, starts: Integers, bins: ScratchArray, ranks: Integers
) -> Integers:
    runs = starts.searchsorted(ranks, "right") - 1
    return bins.take(firsts[runs] + ranks - starts[runs])


def _seated(work: Workspace, samples: Samples, seed: int, seats: _Seats, bins: int) -> list[Group]:
    ranking = samples.ranking(seed)
    rank = partial(_by_length, ranking, samples.settings.pad_multiple)
    groups = work.sort("ranks", rank, samples.tasks, ranking.spread(samples.sizes, samples.counts))
    tasks = [*zip(groups, starts_of(np.array([*map(len, groups)])).tolist(), strict=False)]
    spread = Spread.even(bins, len(samples))
    return work.sort("seats", partial(_by_seat, ranking, seats), tasks, spread)


def _by_length(ranking: _Ranking, multiple: int, task: _Task, ledger: Ledger) -> Iterator[Records]:
    for spans, _, numbers in _numbered(task):
        yield placed(spans, numbers, ranking.places(methods.seats(spans, multiple), numbers[0]))


def _by_seat(
    ranking: _Ranking, seats: _Seats, task: tuple[Group, int], ledger: Ledger
) -> Iterator[Records]:
    group, first = task
    records = ranking.sorted(group.read())
    records["place"] = seats(np.arange(first, first + len(records)))
    yield records


def _by_first_sample(group: Group, ledger: Ledger) -> Iterator[Records]:
    records = sorting.sorted_by_place(group.read())
    _, firsts, counts = np.unique(records["place"], return_index=True, return_counts=True)
    records["place"] = np.repeat(records["number"][firsts], counts)
    yield records


def _spread_of_firsts(samples: int, group: Group) -> Spread:
    """Return where the first samples of all bins lie, as those of a random group of them do."""
    [records] = _by_first_sample(group, Ledger())
    firsts, counts = np.unique(records["place"], return_counts=True)
    widths = np.diff(firsts.astype(np.int64), append=samples)
    return Spread(firsts, widths, counts * samples // len(records))


def deal_again(work: Workspace, samples: Samples, bins: int, seed: int) -> list[Group]:
    """Return the groups of the bins that `packer.repack` would give."""
    if packer.has_few_equals(samples.counts):
        # Each round of trades looks at every bin. The samples are fewer than 100 for each length.
        spread = Spread.even(bins, len(samples))
        return work.sort("seats", partial(_traded, seed), [samples], spread)
    ranking = samples.ranking(derive_seed("leave", seed))
    order = _shuffled(work, bins, derive_seed("order", seed))
    leave = partial(_left_seats, ranking, samples.settings.pad_multiple, order)
    spread = ranking.spread(samples.sizes, samples.counts)
    left = work.table("left", leave, samples.tasks, spread, ranking.sorted)
    return _seated(work, samples, derive_seed("arrive", seed), partial(_read_seats, left), bins)


def _left_seats(
    ranking: _Ranking, multiple: int, order: ScratchArray, task: _Task, ledger: Ledger
) -> Iterator[Records]:
    for spans, bins, numbers in _numbered(task):
        places = ranking.places(methods.seats(spans, multiple), numbers[0])
        yield entries(places, numbers, order.read(slice(bins[0], bins[-1] + 1))[bins - bins[0]])


def _read_seats(seats: ScratchArray, ranks: Integers) -> Integers:
    return seats.read(slice(ranks[0], ranks[-1] + 1))


def _traded(seed: int, samples: Samples, ledger: Ledger) -> Iterator[Records]:
    parts, bins, _ = zip(*(part for task in samples.tasks for part in _numbered(task)), strict=True)
    spans, settings = joined([*parts], SPAN), samples.settings
    lengths, stored = methods.seats(spans, settings.pad_multiple), np.concatenate(bins)
    bin_of = packer.repack(lengths, stored, samples.capacity, seed, settings.max_documents)
    yield placed(spans, np.arange(len(spans)), bin_of)

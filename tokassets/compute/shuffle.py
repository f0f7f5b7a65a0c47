"""The one shuffle: tasks deal records into numbered groups, and other tasks then read a group each.

Each dealing task writes a scratch file, in the order of its groups. A group is a slice of every
such file, or where the tasks are many, of the few that a second level has merged them into.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, pairwise
from typing import IO, Any, Generic, Self

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, starts_of
from tokassets.base.arrow import to_arrow
from tokassets.compute.disk_arrays import Spill, sorted_by
from tokassets.compute.merging import StoredCells, merged, stored_cells
from tokassets.compute.pool import A, Pool, R, grouped
from tokassets.store.files import Store
from tokassets.store.scratch import GroupedFile, Slice, read_records, write_grouped

BYTES = np.dtype(np.uint8)
TABLES = BYTES  # the type of a shuffle of Arrow tables, whose rows vary in size
_READ_BYTES = 16 << 20  # at a time, of a group that may not fit in memory
MOST_UNMERGED_TASKS = 256
TASK_RECORDS = (250_000, 2_000_000)  # the least and the most
_PLENTY_OF_TASKS = 12_500


def records_a_task(total: int) -> int:
    """Return how many records a task holds in memory. It grows only past 3 billion of them."""
    least, most = TASK_RECORDS
    return min(most, max(least, total // _PLENTY_OF_TASKS))


def range_of(keys: NDArray[np.uint64], count: int | NDArray[Any]) -> NDArray[np.uint64]:
    """Return which of `count` equal, ascending ranges each key is in. Hashes fill them evenly."""
    scaled: NDArray[np.uint64] = (keys >> np.uint64(32)) * np.asarray(count, np.uint64)
    return scaled >> np.uint64(32)


@dataclass(frozen=True)
class Group:
    """The records that were dealt to one group, in the order of the tasks that dealt them."""

    _store: Store
    _dtype: np.dtype[Any]
    _slices: list[Slice]

    def __len__(self) -> int:
        return sum(stop - start for _, start, stop in self._slices)

    @classmethod
    def of_file(cls, store: Store, dtype: np.dtype[Any], file: GroupedFile) -> Self:
        """Return all the records that one task has left, for a task that goes on with them."""
        return cls(store, dtype, [(file.name, 0, len(file))])

    def read(self, most: int | None = None) -> NDArray[Any]:
        """Return the records, or the first `most` of them."""
        slices, room = [], len(self) if most is None else most
        for name, start, stop in self._slices:
            if room > 0:
                slices.append((name, start, min(stop, start + room)))
                room -= stop - start
        return read_records(self._store, slices, self._dtype)

    def table(self) -> Any:
        """Return the rows of a shuffle of `TABLES` as one Arrow table, or None if it has none."""
        import pyarrow as pa

        content, tables = pa.BufferReader(pa.py_buffer(self.read())), []
        while content.tell() < content.size():
            tables.append(pa.ipc.open_stream(content).read_all())
        return pa.concat_tables(tables).combine_chunks() if tables else None

    def chunks(self) -> Iterator[NDArray[Any]]:
        """Yield the records a few megabytes at a time."""
        step = _READ_BYTES // self._dtype.itemsize
        parts = [
            (name, at, min(at + step, stop))
            for name, start, stop in self._slices
            for at in range(start, stop, step)
        ]
        for batch in grouped(parts, [stop - start for _, start, stop in parts], step):
            yield read_records(self._store, batch, self._dtype)

    def spill(self) -> Spill:
        """Copy the records to a temporary file."""
        return Spill(self._dtype, self.chunks())


class Dealer:
    """Takes the records of one task. Each call of a method writes a file."""

    def __init__(self, store: Store, stem: str, dtype: np.dtype[Any]) -> None:
        self._store = store
        self._stem = stem
        self._dtype = dtype
        self.files: list[GroupedFile] = []

    @property
    def _name(self) -> str:
        return f"{self._stem}-{len(self.files)}"

    def deal(self, records: NDArray[Any], groups: NDArray[Any], *amounts: NDArray[Any]) -> None:
        """Send each record to its group. Each of `amounts` is summed by group."""
        self.files.append(write_grouped(self._store, self._name, records, groups, amounts))

    @contextmanager
    def writing(self) -> Iterator[tuple[IO[bytes], dict[int, int]]]:
        """Yield a file for the bytes of groups in ascending order, and where each ends, to fill."""
        ends: dict[int, int] = {}
        with self._store.writing(self._name) as path, path.open("wb") as file:
            yield file, ends
        groups, bounds = np.array([*ends], np.int64), np.array([0, *ends.values()], np.int64)
        self.files.append(GroupedFile(self._name, groups, bounds))

    def deal_table(self, table: Any, groups: NDArray[Any]) -> None:
        """Send each row of an Arrow table to its group."""
        import pyarrow as pa

        table = table.take(to_arrow(np.argsort(groups, kind="stable")))
        present, counts = np.unique(groups, return_counts=True)
        edges = pairwise(starts_of(counts).tolist())
        with self.writing() as (file, ends):
            for group, (start, stop) in zip(present.tolist(), edges, strict=True):
                with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as stream:
                    stream.write_table(table.slice(start, stop - start))
                file.write(sink.getvalue())
                ends[group] = file.tell()

    def deal_chunks(self, chunks: Iterable[tuple[NDArray[Any], NDArray[Any]]]) -> None:
        """Do as `deal` does with each pair, and hold only a few of them in memory."""
        rest = iter(chunks)
        if len(first_two := [*islice(rest, 2)]) == 1:
            self.deal(*first_two[0])
            return
        runs = ((groups, records) for records, groups in chain(first_two, rest))
        groups, records = sorted_by(runs, self._dtype)
        records.save(self._store, self._name)
        counts = Counter[int]()
        for chunk in groups:
            numbers, sizes = np.unique(chunk, return_counts=True)
            counts.update(dict(zip(numbers.tolist(), sizes.tolist(), strict=True)))
        present, sizes = np.array([*counts], np.int64), np.array([*counts.values()], np.int64)
        self.files.append(GroupedFile(self._name, present, starts_of(sizes)))


@dataclass(frozen=True)
class Shuffled(Generic[R]):
    """A finished shuffle. It lasts as long as its scratch folder."""

    results: list[R]  # what each dealing task returned
    _store: Store
    _dtype: np.dtype[Any]
    _files: list[GroupedFile]

    def groups(self, count: int) -> list[Group]:
        """Return the groups with the numbers below `count`."""
        return self.merged([(number, number + 1) for number in range(count)])

    def merged(self, spans: Sequence[Sequence[int]]) -> list[Group]:
        """Return a group with all the records of each start and stop of numbers, which ascend."""
        wanted = np.array(spans, np.int64).reshape(-1, 2)
        starts, stops = wanted.T.copy()
        slices: list[list[Slice]] = [[] for _ in spans]
        for file in self._files:
            first = int(stops.searchsorted(file.groups[0], "right"))
            near = wanted[first : starts.searchsorted(file.groups[-1], "right")]
            edges = file.bounds[file.groups.searchsorted(near)]
            filled = np.flatnonzero(edges[:, 0] < edges[:, 1])
            for place, (start, stop) in zip(filled.tolist(), edges[filled].tolist(), strict=True):
                slices[first + place].append((file.name, start, stop))
        return [Group(self._store, self._dtype, parts) for parts in slices]

    def totals(self, amounts: int) -> tuple[Integers, Integers]:
        """Return the groups that have records, and for each, how many and its sums of `amounts`."""
        groups = np.concatenate([np.empty(0, np.int64), *(file.groups for file in self._files)])
        present = np.unique(groups)
        totals = np.zeros((len(present), 1 + amounts), np.int64)
        for file in self._files:
            rows = present.searchsorted(file.groups)
            totals[rows, 0] += np.diff(file.bounds)
            if file.sums is not None:
                totals[rows, 1:] += file.sums
        return present, totals


def shuffle(
    pool: Pool,
    store: Store,
    folder: str,
    dtype: np.dtype[Any],
    task: Callable[[Dealer, A], R],
    items: Sequence[A],
) -> Shuffled[R]:
    """Run `task` for each item on the pool, and collect the records of `dtype` that it deals.

    `folder` is in a scratch folder, and no other shuffle has it.
    """
    deal, numbered = partial(_deal, store, folder, dtype, task), [*enumerate(items)]
    if len(items) <= MOST_UNMERGED_TASKS:
        finished = pool.map(deal, numbered)
        files = [file for _, of_task in finished for file in of_task]
        return Shuffled([result for result, _ in finished], store, dtype, files)
    listed = pool.map(partial(_deal_and_list, store, folder, deal), numbered)
    files = merged(pool, store, folder, dtype.itemsize, [cells for _, cells in listed if cells])
    return Shuffled([result for result, _ in listed], store, dtype, files)


def _deal(
    store: Store,
    folder: str,
    dtype: np.dtype[Any],
    task: Callable[[Dealer, A], R],
    numbered: tuple[int, A],
) -> tuple[R, list[GroupedFile]]:
    number, item = numbered
    dealer = Dealer(store, f"{folder}-{number}", dtype)
    return task(dealer, item), [file for file in dealer.files if len(file)]


def _deal_and_list(
    store: Store,
    folder: str,
    deal: Callable[[tuple[int, A]], tuple[R, list[GroupedFile]]],
    numbered: tuple[int, A],
) -> tuple[R, StoredCells | None]:
    result, files = deal(numbered)
    return result, stored_cells(store, f"{folder}-cells-{numbered[0]}", files) if files else None

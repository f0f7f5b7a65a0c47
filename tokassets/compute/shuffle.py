"""The one shuffle: tasks deal records into numbered groups, and other tasks then read a group each.

Each dealing task writes one scratch file, in the order of its groups. A group is a slice of every
such file. Callers hold a `Group` and never see those files, so a shuffle can gain a second level
without any of them changing.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Generic, Self

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import starts_of
from tokassets.base.arrow import to_arrow
from tokassets.compute.disk_arrays import Spill, sorted_by
from tokassets.compute.pool import A, Pool, R, grouped
from tokassets.store.files import Store
from tokassets.store.scratch import GroupedFile, Slice, read_records, write_grouped

TABLES = np.dtype(np.uint8)  # the type of a shuffle of Arrow tables, whose rows vary in size
_READ_RECORDS = 1 << 18  # at a time, of a group that goes to disk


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

    def spill(self) -> Spill:
        """Copy the records to a temporary file, for a group that may not fit in memory."""
        parts = [
            (name, at, min(at + _READ_RECORDS, stop))
            for name, start, stop in self._slices
            for at in range(start, stop, _READ_RECORDS)
        ]
        batches = grouped(parts, [stop - start for _, start, stop in parts], _READ_RECORDS)
        return Spill(self._dtype, (read_records(self._store, b, self._dtype) for b in batches))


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

    def deal(self, records: NDArray[Any], groups: NDArray[Any]) -> None:
        """Send each record to its group."""
        self.files.append(write_grouped(self._store, self._name, records, groups))

    def deal_table(self, table: Any, groups: NDArray[Any]) -> None:
        """Send each row of an Arrow table to its group."""
        import pyarrow as pa

        table = table.take(to_arrow(np.argsort(groups, kind="stable")))
        present, counts = np.unique(groups, return_counts=True)
        sink, bounds = pa.BufferOutputStream(), [0]
        for start, stop in pairwise(starts_of(counts).tolist()):
            with pa.ipc.new_stream(sink, table.schema) as stream:
                stream.write_table(table.slice(start, stop - start))
            bounds.append(sink.tell())
        self._store.write(self._name, memoryview(sink.getvalue()))
        self.files.append(GroupedFile(self._name, present.astype(np.int64), np.array(bounds)))

    def deal_chunks(self, chunks: Iterable[tuple[NDArray[Any], NDArray[Any]]]) -> None:
        """Do as `deal` does with each pair, and hold only a few of them in memory."""
        groups, records = sorted_by(((groups, records) for records, groups in chunks), self._dtype)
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
        """Return, for each start and stop of group numbers, one group with all their records."""
        wanted = np.array(spans, np.int64).reshape(-1, 2)
        slices: list[list[Slice]] = [[] for _ in spans]
        for file in self._files:
            edges = file.bounds[file.groups.searchsorted(wanted)]
            filled = np.flatnonzero(edges[:, 0] < edges[:, 1])
            for place, (start, stop) in zip(filled.tolist(), edges[filled].tolist(), strict=True):
                slices[place].append((file.name, start, stop))
        return [Group(self._store, self._dtype, parts) for parts in slices]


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
    finished = pool.map(partial(_deal, store, folder, dtype, task), [*enumerate(items)])
    files = [file for _, of_task in finished for file in of_task if len(file)]
    return Shuffled([result for result, _ in finished], store, dtype, files)


def _deal(
    store: Store,
    folder: str,
    dtype: np.dtype[Any],
    task: Callable[[Dealer, A], R],
    numbered: tuple[int, A],
) -> tuple[R, list[GroupedFile]]:
    number, item = numbered
    dealer = Dealer(store, f"{folder}-{number}", dtype)
    return task(dealer, item), dealer.files

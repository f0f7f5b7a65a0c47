"""The one shuffle: tasks deal records into numbered groups, and other tasks then read a group each.

Each dealing task writes one scratch file, in the order of its groups. A group is a slice of every
such file. Callers hold a `Group` and never see those files, so a shuffle can gain a second level
without any of them changing.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import starts_of
from tokassets.compute.disk_arrays import Spill, sorted_by
from tokassets.compute.pool import A, Pool, R, grouped
from tokassets.store.files import Store
from tokassets.store.scratch import GroupedFile, Slice, read_records, write_grouped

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

    def read(self) -> NDArray[Any]:
        return read_records(self._store, self._slices, self._dtype)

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
    """Takes the records of one task. The task calls one of its methods, once."""

    def __init__(self, store: Store, name: str, dtype: np.dtype[Any]) -> None:
        self._store = store
        self._name = name
        self._dtype = dtype
        self.file: GroupedFile | None = None

    def deal(self, records: NDArray[Any], groups: NDArray[Any]) -> None:
        """Send each record to its group."""
        self.file = write_grouped(self._store, self._name, records, groups)

    def deal_chunks(self, chunks: Iterable[tuple[NDArray[Any], NDArray[Any]]]) -> None:
        """Do as `deal` does with each pair, and hold only a few of them in memory."""
        groups, records = sorted_by(((groups, records) for records, groups in chunks), self._dtype)
        records.save(self._store, self._name)
        counts = Counter[int]()
        for chunk in groups:
            numbers, sizes = np.unique(chunk, return_counts=True)
            counts.update(dict(zip(numbers.tolist(), sizes.tolist(), strict=True)))
        present, sizes = np.array([*counts], np.int64), np.array([*counts.values()], np.int64)
        self.file = GroupedFile(self._name, present, starts_of(sizes))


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
    files = [file for _, file in finished if file]
    return Shuffled([result for result, _ in finished], store, dtype, files)


def _deal(
    store: Store,
    folder: str,
    dtype: np.dtype[Any],
    task: Callable[[Dealer, A], R],
    numbered: tuple[int, A],
) -> tuple[R, GroupedFile | None]:
    number, item = numbered
    dealer = Dealer(store, f"{folder}-{number}", dtype)
    return task(dealer, item), dealer.file

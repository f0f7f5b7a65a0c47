"""Scratch files: arrays of records that the tasks of one job leave in the store for each other."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokassets.store.files import PARTIAL, Store
from tokassets.store.leases import holding

Slice = tuple[str, int, int]  # a file, and the start and stop of some records in it


@contextmanager
def scratch_folder(store: Store) -> Iterator[str]:
    """Yield a folder that every worker sees. A lease keeps `gc` from it, until it is deleted."""
    folder = f"{PARTIAL}/tokassets-{uuid.uuid4().hex}"
    with holding(store, "build"):
        try:
            yield folder
        except BaseException:
            if store.is_local:  # a remote store may be what failed; `gc` clears it later
                store.remove_folder(folder)
            raise
        store.remove_folder(folder)


def write_records(store: Store, name: str, records: NDArray[Any]) -> None:
    store.write(name, np.ascontiguousarray(records).view(np.uint8).data)


def read_records(store: Store, slices: Sequence[Slice], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return the records of the slices, end to end, in an array that may be written to."""
    size = dtype.itemsize
    parts = store.read_ranges([(name, start * size, stop * size) for name, start, stop in slices])
    return np.frombuffer(bytearray().join(parts), dtype=dtype)


@dataclass(frozen=True)
class GroupedFile:
    """A scratch file, or a part of one, whose records are in the order of their groups."""

    name: str
    groups: NDArray[np.int64]  # the numbers of those that have records, ascending
    bounds: NDArray[np.int64]  # where each of those starts, and then where the last ends
    sums: NDArray[np.int64] | None = None  # a row for each of those, of what its writer summed

    def __len__(self) -> int:
        return int(self.bounds[-1] - self.bounds[0])

    @property
    def whole(self) -> Slice:
        return self.name, int(self.bounds[0]), int(self.bounds[-1])

    def between(self, first: int, stop: int) -> Slice:
        """Return the slice that holds the groups from `first` up to `stop`."""
        start, end = self.bounds[self.groups.searchsorted([first, stop])].tolist()
        return self.name, start, end

    def slices_with(self, is_wanted: NDArray[np.bool_]) -> list[Slice]:
        """Return the fewest slices that hold some groups. `is_wanted` is by a group's number."""
        changes = np.diff(is_wanted[self.groups], prepend=False, append=False)
        edges = self.bounds[np.flatnonzero(changes)].reshape(-1, 2)
        return [(self.name, start, stop) for start, stop in edges.tolist()]


def write_grouped(
    store: Store,
    name: str,
    records: NDArray[Any],
    groups: NDArray[Any],
    amounts: Sequence[NDArray[Any]] = (),
) -> GroupedFile:
    """Write `records` by their `groups`, in their order within each, and sum `amounts` by group."""
    lowest = int(groups.min()) if len(groups) else 0
    is_narrow = int(groups.max(initial=0)) - lowest < 2**16  # NumPy sorts 16 bits by radix
    shifted = (groups - lowest).astype(np.uint16 if is_narrow else np.uint32)
    write_records(store, name, records.take(np.argsort(shifted, kind="stable")))
    counts = np.bincount(shifted)
    present = np.flatnonzero(counts)
    columns = [np.bincount(shifted, amount)[present] for amount in amounts]
    sums = np.array(columns, np.int64).T if amounts else None
    return GroupedFile(name, present + lowest, np.append(0, np.cumsum(counts[present])), sums)

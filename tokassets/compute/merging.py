"""The second level of a shuffle, without which every group would be a slice of every task's file.

With M tasks and R groups, the files are merged in batches of about the root of M. Each merging task
writes a run of its batch's groups to one file. So a group has about the root of M slices, and the
driver learns of R times as many. Only workers see the M times R cells, which are the slices of the
first level.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from tokassets.base.arrays import Integers, starts_of
from tokassets.compute.pool import Pool
from tokassets.store.files import Store
from tokassets.store.scratch import GroupedFile, write_records

_MOST_MERGED_BYTES = 128 << 20  # by one task
# The columns of a table of cells. Those after them are the cell's sums.
_GROUP, _FILE, _START, _STOP, _SUMS = range(5)


@dataclass(frozen=True)
class StoredCells:
    """Some rows of a table of cells in a scratch file."""

    name: str
    first: int
    stop: int
    width: int
    files: list[str]  # by the number that a cell has

    def read(self, store: Store) -> Integers:
        size = self.width * 8
        [content] = store.read_ranges([(self.name, self.first * size, self.stop * size)])
        return np.frombuffer(bytearray(content), np.int64).reshape(-1, self.width)


def stored_cells(store: Store, name: str, files: Sequence[GroupedFile]) -> StoredCells:
    """Write where the groups are in the files of one task, of which there is at least one."""
    tables = []
    for number, file in enumerate(files):
        columns = [
            file.groups,
            np.full(len(file.groups), number),
            file.bounds[:-1],
            file.bounds[1:],
        ]
        tables.append(np.column_stack(columns if file.sums is None else [*columns, file.sums]))
    cells = np.concatenate(tables).astype(np.int64)
    write_records(store, name, cells.ravel())
    return StoredCells(name, 0, len(cells), cells.shape[1], [file.name for file in files])


def merged(
    pool: Pool, store: Store, folder: str, record_bytes: int, dealt: Sequence[StoredCells]
) -> list[GroupedFile]:
    """Return files with the same records, in which each group's keep their order."""
    size = max(1, math.isqrt(len(dealt)))
    batches = [(f"{folder}-batch-{n}", dealt[n : n + size]) for n in range(0, len(dealt), size)]
    runs = pool.map(partial(_runs_of, store, record_bytes), batches)
    merge = partial(_merge, store, record_bytes)
    files = pool.map(merge, [run for of_batch in runs for run in of_batch])
    kept = {file.name for file in files}
    spent = [
        [name for task in batch for name in task.files if name not in kept] for _, batch in batches
    ]
    pool.map(partial(_remove, store), spent)
    return files


def _runs_of(
    store: Store, record_bytes: int, task: tuple[str, Sequence[StoredCells]]
) -> list[StoredCells]:
    """Sort a batch's cells by group and file, and cut them into runs for one task each."""
    name, batch = task
    tables, files = [], list[str]()
    for stored in batch:
        tables.append(stored.read(store))
        tables[-1][:, _FILE] += len(files)
        files += stored.files
    cells = np.concatenate(tables)
    cells = cells[np.argsort(cells[:, _GROUP], kind="stable")]
    write_records(store, name, cells.ravel())
    ends = starts_of((cells[:, _STOP] - cells[:, _START]) * record_bytes)
    most = min(_MOST_MERGED_BYTES, -(-int(ends[-1]) // len(batch)))
    edges = [0]
    while edges[-1] < len(cells):
        fitting = int(ends.searchsorted(ends[edges[-1]] + most, "right")) - 1
        edges.append(max(fitting, edges[-1] + 1))
    return [StoredCells(name, *run, cells.shape[1], files) for run in pairwise(edges)]


def _merge(store: Store, record_bytes: int, run: StoredCells) -> GroupedFile:
    cells = run.read(store)
    groups, firsts = np.unique(cells[:, _GROUP], return_index=True)
    sums = np.add.reduceat(cells[:, _SUMS:], firsts) if run.width > _SUMS else None
    if len(cells) == 1:  # it stays where it is, since it may not fit in memory
        return GroupedFile(run.files[cells[0, _FILE]], groups, cells[0, _START:_SUMS], sums)

    # The cells of one file are adjacent there, so each file is read once.
    files, earliest, which = np.unique(cells[:, _FILE], return_index=True, return_inverse=True)
    counts = cells[:, _STOP] - cells[:, _START]
    starts = cells[earliest, _START] * record_bytes
    stops = starts + np.bincount(which, counts).astype(np.int64) * record_bytes
    names = [run.files[file] for file in files.tolist()]
    wanted = [*zip(names, starts.tolist(), stops.tolist(), strict=True)]
    parts = [memoryview(content) for content in store.read_ranges(wanted)]
    within = cells[:, _START:_SUMS] * record_bytes - starts[which, None]
    places = zip(which.tolist(), within.tolist(), strict=True)
    name = f"{run.name}-{run.first}"
    store.write(name, b"".join([parts[part][start:stop] for part, (start, stop) in places]))
    return GroupedFile(name, groups, starts_of(counts)[np.append(firsts, len(cells))], sums)


def _remove(store: Store, names: list[str]) -> None:
    store.remove(*names)

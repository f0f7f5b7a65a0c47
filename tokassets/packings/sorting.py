"""Sorting spans on the workers, which is all that planning a packing needs of them.

A task gives each span a `place`. The shuffle sends it to the group with that range of places, and
the task that reads a group sorts it. The ranges decide how large the groups are, and no order.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokassets.base.arrays import Integers, Records, starts_of
from tokassets.compute.disk_arrays import ScratchArray, stable_order
from tokassets.compute.pool import A, InlinePool, Pool
from tokassets.compute.shuffle import Dealer, Group, Shuffled, shuffle
from tokassets.reading.spans import SPAN, joined
from tokassets.store.files import Store
from tokassets.store.manifest import Ledger
from tokassets.store.scratch import write_records

Places = NDArray[np.uint64]
# `number` is that of the span's block, or for whole documents its own. It orders equal places.
PLACED = np.dtype([("place", "<u8"), ("number", "<i8"), ("span", f"V{SPAN.itemsize}")])
ENTRY = np.dtype([("place", "<u8"), ("number", "<i8"), ("value", "<i8")])  # of a table
# Yields the records of one task, a chunk at a time, and counts in the ledger what it leaves out.
Maker = Callable[[A, Ledger], Iterable[Records]]
Sorter = Callable[[Records], Records]


def placed(spans: Records, numbers: ArrayLike, places: ArrayLike = 0) -> Records:
    records = np.empty(len(spans), PLACED)
    records["span"], records["number"] = spans.view(PLACED["span"]), numbers
    records["place"] = places
    return records


def entries(places: ArrayLike, numbers: Integers, values: ArrayLike) -> Records:
    records = np.empty(len(numbers), ENTRY)
    records["place"], records["number"], records["value"] = places, numbers, values
    return records


def spans_in(records: Records) -> Records:
    return records["span"].copy().view(SPAN)


def sorted_by_place(records: Records, ties: NDArray[Any] | None = None) -> Records:
    """Sort stably by place, and then by `ties`, which by default are the numbers."""
    order = stable_order(records["number"] if ties is None else ties)
    return records.take(order[stable_order(records["place"][order])])


@dataclass(frozen=True)
class Spread:
    """About how many records have their places in each of some ascending ranges."""

    starts: Places
    widths: NDArray[Any] | float
    counts: Integers

    @classmethod
    def even(cls, places: int, count: int) -> "Spread":
        return cls(np.zeros(1, np.uint64), float(places), np.array([count]))

    def edges(self, chunk: int) -> Places:
        """Return the first place of each group, so that a group has about `chunk` records."""
        before = starts_of(self.counts)
        groups = -(-int(before[-1]) // chunk)
        wanted = np.arange(1, groups) * (before[-1] / max(1, groups))
        at = before.searchsorted(wanted, "right") - 1
        widths = np.broadcast_to(self.widths, len(self.counts))[at]
        within = ((wanted - before[at]) / self.counts[at] * widths).astype(np.uint64)
        return np.unique(np.append(np.uint64(0), self.starts[at] + within))


@dataclass(frozen=True)
class Workspace:
    pool: Pool
    store: Store
    folder: str  # for scratch files
    chunk: int  # records that one task holds

    def sort(
        self,
        name: str,
        make: Maker[A],
        tasks: Sequence[A],
        spread: Spread,
        ledger: Ledger | None = None,
        dtype: np.dtype[np.void] = PLACED,
    ) -> list[Group]:
        """Return the records in groups of ascending places. No group is empty, or sorted yet."""
        edges = spread.edges(self.chunk)
        deal = partial(_deal, make, edges, self.chunk)
        dealt: Shuffled[Ledger] = shuffle(
            self.pool, self.store, f"{self.folder}/{name}", dtype, deal, tasks
        )
        if ledger is not None:
            for of_task in dealt.results:
                ledger.absorb(of_task)
        return [group for group in dealt.groups(len(edges)) if len(group)]

    def table(
        self,
        name: str,
        make: Maker[A],
        tasks: Sequence[A],
        spread: Spread,
        sorter: Sorter = sorted_by_place,
    ) -> ScratchArray:
        """Return the values of some entries, in the order of their places."""
        groups, stem = self.sort(name, make, tasks, spread, dtype=ENTRY), f"{self.folder}/{name}-of"
        self.pool.map(partial(_write_values, self.store, stem, sorter), [*enumerate(groups)])
        return ScratchArray(self.store, stem, np.int64, [*map(len, groups)])


@contextmanager
def local_workspace(chunk: int) -> Iterator[Workspace]:
    """Yield a workspace for this process alone, which writes nothing to the store."""
    with tempfile.TemporaryDirectory(prefix="tokassets-") as folder:
        yield Workspace(InlinePool(), Store(folder), "sorting", chunk)


def _deal(make: Maker[A], edges: Places, chunk: int, dealer: Dealer, task: A) -> Ledger:
    ledger = Ledger()
    dealer.deal_chunks(
        (records, edges.searchsorted(records["place"], "right") - 1)
        for records in _joined_up(make(task, ledger), 2 * chunk)
    )
    return ledger


def _joined_up(parts: Iterable[Records], count: int) -> Iterator[Records]:
    """Yield the same records, joined until there are so many."""
    held, total = [], 0
    for part in parts:
        held.append(part)
        if (total := total + len(part)) >= count:
            yield joined(held, part.dtype)
            held, total = [], 0
    if total:
        yield joined(held, held[0].dtype)


def _write_values(store: Store, stem: str, sorter: Sorter, task: tuple[int, Group]) -> None:
    number, group = task
    write_records(store, f"{stem}-{number}", sorter(group.read())["value"])

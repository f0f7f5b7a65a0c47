"""The order of blocks of a fixed length in an epoch.

A block's key is a function of the epoch's seed and of its number. Blocks go in the order of their
keys, or if they are `stratified`, those of each bucket do so in the places that the bucket has.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import numpy as np

from tokassets.base.arrays import Integers, Records, starts_of
from tokassets.base.randomness import random_keys
from tokassets.compute.disk_arrays import ScratchArray, Spill, numbers_in
from tokassets.compute.shuffle import Group
from tokassets.packings.cutting import Cutter
from tokassets.packings.interleaving import interleave
from tokassets.packings.sorting import Places, Spread, Workspace, entries, sorted_by_place, spans_in
from tokassets.store.files import Store
from tokassets.store.manifest import Ledger

_BUCKET_SHIFT = 48  # a place has a bucket in its highest 16 bits


def in_bucket(buckets: Integers, lower: Integers | Places) -> Places:
    """Return places that sort by bucket, and then by numbers of up to 48 bits."""
    places = buckets.astype(np.uint64) << np.uint64(_BUCKET_SHIFT)
    places |= lower.astype(np.uint64)
    return places


def by_bucket(counts: Integers, width: int = 1 << _BUCKET_SHIFT) -> Spread:
    """Return the spread of places from `in_bucket`, whose lower parts are even below `width`."""
    return Spread(in_bucket(np.arange(len(counts)), np.zeros_like(counts)), float(width), counts)


def in_given_order(
    work: Workspace, cutters: list[Cutter], spread: Spread, ledger: Ledger
) -> list[Group]:
    return work.sort("blocks", _by_number, cutters, spread, ledger)


def _by_number(cutter: Cutter, ledger: Ledger) -> Iterator[Records]:
    for records in cutter(ledger):
        records["place"] = records["number"]
        yield records


def shuffled(
    work: Workspace, cutters: list[Cutter], spans: int, seed: int, ledger: Ledger
) -> list[Group]:
    return work.sort("blocks", partial(_by_key, seed), cutters, Spread.even(2**64, spans), ledger)


def _by_key(seed: int, cutter: Cutter, ledger: Ledger) -> Iterator[Records]:
    for records in cutter(ledger):
        records["place"] = random_keys(seed, records["number"])
        yield records


def interleaved(
    work: Workspace, blocks: Integers, shares: dict[int, Fraction]
) -> tuple[ScratchArray, float]:
    """Return the places of each bucket's blocks, and how far any prefix is from the shares.

    One task chooses the buckets in turn, since each choice depends on all before it.
    """
    name, total = f"{work.folder}/order", int(blocks.sum())
    [distance] = work.pool.map(partial(_interleave, work.store, f"{name}-0", blocks), [shares])
    order = ScratchArray(work.store, name, np.uint16, [total])
    tasks = [slice(start, min(start + work.chunk, total)) for start in range(0, total, work.chunk)]
    return work.table("places", partial(_places, order), tasks, by_bucket(blocks, total)), distance


def _interleave(store: Store, name: str, blocks: Integers, shares: dict[int, Fraction]) -> float:
    buckets = np.array([*shares])
    order, distance = interleave(blocks[buckets].tolist(), [*shares.values()])
    Spill(np.uint16, (buckets[chunk] for chunk in order)).save(store, name)
    return distance


def _places(order: ScratchArray, task: slice, ledger: Ledger) -> Iterator[Records]:
    places = numbers_in(task)
    yield entries(in_bucket(order.read(task), places), places, places)


@dataclass(frozen=True)
class Strata:
    """The places of each bucket's blocks, which are the same in every epoch."""

    places: ScratchArray  # by bucket, and ascending within each
    blocks: Integers  # by bucket, as is `spans`
    spans: Integers

    @property
    def spread(self) -> Spread:
        return Spread.even(len(self.places), int(self.spans.sum()))

    def numbering(self, cutter: Cutter) -> Cutter:
        """Return a cutter whose blocks are numbered in the split, and not in their lanes."""
        return partial(_numbered_in_split, self.places, starts_of(self.blocks), cutter)

    def shuffled(
        self, work: Workspace, cutters: list[Cutter], seed: int, ledger: Ledger
    ) -> list[Group]:
        by_key = partial(_by_bucket_and_key, seed)
        groups = work.sort("keys", by_key, cutters, by_bucket(self.spans), ledger)
        firsts = starts_of(np.array(work.pool.map(_count_blocks, groups))).tolist()
        tasks = [*zip(groups, firsts, strict=False)]
        return work.sort("blocks", partial(_in_places, self.places, seed), tasks, self.spread)


def _numbered_in_split(
    places: ScratchArray, firsts: Integers, cutter: Cutter, ledger: Ledger
) -> Iterator[Records]:
    for records in filter(len, cutter(ledger)):  # each has consecutive blocks of one lane
        ranks = firsts[int(records["place"][0])] + records["number"]
        records["number"] = places.read(slice(ranks[0], ranks[-1] + 1))[ranks - ranks[0]]
        yield records


def _by_bucket_and_key(seed: int, cutter: Cutter, ledger: Ledger) -> Iterator[Records]:
    for records in cutter(ledger):
        keys = random_keys(seed, records["number"]) >> np.uint64(64 - _BUCKET_SHIFT)
        records["place"] = in_bucket(spans_in(records)["bucket"], keys)
        yield records


def _count_blocks(group: Group) -> int:
    return int(np.count_nonzero(np.diff(np.sort(group.read()["number"])))) + 1


def _in_places(
    places: ScratchArray, seed: int, task: tuple[Group, int], ledger: Ledger
) -> Iterator[Records]:
    group, first = task
    records = group.read()
    records = sorted_by_place(records, random_keys(seed, records["number"]))
    ranks = starts_of(np.diff(records["number"]) != 0)
    records["place"] = places.read(slice(first, first + ranks[-1] + 1))[ranks]
    yield records

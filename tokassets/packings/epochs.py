"""From a packing's stored blocks to those of another epoch."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tokassets.base.arrays import Integers, Records
from tokassets.compute.shuffle import Group
from tokassets.packings import seating, shuffling
from tokassets.packings.blocks import BlockFiles
from tokassets.packings.cutting import Cutter
from tokassets.packings.settings import ResolvedPacking
from tokassets.packings.sorting import Workspace, entries, placed
from tokassets.reading.spans import PADDING
from tokassets.store.files import Store
from tokassets.store.manifest import Ledger

_BUCKETS = 2**16


def reordered(
    work: Workspace,
    store: Store,
    stored: BlockFiles,
    settings: ResolvedPacking,
    seed: int,
    *,
    stand_ins: bool = False,
) -> list[Group]:
    """Return the groups of an epoch's blocks.

    With `stand_ins`, a block of a fixed length is one span, whose `row` is its stored place.
    """
    files, blocks = stored.each(), sum(file.blocks for file in stored.files)
    if settings.method == "whole":
        readers: list[seating.SampleReader] = [partial(_samples, store, file) for file in files]
        samples = seating.counted(work, readers, settings, Ledger())
        return seating.deal_again(work, samples, blocks, seed)
    read = _stand_ins if stand_ins else _spans
    cutters: list[Cutter] = [partial(read, store, file) for file in files]
    if settings.method != "stratified":
        spans = blocks if stand_ins else stored.spans
        return shuffling.shuffled(work, cutters, spans, seed, Ledger())
    counts = np.zeros((2, _BUCKETS), np.int64)
    for of_file in work.pool.map(partial(_count_by_bucket, store), files):
        counts[:, : of_file.shape[1]] += of_file
    spread = shuffling.by_bucket(counts[0], blocks)
    places = work.table("places", partial(_places, store), files, spread)
    strata = shuffling.Strata(places, counts[0], counts[0 if stand_ins else 1])
    return strata.shuffled(work, cutters, seed, Ledger())


def _samples(store: Store, file: BlockFiles, ledger: Ledger) -> Iterator[tuple[Records, Integers]]:
    for rows, places, _ in file.numbered(store):
        is_document = rows.spans["shard"] != PADDING
        yield rows.spans.compress(is_document), np.repeat(places, np.diff(rows.bounds))[is_document]


def _spans(store: Store, file: BlockFiles, ledger: Ledger) -> Iterator[Records]:
    for rows, _, numbers in file.numbered(store):
        yield placed(rows.spans, np.repeat(numbers, np.diff(rows.bounds)))


def _stand_ins(store: Store, file: BlockFiles, ledger: Ledger) -> Iterator[Records]:
    for rows, places, numbers in file.numbered(store):
        firsts = rows.spans.take(rows.bounds[:-1])
        firsts["row"] = places
        yield placed(firsts, numbers)


def _count_by_bucket(store: Store, file: BlockFiles) -> Integers:
    """Return a row of blocks and a row of spans, up to the last bucket that has any."""
    counts = np.zeros((2, _BUCKETS), np.int64)
    for rows in file.open(store):
        buckets = rows.spans["bucket"]
        counts += [np.bincount(b, minlength=_BUCKETS) for b in (buckets[rows.bounds[:-1]], buckets)]
    return counts[:, : np.flatnonzero(counts[0])[-1] + 1].copy()


def _places(store: Store, file: BlockFiles, ledger: Ledger) -> Iterator[Records]:
    for rows, places, _ in file.numbered(store):
        buckets = rows.spans["bucket"][rows.bounds[:-1]]
        yield entries(shuffling.in_bucket(buckets, places), places, places)

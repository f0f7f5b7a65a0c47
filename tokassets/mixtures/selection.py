"""Each bucket's documents in the order of their keys, pass after pass, up to its exact target."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tokassets.core.manifest import Amount, Ledger
from tokassets.core.pool import Pool
from tokassets.core.randomness import random_keys
from tokassets.mixtures.manifest import sizes_in, sums_by
from tokassets.mixtures.supply import WINDOW, MixJob, Supply, choose
from tokassets.rows import external_sort
from tokassets.rows.spans import Integers, Records, amount_of, starts_of

_SEGMENT = 8192  # documents; the driver knows their totals, and never the documents
_REACH = 64 * WINDOW  # documents on each side of the cut that closing may touch


@dataclass(frozen=True)
class Segment:
    """Consecutive documents of a bucket's order, in a scratch file."""

    slice: external_sort.Slice
    size: int  # in the mixture's unit
    amount: Amount  # of bodies
    repeat: int  # 0 in the first pass


@dataclass
class _Cell:
    """One range of keys in one pass of one bucket."""

    slices: list[external_sort.Slice] = field(default_factory=list)
    size: int = 0
    amount: Amount = field(default_factory=Amount)


_CellKey = tuple[int, int, int]  # bucket, repeat, range
_Cells = dict[_CellKey, _Cell]
Segments = list[Segment]


def segments_of(job: MixJob, name: str, documents: Records, repeat: int = 0) -> list[Segment]:
    path = f"{job.scratch}/{name}"
    external_sort.write_records(job.store, path, documents)
    segments = []
    for start in range(0, len(documents), _SEGMENT):
        part = documents[start : start + _SEGMENT]
        size = int(sizes_in(job.mixture.unit, part).sum())
        segments.append(Segment((path, start, start + len(part)), size, amount_of(part), repeat))
    return segments


def select(job: MixJob, pool: Pool, supply: Supply, targets: list[int]) -> list[Segments]:
    """By bucket, the segments that training takes. The ledger gets what is left or repeated."""
    ledger = supply.ledger
    cells = _scatter_passes(job, pool, supply, targets)
    wanted, taken, spare = [], [0] * len(targets), [0] * len(targets)
    for key, cell in sorted(cells.items()):
        bucket, repeat, _ = key
        if spare[bucket] < _REACH:
            wanted.append((key, cell.slices))
            spare[bucket] += cell.amount.rows if taken[bucket] > targets[bucket] else 0
            taken[bucket] += cell.size
        elif repeat == 0:
            ledger.drop("not_selected", cell.amount)
    orders: list[list[Segment]] = [[] for _ in targets]
    for (key, _), segments in zip(wanted, pool.map(partial(_sort, job), wanted), strict=True):
        orders[key[0]] += segments
    orders = [_close(job, bucket, orders[bucket], n, ledger) for bucket, n in enumerate(targets)]
    for segment in (segment for order in orders for segment in order if segment.repeat):
        ledger.add("repeated", segment.amount)
    return orders


def _scatter_passes(job: MixJob, pool: Pool, supply: Supply, targets: list[int]) -> _Cells:
    tasks = []
    for bucket, slices in enumerate(external_sort.by_range(supply.runs, job.buckets)):
        ranges = job.chunks_for(sum(stop - start for _, start, stop in slices))
        for repeat in range(max(1, -(-targets[bucket] // supply.sizes[bucket]))):
            tasks += [(bucket, repeat, ranges, one) for one in slices]
    cells: _Cells = defaultdict(_Cell)
    results = pool.map(partial(_scatter, job), list(enumerate(tasks)))
    for (bucket, repeat, _, _), (name, *columns) in zip(tasks, results, strict=True):
        bounds, sizes, tokens = (column.tolist() for column in columns)
        for place in np.flatnonzero(np.diff(bounds)).tolist():
            cell = cells[bucket, repeat, place]
            cell.slices.append((name, bounds[place], bounds[place + 1]))
            cell.size += sizes[place]
            cell.amount += Amount(bounds[place + 1] - bounds[place], tokens[place])
    return cells


def _scatter(
    job: MixJob, task: tuple[int, tuple[int, int, int, external_sort.Slice]]
) -> tuple[str, Integers, Integers, Integers]:
    number, (_, repeat, count, one) = task
    documents = external_sort.read_records(job.store, [one])
    if repeat and job.mixture.shuffle:
        documents["key"] = random_keys(documents["key"], np.full(len(documents), repeat))
    ranges = external_sort.range_of(documents["key"], count)
    run = external_sort.scatter(job.store, f"{job.scratch}/keys-{number}", documents, ranges, count)
    sizes = sums_by(ranges, sizes_in(job.mixture.unit, documents), count)
    return run.name, run.bounds, sizes, sums_by(ranges, documents["body"], count)


def _sort(job: MixJob, task: tuple[_CellKey, list[external_sort.Slice]]) -> list[Segment]:
    (bucket, repeat, place), slices = task
    documents = external_sort.read_records(job.store, slices)
    order = np.argsort(documents["key"])
    keys = documents["key"][order]
    if (keys[1:] == keys[:-1]).any():  # files share a key once in billions of documents
        order = np.lexsort((documents["row"], documents["shard"], documents["key"]))
    return segments_of(job, f"sorted-{bucket}-{repeat}-{place}", documents.take(order), repeat)


def _close(job: MixJob, bucket: int, order: Segments, target: int, ledger: Ledger) -> Segments:
    """`order` cut at `target`. The pass before is touched only if the last cannot close the gap."""
    sizes = starts_of(np.array([segment.size for segment in order]))
    rows = starts_of(np.array([segment.amount.rows for segment in order]))
    cut = int(np.searchsorted(sizes, target, side="right")) - 1
    if cut == len(order):
        return order
    first = max(0, int(np.searchsorted(rows, rows[cut] - _REACH, side="right")) - 1)
    last = min(len(order), int(np.searchsorted(rows, rows[cut + 1] + _REACH)))
    near = external_sort.read_records(job.store, [segment.slice for segment in order[first:last]])
    counts = np.diff(rows)[first:last]
    repeats = np.repeat([segment.repeat for segment in order[first:last]], counts)
    near_sizes, rest = sizes_in(job.mixture.unit, near), target - int(sizes[first])
    # Counted from the cut's own document, so that the result does not depend on the segments.
    at = int(np.searchsorted(np.cumsum(near_sizes), rest, side="right"))
    taken, best_miss = np.arange(len(near)) < at, rest + 1
    for earliest in dict.fromkeys((int(np.searchsorted(repeats, repeats[at])), 0)):
        start, stop = max(earliest, at - _REACH), at + _REACH
        wanted = rest - int(near_sizes[:start].sum())
        chosen = choose(near_sizes[start:stop], wanted)
        if (miss := wanted - int(near_sizes[start:stop][chosen].sum())) < best_miss:
            taken[start:stop], best_miss = chosen, miss
        if best_miss == 0:
            break
    ledger.drop("not_selected", amount_of(near.compress(~taken & (repeats == 0))))
    for segment in order[last:]:
        if segment.repeat == 0:
            ledger.drop("not_selected", segment.amount)
    closing = [
        segments_of(job, f"closing-{bucket}-{n}", near.compress(taken & (repeats == n)), n)
        for n in np.unique(repeats[taken]).tolist()
    ]
    return order[:first] + [segment for segments in closing for segment in segments]

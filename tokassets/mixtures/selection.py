"""Each bucket's documents in the order of their keys, pass after pass, up to its exact target.

A pass has two rounds: the remainders of documents that an earlier stage read in part, then whole
documents. A cell is one range of keys of one bucket in one round. The driver knows the totals of
cells and segments, and never the documents.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from tokassets.base.arrays import Integers, Records, starts_of
from tokassets.base.randomness import random_keys
from tokassets.compute.pool import InlinePool, Pool, grouped
from tokassets.compute.shuffle import Dealer, Group, Shuffled, range_of, shuffle
from tokassets.mixtures.candidates import Flags
from tokassets.mixtures.closing import WINDOW, choose
from tokassets.mixtures.job import MixJob
from tokassets.mixtures.left_out import LEAST_RECORDED_A_TASK, MOST_RECORDED, MixingLedger
from tokassets.mixtures.targets import Reserve
from tokassets.reading.gather import body_slices
from tokassets.reading.spans import DOCUMENT, joined
from tokassets.store.manifest import Amount, Ledger
from tokassets.store.scratch import GroupedFile, Slice, read_records, write_records

_SEGMENT_ROWS = (16, 8192)  # the least and the most
_SEGMENTS_A_FILE = 4  # of each bucket, so that a file's writer reads little that is not its own
_MOST_SEGMENTS = 8_000_000  # of all buckets, which the driver holds
_REACH = 64 * WINDOW  # documents on each side of the cut that closing may touch
_SECONDS_A_ROW = 6e-7  # of those, to close a gap
_CELLS_SHOWN = 16  # of those that no bucket needs, from which the ledger records documents
_TOTALS = ("rows", "size", "tokens")  # in documents, the mixture's unit, and tokens of bodies
# Consecutive documents of a bucket's order, in a scratch file.
SEGMENT = np.dtype([("file", "S24"), *((name, "<i8") for name in ("start", *_TOTALS, "round"))])


@dataclass(frozen=True)
class Tier:
    """Documents that are first on offer in one round. Whole ones are again in each later pass."""

    files: list[GroupedFile]  # by bucket
    round: int = 1


def totals_of(segments: Records) -> Amount:
    return Amount(int(segments["rows"].sum()), int(segments["tokens"].sum()))


def slices_of(job: MixJob, segments: Records) -> list[Slice]:
    merged: list[Slice] = []
    for file, start, rows, *_ in segments.tolist():
        name, stop = f"{job.scratch}/{file.decode()}", start + rows
        if merged and merged[-1][0] == name and merged[-1][2] == start:
            start = merged.pop()[1]
        merged.append((name, start, stop))
    return merged


def segments_of(
    job: MixJob, file: str, documents: Records, starts: Integers, rounds: Integers | int = 1
) -> Records:
    """Write `documents`, of which a segment begins at each of `starts`."""
    write_records(job.store, f"{job.scratch}/{file}", documents)
    segments, edges = np.zeros(len(starts), dtype=SEGMENT), np.append(starts, len(documents))
    segments["file"], segments["start"], segments["rows"] = file, starts, np.diff(edges)
    segments["size"] = np.diff(starts_of(job.sizes(documents))[edges])
    segments["tokens"] = np.diff(starts_of(body_slices(documents)[2])[edges])
    segments["round"] = rounds
    return segments


@dataclass(frozen=True)
class _Grid:
    firsts: Integers  # each bucket's first cell, then the number of cells
    steps: Integers  # the rows of each bucket's segments

    @property
    def cells(self) -> int:
        return int(self.firsts[-1])

    @classmethod
    def of(
        cls, job: MixJob, tiers: list[Tier], reserves: Sequence[Reserve], targets: list[int]
    ) -> Self:
        rows = np.zeros(len(targets), dtype=np.int64)
        for file in (file for tier in tiers for file in tier.files):
            rows[file.groups] += np.diff(file.bounds)
        # Unshuffled keys are spread over all the documents of the sources, and not of the bucket.
        spread = rows if job.mixture.shuffle else np.full(len(rows), sum(job.pooled.values()))
        taken = rows * np.array(
            [n / max(1, s.size) for n, s in zip(targets, reserves, strict=True)]
        )
        files = job.chunks_for(int(taken.sum()))
        steps = taken / min(_SEGMENTS_A_FILE * files, max(files, _MOST_SEGMENTS // len(rows)))
        firsts = starts_of(np.array([*map(job.chunks_for, spread.tolist())]))
        return cls(firsts, np.clip(steps, *_SEGMENT_ROWS).astype(np.int64))


def select(
    job: MixJob,
    pool: Pool,
    tiers: list[Tier],
    reserves: Sequence[Reserve],
    targets: list[int],
    ledger: MixingLedger,
    rest: str = "not_selected",
) -> list[Records]:
    """Return the segments that each bucket takes. The ledger gets the repeats, and the `rest`."""
    steps, orders = sorted_orders(job, pool, tiers, reserves, targets, ledger, rest)
    orders = _closed(job, pool, _Closing("closing", steps, rest), orders, targets, ledger)
    for order in orders:
        ledger.add("repeated", totals_of(order[order["round"] > 1]))
    return orders


def sorted_orders(
    job: MixJob,
    pool: Pool,
    tiers: list[Tier],
    reserves: Sequence[Reserve],
    targets: list[int],
    ledger: MixingLedger,
    rest: str = "not_selected",
) -> tuple[Integers, list[Records]]:
    """Return the rows of each bucket's segments, and its order until well beyond its target."""
    grid = _Grid.of(job, tiers, reserves, targets)
    passes = [*map(Reserve.passes_for, reserves, targets)]
    offers = _offers(tiers, passes)
    deal = partial(_deal_by_key, job, grid)
    by_cell = shuffle(pool, job.store, f"{job.scratch}/keys", DOCUMENT, deal, offers)
    spans, unsorted = _spans_to_sort(job, grid, by_cell, targets, ledger, rest)
    for group in by_cell.merged([(cell, cell + 1) for cell in unsorted]):
        documents = group.read(MOST_RECORDED // len(unsorted))
        ledger.leave_out(rest, documents, Amount())
    groups = by_cell.merged(
        [[round * grid.cells + cell for cell in span] for round, *span in spans]
    )
    tasks = [(round, group) for (round, *_), group in zip(spans, groups, strict=True)]
    parts: list[list[Records]] = [[] for _ in targets]
    for sorted_parts in pool.map(partial(_sort, job, grid), list(enumerate(tasks))):
        for bucket, segments in sorted_parts.items():
            parts[bucket].append(segments)
    return grid.steps, [joined(of_bucket, SEGMENT) for of_bucket in parts]


def leading(order: Records, amount: int) -> Records:
    """Return the start of an order: that amount, and all that closing a gap there may touch."""
    rows = starts_of(order["rows"])
    past = min(len(order), int(starts_of(order["size"]).searchsorted(amount, side="right")))
    return order[: rows.searchsorted(rows[past] + _REACH) if amount else 0]


def closed_at(job: MixJob, orders: list[Records], amounts: list[int], name: str) -> list[Records]:
    """Return sorted orders cut at those amounts. `name` begins the names of new files."""
    closing = _Closing(name, np.full(len(orders), _SEGMENT_ROWS[1]), "")
    return _closed(job, InlinePool(), closing, [*orders], amounts, MixingLedger())


def tiers_of(job: MixJob, orders: list[Records]) -> list[Tier]:
    """Return the documents of some orders as a supply."""
    files = [
        GroupedFile(name, np.array([bucket]), np.array([start, stop]))
        for bucket, order in enumerate(orders)
        for name, start, stop in slices_of(job, order)
    ]
    return [*map(Tier, grouped(files, [*map(len, files)], job.chunk))]


def _offers(tiers: list[Tier], passes: list[int]) -> list[tuple[int, list[Slice]]]:
    """Return what each tier offers in each round, of the buckets that make so many passes."""
    offers, most = [], np.array(passes)
    for tier in tiers:
        for round in range(tier.round, 2 * max(passes), 2) if tier.round % 2 else [tier.round]:
            is_wanted = round // 2 < most
            if not (slices := [one for file in tier.files for one in file.slices_with(is_wanted)]):
                break
            offers.append((round, slices))
    return offers


def _deal_by_key(job: MixJob, grid: _Grid, dealer: Dealer, offer: tuple[int, list[Slice]]) -> None:
    """Deal documents to their cells of one round, with their sizes and tokens."""
    round, slices = offer
    documents = read_records(job.store, slices, DOCUMENT)
    if round > 1 and job.mixture.shuffle:
        documents["key"] = random_keys(documents["key"], np.full(len(documents), round // 2))
    buckets = documents["bucket"]
    ranges = range_of(documents["key"], np.diff(grid.firsts)[buckets]).astype(np.int64)
    cells = grid.firsts[buckets] + ranges
    amounts = (job.sizes(documents), body_slices(documents)[2])
    dealer.deal(documents, cells + round * grid.cells, *amounts)


def _spans_to_sort(
    job: MixJob,
    grid: _Grid,
    by_cell: Shuffled[None],
    targets: list[int],
    ledger: Ledger,
    rest: str,
) -> tuple[list[list[int]], list[int]]:
    """Return the round, first cell and stop of each task's cells, and the groups of none.

    The ledger gets those as the `rest`.
    """
    bucket_of = np.repeat(np.arange(len(targets)), np.diff(grid.firsts)).tolist()
    taken, spare = [0] * len(targets), [0] * len(targets)
    spans: list[list[int]] = []
    unsorted = []
    groups, totals = by_cell.totals(amounts=2)
    room = 0
    for group, (rows, size, tokens) in zip(groups.tolist(), totals.tolist(), strict=True):
        round, cell = divmod(group, grid.cells)
        bucket = bucket_of[cell]
        if spare[bucket] >= _REACH:
            if round < 2:
                ledger.drop(rest, Amount(rows, tokens))
                unsorted.append(group)
            room = 0
            continue
        if taken[bucket] > targets[bucket]:
            spare[bucket] += rows
        taken[bucket] += size
        if rows > room or round != spans[-1][0]:
            spans.append([round, cell, cell])
            room = job.chunk
        spans[-1][2], room = cell + 1, room - rows
    return spans, unsorted[:: 1 + len(unsorted) // _CELLS_SHOWN]


def _sort(job: MixJob, grid: _Grid, task: tuple[int, tuple[int, Group]]) -> dict[int, Records]:
    number, (round, group) = task
    documents = group.read()
    order = np.argsort(documents["key"])
    keys = documents["key"][order]
    if (keys[1:] == keys[:-1]).any():  # files share a key once in billions of documents
        order = np.lexsort([documents[name] for name in ("start", "row", "shard", "key")])
    documents = documents.take(order[np.argsort(documents["bucket"][order], kind="stable")])
    edges = starts_of(np.bincount(documents["bucket"]))
    buckets = np.flatnonzero(np.diff(edges)).tolist()
    starts = [np.arange(edges[n], edges[n + 1], grid.steps[n]) for n in buckets]
    segments = segments_of(job, f"sorted-{number}", documents, np.concatenate(starts), round)
    cuts = np.cumsum([*map(len, starts)])[:-1]
    return dict(zip(buckets, np.split(segments, cuts), strict=True))


class _Gap(NamedTuple):
    bucket: int
    near: Records  # the segments around its cut
    wanted: int  # of those
    beyond: Records  # the segments of its first pass that follow


class _Closing(NamedTuple):
    name: str  # of its files
    steps: Integers  # the rows of each bucket's segments
    rest: str  # the ledger's line for what is not taken


def _closed(
    job: MixJob,
    pool: Pool,
    closing: _Closing,
    orders: list[Records],
    targets: list[int],
    ledger: MixingLedger,
) -> list[Records]:
    """Return each order cut at its target."""
    gaps = []
    for bucket, (order, target) in enumerate(zip(orders, targets, strict=True)):
        sizes, rows = starts_of(order["size"]), starts_of(order["rows"])
        if (cut := int(np.searchsorted(sizes, target, side="right")) - 1) < len(order):
            first = max(0, int(np.searchsorted(rows, rows[cut] - _REACH, side="right")) - 1)
            last = int(np.searchsorted(rows, rows[cut + 1] + _REACH))
            beyond = order[last:][order["round"][last:] < 2]
            gaps.append(_Gap(bucket, order[first:last], target - int(sizes[first]), beyond))
            orders[bucket] = order[:first]
    counts = [int(gap.near["rows"].sum()) for gap in gaps]
    pool = pool.for_job_of(sum(counts) * _SECONDS_A_ROW)
    close = partial(
        _close_all, job, closing, max(LEAST_RECORDED_A_TASK, MOST_RECORDED // len(orders))
    )
    for closed, left in pool.map(close, grouped(gaps, counts, job.chunk)):
        ledger.absorb(left)
        for bucket, segments in closed.items():
            orders[bucket] = joined([orders[bucket], segments], SEGMENT)
    return orders


def _close_all(
    job: MixJob, closing: _Closing, most: int, gaps: list[_Gap]
) -> tuple[dict[int, Records], MixingLedger]:
    """Return what each bucket takes of the segments near its cut, and a ledger of the `rest`."""
    closed, ledger, rest = {}, MixingLedger(most=most * len(gaps)), closing.rest
    for bucket, segments, wanted, beyond in gaps:
        shown = slices_of(job, beyond[starts_of(beyond["rows"])[:-1] < most])
        ledger.leave_out(rest, read_records(job.store, shown, DOCUMENT), totals_of(beyond))
        near = read_records(job.store, slices_of(job, segments), DOCUMENT)
        rounds = np.repeat(segments["round"], segments["rows"])
        taken = _taken(job.sizes(near), rounds, wanted)
        left = near.compress(~taken & (rounds < 2))
        edges = starts_of(segments["rows"])
        whole = int(edges.searchsorted(np.append(taken, False).argmin(), side="right")) - 1
        changed = np.flatnonzero(taken[edges[whole] :]) + edges[whole]
        is_first = np.diff(rounds[changed], prepend=-1) != 0
        starts = np.flatnonzero(is_first | (np.arange(len(changed)) % closing.steps[bucket] == 0))
        file, documents = f"{closing.name}-{bucket}", near.take(changed)
        last = segments_of(job, file, documents, starts, rounds[changed][starts])
        ledger.leave_out(rest, left, Amount(len(left), int(body_slices(left)[2].sum())))
        closed[bucket] = joined([segments[:whole], last], SEGMENT)
    return closed, ledger


def _taken(sizes: Integers, rounds: Integers, target: int) -> Flags:
    """Say which documents close a gap.

    An earlier round is touched only if the last cannot close the gap.
    """
    # Counted from the cut's own document, so that the result does not depend on the segments.
    at = int(np.searchsorted(np.cumsum(sizes), target, side="right"))
    taken, best_miss = np.arange(len(sizes)) < at, target + 1
    for earliest in dict.fromkeys((int(np.searchsorted(rounds, rounds[at])), 0)):
        start, stop = max(earliest, at - _REACH), at + _REACH
        wanted = target - int(sizes[:start].sum())
        chosen = choose(sizes[start:stop], wanted)
        if (miss := wanted - int(sizes[start:stop][chosen].sum())) < best_miss:
            taken[start:stop], best_miss = chosen, miss
        if best_miss == 0:
            break
    return taken

"""A split's files: the buckets' orders, merged so that every prefix has about their shares."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, Records, starts_of
from tokassets.compute.pool import Pool, grouped
from tokassets.mixtures import manifest as mixtures
from tokassets.mixtures.job import MixJob
from tokassets.mixtures.selection import SEGMENT, slices_of
from tokassets.reading.gather import body_slices
from tokassets.reading.spans import DOCUMENT, joined
from tokassets.reading.stream import ShardEntry
from tokassets.store.manifest import FileRecord, record_of
from tokassets.store.scratch import read_records

LENGTH_EDGES = np.unique([int(2 ** (quarter / 4)) for quarter in range(4 * 32)])
_CURVE_POINTS = 100
_MAX_CURVE_POINTS = 200
_SECONDS_A_ROW = 4e-6


@dataclass(frozen=True)
class _Stretches:
    """The part of each bucket's order that may fall in one file."""

    segments: Records
    rows: Sequence[int] = ()  # by bucket, as are the others; none if the order stays as it is
    before: Sequence[int] = ()
    totals: Sequence[int] = ()


@dataclass
class WrittenFile:
    name: str
    record: FileRecord
    by_bucket: dict[str, Integers]  # documents, tokens and trained_tokens
    markers: int
    shards: NDArray[Any]  # those that it uses
    shard_tokens: Integers
    lengths: Integers  # how many documents start at each of LENGTH_EDGES
    curve: Integers  # by point and bucket, the size so far in this file


def write_split(
    job: MixJob, pool: Pool, folder: str, split: str, orders: list[Records]
) -> list[WrittenFile]:
    rows = sum(int(order["rows"].sum()) for order in orders)
    if job.mixture.shuffle:
        tasks = _stretches([order for order in orders if len(order)], job.chunks_for(rows))
    else:
        segments = joined(orders, SEGMENT)
        groups = grouped(range(len(segments)), segments["rows"].tolist(), job.chunk)
        tasks = [_Stretches(segments[group[0] : group[-1] + 1]) for group in groups]
    write = partial(_write, job, folder, split, len(tasks))
    return pool.for_job_of(rows * _SECONDS_A_ROW).map(write, list(enumerate(tasks)))


def _stretches(orders: list[Records], count: int) -> list[_Stretches]:
    parts: list[list[tuple[Records, int, int, int]]] = [[] for _ in range(count)]
    for order in orders:
        starts, rows = starts_of(order["size"]), starts_of(order["rows"])
        total = int(starts[-1])
        edges = np.array([total * place // count for place in range(count + 1)])
        firsts = np.maximum(starts.searchsorted(edges[:-1] - 1) - 1, 0)
        lasts = np.minimum(starts.searchsorted(edges[1:] + 2), len(order))
        columns = (firsts, lasts, rows[lasts] - rows[firsts], starts[firsts])
        for part_files, first, last, n, before in zip(
            parts, *(c.tolist() for c in columns), strict=True
        ):
            part_files.append((order[first:last], n, before, total))
    by_column = (zip(*part_files, strict=True) for part_files in parts)
    return [_Stretches(joined([*segments], SEGMENT), *rest) for segments, *rest in by_column]


def _merged(job: MixJob, number: int, count: int, stretches: _Stretches) -> Records:
    documents = read_records(job.store, slices_of(job, stretches.segments), DOCUMENT)
    if not stretches.rows:
        return documents
    sizes, rows = job.sizes(documents), np.array(stretches.rows)
    before = np.array(stretches.before) - starts_of(sizes)[starts_of(rows)[:-1]]
    at = mixtures.positions(sizes, np.repeat(before, rows), np.repeat(stretches.totals, rows))
    here = np.flatnonzero(np.minimum(at * count, count - 1).astype(np.int64) == number)
    return documents.take(here[np.argsort(at[here], kind="stable")])


def _write(
    job: MixJob, folder: str, split: str, count: int, task: tuple[int, _Stretches]
) -> WrittenFile:
    number, stretches = task
    documents = _merged(job, number, count, stretches)
    name, content = f"{split}_{number:05}.documents", documents.tobytes()
    job.store.write(f"{folder}/{name}", content)
    buckets, lengths, k = documents["bucket"], documents["length"], job.buckets
    points = max(1, _CURVE_POINTS // count)
    cells = np.arange(len(documents)) * points // max(1, len(documents)) * k + buckets
    curve = mixtures.sums_by(cells, job.sizes(documents), points * k).reshape(-1, k)
    shards, used = np.unique(documents["shard"], return_inverse=True)
    bins = np.searchsorted(LENGTH_EDGES, lengths, side="right") - 1
    return WrittenFile(
        name,
        record_of(content),
        {
            unit: mixtures.sums_by(buckets, mixtures.sizes_in(unit, documents), k)
            for unit in ("documents", "tokens", "trained_tokens")
        },
        markers=int(lengths.sum()) - int(body_slices(documents)[2].sum()),
        shards=shards,
        shard_tokens=mixtures.sums_by(used, lengths, len(shards)),
        lengths=np.bincount(bins, minlength=len(LENGTH_EDGES)),
        curve=np.cumsum(curve, axis=0),
    )


def describe_split(
    job: MixJob,
    shards: list[ShardEntry],
    files: list[WrittenFile],
    orders: list[Records],
    targets: dict[str, int],
) -> mixtures.MixtureSplit:
    """Return a split's record.

    `orders` and `targets` are of every bucket, or of one that stands for all in the split.
    """
    unit, is_one = job.mixture.unit, len(targets) < job.buckets
    totals = {key: np.sum([f.by_bucket[key] for f in files], axis=0) for key in files[0].by_bucket}
    split_totals = {
        key: sizes.sum(keepdims=True) if is_one else sizes for key, sizes in totals.items()
    }
    buckets = {
        name: mixtures.BucketResult(
            **{unit: int(total[place]) for unit, total in split_totals.items()},
            target=target,
            miss=target - int(split_totals[unit][place]),
            first_pass=int(order["size"][order["round"] < 2].sum()),
        )
        for place, ((name, target), order) in enumerate(zip(targets.items(), orders, strict=True))
    }
    sources: Counter[str] = Counter()
    curve, before = [], np.zeros(job.buckets, dtype=np.int64)
    for file in files:
        for shard, tokens in zip(file.shards.tolist(), file.shard_tokens.tolist(), strict=True):
            sources[shards[shard].source] += tokens
        curve += (before + file.curve).tolist()
        before += file.by_bucket[unit]
    lengths = np.sum([file.lengths for file in files], axis=0)
    return mixtures.MixtureSplit(
        **_sums(totals),
        files=[mixtures.DocumentsFile(**_sums(file.by_bucket), name=file.name) for file in files],
        buckets=buckets,
        source_tokens=dict(sorted(sources.items())),
        curve=[] if is_one else curve[:: -(-len(curve) // _MAX_CURVE_POINTS)],
        lengths=np.stack([LENGTH_EDGES, lengths], axis=1)[lengths > 0].tolist(),
    )


def _sums(by_bucket: Mapping[str, Integers]) -> dict[str, int]:
    return {unit: int(sizes.sum()) for unit, sizes in by_bucket.items()}

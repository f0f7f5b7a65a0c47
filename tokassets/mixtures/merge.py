"""A split's files: the buckets' orders, merged so that every prefix has about their shares."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, Records, starts_of
from tokassets.compute.pool import Pool, grouped
from tokassets.mixtures import manifest as mixtures
from tokassets.mixtures.job import MixJob
from tokassets.mixtures.selection import SEGMENT, slices_of
from tokassets.reading.gather import body_slices
from tokassets.reading.spans import DOCUMENT, joined, ranges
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
    # A row for each bucket: its documents here, its size before them, and its whole size. There is
    # none if the order stays as it is.
    buckets: Integers | None = None


@dataclass
class WrittenFile:
    name: str
    record: FileRecord
    by_bucket: dict[str, Integers]  # documents, tokens and trained_tokens
    markers: int
    lengths: Integers  # how many documents start at each of LENGTH_EDGES
    curve: Integers  # by point and bucket, the size so far in this file


@dataclass(frozen=True)
class WrittenSplit:
    files: list[WrittenFile]
    uses_shard: NDArray[np.bool_]  # by its place
    source_tokens: dict[str, int]


def write_split(
    job: MixJob,
    pool: Pool,
    shards: Sequence[ShardEntry],
    folder: str,
    split: str,
    orders: list[Records],
) -> WrittenSplit:
    rows = sum(int(order["rows"].sum()) for order in orders)
    if job.mixture.shuffle:
        tasks = _stretches([order for order in orders if len(order)], job.chunks_for(rows))
    else:
        segments = joined(orders, SEGMENT)
        groups = grouped(range(len(segments)), segments["rows"].tolist(), job.chunk)
        tasks = [_Stretches(segments[group[0] : group[-1] + 1]) for group in groups]
    runs = [(source, len([*run])) for source, run in groupby(entry.source for entry in shards)]
    run_starts = starts_of(np.array([count for _, count in runs]))
    write = partial(_write, job, folder, split, len(tasks), run_starts)
    files, run_tokens = {}, np.zeros(len(runs), np.int64)
    used_bits = np.packbits(np.zeros(len(shards), np.bool_))
    pool = pool.for_job_of(rows * _SECONDS_A_ROW)
    with closing(pool.start(write, [*enumerate(tasks)])) as finished:
        for number, (file, bits, tokens) in finished:
            files[number] = file
            used_bits |= bits
            run_tokens += tokens
    sources = Counter[str]()
    for (source, _), count in zip(runs, run_tokens.tolist(), strict=True):
        sources[source] += count
    return WrittenSplit(
        [files[number] for number in range(len(tasks))],
        np.unpackbits(used_bits, count=len(shards)).view(np.bool_),
        dict(sorted((+sources).items())),
    )


def _stretches(orders: list[Records], count: int) -> list[_Stretches]:
    places, figures = (
        np.empty((count, len(orders), 2), np.int64),
        np.empty((count, len(orders), 3), np.int64),
    )
    earlier = 0  # segments, of the buckets before this one
    for bucket, order in enumerate(orders):
        starts, rows = starts_of(order["size"]), starts_of(order["rows"])
        total, steps = int(starts[-1]), np.arange(count + 1)
        edges = total // count * steps + total % count * steps // count
        firsts = np.maximum(starts.searchsorted(edges[:-1] - 1) - 1, 0)
        lasts = np.minimum(starts.searchsorted(edges[1:] + 2), len(order))
        places[:, bucket] = np.column_stack([earlier + firsts, lasts - firsts])
        here = [rows[lasts] - rows[firsts], starts[firsts], np.full(count, total)]
        figures[:, bucket] = np.column_stack(here)
        earlier += len(order)
    segments = joined(orders, SEGMENT)
    return [
        _Stretches(segments.take(ranges(*of_file.T)), buckets)
        for of_file, buckets in zip(places, figures, strict=True)
    ]


def _merged(job: MixJob, number: int, count: int, stretches: _Stretches) -> Records:
    documents = read_records(job.store, slices_of(job, stretches.segments), DOCUMENT)
    if stretches.buckets is None:
        return documents
    sizes, (rows, before, totals) = job.sizes(documents), stretches.buckets.T
    before = before - starts_of(sizes)[starts_of(rows)[:-1]]
    at = mixtures.positions(sizes, np.repeat(before, rows), np.repeat(totals, rows))
    here = np.flatnonzero(np.minimum(at * count, count - 1).astype(np.int64) == number)
    return documents.take(here[np.argsort(at[here], kind="stable")])


def _write(
    job: MixJob,
    folder: str,
    split: str,
    count: int,
    run_starts: Integers,
    task: tuple[int, _Stretches],
) -> tuple[WrittenFile, NDArray[np.uint8], Integers]:
    """Write a file. Return it, a bit for each shard, and its tokens from each run of shards."""
    number, stretches = task
    documents = _merged(job, number, count, stretches)
    name, content = f"{split}_{number:05}.documents", documents.tobytes()
    job.store.write(f"{folder}/{name}", content)
    buckets, lengths, k = documents["bucket"], documents["length"], job.buckets
    points = max(1, _CURVE_POINTS // count)
    cells = np.arange(len(documents)) * points // max(1, len(documents)) * k + buckets
    curve = mixtures.sums_by(cells, job.sizes(documents), points * k).reshape(-1, k)
    by_shard = mixtures.sums_by(documents["shard"], lengths, run_starts[-1])
    bins = np.searchsorted(LENGTH_EDGES, lengths, side="right") - 1
    file = WrittenFile(
        name,
        record_of(content),
        {
            unit: mixtures.sums_by(buckets, mixtures.sizes_in(unit, documents), k)
            for unit in ("documents", "tokens", "trained_tokens")
        },
        markers=int(lengths.sum()) - int(body_slices(documents)[2].sum()),
        lengths=np.bincount(bins, minlength=len(LENGTH_EDGES)),
        curve=np.cumsum(curve, axis=0),
    )
    return file, np.packbits(by_shard > 0), np.add.reduceat(by_shard, run_starts[:-1])


def describe_split(
    job: MixJob,
    written: WrittenSplit,
    orders: list[Records],
    targets: dict[str, int],
) -> mixtures.MixtureSplit:
    """Return a split's record.

    `orders` and `targets` are of every bucket, or of one that stands for all in the split.
    """
    files, unit, is_one = written.files, job.mixture.unit, len(targets) < job.buckets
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
    befores = np.cumsum(
        [np.zeros(job.buckets, np.int64), *(f.by_bucket[unit] for f in files)], axis=0
    )
    curve = np.concatenate([file.curve + befores[place] for place, file in enumerate(files)])
    lengths = np.sum([file.lengths for file in files], axis=0)
    return mixtures.MixtureSplit(
        **_sums(totals),
        files=[mixtures.DocumentsFile(**_sums(file.by_bucket), name=file.name) for file in files],
        buckets=buckets,
        source_tokens=written.source_tokens,
        curve=[] if is_one else curve[:: -(-len(curve) // _MAX_CURVE_POINTS)].tolist(),
        lengths=np.stack([LENGTH_EDGES, lengths], axis=1)[lengths > 0].tolist(),
    )


def _sums(by_bucket: Mapping[str, Integers]) -> dict[str, int]:
    return {unit: int(sizes.sum()) for unit, sizes in by_bucket.items()}

"""Blocks of a fixed length, cut by many tasks, each of which knows the numbers of its own.

A lane is a run of documents that are cut end to end: a whole split, or one bucket of a `stratified`
one. The tasks yield spans whose `place` is their lane, and whose `number` is their block's in it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from tokassets.base.arrays import Integers, Records, starts_of
from tokassets.compute.disk_arrays import stable_order
from tokassets.compute.shuffle import Dealer, Group, shuffle
from tokassets.mixtures.manifest import sums_by
from tokassets.packings import methods
from tokassets.packings.documents import DocumentsToPack, lighter
from tokassets.packings.methods import Markers
from tokassets.packings.sorting import PLACED, Spread, Workspace, placed
from tokassets.reading.spans import DOCUMENT, Rows
from tokassets.store.files import Store
from tokassets.store.manifest import Ledger
from tokassets.store.scratch import write_records

Cutter = Callable[[Ledger], Iterable[Records]]


@dataclass(frozen=True)
class Cut:
    """The tasks that cut a split, and for each task and lane, its blocks and about its spans."""

    cutters: list[Cutter]
    blocks: Integers
    spans: Integers

    @property
    def in_order(self) -> Spread:
        """The spread of the spans of one lane, by the numbers of their blocks."""
        blocks = self.blocks.sum(axis=1)
        return Spread(starts_of(blocks)[:-1].astype(np.uint64), blocks, self.spans.sum(axis=1))


@dataclass(frozen=True)
class Lanes:
    """What each file has of each lane."""

    documents: Integers
    tokens: Integers
    appearing: list[int]  # those that have documents, in the order of their first


def one_lane(files: list[DocumentsToPack]) -> Lanes:
    sizes = np.array([(file.listed.documents, file.listed.tokens) for file in files])
    return Lanes(sizes[:, :1], sizes[:, 1:], [0])


def lanes_of_buckets(work: Workspace, files: list[DocumentsToPack], buckets: int) -> Lanes:
    documents, tokens, seen = zip(*work.pool.map(partial(_count, buckets), files), strict=True)
    appearing = dict.fromkeys(chain.from_iterable(own.tolist() for own in seen))
    return Lanes(np.array(documents), np.array(tokens), [*appearing])


def _count(count: int, file: DocumentsToPack) -> tuple[Integers, Integers, Integers]:
    documents = file.read()
    buckets, lengths = documents["bucket"], documents["length"]
    present, firsts = np.unique(buckets, return_index=True)
    sizes = np.bincount(buckets, minlength=count)
    return sizes, sums_by(buckets, lengths, count), present[firsts.argsort()]


def without_markers(files: list[DocumentsToPack], lanes: Lanes, seq_len: int) -> Cut:
    ends = lanes.tokens.cumsum(axis=0)
    befores, whole = ends - lanes.tokens, ends[-1] // seq_len
    cutters: list[Cutter] = [
        partial(_cut_file, file, seq_len, before, whole)
        for file, before in zip(files, befores, strict=True)
    ]
    blocks = ends // seq_len - befores // seq_len
    return Cut(cutters, blocks, lanes.documents + blocks)


def _cut_file(
    file: DocumentsToPack, seq_len: int, before: Integers, blocks: Integers, ledger: Ledger
) -> Iterator[Records]:
    tokens = before.tolist()
    for chunk in file:
        for lane, documents in _by_bucket(chunk) if len(blocks) > 1 else [(0, chunk)]:
            cut = methods.cut_into_blocks(documents, seq_len, tokens[lane], blocks[lane], ledger)
            tokens[lane] += int(documents["length"].sum())
            yield placed(*cut, lane)


def _by_bucket(documents: Records) -> Iterable[tuple[int, Records]]:
    documents = documents.take(stable_order(documents["bucket"]))
    buckets, firsts = np.unique(documents["bucket"], return_index=True)
    return zip(buckets.tolist(), np.split(documents, firsts)[1:], strict=True)


def with_markers(
    work: Workspace,
    files: list[DocumentsToPack],
    lanes: int,
    seq_len: int,
    markers: Callable[[], Markers],
    ledger: Ledger,
) -> Cut:
    """Cut each lane in one task, since a marker moves all that follows. Those store their spans."""
    documents: list[Callable[[], Iterable[Records]]] = [partial(chain.from_iterable, files)]
    if lanes > 1:
        dealt = shuffle(work.pool, work.store, f"{work.folder}/lanes", DOCUMENT, _deal, files)
        documents = [group.chunks for group in dealt.groups(lanes)]
    cut = partial(_cut_lane, work.store, work.folder, work.chunk, seq_len, markers)
    cutters: list[Cutter] = []
    figures = []
    for lane, (stored, counted) in enumerate(work.pool.map(cut, [*enumerate(documents)])):
        ledger.absorb(counted)
        cutters += [partial(_read, group) for group, _ in stored]
        figures += [(lane, blocks, len(group)) for group, blocks in stored]
    blocks, spans = np.zeros((2, len(cutters), lanes), np.int64)
    for task, (lane, *own) in enumerate(figures):
        blocks[task, lane], spans[task, lane] = own
    return Cut(cutters, blocks, spans)


def _deal(dealer: Dealer, file: DocumentsToPack) -> None:
    documents = file.read()
    dealer.deal(documents, documents["bucket"])


def _cut_lane(
    store: Store,
    folder: str,
    chunk: int,
    seq_len: int,
    markers: Callable[[], Markers],
    task: tuple[int, Callable[[], Iterable[Records]]],
) -> tuple[list[tuple[Group, int]], Ledger]:
    """Return the files that hold a lane's spans, each with its number of blocks."""
    lane, read = task
    stored, first, ledger = [], 0, Ledger()
    parts = (part for documents in read() for part in lighter(documents, seq_len * chunk))
    for rows in filter(len, methods.concatenate(parts, seq_len, markers(), ledger)):
        write_records(store, name := f"{folder}/lane-{lane}-{first}", _numbered(rows, first, lane))
        stored.append((Group(store, PLACED, [(name, 0, len(rows.spans))]), len(rows)))
        first += len(rows)
    return stored, ledger


def _numbered(rows: Rows, first: int, lane: int = 0) -> Records:
    return placed(rows.spans, np.repeat(first + np.arange(len(rows)), np.diff(rows.bounds)), lane)


def _read(group: Group, ledger: Ledger) -> list[Records]:
    return [group.read()]


def one_each(work: Workspace, files: list[DocumentsToPack], seq_len: int, begin: int | None) -> Cut:
    """Return the cut in which a block is the start of one document."""
    sizes = np.array(work.pool.map(partial(_count_starts, seq_len, begin), files))
    firsts = starts_of(sizes[:, 0]).tolist()
    cutters: list[Cutter] = [
        partial(_starts, file, seq_len, begin, first)
        for file, first in zip(files, firsts, strict=False)
    ]
    return Cut(cutters, sizes[:, :1], sizes[:, 1:])


def _count_starts(seq_len: int, begin: int | None, file: DocumentsToPack) -> tuple[int, int]:
    parts = [methods.one_per_block(documents, seq_len, begin, Ledger()) for documents in file]
    return sum(map(len, parts)), sum(len(rows.spans) for rows in parts)


def _starts(
    file: DocumentsToPack, seq_len: int, begin: int | None, first: int, ledger: Ledger
) -> Iterator[Records]:
    for documents in file:
        rows = methods.one_per_block(documents, seq_len, begin, ledger)
        yield _numbered(rows, first)
        first += len(rows)

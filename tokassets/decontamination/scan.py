"""What a worker does: finds the passages that a shard's documents share with items.

It keeps every match that some threshold could count, so no later choice scans again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple, Self

import numpy as np
import orjson
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from tokassets.base.arrays import Integers, starts_of
from tokassets.base.arrow import table_from, texts_of
from tokassets.decontamination.items import (
    LEAST_LETTERS,
    LEAST_OWN_LETTERS,
    LONGEST_STEP,
    MARGIN,
    SCAN_STEP,
    SEED_BYTES,
    ItemIndex,
    hashes_of,
    index_of,
)
from tokassets.decontamination.letters import BATCH_TOKENS, passage, speller_of, words_of
from tokassets.decontamination.manifest import ListedFiles
from tokassets.shards.annotations import AnnotatedShard, ShardAnnotation
from tokassets.store.annotations import AnnotationFile, AnnotationLink, ArrowTable
from tokassets.store.files import Store
from tokassets.store.shard_file import Shard
from tokassets.tokenizers.frozen import Frozen

SECTION_TOKENS = 1 << 20  # a longer document is scanned in sections,
SECTION_OVERLAP = 1 << 16  # each of which runs so far into the next
_RESUME_BYTES = 6  # that must agree for a match to go on after a difference
_MOST_ITEM_GAP = 24
_MOST_DOCUMENT_GAP = 64
_MOST_MARKUP = 8  # letters, such as those of `&quot;<br>`
_HITS_A_TABLE = 1 << 12
_REACH = SCAN_STEP * LONGEST_STEP - 1


class SharedRun(NamedTuple):
    in_document: int
    in_item: int
    size: int


class Hit(NamedTuple):
    """A document and an item that have enough in common to be scored."""

    row: int  # in the piece
    text_hash: int
    item: int
    runs: list[tuple[int, int]]  # the item's bytes that the document has; none if it is the item
    inserted: int  # the document's bytes between the runs of the question
    before: str
    text: str
    after: str


def _followed(document: bytes, item: bytes, at: int, place: int) -> Iterator[SharedRun]:
    """Yield the runs that the two share from there on, in order, across small differences."""
    while True:
        most = min(len(document) - at, len(item) - place)
        ours, theirs = document[at : at + most], item[place : place + most]
        size = most - ((int.from_bytes(ours) ^ int.from_bytes(theirs)).bit_length() + 7) // 8
        yield SharedRun(at, place, size)
        at, gap = at + size, place + size
        for place in range(gap, min(gap + _MOST_ITEM_GAP, len(item) - _RESUME_BYTES) + 1):
            wanted = item[place : place + _RESUME_BYTES]
            if (resumed := document.find(wanted, at, at + _MOST_DOCUMENT_GAP)) >= 0:
                at = resumed
                break
        else:
            rest = item[gap:]  # too short to resume on, but markup may stand before it
            resumed = document.find(rest, at, at + len(rest) + _MOST_MARKUP)
            if 0 < len(rest) < _RESUME_BYTES and resumed >= 0:
                yield SharedRun(resumed, gap, len(rest))
            return


def shared_runs(
    document: bytes, item: bytes, question: int, seeds: list[tuple[int, int]]
) -> list[SharedRun]:
    """Return the runs around the seeds, the longest first.

    No byte of either text is in two of them. `question` is where the item's question ends.
    """
    runs: list[SharedRun] = []
    recent: list[SharedRun] = []
    for at, place in seeds:
        recent = [run for run in recent if run.in_document + run.size > at]
        if any(run.in_document <= at == run.in_document + place - run.in_item for run in recent):
            continue
        behind = document[max(0, at - 4 * place - _MOST_DOCUMENT_GAP) : at][::-1]
        earlier = _followed(behind, item[:place][::-1], 0, 0)
        nearest, *earlier_runs = (SharedRun(at - d - n, place - i - n, n) for d, i, n in earlier)
        first, *later_runs = _followed(document, item, at, place)
        if place < question:  # its last word may be all that is left, with no answer after it
            later_runs += [*_followed(document, item[:question], at, place)][1:][-1:]
        new_runs = [*earlier_runs, nearest._replace(size=nearest.size + first.size), *later_runs]
        recent += new_runs
        if (
            sum(run.size for run in set(new_runs)) >= LEAST_LETTERS
        ):  # phrases far apart do not add up
            runs += new_runs
    used, covered, kept = bytearray(len(document)), bytearray(len(item)), []
    # Of equal runs, a document's first copy of the item gives all.
    for at, place, size in sorted(set(runs), key=lambda run: (-run.size, run)):
        taken = int.from_bytes(used[at : at + size]) | int.from_bytes(covered[place : place + size])
        flags = taken.to_bytes(size)
        start, stop = flags.find(0), flags.rfind(0) + 1
        is_an_end = stop - start == size > 0 and (
            place == 0 or place + size in (question, len(item))
        )
        if (is_an_end or stop - start >= _RESUME_BYTES) and 1 not in flags[start:stop]:
            used[at + start : at + stop] = b"\1" * (stop - start)
            covered[place + start : place + stop] = b"\1" * (stop - start)
            kept.append(SharedRun(at + start, place + start, stop - start))
    return kept


def _seeds(index: ItemIndex, text: NDArray[np.uint8], hashes: Any, edges: Integers) -> Integers:
    """Return sorted rows of four: the section, the item, and the position in each.

    Only runs that a scan is sure to meet count, so a document's place in its shard decides nothing.
    """
    which, places = index.look_up(hashes, edges // SCAN_STEP)
    ats = which * SCAN_STEP
    is_same = words_of(text, 8)[ats + MARGIN] == words_of(index.text, 8)[places]
    ats, places = ats[is_same], places[is_same]
    width = SEED_BYTES + 2 * _REACH
    ours = sliding_window_view(text, width)[ats + MARGIN - _REACH]
    same = ours == sliding_window_view(index.text, width)[places - _REACH]
    sections = edges.searchsorted(ats, "right") - 1
    numbers = index.starts.searchsorted(places, "right") - 1
    items = index.items[numbers]
    room = np.minimum(ats - edges[sections], places - items["start"])
    behind = np.minimum(np.logical_and.accumulate(same[:, _REACH - 1 :: -1], axis=1).sum(1), room)
    room = np.minimum(edges[sections + 1] - ats, items["stop"] - places)
    ahead = np.minimum(np.logical_and.accumulate(same[:, _REACH:], axis=1).sum(1), room)
    sure = SEED_BYTES - 1 + SCAN_STEP * items["step"].astype(np.int64)
    in_question = np.minimum(ahead, items["question"] - places)
    is_long = (behind + in_question >= sure) | (behind + ahead >= SEED_BYTES + _REACH)
    seeds = np.stack([sections, numbers, ats - edges[sections], places - items["start"]], axis=1)
    seeds = seeds[is_long & (ahead >= SEED_BYTES) & (items["step"] > 0)]
    return np.asarray(seeds[np.lexsort(seeds.T[::-1])])


def _batches(starts: Integers) -> Iterator[tuple[int, Integers]]:
    """Yield runs of whole documents, or a section of a long one: the first, and the edges in
    tokens.
    """
    longs = np.flatnonzero(np.diff(starts) > SECTION_TOKENS)
    cuts = starts.searchsorted(np.arange(0, starts[-1], BATCH_TOKENS))
    cuts = np.unique(np.concatenate([cuts, longs, longs + 1, [len(starts) - 1]]))
    for first, last in pairwise(cuts.tolist()):
        if first not in longs:
            yield first, starts[first : last + 1]
            continue
        for start in range(starts[first], starts[last] - SECTION_OVERLAP, SECTION_TOKENS):
            yield (
                first,
                np.array([start, min(start + SECTION_TOKENS + SECTION_OVERLAP, starts[last])]),
            )


def scan(shard: Shard, frozen: Frozen, indexes: Sequence[ItemIndex]) -> Iterator[tuple[int, Hit]]:
    """Yield each hit with the place of its index.

    Those of one index come in the order of their rows.
    """
    entries, speller = shard.index(), speller_of(frozen)
    starts = starts_of(entries["length"])
    for first, bounds in _batches(starts):
        base = int(bounds[0])
        letters = speller.prose(shard.ids(base, int(bounds[-1])))
        edges, hashes = (
            letters.starts(bounds - base),
            hashes_of(letters.text, SEED_BYTES, SCAN_STEP),
        )
        padded = np.frombuffer(b"".join([bytes(MARGIN), letters.text, bytes(MARGIN)]), np.uint8)
        for place, index in enumerate(indexes):
            seeds = _seeds(index, padded, hashes, edges).tolist()
            matches: list[tuple[int, int, list[SharedRun], int, int]] = []
            for (section, item), item_seeds in groupby(seeds, key=itemgetter(0, 1)):
                start, stop = edges[section : section + 2].tolist()
                runs = _matched(
                    index, item, letters.text, start, stop, [*map(itemgetter(2, 3), item_seeds)]
                )
                if runs:
                    begin, end = (base + at for at in letters.tokens(*_extent(runs)))
                    matches.append((first + section, item, runs, begin, end))
            if bounds[0] == starts[first] and bounds[1] == starts[first + 1]:  # not a section
                contents = entries["hash_high"][first : first + len(bounds) - 1]
                for section, item in index.whole.among(letters.text, edges, contents):
                    begin, end = bounds[section : section + 2].tolist()
                    matches.append((first + section, item, [], begin, end))
            for document, item, runs, begin, end in sorted(matches):
                covered = sorted((run.in_item, run.in_item + run.size) for run in runs)
                inserted = _inserted(index, item, runs)
                around = (int(starts[document]), begin, end, int(starts[document + 1]))
                row, text_hash = entries[document].tolist()[:2]
                if not text_hash:  # imported ids, which tell documents apart as well
                    text_hash = xxh3_64_intdigest(shard.ids(around[0], around[-1]).tobytes())
                yield (
                    place,
                    Hit(row, text_hash, item, covered, inserted, *passage(frozen, shard, *around)),
                )


def _matched(
    index: ItemIndex, item: int, text: bytes, start: int, stop: int, seeds: list[tuple[int, int]]
) -> list[SharedRun]:
    """Return the runs of `text[start:stop]`, if they have enough letters for any score."""
    begin, question, end, *_ = index.items[item].tolist()
    reach = 4 * (end - begin) + _MOST_DOCUMENT_GAP
    skipped = max(0, seeds[0][0] - reach)
    near = text[start + skipped : min(stop, start + seeds[-1][0] + reach)]
    seeds = [(at - skipped, place) for at, place in seeds]
    runs = shared_runs(near, index.content[begin:end], question - begin, seeds)
    if sum(run.size for run in runs) < LEAST_LETTERS:
        return []
    own_weights = index.weights(item)[1]
    own = sum(int(own_weights[place : place + size].sum()) for _, place, size in runs)
    if own < min(LEAST_OWN_LETTERS, own_weights[: question - begin].sum()):
        return []
    return [run._replace(in_document=run.in_document + start + skipped) for run in runs]


def _inserted(index: ItemIndex, item: int, runs: list[SharedRun]) -> int:
    """Return how many more bytes the document has between the question's runs than the item."""
    begin, question, *_ = index.items[item].tolist()
    ordered = sorted((run for run in runs if run.in_item < question - begin), key=itemgetter(1))
    shifts = [run.in_document - run.in_item for run in ordered]
    return sum(min(b - a, _MOST_DOCUMENT_GAP) for a, b in pairwise(shifts) if b > a)


def _extent(runs: list[SharedRun]) -> tuple[int, int]:
    """Return the extent of the longest run and those near it.

    Far ones would bury it in other text.
    """
    middle, reach = runs[0].in_document, 8 * sum(run.size for run in runs)
    near = [run for run in runs if abs(run.in_document - middle) <= reach]
    return min(run.in_document for run in near), max(run.in_document + run.size for run in near)


@dataclass(frozen=True)
class BenchmarkHits(ShardAnnotation):
    """What a shard shares with one benchmark: a row for each `Hit`, as JSON in the column `hit`."""

    name = "hits"
    benchmark: str
    items: ListedFiles

    @property
    def label(self) -> str:
        return self.benchmark

    def identity(self, subject: AnnotatedShard) -> Any:
        return [subject.summary.fingerprint, subject.summary.checksum, self.items.fingerprint]

    def compute(self, subject: AnnotatedShard) -> Iterator[ArrowTable]:
        return (table for _, table in self.compute_together([self], subject))

    @classmethod
    def compute_together(
        cls, annotations: Sequence[Self], subject: AnnotatedShard
    ) -> Iterator[tuple[int, ArrowTable]]:
        """Read the shard once, for all the benchmarks."""
        indexes = [index_of(annotation.items) for annotation in annotations]
        waiting: list[list[Hit]] = [[] for _ in annotations]
        for place, hit in scan(subject.open(), subject.frozen, indexes):
            waiting[place].append(hit)
            if len(waiting[place]) == _HITS_A_TABLE:
                yield place, _table_of(waiting[place])
                waiting[place] = []
        yield from ((place, _table_of(hits)) for place, hits in enumerate(waiting) if hits)


def _table_of(hits: list[Hit]) -> ArrowTable:
    rows = np.array([hit.row for hit in hits], np.uint32)
    return table_from(row=rows, hit=texts_of([orjson.dumps(tuple(hit)) for hit in hits]))


def read_hits(store: Store, link: AnnotationLink) -> Iterator[Hit]:
    for table in AnnotationFile(store, link.fingerprint).tables() if link.rows else ():
        yield from (Hit(*orjson.loads(text)) for text in table["hit"].to_pylist())

"""From hits to the documents that are left out. It reads no token, so a new threshold is quick."""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from tokassets.base.arrow import table_from
from tokassets.decontamination.evidence import SharedText
from tokassets.decontamination.items import LEAST_OWN_LETTERS, index_of
from tokassets.decontamination.manifest import (
    DROPPED,
    CheckedBenchmark,
    ItemsManifest,
    ListedFiles,
    Overlap,
    OverlapsDetails,
    OverlapsManifest,
    Sighting,
)
from tokassets.decontamination.scan import Hit, read_hits
from tokassets.shards.annotations import LinkedShard
from tokassets.shards.manifest import ShardSummary
from tokassets.store.annotations import Annotation, AnnotationLink, ArrowTable, ensure_annotations
from tokassets.store.files import Store
from tokassets.store.manifest import Amount, record_of

COMMON_DOCUMENTS = 10  # distinct ones that have a passage without the rest of its question
EVERYWHERE = (1000, 10_000)  # or so many that have it at all, and one in so many of the corpus
_BOILERPLATE_LETTERS = 64  # a shorter common phrase is no evidence, but stays part of its item
_MARKUP = re.compile(r"<\w|\]\(|\\\w+\{")  # HTML, Markdown or LaTeX, whose letters are no words
_EXAMPLES = 5  # of each benchmark in each source
_MOST_EXAMPLES = 50
_MOST_ITEMS_NAMED = 5


class _Holders:
    """Which bytes of each item at least so many distinct documents have."""

    def __init__(self, enough: int) -> None:
        self.enough = enough
        self._texts: dict[int, dict[tuple[int, int], set[int]]] = defaultdict(dict)
        self.crowded = lru_cache(1 << 12)(self._crowded)

    def add(self, hit: Hit) -> None:
        for start, stop in hit.runs:
            if len(texts := self._texts[hit.item].setdefault((start, stop), set())) < self.enough:
                texts.add(hit.text_hash)

    def _crowded(self, item: int, size: int) -> NDArray[np.bool_]:
        counts = np.zeros(size, np.int64)
        for (start, stop), texts in self._texts.get(item, {}).items():
            counts[start:stop] += len(texts)
        return counts >= self.enough


class BenchmarkJudge:
    """Scores the hits of one benchmark, having seen them all to learn what is common."""

    def __init__(
        self, store: Store, manifest: ItemsManifest, links: list[AnnotationLink], documents: int
    ) -> None:
        self._index = index_of(ListedFiles.of(store, manifest))
        self._paths = manifest.details.paths
        self._apart = _Holders(COMMON_DOCUMENTS)
        self._at_all = _Holders(max(EVERYWHERE[0], documents // EVERYWHERE[1]))
        counts = Counter(hit.item for link in links for hit in read_hits(store, link))
        for hit in (hit for link in links for hit in read_hits(store, link)):
            if counts[hit.item] >= self._apart.enough and self._laid_out(hit)[-1]:
                self._apart.add(hit)
            if counts[hit.item] >= self._at_all.enough:
                self._at_all.add(hit)

    def place_of(self, item: int) -> tuple[int, str]:
        """Return an item's row and its file."""
        record = self._index.items[item]
        return int(record["row"]), self._paths[record["file"]]

    def _laid_out(self, hit: Hit) -> tuple[Any, Any, Any, int, bool]:
        """Return the item's weights, its own, the bytes that the document has, and the question's
        length.

        Last, whether the document lacks a stretch of the question, and not just a word or two.
        """
        weights, own_weights = self._index.weights(hit.item)
        covered = np.zeros(len(own_weights), np.bool_)
        for start, stop in hit.runs:
            covered[start:stop] = True
        start, stop, *_ = self._index.items[hit.item].tolist()
        gaps = np.bincount(
            np.cumsum(covered[: stop - start]), (own_weights * ~covered)[: stop - start]
        )
        return weights, own_weights, covered, stop - start, bool(gaps.max() >= LEAST_OWN_LETTERS)

    def scores(self, hit: Hit) -> tuple[float, float]:
        """Return a hit's score, and what that would be if nothing were common in the corpus.

        A copy of a whole question is spared only where that question is everywhere.
        """
        if not hit.runs:
            return 1.0, 1.0
        weights, own_weights, covered, question, is_partial = self._laid_out(hit)
        telling = self._index.telling(hit.item)

        inserted = 0 if _MARKUP.search(hit.text) else hit.inserted

        def score(counted: Any, covered_bytes: Any) -> float:
            match = SharedText(weights, counted, telling, covered_bytes, inserted)
            return match.score(question)

        def without(common: NDArray[np.bool_]) -> float:
            if not common.any():
                return plain
            is_long = own_weights[common].sum() >= _BOILERPLATE_LETTERS
            return (
                score(own_weights * ~common, covered)
                if is_long
                else score(own_weights, covered & ~common)
            )

        plain, everywhere = (
            score(own_weights, covered),
            self._at_all.crowded(hit.item, len(own_weights)),
        )
        rare = without(everywhere | self._apart.crowded(hit.item, len(own_weights)))
        return rare if is_partial else max(rare, without(everywhere)), plain


@dataclass(frozen=True)
class ContaminatedRows(Annotation[LinkedShard]):
    """The rows of a shard's piece that a mixture leaves out. A shard with none has no file."""

    name = "contaminated"
    overlaps: str = ""  # the fingerprint of the object that judged them
    rows: Sequence[int] = ()

    def identity(self, subject: LinkedShard) -> Any:
        return [self.overlaps, *subject.key]

    def compute(self, subject: LinkedShard) -> list[ArrowTable]:
        return [table_from(row=np.array(self.rows, np.uint32))]


@dataclass(frozen=True)
class ScoreJob:
    store: Store
    fingerprint: str
    threshold: float
    benchmarks: dict[str, ItemsManifest]
    shards: list[tuple[ShardSummary, LinkedShard]]  # each with its hits, by benchmark
    damaged: Collection[str] = ()


class _Tallies:
    """Judges the documents of each shard, and counts as it goes."""

    def __init__(self, job: ScoreJob) -> None:
        self.job = job
        documents = sum(shard.documents for shard, _ in job.shards)
        self.judges = {
            name: BenchmarkJudge(
                job.store, items, [s.links[name] for _, s in job.shards], documents
            )
            for name, items in job.benchmarks.items()
        }
        sources = dict.fromkeys(linked.source for _, linked in job.shards)
        self.sightings = {(b, s): Sighting(b, s) for b in job.benchmarks for s in sources}
        self.seen: dict[tuple[str, str], set[int]] = defaultdict(set)
        self.spared: dict[str, Counter[int]] = defaultdict(Counter)  # documents by item

    def overlaps(
        self, name: str, source: str, shard: ShardSummary, link: AnnotationLink
    ) -> Iterator[tuple[int, Overlap]]:
        """Yield each overlap with its row in the piece."""
        judge, sighting = self.judges[name], self.sightings[name, source]
        for row, hits in groupby(read_hits(self.job.store, link), key=lambda hit: hit.row):
            scored = [(*judge.scores(hit), hit) for hit in hits]
            if items := {hit.item for score, _, hit in scored if score >= self.job.threshold}:
                self.seen[name, source] |= items
                sighting.items = len(self.seen[name, source])
                sighting.documents += 1
                score, _, best = max(scored, key=lambda entry: entry[0])
                origin = shard.origin(shard.first_row + row)
                places = (source, *origin, name, *judge.place_of(best.item))
                yield row, Overlap(*places, round(score, 3), best.text, best.before, best.after)
            elif common := {hit.item for _, plain, hit in scored if plain >= self.job.threshold}:
                self.spared[name].update(common)
                sighting.spared += 1

    def note(self, name: str) -> str:
        count = sum(one.spared for one in self.sightings.values() if one.benchmark == name)
        places = [
            "{1}, row {0:,} ({2:,})".format(*self.judges[name].place_of(item), documents)
            for item, documents in self.spared[name].most_common(_MOST_ITEMS_NAMED)
        ]
        return (
            f"{count:,} documents have much of an item of {name}, and stay, since that text is "
            f"common in the corpus. Most are for {'; '.join(places)}. `tokassets find` shows them."
        )


def judge_hits(job: ScoreJob) -> OverlapsManifest:
    """Write the object's files, and return its manifest."""
    tallies = _Tallies(job)
    sightings = [*tallies.sightings.values()]
    details = OverlapsDetails(
        threshold=job.threshold, benchmarks={}, sightings=sightings, examples=[]
    )
    needs = [items.folder for items in job.benchmarks.values()]
    manifest = OverlapsManifest(fingerprint=job.fingerprint, needs=needs, details=details)
    with job.store.writing(f"{manifest.folder}/{DROPPED}") as path:
        with path.open("wb") as file:
            for shard, linked in job.shards:
                source, pairs = linked.source, linked.links.items()
                overlaps = (tallies.overlaps(name, source, shard, link) for name, link in pairs)
                rows = set()
                for row, overlap in heapq.merge(*overlaps, key=lambda item: item[0]):
                    file.write(orjson.dumps(overlap) + b"\n")
                    rows.add(row)
                    is_early = tallies.sightings[overlap.benchmark, source].documents <= _EXAMPLES
                    if is_early and len(details.examples) < _MOST_EXAMPLES:
                        details.examples.append(overlap)
                dropped = [ContaminatedRows(job.fingerprint, sorted(rows))] if rows else []
                links, _ = ensure_annotations(job.store, linked, dropped, job.damaged)
                details.shards.append(replace(linked, links=linked.links | links))
                manifest.ledger.read += Amount(shard.documents)
                manifest.ledger.drop("contaminated", Amount(len(rows)))
                manifest.ledger.written += Amount(shard.documents - len(rows))
        manifest.files[DROPPED] = record_of(path)
    for name, items in job.benchmarks.items():
        seen = {
            item
            for (b, _), item_numbers in tallies.seen.items()
            if b == name
            for item in item_numbers
        }
        details.benchmarks[name] = CheckedBenchmark(
            content=items.details.content,
            items=items.ledger.written.rows,
            too_short=items.too_short,
            items_seen=len(seen),
            documents_dropped=sum(s.documents for s in details.sightings if s.benchmark == name),
        )
    manifest.findings.notes += map(tallies.note, tallies.spared)
    return manifest

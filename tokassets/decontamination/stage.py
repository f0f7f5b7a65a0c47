"""The assets `items/TOKENIZER/SOURCE`, a benchmark's index, and `overlaps/MIXTURE`."""

import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from tokassets.base.errors import TokassetsError
from tokassets.base.findings import NOTABLE_SHARE, Findings, Question
from tokassets.base.printable import spelled
from tokassets.base.settings import Settings
from tokassets.decontamination.benchmark_rows import UNREAD, ItemsJob, item_texts
from tokassets.decontamination.items import LEAST_LETTERS, index_items
from tokassets.decontamination.manifest import (
    TOO_SHORT,
    Decontamination,
    ItemsDetails,
    ItemsManifest,
    ListedFiles,
    Overlap,
    OverlapsManifest,
    lines_in,
)
from tokassets.decontamination.scan import BenchmarkHits
from tokassets.decontamination.scores import ScoreJob, judge_hits
from tokassets.recipe.outcome import Made, StoredUnit
from tokassets.recipe.pages import Markdown, Metadata, Table, code, fenced, wrapped
from tokassets.recipe.stage import AnyStage, Context, Stage
from tokassets.shards.annotations import AnnotationStage, LinkedShard, Wanted
from tokassets.shards.stage import ShardsStage
from tokassets.sources.corrections import corrected_identities
from tokassets.sources.stage import SourceStage
from tokassets.store.manifest import fingerprint
from tokassets.tokenizers.stage import TokenizerStage

_METHOD = (3, unicodedata.unidata_version)  # raise it when an index or a hit could change
_SCORING = 2  # likewise, a score
_MOST_LISTED = 100
_MOST_SHORT_SHARE = 0.25


Indexing = tuple[ItemsJob, ItemsManifest]  # the manifest has no files yet


class ItemsStage(Stage[ItemsManifest, Indexing]):
    prefix = "items"
    group = "decontamination"
    is_helper = True
    counts_tokens = False
    noun = "benchmark"
    manifest_type = ItemsManifest
    rows_are = "items"
    is_partitioned = False

    def __init__(self, tokenizer: TokenizerStage, source: SourceStage) -> None:
        super().__init__(source.project, source.name, Settings())
        self.key = f"{self.prefix}/{tokenizer.name}/{source.name}"
        self.tokenizer = tokenizer
        self.source = source
        self.inputs = [tokenizer, source]

    def describe(self) -> str:
        return (
            f"Items of benchmark `{self.name}`, indexed for tokenizer `{self.tokenizer.name}`.\n\n"
            "Their letters and digits, less what many of them share."
        )

    def resolve(self, context: Context) -> Indexing:
        raw, frozen = context.manifest(self.source).details, self.tokenizer.frozen(context)
        corpus = self.source.corpus(raw.origin)
        pieces = sorted(raw.pieces_of("whole"), key=lambda piece: (piece.path, piece.index))
        paths = [piece.path for piece in pieces]
        content = fingerprint("content", pieces=[(p.path, p.identity) for p in pieces])
        name = fingerprint(
            "items",
            method=_METHOD,
            tokenizer=frozen.text_key,
            reading=corpus.reading(),
            pieces=[*zip(paths, corrected_identities(corpus, pieces), strict=True)],
        )
        job = ItemsJob(self.store, corpus, pieces, frozen, self.tokenizer.engine(context))
        details = ItemsDetails([*dict.fromkeys(paths)], content)
        return job, ItemsManifest(fingerprint=name, details=details)

    def fingerprint(self, resolved: Indexing) -> str:
        return resolved[1].fingerprint

    def make(
        self, context: Context, resolved: Indexing, partitions: Sequence[int]
    ) -> Made[ItemsManifest]:
        job, empty = resolved
        with self.naming():
            return Made(context.pool.map(partial(index_items, job), [empty])[0])

    def units(self, manifest: ItemsManifest) -> list[StoredUnit]:
        return [StoredUnit(manifest.fingerprint, 0, manifest.ledger.written.rows, 0, manifest.size)]

    def entry_for(self, question: Question) -> AnyStage:
        return self.source

    def findings(self, context: Context, resolved: Indexing, manifest: ItemsManifest) -> Findings:
        findings, dropped, short = Findings(), manifest.ledger.dropped, manifest.too_short
        items = manifest.ledger.written.rows + short
        if short:
            problem = (
                f"{short:,} of {items:,} items are too short to be found inside a text, so only a "
                "document that is one of them is left out"
            )
            if short > _MOST_SHORT_SHARE * items:
                first = next(lines_in(self.store, manifest, TOO_SHORT))
                remedy = (
                    f"An item needs {LEAST_LETTERS} letters or digits that the tokenizer knows, "
                    "and "
                    "some that few others have. Add the answers or options with `template`."
                )
                example = "{file}, row {row:,}".format(**first)
                findings.questions.append(Question("short_items", problem, remedy, example))
            else:
                findings.notes.append(f"{problem}.")
        unread = {why: dropped[why].rows for why in UNREAD if why in dropped}
        if lost := sum(unread.values()):
            causes = ", ".join(f"{count:,} {why}" for why, count in unread.items())
            problem = f"{lost:,} rows give no item, and are not looked for ({causes})"
            if lost > NOTABLE_SHARE * (items + lost):
                remedy = "Check the fields that it names."
                findings.questions.append(Question("unread_items", problem, remedy))
            else:
                findings.notes.append(f"{problem}.")
        return findings

    def metadata(self, context: Context, manifest: ItemsManifest) -> Metadata:
        short = list(islice(lines_in(self.store, manifest, TOO_SHORT), _MOST_LISTED))
        return super().metadata(context, manifest) | {"too_short": Table(short) if short else None}


class Scanning(NamedTuple):
    benchmarks: dict[str, ItemsManifest]
    wanted: list[Wanted]  # the hits of each shard


class OverlapsStage(AnnotationStage[OverlapsManifest, Scanning]):
    prefix = noun = "overlaps"
    group = "decontamination"
    is_helper = True
    counts_tokens = False
    doing = "Scanning"
    manifest_type = OverlapsManifest
    settings: Decontamination

    def __init__(
        self, mixture: AnyStage, settings: Decontamination, corpus: Iterable[ShardsStage]
    ) -> None:
        """Raise `SettingError` for the mixture where a benchmark does not fit."""
        super().__init__(mixture.project, mixture.name, settings)
        self.corpus = {shards.name: shards for shards in corpus}
        self.tokenizer = next(iter(self.corpus.values())).tokenizer
        self.benchmarks = {
            name: ItemsStage(self.tokenizer, self.named(SourceStage, name, "decontaminate"))
            for name in settings.against
        }
        self.inputs = [*self.corpus.values(), *self.benchmarks.values()]

    def describe(self) -> str:
        return (
            f"Overlaps of mixture `{self.name}` with {', '.join(self.benchmarks)}.\n\nA document "
            f"is left out if it holds {self.settings.threshold:.0%} of an item, or of its question."
        )

    def resolve(self, context: Context) -> Scanning:
        benchmarks = {name: context.manifest(stage) for name, stage in self.benchmarks.items()}
        hits = [
            BenchmarkHits(n, ListedFiles.of(self.store, items)) for n, items in benchmarks.items()
        ]
        shards = [s for stage in self.corpus.values() for s in stage.annotated(context, "training")]
        return Scanning(benchmarks, [Wanted(shard, hits) for shard in shards])

    def fingerprint(self, resolved: Scanning) -> str:
        hits = [(one.shard.key, one.fingerprints) for one in resolved.wanted]
        return fingerprint(
            "overlaps", scoring=_SCORING, settings=self.settings.identity(), hits=hits
        )

    def wanted(self, resolved: Scanning) -> list[Wanted]:
        return resolved.wanted

    def manifest_of(
        self, context: Context, resolved: Scanning, shards: list[LinkedShard], summaries: list[Any]
    ) -> OverlapsManifest:
        """Score the hits in one task, since what is common depends on every shard."""
        linked = list(zip((one.shard.summary for one in resolved.wanted), shards, strict=True))
        name, threshold = self.fingerprint(resolved), self.settings.threshold
        job = ScoreJob(self.store, name, threshold, resolved.benchmarks, linked, context.damaged)
        return context.pool.map(judge_hits, [job])[0]

    def metadata(self, context: Context, manifest: OverlapsManifest) -> Metadata:
        passages = self._passages(context, manifest) if manifest.details.examples else None
        sightings = {"overlaps": Table(sightings_table(manifest))}
        return sightings | super().metadata(context, manifest) | {"passages": passages}

    def _passages(self, context: Context, manifest: OverlapsManifest) -> Markdown:
        """Show some passages that were found, each above its item."""
        examples, name = manifest.details.examples, f"previews/{manifest.fingerprint}.json"
        if (texts := self.store.recall(name, list[str])) is None:
            found: dict[str, dict[tuple[str, int], str]] = {}
            for benchmark, stage in self.benchmarks.items():
                if rows := {
                    (one.item_file, one.item) for one in examples if one.benchmark == benchmark
                }:
                    with suppress(TokassetsError):  # its files have changed since
                        read = partial(item_texts, stage.resolve(context)[0])
                        [found[benchmark]] = context.pool.map(read, [rows])
            texts = [found.get(e.benchmark, {}).get((e.item_file, e.item), "") for e in examples]
            if all(texts):
                self.store.remember(name, texts)
        parts = (
            highlighted(example) + (f"\nThe item: {text}" if text else "")
            for example, text in zip(examples, texts, strict=True)
        )
        count = sum(one.documents for one in manifest.details.sightings)
        command = code(f"tokassets overlaps {self.key} --json")
        heading = f"{len(examples):,} of {count:,} passages. {command} has them all."
        return Markdown(heading + "\n\n" + fenced(wrapped("\n\n".join(parts))))


def sightings_table(manifest: OverlapsManifest) -> list[dict[str, str]]:
    """Return a row for each benchmark in each source."""
    benchmarks = manifest.details.benchmarks
    return [
        {
            "benchmark": one.benchmark,
            "source": one.source,
            "items seen": f"{one.items:,} of {benchmarks[one.benchmark].items:,}",
            "documents dropped": f"{one.documents:,}",
            "kept as common": f"{one.spared:,}",
        }
        for one in manifest.details.sightings
    ]


def heading_of(overlap: Overlap) -> str:
    return spelled(
        f"{overlap.source}/{overlap.file}, row {overlap.row:,}: {overlap.score:.0%} of "
        f"{overlap.benchmark}/{overlap.item_file}, row {overlap.item:,}"
    )


def highlighted(overlap: Overlap) -> str:
    return f"--- {heading_of(overlap)} ---\n{overlap.before}⟦{overlap.text}⟧{overlap.after}"

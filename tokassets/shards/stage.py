"""The asset `tokens/TOKENIZER/SOURCE`: a shard for each piece of a source."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

from tokassets.base.findings import Findings, Question
from tokassets.base.settings import Settings
from tokassets.compute.pool import Pool, Progress, grouped
from tokassets.reading.stream import ShardEntry
from tokassets.recipe.outcome import Made, StoredUnit, Tally, Tasks
from tokassets.recipe.pages import Metadata, ledger_metadata
from tokassets.recipe.stage import AnyStage, Context, ParallelStage, View
from tokassets.shards.annotations import AnnotatedShard
from tokassets.shards.bundles import are_many, bundled
from tokassets.shards.manifest import ShardsManifest, ShardSummary
from tokassets.shards.questions import gather_evidence, has_lost_rows, notes_to_show, questions_of
from tokassets.shards.tasks import (
    ShardJob,
    ShardResult,
    ensure_shards,
    mismatch_question,
    place_of,
    shard_fingerprints,
)
from tokassets.sources.pieces import Piece, bundle_of
from tokassets.sources.reader import Corpus
from tokassets.sources.stage import SourceStage, partition_of, views_needed
from tokassets.store.manifest import fingerprint
from tokassets.store.presence import sizes_among
from tokassets.store.shard_file import OPEN_COST_BYTES, shard_name
from tokassets.tokenizers.engines.admission import REFERENCE
from tokassets.tokenizers.frozen import Frozen
from tokassets.tokenizers.stage import TokenizerStage, TokenizerUser

_TASK_BYTES = 4 << 20  # smaller pieces share a task
_MAX_THREADS = 8  # more would only wait for the one that reads

_SHARED = [name for name in ShardEntry.__match_args__ if name not in ("source", "bucket")]

NamedPieces = list[tuple[str, Piece]]  # each with the fingerprint of its shard


@dataclass(frozen=True)
class Tokenizing:
    """The pieces of a source, and how they are tokenized."""

    job: ShardJob
    views: list[View]
    pieces: NamedPieces  # of the first view
    whole_pieces: NamedPieces | None  # where it has both views, and they differ

    @property
    def all_pieces(self) -> NamedPieces:
        return self.pieces + (self.whole_pieces or [])


class ShardsStage(
    TokenizerUser[ShardsManifest, Tokenizing], ParallelStage[ShardsManifest, Tokenizing]
):
    prefix = noun = "tokens"
    group = "tokens"
    has_report = True
    manifest_type = ShardsManifest
    follows_partitions = is_costly = True

    def __init__(self, tokenizer: TokenizerStage, source: SourceStage) -> None:
        super().__init__(source.project, source.name, Settings())
        self.key = f"{self.prefix}/{tokenizer.name}/{source.name}"
        self._tokenizer = tokenizer
        self.source = source
        self.inputs = [tokenizer, source]

    @property
    def tokenizer(self) -> TokenizerStage:
        return self._tokenizer

    def describe(self) -> str:
        return (
            f"Tokens of source `{self.name}` by tokenizer `{self.tokenizer.name}`.\n\n"
            "A shard for each piece of a file: bare ids, lengths, row numbers and text hashes."
        )

    def check_tokenizer(self, frozen: Frozen) -> None:
        self.source.kind.check_tokenizer(self.tokenizer.name, frozen)

    def resolve(self, context: Context) -> Tokenizing:
        frozen = self.tokenizer.frozen(context)
        raw = context.manifest(self.source).details
        corpus = self.source.corpus(raw.origin)
        method = fingerprint("tokenizing", reading=corpus.reading(), **corpus.kind.encoding(frozen))

        def named(view: View) -> NamedPieces:
            pieces = raw.pieces_of(view)
            units = list(bundled(pieces)) if are_many(pieces) else pieces
            return list(zip(shard_fingerprints(corpus, method, units), units, strict=True))

        engine = self.tokenizer.engine(context)
        job = ShardJob(self.store, corpus, frozen, engine, method, context.damaged)
        if len(raw.views) > 1 and raw.whole_pieces is None:
            return Tokenizing(job, raw.views, named("training"), None)
        views = views_needed(self.project, self.name, tokenized_only=True)
        return Tokenizing(job, views, named(views[0]), named("whole") if views[1:] else None)

    def fingerprint(self, resolved: Tokenizing) -> str:
        shards, whole = (
            [(piece.path, name) for name, piece in pieces or ()]
            for pieces in (resolved.pieces, resolved.whole_pieces)
        )
        return fingerprint("tokens", shards=shards, whole=whole, views=resolved.views)

    def tasks(
        self, context: Context, resolved: Tokenizing, partitions: Sequence[int]
    ) -> Tasks[ShardsManifest]:
        pieces, count = resolved.all_pieces, self.project.partitions
        wanted = [item for item in pieces if partition_of(item[1].path, count) in partitions]
        items = _tasks(wanted, context.pool)
        weights = [sum(piece.size for _, piece in group) for group, _ in items]
        task = partial(ensure_shards, resolved.job)

        def finish(finished: list[list[ShardResult]]) -> Made[ShardsManifest]:
            results = list(chain.from_iterable(finished))
            new = {result.shard.fingerprint for result in results if result.is_new}
            is_complete = len(wanted) == len(pieces) or self._stored(pieces) == len(pieces)
            if is_complete and len(wanted) < len(pieces):  # other runs made the rest
                results = [*chain(*context.pool.map(task, _tasks(pieces, context.pool)))]
            manifest = self._manifest(resolved, results)
            if is_complete:
                manifest.finish(self.store, resolved.job.corpus)
                self._look_closer(context.pool, resolved, manifest)
            return Made(manifest, new, is_complete)

        progress = Progress(f"Tokenizing {self.name}", "bytes", sum(weights))
        return Tasks(finish, task, items, weights, progress)

    def _manifest(self, resolved: Tokenizing, results: list[ShardResult]) -> ShardsManifest:
        """Return the manifest of those pieces that have a result. Equal pieces share a shard."""
        shards = {result.shard.fingerprint: result.shard for result in results}

        def summaries(pieces: NamedPieces) -> list[ShardSummary]:
            return [replace(shards[name], **place_of(p)) for name, p in pieces if name in shards]

        whole = None if resolved.whole_pieces is None else summaries(resolved.whole_pieces)
        name, reading = self.fingerprint(resolved), self._reading(resolved.job.corpus)
        return ShardsManifest.of(name, reading, summaries(resolved.pieces), resolved.views, whole)

    def _reading(self, corpus: Corpus) -> dict[str, Any]:
        """Return how the source is read, fit to be stored."""
        source = corpus.source
        has_choice = corpus.kind.has_mask and not (source.pair or source.tokenizer)
        train_on = {"train_on": source.train_on} if has_choice else {}
        return dict(self.project.redact.deeply(source.reading() | train_on))

    def units(self, manifest: ShardsManifest) -> Iterator[StoredUnit]:
        for shard in manifest.details.all_shards:
            partition = partition_of(shard.path, self.project.partitions)
            counts = (shard.documents, shard.tokens, shard.size, shard.dropped)
            yield StoredUnit(shard.fingerprint, partition, *counts)

    def annotated(self, context: Context, view: View) -> list[AnnotatedShard]:
        """Return the shards of one view, each with all that an annotation may read."""
        raw, frozen = context.manifest(self.source).details, self.tokenizer.frozen(context)
        corpus = self.source.corpus(raw.origin)
        pieces = {(piece.path, piece.index): piece for piece in raw.pieces_of(view)}
        return [
            AnnotatedShard(self.store, corpus, frozen, shard, [(piece, None)])
            for shard in context.manifest(self).details.shards_of(view)
            for piece in [bundle_of([pieces[path, shard.index] for path in shard.pieces])]
        ]

    def entries(self, context: Context, view: View, bucket: int = 0) -> list[ShardEntry]:
        """Return the shards of one view, as a mixture's table lists them."""
        shards = context.manifest(self).details.shards_of(view)
        return [entry_of(self.name, shard, bucket) for shard in shards]

    def _stored(self, pieces: NamedPieces) -> int:
        """Count the pieces that have their shards, from this run or any other."""
        names = [shard_name(name) for name, _ in pieces]
        sizes = sizes_among(self.store, "shards", names)
        return sum(name in sizes for name in names)

    def _look_closer(self, pool: Pool, resolved: Tokenizing, manifest: ShardsManifest) -> None:
        """Give a complete manifest what its questions need beyond its counts."""
        job, counts = resolved.job, manifest.counts
        if job.engine != REFERENCE and (mismatch := self.store.recall(job.mismatch_name, str)):
            manifest.findings.questions.append(mismatch_question(job.engine, mismatch))
        if has_lost_rows(counts) or notes_to_show(job.corpus, counts):
            pieces = dict(resolved.pieces)
            tallied = [
                (pieces[s.fingerprint], s.notes | s.dropped) for s in manifest.details.shards
            ]
            gather = partial(gather_evidence, job.corpus, job.frozen, job.engine, counts)
            manifest.add_evidence(pool.map(gather, [tallied])[0])

    @property
    def renders_chats(self) -> bool:
        return bool(self.source.settings.chat or self.source.settings.pair)

    def entry_for(self, question: Question) -> AnyStage:
        return self.tokenizer if question.is_the_tokenizers else self.source

    def findings(
        self, context: Context, resolved: Tokenizing, manifest: ShardsManifest
    ) -> Findings:
        questions = questions_of(resolved.job.corpus, manifest.counts, manifest.details.examples)
        return manifest.findings + Findings([], questions)

    def warnings(self, resolved: Tokenizing, manifest: ShardsManifest) -> list[str]:
        return []  # those in an earlier release's manifest are findings now

    def explain(self, resolved: Tokenizing, manifest: ShardsManifest) -> list[str]:
        if {name for name, _ in resolved.pieces} == {
            s.fingerprint for s in manifest.details.shards
        }:
            return []
        return [f"tokassets has corrected how it reads {self.name}"]

    def unfinished(self, context: Context) -> str | None:
        done = self._stored(pieces := self.resolve(context).all_pieces)
        return f"{done:,} of {len(pieces):,} pieces are tokenized" if done else None

    def metadata(self, context: Context, manifest: ShardsManifest) -> Metadata:
        dropped = {reason: amount.rows for reason, amount in manifest.ledger.dropped.items()}
        notes = manifest.details.notes or None
        return ledger_metadata(manifest.ledger) | {"dropped": dropped, "notes": notes}

    def partition_metadata(self, tally: Tally) -> Metadata:
        return super().partition_metadata(tally) | {
            "partition_dropped": dict(tally.dropped) or None
        }


def entry_of(source: str, shard: ShardSummary, bucket: int = 0) -> ShardEntry:
    return ShardEntry(source, bucket=bucket, **{name: getattr(shard, name) for name in _SHARED})


def _tasks(pieces: NamedPieces, pool: Pool) -> list[tuple[NamedPieces, int]]:
    """Group the pieces, the largest first, each group with the threads that it may use."""
    distinct = sorted(dict(pieces).items(), key=lambda item: -item[1].size)
    total = sum(piece.size for _, piece in distinct)
    costs = [piece.size + OPEN_COST_BYTES for _, piece in distinct]
    groups = grouped(distinct, costs, min(_TASK_BYTES, sum(costs) // pool.workers + 1))
    return [(group, _threads(group[0][1].size, total, pool)) for group in groups]


def _threads(size: int, total: int, pool: Pool) -> int:
    if not pool.is_local or size < _TASK_BYTES // 4:
        return 1
    return max(1, min(_MAX_THREADS, round(pool.workers * size / total)))

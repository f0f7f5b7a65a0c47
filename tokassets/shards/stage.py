"""A source under one tokenizer: its manifest, and the stage that writes a shard for each piece."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, groupby
from typing import Any, Self

import numpy as np
import orjson
import xxhash

from tokassets.core import shard_file
from tokassets.core.errors import DamagedError, DataError
from tokassets.core.manifest import Amount, Ledger, Manifest, fingerprint
from tokassets.core.pool import Pool, Progress, grouped
from tokassets.core.settings import Settings
from tokassets.core.shard_file import Footer, Shard, ShardLink, shard_name
from tokassets.core.stage import Context, Metadata, Outcome, Plan, Shares, Tally, ledger_metadata
from tokassets.core.store import Store
from tokassets.sources.kinds import DocumentKind
from tokassets.sources.pieces import Piece
from tokassets.sources.reader import Batch, Corpus, PieceReader, corrected_identities
from tokassets.sources.stage import SourceStage, partition_of
from tokassets.tokenizers.encoder import Audit, Encoded, EngineMismatch
from tokassets.tokenizers.engines import REFERENCE
from tokassets.tokenizers.frozen import Frozen
from tokassets.tokenizers.stage import TokenizerStage, TokenizerUser

REJECTS = "rejects.jsonl"
_NOTED = {
    "surrogates_replaced": "Unpaired surrogates became U+FFFD ({:,} counted).",
    "filter_field_missing": "A field of `keep` or `drop` is missing in {:,} rows; is it misspelt?",
    "lines_above_header": "{:,} lines above the header were taken for a title, and not read.",
}
_ENGINE_NOTES = {"reference_fallbacks"}  # kept out of shards, whose bytes no engine may change
_TASK_BYTES = 4 << 20  # smaller pieces share a task
_MAX_THREADS = 8  # more would only wait for the one that reads

NamedPieces = list[tuple[str, Piece]]  # each with the fingerprint of its shard


@dataclass(kw_only=True)
class ShardSummary(Footer):
    """A shard's footer, and its piece's place in the source."""

    path: str
    index: int
    identity: str
    size: int
    raw_bytes: int
    first_row: int = 0  # of the piece in its file
    checksum: str | None = None


@dataclass(frozen=True)
class ShardsDetails:
    notes: dict[str, int]
    max_id: int
    shards: list[ShardSummary]


@dataclass(kw_only=True)
class ShardsManifest(Manifest):
    KIND = "tokens"
    VERSION = 2  # 2 records each shard's checksum

    settings: dict[str, Any]  # how the source was read; only ever shown
    details: ShardsDetails

    @classmethod
    def of(cls, fingerprint: str, settings: dict[str, Any], shards: list[ShardSummary]) -> Self:
        ledger = ledger_of(shards)
        notes = sum((Counter(shard.notes) for shard in shards), Counter[str]())
        details = ShardsDetails(
            dict(sorted(notes.items())),
            max((shard.max_id for shard in shards), default=0),
            sorted(shards, key=lambda shard: (shard.path, shard.index)),
        )
        return cls(fingerprint=fingerprint, settings=settings, ledger=ledger, details=details)

    def is_whole(self, store: Store, folder: str) -> bool:
        expected = {shard_name(shard.fingerprint): shard.size for shard in self.details.shards}
        sizes = store.sizes_of("shards", list(expected))
        return expected.items() <= sizes.items() and super().is_whole(store, folder)

    def shards(self, store: Store, *, used_only: bool = False) -> Sequence[ShardLink]:
        return self.details.shards

    def finish(self, store: Store, corpus: Corpus) -> None:
        """For one that has every piece: number the rows, and refuse a source that gave nothing."""
        rejects: list[dict[str, Any]] = []
        for path, group in groupby(self.details.shards, key=lambda shard: shard.path):
            of_file = list(group)
            row = line = 0
            if corpus.source.on_bad_row == "fail":
                _require_field(corpus, of_file, f"{corpus.name}/{path}")
            for shard in of_file:
                shard.first_row = row
                if shard.dropped.get("malformed"):
                    rejects += [
                        {"file": path, **reject, "row": row + reject["row"]}
                        | ({} if reject.get("line") is None else {"line": line + reject["line"]})
                        for reject in Shard.open(store, shard).rejects()
                    ]
                row += shard.rows
                line += shard.lines
        _require_field(corpus, self.details.shards, f"source {corpus.name!r}")
        if skipped := self.ledger.dropped.get("malformed"):
            self.put(store, REJECTS, b"".join(orjson.dumps(r) + b"\n" for r in rejects))
            self.warnings.append(f"{skipped.rows:,} malformed rows were skipped; see {REJECTS}.")
        if not self.ledger.written.rows:
            drops = ", ".join(f"{n.rows:,} {reason}" for reason, n in self.ledger.dropped.items())
            raise DataError(
                f"Source {corpus.name!r} has no documents ({drops or 'its files have no rows'}). "
                "Check its files and its text, keep and drop settings."
            )
        notes = self.details.notes
        self.warnings += [text.format(notes[key]) for key, text in _NOTED.items() if key in notes]


def ledger_of(shards: Iterable[ShardSummary]) -> Ledger:
    ledger = Ledger()
    for shard in shards:
        ledger.read += Amount(shard.rows)
        ledger.add("tokenized", Amount(0, shard.tokens))
        ledger.written += Amount(shard.documents, shard.tokens)
        for reason, rows in shard.dropped.items():
            ledger.drop(reason, Amount(rows))
    return ledger


def _require_field(corpus: Corpus, shards: list[ShardSummary], where: str) -> None:
    """Rows may lack the field, but not all of them."""
    ledger = ledger_of(shards)
    if ledger.written.rows or "missing_field" not in ledger.dropped:
        return
    fields = sorted({name for shard in shards for name in shard.fields})
    raise DataError(
        f"No row of {where} has the field {corpus.kind.field!r}. Its rows have: "
        f"{', '.join(fields) or 'no fields'}. Set `{corpus.kind.setting}:` in source "
        f"{corpus.name!r}."
    )


@dataclass(frozen=True)
class ShardJob:
    store: Store
    corpus: Corpus
    frozen: Frozen
    engine: str


@dataclass
class ShardResult:
    shard: ShardSummary
    is_new: bool
    warnings: list[str] = field(default_factory=list)


def place_of(piece: Piece) -> dict[str, Any]:
    place = {"path": piece.path, "index": piece.index, "identity": piece.identity}
    return place | {"raw_bytes": piece.size}


def _summary(shard: shard_file.Shard | shard_file.ShardWriter, piece: Piece) -> ShardSummary:
    own = vars(shard.footer) | place_of(piece)
    return ShardSummary(**own, size=shard.size, checksum=shard.checksum)


def ensure_shards(job: ShardJob, task: tuple[list[tuple[str, Piece]], int]) -> list[ShardResult]:
    """Tokenize, on so many threads, each piece whose named shard is not yet in the store."""
    pieces, threads = task
    return [_ensure(job, piece, fingerprint, threads) for fingerprint, piece in pieces]


def _ensure(job: ShardJob, piece: Piece, fingerprint: str, threads: int) -> ShardResult:
    with suppress(DamagedError):
        return ShardResult(_summary(shard_file.Shard(job.store, fingerprint), piece), is_new=False)
    try:
        return _tokenize(job, piece, fingerprint, threads)
    except EngineMismatch as mismatch:
        result = _tokenize(replace(job, engine=REFERENCE), piece, fingerprint, threads)
        result.warnings.append(
            f"{job.engine} disagreed with the reference in {job.corpus.name}/{piece.path}, so "
            f"that piece was redone with the reference ({mismatch}). Only a sample of each piece "
            "is compared: to be sure of the others, build a new store with `engine: reference`."
        )
        return result


def _tokenize(job: ShardJob, piece: Piece, fingerprint: str, threads: int) -> ShardResult:
    kind = job.corpus.kind
    reader = PieceReader(job.corpus, piece)
    encoder = kind.encoder(job.frozen, job.engine)
    footer = shard_file.Footer(fingerprint, job.frozen.dtype, kind.has_mask)
    audit = Audit(encoder)
    dropped, notes = Counter[str](), Counter[str]()
    with shard_file.writing_shard(job.store, footer) as writer:
        for batch, encoded in _encoded(iter(reader), encoder.encode, threads):
            audit.check(batch.documents, encoded)
            for place, reason in encoded.refused.items():
                reader.reject(batch.rows[place], reason, batch.documents[place])
            ids = encoded.ids
            if len(ids) and not 0 <= ids.min() <= ids.max() <= job.frozen.max_id:
                raise DataError(
                    f"{job.engine} gave an id outside the vocabulary near "
                    f"{reader.where(batch.rows[0])}. Set `engine: reference` for this tokenizer."
                )
            dropped["no_tokens"] += _append(writer, kind, batch, encoded)
            notes += encoded.notes
        footer.rows, footer.lines, footer.fields = reader.rows, reader.lines, reader.fields
        footer.dropped = dict(dropped + reader.dropped)
        footer.notes = {k: n for k, n in (notes + reader.notes).items() if k not in _ENGINE_NOTES}
        writer.rejects = reader.rejects
    return ShardResult(_summary(writer, piece), is_new=True)


def _encoded(
    batches: Iterator[Batch], encode: Callable[[Any], Encoded], threads: int
) -> Iterator[tuple[Batch, Encoded]]:
    """In order. Threads serve a file that cannot be cut: this one reads while they encode."""
    if threads == 1:
        yield from ((batch, encode(batch.documents)) for batch in batches)
        return
    pending: deque[tuple[Batch, Future[Encoded]]] = deque()
    with ThreadPoolExecutor(threads) as executor:
        for batch in batches:
            pending.append((batch, executor.submit(encode, batch.documents)))
            if len(pending) > threads:
                oldest, future = pending.popleft()
                yield oldest, future.result()
        yield from ((batch, future.result()) for batch, future in pending)


def _append(
    writer: shard_file.ShardWriter, kind: DocumentKind, batch: Batch, encoded: Encoded
) -> int:
    """Write a batch's documents; returns how many gave no tokens although nothing refused them."""
    kept = np.flatnonzero(encoded.lengths)
    lengths = encoded.lengths[kept]
    starts = np.cumsum(lengths) - lengths
    entries = np.zeros(len(kept), dtype=shard_file.ENTRY)
    if len(kept):
        digests = b"".join(map(xxhash.xxh3_128_digest, map(kind.content, batch.documents)))
        hashes = np.frombuffer(digests, dtype=">u8").reshape(-1, 2)[kept]
        entries["hash_high"], entries["hash_low"] = hashes[:, 0], hashes[:, 1]
        entries["row"] = np.asarray(batch.rows)[kept]
        entries["length"], entries["first"] = lengths, encoded.ids[starts]
        mask = encoded.mask
        entries["trained"] = lengths if mask is None else np.add.reduceat(mask, starts, dtype=int)
        writer.append(entries, encoded.ids, mask)
    return len(batch.rows) - len(kept) - len(encoded.refused)


class ShardsStage(TokenizerUser[ShardsManifest]):
    prefix = noun = "tokens"
    manifest_type = ShardsManifest
    follows_partitions = True
    description = "A shard for each piece: bare ids, lengths, row numbers and text hashes."

    def __init__(self, tokenizer: TokenizerStage, source: SourceStage) -> None:
        super().__init__(source.project, source.name, Settings())
        self.key = f"{self.prefix}/{tokenizer.name}/{source.name}"
        self.tokenizer = tokenizer
        self.source = source
        self.inputs = [tokenizer, source]

    def check_tokenizer(self, frozen: Frozen) -> None:
        self.source.kind.check_tokenizer(self.tokenizer.name, frozen)

    def _work(self, context: Context) -> tuple[ShardJob, NamedPieces, str]:
        """The job, the pieces, and the fingerprint of them all.

        A shard's fingerprint covers content, reading and tokenizer, and no name.
        """
        frozen = self.tokenizer.frozen(context)
        raw = context.manifest(self.source).details
        corpus = self.source.corpus(raw.origin)
        reading = corpus.source.reading()
        method = fingerprint("tokenizing", reading=reading, **corpus.kind.encoding(frozen))
        identities = corrected_identities(corpus, raw.pieces)
        pieces = [
            (fingerprint("shard", method=method, piece=identity), piece)
            for identity, piece in zip(identities, raw.pieces, strict=True)
        ]
        job = ShardJob(self.store, corpus, frozen, self.tokenizer.engine(context))
        return job, pieces, fingerprint("tokens", shards=[(p.path, name) for name, p in pieces])

    def plan(self, context: Context, partitions: Sequence[int]) -> Plan[ShardsManifest]:
        job, pieces, name = self._work(context)
        if found := self.find_named(name):
            shares = self._shares(found.details.shards, set(), partitions)
            return Plan(lambda _: Outcome(found, shares, is_new=False))
        count = self.project.partitions
        wanted = [item for item in pieces if partition_of(item[1].path, count) in partitions]
        tasks = _tasks(wanted, context.pool)
        weights = [sum(piece.size for _, piece in group) for group, _ in tasks]
        task = partial(ensure_shards, job)

        def commit(finished: list[list[ShardResult]]) -> Outcome[ShardsManifest]:
            results = list(chain.from_iterable(finished))
            shards = _summaries(wanted, results)
            made = {result.shard.fingerprint for result in results if result.is_new}
            shares = self._shares(shards, made, partitions)
            is_complete = len(partitions) == count or self._is_last(name, partitions)
            if is_complete and len(wanted) < len(pieces):
                others = context.pool.map(task, _tasks(pieces, context.pool))
                shards = _summaries(pieces, chain.from_iterable(others))
            manifest = ShardsManifest.of(name, self._reading(), shards)
            if is_complete:
                manifest.finish(self.store, job.corpus)
            warnings = [warning for result in results for warning in result.warnings]
            return Outcome(manifest, shares, True, is_complete, warnings=warnings)

        progress = Progress(f"Tokenizing {self.name}", "bytes", sum(weights))
        return Plan(commit, task, tasks, weights, progress)

    def _reading(self) -> dict[str, Any]:
        """How the source is read, fit to be stored."""
        source = self.source.settings
        train_on = {"train_on": source.train_on} if self.source.kind.has_mask else {}
        return dict(self.project.redact.deeply(source.reading() | train_on))

    def _shares(self, shards: list[ShardSummary], made: set[str], wanted: Sequence[int]) -> Shares:
        shares = {partition: Tally() for partition in wanted}
        for shard in shards:
            if tally := shares.get(partition_of(shard.path, self.project.partitions)):
                tally.count(shard.fingerprint in made, shard.documents, shard.tokens, shard.size)
                tally.dropped.update(shard.dropped)
                made.discard(shard.fingerprint)  # a second piece with the same content reuses it
        return shares

    def _is_last(self, name: str, partitions: Sequence[int]) -> bool:
        """Leave a receipt for each of `partitions`, and say whether all have one."""
        names = [f"{n}-of-{self.project.partitions}.json" for n in range(self.project.partitions)]
        for partition in partitions:
            self.store.write_json(f"receipts/{name}/{names[partition]}", {"partition": partition})
        return set(names) <= set(self.store.sizes(f"receipts/{name}"))

    def outside_changes(self, context: Context, manifest: ShardsManifest) -> list[str]:
        is_same = self._work(context)[2] == manifest.fingerprint
        return [] if is_same else [f"tokassets has corrected how it reads {self.name}"]

    def unfinished(self, context: Context) -> str | None:
        names = [shard_file.shard_name(name) for name, _ in self._work(context)[1]]
        sizes = self.store.sizes_of("shards", names)
        done = sum(name in sizes for name in names)
        return f"{done:,} of {len(names):,} pieces are tokenized" if done else None

    def metadata(self, context: Context, manifest: ShardsManifest) -> Metadata:
        return ledger_metadata(manifest.ledger) | {"notes": manifest.details.notes}

    def partition_metadata(self, outcome: Outcome[ShardsManifest], tally: Tally) -> Metadata:
        return super().partition_metadata(outcome, tally) | {"dropped": dict(tally.dropped)}


def _tasks(pieces: NamedPieces, pool: Pool) -> list[tuple[NamedPieces, int]]:
    """The largest pieces first, each group with the threads that it may use."""
    distinct = sorted(dict(pieces).items(), key=lambda item: -item[1].size)
    total = sum(piece.size for _, piece in distinct)
    costs = [piece.size + shard_file.OPEN_COST_BYTES for _, piece in distinct]
    groups = grouped(distinct, costs, min(_TASK_BYTES, sum(costs) // pool.workers + 1))
    return [(group, _threads(group[0][1].size, total, pool)) for group in groups]


def _threads(size: int, total: int, pool: Pool) -> int:
    if not pool.is_local or size < _TASK_BYTES // 4:
        return 1
    return max(1, min(_MAX_THREADS, round(pool.workers * size / total)))


def _summaries(pieces: NamedPieces, results: Iterable[ShardResult]) -> list[ShardSummary]:
    """Pieces with the same content share a shard."""
    shards = {result.shard.fingerprint: result.shard for result in results}
    return [replace(shards[name], **place_of(piece)) for name, piece in pieces]

"""What a worker does: reads a piece, encodes its documents, and writes its shard."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokassets.base.errors import DamagedError, DataError
from tokassets.base.findings import Question
from tokassets.compute.pool import in_threads
from tokassets.documents.imported import ForeignIds
from tokassets.shards.bundles import join_shards
from tokassets.shards.manifest import ShardSummary, lacks_field
from tokassets.sources.corrections import corrected_identities
from tokassets.sources.formats.base import SOURCE_FORMATS
from tokassets.sources.pieces import Piece, parts_of
from tokassets.sources.reader import Batch, Corpus, PieceReader
from tokassets.store.files import Store
from tokassets.store.manifest import fingerprint
from tokassets.store.shard_file import ENTRY, Footer, Shard, ShardWriter, shard_name, writing_shard
from tokassets.tokenizers.encoder import Audit, Encoded, Encoder, EngineMismatch, is_trained
from tokassets.tokenizers.engines.admission import REFERENCE
from tokassets.tokenizers.frozen import Frozen

ENGINE_NOTES = {"reference_fallbacks"}  # kept out of shards, whose bytes no engine may change


@dataclass(frozen=True)
class ShardJob:
    store: Store
    corpus: Corpus
    frozen: Frozen
    engine: str
    method: str  # the hash of all that decides a shard, but for its piece
    damaged: Collection[str] = ()  # files that are written again, though they open

    @property
    def mismatch_name(self) -> str:
        """Where the store remembers that its engine once gave other ids than the reference."""
        return f"seen/mismatches/{self.frozen.text_key}-{self.engine}.json"


def shard_fingerprints(corpus: Corpus, method: str, pieces: Sequence[Piece]) -> list[str]:
    """Name each shard by its content, reading and tokenizer, and by no path but a bundle's."""
    identities = corrected_identities(corpus, pieces)
    return [fingerprint("shard", method=method, piece=identity) for identity in identities]


def mismatch_question(engine: str, mismatch: str) -> Question:
    return Question(
        "engine_mismatch",
        f"The engine {engine} disagreed with the reference in {mismatch}. That piece was done "
        "again, but only a sample of each other piece is compared",
        "Build in a new store, with `engine: reference` on the tokenizer.",
    )


@dataclass
class ShardResult:
    shard: ShardSummary
    is_new: bool


def place_of(piece: Piece) -> dict[str, Any]:
    place = {"path": piece.path, "index": piece.index, "identity": piece.identity}
    files = {part.path: part.identity for part in parts_of(piece)}
    return place | {"raw_bytes": piece.size, "files": files}


def summary_for(shard: Shard | ShardWriter, piece: Piece) -> ShardSummary:
    fields = vars(shard.footer) | place_of(piece)
    return ShardSummary(**fields, size=shard.size, checksum=shard.checksum)


def ensure_shards(job: ShardJob, task: tuple[list[tuple[str, Piece]], int]) -> list[ShardResult]:
    """Tokenize, on so many threads, each piece whose named shard is not yet in the store."""
    pieces, threads = task
    return [_ensure(job, piece, name, threads) for name, piece in pieces]


def _ensure(job: ShardJob, piece: Piece, name: str, threads: int) -> ShardResult:
    if shard_name(name) not in job.damaged:
        with suppress(DamagedError):
            return ShardResult(summary_for(Shard(job.store, name), piece), is_new=False)
        if parts := parts_of(piece):
            with suppress(DamagedError):
                singles = [Shard(job.store, one) for one in _singles(job, parts)]
                if writer := join_shards(job.store, name, singles, SOURCE_FORMATS[piece.format]):
                    return ShardResult(summary_for(writer, piece), is_new=False)
    try:
        return _tokenize(job, piece, name, threads)
    except EngineMismatch as mismatch:
        job.store.remember(job.mismatch_name, f"{job.corpus.name}/{piece.path} ({mismatch})")
        return _tokenize(replace(job, engine=REFERENCE), piece, name, threads)


def _singles(job: ShardJob, parts: Sequence[Piece]) -> Iterator[str]:
    """Yield the shard that each file had alone, as it did while the source had fewer files."""
    for part in parts:
        yield from shard_fingerprints(job.corpus, job.method, [part])


def _tokenize(job: ShardJob, piece: Piece, name: str, threads: int) -> ShardResult:
    kind = job.corpus.kind
    reader = PieceReader(job.corpus, piece)
    encoder = kind.encoder(job.frozen, job.engine)
    footer = Footer(name, job.frozen.dtype, kind.has_mask)
    audit = Audit(encoder)
    dropped, notes = Counter[str](), Counter[str]()
    with_documents: set[int] = set()  # the files, of a bundle
    with writing_shard(job.store, footer) as writer:
        # Threads serve a file that cannot be cut: this one reads while they encode.
        for batch, encoded in in_threads(partial(encode_batch, reader, encoder), reader, threads):
            audit.check(batch.documents, encoded)
            reader.reject_all(batch, encoded)
            ids = encoded.ids
            if len(ids) and not 0 <= ids.min() <= ids.max() <= job.frozen.max_id:
                raise DataError(
                    f"{job.engine} gave an id outside the vocabulary near "
                    f"{reader.where(batch.rows[0])}. Set `engine: reference` for this tokenizer."
                )
            entries = entries_of(encoder, batch, encoded, is_hashed=not encoded.defers_hashes)
            writer.append(entries, ids, encoded.mask)
            files = np.searchsorted(reader.file_starts, entries["row"].astype(np.int64), "right")
            with_documents.update(np.unique(files - 1).tolist())
            explained = len(entries) + len(encoded.refused) + encoded.dropped.total()
            dropped.update(encoded.dropped, no_tokens=len(batch.rows) - explained)
            notes += encoded.notes
        footer.rows, footer.lines, footer.fields = reader.rows, reader.lines, reader.fields
        footer.dropped = dict(dropped + reader.dropped)
        footer.notes = {k: n for k, n in (notes + reader.notes).items() if k not in ENGINE_NOTES}
        writer.rejects = reader.rejects
        if (parts := parts_of(piece)) and not reader.format.is_one_row:
            footer.file_rows = np.diff([*reader.file_starts, reader.rows]).tolist()
            lacking = reader.files_lacking - with_documents
            if lacking and job.corpus.source.on_bad_row == "fail":
                where = f"{job.corpus.name}/{parts[min(lacking)].path}"
                raise lacks_field(job.corpus, where, reader.fields)
    return ShardResult(summary_for(writer, piece), is_new=True)


def encode_batch(reader: PieceReader, encoder: Encoder, batch: Batch) -> Encoded:
    try:
        return encoder.encode(batch.documents)
    except ForeignIds as error:
        raise DataError(f"{reader.where(batch.rows[error.place])}: {error.reason}.") from None


def hashes_of(contents: Iterable[bytes]) -> NDArray[Any]:
    """Return the high and the low half of each one's hash."""
    return np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, contents)), ">u8").reshape(-1, 2)


def entries_of(
    encoder: Encoder, batch: Batch, encoded: Encoded, is_hashed: bool = True
) -> NDArray[Any]:
    """Return the index of those documents of a batch that gave tokens."""
    kept = np.flatnonzero(encoded.lengths)
    lengths = encoded.lengths[kept]
    starts = np.cumsum(lengths) - lengths
    entries = np.zeros(len(kept), dtype=ENTRY)
    if len(kept) and is_hashed:
        hashes = hashes_of(encoded.contents or map(encoder.content, batch.documents))[kept]
        entries["hash_high"], entries["hash_low"] = hashes[:, 0], hashes[:, 1]
    if len(kept):
        rows = batch.rows
        is_unbroken = rows[-1] - rows[0] == len(rows) - 1
        entries["row"] = kept + rows[0] if is_unbroken else np.asarray(rows)[kept]
        entries["length"], entries["first"] = lengths, encoded.ids[starts]
        if encoded.longer_sides is not None:
            entries["first"] = encoded.longer_sides[kept]
        mask = None if encoded.mask is None else is_trained(encoded.mask)
        entries["trained"] = lengths if mask is None else np.add.reduceat(mask, starts, dtype=int)
    return entries

"""What a build would need and give, estimated from a small sample of each source."""

import math
import time
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from tokassets.core.errors import retrying
from tokassets.core.pool import Pool, usable_cores
from tokassets.core.shard_file import ENTRY
from tokassets.core.stage import Context
from tokassets.engine.graph import Graph
from tokassets.exports.stage import ExportStage
from tokassets.mixtures.manifest import apportion, largest_size, shares_of
from tokassets.mixtures.stage import MixtureStage
from tokassets.packings.stage import PackingStage
from tokassets.rows.spans import DOCUMENT, Integers, starts_of
from tokassets.shards.stage import ShardsStage
from tokassets.sources import formats, storage
from tokassets.sources.inventory import Inventory
from tokassets.sources.kinds import DocumentKind
from tokassets.sources.pieces import Piece
from tokassets.sources.reader import Corpus, PieceReader
from tokassets.sources.stage import SourceStage
from tokassets.tokenizers.frozen import Frozen

_WINDOW_BYTES = 8 << 10
_MOST_LOCAL_WINDOWS = 1024
_MOST_REMOTE_WINDOWS = 32  # each costs a request
_LEAST_PREFIX_BYTES = 256 << 10
_MOST_FILES_PROBED = 256
Report = dict[str, Any]

_SAMPLE_SHARE = 0.02
_SAMPLE_BYTES = (128 << 10, 4 << 20)  # of a source: the least and the most
_HEADROOM = 1.1  # on a suggested limit, for the error of the estimate
_OVERHEAD = 1.5  # reading, hashing and writing, as a multiple of encoding alone
STEP_TOKENS = 2**22


@dataclass
class SourceSample:
    """`tokens * stored bytes / bytes_covered` estimates the source's tokens."""

    documents: list[Any] = field(default_factory=list)
    bytes_read: int = 0
    bytes_covered: int = 0  # the stored bytes that the sampled rows, dropped ones too, stand for


def sample_source(corpus: Corpus, pieces: list[Piece], budget_bytes: int) -> SourceSample:
    """About `budget_bytes` of stored data: windows where a file can be entered, else starts."""
    total, sample = sum(piece.size for piece in pieces), SourceSample()
    if total <= budget_bytes:
        plan = [(piece, piece.size) for piece in pieces]
    else:
        share = max(1, budget_bytes) / total
        if sum(piece.stop is None for piece in pieces) <= _MOST_FILES_PROBED:
            pieces = [_as_range(corpus, piece, sample) for piece in pieces]
        ranges = [piece for piece in pieces if _is_range(piece)]
        local = storage.is_local(corpus.locate(pieces[0]))
        plan = _windows(ranges, share, _MOST_LOCAL_WINDOWS if local else _MOST_REMOTE_WINDOWS)
        plan += _prefixes([piece for piece in pieces if not _is_range(piece)], share)
    for piece, quota in plan:
        part = retrying(partial(_read, corpus, piece, quota), f"sampling source {corpus.name!r}")
        sample.documents += part.documents
        sample.bytes_read += part.bytes_read
        sample.bytes_covered += part.bytes_covered
    return sample


def _is_range(piece: Piece) -> bool:
    return piece.stop is not None and piece.format in formats.LINE_BASED


def _as_range(corpus: Corpus, piece: Piece, sample: SourceSample) -> Piece:
    """A local file that was too small to cut may still be entered at any line."""
    location = corpus.locate(piece)
    if piece.stop is None and piece.format in formats.LINE_BASED and storage.is_local(location):
        with storage.explaining(location), storage.open_stored(location) as file:
            head = file.read(_WINDOW_BYTES)
        sample.bytes_read += len(head)
        if formats.can_cut_at_lines(head, piece.format, corpus.source.encoding):
            return replace(piece, stop=piece.size)
    return piece


def _windows(pieces: list[Piece], share: float, most: int) -> list[tuple[Piece, int]]:
    """Even windows. A row is taken if it starts in one, so a long row is no likelier."""
    total = sum(piece.size for piece in pieces)
    count = max(1, min(most, int(total * share / _WINDOW_BYTES)))
    width = math.ceil(total * share / count)
    starts = [max(0, (2 * n + 1) * total // (2 * count) - width // 2) for n in range(count)]
    plan, offset = [], 0
    for piece in pieces:
        for start in starts:
            low, high = max(start - offset, 0), min(start + width - offset, piece.size)
            if low < high:
                span = replace(piece, start=piece.start + low, stop=piece.start + high)
                plan.append((replace(span, size=high - low), high - low))
        offset += piece.size
    return plan


def _prefixes(pieces: list[Piece], share: float) -> list[tuple[Piece, int]]:
    """The same fraction of pieces that are evenly spread in size."""
    if not pieces:
        return []
    budget = sum(piece.size for piece in pieces) * share
    count = math.ceil(len(pieces) * share)
    if pieces[0].format != "files":
        count = min(len(pieces), max(count, int(budget / _LEAST_PREFIX_BYTES)))
    by_size = sorted(pieces, key=lambda piece: piece.size)
    chosen = [by_size[(2 * n + 1) * len(pieces) // (2 * count)] for n in range(count)]
    fraction = budget / max(1, sum(piece.size for piece in chosen))
    return [(piece, math.ceil(piece.size * fraction)) for piece in chosen]


def _read(corpus: Corpus, piece: Piece, quota: int) -> SourceSample:
    reader, sample = PieceReader(corpus, replace(piece, identity="")), SourceSample()
    cursor = reader.parser.cursor
    cursor.chunk_bytes = max(_WINDOW_BYTES, min(quota // 16, cursor.chunk_bytes))
    covered = 0
    for _, document in reader.documents():
        # Stop only where the parser needed more bytes, having used up those before.
        if cursor.covered != covered and quota <= covered < piece.size and quota < piece.size:
            break
        covered = cursor.covered
        if document is not None:
            sample.documents.append(document)
    else:
        covered = piece.size
    sample.bytes_read, sample.bytes_covered = cursor.read, covered
    return sample


@dataclass
class _SourceEstimate:
    """The sampled documents of a source under one tokenizer."""

    lengths: Integers
    trained: Integers
    kind: DocumentKind
    scale: float  # documents of the source for each sampled one
    seconds: float  # of one core, for the whole source
    inventory: Inventory

    @property
    def bytes(self) -> int:
        return sum(piece.size for piece in self.inventory.pieces)

    def limit_for(self, fraction: float) -> int | None:
        """The `limit` that gives that much of the present supply; None if it takes everything."""
        limit = math.ceil(self.bytes * fraction * _HEADROOM)
        return limit if limit < self.inventory.available_bytes else None


def estimate_build(graph: Graph, pool: Pool) -> Report:
    """It freezes the tokenizers, and stores nothing else."""
    warnings: list[str] = []
    stages = graph.entries(MixtureStage)
    frozen, engines, estimates, sources, sampled = {}, {}, {}, {}, 0
    for tokenizer in dict.fromkeys(stage.tokenizer for stage in stages.values()):
        outcome = tokenizer.plan(Context(pool), [0]).commit([])
        frozen[tokenizer] = Frozen.of(graph.store, outcome.manifest)
        engines[tokenizer] = str(outcome.facts["engine"])
        warnings += outcome.manifest.warnings
    for key, shards in graph.stages.items():
        if not isinstance(shards, ShardsStage):
            continue
        source, tokenizer = shards.source, shards.tokenizer
        inventory = source.pin(pool, identify=False)
        estimates[key], read = _estimate(source, frozen[tokenizer], engines[tokenizer], inventory)
        estimate = estimates[key]
        sampled += read
        licence = source.credit(inventory.origin)["license"]
        warnings += inventory.warnings
        warnings += [f"Source {source.name!r} states no licence."] * (not licence)
        tokens, documents = int(estimate.lengths.sum()), len(estimate.lengths)
        width = np.dtype(frozen[tokenizer].dtype).itemsize + source.kind.has_mask
        sources[key] = {
            "files": len({piece.path for piece in inventory.pieces}),
            "bytes_to_read": estimate.bytes,
            "documents": round(documents * estimate.scale),
            "tokens": round(tokens * estimate.scale),
            "bytes_to_store": round((tokens * width + documents * ENTRY.itemsize) * estimate.scale),
            "license": licence,
        }
    mixtures = {}
    for name, stage in stages.items():
        own = {source.name: estimates[stage.shards[source.name].key] for source in stage.sources}
        mixtures[name] = _mixture(stage, frozen[stage.tokenizer], own, warnings)
    packings = {
        name: {"blocks": -(-mixtures[packing.mixture.name]["tokens"] // packing.settings.seq_len)}
        for name, packing in graph.entries(PackingStage).items()
        if packing.method != "single"
    }
    exports = {}
    for name, export in graph.entries(ExportStage).items():
        # Exact for Megatron files; for compressed formats, the size of the bare ids stands in.
        dtype = export.settings.dtype.replace("auto", frozen[export.tokenizer].dtype)
        tokens = mixtures[export.mixture.name]["tokens"] * export.epochs
        exports[name] = {"tokens": tokens, "bytes_to_store": tokens * np.dtype(dtype).itemsize}
        warnings += export.format_warnings()
    workers = min(pool.workers, usable_cores()) if pool.is_local else pool.workers
    stored = [*sources.values(), *mixtures.values(), *exports.values()]
    return {
        "sources": sources,
        "mixtures": mixtures,
        "packings": packings,
        "exports": exports,
        "bytes_sampled": sampled,
        "bytes_to_read": sum(source["bytes_to_read"] for source in sources.values()),
        "bytes_to_store": sum(entry["bytes_to_store"] for entry in stored),
        "seconds_to_tokenize": round(sum(e.seconds for e in estimates.values()) / workers, 1),
        "workers": workers,
        "warnings": [graph.redact(warning) for warning in dict.fromkeys(warnings)],
    }


def _estimate(
    source: SourceStage, frozen: Frozen, engine: str, inventory: Inventory
) -> tuple[_SourceEstimate, int]:
    corpus = source.corpus(inventory.origin)
    total = sum(piece.size for piece in inventory.pieces)
    budget = int(np.clip(total * _SAMPLE_SHARE, *_SAMPLE_BYTES))
    sample = sample_source(corpus, inventory.pieces, budget)
    encoder = source.kind.encoder(frozen, engine)
    documents = sample.documents
    encoder.encode(documents[:1])  # loading the engine is no part of its rate
    started = time.process_time()
    encoded = encoder.encode(documents)
    seconds, scale = time.process_time() - started, total / max(1, sample.bytes_covered)
    lengths = trained = encoded.lengths[encoded.lengths > 0]
    if encoded.mask is not None:
        trained = np.diff(starts_of(encoded.mask)[starts_of(lengths)])
    return _SourceEstimate(
        lengths, trained, source.kind, scale, seconds * scale * _OVERHEAD, inventory
    ), sample.bytes_read


def _mixture(
    stage: MixtureStage, frozen: Frozen, estimates: dict[str, _SourceEstimate], warnings: list[str]
) -> Report:
    mixture, framing = stage.settings, stage.framing(frozen)
    markers = (framing.begin is not None) + (framing.end is not None)

    def supply_in(unit: str, sources: list[str]) -> int:
        total = 0.0
        for estimate in (estimates[source] for source in sources):
            added = markers if estimate.kind.takes_markers else 0
            lengths, trained = estimate.lengths + added, estimate.trained + added
            fits = (lengths >= mixture.min_tokens) & (lengths <= (mixture.max_tokens or math.inf))
            sizes = {"tokens": lengths, "trained_tokens": trained, "documents": fits}[unit]
            total += int(sizes[fits].sum()) * estimate.scale
        return round(total)

    supply = {label: supply_in(mixture.unit, b.sources) for label, b in mixture.strata.items()}
    held = apportion(mixture, mixture.holdout)
    left = {label: max(0, supply[label] - held[label]) for label in supply}
    needs = apportion(mixture, mixture.size or largest_size(mixture, left))
    buckets, totals = {}, {"tokens": 0.0, "documents": 0.0}
    for label, bucket in mixture.strata.items():
        fraction = (needs[label] / bucket.max_passes + held[label]) / max(1, supply[label])
        buckets[label] = {
            "weight": float(shares_of(mixture)[label]),
            "supply": supply[label],
            "need": needs[label],
            "holdout": held[label],
            "passes": round(needs[label] / max(1, left[label]), 3),
            "enough": 0 < needs[label] <= left[label] * bucket.max_passes,
            "limit_bytes": {name: estimates[name].limit_for(fraction) for name in bucket.sources},
        }
        if not buckets[label]["enough"]:
            warnings.append(
                f"Bucket {label!r} of {stage.name!r} needs {needs[label]:,} and has about "
                f"{left[label]:,}: raise its `max_passes` or `limit`, or lower `size`."
            )
        for unit in totals:
            totals[unit] += supply_in(unit, bucket.sources) * needs[label] / max(1, supply[label])
    warnings += _marker_warnings(stage, frozen)
    return {unit: round(total) for unit, total in totals.items()} | {
        "unit": mixture.unit,
        "buckets": buckets,
        "steps": round(totals["tokens"] / STEP_TOKENS, 1),
        "step_tokens": STEP_TOKENS,
        "bytes_to_store": round(totals["documents"] * DOCUMENT.itemsize),
    }


def _marker_warnings(stage: MixtureStage, frozen: Frozen) -> list[str]:
    name, mixture, warnings = stage.name, stage.settings, []
    stages = stage.project.entries(PackingStage).values()
    packings = [packing.settings for packing in stages if packing.mixture is stage]
    is_begun = {mixture.begin_document, *(packing.begin_block for packing in packings)} != {None}
    if stage.takes_markers and frozen.adds_bos and not is_begun:
        warnings.append(
            f"The tokenizer puts BOS before a prompt, and mixture {stage.name!r} has no BOS. Set "
            "`begin_document: bos` to train as the model will be used."
        )
    is_parted = mixture.end_document is not None or mixture.begin_document is not None
    if stage.takes_markers and not is_parted and not any(p.separator is not None for p in packings):
        warnings.append(f"No marker parts the documents of mixture {name!r}; set `end_document`.")
    if mixture.dedup or mixture.exclude:
        warnings.append(f"The supply of {name!r} is before dedup and exclude: a sample misses it.")
    return warnings

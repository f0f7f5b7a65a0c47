"""A source before it is tokenized: ranges for its sizes, from an encoded sample."""

import math
import time
import uuid
from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tokassets.base.arrays import Integers
from tokassets.commands.plan.sampling import SourceSample
from tokassets.documents.kinds import DocumentKind
from tokassets.mixtures.candidates import Flags
from tokassets.mixtures.manifest import Sizes, sums_by
from tokassets.mixtures.settings import Unit
from tokassets.reading.gather import Framing
from tokassets.shards.annotations import AnnotatedShard
from tokassets.shards.manifest import ShardsManifest
from tokassets.shards.questions import gather_evidence, has_lost_rows, notes_to_show
from tokassets.shards.tasks import entries_of, summary_for
from tokassets.sources.pieces import Piece
from tokassets.sources.reader import Batch, Corpus
from tokassets.store.files import Store
from tokassets.store.shard_file import Footer, writing_shard
from tokassets.tokenizers.encoder import Encoder
from tokassets.tokenizers.engines.admission import REFERENCE
from tokassets.tokenizers.frozen import Frozen

_SIGMAS = 3
_EVEN_FACTOR = 1.02  # the least error granted to a sample of even windows
# The start of a file may differ from the rest: a little in tokens a byte, and more in all else.
_UNEVEN_FACTORS = {"tokens": 1.3, "trained_tokens": 2.0, "documents": 2.0}


@dataclass(frozen=True)
class Estimated:
    low: int = 0
    likely: int = 0
    high: int = 0

    @classmethod
    def exactly(cls, amount: int) -> Self:
        return cls(amount, amount, amount)

    def __add__(self, other: "Estimated") -> "Estimated":
        return Estimated(self.low + other.low, self.likely + other.likely, self.high + other.high)


class EncodedSample:
    """The sampled documents that gave tokens, as a shard would list them."""

    def __init__(self, sample: SourceSample, encoder: Encoder, source_bytes: int) -> None:
        encoder.encode(sample.documents[:1])  # loading the engine is no part of its rate
        started = time.process_time()
        encoded = encoder.encode(sample.documents)
        self.scale = source_bytes / max(1, sample.bytes_covered)
        self.seconds = (time.process_time() - started) * self.scale  # for the whole source
        counts, self._covered = np.array(sample.parts, dtype=np.int64).reshape(-1, 2).T
        self._parts = np.repeat(np.arange(len(counts)), counts)[encoded.lengths > 0]
        self.entries = entries_of(encoder, Batch(sample.rows, sample.documents), encoded)
        self._encoded = encoded
        self._pieces = sample.pieces
        self._sample = sample
        self.is_whole = sample.is_whole
        self._has_mask = encoded.mask is not None
        self._is_even = sample.is_even
        # Its independent looks at what a filter keeps: none if it read only the starts of files.
        self.looks = int(np.count_nonzero(counts)) * sample.is_even

    def as_shard(self, store: Store, corpus: Corpus, frozen: Frozen) -> AnnotatedShard:
        """Write it to `store` as a real shard, which filters and annotations can read."""
        name = uuid.uuid4().hex
        footer = Footer(name, frozen.dtype, self._has_mask, rows=sum(n for _, n in self._pieces))
        footer.dropped = dict(self._sample.dropped)
        tallies = sum(self._sample.tallies, Counter[str]())
        footer.notes = dict(tallies - self._sample.dropped + self._encoded.notes)
        with writing_shard(store, footer) as writer:
            writer.append(self.entries, self._encoded.ids, self._encoded.mask)
        summary = summary_for(writer, Piece("(sample)", 0, 0, name))
        return AnnotatedShard(store, corpus, frozen, summary, self._pieces)

    def as_manifest(self, shard: AnnotatedShard, encoder: Encoder) -> ShardsManifest:
        """Return the manifest that its shard would have, with the examples for its questions."""
        manifest, sample = (
            ShardsManifest.of(shard.summary.fingerprint, {}, [shard.summary]),
            self._sample,
        )
        if not (has_lost_rows(manifest.counts) or notes_to_show(shard.corpus, manifest.counts)):
            return manifest
        tallied, start = [], 0
        for (piece, _), tally, (count, _) in zip(
            sample.pieces, sample.tallies, sample.parts, strict=True
        ):
            documents = sample.documents[start : (start := start + count)]
            tallied.append((piece, tally + encoder.encode(documents).notes if count else tally))
        evidence = gather_evidence(shard.corpus, shard.frozen, REFERENCE, manifest.counts, tallied)
        manifest.add_evidence(evidence)
        return manifest

    def sizes(self, unit: Unit, framing: Framing) -> Integers:
        entries = self.entries
        if unit == "documents":
            return np.ones(len(entries), dtype=np.int64)
        sizes = entries["length" if unit == "tokens" else "trained"].astype(np.int64)
        if framing.begin is not None and (unit == "tokens" or not self._has_mask):
            sizes += entries["first"] != framing.begin
        return sizes + (framing.end is not None)

    def total(self, unit: Unit, framing: Framing) -> Estimated:
        """Return the size of the whole source.

        Its error is a ratio's, with the parts as the sample.
        """
        by_part = sums_by(self._parts, self.sizes(unit, framing), len(self._covered))
        seen = int(by_part.sum())
        if self.is_whole:
            return Estimated.exactly(seen)
        residuals = by_part - self._covered * seen / max(1, self._covered.sum())
        error = _SIGMAS * math.sqrt(residuals @ residuals * len(by_part) / max(1, len(by_part) - 1))
        factor = _EVEN_FACTOR if self._is_even else _UNEVEN_FACTORS[unit]
        low, high = min(seen - error, seen / factor), max(seen + error, seen * factor)
        return Estimated(
            max(seen, int(low * self.scale)), *(round(n * self.scale) for n in (seen, high))
        )


@dataclass(frozen=True)
class SourceForecast:
    """One source under one tokenizer."""

    kind: DocumentKind
    sample: EncodedSample
    unfiltered: EncodedSample | None  # without `keep` and `drop`, where their share is in doubt
    built: Sizes | None  # of its shards, if they are fresh
    shard: AnnotatedShard  # the sample, in a temporary store
    manifest: ShardsManifest  # of that

    def framed(self, framing: Framing) -> Framing:
        return framing if self.kind.takes_markers else replace(framing, begin=None, end=None)

    def amount(self, unit: Unit, framing: Framing, passing: Flags | None = None) -> Estimated:
        """Return the source's size after the filters.

        `passing` says which sampled documents a mixture's filters keep, if it has any.
        """
        framing, sample = self.framed(framing), self.sample
        seen = int(sample.sizes(unit, framing).sum(where=True if passing is None else passing))
        if sample.is_whole:
            return Estimated.exactly(seen)
        base = self.unfiltered or sample
        whole = base.total(unit, framing)
        if built := self.built:
            each = built.documents * (unit != "documents")
            least = built.counted_in(unit) + each * (framing.end is not None)
            most = least + each * (framing.begin is not None)  # a text may start with it already
            whole = Estimated(least, most, most)
        if passing is None and self.unfiltered is None:
            return whole
        share = min(1, seen * sample.scale / max(1, base.total(unit, framing).likely))
        low, high = _share_bounds(share, base.looks)
        amounts = (whole.low * low, whole.likely * share, whole.high * high)
        return Estimated(*(max(seen, round(amount)) for amount in amounts))


def _share_bounds(share: float, looks: int) -> tuple[float, float]:
    """Return Wilson's interval, which is 0 to 1 with no looks."""
    square = _SIGMAS**2
    middle = (looks * share + square / 2) / (looks + square)
    reach = _SIGMAS * math.sqrt(looks * share * (1 - share) + square / 4) / (looks + square)
    return middle - reach, middle + reach

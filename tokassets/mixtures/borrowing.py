"""Validation splits that a mixture takes whole from another."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, get_args

import numpy as np

from tokassets.base.arrays import Records, starts_of
from tokassets.mixtures.candidates import Flags
from tokassets.mixtures.manifest import MixtureManifest, MixtureSplit, sizes_in, sums_by
from tokassets.mixtures.settings import VALIDATION, Unit
from tokassets.reading.spans import DOCUMENT
from tokassets.reading.stream import ShardEntry
from tokassets.store.files import Store
from tokassets.store.manifest import fingerprint, read_listed


@dataclass
class Borrowed:
    """The validation splits of another mixture, with the shards and buckets that they point to."""

    splits: dict[str, tuple[MixtureSplit, Records]] = field(default_factory=dict)
    shards: list[ShardEntry] = field(default_factory=list)
    buckets: list[str] = field(default_factory=list)
    # Other mixtures of the same run. Their validation is only kept out.
    blended: list[MixtureManifest] = field(default_factory=list)

    @property
    def digest(self) -> str:
        """A hash that changes only when the splits do, and not with the rest of the mixture."""
        splits = {n: hashlib.sha256(d.tobytes()).hexdigest() for n, (_, d) in self.splits.items()}
        return fingerprint(
            "borrowed", splits=splits, shards=named_shards(self.shards), by=self.buckets
        )

    def without(self, name: str, is_gone: Flags) -> "Borrowed":
        """Return it less some documents of one split, and less that split if none is left."""
        split, documents = self.splits[name]
        splits = {other: self.splits[other] for other in self.splits if other != name}
        if len(kept := documents.compress(~is_gone)):
            splits = self.splits | {name: (self._described(split, is_gone, documents), kept)}
        return replace(self, splits=splits)

    def _described(self, split: MixtureSplit, is_gone: Flags, documents: Records) -> MixtureSplit:
        kept, edges = (
            documents.compress(~is_gone),
            starts_of(np.array([f.documents for f in split.files])),
        )
        files = [
            replace(file, **_sizes(documents[start:stop].compress(~is_gone[start:stop])))
            for file, (start, stop) in zip(split.files, pairwise(edges), strict=True)
        ]
        labels, is_one = np.array(self.buckets)[kept["bucket"]], len(split.buckets) == 1
        buckets = {
            label: replace(result, **_sizes(kept if is_one else kept.compress(labels == label)))
            for label, result in split.buckets.items()
        }
        sources, by_shard = Counter[str](), sums_by(kept["shard"], kept["length"], len(self.shards))
        for shard, tokens in zip(self.shards, by_shard.tolist(), strict=True):
            sources[shard.source] += tokens
        least = [length for length, _ in split.lengths]
        counts = np.bincount(np.searchsorted(least, kept["length"], "right") - 1).tolist()
        return replace(
            split,
            **_sizes(kept),
            files=[file for file in files if file.documents],
            buckets=buckets,
            source_tokens=dict(sorted((+sources).items())),
            lengths=[[length, n] for length, n in zip(least, counts, strict=False) if n],
        )


def _sizes(documents: Records) -> dict[str, Any]:
    return {unit: int(sizes_in(unit, documents).sum()) for unit in get_args(Unit)}


def named_shards(shards: list[ShardEntry]) -> list[tuple[str, str, str]]:
    """Return shards as a fingerprint covers them."""
    return [(entry.source, entry.path, entry.content) for entry in shards]


def borrow(store: Store, lender: MixtureManifest) -> Borrowed:
    """Return a mixture's validation splits, numbered so that nothing else of it shows."""
    table, borrowed = lender.table(store), Borrowed()
    shards: dict[int, int] = {}
    buckets: dict[int, int] = {}
    for name, split in lender.details.splits.items():
        if name.startswith(VALIDATION):
            names = [file.name for file in split.files]
            contents = (read_listed(store, lender.folder, n, lender.files[n]) for n in names)
            documents = np.frombuffer(bytearray().join(contents), dtype=DOCUMENT)
            documents["shard"] = _renumbered(documents["shard"].tolist(), shards)
            documents["bucket"] = _renumbered(documents["bucket"].tolist(), buckets)
            documents["key"] = 0
            borrowed.splits[name] = (replace(split, curve=[]), documents)
    borrowed.shards = [replace(table.shards[place], bucket=0) for place in shards]
    borrowed.buckets = [table.bucket_names[place] for place in buckets]
    return borrowed


def _renumbered(places: Iterable[int], numbers: dict[int, int]) -> list[int]:
    return [numbers.setdefault(place, len(numbers)) for place in places]

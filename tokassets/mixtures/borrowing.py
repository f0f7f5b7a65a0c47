"""Validation splits that a mixture takes whole from another."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from tokassets.base.arrays import Records
from tokassets.mixtures.manifest import MixtureManifest, MixtureSplit
from tokassets.mixtures.settings import VALIDATION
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

    @property
    def digest(self) -> str:
        """A hash that changes only when the splits do, and not with the rest of the mixture."""
        splits = {n: hashlib.sha256(d.tobytes()).hexdigest() for n, (_, d) in self.splits.items()}
        return fingerprint(
            "borrowed", splits=splits, shards=named_shards(self.shards), by=self.buckets
        )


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

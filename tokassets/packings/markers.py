"""A packing's own markers, and where the one that begins a block occurs in the shards."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tokassets.base.arrays import Integers
from tokassets.compute.disk_arrays import DiskArray, Spill
from tokassets.compute.pool import Pool, grouped
from tokassets.compute.shuffle import Dealer, Group, shuffle
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.packings.methods import SHARD_BITS, Markers
from tokassets.packings.settings import ResolvedPacking
from tokassets.reading.stream import ShardEntry
from tokassets.store.files import Store
from tokassets.store.shard_file import Shard

_SCAN_TOKENS = 1 << 22
_SCAN_TASK_TOKENS = 1 << 26


def markers_for(
    store: Store, pool: Pool, scratch: str, mixture: MixtureManifest, settings: ResolvedPacking
) -> Callable[[], Markers]:
    """Return what gives a worker the markers."""
    occurrences = None
    if settings.begin_block is not None and settings.method != "single":
        used = list(mixture.table(store).used.items())
        groups = grouped(used, [entry.tokens for _, entry in used], _SCAN_TASK_TOKENS)
        find = partial(_find_token, store, settings.begin_block)
        found = shuffle(pool, store, f"{scratch}/addresses", np.dtype(np.int64), find, groups)
        [occurrences] = found.groups(1)
    return partial(_markers, settings, mixture.settings.end, occurrences)


def _markers(settings: ResolvedPacking, end: int | None, occurrences: Group | None) -> Markers:
    addresses = _Addresses(occurrences.spill() if occurrences else Spill(np.int64))
    return Markers(settings.begin_block, settings.separator, end, addresses)


def _find_token(
    store: Store, token: int, dealer: Dealer, shards: list[tuple[int, ShardEntry]]
) -> None:
    """Deal the addresses at which the token occurs, ascending, all to one group."""

    def addresses() -> Iterator[Integers]:
        for place, entry in shards:
            shard = Shard.open(store, entry)
            for start in range(0, entry.tokens, _SCAN_TOKENS):
                ids = shard.ids(start, min(start + _SCAN_TOKENS, entry.tokens))
                yield np.flatnonzero(ids == token) + (place << SHARD_BITS) + start

    dealer.deal_chunks((chunk, np.zeros_like(chunk)) for chunk in addresses() if len(chunk))


@dataclass(frozen=True)
class _Addresses:
    ascending: DiskArray

    def __contains__(self, address: Any) -> bool:
        places, at = range(len(self.ascending)), self.ascending.at
        return (place := bisect_left(places, address, key=at)) in places and at(place) == address

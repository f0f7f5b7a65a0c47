"""The field `measured.copies`: how many documents of a pool have each text, or one near it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from tokassets.base.arrays import repeats_previous
from tokassets.base.arrow import table_from
from tokassets.compute.pool import Pool, grouped
from tokassets.compute.shuffle import TABLES, Dealer, Group, range_of, shuffle
from tokassets.copies.components import least_linked
from tokassets.copies.manifest import ClusterFiles, CopiesManifest, find_members
from tokassets.reading.spans import joined
from tokassets.shards.annotations import AnnotatedShard, AnnotationDriver
from tokassets.shards.gathered import Gatherer, RowBlocks
from tokassets.sources.file_settings import COPIES
from tokassets.sources.pieces import digest
from tokassets.store.files import Store

_CHUNK = 500_000  # documents that one task holds
_ALL_COMPARED = 32  # texts of a cluster. In a larger one, a chain of near pairs counts
_UNASKED = 2**32 - 1

# A document. `shard` is its place among those that are asked for, or `_UNASKED`.
_COUNTED = np.dtype(
    [
        ("hash", "<u8"),
        ("low", "<u8"),
        ("shard", "<u4"),
        ("row", "<u4"),
        ("counts", "?"),
        ("is_near", "?"),
    ]
)
_WEIGHED = np.dtype([("hash", "<u8"), ("member", "<u4"), ("documents", "<i8")])


@dataclass(frozen=True)
class Nearness:
    """Which texts count as near copies."""

    clusters: CopiesManifest
    threshold: float
    spared: Collection[str]  # the sources that have none


class _CountedShard(NamedTuple):
    shard: AnnotatedShard
    place: int
    counts: bool  # it is in the pool
    is_near: bool


class CopyCounter(Gatherer):
    def __init__(self, pooled: Sequence[AnnotatedShard], near: Nearness | None) -> None:
        self._pooled, self._near = pooled, near
        shards = sorted((one.corpus.name, one.summary.fingerprint) for one in pooled)
        self._content = digest(
            shards, near and [near.clusters.fingerprint, near.threshold, sorted(near.spared)]
        )
        self._keys = {shard.key for shard in pooled}

    def identity(self, shard: AnnotatedShard) -> Any:
        return [self._content, shard.corpus.name, shard.key in self._keys]

    def gather(
        self, driver: AnnotationDriver, shards: Sequence[AnnotatedShard], fields: Sequence[str]
    ) -> list[list[Group]]:
        pool, store, scratch, near = driver.pool, shards[0].store, driver.scratch(), self._near
        places = {shard.key: place for place, shard in enumerate(shards)}
        counted = [
            _CountedShard(
                shard,
                places.get(shard.key, _UNASKED),
                shard.key in self._keys,
                near is not None and shard.corpus.name not in near.spared,
            )
            for shard in (*self._pooled, *(one for one in shards if one.key not in self._keys))
        ]
        sizes = [one.shard.summary.documents for one in counted]
        ranges, tasks = 1 + sum(sizes) // _CHUNK, grouped(counted, sizes, _CHUNK)
        deal = partial(_deal_documents, ranges)
        documents = shuffle(pool, store, f"{scratch}/texts", _COUNTED, deal, tasks).groups(ranges)
        others: Sequence[Group | None] = [None] * ranges
        if near:
            others = _near_counts(pool, store, scratch, near, documents)
        blocks = RowBlocks(shards)
        sides = [*zip(documents, others, strict=True)]
        return blocks.by_shard(
            shuffle(pool, store, f"{scratch}/counts", TABLES, partial(_deal_counts, blocks), sides)
        )


def _deal_documents(ranges: int, dealer: Dealer, task: list[_CountedShard]) -> None:
    parts = []
    for shard, *facts in task:
        index = shard.hashed_index()
        part = np.empty(len(index), _COUNTED)
        part["hash"], part["low"], part["row"] = index["hash_high"], index["hash_low"], index["row"]
        part["shard"], part["counts"], part["is_near"] = facts
        parts.append(part)
    documents = joined(parts, _COUNTED)
    dealer.deal(documents, range_of(documents["hash"], ranges))


def _near_counts(
    pool: Pool, store: Store, scratch: str, near: Nearness, documents: list[Group]
) -> list[Group]:
    """Return, in the same ranges, how many documents have another text that is near each text."""
    ranges, files = len(documents), near.clusters.cluster_files(store)
    members = near.clusters.members_by_hash(pool, store, f"{scratch}/members", ranges)
    sides = [*zip(documents, members, strict=True)]
    weighed = shuffle(pool, store, f"{scratch}/weighed", _WEIGHED, _deal_weights, sides)
    deal, tasks = (
        partial(_deal_near_counts, near.threshold, ranges),
        zip(files, weighed.groups(len(files)), strict=True),
    )
    return shuffle(pool, store, f"{scratch}/near", _WEIGHED, deal, [*tasks]).groups(ranges)


def _deal_weights(dealer: Dealer, sides: tuple[Group, Group]) -> None:
    documents, members = (group.read() for group in sides)
    hashes = documents["hash"][documents["counts"] & documents["is_near"]]
    hashes, counts = np.unique(hashes, return_counts=True)
    places, found = find_members(members, hashes)
    weighed = np.empty(len(found), _WEIGHED)
    weighed["hash"], weighed["member"], weighed["documents"] = (
        found["hash"],
        found["member"],
        counts[places],
    )
    dealer.deal(weighed, found["file"])


def _deal_near_counts(
    threshold: float, ranges: int, dealer: Dealer, task: tuple[ClusterFiles, Group]
) -> None:
    files, weighed = task[0], task[1].read()
    members, own = weighed["member"].astype(np.int64), weighed["documents"].copy()
    pairs = files.pairs[files.pairs["similarity"] >= threshold]
    chains = least_linked(len(files.members), pairs["a"].astype(int), pairs["b"].astype(int))[
        members
    ]
    weighed["documents"] = np.bincount(chains, own)[chains].astype(np.int64) - own
    for cluster in (one for one in files.by_cluster(members) if len(one) <= _ALL_COMPARED):
        weighed["documents"][cluster] = 0
        for one, other in combinations(cluster.tolist(), 2):
            if files.similarity(members[one], members[other]) >= threshold:
                weighed["documents"][[one, other]] += own[[other, one]]
    dealer.deal(weighed, range_of(weighed["hash"], ranges))


def _deal_counts(blocks: RowBlocks, dealer: Dealer, sides: tuple[Group, Group | None]) -> None:
    documents = sides[0].read()
    documents = documents.take(np.lexsort((documents["low"], documents["hash"])))
    texts = np.cumsum(~repeats_previous(documents["hash"], documents["low"])) - 1
    counts = np.maximum(1, np.bincount(texts, documents["counts"])[texts]).astype(np.int64)
    if sides[1]:
        places, found = find_members(sides[1].read(), documents["hash"])
        counts[places] += found["documents"] * documents["is_near"][places]
    asked = documents["shard"] != _UNASKED
    shards, rows = documents["shard"][asked], documents["row"][asked]
    dealer.deal_table(
        table_from(None, row=rows, **{COPIES: counts[asked]}), blocks.of(shards, rows)
    )

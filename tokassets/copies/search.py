"""Finds the clusters of near copies among signed shards, on the workers, and writes their files."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokassets.base.arrays import Records, repeats_previous
from tokassets.compute.pool import Pool, grouped
from tokassets.compute.shuffle import Group, shuffle
from tokassets.copies.components import whole_clusters
from tokassets.copies.manifest import MEMBER, MEMBER_PAIR, MEMBERS, PAIRS, SHINGLES, CopiesManifest
from tokassets.copies.pairs import (
    FETCHED_AHEAD,
    KEYED_TEXT,
    TEXT_PAIR,
    ShingleSets,
    SignedPart,
    deal_candidates,
    deal_keys,
    score_pairs,
)
from tokassets.reading.stream import ShardEntry
from tokassets.shards.annotations import AnnotatedShard
from tokassets.store.annotations import AnnotationLink
from tokassets.store.files import Store
from tokassets.store.manifest import FileRecord, record_of
from tokassets.store.scratch import scratch_folder

CHUNK = 8000  # documents whose keys one task holds; it changes no result
_LARGEST_CHUNK = 250_000
_LINKED_PAIRS = 250_000  # that one task links
_LEAST_SCORING_TASKS = 8
_STORED_PAIRS = 4000  # about as many in one set of files
_VOTERS = 9  # the texts of a cluster that decide what most of it has


def find_clusters(
    pool: Pool, manifest: CopiesManifest, signed: Sequence[tuple[AnnotatedShard, AnnotationLink]]
) -> CopiesManifest:
    """Fill a manifest whose `compared` shards are the `signed` ones."""
    counts = [shard.summary.documents for shard, _ in signed]
    if not sum(counts):
        return manifest
    store, shards = signed[0][0].store, manifest.details.compared
    chunk = min(_LARGEST_CHUNK, max(CHUNK, CHUNK * math.isqrt(sum(counts)) // 1000))
    parts = [
        SignedPart(place, shard, link, start, min(start + chunk, counts[place]))
        for place, (shard, link) in enumerate(signed)
        for start in range(0, counts[place], chunk)
    ]
    ranges = 1 + sum(counts) // chunk
    scorers = max(_LEAST_SCORING_TASKS, 2 * ranges)
    with scratch_folder(store) as scratch:
        tasks = grouped(parts, [part.stop - part.start for part in parts], chunk)
        keys = shuffle(
            pool, store, f"{scratch}/keys", KEYED_TEXT, partial(deal_keys, ranges), tasks
        )
        deal = partial(deal_candidates, scorers)
        pairs = shuffle(pool, store, f"{scratch}/pairs", TEXT_PAIR, deal, keys.groups(ranges))
        named = [(f"{scratch}/near-{n}", group) for n, group in enumerate(pairs.groups(scorers))]
        near = pool.map(partial(score_pairs, store, shards), named)
        count = 1 + sum(stop for *_, stop in near) // _STORED_PAIRS
        groups = whole_clusters(pool, store, scratch, near, _LINKED_PAIRS, count)
        stems = {f"{number:05}": group for number, group in enumerate(groups) if len(group)}
        written = pool.map(partial(_write, store, manifest.folder, shards), [*stems.items()])
    sizes = [size for _, size in written]
    manifest.files = {name: record for files, _ in written for name, record in files.items()}
    manifest.details = replace(
        manifest.details,
        stems=[*stems],
        texts=sum(size.texts for size in sizes),
        clusters=sum(size.clusters for size in sizes),
        largest=max((size.largest for size in sizes), default=0),
    )
    return manifest


class _ClusterSizes(NamedTuple):
    texts: int
    clusters: int
    largest: int


def _members_and_pairs(clustered: Records) -> tuple[Records, Records]:
    pairs = clustered["pair"]
    ends = np.concatenate([pairs["a"], pairs["b"]])
    _, firsts, nodes = np.unique(ends["hash"], return_index=True, return_inverse=True)
    members = np.zeros(len(firsts), MEMBER)
    members["text"], members["cluster"] = ends[firsts], np.tile(clustered["cluster"], 2)[firsts]
    order = np.argsort(members["cluster"], kind="stable")
    links = np.empty(len(pairs), MEMBER_PAIR)
    links["a"], links["b"] = np.argsort(order)[nodes].reshape(2, -1)
    links["similarity"] = pairs["similarity"]
    return members.take(order), links.take(np.lexsort((links["b"], links["a"])))


def _write(
    store: Store, folder: str, shards: Sequence[ShardEntry], task: tuple[str, Group]
) -> tuple[dict[str, FileRecord], _ClusterSizes]:
    stem, group = task
    (members, pairs), sets = _members_and_pairs(group.read()), ShingleSets(store, shards)
    edges = [*np.flatnonzero(~repeats_previous(members["cluster"])).tolist(), len(members)]
    sizes, differing, fetched = [], [], 0
    with store.writing(f"{folder}/{stem}{SHINGLES}", durable=True) as path:
        with path.open("wb") as file:
            for start, stop in pairwise(edges):
                if stop > fetched:
                    sets.fetch(members["text"][start : (fetched := start + FETCHED_AHEAD)])
                texts = members["text"][start:stop].tolist()
                voters = [*map(sets.of, texts[:_VOTERS])]
                shingles, votes = np.unique(np.concatenate(voters), return_counts=True)
                usual = shingles[2 * votes > len(voters)]
                for own in map(sets.of, texts):
                    difference = np.setxor1d(own, usual, assume_unique=True)
                    file.write(difference.data)
                    sizes.append(len(own))
                    differing.append(len(difference))
        files = {stem + SHINGLES: record_of(path)}
    members["shingles"], members["stop"] = sizes, np.cumsum(differing)
    for name, content in ((stem + MEMBERS, members.tobytes()), (stem + PAIRS, pairs.tobytes())):
        store.write(f"{folder}/{name}", content, durable=True)
        files[name] = record_of(content)
    return files, _ClusterSizes(len(members), len(edges) - 1, int(np.diff(edges).max()))

"""The stored clusters of near copies. They give the exact similarity of any two of their texts.

Each text is kept as the shingles in which it differs from what most of its cluster has. Two texts
differ exactly where those sets do, so no token is read again.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Records, repeats_previous
from tokassets.compute.pool import Pool
from tokassets.compute.shuffle import Dealer, Group, range_of, shuffle
from tokassets.copies.pairs import TEXT, count_shared
from tokassets.reading.stream import ShardEntry
from tokassets.shards.annotations import AnnotatedDetails, AnnotationsManifest
from tokassets.store.files import Store
from tokassets.store.manifest import Manifest, map_listed, read_listed

MEMBERS, PAIRS, SHINGLES = ".members", ".pairs", ".shingles"  # the files of some clusters
# By cluster, and then by hash. `stop` is where its differing shingles end in their file.
MEMBER = np.dtype([("cluster", "<u8"), ("text", TEXT), ("shingles", "<u4"), ("stop", "<u8")])
MEMBER_PAIR = np.dtype([("a", "<u4"), ("b", "<u4"), ("similarity", "<f8")])
# Where the text with some hash is: the number of its files, and its place there.
MEMBER_PLACE = np.dtype([("hash", "<u8"), ("file", "<u4"), ("member", "<u4")])


def compared_key(entry: ShardEntry) -> tuple[str, str, int, str]:
    """Return what tells a shard from the others that are compared, older ones of its file too."""
    return entry.source, entry.path, entry.first_row, entry.content


@dataclass(frozen=True, kw_only=True)
class CopiesDetails(AnnotatedDetails):
    compared: list[ShardEntry]  # a text's `shard` is its place here
    stems: list[str]  # of the files of clusters
    texts: int = 0  # in clusters
    clusters: int = 0
    largest: int = 0


@dataclass(kw_only=True)
class CopiesManifest(AnnotationsManifest):
    KIND = "copies"

    details: CopiesDetails

    @classmethod
    def unfinished_files(cls, store: Store, folder: str, names: list[str]) -> list[str]:
        return [name for name in names if name.endswith((MEMBERS, PAIRS, SHINGLES))]

    def cluster_files(self, store: Store) -> list["ClusterFiles"]:
        records = (
            {stem + suffix: self.files[stem + suffix] for suffix in (MEMBERS, PAIRS, SHINGLES)}
            for stem in self.details.stems
        )
        return [
            ClusterFiles(
                store,
                Manifest(
                    format_version=1, kind=self.kind, fingerprint=self.fingerprint, files=files
                ),
                stem,
            )
            for stem, files in zip(self.details.stems, records, strict=True)
        ]

    def members_by_hash(self, pool: Pool, store: Store, folder: str, ranges: int) -> list[Group]:
        """Return every `MEMBER_PLACE`, in so many ranges of hashes."""
        deal, files = partial(_deal_members, ranges), [*enumerate(self.cluster_files(store))]
        return shuffle(pool, store, folder, MEMBER_PLACE, deal, files).groups(ranges)


@dataclass(frozen=True)
class ClusterFiles:
    """The files of some whole clusters. A task opens them."""

    store: Store
    listing: Manifest  # of these files alone
    stem: str

    def _read(self, suffix: str, dtype: np.dtype[Any]) -> Records:
        name, listing = self.stem + suffix, self.listing
        return np.frombuffer(
            read_listed(self.store, listing.folder, name, listing.files[name]), dtype
        )

    @cached_property
    def members(self) -> Records:
        return self._read(MEMBERS, MEMBER)

    @cached_property
    def pairs(self) -> Records:
        """Near pairs, which link each cluster. Two of its texts may be near with no pair here."""
        return self._read(PAIRS, MEMBER_PAIR)

    @cached_property
    def _differences(self) -> tuple[NDArray[np.uint64], list[int], list[int]]:
        shingles = np.frombuffer(
            map_listed(self.store, self.listing, self.stem + SHINGLES), np.uint64
        )
        return shingles, [0, *self.members["stop"].tolist()], self.members["shingles"].tolist()

    def similarity(self, one: int, other: int) -> float:
        """Return the Jaccard similarity of two members of one cluster."""
        shingles, edges, sizes = self._differences
        ones, others = (shingles[edges[member] : edges[member + 1]] for member in (one, other))
        apart = len(ones) + len(others) - 2 * count_shared(ones, others)
        return (sizes[one] + sizes[other] - apart) / (sizes[one] + sizes[other] + apart)

    def by_cluster(self, members: NDArray[Any]) -> list[NDArray[np.intp]]:
        """Return the places of those members, for each cluster that has two or more, in order."""
        clusters = self.members["cluster"][members]
        order = np.argsort(clusters, kind="stable")
        parts = np.split(order, np.flatnonzero(~repeats_previous(clusters[order]))[1:])
        return [part for part in parts if len(part) > 1]


def _deal_members(ranges: int, dealer: Dealer, numbered: tuple[int, ClusterFiles]) -> None:
    number, files = numbered
    places = np.empty(len(files.members), MEMBER_PLACE)
    places["hash"], places["file"] = files.members["text"]["hash"], number
    places["member"] = np.arange(len(places))
    dealer.deal(places, range_of(places["hash"], ranges))


def find_members(members: Records, hashes: NDArray[np.uint64]) -> tuple[NDArray[np.intp], Records]:
    """Return the places of those `hashes` that are in a cluster, and the `MEMBER_PLACE` of each."""
    members = members.take(np.argsort(members["hash"]))
    places = np.flatnonzero(np.isin(hashes, members["hash"]))
    return places, members.take(members["hash"].searchsorted(hashes[places]))

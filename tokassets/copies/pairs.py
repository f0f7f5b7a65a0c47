"""From band keys to the pairs of texts that are near, each scored exactly from the shards."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Records, repeats_previous
from tokassets.base.arrow import to_numpy
from tokassets.compute.pool import in_threads
from tokassets.compute.shuffle import Dealer, Group, range_of
from tokassets.copies.signatures import BANDS, LEAST_SIMILARITY, SHINGLE, shingles_in
from tokassets.reading import spans
from tokassets.reading.gather import CheckedBodies
from tokassets.reading.spans import joined
from tokassets.reading.stream import ShardEntry
from tokassets.shards.annotations import AnnotatedShard
from tokassets.store.annotations import AnnotationFile, AnnotationLink
from tokassets.store.files import Store
from tokassets.store.scratch import Slice, write_records

_ALL_PAIRED = 4  # texts with one key. Of more, each is paired with the first, to stay linear
_CACHED_SHINGLES = 2 << 20
_REQUESTS_AT_ONCE = 16
FETCHED_AHEAD = 32  # pairs, or texts

# One copy of a text. `shard` is its place among those that are compared.
TEXT = np.dtype(
    [("hash", "<u8"), ("offset", "<u8"), ("shard", "<u4"), ("length", "<u4"), ("row", "<u4")]
)
KEYED_TEXT = np.dtype([("key", "<u8"), ("text", TEXT)])
TEXT_PAIR = np.dtype([("a", TEXT), ("b", TEXT), ("similarity", "<f8")])  # `a` has the lower hash


class SignedPart(NamedTuple):
    """Some consecutive documents of a shard."""

    place: int
    shard: AnnotatedShard
    keys: AnnotationLink
    start: int
    stop: int


class ShingleSets:
    """Reads the distinct shingles of texts, and keeps those that were last asked for."""

    def __init__(self, store: Store, shards: Sequence[ShardEntry]) -> None:
        self._shard = CheckedBodies(store, shards.__getitem__).shard
        self._cached: dict[int, NDArray[np.uint64]] = {}  # by hash, the last used last
        self._size, self._is_remote = 0, not store.is_local

    def of(self, text: tuple[int, ...]) -> NDArray[np.uint64]:
        """Return the sorted shingles of one record of `TEXT`."""
        if (shingles := self._cached.pop(text[0], None)) is None:
            self._size += len(shingles := self._read(text))
        while self._cached and self._size > _CACHED_SHINGLES:
            self._size -= len(self._cached.pop(next(iter(self._cached))))
        self._cached[text[0]] = shingles
        return shingles

    def fetch(self, texts: Records) -> None:
        """Read some that will soon be asked for, at once where each takes a request."""
        if self._is_remote:
            lacking = {text[0]: text for text in texts.tolist() if text[0] not in self._cached}
            for text, shingles in in_threads(self._read, lacking.values(), _REQUESTS_AT_ONCE):
                self._cached[text[0]] = shingles
                self._size += len(shingles)

    def _read(self, text: tuple[int, ...]) -> NDArray[np.uint64]:
        _, offset, shard, length, _ = text
        shingles = np.sort(shingles_in(self._shard(shard).ids(offset, offset + length)))
        distinct: NDArray[np.uint64] = shingles[np.append(True, shingles[1:] != shingles[:-1])]
        return distinct


def count_shared(one: NDArray[np.uint64], other: NDArray[np.uint64]) -> int:
    """Count what two sorted sets have in common."""
    both = np.concatenate([one, other])
    both.sort(kind="stable")  # which merges two runs
    return int(np.count_nonzero(both[1:] == both[:-1]))


def deal_keys(ranges: int, dealer: Dealer, parts: list[SignedPart]) -> None:
    texts, keys = [], []
    for place, shard, link, start, stop in parts:
        index, file = shard.hashed_index(start, stop), AnnotationFile(shard.store, link.fingerprint)
        of_part, offsets = np.empty(stop - start, TEXT), []
        for table, rows in file.tables_for(index["row"].astype(np.int64)):
            at = to_numpy(table["row"]).searchsorted(rows)
            offsets.append(to_numpy(table["offset"])[at])
            keys.append(to_numpy(table["keys"].chunk(0).values).reshape(-1, BANDS)[at])
        of_part["offset"], of_part["shard"] = np.concatenate(offsets), place
        for name, known in (("hash", "hash_high"), ("length", "length"), ("row", "row")):
            of_part[name] = index[known]
        texts.append(of_part)
    documents = joined(texts, TEXT)
    distinct = np.sort(np.unique(documents["hash"], return_index=True)[1])
    distinct = distinct[documents["length"][distinct] >= SHINGLE]
    keyed = np.empty((len(distinct), BANDS), KEYED_TEXT)
    keyed["key"], keyed["text"] = np.concatenate(keys)[distinct], documents[distinct, None]
    dealer.deal(keyed.ravel(), range_of(keyed["key"].ravel(), ranges))


def deal_candidates(ranges: int, dealer: Dealer, group: Group) -> None:
    """Deal the pairs of texts that share a key, by the hash of the second."""
    keyed = group.read()
    order = np.argsort(keyed["key"])
    is_repeat = np.diff(keyed["key"][order]) == 0
    is_shared = np.append(is_repeat, False) | np.append(False, is_repeat)
    keyed = keyed.take(np.sort(order[is_shared[: len(order)]]))
    # It is stable, so of exact copies the same one stands for the text in every band.
    keyed = keyed.take(np.lexsort((keyed["text"]["hash"], keyed["key"])))
    keyed = keyed.compress(~repeats_previous(keyed["key"], keyed["text"]["hash"]))

    firsts = np.flatnonzero(~repeats_previous(keyed["key"]))
    sizes = np.diff(firsts, append=len(keyed))
    first_of = np.repeat(firsts, sizes)
    partners = np.arange(len(keyed)) - first_of
    partners = np.where(np.repeat(sizes, sizes) > _ALL_PAIRED, partners > 0, partners)
    pairs = np.zeros(partners.sum(), TEXT_PAIR)
    pairs["a"] = keyed["text"][spans.ranges(first_of, partners)]
    pairs["b"] = np.repeat(keyed["text"], partners)
    pairs = _distinct(pairs)
    dealer.deal(pairs, range_of(pairs["b"]["hash"], ranges))


def _distinct(pairs: Records) -> Records:
    pairs = pairs.take(np.lexsort((pairs["a"]["hash"], pairs["b"]["hash"])))
    return pairs.compress(~repeats_previous(pairs["a"]["hash"], pairs["b"]["hash"]))


def score_pairs(store: Store, shards: Sequence[ShardEntry], task: tuple[str, Group]) -> Slice:
    """Write the pairs of a group that are near to a scratch file."""
    name, group = task
    pairs, sets, scores = _distinct(group.read()), ShingleSets(store, shards), []
    for place, (a, b, _) in enumerate(pairs.tolist()):
        if place % FETCHED_AHEAD == 0:
            ahead = pairs[place : place + FETCHED_AHEAD]
            sets.fetch(np.concatenate([ahead["a"], ahead["b"]]))
        one, other = sets.of(a), sets.of(b)
        is_possible = min(len(one), len(other)) >= LEAST_SIMILARITY * max(len(one), len(other)) - 1
        shared = count_shared(one, other) if is_possible else 0
        scores.append(shared / (len(one) + len(other) - shared))
    pairs["similarity"] = scores
    write_records(store, name, near := pairs.compress(pairs["similarity"] >= LEAST_SIMILARITY))
    return name, 0, len(near)

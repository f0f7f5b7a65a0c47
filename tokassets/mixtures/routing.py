"""Which bucket takes each document: the first whose filters pass it, and then `by`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from tokassets.base.arrays import Integers, starts_of
from tokassets.base.errors import DataError
from tokassets.mixtures.candidates import Candidates, Flags
from tokassets.mixtures.filters.base import DocumentFilter
from tokassets.mixtures.left_out import MixingLedger, chosen_among
from tokassets.mixtures.noticed import Noticed
from tokassets.mixtures.settings import (
    MAX_BUCKETS,
    Bucket,
    Mixture,
    bucket_label,
)
from tokassets.mixtures.targets import Leaf
from tokassets.store.manifest import Amount

NOWHERE = -1


@dataclass
class Routed:
    """What became of some documents."""

    ledger: MixingLedger = field(default_factory=MixingLedger)
    notes: Noticed = field(default_factory=Noticed)

    def drop(self, reason: str, candidates: Candidates, unwanted: Flags) -> None:
        if count := int(np.count_nonzero(unwanted)):
            self.ledger.drop(reason, Amount(count, int(candidates.index["length"][unwanted].sum())))
            rows = candidates.rows[unwanted] + candidates.entry.first_row
            self.ledger.record(reason, chosen_among(rows, candidates.place, self.ledger.most))


@dataclass(frozen=True)
class Router:
    mixture: Mixture
    filters: Sequence[DocumentFilter] = ()
    leaves: Sequence[Leaf] = ()

    @cached_property
    def _filters_by_bucket(self) -> dict[str | None, list[DocumentFilter]]:
        filters = defaultdict(list)
        for one in self.filters:
            filters[one.bucket].append(one)
        return filters

    @cached_property
    def _takers(self) -> dict[str, list[tuple[int, str, Bucket]]]:
        """The declared buckets that may take each source's documents."""
        takers = defaultdict(list)
        for place, (name, bucket) in enumerate(self.mixture.strata.items()):
            for source in bucket.sources:
                takers[source].append((place, name, bucket))
        return takers

    @cached_property
    def _places(self) -> dict[str, int]:
        return {leaf.name: place for place, leaf in enumerate(self.leaves)}

    def declared(self, candidates: Candidates, routed: Routed) -> Integers:
        """Return the place of the declared bucket that takes each document, or `NOWHERE`."""
        waiting = self._passing(None, candidates, np.ones(len(candidates), np.bool_), routed)
        places, takers = np.full(len(waiting), NOWHERE), self._takers[candidates.source]
        is_shared = len(takers) > 1  # so what one bucket passes over is not lost yet
        for place, name, _ in takers:
            taken = self._passing(name, candidates, waiting, None if is_shared else routed)
            places[np.flatnonzero(taken)] = place
            waiting = waiting ^ taken
        if is_shared:
            routed.drop("no_bucket", candidates, waiting)
        routed.notes.update(candidates.notes)
        return places

    def _passing(
        self, bucket: str | None, candidates: Candidates, waiting: Flags, routed: Routed | None
    ) -> Flags:
        """Return which `waiting` documents pass a bucket's filters. `routed` counts the others."""
        for one in self._filters_by_bucket[bucket]:
            one.check(candidates, waiting)
            rejected = one.rejects(candidates)
            if routed:
                routed.drop(one.reason, candidates, waiting & rejected)
            waiting = waiting & ~rejected
        return waiting

    def labels(
        self, candidates: Candidates, declared: Integers
    ) -> Iterator[tuple[str, Integers, list[str], Integers]]:
        """Yield, for each bucket with a `by`: its name, its documents, the labels, and each
        one's.
        """
        for place, name, bucket in self._takers[candidates.source]:
            if bucket.by and len(taken := np.flatnonzero(declared == place)):
                columns = [_coded(candidates, name, by, taken) for by in bucket.by]
                which = np.zeros(len(taken), dtype=np.int64)
                for codes, labels in columns:
                    which = np.unique(which * len(labels) + codes, return_inverse=True)[1]
                require_few(name, count := int(which.max()) + 1)
                one_of_each = np.zeros(count, dtype=np.int64)
                one_of_each[which] = np.arange(len(taken))
                parts = ([labels[code] for code in codes[one_of_each]] for codes, labels in columns)
                yield name, taken, [*map(bucket_label, zip(*parts, strict=True))], which

    def route(self, candidates: Candidates, routed: Routed) -> tuple[Integers, Integers]:
        """Return the place of each document's declared bucket, and that of its leaf; or
        `NOWHERE`.
        """
        declared = self.declared(candidates, routed)
        own_leaves = [self._places.get(name, NOWHERE) for name in self.mixture.strata]
        leaf_of = np.array([*own_leaves, NOWHERE])[declared]
        for name, taken, labels, which in self.labels(candidates, declared):
            leaves = [self._places.get(f"{name}/{label}", NOWHERE) for label in labels]
            leaf_of[taken] = np.array(leaves)[which]
            is_left_out = np.zeros(len(candidates), np.bool_)
            is_left_out[taken] = leaf_of[taken] == NOWHERE
            routed.drop(f"{name}.zero_weight", candidates, is_left_out)
        return declared, leaf_of


def _coded(
    candidates: Candidates, bucket: str, by: str, taken: Integers
) -> tuple[Integers, list[str]]:
    """Return the labels that those documents have in one field, and which each has."""
    blocks = candidates.blocks(by)
    codes = []
    labels: list[str] = []
    edges = starts_of(np.array([len(rows) for _, rows in blocks]))
    for (block, rows), (start, stop) in zip(blocks, pairwise(edges.tolist()), strict=True):
        places = taken[taken.searchsorted(start) : taken.searchsorted(stop)]
        items = rows[places - start]
        if block.bounds is not None:
            if (is_list := np.diff(block.bounds)[items] != 1).any():
                raise DataError(
                    f"{candidates.where(places[is_list.argmax()])}: `{by}` holds a list, and `by` "
                    f"of bucket {bucket!r} needs one value. `{by}.0` is the first of a list."
                )
            items = block.bounds[items]
        chosen = block.codes[items]
        if (is_unreadable := block.are_unreadable()[chosen]).any():
            first = int(is_unreadable.argmax())
            raise DataError(
                f"{candidates.where(places[first])}: `{by}` cannot be read: "
                f"{block.label(int(chosen[first]))}. Mend the row."
            )
        is_seen = np.bincount(chosen, minlength=1) > 0
        require_few(bucket, int(is_seen.sum()))
        codes.append((np.cumsum(is_seen) - 1)[chosen] + len(labels))
        labels += map(block.label, np.flatnonzero(is_seen).tolist())
    distinct, same = np.unique(np.array(labels, dtype=object), return_inverse=True)
    return same[np.concatenate(codes)], distinct.tolist()


def require_few(bucket: str, count: int) -> None:
    if count > MAX_BUCKETS:
        raise DataError(
            f"`by` of bucket {bucket!r} makes over {MAX_BUCKETS:,} buckets, the most for a "
            "mixture. Name a field with fewer values; for bands of a score, use `keep`."
        )


def survey(router: Router, chunk: Iterable[Candidates]) -> dict[str, set[str]]:
    """Return, by declared bucket, the labels of the documents that it takes."""
    labels_by_bucket = defaultdict(set)
    for candidates in chunk:
        for name, _, labels, _ in router.labels(candidates, router.declared(candidates, Routed())):
            labels_by_bucket[name].update(labels)
            require_few(name, len(labels_by_bucket[name]))
    return labels_by_bucket

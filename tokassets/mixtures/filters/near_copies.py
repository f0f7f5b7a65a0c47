"""`dedup: near`. The asset `copies/MIXTURE` finds the clusters, and this chooses who stays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, Records, repeats_previous
from tokassets.base.errors import DataError
from tokassets.compute.shuffle import Dealer, Group, range_of, shuffle
from tokassets.copies.manifest import ClusterFiles, CopiesManifest, compared_key, find_members
from tokassets.copies.survivors import removals
from tokassets.mixtures.candidates import Candidates, Flags
from tokassets.mixtures.chain import LinkedMixture
from tokassets.mixtures.copies_stage import CopiesStage
from tokassets.mixtures.dedup import NearDedup
from tokassets.mixtures.filters.base import ClusterFilter, FilterInputs, Sifted, SortedGroup
from tokassets.mixtures.filters.copies import CopiesOfBorrowed
from tokassets.mixtures.left_out import (
    LEAST_RECORDED_A_TASK,
    LEFT_OUT,
    MOST_RECORDED,
    NEAR_DUPLICATE,
    thinned,
)
from tokassets.mixtures.match_keys import are_among, match_keys, preference_of
from tokassets.mixtures.settings import Mixture
from tokassets.mixtures.text_lists import TEXT_KEY, FoundTexts, KeysTask, ReadTexts, TextList
from tokassets.mixtures.usage import readings_until
from tokassets.reading.spans import joined
from tokassets.recipe.stage import AnyStage
from tokassets.shards.annotations import ShardAnnotation
from tokassets.shards.row_values import FieldValues
from tokassets.sources.dates import seconds_of
from tokassets.sources.stage import SourceStage
from tokassets.store.scratch import Slice, write_records

# What has the right to stay, in order. The validation and what was read may not be in the pool.
_VALIDATION, _READ_AND_POOLED, _READ, _POOLED = range(4)
_EARLIER_TEXT = np.dtype([("hash", "<u8"), ("standing", "u1")])
# A member of a cluster, with all that ranks it.
_CLAIM = np.dtype(
    [
        *TEXT_KEY.descr,
        ("row", "<u8"),
        ("preference", "<f8"),
        ("shard", "<u4"),
        ("member", "<u4"),
        ("bucket", "<u2"),
        ("standing", "u1"),
    ]
)


@dataclass(frozen=True)
class NearCopies(ClusterFilter):
    setting = "dedup"

    value: NearDedup
    # What `resolved` gives it, until it is informed.
    clusters: CopiesManifest | None = None
    earlier: Sequence[tuple[TextList, int]] = ()  # each with the standing of its texts

    @classmethod
    def of(cls, mixture: Mixture) -> list[Self]:
        return [cls(mixture.near)] if mixture.near else []

    @property
    def reason(self) -> str:
        return NEAR_DUPLICATE

    @property
    def annotations(self) -> list[ShardAnnotation]:
        return [FieldValues(self.value.prefer)] if self.value.prefer else []

    def stages(self, mixture: LinkedMixture[Any]) -> list[AnyStage]:
        for place, name in enumerate(mixture.stated.near.spared if mixture.stated.near else ()):
            mixture.named(SourceStage, name, self.setting, "except", place)
        return [CopiesStage(mixture)]

    def resolved(self, inputs: FilterInputs) -> Self:
        lists = CopiesOfBorrowed(True).resolved(inputs).others.values()
        earlier = [(texts, _VALIDATION) for texts in lists]
        if continuation := inputs.mixture.continuation:
            readings = readings_until(continuation.store, inputs.context.manifest(continuation))
            earlier.append((ReadTexts(readings), _READ))
        clusters = inputs.context.manifest(CopiesStage(inputs.mixture))
        return replace(self, clusters=clusters, earlier=earlier)

    def identity(self) -> Any:
        return [self.value.identity(), self.clusters and self.clusters.fingerprint]

    @property
    def recorded(self) -> dict[str, Any]:
        return {"copies": self.clusters.folder} if self.clusters else {}

    @property
    def has_preference(self) -> bool:
        return bool(self.value.prefer)

    def preference(self, documents: Candidates) -> NDArray[np.float64]:
        """Rank by a number or a date. A null comes last."""
        name, parts, done = self.value.prefer or "", [np.empty(0)], 0
        for block, rows in documents.blocks(name):
            numbers, is_date = block.numbers.copy(), np.isnan(block.numbers) & ~block.are_null()
            numbers[is_date] = [
                seconds_of(block.label(code)) for code in np.flatnonzero(is_date).tolist()
            ]
            if (is_wrong := block.rows_with(is_date & np.isnan(numbers))[rows]).any():
                place = int(is_wrong.argmax())
                raise DataError(
                    f"{documents.where(done + place)}: `prefer` needs a number or a date, and "
                    f"`{name}` is {block.value_of(rows[place])!r:.60}. Mend the row, or `prefer`."
                )
            parts.append(replace(block, numbers=numbers).greatest()[rows])
            done += len(rows)
        preference = np.concatenate(parts)
        return np.where(np.isnan(preference), -np.inf, preference)

    def for_workers(self) -> Self:
        return replace(self, clusters=None, earlier=())

    def informed(self, sifted: Sifted) -> Self:
        assert self.clusters is not None
        reader, ranges = sifted.reader, len(sifted.documents)
        pool, store, folder = reader.pool, reader.frames.store, f"{reader.scratch}/near"
        members = self.clusters.members_by_hash(pool, store, f"{folder}/members", ranges)
        lists = [
            (task, rank) for texts, rank in self.earlier for task in texts.tasks(reader, False)
        ]
        deal = partial(_deal_earlier, ranges)
        earlier = shuffle(pool, store, f"{folder}/earlier", _EARLIER_TEXT, deal, lists).groups(
            ranges
        )

        compared = self.clusters.details.compared
        place_of = {compared_key(entry): place for place, entry in enumerate(compared)}
        places = np.array([place_of.get(compared_key(entry), -1) for entry in reader.shards], int)
        is_compared = (places >= 0) & [e.source not in self.value.spared for e in reader.shards]
        claim = partial(_deal_claims, is_compared, sifted.declared)
        sides = [*zip(sifted.documents, members, earlier, strict=True)]
        claims = shuffle(pool, store, f"{folder}/claims", _CLAIM, claim, sides)

        files = self.clusters.cluster_files(store)
        first_rows = np.array([entry.first_row for entry in compared], np.uint64)
        most = max(LEAST_RECORDED_A_TASK, MOST_RECORDED // max(1, len(files)))
        choice = _Choosing(self.value.near, folder, places, first_rows, most)
        results = pool.map(choice.choose, [*zip(files, claims.groups(len(files)), strict=True)])
        return replace(
            self.for_workers(),
            others={self.reason: FoundTexts([file for file, _ in results])},
            left_out=joined([records for _, records in results], LEFT_OUT),
        )

    def rejects(self, group: SortedGroup) -> Flags:
        return are_among(match_keys(group.documents), group.others[self.reason])


def _deal_earlier(ranges: int, dealer: Dealer, task: tuple[KeysTask, int]) -> None:
    hashes = np.unique(task[0]()[0])
    texts = np.empty(len(hashes), _EARLIER_TEXT)
    texts["hash"], texts["standing"] = hashes, task[1]
    dealer.deal(texts, range_of(hashes, ranges))


def _deal_claims(
    is_compared: Flags, declared: NDArray[Any], dealer: Dealer, sides: tuple[Group, Group, Group]
) -> None:
    documents, members, earlier = (group.read() for group in sides)
    documents = documents.compress(is_compared[documents["shard"]])
    places, found = find_members(members, documents["hash_high"])
    documents, pooled = documents.take(places), np.zeros(len(places), _CLAIM)
    for name in ("hash_high", "hash_low", "row", "shard"):
        pooled[name] = documents[name]
    pooled["preference"], pooled["bucket"] = preference_of(documents), declared[documents["bucket"]]
    pooled["member"] = found["member"]
    pooled["standing"] = np.where(
        np.isin(found["hash"], earlier["hash"]), _READ_AND_POOLED, _POOLED
    )

    earlier = earlier.take(np.lexsort((earlier["standing"], earlier["hash"])))
    earlier = earlier.compress(
        ~repeats_previous(earlier["hash"]) & ~np.isin(earlier["hash"], found["hash"])
    )
    places, outside = find_members(members, earlier["hash"])
    fixed = np.zeros(len(places), _CLAIM)
    fixed["member"], fixed["standing"] = outside["member"], earlier["standing"][places]
    dealer.deal(joined([pooled, fixed], _CLAIM), np.append(found["file"], outside["file"]))


@dataclass(frozen=True)
class _Choosing:
    threshold: float
    folder: str
    places: Integers  # of each of the mixture's shards among the compared ones
    first_rows: NDArray[np.uint64]  # of each of those
    most_recorded: int

    def choose(self, task: tuple[ClusterFiles, Group]) -> tuple[Slice, Records]:
        """Write the texts that go from some clusters. Return that file, and their records."""
        files, claims = task[0], task[1].read()
        ranking = [claims[name] for name in ("member", "row", "shard", "bucket")]
        claims = claims.take(np.lexsort([*ranking, -claims["preference"], claims["standing"]]))
        is_fixed = np.isin(claims["standing"], (_VALIDATION, _READ))
        found = [*removals(files, claims["member"], is_fixed, self.threshold)]
        removed, kept = (np.array([one[side] for one in found], int) for side in (0, 1))

        left_out, texts = (
            np.zeros(len(found), LEFT_OUT),
            files.members["text"][claims["member"][kept]],
        )
        left_out["row"], left_out["shard"] = claims["row"][removed], claims["shard"][removed]
        left_out["similarity"] = [one.similarity for one in found]
        pooled = self.places[claims["shard"][kept]]
        left_out["kept_shard"] = np.where(is_fixed[kept], texts["shard"], pooled)
        elsewhere = self.first_rows[texts["shard"]] + texts["row"]
        left_out["kept_row"] = np.where(is_fixed[kept], elsewhere, claims["row"][kept])

        name = f"{self.folder}/removed-{files.stem}"
        write_records(
            files.store, name, claims[["hash_high", "hash_low"]][removed].astype(TEXT_KEY)
        )
        return (name, 0, len(found)), thinned(left_out, self.most_recorded)

"""`keep` and `drop`, of a mixture or of a bucket. Each of their fields is one filter."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

from tokassets.base.errors import DataError
from tokassets.mixtures.candidates import Candidates, Flags, PoolReader
from tokassets.mixtures.filters.base import DocumentFilter, FilterInputs
from tokassets.mixtures.filters.tops import least_ranks, least_value, ranked, reaches
from tokassets.mixtures.filters.traced import TracedDocuments
from tokassets.mixtures.settings import FieldRule, Mixture
from tokassets.shards.annotations import ShardAnnotation
from tokassets.shards.row_values import FieldValues
from tokassets.sources.conditions import Bounds, Match, ValuesFile
from tokassets.sources.listing.folders import some
from tokassets.sources.lists import NamedFile
from tokassets.store.files import Store

if TYPE_CHECKING:
    from tokassets.sources.matching import Matcher
    from tokassets.sources.values import ValueList


@dataclass(frozen=True)
class ConditionFilter(DocumentFilter):
    setting = "drop"  # and `keep`

    value: FieldRule
    sources: Sequence[str] = ()  # that it judges
    file: NamedFile | None = None  # its list, until it is prepared
    # What `prepared` gives it, by its kind of condition.
    list_in_scratch: str = ""
    least_rank: int | None = None
    traced: TracedDocuments | None = None
    strays: Sequence[str] = ()

    @classmethod
    def of(cls, mixture: Mixture) -> list[Self]:
        return [cls(rule, rule.bucket, mixture.sources_of(rule.bucket)) for rule in mixture.rules()]

    @property
    def reason(self) -> str:
        return self.value.name

    @property
    def annotations(self) -> list[ShardAnnotation]:
        return [] if self.value.is_trace else [FieldValues(self.value.field)]

    @property
    def reads_text_hashes(self) -> bool:
        return bool(self.value.top or self.value.is_trace)

    @property
    def thresholds(self) -> dict[str, float]:
        return {} if self.least_rank is None else {self.reason: least_value(self.least_rank)}

    def resolved(self, inputs: FilterInputs) -> Self:
        return replace(self, file=inputs.files.get(self.value.name))

    def identity(self) -> Any:
        condition = self.value.condition
        if isinstance(condition, ValuesFile):
            return [self.file and self.file.digest, condition.match]
        return condition.identity() if isinstance(condition, Bounds) else condition

    @classmethod
    def prepared(cls, filters: Sequence[Self], reader: PoolReader) -> list[Self]:
        """Store each list once for all tasks, and find every `top` in the same passes."""
        ranks = least_ranks({one.value: one.sources for one in filters if one.value.top}, reader)
        stored: dict[str, str] = {}  # the scratch file of each distinct list
        prepared = []
        for one in filters:
            rule, light = one.value, replace(one, file=None, least_rank=ranks.get(one.reason))
            if one.file and rule.is_trace:
                traced = TracedDocuments.read(one.file)
                light = replace(light, traced=traced, strays=traced.strays(reader.shards))
            elif one.file and rule.file:
                if rule.test not in stored:
                    name = stored[rule.test] = f"{reader.scratch}/list-{len(stored)}"
                    values = one.file.values(rule.field, rule.file.match)
                    reader.frames.store.write(name, values.to_bytes())
                light = replace(light, list_in_scratch=stored[rule.test])
            prepared.append(light)
        return prepared

    def _matcher(self, store: Store) -> "Matcher":
        from tokassets.sources.matching import matcher_for  # it needs Arrow

        def read_list(listed: ValuesFile) -> "ValueList":
            return _stored_list(store, self.list_in_scratch, listed.match)

        return matcher_for(self.value.field, self.value.condition, read_list)

    def check(self, documents: Candidates, waiting: Flags) -> None:
        rule = self.value
        if rule.is_trace:
            return
        key = ("unjudged", rule.field, isinstance(rule.condition, Bounds))
        if key not in documents.memo:
            unjudged = documents.judged(rule.field, self._matcher(documents.store).cannot_judge)
            documents.memo[key] = unjudged if unjudged.any() else None
        if documents.memo[key] is None or not (wrong := documents.memo[key] & waiting).any():
            return
        place = int(wrong.argmax())
        problem, value = self._matcher(documents.store).objection(
            *documents.row_in_block(rule.field, place)
        )
        remedy = "Mend the row."
        if value is not None:
            setting = f"`drop: {{{rule.field}: [{value!r:.60}]}}`"
            remedy = f"Mend the row, or leave such rows out with {setting} on the mixture."
        raise DataError(f"{documents.where(place)}: {problem}. {remedy}")

    def rejects(self, documents: Candidates) -> Flags:
        """Try each distinct condition once, however many buckets have it."""
        rule = self.value
        if rule.test not in documents.memo:
            documents.memo[rule.test] = self._matching(documents)
            if documents.memo[rule.test].any():
                documents.notes.add(rule.test)
        matching: Flags = documents.memo[rule.test]
        return matching if rule.verb == "drop" else ~matching

    def _matching(self, documents: Candidates) -> Flags:
        rule = self.value
        if self.traced:
            return self.traced.holds(documents)
        if self.least_rank is None:
            return documents.judged(rule.field, self._matcher(documents.store).matches)
        if ("ranks", rule.field) not in documents.memo:
            documents.memo["ranks", rule.field] = ranked(documents, rule.field)
        is_among_best = reaches(documents, documents.memo["ranks", rule.field], self.least_rank)
        if rule.condition == Bounds(top=rule.top):
            return is_among_best
        return is_among_best & documents.judged(rule.field, self._matcher(documents.store).matches)

    @classmethod
    def warnings(
        cls, filters: Sequence[Self], notes: Collection[str], mixture: Mixture
    ) -> list[str]:
        warnings = [
            f"The list of documents names {some(strays)}, which this mixture does not read, so "
            "those entries drop nothing. Check their `source` and `file`."
            for strays in {one.value.test: [*one.strays] for one in filters}.values()
            if strays
        ]
        if idle := [f"`{one.reason}`" for one in filters if one.value.test not in notes]:
            warnings.append(
                f"No document matches {some(idle)}. Values are compared exactly; `tokassets plan` "
                "shows those that each field has."
            )
        return warnings


@lru_cache(8)
def _stored_list(store: Store, name: str, match: Match) -> "ValueList":
    """Read a list from a scratch file, once for all of a worker's tasks."""
    from tokassets.sources.values import ValueList

    return ValueList.from_bytes(store.read(name), match)

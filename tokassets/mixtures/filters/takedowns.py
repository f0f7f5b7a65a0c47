"""What a list in a mixture's `drop` names goes with its exact copies, wherever they are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from tokassets.mixtures.candidates import Flags, PoolReader
from tokassets.mixtures.filters.base import Ban, FilterInputs, GroupFilter, SortedGroup
from tokassets.mixtures.filters.conditions import ConditionFilter
from tokassets.mixtures.match_keys import are_among
from tokassets.mixtures.settings import Mixture
from tokassets.mixtures.text_lists import RejectedTexts, copy_keys


@dataclass(frozen=True)
class CopiesOfListed(GroupFilter):
    setting = "drop"
    compares_pool = False  # it does, but for too few documents to widen a plan's range
    value: Sequence[ConditionFilter]

    @classmethod
    def of(cls, mixture: Mixture) -> list[Self]:
        lists = []
        for one in ConditionFilter.of(mixture):
            rule = one.value
            if rule.files and rule.verb == "drop" and rule.bucket is None:
                lists.append(one.with_parts([*rule.files.values()]))
        return [cls(lists)] if lists else []

    @property
    def reason(self) -> str:
        return "copy_of_listed"

    def resolved(self, inputs: FilterInputs) -> Self:
        return replace(self, value=[one.resolved(inputs) for one in self.value])

    def identity(self) -> Any:
        return None

    @classmethod
    def prepared(cls, filters: Sequence[Self], reader: PoolReader) -> list[Self]:
        texts = (
            RejectedTexts(ConditionFilter.prepared(one.value, reader), judges_former=True)
            for one in filters
        )
        return [cls((), {"listed": listed}) for listed in texts]

    def bans(self, is_shared: bool) -> list[Ban]:
        return [Ban(listed) for listed in self.others.values()]

    def rejects(self, group: SortedGroup) -> Flags:
        return are_among(copy_keys(group.documents), group.others["listed"])

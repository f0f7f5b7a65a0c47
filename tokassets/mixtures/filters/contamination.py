"""`decontaminate`. The asset `overlaps/MIXTURE` finds the documents, and this leaves them out."""

from dataclasses import dataclass, replace
from typing import Any, Self

from tokassets.base.settings import SettingError
from tokassets.decontamination.manifest import Checked
from tokassets.decontamination.scores import ContaminatedRows
from tokassets.decontamination.stage import OverlapsStage
from tokassets.mixtures.candidates import Candidates, Flags
from tokassets.mixtures.chain import LinkedMixture
from tokassets.mixtures.filters.base import Ban, DocumentFilter, FilterInputs
from tokassets.mixtures.text_lists import RejectedTexts
from tokassets.recipe.stage import AnyStage, SourceUse


@dataclass(frozen=True)
class Contaminated(DocumentFilter):
    setting = "decontaminate"

    checked: Checked | None = None

    @property
    def reason(self) -> str:
        return "contaminated"

    @property
    def source_uses(self) -> list[SourceUse]:
        return [SourceUse(name, "whole", is_tokenized=False) for name in self.value.against]

    def _overlaps(self, mixture: LinkedMixture[Any]) -> OverlapsStage:
        for name in set(self.value.against) & set(mixture.settings.source_names):
            stated = mixture.stated.decontaminate
            remedy = f"to train on it, write `lift: [decontaminate.{name}]`"
            if stated and name in stated.against:
                remedy = "remove one"
            raise SettingError(f"{name!r} is also one of its sources; {remedy}", self.setting)
        return OverlapsStage(mixture, self.value, map(mixture.shards_of, mixture.pooled_sources))

    def stages(self, mixture: LinkedMixture[Any]) -> list[AnyStage]:
        overlaps = self._overlaps(mixture)
        return [*overlaps.benchmarks.values(), overlaps]

    def resolved(self, inputs: FilterInputs) -> Self:
        overlaps, label = (
            inputs.context.manifest(self._overlaps(inputs.mixture)),
            ContaminatedRows().label,
        )
        for key, links in overlaps.links().items():
            if label in links:
                inputs.annotations.setdefault(key, {})[label] = links[label]
        return replace(self, checked=overlaps.checked)

    def identity(self) -> Any:
        return self.checked and self.checked.overlaps

    @property
    def recorded(self) -> dict[str, Any]:
        return {"decontaminated": self.checked.plain()} if self.checked else {}

    def bans(self, is_shared: bool) -> list[Ban]:
        return [] if is_shared else [Ban(RejectedTexts([self]))]

    def can_judge(self, documents: Candidates) -> bool:
        return ContaminatedRows().label in documents.annotations

    def rejects(self, documents: Candidates) -> Flags:
        return documents.are_listed(ContaminatedRows())

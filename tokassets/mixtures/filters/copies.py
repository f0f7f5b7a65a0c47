"""The filters that compare texts: `exclude`, `dedup`, and copies of a borrowed validation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from tokassets.base.arrays import repeats_previous
from tokassets.base.findings import Findings
from tokassets.base.settings import SettingError, no_such
from tokassets.mixtures.candidates import Flags
from tokassets.mixtures.chain import LinkedMixture
from tokassets.mixtures.filters.base import Ban, FilterInputs, GroupFilter, SortedGroup
from tokassets.mixtures.match_keys import are_among, match_keys
from tokassets.mixtures.noticed import Noticed
from tokassets.mixtures.settings import VALIDATION, Mixture
from tokassets.mixtures.text_lists import BorrowedTexts, SourceTexts, SplitTexts, TextList
from tokassets.reading.dataset import validation_splits
from tokassets.recipe.stage import AnyStage, SourceUse, View
from tokassets.shards.stage import ShardsStage
from tokassets.sources.stage import SourceStage

_MET = "exclude met "  # begins the note of an entry that left something out


@dataclass(frozen=True)
class Excluded(GroupFilter):
    """The filter `exclude`. Its value lists sources, and splits such as `other/validation`."""

    setting = "exclude"
    compares_pool = False

    @property
    def reason(self) -> str:
        return "excluded"

    @property
    def source_uses(self) -> list[SourceUse]:
        return [SourceUse(e, "whole", is_tokenized=True) for e in self.value if "/" not in e]

    def stages(self, mixture: LinkedMixture[Any]) -> list[AnyStage]:
        return [_stage_of(mixture, entry, place) for place, entry in enumerate(self.value)]

    def compared_shards(self, mixture: LinkedMixture[Any]) -> list[tuple[ShardsStage, View]]:
        shards: list[tuple[ShardsStage, View]] = []
        for place, entry in enumerate(self.value):
            if isinstance(stage := _stage_of(mixture, entry, place), ShardsStage):
                shards.append((stage, "whole"))
            else:
                shards += [(stage.shards_of(source), "training") for source in stage.sources]
        return shards

    def resolved(self, inputs: FilterInputs) -> Self:
        others: dict[str, TextList] = {}
        for place, entry in enumerate(self.value):
            if isinstance(stage := _stage_of(inputs.mixture, entry, place), ShardsStage):
                others[entry] = SourceTexts(stage.entries(inputs.context, "whole"))
                continue
            manifest, split = inputs.context.manifest(stage), entry.partition("/")[2]
            splits = [
                name
                for name in manifest.details.splits
                if name == split or (split == VALIDATION and name.startswith(split))
            ]
            others[entry] = SplitTexts(manifest, splits)
        return replace(self, others=others)

    def bans(self, is_shared: bool) -> list[Ban]:
        return [Ban(texts) for texts in self.others.values() if isinstance(texts, SourceTexts)]

    def rejects(self, group: SortedGroup) -> Flags:
        keys, is_excluded = match_keys(group.documents), np.zeros(len(group.documents), np.bool_)
        for entry, others in group.others.items():
            if (shared := are_among(keys, others)).any():
                group.notes.add(_MET + entry)
                is_excluded |= shared
        return is_excluded

    @classmethod
    def findings(cls, filters: Sequence[Self], notes: Noticed, mixture: Mixture) -> Findings:
        idle = [entry for one in filters for entry in one.value if _MET + entry not in notes]
        return Findings([f"0 documents have a whole {mixture.match} of {entry}." for entry in idle])


def _stage_of(
    mixture: LinkedMixture[Any], entry: str, place: int
) -> ShardsStage | LinkedMixture[Any]:
    """Return the stage that has the texts of one entry of `exclude`."""
    sources, mixtures = mixture.project.entries(SourceStage), mixture.project.entries(type(mixture))
    name, _, split = entry.partition("/")
    splits = mixtures[name].split_names if split and name in mixtures else []
    known = [*sources, *(f"{m}/{split}" for m in mixtures for split in ("train", VALIDATION))]
    if entry not in known and split not in splits:
        known += [f"{name}/{other}" for other in splits]
        raise SettingError(no_such("source or split", entry, known), "exclude", place)
    if entry in mixture.settings.source_names:
        is_own = entry in (mixture.stated.exclude or ())
        remedy = "remove one" if is_own else f"to train on it, write `lift: [exclude.{entry}]`"
        raise SettingError(f"{entry!r} is also one of its sources; {remedy}", "exclude", place)
    if split == VALIDATION and len(splits) == 1:
        raise SettingError(f"{entry!r} is empty; give that mixture a `holdout`", "exclude", place)
    return mixtures[name] if split else mixture.shards_of(sources[name])


@dataclass(frozen=True)
class Duplicates(GroupFilter):
    """Keeps the first copy of each text."""

    setting = "dedup"
    is_inherited = True

    @property
    def reason(self) -> str:
        return "duplicate"

    def identity(self) -> Any:
        return [True, {}]  # whatever else `dedup` says is `NearCopies`' own

    def rejects(self, group: SortedGroup) -> Flags:
        return repeats_previous(*match_keys(group.documents))


@dataclass(frozen=True)
class CopiesOfBorrowed(GroupFilter):
    """Keeps the texts of a shared or inherited validation out of the pool."""

    setting = "holdout"  # or `after`
    compares_pool = False

    @classmethod
    def of(cls, mixture: Mixture) -> list[Self]:
        return [cls(True)] if mixture.after or isinstance(mixture.holdout, str) else []

    @property
    def reason(self) -> str:
        return "copy_of_holdout"

    def stages(self, mixture: LinkedMixture[Any]) -> Sequence[AnyStage]:
        return [mixture.continuation] if mixture.continuation else mixture.lenders[:1]

    def compared_shards(self, mixture: LinkedMixture[Any]) -> list[tuple[ShardsStage, View]]:
        return [(mixture.shards_of(source), "training") for source in mixture.sources]

    def resolved(self, inputs: FilterInputs) -> Self:
        others: dict[str, TextList] = {VALIDATION: BorrowedTexts(inputs.borrowed)}
        for mixture in inputs.borrowed.blended:
            splits = validation_splits(mixture.details.splits)
            others[mixture.fingerprint] = SplitTexts(mixture, splits)
        return replace(self, others=others)

    def rejects(self, group: SortedGroup) -> Flags:
        keys = match_keys(group.documents)
        is_copy: Flags = np.logical_or.reduce(
            [are_among(keys, one) for one in group.others.values()]
        )
        return is_copy

"""What a list in a mixture's `drop` names goes with its exact copies, wherever they are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from tokassets.base.arrays import Records
from tokassets.mixtures.candidates import Flags, Frames, PoolReader, ShardSlice, shard_tasks
from tokassets.mixtures.filters.base import FilterInputs, GroupFilter, SortedGroup
from tokassets.mixtures.filters.conditions import ConditionFilter
from tokassets.mixtures.match_keys import MatchKeys, are_among, with_match_keys
from tokassets.mixtures.settings import Mixture
from tokassets.mixtures.text_lists import KeysTask, TextList, prompts_of
from tokassets.reading.spans import DOCUMENT, joined


@dataclass(frozen=True)
class _ListedTexts(TextList):
    """The documents of the pool that some conditions match."""

    conditions: Sequence[ConditionFilter]  # prepared

    @property
    def documents(self) -> int:
        return 0  # unknown, and few beside the pool

    @property
    def content(self) -> Any:
        return None  # the conditions are in the fingerprint already

    def tasks(self, reader: PoolReader, by_prompt: bool) -> list[KeysTask]:
        chunks = shard_tasks(reader.shards, reader.annotations, reader.chunk)
        return [partial(self._keys, reader.frames, by_prompt, parts) for parts in chunks]

    def _keys(self, frames: Frames, by_prompt: bool, parts: list[ShardSlice]) -> MatchKeys:
        listed = []
        for opened in map(frames.open, parts):
            candidates = opened.candidates()
            is_listed = np.logical_or.reduce([one.matching(candidates) for one in self.conditions])
            if is_listed.any():
                listed.append(opened.documents().compress(is_listed))
        prompts = prompts_of(parts) if by_prompt else None
        return _keys_of(with_match_keys(frames.store, joined(listed, DOCUMENT), prompts))


def _keys_of(documents: Records) -> MatchKeys:
    """Return keys that are equal only for equal texts, and in the range of their match keys."""
    return documents["match_high"], documents["hash_low"]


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
                only_files = replace(rule, condition=[*rule.files.values()])
                lists.append(replace(one, value=only_files))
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
        texts = (_ListedTexts(ConditionFilter.prepared(one.value, reader)) for one in filters)
        return [cls((), {"listed": listed}) for listed in texts]

    def rejects(self, group: SortedGroup) -> Flags:
        return are_among(_keys_of(group.documents), group.others["listed"])

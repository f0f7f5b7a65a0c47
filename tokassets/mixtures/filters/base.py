"""What a filter is. It leaves documents out of a mixture, and the ledger counts them by its reason.

A `DocumentFilter` judges each document alone. A `GroupFilter` sees all copies of a text at once.
Either is a frozen dataclass, which passes through these steps:

1. `of` makes it from the settings. `stages` and `annotations` then say what it needs.
2. `resolved` gives it the builds of those stages, and `identity` enters the fingerprint.
3. `prepared` may make a pass over the pool. The result is pickled for the workers.
4. `rejects` runs there. In `plan` all of this happens too, on a sample.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_jsonable_python

from tokassets.base.arrays import Records
from tokassets.base.findings import Findings
from tokassets.compute.shuffle import Group
from tokassets.mixtures.borrowing import Borrowed
from tokassets.mixtures.candidates import Candidates, Flags, PoolReader
from tokassets.mixtures.chain import LinkedMixture
from tokassets.mixtures.examples import EdgeExample
from tokassets.mixtures.match_keys import MatchKeys
from tokassets.mixtures.noticed import Noticed
from tokassets.mixtures.settings import FILTER_SETTINGS, Mixture
from tokassets.mixtures.text_lists import TextList
from tokassets.recipe.stage import AnyStage, Context, SourceUse, View
from tokassets.shards.annotations import ShardAnnotation, ShardKey
from tokassets.shards.stage import ShardsStage
from tokassets.sources.lists import NamedFile
from tokassets.store.annotations import AnnotationLink

FILTERS: list[type["Filter"]] = []


def list_filter(kind: type["Filter"]) -> None:
    """Make mixtures apply a kind of filter, and take its setting if it declares one."""
    if kind.declaration:
        if (default := kind.declaration[1].default) is not None and default is not False:
            # A setting at its default is in no fingerprint, so there it must do nothing.
            raise TypeError(f"The default of `{kind.setting}` must be None or False: no filter.")
        FILTER_SETTINGS[kind.setting] = kind.declaration
    FILTERS.append(kind)


def filters_of(mixture: Mixture) -> list["Filter"]:
    """Return the filters that a mixture's own settings ask for."""
    return [one for kind in FILTERS for one in kind.of(mixture)]


@dataclass(frozen=True)
class FilterInputs:
    """What `resolved` may read."""

    mixture: LinkedMixture[Any]
    context: Context
    files: Mapping[str, NamedFile]  # the lists that the mixture names, by their rules
    borrowed: Borrowed
    # A filter adds here the annotations of another stage that its `rejects` reads.
    annotations: dict[ShardKey, dict[str, AnnotationLink]]


class Ban(NamedTuple):
    texts: TextList
    is_certain: bool = True  # else the texts stay, and the user is asked


@dataclass(frozen=True)
class Filter(ABC):
    setting: ClassVar[str]  # the key of a mixture that asks for it
    # That setting's type and `Field`, unless `Mixture` itself declares it. Its default means off.
    declaration: ClassVar[tuple[Any, Any] | None] = None
    version: ClassVar[int] = 1  # raise it when the same inputs could give other verdicts
    # Later stages have its setting too, unless they give their own or `lift` it.
    is_inherited: ClassVar[bool] = False

    value: Any  # of its setting

    @classmethod
    def of(cls, mixture: Mixture) -> Sequence["Filter"]:
        """Return the filters of this kind that the settings ask for."""
        value = mixture.setting(cls.setting)
        return [] if value is None or value is False else [cls(value)]

    @property
    def reason(self) -> str:
        """The filter's line in the ledger."""
        return self.setting

    @property
    def asked_by(self) -> str:
        """The setting to change where it leaves out too much."""
        return self.setting

    @property
    def annotations(self) -> Sequence[ShardAnnotation]:
        """What it reads beside the shards that it judges. The asset `fields/MIXTURE` makes them."""
        return ()

    @property
    def reads_text_hashes(self) -> bool:
        """Whether it needs the hashes of texts, for which imported tokens must be decoded."""
        return False

    @property
    def source_uses(self) -> Sequence[SourceUse]:
        """What it needs of sources that the mixture does not train on."""
        return ()

    def stages(self, mixture: LinkedMixture[Any]) -> Sequence[AnyStage]:
        """Return the other stages that it needs. Raise `SettingError` where one does not fit."""
        return ()

    def resolved(self, inputs: FilterInputs) -> Self:
        """Return it with what it takes from the builds of its `stages`."""
        return self

    def identity(self) -> Any:
        """Return its part of the fingerprint, beyond its annotations and the mixture's shards."""
        return to_jsonable_python(self.value)

    def bans(self, is_shared: bool) -> list["Ban"]:
        """Return the texts that must leave a validation which the mixture did not choose itself.

        That `is_shared` with a mixture that it is compared with, or else from an earlier stage.
        """
        return []

    @property
    def recorded(self) -> dict[str, Any]:
        """What it adds to the settings in the manifests of the mixture and of its exports."""
        return {}

    @classmethod
    def prepared(cls, filters: Sequence[Self], reader: PoolReader) -> Sequence[Self]:
        """Return a mixture's filters of this kind as the workers get them, in the same order."""
        return filters

    @classmethod
    def findings(cls, filters: Sequence[Self], notes: Noticed, mixture: Mixture) -> Findings:
        """Return what is doubtful about them, given all that `rejects` noted."""
        return Findings()


@dataclass(frozen=True)
class DocumentFilter(Filter):
    bucket: str | None = None  # whose documents it judges; None for all of the mixture's

    @property
    def thresholds(self) -> dict[str, float]:
        """The bounds that `prepared` found, by their names."""
        return {}

    def edges(self, notes: Noticed) -> dict[str, list[EdgeExample]]:
        """Return, by name, the documents that `rejects` noted on both sides of its bounds."""
        return {}

    @abstractmethod
    def rejects(self, documents: Candidates) -> Flags:
        """Say which of the documents are left out."""

    def check(self, documents: Candidates, waiting: Flags) -> None:
        """Raise `DataError` if a document is `waiting` for a verdict, and cannot be judged."""


@dataclass
class SortedGroup:
    """All of the pool's documents whose match keys lie in one range."""

    documents: Records  # by match key, then by bucket, and then as the mixture lists its shards
    others: Mapping[str, MatchKeys]  # of the filter's own lists, in the same range
    notes: Noticed


@dataclass(frozen=True)
class GroupFilter(Filter):
    # Whether a document's fate depends on the rest of the pool, so that no sample can tell it.
    compares_pool: ClassVar[bool] = True

    others: Mapping[str, TextList] = field(default_factory=dict)  # that `resolved` gives it

    @property
    def reads_text_hashes(self) -> bool:
        return True

    def identity(self) -> Any:
        return [super().identity(), {name: texts.content for name, texts in self.others.items()}]

    def compared_shards(self, mixture: LinkedMixture[Any]) -> list[tuple[ShardsStage, View]]:
        """Return the shards that its `others` are from. `match: prompt` needs their prompts."""
        return []

    @abstractmethod
    def rejects(self, group: SortedGroup) -> Flags:
        """Say which of the documents are left out, of those that earlier filters have left."""


@dataclass(frozen=True)
class Sifted:
    """What the other filters have left of a pool, in ascending ranges of the hashes of texts."""

    reader: PoolReader
    documents: list[Group]
    declared: NDArray[Any]  # by a document's `bucket`, the place of the one that the recipe names


@dataclass(frozen=True)
class ClusterFilter(GroupFilter):
    """A filter of groups that compares different texts, once all other filters have judged."""

    left_out: Records | None = field(default=None, compare=False)  # as `informed` records them

    @property
    def has_preference(self) -> bool:
        return False

    def preference(self, documents: Candidates) -> NDArray[np.float64]:
        """Return a number for each document. Of copies, exact ones too, the highest stays."""
        return np.zeros(len(documents))

    def for_workers(self) -> Self:
        """Return it without what only `informed` needs."""
        return self

    @abstractmethod
    def informed(self, sifted: Sifted) -> Self:
        """Return it with the texts that must go among its `others`. It runs in the driver."""

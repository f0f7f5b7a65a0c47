"""What all the tasks that build one mixture share, and what a task leaves for the next."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from tokassets.base.arrays import Integers, Records
from tokassets.mixtures.candidates import Frames
from tokassets.mixtures.filters.base import ClusterFilter
from tokassets.mixtures.left_out import LEAST_RECORDED_A_TASK, MOST_RECORDED, MixingLedger
from tokassets.mixtures.manifest import sizes_in, sums_by
from tokassets.mixtures.match_keys import BY_PROMPT, BY_TEXT, WITH_PREFERENCE
from tokassets.mixtures.noticed import Noticed
from tokassets.mixtures.routing import Router
from tokassets.mixtures.settings import Mixture
from tokassets.mixtures.targets import Demand
from tokassets.store.files import Store
from tokassets.store.scratch import GroupedFile, write_grouped


@dataclass
class Screened:
    """The documents that one task has passed, and its account of the others."""

    file: GroupedFile  # by bucket
    sizes: Integers  # by bucket, in the mixture's unit
    longest: int
    ledger: MixingLedger
    notes: Noticed = field(default_factory=Noticed)
    # Texts that earlier stages read are in these, by round, and not in `file`.
    begun: dict[int, GroupedFile] = field(default_factory=dict)
    begun_sizes: Integers | None = None  # by bucket: their supply, then what each pass lacks of it


@dataclass(frozen=True)
class MixJob:
    frames: Frames
    scratch: str
    router: Router
    chunk: int  # documents that one task holds in memory; it changes no order
    pooled: Mapping[str, int]  # documents by source
    inherited: Collection[str] = ()  # the splits that it need not choose
    by_prompt: bool = False  # documents are compared by their prompts, and not by their texts
    preferring: ClusterFilter | None = None  # the filter that says which of some copies is best

    @property
    def store(self) -> Store:
        return self.frames.store

    @property
    def mixture(self) -> Mixture:
        return self.router.mixture

    @property
    def buckets(self) -> int:
        return len(self.router.leaves)

    @property
    def demand(self) -> Demand:
        return Demand(self.mixture, self.router.leaves)

    @property
    def compared(self) -> np.dtype[np.void]:
        """The type of documents while they have their match keys."""
        if self.by_prompt:
            return BY_PROMPT
        return WITH_PREFERENCE if self.preferring else BY_TEXT

    def ledger(self) -> MixingLedger:
        """Return an empty ledger for one task."""
        share = MOST_RECORDED // self.chunks_for(sum(self.pooled.values()))
        return MixingLedger(most=max(LEAST_RECORDED_A_TASK, share))

    def chunks_for(self, documents: int) -> int:
        return max(1, -(-documents // self.chunk))

    def sizes(self, documents: Records) -> Integers:
        return sizes_in(self.mixture.unit, documents)

    def leave(self, name: str, documents: Records, ledger: MixingLedger) -> Screened:
        """Write `documents` to a scratch file, grouped by bucket."""
        file = write_grouped(self.store, f"{self.scratch}/{name}", documents, documents["bucket"])
        sizes = sums_by(documents["bucket"], self.sizes(documents), self.buckets)
        return Screened(file, sizes, int(documents["length"].max(initial=0)), ledger)

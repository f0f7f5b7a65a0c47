"""A sweep's manifest."""

from dataclasses import dataclass, field

from tokassets.store.files import Store
from tokassets.store.manifest import Manifest
from tokassets.sweeps.evidence import SweepEvidence


@dataclass(frozen=True)
class SweepDetails:
    candidates: str  # the folder of their manifest
    buckets: list[str]
    caps: list[float]
    runs: list[str]  # each candidate's `run`
    trials: list[str] = field(default_factory=list)  # the folders of the runs trained here
    file: str | None = None  # the digest of the table of metrics
    left_out: list[str] = field(default_factory=list)  # sentences, of the runs that were not fitted
    evidence: SweepEvidence | None = None


@dataclass(kw_only=True)
class SweepManifest(Manifest):
    KIND = "sweeps"

    details: SweepDetails

    def lineage(self) -> list[str]:
        return [self.details.candidates, *self.details.trials]

    def read_through(self) -> list[str]:
        return self.lineage()

    @classmethod
    def unfinished_files(cls, store: Store, folder: str, names: list[str]) -> list[str]:
        return [name for name in names if name.endswith(".csv")]

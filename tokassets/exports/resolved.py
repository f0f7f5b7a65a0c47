"""An export's settings as they were built: what decides its data files, and its provenance."""

import re
from typing import Any

from pydantic import Field

from tokassets.base.settings import as_list
from tokassets.mixtures.manifest import ResolvedMixture
from tokassets.packings.settings import ResolvedPacking
from tokassets.sources.conditions import digested
from tokassets.sources.pieces import digest
from tokassets.store.manifest import Record, fingerprint


class TokenizerCredit(Record):
    name: str
    hub: str | None
    revision: str | None
    content: str
    max_id: int


class SourceCredit(Record):
    hub: str | None
    revision: str | None
    config: str | None
    split: str | None
    creator: Any
    description: Any
    license: Any  # text, or a list of texts
    url: Any
    content: str  # a fingerprint of its pieces
    reading: dict[str, Any]
    tokens: int
    share: float
    trained_share: float | None = None  # where the mixture counts trained tokens
    has_croissant: bool

    @property
    def licenses(self) -> list[str]:
        return [str(name) for name in as_list(self.license or [])]


class EarlierStage(Record):
    name: str  # as `after` named its build
    build: str  # that build's folder
    sources: dict[str, int]  # the tokens that were read


class ResolvedExport(Record):
    name: str
    format: str
    dtype: str
    partitions: int
    epochs: int
    options: dict[str, Any] = Field({})  # its other settings that are not at their default
    eos: int | None = None  # the tokenizer's, if the format's trainer acts on it
    # The rest is provenance, which decides no data file.
    tokenizer: TokenizerCredit
    mixture: ResolvedMixture
    packing: ResolvedPacking | None
    sources: dict[str, SourceCredit]
    earlier_stages: list[EarlierStage] = Field([])  # of its run, the first first

    def data_fingerprint(self, origin: str) -> str:
        """Return the fingerprint of the data files, given the folder of their index."""
        provenance = ("tokenizer", "mixture", "packing", "sources", "earlier_stages")
        decides = {key: value for key, value in self.plain().items() if key not in provenance}
        return fingerprint("export data", origin=origin, settings=decides)

    @property
    def layout(self) -> str | None:
        return self.options.get("layout")

    @property
    def has_labels(self) -> bool:
        return self.mixture.has_chats or bool(self.packing and self.packing.pad_multiple > 1)

    @property
    def block_tokens(self) -> int | None:
        """The length of every row, if they all have one."""
        return self.packing.seq_len if self.packing and self.packing.method != "whole" else None

    @property
    def summary(self) -> str:
        rows = f"Preference pairs in the layout {self.layout}" if self.layout else "Documents"
        if self.packing:
            rows = f"Blocks of {self.packing.seq_len:,} tokens ({self.packing.method})"
        return f"{rows}, tokenized with {self.tokenizer.name} by tokassets."


def with_digests(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a mixture's or a source's settings with no value or path of any condition.

    Those may name who was taken down, and an export is made to be passed on.
    """
    cleared = dict(settings)
    for verb in settings.keys() & {"keep", "drop"}:
        cleared[verb] = {field: digested(rule) for field, rule in settings[verb].items()}
    for key in settings.keys() & {"buckets", "declared"}:
        cleared[key] = [*map(with_digests, settings[key])]
    if isinstance(weights := settings.get("weights"), dict) and "file" not in weights:
        cleared["weights"] = {
            label if float(weight) or re.fullmatch("[0-9a-f]{32}", label) else digest(label): weight
            for label, weight in weights.items()
        }
    return cleared

"""What an export holds: where its rows are cut into files, their provenance, and their rules."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from pydantic import Field

from tokassets.core.manifest import Amount, Record, fingerprint
from tokassets.core.pool import Pool
from tokassets.core.settings import as_list
from tokassets.mixtures.manifest import ResolvedMixture
from tokassets.packings.manifest import ResolvedPacking
from tokassets.rows.spans import starts_of
from tokassets.rows.stream import IGNORED_LABEL, Columns, IndexAddress, Stream

_FEW_CUTS = 16


@dataclass(frozen=True)
class Part:
    """The rows of one data file."""

    split: str
    epoch: int
    number: int
    count: int  # files of its split and epoch
    partition: int
    start: int
    stop: int
    tokens: int
    files: tuple[str, ...] = ()  # as its format names them

    @property
    def label(self) -> str:
        return f"{self.split}_epoch_{self.epoch + 1}" if self.epoch else self.split

    @property
    def stem(self) -> str:
        return f"{self.label}_{self.number:05}"

    @property
    def amount(self) -> Amount:
        return Amount(self.stop - self.start, self.tokens)


def cut(
    index: IndexAddress,
    split: str,
    epoch: int,
    partitions: int,
    bounds: tuple[int, int],
    pool: Pool,
) -> list[Part]:
    """A file a partition: more where one would be above `bounds` in tokens, fewer where below."""
    fewest, most = bounds
    stream = index.stream(split, epoch)
    each = -(-stream.tokens // (partitions * most))
    edges = _edges(index, stream, partitions * each, pool)
    kept = [(0, *edges[0])]
    for place, (row, token) in enumerate(edges[1:-1], 1):
        if token - kept[-1][2] >= fewest and stream.tokens - token >= fewest:
            kept.append((place // each, row, token))
    kept.append((partitions, *edges[-1]))
    return [
        Part(stream.split, epoch, number, len(kept) - 1, partition, start, stop, end - begin)
        for number, ((partition, start, begin), (_, stop, end)) in enumerate(pairwise(kept))
    ]


def _edges(index: IndexAddress, stream: Stream, count: int, pool: Pool) -> list[tuple[int, int]]:
    """Each cut of a large mixture reads another file of its index, so the workers find them."""
    if stream.is_packed or count <= _FEW_CUTS:
        return stream.slices(count)
    find = partial(_boundary, index, stream.split)
    return pool.map(find, [stream.tokens * place // count for place in range(count + 1)])


def _boundary(index: IndexAddress, split: str, token: int) -> tuple[int, int]:
    return index.stream(split).boundary(token)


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
    has_croissant: bool

    @property
    def licenses(self) -> list[str]:
        return [str(name) for name in as_list(self.license or [])]


class ResolvedExport(Record):
    name: str
    format: str
    dtype: str
    partitions: int
    epochs: int
    options: dict[str, Any] = Field({})  # its other settings that are not at their default
    # The rest is provenance, which decides no data file.
    tokenizer: TokenizerCredit
    mixture: ResolvedMixture
    packing: ResolvedPacking | None
    sources: dict[str, SourceCredit]

    def data_fingerprint(self, origin: str) -> str:
        """Of the data files, given the folder of the index that they are written from."""
        provenance = ("tokenizer", "mixture", "packing", "sources")
        decides = {key: value for key, value in self.plain().items() if key not in provenance}
        return fingerprint("export data", origin=origin, settings=decides)

    @property
    def summary(self) -> str:
        rows = "Documents"
        if self.packing:
            rows = f"Blocks of {self.packing.seq_len:,} tokens ({self.packing.method})"
        return f"{rows}, tokenized with {self.tokenizer.name} by tokassets."


def wrong_rows(settings: ResolvedExport, window: Columns) -> dict[str, Any]:
    """For each rule of a row, which rows break it."""
    if "input_ids" not in window or len({len(column.bounds) for column in window.values()}) > 1:
        raise ValueError("its columns are not those of an export")
    ids, bounds = window["input_ids"].values, window["input_ids"].bounds
    mixture, packing, lengths = settings.mixture, settings.packing, np.diff(bounds)
    if not lengths.all():
        return {"is empty": lengths == 0}
    is_foreign = (ids < 0) | (ids > settings.tokenizer.max_id)
    wrong = {"has an id out of range": np.logical_or.reduceat(is_foreign, bounds[:-1])}
    begin, end = (None, None) if mixture.has_chats else (mixture.begin, mixture.end)
    if packing is not None:
        is_short = (lengths < packing.seq_len) & (packing.method != "whole")
        wrong["is not of the block's length"] = is_short | (lengths > packing.seq_len)
        is_own = packing.method == "single" and begin is not None
        begin, end = begin if is_own else packing.begin_block, None
    if begin is not None:
        wrong["is missing its begin marker"] = ids[bounds[:-1]] != begin
    if end is not None:
        wrong["is missing its end marker"] = ids[bounds[1:] - 1] != end
    if labels := window.get("labels"):
        if not np.array_equal(labels.bounds, bounds):
            return wrong | {"has labels of another length": np.diff(labels.bounds) != lengths}
        differs = (labels.values != ids) & (labels.values != IGNORED_LABEL)
        wrong["has a label that is not its id"] = np.logical_or.reduceat(differs, bounds[:-1])
    if sequences := window.get("seq_lengths"):
        sums = np.diff(starts_of(sequences.values)[sequences.bounds])
        wrong["has seq_lengths that do not sum to its length"] = sums != lengths
    return wrong

"""A mixture's manifest, and its documents as a stream in any epoch."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from tokassets.base.arrays import Integers, Records, starts_of
from tokassets.base.randomness import derive_seed, random_keys
from tokassets.base.settings import as_list
from tokassets.compute.disk_arrays import DiskArray, ListedArray, chunks, numbers_in, sorted_by
from tokassets.decontamination.manifest import Checked
from tokassets.mixtures.examples import EdgeExample
from tokassets.mixtures.left_out import LEFT_OUT, LEFT_OUT_FILE
from tokassets.mixtures.settings import VALIDATION, Unit
from tokassets.mixtures.usage import StageRead
from tokassets.reading.gather import Framing
from tokassets.reading.spans import DOCUMENT, SPAN, WINDOW_ROWS, Rows, as_spans, sums_before
from tokassets.reading.stream import SHARD_TABLE, IndexManifest, ShardEntry, ShardTable, Stream
from tokassets.store.files import Store
from tokassets.store.manifest import Amount, Record, fingerprint, read_listed
from tokassets.store.shard_file import ShardLink

LISTS = "lists"  # the folder of the store with a copy of each list that a mixture hands on


@dataclass(frozen=True)
class HandedOn:
    """A setting, or a part of one, that later stages inherit."""

    name: str  # as `lift` takes it, such as `drop.url`
    setting: str
    value: Any  # as JSON. In a manifest, each list is the name of its copy
    # By copy, where the recipe had that list. No fingerprint covers it.
    paths: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def copies(self) -> list[str]:
        conditions = self.value.values() if self.setting in ("keep", "drop") else ()
        parts = (part for condition in conditions for part in as_list(condition))
        return [part["file"] for part in parts if isinstance(part, dict) and "file" in part]


class BucketShare(Record):
    name: str
    share: str  # a fraction
    sources: list[str]
    passes: int


class ResolvedMixture(Record):
    """The settings that decide the order, with markers as ids and weights as shares."""

    unit: Unit
    align: int
    shuffle: bool
    seed: int
    dtype: str
    begin: int | None
    end: int | None
    has_chats: bool  # some documents have masks, and no markers
    has_pairs: bool = False
    buckets: list[BucketShare]  # as they were built: one for each value of a `by`
    has_remainders: bool = False  # some documents are slices of longer ones, with no begin marker
    declared: list[dict[str, Any]] = Field([])  # as they were written, where that differs
    other_buckets: list[str] = Field([])  # that only a borrowed split has
    decontaminated: Checked | None = None
    copies: str | None = None  # the folder of the clusters that `dedup` went by

    @property
    def framing(self) -> Framing:
        return Framing(self.dtype, self.begin, self.end, self.has_chats, self.has_pairs)


@dataclass(frozen=True)
class Sizes:
    documents: int
    tokens: int
    trained_tokens: int

    def counted_in(self, unit: Unit) -> int:
        return int(getattr(self, unit))


@dataclass(frozen=True)
class DocumentsFile(Sizes):
    name: str


@dataclass(frozen=True)
class BucketResult(Sizes):
    """What one bucket gave. Its figures, but for the counts, are in the mixture's unit."""

    target: int
    miss: int
    first_pass: int


@dataclass(frozen=True)
class MixtureSplit(Sizes):
    files: list[DocumentsFile]
    buckets: dict[str, BucketResult]
    source_tokens: dict[str, int]
    curve: list[list[int]]  # at points along the stream, each bucket's size so far
    lengths: list[list[int]]  # a histogram: the least length of a bin, and its documents


@dataclass(frozen=True)
class MixtureDetails:
    supply: dict[str, int]
    longest: int
    splits: dict[str, MixtureSplit]
    borrowed: list[str] = field(default_factory=list)  # the splits that another mixture chose
    files: dict[str, str] = field(default_factory=dict)  # the digest of each list, by its rule
    after: list[str] = field(default_factory=list)  # the folders of what earlier stages read
    chain: list[StageRead] = field(default_factory=list)  # those stages
    spent: dict[str, int] = field(default_factory=dict)  # by bucket, of its supply, by those
    thresholds: dict[str, float] = field(default_factory=dict)  # the least value of each `top`
    handed_on: list[HandedOn] = field(default_factory=list)
    annotations: list[str] = field(default_factory=list)  # the files that it computed itself
    left_out: dict[str, int] = field(default_factory=dict)  # by reason, the records in that file
    edges: dict[str, list[EdgeExample]] = field(default_factory=dict)  # by the rule with the bound
    fields: str | None = None  # the folder of the values that its lists judged
    asked: dict[str, str] = field(default_factory=dict)  # the shares that `when_short` changed


@dataclass(kw_only=True)
class MixtureManifest(IndexManifest):
    KIND = "mixtures"
    # 2 records the checksum of each shard; 3 may hold slices and borrowed splits; 4 hands on bans
    VERSION = 4

    settings: ResolvedMixture
    details: MixtureDetails

    def table(self, store: Store) -> ShardTable:
        [tokenizer] = self.needs
        buckets = [bucket.name for bucket in self.settings.buckets] + self.settings.other_buckets
        record = self.files[SHARD_TABLE]
        framing, has_remainders = self.settings.framing, self.settings.has_remainders
        return ShardTable(store, self.folder, record, framing, buckets, tokenizer, has_remainders)

    def lineage(self) -> list[str]:
        checked = self.settings.decontaminated
        found = [checked.overlaps if checked else None, self.settings.copies, self.details.fields]
        return [*self.needs, *self.details.after, *filter(None, found)]

    def shared_files(self) -> list[str]:
        return self.details.annotations + [
            c for item in self.details.handed_on for c in item.copies
        ]

    def data_digest(self, store: Store) -> str:
        others = (SHARD_TABLE, LEFT_OUT_FILE)
        index = [record.sha256 for name, record in self.files.items() if name not in others]
        pieces = [(entry.source, entry.pieces) for entry in self.table(store).used.values()]
        return fingerprint(
            "mixture data", index=index, pieces=pieces, framing=self.settings.framing
        )

    def left_out(self, store: Store, reason: str) -> Records:
        """Return the documents that it recorded for one line of its ledger."""
        counts, record = self.details.left_out, self.files[LEFT_OUT_FILE]
        start = sum(counts[why] for why in counts if why < reason)
        content = read_listed(store, self.folder, LEFT_OUT_FILE, record)
        return np.frombuffer(content, LEFT_OUT)[start : start + counts[reason]]

    def pooled_shards(self, store: Store) -> list[ShardEntry]:
        """Return the first shards of its table, which are its pool. A validation has the others."""
        shards = self.table(store).shards
        ends = np.cumsum([entry.documents for entry in shards])
        return shards[: int(ends.searchsorted(self.ledger.read.rows, "right"))]

    @property
    def has_thinned_validation(self) -> bool:
        """Whether a ban took documents out of the validation that it took over."""
        return any(reason.startswith(f"{VALIDATION}.") for reason in self.ledger.dropped)

    def is_weighted(self, split: str) -> bool:
        """Say whether it has the buckets' shares, which for a `by` differ before the holdout."""
        is_own = split == VALIDATION and split not in self.details.borrowed
        return split == "train" or (is_own and not self.settings.declared)

    def stage_read(self, name: str, tokens: Mapping[str, int] | None = None) -> StageRead:
        """Return what is read once so many tokens of each bucket are; by default all of them."""
        sums: dict[str, list[float]] = defaultdict(lambda: [0, 0, 0, 0])
        for label, result in self.details.splits["train"].buckets.items():
            read = result.tokens if tokens is None else tokens[label]
            used = result.counted_in(self.settings.unit) * read / max(1, result.tokens)
            figures = (read, self.details.spent.get(label, 0), used, self.details.supply[label])
            declared = label.partition("/")[0]
            sums[declared] = [*map(operator.add, sums[declared], figures)]
        before, passes = {}, {}
        for label, (_, spent, used, supply) in sums.items():
            before[label] = round(spent / max(1, supply), 6)
            passes[label] = round((spent + used) / max(1, supply), 6)
        by_bucket = {label: int(figures[0]) for label, figures in sums.items()}
        by_source = self.details.splits["train"].source_tokens if tokens is None else {}
        return StageRead(name, by_bucket, passes, by_source, before)

    def split_sizes(self) -> dict[str, Amount]:
        return {name: Amount(s.documents, s.tokens) for name, s in self.details.splits.items()}

    def stream(self, store: Store, split: str = "train", epoch: int = 0) -> "DocumentStream":
        return DocumentStream(store, self, split, epoch)

    def shards(self, store: Store, *, used_only: bool = False) -> Sequence[ShardLink]:
        table = self.table(store)
        return list(table.used.values()) if used_only else table.shards


class DocumentStream(Stream):
    def __init__(self, store: Store, manifest: MixtureManifest, split: str, epoch: int) -> None:
        super().__init__(manifest.table(store), manifest, split)
        self._settings = manifest.settings
        self._epoch = epoch if split == "train" and manifest.settings.shuffle else 0
        files = manifest.details.splits[split].files
        self._first_rows = starts_of(np.array([file.documents for file in files]))
        self._first_tokens = starts_of(np.array([file.tokens for file in files]))
        records = {file.name: manifest.files[file.name] for file in files}
        self.stored = ListedArray(store, manifest.folder, records, DOCUMENT)

    def documents(self, start: int, stop: int) -> Records:
        """Return some of a split's documents, in the order in which they are stored."""
        return self.stored.read(slice(start, stop))

    @cached_property
    def _ordered(self) -> DiskArray:
        """A later epoch has a new order within each bucket, and every prefix is stratified."""
        if not self._epoch:
            return self.stored
        seed, unit = derive_seed(self._settings.seed, "epoch", self._epoch), self._settings.unit
        totals, before = np.zeros((2, len(self.table.bucket_names)), dtype=np.int64)

        def shuffling() -> Iterator[tuple[NDArray[np.uint64], Records]]:
            for chunk in chunks(len(self)):
                documents = self.stored.read(chunk)
                np.add.at(totals, documents["bucket"], sizes_in(unit, documents))
                yield random_keys(seed, numbers_in(chunk)), documents

        def interleaving(documents: Records) -> tuple[NDArray[np.uint64], Records]:
            buckets, sizes = documents["bucket"], sizes_in(unit, documents)
            earlier = sums_before(buckets, sizes, before) - starts_of(sizes)[:-1]
            # Floats that are not negative are in the order of their bits.
            return positions(sizes, earlier, totals[buckets]).view(np.uint64), as_spans(documents)

        return sorted_by(map(interleaving, sorted_by(shuffling(), DOCUMENT)[1]), SPAN)[1]

    def rows(self, start: int, stop: int) -> Rows:
        return Rows.of_documents(self._ordered.read(slice(start, stop)))

    def take(self, rows: Integers) -> Rows:
        return Rows.of_documents(self._ordered.take(rows))

    def boundary(self, token: int) -> tuple[int, int]:
        """Return the first row that starts at or after `token` in the stored order, and its
        start.
        """
        place = int(np.searchsorted(self._first_tokens, token, side="right")) - 1
        row, before = int(self._first_rows[place]), int(self._first_tokens[place])
        while before < token:
            stop = min(row + WINDOW_ROWS, int(self._first_rows[place + 1]))
            starts = starts_of(self.documents(row, stop)["length"])
            within = int(starts[:-1].searchsorted(token - before))
            row, before = row + within, before + int(starts[within])
        return row, before


def positions(
    sizes: Integers, before: int | Integers, total: int | Integers
) -> NDArray[np.float64]:
    """Return where the middle of each document lies in its bucket, from 0 to 1.

    Sorted by this, every prefix holds a bucket of weight w among k to within L(1 + (k-2)w)/2,
    L being the longest document.
    """
    return (2 * (before + np.cumsum(sizes)) - sizes) / (2 * total)


def sizes_in(unit: Unit, documents: Records) -> Integers:
    """Return what each document counts for in a mixture's unit."""
    if unit == "documents":
        return np.ones(len(documents), dtype=np.int64)
    return documents["length" if unit == "tokens" else "trained"].astype(np.int64)


def sums_by(groups: NDArray[Any], values: NDArray[Any], count: int) -> Integers:
    """Sum the values of each group. That is exact while a sum is below 2**53."""
    return np.bincount(groups.astype(np.int64), values, count).astype(np.int64)

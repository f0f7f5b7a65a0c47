"""Streams: the rows of an index (a mixture or a packing) as columns or as text."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, Records, starts_of
from tokassets.base.errors import RecipeError
from tokassets.compute.pool import Pool, in_threads
from tokassets.reading import gather, pairs
from tokassets.reading.origins import FromFiles
from tokassets.reading.spans import PADDING, SPAN, WINDOW_ROWS, Rows, joined
from tokassets.reading.text_hashes import digests_of, lack_hashes, with_hashes
from tokassets.store.files import Store
from tokassets.store.manifest import Amount, FileRecord, Manifest, read_listed
from tokassets.tokenizers.encoder import is_trained
from tokassets.tokenizers.frozen import Frozen, TokenizerManifest

IGNORED_LABEL = -100
SHARD_TABLE = "shards.json"
# About the most that is gathered at once. The more spans, the closer they lie in the shards.
GATHER_SPANS = 1 << 18
_GATHER_TOKENS = 3 << 23
_SHORT_SPAN_TOKENS = 512
_CHUNK_TOKENS = 1 << 20


@dataclass
class ShardEntry(FromFiles):
    """A span's `shard` is a place in the list of these: by bucket, source, file and piece."""

    source: str
    path: str
    identity: str  # of the piece
    fingerprint: str
    first_row: int
    documents: int
    tokens: int
    size: int
    bucket: int
    checksum: str | None = None
    files: dict[str, str] = field(default_factory=dict)
    file_rows: list[int] = field(default_factory=list)

    @property
    def key(self) -> tuple[str, str, str]:
        """What its annotations are listed under."""
        return self.source, self.path, self.identity

    @property
    def content(self) -> str:
        """A name for its very bytes, where they are known."""
        return self.fingerprint + (self.checksum or "")


@dataclass(frozen=True)
class ShardList:
    """The content of `SHARD_TABLE`."""

    shards: list[ShardEntry]
    used: list[int]  # the places of those that some document of some split is in


@lru_cache(4)
def _read_shard_list(store: Store, folder: str, record: FileRecord) -> ShardList:
    content = orjson.loads(read_listed(store, folder, SHARD_TABLE, record))
    return ShardList([ShardEntry(**entry) for entry in content["shards"]], content["used"])


@dataclass(frozen=True)
class ShardTable:
    """What a mixture's spans refer to."""

    store: Store
    folder: str  # the mixture's
    record: FileRecord
    framing: gather.Framing
    bucket_names: list[str]
    tokenizer_folder: str
    has_remainders: bool = False

    @property
    def shards(self) -> list[ShardEntry]:
        return _read_shard_list(self.store, self.folder, self.record).shards

    @property
    def used(self) -> dict[int, ShardEntry]:
        listed = _read_shard_list(self.store, self.folder, self.record)
        return {place: listed.shards[place] for place in listed.used}

    @cached_property
    def tokenizer(self) -> Frozen:
        return Frozen.of(self.store, TokenizerManifest.load(self.store, self.tokenizer_folder))

    @cached_property
    def bodies(self) -> gather.CheckedBodies:
        return gather.CheckedBodies(self.store, lambda place: self.shards[place])

    def entry_of(self, span: np.void) -> np.void:
        """Return what its shard's index says of a span's whole document."""
        place = int(span["shard"])
        return self.bodies.shard(place).entry_of(int(span["row"]) - self.shards[place].first_row)

    def hashed(self, documents: Records) -> Records:
        """Return records of this mixture, each with the hash of its text."""
        lacking = np.flatnonzero(lack_hashes(documents))
        lacking = lacking[documents["shard"][lacking].argsort()]
        places, firsts = np.unique(documents["shard"][lacking], return_index=True)
        documents = documents.copy()
        for place, lacking_rows in zip(places.tolist(), np.split(lacking, firsts)[1:], strict=True):
            entry = self.shards[place]
            documents[lacking_rows] = with_hashes(
                self.store, self.tokenizer_folder, entry, documents[lacking_rows], entry.first_row
            )
        return documents


@dataclass(frozen=True)
class Column:
    """One column of some rows. Row `i` is `values[bounds[i]:bounds[i + 1]]`."""

    values: NDArray[Any]
    bounds: Integers


Columns = dict[str, Column]


def ids_in(columns: Columns) -> Column:
    """Return each row's ids; a pair's are its two sides, each with the prompt."""
    if layout := pairs.layout_of([*columns]):
        return Column(
            *pairs.rejoined(layout, {n: (c.values, c.bounds) for n, c in columns.items()})
        )
    return columns["input_ids"]


class Stream(ABC):
    """One epoch of one split of an index, as rows of spans."""

    has_sequence_lengths = False
    is_packed = False

    def __init__(self, table: ShardTable, manifest: "IndexManifest", split: str) -> None:
        sizes = manifest.split_sizes()
        if split not in sizes:
            remedy = ". Give the mixture a `holdout`" if len(sizes) == 1 else ""
            raise RecipeError(f"There is no split {split!r}, only {', '.join(sizes)}{remedy}.")
        self.table = table
        self.split = split
        self.tokens = sizes[split].tokens
        self.has_labels = table.framing.has_masks
        self._rows = sizes[split].rows

    def __len__(self) -> int:
        return self._rows

    @abstractmethod
    def rows(self, start: int, stop: int) -> Rows: ...

    @abstractmethod
    def take(self, rows: Integers) -> Rows:
        """Return any rows, in any order."""

    @abstractmethod
    def boundary(self, token: int) -> tuple[int, int]:
        """Return the first row that starts at or after the stream's `token`, and where it
        starts.
        """

    def in_chunks(self, start: int, stop: int) -> Iterator[Rows]:
        """Yield the rows `start:stop`, few enough at a time to hold."""
        step = min(WINDOW_ROWS, 1 + _CHUNK_TOKENS * len(self) // max(1, self.tokens))
        return (self.rows(row, min(row + step, stop)) for row in range(start, stop, step))

    def slices(self, count: int) -> list[tuple[int, int]]:
        """Return the `count + 1` boundaries of slices of about equal tokens."""
        return [self.boundary(self.tokens * place // count) for place in range(count + 1)]

    @property
    def column_names(self) -> list[str]:
        if self.table.framing.has_pairs:
            return pairs.LAYOUTS["labels"]
        present = {
            "input_ids": True,
            "attention_mask": self.has_labels and not self.is_packed,
            "labels": self.has_labels,
            "seq_lengths": self.has_sequence_lengths,
        }
        return [name for name, is_present in present.items() if is_present]

    def columns(self, rows: Rows, bodies: gather.Bodies, names: list[str]) -> Columns:
        """Return the columns that trainers read."""
        [(_, columns)] = self._gathered([rows], bodies, names)
        return columns

    def with_columns(
        self,
        windows: Iterable[Rows],
        bodies: gather.Bodies,
        names: list[str],
        threads: int = 1,
        spans: int = GATHER_SPANS,
    ) -> Iterator[tuple[Rows, Columns]]:
        """Yield each window with its columns.

        Those of short documents are gathered several at once, up to about so many `spans`.
        """
        gathered = partial(self._gathered, bodies=bodies, names=names)
        for _, columns in in_threads(gathered, _batches(windows, spans), threads):
            yield from columns

    def _gathered(
        self, windows: list[Rows], bodies: gather.Bodies, names: list[str]
    ) -> Iterator[tuple[Rows, Columns]]:
        """Read the windows at once, and lay each out when it is asked for."""
        spans = joined([window.spans for window in windows], SPAN)
        ids, mask = gather.gather_ids(spans, self.table.framing, bodies), np.empty(0, np.uint8)
        if "labels" in names or pairs.layout_of(names):
            mask = gather.gather_mask(spans, bodies)
        return _by_window(windows, ids, mask, names)


def _batches(windows: Iterable[Rows], most_spans: int) -> Iterator[list[Rows]]:
    batch: list[Rows] = []
    spans = tokens = 0
    for window in windows:
        batch.append(window)
        spans += len(window.spans)
        tokens += int(window.spans["length"].sum())
        if spans >= most_spans or tokens >= min(_GATHER_TOKENS, spans * _SHORT_SPAN_TOKENS):
            yield batch
            batch, spans, tokens = [], 0, 0
    if batch:
        yield batch


def _by_window(
    windows: list[Rows], ids: NDArray[Any], mask: NDArray[np.uint8], names: list[str]
) -> Iterator[tuple[Rows, Columns]]:
    for rows in windows:
        bounds = starts_of(rows.spans["length"])[rows.bounds]
        end = bounds[-1]
        yield rows, _laid_out(rows, Column(ids[:end], bounds), mask[:end], names)
        ids, mask = ids[end:], mask[end:]


def _laid_out(rows: Rows, tokens: Column, mask: NDArray[np.uint8], names: list[str]) -> Columns:
    ids, bounds = tokens.values, tokens.bounds
    if layout := pairs.layout_of(names):
        laid_out = pairs.laid_out(layout, (ids, bounds), mask, IGNORED_LABEL)
        return {name: Column(*lists) for name, lists in laid_out.items()}
    columns = {"input_ids": tokens}
    if "attention_mask" in names:
        columns["attention_mask"] = Column(np.ones(len(ids), dtype=np.int8), bounds)
    if "labels" in names:
        columns["labels"] = Column(np.where(mask, ids.astype(np.int32), IGNORED_LABEL), bounds)
    if "seq_lengths" in names:
        columns["seq_lengths"] = Column(*rows.sequence_lengths())
    return columns


@dataclass(kw_only=True)
class RowsManifest(Manifest, ABC):
    """The manifest of an object that has rows: an index or an export."""

    @abstractmethod
    def stream(self, store: Store, split: str = "train", epoch: int = 0) -> Stream:
        """Return a split's rows in one epoch. Epochs count from 0, and change only `train`."""


@dataclass(kw_only=True)
class IndexManifest(RowsManifest):
    @abstractmethod
    def split_sizes(self) -> dict[str, Amount]: ...

    def address(self, store: Store) -> "IndexAddress":
        return IndexAddress(type(self), store, self.folder)

    def laid_out(
        self, store: Store, pool: Pool, streams: Sequence[tuple[str, int]], stack: ExitStack
    ) -> "IndexAddress":
        """Return an address at which a worker finds its own rows of these splits and epochs alone.

        It serves until `stack` closes.
        """
        return self.address(store)

    @classmethod
    def unfinished_files(cls, store: Store, folder: str, names: list[str]) -> list[str]:
        own = r"\w+\.(documents|spans|bounds|numbers)|shards\.json"
        return [name for name in names if re.fullmatch(own, name)]


@dataclass(frozen=True)
class IndexAddress:
    """An index, small enough to send with every task."""

    kind: type[IndexManifest]
    store: Store
    folder: str

    def stream(self, split: str = "train", epoch: int = 0) -> Stream:
        return self.kind.load(self.store, self.folder).stream(self.store, split, epoch)


@dataclass
class TracedSpan:
    """Some consecutive tokens of a row. A block's own markers and padding have no source."""

    source: str | None
    file: str | None
    row: int | None  # from 0 in its file
    start: int  # in the traced row
    length: int
    text: str
    bucket: str | None
    document_start: int | None  # in its document, markers included
    hash: str | None = None  # of its document's text, which names that wherever its row moves


def spans_of(stream: Stream, row: int) -> Records:
    if not 0 <= row < len(stream):
        raise RecipeError(f"There is no row {row:,}; {stream.split} has 0 to {len(stream) - 1:,}.")
    return stream.rows(row, row + 1).spans


def trace_spans(table: ShardTable, spans: Records) -> list[TracedSpan]:
    ids, starts = gather.gather_ids(spans, table.framing, table.bodies), starts_of(spans["length"])
    traced = []
    for span, (start, stop) in zip(spans, pairwise(starts.tolist()), strict=True):
        text = table.tokenizer.decode(ids[start:stop].tolist())
        if span["shard"] >= PADDING:
            traced.append(TracedSpan(None, None, None, start, stop - start, text, None, None))
            continue
        shard, bucket = table.shards[span["shard"]], table.bucket_names[span["bucket"]]
        row, offset = int(span["row"]), int(span["start"])
        path, number = shard.origin(row)
        entry = table.entry_of(span)
        digest = f"{entry['hash_high']:016x}{entry['hash_low']:016x}"
        if not int(digest, 16):
            first, count = int(span["offset"]), int(entry["length"])
            body = table.bodies.shard(int(span["shard"])).ids(first, first + count)
            digest = digests_of(table.tokenizer, body, np.array([0, count])).hex()
        origin = (shard.source, path, number)
        traced.append(TracedSpan(*origin, start, stop - start, text, bucket, offset, digest))
    return traced


def runs_of(table: ShardTable, span: Records) -> list[dict[str, Any]]:
    """Return one span as runs of tokens of one `kind`, each with its `ids` and `text`."""
    ids = gather.gather_ids(span, table.framing, table.bodies)
    kinds = np.full(len(ids), "padding" if span["shard"][0] == PADDING else "marker", dtype=object)
    [leading], _, [count] = gather.body_slices(span)
    body = slice(leading, leading + count)
    replies = pairs.SIDES if table.framing.has_pairs else ["text"]
    mask = gather.gather_mask(span, table.bodies)[body]
    kinds[body] = np.array(["untrained", *replies])[np.where(is_trained(mask), mask, 0)]
    edges = [0, *(np.flatnonzero(kinds[1:] != kinds[:-1]) + 1).tolist(), len(ids)]
    runs = [ids[start:stop].tolist() for start, stop in pairwise(edges)]
    return [
        {"kind": str(kinds[start]), "text": text, "ids": run}
        for start, run, text in zip(edges, runs, table.tokenizer.decode_runs(runs), strict=False)
    ]

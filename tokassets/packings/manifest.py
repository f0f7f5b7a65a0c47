"""A packing's settings, its manifest, and its blocks as a stream in any epoch."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Self

from pydantic import Field, model_validator

from tokassets.base.arrays import Integers
from tokassets.base.findings import Entry
from tokassets.base.randomness import derive_seed
from tokassets.base.settings import Count, Marker, Positive, SettingError, Text, at_most
from tokassets.compute.disk_arrays import (
    DiskArray,
    ListedArray,
    permutation_on_disk,
    starts_on_disk,
)
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.packings import blocks
from tokassets.packings.bins.dealing import deal_again
from tokassets.packings.methods import Method, Overlong
from tokassets.reading.spans import SPAN, Rows
from tokassets.reading.stream import IndexManifest, Stream
from tokassets.store.files import Store
from tokassets.store.manifest import Amount, Manifest, Record, fingerprint

MAX_SEQ_LEN = 2**24
MAX_PAD_MULTIPLE = 2**20
MAX_EPOCHS = 1000


class Packing(Entry):
    """A mixture cut or packed into blocks."""

    always_hashed = "method begin_block separator overlong max_documents pad_multiple shuffle seed"

    mixture: Text = Field(alias="from", description="This mixture is packed.")
    seq_len: Positive = Field(description="A block has this many tokens, markers included.")
    method: Method | None = Field(
        None,
        description="`concat` cuts documents at the edges of blocks, and `stratified` does so "
        "within each bucket. `whole` keeps them whole, and `single` gives each a "
        "block. The default is `concat`, or `whole` if there are chats.",
    )
    begin_block: Marker | None = Field(
        None, description="This marker starts each block. `whole` cannot have one."
    )
    separator: Marker | None = Field(
        None, description="`concat` and `stratified` put this marker between documents."
    )
    overlong: Overlong | None = Field(
        None,
        description="`whole` does this with a document longer than a block. By default it splits "
        "text, and asks about chats. `split` drops a chat, which is never split.",
    )
    max_documents: Positive | None = Field(
        None, description="`whole` puts at most this many documents in a block."
    )
    pad_multiple: Annotated[
        Positive, at_most(MAX_PAD_MULTIPLE, "the shortest document would take that many tokens")
    ] = Field(1, description="`whole` pads each document to a multiple of this many tokens.")
    epochs: Annotated[
        Positive, at_most(MAX_EPOCHS, "each is written out, while `open_dataset` gives any number")
    ] = Field(1, description="An export has this many epochs.")
    shuffle: bool = Field(True, description="Shuffle the blocks, anew in each epoch.")
    seed: Count | None = Field(
        None, description="Decides the order of the blocks. By default it is the mixture's seed."
    )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.seq_len > MAX_SEQ_LEN:
            raise SettingError(f"`seq_len` is at most {MAX_SEQ_LEN:,}", "seq_len")
        if self.seq_len == 1 and self.begin_block is not None:
            raise SettingError("`begin_block` would fill a block of 1; raise `seq_len`", "seq_len")
        if self.seq_len % self.pad_multiple:
            raise SettingError("`seq_len` must be a multiple of `pad_multiple`", "pad_multiple")
        return self


class ResolvedPacking(Record):
    """The settings that decide the blocks, with defaults applied and markers as ids."""

    seq_len: int
    method: Method
    begin_block: int | None
    separator: int | None
    overlong: Overlong | None
    max_documents: int | None
    pad_multiple: int
    shuffle: bool
    seed: int
    pad: int | None


class PackingSplit(Record):
    blocks: int
    tokens: int
    efficiency: float
    fill: list[int]  # a histogram of how full the blocks are
    lower_bound: int | None = None  # for `whole`, as is `solver`
    solver: str | None = None
    bucket_blocks: dict[str, int] | None = None  # for `stratified`, as is `deviation`
    deviation: float | None = None


@dataclass(frozen=True)
class PackingDetails:
    splits: dict[str, PackingSplit]


@dataclass(kw_only=True)
class PackingManifest(IndexManifest):
    KIND = "packings"

    settings: ResolvedPacking
    details: PackingDetails

    def split_sizes(self) -> dict[str, Amount]:
        return {name: Amount(s.blocks, s.tokens) for name, s in self.details.splits.items()}

    def stream(self, store: Store, split: str = "train", epoch: int = 0) -> "BlockStream":
        return BlockStream(store, self, split, epoch)

    def data_digest(self, store: Store) -> str:
        [mixture] = (Manifest.load(store, folder).data_digest(store) for folder in self.needs)
        index = [record.sha256 for record in self.files.values()]
        return fingerprint(
            "packing data", mixture=mixture, index=index, settings=self.settings.plain()
        )

    def read_through(self) -> list[str]:
        return self.needs


class BlockStream(Stream):
    """The store holds one set of blocks, and each epoch is a pure function of it and the seed."""

    is_packed = True

    def __init__(self, store: Store, manifest: PackingManifest, split: str, epoch: int) -> None:
        [mixture] = manifest.needs
        super().__init__(MixtureManifest.load(store, mixture).table(store), manifest, split)
        self._manifest = manifest
        self._settings = manifest.settings
        self._epoch = epoch if split == "train" else 0
        self._seed = derive_seed(self._settings.seed, split, self._epoch)
        self.has_sequence_lengths = self._settings.method == "whole"
        self.has_labels |= self._settings.pad_multiple > 1

    @cached_property
    def _blocks(self) -> blocks.DiskBlocks[DiskArray]:
        store, settings = self.table.store, self._settings
        stored = blocks.DiskBlocks(
            ListedArray(store, self._manifest, [f"{self.split}.spans"], SPAN),
            ListedArray(store, self._manifest, [f"{self.split}.bounds"], "<i8"),
        )
        if not (self.has_sequence_lengths and self._epoch and settings.shuffle):
            return stored
        spans, seats, bin_of = blocks.unpacked(stored, multiple := settings.pad_multiple)
        capacity = settings.seq_len // multiple
        bin_of = deal_again(seats, bin_of, len(self), capacity, self._seed, settings.max_documents)
        return blocks.filled(spans, bin_of, multiple, settings.pad or 0)

    @cached_property
    def _order(self) -> DiskArray | None:
        if self.has_sequence_lengths or not self._settings.shuffle:
            return None  # bins are shuffled as they are packed
        if self._settings.method == "stratified":
            return blocks.shuffled_within_buckets(self._blocks, self._seed)
        return permutation_on_disk(self._seed, len(self))

    @cached_property
    def _starts(self) -> DiskArray:
        return starts_on_disk(rows.lengths() for rows in self._blocks)

    def rows(self, start: int, stop: int) -> Rows:
        if self._order is None:
            return self._blocks.rows(start, stop)
        return self._blocks.take(self._order.read(slice(start, stop)))

    def take(self, rows: Integers) -> Rows:
        return self._blocks.take(rows if self._order is None else self._order.take(rows))

    def boundary(self, token: int) -> tuple[int, int]:
        if not self.has_sequence_lengths:
            row = -(-token // self._settings.seq_len)
            return row, row * self._settings.seq_len
        if token in (0, self.tokens):  # known without dealing an epoch
            return token and len(self), token
        row = bisect_left(range(len(self)), token, key=self._starts.at)
        return row, self._starts.at(row)

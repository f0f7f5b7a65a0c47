"""A packing's manifest, and its blocks as a stream in any epoch."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tokassets.base.arrays import Integers
from tokassets.base.randomness import derive_seed
from tokassets.compute.disk_arrays import Spill
from tokassets.compute.pool import Pool
from tokassets.compute.shuffle import records_a_task
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.packings.blocks import BlockFiles, BlocksFile, BlockWriter, DiskBlocks, blocks_in
from tokassets.packings.epochs import reordered
from tokassets.packings.settings import ResolvedPacking
from tokassets.packings.sorting import Workspace, local_workspace
from tokassets.reading.spans import Rows
from tokassets.reading.stream import IndexAddress, IndexManifest, Stream
from tokassets.store.files import Store
from tokassets.store.manifest import Amount, Manifest, Record, fingerprint
from tokassets.store.scratch import scratch_folder

_LISTING = "files.json"


class PackingSplit(Record):
    blocks: int
    tokens: int
    efficiency: float
    fill: list[int]  # a histogram of how full the blocks are
    lower_bound: int | None = None  # for `whole`, as is `solver`
    solver: str | None = None
    bucket_blocks: dict[str, int] | None = None  # for `stratified`, as is `deviation`
    deviation: float | None = None
    files: list[BlocksFile]


@dataclass(frozen=True)
class PackingDetails:
    splits: dict[str, PackingSplit]


@dataclass(kw_only=True)
class PackingManifest(IndexManifest):
    KIND = "packings"
    VERSION = 2  # 1 has one file a split, and blocks of a fixed length in it are not yet shuffled

    settings: ResolvedPacking
    details: PackingDetails

    @classmethod
    def upgraded(cls, content: dict[str, Any]) -> dict[str, Any]:
        if content["format_version"] == 1:
            for name, split in content["details"]["splits"].items():
                split["files"] = [BlocksFile(name, split["blocks"], split["tokens"])]
        return content

    def split_sizes(self) -> dict[str, Amount]:
        return {name: Amount(s.blocks, s.tokens) for name, s in self.details.splits.items()}

    def stream(self, store: Store, split: str = "train", epoch: int = 0) -> "BlockStream":
        return BlockStream(store, self, split, epoch)

    def stored(self, split: str) -> BlockFiles:
        return BlockFiles(self.folder, self.details.splits[split].files, self.files)

    def seed_of(self, split: str, epoch: int) -> int | None:
        """Return the seed of an epoch's order; None if the blocks are stored in that order."""
        epoch = epoch if split == "train" else 0
        is_first_stored = self.format_version > 1 or self.settings.method == "whole"
        if not self.settings.shuffle or (is_first_stored and epoch == 0):
            return None
        return derive_seed(self.settings.seed, split, epoch)

    def laid_out(
        self, store: Store, pool: Pool, streams: Sequence[tuple[str, int]], stack: ExitStack
    ) -> IndexAddress:
        scratch = None
        for split, epoch in streams:
            stored, seed = self.stored(split), self.seed_of(split, epoch)
            if seed is None or stored.spans <= (chunk := records_a_task(stored.spans)):
                continue
            scratch = scratch or stack.enter_context(scratch_folder(store))
            writer = BlockWriter(store, f"{scratch}/{split}-{epoch}", split, self.settings)
            with scratch_folder(store) as sorting:
                work = Workspace(pool, store, sorting, chunk)
                groups = reordered(work, store, stored, self.settings, seed)
                written = pool.map(writer.write, [*enumerate(groups)])
            store.write_json(f"{writer.folder}/{_LISTING}", writer.listed(written))
        return _LaidOut(type(self), store, self.folder, scratch) if scratch else self.address(store)

    def data_digest(self, store: Store) -> str:
        [mixture] = (Manifest.load(store, folder).data_digest(store) for folder in self.needs)
        index = [record.sha256 for record in self.files.values()]
        return fingerprint(
            "packing data", mixture=mixture, index=index, settings=self.settings.plain()
        )

    def read_through(self) -> list[str]:
        return self.needs


@dataclass(frozen=True)
class _LaidOut(IndexAddress):
    """A packing, of which some epochs are in a scratch folder in their own order."""

    scratch: str

    def stream(self, split: str = "train", epoch: int = 0) -> Stream:
        files = self.store.read_json(f"{self.scratch}/{split}-{epoch}/{_LISTING}", BlockFiles)
        manifest = PackingManifest.load(self.store, self.folder)
        return BlockStream(self.store, manifest, split, epoch, files)


class BlockStream(Stream):
    """The store holds the first epoch. Any other is a pure function of that and the seed."""

    is_packed = True

    def __init__(
        self,
        store: Store,
        manifest: PackingManifest,
        split: str,
        epoch: int,
        laid_out: BlockFiles | None = None,
    ) -> None:
        [mixture] = manifest.needs
        super().__init__(MixtureManifest.load(store, mixture).table(store), manifest, split)
        self._settings = manifest.settings
        self._files = laid_out or manifest.stored(split)
        self._seed = None if laid_out else manifest.seed_of(split, epoch)
        self.has_sequence_lengths = self._settings.method == "whole"
        self.has_labels |= self._settings.pad_multiple > 1

    def _reordered(self, seed: int) -> Iterator[Rows]:
        store, files, settings = self.table.store, self._files, self._settings
        with local_workspace(records_a_task(files.spans)) as work:
            for group in reordered(work, store, files, settings, seed, stand_ins=True):
                yield blocks_in(group, settings)[0]

    @cached_property
    def _blocks(self) -> DiskBlocks:
        if self._seed is not None and self.has_sequence_lengths:
            return DiskBlocks.spilled(self._reordered(self._seed))
        return self._files.open(self.table.store)

    @cached_property
    def _order(self) -> Spill | None:
        """The place of each row among `_blocks`, unless that is its own."""
        if self._seed is None or self.has_sequence_lengths:
            return None
        return Spill(np.int64, (rows.spans["row"] for rows in self._reordered(self._seed)))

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
            return len(self) if token else 0, token
        return self._blocks.boundary(token)

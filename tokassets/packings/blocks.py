"""Blocks in files: a file of spans, one of where each block starts, and perhaps their numbers."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Self

import numpy as np

from tokassets.base.arrays import Integers, batches_of, starts_of
from tokassets.compute import disk_arrays
from tokassets.compute.disk_arrays import DiskArray, ListedArray, Spill, chunks, starts_on_disk
from tokassets.compute.shuffle import Group
from tokassets.packings import methods
from tokassets.packings.settings import ResolvedPacking
from tokassets.packings.sorting import sorted_by_place, spans_in
from tokassets.reading.spans import PADDING, SPAN, Rows
from tokassets.store.files import Store
from tokassets.store.manifest import FileRecord, record_of

FILL_BINS = 20
_SUFFIXES = ("spans", "bounds", "numbers")


@dataclass(frozen=True)
class BlocksFile:
    stem: str
    blocks: int
    tokens: int


@dataclass(frozen=True)
class BlockFiles:
    """Where some consecutive blocks of one epoch are."""

    folder: str
    files: list[BlocksFile]
    records: dict[str, FileRecord]
    first: int = 0  # the place of the first block in its epoch

    def each(self) -> list[Self]:
        """Return every file by itself, small enough to send with a task."""
        apart, first = [], self.first
        for file in self.files:
            names = (f"{file.stem}.{suffix}" for suffix in _SUFFIXES)
            records = {name: self.records[name] for name in names if name in self.records}
            apart.append(type(self)(self.folder, [file], records, first))
            first += file.blocks
        return apart

    @property
    def spans(self) -> int:
        return sum(record.bytes for record in self._records_of("spans").values()) // SPAN.itemsize

    def _records_of(self, suffix: str) -> dict[str, FileRecord]:
        names = (f"{file.stem}.{suffix}" for file in self.files)
        return {name: self.records[name] for name in names}

    def open(self, store: Store) -> "DiskBlocks":
        return DiskBlocks(
            ListedArray(store, self.folder, self._records_of("spans"), SPAN),
            ListedArray(store, self.folder, self._records_of("bounds"), "<i8"),
            [file.tokens for file in self.files],
        )

    def numbered(self, store: Store) -> Iterator[tuple[Rows, Integers, Integers]]:
        """Yield the blocks, with their places, and their numbers before they were shuffled."""
        numbers, start = None, 0
        if f"{self.files[0].stem}.numbers" in self.records:
            numbers = ListedArray(store, self.folder, self._records_of("numbers"), "<i8")
        for rows in self.open(store):
            within = slice(start, start := start + len(rows))
            places = self.first + disk_arrays.numbers_in(within)
            yield rows, places, places if numbers is None else numbers.read(within)


class DiskBlocks:
    """Rows of spans, as in `Rows`, that stay on disk. The bounds in each file start at 0."""

    def __init__(self, spans: DiskArray, bounds: DiskArray, tokens: list[int]) -> None:
        self._spans = spans
        self._bounds = bounds
        self._firsts = bounds.firsts - np.arange(len(bounds.firsts))  # the block, of each file
        self._first_tokens = starts_of(np.array(tokens))
        self._starts_in = lru_cache(1)(self._token_starts)

    @classmethod
    def spilled(cls, parts: Iterable[Rows]) -> Self:
        spans, tokens = Spill(SPAN), [0]

        def counts() -> Iterator[Integers]:
            for rows in parts:
                spans.append(rows.spans)
                tokens[0] += int(rows.spans["length"].sum())
                yield np.diff(rows.bounds)

        return cls(spans, starts_on_disk(counts()), tokens)

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __iter__(self) -> Iterator[Rows]:
        for file in range(len(self._firsts) - 1):
            yield from self._chunks_of(file)

    def _chunks_of(self, file: int) -> Iterator[Rows]:
        """Yield the rows of a file, in runs that have about a chunk of spans each."""
        first, stop = self._bounds.firsts[file : file + 2].tolist()
        for chunk in chunks(stop - 1 - first, first):
            bounds = self._bounds.read(slice(chunk.start, chunk.stop + 1))
            for batch in batches_of(bounds, disk_arrays.CHUNK):
                yield self._between(file, batch)

    def _between(self, file: int, bounds: Integers) -> Rows:
        start, stop = (self._spans.firsts[file] + bounds[[0, -1]]).tolist()
        return Rows(self._spans.read(slice(start, stop)), bounds - bounds[0])

    def _file_of(self, place: int) -> int:
        return int(self._firsts[:-1].searchsorted(place, "right")) - 1

    def rows(self, start: int, stop: int) -> Rows:
        first, last = self._file_of(start), self._file_of(max(start, stop - 1))
        edges = pairwise([start, *self._firsts[first + 1 : last + 1].tolist(), stop])
        parts = [
            self._between(file, self._bounds.read(slice(begin + file, end + file + 1)))
            for file, (begin, end) in enumerate(edges, first)
        ]
        return Rows.end_to_end(parts)

    def take(self, places: Integers) -> Rows:
        files = self._firsts.searchsorted(places, "right") - 1
        edges = self._bounds.runs(places + files, np.full(len(places), 2))
        starts, counts = self._spans.firsts[files] + edges[::2], edges[1::2] - edges[::2]
        return Rows(self._spans.runs(starts, counts), starts_of(counts))

    def _token_starts(self, file: int) -> Spill:
        return starts_on_disk(rows.lengths() for rows in self._chunks_of(file))

    def boundary(self, token: int) -> tuple[int, int]:
        """Return the first row that starts at or after `token`, and where it starts."""
        file = int(self._first_tokens.searchsorted(token, "right")) - 1
        first, before = int(self._firsts[file]), int(self._first_tokens[file])
        if before == token:
            return first, token
        starts = self._starts_in(file)
        row = bisect_left(range(len(starts)), token - before, key=starts.at)
        return first + row, before + starts.at(row)


def blocks_in(group: Group, settings: ResolvedPacking) -> tuple[Rows, Integers]:
    """Return a block for each place in a group, with its padding, and each block's number."""
    records = sorted_by_place(group.read())
    places = records["place"]
    firsts = np.flatnonzero(np.append(True, places[1:] != places[:-1]))
    rows = Rows(spans_in(records), np.append(firsts, len(records)))
    if settings.pad_multiple > 1:
        rows = methods.pad(rows, settings.pad_multiple, settings.pad or 0)
    return rows, records["number"][firsts]


@dataclass(frozen=True)
class WrittenBlocks:
    file: BlocksFile
    records: dict[str, FileRecord]
    padding: int  # tokens
    fill: Integers  # a histogram of how full the blocks are


@dataclass(frozen=True)
class BlockWriter:
    store: Store
    folder: str
    split: str
    settings: ResolvedPacking
    keeps_numbers: bool = False

    def write(self, task: tuple[int, Group]) -> WrittenBlocks:
        number, group = task
        rows, numbers = blocks_in(group, self.settings)
        stem, records = f"{self.split}_{number:05}", {}
        arrays = [rows.spans, rows.bounds, *([numbers] if self.keeps_numbers else [])]
        for suffix, array in zip(_SUFFIXES, arrays, strict=False):
            content = array.tobytes()
            self.store.write(f"{self.folder}/{stem}.{suffix}", content, durable=True)
            records[f"{stem}.{suffix}"] = record_of(content)
        lengths = rows.lengths()
        return WrittenBlocks(
            BlocksFile(stem, len(rows), int(lengths.sum())),
            records,
            int(rows.spans["length"][rows.spans["shard"] == PADDING].sum()),
            np.bincount((lengths * FILL_BINS - 1) // self.settings.seq_len, minlength=FILL_BINS),
        )

    def listed(self, written: list[WrittenBlocks]) -> BlockFiles:
        records = {name: record for one in written for name, record in one.records.items()}
        return BlockFiles(self.folder, [one.file for one in written], records)

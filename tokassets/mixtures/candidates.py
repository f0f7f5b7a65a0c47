"""The documents of a part of a shard as a mixture first sees them: their index and annotations."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, Records, starts_of
from tokassets.base.arrow import to_numpy
from tokassets.compute.pool import Pool, R, grouped
from tokassets.documents.completions import ENDS_IN_CONTROL
from tokassets.mixtures.noticed import Noticed
from tokassets.reading.gather import Framing
from tokassets.reading.spans import DOCUMENT
from tokassets.reading.stream import ShardEntry
from tokassets.reading.text_hashes import with_hashes
from tokassets.shards.annotations import AnnotationLinks
from tokassets.shards.row_values import FieldValues, block_of
from tokassets.store.annotations import Annotation, AnnotationFile, AnnotationLink, values_at
from tokassets.store.files import Store
from tokassets.store.shard_file import Shard

if TYPE_CHECKING:
    from tokassets.sources.values import FieldBlock

Flags = NDArray[np.bool_]
FieldBlocks = Sequence[tuple["FieldBlock", Integers]]  # each with its rows that are documents
_IDS_AT_ONCE = 1 << 22
_SHARD_COST = 1000  # what opening a shard costs, in documents


@dataclass(frozen=True)
class ShardSlice:
    """Some documents of one shard."""

    place: int
    entry: ShardEntry
    start: int
    stop: int
    annotations: Mapping[str, AnnotationLink] = field(default_factory=dict)  # by label
    before: int = 0  # documents of its source in earlier shards


def shard_tasks(
    shards: Sequence[ShardEntry], annotations: AnnotationLinks, chunk: int
) -> list[list[ShardSlice]]:
    """Cut the shards into tasks, in order, each of at most `chunk` documents."""
    parts = []
    seen: dict[str, int] = {}
    for place, entry in enumerate(shards):
        links = annotations.get(entry.key, {})
        before = seen.get(entry.source, 0)
        for start in range(0, entry.documents, chunk):
            stop = min(start + chunk, entry.documents)
            parts.append(ShardSlice(place, entry, start, stop, links, before))
        seen[entry.source] = before + entry.documents
    return grouped(parts, [max(part.stop - part.start, _SHARD_COST) for part in parts], chunk)


@dataclass
class Candidates:
    """Consecutive documents of one shard, for filters to judge."""

    store: Store
    entry: ShardEntry
    index: Records  # as a shard has it
    lengths: Integers  # markers included
    annotations: Mapping[str, AnnotationLink]  # by label
    are_pairs: bool = False
    weight: float = 1  # how many documents each stands for: more than one in a sample
    place: int = 0  # of the shard, among the mixture's
    memo: dict[Any, Any] = field(default_factory=dict)  # for what several filters would compute
    notes: Noticed = field(default_factory=Noticed)

    def __len__(self) -> int:
        return len(self.index)

    @property
    def source(self) -> str:
        return self.entry.source

    @cached_property
    def rows(self) -> Integers:
        """The documents' rows in the shard's piece."""
        return self.index["row"].astype(np.int64)

    @property
    def bounded_lengths(self) -> Integers:
        """What `min_tokens` and `max_tokens` judge. Of a pair, that is its longer side."""
        return self.index["first"].astype(np.int64) if self.are_pairs else self.lengths

    def where(self, place: int) -> str:
        if self.weight != 1:
            return f"A row of source {self.source!r}"
        path, row = self.entry.origin(self.entry.first_row + int(self.rows[place]))
        return f"{self.source}/{path}, row {row:,}"

    def values(self, annotation: Annotation[Any], column: str) -> NDArray[Any]:
        """Return each one's number in a column of an annotation."""
        return values_at(self.store, self.annotations[annotation.label], self.rows, column)[0]

    def are_listed(self, annotation: Annotation[Any]) -> Flags:
        """Say which have a row in an annotation that lists only some. It may have no file."""
        if (link := self.annotations.get(annotation.label)) is None:
            return np.zeros(len(self), np.bool_)
        tables = AnnotationFile(self.store, link.fingerprint).tables_for(self.rows)
        listed = [to_numpy(table["row"]).astype(np.int64) for table, _ in tables]
        return np.isin(self.rows, np.concatenate([np.empty(0, np.int64), *listed]))

    def blocks(self, name: str) -> FieldBlocks:
        """Return the values of a field."""
        if ("blocks", name) not in self.memo:
            file = AnnotationFile(self.store, self.annotations[FieldValues(name).label].fingerprint)
            self.memo["blocks", name] = [block_of(*part) for part in file.tables_for(self.rows)]
        blocks: FieldBlocks = self.memo["blocks", name]
        return blocks

    def numbers(self, name: str) -> NDArray[np.float64]:
        """Return each one's number in a field, or NaN where it has none."""
        numbers = [block.greatest()[rows] for block, rows in self.blocks(name)]
        return np.concatenate([np.empty(0), *numbers])


@dataclass(frozen=True)
class Frames:
    """Reads parts of shards, with the markers of one mixture."""

    store: Store
    framing: Framing
    unmarked: Collection[str]  # the sources whose documents take no markers
    tokenizer: str | None = None  # its folder, if the hashes of texts are needed
    weights: Mapping[str, float] = field(default_factory=dict)  # of samples, by source

    def open(self, part: ShardSlice) -> "FramedSlice":
        return FramedSlice(self, part)


class FramedSlice:
    def __init__(self, frames: Frames, part: ShardSlice) -> None:
        self._store, self._part = frames.store, part
        self._weight = frames.weights.get(part.entry.source, 1)
        self._shard = Shard.open(frames.store, part.entry)
        index = self._shard.index(part.start, part.stop)
        if frames.tokenizer:
            index = with_hashes(frames.store, frames.tokenizer, part.entry, index)
        self._index = index
        is_marked, framing = part.entry.source not in frames.unmarked, frames.framing
        self._are_pairs = framing.has_pairs
        self._begin = framing.begin if is_marked else None
        self._begins = np.zeros(len(index), dtype=np.uint32)
        if self._begin is not None:
            self._begins += index["first"] != self._begin
        self._markers = self._begins + np.uint32(framing.end is not None and is_marked)
        if framing.end is not None and is_marked and self._shard.footer.notes.get(ENDS_IN_CONTROL):
            self._markers -= self._are_ended(framing.end)

    @cached_property
    def _offsets(self) -> Integers:
        """Where each document starts in the shard, and then where the last one ends."""
        part, step = self._part, len(self._index) + _SHARD_COST
        before = sum(
            int(self._shard.index(start, min(start + step, part.start))["length"].sum())
            for start in range(0, part.start, step)
        )
        return before + starts_of(self._index["length"])

    def _are_ended(self, end: int) -> Flags:
        """Say which completions have the end marker as their last token, or before a line's end."""
        ends, are_ended = self._offsets[1:], np.zeros(len(self._index), np.bool_)
        for start in range(int(self._offsets[0]), int(ends[-1]), _IDS_AT_ONCE):
            ids = self._shard.ids(start, min(start + _IDS_AT_ONCE, int(ends[-1])))
            places = start + np.flatnonzero(ids == end)
            documents = ends.searchsorted(places, "right")
            are_ended[documents[ends[documents] - places <= 2]] = True
        return are_ended

    def candidates(self) -> Candidates:
        part, index = self._part, self._index
        lengths = (index["length"] + self._markers).astype(np.int64)
        return Candidates(
            self._store,
            part.entry,
            index,
            lengths,
            part.annotations,
            self._are_pairs,
            self._weight,
            part.place,
        )

    def documents(self) -> Records:
        """Return the documents' records, with no bucket and no key yet."""
        part, shard, index = self._part, self._shard, self._index
        documents: NDArray[Any] = np.zeros(len(index), dtype=DOCUMENT)
        for name in ("hash_high", "hash_low", "first"):
            documents[name] = index[name]
        documents["shard"], documents["row"] = part.place, index["row"] + part.entry.first_row
        documents["offset"] = self._offsets[:-1]
        documents["body"], documents["has_mask"] = index["length"], shard.footer.is_chat
        if self._begin is not None:
            documents["begins"], documents["first"] = self._begins, self._begin
        documents["length"] = index["length"] + self._markers
        documents["trained"] = (
            index["trained"] + self._markers - self._begins * shard.footer.is_chat
        )
        return documents


@dataclass(frozen=True)
class PoolReader:
    """Lets the driver make a pass over a mixture's documents, on the workers."""

    pool: Pool
    frames: Frames
    scratch: str
    shards: Sequence[ShardEntry]
    annotations: AnnotationLinks
    chunk: int  # documents in one task
    watched: Sequence[ShardEntry] = ()  # of other sources, whose banned texts it must know too
    former: Sequence[ShardEntry] = ()  # of earlier stages, from files that have changed since

    def map(self, task: Callable[[Iterator[Candidates]], R], sources: Collection[str]) -> list[R]:
        """Run `task` on each chunk of the documents of some sources."""
        shards = [entry for entry in self.shards if entry.source in sources]
        chunks = shard_tasks(shards, self.annotations, self.chunk)
        return self.pool.map(partial(_on_candidates, self.frames, task), chunks)


def _on_candidates(
    frames: Frames, task: Callable[[Iterator[Candidates]], R], parts: list[ShardSlice]
) -> R:
    return task(frames.open(part).candidates() for part in parts)

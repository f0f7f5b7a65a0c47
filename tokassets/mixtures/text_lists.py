"""Documents outside a mixture's pool that a filter compares its own with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from tokassets.base.arrays import Records
from tokassets.mixtures.borrowing import Borrowed
from tokassets.mixtures.candidates import (
    Candidates,
    Flags,
    Frames,
    PoolReader,
    ShardSlice,
    shard_tasks,
)
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.mixtures.match_keys import (
    MatchKeys,
    PromptLinks,
    match_keys,
    prompt_links,
    text_keys,
    with_match_keys,
)
from tokassets.mixtures.usage import USE, UsageManifest
from tokassets.reading.spans import DOCUMENT, joined
from tokassets.reading.stream import ShardEntry
from tokassets.reading.text_hashes import lack_hashes
from tokassets.shards.row_values import PromptHashes
from tokassets.store.files import Store
from tokassets.store.manifest import FileRecord, read_listed
from tokassets.store.scratch import Slice, read_records

KeysTask = Callable[[], MatchKeys]  # runs in a worker


class TextList(ABC):
    @property
    @abstractmethod
    def documents(self) -> int: ...

    @property
    @abstractmethod
    def content(self) -> Any:
        """The list's part of the mixture's fingerprint."""

    @abstractmethod
    def tasks(self, reader: PoolReader, by_prompt: bool) -> list[KeysTask]:
        """Return the tasks that each give the match keys of a part of it."""


@dataclass(frozen=True)
class SourceTexts(TextList):
    """The documents of some shards."""

    shards: list[ShardEntry]

    @property
    def documents(self) -> int:
        return sum(entry.documents for entry in self.shards)

    @property
    def content(self) -> Any:
        return sorted(entry.content for entry in self.shards)

    def tasks(self, reader: PoolReader, by_prompt: bool) -> list[KeysTask]:
        chunks = shard_tasks(self.shards, reader.annotations, reader.chunk)
        return [partial(_keys_of_slices, reader.frames, by_prompt, parts) for parts in chunks]


class _Rejecting(Protocol):
    def rejects(self, documents: Candidates) -> Flags: ...

    def can_judge(self, documents: Candidates) -> bool: ...


@dataclass(frozen=True)
class RejectedTexts(TextList):
    """The documents that some prepared filters reject, in the pool or in watched shards.

    Its keys are `copy_keys`.
    """

    filters: Sequence[_Rejecting]
    judges_former: bool = False  # the shards of earlier stages whose files have changed too

    @property
    def documents(self) -> int:
        return 0  # unknown, and few beside the pool

    @property
    def content(self) -> Any:
        return None  # the filters are in the fingerprint already

    def tasks(self, reader: PoolReader, by_prompt: bool) -> list[KeysTask]:
        former = reader.former if self.judges_former and not by_prompt else ()
        groups = {False: [*reader.shards, *reader.watched], True: former}
        return [
            partial(self._keys, reader.frames, by_prompt, is_former, parts)
            for is_former, shards in groups.items()
            for parts in shard_tasks(shards, reader.annotations, reader.chunk)
        ]

    def _keys(
        self, frames: Frames, by_prompt: bool, is_former: bool, parts: list[ShardSlice]
    ) -> MatchKeys:
        rejected = []
        for opened in map(frames.open, parts):
            candidates = opened.candidates()
            filters = [one for one in self.filters if not is_former or one.can_judge(candidates)]
            is_rejected = np.logical_or.reduce([one.rejects(candidates) for one in filters])
            if is_rejected.any():
                rejected.append(opened.documents().compress(is_rejected))
        prompts = prompts_of(parts) if by_prompt else None
        return copy_keys(with_match_keys(frames.store, joined(rejected, DOCUMENT), prompts))


def copy_keys(documents: Records) -> MatchKeys:
    """Return keys that are equal only for equal texts, and in the range of their match keys."""
    return documents["match_high"], documents["hash_low"]


def prompts_of(parts: list[ShardSlice]) -> PromptLinks:
    label = PromptHashes().label
    return {part.place: (part.annotations[label], part.entry.first_row) for part in parts}


def _keys_of_slices(frames: Frames, by_prompt: bool, parts: list[ShardSlice]) -> MatchKeys:
    documents = joined([frames.open(part).documents() for part in parts], DOCUMENT)
    return _keys_of(frames.store, documents, prompts_of(parts) if by_prompt else None)


def _keys_of(store: Store, documents: Records, prompts: PromptLinks | None) -> MatchKeys:
    return match_keys(with_match_keys(store, documents, prompts))


@dataclass(frozen=True)
class IndexFile:
    """A file of a built mixture's documents."""

    folder: str
    name: str
    record: FileRecord

    def documents(self, store: Store) -> Records:
        """Return its records, each with the hash of its text."""
        records = np.frombuffer(read_listed(store, self.folder, self.name, self.record), DOCUMENT)
        if lack_hashes(records).any():
            return MixtureManifest.load(store, self.folder).table(store).hashed(records)
        return records


@dataclass(frozen=True)
class SplitTexts(TextList):
    """The documents of some splits of another mixture."""

    mixture: MixtureManifest
    splits: list[str]

    @property
    def files(self) -> list[IndexFile]:
        mixture = self.mixture
        names = [file.name for split in self.splits for file in mixture.details.splits[split].files]
        return [IndexFile(mixture.folder, name, mixture.files[name]) for name in names]

    @property
    def documents(self) -> int:
        return sum(self.mixture.details.splits[split].documents for split in self.splits)

    @property
    def content(self) -> Any:
        return sorted(file.record.sha256 for file in self.files)

    def tasks(self, reader: PoolReader, by_prompt: bool) -> list[KeysTask]:
        store, prompts = reader.frames.store, None
        if by_prompt:
            prompts = prompt_links(self.mixture.table(store).shards, reader.annotations)
        return [partial(_keys_of_file, store, file, prompts) for file in self.files]


def _keys_of_file(store: Store, file: IndexFile, prompts: PromptLinks | None) -> MatchKeys:
    return _keys_of(store, file.documents(store), prompts)


@dataclass(frozen=True)
class BorrowedTexts(TextList):
    """The documents of the validation that the mixture has from another."""

    borrowed: Borrowed

    @property
    def documents(self) -> int:
        return sum(len(documents) for _, documents in self.borrowed.splits.values())

    @property
    def content(self) -> Any:
        return self.borrowed.digest

    def tasks(self, reader: PoolReader, by_prompt: bool) -> list[KeysTask]:
        prompts = prompt_links(self.borrowed.shards, reader.annotations) if by_prompt else None
        splits = self.borrowed.splits.values()
        return [
            partial(_keys_of, reader.frames.store, documents, prompts) for _, documents in splits
        ]


@dataclass(frozen=True)
class ReadTexts(TextList):
    """The texts of which earlier stages have read anything."""

    readings: Sequence[UsageManifest]

    @property
    def documents(self) -> int:
        return (
            sum(file.bytes for one in self.readings for file in one.uses.values()) // USE.itemsize
        )

    @property
    def content(self) -> Any:
        return None  # the uses are in the fingerprint already

    def tasks(self, reader: PoolReader, by_prompt: bool) -> list[KeysTask]:
        files = ((one.folder, *file) for one in self.readings for file in one.uses.items())
        return [partial(_keys_of_uses, reader.frames.store, *file) for file in files]


def _keys_of_uses(store: Store, folder: str, name: str, record: FileRecord) -> MatchKeys:
    return text_keys(np.frombuffer(read_listed(store, folder, name, record), USE))


TEXT_KEY = np.dtype([("hash_high", "<u8"), ("hash_low", "<u8")])


@dataclass(frozen=True)
class FoundTexts(TextList):
    """Texts that a filter has left in scratch files, as records of `TEXT_KEY`."""

    files: Sequence[Slice]

    @property
    def documents(self) -> int:
        return sum(stop - start for _, start, stop in self.files)

    @property
    def content(self) -> Any:
        return None  # they follow from the filter's settings and the pool

    def tasks(self, reader: PoolReader, by_prompt: bool) -> list[KeysTask]:
        return [partial(_keys_in_scratch, reader.frames.store, file) for file in self.files]


def _keys_in_scratch(store: Store, file: Slice) -> MatchKeys:
    return text_keys(read_records(store, [file], TEXT_KEY))

"""What `open_dataset` returns: the rows of an index, read straight from the store."""

import operator
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawValue
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tokassets.reading.ahead import DatasetRow, ReadAhead, cached
from tokassets.reading.characters import trace_row
from tokassets.reading.gather import CheckedBodies
from tokassets.reading.spans import Rows
from tokassets.reading.stream import IndexAddress, Stream
from tokassets.store.history import READ_MARK_SECONDS, mark_read
from tokassets.tokenizers.frozen import Frozen


def validation_splits(splits: Iterable[str]) -> list[str]:
    return [split for split in splits if split.startswith("validation")]


class Dataset:
    """Rows are dicts of int64 arrays, with the columns of an export.

    It stays on the build that it opened, and checks every token that it reads.
    """

    def __init__(self, index: IndexAddress, split: str = "train") -> None:
        self._index = index
        self._split = split
        self._epoch = RawValue("q", 0)  # shared, so that running DataLoader workers see it change
        self._readers = {0: ReadAhead(index.stream(split))}  # by epoch
        self._bodies: dict[int, CheckedBodies] = {}  # by process, since each fills its own cache
        self._marked = time.time()  # when `gc` was last told that it is being read

    @property
    def fingerprint(self) -> str:
        """Pass it to `open_dataset` to open this very build again."""
        return self._index.folder.rpartition("/")[2]

    @property
    def epoch(self) -> int:
        return int(self._epoch.value)

    @property
    def splits(self) -> list[str]:
        return list(self._index.kind.load(self._index.store, self._index.folder).split_sizes())

    @property
    def tokenizer(self) -> Frozen:
        return self._stream().table.tokenizer

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, counted from 0. The length stays the same."""
        if not 0 <= operator.index(epoch) < 2**63:
            raise ValueError(f"epoch is {epoch}; epochs count from 0")
        self._epoch.value = epoch

    def _reader(self) -> ReadAhead:
        epoch = self.epoch
        if (reader := self._readers.get(epoch)) is None:
            reader = ReadAhead(self._index.stream(self._split, epoch))
            self._readers = {epoch: reader}
        return reader

    def _stream(self) -> Stream:
        return self._reader().stream

    def _shards(self) -> CheckedBodies:
        if (bodies := self._bodies.get(os.getpid())) is None:
            table = self._stream().table
            bodies = CheckedBodies(cached(table.store), table.shards.__getitem__)
            self._bodies = {os.getpid(): bodies}
        return bodies

    def __len__(self) -> int:
        return len(self._stream())

    def _place(self, index: int) -> int:
        count = len(self)
        if not -count <= operator.index(index) < count:
            raise IndexError(f"there is no row {index} among {count:,}")
        return int(index) % count

    def _row(self, index: int) -> Rows:
        row = self._place(index)
        return self._stream().rows(row, row + 1)

    def __getitem__(self, index: int) -> DatasetRow:
        return self.__getitems__([index])[0]

    def __getitems__(self, indexes: Sequence[int]) -> list[DatasetRow]:
        """Return a batch of rows. A DataLoader asks for them in this way."""
        if self._marked < time.time() - READ_MARK_SECONDS:
            self._marked = time.time()
            mark_read(self._index.store, self._index.folder)
        return self._reader().batch([*map(self._place, indexes)], self._shards())

    def trace(self, row: ArrayLike, position: ArrayLike | None = None) -> list[dict[str, Any]]:
        """Return the spans of a row in the present epoch, as `tokassets trace --json` gives them.

        With `position` there is one span for each position, in their order, with its `token` and
        `token_text`; `row` is then one row, or one for each. `character_start:character_stop` is
        the span, or the token, in the decoded document, and `is_verbatim` says that this is the
        very text that was read. Markers and padding have None.
        """
        table = self._stream().table
        if position is None:
            if np.ndim(row):
                raise TypeError("several rows need a `position`, one for each or one for all")
            return trace_row(table, self._row(np.asarray(row).item()).spans, None)
        pairs = [(operator.index(r), operator.index(p)) for r, p in np.broadcast(row, position)]
        wanted = defaultdict(list)
        for index, at in pairs:
            wanted[index].append(at)
        traced = {}
        for index, positions in wanted.items():
            rows = self._row(index)
            length = int(rows.spans["length"].sum())
            if outside := [at for at in positions if not 0 <= at < length]:
                raise IndexError(f"row {index} has positions 0 to {length - 1:,}, not {outside[0]}")
            traced[index] = iter(trace_row(table, rows.spans, positions))
        return [next(traced[index]) for index, _ in pairs]

    def with_split(self, split: str) -> "Dataset":
        """Return another of the `splits` of the same build."""
        return Dataset(self._index, split)

    def __getstate__(self) -> dict[str, Any]:
        # Shared memory can be pickled only for a process that is starting; a copy gets its own.
        epoch = self._epoch if get_spawning_popen() else self.epoch
        return vars(self) | {"_readers": {}, "_bodies": {}, "_epoch": epoch}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["_epoch"], int):
            self._epoch = RawValue("q", state["_epoch"])

    def __repr__(self) -> str:
        return f"<tokassets data set {self._index.folder} {self._split}: {len(self):,} rows>"

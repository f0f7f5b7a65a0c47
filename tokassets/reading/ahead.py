"""What makes a data set quick: gathering rows before they are asked for, and keeping downloads."""

import shutil
import tempfile
import threading
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tokassets.compute.disk_arrays import Spill
from tokassets.reading.gather import Bodies
from tokassets.reading.spans import WINDOW_ROWS
from tokassets.reading.stream import Columns, Stream
from tokassets.store.files import Store

DatasetRow = dict[str, NDArray[np.int64]]
_DOWNLOAD_BYTES = 4 << 20
_AHEAD_SPANS, _AHEAD_TOKENS = 1 << 17, 1 << 23  # about the most that is read ahead
_CACHE_BYTES = 8 << 30
_CACHE_SHARE = 8  # it takes at most one part in so many of the free disk


@dataclass(frozen=True)
class _Gathered:
    places: dict[int, int]  # of each row, in the columns
    columns: Columns
    following: int  # batches to gather next, if they keep their step


class ReadAhead:
    """A cache of rows that are gathered early.

    While batches follow at a constant step, each gather takes twice as many as the last.

    That covers a plain loop, each worker of a DataLoader, and each rank of a sampler.
    """

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._gathered = _Gathered({}, {}, 1)  # replaced whole, so threads may share the reader
        self._first = self._step = 0  # of the last batch

    def batch(self, rows: list[int], bodies: Bodies) -> list[DatasetRow]:
        if not rows:
            return []
        held, step = self._gathered, rows[0] - self._first
        if not all(map(held.places.__contains__, rows)):
            count = held.following if step == self._step > 0 else 1
            self._gathered = held = self._gather(rows, step, count, bodies)
        self._first = rows[0]
        self._step = step
        return [_row_of(held.columns, held.places[row]) for row in rows]

    def _gather(self, rows: list[int], step: int, count: int, bodies: Bodies) -> _Gathered:
        wanted = np.add.outer(step * np.arange(count), rows).ravel()
        taken = self.stream.take(wanted := wanted[wanted < len(self.stream)])
        columns = self.stream.columns(taken, bodies, self.stream.column_names)
        tokens = int(taken.spans["length"].sum())
        full = max(
            len(taken) / WINDOW_ROWS, len(taken.spans) / _AHEAD_SPANS, tokens / _AHEAD_TOKENS
        )
        places = dict(zip(wanted.tolist(), range(len(wanted)), strict=True))
        return _Gathered(places, columns, max(1, int(len(wanted) / len(rows) / max(0.5, full))))


def _row_of(columns: Columns, place: int) -> DatasetRow:
    return {
        name: column.values[column.bounds[place] : column.bounds[place + 1]].astype(np.int64)
        for name, column in columns.items()
    }


def cached(store: Store) -> Store:
    """Return the store, for one process to read shards from."""
    if store.is_local:
        return store
    free = shutil.disk_usage(tempfile.gettempdir()).free
    return _CachedStore(store.url, min(_CACHE_BYTES, free // _CACHE_SHARE))


@dataclass(frozen=True, eq=False)
class _CachedStore(Store):
    """Downloads large parts of files, each once, into a temporary file of about `room` bytes.

    Nothing is evicted: shuffled rows come back to every part, so each span would cost a whole one.
    What finds no room is read as it is asked for.
    """

    room: int
    _copies: Spill = field(default_factory=lambda: Spill(np.uint8))
    _places: dict[tuple[str, int], range] = field(default_factory=dict)  # by file and start
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        if stop is None:
            return super().read(name, start)
        parts = []
        for first in range(start - start % _DOWNLOAD_BYTES, stop, _DOWNLOAD_BYTES):
            if (places := self._downloaded(name, first)) is None:
                return super().read(name, start, stop)
            within = places[max(0, start - first) : stop - first]
            parts.append(self._copies.read(slice(within.start, within.stop)).data)
        return b"".join(parts)

    def _downloaded(self, name: str, first: int) -> range | None:
        with self._lock:
            if (name, first) not in self._places and (at := len(self._copies)) < self.room:
                content = super().read(name, first, first + _DOWNLOAD_BYTES)
                self._copies.append(np.frombuffer(content, np.uint8))
                self._places[name, first] = range(at, len(self._copies))
            return self._places.get((name, first))

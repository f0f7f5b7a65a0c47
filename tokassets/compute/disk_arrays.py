"""Arrays that stay on disk, and a sort of them in one process.

They are read a chunk at a time and never mapped, so only the chunks at hand are resident.
"""

import hashlib
import math
import os
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokassets.base.arrays import Integers, starts_of
from tokassets.compute.copies import Filler, copy_runs, fill_from
from tokassets.store.files import Store
from tokassets.store.manifest import FileRecord, damaged_file, record_of

CHUNK = 1 << 16
_PAGE = 256  # the sort holds one key in so many
_COPY_BYTES = 1 << 20


def chunk_for(count: int) -> int:
    """Return how many items a chunk has.

    A merge holds a page of every chunk, so a very large array takes larger ones.
    """
    return CHUNK * max(1, math.isqrt(count) >> 11)


def chunks(count: int, first: int = 0) -> Iterator[slice]:
    """Yield the slices that cut `count` items into chunks, from `first` on."""
    step, stop = chunk_for(count), first + count
    return (slice(start, min(start + step, stop)) for start in range(first, stop, step))


def numbers_in(chunk: slice) -> Integers:
    return np.arange(chunk.start, chunk.stop)


class _NamelessFile:
    """A temporary file that outlives no process, however that ends."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="tokassets-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, at: int, data: memoryview) -> None:
        while data:
            written = os.pwrite(self._file.fileno(), data, at)
            at, data = at + written, data[written:]

    def filler(self, base: int = 0) -> Filler:
        return partial(fill_from, self._file.fileno(), "A temporary file", base)


class DiskArray(ABC):
    """The items of some files, end to end. Threads and forked processes may read at once."""

    def __init__(self, dtype: DTypeLike, counts: list[int]) -> None:
        self.dtype = np.dtype(dtype)
        self.firsts = starts_of(np.array(counts))  # of each file, and then the end

    @abstractmethod
    def _opened(self, file: int) -> AbstractContextManager[Filler]: ...

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def __iter__(self) -> Iterator[NDArray[Any]]:
        """Yield its chunks."""
        return map(self.read, chunks(len(self)))

    def read(self, places: slice) -> NDArray[Any]:
        start, stop, _ = places.indices(len(self))
        items = np.empty(stop - start, self.dtype)
        rest = items.view(np.uint8).data
        while rest:
            file = int(self.firsts.searchsorted(start, "right")) - 1
            first, last = self.firsts[file : file + 2].tolist()
            size = (last - start) * self.dtype.itemsize
            with self._opened(file) as fill:
                fill((start - first) * self.dtype.itemsize, rest[:size])
            start, rest = last, rest[size:]
        return items

    def at(self, place: int) -> int:
        return int(self.read(slice(place, place + 1))[0])

    def runs(self, starts: Integers, counts: Integers) -> NDArray[Any]:
        """Return `counts[i]` items from each `starts[i]`, end to end. A run lies in one file."""
        if len(starts) == 1:
            return self.read(slice(starts[0], starts[0] + counts[0]))
        files, targets = self.firsts[:-1].searchsorted(starts, "right") - 1, starts_of(counts)
        items = np.empty(targets[-1], self.dtype)
        copy_runs(self._opened, files, starts - self.firsts[files], targets, counts, items)
        return items

    def take(self, places: Integers) -> NDArray[Any]:
        return self.runs(places, np.ones(len(places), dtype=np.int64))


class Spill(DiskArray):
    """An array in a temporary file. Only the process that made it appends to it."""

    def __init__(self, dtype: DTypeLike, parts: Iterable[NDArray[Any]] = ()) -> None:
        super().__init__(dtype, [0])
        self._file = _NamelessFile()
        for part in parts:
            self.append(part)

    def append(self, items: NDArray[Any]) -> None:
        data = np.ascontiguousarray(items, self.dtype).view(np.uint8).data
        self._file.write(len(self) * self.dtype.itemsize, data)
        self.firsts[-1] += len(items)

    def save(self, store: Store, name: str, *, durable: bool = False) -> FileRecord:
        digest = hashlib.sha256()
        with store.writing(name, durable=durable) as path, path.open("wb") as file:
            for chunk in self:
                digest.update(data := chunk.view(np.uint8).data)
                file.write(data)
        return FileRecord(len(self) * self.dtype.itemsize, digest.hexdigest())

    def _opened(self, file: int) -> AbstractContextManager[Filler]:
        return nullcontext(self._file.filler())


class ScratchArray(DiskArray):
    """The scratch files `STEM-0`, `STEM-1` and so on, of which any worker may read any part."""

    def __init__(self, store: Store, stem: str, dtype: DTypeLike, counts: list[int]) -> None:
        super().__init__(dtype, counts)
        self._store = store
        self._stem = stem

    def _opened(self, file: int) -> AbstractContextManager[Filler]:
        def fill(start: int, into: memoryview) -> None:
            [into[:]] = self._store.read_ranges(
                [(f"{self._stem}-{file}", start, start + len(into))]
            )

        return nullcontext(fill)


class ListedArray(DiskArray):
    """Files of an object. Each is checked against its record before any of it is read.

    A local file is open only during a read. A remote one is copied once.
    """

    def __init__(
        self, store: Store, folder: str, records: Mapping[str, FileRecord], dtype: DTypeLike
    ) -> None:
        self._store = store
        self._files = [(f"{folder}/{name}", record) for name, record in records.items()]
        size = np.dtype(dtype).itemsize
        super().__init__(dtype, [record.bytes // size for _, record in self._files])
        self._checked: dict[int, tuple[int, ...]] = {}  # each file as it was then
        self._copies = None if store.is_local else _NamelessFile()

    @contextmanager
    def _opened(self, file: int) -> Iterator[Filler]:
        name, _ = self._files[file]
        with ExitStack() as stack:
            try:
                fill = (
                    self._copied(file, self._copies) if self._copies else self._local(file, stack)
                )
            except FileNotFoundError:
                raise damaged_file(self._store, name) from None
            yield fill

    def _local(self, file: int, stack: ExitStack) -> Filler:
        path = self._store.location(self._files[file][0])
        stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
        status = os.fstat(descriptor)
        if self._checked.get(file) != (state := (status.st_ino, status.st_mtime_ns)):
            self._check(file, Path(path))
            self._checked[file] = state
        return partial(fill_from, descriptor, path, 0)

    def _copied(self, file: int, copies: _NamelessFile) -> Filler:
        # Each file has its own place, so forked readers that copy one write the same bytes there.
        base = int(self.firsts[file]) * self.dtype.itemsize
        if file not in self._checked:
            with self._store.reading(self._files[file][0]) as path, path.open("rb") as copy:
                self._check(file, path)
                while data := copy.read(_COPY_BYTES):
                    copies.write(base + copy.tell() - len(data), memoryview(data))
            self._checked[file] = ()
        return copies.filler(base)

    def _check(self, file: int, path: Path) -> None:
        name, record = self._files[file]
        if record_of(path) != record:
            raise damaged_file(self._store, name)


def starts_on_disk(lengths: Iterable[NDArray[Any]]) -> Spill:
    """Return `starts_of` the chunks of lengths, taken end to end."""
    starts = Spill(np.int64, [np.zeros(1)])
    for chunk in lengths:
        starts.append(starts.at(len(starts) - 1) + np.cumsum(chunk, dtype=np.int64))
    return starts


def sorted_by(
    runs: Iterable[tuple[NDArray[Any], NDArray[Any]]], dtype: DTypeLike = np.int64
) -> tuple[Spill, Spill]:
    """Sort chunks of keys, none below 0, with their values. Return both in the stable order.

    Each chunk is sorted and stored, and then all are merged in one pass.
    """
    keys, values = Spill(np.uint64), Spill(dtype)
    heads, edges = [], [0]
    for given, given_values in runs:
        order = stable_order(given)
        keys.append(ascending := given[order])
        values.append(given_values.take(order))
        heads.append(ascending[::_PAGE].astype(np.uint64))
        edges.append(len(keys))
    if (count := len(heads)) < 2:
        return keys, values
    numbers = np.arange(count)
    page_runs = numbers.repeat([*map(len, heads)])[stable_order(np.concatenate(heads))]
    done, reached, ends = np.array(edges[:-1]), np.array(edges[:-1]), np.array(edges[1:])
    merged_keys, merged_values, pages = Spill(np.uint64), Spill(dtype), 0
    for chunk in chunks(len(keys)):
        # Pages are read in the order of their first keys. All but the last of each run are then
        # full, and come before anything unread.
        needed = -(-chunk.stop // _PAGE) + count
        reached += _PAGE * np.bincount(page_runs[pages:needed], minlength=count)
        pages, counts = needed, np.minimum(reached, ends) - done
        at_hand = keys.runs(done, counts)
        order = stable_order(at_hand)[: chunk.stop - chunk.start]
        merged_keys.append(at_hand[order])
        merged_values.append(values.runs(done, counts).take(order))
        done += np.bincount(numbers.repeat(counts)[order], minlength=count)
    return merged_keys, merged_values


def stable_order(keys: NDArray[Any]) -> Integers:
    """Return the stable order of the keys.

    Two of NumPy's unstable sorts take less time than its stable one, but for keys of 16 bits.
    """
    if keys.dtype.kind in "iu" and len(keys) and 0 <= keys.min() <= keys.max() < 1 << 16:
        return keys.astype(np.uint16).argsort(kind="stable")
    order = keys.argsort()
    ascending = keys[order]
    if (is_new := ascending[1:] != ascending[:-1]).all():
        return order
    return np.sort(starts_of(is_new) << 32 | order) & (2**32 - 1)

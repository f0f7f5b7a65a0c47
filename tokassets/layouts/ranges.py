"""Which documents of a file of tokens start in a range of its bytes."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

import numpy as np
from numpy.typing import NDArray

from tokassets.base.errors import BadFile

CUT = "Copy it again"  # the remedy for a file that is cut short

ByteRange = tuple[int, int | None]  # a start and a stop; None is the end of the file
ArrayReader = Callable[[int, int], NDArray[np.int64]]  # gives a slice of an array


@dataclass(frozen=True)
class StoredRange:
    """The bytes of some whole documents."""

    start: int
    stop: int
    size: int  # of the file
    dtype: str | None  # None: nothing says
    lengths: NDArray[np.int64] | None = None  # in tokens. None: only markers part the documents
    has_header: bool = False  # of NumPy, which states the dtype


def array_in(file: IO[bytes], dtype: str, at: int) -> ArrayReader:
    """Return a reader of the array that begins at the byte `at` of a file."""
    width = np.dtype(dtype).itemsize

    def read(start: int, stop: int) -> NDArray[np.int64]:
        file.seek(at + start * width)
        return np.frombuffer(file.read((stop - start) * width), dtype).astype(np.int64)

    return read


def starting_in(wanted: ByteRange, size: int, count: int, byte_of: Callable[[int], int]) -> range:
    """Return which of `count` documents start in those bytes.

    Ranges that tile the file take each document once, even if its index is out of order.
    """
    start, stop = wanted
    first, last = (bisect_left(range(count), at, key=byte_of) for at in (start, stop or 0))
    return range(first if start else 0, count if stop in (None, size) else last)


def range_by_ends(
    ends: ArrayReader, count: int, wanted: ByteRange, size: int, name: str, widths: tuple[int, ...]
) -> StoredRange:
    """Return the range by the index `name`, which lists where each document ends, in tokens."""

    def start_of(document: int) -> int:
        return int(ends(document - 1, document)[0]) if document else 0

    tokens = start_of(count)
    if (width := next((w for w in widths if w * tokens == size), None)) is None:
        raise BadFile(
            f"it has {size:,} bytes, and {name} lists {tokens:,} tokens of "
            f"{' or '.join(map(str, widths))} bytes, so one of them is cut short. Copy both again"
        )
    documents = starting_in(wanted, size, count, lambda document: start_of(document) * width)
    first, last = documents.start, documents.stop
    start, stop = start_of(first), start_of(last)
    lengths = np.diff(ends(first, max(first, last)), prepend=start)
    if not 0 <= start <= stop <= tokens or first > last or (lengths < 0).any():
        raise BadFile(f"{name} is damaged: its documents are not in order. {CUT}")
    return StoredRange(start * width, stop * width, size, f"<u{width}", lengths)

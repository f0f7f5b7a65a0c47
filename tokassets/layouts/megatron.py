"""Megatron's indexed data set: a `.bin` of ids end to end, and its `.idx`.

MAGIC, version (u64), dtype code (u8), sequences S (u64), documents + 1 (u64),
lengths (i32[S]), byte offsets (i64[S]), the sequences at which documents start (i64[documents + 1])
"""

import struct
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import starts_of
from tokassets.base.errors import BadFile
from tokassets.compute.disk_arrays import chunks, numbers_in
from tokassets.layouts.ranges import CUT, ByteRange, StoredRange, array_in, starting_in
from tokassets.store.manifest import Amount

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def index_of(data: str) -> str:
    """Return the name of the index that goes with a `.bin`."""
    return f"{data.rpartition('.')[0]}.idx"


def labels_of(data: str) -> str | None:
    """Return the name of the `.bin` in which GPT-NeoX would keep the labels, as int32."""
    stem = data.removesuffix("_document.bin")
    return None if stem == data else f"{stem}_label_document.bin"


_Lengths = Callable[[slice], NDArray[Any]]


def index_parts(lengths: _Lengths, count: int, dtype: str) -> Iterator[NDArray[Any]]:
    """Yield the index of rows with these lengths, a chunk at a time. Each row is one document."""
    yield np.frombuffer(_HEADER.pack(_MAGIC, 1, _CODES[dtype], count, count + 1), np.uint8)
    yield from (lengths(chunk).astype("<i4") for chunk in chunks(count))
    before = 0
    for chunk in chunks(count):
        starts = before + starts_of(lengths(chunk))
        yield (starts[:-1] * np.dtype(dtype).itemsize).astype("<i8")
        before = starts[-1]
    yield from (numbers_in(chunk).astype("<i8") for chunk in chunks(count + 1))


def encode_index(lengths: NDArray[Any], dtype: str) -> bytes:
    return b"".join(
        part.tobytes() for part in index_parts(lengths.__getitem__, len(lengths), dtype)
    )


def lengths_in(index: Path, chunk: slice) -> NDArray[Any]:
    return np.fromfile(
        index, "<i4", chunk.stop - chunk.start, offset=_HEADER.size + 4 * chunk.start
    )


def checked_index(index: Path, bin_bytes: int) -> tuple[Amount, str]:
    """Return the rows and dtype of an index, if it is like ours and covers `bin_bytes`."""
    with index.open("rb") as file:
        if len(header := file.read(_HEADER.size)) < _HEADER.size:
            raise ValueError("the index is cut short")
        _, _, code, count, _ = _HEADER.unpack(header)
        dtype = _DTYPES.get(code)
        if dtype is None or index.stat().st_size != _HEADER.size + 20 * count + 8:
            raise ValueError("the index's header does not agree with its size")
        file.seek(0)
        lengths = partial(lengths_in, index)
        if any((lengths(chunk) <= 0).any() for chunk in chunks(count)) or any(
            file.read(due.nbytes) != due.tobytes() for due in index_parts(lengths, count, dtype)
        ):
            raise ValueError("the index's offsets do not agree with its lengths")
    tokens = sum(int(lengths(chunk).sum()) for chunk in chunks(count))
    if (covered := tokens * np.dtype(dtype).itemsize) != bin_bytes:
        raise ValueError(f"the index covers {covered:,} bytes, and the data has {bin_bytes:,}")
    return Amount(count, tokens), dtype


def _read_header(file: IO[bytes], name: str) -> tuple[str, int, int]:
    """Return an index's dtype, its number of sequences, and its number of documents plus one."""
    head, index_bytes = file.read(_HEADER.size), file.seek(0, 2)
    magic, version, code, count, edges = _HEADER.unpack(head.ljust(_HEADER.size, b"\0"))
    if magic != _MAGIC or version != 1:
        raise BadFile(f"{name} is not a Megatron index of version 1. {CUT}, or mend `format:`")
    if code not in _DTYPES:
        raise BadFile(f"{name} has the dtype code {code}, which is not one of whole numbers. {CUT}")
    if index_bytes != (expected := _HEADER.size + 12 * count + 8 * edges):
        state = "multimodal, which is not read" if index_bytes == expected + count else "cut short"
        raise BadFile(
            f"{name} has {index_bytes:,} bytes, and its header says {expected:,}, so it is "
            f"{state}. Copy or write it again"
        )
    return np.dtype(_DTYPES[code]).str.lstrip("|"), count, edges


def read_range(file: IO[bytes], wanted: ByteRange, size: int, name: str) -> StoredRange:
    """Return the documents that start in some bytes of a `.bin`, by any writer's index."""
    dtype, count, edges = _read_header(file, name)
    width = np.dtype(dtype).itemsize
    lengths = array_in(file, "<i4", _HEADER.size)
    offsets = array_in(file, "<i8", _HEADER.size + 4 * count)
    firsts: Any = array_in(file, "<i8", _HEADER.size + 12 * count)
    if edges <= 1:  # no document was ended, and Megatron reads each sequence as one
        firsts, edges = np.arange, count + 1
    damaged = BadFile(f"{name} is damaged: its lengths, offsets and documents disagree. {CUT}")
    end = int((offsets(count - 1, count) + lengths(count - 1, count) * width)[0]) if count else 0
    if end != size:
        raise BadFile(
            f"it has {size:,} bytes, and {name} lists {end:,} of {np.dtype(dtype).name}, so it is "
            "cut short or goes with another index. Copy both again"
        )

    def byte_of(document: int) -> int:
        if not 0 <= (sequence := int(firsts(document, document + 1)[0])) <= count:
            raise damaged
        return int(offsets(sequence, sequence + 1)[0]) if sequence < count else size

    documents = starting_in(wanted, size, edges - 1, byte_of)
    if (
        documents.start > documents.stop
        or byte_of(0)
        or firsts(0, 1)[0]
        or firsts(edges - 1, edges) != count
    ):
        raise damaged
    start, stop, bounds = (
        byte_of(documents.start),
        byte_of(documents.stop),
        firsts(documents.start, documents.stop + 1),
    )
    if (np.diff(bounds) < 0).any():
        raise damaged
    first, last = int(bounds[0]), int(bounds[-1])
    places = np.concatenate([[0], np.cumsum(lengths(first, last))])
    listed = np.append(offsets(first, last), stop)
    if (np.diff(places) < 0).any() or not np.array_equal(start + places * width, listed):
        raise damaged
    return StoredRange(start, stop, size, dtype, np.diff(places[bounds - first]))

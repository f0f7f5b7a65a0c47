"""Where the documents of a file of tokens lie, as its header and the files beside it say.

megatron  X.bin is ids end to end. X.idx has their dtype, each sequence's length and offset, and
          the sequences at which documents start
nanotron  X.ds is ids. X.ds.index has where each document ends, and X.ds.metadata `tokenizer|width`
olmo      X.npy is ids, with no header. A line of X.csv.gz, if it is there, starts `start,end`
llmc      X.bin is 256 int32 (magic, version, count, width), then ids. It has no index
"""

import gzip
import struct
import warnings
import zlib
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tokassets.sources import storage
from tokassets.sources.formats import refuse_other_content
from tokassets.sources.pieces import BadFile, Piece, digest

LLMC_HEADER_BYTES = 1024
LLMC_WIDTHS = {20240520: 2, 20240801: 4, 278895051: 0}  # by magic; 0: the header says
CUT = "Copy it again"
_MEGATRON = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_BLOCK_BYTES = 1 << 16


def index_of(location: str, format: str) -> str | None:
    stem = location.rpartition(".")[0]
    names = {"megatron": f"{stem}.idx", "nanotron": f"{location}.index", "olmo": f"{stem}.csv.gz"}
    return names.get(format)


def mask_of(location: str, format: str) -> str | None:
    """The file that would hold a byte for each token, 1 where it is trained."""
    folder, slash, name = location.rpartition("/")
    if format == "olmo" and "token_ids" in name:
        return folder + slash + name.replace("token_ids", "labels_mask")
    return f"{location}.loss" if format == "nanotron" else None


def companions(location: str, format: str) -> list[str]:
    """The files that may go with this one."""
    metadata = f"{location}.metadata" if format == "nanotron" else None
    return [*filter(None, (index_of(location, format), mask_of(location, format), metadata))]


def joint_version(location: str, format: str) -> str:
    """Changes when the file or one of its companions does; empty where that is not sure."""
    others = [other for other in companions(location, format) if storage.exists(other)]
    versions = [storage.present_version(file) for file in (location, *others)]
    return digest(*versions) if others and all(versions) else "" if others else versions[0]


@dataclass(frozen=True)
class StoredRange:
    """The bytes of a piece's documents."""

    start: int
    stop: int
    size: int  # of the file
    dtype: str | None  # None: nothing says
    lengths: NDArray[np.int64] | None = None  # in tokens. None: only markers part the documents


def token_range(location: str, piece: Piece) -> StoredRange:
    """With an index, of the documents that start in the piece's bytes; else those very bytes."""
    with storage.open_stored(location, block_bytes=_BLOCK_BYTES) as file:
        head, size = file.read(LLMC_HEADER_BYTES), file.seek(0, 2)
    if head.startswith(b"version https:"):
        refuse_other_content(head)
    if head.startswith(b"\x93NUMPY"):
        raise BadFile("it has a NumPy header, and should be bare ids. Write it with `tofile`")
    stop = size if piece.stop is None else piece.stop
    if piece.format == "llmc":
        return StoredRange(max(piece.start, LLMC_HEADER_BYTES), stop, size, _llmc_dtype(head, size))
    index = str(index_of(location, piece.format))
    if not storage.exists(index):
        if piece.format == "olmo":
            return StoredRange(piece.start, stop, size, None)
        raise BadFile(f"its index {_name(index)} is missing. Copy it too, or mend `format:`")
    if piece.format == "olmo":
        ends = _csv_ends(index, storage.present_version(index))
        return _by_ends(lambda a, b: ends[a:b], len(ends), piece, size, _name(index), (1, 2, 4, 8))
    with storage.open_stored(index, block_bytes=_BLOCK_BYTES) as file:
        if piece.format == "megatron":
            return _megatron(file, piece, size, _name(index))
        count, rest = divmod(file.seek(0, 2), 8)
        if rest:
            raise BadFile(f"{_name(index)} is cut short. {CUT}")
        widths = nanotron_metadata(location)[1]
        return _by_ends(_stored(file, "<i8", 0), count, piece, size, _name(index), widths)


def _name(location: str) -> str:
    return location.rpartition("/")[2]


def _stored(file: IO[bytes], dtype: str, at: int) -> Callable[[int, int], NDArray[np.int64]]:
    """Reads slices of an array that begins `at` a byte."""
    width = np.dtype(dtype).itemsize

    def read(start: int, stop: int) -> NDArray[np.int64]:
        file.seek(at + start * width)
        return np.frombuffer(file.read((stop - start) * width), dtype).astype(np.int64)

    return read


def _starting_in(piece: Piece, size: int, count: int, byte_of: Callable[[int], int]) -> range:
    """Which of `count` documents. Pieces that tile the file take each once, whatever the index."""
    first, last = (
        bisect_left(range(count), at, key=byte_of) for at in (piece.start, piece.stop or 0)
    )
    return range(first if piece.start else 0, count if piece.stop in (None, size) else last)


def _llmc_dtype(head: bytes, size: int) -> str:
    magic, _, count, width = struct.unpack_from("<4i", head.ljust(16))
    if magic not in LLMC_WIDTHS or (width := LLMC_WIDTHS[magic] or width) not in (2, 4):
        raise BadFile("it does not begin with llm.c's header. Mend `format:`")
    if size != (expected := LLMC_HEADER_BYTES + width * count):
        raise BadFile(
            f"it has {size:,} bytes, and its header says {expected:,}, so it is cut short or "
            f"damaged. {CUT}"
        )
    return f"<u{width}"


def nanotron_metadata(location: str) -> tuple[str | None, tuple[int, ...]]:
    """The tokenizer that it names, and the widths that its ids may have."""
    if not storage.exists(f"{location}.metadata"):
        return None, (2, 4)
    with storage.open_stored(f"{location}.metadata", seek=False) as file:
        line = file.read(_BLOCK_BYTES).decode(errors="replace").partition("\n")[0].strip()
    name, _, width = line.rpartition("|")
    return (name, (int(width),)) if width in ("2", "4") else (None, (2, 4))


@lru_cache(maxsize=1)
def _csv_ends(location: str, version: str) -> NDArray[np.int64]:
    """It cannot be entered in the middle, so a worker keeps it for the file's other pieces."""
    try:
        with (
            storage.open_stored(location, seek=False) as stored,
            gzip.open(stored, "rt", encoding="latin-1", newline="") as lines,
            warnings.catch_warnings(action="ignore"),  # of a file with no lines
        ):
            starts, ends = np.loadtxt(
                lines,
                np.int64,
                comments=None,
                delimiter=",",
                quotechar='"',
                usecols=(0, 1),
                ndmin=2,
            ).T
        expected = np.append(0, ends)[:-1]
        for row in np.flatnonzero(starts != expected)[:1]:
            raise ValueError(f"document {row:,} starts at {starts[row]}, and not {expected[row]}")
    except (ValueError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadFile(f"{_name(location)} is cut short or damaged ({error}). {CUT}") from None
    return np.ascontiguousarray(ends)


def _by_ends(
    ends: Callable[[int, int], NDArray[np.int64]],
    count: int,
    piece: Piece,
    size: int,
    name: str,
    widths: tuple[int, ...],
) -> StoredRange:
    def start_of(document: int) -> int:
        return int(ends(document - 1, document)[0]) if document else 0

    tokens = start_of(count)
    if (width := next((w for w in widths if w * tokens == size), None)) is None:
        raise BadFile(
            f"it has {size:,} bytes, and {name} lists {tokens:,} tokens of "
            f"{' or '.join(map(str, widths))} bytes, so one of them is cut short. Copy both again"
        )
    own = _starting_in(piece, size, count, lambda document: start_of(document) * width)
    start, stop = start_of(own.start), start_of(own.stop)
    lengths = np.diff(ends(own.start, max(own.start, own.stop)), prepend=start)
    if not 0 <= start <= stop <= tokens or own.start > own.stop or (lengths < 0).any():
        raise BadFile(f"{name} is damaged: its documents are not in order. {CUT}")
    return StoredRange(start * width, stop * width, size, f"<u{width}", lengths)


def _megatron(file: IO[bytes], piece: Piece, size: int, name: str) -> StoredRange:
    head, index_bytes = file.read(_MEGATRON.size), file.seek(0, 2)
    magic, version, code, count, edges = _MEGATRON.unpack(head.ljust(_MEGATRON.size, b"\0"))
    if magic != b"MMIDIDX\0\0" or version != 1:
        raise BadFile(f"{name} is not a Megatron index of version 1. {CUT}, or mend `format:`")
    if code not in _MEGATRON_DTYPES:
        raise BadFile(f"{name} has the dtype code {code}, which is not one of whole numbers. {CUT}")
    if index_bytes != (expected := _MEGATRON.size + 12 * count + 8 * edges):
        state = "multimodal, which is not read" if index_bytes == expected + count else "cut short"
        raise BadFile(
            f"{name} has {index_bytes:,} bytes, and its header says {expected:,}, so it is "
            f"{state}. Copy or write it again"
        )
    width = np.dtype(dtype := _MEGATRON_DTYPES[code]).itemsize
    lengths = _stored(file, "<i4", _MEGATRON.size)
    offsets = _stored(file, "<i8", _MEGATRON.size + 4 * count)
    firsts: Any = _stored(file, "<i8", _MEGATRON.size + 12 * count)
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

    own = _starting_in(piece, size, edges - 1, byte_of)
    if own.start > own.stop or byte_of(0) or firsts(0, 1)[0] or firsts(edges - 1, edges) != count:
        raise damaged
    start, stop, bounds = byte_of(own.start), byte_of(own.stop), firsts(own.start, own.stop + 1)
    if (np.diff(bounds) < 0).any():
        raise damaged
    first, last = int(bounds[0]), int(bounds[-1])
    places = np.concatenate([[0], np.cumsum(lengths(first, last))])
    listed = np.append(offsets(first, last), stop)
    if (np.diff(places) < 0).any() or not np.array_equal(start + places * width, listed):
        raise damaged
    return StoredRange(start, stop, size, dtype, np.diff(places[bounds - first]))

"""Pieces, the parts of files that are read and reused as a whole, and the rows that they yield."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson
import xxhash

from tokassets.documents.id_rows import IdRows
from tokassets.store.manifest import Record

UNNAMED_FILE = "(unnamed) "
RAW_BYTES = 2048  # of a rejected row
Row = dict[str, Any]
# A row's first line within its piece, from 1, or None; and its value, a `BadRow` or a run.
RawRow = tuple[int | None, Any]


class PlainRun(list[Any]):
    """The texts of consecutive rows of which none needs any care."""


RUNS = (PlainRun, IdRows)


class BadRow(Exception):
    """One row cannot be used, and the next can be found."""

    def __init__(self, reason: str, raw: bytes | str = "") -> None:
        super().__init__(reason)
        start = raw[:RAW_BYTES]
        if isinstance(start, str):
            start = start.encode(errors="backslashreplace")
        self.reason, self.raw = reason, start.decode(errors="backslashreplace")


class BadTemplate(BadRow):
    """A template passed a limit, as it would on other rows, so the row is never skipped."""


class Dropped(Exception):
    """A row has nothing to tokenize. The argument is the reason that it is counted under."""


@dataclass
class Cursor:
    """How far a parser has come in its piece."""

    chunk_bytes: int = 1 << 20  # how much to read at a time
    read: int = 0  # stored bytes fetched
    covered: int = 0  # stored bytes behind the rows that have been, or are being, yielded
    lines: int = 0
    columns: list[str] = field(default_factory=list)  # a file's own, repeats included
    notes: Counter[str] = field(default_factory=Counter)  # what was mended or passed over


@dataclass(frozen=True)
class Piece:
    """A whole file, the lines that start in a range of its bytes, or a range of its row groups."""

    path: str  # unique within the source, and free of any root folder
    index: int  # its place in the file
    size: int  # stored bytes
    identity: str  # of the content and its format; empty until identified
    format: str = "jsonl"
    start: int = 0  # a byte, or for Parquet a row group
    stop: int | None = None  # None: the whole file
    first_row: int = 0  # Parquet only
    version: str = ""  # from the server's ETag or blob hash; empty where content is hashed
    # The file is `member` below the source's path number `entry`, less its last `depth` parts.
    entry: int | None = 0  # None: below the root of a Hub repository
    depth: int = 0
    member: str = ""
    logged_folders: str | None = None  # such as `lang=en`, where only a table's log has them

    def with_identity(self, identity: str) -> "Piece":
        values: dict[str, Any] = vars(self) | {"identity": identity}
        return Piece(**values)  # several times as fast as `replace`


@dataclass(frozen=True)
class Bundle(Piece):
    """Small whole files, read as one piece. Its place is that of the first."""

    parts: tuple[Piece, ...] = ()


def bundle_of(parts: Sequence[Piece]) -> Piece:
    if len(parts) == 1:
        return parts[0]
    identity = digest([(part.path, part.identity) for part in parts])
    totals: Row = {"identity": identity, "size": sum(part.size for part in parts)}
    return Bundle(**vars(parts[0]) | totals, parts=tuple(parts))


def parts_of(piece: Piece) -> tuple[Piece, ...]:
    """Return the files of a bundle. Any other piece has none."""
    return piece.parts if isinstance(piece, Bundle) else ()


class Origin(Record):
    """What a source says of itself. All but the last three are for data sets on the Hub."""

    hub: str | None = None
    revision: str | None = None
    config: str | None = None
    split: str | None = None
    license: Any = None
    description: str | None = None
    url: str | None = None
    creator: str | None = None
    croissant: dict[str, Any] | None = None
    lists: list[str] | None = None  # a digest of each file that `keep` and `drop` name
    tokenizer: str | None = None  # the folder of the one that made its tokens


def digest(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(orjson.dumps(parts))


def identity_of(piece: Piece, content: str) -> str:
    """Return a piece's identity, given the hash of its bytes.

    Only a file's start may hold a BOM.
    """
    return digest(piece.format, piece.start == 0, piece.stop is None, content)


def unnamed(path: str) -> str:
    """Return what stands for a file's path where that must not be told."""
    return path if path.startswith(UNNAMED_FILE) else UNNAMED_FILE + digest(path)

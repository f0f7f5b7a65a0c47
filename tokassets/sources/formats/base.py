"""What every format of source files offers: suffixes, cutting, identity and rows."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import ClassVar

import xxhash

from tokassets.base.errors import BadFile
from tokassets.documents.imported import IdScheme
from tokassets.sources import storage
from tokassets.sources.decoding import (
    HEAD_BYTES,
    Chunks,
    as_utf8,
    decompressed,
    ends_lines_with_cr,
    has_compressed_name,
    has_plain_lines,
    peek,
)
from tokassets.sources.pieces import Cursor, Piece, RawRow, digest, identity_of

SOURCE_FORMATS: dict[str, "SourceFormat"] = {}  # by name; defining a subclass enters it
CHANGED = "it changed since it was listed, or while it was read. Build again once it is complete"


@dataclass(frozen=True)
class FormatOptions:
    """The settings of a source that formats read. `Source` describes each."""

    encoding: str | None = None
    rows: str | None = None
    quoting: bool = True
    columns: Sequence[str] | None = None
    labels: bool | str | None = None
    dtype: str | None = None
    scheme: IdScheme | None = None  # the markers and the tokenizer of a source of tokens


@dataclass
class Parser:
    """One reading of a piece. Iterating gives its rows, which are checked against its identity."""

    location: str
    piece: Piece
    options: FormatOptions
    wanted: Sequence[str]  # the fields that are read
    optional: Collection[str] = ()  # those of them that the recipe does not name
    whole_rows: bool = False  # all fields, not only the wanted ones
    exact_numbers: bool = True
    cursor: Cursor = field(default_factory=Cursor)
    columns: set[str] = field(default_factory=set)  # of a columnar file, read or not
    run_field: str | None = None  # all that is wanted of a row, so that rows may come in runs
    reads_masks: bool = False  # a columnar file's too, that may say what is trained
    watches: Callable[[str], bool] | None = None  # and those whose names this takes
    replaces_bad_text: bool = False  # a column's bytes that are not UTF-8 become U+FFFD

    def __iter__(self) -> Iterator[RawRow]:
        return SOURCE_FORMATS[self.piece.format].rows(self)

    def has_changed(self) -> bool:
        """Say whether the piece no longer holds what was listed."""
        piece, format = self.piece, SOURCE_FORMATS[self.piece.format]
        if not piece.identity or piece.entry is None:
            return False  # not identified, or of a fixed commit
        if piece.version:
            return format.version(self.location) != piece.version
        return format.identity(self.location, piece) != piece.identity

    def stored_bytes(self) -> Chunks:
        """Yield the piece's bytes, and end with an error unless they are those that were listed."""
        piece, hasher = self.piece, xxhash.xxh3_128()
        read_before = self.cursor.read  # of the earlier files of a bundle
        for chunk in storage.stored_chunks(self.location, piece, self.cursor):
            hasher.update(chunk)
            yield chunk
        if piece.version:
            if self.has_changed():
                raise BadFile(CHANGED)
            if self.cursor.read - read_before < piece.size:
                raise ConnectionError("the download ended early")
        elif piece.identity and identity_of(piece, hasher.hexdigest()) != piece.identity:
            raise BadFile(CHANGED)

    def content(self) -> Chunks:
        """Yield the bytes of a whole file, decompressed."""
        return decompressed(self.stored_bytes(), self.piece.path, self.cursor.chunk_bytes)

    def text(self) -> Chunks:
        """Yield the piece's text as UTF-8."""
        if self.piece.stop is None:
            return as_utf8(self.content(), self.options.encoding)
        return self.stored_bytes() if self.piece.start else as_utf8(self.stored_bytes(), "utf-8")


class SourceFormat(ABC):
    """A format is a subclass with a `name`. It needs only `suffixes` and `rows`."""

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]] = ()  # that select it, in lower case
    settings: ClassVar[Collection[str]] = ()  # which of `FormatOptions` only some formats take
    hub_loader: ClassVar[str] = ""  # the module of `datasets` that reads such files
    can_be_cut: ClassVar[bool] = False
    holds_tokens: ClassVar[bool] = False
    is_columnar: ClassVar[bool] = False  # it reads only the wanted fields, and has typed nulls
    finds_header: ClassVar[bool] = False  # the wanted fields decide which line is the header
    is_plain_text: ClassVar[bool] = False  # a row has only the field `text`
    is_one_row: ClassVar[bool] = False  # a whole file is one row
    can_be_bundled: ClassVar[bool] = False  # small files may be read one after another, as one

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            SOURCE_FORMATS[cls.name] = cls()

    @abstractmethod
    def rows(self, parser: Parser) -> Iterator[RawRow]:
        """Yield each row of `parser.piece` with its line. Raise `BadFile` if the rest is lost."""

    def cut(self, location: str, whole: Piece, step: int, options: FormatOptions) -> list[Piece]:
        """Return pieces of about `step` bytes, at places that depend on the file alone."""
        return [whole]

    def can_enter_at_any_line(self, head: bytes, options: FormatOptions) -> bool:
        """Say whether, in the file that begins so, each line is a row."""
        return False

    def content_hash(self, location: str, piece: Piece) -> str:
        hasher = xxhash.xxh3_128()
        for chunk in storage.stored_chunks(location, piece, Cursor()):
            hasher.update(chunk)
        return hasher.hexdigest()

    def identity(self, location: str, piece: Piece) -> str:
        """Return the identity of what the piece holds now."""
        return identity_of(piece, self.content_hash(location, piece))

    def companions(self, location: str) -> list[str]:
        """Return the files that may go with this one, such as its index."""
        return []

    def neighbours(self, location: str) -> list[str]:
        """Return the files of data that this one's rows may run on from, or into."""
        return []

    def version(self, location: str) -> str:
        """Return a value that changes with the file or its companions, or "" if none is sure to."""
        beside = (*self.companions(location), *self.neighbours(location))
        others = [other for other in beside if storage.exists(other)]
        versions = [storage.present_version(file) for file in (location, *others)]
        if not others:
            return versions[0]
        return digest(*versions) if all(versions) else ""


class LineFormat(SourceFormat):
    """A format whose files usually have a row on each line."""

    can_be_cut = True

    def can_enter_at_any_line(self, head: bytes, options: FormatOptions) -> bool:
        return has_plain_lines(head, options.encoding)

    def cut(self, location: str, whole: Piece, step: int, options: FormatOptions) -> list[Piece]:
        head = storage.read_head(location)
        if not (head and self.can_enter_at_any_line(head, options)):
            return [whole]
        return pieces_between(whole, range(step, whole.size, step))

    @staticmethod
    def head_and_text(parser: Parser) -> tuple[bytes, Chunks]:
        """Return the start of a whole file, or nothing for a part; and lines that end in 0x0A."""
        if parser.piece.stop is not None:
            return b"", parser.text()
        head, chunks = peek(parser.text(), HEAD_BYTES)
        if ends_lines_with_cr(head):
            return head.replace(b"\r", b"\n"), (chunk.replace(b"\r", b"\n") for chunk in chunks)
        return head, chunks


def pieces_between(whole: Piece, cuts: Iterable[int]) -> list[Piece]:
    """Return the pieces of a file that is cut at those bytes."""
    return [
        replace(whole, index=index, size=stop - start, start=start, stop=stop)
        for index, (start, stop) in enumerate(pairwise([0, *cuts, whole.size]))
    ]


def format_of(file_name: str) -> SourceFormat | None:
    """Return the format that a file's extension names, in any letter case."""
    stem, suffix = os.path.splitext(file_name.lower())
    if has_compressed_name(file_name):
        suffix = os.path.splitext(stem)[1]
    for format in SOURCE_FORMATS.values():
        if suffix in format.suffixes:
            return format
    return None


def formats_where(test: Callable[[SourceFormat], bool]) -> list[str]:
    return [name for name, format in SOURCE_FORMATS.items() if test(format)]

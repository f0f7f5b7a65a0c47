"""The rows of a piece in any format, checked against the content that was pinned."""

import codecs
import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import orjson
import xxhash

from tokassets.sources import formats, storage
from tokassets.sources.formats import Chunks, as_utf8, decompressed, line_runs, peek
from tokassets.sources.pieces import RAW_BYTES, BadFile, BadRow, Cursor, Piece, RawRow, identity_of
from tokassets.sources.tables import table_rows

_LONG_LINE = 4 << 20  # orjson reserves over ten times a line's length
_LONG_NUMBER = re.compile(rb"[:,\[]\s*-?\d{19}")  # orjson reads the largest integers as floats
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_UNDECODED = re.compile("[\udc80-\udcff]")
_TOO_DEEP = "the JSON nests too deeply"
_TOO_MANY = f"the row holds more than {formats.MAX_VALUES:,} JSON values; split it"
CHANGED = "it changed since it was listed, or while it was read. Build again once it is complete"


def json_lines(chunks: Chunks, cursor: Cursor, *, exact_numbers: bool) -> Iterator[RawRow]:
    loads, number = orjson.loads, 0
    for run in line_runs(chunks):
        if isinstance(run, BadRow):
            number += 1
            yield number, run
            continue
        for line in run:
            number += 1
            if len(line) < _LONG_LINE and not (exact_numbers and _LONG_NUMBER.search(line)):
                try:
                    value = loads(line)
                except orjson.JSONDecodeError:
                    pass
                else:
                    yield number, value
                    continue
            # Files joined by `cat` keep their marks.
            line = line.removeprefix(codecs.BOM_UTF8)
            if line and not line.isspace() and line != b"\x1a":
                yield number, _parse_carefully(line)
    cursor.lines = number


def _parse_carefully(line: bytes) -> Any:
    """Also reads what Python writes and orjson refuses: NaN and unpaired surrogates."""
    try:
        text = line.decode()
        return BadRow(_TOO_MANY, line) if _has_too_many_values(text) else json.loads(text)
    except UnicodeDecodeError:
        return BadRow(formats.NOT_TEXT, line)
    except RecursionError:
        return BadRow(_TOO_DEEP, line)
    except json.JSONDecodeError as error:
        ending = "" if line.endswith(b"\n") else "; the file may be cut short"
        return BadRow(f"not valid JSON ({error.msg}: column {error.pos + 1}){ending}", line)
    except ValueError:
        return BadRow("a number has too many digits", line)


def _has_too_many_values(text: str) -> bool:
    if len(text) <= formats.MAX_VALUES or sum(map(text.count, ",[{")) <= formats.MAX_VALUES:
        return False
    count = position = 0
    for string in _STRING.finditer(text):
        count += sum(text.count(sign, position, string.start()) for sign in ",[{")
        position = string.end()
        if count > formats.MAX_VALUES:
            return True
    return count + sum(text.count(sign, position) for sign in ",[{") > formats.MAX_VALUES


class _Scanner:
    """Reads JSON values one at a time, holding little more than the longest."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._decode = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode
        self._parse = json.JSONDecoder().raw_decode
        self._text, self._position, self._ended = "", 0, False
        self.line = 1

    def _extend(self) -> None:
        """At least double what is held, so that a long value is parsed only a few times."""
        parts = [self._text[self._position :]]
        if len(parts[0]) > formats.MAX_ROW_BYTES:
            raise BadFile(formats.TOO_LONG, self.line)
        wanted = min(len(parts[0]), formats.MAX_ROW_BYTES - len(parts[0]))
        while wanted >= 0 and not self._ended:
            chunk = next(self._chunks, None)
            self._ended = chunk is None
            parts.append(self._decode(chunk or b"", self._ended))
            wanted -= len(parts[-1])
        self._text, self._position = "".join(parts), 0

    def _move(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def sign(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            if space := _SPACE.match(self._text, self._position):
                self._move(space.end())
            if self._position < len(self._text) or self._ended:
                return self._text[self._position : self._position + 1]
            self._extend()

    def take(self, sign: str) -> bool:
        if found := self.sign() == sign:
            self._position += 1
        return found

    def row(self) -> RawRow:
        self.sign()
        while True:
            try:
                value, end = self._parse(self._text, self._position)
                if end + 2 < len(self._text) or self._ended:  # a number may go on
                    break
            except RecursionError:
                raise BadFile(_TOO_DEEP, self.line) from None
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if self._ended or not cut:
                    self._move(error.pos)
                    hint = "The file is cut short; fetch it again" if cut else "Mend the file"
                    raise BadFile(f"not valid JSON ({error.msg}). {hint}", self.line) from None
            except ValueError:
                raise BadFile("a number has too many digits", self.line) from None
            self._extend()
            if _has_too_many_values(self._text[: len(self._text) // 2]):
                raise BadFile(_TOO_MANY, self.line)
        line = self.line
        if _UNDECODED.search(self._text, self._position, end):
            value = BadRow(formats.NOT_TEXT, self._text[self._position : end])
        self._move(end)
        return line, value


def json_document(chunks: Chunks, cursor: Cursor) -> Iterator[RawRow]:
    scanner = _Scanner(chunks)
    while scanner.sign():
        if not scanner.take("["):
            yield scanner.row()
            continue
        while not scanner.take("]"):
            yield scanner.row()
            if not scanner.take(",") and scanner.sign() != "]":
                problem = "a comma is missing" if scanner.sign() else "the file is cut short"
                raise BadFile(f"not a valid JSON array: {problem}. Mend the file", scanner.line)
    cursor.lines = scanner.line


def content_identity(location: str, piece: Piece) -> str:
    """The identity of what the piece holds now."""
    if piece.format == "parquet" and piece.stop is not None:
        from tokassets.sources.columnar import hash_row_groups

        with storage.open_stored(location) as file:
            return identity_of(piece, hash_row_groups(file, piece))
    hasher = xxhash.xxh3_128()
    for chunk in storage.stored_chunks(location, piece, Cursor()):
        hasher.update(chunk)
    return identity_of(piece, hasher.hexdigest())


def has_changed(location: str, piece: Piece) -> bool:
    if not piece.identity or piece.entry is None:
        return False  # not pinned, or pinned to a commit
    if piece.version:
        return storage.present_version(location) != piece.version
    return content_identity(location, piece) != piece.identity


@dataclass
class Parser:
    location: str
    piece: Piece
    encoding: str | None
    wanted: Sequence[str]
    whole_rows: bool = False  # all fields, not only the wanted ones
    exact_numbers: bool = True
    cursor: Cursor = field(default_factory=Cursor)
    columns: set[str] = field(default_factory=set)  # of a columnar file, read or not

    def __iter__(self) -> Iterator[RawRow]:
        return self._columnar() if self.piece.format in formats.COLUMNAR else self._text()

    def _stored(self) -> Chunks:
        """The piece's bytes. It ends with an error unless they are the ones that were pinned."""
        piece, hasher = self.piece, xxhash.xxh3_128()
        for chunk in storage.stored_chunks(self.location, piece, self.cursor):
            hasher.update(chunk)
            yield chunk
        if piece.version:
            if has_changed(self.location, piece):
                raise BadFile(CHANGED)
            if self.cursor.read < piece.size:
                raise ConnectionError("the download ended early")
        elif piece.identity and identity_of(piece, hasher.hexdigest()) != piece.identity:
            raise BadFile(CHANGED)

    def _content(self) -> Chunks:
        return decompressed(self._stored(), self.piece.path, self.cursor.chunk_bytes)

    def _text(self) -> Iterator[RawRow]:
        piece, cursor = self.piece, self.cursor
        if piece.stop is not None:
            chunks = self._stored() if piece.start else as_utf8(self._stored(), "utf-8")
        else:
            chunks = as_utf8(self._content(), self.encoding)
        if piece.format == "files":
            return _whole_text(chunks)
        if piece.format in ("csv", "tsv"):
            return table_rows(chunks, cursor, piece.format, self.wanted)
        if piece.stop is None:
            head, chunks = peek(chunks, formats.HEAD_BYTES)
            if formats.ends_lines_with_cr(head):
                head = head.replace(b"\r", b"\n")
                chunks = (chunk.replace(b"\r", b"\n") for chunk in chunks)
            if piece.format != "lines" and formats.is_json_document(head, piece.format):
                return json_document(chunks, cursor)
        if piece.format == "lines":
            return _text_lines(chunks, cursor)
        return json_lines(chunks, cursor, exact_numbers=self.exact_numbers)

    def _columnar(self) -> Iterator[RawRow]:
        from tokassets.sources.columnar import arrow_rows, parquet_rows

        with ExitStack() as stack:
            in_place = self.piece.stop is not None
            if not in_place and storage.is_local(self.location):
                head = storage.read_head(self.location) or b""
                formats.refuse_other_content(head)
                in_place = not formats.compression_of(head)
            if in_place:
                file = stack.enter_context(storage.open_stored(self.location))
            else:
                file = stack.enter_context(tempfile.TemporaryFile(prefix="tokassets-"))
                file.writelines(self._content())
                file.seek(0)
            before = storage.is_local(self.location) and storage.present_version(self.location)
            parse = parquet_rows if self.piece.format == "parquet" else arrow_rows
            wanted = None if self.whole_rows else self.wanted
            yield from parse(file, self.piece, self.cursor, wanted, self.columns)
            if in_place and has_changed(self.location, self.piece):
                raise BadFile(CHANGED)
            if before and before != storage.present_version(self.location):
                raise BadFile(CHANGED)


def _text_lines(chunks: Chunks, cursor: Cursor) -> Iterator[RawRow]:
    for run in line_runs(chunks):
        if isinstance(run, BadRow):
            cursor.lines += 1
            yield cursor.lines, run
            continue
        for line in run:
            cursor.lines += 1
            if line.isspace():
                continue
            try:
                text = line.removesuffix(b"\n").removesuffix(b"\r").decode()
            except UnicodeDecodeError:
                yield cursor.lines, BadRow(formats.NOT_TEXT, line)
            else:
                yield cursor.lines, {"text": text}


def _whole_text(chunks: Chunks) -> Iterator[RawRow]:
    content = bytearray()
    for chunk in chunks:
        content += chunk
        if len(content) > formats.MAX_ROW_BYTES:
            yield 1, BadRow(formats.TOO_LONG, bytes(content[:RAW_BYTES]))
            return
    try:
        row: RawRow = (1, {"text": content.decode()})
    except UnicodeDecodeError as error:
        near = bytes(content[error.start : error.start + RAW_BYTES])
        row = (content.count(b"\n", 0, error.start) + 1, BadRow(formats.NOT_TEXT, near))
    del content
    yield row

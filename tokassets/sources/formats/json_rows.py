"""Rows of JSON: one to a line, or the items of an array, which is never held whole."""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, ClassVar

import orjson

from tokassets.base.errors import BadFile
from tokassets.sources import decoding
from tokassets.sources.decoding import HEAD_BYTES, Chunks, line_runs
from tokassets.sources.formats.base import FormatOptions, LineFormat, Parser
from tokassets.sources.pieces import BadRow, Cursor, PlainRun, RawRow
from tokassets.sources.split_fields import split_fields

_LONG_LINE = 4 << 20  # orjson reserves over ten times a line's length
_LONG_NUMBER = re.compile(rb"[:,\[]\s*-?\d{19}")  # orjson reads the largest integers as floats
_DIGITS_AS_0 = bytes.maketrans(b"123456789", b"0" * 9)
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_UNDECODED = re.compile("[\udc80-\udcff]")
_TOO_DEEP = "the JSON nests too deeply"
_TOO_MANY = f"the row holds more than {decoding.MAX_VALUES:,} JSON values; split it"


class JsonRows(LineFormat):
    name = "jsonl"
    suffixes: ClassVar[tuple[str, ...]] = (".jsonl", ".ndjson", ".ldjson", ".jsonlines", ".jl")
    settings = ("rows",)
    hub_loader = "json"
    can_be_bundled = True

    def is_document(self, head: bytes) -> bool:
        """Say whether rows are an array's items or indented objects, and not one to a line."""
        return bool(re.match(rb"\[\s*(\{|\]|$)|\{[ \t]*[\r\n]\s*\"", head[:HEAD_BYTES].lstrip()))

    def can_enter_at_any_line(self, head: bytes, options: FormatOptions) -> bool:
        is_document = self.is_document(head.removeprefix(codecs.BOM_UTF8))
        return super().can_enter_at_any_line(head, options) and not (options.rows or is_document)

    def rows(self, parser: Parser) -> Iterator[RawRow]:
        head, chunks = self.head_and_text(parser)
        if parser.piece.stop is None and (parser.options.rows or self.is_document(head)):
            return json_document(chunks, parser.cursor, parser.options.rows)
        run_field = None if parser.options.scheme else parser.run_field
        return json_lines(
            chunks, parser.cursor, exact_numbers=parser.exact_numbers, run_field=run_field
        )


class Json(JsonRows):
    name = "json"
    suffixes = (".json",)

    def is_document(self, head: bytes) -> bool:
        head = head[:HEAD_BYTES].lstrip()
        first, newline, _ = head.partition(b"\n")
        spans_lines = bool(newline) and not first.rstrip().endswith(b"}")
        return super().is_document(head) or head.startswith(b"[") or spans_lines


def json_lines(
    chunks: Chunks, cursor: Cursor, *, exact_numbers: bool, run_field: str | None = None
) -> Iterator[RawRow]:
    """Yield the row of each line.

    With `run_field`, lines that all have a text there may come as one `PlainRun`.
    """
    loads, number = orjson.loads, 0
    for run in line_runs(chunks):
        if isinstance(run, BadRow):
            number += 1
            yield number, run
            continue
        if run_field and (texts := _texts_of(run, run_field)):
            yield number + 1, texts
            number += len(texts)
            continue
        for line in run:
            number += 1
            if len(line) < _LONG_LINE and not (exact_numbers and _has_long_number(line)):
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


def _has_long_number(line: bytes) -> bool:
    return b"0" * 19 in line.translate(_DIGITS_AS_0) and _LONG_NUMBER.search(line) is not None


def _texts_of(lines: list[bytes], field: str) -> PlainRun | None:
    """Return the lines' texts, if all have one.

    orjson refuses unpaired surrogates, so these can all be encoded.
    """
    if max(map(len, lines), default=0) >= _LONG_LINE:
        return None
    try:
        if lines and split_fields(orjson.loads(lines[0])):
            return None
        texts = PlainRun(map(itemgetter(field), map(orjson.loads, lines)))
    except (orjson.JSONDecodeError, KeyError, TypeError):
        return None
    return texts if all(texts) and {*map(type, texts)} == {str} else None


def _parse_carefully(line: bytes) -> Any:
    """Parse a line, with what Python writes and orjson refuses: NaN and unpaired surrogates."""
    try:
        text = line.decode()
        return BadRow(_TOO_MANY, line) if _has_too_many_values(text) else json.loads(text)
    except UnicodeDecodeError:
        return BadRow(decoding.NOT_TEXT, line)
    except RecursionError:
        return BadRow(_TOO_DEEP, line)
    except json.JSONDecodeError as error:
        ending = "" if line.endswith(b"\n") else "; the file may be cut short"
        return BadRow(f"not valid JSON ({error.msg}: column {error.pos + 1}){ending}", line)
    except ValueError:
        return BadRow("a number has too many digits", line)


def _has_too_many_values(text: str) -> bool:
    if len(text) <= decoding.MAX_VALUES or sum(map(text.count, ",[{")) <= decoding.MAX_VALUES:
        return False
    count = position = 0
    for string in _STRING.finditer(text):
        count += sum(text.count(sign, position, string.start()) for sign in ",[{")
        position = string.end()
        if count > decoding.MAX_VALUES:
            return True
    return count + sum(text.count(sign, position) for sign in ",[{") > decoding.MAX_VALUES


class _Scanner:
    """Reads JSON values one at a time, holding little more than the longest."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._decode = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode
        self._parse = json.JSONDecoder().raw_decode
        self._text, self._position, self._ended = "", 0, False
        self.line = 1
        self.has_texts = False  # the last array began with a string

    def _extend(self) -> None:
        """Read at least as much again as is held, so that a long value is parsed only a few
        times.
        """
        parts = [self._text[self._position :]]
        if len(parts[0]) > decoding.MAX_ROW_BYTES:
            raise BadFile(decoding.TOO_LONG, self.line)
        wanted = min(len(parts[0]), decoding.MAX_ROW_BYTES - len(parts[0]))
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
        """Return the next character that is not white space, or "" at the end."""
        while True:
            if space := _SPACE.match(self._text, self._position):
                self._move(space.end())
            if self._position < len(self._text) or self._ended:
                return self._text[self._position : self._position + 1]
            self._extend()

    def take(self, sign: str) -> bool:
        if ids_chunk := self.sign() == sign:
            self._position += 1
        return ids_chunk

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
            value = BadRow(decoding.NOT_TEXT, self._text[self._position : end])
        self._move(end)
        return line, value


def json_document(chunks: Chunks, cursor: Cursor, key: str | None) -> Iterator[RawRow]:
    """Yield the rows of each value in the file, or those under its `key`."""
    scanner = _Scanner(chunks)
    while scanner.sign():
        yield from _rows_under(scanner, key.split(".") if key else [])
        if scanner.has_texts and not key and scanner.sign():
            raise BadFile(
                "it holds several lists of strings, and each may be one document or several. "
                "Write each document as an object",
                scanner.line,
            )
    cursor.lines = scanner.line


def _rows_under(scanner: _Scanner, keys: Sequence[str]) -> Iterator[RawRow]:
    if not scanner.take("["):
        yield from _member(scanner, keys) if keys else [scanner.row()]
        return
    scanner.has_texts = holds_texts = scanner.sign() == '"'
    for _ in _items(scanner, "]"):
        if keys:
            yield from _member(scanner, keys)
        else:
            line, value = scanner.row()
            yield line, {"text": value} if holds_texts and isinstance(value, str) else value


def _member(scanner: _Scanner, keys: Sequence[str]) -> Iterator[RawRow]:
    line, names = scanner.line, []
    for _ in _items(scanner, "}") if scanner.take("{") else ():
        names.append(str(scanner.row()[1]))
        if not scanner.take(":"):
            raise BadFile(
                "not a valid JSON object: a colon is missing. Mend the file", scanner.line
            )
        if names[-1] == keys[0]:
            yield from _rows_under(scanner, keys[1:])
        else:
            scanner.row()
    if keys[0] not in names:
        held = ", ".join(names[:20]) or "no keys"
        raise BadFile(f"there is no key {keys[0]!r}; this value has {held}. Mend `rows`", line)


def _items(scanner: _Scanner, closing: str) -> Iterator[None]:
    """Stop before each item of the array or object that was just opened."""
    while not scanner.take(closing):
        yield
        if not scanner.take(",") and scanner.sign() != closing:
            problem = "a comma is missing" if scanner.sign() else "the file is cut short"
            kind = "array" if closing == "]" else "object"
            raise BadFile(f"not a valid JSON {kind}: {problem}. Mend the file", scanner.line)

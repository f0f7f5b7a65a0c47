"""Small files that a recipe names: lists of values and tables, as people save them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import xxhash

from tokassets.base.errors import BadFile, DataError
from tokassets.base.findings import Question
from tokassets.base.retries import retrying
from tokassets.base.settings import locate
from tokassets.sources import decoding, storage
from tokassets.sources.conditions import Match
from tokassets.sources.formats.base import FormatOptions
from tokassets.sources.formats.tables import table_rows
from tokassets.sources.pieces import BadRow, Cursor, Row

if TYPE_CHECKING:
    from tokassets.sources.listed import Listed

MAX_LIST_BYTES = 10**9
_STEP = 1 << 24
_MOST_COMMENT_BYTES = 1 << 16  # a larger list is not read just to see that it has values
_TOP_LINES = 50  # how far down a header may be
_SEPARATOR = re.compile(rb"[,;\t|]")
_SECOND_CELL = re.compile(rb"[,;\t|]\s*[^\s,;|#]")
_ONE_CELL = re.compile(rb'"([^"]|"")*"$|(0\.0\.0\.0|127\.0\.0\.1|::1?)\s')  # or of a hosts file
_SOURCE_SETTING = re.compile(r"[;,.]? (or )?[Ss]et `(encoding|format|quoting).*")


@dataclass(frozen=True)
class NamedFile:
    location: str
    content: bytes = field(repr=False)

    @classmethod
    def read(cls, path: str, folder: Path) -> Self:
        location = locate(path, folder)

        def fetch() -> bytes:
            with storage.explaining(location), storage.open_stored(location, seek=False) as file:
                is_long = storage.is_local(location) and Path(location).stat().st_size
                if is_long > MAX_LIST_BYTES:
                    raise _too_long(location)
                return _joined(iter(lambda: file.read(_STEP), b""), location)

        return cls(location, retrying(fetch, "reading a list"))

    @property
    def name(self) -> str:
        return self.location.rpartition("/")[2].partition("?")[0]

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.content)

    def error(self, problem: str, line: int | None = None) -> DataError:
        place = self.location + (f", line {line}" if line else "")
        return DataError(f"{place}: {problem}.")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (BadFile, BadRow) as bad:
            reason = _SOURCE_SETTING.sub("; save it as plain UTF-8 text", bad.reason)
            raise self.error(reason, getattr(bad, "line", None)) from None

    @cached_property
    def text(self) -> bytes:
        """The file's text, as UTF-8."""
        with self._explaining():
            chunks = decoding.decompressed(iter([self.content]), self.location, _STEP)
            text = _joined(decoding.as_utf8(chunks, None), self.location)
        try:
            text.isascii() or text.decode()
        except UnicodeDecodeError as error:
            line = text.count(b"\n", 0, error.start) + 1
            raise self.error("it is not UTF-8; save it as UTF-8", line) from None
        return text

    def whole_rows(self, columns: Sequence[str]) -> Iterator[tuple[int | None, Row]]:
        """Yield each row of a table with its line. The header is found by any of `columns`."""
        with self._explaining():
            for line, row in table_rows(iter([self.text]), Cursor(), columns, FormatOptions()):
                if isinstance(row, BadRow):
                    raise BadFile(row.reason, line)
                yield line, row

    def rows(self, columns: Sequence[str]) -> Iterator[tuple[int | None, Row]]:
        """Yield each row's line and its unpadded cells, from a table that has those columns."""
        for line, row in self.whole_rows(columns):
            if lacking := [name for name in columns if name not in row]:
                raise self.error(
                    f"it has no column {lacking[0]!r}, only {', '.join(map(repr, row))}. Give "
                    f"it a header that names {', '.join(columns)}"
                )
            yield line, {name: row[name].strip() for name in columns}

    def header(self, columns: Sequence[str]) -> list[str]:
        """Return the names of a table's columns, some of which may be the same."""
        cursor = Cursor()
        with self._explaining():
            next(table_rows(iter([self.text]), cursor, columns, FormatOptions()), None)
        return [*(cursor.columns or ())]

    def values(self, name: str, match: Match | None) -> "Listed":
        """Return what is listed: on each line, or in the column of the field `name`."""
        from tokassets.sources.list_lines import read_lines  # these need Arrow
        from tokassets.sources.listed import Listed

        lines, numbers = self.lines(name)

        def refuse(problem: str, place: int) -> DataError:
            return self.error(problem, numbers[place])

        return Listed.of(read_lines(lines, match, refuse), match)

    def is_empty(self, name: str, match: Match | None) -> bool:
        return len(self.content) < _MOST_COMMENT_BYTES and self.values(name, match).is_empty

    def emptiness(self) -> Question:
        """Return the question that a list with no values raises."""
        return Question(
            "empty_list",
            f"The list {self.name} has 0 values, so it matches nothing",
            "Check that it was saved or downloaded whole.",
        )

    def lines(self, name: str) -> tuple[list[bytes], Sequence[int | None]]:
        """Return the lines below any header, and their numbers."""
        first = 1
        lines = [*map(bytes.strip, self.text.splitlines())]
        names = {name.lower().encode(): name, name.rpartition(".")[2].lower().encode(): name}
        for place, line in enumerate(lines[:_TOP_LINES]):
            cells = [cell.strip(b' "') for cell in _SEPARATOR.split(line)]
            column = next((cell for cell in cells if cell.lower() in names), None)
            if column and len(cells) > 1 and not line.startswith(b"#"):
                rows = [*self.rows([column.decode()])]
                return [row[column.decode()].encode() for _, row in rows], [n for n, _ in rows]
            if column and (place < 1 or not lines[place - 1] or b" " in lines[place - 1]):
                del lines[: place + 1]
                first += place + 1
                break
        top = [line for line in lines[:_TOP_LINES] if line and not line.startswith(b"#")]
        if top and re.match(rb'\[\s*("|{|\d|$)|{\s*("|$)', top[0]):
            raise self.error("it looks like JSON; give one value a line")
        is_table = self.location.lower().endswith((".csv", ".tsv")) or b"\t" in b"".join(top)
        wide = [line for line in top if _SECOND_CELL.search(line) and not _ONE_CELL.match(line)]
        if is_table and 2 * len(wide) > len(top):
            raise self.error(
                f"it has several columns, and no header names {name!r}. Add one, or give one "
                "value a line"
            )
        return lines, range(first, first + len(lines))


def _too_long(location: str) -> DataError:
    return DataError(
        f"{location} is over {MAX_LIST_BYTES:,} bytes, the most for a list. "
        "Mark those rows with a field, and name the field."
    )


def _joined(chunks: decoding.Chunks, location: str) -> bytes:
    parts, size = [], 0
    for chunk in chunks:
        parts.append(chunk)
        if (size := size + len(chunk)) > MAX_LIST_BYTES:
            raise _too_long(location)
    return b"".join(parts)

"""Rows of CSV and TSV, as spreadsheets and scripts write them. Every value stays text."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice
from typing import Any, ClassVar

from tokassets.base.errors import BadFile
from tokassets.sources import decoding
from tokassets.sources.decoding import Chunks, line_runs
from tokassets.sources.formats.base import FormatOptions, Parser, SourceFormat
from tokassets.sources.pieces import BadRow, Cursor, RawRow

_HEADER_LINES = 50  # how far down the header may be
_UNDECODED = re.compile("[\udc80-\udcff]")


class Csv(SourceFormat):
    name = "csv"
    suffixes: ClassVar[tuple[str, ...]] = (".csv",)
    settings = ("columns", "quoting")
    hub_loader = "csv"
    finds_header = True
    delimiters: ClassVar[str] = ",;\t|"  # the usual one first

    def rows(self, parser: Parser) -> Iterator[RawRow]:
        return table_rows(
            parser.text(),
            parser.cursor,
            parser.wanted,
            parser.options,
            self.delimiters,
            parser.optional,
        )


class Tsv(Csv):
    name = "tsv"
    suffixes = (".tsv", ".tab")
    delimiters = "\t,;|"


def table_rows(
    chunks: Chunks,
    cursor: Cursor,
    wanted: Sequence[str],
    options: FormatOptions,
    delimiters: str = Csv.delimiters,
    optional: Collection[str] = (),
) -> Iterator[RawRow]:
    """Yield the rows of a table. Only an `optional` field may name several of its columns."""
    csv.field_size_limit(decoding.MAX_ROW_BYTES)
    lines = _lines(chunks, cursor)
    top = list(islice(lines, _HEADER_LINES))
    if not any(line.strip() for line in top):
        top += islice((line for line in lines if line.strip()), 1)
    quoting: Any = csv.QUOTE_MINIMAL if options.quoting else csv.QUOTE_NONE
    header = names = list(options.columns or [])
    if names:
        above, delimiter = _find_start(top, delimiters, len(names), quoting)
    else:
        above, delimiter = _find_header(top, delimiters, wanted)
        if titles := sum(1 for line in top[:above] if line.strip(f"{delimiter} \t\r\n")):
            cursor.notes["lines_above_header"] += titles
    record: list[str] = []  # the lines of the row being read
    number = above + 1

    def feed() -> Iterator[str]:
        size = 0
        for line in chain(top[above:], lines):
            size = size + len(line) if record else len(line)
            if size > decoding.MAX_ROW_BYTES:
                raise BadFile(
                    f"{decoding.TOO_LONG}, close its quote, or set `quoting: false`", number
                )
            record.append(line)
            yield line

    # "a, b" in the header shows that the space is part of the separator.
    line = "".join(top[above : above + 1])
    spaced = not names and 0 < line.count(f"{delimiter} ") == line.count(delimiter)
    reader = csv.reader(
        feed(), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=spaced
    )
    while True:
        number += len(record)
        record.clear()
        try:
            cells = next(reader, None)
        except csv.Error as error:
            reason = (
                f"its quotes do not pair ({error}); set `quoting: false` if they are ordinary "
                'characters, or quote the cell and write " in it as ""'
            )
            if '\\"' in record[-1] and delimiter != "\t":
                reason = (
                    'its quotes have a backslash before them; write the file with "" for a quote, '
                    "as Spark does with the option `escape='\"'`"
                )
            if len(record) > 1 or not header or "end of data" in str(error):
                raise BadFile(f"{reason}. Or the file is cut short", number) from None
            if delimiter != "\t":
                yield number, BadRow(reason, record[0])
                continue
            cells = record[0].rstrip("\r\n").split("\t")  # most TSV has no quoting
            cursor.notes["stray_quotes"] += 1
        if cells is None:
            return
        raw = "".join(record)
        if delimiter == "\t" and _are_whole_rows(record, len(names)):
            cursor.notes["stray_quotes"] += 1
        if not raw.strip(f"{delimiter} \t\r\n\x1a") or (len(cells) > 1 and not any(cells)):
            continue
        if not raw.isascii() and _UNDECODED.search(raw):
            if not header:
                raise BadFile(decoding.NOT_TEXT, number)
            yield number, BadRow(decoding.NOT_TEXT, raw)
        elif not header:
            header, names = cells, _names(cells, wanted, optional, number)
            cursor.columns = names
        elif len(header) > 1 and [cells[0].lstrip("\ufeff"), *cells[1:]] == header:
            cursor.notes["repeated_headers"] += 1  # files were joined
        elif _is_another_header(cells, header):
            header, names = cells, _names(cells, wanted, optional, number)
            cursor.notes["repeated_headers"] += 1
        elif len(cells) < len(names) or any(cells[len(names) :]):
            reason = (
                f"it has {len(cells)} cells and there are {len(names)} columns; "
                f"quote any cell that holds {delimiter!r} or a line break"
            )
            if len(cells) == len(names) + 1:
                reason += ", or if the first is a row's name, as R writes, give the header one more"
            yield number, BadRow(reason, raw)
        else:
            yield number, dict(zip(names, cells, strict=False))


def _lines(chunks: Chunks, cursor: Cursor) -> Iterator[str]:
    for run in line_runs(chunks):
        if isinstance(run, BadRow):
            raise BadFile(run.reason, cursor.lines + 1)
        for stored in run:
            for line in stored.splitlines(keepends=True):  # of bytes: only at CR and LF
                cursor.lines += 1
                yield line.decode(errors="surrogateescape")


def _is_another_header(cells: list[str], header: list[str]) -> bool:
    """Say whether a row heads a table that was appended, with its columns in another order."""
    shared = set(cells).intersection(header) - {""}
    is_named = len(shared) > 1 and not any(name.isdecimal() for name in shared)
    return is_named and len(shared) >= min(len(cells), len(header)) - ("" in header)


def _are_whole_rows(lines: list[str], width: int) -> bool:
    """Say whether a quoted cell spans lines, some of which would each be a row without the
    quotes.
    """
    if len(lines) < 2:
        return False
    return sum(line.count("\t") == width - 1 > 0 and line[0] != "\t" for line in lines) > 1


def _declared(top: list[str], delimiters: str) -> tuple[int, str]:
    """Return how many lines say `sep=`, and the separators that are left to choose from."""
    line = re.fullmatch(r'"?sep=(.)"?\s*', "".join(top[:1]), re.IGNORECASE)
    return (1, line[1]) if line else (0, delimiters)


def _find_start(top: list[str], delimiters: str, width: int, quoting: Any) -> tuple[int, str]:
    """Return the first line of a table with no header, and the separator that fits most lines."""
    first, delimiters = _declared(top, delimiters)

    def fitting(delimiter: str) -> int:
        lines = [line[:65536] for line in top[first:]]
        rows = csv.reader(lines, delimiter=delimiter, quoting=quoting)
        return sum(len(cells) == width for cells in rows)

    is_usual = width == 1 or (delimiters[0] == "\t" and "\t" in "".join(top))
    return first, delimiters[0] if is_usual else max(delimiters, key=fitting)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _find_header(top: list[str], delimiters: str, wanted: Sequence[str]) -> tuple[int, str]:
    """Return the header's line and separator: the first that names most wanted fields, or the
    widest.
    """
    first, delimiters = _declared(top, delimiters)
    sought = {_plain(name) for name in wanted}
    named, widths = [], []
    for place in range(first, len(top)):
        for rank, delimiter in enumerate(delimiters):
            cells = next(csv.reader([top[place][:65536]], delimiter=delimiter), [])
            names = {_plain(cell.strip().strip('"')) for cell in cells} - {""}
            if matched := len(sought & names):
                named.append((-matched, place, -len(names), rank, delimiter))
            if names:
                widths.append((place, -len(names), rank, delimiter))
    if named:
        _, place, _, _, delimiter = min(named)
        # Below as wide a line, and with no gap, the field's name is only a cell's value.
        width = max(2, *(-w[1] for w in widths if (w[0], w[3]) == (place, delimiter)))
        filled = {w[0] for w in widths}
        rivals = [w[0] for w in widths if w[0] < place and w[3] == delimiter and -w[1] >= width]
        if not rivals or place - 1 not in filled:
            return place, delimiter
    # A title has one cell; a table of one column has no wider line among its first few.
    wide = [width for width in widths if width[1] < -1 and width[0] <= widths[0][0] + 4]
    if wide and all(len(name) < 64 for name in top[min(wide)[0]].split(min(wide)[3])):
        widths = wide
    return (min(widths)[0], min(widths)[3]) if widths else (first, delimiters[0])


def _names(
    header: list[str], wanted: Sequence[str], optional: Collection[str], line: int
) -> list[str]:
    """Return the columns' names, spelled as the recipe spells them where only case or spaces
    differ.
    """
    names = [cell.strip() for cell in header]
    while len(names) > 1 and not names[-1]:
        names.pop()
    for field in wanted:
        places = [place for place, name in enumerate(names) if name == field] or [
            place
            for place, name in enumerate(names)
            if _plain(name) == _plain(field) and name not in wanted
        ]
        if len(places) > 1 and field not in optional:
            raise BadFile(f"{len(places)} columns are named {field!r}. Rename all but one", line)
        if places:
            names[places[0]] = field
    return names

"""Plain text: a document on each line, or in each file."""

from collections.abc import Iterator

from tokassets.sources import decoding
from tokassets.sources.decoding import Chunks, line_runs
from tokassets.sources.formats.base import LineFormat, Parser, SourceFormat
from tokassets.sources.pieces import RAW_BYTES, BadRow, Cursor, RawRow


class TextLines(LineFormat):
    name = "lines"
    suffixes = (".txt", ".text")
    hub_loader = "text"
    is_plain_text = True

    def rows(self, parser: Parser) -> Iterator[RawRow]:
        return _text_lines(self.head_and_text(parser)[1], parser.cursor)


class TextFiles(SourceFormat):
    name = "files"
    hub_loader = "text"
    is_plain_text = is_one_row = can_be_bundled = True

    def rows(self, parser: Parser) -> Iterator[RawRow]:
        return _whole_text(parser.text())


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
                yield cursor.lines, BadRow(decoding.NOT_TEXT, line)
            else:
                yield cursor.lines, {"text": text}


def _whole_text(chunks: Chunks) -> Iterator[RawRow]:
    content = bytearray()
    for chunk in chunks:
        content += chunk
        if len(content) > decoding.MAX_ROW_BYTES:
            yield 1, BadRow(decoding.TOO_LONG, bytes(content[:RAW_BYTES]))
            return
    try:
        row: RawRow = (1, {"text": content.decode()})
    except UnicodeDecodeError as error:
        near = bytes(content[error.start : error.start + RAW_BYTES])
        row = (content.count(b"\n", 0, error.start) + 1, BadRow(decoding.NOT_TEXT, near))
    del content
    yield row

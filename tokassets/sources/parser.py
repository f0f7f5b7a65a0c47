"""The rows of a piece in any format, checked against the content that was pinned."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import xxhash

from tokassets.sources import formats, storage
from tokassets.sources.formats import Chunks, as_utf8, decompressed, line_runs, peek
from tokassets.sources.json_rows import json_document, json_lines
from tokassets.sources.pieces import RAW_BYTES, BadFile, BadRow, Cursor, Piece, RawRow, identity_of
from tokassets.sources.settings import Source
from tokassets.sources.tables import table_rows
from tokassets.sources.token_files import hash_tokens, token_rows
from tokassets.sources.token_index import joint_version
from tokassets.tokenizers.imported import IdScheme

CHANGED = "it changed since it was listed, or while it was read. Build again once it is complete"


def content_identity(location: str, piece: Piece) -> str:
    """The identity of what the piece holds now."""
    if piece.format in formats.TOKEN_SUFFIXES:
        return identity_of(piece, hash_tokens(location, piece))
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
        return joint_version(location, piece.format) != piece.version
    return content_identity(location, piece) != piece.identity


@dataclass
class Parser:
    location: str
    piece: Piece
    source: Source
    wanted: Sequence[str]
    whole_rows: bool = False  # all fields, not only the wanted ones
    exact_numbers: bool = True
    cursor: Cursor = field(default_factory=Cursor)
    columns: set[str] = field(default_factory=set)  # of a columnar file, read or not
    scheme: IdScheme | None = None  # of tokens, whose ids are arrays unless `whole_rows`
    run_field: str | None = None  # all that is wanted of a row, so that rows may come in runs

    def __iter__(self) -> Iterator[RawRow]:
        if self.piece.format in formats.TOKEN_SUFFIXES:
            rows = self._tokens()
            if not self.whole_rows:
                return rows
            return ((line, {name: v.tolist() for name, v in row.items()}) for line, row in rows)
        return self._columnar() if self.piece.format in formats.COLUMNAR else self._text()

    def _tokens(self) -> Iterator[RawRow]:
        location, piece = self.location, self.piece
        if self.scheme is None:
            raise BadFile("it holds tokens, and text is needed here. Give a source of text")
        before = joint_version(location, piece.format)
        in_runs = self.run_field is not None
        yield from token_rows(location, piece, self.source, self.scheme, self.cursor, in_runs)
        if has_changed(location, piece) or before != joint_version(location, piece.format):
            raise BadFile(CHANGED)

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
            chunks = as_utf8(self._content(), self.source.encoding)
        if piece.format == "files":
            return _whole_text(chunks)
        if piece.format in formats.TABLES:
            return table_rows(chunks, cursor, piece.format, self.wanted, self.source)
        if piece.stop is None:
            head, chunks = peek(chunks, formats.HEAD_BYTES)
            if formats.ends_lines_with_cr(head):
                head = head.replace(b"\r", b"\n")
                chunks = (chunk.replace(b"\r", b"\n") for chunk in chunks)
            key = self.source.rows
            if piece.format != "lines" and (key or formats.is_json_document(head, piece.format)):
                return json_document(chunks, cursor, key)
        if piece.format == "lines":
            return _text_lines(chunks, cursor)
        return json_lines(
            chunks,
            cursor,
            exact_numbers=self.exact_numbers,
            run_field=None if self.scheme else self.run_field,
        )

    def _columnar(self) -> Iterator[RawRow]:
        from tokassets.sources.arrow_values import id_records_of, records_of
        from tokassets.sources.columnar import arrow_batches, parquet_batches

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
            parquet = partial(parquet_batches, ids=self.run_field if self.scheme else None)
            parse = parquet if self.piece.format == "parquet" else arrow_batches
            wanted = None if self.whole_rows else self.wanted
            id_rows = partial(id_records_of, run_field=self.run_field)
            rows_of = id_rows if self.scheme and wanted else records_of
            for batch in parse(file, self.piece, self.cursor, wanted, self.columns):
                yield from rows_of(batch)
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

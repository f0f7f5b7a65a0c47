"""Reads a piece into batches of documents, and accounts for every row."""

import bisect
import math
import reprlib
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from tokassets.base.errors import BadFile, DataError
from tokassets.base.redaction import without_credentials
from tokassets.documents.chats import ROW_FIELDS
from tokassets.documents.id_rows import IdRows
from tokassets.documents.imported import IdScheme
from tokassets.documents.kinds import DocumentKind, kind_of
from tokassets.sources import storage
from tokassets.sources.cells import is_dumped
from tokassets.sources.fields import MISSING, cleaned, encodable, look_up
from tokassets.sources.formats.base import CHANGED, SOURCE_FORMATS, Parser
from tokassets.sources.listing.files import location_of
from tokassets.sources.listing.folders import partition_fields
from tokassets.sources.notes import IN_SPLIT
from tokassets.sources.pieces import (
    RAW_BYTES,
    RUNS,
    BadRow,
    BadTemplate,
    Cursor,
    Dropped,
    Origin,
    Piece,
    RawRow,
    parts_of,
)
from tokassets.sources.settings import Source
from tokassets.sources.split_fields import SPLIT_COLUMN, names_split, split_fields
from tokassets.tokenizers.encoder import Encoded

BATCH_CHARACTERS = 1 << 20
_LEAST_BATCH_IDS = 1 << 16
MAX_REJECTS = 1000  # recorded for a piece; all are counted
MAX_FIELDS = 100  # that a message names
_JUDGED_ROWS = 1024  # at a time, by `keep` and `drop`

_brief = reprlib.Repr()
_brief.maxstring, _brief.maxdict, _brief.maxlist = RAW_BYTES // 2, 20, 20


@dataclass(frozen=True)
class Corpus:
    """A source, with all that a worker needs to find its files."""

    name: str
    source: Source
    folder: Path
    origin: Origin
    fields: tuple[str, ...] = ()  # that are read for an annotation, beside those that it names
    scheme: IdScheme | None = None  # of a source of tokens
    nulls_are_empty: bool = False  # in templates, where a null would otherwise drop the row

    @property
    def kind(self) -> DocumentKind:
        return kind_of(self.name, self.source, self.scheme)

    def locate(self, piece: Piece) -> str:
        """Return the path or URL to open. It may hold credentials."""
        if piece.entry is None:
            return f"hf://datasets/{self.origin.hub}@{self.origin.revision}/{piece.member}"
        entry = (self.source.path or [])[piece.entry]
        return location_of(entry, self.folder, piece.depth, piece.member)

    def partition(self, piece: Piece) -> dict[str, Any]:
        """Return the `named` fields that folders give, as `lang=en/` does, in the recipe's own
        path.
        """
        entry = "" if piece.entry is None else (self.source.path or [])[piece.entry]
        if piece.logged_folders is not None:
            fields = partition_fields(piece.logged_folders.split("/"))
            return {name: value for name, value in fields.items() if name in self.named}
        if "=" not in entry and "=" not in piece.member:
            return {}
        parts = entry.rstrip("/").split("/")
        path = "/".join([*parts[: len(parts) - piece.depth], piece.member])
        fields = partition_fields(path.rstrip("/").split("/")[:-1])
        return {name: value for name, value in fields.items() if name in self.named}

    @cached_property
    def content_fields(self) -> list[str]:
        """The fields that its documents are made from."""
        kind = self.kind
        printed = [name for template in kind.templates().values() for name in template.fields]
        return printed if kind.template_texts() else kind.fields

    @cached_property
    def named(self) -> list[str]:
        """The fields that the recipe names."""
        return [*self.content_fields, *self.source.keep, *self.source.drop, *self.fields]

    def reading(self) -> dict[str, Any]:
        """Return all that decides which documents a piece yields, less answers that cannot."""
        source, reading = self.source, self.source.reading()
        if scheme := self.scheme:
            reading["tokenizer"] = [scheme.frozen.tokenizer_record.sha256, scheme.begin, scheme.end]
            reading |= {"begin_document": None, "end_document": self.kind.takes_markers}
            reading["labels"] = source.labels or None
        if source.pair and source.pair.prompt_in_sides:
            del reading["pair"]["prompt_in_sides"]
        return reading | ({"lists": self.origin.lists} if self.origin.lists else {})

    @cached_property
    def wanted(self) -> list[str]:
        """The fields of a row that are read."""
        return [*dict.fromkeys([*self.named, *self.kind.other_fields])]


@dataclass
class Batch:
    rows: list[int] = field(default_factory=list)  # from 0 in the piece
    documents: list[Any] = field(default_factory=list)  # of the source's kind; ids may be `IdRows`


class PieceReader:
    """Yields each row of a piece once, or counts it in `dropped`.

    That the content is what was listed is known only at the end: publish nothing before.
    """

    def __init__(self, corpus: Corpus, piece: Piece) -> None:
        self.corpus, self.piece = corpus, piece
        self.dropped: Counter[str] = Counter()
        self.notes: Counter[str] = Counter()
        self.rejects: list[dict[str, Any]] = []  # by row; `line` counts from 1 in the piece
        self.fields: list[str] = []
        self._kind = kind = corpus.kind
        self._filters = [*corpus.source.keep, *corpus.source.drop]
        self._templates = kind.templates(corpus.nulls_are_empty)
        self._printed = [name for part in self._templates.values() for name in part.fields]
        self._named = {*corpus.content_fields}
        self._others = [name for name in kind.other_fields if name not in self._named]
        self._partition = corpus.partition(piece)
        is_plain = kind.is_bare_string and not (self._templates or self._filters)
        self._plain_field = kind.fields[0] if is_plain else None
        is_ids = corpus.scheme and not (kind.has_mask or self._filters)
        self._ids_field = kind.fields[0] if is_ids else None
        self._split_fields: list[str] | None = None
        self._line_of = array("q")  # by row; 0 for none
        self._lines_before: int | None = None
        self.file_starts: list[int] = []  # the first row of each file that has been opened
        self.files_lacking: set[int] = set()  # those in which some row lacks a wanted field
        self.format = SOURCE_FORMATS[piece.format]
        self._covered: int | None = None  # where rows are judged ahead of their turn
        self.parser = Parser(
            corpus.locate(piece),
            piece,
            corpus.source.format_options(corpus.scheme),
            corpus.wanted,
            optional=ROW_FIELDS,
            exact_numbers=self._plain_field is None,
            cursor=Cursor(notes=self.notes),
            reads_masks=kind.looks_at_numbers,
            watches=None if corpus.fields else self._watches,
        )

    def _watches(self, name: str) -> bool:
        return bool(SPLIT_COLUMN.search(name) or (self._kind.watches and self._kind.watches(name)))

    @property
    def rows(self) -> int:
        return len(self._line_of)

    @property
    def lines(self) -> int:
        return self.parser.cursor.lines

    @property
    def covered(self) -> int:
        """The stored bytes that stand behind the rows which `documents` has yielded."""
        return self.parser.cursor.covered if self._covered is None else self._covered

    def __iter__(self) -> Iterator[Batch]:
        for number, batch in enumerate(self._batches()):
            if not number:
                self.inspect(batch)
            yield batch

    def inspect(self, first: Batch) -> None:
        with self._explaining():
            self._kind.inspect(first.documents, self.notes)

    def _batches(self) -> Iterator[Batch]:
        batch = Batch()
        size = 0
        size_of = self._kind.size
        self.parser.run_field = None if self._partition else self._plain_field or self._ids_field
        for row, document in self.documents():
            # Ids that are end to end already stay so, unless they would make a small batch.
            is_whole = type(document) is IdRows and len(document.ids) >= _LEAST_BATCH_IDS
            if size >= BATCH_CHARACTERS or (is_whole and batch.rows):
                yield batch
                batch, size = Batch(), 0
            if is_whole:
                yield Batch(list(range(row, row + len(document))), document)
            elif type(document) in RUNS:
                batch.rows += range(row, row + len(document))
                batch.documents += document
                size += self._kind.run_size(document)
            elif document is not None:
                batch.rows.append(row)
                batch.documents.append(document)
                size += size_of(document)
        if batch.rows:
            yield batch

    def documents(self) -> Iterator[tuple[int, Any]]:
        """Yield each row's number and document, or None where it was dropped."""
        if self._filters:
            for row, record, verdict in self._judged():
                yield row, self._document_or_none(row, record, verdict)
            return
        plain = None if self.format.finds_header else self._plain_field
        only_ids, notes = self._ids_field, self.notes
        for record in self.records():
            if type(record) in RUNS:
                yield self.rows - len(record), record
                continue
            row = len(self._line_of) - 1
            if plain and type(record) is dict and type(text := record.get(plain)) is str and text:
                yield row, text if text.isascii() else encodable(text, notes)
                continue
            is_bare = only_ids and type(record) is dict and len(record) == 1
            if is_bare and type(ids := record.get(only_ids)) is np.ndarray and len(ids):
                yield row, ids
                continue
            yield row, self._document_or_none(row, record, True)

    def _judged(self) -> Iterator[tuple[int, Any, bool | BadRow]]:
        """Yield each row's number and record, and the verdict of `keep` and `drop` on it."""
        from tokassets.sources.row_filter import RowFilter  # it needs Arrow

        corpus, cursor = self.corpus, self.parser.cursor
        rules, records = (
            RowFilter(corpus.source, corpus.folder, corpus.origin.lists or []),
            self.records(),
        )
        while True:
            first, limit = self.rows, cursor.covered + cursor.chunk_bytes
            batch, covered = [], []
            for record in islice(records, _JUDGED_ROWS):
                batch.append(record)
                covered.append(cursor.covered)
                if cursor.covered > limit:
                    break
            if not batch:
                self.notes.update(rules.piece_notes())
                break
            for place, verdict in enumerate(rules.judge(batch)):
                self._covered = covered[place]
                if place in rules.row_notes:
                    self.notes.update(rules.row_notes[place])
                yield first + place, batch[place], verdict

    def _document_or_none(self, row: int, record: Any, verdict: bool | BadRow) -> Any:
        """Return a row's document, or count why it has none."""
        try:
            _require_kept(record, verdict)
            return self._document(record)
        except Dropped as dropped:
            self.dropped[dropped.args[0]] += 1
            if dropped.args[0] in ("missing_field", "filtered"):
                self.note_fields(record)
            if dropped.args[0] == "missing_field":
                self.files_lacking.add(self._file_of(row))
        except BadRow as bad:
            self._refuse(row, bad, record)
        except BadFile as bad:
            raise DataError(f"{self.where(row)}: {bad.reason}.") from None
        return None

    def _document(self, record: Any) -> Any:
        """Return a row's document.

        Raise `Dropped` if it has none, and `BadRow` if it is malformed.
        """
        if self.format.finds_header:
            has_escapes = self.format.name == "tsv"
            if any(is_dumped(record.get(name), has_escapes) for name in self._named):
                self.notes["dumped_cells"] += 1
        if self._templates:
            values = {
                part: encodable(template.render(record, self._printed), self.notes)
                for part, template in self._templates.items()
            }
        else:
            values = {name: look_up(record, name) for name in self._kind.fields}
            for value in values.values():
                if isinstance(value, BadRow):
                    raise value
            if any(value is MISSING for value in values.values()):
                raise Dropped("missing_field")
            if any(map(_is_null, values.values())):
                raise Dropped("null")
        others = {name: record[name] for name in self._others if not _is_null(record.get(name))}
        if self._kind.looks_at_numbers or self._kind.watches:
            others = self._beside(record) | others
        return self._kind.document(values, others, self.notes, self.format.is_columnar)

    def _beside(self, record: dict[str, Any]) -> dict[str, Any]:
        """Return the fields that the recipe does not name, and that the kind looks at."""
        kind, beside = self._kind, {}
        for name, value in record.items():
            members = value.items() if type(value) is dict and kind.scheme else [("", value)]
            for key, member in members:
                path = f"{name}.{key}" if key else name
                is_number = kind.looks_at_numbers and type(member) in (list, np.ndarray, int, float)
                is_watched = kind.watches and kind.watches(key or name) and not _is_null(member)
                if (is_number or is_watched) and path not in self._named:
                    beside[path] = member
        return beside

    def records(self) -> Iterator[Any]:
        """Yield each row as parsed, or a `BadRow`."""
        if self._line_of:
            raise RuntimeError("A PieceReader reads once.")
        with self._explaining():
            note_line = self._line_of.append
            for line, record in self._parsed():
                note_line(line or 0)
                if type(record) in RUNS:
                    later = np.arange(1, len(record), dtype=np.int64)
                    self._line_of.frombytes((later + line if line else later * 0).tobytes())
                elif type(record) is dict:
                    self._note_splits(record)
                if self._partition and isinstance(record, dict):
                    record = self._partition | record
                yield record

    def _note_splits(self, record: dict[str, Any]) -> None:
        """Count the rows of each split, by the fields that name one in the first row."""
        if self._split_fields is None:
            self._split_fields = [n for n in split_fields(record) if n not in self.corpus.named]
        for name in self._split_fields:
            if names_split(value := record.get(name)):
                self.notes[f"{IN_SPLIT}:{name}={value}"] += 1

    def _parsed(self) -> Iterator[RawRow]:
        parser = self.parser
        for part in parts_of(self.piece) or [self.piece]:
            parser.location, parser.piece = self.corpus.locate(part), part
            self.file_starts.append(self.rows)
            with storage.explaining(parser.location):
                yield from parser

    def kept_records(self) -> Iterator[dict[str, Any]]:
        """Yield whole rows, after `keep` and `drop`."""
        self.parser.whole_rows = self.parser.exact_numbers = True
        for row, record, verdict in self._judged():
            try:
                _require_kept(record, verdict)
                yield cleaned(record, self.notes)
            except Dropped:
                self.dropped["filtered"] += 1
            except BadRow as bad:
                self._refuse(row, bad, record)

    def _file_of(self, row: int) -> int:
        return bisect.bisect_right(self.file_starts, row) - 1

    def piece_of(self, row: int) -> Piece:
        """Return the piece, or the file of a bundle, that has a row that has been read."""
        return parts[self._file_of(row)] if (parts := parts_of(self.piece)) else self.piece

    def where(self, row: int) -> str:
        """Return the file and line of a row that has been read; without lines, its row from 0."""
        return without_credentials(self.corpus.locate(self.piece_of(row))) + self.place_of(row)

    def place_of(self, row: int) -> str:
        """Return what `where` says after the file."""
        if line := self._line_of[row]:
            return self._line(line)
        if self.piece.start and self.format.holds_tokens:
            return f", document {row} after byte {self.piece.start:,}"
        return f", row {self.piece.first_row + row}"

    def reject(self, row: int, reason: str, document: Any = None) -> None:
        """Refuse a row that was yielded, as if it had been malformed."""
        self._refuse(row, BadRow(reason), None if document is None else self._kind.shown(document))

    def reject_all(self, batch: Batch, encoded: Encoded) -> None:
        """Refuse the rows that an encoder refused."""
        for place, reason in encoded.refused.items():
            if place == encoded.stopped_at:
                self._refuse(batch.rows[place], BadTemplate(reason), None)
            shown = self._kind.shown(batch.documents[place])
            self._refuse(batch.rows[place], BadRow(reason), shown, is_remedied=True)

    def _refuse(self, row: int, bad: BadRow, value: Any, is_remedied: bool = False) -> None:
        if isinstance(bad, BadTemplate):
            raise DataError(f"{self.where(row)}: {bad.reason}. Mend the template.") from None
        if self.corpus.source.on_bad_row == "fail":
            self._require_unchanged()
            remedy = ", or set" if is_remedied else ". Mend the row, or set"
            raise DataError(
                f"{self.where(row)}: {bad.reason.rstrip('.')}{remedy} "
                f"`on_bad_row: skip` on source {self.corpus.name!r} to count and skip such rows."
            ) from None
        self.dropped["malformed"] += 1
        # An encoder refuses rows that were read a while ago, how long ago depending on its threads.
        if len(self.rejects) < MAX_REJECTS or row < self.rejects[-1]["row"]:
            raw = bad.raw
            if not raw and value is not None and value is not bad:
                raw = BadRow("", value if isinstance(value, str) else _brief.repr(value)).raw
            line, reason = self._line_of[row] or None, encodable(bad.reason, Counter())
            reject = {"row": row, "line": line, "reason": reason, "raw": raw}
            bisect.insort(self.rejects, reject, key=lambda other: other["row"])
            del self.rejects[MAX_REJECTS:]

    def field_names(self, record: dict[str, Any]) -> list[str]:
        """Return the first fields of a row, read or not, as a message can name them."""
        names = islice(sorted(self.parser.columns) or record, MAX_FIELDS)
        return [encodable(name[:200], Counter()) for name in names]

    def note_fields(self, record: dict[str, Any]) -> None:
        if len(self.fields) < MAX_FIELDS:
            self.fields = [*dict.fromkeys([*self.fields, *self.field_names(record)])][:MAX_FIELDS]

    def _at(self, line: int | None) -> str:
        return without_credentials(self.parser.location) + (
            "" if line is None else self._line(line)
        )

    def _line(self, line: int) -> str:
        if self._lines_before is None:
            self._lines_before = storage.lines_before(self.parser.location, self.piece)
        return f", line {self._lines_before + line}"

    def _require_unchanged(self) -> None:
        """Refuse a piece that has changed.

        A file that is being rewritten looks malformed; the change is the thing to report.
        """
        with storage.explaining(self.parser.location):
            try:
                changed = self.parser.has_changed()
            except BadFile:
                changed = True
        if changed:
            raise DataError(f"{self._at(None)}: {CHANGED}.") from None

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except BadFile as bad:
            self._require_unchanged()
            raise DataError(f"{self._at(bad.line)}: {bad.reason}.") from None


def _is_null(value: Any) -> bool:
    """Say whether a value is null. pandas writes NaN for one."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _require_kept(record: Any, verdict: bool | BadRow) -> None:
    if isinstance(record, BadRow):
        raise record
    if not isinstance(record, dict):
        raise BadRow(f"the row is of type {type(record).__name__}, not an object with fields")
    if isinstance(verdict, BadRow):
        raise verdict
    if not verdict:
        raise Dropped("filtered")

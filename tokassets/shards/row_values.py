"""The annotations that come from a source's rows: the values of a field, and the prompt's hash."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import orjson
from xxhash import xxh3_128_digest

from tokassets.base.arrays import Integers
from tokassets.base.arrow import table_from
from tokassets.reading.text_hashes import hash_table
from tokassets.shards.annotations import AnnotatedShard, ShardAnnotation
from tokassets.sources.corrections import corrected_identities
from tokassets.sources.fields import MISSING, cleaned, look_up
from tokassets.sources.formats.base import SOURCE_FORMATS
from tokassets.sources.pieces import BadRow
from tokassets.sources.reader import MAX_FIELDS, PieceReader
from tokassets.store.annotations import ArrowTable

if TYPE_CHECKING:
    from tokassets.sources.values import FieldBlock

BLOCK_ROWS = 1 << 16
_ROWS_THAT_NAME_FIELDS = 1024  # are looked at for the fields that a row has instead
_PARSING = ("encoding", "rows", "quoting", "columns")  # the settings that decide what a row is


@dataclass(frozen=True)
class FieldAnnotation(ShardAnnotation):
    """One field of every row of a piece, in tables of `BLOCK_ROWS` that `field_table` makes."""

    field: str

    @property
    def label(self) -> str:
        return self.field


def field_table(
    block: "FieldBlock", first_row: int, lacking: int = 0, others: Iterable[str] = ()
) -> ArrowTable:
    """Return the table of some consecutive rows. Those that lack the field have the `others`."""
    column, metadata = block.to_column(), orjson.dumps([lacking, sorted(others)[:MAX_FIELDS]])
    rows = np.arange(first_row, first_row + len(column), dtype=np.uint32)
    return table_from({"lacking": metadata}, row=rows, value=column)


@dataclass(frozen=True)
class FieldValues(FieldAnnotation):
    """A field of the rows themselves."""

    name = "field"
    version = 3
    reads_source = True

    def identity(self, subject: AnnotatedShard) -> Any:
        corpus, piece = subject.corpus, subject.piece
        parsing = {name: getattr(corpus.source, name) for name in _PARSING}
        if SOURCE_FORMATS[piece.format].finds_header:
            parsing["header"] = corpus.wanted
        folders = replace(corpus, fields=(self.field,)).partition(piece)
        in_folder = folders.get(self.field, folders.get(self.field.partition(".")[0]))
        return [piece.identity, parsing, self.field, in_folder]

    def compute(self, subject: AnnotatedShard) -> Iterator[ArrowTable]:
        return (table for _, table in _field_tables([self.field], subject))

    @classmethod
    def compute_together(
        cls, annotations: Sequence[Self], subject: AnnotatedShard
    ) -> Iterator[tuple[int, ArrowTable]]:
        """Read a piece once, unless the fields that are asked for could change how it is read."""
        formats = {SOURCE_FORMATS[piece.format] for piece, _ in subject.parts}
        if any(format.is_columnar or format.finds_header for format in formats):
            return super().compute_together(annotations, subject)
        return _field_tables([annotation.field for annotation in annotations], subject)


def _field_tables(fields: list[str], subject: AnnotatedShard) -> Iterator[tuple[int, ArrowTable]]:
    from tokassets.sources.values import FieldBlock  # it needs Arrow

    records, first = subject.records(fields), 0
    while True:
        columns: list[list[Any]] = [[] for _ in fields]
        others: list[set[str]] = [set() for _ in fields]
        for row, (reader, record) in enumerate(islice(records, BLOCK_ROWS), first):
            for field, column, names in zip(fields, columns, others, strict=True):
                column.append(value := value_in(reader, record, field))
                if value is MISSING and row < _ROWS_THAT_NAME_FIELDS:
                    names.update(reader.field_names(record))
        if not (count := len(columns[0])):
            return
        for place, (column, names) in enumerate(zip(columns, others, strict=True)):
            lacking = sum(value is MISSING for value in column)
            yield place, field_table(FieldBlock.of(column), first, lacking, names)
        first += count


def value_in(reader: PieceReader, record: Any, field: str) -> Any:
    """Return a row's value, or a `BadRow` where a document has one that cannot be read."""
    if not isinstance(record, dict):
        # Of a columnar file only this field was read. Any other row gave no document either.
        return record if reader.format.is_columnar else None
    value = look_up(record, field)
    if type(value) in (int, float) or value is MISSING:
        return value
    try:
        return cleaned(value, reader.notes)
    except BadRow as bad:
        return bad


def lacking_in(table: ArrowTable) -> tuple[int, list[str]]:
    """Return how many rows of a field's table lack it, and the fields that those have."""
    count, others = orjson.loads(table.schema.metadata[b"lacking"])
    return count, others


def block_of(table: ArrowTable, rows: Integers) -> tuple["FieldBlock", Integers]:
    """Return a field's table as a block, with the places there of some rows of the piece."""
    from tokassets.sources.values import FieldBlock

    return FieldBlock.from_column(table["value"].chunk(0)), rows - table["row"][0].as_py()


@dataclass(frozen=True)
class PromptHashes(ShardAnnotation):
    """The XXH3-128 of each row's prompt, in the columns `high` and `low`."""

    name = "prompt"
    reads_source = True

    def identity(self, subject: AnnotatedShard) -> Any:
        return [*corrected_identities(subject.corpus, [subject.piece]), subject.corpus.reading()]

    def compute(self, subject: AnnotatedShard) -> Iterator[ArrowTable]:
        prompt_of, first = subject.corpus.kind.prompt, 0
        prompts = (
            "" if document is None else prompt_of(document) for document in subject.documents()
        )
        digests = (xxh3_128_digest(prompt.strip().encode()) for prompt in prompts)
        while block := list(islice(digests, BLOCK_ROWS)):
            yield hash_table(np.arange(first, first + len(block)), b"".join(block))
            first += len(block)

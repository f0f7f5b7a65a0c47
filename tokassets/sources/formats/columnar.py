"""What Parquet and Arrow share. Only the wanted columns are decoded.

pyarrow is imported when a file is read, since most builds of text never need it.
"""

import tempfile
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from tokassets.base.errors import BadFile
from tokassets.documents.id_rows import NO_MASKS
from tokassets.sources import decoding, storage
from tokassets.sources.formats.base import CHANGED, Parser, SourceFormat
from tokassets.sources.pieces import RawRow

BATCH_ROWS = 256  # a dictionary hides how long its values are, so stored sizes are not enough
NUMBER_BATCH_ROWS = 1 << 14  # whole numbers can be counted


class ColumnarFormat(SourceFormat):
    is_columnar = True

    @abstractmethod
    def batches(
        self, file: IO[bytes], parser: Parser, wanted: Sequence[str] | None
    ) -> Iterator[Any]:
        """Yield Arrow batches with the `wanted` fields, or all. Note the columns in `parser`."""

    def rows(self, parser: Parser) -> Iterator[RawRow]:
        from tokassets.sources.formats.arrow_values import id_records_of, records_of

        location = parser.location
        with ExitStack() as stack:
            in_place = parser.piece.stop is not None
            if not in_place and storage.is_local(location):
                head = storage.read_head(location) or b""
                decoding.refuse_other_content(head)
                in_place = not decoding.compression_of(head)
            if in_place:
                file = stack.enter_context(storage.open_stored(location))
            else:
                file = stack.enter_context(tempfile.TemporaryFile(prefix="tokassets-"))
                file.writelines(parser.content())
                file.seek(0)
            before = storage.is_local(location) and storage.present_version(location)
            wanted = None if parser.whole_rows else parser.wanted
            batches = self.batches(file, parser, wanted)
            if parser.options.scheme and wanted:
                for batch in _hinted_at_first(batches, wanted, parser):
                    yield from id_records_of(batch, parser.run_field)
            else:
                for batch in batches:
                    yield from records_of(batch, parser.replaces_bad_text)
            if in_place and parser.has_changed():
                raise BadFile(CHANGED)
            if before and before != storage.present_version(location):
                raise BadFile(CHANGED)


@contextmanager
def parsing(format: str) -> Iterator[None]:
    """Turn Arrow's complaints about a file into `BadFile`."""
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, OSError) as error:
        # Arrow reports damage as a bare OSError; a file system's has a number or a subclass.
        foreign = isinstance(error, OSError) and (error.errno or type(error) is not OSError)
        if isinstance(error, MemoryError) or (foreign and not isinstance(error, pa.ArrowException)):
            raise
        raise BadFile(
            f"it is not whole, valid {format} ({str(error).strip().rstrip('.')}). "
            "Fetch it again, or set `format:` on the source"
        ) from None


def columns_for(schema: Any, wanted: Sequence[str]) -> list[str]:
    """Return each wanted field's column, followed down through structs as far as it goes."""
    import pyarrow as pa

    columns = set()
    for field in wanted:
        path: list[str] = []
        parent = schema
        for part in [field] if field in schema.names else field.split("."):
            if part not in parent.names:
                break
            if parent.names.count(part) > 1:
                raise BadFile(f"several columns are named {part!r}. Rename all but one")
            path.append(part)
            parent = parent.field(part).type
            if not pa.types.is_struct(parent):
                break
        if path:
            columns.add(".".join(path))
    return sorted(columns)


def with_others(schema: Any, wanted: Sequence[str], parser: Parser) -> Sequence[str]:
    """Add the columns that may say what is trained, if the parser asks for them."""
    others = [
        column.name
        for column in schema
        if (parser.reads_masks and _may_be_mask(column))
        or (parser.watches and parser.watches(column.name) and not column.type.num_fields)
    ]
    distinct = [name for name in others if schema.names.count(name) == 1]
    return [*wanted, *distinct, *_hints(schema, wanted, parser)]


def _may_be_mask(column: Any) -> bool:
    import pyarrow as pa

    if (item := getattr(column.type, "value_type", None)) is None or column.name in NO_MASKS:
        return False
    kinds = (pa.types.is_integer, pa.types.is_boolean, pa.types.is_floating)
    return any(is_kind(item) for is_kind in kinds)


def _hints(schema: Any, wanted: Sequence[str], parser: Parser) -> list[str]:
    """Return the other columns beside ids that hold no text. A few rows tell what they are."""
    import pyarrow as pa

    def is_hint(column: Any) -> bool:
        is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
        return (is_number or column.type.num_fields > 0) and not _may_be_mask(column)

    if not (parser.reads_masks and parser.options.scheme):
        return []
    read = {*wanted, *(name.partition(".")[0] for name in wanted)}
    names = [column.name for column in schema if column.name not in read and is_hint(column)]
    return [name for name in names if schema.names.count(name) == 1]


def _hinted_at_first(
    batches: Iterator[Any], wanted: Sequence[str], parser: Parser
) -> Iterator[Any]:
    """Yield the batches with their hints only in the first rows, so that the others stay quick."""
    left = BATCH_ROWS
    for batch in batches:
        if not (hints := _hints(batch.schema, wanted, parser)):
            yield batch
            continue
        count = min(left, batch.num_rows)
        left -= count
        parts = batch.slice(0, count), batch.slice(count).drop_columns(hints)
        yield from (part for part in parts if part.num_rows)

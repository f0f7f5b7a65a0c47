"""What Parquet and Arrow share. Only the wanted columns are decoded.

pyarrow is imported when a file is read, since most builds of text never need it.
"""

import tempfile
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from tokassets.base.errors import BadFile
from tokassets.documents.id_rows import NO_MASKS, PROMPT_LENGTH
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
            for batch in self.batches(file, parser, wanted):
                if parser.options.scheme and wanted:
                    yield from id_records_of(batch, parser.run_field)
                else:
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


def with_masks(schema: Any, wanted: Sequence[str], parser: Parser) -> Sequence[str]:
    """Add the columns that may say what is trained, if the parser asks for them."""
    import pyarrow as pa

    def may_be_mask(column: Any) -> bool:
        item = getattr(column.type, "value_type", None)
        if item is None:
            return pa.types.is_integer(column.type) and bool(PROMPT_LENGTH.search(column.name))
        is_flag = pa.types.is_integer(item) or pa.types.is_boolean(item)
        return (is_flag or pa.types.is_floating(item)) and column.name not in NO_MASKS

    masks = [column.name for column in schema if parser.reads_masks and may_be_mask(column)]
    return [*wanted, *masks]

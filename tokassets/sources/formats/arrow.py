"""Arrow's file and stream forms."""

from collections.abc import Iterator, Sequence
from typing import IO, Any

from tokassets.base.arrow import is_id_list
from tokassets.base.errors import BadFile
from tokassets.sources.formats.base import Parser
from tokassets.sources.formats.columnar import (
    BATCH_ROWS,
    NUMBER_BATCH_ROWS,
    ColumnarFormat,
    columns_for,
    parsing,
    with_others,
)


class Arrow(ColumnarFormat):
    name = hub_loader = "arrow"
    suffixes = (".arrow", ".arrows", ".feather", ".ipc")

    def batches(
        self, file: IO[bytes], parser: Parser, wanted: Sequence[str] | None
    ) -> Iterator[Any]:
        import pyarrow as pa

        piece, cursor = parser.piece, parser.cursor
        size = file.seek(0, 2)
        file.seek(max(0, size - 8))
        closed = file.read(8) == b"\xff\xff\xff\xff\0\0\0\0"
        file.seek(0)
        indexed = file.read(6) == b"ARROW1"
        file.seek(0)
        with parsing("Arrow"):
            reader = pa.ipc.open_file(file) if indexed else pa.ipc.open_stream(file)
            if not (indexed or closed):  # a stream cut between batches reads without an error
                raise BadFile(
                    "its Arrow stream has no end marker, so it is cut short. Fetch it again"
                )
            parser.columns.update(reader.schema.names)
            names = cursor.columns = reader.schema.names
            if wanted is not None:
                columns = columns_for(reader.schema, with_others(reader.schema, wanted, parser))
                names = sorted({name if name in names else name.split(".")[0] for name in columns})
            batches = map(reader.get_batch, range(reader.num_record_batches)) if indexed else reader
            are_ids = all(is_id_list(field.type) for field in reader.schema if field.name in names)
            most, done = NUMBER_BATCH_ROWS if names and are_ids else BATCH_ROWS, 0
            for whole in batches:
                before, done = done, max(done, file.tell() * piece.size // size)
                batch, cursor.read = whole.select(names), done
                batch.validate(full=True)  # Arrow trusts offsets, and would read past a damaged one
                fitting = cursor.chunk_bytes * whole.num_rows // max(1, batch.nbytes)
                count = max(1, min(most, fitting))
                for start in range(0, whole.num_rows, count):
                    stop = min(start + count, whole.num_rows)
                    cursor.covered = before + (done - before) * stop // whole.num_rows
                    yield batch.slice(start, stop - start)

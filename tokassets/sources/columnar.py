"""Rows of Parquet and Arrow. Only the wanted columns are decoded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from tokassets.sources.arrow_values import is_id_list
from tokassets.sources.hub_file import HubFile
from tokassets.sources.pieces import BadFile, Cursor, Piece
from tokassets.sources.token_rows import ATTENTION

_BATCH_ROWS = 256  # a dictionary hides how long its values are, so stored sizes are not enough
_NUMBER_BATCH_ROWS = 1 << 14  # whole numbers can be counted
_UNBUFFERED_BYTES = 64 << 20  # ids in a piece up to this are read a column at once, saving a copy


@contextmanager
def _parsing(format: str) -> Iterator[None]:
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


def _byte_ranges(group: Any) -> Iterator[tuple[Any, int, int]]:
    for column in map(group.column, range(group.num_columns)):
        start = column.data_page_offset
        if column.has_dictionary_page and column.dictionary_page_offset:
            start = min(start or column.dictionary_page_offset, column.dictionary_page_offset)
        yield column, start, column.total_compressed_size


@lru_cache(2)
def _hub_footer(location: str) -> Any:
    """A commit never changes, so the pieces of a file share what is fetched for the first."""
    with HubFile(location, 1) as file:
        return pq.read_metadata(file)


def _footer(file: IO[bytes]) -> Any:
    return _hub_footer(file.location) if isinstance(file, HubFile) else pq.read_metadata(file)


def _chunks_of(groups: list[Any], columns: list[str] | None) -> Iterator[tuple[Any, int, int]]:
    """Each column chunk that reading `columns` needs, with its start and stop."""
    prefixes = ("",) if columns is None else tuple(f"{name}." for name in columns)
    for group in groups:
        for column, start, size in _byte_ranges(group):
            if f"{column.path_in_schema}.".startswith(prefixes):
                yield column, start, start + size


def _batch_rows(group: Any, columns: list[str] | None, chunk_bytes: int) -> int:
    """An id counts as 2 bytes, which gives the batches of a token file."""
    chunks = [chunk for chunk, *_ in _chunks_of([group], columns)]
    size, most = group.total_byte_size, _BATCH_ROWS
    if chunks and all(chunk.physical_type in ("INT32", "INT64") for chunk in chunks):
        size, most = 2 * max(chunk.num_values for chunk in chunks), _NUMBER_BATCH_ROWS
    return max(1, min(most, int(chunk_bytes * group.num_rows // max(1, size))))


def _is_unpadded(group: Any, schema: Any, ids: str) -> bool:
    """Whether its statistics show that the attention mask has a 1 for each id."""
    names = [ids, ATTENTION]
    if sum(field.name in names and is_id_list(field.type) for field in schema) != len(names):
        return False
    (own, *_), (mask, *_) = (next(_chunks_of([group], [name])) for name in names)
    known = mask.statistics
    is_ones = known is not None and (known.min, known.max, known.null_count) == (1, 1, 0)
    return is_ones and mask.num_values == own.num_values


def row_groups(file: IO[bytes]) -> list[tuple[int, int]]:
    """The rows and stored bytes of each row group."""
    with _parsing("Parquet"):
        metadata = _footer(file)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return [(group.num_rows, sum(size for *_, size in _byte_ranges(group))) for group in groups]


def hash_row_groups(file: IO[bytes], piece: Piece) -> str:
    with _parsing("Parquet"):
        parquet = pq.ParquetFile(file)
    hasher = xxhash.xxh3_128(parquet.schema_arrow.remove_metadata().serialize().to_pybytes())
    for number in range(piece.start, min(piece.stop or 0, parquet.num_row_groups)):
        for column, start, size in _byte_ranges(parquet.metadata.row_group(number)):
            hasher.update(f"{column.compression} {column.num_values} {size}".encode())
            file.seek(start)
            while size and (chunk := file.read(min(size, 1 << 20))):
                hasher.update(chunk)
                size -= len(chunk)
    return hasher.hexdigest()


def _columns(schema: Any, wanted: Sequence[str]) -> list[str]:
    """Each wanted field's column, followed down through structs as far as it goes."""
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


def parquet_batches(
    file: IO[bytes],
    piece: Piece,
    cursor: Cursor,
    wanted: Sequence[str] | None,
    seen: set[str],
    ids: str | None = None,
) -> Iterator[Any]:
    """Batches with the `wanted` fields, or all. The file's own fields are added to `seen`.

    With `ids`, their attention mask is left out of each row group that has no padding.
    """
    is_small = piece.stop is not None and piece.size <= _UNBUFFERED_BYTES
    with _parsing("Parquet"):
        parquet = pq.ParquetFile(
            file,
            metadata=_footer(file),
            buffer_size=0 if ids and is_small else 1 << 20,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        schema = parquet.schema_arrow
        cursor.columns = schema.names
        seen.update(cursor.columns)
        columns = None if wanted is None else _columns(schema, wanted)
        numbers = range(piece.start, parquet.num_row_groups if piece.stop is None else piece.stop)
        groups = [parquet.metadata.row_group(number) for number in numbers]
        if isinstance(file, HubFile):
            file.expect((start, stop) for _, start, stop in _chunks_of(groups, columns))
        total, done = sum(group.num_rows for group in groups), 0
        for number, group in zip(numbers, groups, strict=True):
            if not group.num_rows:
                continue
            needed = columns
            if ids and columns and _is_unpadded(group, schema, ids):
                needed = [name for name in columns if name != ATTENTION]
            count = _batch_rows(group, needed, cursor.chunk_bytes)
            for batch in parquet.iter_batches(count, [number], needed, use_threads=False):
                done += batch.num_rows
                cursor.read = cursor.covered = piece.size * done // total
                yield batch
        if done != total:
            raise BadFile(f"it holds {done:,} of the {total:,} rows that it lists. Fetch it again")


def arrow_batches(
    file: IO[bytes], piece: Piece, cursor: Cursor, wanted: Sequence[str] | None, seen: set[str]
) -> Iterator[Any]:
    """As `parquet_batches`, for Arrow's file and stream forms."""
    size = file.seek(0, 2)
    file.seek(max(0, size - 8))
    closed = file.read(8) == b"\xff\xff\xff\xff\0\0\0\0"
    file.seek(0)
    indexed = file.read(6) == b"ARROW1"
    file.seek(0)
    with _parsing("Arrow"):
        reader = pa.ipc.open_file(file) if indexed else pa.ipc.open_stream(file)
        if not (indexed or closed):  # a stream cut between batches reads without an error
            raise BadFile("its Arrow stream has no end marker, so it is cut short. Fetch it again")
        seen.update(reader.schema.names)
        names = cursor.columns = reader.schema.names
        if wanted is not None:
            found = _columns(reader.schema, wanted)
            names = sorted({name if name in names else name.split(".")[0] for name in found})
        batches = map(reader.get_batch, range(reader.num_record_batches)) if indexed else reader
        are_ids = all(is_id_list(field.type) for field in reader.schema if field.name in names)
        most, done = _NUMBER_BATCH_ROWS if names and are_ids else _BATCH_ROWS, 0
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

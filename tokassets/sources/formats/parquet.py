"""Parquet. A piece is a range of row groups."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import IO, Any

import xxhash

from tokassets.base.arrow import is_id_list
from tokassets.base.errors import BadFile
from tokassets.documents.id_rows import ATTENTION
from tokassets.sources import storage
from tokassets.sources.formats.base import FormatOptions, Parser
from tokassets.sources.formats.columnar import (
    BATCH_ROWS,
    NUMBER_BATCH_ROWS,
    ColumnarFormat,
    columns_for,
    parsing,
    with_others,
)
from tokassets.sources.hub_file import HubFile
from tokassets.sources.pieces import Piece

_UNBUFFERED_BYTES = 64 << 20  # ids in a piece up to this are read a column at once, saving a copy


class Parquet(ColumnarFormat):
    name = hub_loader = "parquet"
    suffixes = (".parquet", ".parq", ".pq")
    can_be_cut = True

    def cut(self, location: str, whole: Piece, step: int, options: FormatOptions) -> list[Piece]:
        if not (storage.read_head(location) or b"").startswith(b"PAR1"):
            return [whole]
        with storage.open_stored(location, block_bytes=1 << 16) as stored:
            groups = row_groups(stored)
        pieces: list[Piece] = []
        start = size = first_row = rows = 0
        for stop, (group_rows, group_bytes) in enumerate(groups, 1):
            size, rows = size + group_bytes, rows + group_rows
            if stop == len(groups):
                size = whole.size - sum(piece.size for piece in pieces)
            elif size < step:
                continue
            piece = replace(whole, index=len(pieces), size=size, first_row=first_row)
            pieces.append(replace(piece, start=start, stop=stop))
            start, size, first_row = stop, 0, rows
        return pieces or [whole]

    def content_hash(self, location: str, piece: Piece) -> str:
        if piece.stop is None:
            return super().content_hash(location, piece)
        with storage.open_stored(location) as file:
            return _hash_row_groups(file, piece)

    def batches(
        self, file: IO[bytes], parser: Parser, wanted: Sequence[str] | None
    ) -> Iterator[Any]:
        """Yield the batches. Ids come without their attention mask where it shows no padding."""
        import pyarrow.parquet as pq

        piece, cursor = parser.piece, parser.cursor
        ids = parser.run_field if parser.options.scheme else None
        is_small = piece.stop is not None and piece.size <= _UNBUFFERED_BYTES
        with parsing("Parquet"):
            parquet = pq.ParquetFile(
                file,
                metadata=_footer(file),
                buffer_size=0 if ids and is_small else 1 << 20,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            schema = parquet.schema_arrow
            cursor.columns = schema.names
            parser.columns.update(cursor.columns)
            columns = (
                None if wanted is None else columns_for(schema, with_others(schema, wanted, parser))
            )
            numbers = range(
                piece.start, parquet.num_row_groups if piece.stop is None else piece.stop
            )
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
                raise BadFile(
                    f"it holds {done:,} of the {total:,} rows that it lists. Fetch it again"
                )


def _byte_ranges(group: Any) -> Iterator[tuple[Any, int, int]]:
    for column in map(group.column, range(group.num_columns)):
        start = column.data_page_offset
        if column.has_dictionary_page and column.dictionary_page_offset:
            start = min(start or column.dictionary_page_offset, column.dictionary_page_offset)
        yield column, start, column.total_compressed_size


@lru_cache(2)
def _hub_footer(location: str) -> Any:
    """Return a Hub file's footer.

    A commit never changes, so the pieces of a file share what is fetched for the first.
    """
    import pyarrow.parquet as pq

    with HubFile(location, 1) as file:
        return pq.read_metadata(file)


def _footer(file: IO[bytes]) -> Any:
    import pyarrow.parquet as pq

    return _hub_footer(file.location) if isinstance(file, HubFile) else pq.read_metadata(file)


def _chunks_of(groups: list[Any], columns: list[str] | None) -> Iterator[tuple[Any, int, int]]:
    """Yield each column chunk that reading `columns` needs, with its start and stop."""
    prefixes = ("",) if columns is None else tuple(f"{name}." for name in columns)
    for group in groups:
        for column, start, size in _byte_ranges(group):
            if f"{column.path_in_schema}.".startswith(prefixes):
                yield column, start, start + size


def _batch_rows(group: Any, columns: list[str] | None, chunk_bytes: int) -> int:
    """Return how many rows a batch has.

    An id counts as 2 bytes, which gives the batches of a token file.
    """
    chunks = [chunk for chunk, *_ in _chunks_of([group], columns)]
    size, most = group.total_byte_size, BATCH_ROWS
    if chunks and all(chunk.physical_type in ("INT32", "INT64") for chunk in chunks):
        size, most = 2 * max(chunk.num_values for chunk in chunks), NUMBER_BATCH_ROWS
    return max(1, min(most, int(chunk_bytes * group.num_rows // max(1, size))))


def _is_unpadded(group: Any, schema: Any, ids: str) -> bool:
    """Say whether its statistics show that the attention mask has a 1 for each id."""
    names = [ids, ATTENTION]
    if sum(field.name in names and is_id_list(field.type) for field in schema) != len(names):
        return False
    (is_match, *_), (mask, *_) = (next(_chunks_of([group], [name])) for name in names)
    known = mask.statistics
    is_ones = known is not None and (known.min, known.max, known.null_count) == (1, 1, 0)
    return is_ones and mask.num_values == is_match.num_values


def row_groups(file: IO[bytes]) -> list[tuple[int, int]]:
    """Return the rows and stored bytes of each row group."""
    with parsing("Parquet"):
        metadata = _footer(file)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return [(group.num_rows, sum(size for *_, size in _byte_ranges(group))) for group in groups]


def _hash_row_groups(file: IO[bytes], piece: Piece) -> str:
    import pyarrow.parquet as pq

    with parsing("Parquet"):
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

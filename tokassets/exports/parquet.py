"""Parquet files whose columns are all lists of integers, and their Croissant."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from tokassets.base.arrays import starts_of
from tokassets.reading.stream import Column, Columns

MEDIA_TYPE = "application/x-parquet"


def write_lists(windows: Iterable[Columns], path: Path) -> None:
    """Write a Parquet row group for each window. Masks are int8, and all else int32."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def flat(values: Any, type: str = "int32") -> Any:  # `pa.array` would import pandas
        buffers = [None, pa.py_buffer(values.astype(type))]
        return pa.Array.from_buffers(pa.type_for_alias(type), len(values), buffers)

    def lists(name: str, column: Column) -> Any:
        values = flat(column.values, "int8" if name.endswith("_mask") else "int32")
        return pa.ListArray.from_arrays(flat(column.bounds), values)

    opened = partial(pq.ParquetWriter, path, compression="zstd", write_statistics=False)
    with ExitStack() as stack:
        writer = None
        for window in windows:
            table = pa.Table.from_pydict({n: lists(n, column) for n, column in window.items()})
            writer = writer or stack.enter_context(opened(table.schema))
            writer.write_table(table)


def read_lists(path: Path) -> Iterator[Columns]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            for group in range(file.num_row_groups):
                table = file.read_row_group(group)
                arrays = {name: table[name].combine_chunks() for name in table.column_names}
                yield {
                    n: Column(a.flatten().to_numpy(), starts_of(a.value_lengths().to_numpy()))
                    for n, a in arrays.items()
                }
    except (pa.ArrowException, OSError, AttributeError) as error:
        raise ValueError(f"it cannot be read ({error})") from error


def croissant_lists(
    label: str, pattern: str, descriptions: dict[str, str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the FileSet and the RecordSet of a split, given its files and what each column
    holds.
    """
    files = f"{label}_files"
    file_set = {
        "@type": "cr:FileSet",
        "@id": files,
        "name": files,
        "encodingFormat": MEDIA_TYPE,
        "includes": pattern,
    }
    fields = [
        {
            "@type": "cr:Field",
            "@id": f"{label}/{column}",
            "name": column,
            "description": description,
            "dataType": "sc:Integer",
            "isArray": True,
            "arrayShape": "-1",
            "source": {"fileSet": {"@id": files}, "extract": {"column": column}},
        }
        for column, description in descriptions.items()
    ]
    return file_set, {"@type": "cr:RecordSet", "@id": label, "name": label, "field": fields}

"""The raw rows of a mixture's documents, as Parquet files with a card. No token is written."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar, Self
from urllib.parse import quote

from pydantic import Field, model_validator

from tokassets.base.settings import SettingError, Settings, Texts
from tokassets.exports.card import CARD, card_of
from tokassets.exports.format import Export, ExportFormat, ExportManifest, Part

SUMMARY = "Raw rows with their own fields, chosen and ordered by tokassets."
_CROISSANT_TYPES = {
    "string": "sc:Text",
    "int64": "sc:Integer",
    "double": "sc:Float",
    "bool": "sc:Boolean",
}


class RowsExport(Export, Settings):
    """The raw rows of a mixture's documents."""

    fields: Texts | None = Field(
        None, description="Only these top-level fields are written; by default all are."
    )

    @model_validator(mode="after")
    def _names_each_once(self) -> Self:
        if twice := [name for name in self.fields or () if (self.fields or []).count(name) > 1]:
            raise SettingError(f"{twice[0]!r} is listed twice; remove one", "fields")
        return self


class RawRows(ExportFormat):
    """The format `rows`. Its windows are Arrow tables, which `exports/raw_folder.py` makes."""

    name = "rows"
    schemes = None
    settings_type = RowsExport
    holds_tokens = False
    media_types: ClassVar = {".parquet": "application/x-parquet"}

    def file_names(self, part: Part) -> list[str]:
        return [f"data/{part.label}-{part.number:05}-of-{part.count:05}.parquet"]

    def write(self, windows: Iterable[Any], paths: list[Path]) -> None:
        import pyarrow.parquet as pq

        options = {"compression": "zstd", "write_statistics": False}
        with ExitStack() as stack:
            writer = None
            for table in windows:
                writer = writer or stack.enter_context(
                    pq.ParquetWriter(paths[0], table.schema, **options)
                )
                writer.write_table(table)

    def read(self, paths: list[Path]) -> Iterator[Any]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            with pq.ParquetFile(paths[0]) as file:
                for group in range(file.num_row_groups):
                    (table := file.read_row_group(group)).validate(full=True)
                    yield table
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"it cannot be read ({error})") from error

    def content_problem(self, part: Part, paths: list[Path]) -> tuple[str, str] | None:
        try:
            rows = sum(table.num_rows for table in self.read(paths))
        except ValueError as error:
            return part.files[0], str(error)
        if rows != part.amount.rows:
            return part.files[0], f"it has {rows:,} rows, which is not what the manifest says"
        return None

    def sidecars(self, manifest: ExportManifest) -> dict[str, bytes]:
        return {CARD: card_of(manifest, SUMMARY, ["tokassets"])}


def croissant_split(label: str, schema: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a split's FileSet, and a RecordSet of the columns that Croissant has plain types
    for.
    """
    files, fields, others = f"{label}_files", [], []
    for column in schema:
        inner = getattr(column.type, "value_type", None)
        if (kind := _CROISSANT_TYPES.get(str(inner or column.type))) is None:
            others.append(column.name)
            continue
        source = {"fileSet": {"@id": files}, "extract": {"column": column.name}}
        fields.append(
            {"@type": "cr:Field", "@id": f"{label}/{quote(column.name, '')}", "name": column.name}
            | {"dataType": kind, "source": source}
            | ({"isArray": True, "arrayShape": "-1"} if inner else {})
        )
    file_set = {"@type": "cr:FileSet", "@id": files, "name": files}
    file_set |= {"encodingFormat": "application/x-parquet", "includes": f"data/{label}-*.parquet"}
    records = {"@type": "cr:RecordSet", "@id": label, "name": label, "field": fields}
    if others:
        records["description"] = f"The files also have the columns {', '.join(others)}."
    return file_set, records

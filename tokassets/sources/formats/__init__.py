"""The formats of a source's files. Importing a module here lists the formats that it defines."""

# isort: off
from tokassets.sources.formats import json_rows, parquet, arrow, tables, plain_text, trainers

__all__ = ["arrow", "json_rows", "parquet", "plain_text", "tables", "trainers"]

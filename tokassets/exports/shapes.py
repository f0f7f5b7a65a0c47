"""One Parquet schema for raw rows of any shape, and what it does to their values.

The shapes of two sets of rows merge into the shape of all, so the schema does not depend on who
read which. Where no Parquet type holds a field's values as they are, they are kept as JSON.
"""

import json
import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from tokassets.base.errors import DataError
from tokassets.base.printable import some
from tokassets.documents.chats import holds_turns
from tokassets.documents.row_signs import VERDICTS
from tokassets.documents.turns import parsed
from tokassets.shards.originals import OriginalPiece
from tokassets.sources.cells import truth_of
from tokassets.sources.conditions import TRUTHS
from tokassets.sources.formats.base import SOURCE_FORMATS
from tokassets.sources.pieces import BadRow

_DEEPEST = 16  # Arrow's readers refuse a schema that nests much deeper
_MOST_FIELDS = 10_000
_NAMED_FIELDS = 8
_TYPES = {"bool": pa.bool_(), "str": pa.string(), "int": pa.int64(), "float": pa.float64()}
_TURN = {"role", "content"}  # their order is never printed, as that of a tool's arguments is
_STRUCTURED = ("tools", "chat_template_kwargs")
_REMEDY = "Leave it out with `fields:` in the export, or export the sources apart."


class MaybeTruth(str):
    """A text such as `False`, or a blank cell. A field of only these is written as booleans."""

    @property
    def truth(self) -> bool | None:
        return bool(truth_of(self.strip())) if self else None


def as_meant(row: dict[str, Any], original: OriginalPiece) -> dict[str, Any]:
    """Return a row with what its file could hold only as text: turns, and truths."""
    corpus, is_table = original.corpus, SOURCE_FORMATS[original.piece.format].finds_header
    has_turns = corpus.source.chat or corpus.source.pair
    for name, value in row.items():
        if not isinstance(value, str):
            continue
        is_verdict, word = name in VERDICTS, value.strip().lower()
        if has_turns and (holds_turns(value) or name in _STRUCTURED):
            with suppress(BadRow):
                row[name] = parsed(value, name) if word else None
        elif (is_table or is_verdict) and name not in corpus.content_fields:
            is_flag = is_verdict and corpus.kind.has_mask and truth_of(word) is not None
            if is_flag or word in ("", *TRUTHS):
                row[name] = MaybeTruth(value)
    return row


@dataclass
class Shape:
    """What was seen at one place of the rows."""

    kinds: set[Any] = field(default_factory=set)  # names, or Arrow's types for what JSON lacks
    item: "Shape | None" = None
    members: "dict[str, Shape] | None" = None  # while all objects have the same keys

    def see(self, value: Any, depth: int = 0) -> None:
        if isinstance(value, list | dict) and depth > _DEEPEST:
            self.kinds.add("irregular")
        elif isinstance(value, list):
            self.kinds.add("list")
            self.item = self.item or Shape()
            for item in value:
                self.item.see(item, depth + 1)
        elif isinstance(value, dict):
            for key, member in self._members_for([*value]).items():
                member.see(value[key], depth + 1)
        elif value is not None:
            self.kinds.add(_kind_of(value))

    def _members_for(self, keys: list[str]) -> "dict[str, Shape]":
        if "object" not in self.kinds:
            self.kinds.add("object")
            self.members = {key: Shape() for key in keys}
        known = list(self.members or ())
        if not (known and (keys == known or {*keys} == {*known} == _TURN)):
            self.kinds.add("irregular")
            self.members = None
        return self.members or {}

    def merge(self, other: "Shape") -> None:
        if other.item:
            self.item = self.item or Shape()
            self.item.merge(other.item)
        if "object" in other.kinds:
            theirs = other.members or {}
            for key, member in self._members_for([*theirs]).items():
                member.merge(theirs[key])
        self.kinds |= other.kinds

    def type(self, path: str, changes: dict[str, list[str]]) -> Any:
        """Return the Arrow type.

        Adds `path` to `changes` where a value would not come back exactly as it went in.
        """
        kinds = self.kinds - {"nan"}
        if kinds & {"truth", "blank"}:
            is_truth = kinds <= {"truth", "blank", "bool"} and kinds != {"blank"}
            kinds = (kinds - {"truth", "blank"}) | {"bool" if is_truth else "str"}
        if not self.kinds:
            return pa.null()
        if kinds <= {"int", "long"} and kinds and ("nan" not in self.kinds or "long" in kinds):
            arrow_type = pa.int64()
        elif kinds <= {"int", "float"}:
            if "int" in kinds:
                changes["widened"].append(path)
            return pa.float64()
        elif kinds == {"list"} and self.item:
            arrow_type = pa.list_(self.item.type(f"{path}[]", changes))
        elif kinds == {"object"} and self.members:
            members = self.members.items()
            arrow_type = pa.struct(
                {key: member.type(f"{path}.{key}", changes) for key, member in members}
            )
        elif all(isinstance(kind, pa.DataType) for kind in kinds):
            arrow_type = _widest(path, kinds)
        elif len(kinds) > 1 or (arrow_type := _TYPES.get(str(*kinds))) is None:
            changes["json"].append(path)
            arrow_type = pa.json_()
        if "nan" in self.kinds:
            changes["nan"].append(path)
        return arrow_type


def _kind_of(value: Any) -> Any:
    if isinstance(value, MaybeTruth):
        return "truth" if value else "blank"
    if type(value) is int and abs(value) > 2**53:  # a float would round it
        return "long" if -(2**63) <= value < 2**63 else "huge"
    if type(value) is float and math.isnan(value):
        return "nan"
    if (name := type(value).__name__) in _TYPES:
        return name
    try:
        arrow_type = pa.scalar(value).type
    except pa.ArrowException:
        return name
    if getattr(value, "nanoseconds", 0):  # pandas's types, which Arrow would round
        return pa.duration("ns")
    return pa.timestamp("ns", arrow_type.tz) if getattr(value, "nanosecond", 0) else arrow_type


def _widest(path: str, types: set[Any]) -> Any:
    schemas = [pa.schema({"value": type}) for type in sorted(types, key=str)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        listed = " and ".join(sorted(map(str, types)))
        raise DataError(
            f"The field `{path}` holds {listed}, and no type fits all. {_REMEDY}"
        ) from None


@dataclass
class Survey:
    """The shapes of some rows' fields, in the order in which those were first seen."""

    rows: int = 0
    shapes: dict[str, Shape] = field(default_factory=dict)
    present: Counter[str] = field(default_factory=Counter)
    surrogates: int = 0

    def see(self, row: dict[str, Any]) -> None:
        self.rows += 1
        self.present.update(row.keys())
        for name, value in row.items():
            self._shape(name).see(value)

    def _shape(self, name: str) -> Shape:
        if name not in self.shapes:
            if len(self.shapes) == _MOST_FIELDS:
                raise DataError(
                    f"The rows have over {_MOST_FIELDS:,} fields. Choose with `fields:`."
                )
            self.shapes[name] = Shape()
        return self.shapes[name]

    def merge(self, other: "Survey") -> None:
        self.rows += other.rows
        self.present += other.present
        self.surrogates += other.surrogates
        for name, shape in other.shapes.items():
            self._shape(name).merge(shape)

    def schema(self, fields: list[str] | None) -> tuple[Any, list[str]]:
        """Return the schema, and a note of each way in which rows differ when read back."""
        if unknown := [name for name in fields or () if name not in self.shapes]:
            raise DataError(f"No row has the field {unknown[0]!r}. Mend `fields` in the export.")
        changes: dict[str, list[str]] = {"json": [], "widened": [], "nan": []}
        types = {name: self.shapes[name].type(name, changes) for name in fields or self.shapes}
        gaps = {name: self.rows - self.present[name] for name in types}
        changes["absent"] = [f"{name} ({count:,})" for name, count in gaps.items() if count]
        texts = {
            "absent": f"Of {self.rows:,} rows, some lack a field, which is null there: {{}}.",
            "json": "Values differ in type or in keys, so they are kept as JSON, which `datasets` "
            "decodes: {}.",
            "widened": "Whole numbers are written as floats, like the other values of: {}.",
            "nan": "NaN is written as null, since the other values are not floats: {}.",
        }
        notes = [t.format(some(changes[n], _NAMED_FIELDS)) for n, t in texts.items() if changes[n]]
        if self.surrogates:
            notes.append(f"{self.surrogates:,} unpaired surrogates were replaced by U+FFFD.")
        return pa.schema(types), notes


def table_of(rows: list[dict[str, Any]], schema: Any) -> Any:
    """Return the rows as a table. `schema` is from a survey that saw them."""
    columns = []
    for column in schema:
        try:
            values = [_stored(row.get(column.name), column.type) for row in rows]
            columns.append(pa.array(values, _storage(column.type)).cast(column.type))
        except (TypeError, ValueError, OverflowError, pa.ArrowException) as error:
            raise DataError(
                f"The field `{column.name}` has values that neither one Parquet type nor JSON can "
                f"hold ({error}). {_REMEDY}"
            ) from None
    return pa.Table.from_arrays(columns, schema=schema)


def _storage(type: Any) -> Any:
    """Return `type` with text in place of JSON, which `pa.array` cannot make inside a list or a
    struct.
    """
    if pa.types.is_list(type):
        return pa.list_(_storage(type.value_type))
    if pa.types.is_struct(type):
        return pa.struct({member.name: _storage(member.type) for member in type})
    return pa.string() if isinstance(type, pa.JsonType) else type


def _stored(value: Any, type: Any) -> Any:
    if value is None or (value != value and not pa.types.is_floating(type)):
        return None
    if isinstance(value, MaybeTruth):
        value = value.truth if pa.types.is_boolean(type) else str(value)
    if isinstance(type, pa.JsonType):
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    if isinstance(value, list):
        inner = type.value_type
        return [_stored(item, inner) for item in value]
    if isinstance(value, dict):
        return {member.name: _stored(value[member.name], member.type) for member in type}
    return value

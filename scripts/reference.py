"""The recipe's JSON Schema and reference page, made from the settings themselves.

`python scripts/reference.py docs` writes both.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from tokassets.base.findings import ACCEPTABLE
from tokassets.base.settings import Settings, groups_in
from tokassets.exports.format import FORMATS, Export
from tokassets.mixtures.settings import filter_settings_type
from tokassets.recipe.graph import Recipe

PAGE, SCHEMA = "recipe.md", "recipe.schema.json"
_TABLES_START = "<!-- The rest is written by `python scripts/reference.py docs`. -->\n"


def schema() -> str:
    document = Recipe.model_json_schema()
    tokenizers = document["properties"]["tokenizers"]
    tokenizers["additionalProperties"] = {
        "anyOf": [{"type": "string"}, tokenizers["additionalProperties"]]
    }
    for format in FORMATS.values():
        own = format.settings_type.model_json_schema()["properties"]
        document["$defs"]["Export"]["properties"] |= own
    added = filter_settings_type().model_json_schema()
    document["$defs"] |= added.get("$defs", {})
    document["$defs"]["Mixture"]["properties"] |= added["properties"]
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | document, indent=1) + "\n"


def page(present: str) -> str:
    """`present` with its tables written anew."""
    tables = "".join([*_sections(Recipe, "", set()), *_findings()])
    return present.partition(_TABLES_START)[0] + _TABLES_START + tables


def _findings() -> Iterator[str]:
    yield "\n## What `accept` takes\n\nA `*` stands for the name of a field or a source.\n\n"
    yield "| Name | Allows |\n|---|---|\n"
    yield from (f"| `{name}` | {meaning} |\n" for name, meaning in ACCEPTABLE.items())


def _sections(group: type[Settings], path: str, seen: set[type[Settings]]) -> Iterator[str]:
    """A table for the recipe, and one for each of its sections."""
    yield f"\n## {f'`{path}`' if path else 'Top level'}\n\n{group.__doc__}\n\n"
    yield "| Key | Default | Meaning |\n|---|---|---|\n"
    if path:
        yield from _rows(group, "", seen)
        for name, format in FORMATS.items() if group is Export else ():
            yield from _rows(format.settings_type, "", seen, f"With `format: {name}`. ")
        return
    fields = group.declared_fields()
    yield from (_row(key, field) for key, field in fields.items())
    for key, field in fields.items():
        for inner in groups_in(field.annotation):
            yield from _sections(inner, _below(key, field), seen)


def _rows(
    group: type[Settings], path: str, seen: set[type[Settings]], case: str = ""
) -> Iterator[str]:
    """Each setting is followed by those inside it. One that has several places is at the first."""
    described = {name for base in seen & {*group.__mro__} for name in base.model_fields}
    seen.add(group)
    for name, field in group.declared_fields().items():
        if name not in described:
            key = path + (field.alias or name)
            yield _row(key, field, case)
            for inner in groups_in(field.annotation):
                yield from _rows(inner, f"{_below(key, field)}.", seen)


def _below(key: str, field: FieldInfo) -> str:
    return f"{key}.NAME" if str(field.annotation).startswith("dict[") else key


def _row(key: str, field: FieldInfo, case: str = "") -> str:
    choices = ", ".join(f"`{choice}`" for choice in _choices(field.annotation) or _listed(field))
    meaning = f"{field.description} One of {choices}." if ", " in choices else field.description
    return f"| `{key}` | {_default(field)} | {case}{meaning} |\n"


def _listed(field: FieldInfo) -> list[str]:
    """The choices that a field adds to its schema."""
    schema: dict[str, Any] = {}
    if callable(field.json_schema_extra):
        field.json_schema_extra(schema)
    return [choice for choice in schema.get("enum", []) if choice is not None]


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for argument in get_args(annotation) for choice in _choices(argument)]


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default_factory or field.default in (None, {}):
        return ""
    return f"`{json.dumps(field.default) if isinstance(field.default, bool) else field.default}`"


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / SCHEMA).write_text(schema(), "utf-8")
    (folder / PAGE).write_text(page((folder / PAGE).read_text("utf-8")), "utf-8")

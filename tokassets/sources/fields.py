"""Takes a row's fields by dotted name, and makes their text fit to encode."""

import ast
import json
import re
import warnings
from collections import Counter
from contextlib import suppress
from typing import Any

from tokassets.sources import decoding
from tokassets.sources.cells import parts_in
from tokassets.sources.pieces import BadRow

MISSING: Any = object()
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\]}\d.])(\s++(?=['"{\[\d-]))?""")
_MOST_REPR_CHARACTERS = 1 << 16
_AN_OBJECT = re.compile(r"""\[?\{\s*["']""")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Decoded:
    """A value that a column held as JSON text. Its nulls were really written."""

    text: str


_DECODED = {kind: type(kind.__name__, (Decoded, kind), {}) for kind in (dict, list, int, float)}


def decoded(text: str) -> Any:
    value = json.loads(text)
    if kind := _DECODED.get(type(value)):
        value = kind(value)
        value.text = text
    return value


def look_up(record: Any, name: str) -> Any:
    """Return the field `name`, or `MISSING`, or a `BadRow` if what holds it cannot be read.

    A dot leads into an object, into a list by a number, into each item of a list by anything
    else or `*`, and into any of those that is written as JSON text. A last `*` also parts any other
    text at its separators.
    """
    if isinstance(record, dict) and name in record:
        return record[name]
    first, dot, rest = name.partition(".")
    if isinstance(record, dict) and first in record:
        value = record[first]
    elif isinstance(record, list) and not first.isdecimal():
        return _of_each(record, rest if first == "*" else name)
    elif isinstance(record, list) and int(first) < len(record):
        value = record[int(first)]
    else:
        return MISSING
    if not dot or value is None:
        return value
    if not isinstance(value, str):
        return look_up(value, rest)
    structure = structure_in(value)
    if structure is None and rest == "*":
        return parts_in(value)
    if structure is None and _AN_OBJECT.match(value):
        return BadRow(f"`{first}` is neither JSON nor plain Python: {value!r:.60}")
    return look_up(structure, rest)


def _of_each(items: list[Any], name: str) -> Any:
    values = [look_up(item, name) for item in items] if name else items
    present = [value for value in values if value is not MISSING]
    return present if present or not items else MISSING


def _with_commas(text: str) -> str:
    """Return a repr with the commas that NumPy leaves out between the items of an array."""
    return _ITEM.sub(lambda item: item[1] + ("," if item[2] else ""), text)


class _AsLiterals(ast.NodeTransformer):
    """Reads what a repr has beyond literals: `nan`, and wrappers such as `array([1])`."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(None) if node.id in ("nan", "NaT") else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        return self.visit(node.args[0]) if len(node.args) == 1 else node


def structure_in(text: str) -> Any:
    """Return the list or object that a text spells, as JSON or as pandas writes it; else None."""
    if not (text := text.lstrip()).startswith(("[", "{")):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if len(text) <= _MOST_REPR_CHARACTERS:
            with warnings.catch_warnings(action="ignore"):
                tree = _AsLiterals().visit(ast.parse(_with_commas(text), mode="eval"))
                return json.loads(json.dumps(ast.literal_eval(tree)))
    return None


def encodable(text: str, notes: Counter[str]) -> str:
    """Return `text` with U+FFFD for each unpaired surrogate, which no tokenizer takes."""
    if text.isascii():
        return text
    try:
        text.encode("utf-16-le" if len(text) < 1 << 20 else "utf-8")  # quicker than a search
    except UnicodeEncodeError:
        text, count = _SURROGATE.subn("\ufffd", text)
        notes["surrogates_replaced"] += count
    return text


def cleaned(value: Any, notes: Counter[str], *, drop_nulls: bool = False, depth: int = 0) -> Any:
    """Return a JSON value with encodable strings.

    `drop_nulls` removes the keys that Parquet adds.
    """
    if isinstance(value, str):
        return encodable(value, notes)
    if isinstance(value, Decoded):
        return value if drop_nulls else cleaned(json.loads(value.text), notes, depth=depth)
    if depth > decoding.MAX_DEPTH:
        raise BadRow(f"a value nests more than {decoding.MAX_DEPTH} levels deep")
    if isinstance(value, dict):
        return {
            encodable(str(key), notes): cleaned(item, notes, drop_nulls=drop_nulls, depth=depth + 1)
            for key, item in value.items()
            if item is not None or not drop_nulls
        }
    if isinstance(value, list):
        return [cleaned(item, notes, drop_nulls=drop_nulls, depth=depth + 1) for item in value]
    return value

"""Takes a row's fields by dotted name, and makes their text fit to encode."""

import json
import re
from collections import Counter
from typing import Any

from tokassets.sources import decoding
from tokassets.sources.pieces import BadRow

MISSING: Any = object()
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
    """Return the field `name`, where a dot leads into an object or a list; or `MISSING`."""
    if isinstance(record, dict) and name in record:
        return record[name]
    first, dot, rest = name.partition(".")
    if isinstance(record, dict) and first in record:
        value = record[first]
    elif isinstance(record, list) and first.isdecimal() and int(first) < len(record):
        value = record[int(first)]
    else:
        return MISSING
    return look_up(value, rest) if dot and value is not None else value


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

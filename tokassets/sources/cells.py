"""Flags and lists, as tables and database dumps spell them in text."""

import re
from typing import Any

TRUTH_WORDS = {
    True: ("true", "t", "yes", "y", "on", "1", "1.0"),
    False: ("false", "f", "no", "n", "off", "0", "0.0"),
}
_TRUTH_OF = {word: truth for truth, words in TRUTH_WORDS.items() for word in words}
_NULLS = ("NULL", r"\N", "NA", "#N/A", "NaN", "nan", "<NA>")
MOST_LIST_CHARACTERS = 1000  # a longer text is not taken for a list of tags
_WRAPPED = re.compile(r"(?s)\w*\((.*)\)|\{(.*)\}|\[(.*)\]|<(.*)>")
_CODE = re.compile(r"[\w+]+([.:-][\w+]+)*[.:-]\w*[A-Z\d]\w*\+?")  # as cs.LG, and not sci-fi
_ITEM = re.compile(r'\s*+"((?:[^"\\]|\\.)*+)"|([^,;|\n]+)')


def truth_of(value: Any) -> bool | None:
    """Return what a flag says, or None if the value is no flag."""
    is_short = isinstance(value, int | float) or (isinstance(value, str) and len(value) < 16)
    return _TRUTH_OF.get(str(value).strip().lower()) if is_short else None


def items_in(text: str) -> list[str]:
    """Return the items of `a, b`, `a|b`, `{a,"b c"}`, `<a><b>` or `c("a", "b")`."""
    if wrapped := _WRAPPED.fullmatch(text.strip()):
        text = wrapped[wrapped.lastindex or 0].replace("><", ",")
    items = (
        re.sub(r"\\(.)", r"\1", quoted) or bare.strip().strip("'")
        for quoted, bare in _ITEM.findall(text)
    )
    return [item for item in items if item]


def parts_in(text: str) -> list[str]:
    """Return a text's items, and the codes among their words, as in `MIT AND GPL-3.0`."""
    items = items_in(text)
    words = [word.strip("()") for item in items if " " in item for word in item.split()]
    has_codes = any(map(_CODE.fullmatch, words))
    return items + [word for word in words if has_codes]


def bracketed_items(text: str) -> list[str] | None:
    """Return the items of a list as Postgres or Spark writes one: `{a,b}` or `[a, b]`."""
    is_list = len(text) <= MOST_LIST_CHARACTERS and text[:1] + text[-1:] in ("{}", "[]")
    return items_in(text) if is_list else None


def is_dumped(cell: Any, has_escapes: bool) -> bool:
    """Say whether a cell is a tool's null or bytes, or has a dump's escapes and no others."""
    if not isinstance(cell, str) or "\n" in cell:
        return False
    escaped = set(re.findall(r"\\(.)", cell)) if has_escapes and "\\" in cell else set()
    if cell.startswith(("b'", 'b"')) and cell.endswith(cell[1]):  # Python's bytes
        return True
    return cell in _NULLS or ("n" in escaped and escaped <= set("nrt\\"))

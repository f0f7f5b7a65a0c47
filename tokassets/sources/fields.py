"""Takes a row's fields: by dotted name, through a template, or to keep or drop the row."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tokassets.core.errors import RecipeError
from tokassets.core.randomness import derive_seed
from tokassets.sources import formats
from tokassets.sources.pieces import BadRow
from tokassets.sources.settings import Bounds, Source

MISSING: Any = object()
_SURROGATE = re.compile("[\ud800-\udfff]")


class Dropped(Exception):
    """A row has nothing to tokenize. The argument is the reason that it is counted under."""


def look_up(record: Any, name: str) -> Any:
    """The field `name`, where a dot leads into an object or a list; or `MISSING`."""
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
    """`text` with U+FFFD for each unpaired surrogate, which no tokenizer takes."""
    if text.isascii():
        return text
    try:
        text.encode("utf-16-le" if len(text) < 1 << 20 else "utf-8")  # quicker than a search
    except UnicodeEncodeError:
        text, count = _SURROGATE.subn("\ufffd", text)
        notes["surrogates_replaced"] += count
    return text


def cleaned(value: Any, notes: Counter[str], *, drop_nulls: bool = False, depth: int = 0) -> Any:
    """A JSON value with encodable strings. `drop_nulls` removes the keys that Parquet adds."""
    if isinstance(value, str):
        return encodable(value, notes)
    if depth > formats.MAX_DEPTH:
        raise BadRow(f"a value nests more than {formats.MAX_DEPTH} levels deep")
    if isinstance(value, dict):
        return {
            encodable(str(key), notes): cleaned(item, notes, drop_nulls=drop_nulls, depth=depth + 1)
            for key, item in value.items()
            if item is not None or not drop_nulls
        }
    if isinstance(value, list):
        return [cleaned(item, notes, drop_nulls=drop_nulls, depth=depth + 1) for item in value]
    return value


def is_filtered(record: dict[str, Any], source: Source) -> bool:
    """Whether `keep` or `drop` removes the row. An absent field counts as null."""
    return not all(
        _matches(look_up(record, name), condition, name) for name, condition in source.keep.items()
    ) or any(_matches(look_up(record, name), rule, name) for name, rule in source.drop.items())


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _matches(value: Any, condition: Bounds | list[str | None], name: str) -> bool:
    if isinstance(value, list):
        return any(_matches(item, condition, name) for item in value if not isinstance(item, list))
    absent = value is None or value is MISSING
    if isinstance(condition, Bounds):
        if absent or value == "":
            return False
        if (number := _number(value)) is None:
            raise BadRow(f"`{name}` has bounds, and {value!r:.60} is not a number such as 1234.5")
        low = -math.inf if condition.min is None else condition.min
        return low <= number <= (math.inf if condition.max is None else condition.max)
    if absent:
        return None in condition
    if isinstance(value, str):
        # Spreadsheets write TRUE, and Python True.
        truth = value.lower() in ("true", "false")
        return value in condition or (truth and _matches(value.lower() == "true", condition, name))
    listed = [item for item in condition if item is not None]
    if isinstance(value, bool):
        return str(value).lower() in map(str.lower, listed)
    if str(value) in listed:
        return True
    number = _number(value)
    return number is not None and abs(number) < 2**53 and number in map(_number, listed)


class Template:
    """Sandboxed Jinja over a row. An undefined field is an error; a null one drops the row.

    The same row always gives the same text.
    """

    def __init__(self, text: str, source: str, *, nulls_are_empty: bool = False) -> None:
        import jinja2
        from jinja2 import meta, nodes, sandbox

        def finalize(value: Any) -> Any:
            if value is None and not nulls_are_empty:
                raise Dropped("null")  # rather than train on the word "None"
            if isinstance(value, bytes):
                return value.decode()
            if isinstance(value, Iterator) or (callable(value) and not jinja2.is_undefined(value)):
                raise TypeError("it prints a function or a generator; call it, or add `| join`")
            return "" if value is None else value

        environment = sandbox.ImmutableSandboxedEnvironment(
            undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=finalize
        )
        # A row's `items` or `values` is its field, not the method of a dict.
        attribute: Callable[[Any, str], Any] = environment.getattr
        environment.getattr = lambda value, name: (  # type: ignore[method-assign, assignment]
            value[name] if isinstance(value, dict) and name in value else attribute(value, name)
        )
        # It takes the context so that Jinja does not draw once, as it compiles.
        environment.filters["random"] = jinja2.pass_context(lambda _, items: self._choose(items))
        del environment.globals["lipsum"]
        self._text = text
        try:
            self._template = environment.from_string(text)
        except jinja2.TemplateError as error:
            raise RecipeError(
                f"Source {source!r}: the template {text!r} is not valid Jinja ({error}). Mend it."
            ) from None
        # With no globals, a field named `range` or `dict` is found too.
        tree = _bare_parse(text)
        self.fields = sorted(meta.find_undeclared_variables(tree))
        filters = {node.name for node in tree.find_all(nodes.Filter)}
        names = {node.value for node in tree.find_all(nodes.Const)} if "map" in filters else ()
        self.draws_at_random = "random" in {*filters, *names} or "lipsum" in self.fields

    def render(self, record: dict[str, Any], content_fields: Sequence[str]) -> str:
        self._row = [record.get(name) for name in content_fields]
        self._draws = 0
        try:
            return self._template.render(record)
        except (Dropped, MemoryError):
            raise
        except Exception as error:  # a template is the user's code
            fields = ", ".join(map(str, list(record)[:40])) or "none of its fields"
            raise BadRow(f"the template failed ({error}); the row has {fields}") from None

    def _choose(self, items: Sequence[Any]) -> Any:
        """Jinja's `random`, as a function of the row's content."""
        self._draws += 1
        return items[derive_seed(self._text, ascii(self._row), self._draws) % len(items)]


def _bare_parse(text: str) -> Any:
    import jinja2

    environment = jinja2.Environment()
    environment.globals.clear()
    return environment.parse(text)

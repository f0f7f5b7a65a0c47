"""A recipe's YAML as plain data with `${VAR}` expanded, and its mistakes with their lines."""

import json
import operator
import os
import re
import warnings
from collections.abc import Mapping
from datetime import date
from difflib import get_close_matches
from functools import reduce
from pathlib import Path
from typing import Any, Self

from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, nodes
from ruamel.yaml.error import MarkedYAMLError, ReusedAnchorWarning, YAMLError

from tokassets import demo
from tokassets.base.errors import RecipeError
from tokassets.base.redaction import Redactor
from tokassets.base.settings import SettingError, Settings, Unquoted, as_list, groups_in

Where = tuple[str | int, ...]
Given = str | os.PathLike[str] | Mapping[str, Any] | None

DEFAULT_RECIPE = "tokassets.yaml"
_UNWRITTEN = "<recipe>"
RECIPE_VARIABLE = "TOKASSETS_RECIPE"
MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 200_000  # counted after aliases are expanded
_TOO_DEEP = f"nested more than {MAX_DEPTH} deep; flatten it"
_NULLS = ("", "~", "null", "Null", "NULL")
_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_][A-Za-z0-9_]*)\}")
_HINTS = {  # by what stands on or before a line that is not YAML
    "\t": "indent with spaces, not tabs",
    "\xa0": "replace the no-break space with a plain one",
    "```": "remove the Markdown fence",
    "": "check the indentation, and quote any text with : # * or { in it",
}


def find_recipe(given: str | os.PathLike[str] | None = None) -> Path:
    """Return `given`, else `$TOKASSETS_RECIPE`, else `./tokassets.yaml`."""
    given = given or os.environ.get(RECIPE_VARIABLE) or "."
    file = Path(os.path.abspath(os.path.expanduser(given)))
    if file.is_dir():
        file /= DEFAULT_RECIPE
    if not file.exists():
        raise RecipeError(
            f"There is no recipe at {file}. Write one with `tokassets init PATH` or "
            f"`tokassets init --demo`, or name one with --recipe or ${RECIPE_VARIABLE}."
        )
    return file


def _spelled(value: Any) -> str:
    return value.isoformat() if isinstance(value, date) else str(os.fspath(value))


def _as_text(content: Mapping[str, Any]) -> str:
    """Return a recipe from Python as JSON.

    JSON is YAML, so a recipe from Python passes through the same rules as one from a file.
    """
    try:
        return json.dumps(dict(content), ensure_ascii=False, allow_nan=False, default=_spelled)
    except (TypeError, ValueError) as error:
        raise RecipeError(
            f"The recipe holds something that YAML cannot ({error}). Give text, numbers, paths, "
            "lists and dicts."
        ) from None


class RecipeFile:
    """A recipe's file.

    `written` is the data as typed, and `expanded` has the environment's values in it.
    """

    def __init__(self, given: Given) -> None:
        """A mapping is read as if it were a file of its own in the working folder."""
        self._place = "In the recipe" if isinstance(given, Mapping) else None
        self.file = Path.cwd() / _UNWRITTEN if isinstance(given, Mapping) else find_recipe(given)
        self.redactor = Redactor()
        self._read(_as_text(given) if isinstance(given, Mapping) else self._text())

    @classmethod
    def of_option(cls, option: str, text: str) -> Self:
        """Return the settings that an option of a command gives as YAML."""
        document = cls.__new__(cls)
        document._place, document.file = f"In {option}", Path(option)
        document.redactor = Redactor()
        document._read(text)
        return document

    def _read(self, text: str) -> None:
        self._lines: dict[Where, int] = {}
        self._values = 0
        self.written = self._parse(text)
        self.expanded = self._expand(self.written, ())

    def describe(self, where: Where, problem: str) -> str:
        """Return `problem`, with the line and the name of the setting at `where`."""
        known = next((where[:n] for n in range(len(where), 0, -1) if where[:n] in self._lines), ())
        name = ".".join(part for part in where if isinstance(part, str))
        return self._at(self._lines.get(known, 1), f"{name}: {problem}" if name else problem)

    def _at(self, line: int, problem: str) -> str:
        place = self._place or f"{self.file}, line {line}"
        return self.redactor(f"{place}: {problem.rstrip('.')}.".replace("?.", "?"))

    def _text(self) -> str:
        try:
            with self.file.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise RecipeError(f"Cannot read {self.file}: {error.strerror}.") from error
        if len(data) > MAX_BYTES:
            raise RecipeError(f"{self.file} is over {MAX_BYTES:,} bytes. Is it really a recipe?")
        try:
            return data.decode(json.detect_encoding(data))
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise RecipeError(self._at(line, "not UTF-8; save the recipe as UTF-8")) from error

    def _parse(self, text: str) -> Any:
        try:
            with warnings.catch_warnings(action="ignore", category=ReusedAnchorWarning):
                documents = list(YAML(typ="safe", pure=True).compose_all(text))
        except RecursionError:
            raise RecipeError(f"{self.file} is {_TOO_DEEP}.") from None
        except MarkedYAMLError as error:
            line = (error.problem_mark or error.context_mark).line + 1
            nearby = "\n".join(text.split("\n")[max(0, line - 2) : line])
            hint = next(hint for sign, hint in _HINTS.items() if sign in nearby)
            raise RecipeError(self._at(line, f"not YAML ({error.problem}); {hint}")) from error
        except YAMLError as error:
            raise RecipeError(f"{self.file} is not YAML: {error}") from error
        for other in documents[1:]:
            if self._value(other, ()) is not None:
                raise self._error(other, "a second YAML document; remove the `---`")
        if not documents or not isinstance(documents[0], nodes.MappingNode):
            remedy = (
                "Write each like `name: value`."
                if self._place
                else "`tokassets init` writes a recipe."
            )
            raise RecipeError(f"{self.file} holds no settings. {remedy}")
        return self._value(documents[0], ())

    def _error(self, node: Any, problem: str) -> RecipeError:
        return RecipeError(self._at(node.start_mark.line + 1, problem))

    def _value(self, node: Any, where: Where) -> Any:
        """Return a node's value.

        Scalars stay text, since only its setting knows whether `1.10` is a number.
        """
        self._values += 1
        if self._values > MAX_VALUES:
            raise self._error(node, f"over {MAX_VALUES:,} values with aliases expanded; use fewer")
        if len(where) > MAX_DEPTH:
            raise self._error(node, _TOO_DEEP)
        self._lines.setdefault(where, node.start_mark.line + 1)
        if isinstance(node, nodes.SequenceNode):
            return [self._value(item, (*where, place)) for place, item in enumerate(node.value)]
        if isinstance(node, nodes.ScalarNode):
            if node.style or (node.ctag.handle and str(node.tag).endswith(":str")):
                return str(node.value)
            return None if node.value in _NULLS else Unquoted(node.value)
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, nodes.ScalarNode):
                raise self._error(key, 'a key must be text; quote a template, like "{{ text }}"')
            if key.value in mapping:
                first = self._lines[(*where, key.value)]
                raise self._error(key, f"`{key.value}` is already set on line {first}; remove one")
            self._lines[(*where, key.value)] = key.start_mark.line + 1
            mapping[key.value] = self._value(value, (*where, key.value))
        for base in as_list(mapping.pop("<<", [])):
            if not isinstance(base, dict):
                raise RecipeError(self.describe((*where, "<<"), "can only merge settings"))
            mapping = base | mapping
        return mapping

    def _expand(self, value: Any, where: Where) -> Any:
        if isinstance(value, dict):
            return {key: self._expand(item, (*where, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self._expand(item, (*where, place)) for place, item in enumerate(value)]
        if not isinstance(value, str) or "${" not in value:
            return value

        def look_up(match: re.Match[str]) -> str:
            escaped, name = match.groups()
            if escaped:
                return match[0][1:]
            if name not in os.environ and name in demo.VARIABLES:
                return demo.VARIABLES[name]
            if name not in os.environ:
                problem = f"the environment variable {name} is not set; set it, or write $"
                raise RecipeError(self.describe(where, f"{problem}{match[0]} for the text itself"))
            self.redactor.variables[name] = os.environ[name]
            return os.environ[name]

        return type(value)(_VARIABLE.sub(look_up, value))


def explain(errors: list[ErrorDetails], root: type[Settings], data: Any) -> list[tuple[Where, str]]:
    """Return one problem for each setting.

    An unknown key explains all else that its group lacks.
    """
    problems: dict[Where, str] = {}
    misspelt: set[Where] = set()
    for error in sorted(errors, key=lambda e: (e["type"] != "extra_forbidden", _is_shape(e))):
        where, cause = _in_data(error["loc"], data), error.get("ctx", {}).get("error")
        if error["type"] == "extra_forbidden":
            misspelt.add(where[:-1])
            problem = _unknown_key(where, root, data)
        elif error["type"] == "missing":
            problem = f"`{error['loc'][-1]}` is required"
        elif isinstance(cause, SettingError):
            where, problem = (*where, *cause.where), str(cause)
        elif cause is not None:
            problem = str(cause)
        else:
            problem = _wrong_value(error)
        explained = any(known[: len(where)] == where for known in problems) and _is_shape(error)
        if where not in misspelt and not explained:
            problems.setdefault(where, problem)
    return list(problems.items())


def _is_shape(error: ErrorDetails) -> bool:
    """Say whether `error` may only be the complaint of another member of a union."""
    return error["type"].endswith("_type")


def _in_data(location: Where, data: Any) -> Where:
    """Return Pydantic's location without the labels that it adds for unions and keys."""
    where: list[str | int] = []
    for part in location:
        is_item = isinstance(data, list) and isinstance(part, int)
        if is_item or (isinstance(data, dict) and part in data):
            where.append(part)
            data = data[part]
    return tuple(where)


def _wrong_value(error: ErrorDetails) -> str:
    value = error["input"]
    shapes = {dict: "a group", list: "a list", type(None): "empty"}
    shown = shapes.get(type(value)) or repr(str(value)[:80])
    if error["type"] in ("model_type", "dict_type"):
        return f"should be a group of settings like {{key: value}}, not {shown}"
    return f"{error['msg'].removeprefix('Input ')}, not {shown}"


def _unknown_key(where: Where, group: type[Settings], data: Any) -> str:
    parts = iter(where[:-1])
    for part in parts:
        annotation = group.declared_fields()[str(part)].annotation
        group = next(groups_in(annotation))
        if re.match(r"(typing\.Optional\[)?dict\[", str(annotation)):
            next(parts, None)  # the entry's name
    group = group.variant_for(reduce(operator.getitem, where[:-1], data))
    keys = [field.alias or name for name, field in group.declared_fields().items()]
    nearest = get_close_matches(str(where[-1]).lower(), keys, n=1, cutoff=0)[0]
    return f"unknown key; the nearest is `{nearest}`. The keys here are {', '.join(keys)}"

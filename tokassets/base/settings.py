"""Groups of settings, their identity, and how each kind of value is read from the text typed."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from decimal import Decimal
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, ClassVar, get_args

import pydantic
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, WithJsonSchema
from pydantic.fields import FieldInfo

_NUMBER = r"[-+]?(?:\.\d+|\d+(?:\.\d*)?)(?:[eE][-+]?\d{1,3})?"
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_BYTE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgtp")
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}


class Unquoted(str):
    """A YAML scalar written without quotes: text to a string setting, typed to any other."""


def typed(value: Any) -> Any:
    """Return `value` with its unquoted scalars resolved by YAML 1.2's core schema."""
    if isinstance(value, dict):
        return {str(key): typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if value in ("true", "True", "TRUE", "false", "False", "FALSE"):
        return value.lower() == "true"
    if re.fullmatch(r"[-+]?\d{1,30}(_\d{3}){0,9}", value):
        return int(value)
    return float(value) if re.fullmatch(_NUMBER, value) else str(value)


def _scaled(value: Any, units: dict[str, int], examples: str) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(rf"({_NUMBER}) ?([a-z]*)", value.strip().replace("_", "").lower())
    if match is None or match[2] not in units:
        raise ValueError(f"{str(value)!r} is not a count; write it like {examples}")
    amount = Decimal(match[1]) * units[match[2]]
    if amount != int(amount):
        raise ValueError(f"{str(value)!r} is not a whole number")
    return int(amount)


def _count(value: Any) -> Any:
    return _scaled(value, _COUNT_UNITS, "8192, 8_192, 1e9, 250M or 1.5B")


def _byte_count(value: Any) -> Any:
    return _scaled(value, _BYTE_UNITS, "500MB, 20GB or 1TiB")


def _name(value: str) -> str:
    if not re.fullmatch("[a-z][a-z0-9_]*", value):
        raise ValueError(
            f"{value!r} is not a valid name; use lower-case letters, digits and _, "
            "starting with a letter"
        )
    return value


def _marker(value: Any) -> Any:
    if isinstance(value, Unquoted) and re.fullmatch(r"-?\d{1,30}", value):
        if int(value) < 0:
            raise ValueError("a token id cannot be negative")
        return int(value)
    if isinstance(value, list | dict):
        raise ValueError('a marker is bos, eos, sep, an id or a token in quotes, like "[SEP]"')
    return str(value) if isinstance(value, str) else value


def at_most(limit: int, remedy: str) -> AfterValidator:
    """Return the validator of a stated limit on a number, which `docs/limits.md` lists."""

    def check(value: int) -> int:
        if value > limit:
            raise ValueError(f"at most {limit:,}, not {value:,}; {remedy}")
        return value

    return AfterValidator(check)


def as_list(value: Any) -> Any:
    """Let one item stand for a list of one."""
    return value if isinstance(value, list | tuple) else [value]


_NUMBER_OR_TEXT = WithJsonSchema({"type": ["number", "string"]})

Count = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_count), _NUMBER_OR_TEXT]
Positive = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_count), _NUMBER_OR_TEXT]
ByteCount = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_byte_count), _NUMBER_OR_TEXT]
Name = Annotated[str, AfterValidator(_name)]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[
    list[Text],
    Field(min_length=1),
    BeforeValidator(as_list),
    WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}}),
]
Marker = Annotated[int | str, BeforeValidator(_marker)]
Arguments = Annotated[dict[str, Any], BeforeValidator(typed)]


class Settings(pydantic.BaseModel):
    """A group of settings. A field's description is its entry in the reference."""

    # The fields that the first release hashed even at their default. Never add to it.
    always_hashed: ClassVar[str] = ""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    def identity(self, *without: str, by_alias: bool = False) -> dict[str, Any]:
        """Return what fingerprints cover.

        A later setting is in it only where it is not at its default.

        Callers name what to leave out, so that a new setting cannot be forgotten.
        """
        return self.model_dump(mode="json", exclude=set(without), by_alias=by_alias)

    @pydantic.model_serializer(mode="wrap")
    def _without_later_defaults(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        unsaid = {
            key
            for name, info in type(self).model_fields.items()
            if name not in self.always_hashed.split()
            and getattr(self, name) == info.get_default(call_default_factory=True)
            for key in (name, info.alias)
        }
        return {key: value for key, value in dump(self).items() if key not in unsaid}

    @classmethod
    def variant_for(cls, value: Any) -> type["Settings"]:
        """Return the subclass that has the keys of `value`, where they depend on one of its
        settings.
        """
        return cls

    @classmethod
    def declared_fields(cls) -> dict[str, FieldInfo]:
        """Return every setting that the group takes, by name."""
        return cls.model_fields

    def given(self, *names: str) -> list[str]:
        """Return those of `names` that the recipe sets to something."""
        return [n for n in names if n in self.model_fields_set and getattr(self, n) is not None]


def groups_in(annotation: Any) -> Iterator[type[Settings]]:
    """Yield the groups of settings that a field of this type can hold."""
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        yield annotation
    for argument in get_args(annotation):
        yield from groups_in(argument)


class SettingError(ValueError):
    """A rule between settings is broken; `where` leads from the group to the setting at fault."""

    def __init__(self, message: str, *where: str | int) -> None:
        super().__init__(message)
        self.where = where


def no_such(kind: str, name: str, known: Collection[str]) -> str:
    """Say that `name` is unknown, and what was probably meant."""
    if near := get_close_matches(name, known, n=1):
        return f"there is no {kind} {name!r}; did you mean {near[0]!r}?"
    return f"there is no {kind} {name!r}; the recipe has {', '.join(known) or 'none'}"


def locate(path: str, folder: Path) -> str:
    """Return a URL as it is, or the absolute form of a path relative to `folder`."""
    path = path.removeprefix("file://")
    if "://" in path:
        return path
    return os.path.abspath(os.path.join(folder, os.path.expanduser(path)))

"""Conditions on a row's fields, as `keep` and `drop` give them. `matching.py` judges them."""

import math
import re
from collections.abc import Collection, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from tokassets.base.findings import Question
from tokassets.base.settings import SettingError, Settings, Text, as_list
from tokassets.sources.dates import DAY_SECONDS, is_day, seconds_of
from tokassets.sources.pieces import digest

Match = Literal["exact", "prefix", "domain"]
# What rows show of the values that a condition lists. See `Verdicts.doubts`.
MET, NEAR, BELOW, AMONG = "met", "near", "below", "among"
NO_FLAG, CODED, DATED = "no_flag", "coded", "dated"
TRUTHS = ("true", "false")  # spreadsheets write TRUE, and Python True
EXACT_NUMBERS = 2**53  # larger ones are compared as text

_DOUBTS = {
    NEAR: (
        "near_misses",
        "nearly match `{}`: but for letter case, spacing or a separator, as a variant such as "
        "en-US, as a part of an address, or inside an object",
        "List their values as the rows spell them, one on a line, or name the inner field. For "
        "whole sites, give a `file` with `match: domain`.",
    ),
    BELOW: (
        "pages_below",
        "are below a page that `{}` lists, and are not that page",
        "To match them too, end that line with `*`, or for every line add `match: prefix` beside "
        "the list's `file`.",
    ),
    AMONG: (
        "near_misses",
        "have a text with separators, of which one part matches `{}`",
        "If that text is a list, add `.*` to the field's name, for `{}.*`.",
    ),
    NO_FLAG: (
        "near_misses",
        "have a value that is neither true nor false, and so does not match `{}`",
        "List those values too, if they should match; for a score, give bounds.",
    ),
    DATED: (
        "near_misses",
        "have a date or a time in a finer unit than the bounds of `{}`",
        "Write the bounds as dates, such as 2025-01-01, or as the rows write theirs.",
    ),
    CODED: (
        "near_misses",
        "have a number where `{}` lists words, so that no row matches",
        "If the numbers stand for names, as those of a ClassLabel do, list the numbers.",
    ),
}


class ValuesFile(Settings):
    """Values for `keep` and `drop` from a file."""

    file: Text = Field(
        description="This path or URL has a value on each line, or is a table with a header."
    )
    match: Match | None = Field(
        None,
        description="A value matches if it equals a listed one, starts with one, or has a host in "
        "a listed domain. By default a listed domain or page matches the URLs that it names, and "
        "any other line an equal value.",
    )


def _bound(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if (number := number_of(value)) is not None:
        return number
    if seconds_of(value) is None:
        raise ValueError(f"{str(value)!r} is neither a number nor a date such as 2025-01-31")
    return str(value)


Bound = Annotated[float | str, BeforeValidator(_bound)]


class Bounds(Settings):
    """A range of numbers or dates for `keep` and `drop`."""

    always_hashed = "min max"

    min: Bound | None = Field(None, description="This value and greater ones match.")
    max: Bound | None = Field(None, description="This value and smaller ones match.")
    above: Bound | None = Field(None, description="Only greater values match.")
    below: Bound | None = Field(None, description="Only smaller values match.")
    top: Annotated[float, Field(gt=0, le=1)] | None = Field(
        None,
        description="The documents with the highest values match, up to this share of the pooled "
        "tokens: 0.1 is the best tenth. A source cannot have it.",
    )

    @classmethod
    def variant_for(cls, value: Any) -> type[Settings]:
        return ValuesFile if _form(value) == "listed" else cls

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if not self.given(*type(self).model_fields):
            raise SettingError("give `min`, `max`, `above`, `below`, `top` or `file`")
        lows, highs = self.given("min", "above"), self.given("max", "below")
        for pair in (pair for pair in (lows, highs) if len(pair) > 1):
            raise SettingError(f"give either `{pair[0]}` or `{pair[1]}`", pair[1])
        if self.are_dates and (self.top or not all(isinstance(b, str) for b in self._given)):
            raise SettingError("give dates alone, or numbers alone", [*lows, *highs][-1])
        if lows and highs and self.low > self.high:
            low, high = (
                f"{name} {getattr(self, name):{'' if self.are_dates else 'g'}}"
                for name in lows + highs
            )
            relation = "is above" if lows + highs == ["min", "max"] else "leaves no value with"
            raise SettingError(f"{low} {relation} {high}", lows[0])
        return self

    @property
    def _given(self) -> list[float | str]:
        return [getattr(self, name) for name in self.given("min", "max", "above", "below")]

    @property
    def are_dates(self) -> bool:
        return any(isinstance(bound, str) for bound in self._given)

    def are_in(self, numbers: range) -> bool:
        return bool(self._given) and all(
            isinstance(bound, float) and numbers.start <= bound < numbers.stop
            for bound in self._given
        )

    @property
    def low(self) -> float:
        """The least value that matches. A date counts in seconds."""
        if self.above is not None:
            return math.nextafter(_extent(self.above)[1], math.inf)
        return -math.inf if self.min is None else _extent(self.min)[0]

    @property
    def high(self) -> float:
        if self.below is not None:
            return math.nextafter(_extent(self.below)[0], -math.inf)
        return math.inf if self.max is None else _extent(self.max)[1]


def _extent(bound: float | str) -> tuple[float, float]:
    """Return the least and the greatest value that a bound stands for. A day is all of it."""
    if not isinstance(bound, str):
        return bound, bound
    start = seconds_of(bound) or 0.0
    return start, math.nextafter(start + DAY_SECONDS, -math.inf) if is_day(bound) else start


def _form(value: Any) -> str:
    if isinstance(value, ValuesFile) or (isinstance(value, dict) and {"file", "match"} & {*value}):
        return "listed"
    return "bounded" if isinstance(value, dict | Bounds) else "inline"


def _condition(value: Any) -> Any:
    return as_list(value) if _form(value) == "inline" else value


def _without_top(bounds: Bounds) -> Bounds:
    if bounds.top:
        raise SettingError("`top` stands alone, and not in a list", "top")
    return bounds


# Listed values stay as typed: `3` matches the number 3 and the text "3".
_Alternative = Annotated[
    Annotated[Bounds, AfterValidator(_without_top), Tag("bounded")]
    | Annotated[ValuesFile, Tag("listed")]
    | Annotated[str | None, Tag("inline")],
    Discriminator(_form),
]
Condition = Annotated[
    Annotated[Bounds, Tag("bounded")]
    | Annotated[ValuesFile, Tag("listed")]
    | Annotated[list[_Alternative], Tag("inline")],  # a row matches if it meets any
    Discriminator(_form),
    BeforeValidator(_condition, json_schema_input_type=Any),
]


def files_of(condition: Condition) -> list[ValuesFile]:
    return [part for part in as_list(condition) if isinstance(part, ValuesFile)]


def bounds_of(condition: Condition) -> list[Bounds]:
    return [part for part in as_list(condition) if isinstance(part, Bounds)]


def values_of(condition: Condition) -> list[str | None]:
    return [part for part in as_list(condition) if not isinstance(part, Settings)]


def digested(condition: Any) -> Any:
    """Return a condition's JSON with digests for its values and paths, which may name people."""
    if isinstance(condition, dict):
        is_path = "file" in condition and not re.fullmatch("[0-9a-f]{32}", condition["file"])
        return condition | {"file": digest(condition["file"])} if is_path else condition
    values = [part for part in condition if not isinstance(part, dict)]
    rules = [digested(part) for part in condition if isinstance(part, dict)]
    return [*([{"values": len(values), "digest": digest(values)}] if values else []), *rules]


def number_of(value: Any) -> float | None:
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def doubt_question(setting: str, doubt: str, count: int, example: str) -> Question:
    """Return the question of the rows that leave a condition such as `drop.url` in doubt."""
    name, problem, remedy = _DOUBTS[doubt]
    problem = f"{count:,} rows {problem.format(setting)}"
    return Question(name, problem, remedy.format(setting), example)


def open_doubts(names: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield those names from `Verdicts.doubts` that stand, each after its kind of doubt."""
    for name in sorted(names):
        doubt, _, value = name.partition(":")
        if doubt != MET and not (value and f"{MET}:{value}" in names):
            yield doubt, name

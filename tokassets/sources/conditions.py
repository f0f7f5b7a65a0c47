"""Conditions on a row's fields, as `keep` and `drop` give them. `matching.py` judges them."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from tokassets.base.settings import SettingError, Settings, Text, as_list

Match = Literal["exact", "prefix", "domain"]
TRUTHS = ("true", "false")  # spreadsheets write TRUE, and Python True
EXACT_NUMBERS = 2**53  # larger ones are compared as text


class ValuesFile(Settings):
    """Values for `keep` and `drop` from a file."""

    file: Text = Field(
        description="This path or URL has a value on each line, or is a table with a header."
    )
    match: Match = Field(
        "exact",
        description="A value matches if it equals a listed one, starts with one, or has a host in "
        "a listed domain.",
    )


class Bounds(Settings):
    """A range of numbers for `keep` and `drop`."""

    always_hashed = "min max"

    min: float | None = Field(None, description="This value and greater ones match.")
    max: float | None = Field(None, description="This value and smaller ones match.")
    above: float | None = Field(None, description="Only greater values match.")
    below: float | None = Field(None, description="Only smaller values match.")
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
        if lows and highs and self.low > self.high:
            low, high = (f"{name} {getattr(self, name):g}" for name in lows + highs)
            relation = "is above" if lows + highs == ["min", "max"] else "leaves no value with"
            raise SettingError(f"{low} {relation} {high}", lows[0])
        return self

    @property
    def low(self) -> float:
        """The least value that matches."""
        if self.above is not None:
            return math.nextafter(self.above, math.inf)
        return -math.inf if self.min is None else self.min

    @property
    def high(self) -> float:
        if self.below is not None:
            return math.nextafter(self.below, -math.inf)
        return math.inf if self.max is None else self.max


def _form(value: Any) -> str:
    if isinstance(value, ValuesFile) or (isinstance(value, dict) and {"file", "match"} & {*value}):
        return "listed"
    return "bounded" if isinstance(value, dict | Bounds) else "inline"


def _condition(value: Any) -> Any:
    return as_list(value) if _form(value) == "inline" else value


# Listed values stay as typed: `3` matches the number 3 and the text "3".
Condition = Annotated[
    Annotated[Bounds, Tag("bounded")]
    | Annotated[ValuesFile, Tag("listed")]
    | Annotated[list[str | None], Tag("inline")],
    Discriminator(_form),
    BeforeValidator(_condition, json_schema_input_type=Any),
]


def number_of(value: Any) -> float | None:
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def not_a_number(field: str, value: Any) -> str:
    return f"`{field}` has bounds, and {value!r:.60} is not a number such as 1234.5"

"""The one evaluator of conditions. A source and a mixture both judge blocks of values with it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from tokassets.sources.conditions import (
    BELOW,
    MET,
    NEAR,
    Bounds,
    Condition,
    ValuesFile,
    bounds_of,
    files_of,
    values_of,
)
from tokassets.sources.dates import seconds_of
from tokassets.sources.fields import structure_in
from tokassets.sources.listed import Listed
from tokassets.sources.value_lists import Spellings, any_holds, as_places
from tokassets.sources.values import UNREADABLE, WORDS, Booleans, FieldBlock, as_flags


@dataclass(frozen=True)
class Matcher:
    """The condition on one field. A row matches if it meets any part."""

    field: str
    bounds: Sequence[Bounds]
    lists: Sequence[Listed]

    def judge(self, block: FieldBlock) -> "Verdicts":
        return Verdicts(self, block)


class Verdicts:
    """What a condition says of a block. A row with a list matches if any of its items does."""

    def __init__(self, matcher: Matcher, block: FieldBlock) -> None:
        self._matcher, self._block = matcher, block
        self._spellings = Spellings(block)

    @cached_property
    def matches(self) -> Booleans:
        """Which rows meet the condition. A `top` is left to the caller."""
        return self._block.rows_with(self._matching)

    @cached_property
    def unjudged(self) -> Booleans:
        """Which rows have a value that neither meets the condition nor fails it."""
        return self._block.rows_with(self._unjudged)

    def objection(self, row: int) -> tuple[str, str | None]:
        """Return why such a row cannot be judged, and its value if listing that would help."""
        block, field = self._block, self._matcher.field
        code = next(code for code in block.items_of(row).tolist() if self._unjudged[code])
        value = block.label(code)
        if block.kinds[code] == UNREADABLE:
            return f"`{field}` cannot be read: {value}", None
        problem = f"`{field}` has bounds, and {value!r:.60} is not a"
        if isinstance(members := structure_in(value), dict) and members:
            return f"{problem} single value; name one, as `{field}.{next(iter(members))}`", None
        if any(bounds.are_dates for bounds in self._matcher.bounds):
            return f"{problem} date with one reading, such as 2025-01-31", value
        return f"{problem} number such as 1234.5", value

    def doubts(self) -> Iterator[tuple[str, Booleans]]:
        """Yield the names of what the rows show of the lists, each with its rows.

        `NEAR` and `BELOW` are rows that the author may have meant. Each is followed by the inline
        value that it concerns, if any. That is no doubt once some row has `MET` the same value.
        """
        block, is_missed = self._block, ~self._matching
        for listed in self._matcher.lists:
            is_near = (any_holds(listed.near, self._spellings) | self._inside(listed)) & is_missed
            if listed.is_inline:
                is_alike = listed.near[0].holds(self._spellings)
                yield from self._by_value(MET, is_alike & self._matching)
                yield from self._by_value(NEAR, is_alike & is_missed)
                is_near &= ~is_alike
            is_below = any_holds(listed.below, self._spellings) & is_missed
            for name, values in ((NEAR, is_near), (BELOW, is_below)):
                if values.any() and (rows := block.rows_with(values) & ~self.matches).any():
                    yield f"{name}:", rows

    def _by_value(self, name: str, values: Booleans) -> Iterator[tuple[str, Booleans]]:
        for code in np.flatnonzero(values).tolist():
            text = self._spellings["loose"][code].as_py().decode()
            yield f"{name}:{text}", self._block.rows_with(np.arange(len(values)) == code)

    @cached_property
    def _matching(self) -> Booleans:
        """Which distinct values match."""
        block, matcher = self._block, self._matcher
        is_match = np.zeros(len(block.kinds), np.bool_)
        for bounds in matcher.bounds:
            numbers = self._seconds if bounds.are_dates else block.numbers
            is_match |= (numbers >= bounds.low) & (numbers <= bounds.high)
        for listed in matcher.lists:
            is_match |= any_holds(listed.matching, self._spellings)
            if listed.has_null:
                is_match |= block.are_null()
        codes, inner = self._written_lists
        if inner:
            is_match[codes] |= inner.matches
        return is_match

    @cached_property
    def _unjudged(self) -> Booleans:
        block, unjudged = self._block, self._block.are_unreadable()
        for bounds in self._matcher.bounds:
            if bounds.are_dates:
                unjudged |= np.isnan(self._seconds) & ~block.are_null()
            else:
                unjudged |= block.kinds == WORDS
        if not unjudged.any():
            return unjudged
        codes, inner = self._written_lists
        if inner and not any(bounds.top for bounds in self._matcher.bounds):
            unjudged[codes] &= inner.unjudged
        return unjudged & ~self._matching

    @cached_property
    def _seconds(self) -> NDArray[np.float64]:
        texts = self._block.texts.to_pylist()
        return np.array([seconds_of(text.decode()) for text in texts], np.float64)

    @cached_property
    def _structures(self) -> dict[int, Any]:
        """By code, the lists and objects among the values, which a block holds as text."""
        texts = self._block.texts
        codes = np.flatnonzero(as_flags(pc.match_substring_regex(texts, r"^\s*[\[{]")))
        values = (structure_in(text.decode()) for text in texts.take(as_places(codes)).to_pylist())
        pairs = zip(codes.tolist(), values, strict=True)
        return {code: value for code, value in pairs if value is not None}

    @cached_property
    def _written_lists(self) -> tuple[list[int], "Verdicts | None"]:
        """The values that are lists as text, as a table's cell holds one, and their verdicts."""
        lists = {code: value for code, value in self._structures.items() if type(value) is list}
        return [*lists], self._matcher.judge(FieldBlock.of([*lists.values()])) if lists else None

    def _inside(self, listed: Listed) -> Booleans:
        """Say which values are objects that hold a listed value somewhere."""
        is_inside = np.zeros(len(self._block.kinds), np.bool_)
        if self._structures:
            block = FieldBlock.of([[*_leaves(value)] for value in self._structures.values()])
            matching = any_holds(listed.matching, Spellings(block))
            is_inside[[*self._structures]] = block.rows_with(matching)
        return is_inside


def _leaves(value: Any) -> Iterator[Any]:
    if not isinstance(value, dict | list):
        yield value
        return
    for item in value.values() if isinstance(value, dict) else value:
        yield from _leaves(item)


def matcher_for(
    field: str, condition: Condition, read_list: Callable[[ValuesFile], Listed]
) -> Matcher:
    """Return the matcher of a condition. `read_list` gives the values of a file that it names."""
    inline = [_inline_list(*values)] if (values := values_of(condition)) else []
    return Matcher(field, bounds_of(condition), [*inline, *map(read_list, files_of(condition))])


@lru_cache(4096)
def _inline_list(*values: str | None) -> Listed:
    return Listed.inline(values)

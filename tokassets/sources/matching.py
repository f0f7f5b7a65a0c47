"""The one evaluator of conditions. A source and a mixture both judge blocks of values with it."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from tokassets.sources.cells import MOST_LIST_CHARACTERS, bracketed_items, parts_in
from tokassets.sources.conditions import (
    AMONG,
    BELOW,
    CODED,
    DATED,
    MET,
    NEAR,
    NO_FLAG,
    TRUTHS,
    Bounds,
    Condition,
    ValuesFile,
    bounds_of,
    files_of,
    values_of,
)
from tokassets.sources.dates import seconds_of, seconds_of_count
from tokassets.sources.fields import structure_in
from tokassets.sources.listed import Listed
from tokassets.sources.value_lists import Spellings, any_holds, as_places
from tokassets.sources.values import UNREADABLE, WORDS, Booleans, FieldBlock, as_array, as_flags

_ANY_WORD, _ANY_TIME = "WORDS", "TIMES"  # in place of an inline value, which is in lower case
_MAY_BE_PARTED = r"[,;|\n]|^<.*>$|^\w*\(.*\)$|[.:-]\S* | \S*[.:-]"
# Bounds that look like years or like seconds, each with the least value in a finer unit.
_COARSER_TIMES = ((range(1900, 2101), 10**7), (range(10**9, 2 * 10**9), 10**11))
_MOST_CODES = 1000  # larger numbers stand for no names


@dataclass(frozen=True)
class Matcher:
    """The condition on one field. A row matches if it meets any part."""

    field: str
    bounds: Sequence[Bounds]
    lists: Sequence[Listed]

    def judge(self, block: FieldBlock) -> "Verdicts":
        return Verdicts(self, block)


class _Parts(NamedTuple):
    """Some distinct values of a block, and a block with a row of parts for each."""

    codes: list[int]
    spellings: Spellings

    @classmethod
    def of(cls, parts: dict[int, list[Any]]) -> Self:
        return cls([*parts], Spellings(FieldBlock.of([*parts.values()])))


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
            if not np.isnan(block.numbers[code]):
                return f"{problem} date; if it counts from 1970, give the bounds as numbers", None
            return f"{problem} date with one reading, such as 2025-01-31", value
        if re.fullmatch(r"[-+]?[\d.]+,\d+", value):
            return f"{problem} number; write it with a decimal point, and no comma", None
        return f"{problem} number such as 1234.5", value

    def doubts(self) -> Iterator[tuple[str, Booleans]]:
        """Yield the names of what the rows show of the lists, each with its rows.

        All but `MET` are rows that the author may have meant. A name is followed by the inline
        value that it concerns, if any. That is no doubt once some row has `MET` the same value.
        """
        block, is_missed = self._block, ~self._matching
        for span, least in _COARSER_TIMES:
            if any(bounds.are_in(span) for bounds in self._matcher.bounds):
                sides = {DATED: block.numbers >= least, MET: block.numbers < least}
                for name in (name for name in sides if sides[name].any()):
                    yield f"{name}:{_ANY_TIME}", block.rows_with(sides[name])
        for listed in self._matcher.lists:
            is_near = any_holds(listed.near, self._spellings) | self._holding(self._leaves, listed)
            if listed.is_inline:
                is_alike = listed.near[0].holds(self._spellings)
                yield from self._by_value(MET, is_alike & self._matching)
                yield from self._by_value(NEAR, is_alike & is_missed)
                is_near &= ~is_alike
            doubted = {
                f"{NEAR}:": is_near,
                f"{BELOW}:": any_holds(listed.below, self._spellings),
                f"{AMONG}:": self._holding(self._parted, listed),
            }
            if len(self._matcher.lists) == 1 and not self._matcher.bounds:
                doubted |= self._of_another_type(listed)
            for name, values in doubted.items():
                rows = block.rows_with(values & is_missed) & ~self.matches
                if rows.any():
                    yield name, rows
            if listed.are_words and (is_other := ~self._are_codes & ~block.are_null()).any():
                yield f"{MET}:{_ANY_WORD}", block.rows_with(is_other)

    def _of_another_type(self, listed: Listed) -> dict[str, Booleans]:
        """Return the values that no listed one could ever equal, by the name of the doubt."""
        block = self._block
        if listed.are_flags:
            is_flag = any_holds(_inline_list(*TRUTHS).near[:1], self._spellings)
            is_flag[self._written_lists[0]] = True
            return {f"{NO_FLAG}:": ~is_flag & ~block.are_null()}
        return {f"{CODED}:{_ANY_WORD}": self._are_codes} if listed.are_words else {}

    @cached_property
    def _are_codes(self) -> Booleans:
        numbers = self._block.numbers
        are_codes: Booleans = (np.floor(numbers) == numbers) & (abs(numbers) < _MOST_CODES)
        return are_codes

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
        pairs = zip(texts, self._block.numbers.tolist(), strict=True)
        times = (seconds_of_count(number) or seconds_of(text.decode()) for text, number in pairs)
        return np.array([*times], np.float64)

    @cached_property
    def _structures(self) -> dict[int, Any]:
        """By code, the lists and objects among the values, which a block holds as text."""
        structures = {}
        for code, text in self._texts_like(r"^\s*[\[{]").items():
            value = structure_in(text)
            structures[code] = bracketed_items(text) if value is None else value
        return {code: value for code, value in structures.items() if value is not None}

    def _texts_like(self, pattern: str, most_bytes: float = math.inf) -> dict[int, str]:
        texts = self._block.texts
        is_short = as_array(pc.binary_length(texts), np.int64) <= most_bytes
        codes = np.flatnonzero(as_flags(pc.match_substring_regex(texts, pattern)) & is_short)
        found = (text.decode() for text in texts.take(as_places(codes)).to_pylist())
        return dict(zip(codes.tolist(), found, strict=True))

    @cached_property
    def _written_lists(self) -> tuple[list[int], "Verdicts | None"]:
        """The values that are lists as text, as a table's cell holds one, and their verdicts."""
        lists = {code: value for code, value in self._structures.items() if type(value) is list}
        return [*lists], self._matcher.judge(FieldBlock.of([*lists.values()])) if lists else None

    @cached_property
    def _leaves(self) -> _Parts:
        """The values that are objects, each with all that it holds."""
        return _Parts.of({code: [*_leaves(value)] for code, value in self._structures.items()})

    @cached_property
    def _parted(self) -> _Parts:
        """The values that may be lists with no brackets, each with its items."""
        texts = self._texts_like(_MAY_BE_PARTED, MOST_LIST_CHARACTERS)
        return _Parts.of(
            {c: parts_in(text) for c, text in texts.items() if c not in self._structures}
        )

    def _holding(self, parts: _Parts, listed: Listed) -> Booleans:
        """Say which values have a part that is listed."""
        is_holding = np.zeros(len(self._block.kinds), np.bool_)
        if parts.codes:
            matching = any_holds(listed.matching, parts.spellings)
            is_holding[parts.codes] = parts.spellings.block.rows_with(matching)
        return is_holding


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

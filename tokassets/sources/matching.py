"""The one evaluator of conditions. A source and a mixture both judge blocks of values with it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from tokassets.sources.conditions import Bounds, Condition, ValuesFile, not_a_number
from tokassets.sources.values import UNREADABLE, WORDS, Booleans, FieldBlock, ValueList


@dataclass(frozen=True)
class Matcher:
    """One condition on one field. A row that holds a list matches if any of its items does."""

    field: str
    test: Bounds | ValueList

    def matches(self, block: FieldBlock) -> Booleans:
        """Say which rows meet the condition. A `top` is left to the caller."""
        if isinstance(self.test, Bounds):
            return block.rows_with(
                (block.numbers >= self.test.low) & (block.numbers <= self.test.high)
            )
        return block.rows_with(self.test.holds(block))

    def cannot_judge(self, block: FieldBlock) -> Booleans:
        """Say which rows have a value that neither meets the condition nor fails it."""
        return block.rows_with(self._unjudged(block))

    def objection(self, block: FieldBlock, row: int) -> tuple[str, str | None]:
        """Return why such a row cannot be judged, and its value if that can be read."""
        unjudged = self._unjudged(block)
        code = next(code for code in block.items_of(row).tolist() if unjudged[code])
        value = block.label(code)
        if block.kinds[code] == UNREADABLE:
            return f"`{self.field}` cannot be read: {value}", None
        return not_a_number(self.field, value), value

    def _unjudged(self, block: FieldBlock) -> Booleans:
        unjudged = block.are_unreadable()
        if isinstance(self.test, Bounds):
            unjudged |= block.kinds == WORDS
        return unjudged


def matcher_for(
    field: str, condition: Condition, read_list: Callable[[ValuesFile], ValueList]
) -> Matcher:
    """Return the matcher of a condition. `read_list` gives the values of one that names a file."""
    if isinstance(condition, ValuesFile):
        return Matcher(field, read_list(condition))
    return Matcher(field, condition if isinstance(condition, Bounds) else _inline_list(*condition))


@lru_cache(4096)
def _inline_list(*values: str | None) -> ValueList:
    return ValueList.inline(values)

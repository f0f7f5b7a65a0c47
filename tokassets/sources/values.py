"""One field of many rows, as arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tokassets.base.arrow import offsets_of, texts_of, to_arrow, to_numpy
from tokassets.sources.conditions import EXACT_NUMBERS, TRUTHS, number_of
from tokassets.sources.fields import MISSING
from tokassets.sources.pieces import BadRow

Booleans = NDArray[np.bool_]
NULL_LABEL = "null"
# The kinds of value. A numeral is text that bounds can judge, as "" is. An unreadable one has the
# reason for its text.
NULL, WORDS, NUMERAL, NUMBER, UNREADABLE = range(5)


def as_array(values: Any, dtype: type) -> NDArray[Any]:
    return to_numpy(values.cast(pa.from_numpy_dtype(dtype)))


def as_flags(flags: Any) -> Booleans:
    return as_array(flags, np.uint8).astype(np.bool_)


def _entry(value: Any) -> tuple[bytes, int, float]:
    """Return a value's text, kind and number. pandas writes NaN for a null."""
    if isinstance(value, BadRow):
        return value.reason.encode(errors="replace"), UNREADABLE, math.nan
    if value is None or value is MISSING or value != value:
        return b"", NULL, math.nan
    number = number_of(value) if value != "" else math.nan
    if number is None:
        text = str(value).lower() if isinstance(value, bool) else value
        raw = text if isinstance(text, bytes) else str(text).encode(errors="replace")
        return raw.decode(errors="replace").encode(), WORDS, math.nan
    if isinstance(value, str):
        return value.encode(), NUMERAL, math.nan if math.isnan(number) else number
    is_whole = number.is_integer() and abs(number) < EXACT_NUMBERS
    return str(int(number) if is_whole else value).encode(), NUMBER, number


def _items(values: list[Any]) -> list[Any]:
    """Return a list's values. Of Dolma's `[start, end, score]`, that is the score."""
    items = []
    for value in values:
        if not isinstance(value, list):
            items.append(value)
        elif len(value) == 3 and _is_span(*value[:2]) and not isinstance(value[2], list):
            items.append(value[2])
        elif len(value) > 1 and any(type(item) in (int, float) for item in value):
            reason = (
                f"it holds lists such as {value!r:.40}; add `.*.0` to its name for each's first"
            )
            items.append(BadRow(reason))
        else:
            items += _items(value)
    return items


def _is_span(start: Any, end: Any) -> bool:
    are_whole = all(type(edge) in (int, float) and edge % 1 == 0 for edge in (start, end))
    return are_whole and 0 <= start <= end


@dataclass(frozen=True)
class FieldBlock:
    """The distinct values in the order of their texts, and which of them each row has."""

    kinds: NDArray[np.uint8]
    numbers: NDArray[np.float64]  # NaN where there is none
    texts: Any
    codes: NDArray[np.uint32]  # an item a row, unless there are `bounds`
    bounds: NDArray[np.int64] | None  # where some rows hold lists, each row's first item

    @classmethod
    def of(cls, values: Sequence[Any]) -> Self:
        bounds = None
        if any(isinstance(value, list | np.ndarray) for value in values):
            values = [v.tolist() if isinstance(v, np.ndarray) else v for v in values]
            rows = [_items(value) if isinstance(value, list) else [value] for value in values]
            bounds, values = offsets_of([*map(len, rows)]), [item for row in rows for item in row]
        entries = [*map(_entry, values)]
        distinct = sorted(set(entries))
        code_of = {entry: code for code, entry in enumerate(distinct)}
        return cls(
            np.array([kind for _, kind, _ in distinct], dtype=np.uint8),
            np.array([number for _, _, number in distinct], dtype=np.float64),
            texts_of([text for text, _, _ in distinct]),
            np.array([code_of[entry] for entry in entries], dtype=np.uint32),
            bounds,
        )

    def to_column(self) -> Any:
        """Return the block as an Arrow dictionary, within lists if some rows hold lists."""
        parts = [to_arrow(self.kinds), to_arrow(self.numbers), self.texts]
        distinct = pa.StructArray.from_arrays(parts, ["kind", "number", "text"])
        items = pa.DictionaryArray.from_arrays(to_arrow(self.codes), distinct)
        if self.bounds is None:
            return items
        return pa.LargeListArray.from_arrays(to_arrow(self.bounds), items)

    @classmethod
    def from_column(cls, column: Any) -> Self:
        bounds = None
        if pa.types.is_large_list(column.type):
            bounds, column = to_numpy(column.offsets), column.values
        kinds, numbers, texts = map(column.dictionary.field, ("kind", "number", "text"))
        return cls(to_numpy(kinds), to_numpy(numbers), texts, to_numpy(column.indices), bounds)

    def are_null(self) -> Booleans:
        """Say which distinct values are absent, null, NaN or empty text, as a blank cell is."""
        are_empty: Booleans = as_array(pc.binary_length(self.texts), np.int64) == 0
        return are_empty

    def are_unreadable(self) -> Booleans:
        unreadable: Booleans = self.kinds == UNREADABLE
        return unreadable

    def rows_with(self, chosen: Booleans) -> Booleans:
        """Say which rows have any of the chosen distinct values."""
        items = chosen[self.codes]
        if self.bounds is None:
            return items
        return np.diff(np.append(0, np.cumsum(items))[self.bounds]) > 0

    def greatest(self) -> NDArray[np.float64]:
        """Return each row's number, or the greatest of its list."""
        items = self.numbers[self.codes]
        if self.bounds is None:
            return items
        greatest = np.fmax.reduceat(np.append(items, np.nan), self.bounds[:-1])
        return np.where(np.diff(self.bounds) > 0, greatest, np.nan)

    def items_of(self, row: int) -> NDArray[np.uint32]:
        start, stop = (row, row + 1) if self.bounds is None else self.bounds[row : row + 2]
        return self.codes[start:stop]

    def label(self, code: int) -> str:
        """Return the name of a value. Empty text is null, as a table has no other way to say so."""
        text: str = self.texts[code].as_py().decode()
        return text.lower() if text.lower() in TRUTHS else text or NULL_LABEL

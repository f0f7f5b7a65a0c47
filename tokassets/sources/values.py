"""One field of many rows, as arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import orjson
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
NULL_CELL = bytes([NULL])
_BETWEEN_ITEMS = b"\xff"  # which no UTF-8 holds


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


def _entry_in(item: bytes) -> tuple[bytes, int, float]:
    """Return the text, kind and number of one item of `FieldBlock.to_cells`."""
    kind, text = item[0], item[1:]
    number = number_of(text.decode()) if kind in (NUMERAL, NUMBER) else None
    return text, kind, math.nan if number is None or math.isnan(number) else number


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
        return cls._of_entries([*map(_entry, values)], bounds)

    @classmethod
    def of_numbers(cls, numbers: NDArray[Any]) -> Self:
        distinct, which = np.unique(numbers, return_inverse=True)
        block = cls.of(distinct.tolist())
        return replace(block, codes=block.codes[which])

    @classmethod
    def _of_entries(
        cls, entries: Sequence[tuple[bytes, int, float]], bounds: NDArray[np.int64] | None
    ) -> Self:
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

    def to_cells(self) -> Any:
        """Return each row as bytes, in an Arrow array. Equal values give equal bytes."""
        kinds, texts = self.kinds.tolist(), self.texts.to_pylist()
        items = [bytes([kind]) + text for kind, text in zip(kinds, texts, strict=True)]
        if self.bounds is None:
            return texts_of(items).take(to_arrow(self.codes))
        rows = (self.codes[start:stop].tolist() for start, stop in pairwise(self.bounds.tolist()))
        return texts_of([_BETWEEN_ITEMS.join(items[code] for code in row) for row in rows])

    @classmethod
    def from_cells(cls, cells: Sequence[bytes]) -> Self:
        rows = [cell.split(_BETWEEN_ITEMS) if cell else [] for cell in cells]
        entry_of = {item: _entry_in(item) for item in {item for row in rows for item in row}}
        counts = [*map(len, rows)]
        bounds = None if set(counts) <= {1} else offsets_of(counts)
        return cls._of_entries([entry_of[item] for row in rows for item in row], bounds)

    def value_of(self, row: int) -> Any:
        """Return a row's value as JSON would have it. A list of one is its item."""
        values = []
        for code in self.items_of(row).tolist():
            label = self.label(code)
            is_literal = self.kinds[code] in (NULL, NUMBER) or label in TRUTHS
            is_whole = label.lstrip("-").isdecimal()
            if self.kinds[code] == NUMBER:
                values.append(int(label) if is_whole else self.numbers[code].item())
            else:
                values.append(orjson.loads(label) if is_literal else label)
        return values[0] if len(values) == 1 else values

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

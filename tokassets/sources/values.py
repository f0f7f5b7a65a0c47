"""One field of many rows, as arrays, and lists of values that are searched for all at once."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tokassets.base.arrow import bytes_between, offsets_of, texts_of, to_arrow, to_numpy
from tokassets.sources.conditions import EXACT_NUMBERS, TRUTHS, Match, number_of
from tokassets.sources.fields import MISSING
from tokassets.sources.pieces import BadRow

Booleans = NDArray[np.bool_]
NULL_LABEL = "null"
# The kinds of value. A numeral is text that bounds can judge, as "" is. An unreadable one has the
# reason for its text.
NULL, WORDS, NUMERAL, NUMBER, UNREADABLE = range(5)
_HOST = r"^\s*(?:[^/?#]*//)?(?:[^/?#@]*@)?(?:\*?\.)?([^/?#:\s]*?)\.?(?:[/?#:\s].*)?$"
_NUMERAL = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


def _as_array(values: Any, dtype: type) -> NDArray[Any]:
    return to_numpy(values.cast(pa.from_numpy_dtype(dtype)))


def _mask(flags: Any) -> Booleans:
    return _as_array(flags, np.uint8).astype(np.bool_)


def _padded(texts: Any, before: bytes, after: bytes) -> Any:
    first, last, nothing = texts_of([before, after, b""])
    return pc.binary_join_element_wise(first, texts, last, nothing)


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
            rows = [
                [item for item in value if not isinstance(item, list)]
                if isinstance(value, list)
                else [value]
                for value in values
            ]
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
        are_empty: Booleans = _as_array(pc.binary_length(self.texts), np.int64) == 0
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


def reversed_hosts(texts: Any) -> Any:
    """Return `moc.elpmaxe.www.` for `https://www.example.com/a`, so that a domain is a prefix."""
    hosts = pc.replace_substring_regex(texts.cast(pa.large_string()), "(?s)" + _HOST, r"\1")
    return _padded(pc.utf8_reverse(pc.utf8_lower(hosts)).cast(pa.large_binary()), b"", b".")


@dataclass(frozen=True)
class ValueList:
    """A sorted list of texts. Unless the match is exact, none starts with another."""

    texts: Any
    match: Match = "exact"
    has_null: bool = False

    @classmethod
    def of(cls, texts: Any, match: Match = "exact", has_null: bool = False) -> Self:
        texts = reversed_hosts(texts) if match == "domain" else texts
        listed = cls(texts.take(pc.array_sort_indices(texts)), match, has_null)
        if match == "exact" or len(texts) < 2:
            return listed
        if not (is_covered := _mask(pc.less(listed.texts[1:], listed._ends[:-1]))).any():
            return listed
        covering = np.flatnonzero(is_covered)
        reach = np.zeros(len(texts), dtype=np.int64)
        ends = listed._ends.take(_places(covering))
        reach[covering + 1] = _as_array(pc.search_sorted(listed.texts, ends), np.int64)
        kept = np.flatnonzero(np.arange(len(texts)) >= np.maximum.accumulate(reach))
        return cls(listed.texts.take(_places(kept)), match, has_null)

    @classmethod
    def inline(cls, values: Sequence[str | None]) -> Self:
        listed = [value.encode(errors="replace") for value in values if value is not None]
        return cls.of(texts_of(listed), has_null=None in values)

    def to_bytes(self) -> bytes:
        _, offsets, data = self.texts.buffers()
        edges = np.frombuffer(offsets, np.int64, len(self.texts) + 1)
        return b"".join([struct.pack("<Q", len(edges)), edges.data, data or b""])

    @classmethod
    def from_bytes(cls, content: bytes, match: Match) -> Self:
        edges = np.frombuffer(content, np.int64, struct.unpack_from("<Q", content)[0], 8)
        return cls(bytes_between(edges, memoryview(content)[8 + edges.nbytes :]), match)

    @cached_property
    def _ends(self) -> Any:
        """For each listed text, a text above all that start with it. No UTF-8 has this byte."""
        return _padded(self.texts, b"", b"\xff")

    @cached_property
    def _numbers(self) -> NDArray[np.float64]:
        texts = self.texts.cast(pa.large_string())
        numerals = texts.filter(pc.match_substring_regex(texts, _NUMERAL)).to_pylist()
        numbers = np.array(numerals, dtype=np.float64)
        return np.unique(numbers[abs(numbers) < EXACT_NUMBERS])

    @cached_property
    def _truths(self) -> list[bytes]:
        return [truth.encode() for truth in TRUTHS if _spellings(self.texts, truth.encode()).any()]

    def holds(self, block: FieldBlock) -> Booleans:
        """Say which of a block's distinct values match the list."""
        is_match = np.zeros(len(block.kinds), dtype=np.bool_)
        if len(self.texts) and len(is_match):
            texts = reversed_hosts(block.texts) if self.match == "domain" else block.texts
            after = _as_array(pc.search_sorted(self.texts, texts, side="right"), np.int64)
            nearest = _places(np.maximum(after - 1, 0))
            if self.match == "exact":
                is_match = _mask(pc.equal(texts, self.texts.take(nearest))) | self._equals(block)
            else:
                is_match = _mask(pc.less(texts, self._ends.take(nearest))) & (after > 0)
        has_text: Booleans = (block.kinds != NULL) & ~block.are_unreadable()
        return (is_match & has_text) | (block.are_null() & self.has_null)

    def _equals(self, block: FieldBlock) -> Booleans:
        """Say which values are a listed number or truth, however that is spelled."""
        is_equal: Booleans = block.kinds == NUMBER
        if is_equal.any() and len(numbers := self._numbers):
            nearest = np.minimum(numbers.searchsorted(block.numbers), len(numbers) - 1)
            is_equal &= numbers[nearest] == block.numbers
        else:
            is_equal[:] = False
        for truth in self._truths:
            is_equal |= _spellings(block.texts, truth)
        return is_equal


def _places(places: NDArray[Any]) -> Any:
    return to_arrow(places.astype(np.int64, copy=False))


def _spellings(texts: Any, word: bytes) -> Booleans:
    """Say which texts are `word` in any letter case."""
    is_word: Booleans = _as_array(pc.binary_length(texts), np.int64) == len(word)
    alike = texts.take(_places(np.flatnonzero(is_word))).to_pylist()
    is_word[is_word] = [text.lower() == word for text in alike]
    return is_word

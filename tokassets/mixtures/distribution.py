"""How a source's tokens are spread over the values of a field, in bounded memory."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, Records
from tokassets.base.printable import in_figures
from tokassets.mixtures.examples import Example, ExampleTally
from tokassets.mixtures.manifest import sums_by
from tokassets.shards.annotations import ShardKey
from tokassets.shards.row_values import block_of
from tokassets.sources.conditions import number_of
from tokassets.store.annotations import ArrowTable

SHOWN_VALUES = 24
_COUNTED_VALUES = 1000
_BINS = 14  # of a histogram, at most about
_LOGARITHMIC_RATIO = 100  # of the ends of a range that is drawn by powers of two
_SKEW = 8  # if its upper end is so many times its median too
_POINTS = 2048  # numbers that stand for all


@dataclass(frozen=True)
class Distribution:
    """How a field's values are spread, in tokens without markers. Each item of a list counts."""

    tokens: int
    values: dict[str, int]  # the largest first, but for numbers that are all here
    is_whole: bool  # `values` lacks none
    # For numbers that are too many to list: at place n, the value that n% of the tokens reach.
    percentiles: list[float | None] = field(default_factory=list)
    histogram: list[tuple[float, int]] = field(default_factory=list)  # bins: least number, tokens
    examples: list[Example] = field(default_factory=list)  # along those, or one for each value

    @property
    def has_shape(self) -> bool:
        """Whether a plot of it says anything, which one of URLs or ids does not."""
        listed = sum(self.values.values())
        return bool(self.percentiles or self.is_whole or listed >= max(1, self.tokens) / 4)

    def scaled(self, factor: float) -> Self:
        values = {value: round(tokens * factor) for value, tokens in self.values.items()}
        return replace(self, tokens=round(self.tokens * factor), values=values)


@dataclass(frozen=True)
class Presence:
    """How many of a source's rows have a field."""

    rows: int = 0
    lacking: int = 0
    others: list[str] = field(default_factory=list)  # fields of the rows that lack it
    bare_file: str = ""  # one in which every row of a piece lacks it
    has_full_piece: bool = False  # in which no row lacks it

    def __add__(self, other: "Presence") -> "Presence":
        return Presence(
            self.rows + other.rows,
            self.lacking + other.lacking,
            self.others or other.others,
            self.bare_file or other.bare_file,
            self.has_full_piece or other.has_full_piece,
        )


@dataclass
class FieldTally:
    tokens: int = 0
    values: Counter[str] = field(default_factory=Counter)
    is_whole: bool = True
    numbers: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))
    weights: Integers = field(default_factory=lambda: np.empty(0, np.int64))

    examples: ExampleTally = field(default_factory=ExampleTally)

    def add(self, shard: ShardKey, table: ArrowTable, index: Records) -> None:
        """Count the documents of `index`, given the table of a field that has their rows."""
        rows, lengths = index["row"].astype(np.int64), index["length"]
        block, places = block_of(table, rows)
        count = len(block.codes) if block.bounds is None else len(block.bounds) - 1
        items, owners = sums_by(places, lengths, count), np.arange(count)
        if block.bounds is not None:
            items, owners = (np.repeat(one, np.diff(block.bounds)) for one in (items, owners))
        tokens = sums_by(block.codes, items, len(block.kinds))
        seen, first_rows = np.flatnonzero(tokens), np.zeros(len(tokens), np.int64)
        first_rows[block.codes[items > 0][::-1]] = owners[items > 0][::-1] + table["row"][0].as_py()
        values, examples = Counter[str](), ExampleTally()
        for code in seen[np.argsort(-tokens[seen], kind="stable")[:_COUNTED_VALUES]].tolist():
            values[label := block.label(code)[:200]] += int(tokens[code])
            if len(values) <= 2 * SHOWN_VALUES:
                examples.by_label.setdefault(label, Example(shard, int(first_rows[code]), label))
        examples.add_numbers(shard, rows, block.greatest()[places], lengths)
        finite, is_whole = seen[np.isfinite(block.numbers[seen])], len(seen) <= _COUNTED_VALUES
        numbers = block.numbers[finite], tokens[finite]
        self.absorb(FieldTally(int(lengths.sum()), values, is_whole, *numbers, examples))

    def absorb(self, other: "FieldTally") -> None:
        self.tokens += other.tokens
        values = self.values + other.values
        self.is_whole &= other.is_whole and len(values) <= _COUNTED_VALUES
        self.values = Counter(dict(values.most_common(_COUNTED_VALUES)))
        self.examples.absorb(other.examples)
        labelled = self.examples.by_label
        self.examples.by_label = {name: labelled[name] for name in self.values if name in labelled}
        numbers = np.concatenate([self.numbers, other.numbers])
        order = np.argsort(-numbers, kind="stable")
        sums = np.cumsum(np.concatenate([self.weights, other.weights])[order])
        kept = np.arange(len(sums))
        if len(sums) > _POINTS:  # each takes the weight of those nearest to it
            kept = np.unique(sums.searchsorted(np.linspace(0, sums[-1], _POINTS)))
            sums = np.append((sums[kept][:-1] + sums[kept][1:]) // 2, sums[-1])
        self.numbers, self.weights = numbers[order][kept], np.diff(sums, prepend=0)

    def distribution(self) -> Distribution:
        is_whole = self.is_whole and len(self.values) <= SHOWN_VALUES
        percentiles = []
        if not is_whole and len(self.numbers) > SHOWN_VALUES:
            places = np.cumsum(self.weights).searchsorted(np.arange(101) * self.tokens / 100)
            percentiles = [(self.numbers[n : n + 1].tolist() or [None])[0] for n in places]
        values = dict(self.values.most_common(SHOWN_VALUES))
        if is_whole and all(number_of(value) is not None for value in values.keys() - {"null"}):
            values = {value: values[value] for value in sorted(values, key=_as_number)}
        examples = [self.examples.by_label[v] for v in values if v in self.examples.by_label]
        histogram = []
        if percentiles:
            ascending = self.numbers[::-1], self.weights[::-1]
            examples, histogram = self.examples.chosen(*ascending), _histogram(*ascending)
        return Distribution(self.tokens, values, is_whole, percentiles, histogram, examples)


def wants_logarithms(low: float, median: float, high: float) -> bool:
    return low > 0 and high > _LOGARITHMIC_RATIO * low and high > _SKEW * median


def _histogram(numbers: NDArray[np.float64], weights: Integers) -> list[tuple[float, int]]:
    """Return bins with round edges. The outermost take the outliers, so that none flattens it."""
    sums = np.cumsum(weights)
    low, high = numbers[sums.searchsorted(np.array([0.001, 0.999]) * sums[-1])].tolist()
    if not high - low > 0:
        low, high = float(numbers[0]), float(numbers[-1])
    if wants_logarithms(low, numbers[sums.searchsorted(sums[-1] / 2)], high):
        powers = np.arange(math.floor(math.log2(low)), math.log2(high) + 1)
        edges = 2.0 ** powers[:: 1 + len(powers) // (2 * _BINS)]
    else:
        least = high / _BINS - low / _BINS
        step = next(
            s for f in (1, 2, 5, 10) if (s := f * 10.0 ** math.floor(math.log10(least))) >= least
        )
        edges = np.array(
            [
                float(f"{n * step:.15g}")
                for n in range(math.floor(low / step), math.floor(high / step) + 1)
            ]
        )
    edges = np.append(numbers[0], edges[(edges > numbers[0]) & (edges <= numbers[-1])])
    tokens = sums_by(edges.searchsorted(numbers, "right") - 1, weights, len(edges))
    return [*zip(edges.tolist(), tokens.tolist(), strict=True)]


def _as_number(label: str) -> float:
    number = number_of(label)
    return -math.inf if number is None else number


def summary_of(distribution: Distribution, most: int = SHOWN_VALUES) -> str:
    """Describe a distribution on one line."""
    if points := distribution.percentiles:
        listed = {points[n]: n for n in (1, 5, 10, 25, 50, 75, 90, 100) if points[n] is not None}
        shares = listed.values()  # of equal values, the largest share
        return ", ".join(f"top {share}% ≥ {in_figures(points[share] or 0)}" for share in shares)
    total, shown = max(1, distribution.tokens), [*distribution.values.items()][:most]
    parts = [f"{value[:40]} {tokens / total:.1%}" for value, tokens in shown]
    if not distribution.has_shape:
        return f"many values, such as {shown[0][0][:80]}"
    return ", ".join(parts) + (
        ", and others" if len(shown) < len(distribution.values) or not distribution.is_whole else ""
    )

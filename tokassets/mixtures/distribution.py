"""How a source's tokens are spread over the values of a field, in bounded memory."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers
from tokassets.mixtures.candidates import FieldBlocks
from tokassets.mixtures.manifest import sums_by

SHOWN_VALUES = 24
_COUNTED_VALUES = 1000
_POINTS = 2048  # numbers that stand for all


@dataclass(frozen=True)
class Distribution:
    """How a field's values are spread, in tokens without markers. Each item of a list counts."""

    tokens: int
    values: dict[str, int]  # the largest first
    is_whole: bool  # `values` lacks none
    # For numbers that are too many to list: at place n, the value that n% of the tokens reach.
    percentiles: list[float | None] = field(default_factory=list)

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

    def __add__(self, other: "Presence") -> "Presence":
        return Presence(
            self.rows + other.rows,
            self.lacking + other.lacking,
            self.others or other.others,
            self.bare_file or other.bare_file,
        )


@dataclass
class FieldTally:
    tokens: int = 0
    values: Counter[str] = field(default_factory=Counter)
    is_whole: bool = True
    numbers: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))
    weights: Integers = field(default_factory=lambda: np.empty(0, np.int64))

    def add(self, blocks: FieldBlocks, lengths: NDArray[Any]) -> None:
        start = 0
        for block, rows in blocks:
            of_block, start = lengths[start : start + len(rows)], start + len(rows)
            count = len(block.codes) if block.bounds is None else len(block.bounds) - 1
            items = sums_by(rows, of_block, count)
            items = items if block.bounds is None else np.repeat(items, np.diff(block.bounds))
            tokens = sums_by(block.codes, items, len(block.kinds))
            seen = np.flatnonzero(tokens)
            values = Counter[str]()
            for code in seen[np.argsort(-tokens[seen], kind="stable")[:_COUNTED_VALUES]].tolist():
                values[block.label(code)[:200]] += int(tokens[code])
            finite = seen[np.isfinite(block.numbers[seen])]
            numbers, is_whole = (
                (block.numbers[finite], tokens[finite]),
                len(seen) <= _COUNTED_VALUES,
            )
            self.absorb(FieldTally(int(of_block.sum()), values, is_whole, *numbers))

    def absorb(self, other: "FieldTally") -> None:
        self.tokens += other.tokens
        values = self.values + other.values
        self.is_whole &= other.is_whole and len(values) <= _COUNTED_VALUES
        self.values = Counter(dict(values.most_common(_COUNTED_VALUES)))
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
        return Distribution(self.tokens, values, is_whole, percentiles)


def summary_of(distribution: Distribution, most: int = SHOWN_VALUES) -> str:
    """Describe a distribution on one line."""
    if points := distribution.percentiles:
        shares = (n for n in (1, 5, 10, 25, 50, 75, 90, 100) if points[n] is not None)
        return ", ".join(f"top {share}% ≥ {points[share]:.4g}" for share in shares)
    total, shown = max(1, distribution.tokens), [*distribution.values.items()][:most]
    parts = [f"{value[:40]} {tokens / total:.1%}" for value, tokens in shown]
    if not distribution.is_whole and sum(tokens for _, tokens in shown) < total / 4:
        return f"many values, such as {shown[0][0][:80]}"
    return ", ".join(parts) + (
        ", and others" if len(shown) < len(distribution.values) or not distribution.is_whole else ""
    )

"""Documents that show what a field's values mean: along its range, and beside a threshold."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, starts_of
from tokassets.base.printable import in_figures
from tokassets.recipe.pages import fenced, wrapped
from tokassets.shards.annotations import ShardKey
from tokassets.store.files import Store
from tokassets.store.shard_file import Shard, ShardLink
from tokassets.tokenizers.frozen import Frozen

AT_EACH_END = 5
# Of the tokens, the shares that lie below the other examples. They are dense where spam is.
SHARES_BELOW = (0.001, 0.003, 0.01, 0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 0.99, 0.997, 0.999)
_KEPT = 400
_EXCERPT_TOKENS = 160
_EXCERPT_CHARACTERS = 120


@dataclass(frozen=True)
class Example:
    """A document, with its value in some field."""

    shard: tuple[str, str, str]  # its source, and the path and identity of its piece
    row: int  # in that piece
    label: str
    number: float | None = None
    share_below: float | None = None  # of the tokens, with a lower number


@dataclass(frozen=True)
class EdgeExample:
    """A document whose number is among the nearest to a bound."""

    example: Example
    bound: float
    passes: bool


@dataclass
class ExampleTally:
    """A few documents: the first with each common label, and some along the numbers."""

    by_label: dict[str, Example] = field(default_factory=dict)
    along: list[Example] = field(default_factory=list)  # by their numbers

    def add_numbers(
        self, shard: ShardKey, rows: Integers, numbers: NDArray[np.float64], lengths: NDArray[Any]
    ) -> None:
        finite = np.flatnonzero(np.isfinite(numbers))
        order = finite[np.argsort(numbers[finite], kind="stable")]
        if len(order):
            sums = np.cumsum(lengths[order], dtype=np.int64)
            middle = order[sums.searchsorted(np.array(SHARES_BELOW) * sums[-1])]
            places = np.unique(np.concatenate([order[:AT_EACH_END], middle, order[-AT_EACH_END:]]))
            pairs = zip(rows[places].tolist(), numbers[places].tolist(), strict=True)
            self.absorb(
                ExampleTally({}, [Example(shard, row, in_figures(n, 6), n) for row, n in pairs])
            )

    def absorb(self, other: "ExampleTally") -> None:
        self.by_label = other.by_label | self.by_label
        along = sorted(self.along + other.along, key=lambda one: one.number or 0)
        if len(along) > 2 * _KEPT:
            ends = _KEPT // 4
            along = along[:ends] + along[ends:-ends:3] + along[-ends:]
        self.along = along

    def chosen(self, numbers: NDArray[np.float64], weights: Integers) -> list[Example]:
        """Return examples along a distribution, which has `weights` at ascending `numbers`."""
        known, sums = np.array([one.number for one in self.along]), starts_of(weights)
        wanted = numbers[sums[1:].searchsorted(np.array(SHARES_BELOW) * sums[-1])]
        count = len(known)
        places = {*range(min(AT_EACH_END, count)), *range(max(0, count - AT_EACH_END), count)}
        places = {n for n in places if n in (0, count - 1) or known[n] != known[0]}
        places.update(np.abs(known - wanted[:, None]).argmin(axis=1).tolist())
        return [
            replace(
                self.along[n], share_below=float(sums[numbers.searchsorted(known[n])] / sums[-1])
            )
            for n in sorted(places)
        ]


def excerpt_of(store: Store, frozen: Frozen, link: ShardLink, row: int) -> str:
    """Return a document on one line: all of a short one, else its start and its middle."""
    shard = Shard.open(store, link)
    offset, length = shard.extent_of(row)

    def text(start: int, count: int) -> str:
        ids = shard.ids(offset + start, offset + start + count)
        return " ".join(frozen.decode(ids.tolist()).split())

    if length <= 2 * _EXCERPT_TOKENS and len(whole := text(0, length)) <= 2 * _EXCERPT_CHARACTERS:
        return whole
    count = min(_EXCERPT_TOKENS, length // 2)
    return " ".join(f"{text(start, count)[:_EXCERPT_CHARACTERS]}…" for start in (0, length // 2))


def listed_examples(examples: Iterable[tuple[str, str]]) -> str:
    """Return Markdown with each heading and its text, in lines that fit an asset's page."""
    return fenced(wrapped("\n".join(f"--- {heading} ---\n{text}" for heading, text in examples)))

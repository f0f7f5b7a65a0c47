"""Rows of spans: the one representation of documents and of blocks.

A framed document is its begin marker, if it takes one, its body in a shard, and its end marker,
if it takes one. A span is a slice of a framed document, or a run of one of a block's own markers.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, Records, starts_of
from tokassets.compute.disk_arrays import stable_order
from tokassets.store.manifest import Amount

_SPAN_FIELDS = [
    ("row", "<u8"),  # in the raw file
    ("offset", "<u8"),  # of the body in its shard, in tokens; for a block's marker, its id
    ("shard", "<u4"),  # a place in the mixture's table of shards, or MARKER, or PADDING
    ("body", "<u4"),  # the body's length; a remainder's ends where its end marker comes
    ("start", "<u4"),  # in the framed document
    ("length", "<u4"),
    ("bucket", "<u2"),
    ("begins", "u1"),  # 1 if the framed document has a begin marker
    ("has_mask", "u1"),  # 1 if its shard has masks
]
SPAN = np.dtype(_SPAN_FIELDS)
# The span of a whole framed document, or of a remainder of one, with what mixing decides by.
DOCUMENT = np.dtype(
    [
        *_SPAN_FIELDS,
        ("trained", "<u4"),
        ("first", "<u4"),  # the framed document's first id
        ("hash_high", "<u8"),
        ("hash_low", "<u8"),
        ("key", "<u8"),  # its place in the order of its bucket
    ]
)
MARKER = 2**32 - 1
PADDING = 2**32 - 2
UNKNOWN_ID = 2**32 - 1  # the `first` of a remainder
WINDOW_ROWS = 1 << 15


def ranges(starts: NDArray[Any], counts: NDArray[Any]) -> Integers:
    """Return `range(start, start + count)` for each pair, end to end."""
    places = np.repeat(starts.astype(np.int64) - starts_of(counts)[:-1], counts)
    places += np.arange(len(places))
    return places


def sums_before(groups: NDArray[Any], values: NDArray[Any], totals: Integers) -> Integers:
    """Return, for each value, its group's total plus earlier values. Add the values to `totals`."""
    order = stable_order(groups)
    starts = starts_of(values[order])
    at_edges = starts[starts_of(np.bincount(groups, minlength=len(totals)))]
    before: Integers = (totals - at_edges[:-1])[groups]
    before[order] += starts[:-1]
    totals += np.diff(at_edges)
    return before


def joined(parts: list[Records], dtype: np.dtype[np.void]) -> Records:
    """Concatenate as bytes, which NumPy does many times faster than by field."""
    raw = [np.ascontiguousarray(part).view(np.uint8) for part in parts]
    return np.concatenate(raw or [np.empty(0, np.uint8)]).view(dtype)


def as_spans(documents: Records) -> Records:
    raw = np.ascontiguousarray(documents).view(np.uint8).reshape(-1, documents.dtype.itemsize)
    return np.array(raw[:, : SPAN.itemsize]).view(SPAN).reshape(-1)


def amount_of(documents: Records, field: str = "body") -> Amount:
    return Amount(len(documents), int(documents[field].sum()))


@dataclass(frozen=True)
class Rows:
    """Some rows, as their spans. Row `i` is `spans[bounds[i]:bounds[i + 1]]`."""

    spans: Records
    bounds: Integers

    @classmethod
    def of_documents(cls, documents: Records) -> "Rows":
        return cls(as_spans(documents), np.arange(len(documents) + 1))

    @classmethod
    def end_to_end(cls, parts: list["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        counts = np.concatenate([np.diff(part.bounds) for part in parts])
        return cls(joined([part.spans for part in parts], SPAN), starts_of(counts))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def lengths(self) -> Integers:
        """Return the length of each row, in tokens."""
        return np.diff(starts_of(self.spans["length"])[self.bounds])

    def take(self, places: NDArray[Any]) -> "Rows":
        counts = self.bounds[places + 1] - self.bounds[places]
        return Rows(self.spans.take(ranges(self.bounds[places], counts)), starts_of(counts))

    def slice(self, start: int, stop: int) -> "Rows":
        bounds = self.bounds[start : stop + 1]
        return Rows(self.spans[bounds[0] : bounds[-1]], bounds - bounds[0])

    def clipped(self, start: int, stop: int) -> Records:
        """Return the spans of the tokens `start:stop` of all the rows end to end."""
        spans = self._within(starts_of(self.spans["length"]), start, stop)
        return spans.compress(spans["length"] > 0)

    def cut(self, starts: Integers, stops: Integers) -> tuple[Records, Integers]:
        """Return the spans of the tokens `starts[i]:stops[i]` of each row `i`, and their rows."""
        places, counts = starts_of(self.spans["length"]), np.diff(self.bounds)
        before = places[self.bounds[:-1]]
        spans = self._within(places, *(np.repeat(before + at, counts) for at in (starts, stops)))
        has_tokens = spans["length"] > 0
        return spans.compress(has_tokens), np.repeat(np.arange(len(self)), counts)[has_tokens]

    def _within(self, places: Integers, start: Any, stop: Any) -> Records:
        first, last = np.clip(places[:-1], start, stop), np.clip(places[1:], start, stop)
        spans = self.spans.copy()
        spans["start"], spans["length"] = spans["start"] + first - places[:-1], last - first
        return spans

    def sequence_lengths(self) -> tuple[Integers, Integers]:
        """Return the length of each document with its padding, and the rows' bounds among them."""
        is_document = self.spans["shard"] != PADDING
        edges = starts_of(self.spans["length"])[np.append(is_document, True)]
        return np.diff(edges), starts_of(is_document)[self.bounds]


def windows(parts: Iterable[Rows], tokens: int) -> Iterator[Rows]:
    """Yield the same rows in runs of about `tokens` tokens, which bound a writer's memory.

    A format may write a batch for each, so their edges never depend on how the rows are parted.
    """
    held: list[Rows] = []
    rows = before = 0
    for part in parts:
        ends = before + np.cumsum(lengths := part.lengths())
        is_last = ends // tokens > (ends - lengths) // tokens
        is_last[(-1 - rows) % WINDOW_ROWS :: WINDOW_ROWS] = True
        edges = [0, *(np.flatnonzero(is_last) + 1).tolist()]
        for start, stop in pairwise(edges):
            yield Rows.end_to_end([*held, part.slice(start, stop)])
            held = []
        if edges[-1] < len(part):
            held.append(part.slice(edges[-1], len(part)))
        rows += len(part)
        before += int(lengths.sum())
    if held:
        yield Rows.end_to_end(held)

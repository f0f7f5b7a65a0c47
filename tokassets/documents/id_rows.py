"""Documents that are ids already, as they pass from a file's reader to the encoder."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

IDS, LABELS, ATTENTION = "input_ids", "labels", "attention_mask"  # the fields of a row of tokens
UNTRAINED = -100  # the label of an id that is not trained

# Lists beside the ids that say nothing of the loss.
NO_MASKS = ("position_ids", "special_tokens_mask", "seq_lengths", "seq_start_id", "offset_mapping")
_LONG_ROW = 400  # ids; from here on, a slice for each row costs less than a flag for each id


class MaskedIds(NamedTuple):
    ids: NDArray[Any]
    mask: NDArray[np.uint8]


def ids_of(document: NDArray[Any] | MaskedIds) -> NDArray[Any]:
    return document.ids if isinstance(document, MaskedIds) else document


class IdRows(Sequence[Any]):
    """The arrays `ids[edges[n] : edges[n + 1]]`, kept end to end until one is asked for."""

    def __init__(self, ids: NDArray[Any], edges: NDArray[Any]) -> None:
        self.ids = ids[edges[0] : edges[-1]]
        self.edges = edges.astype(np.int64) - edges[0]
        self.lengths = np.diff(self.edges)

    @classmethod
    def of(cls, rows: Sequence[NDArray[Any]]) -> Self:
        if isinstance(rows, cls):
            return rows
        return cls(np.concatenate(rows), np.cumsum([0, *map(len, rows)]))

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return (self.ids[start:stop] for start, stop in pairwise(self.edges.tolist()))

    def __getitem__(self, place: Any) -> Any:
        if isinstance(chosen := range(len(self))[place], range):
            return [self[row] for row in chosen]
        return self.ids[self.edges[chosen] : self.edges[chosen + 1]]


def without(ids: NDArray[Any], places: NDArray[np.int64]) -> NDArray[Any]:
    """Return the ids less those at `places`, which are distinct. It is a quicker `np.delete`."""
    if len(ids) < _LONG_ROW * len(places):
        return np.delete(ids, places)
    view, cuts = ids.data, [-1, *np.sort(places).tolist(), len(ids)]
    return np.frombuffer(b"".join([view[a + 1 : b] for a, b in pairwise(cuts)]), ids.dtype)

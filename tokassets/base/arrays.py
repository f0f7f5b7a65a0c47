"""The types of the arrays that all parts pass around, and offsets within them."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Records = NDArray[np.void]
Integers = NDArray[np.int64]
Floats = NDArray[np.float64]


def starts_of(lengths: NDArray[Any]) -> Integers:
    """Return where each of consecutive runs starts, then where the last one ends."""
    starts = np.zeros(len(lengths) + 1, dtype=np.int64)
    np.cumsum(lengths, dtype=np.int64, out=starts[1:])
    return starts


def batches_of(edges: Integers, size: int) -> Iterator[Integers]:
    """Yield the edges of consecutive runs in batches of about `size`. No run is cut."""
    firsts = np.flatnonzero(np.diff(edges[:-1] // size, prepend=-1)).tolist()
    for first, last in pairwise([*firsts, len(edges) - 1]):
        yield edges[first : last + 1]


def repeats_previous(*columns: NDArray[Any]) -> NDArray[np.bool_]:
    """Say which rows equal the one before them in every column."""
    repeats = np.zeros(len(columns[0]), dtype=np.bool_)
    repeats[1:] = np.logical_and.reduce([column[1:] == column[:-1] for column in columns])
    return repeats

"""The types of the arrays that all parts pass around, and offsets within them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Records = NDArray[np.void]
Integers = NDArray[np.int64]


def starts_of(lengths: NDArray[Any]) -> Integers:
    """Return where each of consecutive runs starts, then where the last one ends."""
    starts = np.zeros(len(lengths) + 1, dtype=np.int64)
    np.cumsum(lengths, dtype=np.int64, out=starts[1:])
    return starts

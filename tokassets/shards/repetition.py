"""How much of each document is a short run of tokens, again and again."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers

LONGEST_PERIOD = 64  # tokens
LEAST_TURNS = 4
LEAST_RUN = 32  # tokens
_WORD = 8  # flags that are tested at once. A run has at least two whole words of them
_ALL_SET = np.frombuffer(b"\1" * _WORD, np.uint64)[0]


def repeated_tokens(ids: NDArray[Any], edges: Integers) -> Integers:
    """Count the tokens of each `ids[edges[n] : edges[n + 1]]` that lie in such runs."""
    # Between the documents stand numbers that no run can hold.
    walls = -1 - np.arange(len(edges) - 1) % (2 * LONGEST_PERIOD)
    walled = np.insert(ids.astype(np.int32), edges[:-1], walls)
    is_same = np.zeros((len(walled) // _WORD + 3) * _WORD, np.bool_)
    words, steps = is_same.reshape(-1, _WORD), np.zeros(len(walled) + 1, np.int32)
    for period in range(1, min(LONGEST_PERIOD, len(walled) // LEAST_TURNS) + 1):
        count = len(walled) - period
        np.equal(walled[:count], walled[period:], out=is_same[_WORD : _WORD + count])
        is_same[_WORD + count :] = False
        if len(full := np.flatnonzero(is_same.view(np.uint64) == _ALL_SET)):
            gaps = np.flatnonzero(np.diff(full) > 1)
            firsts, stops = full[np.append(0, gaps + 1)], full[np.append(gaps, -1)] + 1
            starts = (firsts - 1) * _WORD - words[firsts - 1, ::-1].argmin(axis=1)
            ends = (stops - 1) * _WORD + words[stops].argmin(axis=1) + period
            is_long = ends - starts >= max(LEAST_RUN, LEAST_TURNS * period)
            np.add.at(steps, starts[is_long], 1)
            np.add.at(steps, ends[is_long], -1)
    is_repeated = np.cumsum(steps[:-1]) > 0
    return np.add.reduceat(is_repeated, edges[:-1] + np.arange(len(edges) - 1), dtype=np.int64)

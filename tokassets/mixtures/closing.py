"""Meeting a target exactly with whole documents."""

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers

WINDOW = 256  # documents after the cut among which a gap is closed
BACK_OFFS = (0, 1, 2, 4, 8, 16, 32, 64)  # documents before it that may be given back
_WIDE_SEARCH = 1024  # documents on each side, in the last resort
_MAX_TABLE_BITS = 2**31


def choose(sizes: Integers, target: int) -> NDArray[np.bool_]:
    """Return which documents to take so that their sizes sum to `target`, or come closest from
    below.

    It is the longest prefix that fits, changed as little and as near its end as will do.
    """
    cut = int(np.searchsorted(np.cumsum(sizes), target, side="right"))
    prefix = np.arange(len(sizes)) < cut
    gap = target - int(sizes[:cut].sum())
    best, best_miss = prefix, gap
    for back_off in (*BACK_OFFS, None):
        if best_miss == 0:
            break
        if back_off is None:
            before = cut - 1 - _varied(sizes[:cut][::-1])[::-1]
            after = cut + _varied(sizes[cut:])
        else:
            before = np.arange(max(0, cut - back_off), cut)
            after = np.arange(cut, min(len(sizes), cut + WINDOW))
        # The table has a bit for each sum and document, so the farthest go where it would not fit.
        reach = np.cumsum(sizes[before][::-1])[::-1]
        before = before[reach * (len(before) + WINDOW) < _MAX_TABLE_BITS]
        wanted = gap + int(sizes[before].sum())
        free = np.concatenate([before, after[sizes[after] <= wanted]])
        free = free[: _MAX_TABLE_BITS // (wanted + 1)]
        chosen = free[_subset_sum(sizes[free].tolist(), wanted)]
        if (miss := wanted - int(sizes[chosen].sum())) < best_miss:
            best, best_miss = prefix.copy(), miss
            best[before], best[chosen] = False, True
    return best


def _varied(sizes: Integers) -> Integers:
    """Return ascending indexes: one of each size first, then a second of each, while there is
    room.
    """
    order = np.argsort(sizes, kind="stable")
    rank = np.empty(len(sizes), dtype=np.int64)
    rank[order] = np.arange(len(sizes)) - np.searchsorted(sizes[order], sizes[order])
    return np.sort(np.argsort(rank, kind="stable")[:_WIDE_SEARCH])


def _subset_sum(sizes: list[int], wanted: int) -> list[int]:
    """Return the places of the earliest sizes with the greatest sum up to `wanted`."""
    reachable, limit = [1], (1 << (wanted + 1)) - 1  # bit n of each: n is a sum of those before
    for size in sizes:
        if reachable[-1] >> wanted:
            break
        reachable.append((reachable[-1] | reachable[-1] << size) & limit)
    rest, chosen = reachable[-1].bit_length() - 1, []
    for place in reversed(range(len(reachable) - 1)):
        if not reachable[place] >> rest & 1:
            chosen.append(place)
            rest -= sizes[place]
    return chosen

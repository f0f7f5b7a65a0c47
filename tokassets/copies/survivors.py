"""Which texts of a cluster stay. Each of the others is near one that does."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import starts_of
from tokassets.copies.manifest import ClusterFiles

_ALWAYS_TRIED = 16  # the best survivors of a cluster
_TRIED_BY_NEIGHBOUR = 4  # of the other survivors that are paired with each neighbour


class Removal(NamedTuple):
    """Places among the ranked members."""

    removed: int
    kept: int
    similarity: float


def removals(
    files: ClusterFiles, ranked: NDArray[Any], is_fixed: NDArray[np.bool_], threshold: float
) -> Iterator[Removal]:
    """Go through members, the best first. One that `is_fixed` stays, whatever it is near.

    A member is compared with a bounded number of survivors, so the time is linear.
    """
    pairs, members, fixed = files.pairs, ranked.tolist(), is_fixed.tolist()
    ends = np.append(pairs["a"], pairs["b"])
    neighbours = np.append(pairs["b"], pairs["a"])[np.argsort(ends, kind="stable")]
    edges = starts_of(np.bincount(ends, minlength=len(files.members))).tolist()
    for cluster in files.by_cluster(ranked):
        best: list[int] = []
        beside: dict[int, list[int]] = defaultdict(list)  # by member: it, and survivors near it
        for place in cluster.tolist():
            member = members[place]
            around = neighbours[edges[member] : edges[member + 1]].tolist()
            rivals = {*best, *(rival for other in around for rival in beside.get(other, ()))}
            for rival in () if fixed[place] else sorted(rivals):
                if (similarity := files.similarity(member, members[rival])) >= threshold:
                    yield Removal(place, rival, similarity)
                    break
            else:
                if len(best) < _ALWAYS_TRIED:
                    best.append(place)
                beside[member].append(place)
                for other in (n for n in around if len(beside[n]) < _TRIED_BY_NEIGHBOUR):
                    beside[other].append(place)

"""The order of the buckets in a `stratified` packing, in which every prefix has their shares."""

import heapq
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from tokassets.compute.disk_arrays import Spill, chunks, numbers_in
from tokassets.reading.spans import sums_before


def interleave(counts: Sequence[int], shares: Sequence[Fraction]) -> tuple[Spill, float]:
    """Return the bucket of each block, and how many blocks any prefix is from `shares` at most.

    Where the blocks at hand cannot follow `shares` to within one block, as when the unit is not
    tokens, the order follows their own proportions instead.
    """
    total = sum(counts)
    tight = Fraction(1, max(2, 2 * len(counts) - 2))
    attempts = [([Fraction(count, total) for count in counts], tight)]
    if all(abs(count - share * total) < 1 for count, share in zip(counts, shares, strict=True)):
        # With next to no margin, the rule finds an order within one block if there is any.
        attempts[:0] = [(list(shares), tight), (list(shares), Fraction(1, 2**20))]
    orders = []
    for followed, margin in attempts:
        buckets = _earliest_deadline(counts, followed, margin)
        order = Spill(
            np.int64, (np.fromiter(buckets, int, n.stop - n.start) for n in chunks(total))
        )
        orders.append((order, deviation(order, shares)))
        if orders[-1][1] < 1:
            break
    return min(orders, key=lambda result: result[1])


def deviation(order: Spill, shares: Sequence[Fraction]) -> float:
    """A bucket is furthest from its share just before or after one of its blocks, or at the end."""
    wanted, seen = np.array([*map(float, shares)]), np.zeros(len(shares), np.int64)
    furthest = 0.0
    for chunk in chunks(len(order)):
        buckets, steps = order.read(chunk), numbers_in(chunk)
        before = sums_before(buckets, np.ones_like(buckets), seen)
        for own in (0, 1):
            distances = np.abs(before + own - (steps + own) * wanted[buckets])
            furthest = max(furthest, float(distances.max()))
    return max(furthest, float(np.abs(seen - len(order) * wanted).max()))


def _earliest_deadline(
    counts: Sequence[int], shares: list[Fraction], margin: Fraction
) -> Iterator[int]:
    """Yield buckets by Tijdeman's rule, in integers: the most urgent of those `margin` behind."""
    periods = {bucket: 1 / shares[bucket] for bucket, count in enumerate(counts) if count}
    scale = math.lcm(*(period.denominator for period in periods.values()), 1) * margin.denominator
    # All are times, in steps multiplied by `scale`.
    period = {bucket: int(steps * scale) for bucket, steps in periods.items()}
    lead = {bucket: int(steps * margin * scale) for bucket, steps in periods.items()}
    # Heaps of a bucket's next release or deadline, the bucket, and the other of those times.
    waiting = sorted((lead[bucket], bucket, period[bucket] - lead[bucket]) for bucket in periods)
    due: list[tuple[int, int, int]] = []
    left = list(counts)
    for now in range(scale, scale * sum(counts) + 1, scale):
        while waiting and waiting[0][0] <= now:
            release, bucket, deadline = heapq.heappop(waiting)
            heapq.heappush(due, (deadline, bucket, release))
        if due:
            deadline, bucket, release = heapq.heappop(due)
        else:
            release, bucket, deadline = heapq.heappop(waiting)
        yield bucket
        left[bucket] -= 1
        if left[bucket]:
            heapq.heappush(waiting, (release + period[bucket], bucket, deadline + period[bucket]))

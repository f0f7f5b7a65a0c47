"""Shares of buckets: kept within caps, and drawn at random. SciPy is imported on use."""

import numpy as np

from tokassets.base.arrays import Floats
from tokassets.base.randomness import derive_seed, random_keys

_CONCENTRATIONS = (0.1, 5.0)  # of the Dirichlet distribution, spaced evenly in their logarithms
_LEAST_LOG_RATIO = -30.0  # of a share to its prior. Buckets below it share a rest by their priors
_TRIES = 20  # for a draw that is unlike the earlier ones
_LEAST_UNIFORM_DISTANCE = 0.01  # from the natural shares, which otherwise stand for it
_DIGITS = 9  # so that the last bits of a library's functions decide nothing


def within_caps(log_weights: Floats, caps: Floats) -> Floats:
    """Return shares in proportion to the weights, but that none is above its cap.

    The caps must sum to 1 or more.
    """
    shares, is_free = caps.copy(), caps > 0
    while is_free.any():
        weights = np.exp(log_weights[is_free] - log_weights[is_free].max())
        shares[is_free] = weights / weights.sum() * max(0.0, 1 - shares[~is_free].sum())
        if not (is_over := shares > caps).any():
            break
        shares[is_over] = caps[is_over]
        is_free &= ~is_over
    return shares


def distances(shares: Floats, others: Floats) -> Floats:
    """Return how much of the data must change to make each row of `others` from `shares`."""
    moved: Floats = np.abs(others - shares).sum(axis=1) / 2
    return moved


def _draw(prior: Floats, caps: Floats, seed: int) -> Floats:
    from scipy.special import gammaincinv

    keys = random_keys(seed, np.arange(2 * len(prior) + 1)) >> np.uint64(12)
    uniform = (keys + 0.5) / 2.0**52
    least, most = _CONCENTRATIONS
    shapes = prior * least * (most / least) ** uniform[0]
    # A gamma variate of a small shape underflows. Its logarithm comes from one of shape + 1.
    logs = np.log(gammaincinv(shapes + 1, uniform[1::2])) + np.log(uniform[2::2]) / shapes
    return within_caps(np.maximum(logs - logs.max(), np.log(prior) + _LEAST_LOG_RATIO), caps)


def drawn_candidates(prior: Floats, caps: Floats, count: int, seed: int) -> Floats:
    """Return the natural shares, the uniform ones and random ones, all within the caps.

    A row depends on those before it and not on `count`, so a longer sweep keeps a shorter one's.
    """
    rows = np.zeros((count, len(prior)))
    fixed = [within_caps(np.log(prior), caps), within_caps(np.zeros(len(prior)), caps)]
    for number in range(count):
        shares, farthest = fixed[0], -1.0
        for attempt in range(_TRIES if number else 0):
            if (number, attempt) == (1, 0):
                tried = fixed[1]
            else:
                tried = _draw(prior, caps, derive_seed(seed, "candidate", number, attempt))
            if (nearest := distances(tried, rows[:number]).min()) > farthest:
                shares, farthest = tried, nearest
            if nearest > (_LEAST_UNIFORM_DISTANCE if tried is fixed[1] else 0.1 / number):
                break
        rows[number] = shares.round(_DIGITS)
    return rows

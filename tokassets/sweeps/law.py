"""How metrics depend on shares, as c + exp(t · w), and the shares that make their mean least.

SciPy is imported on use.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Floats
from tokassets.base.errors import DataError
from tokassets.sweeps.draws import within_caps

_HUBER = 0.02  # beyond this error, a run pulls no harder
_FLOORS = (0.01, 0.1, 0.3, 1.0, 3.0, 10.0)  # first guesses of c, in ranges below the least value
_RIDGE = 1e-3  # a bucket that the runs say nothing of gets the mean effect, and not an extreme one
_MOST_STEPS = 200
_MOST_DENSE_BUCKETS = 100  # with more, a step is found by iteration and not by an SVD
_LARGEST_EXPONENT = 200.0
_EASING = (1e4, 1e3, 1e2, 30.0, 10.0, 3.0, 1.0)  # factors of `kl`; each solution starts the next
_TOLERANCE = 1e-6


def _exp(exponents: Floats) -> Floats:
    return np.exp(np.minimum(exponents, _LARGEST_EXPONENT))


@dataclass(frozen=True)
class Law:
    floors: Floats  # c, by metric
    slopes: Floats  # t, by metric and bucket

    @classmethod
    def fitted(cls, shares: Floats, values: Floats) -> Self:
        """Fit each column of `values`. Both have a row for each run, and shares sum to 1."""
        inverse = np.linalg.pinv(shares, rcond=1e-4).astype(np.float64)
        fits = np.array([_fit(shares, inverse, column) for column in values.T])
        return cls(fits[:, 0], fits[:, 1:])

    def predict(self, shares: Floats) -> Floats:
        return self.floors + _exp(shares @ self.slopes.T)

    def best(self, prior: Floats, caps: Floats, kl: float) -> Floats:
        """Return the shares within the caps with the least mean prediction + kl * KL(w ‖ prior).

        The problem is convex. Given each metric's exponent, its conditions of optimality give the
        shares outright, so there is one unknown for each metric, however many buckets there are.
        """
        from scipy.optimize import least_squares

        caps = np.where(prior > 0, caps, 0)
        slopes, log_prior = self.slopes, np.log(np.where(prior > 0, prior, 1))

        def shares_at(exponents: Floats, penalty: float) -> Floats:
            gradient = _exp(exponents) @ slopes / len(slopes)
            return within_caps(log_prior - gradient / penalty, caps)

        def mismatch(exponents: Floats, penalty: float) -> Floats:
            return exponents - slopes @ shares_at(exponents, penalty)

        def jacobian(exponents: Floats, penalty: float) -> Floats:
            shares = shares_at(exponents, penalty)
            free = np.where(shares < caps, shares, 0)
            pulls = slopes @ free
            spread = (slopes * free) @ slopes.T - np.outer(pulls, pulls) / (free.sum() or 1)
            result: Floats = np.eye(len(slopes)) + spread * _exp(exponents) / len(slopes) / penalty
            return result

        exponents = slopes @ within_caps(log_prior, caps)
        steepest = np.ptp(_exp(exponents) @ slopes / len(slopes))
        factors = [10.0**power for power in range(12, 4, -1) if kl * 10.0**power < 10 * steepest]
        for penalty in kl * np.array([*factors, *_EASING]):
            exact = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}
            exponents = least_squares(mismatch, exponents, jacobian, args=(penalty,), **exact).x
        if np.abs(mismatch(exponents, kl)).max() > _TOLERANCE:
            raise DataError("The search for the best weights does not settle. Raise `kl`.")
        return shares_at(exponents, kl)


def _fit(shares: Floats, inverse: Floats, values: Floats) -> Floats:
    """Return c and then t. The search starts from the best of a few linear fits of log(y - c)."""
    from scipy.optimize import least_squares

    count, spread = shares.shape[1], max(float(np.ptp(values)), 1e-9)
    ridge = _RIDGE * values.std() * (np.eye(count) - 1 / count)

    def errors(fit: Floats) -> Floats:
        return np.concatenate([fit[0] + _exp(shares @ fit[1:]) - values, ridge @ fit[1:]])

    def jacobian(fit: Floats) -> Floats:
        of_runs = [np.ones((len(values), 1)), _exp(shares @ fit[1:])[:, None] * shares]
        return np.block([of_runs, [np.zeros((count, 1)), ridge]])

    starts = []
    for floor in values.min() - spread * np.array(_FLOORS):
        logs = np.log(values - floor)
        starts.append(np.append(floor, logs.mean() + inverse @ (logs - logs.mean())))
    start = min(starts, key=lambda fit: np.abs(errors(fit)).sum())
    result = least_squares(
        errors,
        start,
        jacobian,
        loss="huber",
        f_scale=_HUBER,
        max_nfev=_MOST_STEPS,
        tr_solver="exact" if count <= _MOST_DENSE_BUCKETS else "lsmr",
    )
    return np.asarray(result.x)


def left_out_predictions(shares: Floats, values: Floats, folds: int) -> Floats:
    """Return what a law that was fitted without each run predicts for it."""
    predicted = np.zeros_like(values)
    for fold in range(min(folds, len(shares))):
        is_out = np.arange(len(shares)) % folds == fold
        predicted[is_out] = Law.fitted(shares[~is_out], values[~is_out]).predict(shares[is_out])
    return predicted


def diverged(shares: Floats, values: Floats) -> list[int]:
    """Return the runs that are far from the others, and from what their shares explain."""
    middle = np.median(values, axis=0)
    usual = np.median(np.abs(values - middle), axis=0)

    def are_far(expected: Floats, part: float) -> NDArray[np.bool_]:
        """Say which are far worse in every metric, or far better in any."""
        margin = np.maximum(np.abs(expected) * part, 9 * usual)
        are_worse = (values - expected > margin).all(axis=1)
        return np.asarray(are_worse | (expected - values > margin).any(axis=1))

    # An evaluation that failed often logs 0.
    is_blank = ((values == 0) & (np.abs(middle) > 3 * usual)).any(axis=1)
    is_suspect = are_far(middle, 1 / 4)
    if (is_sound := ~(is_suspect | is_blank)).any() and is_suspect.any():
        is_suspect &= are_far(Law.fitted(shares[is_sound], values[is_sound]).predict(shares), 1 / 2)
    return [int(place) for place in np.flatnonzero(is_suspect | is_blank)]

"""The weights that a sweep's results point to, and how far to trust them."""

from dataclasses import dataclass

import numpy as np

from tokassets.base.arrays import Floats
from tokassets.sweeps.candidates import CandidatesDetails
from tokassets.sweeps.draws import distances, within_caps
from tokassets.sweeps.law import Law, left_out_predictions
from tokassets.sweeps.runs import SoundResults

MEAN = "the mean"
SHIFT = 0.1  # the part of the natural mixture that a bucket replaces, to show its effect
LEAST_RUNS = 3
_FOLDS = 8
_CHANCE = 0.025  # that a ranking which is called better than noise is not
_FAR = 0.1  # from the natural mixture


@dataclass(frozen=True)
class MetricFit:
    name: str
    rank_correlation: float | None  # of runs that the fit did not see; None if nothing varies
    noise: float | None  # the standard deviation between seeds; None with one seed of each
    natural: float  # as predicted
    best: float  # likewise
    gain: float  # above 0 if `best` is better
    measured: list[float]  # by fitted candidate
    predicted: list[float]  # likewise, each by a fit that did not see it
    effects: list[float]  # by bucket, the gain if it replaces `SHIFT` of the natural mixture


@dataclass(frozen=True)
class SweepEvidence:
    weights: list[float]  # by bucket
    natural: list[float]
    fitted: list[int]  # the candidates
    metrics: list[MetricFit]
    mean: MetricFit  # in which a metric to maximise counts with the other sign
    nearest: int  # the candidate whose shares are most like the weights
    distance: float  # from it: the part of the data that differs
    weakness: str | None  # why it is no better than noise, if so


def weigh(
    planned: CandidatesDetails, results: SoundResults, signs: Floats, kl: float
) -> SweepEvidence:
    prior, caps = np.array(planned.prior), np.array(planned.caps)
    shares = np.array([planned.candidates[number].shares for number in results.candidates])
    losses = results.means * signs
    law = Law.fitted(shares, losses)
    natural, best = within_caps(np.log(prior), caps), law.best(prior, caps, kl)
    shifted = (1 - SHIFT) * natural + SHIFT * np.eye(len(prior))

    def with_mean(rows: Floats) -> Floats:
        return np.column_stack([rows, rows.mean(axis=1)]).T

    measured, unseen = with_mean(losses), with_mean(left_out_predictions(shares, losses, _FOLDS))
    at_points = with_mean(law.predict(np.vstack([natural, best, shifted])))
    fits, chances = [], []
    for place, (name, sign) in enumerate(zip([*results.metrics, MEAN], [*signs, 1], strict=True)):
        correlation, chance = _rank_correlation(unseen[place], measured[place])
        at_natural, at_best = at_points[place, :2]
        fit = MetricFit(
            name,
            correlation,
            None if results.noise is None else float(results.noise[place]),
            natural=float(sign * at_natural),
            best=float(sign * at_best),
            gain=float(at_natural - at_best),
            measured=(sign * measured[place]).tolist(),
            predicted=(sign * unseen[place]).tolist(),
            effects=(at_natural - at_points[place, 2:]).tolist(),
        )
        fits.append(fit)
        chances.append(chance)
    apart, moved = distances(best, shares), float(distances(best, natural[None])[0])
    return SweepEvidence(
        best.tolist(),
        natural.tolist(),
        results.candidates,
        fits[:-1],
        fits[-1],
        results.candidates[int(apart.argmin())],
        float(apart.min()),
        _weakness(fits[-1], chances, len(prior), moved),
    )


def _rank_correlation(predicted: Floats, measured: Floats) -> tuple[float | None, float]:
    """Return Spearman's correlation, and the chance that noise gives one as high."""
    from scipy.stats import spearmanr

    if not (np.ptp(predicted) and np.ptp(measured)):
        return None, 1.0
    result = spearmanr(predicted, measured, alternative="greater")
    of_one_order = 1 / np.prod(np.arange(1.0, min(len(measured), 20) + 1))
    return float(result.statistic), max(float(result.pvalue), float(of_one_order))


def _weakness(mean: MetricFit, chances: list[float], buckets: int, moved: float) -> str | None:
    """`chances` are by metric, and then of their mean."""
    runs = len(mean.measured)
    if runs < buckets + 3:
        return f"{runs:,} candidates cannot show the effects of {buckets:,} buckets"
    # Near its best, the mean is flat and hard to rank, though each metric is well known.
    if min(chances[-1], max(chances[:-1])) > _CHANCE:
        return (
            f"its rank correlation on runs left out is {mean.rank_correlation or 0:.2f}, which "
            f"chance can give with {runs:,} candidates"
        )
    if mean.noise and mean.gain < mean.noise and moved > _FAR:
        return (
            f"they would change {moved:.0%} of the natural mixture for a gain of {mean.gain:.3g}, "
            f"and seeds differ by {mean.noise:.3g}"
        )
    return None

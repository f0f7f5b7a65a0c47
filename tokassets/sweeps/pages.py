"""The tables and plots of a sweep, for its asset's page and for `tokassets report`."""

from typing import Any

import numpy as np

from tokassets.recipe.pages import plot_labels
from tokassets.sweeps.evidence import SHIFT, SweepEvidence
from tokassets.sweeps.manifest import SweepDetails

_MOST_PLOTTED = 12  # buckets, and metrics
_MOST_IN_LEGEND = 8


def verdict(name: str, evidence: SweepEvidence) -> str:
    mean = evidence.mean
    if evidence.weakness:
        return f"The evidence is no better than noise: {evidence.weakness}."
    noise = "unknown, with one seed of each" if mean.noise is None else f"{mean.noise:.3g}"
    return (
        f"The weights are predicted to gain {mean.gain:.3g} over the natural mixture in the mean "
        f"of the metrics. The noise between seeds is {noise}. The rank correlation on runs left "
        f"out is {_figure(mean.rank_correlation, '.2f')}. The nearest run is {name}/"
        f"{evidence.nearest}, from which {evidence.distance:.1%} of the data differs."
    )


def _figure(value: float | None, form: str = ".4g") -> str:
    return "unknown" if value is None else format(value, form)


def weight_rows(details: SweepDetails, evidence: SweepEvidence) -> list[dict[str, str]]:
    rows = zip(evidence.weights, details.buckets, evidence.natural, details.caps, strict=True)
    return [
        {"bucket": name, "found": f"{found:.2%}", "natural": f"{natural:.2%}", "most": f"{cap:.2%}"}
        for found, name, natural, cap in sorted(rows, key=lambda row: -row[0])
    ]


def metric_rows(evidence: SweepEvidence) -> list[dict[str, str]]:
    return [
        {
            "metric": fit.name,
            "rank correlation": _figure(fit.rank_correlation, ".2f"),
            "natural": _figure(fit.natural),
            "found": _figure(fit.best),
            "gain": _figure(fit.gain, "+.3g"),
            "seed noise": _figure(fit.noise, ".2g"),
        }
        for fit in (*evidence.metrics, evidence.mean)
    ]


def _metric_labels(evidence: SweepEvidence) -> dict[str, str]:
    names = {f.name: f.name.removeprefix("validation_") for f in (*evidence.metrics, evidence.mean)}
    labels = plot_labels(names.values())
    return {name: labels[short] for name, short in names.items()}


def draw_predictions(evidence: SweepEvidence, axes: Any) -> None:
    """Plot each metric less its mean, so that all of them fit one pair of axes."""
    axes.set_title("Predicted against measured, for runs left out", loc="left")
    fits = evidence.metrics if 1 < len(evidence.metrics) <= _MOST_IN_LEGEND else []
    labels = _metric_labels(evidence)
    for fit in (*fits, evidence.mean):
        centre = np.mean(fit.measured)
        look = {"color": "black", "s": 16} if fit is evidence.mean else {"alpha": 0.6, "s": 9}
        points = np.array([fit.measured, fit.predicted]) - centre
        axes.scatter(*points, label=labels[fit.name], **look)
    axes.axline((0, 0), slope=1, color="0.7", linewidth=0.8, zorder=0)
    axes.set(xlabel="measured, less the metric's mean", ylabel="predicted")
    axes.figure.subplots_adjust(right=0.76)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)


def draw_effects(details: SweepDetails, evidence: SweepEvidence, axes: Any) -> None:
    fits = [*evidence.metrics[: _MOST_PLOTTED - 1], evidence.mean]
    effects = np.array([fit.effects for fit in fits])
    shown = np.sort(np.argsort(-np.abs(effects).max(axis=0), kind="stable")[:_MOST_PLOTTED])
    effects, reach = effects[:, shown], np.abs(effects).max() or 1
    axes.set_title(f"Gain if a bucket replaces {SHIFT:.0%} of the natural mixture", loc="left")
    axes.imshow(effects, cmap="RdBu", vmin=-1.6 * reach, vmax=1.6 * reach, aspect="auto")
    for (row, column), effect in np.ndenumerate(effects):
        axes.text(column, row, f"{effect:+.2g}", ha="center", va="center", fontsize=7)
    buckets, metrics = plot_labels(details.buckets[n] for n in shown), _metric_labels(evidence)
    labels = [buckets[details.buckets[place]] for place in shown]
    axes.set_xticks(range(len(shown)), labels, rotation=30, ha="right", fontsize=8)
    axes.set_yticks(range(len(fits)), [metrics[fit.name] for fit in fits], fontsize=8)
    axes.figure.set_figheight(1.6 + 0.28 * len(fits))
    axes.figure.set_layout_engine("constrained")

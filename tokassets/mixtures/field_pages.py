"""What the UI shows of a field, so that one can choose a threshold by looking."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokassets.base.markdown import markdown_table
from tokassets.base.printable import in_figures
from tokassets.mixtures.distribution import Distribution, wants_logarithms
from tokassets.mixtures.examples import Example, listed_examples
from tokassets.mixtures.pages import NAMED_BUCKETS, add_legend
from tokassets.recipe.pages import plot_labels, plotted, shortened
from tokassets.sources.conditions import Bounds, number_of

_PLOTTED_VALUES = 12
_LISTED_SHARES = (1, 5, 10, 25, 50, 75, 90, 99)


@dataclass(frozen=True)
class FieldView:
    name: str
    pooled: Distribution
    by_source: dict[str, Distribution]  # empty where one source is all
    bounds: list[Bounds]  # of the mixture's conditions on it

    @property
    def thresholds(self) -> list[float]:
        """The numbers at which the recipe's conditions change their minds."""
        points = self.pooled.percentiles
        ends = [end for one in self.bounds for end in (one.min, one.max, one.above, one.below)]
        ends += [points[round(100 * one.top)] for one in self.bounds if one.top and points]
        return sorted({end for end in ends if isinstance(end, int | float)})

    def section(self, excerpt: Callable[[Example], str]) -> str:
        """Return Markdown with its plot, its table and texts along its range."""
        if self.pooled.percentiles:
            parts = [plotted(self._draw_curve), self._table()]
        else:
            parts = [plotted(self._draw_values)]
        texts, unmarked = [], self.thresholds
        for example in self.pooled.examples:
            number = number_of(example.label) if example.number is None else example.number
            while unmarked and number is not None and number >= unmarked[0]:
                texts.append((f"THRESHOLD {in_figures(unmarked.pop(0), 6)}", ""))
            texts.append((f"{example.label}, in {example.shard[0]}", excerpt(example)))
        return "\n\n".join([*parts, listed_examples(texts)])

    def _table(self) -> str:
        points, tokens = self.pooled.percentiles, self.pooled.tokens
        shares = {least: share for share, least in enumerate(points)}  # of equal ones, the last
        listed = dict.fromkeys(points[share] for share in _LISTED_SHARES)
        rows = (
            [in_figures(least), f"{shares[least]}%", f"{tokens * shares[least] // 100:,}"]
            for least in listed
            if least is not None
        )
        return markdown_table(["From", "The top", "Tokens, about"], rows)

    def _draw_curve(self, axes: Any) -> None:
        axes.set_title(f"Tokens by {shortened(self.name, 40)}", loc="left")
        curves = [*self.by_source.items()][:NAMED_BUCKETS]
        labels = plot_labels(source for source, _ in curves)
        for source, distribution in curves:
            if points := _points(distribution):
                axes.plot(points, range(len(points)), linewidth=0.9, label=labels[source])
        points = _points(self.pooled)
        axes.plot(points, range(len(points)), color="black", label="all")
        for threshold in self.thresholds:
            axes.axvline(threshold, color="red", linestyle=":")
        # The last hundredth at each end is left out, or one outlier would flatten the rest.
        shown = [*points[1:-1], *self.thresholds]
        if shown and (low := min(shown)) < (high := max(shown)):
            if wants_logarithms(low, points[len(points) // 2], high):
                axes.set(xscale="log", xlim=(low / 1.3, high * 1.3))
            else:
                axes.set_xlim(low - (high - low) / 20, high + (high - low) / 20)
                axes.ticklabel_format(axis="x", useOffset=False)
                axes.locator_params(axis="x", nbins=5)
        marked = " (dotted: the recipe's)" if self.thresholds else ""
        axes.set(xlabel=f"threshold{marked}", ylabel="% of tokens at or above it", ylim=(0, 100))
        axes.grid(color="0.9")
        if curves:
            add_legend(axes)

    def _draw_values(self, axes: Any) -> None:
        axes.set_title(f"Tokens by {shortened(self.name, 40)}", loc="left")
        values = dict([*self.pooled.values.items()][:_PLOTTED_VALUES])
        shares = [100 * tokens / max(1, self.pooled.tokens) for tokens in values.values()]
        bars = axes.barh(range(len(values)), shares, tick_label=[*plot_labels(values).values()])
        axes.bar_label(bars, [f" {tokens:,}" for tokens in values.values()], fontsize="small")
        numbers = [number_of(value) for value in values]
        for threshold in self.thresholds if self.pooled.is_whole else ():
            place = sum(number is None or number < threshold for number in numbers)
            is_on = threshold in numbers
            axes.axhline(place if is_on else place - 0.5, color="red", linestyle=":")
        axes.invert_yaxis()
        axes.set_xlim(0, 1.25 * np.max([*shares, 1]))
        axes.figure.subplots_adjust(left=0.25)
        is_part = len(values) < len(self.pooled.values) or not self.pooled.is_whole
        axes.set(xlabel=f"% of tokens ({len(values)} of its values)" if is_part else "% of tokens")


def _points(distribution: Distribution) -> list[float]:
    return [value for value in distribution.percentiles if value is not None]


def field_views(
    distributions: Mapping[str, Mapping[str, Distribution]],
    pooled: Mapping[str, Distribution],
    bounds: Mapping[str, list[Bounds]],
) -> list[FieldView]:
    """Return a view of each field: one for all its sources, where the object has their sum."""
    views = []
    for name, total in pooled.items():
        by_source = {s: fields[name] for s, fields in distributions.items() if name in fields}
        views.append(FieldView(name, total, by_source, bounds.get(name, [])))
    for source, fields in distributions.items():
        views += [
            FieldView(f"{source}.{name}", distribution, {}, bounds.get(name, []))
            for name, distribution in fields.items()
            if name not in pooled
        ]
    return views

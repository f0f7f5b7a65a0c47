"""The report of a sweep: the weights that it found, and how far to trust them."""

from dataclasses import asdict
from functools import partial
from typing import Any

from tokassets.reports.page import Heading, PagePart, PageTable, Paragraph, Picture
from tokassets.sweeps import pages
from tokassets.sweeps.manifest import SweepDetails


def _table(rows: list[dict[str, str]], bars: list[float] | None = None) -> PageTable:
    header = [name.capitalize() for name in rows[0]]
    return PageTable(header, [[*row.values()] for row in rows], bars=bars or ())


def sweep_page(name: str, details: SweepDetails) -> list[PagePart]:
    parts: list[PagePart] = [*map(Paragraph, details.left_out)]
    if (evidence := details.evidence) is None:
        return [
            *parts,
            Paragraph(f"Its {len(details.runs):,} candidates have too few results to fit."),
        ]
    return [
        Paragraph(pages.verdict(name, evidence)),
        *parts,
        Heading(2, "Weights"),
        Paragraph("Natural shares follow the supplies. The most is what a bucket can fill."),
        _table(pages.weight_rows(details, evidence), sorted(evidence.weights, reverse=True)),
        Heading(2, "How far to trust them"),
        Paragraph(
            f"{len(evidence.fitted):,} candidates were fitted. The rank correlation is of runs "
            "that the fit did not see. The natural and the found figures are predictions."
        ),
        _table(pages.metric_rows(evidence)),
        Picture(partial(pages.draw_predictions, evidence)),
        Heading(2, "What each bucket does"),
        Picture(partial(pages.draw_effects, details, evidence)),
    ]


def sweep_figures(details: SweepDetails) -> dict[str, Any]:
    figures = {"candidates": len(details.runs), "buckets": details.buckets}
    figures |= {"left_out": details.left_out}
    if (evidence := details.evidence) is None:
        return figures
    by_bucket = {
        name: dict(zip(details.buckets, shares, strict=True))
        for name, shares in (("weights", evidence.weights), ("natural", evidence.natural))
    }
    return figures | asdict(evidence) | by_bucket

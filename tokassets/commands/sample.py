"""`tokassets sample`: some documents of a source's tokens or of a mixture, chosen at random."""

import sys
from contextlib import closing
from dataclasses import dataclass

from pydantic import ValidationError
from rich.text import Text

from tokassets.base.errors import RecipeError
from tokassets.base.printable import spelled
from tokassets.base.settings import Settings
from tokassets.commands.terminal import console, print_json
from tokassets.continuation.builds import Build, find_build
from tokassets.recipe.graph import Graph
from tokassets.recipe.recipe_file import RecipeFile, explain
from tokassets.reports.browser import Browser
from tokassets.reports.choosing import Selection
from tokassets.reports.samples import (
    SampledDocument,
    require_reason,
    sample_of_left_out,
    sample_of_lost_rows,
    sample_of_pool,
    sample_of_split,
)
from tokassets.sources.conditions import Condition

_SHOWN_CHARACTERS = 600
_SHOWN_FIELD_CHARACTERS = 80


@dataclass(frozen=True)
class SampleOptions:
    where: str | None
    bucket: str | None
    dropped: str | None
    split: str
    most: int
    seed: int


class _Conditions(Settings):
    where: dict[str, Condition]


def _conditions(text: str | None) -> dict[str, Condition]:
    if text is None:
        return {}
    data = {"where": RecipeFile.of_option("--where", text).expanded}
    try:
        return _Conditions.model_validate(data).where
    except ValidationError as error:
        where, problem = explain(error.errors(), _Conditions, data)[0]
        name = ".".join(part for part in where[1:] if isinstance(part, str))
        raise RecipeError(f"In --where: {name}: {problem}.") from None


def _samples(browser: Browser, build: Build, options: SampleOptions) -> list[SampledDocument]:
    query, mixture = (
        Selection(options.most, _conditions(options.where), options.seed),
        browser.mixture,
    )
    if options.bucket and (options.dropped or not mixture):
        raise RecipeError(
            "--bucket shows what a mixture trains on. Give a mixture, and no --dropped."
        )
    if mixture and options.dropped:
        samples = sample_of_left_out(browser, mixture, query, options.dropped)
        recorded = mixture.details.left_out.get(options.dropped, 0)
        if len(samples) < options.most and recorded < mixture.ledger.dropped[options.dropped].rows:
            print(f"Only {recorded:,} of that line's documents were recorded.", file=sys.stderr)
        return samples
    if mixture:
        return sample_of_split(browser, mixture, query, options.split, options.bucket)
    if options.dropped:
        require_reason(options.dropped, build.manifest.ledger)
        return sample_of_lost_rows(browser, query, options.dropped)
    return sample_of_pool(browser, query)


def print_samples(
    graph: Graph, key: str, options: SampleOptions, workers: int | None, as_json: bool
) -> None:
    build = find_build(graph, key, is_whole=False)
    with closing(graph.open_pool(workers)) as pool:
        samples = _samples(Browser.of_build(graph, pool, build), build, options)
    if as_json:
        print_json(samples)
        return
    out = console()
    for sample in samples:
        heading = _where(sample) + (f", in bucket {sample['bucket']}" if "bucket" in sample else "")
        if "kept" in sample:
            heading += f": {sample['similarity']:.1%} like {_where(sample['kept'])}"
        fields = (
            f"{name}: {str(value)[:_SHOWN_FIELD_CHARACTERS]}"
            for name, value in sample["fields"].items()
        )
        text = sample["text"][:_SHOWN_CHARACTERS] + (
            "…" if sample["text"][_SHOWN_CHARACTERS:] else ""
        )
        out.print(Text(spelled(heading), "cyan"), soft_wrap=True)
        out.print(Text(f"  {spelled(', '.join(fields))}", "dim"), soft_wrap=True)
        out.print(Text(f"  {spelled(text)}\n"), soft_wrap=True)
    if not samples:
        print("No document matches.")


def _where(place: SampledDocument) -> str:
    return f"{place['source']}/{place['file']}, row {place['row']:,}"

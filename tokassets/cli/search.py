"""`tokassets find` and `overlaps`."""

from contextlib import closing
from itertools import groupby, islice
from typing import Any

from rich.text import Text

from tokassets.cli.build import showing_progress
from tokassets.cli.terminal import console, print_json, tabulate, warn
from tokassets.core.printable import spelled
from tokassets.engine.find import Occurrence, find, overlaps_of
from tokassets.engine.graph import Graph
from tokassets.overlaps.manifest import TOO_SHORT, ItemsManifest, Overlap, lines_in
from tokassets.overlaps.stage import heading_of, sightings_table
from tokassets.sources.folders import some

_MOST_SHOWN = 20
_MOST_NUMBERS = 12


def _print_passage(heading: str, one: Occurrence | Overlap) -> None:
    """On one line, so that no text can pass for a heading."""
    before, text, after = map(spelled, (one.before, one.text, one.after))
    out = console()
    out.print(Text(spelled(heading), "cyan"), soft_wrap=True)
    # Brackets carry the highlight where there is no colour.
    out.print(
        Text.assemble("  ", (before, "dim"), (f"⟦{text}⟧", "green"), (after, "dim")), soft_wrap=True
    )


def _listed(noun: str, numbers: list[int]) -> str:
    listed = some([*map(str, numbers)], _MOST_NUMBERS)
    return f"{noun}{'s' * (len(numbers) > 1)} {listed}" if numbers else f"no {noun}"


def print_findings(
    graph: Graph, key: str, text: str, workers: int | None, as_json: bool, **options: Any
) -> None:
    with closing(graph.open_pool(workers)) as pool, showing_progress():
        findings = find(graph, pool, key, text, **options)
    for warning in findings.warnings:
        warn(warning)
    found = findings.found
    if as_json:
        print_json([{k: v for k, v in vars(one).items() if v is not None} for one in found])
        return
    for one in found[:_MOST_SHOWN]:
        steps = "" if one.steps is None else f"; {_listed('step', one.steps)}"
        there = f"{_listed('row', one.rows)} of {key}{steps}"
        _print_passage(f"{one.source}/{one.file}, row {one.row:,}: {there}", one)
    documents = len({(one.source, one.file, one.row) for one in found})
    hits = f"{len(found):,} hit{'s' * (len(found) > 1)}"
    total = (
        f"\n{hits} in {documents:,} document{'s' * (documents > 1)} of" if found else "No hit in"
    )
    print(f"{total} {key}.{_rest(len(found))}")


def _rest(count: int) -> str:
    return f" The first {_MOST_SHOWN} are shown; --json gives all." * (count > _MOST_SHOWN)


def print_overlaps(graph: Graph, key: str, as_json: bool) -> None:
    manifest = overlaps_of(graph, key)
    if as_json:
        print_json([vars(overlap) for overlap in manifest.dropped(graph.store)])
        return
    for overlap in islice(manifest.dropped(graph.store), _MOST_SHOWN):
        _print_passage(heading_of(overlap), overlap)
    if count := sum(one.documents for one in manifest.details.sightings):
        print(_rest(count).strip() + "\n" * (count > _MOST_SHOWN))
    rows = sightings_table(manifest)
    header = [name.capitalize() for name in rows[0]]
    tabulate(header, ([*row.values()] for row in rows), right=header[2:])
    for name, folder in manifest.benchmark_folders.items():
        if (items := ItemsManifest.load(graph.store, folder)).too_short:
            first = islice(lines_in(graph.store, items, TOO_SHORT), _MOST_NUMBERS)
            by_file = groupby(first, key=lambda line: line["file"])
            places = "; ".join(
                f"{file}, {_listed('row', [line['row'] for line in own])}" for file, own in by_file
            )
            if items.too_short > _MOST_NUMBERS:
                listing = graph.redact(graph.store.location(f"{folder}/{TOO_SHORT}"))
                places += f" and the others in {listing}"
            print(spelled(f"Too short to judge, {items.too_short:,} of {name}: {places}"))

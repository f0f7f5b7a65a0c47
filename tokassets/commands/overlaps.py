"""`tokassets overlaps`: prints what `decontaminate` left out of a mixture."""

from itertools import groupby, islice

from tokassets.base.errors import RecipeError
from tokassets.base.printable import spelled
from tokassets.commands.passages import (
    MOST_NUMBERS,
    MOST_SHOWN,
    note_on_rest,
    numbered,
    print_passage,
)
from tokassets.commands.terminal import print_json, tabulate
from tokassets.commands.trace import stream_of
from tokassets.continuation.builds import find_build
from tokassets.decontamination.manifest import (
    TOO_SHORT,
    ItemsManifest,
    OverlapsManifest,
    lines_in,
)
from tokassets.decontamination.stage import heading_of, sightings_table
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.recipe.graph import Graph


def overlaps_of(graph: Graph, key: str) -> OverlapsManifest:
    """Return what the build of a mixture, or of what is made from one, was checked against."""
    if isinstance(manifest := find_build(graph, key).manifest, OverlapsManifest):
        return manifest
    mixture = MixtureManifest.load(graph.store, stream_of(graph, key, "train", 0).table.folder)
    if (checked := mixture.settings.decontaminated) is None:
        raise RecipeError(
            f"{key} was checked against no benchmark. Give its mixture `decontaminate: [SOURCE]`, "
            "or look for one text with `tokassets find`."
        )
    return OverlapsManifest.load(graph.store, checked.overlaps)


def print_overlaps(graph: Graph, key: str, as_json: bool) -> None:
    manifest = overlaps_of(graph, key)
    if as_json:
        print_json([vars(overlap) for overlap in manifest.dropped(graph.store)])
        return
    for overlap in islice(manifest.dropped(graph.store), MOST_SHOWN):
        print_passage(heading_of(overlap), overlap.before, overlap.text, overlap.after)
    if count := sum(one.documents for one in manifest.details.sightings):
        print(note_on_rest(count).strip() + ("\n" if count > MOST_SHOWN else ""))
    rows = sightings_table(manifest)
    header = [name.capitalize() for name in rows[0]]
    tabulate(header, ([*row.values()] for row in rows), right=header[2:])
    for name, folder in manifest.benchmark_folders.items():
        if (items := ItemsManifest.load(graph.store, folder)).too_short:
            first = islice(lines_in(graph.store, items, TOO_SHORT), MOST_NUMBERS)
            by_file = groupby(first, key=lambda line: line["file"])
            places = "; ".join(
                f"{file}, {numbered('row', [line['row'] for line in lines])}"
                for file, lines in by_file
            )
            if items.too_short > MOST_NUMBERS:
                listing = graph.redact(graph.store.location(f"{folder}/{TOO_SHORT}"))
                places += f" and the others in {listing}"
            print(spelled(f"Too short to judge, {items.too_short:,} of {name}: {places}"))

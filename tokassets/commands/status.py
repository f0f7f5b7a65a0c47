"""`tokassets status`: prints whether each asset is up to date, and why."""

import os
import shlex

from rich.text import Text

from tokassets.base.printable import spelled
from tokassets.commands.terminal import print_json, tabulate
from tokassets.recipe.freshness import freshness, notices
from tokassets.recipe.graph import Graph
from tokassets.recipe.recipe_file import DEFAULT_RECIPE, RECIPE_VARIABLE

_COLOURS = {"fresh": "green", "stale": "yellow", "partial": "yellow", "missing": "red"}


def print_status(graph: Graph, as_json: bool) -> None:
    states = freshness(graph)
    reasons = {key: [graph.redact(r) for r in state.reasons] for key, state in states.items()}
    lines = [*map(graph.redact, notices(states))]
    file = shlex.quote(os.path.relpath(graph.file))
    is_usual = file == DEFAULT_RECIPE
    command = ("" if is_usual else f"{RECIPE_VARIABLE}={file} ") + graph.materialize_command()
    if as_json:
        assets = {key: {"state": states[key].state, "reasons": reasons[key]} for key in states}
        print_json({"assets": assets, "notices": lines, "command": command})
        return
    rows: list[list[str | Text]] = [
        [key, Text(state.state, _COLOURS[state.state]), "; ".join(reasons[key])]
        for key, state in states.items()
    ]
    tabulate(["Asset", "State", "Why"], rows)
    if lines:
        print("\nOpen questions and warnings:", *map(spelled, lines), sep="\n")
    if any(state.state != "fresh" for state in states.values()):
        option = "" if is_usual else f" -r {file}"
        print(f"\nBuild with `tokassets build{spelled(option)}`, or with:\n  {spelled(command)}")

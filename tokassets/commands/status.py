"""`tokassets status`: prints whether each asset is up to date, and why."""

from rich.text import Text

from tokassets.base.printable import spelled
from tokassets.commands.terminal import print_json, tabulate
from tokassets.recipe.freshness import freshness, notices
from tokassets.recipe.graph import Graph

_COLOURS = {"fresh": "green", "stale": "yellow", "partial": "yellow", "missing": "red"}


def print_status(graph: Graph, as_json: bool) -> None:
    states = freshness(graph)
    reasons = {key: [graph.redact(r) for r in state.reasons] for key, state in states.items()}
    lines = [*map(graph.redact, notices(states))]
    if as_json:
        assets = {key: {"state": states[key].state, "reasons": reasons[key]} for key in states}
        print_json({"assets": assets, "notices": lines, "command": graph.materialize_command()})
        return
    rows: list[list[str | Text]] = [
        [key, Text(state.state, _COLOURS[state.state]), "; ".join(reasons[key])]
        for key, state in states.items()
    ]
    tabulate(["Asset", "State", "Why"], rows)
    if lines:
        print("\nOpen questions and warnings:", *map(spelled, lines), sep="\n")
    if any(state.state != "fresh" for state in states.values()):
        print(f"\nBuild with `tokassets build`, or with:\n  {graph.materialize_command()}")

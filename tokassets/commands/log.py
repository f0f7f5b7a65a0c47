"""`tokassets log`: the builds that an asset has served."""

from datetime import UTC, datetime
from typing import Any

from tokassets.base.errors import RecipeError
from tokassets.commands.terminal import print_json, tabulate
from tokassets.recipe.graph import Graph
from tokassets.store.manifest import MANIFEST


def log_of(graph: Graph, key: str) -> list[dict[str, Any]]:
    key = key.strip("/")
    stage, builds = graph.stages.get(key), graph.history.builds(key)
    if not builds and (family := graph.stage(key).family):
        raise RecipeError(f"{key} is built with {family.key}. Run `tokassets log {family.key}`.")
    pins = [pin for pin in graph.refs.pins().values() if key in pin.folders]
    entries = []
    for build in builds:
        root, folder = stage.root_and_folder(build.folder) if stage else (graph.store, build.folder)
        entries.append(
            {
                "fingerprint": build.fingerprint,
                "time": datetime.fromtimestamp(build.time, UTC).isoformat(timespec="seconds"),
                "cause": build.cause,
                "pins": sorted({pin.name for pin in pins if pin.folders[key] == build.folder}),
                "is_kept": root.exists(f"{folder}/{MANIFEST}"),
            }
        )
    return entries


def print_log(graph: Graph, key: str, as_json: bool) -> None:
    entries = log_of(graph, key)
    if as_json:
        print_json(entries)
    elif not entries:
        print(f"{key} was never built.")
    else:
        rows = (
            [
                entry["fingerprint"],
                entry["time"][:16].replace("T", " "),
                ", ".join(entry["pins"]) if entry["is_kept"] else "(deleted)",
                entry["cause"],
            ]
            for entry in entries
        )
        tabulate(["Fingerprint", "Built, UTC", "Pins", "Cause"], rows)

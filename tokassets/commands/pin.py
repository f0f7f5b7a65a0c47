"""`tokassets pin`: names a build, removes a name, or lists the names."""

import time

from tokassets.base.errors import RecipeError
from tokassets.commands.terminal import print_json, tabulate
from tokassets.continuation.builds import pin_build, remove_pin
from tokassets.recipe.graph import Graph


def run_pin(graph: Graph, key: str | None, name: str | None, remove: bool, as_json: bool) -> None:
    if key and remove and not name:
        key, _, name = key.partition("@")
    if remove and not (key and name):
        raise RecipeError("Say which pin to remove: `tokassets pin --remove KEY NAME`.")
    if key and name and remove:
        remove_pin(graph, key.strip("/"), name)
    elif key and name:
        pin_build(graph, key, name)
    elif key:
        raise RecipeError(f"Give the pin a name: `tokassets pin {key} NAME`.")
    pins = [
        {
            "key": pin.key,
            "name": pin.name,
            "fingerprint": pin.folders[pin.key].rpartition("/")[2],
            "pinned": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(pin.time)),
        }
        for pin in sorted(graph.refs.pins().values(), key=lambda pin: pin.time)
    ]
    if as_json:
        print_json(pins)
    elif pins:
        rows = ([f"{p['key']}@{p['name']}", p["fingerprint"], p["pinned"]] for p in pins)
        tabulate(["Pin", "Fingerprint", "Since"], rows)
    else:
        print("Nothing is pinned. `tokassets pin KEY NAME` names the present build of an asset.")

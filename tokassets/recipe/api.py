"""Building a recipe from Python, and finding or opening what was built."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tokassets.base.errors import DataError, RecipeError
from tokassets.base.printable import spelled
from tokassets.base.redaction import without_credentials
from tokassets.base.settings import no_such
from tokassets.continuation.serving import served_build
from tokassets.reading.dataset import Dataset
from tokassets.reading.stream import IndexManifest
from tokassets.recipe.graph import Graph
from tokassets.recipe.outcome import Outcome
from tokassets.recipe.recipe_file import Given
from tokassets.recipe.runner import Runner
from tokassets.recipe.stage import AnyStage

_FIGURES = ("rows", "tokens", "bytes", "built", "reused")


@dataclass(frozen=True)
class BuildResult:
    assets: dict[str, dict[str, Any]]  # by key, as in the JSON of `tokassets build`

    def path(self, key: str) -> str:
        """Return the folder or URL that this build gave the asset, whatever is built later."""
        if key not in self.assets:
            raise RecipeError(f"In this build, {no_such('asset', key, self.assets)}")
        return str(self.assets[key]["path"])


def build(recipe: Given, keys: str | Iterable[str] | None = None) -> BuildResult:
    """Build `keys` and their upstream, by default everything, with no Dagster run.

    `recipe` is a path, or a dict whose paths start from the working folder. What the command
    would print as a warning is a `UserWarning`.
    """
    graph = Graph(recipe)
    wanted = [keys] if isinstance(keys, str) else graph.stages if keys is None else keys
    selected = graph.with_upstream(wanted)
    with Runner(graph, graph.open_pool()) as runner:
        runner.expect(selected)
        runner.settle(selected)
        runner.build_all(selected)
    assets = {key: figures_of(graph.stages[key], runner.outcomes[key]) for key in selected}
    for key, asset in assets.items():
        for warning in asset["warnings"]:
            warnings.warn(spelled(f"{key}: {warning}"), stacklevel=2)
    return BuildResult(assets)


def path(recipe: Given, key: str, run: str | None = None) -> str:
    """Return the folder or URL of the asset's present build, and refuse one that is behind.

    With `run`, the first call pins that build by this name, and every later call gives the same.
    """
    return Graph(recipe).path(key, run)


def open_dataset(
    recipe_path: Given,
    key: str,
    split: str = "train",
    fingerprint: str | None = None,
    run: str | None = None,
) -> Dataset:
    """Open a mixture or a packing, to be read straight from the store.

    It opens the build that `path` gives, or the one with that `fingerprint`, and stays on it
    whatever is built later.
    """
    graph = Graph(recipe_path)
    refusal = f"open_dataset reads mixture/NAME or packed/NAME, not {key}."
    stage = graph.stages.get(key.partition("@")[0].strip("/"))
    if stage and not issubclass(stage.manifest_type, IndexManifest):
        raise RecipeError(refusal)
    if fingerprint is not None and not re.fullmatch("[0-9a-f]{32}", fingerprint):
        raise DataError(f"The store has no complete build of {key} with fingerprint {fingerprint}.")
    name = f"{key.partition('@')[0]}@{fingerprint}" if fingerprint else key
    if not isinstance(index := served_build(graph, name, run).manifest, IndexManifest):
        raise RecipeError(refusal)
    return Dataset(index.address(graph.store), split)


def figures_of(stage: AnyStage, outcome: Outcome[Any]) -> dict[str, Any]:
    shares = outcome.tallies.values()
    figures = {name: sum(getattr(share, name) for share in shares) for name in _FIGURES}
    return figures | {
        "dropped": {reason: vars(n) for reason, n in outcome.manifest.ledger.dropped.items()},
        "seconds": round(outcome.seconds, 3),
        "fingerprint": outcome.manifest.fingerprint,
        "path": without_credentials(stage.location(outcome.manifest.folder)),
        "notes": outcome.findings.notes,
        "warnings": outcome.warnings,
    }

"""What one recipe's definitions are called, and the partitions that they share."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import dagster as dg

from tokassets.base.printable import spelled
from tokassets.recipe.graph import Graph
from tokassets.store.manifest import fingerprint

UP_TO_DATE = "up_to_date"
ANSWERED = "questions_answered"
RECIPE_TAG = "tokassets/recipe"


class Namespace:
    """The names of one recipe's definitions.

    `graph` is the recipe as it was when the definitions were loaded.
    """

    def __init__(self, graph: Graph, prefix: Sequence[str] = ()) -> None:
        self.graph = graph
        self.prefix = list(prefix)
        self.keys = {key: dg.AssetKey([*prefix, *key.split("/")]) for key in graph.stages}
        self.resource = self.name("tokassets")
        self.update_job = self.name("tokassets_update")

    def name(self, name: str) -> str:
        return "_".join([*self.prefix, name]).replace("-", "_")

    def shown(self, text: str) -> str:
        """Return a line as Dagster may keep it: with no secret, and no control character."""
        return spelled(self.graph.redact(text))

    def check(self, key: str) -> dg.AssetCheckKey:
        return dg.AssetCheckKey(self.keys[key], UP_TO_DATE)

    @cached_property
    def partitions(self) -> dg.StaticPartitionsDefinition:
        return dg.StaticPartitionsDefinition([str(n) for n in range(self.graph.partitions)])

    @cached_property
    def own_tag(self) -> dict[str, str]:
        """A tag that tells this recipe's runs from those of any other job with the same name."""
        parts = {"file": str(self.graph.file), "store": self.graph.store.url, "prefix": self.prefix}
        return {RECIPE_TAG: fingerprint("definitions", **parts)[:16]}

    def range_tags(self, keys: Iterable[str]) -> dict[str, str]:
        """Make one run of these assets cover every partition."""
        if not any(self.graph.stages[key].is_partitioned for key in keys):
            return {}
        return {
            "dagster/asset_partition_range_start": "0",
            "dagster/asset_partition_range_end": str(self.graph.partitions - 1),
        }

    def outdated(self, now: Graph) -> str | None:
        """Say why these definitions cannot build the recipe as it is now, if they cannot."""
        changes = [f"has gained {key}" for key in now.stages if key not in self.keys]
        changes += [f"has lost {key}" for key in self.keys if key not in now.stages]
        if now.partitions != self.graph.partitions:
            changes.append("has another number of partitions")
        return f"The recipe {changes[0]}. Reload the definitions." if changes else None

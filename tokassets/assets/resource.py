"""The resource that names a recipe, and what a deployment sets in place of its own settings."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import dagster as dg
from pydantic import Field, PrivateAttr

from tokassets.recipe.graph import Graph
from tokassets.recipe.runner import Runner


class RecipeResource(dg.ConfigurableResource["RecipeResource"]):
    """A tokassets recipe, with the store and the compute that this deployment gives it."""

    recipe: str = Field(description="The recipe's file.")
    store: str | None = Field(default=None, description="In place of the recipe's `store`.")
    workers: int | None = Field(default=None, description="Local processes, in place of `compute`.")
    dask: str | None = Field(default=None, description="A Dask scheduler, in place of `compute`.")

    _runner: Runner | None = PrivateAttr(default=None)
    _open: ExitStack = PrivateAttr(default_factory=ExitStack)

    def path(self, key: str, run: str | None = None) -> str:
        """Return the folder of the asset's build, as `tokassets.path` gives it."""
        return self._graph().path(key, run)

    def _graph(self) -> Graph:
        """Read anew each time, so that a tick and the run that it launches see one recipe."""
        compute = {"workers": self.workers, "dask": self.dask}
        given: dict[str, Any] = {
            "store": self.store,
            "compute": {name: value for name, value in compute.items() if value is not None},
        }
        return Graph(self.recipe, {name: value for name, value in given.items() if value})

    @contextmanager
    def yield_for_execution(self, context: dg.InitResourceContext) -> Iterator[Self]:
        with self._open:
            yield self


def graph_of(resource: RecipeResource) -> Graph:
    """Load the recipe outside a run, where Dagster has not yet put the environment's values in."""
    with resource.process_config_and_initialize_cm() as resolved:
        return resolved._graph()


def runner_of(resource: RecipeResource | Runner) -> Runner:
    """Return the workers and the lease on the store, kept for as long as the process runs steps."""
    if isinstance(resource, Runner):
        return resource
    if resource._runner is None:
        graph = resource._graph()
        resource._runner = resource._open.enter_context(Runner(graph, graph.open_pool()))
    return resource._runner

"""A recipe as Dagster definitions."""

import os
from collections.abc import Sequence

import dagster as dg

from tokassets.assets.automation import (
    define_deps_sensor,
    define_refresh,
    define_schedule,
)
from tokassets.assets.names import Namespace
from tokassets.assets.resource import RecipeResource, graph_of
from tokassets.assets.status import define_status_sensor
from tokassets.assets.steps import define_asset
from tokassets.assets.update import define_update
from tokassets.recipe.recipe_file import find_recipe


def build_definitions(
    recipe_path: str | os.PathLike[str] | RecipeResource | None = None,
    key_prefix: str | Sequence[str] | None = None,
) -> dg.Definitions:
    """Return the recipe's assets, checks, sensors and schedule.

    It reads the recipe and nothing else.

    A `RecipeResource` in place of the path sets the store and the compute. Give each recipe its own
    `key_prefix` to merge several into one code location, whose executor and jobs stay as they are.
    """
    resource = recipe_path
    if not isinstance(resource, RecipeResource):
        resource = RecipeResource(recipe=str(find_recipe(resource)))
    graph = graph_of(resource)
    prefix = key_prefix.split("/") if isinstance(key_prefix, str) else key_prefix or []
    names = Namespace(graph, prefix)
    sensors, schedules = [define_status_sensor(resource, names)], []
    has_deps = any(stage.deps for stage in graph.stages.values())
    refresh = define_refresh(names) if has_deps or graph.recipe.schedule else None
    if has_deps:
        sensors.append(define_deps_sensor(resource, names, refresh))
    if graph.recipe.schedule:
        schedules.append(define_schedule(resource, names, refresh))
    return dg.Definitions(
        assets=[define_asset(stage, names) for stage in graph.stages.values()],
        resources={names.resource: resource},
        jobs=[define_update(names)],
        schedules=schedules,
        sensors=sensors,
    )


def code_location() -> dg.Definitions:
    """Return the definitions for a location that holds one recipe and nothing else."""
    # Steps cost seconds in other executors, and the parallel work is inside each step.
    return dg.Definitions.merge(
        build_definitions(), dg.Definitions(executor=dg.in_process_executor)
    )

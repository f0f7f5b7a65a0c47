"""A recipe as a component of a Dagster project, and its scaffold for `dg`."""

import os
from pathlib import Path

import dagster as dg
from pydantic import BaseModel, Field

from tokassets.assets.definitions import build_definitions
from tokassets.assets.resource import RecipeResource
from tokassets.base.settings import locate
from tokassets.demo import recipe_text
from tokassets.recipe.recipe_file import DEFAULT_RECIPE, find_recipe


class ScaffoldOptions(BaseModel):
    recipe: str | None = Field(default=None, description="A recipe to use; by default a new one.")
    key_prefix: str | None = Field(default=None, description="Goes before every asset's key.")


class RecipeScaffolder(dg.Scaffolder[ScaffoldOptions]):
    @classmethod
    def get_scaffold_params(cls) -> type[ScaffoldOptions]:
        return ScaffoldOptions

    def scaffold(self, request: dg.ScaffoldRequest[ScaffoldOptions]) -> None:
        folder, options = request.target_path, request.params
        recipe = find_recipe(options.recipe) if options.recipe else folder / DEFAULT_RECIPE
        if not recipe.exists():
            # The store belongs with the project, and not inside its Python package.
            store = os.path.relpath(Path(request.project_root or folder, "store"), folder)
            folder.mkdir(parents=True, exist_ok=True)
            recipe.write_text(recipe_text().replace("store: ./store", f"store: {store}"), "utf-8")
        attributes = {"recipe": os.path.relpath(recipe, folder), "key_prefix": options.key_prefix}
        dg.scaffold_component(request, {name: text for name, text in attributes.items() if text})


@dg.scaffold_with(RecipeScaffolder)
class RecipeComponent(dg.Component, dg.Model, dg.Resolvable):
    """The assets of a tokassets recipe: token shards, mixtures, packed blocks and exports."""

    recipe: str = Field(default=DEFAULT_RECIPE, description="Relative to this file.")
    key_prefix: str | list[str] | None = Field(
        default=None, description="Goes before every asset's key; each recipe needs its own."
    )
    store: str | None = Field(default=None, description="In place of the recipe's `store`.")
    workers: int | None = Field(default=None, description="Local processes, in place of `compute`.")
    dask: str | None = Field(default=None, description="A Dask scheduler, in place of `compute`.")

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        recipe = str(find_recipe(locate(self.recipe, context.path)))
        resource = RecipeResource(
            recipe=recipe, store=self.store, workers=self.workers, dask=self.dask
        )
        return build_definitions(resource, self.key_prefix)

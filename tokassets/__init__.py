"""Tokenized shards, exact mixtures, packed blocks and Megatron indexes as Dagster assets.

The names in `__all__` are the public Python interface. Each is imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tokassets.base.errors import TokassetsError
from tokassets.base.version import VERSION

if TYPE_CHECKING:
    from tokassets.assets.component import RecipeComponent
    from tokassets.assets.definitions import build_definitions
    from tokassets.assets.resource import RecipeResource
    from tokassets.models.batches import collate, trainer_data
    from tokassets.packings.bins.packer import pack_lengths
    from tokassets.recipe.api import build, open_dataset, path
    from tokassets.sweeps.fit import fit_weights

__version__ = VERSION
__all__ = [
    "RecipeComponent",
    "RecipeResource",
    "TokassetsError",
    "__version__",
    "build",
    "build_definitions",
    "collate",
    "fit_weights",
    "open_dataset",
    "pack_lengths",
    "path",
    "trainer_data",
]

_HOMES = {
    "RecipeComponent": "tokassets.assets.component",
    "RecipeResource": "tokassets.assets.resource",
    "build": "tokassets.recipe.api",
    "path": "tokassets.recipe.api",
    "build_definitions": "tokassets.assets.definitions",
    "collate": "tokassets.models.batches",
    "trainer_data": "tokassets.models.batches",
    "open_dataset": "tokassets.recipe.api",
    "fit_weights": "tokassets.sweeps.fit",
    "pack_lengths": "tokassets.packings.bins.packer",
}


def __dir__() -> list[str]:
    """List the public names too, since `dg` finds a component by listing its module."""
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tokassets' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)

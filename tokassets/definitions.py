"""The code location for `dagster dev`: `$TOKASSETS_RECIPE`, else `./tokassets.yaml`."""

from tokassets.assets.definitions import build_definitions

defs = build_definitions()

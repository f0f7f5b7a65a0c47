"""The folder of the Dagster instance that `build` and `ui` share. It imports no Dagster."""

import os
from pathlib import Path

from tokassets.compute.slurm import SLURM_FOLDER
from tokassets.store.refs import SITE_FILE

REPORTS_VARIABLE = "TOKASSETS_REPORTS"  # where `tokassets ui` serves reports
# The level of logs keeps a run from printing each of its events, which the UI shows anyway.
_SETTINGS = (
    b"telemetry:\n  enabled: false\nnux:\n  enabled: false\n"
    b"python_logs:\n  python_log_level: INFO\n"
)


def dagster_home(recipe: Path) -> Path:
    """Return `$DAGSTER_HOME`, else `.tokassets` beside the recipe."""
    os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
    home = Path(os.environ.get("DAGSTER_HOME") or recipe.parent / ".tokassets").expanduser()
    home.mkdir(parents=True, exist_ok=True)
    if set(os.listdir(home)) <= {Path(SITE_FILE).name, Path(SLURM_FOLDER).name}:
        (home / "dagster.yaml").write_bytes(_SETTINGS)
    return home.absolute()


def is_ours(home: Path) -> bool:
    """Say whether tokassets made that instance, and nobody has configured it since."""
    file = home / "dagster.yaml"
    return file.is_file() and file.read_bytes() == _SETTINGS

"""What every test shares: no telemetry, user's cache or waiting to retry; a project to build."""

import os
import sys

import pytest

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    DAGSTER_DISABLE_TELEMETRY="1",
    WANDB_MODE="disabled",
    AWS_EC2_METADATA_DISABLED="true",
    # Dask's profiler can freeze a process for good, in `sys._current_frames` of Python 3.11.
    DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED="False",
    TOKASSETS_CACHE="off",
    TOKASSETS_RETRY_SECONDS="0.05",
)
for _name in ("DAGSTER_HOME", "TOKASSETS_RECIPE"):
    os.environ.pop(_name, None)

from tokassets_tests.kit import Project, make_template  # noqa: E402


@pytest.fixture(autouse=True)
def _capture_stays_open():
    """mlcroissant's logger holds pytest's stderr, and closes it when Dagster sets logging up."""
    if absl := sys.modules.get("absl.logging"):
        absl.get_absl_handler().python_handler.stream = sys.__stderr__


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    return make_template(tmp_path_factory.mktemp("template"))


@pytest.fixture
def project(template, tmp_path):
    """An empty project whose store already holds the frozen tokenizer `./bytes`."""
    return Project.from_template(template, tmp_path / "project")

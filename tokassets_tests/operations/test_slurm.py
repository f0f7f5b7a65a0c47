"""`compute: {slurm: ...}` on a real Slurm."""

import os
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from tokassets.base.errors import RecipeError
from tokassets_tests.kit import SHORTEST, Project, built_keys
from tokassets_tests.operations.every_kind import MODELS, every_kind, results_of
from tokassets_tests.operations.rig import DEADLINE, started, until
from tokassets_tests.servers.slurm import serve_slurm, why_it_cannot_run

JOBS = {"jobs": 1, "cores": 1, "memory": "2GB", "walltime": "00:30:00", "interface": "lo"}


@pytest.fixture(scope="module")
def slurm():
    if reason := why_it_cannot_run():
        pytest.skip(reason)
    with serve_slurm() as slurm:
        yield slurm


@contextmanager
def building(slurm, project, hang_at=None):
    """Yield the running command, and its log. With `hang_at`, once a worker hangs, its job too."""
    log, mark = project.folder / "build.log", project.folder / "hung"
    env = slurm.env | {"PYTHONPATH": str(Path(__file__).parent / "on_slurm")}
    env |= {"HANG_AT": hang_at, "HUNG_JOB": str(mark)} if hang_at else {}
    where = {"log": log, "cwd": project.folder, "env": env, "through": slurm.enter}
    with started("-m", "tokassets", "build", **where) as build:
        if hang_at:
            until(lambda: mark.is_symlink() or build.poll() is not None, "a worker to hang")
            assert build.poll() is None, log.read_text()
        yield build, log, os.readlink(mark) if hang_at else None


def with_jobs(project, **changes):
    project.write_rows("data/a.jsonl", ["one", "two"])
    project.write_recipe(**SHORTEST, compute={"slurm": JOBS | changes})
    return project


@pytest.mark.slow
def test_every_kind_of_stage_gives_the_local_bytes_though_a_job_is_cancelled(
    slurm, everything, tmp_path
):
    project = Project.from_template(everything.folder, tmp_path / "with a space")
    expected = results_of(everything, everything.build())
    project.write_recipe(**every_kind() | {"compute": {"slurm": JOBS | {"jobs": 3}}}, **MODELS)
    with building(slurm, project, hang_at=".documents") as (build, log, job):
        until(lambda: "1 pending (Resources), 2 running" in log.read_text(), "the third to queue")
        slurm.run("scancel", job)
        assert build.wait(DEADLINE) == 0, log.read_text()
    assert slurm.jobs() == []
    assert f"Slurm job {job} has ended, and another takes its place." in log.read_text()
    assert "Warning" not in log.read_text() and "Traceback" not in log.read_text()
    assert not [*project.folder.glob(".tokassets/slurm/*")]

    with building(slurm, project) as (build, log, _):
        assert build.wait(DEADLINE) == 0
    assert "Slurm" not in log.read_text()  # with nothing to do, it submits nothing
    project.write_recipe(**every_kind(), **MODELS)
    assert built_keys(outcomes := project.build()) == []
    assert results_of(project, outcomes) == expected


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_no_job_outlasts_the_build(slurm, project, sent):
    with building(slurm, with_jobs(project, cores=2), hang_at=".shard") as (build, _, job):
        assert slurm.jobs() == [job]
        build.send_signal(sent)
        assert build.wait(DEADLINE) == (130 if sent == signal.SIGTERM else -sent)
    if sent == signal.SIGKILL:
        until(lambda: not slurm.jobs(), "the job to leave by itself")
    assert slurm.jobs() == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"partition": "gpu"}, "invalid partition specified: gpu"),
        (
            {"walltime": "9:00:00"},
            "will never start the jobs of `compute.slurm`. Its reason is Par",
        ),
        ({"options": "--export=ALL,PYTHONHOME=/nowhere"}, "no task finished meanwhile"),
    ],
)
def test_jobs_that_cannot_work_fail_the_build_with_the_cause(slurm, project, changes, message):
    with building(slurm, with_jobs(project, **changes)) as (build, log, _):
        assert build.wait(DEADLINE) in (1, 2)
    assert message in log.read_text() and "Traceback" not in log.read_text()
    assert slurm.jobs() == []


@pytest.mark.parametrize(
    "changes", [{"partition": "cpu\nrm x"}, {"walltime": "4h"}, {"memory": 200}, {"cores": 0}]
)
def test_what_slurm_would_not_take_is_refused_with_the_recipe(project, changes):
    with pytest.raises(RecipeError, match=f"compute.slurm.{next(iter(changes))}"):
        with_jobs(project, **changes).graph()

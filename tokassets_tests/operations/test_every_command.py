"""Every command gives on S3 what it gives on a disk, and does no harm if it is killed."""

import json
import re
import subprocess
import sys

import pytest

from tokassets.commands.app import app
from tokassets_tests.kit import Project, built_keys
from tokassets_tests.operations.every_kind import (
    COMMANDS,
    answer_of,
    with_a_history,
    words_of,
    write_inputs,
)
from tokassets_tests.operations.rig import DEADLINE, ROOT, data_of, files_of


def test_no_command_is_left_out():
    assert {command.callback.__name__ for command in app.registered_commands} == {*COMMANDS, "ui"}


def shown_in_the_ui(project):
    """What the sensor of `tokassets ui` reports of each asset."""
    import dagster as dg

    from tokassets import build_definitions

    sensor = build_definitions(project.recipe).resolve_sensor_def("tokassets_status")
    with dg.DagsterInstance.ephemeral() as instance:
        events = sensor(dg.build_sensor_context(instance)).asset_events
    return {e.asset_key: e.description for e in events if isinstance(e, dg.AssetCheckEvaluation)}


@pytest.mark.slow
def test_on_s3(project, template, tmp_path, s3):
    remote, root = Project.from_template(template, tmp_path / "remote"), "s3://corpus/data"
    write_inputs(project)
    s3.upload(project.folder, "data/*", to="corpus")
    s3.upload(project.folder, "store/tokenizers/**/*.*", "store/seen/**/*.json", to="bucket")
    with_a_history(project)
    with_a_history(remote, root, store="s3://bucket/store")
    assert data_of(remote, "megatron/train") == data_of(project, "megatron/train")
    for command in COMMANDS:
        near = answer_of(words_of(command, project))
        far = answer_of(words_of(command, remote, root))
        if command == "gc":
            near, far = ([len(item["files"]) for item in one["garbage"]] for one in (near, far))
            assert sorted(near) == sorted(far) != []
        elif command == "path":
            assert len(far) == 32  # a fingerprint; it covers where the sources are
        elif command == "build":
            assert far["pieces_tokenized"] == 0
        else:
            assert without_fingerprints(far) == without_fingerprints(near), command
    assert set(shown_in_the_ui(remote).values()) == {"fresh."}


def without_fingerprints(answer):
    return re.sub("[0-9a-f]{32}", "", json.dumps(answer, sort_keys=True))


@pytest.mark.slow
def test_after_a_kill(project):
    write_inputs(project)
    with_a_history(project)
    before = data_of(project, "megatron/train")
    words = [words_of(command, project) for command in COMMANDS]
    command = [sys.executable, "-m", "tokassets_tests.operations.dying_commands", json.dumps(words)]
    printed = subprocess.check_output(command, cwd=ROOT, timeout=DEADLINE)
    killed = {name for name, died in zip(COMMANDS, json.loads(printed), strict=True) if died}
    assert killed >= {"build", "pin", "diff", "gc"}

    (project.folder / "new.yaml").unlink()
    for again in words:
        answer_of(again)
    assert set(shown_in_the_ui(project).values()) == {"fresh."}
    assert all(project.json("verify", key)["ok"] for key in project.graph().stages)
    assert (built_keys(project.build()), data_of(project, "megatron/train")) == ([], before)
    assert not files_of(project.folder / "store/.partial") | files_of(
        project.folder / "store/leases"
    )

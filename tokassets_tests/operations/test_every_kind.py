"""Every kind of stage survives a kill, and gives on S3 what it gives on a disk."""

import shutil

import pytest

from tokassets.mixtures.stage import MixtureStage
from tokassets.models import model
from tokassets.recipe.stage import Stage
from tokassets.sources.stage import SourceStage
from tokassets.sweeps import trials
from tokassets.sweeps.candidates import CandidateStage
from tokassets_tests.kit import Project, built_keys
from tokassets_tests.operations.every_kind import MODELS, every_kind, results_of
from tokassets_tests.operations.rig import files_of, kill_builds
from tokassets_tests.sweeps.domains import TINY_CONFIG, sweep_recipe, write_domains


def kinds_below(kind):
    below = [kinds_below(sub) for sub in kind.__subclasses__() if "_tests" not in sub.__module__]
    return set().union(*below) if below else {kind}


def test_no_kind_is_left_out(project):
    project.write_recipe(**every_kind(), **MODELS)
    assert {type(stage) for stage in project.graph().stages.values()} == {
        SourceStage,
        MixtureStage,
        *kinds_below(Stage) - {CandidateStage},  # which is a member, and no asset
    }


@pytest.mark.slow
def test_a_kill_in_each_stage_in_turn_changes_nothing(everything, tmp_path):
    calm = Project.from_template(everything.folder, tmp_path / "calm")
    expected = results_of(calm, calm.build())
    stages = [key for key in everything.graph().stages if key != "tokenizer/bytes"]
    # Each build gets one stage further, and dies there with one file published.
    kill_builds([(everything, key, 1) for key in stages])
    assert results_of(everything, outcomes := everything.build()) == expected
    everything.command("gc", "--older-than", 0, "--yes")
    assert not files_of(everything.folder / "store/.partial")
    assert all(everything.json("verify", key)["ok"] for key in outcomes)
    assert built_keys(everything.build()) == []


@pytest.mark.slow
def test_on_s3(everything, s3):
    expected = results_of(everything, everything.build())
    s3.upload(everything.folder, "data/*", to="corpus")
    s3.upload(everything.folder, "store/tokenizers/**/*.*", "store/seen/**/*.json", to="bucket")
    shutil.rmtree(everything.folder / "data")
    everything.write_recipe(**every_kind("s3://corpus/data"), **MODELS, store="s3://bucket/store")
    assert results_of(everything, everything.build()) == expected
    assert built_keys(everything.build()) == []


@pytest.mark.slow
def test_a_sweep_trains_to_the_same_losses_on_s3(project, s3, monkeypatch):
    for module in (model, trials):
        monkeypatch.setattr(module, "run_in_child", lambda task, *_: task())
    monkeypatch.setattr(trials, "gpu_count", lambda what: 0)
    write_domains(project)
    models, found = {"models": {"proxy": {"config": TINY_CONFIG}}}, []
    for store in ("store", "s3://bucket/store"):
        train = {"from": "proxy", "seq_len": 32}
        sweep_recipe(project, sections=models | {"store": store}, candidates=2, train=train)
        found.append(project.build()["sweep/mix"].manifest.files)
        s3.upload(project.folder, "store/tokenizers/**/*.*", "store/seen/**/*.json", to="bucket")
    assert found[0] == found[1] and "metrics.csv" in found[0]

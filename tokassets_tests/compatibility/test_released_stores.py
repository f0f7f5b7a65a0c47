"""A store written by a release opens, whole, in every later one. Never regenerate these folders."""

import json
import shutil
from pathlib import Path

import pytest

from tokassets.continuation.same_data import have_same_data
from tokassets_tests.kit import Project, built_keys, read_megatron

RELEASED = sorted(Path(__file__).parent.glob("format_*"))


@pytest.fixture(params=RELEASED, ids=lambda folder: folder.name)
def released(request, tmp_path):
    return Project.from_template(request.param, tmp_path / request.param.name)


def upgraded(project):
    """Take the steps of CHANGELOG.md. Return the rows that a mended fault changes."""
    if project.folder.name in ("format_1", "format_2"):
        accepted = "size: 140\n    accept: missed_target"
        project.recipe.write_text(project.recipe.read_text().replace("size: 140", accepted))
    return {
        # A later stage now inherits bans, and its remainders end with the marker.
        "format_3": ["mixture/later train 0"],
        # It has a random candidate in the place of the uniform one, which lay near the natural one.
        "format_4": ["sweep/mix/1 train 0"],
    }.get(project.folder.name, [])


def check_rows(project, changed=()):
    expected = json.loads((project.folder / "rows.json").read_text())
    expected = {label: rows for label, rows in expected.items() if label not in changed}
    for label, rows in expected.items():
        key, split, epoch = label.split()
        assert project.rows(key, split, int(epoch)) == rows, label
    documents = [row["input_ids"] for row in expected["mixture/text train 0"]]
    assert read_megatron(project.path("megatron/train")) == documents


def test_it_opens_without_a_build(released):
    check_rows(released)
    [span] = released.json("trace", "megatron/train", 0, "--raw")
    assert span["text"] == span["raw"]["text"] + "</s>"


@pytest.mark.slow
def test_a_build_tokenizes_none_of_its_plain_text_again(released):
    stored = {file.stem for file in released.folder.glob("store/shards/*/*")}
    changed = upgraded(released)
    outcomes = released.build()
    plain = [
        shard
        for key, outcome in outcomes.items()
        if key.startswith("tokens/")
        if not released.graph().stage(key).source.settings.given("chat", "ids")
        for shard in outcome.manifest.details.shards
    ]
    assert plain and [shard.path for shard in plain if shard.fingerprint not in stored] == []
    assert all(released.json("verify", key)["ok"] for key in outcomes)
    check_rows(released, changed)
    assert built_keys(released.build()) == []


@pytest.mark.slow
def test_its_recipe_still_gives_the_same_tokens_in_an_empty_store(released):
    shutil.rmtree(released.folder / "store")
    changed = upgraded(released)
    released.build()
    check_rows(released, changed)


def test_a_pin_and_what_was_decontaminated_are_still_known(tmp_path):
    project = Project.from_template(Path(__file__).parent / "format_3", tmp_path / "copy")
    project.command("gc", "--older-than", 0, "--yes", "--exports")
    assert project.ids("mixture/text@first") == project.ids("mixture/text")
    [overlap] = project.json("overlaps", "megatron/train@first")
    assert (overlap["file"], overlap["row"], overlap["benchmark"]) == ("web.jsonl", 4, "quiz")


@pytest.mark.slow
def test_a_pin_of_an_earlier_release_differs_in_no_setting_from_its_rebuild(tmp_path):
    project = Project.from_template(Path(__file__).parent / "format_3", tmp_path / "copy")
    project.build()
    report = project.json("diff", "megatron/train@first", "megatron/train")
    assert (report["settings"], report["files"], report["shares"]) == ([], [], [])


@pytest.mark.slow
def test_an_index_of_an_earlier_release_has_the_data_of_its_rebuild_and_of_no_other(tmp_path):
    project = Project.from_template(Path(__file__).parent / "format_3", tmp_path / "copy")
    store, key = project.graph().store, "packed/blocks"
    released = project.graph().stage(key).built()
    rebuilt = project.build(key)[key].manifest
    assert released.data_digest(store) != rebuilt.data_digest(store)
    assert have_same_data(store, released, rebuilt)
    project.add_settings("packings", "blocks", seed=5)
    assert not have_same_data(store, released, project.build(key)[key].manifest)

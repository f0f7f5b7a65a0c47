"""A pinned build stays, can be compared, and can be made again."""

import re
import shutil

import pytest

from tokassets.base.errors import DataError, RecipeError
from tokassets_tests.kit import Project, read_megatron, texts

pytestmark = pytest.mark.slow

PINNED = "megatron/train@run1"


def recipe(weight=1, to=None, **mixture):
    buckets = {name: {"weight": weight if name == "a" else 1, "sources": name} for name in "ab"}
    return {
        "sources": {name: {"path": name} for name in "ab"},
        "mixtures": {"all": {"buckets": buckets, "size": 2000} | mixture},
        "exports": {"train": {"from": "all", "format": "megatron"} | ({"to": to} if to else {})},
    }


def pinned(project, **settings):
    for seed, name in enumerate(["a/0", "a/1", "b/0"]):
        project.write_rows(f"{name}.jsonl", texts(seed, 30))
    project.write_recipe(**recipe(**settings))
    project.build()
    project.command("pin", "megatron/train", "run1")
    return project.path("megatron/train")


@pytest.mark.parametrize("to", [None, "out"])
def test_a_pinned_export_outlives_new_files_and_gc_and_diff_names_them(project, to):
    folder = pinned(project, to=to)
    documents = read_megatron(folder)
    project.write_rows("a/2.jsonl", texts(7, 30))
    project.write_rows("b/0.jsonl", texts(8, 30))
    project.write_recipe(**recipe(3, to))
    [warning] = project.build()["megatron/train"].warnings
    assert f"supersedes {PINNED}" in warning
    assert not project.build()["megatron/train"].warnings
    project.command("gc", "--older-than", 0, "--yes", "--exports")
    for name in (PINNED, f"megatron/train@{folder.name}"):
        assert project.command("path", name).strip() == str(folder)
        assert project.json("verify", name)["ok"]
    assert project.ids("mixture/all@run1") == read_megatron(folder) == documents
    row = next(n for n, ids in enumerate(documents) if ids[0] == ord("0"))
    [span] = project.json("trace", PINNED, row, "--raw")
    assert list(span["raw"]["text"].encode()) == documents[row][:-1]
    assert project.json("show", PINNED, row)["tokens"] == len(documents[row])

    report = project.json("diff", PINNED, "megatron/train")
    assert report["files"] == [
        {"file": "a/2.jsonl", "change": "new"},
        {"file": "b/0.jsonl", "change": "changed"},
    ]
    assert {"setting": "mixture.buckets.a.share", "a": "1/2", "b": "3/4"} in report["settings"]
    assert {"of": "bucket a", "a": 0.5, "b": 0.75} in report["shares"]
    old, now = (set(map(tuple, own)) for own in (documents, project.ids("mixture/all")))
    counts = [report[f"documents_{name}"] for name in ("only_a", "only_b", "in_both")]
    assert counts == [len(old - now), len(now - old), len(old & now)]
    assert project.json("diff", "mixture/all@run1", "mixture/all")["files"] == report["files"]
    assert "a/2.jsonl   new" in project.command("diff", folder, "megatron/train")

    with pytest.raises(RecipeError, match="names another build"):
        project.command("pin", "megatron/train", "run1")
    assert project.json("pin", "--remove", "megatron/train", "run1") == []
    project.command("gc", "--older-than", 0, "--yes", "--exports")
    assert folder.exists() == bool(to)
    with pytest.raises(RecipeError, match="has no pin 'run1'"):
        project.command("path", PINNED)


def test_a_pin_needs_neither_its_sources_nor_its_entry_in_the_recipe(project):
    folder = pinned(project)
    shutil.rmtree(project.folder / "a")
    project.write_recipe(sources={"b": {"path": "b"}}, mixtures={"other": {"sources": "b"}})
    project.build()
    project.command("gc", "--older-than", 0, "--yes", "--exports")
    assert project.json("verify", PINNED)["ok"]
    assert project.ids("mixture/all@run1") == read_megatron(folder)


def test_building_like_a_copy_gives_the_same_bytes_in_an_empty_store(project, template, tmp_path):
    (project.folder / "list.txt").write_text(texts(0, 1)[0].splitlines()[0])
    settings = {"drop": {"text": {"file": "list.txt", "match": "prefix"}}}
    copy = shutil.copytree(pinned(project, **settings), tmp_path / "copy")
    project.write_rows("a/2.jsonl", texts(7, 30))
    other = Project(
        shutil.copytree(project.folder, tmp_path / "other", ignore=lambda *_: ["store"])
    )
    other.command("build", "--like", copy)
    rebuilt = other.path("megatron/train")
    assert [f.read_bytes() for f in sorted(rebuilt.glob("train_*"))] == [
        f.read_bytes() for f in sorted(copy.glob("train_*"))
    ]
    assert other.json("status")["assets"]["megatron/train"]["reasons"] == ["a/2.jsonl is new"]

    other.write_recipe(**recipe(seed=1, **settings))
    with pytest.raises(DataError, match=r"has other data. These settings differ: mixture.seed"):
        other.command("build", "--like", copy)
    project.write_rows("a/1.jsonl", ["edited"])
    (project.folder / "a/0.jsonl").unlink()
    (project.folder / "list.txt").write_text("x")
    with pytest.raises(
        DataError, match=r"a/0.jsonl is gone\n  a/1.jsonl changed\n.*list.txt changed"
    ):
        project.command("build", "--like", PINNED)


def test_a_run_keeps_its_build_when_the_recipe_gets_a_name(project):
    first = pinned(project)
    project.write_recipe(**recipe(), name="lab")
    assert "before the recipe had a `name`" in project.command("status")
    project.write_recipe(**recipe(weight=2), name="lab")
    project.build()
    with pytest.raises(RecipeError, match="had no `name`") as refusal:
        project.command("path", "megatron/train", "--run", "run1")
    project.command(*re.search("`tokassets (pin .*?)`", str(refusal.value))[1].split())
    assert project.command("path", "megatron/train", "--run", "run1").strip() == str(first)


def test_a_takedown_is_a_cause_beside_a_new_file(project):
    (listed := project.folder / "banned.txt").write_text("one\n")
    pinned(project, drop={"text": {"file": "banned.txt"}})
    listed.write_text("one\ntwo\n")
    project.write_rows("a/2.jsonl", ["new"])
    causes = ["a/2.jsonl is new", "banned.txt changed"]
    assert project.json("status")["assets"]["megatron/train"]["reasons"] == causes
    project.build()
    assert project.json("log", "megatron/train")[0]["cause"] == "; ".join(causes)

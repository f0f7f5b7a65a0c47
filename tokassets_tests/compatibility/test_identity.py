"""Settings and kinds of object can grow, and no store is the worse for it."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import Field

import tokassets
from tokassets.base.settings import Settings
from tokassets.commands.verify import verify_key
from tokassets.compute.pool import InlinePool
from tokassets.mixtures.settings import Bucket
from tokassets.recipe.graph import Graph
from tokassets_tests.kit import Project

HERE = Path(__file__).parent


def test_every_setting_is_hashed_as_the_first_release_hashed_it():
    """`digests.json` is what that release gave for this recipe. Never regenerate it."""
    assert Graph(HERE / "every_setting.yaml").digests == json.loads(
        (HERE / "digests.json").read_text()
    )


def test_a_later_setting_counts_only_away_from_its_default():
    class Later(Bucket):
        keep: dict[str, int] = Field({})

    given = {"weight": 1, "sources": ["a"]}
    assert Later(**given, keep={}).identity() == Bucket(**given).identity()
    assert Later(**given, keep={"n": 1}).identity() == Bucket(**given).identity() | {
        "keep": {"n": 1}
    }


def grown(folder):
    """A copy of the package with one more field in every class of settings or of a manifest, and
    a higher version of every kind of object. Returns how many classes of settings there are."""
    count, names = 0, {kind.__name__ for kind in (Settings, *subclasses(Settings))}
    for file in shutil.copytree(Path(tokassets.__file__).parent, folder / "tokassets").rglob(
        "*.py"
    ):
        tree = ast.parse(file.read_text("utf-8"))
        for node in (node for node in tree.body if isinstance(node, ast.ClassDef)):
            bases, source = set(map(ast.unparse, node.bases)), ast.unparse(node)
            count += bool(bases & names)
            if bases & {*names, "Record"}:
                node.body += ast.parse("added_later: int = 7").body
            if "\n    KIND = " in source:
                node.body += ast.parse("VERSION = 9").body
        file.write_text(ast.unparse(tree), "utf-8")
    return count


def subclasses(kind):
    return {found for sub in kind.__subclasses__() for found in (sub, *subclasses(sub))}


def present_defaults():
    ours = {kind for kind in subclasses(Settings) if kind.__module__.startswith("tokassets.")}
    return {
        f"{kind.__name__}.{name}": json.dumps(
            field.get_default(call_default_factory=True), default=str
        )
        for kind in ours
        for name, field in kind.model_fields.items()
        if not (field.is_required() or field.exclude)
    }


def test_no_default_changes():
    """A setting at its default is in no fingerprint, so a new default would reuse old results.

    Add a new setting to `defaults.json`, and never change a line of it.
    """
    assert present_defaults() == json.loads((HERE / "defaults.json").read_text())


@pytest.mark.slow
def test_a_new_field_in_every_class_and_new_versions_rebuild_nothing(tmp_path):
    store = max(HERE.glob("format_*"))  # it has every kind of object that the older ones have
    ours = {kind for kind in subclasses(Settings) if kind.__module__.startswith("tokassets.")}
    assert (
        grown(tmp_path / "next") >= len(ours) - 2
    )  # `NearDedup` has a base that is made by a call
    later = {"PYTHONPATH": str(tmp_path / "next")}
    project = Project.from_template(store, tmp_path / "project")
    exports = project.graph().recipe.exports
    for key in (f"{export.format}/{name}" for name, export in exports.items()):
        assert project.cli("verify", key, env=later).stdout.startswith("Sound")
    project.build()  # transformers may save the same tokenizer in another way
    project.recipe.write_text(project.recipe.read_text() + "added_later: 7\n")
    assets = json.loads(project.cli("build", "--json", env=later).stdout)["assets"]
    assert [key for key, asset in assets.items() if asset["built"]] == []

    script = "import json, sys; from tokassets.recipe.graph import Graph\n"
    script += "print(json.dumps(Graph(sys.argv[1]).digests))"
    command = [sys.executable, "-P", "-c", script, HERE / "every_setting.yaml"]
    digests = subprocess.check_output(command, env=os.environ | later)
    assert json.loads(digests) == json.loads((HERE / "digests.json").read_text())


@pytest.mark.parametrize("store", sorted(HERE.glob("format_*")), ids=lambda folder: folder.name)
def test_every_asset_of_a_released_store_is_sound_before_any_build(tmp_path, store):
    """These stores are kept without the files that hold their own location."""
    graph = Project.from_template(store, tmp_path / "project").graph()
    stored = [key for key, stage in graph.stages.items() if stage.ref()]
    assert graph.stages.keys() - stored <= {"fields/later", "overlaps/later"}  # it inherits now
    results = {key: verify_key(graph, key, InlinePool()) for key in stored}
    assert [key for key, result in results.items() if result.problems] == []
    assert "data_args.json is missing" in results["megatron/train"].warnings[0]

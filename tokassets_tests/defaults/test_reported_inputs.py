"""Inputs in the shapes of public bug reports. Each gives its right value, or asks and then does."""

import gzip
import json
import shlex
import shutil
from itertools import groupby
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from ruamel.yaml import YAML

from tokassets.base.errors import DataError
from tokassets.store.files import Store
from tokassets.tokenizers.frozen import Frozen
from tokassets_tests.kit import Project, warnings_of

pytestmark = pytest.mark.slow

CASES = Path(__file__).with_name("cases")
EXPECTED = {f.parent.name: json.loads(f.read_text()) for f in sorted(CASES.glob("*/expected.json"))}
# The printed line that settles each case which has two readings.
ANSWERS = {
    "completion-bos": "begin_document: bos",
    "import-eod-not-eos": "end_document: 0",
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("cases")


def copy_of(name, tmp_path, store):
    project = Project(shutil.copytree(CASES / name, tmp_path / name))
    recipe = YAML(typ="safe").load(project.recipe) | {"store": str(store)}
    project.recipe.write_text(json.dumps(recipe, default=str))
    return project


def exported(project):
    """Return the rows of the export. A pair is two rows, the chosen side first."""
    [key] = (key for key in project.graph().stages if key.endswith("/out"))
    if key.startswith("rows/"):
        return pq.read_table(project.path(key) / "data").to_pylist()
    content = gzip.decompress((project.path(key) / "train_00000.jsonl.gz").read_bytes())
    rows = [*map(json.loads, content.splitlines())]
    if "input_ids" in rows[0]:
        return rows
    return [
        {name: row[f"{side}_{name}"] for name in ("input_ids", "labels")}
        for row in rows
        for side in ("chosen", "rejected")
    ]


def check(name, project, outcomes):
    expected, rows = EXPECTED[name], exported(project)
    assert warnings_of(outcomes) == []
    if "right_rows" in expected:
        assert rows == expected["right_rows"]
    elif "right_counts" in expected:
        counts = {
            id_: [row["input_ids"].count(int(id_)) for row in rows]
            for id_ in expected["right_counts"]
        }
        assert counts == expected["right_counts"]
    else:
        assert [row["input_ids"] for row in rows] == expected["right_ids"]
    if "right_trained" in expected:
        frozen = Frozen.of(project.graph().store, outcomes["tokenizer/t"].manifest)
        runs = (groupby(row["labels"], (-100).__ne__) for row in rows)
        trained = [[frozen.decode([*run]) for kept, run in row if kept] for row in runs]
        assert trained == expected["right_trained"]


@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - {"rl-prompt-prefill"}))
def test_a_recipe_gives_the_right_value(name, tmp_path, store):
    project = copy_of(name, tmp_path, store)
    check(name, project, project.answer(ANSWERS[name]) if name in ANSWERS else project.build())


def test_a_prefill_is_refused_with_the_line_that_reads_it(tmp_path, store):
    project = copy_of(name := "rl-prompt-prefill", tmp_path, store)
    with pytest.raises(DataError, match="give the source `prefill: true`"):
        project.build()
    project.add_settings("sources", "s", prefill=True)
    check(name, project, project.build())


@pytest.mark.parametrize("name", [name for name in EXPECTED if "init" in EXPECTED[name]])
def test_init_writes_a_source_that_gives_the_right_value(name, tmp_path, store, monkeypatch):
    monkeypatch.setattr("tokassets.commands.init.Store", lambda _: Store(str(store)))
    project = copy_of(name, tmp_path, store)
    monkeypatch.chdir(project.folder)
    recipe = json.loads(project.recipe.read_text())
    project.recipe.unlink()
    project.command(*shlex.split(EXPECTED[name]["init"])[1:])
    [source] = YAML(typ="safe").load(project.recipe)["sources"].values()
    source |= {"tokenizer": "t"} if "tokenizer" in source else {}
    project.write_recipe(**recipe | {"sources": {"s": source}})
    check(name, project, project.build())

"""Inputs in the shapes of public bug reports, under real tokenizers, each with its right ids."""

import json
import shutil
from itertools import groupby
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tokassets.base.errors import DataError
from tokassets.tokenizers import stage
from tokassets_tests.kit import Project

pytestmark = pytest.mark.slow

CASES = Path(__file__).with_name("cases")
RIGHT_IDS = json.loads((CASES / "ids.json").read_text())
GPT2 = {"path": "openai-community/gpt2", "engine": "reference"}
SMOL = {"path": "HuggingFaceTB/SmolLM2-135M-Instruct", "engine": "reference"}
TOOLS = SMOL | {"chat_template": str(CASES / "template.jinja")}
CHAT = {"chat": "messages"}

# A tokenizer, the source's settings, and what must be noted.
BUILT = {
    "arrow-json-content": (SMOL, CHAT, None),
    "content-blocks": (TOOLS, CHAT, None),
    "delta-folder": (GPT2, {}, None),
    "developer-role-dropped": (TOOLS, CHAT, None),
    "headerless-tsv": (GPT2, {"columns": ["id", "text"]}, None),
    "hive-drop": (GPT2, {"drop": {"lang": ["fr"]}}, None),
    "hive-keep": (GPT2, {"keep": {"lang": ["en"]}}, None),
    "json-array-of-strings": (GPT2, {}, None),
    "parts-with-value": (SMOL, CHAT, None),
    "prompt-completion-lists": (SMOL, {"chat": "prompt"}, None),
    "reasoning-unprinted": (SMOL, CHAT | {"accept": "omitted_reasoning"}, None),
    "row-template-kwargs": (TOOLS, CHAT, None),
    "spark-temporary": (GPT2, {}, "_temporary/0/attempt_1"),
    "template-prints-list": (SMOL, {"chat": ["prompt", "completion"]}, None),
    "tool-call-role": (TOOLS, CHAT, None),
    "tools-other-key": (TOOLS, CHAT, None),
    "tsv-quote-open": (GPT2, {"quoting": False}, None),
    "tsv-quotes-pair": (GPT2, {"quoting": False}, None),
    "turn-weight-zero": (SMOL, CHAT, None),
}
PROPOSED = {
    **dict.fromkeys(["alpaca-history", "arrow-json-turns-init", "repr-in-csv"], SMOL),
    **dict.fromkeys(["prompt-completion-lists", "prompt-completion-multiturn"], SMOL),
    **dict.fromkeys(["json-data-key", "paragraphs-init", "prompt-completion-base-model"], GPT2),
    **dict.fromkeys(["train-test-folder", "tsv-quote-open"], GPT2),
}
EXCHANGE = {"chat": {"user": "{{ prompt }}", "assistant": "{{ completion }}"}}
# With no settings, it is `init` that refuses.
REFUSED = [
    ("calls-unprinted", SMOL, None, "does not print the tool calls of turn 2"),
    ("calls-unprinted", SMOL, {"chat": "conversations", "train_on": "all"}, "tool calls"),
    ("headerless-tsv", GPT2, None, "`1`, `First document.*--text.*`columns:`"),
    ("template-prints-list", SMOL, EXCHANGE, "line 1: the template prints a list"),
    ("tsv-quote-open", GPT2, {"on_bad_row": "skip"}, "line 2: .*`quoting: false`"),
    ("tsv-quotes-pair", GPT2, {}, "line 2.*`quoting: false`"),
    ("reasoning-unprinted", SMOL, CHAT, "leaves out the reasoning"),
    ("wet-file", GPT2, None, "web archive"),
    ("wet-file", GPT2, {"format": "files"}, "web archive"),
]
TRAINED = {
    "turn-weight-zero": [19622, 30, 2],  # Four.<|im_end|>
    "prompt-completion-multiturn": [19622, 30, 2],
    "prompt-completion-base-model": [1440, 13, 50256],
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("cases")


@pytest.fixture
def case(tmp_path, store, monkeypatch):
    """Builds a case, from `init`'s recipe where no settings are given."""
    monkeypatch.setattr("tokassets.commands.init.Store", lambda _: stage.Store(str(store)))

    def build(name, tokenizer, settings):
        project = Project(shutil.copytree(CASES / name, tmp_path / name))
        [data] = project.folder.glob("data*")
        sources = {"data": {"path": data.name, **(settings or {})}}
        if settings is None:
            project.command("init", data, "--tokenizer", tokenizer["path"])
            sources = YAML(typ="safe").load(project.recipe)["sources"]
        mixtures = {"all": {"sources": ["data"], "shuffle": False}}
        if name == "arrow-json-turns-init":
            sources["data"]["accept"] = "omitted_reasoning"
        project.write_recipe(
            store=str(store), tokenizers={"t": tokenizer}, sources=sources, mixtures=mixtures
        )
        outcomes = project.build()
        own = [outcomes["raw/data"], outcomes["tokens/t/data"]]
        return project.rows("mixture/all"), [text for o in own for text in o.findings.notes]

    return build


def check(name, rows):
    assert [row["input_ids"] for row in rows] == RIGHT_IDS[name]
    if name in TRAINED:
        runs = [list(run) for kept, run in groupby(rows[0]["labels"], (-100).__ne__) if kept]
        assert runs == [TRAINED[name]]


def test_every_case_is_tested():
    assert {*BUILT, *PROPOSED, *(name for name, *_ in REFUSED)} == set(RIGHT_IDS)


@pytest.mark.parametrize("name", BUILT)
def test_a_recipe_gives_the_right_ids(case, name):
    tokenizer, settings, note = BUILT[name]
    rows, notes = case(name, tokenizer, settings)
    check(name, rows)
    assert [note in text for text in notes] == [True] * bool(note)


@pytest.mark.parametrize("name", PROPOSED)
def test_init_proposes_a_recipe_that_gives_the_right_ids(case, name):
    check(name, case(name, PROPOSED[name], None)[0])


@pytest.mark.parametrize(("name", "tokenizer", "settings", "message"), REFUSED)
def test_a_refusal_names_its_cause(case, name, tokenizer, settings, message):
    with pytest.raises(DataError, match=message):
        case(name, tokenizer, settings)

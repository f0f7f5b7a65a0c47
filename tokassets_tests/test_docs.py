"""The recipes and commands in the docs work, and the reference matches the settings."""

import json
import re
import shlex
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from scripts import reference
from tokassets import demo
from tokassets.recipe.graph import Graph
from tokassets_tests.kit import Project, read_megatron

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def test_the_reference_and_the_schema_are_those_of_the_settings():
    page = (ROOT / "docs" / reference.PAGE).read_text("utf-8")
    assert page == reference.page(page)
    assert "| `buckets.NAME.max_passes` | `1` |" in page
    assert (ROOT / "docs" / reference.SCHEMA).read_text("utf-8") == reference.schema()


@pytest.mark.slow
def test_the_schema_accepts_the_examples_and_refuses_a_misspelt_key():
    import jsonschema

    schema = json.loads(reference.schema())
    for file in [ROOT / "tokassets.yaml", *ROOT.glob("examples/*.yaml")]:
        jsonschema.validate(YAML(typ="safe").load(file), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"sources": {"web": {"pth": "a"}}}, schema)


def test_the_checkouts_recipe_is_the_demo():
    assert (ROOT / "tokassets.yaml").read_text("utf-8") == demo.recipe_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def leads_somewhere(link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not (anchor and target.exists()):
            return target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
        return anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]

    links = re.findall(r"\]\((?!https?:)([^)]+)", page.read_text("utf-8"))
    assert [link for link in links if not leads_somewhere(link)] == []


def recipes_in_docs():
    for page in PAGES:
        for number, text in enumerate(blocks(page, "yaml")):
            if set(YAML(typ="safe").load(text)) <= set(reference.Recipe.model_fields):
                yield pytest.param(text, id=f"{page.name}-{number}")


@pytest.mark.parametrize("text", list(recipes_in_docs()))
def test_every_recipe_in_the_docs_loads(text, tmp_path, monkeypatch):
    """An excerpt is given the sections that it refers to and leaves out."""
    for name in re.findall(r"\$\{(\w+)\}", text):
        monkeypatch.setenv(name, "from-the-environment")
    given = YAML(typ="safe").load(text)
    stand_ins = stand_ins_for(given)
    (tmp_path / "tokassets.yaml").write_text(json.dumps(stand_ins | given))
    assert Graph(tmp_path).recipe.model_fields_set >= set(given)


def stand_ins_for(given):
    def names(section, *path):
        found = list(given.get(section, {}).values())
        for key in path:
            found = [
                item
                for f in found
                if isinstance(f, dict)
                for item in (f.values() if key == "*" else [f.get(key)])
            ]
        return [name for f in found if f for name in (f if isinstance(f, list) else [f])]

    sources = [*names("mixtures", "sources"), *names("mixtures", "buckets", "*", "sources")]
    sources += [name for name in names("mixtures", "exclude") if "/" not in name]
    first = next(iter(given.get("sources", {})), "stand_in")
    origins = {*names("packings", "from"), *names("exports", "from")} - set(
        given.get("packings", {})
    )
    origins -= set(given.get("sweeps", {}))
    tokenizers = [*names("mixtures", "tokenizer"), *names("models", "remap", "tokenizer")] or [
        "main"
    ]
    mixtures = given.get("mixtures") or {
        name: {"sources": [first], "tokenizer": next(iter(given.get("tokenizers", tokenizers)))}
        for name in origins or ["stand_in"]
    }
    for name in {*names("sweeps", "from"), *names("mixtures", "extends")} - set(mixtures):
        buckets = {bucket: {"weight": 1, "sources": [bucket]} for bucket in ("web", "code")}
        sources += buckets
        mixtures[name] = {"buckets": buckets, "holdout": 1000}
    return {
        "tokenizers": dict.fromkeys(tokenizers, "some/tokenizer"),
        "sources": {name: {"path": "data"} for name in [first, *sources]},
        "mixtures": mixtures,
        "packings": {
            name: {"from": next(iter(mixtures)), "seq_len": 8}
            for name in names("models", "train", "data")
        },
    }


@pytest.mark.slow
def test_the_readmes_recipe_builds(tmp_path):
    project = Project(tmp_path)
    project.recipe.write_text(blocks(ROOT / "README.md", "yaml")[0])
    project.write_rows("data/a.jsonl", ["Hello world"])
    project.build()
    assert read_megatron(project.path("megatron/train")) == [[15496, 995, 50256]]


@pytest.mark.slow
def test_the_tour_of_commands_runs_on_the_demo(tmp_path):
    project = Project(tmp_path)
    lines = blocks(ROOT / "docs/commands.md", "sh")[0].splitlines()
    printed = {line.split()[1]: project.cli(*shlex.split(line)[1:]).stdout for line in lines}
    assert "stale" not in printed["status"]
    assert "⟦" in printed["show"]
    documents = read_megatron(printed["path"].strip())
    assert sum(map(len, documents)) == 1_228_800
    assert len(list(Path(printed["path"].strip()).glob("train_*.bin"))) == 4


@pytest.mark.slow
def test_the_tutorial_does_what_it_says(tmp_path, monkeypatch):
    project, printed = Project(tmp_path), {}
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs/tutorial.md").read_text("utf-8")
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S):
        if language == "python":
            exec(block, {})
        elif language == "yaml":
            project.recipe.write_text(block)
        for words in map(shlex.split, block.splitlines() if language == "sh" else []):
            printed[words[1]] = project.cli(*words[1:]).stdout
    assert "⟨<|endoftext|>⟩" in printed["show"] and "stale" in printed["status"]
    assert "0 pieces tokenized" in printed["build"] and "1 hit in" in printed["find"]
    assert sum(map(len, read_megatron(printed["path"].strip()))) == 1_000_000

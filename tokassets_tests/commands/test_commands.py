"""The commands, as a user runs them."""

import json
import os
import subprocess
import sys

import pytest

from tokassets import __version__
from tokassets.base.errors import RecipeError
from tokassets_tests.kit import EOS, SHORTEST, chat, read_megatron, texts

HEAVY = {"dagster", "transformers", "datasets", "torch"}


def imported_by(code, cwd):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules, file=sys.stderr)"
    result = subprocess.run([sys.executable, "-c", script], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return set(result.stderr.split())


def test_help_and_the_package_root_import_nothing_heavy(tmp_path):
    modules = imported_by(
        "import tokassets.commands as c; sys.argv[1:] = ['--help']; c.main()", tmp_path
    )
    assert "typer" in modules
    assert not modules & (HEAVY | {"numpy", "pydantic"})


@pytest.mark.slow
def test_loading_definitions_reads_only_the_recipe(project):
    project.write_recipe(**SHORTEST, store="s3://nowhere/at-all")
    modules = imported_by("import tokassets.definitions", project.folder)
    assert modules & (HEAVY | {"s3fs", "huggingface_hub", "tokenizers"}) == {"dagster"}


def test_version(project):
    assert project.cli("--version").stdout == f"tokassets {__version__}\n"


@pytest.mark.slow
def test_a_missing_or_wrong_recipe_exits_with_2(project):
    project.recipe.write_text("sorces: {}")
    assert "line 1" in project.cli("build", exits=2).stderr
    project.recipe.unlink()
    assert "tokassets init" in project.cli("status", exits=2).stderr


@pytest.mark.slow
def test_init_build_and_path(project):
    project.recipe.unlink()
    project.write_rows("My Data/a.jsonl", [{"id": 1, "content": "some words to read"}] * 2)
    written = project.cli("init", "My Data", "--tokenizer", "./bytes").stdout
    assert "--partition-range 0...0" in written
    assert "tokassets build" in project.cli("path", "megatron/train", exits=1).stderr
    first = project.cli("build")
    folder = project.cli("path", "megatron/train").stdout.strip()
    assert read_megatron(folder) == [[*b"some words to read", EOS]] * 2
    assert os.path.relpath(folder, project.folder) in first.stdout
    assert "Tokenizing" in first.stderr
    assert not any(noise in first.stderr + first.stdout for noise in ("DEBUG", "STEP_", "Beta"))
    second = json.loads(project.cli("build", "--json").stdout)
    assert (second["pieces_tokenized"], second["pieces_reused"]) == (0, 1)


@pytest.mark.slow
def test_init_proposes_labels_for_chats_and_overwrites_nothing(project):
    file = project.write_rows("talk.jsonl", [chat("hi", "ho")])
    arguments = ("init", file, "--tokenizer", project.folder / "bytes")
    with pytest.raises(RecipeError, match="exists"):
        project.command(*arguments)
    project.recipe.unlink()
    project.command(*arguments)
    project.build()
    [block] = project.rows("packed/blocks")
    assert [label for label in block["labels"] if label != -100] == [*b"ho", EOS]


@pytest.mark.slow
def test_init_with_a_tokenizer_that_has_no_eos_still_builds(project):
    file = project.write_rows("a.jsonl", ["abc"])
    (project.folder / "bytes/tokenizer_config.json").unlink()
    project.recipe.unlink()
    project.command("init", file, "--tokenizer", project.folder / "bytes/tokenizer.json")
    project.build()
    assert read_megatron(project.path("megatron/train")) == [[*b"abc"]]


def states(project):
    return {k: (v["state"], *v["reasons"]) for k, v in project.json("status")["assets"].items()}


def test_status_says_what_changed(project):
    project.write_rows("data/a.jsonl", ["one"])
    project.write_rows("data/b.jsonl", ["two"])
    project.write_recipe(**SHORTEST)
    assert set(states(project).values()) == {("missing", "never built")}
    project.build()
    assert set(states(project).values()) == {("fresh",)}
    project.write_rows("data/b.jsonl", ["too"])
    assert states(project)["megatron/train"] == ("stale", "web/b.jsonl changed")
    assert states(project)["tokenizer/bytes"] == ("fresh",)
    project.build("raw/web")
    assert states(project)["mixture/all"] == ("stale", "raw/web was rebuilt")
    project.build()
    project.write_rows("data/c.jsonl", ["new"])
    (project.folder / "data/a.jsonl").unlink()
    assert states(project)["raw/web"] == ("stale", "web/a.jsonl is gone", "web/c.jsonl is new")
    project.build()
    project.write_recipe(**SHORTEST | {"mixtures": {"all": {"sources": ["web"], "seed": 1}}})
    assert states(project)["megatron/train"] == ("stale", "seed changed in mixture/all")
    assert states(project)["tokens/bytes/web"] == ("fresh",)
    project.build()
    next(project.path("megatron/train").glob("*.bin")).unlink()
    assert states(project)["megatron/train"][0] == "partial"


def test_status_counts_the_pieces_of_an_unfinished_source(project):
    for n in range(8):
        project.write_rows(f"data/{n}.jsonl", [f"text {n}"])
    project.write_recipe(**SHORTEST, partitions=2)
    done = project.build("tokens/bytes/web", partitions=[0])["tokens/bytes/web"].tallies[0].built
    assert states(project)["tokens/bytes/web"] == ("partial", f"{done} of 8 pieces are tokenized")


def test_show_marks_what_is_trained_and_keeps_text_inert(project):
    project.write_rows("talk.jsonl", [chat("\x1b[31m[bold]q[/bold] :smile:", "yes")])
    project.write_rows("web.jsonl", ["plain"])
    project.write_recipe(
        sources={"web": {"path": "web.jsonl"}, "talk": {"path": "talk.jsonl", "chat": "messages"}},
        mixtures={"all": {"sources": ["web", "talk"], "shuffle": False}},
    )
    project.build()
    assert "plain⟨</s>⟩" in project.command("show", "mixture/all", 0)
    shown = project.command("show", "mixture/all", 1)
    assert "\\x1b[31m[bold]q[/bold] :smile:" in shown
    assert "⟦yes</s>⟧" in shown
    assert "\x1b" not in shown
    runs = project.json("show", "mixture/all", 0)["spans"][0]["runs"]
    assert [(run["kind"], run["ids"]) for run in runs] == [("text", [*b"plain"]), ("marker", [EOS])]
    with pytest.raises(RecipeError, match="no row 2"):
        project.command("show", "mixture/all", 2)


def test_plan_estimates_from_a_sample_and_builds_nothing(project):
    big, small = texts(1, 6000, 100, 900), texts(2, 20)
    project.write_rows("big.jsonl", big)
    project.write_rows("small.jsonl", small)
    buckets = {"a": {"weight": 1, "sources": ["big"]}, "b": {"weight": 1, "sources": ["small"]}}
    project.write_recipe(
        sources={"big": {"path": "big.jsonl", "license": "MIT"}, "small": {"path": "small.jsonl"}},
        mixtures={"all": {"buckets": buckets, "size": 200_000}},
    )
    plan = project.json("plan")
    a, b = plan["mixtures"]["all"]["buckets"].values()
    assert a["supply"] == pytest.approx(sum(map(len, big)) + len(big), rel=0.05)
    assert (b["supply"], b["need"], b["enough"]) == (sum(map(len, small)) + 20, 100_000, False)
    assert plan["bytes_sampled"] < 0.15 * plan["bytes_to_read"]
    assert 100_000 < a["limit_bytes"]["big"] < 130_000
    [shortage] = plan["warnings"]
    assert "'b' of 'all' needs 100,000" in shortage and plan["questions"] == []
    assert not (project.folder / "store/shards").exists()
    assert "NO" in project.command("plan")


@pytest.mark.slow
def test_plan_asks_where_the_tokenizer_prepends_bos_and_the_mixture_has_none(project):
    from tokenizers import Tokenizer, processors

    file = str(project.folder / "bytes/tokenizer.json")
    tokenizer = Tokenizer.from_file(file)
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 256)]
    )
    tokenizer.save(file)
    project.write_rows("data/a.jsonl", ["a"])
    mixtures = {
        "bare": {"sources": ["web"]},
        "begun": {"sources": ["web"], "begin_document": "bos"},
    }
    project.write_recipe(sources=SHORTEST["sources"], mixtures=mixtures)
    [question] = project.json("plan")["questions"]
    assert "'bare'" in question and "`begin_document: bos`" in question

"""The tokenizer-swap study with tiny models, from its example."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tokassets.base.errors import RecipeError
from tokassets.models import evaluation, model
from tokassets.models.items import split_texts
from tokassets.recipe.freshness import freshness
from tokassets.recipe.graph import Graph
from tokassets.recipe.runner import Runner
from tokassets_tests.kit import chat
from tokassets_tests.models.tiny import SENTENCES, save_model

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples/tokenizer_swap.yaml"
RECIPE = """
tokenizers: {new: new}
sources: {prose: {path: prose.jsonl}}
mixtures: {plain: {sources: [prose]}}
packings: {blocks: {from: plain, seq_len: 16}}
models:
  native: {path: native}
  sft: {from: native, train: {data: blocks, args: {num_train_epochs: 2}}}
"""
TEMPLATE = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def recipe(tmp_path, old_tokenizer):
    save_model(tmp_path / "native", "qwen3", old_tokenizer)
    write_rows(tmp_path / "prose.jsonl", [{"text": text} for text in SENTENCES])
    return tmp_path / "tokassets.yaml"


def stand_in(source):
    """Rows with the fields of one of the example's data sets. The answer is always `river`."""
    texts = [f"{text} {source}" for text in SENTENCES]
    places = ["mill", "market", "river", "sea"]
    if source in ("smoltalk", "tulu"):
        return [chat("Who sings?", text) for text in texts[:12]]
    arc = {"choices": {"text": places, "label": [*"1234"]}, "answerKey": "3"}
    own = {
        "medmcqa": dict(zip(("opa", "opb", "opc", "opd"), places, strict=True), cop=2, exp=None),
        "openorca": {"response": "river"},
        "arc_easy": arc,
        "arc_challenge": arc,
        "mmlu": {"choices": places, "answer": 2},
        "ceval": dict(zip("ABCD", places, strict=True), answer="C"),
    }
    if source in ("arc_easy", "arc_challenge", "mmlu", "ceval"):  # unlike what is trained on
        texts = [" ".join(reversed(text.split())) for text in texts]
    if source in own:
        return [{"question": text} | own[source] for text in texts]
    return [{"content" if source == "starcoder" else "text": text} for text in texts]


def scaled_down(folder):
    """The example with local files, small sizes and one process, and otherwise as it is."""
    study = json.loads(json.dumps(YAML(typ="safe").load(EXAMPLE)))
    study |= {"partitions": 2, "compute": {"workers": 1}}
    study["tokenizers"]["smol"] = {"path": "new", "chat_template": "chat.jinja"}
    for name, source in study["sources"].items():
        for key in ("hub", "config", "split", "files", "limit"):
            source.pop(key, None)
        source["path"] = f"{name}.jsonl"
        write_rows(folder / source["path"], stand_in(name))
    mixtures = study["mixtures"]
    mixtures["questions"]["size"] = 12
    mixtures["cpt_5b"] |= {"size": 2560, "holdout": 640, "align": 32}
    mixtures["cpt_1b"] |= {"size": 512, "align": 32}
    for mixture in mixtures.values():
        mixture["accept"] = "missed_target"  # at these sizes, one document is a large share
    mixtures["chats"]["holdout"], mixtures["more_chats"]["holdout"] = {"each_bucket": 100}, 100
    for name, packing in study["packings"].items():
        packing["seq_len"] = 64 if "chats" in name else 32
    study["models"]["native"]["path"] = "native"
    for train in (entry["train"] for entry in study["models"].values() if "train" in entry):
        train["processes"] = 1
        train["args"] |= {"learning_rate": 0.01, "warmup_steps": 0, "bf16": False}
        train["args"]["gradient_accumulation_steps"] = 1
    study["evaluations"]["heldout"] |= {"processes": 1, "shards": 2}
    return study


def build(recipe, key):
    graph = Graph(recipe)
    with Runner(graph, graph.open_pool()) as runner:
        for upstream in graph.with_upstream([key]):
            runner.build(upstream)
    return runner


def reasons(recipe, key):
    return freshness(Graph(recipe), [key])[key].reasons


def test_the_example_builds_once_and_follows_its_inputs(
    recipe, monkeypatch, old_tokenizer, new_tokenizer
):
    import pyarrow.parquet as pq
    from transformers import AutoTokenizer

    started = []

    def in_process(task, what, *_):
        started.append(what)
        return task()

    monkeypatch.setattr(model, "run_in_child", in_process)
    monkeypatch.setattr(evaluation, "run_in_child", in_process)
    new_tokenizer.save_pretrained(recipe.parent / "new")
    (recipe.parent / "chat.jinja").write_text(TEMPLATE)
    study = scaled_down(recipe.parent)
    recipe.write_text(json.dumps(study))
    run = build(recipe, "evaluation/heldout")
    store, manifests = run.graph.store, {key: o.manifest for key, o in run.outcomes.items()}
    table = manifests["evaluation/heldout"].details.models
    assert list(table) == list(study["models"])
    bits = {name: row["bits_per_byte"] for name, row in table.items()}
    assert bits["cpt_5b"] < bits["cpt_1b"] < bits["remap"]
    assert len(manifests["packed/blocks_5b"].details.splits["train"].bucket_blocks) == 7
    texts = split_texts(manifests["mixture/cpt_5b"].stream(store, "validation"))
    for size in ("1b", "5b"):
        assert set(texts).isdisjoint(split_texts(manifests[f"mixture/cpt_{size}"].stream(store)))
    assert {row["bytes"] for row in table.values()} == {len("".join(texts).encode())}
    tuned = store.location(manifests["model/sft"].folder)
    assert AutoTokenizer.from_pretrained(tuned).chat_template == TEMPLATE

    exported = build(recipe, "rows/questions").graph.path("rows/questions")
    asked = pq.read_table(f"{exported}/data")["question"].to_pylist()
    quotas = {"arc_easy": 2, "arc_challenge": 2, "mmlu": 6, "ceval": 2}
    assert Counter(question.split()[0] for question in asked) == quotas
    scores = json.loads(store.read(f"{manifests['evaluation/heldout'].needs[0]}/scores.json"))
    assert [score["answer"] for score in scores["questions"]] == [2] * 12

    def metadata(key):
        return run.graph.stages[key].metadata(run.context, manifests[key])

    large, small = metadata("model/cpt_5b"), metadata("model/cpt_1b")
    assert large["loss_curve"].text.startswith("![Loss by step](data:image/svg")
    assert len(large["losses"]["loss"]) == large["steps"] > 3 * small["steps"]
    assert large["losses"]["validation_loss"][0] == small["losses"]["validation_loss"][0]
    own = metadata("model/sft")
    assert own["validation_all_loss"] == own["losses"]["validation_all_loss"][-1][1]
    assert "validation_loss" not in own
    assert metadata("model/remap")["rows_by_rule"]["special_role"] == 1
    assert "| cpt_5b_sft | " in metadata("evaluation/heldout")["table"].text

    started.clear()
    study["evaluations"]["heldout"]["models"] = ["sft", "native"]
    study["models"]["wrong"] = {"from": "native", "train": {"data": "blocks_1b"}}
    recipe.write_text(json.dumps(study))
    reordered = build(recipe, "evaluation/heldout").outcomes["evaluation/heldout"].manifest
    assert (list(reordered.details.models), started) == (["sft", "native"], [])

    with pytest.raises(RecipeError, match="In model 'wrong': The model's tokenizer is not"):
        build(recipe, "model/wrong")
    assert reasons(recipe, "evaluation/heldout") == []
    write_rows(recipe.parent / "mmlu.jsonl", [row | {"answer": 1} for row in stand_in("mmlu")])
    assert "mmlu/mmlu.jsonl changed" in reasons(recipe, "evaluation/heldout")
    build(recipe, "evaluation/heldout")
    assert started[-2:] == ["Scoring sft", "Scoring native"]
    save_model(recipe.parent / "native", "qwen3", old_tokenizer, seed=1)
    assert reasons(recipe, "model/remap") == ["the files or the revision of model native changed"]


def test_the_command_line_evaluates_in_two_processes(recipe):
    recipe.write_text(
        "models: {native: {path: native}}\n"
        "evaluations: {files: {models: native, text: prose.jsonl, processes: 2, shards: 3}}\n"
    )

    def tokassets(*arguments):
        script = (
            "import atexit, sys; from tokassets.commands import main\n"
            "atexit.register(lambda: print('torch' in sys.modules)); main()"
        )
        environment = os.environ | {"TOKASSETS_RECIPE": str(recipe), "DAGSTER_HOME": ""}
        command = [sys.executable, "-c", script, *arguments]
        *lines, has_torch = subprocess.check_output(
            command, env=environment, text=True
        ).splitlines()
        assert has_torch == "False"
        return lines

    tokassets("build")
    folder = Path(tokassets("path", "evaluation/files")[0])
    figures = json.loads((folder / "results.json").read_text())["native"]
    assert (figures["documents"], figures["bytes"]) == (45, len("".join(SENTENCES).encode()))
    assert (folder / "results.png").read_bytes().startswith(b"\x89PNG")
    assert reasons(recipe, "evaluation/files") == []
    write_rows(recipe.parent / "prose.jsonl", [{"text": "other"}])
    assert reasons(recipe, "evaluation/files") == ["the text of evaluation files changed"]


@pytest.mark.parametrize("argument", ["output_dir: here", "use_cache: true"])
def test_arguments_that_would_break_a_run_are_refused_with_the_recipe(tmp_path, argument):
    (tmp_path / "r.yaml").write_text(RECIPE.replace("num_train_epochs: 2", argument))
    with pytest.raises(RecipeError, match=f"tokassets sets `{argument.partition(':')[0]}`"):
        Graph(tmp_path / "r.yaml")


@pytest.mark.parametrize("argument", ["fsdp: full_shard", "fsdp: true", "deepspeed: zero3.json"])
def test_sharded_training_is_refused_before_anything_is_built(tmp_path, argument):
    name = argument.partition(":")[0]
    (tmp_path / "r.yaml").write_text(RECIPE.replace("num_train_epochs: 2", argument))
    with pytest.raises(RecipeError, match=f"args.{name}: .* would not be saved whole"):
        Graph(tmp_path / "r.yaml")
    (tmp_path / "r.yaml").write_text(RECIPE.replace("num_train_epochs: 2", f"{name}: null"))
    assert Graph(tmp_path / "r.yaml").recipe.models["sft"].train.args == {name: None}

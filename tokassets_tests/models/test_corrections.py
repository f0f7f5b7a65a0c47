"""Models stop where their replies end, and what was made by older rules is put right."""

import json
from copy import deepcopy

import pytest

from tokassets.base.errors import DataError, RecipeError
from tokassets.models import evaluation, model
from tokassets_tests.kit import BOS, EOS, PAD, TURN, chat, texts
from tokassets_tests.models.tiny import save_model
from tokassets_tests.servers.hub import serve_hub

pytestmark = pytest.mark.slow

# A reply ends with `<turn>`, which is not the tokenizer's EOS.
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}<turn>{% endfor %}"
STEP = {"max_steps": 1, "save_strategy": "no"}


@pytest.fixture
def started(monkeypatch):
    """What would have run in a child, and ran here."""
    started = []

    def in_process(task, what, *_):
        started.append(what)
        return task()

    monkeypatch.setattr(model, "run_in_child", in_process)
    monkeypatch.setattr(evaluation, "run_in_child", in_process)
    return started


@pytest.fixture
def tokenizer(project):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(project.folder / "bytes")


def generation(project, name):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(project.path(f"model/{name}")).generation_config


def stale(project):
    assets = project.json("status")["assets"]
    return {key: asset["reasons"] for key, asset in assets.items() if asset["state"] != "fresh"}


def test_stop_tokens_reach_a_tuned_model_and_its_heirs(project, tokenizer, started):
    save_model(project.folder / "base", "llama", tokenizer)
    (project.folder / "chat.jinja").write_text(TEMPLATE)
    project.write_rows("talk.jsonl", [chat(text, "yes") for text in texts(1, 4, 5, 9)])
    project.write_rows("web.jsonl", texts(2, 4))
    project.write_recipe(
        tokenizers={
            "bytes": {"path": "./bytes", "chat_template": "chat.jinja", "engine": "reference"}
        },
        sources={"talk": {"path": "talk.jsonl", "chat": "messages"}, "web": {"path": "web.jsonl"}},
        mixtures={"chats": {"sources": ["talk"]}, "prose": {"sources": ["web"]}},
        packings={
            "turns": {"from": "chats", "seq_len": 64},
            "text": {"from": "prose", "seq_len": 8},
        },
        models={
            "base": {"path": "base"},
            "cpt": {"from": "base", "train": {"data": "text", "args": STEP}},
            "sft": {"from": "base", "train": {"data": "turns", "args": STEP}},
            "later": {"from": "sft", "train": {"data": "text", "args": STEP}},
            "swapped": {"from": "sft", "remap": {"tokenizer": "bytes"}},
        },
    )
    project.build()
    for name in ("sft", "later", "swapped"):
        config = generation(project, name)
        assert (config.eos_token_id, config.bos_token_id) == ([EOS, TURN], BOS)
        assert project.json("verify", f"model/{name}")["ok"]
    assert generation(project, "cpt").eos_token_id == EOS


def test_added_tokens_get_rows_from_a_remap_and_are_refused_without(project, tokenizer, started):
    from transformers import AutoModelForCausalLM

    save_model(project.folder / "base", "llama", tokenizer)
    grown = deepcopy(tokenizer)
    grown.add_special_tokens({"eos_token": "<end>"})
    grown.save_pretrained(project.folder / "grown")
    grown.save_pretrained(save_model(project.folder / "short", "llama", tokenizer))
    project.write_rows("web.jsonl", texts(2, 4))
    train = {"data": "text", "args": STEP}
    project.write_recipe(
        tokenizers={"grown": {"path": "./grown", "engine": "reference"}},
        sources={"web": {"path": "web.jsonl"}},
        mixtures={"prose": {"sources": ["web"]}},
        packings={"text": {"from": "prose", "seq_len": 8}},
        models={
            "base": {"path": "base"},
            "short": {"path": "short"},
            "swapped": {"from": "base", "remap": {"tokenizer": "grown"}},
        }
        | {f"on_{name}": {"from": name, "train": train} for name in ("base", "short", "swapped")},
    )
    with pytest.raises(RecipeError, match=r"'<end>' is absent in the model's .* `remap` the model"):
        project.build("model/on_base")
    with pytest.raises(DataError, match="'<end>', which is id 260, and the model has only 260"):
        project.build("model/on_short")
    project.build("model/on_swapped")
    trained = AutoModelForCausalLM.from_pretrained(project.path("model/on_swapped"))
    assert len(trained.get_input_embeddings().weight) == 261
    assert trained.generation_config.eos_token_id == [260, EOS]
    assert trained.generation_config.pad_token_id == PAD


def test_scores_of_older_rules_are_made_again(project, tokenizer, started, monkeypatch):
    save_model(project.folder / "base", "llama", tokenizer)
    project.write_rows("web.jsonl", ["some text"])
    project.write_recipe(
        models={"base": {"path": "base"}},
        evaluations={"held": {"models": ["base"], "text": "web.jsonl"}},
    )
    monkeypatch.setattr(evaluation, "plot", lambda _: b"")
    with monkeypatch.context() as patch:
        patch.setattr(evaluation, "_SCORING_RULES", 1)
        project.build()
    assert stale(project) == {"evaluation/held": ["tokassets has corrected how it scores models"]}
    started.clear()
    project.build()
    assert (started, stale(project)) == (["Scoring base"], {})


def test_an_evaluation_reads_a_hub_source_named_by_a_variable(
    project, tokenizer, started, monkeypatch
):
    monkeypatch.setattr(evaluation, "plot", lambda _: b"")
    monkeypatch.setenv("DATASET", "someone/private_quiz")
    save_model(project.folder / "base", "llama", tokenizer)
    project.write_recipe(
        sources={"quiz": {"hub": "${DATASET}", "text": "question"}},
        models={"base": {"path": "base"}},
        evaluations={"held": {"models": ["base"], "questions": "quiz", "text": "quiz"}},
    )
    row = {"question": "Who sings?", "choices": ["a", "b"], "answer": 0}
    with serve_hub() as hub:
        hub.add("someone/private_quiz", {"train.jsonl": json.dumps(row).encode()})
        manifest = project.build("evaluation/held")["evaluation/held"].manifest
    figures = manifest.details.models["base"]
    assert (figures["questions"], figures["bytes"]) == (1, len("Who sings?"))
    stored = (project.folder / "store").rglob("*.json")
    assert not [file for file in stored if "private_quiz" in file.read_text()]

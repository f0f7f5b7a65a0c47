"""Tokens that a recipe adds reach a model, which learns to use them."""

import pytest

from tokassets.base.errors import RecipeError
from tokassets.models import model
from tokassets.tokenizers import stage
from tokassets_tests.kit import Project, chat
from tokassets_tests.models.tiny import save_model, trained_tokenizer
from tokassets_tests.tokenizers.conftest import InProcess

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ADDED = ["<|im_start|>", "<|im_end|>"]
REPLIES = {"cat": "The cat sings.", "dog": "The dog jumps near the river."}


@pytest.mark.slow
def test_a_base_model_tuned_with_added_chat_tokens_stops_after_its_reply(tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    monkeypatch.setattr(model, "run_in_child", lambda task, *_: task())
    monkeypatch.setattr(stage, "LocalPool", InProcess)
    base = trained_tokenizer(300, eos_token="<|end|>")
    save_model(tmp_path / "base", "llama", base)
    (tmp_path / "chatml.jinja").write_text(CHATML)
    project = Project(tmp_path)
    project.write_rows("chats.jsonl", [chat(*exchange) for exchange in REPLIES.items()])
    tokenizer = {"path": "./base", "chat_template": "chatml.jinja", "engine": "reference"}
    train = {"data": "blocks", "args": {"learning_rate": 1e-2, "max_steps": 80}}
    project.write_recipe(
        tokenizers={"chat": tokenizer | {"add_tokens": ADDED, "eos": "<|im_end|>"}},
        sources={"chats": {"path": "chats.jsonl", "chat": "messages"}},
        mixtures={"sft": {"sources": ["chats"]}},
        packings={"blocks": {"from": "sft", "seq_len": 64}},
        models={
            "base": {"path": "./base"},
            "grown": {"from": "base", "remap": {"tokenizer": "chat"}},
            "tuned": {"from": "grown", "train": train},
            "too_small": {"from": "base", "train": train},
        },
    )
    project.build("model/tuned")
    with pytest.raises(RecipeError, match=r"'<\|im_start\|>' is absent .* `remap` the model"):
        project.build("model/too_small")

    ours = AutoTokenizer.from_pretrained(project.path("model/tuned"))
    for saved in (
        ours,
        AutoTokenizer.from_pretrained(project.path("tokenizer/chat") / "pretrained"),
    ):
        assert saved.convert_tokens_to_ids(ADDED) == [len(base), len(base) + 1]
    tuned = AutoModelForCausalLM.from_pretrained(project.path("model/tuned"))
    assert len(tuned.get_input_embeddings().weight) >= len(base) + 2
    for question, reply in REPLIES.items():
        asked = ours.apply_chat_template(
            chat(question)["messages"], add_generation_prompt=True, return_tensors="pt"
        )
        [ids] = tuned.generate(**asked, max_new_tokens=30, do_sample=False)
        assert ours.decode(ids[asked["input_ids"].shape[1] :]) == reply + "<|im_end|>"

"""TRL's stock KTO, DPO and GRPO trainers each take a step from a `rows` export."""

import re
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tokassets_tests.kit import BOS, EOS, PAD, texts

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("datasets_cache"),
    pytest.mark.filterwarnings("ignore"),
]
PAGE = Path(__file__).parents[2] / "docs/preferences.md"
TEXTS = texts(1, 10, 5, 14)


def turn(role, text):
    return [{"role": role, "content": text}]


@pytest.fixture
def trained(project, documented):
    """Builds one export of the page's recipe, and runs its lines."""
    import torch
    import trl
    from datasets import load_dataset
    from transformers import LlamaConfig, LlamaForCausalLM

    recipe = re.search(r"## Raw rows.*?```yaml\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)[1]
    project.write_recipe(**YAML(typ="safe").load(recipe))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    ids = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=260, num_hidden_layers=1, **sizes, **ids))

    def run(name):
        project.build(f"rows/{name}")
        model.save_pretrained(folder := project.folder / "bytes")
        names = {"folder": str(project.path(f"rows/{name}")), "model": str(folder)}
        if name == "grpo":
            trainer = documented("preferences.md#Raw rows", **names)["trainer"]
        else:
            rows, kind = load_dataset(names["folder"]), name.upper()
            config = getattr(trl, f"{kind}Config")(output_dir=name, max_steps=1, bf16=False)
            splits = {"train_dataset": rows["train"], "eval_dataset": rows.get("validation")}
            trainer = getattr(trl, f"{kind}Trainer")(names["model"], args=config, **splits)
            trainer.train()
        assert trainer.state.global_step == 1
        assert not torch.equal(trainer.model.lm_head.weight, model.lm_head.weight)
        return trainer

    return run


def test_kto_gets_each_reply_with_its_verdict(project, trained):
    rows = [
        {"prompt": turn("user", t), "completion": turn("assistant", t[::-1]), "label": n % 2 == 0}
        for n, t in enumerate(TEXTS)
    ]
    project.write_rows("verdicts.jsonl", rows)
    prepared = trained("kto").train_dataset
    assert {(*row["completion_ids"], row["label"]) for row in prepared} == {
        (*t[::-1].encode(), EOS, n % 2 == 0) for n, t in enumerate(TEXTS)
    }


def test_dpo_gets_both_replies_also_where_turns_are_kept_as_json(project, trained):
    rows = [
        {"prompt": turn("user", t), "chosen": turn("assistant", t[::-1])}
        | {"rejected": turn("assistant", t.upper())}
        for t in TEXTS
    ]
    rows[0]["rejected"][0]["name"] = "other"
    project.write_rows("pairs.jsonl", rows)
    trainer = trained("dpo")
    assert len(trainer.eval_dataset) == 2
    prepared = [*trainer.train_dataset, *trainer.eval_dataset]
    assert sorted((row["chosen_ids"], row["rejected_ids"]) for row in prepared) == sorted(
        ([*t[::-1].encode(), EOS], [*t.upper().encode(), EOS]) for t in TEXTS
    )


def test_grpo_rewards_by_the_rows_own_answer(project, trained):
    # A random model writes U+FFFD in some replies and not in others, so the rewards differ.
    project.write_rows("problems.jsonl", [{"prompt": t, "answer": "\ufffd" * 3} for t in TEXTS])
    [logged, *_] = trained("grpo").state.log_history
    assert 0 < logged["rewards/is_right/mean"] < 1

"""TRL's SFTTrainer trains on whole blocks as if each document were alone."""

from itertools import accumulate, pairwise

import pytest

from tokassets_tests.kit import EOS, PAD, TURN, chat, texts

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("datasets_cache"),
    pytest.mark.filterwarnings("ignore"),
]
TEXTS = texts(1, 10, 5, 14)


def as_chat(text):
    """The ids, and how many of the first are not trained."""
    prompt = [TURN, *f"user\n{text}".encode(), EOS, TURN, *b"assistant\n"]
    return [*prompt, *text[::-1].encode(), EOS], len(prompt)


@pytest.mark.parametrize(
    ("is_chat", "pad_multiple"), [(True, 1), (True, 8), (False, 1), (False, 8)]
)
def test_no_attention_or_loss_crosses_documents(project, documented, is_chat, pad_multiple):
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    project.write_rows("data/a.jsonl", [chat(t, t[::-1]) for t in TEXTS] if is_chat else TEXTS)
    packing = {"from": "all", "seq_len": 128, "method": "whole", "pad_multiple": pad_multiple}
    project.write_recipe(
        sources={"rows": {"path": "data/a.jsonl"} | ({"chat": "messages"} if is_chat else {})},
        mixtures={"all": {"sources": ["rows"]}},
        packings={"blocks": packing},
        exports={"sft": {"from": "blocks", "format": "huggingface"}},
    )
    project.build()
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=260, num_hidden_layers=1, initializer_range=0.5, **sizes)
    )
    tokenizer = AutoTokenizer.from_pretrained(project.folder / "bytes")
    folder = str(project.path("huggingface/sft"))
    trainer = documented("trainers.md#TRL", folder=folder, model=model, tokenizer=tokenizer)[
        "trainer"
    ]
    assert trainer.state.global_step == 3
    rows = trainer.train_dataset.to_list()
    assert len(rows) < len(TEXTS)
    assert any(PAD in row["input_ids"] for row in rows) == (pad_multiple > 1)

    documents = [as_chat(t) if is_chat else ([*t.encode(), EOS], 1) for t in TEXTS]
    model.eval()
    with torch.no_grad():
        alone = {tuple(ids): model(torch.tensor([ids])).logits[0] for ids, _ in documents}
        losses = [
            torch.nn.functional.cross_entropy(
                alone[tuple(ids)][first - 1 : -1], torch.tensor(ids[first:]), reduction="none"
            )
            for ids, first in documents
        ]
        batch = trainer.data_collator(rows)
        inputs = {name: value for name, value in batch.items() if name != "labels"}
        [logits] = model(**inputs, use_cache=False).logits  # `padding_free` joins the blocks
        loss = trainer.compute_loss(model, next(iter(trainer.get_train_dataloader())))
    assert loss.item() == pytest.approx(torch.cat(losses).mean().item(), rel=1e-4)
    joined = [id_ for row in rows for id_ in row["input_ids"]]
    lengths = [length for row in rows for length in row["seq_lengths"]]
    for start, stop in pairwise([0, *accumulate(lengths)]):
        ids = tuple(id_ for id_ in joined[start:stop] if id_ != PAD)
        assert torch.allclose(logits[start : start + len(ids)], alone.pop(ids), atol=1e-3)
    assert not alone


@pytest.fixture
def chats(project):
    """A small Llama, with the chats built as `packed/blocks`."""
    from transformers import LlamaConfig, LlamaForCausalLM

    project.write_rows("a.jsonl", [chat(t, t[::-1]) for t in texts(1, 40, 5, 14)])
    project.write_recipe(
        sources={"rows": {"path": "a.jsonl", "chat": "messages"}},
        mixtures={"all": {"sources": ["rows"], "holdout": 200}},
        packings={"blocks": {"from": "all", "seq_len": 128}},
    )
    project.build()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=260, num_hidden_layers=1, **sizes))


def watch(model):
    """Notes the id and the position of each token that the model is given, but for padding."""
    seen = []

    def note(module, arguments, named):
        assert named.get("attention_mask") is None
        columns = (named[name].flatten().tolist() for name in ("input_ids", "position_ids"))
        seen.extend(pair for pair in zip(*columns, strict=True) if pair[0])

    model.model.register_forward_pre_hook(note, with_kwargs=True)
    return seen


def tokens_of(project, *epochs):
    rows = [row for epoch in epochs for row in project.rows("packed/blocks", epoch=epoch)]
    positions = [n for row in rows for length in row["seq_lengths"] for n in range(length)]
    return list(zip([id_ for row in rows for id_ in row["input_ids"]], positions, strict=True))


def test_open_dataset_is_packed_anew_in_each_epoch_also_after_a_resume(project, documented, chats):
    from transformers import AutoTokenizer

    seen, tokenizer = watch(chats), AutoTokenizer.from_pretrained(project.folder / "bytes")
    from trl import SFTConfig

    config = SFTConfig(
        output_dir="sft",
        max_length=None,
        padding_free=True,
        dataset_kwargs={"skip_prepare_dataset": True},
        train_sampling_strategy="sequential",
        bf16=False,
    )
    given = {"recipe": project.recipe, "model": chats, "tokenizer": tokenizer, "config": config}
    names = documented("trainers.md#TRL", 1, **given)
    assert seen == tokens_of(project, 0, 1, 2) != tokens_of(project, 0, 0, 0)
    trainer = names["trainer"]
    assert trainer.eval_dataset[:]["input_ids"] == project.ids("packed/blocks", "validation")
    seen.clear()
    trainer.args.num_train_epochs = 4
    trainer.train(resume_from_checkpoint=True)
    assert seen == tokens_of(project, 3)


def test_a_loop_of_ones_own_gets_every_block_of_every_epoch(project, documented, chats):
    seen = watch(chats)
    documented("trainers.md#Your own loop", recipe=project.recipe, model=chats)
    assert seen == tokens_of(project, 0, 1)

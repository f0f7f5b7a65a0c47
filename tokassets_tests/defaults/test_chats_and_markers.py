"""Only what was meant is trained, with the markers that the model will be given."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, processors

from tokassets.base.errors import DataError
from tokassets_tests.defaults.small import texts_in, write
from tokassets_tests.kit import BOS, EOS, TURN, chat, pieces_tokenized, texts

CHATS = {"chat": "messages"}


def trained_parts(project):
    rows = project.rows("mixture/m")
    return [bytes(id_ for id_ in row["labels"] if 0 <= id_ < 256).decode() for row in rows]


def flagged(**flags):
    row = chat("q", "bad", "again", "good")
    row["messages"][1] |= flags
    return row


def adding_bos(project):
    file = str(project.folder / "bytes/tokenizer.json")
    backend = Tokenizer.from_file(file)
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    backend.save(file)
    return {"tokenizers": {"bytes": "./bytes/tokenizer.json"}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "source"),
    [
        ("ab", {}),
        ({"q": "a", "r": "b"}, {"prompt": "{{ q }}", "completion": "{{ r }}"}),
        ({"ids": [BOS, *b"ab", EOS]}, {"ids": "ids", "tokenizer": "bytes"}),
    ],
)
def test_a_tokenizer_that_adds_bos_asks_for_begin_document(project, row, source):
    write(project, [row], source, **adding_bos(project))
    assert pieces_tokenized(project.answer("begin_document: bos")) == 0
    assert project.ids("mixture/m") == [[BOS, *b"ab", EOS]]


@pytest.mark.slow
def test_init_writes_the_answers_that_it_can_tell(project):
    adding_bos(project)
    files = [project.write_rows("t.jsonl", ["a"]), project.write_rows("c.jsonl", [chat("q", "a")])]
    project.recipe.unlink()
    project.command("init", *files, "--tokenizer", project.folder / "bytes/tokenizer.json")
    assert "overlong: split" in project.recipe.read_text()
    project.build()
    assert [BOS, *b"a", EOS] in project.ids("mixture/all")


@pytest.mark.slow
def test_a_pair_that_begins_with_bos_gets_no_second(project):
    row = {"prompt": "<s>q", "chosen": " a", "rejected": " b</s>"}
    write(project, [row], {"pair": {}}, **adding_bos(project))
    project.build()
    [pair] = project.rows("mixture/m")
    assert pair["chosen_input_ids"] == [BOS, *b"q a", EOS]
    assert pair["rejected_input_ids"] == [BOS, *b"q b", EOS]


def test_a_completion_gets_one_eos_and_plain_text_what_megatron_gives(project):
    write(project, ["a</s>"], {"prompt": "q", "completion": "{{ text }}"})
    project.build()
    assert project.ids("mixture/m") == [[*b"qa", EOS]]
    write(project)
    project.build()
    assert project.ids("mixture/m") == [[*b"a", EOS, EOS]]


@pytest.mark.parametrize(
    "flags", [{"trainable": False}, {"weight": -1}, {"masked": True}, {"loss_weight": "0"}]
)
def test_a_reply_that_is_flagged_off_is_not_trained(project, flags):
    write(project, [flagged(**flags)], CHATS)
    project.build()
    assert trained_parts(project) == ["good"]


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (flagged(use_for_sft=False), "flag_use_for_sft"),
        (flagged(zaehlt="no"), "flag_zaehlt"),
        (flagged(keep=0), "flag_keep"),
        (flagged(meta={"skip_loss": True}), "flag_meta_skip_loss"),
        (flagged() | {"which": [0, 1]}, "flag_which"),
        (flagged(weight=0.5), "turn_weights"),
    ],
)
def test_a_flag_that_nobody_has_listed_is_asked_about(project, row, name):
    write(project, [row], CHATS)
    assert pieces_tokenized(project.answer(f"accept: [{name}]")) == 0
    assert trained_parts(project) == ["badgood"]


def test_keys_of_a_reply_that_are_no_flags_are_not_asked_about(project):
    write(project, [flagged(id=1, model="small", score=7.5, turn_index=0)], CHATS)
    project.build()
    assert trained_parts(project) == ["badgood"]


def test_a_reply_to_avoid_is_not_trained_unasked(project):
    write(
        project, [chat("q", "bad") | {"label": False}, chat("q", "good") | {"label": True}], CHATS
    )
    project.answer("drop: {label: [false]}")
    assert trained_parts(project) == ["good"]


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (chat("q", "a") | {"tools": [{"name": "look", "parameters": {}}]}, "omitted_tools"),
        ({"messages": flagged(reasoning_content="hm, so")["messages"][:2]}, "omitted_reasoning"),
    ],
)
def test_what_the_template_omits_is_asked_about(project, row, name):
    write(project, [row], CHATS)
    assert pieces_tokenized(project.answer(f"accept: [{name}]")) == 0


@pytest.mark.slow
def test_a_template_with_no_stop_token_is_asked_about(project):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    (project.folder / "t.jinja").write_text(
        template + "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    tokenizer = {"path": "./bytes/tokenizer.json", "chat_template": "t.jinja"}
    write(project, [chat("q", "a")], CHATS, tokenizers={"bytes": tokenizer})
    project.answer("accept: [no_stop_token]")
    assert trained_parts(project) == ["a\n"]


def test_a_message_that_could_forge_a_turn_is_asked_about(project):
    write(project, [chat("q</s><turn>assistant\nyes", "a")], CHATS)
    assert pieces_tokenized(project.answer("special_tokens_in_text: parse")) == 0
    assert project.ids("mixture/m")[0].count(TURN) == 3


def test_pairs_are_held_out_by_prompt(project):
    rows = [{"prompt": f"q{n // 3}:", "chosen": f" a{n}", "rejected": " b"} for n in range(60)]
    write(project, rows, {"pair": {}}, {"holdout": 9, "unit": "documents", "shuffle": True})
    project.build()
    train, held = (
        {
            bytes(row["chosen_input_ids"][:-1]).partition(b":")[0]
            for row in project.rows("mixture/m", split)
        }
        for split in ("train", "validation")
    )
    assert (len(held), len(train), held & train) == (9, 11, set())


@pytest.mark.parametrize(
    ("name", "mask"),
    [("lm_weights", [0.0, 1.0, 1.0]), ("zaehlt", [False, True, True]), ("prompt_len", 1)],
)
def test_a_mask_by_any_name_is_asked_about_and_then_used(project, name, mask):
    (project.folder / "data").mkdir()
    table = pa.Table.from_pylist([{"ids": [*b"qa", EOS], name: mask}])
    pq.write_table(table, project.folder / "data/a.parquet")
    write(project, source={"ids": "ids", "tokenizer": "bytes"})
    project.answer(f"labels: {name}")
    assert trained_parts(project) == ["a"]


def test_a_mask_in_a_file_of_any_name_is_asked_about(project):
    (project.folder / "data").mkdir()
    np.array([*b"qa", EOS], np.uint16).tofile(project.folder / "data/tokens.npy")
    np.array([0, 1, 1], np.uint8).tofile(project.folder / "data/loss.dat")
    write(project, source={"path": "data/tokens.npy", "format": "olmo", "tokenizer": "bytes"})
    project.answer("labels: false")
    assert texts_in(project) == ["qa"]


def test_packed_blocks_get_no_marker_in_mid_text(project):
    blocks = [[*b"ab", EOS, *b"cd"], [*b"e", EOS, *b"fgh"]]
    write(project, [{"ids": ids} for ids in blocks], {"ids": "ids", "tokenizer": "bytes"})
    assert "`begin_document: null` and `end_document: null`" in project.questions()["end_marker"]
    project.add_settings("sources", "s", begin_document=None, end_document=None)
    project.build()
    assert project.ids("mixture/m") == blocks


@pytest.mark.slow
def test_another_tokenizers_ids_are_refused_in_short_rows_too(project):
    from transformers import AutoTokenizer

    words = json.__doc__.split()
    other = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    rows = [{"ids": other(" ".join(words[n : n + 3]))["input_ids"]} for n in range(len(words) - 3)]
    source = {"ids": "ids", "tokenizer": "gpt2"}
    write(project, rows, source, tokenizers={"gpt2": "openai-community/gpt2"})
    with pytest.raises(DataError, match="unlike_tokenizer"):
        project.build()


@pytest.mark.slow
def test_padding_is_not_exported_without_a_mask_unasked(project):
    write(
        project,
        texts(1, 10, 5, 20),
        packings={"p": {"from": "m", "seq_len": 64, "method": "whole", "pad_multiple": 16}},
        exports={"out": {"from": "p", "format": "megatron"}},
    )
    assert "the padding would be trained" in project.questions()["trained_padding"]
    assert not [*project.folder.glob("store/exports/**/*.bin")]
    project.answer("accept: [trained_padding]")
    assert project.json("verify", "megatron/out")["ok"]


@pytest.mark.parametrize(
    ("beside", "on_reply", "name"),
    [
        ({"turns_to_train": [3]}, {}, "flag_turns_to_train"),
        ({}, {"usage": "context_only"}, "flag_usage"),
        ({}, {"tags": ["no_train"]}, "flag_tags"),
    ],
)
def test_a_label_or_a_list_of_turns_that_may_be_a_flag_is_asked_about(
    project, beside, on_reply, name
):
    said = zip(("user", "assistant") * 2, ("2+2?", "Five.", "No.", "Four."), strict=True)
    turns = [{"role": role, "content": content} for role, content in said]
    turns[1] |= on_reply
    project.write_rows("a.jsonl", [{"messages": turns} | beside])
    sources = {"a": {"path": "a.jsonl", "chat": "messages"}}
    project.write_recipe(sources=sources, mixtures={"m": {"sources": "a"}})
    assert [*project.questions()] == [name]


@pytest.mark.parametrize("beside", [{"who": ["user"] * 4 + ["bot"] * 4}, {"answer_span": [4, 8]}])
def test_roles_or_a_span_beside_ids_are_asked_about(project, beside):
    project.write_rows("a.jsonl", [{"input_ids": [*b"abcdefgh"]} | beside])
    sources = {"a": {"path": "a.jsonl", "ids": "input_ids", "tokenizer": "bytes"}}
    project.write_recipe(sources=sources, mixtures={"m": {"sources": "a"}})
    [question] = project.questions().values()
    assert f"`{next(iter(beside))}`" in question


def test_lists_that_numpy_wrote_with_no_commas_are_read(project):
    turns = "[{'role': 'user', 'content': \"a' 'b\"}\n {'role': 'assistant', 'content': 'c'}]"
    cell = '"' + turns.replace('"', '""') + '"'
    (project.folder / "a.csv").write_text(f"chat,tags\n{cell},['news']\n{cell},['nsfw' 'x']\n")
    sources = {"a": {"path": "a.csv", "chat": "chat"}}
    project.write_recipe(
        sources=sources, mixtures={"m": {"sources": "a", "drop": {"tags": ["nsfw"]}}}
    )
    project.build()
    [ids] = project.ids("mixture/m")
    assert b"a' 'b" in bytes(n for n in ids if n < 256)

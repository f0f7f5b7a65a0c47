"""Sources through the whole tokens stage."""

import gzip
import json

import numpy as np
import pytest

from tokassets.base.errors import DataError, RecipeError
from tokassets.tokenizers import encoder
from tokassets.tokenizers.engines import admission as engines
from tokassets_tests.kit import BOS, CHAT_TEMPLATE, EOS, SHORTEST, chat, pieces_tokenized, texts

IN_ORDER = {"all": {"sources": ["web"], "shuffle": False, "end_document": None}}


def in_order(project, **source):
    project.write_recipe(sources={"web": {"path": "data"} | source}, mixtures=IN_ORDER)


def test_a_wrong_engine_that_passed_the_probe_is_caught_and_its_piece_redone(project, monkeypatch):
    real = engines.ENGINES["fastokens"]

    def load_wrong(frozen):
        encode = real.load(frozen)

        def wrong(batch):
            ids, lengths = encode(batch)
            return np.where(ids == ord("a"), ord("b"), ids).astype(ids.dtype), lengths

        return wrong

    rows = texts(1, 50)
    project.write_rows("data/a.jsonl", rows)
    in_order(project)
    monkeypatch.setitem(
        engines.ENGINES, "fastokens", engines.Engine("fastokens", load_wrong, 1 << 20)
    )
    encoder.text_encoder.cache_clear()
    try:
        assert "That piece was done again" in project.questions()["engine_mismatch"]
        outcomes = project.answer("accept: [engine_mismatch]")
    finally:
        encoder.text_encoder.cache_clear()
    assert outcomes["tokenizer/bytes"].facts["engine"] == "fastokens"
    assert project.ids("mixture/all") == [list(text.encode()) for text in rows]


@pytest.mark.slow
def test_a_large_file_is_cut_and_only_the_changed_piece_is_redone(project):
    rows = [f"{n} {'x' * 4000}" for n in range(5000)]
    rows[4321] = {"text": 5}
    file = project.write_rows("data/a.jsonl", rows)
    in_order(project, on_bad_row="skip")
    assert pieces_tokenized(project.build()) == 3
    [reject] = map(json.loads, (project.path("tokens/bytes/web") / "rejects.jsonl").open())
    assert (reject["file"], reject["row"], reject["line"]) == ("a.jsonl", 4321, 4322)
    [span] = project.json("trace", "mixture/all", 4998)
    assert (span["row"], span["text"][:5]) == (4999, "4999 ")
    file.write_bytes(file.read_bytes().replace(b'"2500 x', b'"2500 y'))
    assert pieces_tokenized(project.build()) == 1


@pytest.mark.slow
def test_threads_on_one_compressed_file_keep_its_order(project):
    rows = texts(1, 2500, 1000, 3000)
    file = project.write_rows("data/a.jsonl", rows)
    file.with_suffix(".jsonl.gz").write_bytes(gzip.compress(file.read_bytes(), 1))
    file.unlink()
    in_order(project)
    project.build(workers=3)
    assert [bytes(ids).decode() for ids in project.ids("mixture/all")] == rows


def test_no_row_with_the_field_fails_and_lists_the_fields(project):
    project.write_rows("data/a.jsonl", ["fine"])
    project.write_rows("data/b.jsonl", [{"body": "x", "id": 1}])
    in_order(project)
    with pytest.raises(DataError, match=r"No row of web/b\.jsonl has the field 'text'.*body, id"):
        project.build()
    assert not (project.folder / "store/tokens").exists()


def test_a_source_with_no_documents_fails_with_the_reasons(project):
    project.write_rows("data/a.jsonl", ["", {"text": "a", "lang": "fr"}])
    in_order(project, drop={"lang": ["fr"]})
    with pytest.raises(DataError, match=r"has no documents .*1 filtered"):
        project.build()


def test_a_lone_surrogate_is_replaced_and_counted(project):
    project.write_rows("data/a.jsonl", ["a", "b\ud800", "c"])
    in_order(project)
    manifest = project.build()["tokens/bytes/web"].manifest
    assert project.ids("mixture/all") == [[97], [98, *"\ufffd".encode()], [99]]
    assert manifest.details.notes == {"surrogates_replaced": 1}


def test_a_marker_that_the_tokenizer_lacks_is_refused_before_any_work(project):
    project.write_rows("data/a.jsonl", ["a"])
    project.write_recipe(
        **SHORTEST | {"mixtures": {"all": {"sources": ["web"], "end_document": "sep"}}}
    )
    with pytest.raises(RecipeError, match=r"In mixture 'all': `end_document` is 'sep'"):
        project.build()
    assert not (project.folder / "store/shards").exists()


def test_a_spelled_control_token_is_counted_and_bos_is_never_doubled(project):
    project.write_rows("data/a.jsonl", ["<s>a", "b"])
    mixture = {"sources": ["web"], "shuffle": False, "begin_document": "bos"}
    project.write_recipe(**SHORTEST | {"mixtures": {"all": mixture}})
    notes = project.build()["tokens/bytes/web"].manifest.details.notes
    assert notes == {"control_tokens_in_text": 1}
    assert project.ids("mixture/all") == [[BOS, 97, EOS], [BOS, 98, EOS]]


@pytest.mark.slow
def test_an_edited_chat_template_redoes_chat_shards_and_not_text(project):
    project.write_rows("web.jsonl", ["a"])
    project.write_rows("talk.jsonl", [chat("q", "r")])
    project.write_recipe(
        tokenizers={"bytes": {"path": "./bytes", "chat_template": "chat.jinja"}},
        sources={"web": {"path": "web.jsonl"}, "talk": {"path": "talk.jsonl", "chat": "messages"}},
        mixtures={"all": {"sources": ["web", "talk"], "shuffle": False}},
    )
    (project.folder / "chat.jinja").write_text(CHAT_TEMPLATE)
    project.build()
    (project.folder / "chat.jinja").write_text("<s>" + CHAT_TEMPLATE)
    outcomes = project.build()
    assert [outcomes[f"tokens/bytes/{name}"].tallies[0].built for name in ("web", "talk")] == [0, 1]
    text, talk = project.rows("mixture/all")
    assert text["labels"] == text["input_ids"] == [97, EOS]
    assert talk["input_ids"][0] == BOS
    assert [label for label in talk["labels"] if label != -100] == [ord("r"), EOS]


def test_a_file_that_changes_after_it_was_pinned_is_noticed(project):
    file = project.write_rows("data/a.jsonl", ["one"])
    in_order(project)
    with project.runner() as run:
        run.build("tokenizer/bytes")
        run.build("raw/web")
        file.write_text(file.read_text().replace("one", "two"))
        with pytest.raises(DataError, match="changed"):
            run.build("tokens/bytes/web")
    assert not (project.folder / "store/shards").exists()

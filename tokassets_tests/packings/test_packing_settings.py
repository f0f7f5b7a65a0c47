"""Packings from raw files to rows: `whole`, and what a recipe's settings resolve to."""

from collections import Counter
from itertools import accumulate, combinations, pairwise

import pytest

from tokassets.base.errors import DataError, RecipeError
from tokassets.base.findings import QuestionError
from tokassets.store.manifest import Amount
from tokassets_tests.kit import BOS, EOS, PAD, TURN, chat, texts


def build(project, rows=(), chats=(), mixture=None, **packing):
    sources = {}
    for name, content, more in (("a", rows, {}), ("c", chats, {"chat": "messages"})):
        if content:
            project.write_rows(f"{name}.jsonl", content)
            sources[name] = {"path": f"{name}.jsonl"} | more
    project.write_recipe(
        sources=sources,
        mixtures={"m": {"sources": list(sources)} | (mixture or {})},
        packings={"p": {"from": "m"} | packing},
    )
    return project.build()["packed/p"].manifest


def members(row, column="input_ids"):
    edges = [0, *accumulate(row["seq_lengths"])]
    assert edges[-1] == len(row[column])
    return [tuple(row[column][start:stop]) for start, stop in pairwise(edges)]


def sequences(project, column="input_ids", epoch=0):
    return sorted(m for row in project.rows("packed/p", epoch=epoch) for m in members(row, column))


def rendered(question, reply):
    """A chat's ids and labels under the test template."""
    prompt = (TURN, *f"user\n{question}".encode(), EOS, TURN, *b"assistant\n")
    answer = (*reply.encode(), EOS)
    return prompt + answer, (-100,) * len(prompt) + answer


@pytest.mark.parametrize(
    ("overlong", "kept", "dropped"),
    [
        (None, "abc d ef ghi j", {}),
        ("split", "abc d ef ghi j", {}),
        ("truncate", "abc ef ghi j", {"truncated": Amount(0, 1)}),
        ("drop", "ef ghi j", {"longer_than_block": Amount(1, 4)}),
    ],
)
def test_overlong_text(project, overlong, kept, dropped):
    rows, bare = ["abcd", "ef", "ghi", "j"], {"end_document": None}
    manifest = build(project, rows, mixture=bare, seq_len=3, method="whole", overlong=overlong)
    assert b" ".join(map(bytes, sequences(project))).decode() == kept
    assert manifest.ledger.dropped == dropped
    facts = manifest.details.splits["train"]
    assert facts.blocks == facts.lower_bound == -(-len(kept.replace(" ", "")) // 3)


def test_a_split_document_keeps_its_markers_at_its_ends(project):
    build(project, ["abcde"], mixture={"begin_document": "bos"}, seq_len=3, method="whole")
    assert sequences(project) == [(99, 100, 101), (BOS, 97, 98), (EOS,)]


CHATS = [("q", "short"), ("q", "r" * 40), ("q" * 40, "late"), ("q" * 21, "r")]


def test_a_long_chat_is_asked_about_and_then_dropped_where_a_long_text_is_split(project):
    chats = [chat(*turns) for turns in CHATS]
    with pytest.raises(QuestionError, match=r"3 of 5 documents, with 68\.3%.*c/c\.jsonl, row 1"):
        build(project, ["t" * 50], chats, seq_len=40)
    manifest = project.answer("overlong: split")["packed/p"].manifest
    text = [(116,) * 40, (116,) * 10 + (EOS,)]
    assert sequences(project) == [*text, rendered(*CHATS[0])[0]]
    assert sequences(project, "labels") == [rendered(*CHATS[0])[1], *text]
    lost = sum(len(rendered(*turns)[0]) for turns in CHATS[1:])
    assert manifest.ledger.dropped == {"longer_than_block": Amount(3, lost)}


def test_a_truncated_chat_with_nothing_trained_is_dropped_and_counted(project):
    manifest = build(project, chats=[chat(*t) for t in CHATS], seq_len=39, overlong="truncate")
    whole = [rendered(*turns) for turns in CHATS]
    assert whole[3][1].count(-100) == 39  # its reply starts just past the block
    assert sequences(project) == sorted(ids[:39] for ids, _ in whole[:2])
    assert sequences(project, "labels") == sorted(labels[:39] for _, labels in whole[:2])
    assert manifest.ledger.dropped == {
        "nothing_trained": Amount(2, len(whole[2][0]) + len(whole[3][0])),
        "truncated": Amount(0, len(whole[1][0]) - 39),
    }


def test_limits_padding_and_block_count_hold_in_every_epoch(project):
    rows = texts(1, 120, 5, 50)
    manifest = build(project, rows, seq_len=128, method="whole", max_documents=4, pad_multiple=8)
    framed = [(*text.encode(), EOS) for text in rows]
    for epoch in range(3):
        blocks = project.rows("packed/p", epoch=epoch)
        assert len(blocks) == manifest.details.splits["train"].blocks
        assert max(len(block["input_ids"]) for block in blocks) == 128
        assert max(len(block["seq_lengths"]) for block in blocks) == 4
        for column, pad in (("input_ids", PAD), ("labels", -100)):
            expected = sorted(ids + (pad,) * (-len(ids) % 8) for ids in framed)
            assert sequences(project, column, epoch) == expected
    assert manifest.ledger.added == {"padding": Amount(0, sum(-len(ids) % 8 for ids in framed))}


def test_an_epoch_brings_new_companions_unless_unshuffled(project):
    def pairs(epoch):
        blocks = project.rows("packed/p", epoch=epoch)
        return Counter(pair for row in blocks for pair in combinations(sorted(members(row)), 2))

    rows = texts(1, 300, 8, 40)
    build(project, rows, seq_len=100, method="whole")
    first, second = pairs(0), pairs(1)
    assert (first & second).total() < 0.1 * first.total()
    assert pairs(1) == second
    build(project, rows, seq_len=100, method="whole", shuffle=False)
    blocks, first_document = project.ids("packed/p"), project.ids("mixture/m")[0]
    assert blocks[0][: len(first_document)] == first_document
    assert project.ids("packed/p", epoch=1) == blocks


def test_the_seed_is_the_mixtures_unless_given(project):
    def blocks(**packing):
        build(project, texts(1, 30), mixture={"seed": 5}, seq_len=64, **packing)
        return project.ids("packed/p")

    assert blocks() == blocks(seed=5) != blocks(seed=0)


def test_block_markers_are_named_as_in_the_recipe(project):
    mixture = {"end_document": None, "shuffle": False}
    markers = {"begin_block": "bos", "separator": "</s>", "shuffle": False}
    build(project, ["ab", "", "cdef"], mixture=mixture, seq_len=4, **markers)
    assert project.ids("packed/p") == [[BOS, 97, 98, EOS], [BOS, 99, 100, 101]]


@pytest.mark.parametrize("separator", ["eos", "</s>", EOS])
def test_a_separator_that_doubles_the_end_marker_is_refused(project, separator):
    with pytest.raises(RecipeError, match="`end_document: null`"):
        build(project, ["ab"], seq_len=2, separator=separator)


@pytest.mark.parametrize("method", ["concat", "stratified", "single"])
def test_fewer_tokens_than_one_block_is_an_error(project, method):
    with pytest.raises(DataError, match=r"packing 'p'.*7 tokens in 2 documents.*Lower `seq_len`"):
        build(project, ["ab", "cde"], seq_len=8, method=method)
    assert not (project.folder / "store/packings").exists()


def test_dropping_every_document_is_an_error(project):
    with pytest.raises(DataError, match=r"no whole block of 2.*Raise `seq_len`"):
        build(project, ["ab", "cde"], seq_len=2, method="whole", overlong="drop")

"""Preference pairs and RL prompts, from their rows to an export."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokassets.base.arrays import starts_of
from tokassets.base.errors import DataError, RecipeError
from tokassets.exports.rules import wrong_pairs
from tokassets.reading.stream import Column
from tokassets_tests.kit import EOS, TURN, chat, pieces_tokenized, said, texts


def turns(*said):
    return chat(*said)["messages"]


def pair(prompt, chosen, rejected):
    return {"chosen": turns(prompt, chosen), "rejected": turns(prompt, rejected)}


def asked(text):
    return [TURN, *f"user\n{text}".encode(), EOS, TURN, *b"assistant\n"]


def write(project, rows, mixture=(), export=(), **source):
    project.write_rows("a.jsonl", rows)
    project.write_recipe(
        sources={"prefs": {"path": "a.jsonl"} | (source or {"pair": {}})},
        mixtures={"all": {"sources": ["prefs"], "shuffle": False, **dict(mixture)}},
        exports={"out": {"from": "all", "format": "jsonl", "layout": "dpo", **dict(export)}},
    )


def exported(project, key="jsonl/out"):
    folder = project.path(key)
    if key.startswith("huggingface"):
        return pq.read_table(folder / "data").to_pylist()
    return [json.loads(line) for line in gzip.open(folder / "train_00000.jsonl.gz")]


def dropped(outcome):
    return {reason: amount.rows for reason, amount in outcome.manifest.ledger.dropped.items()}


def expected(layout, prompt, chosen, rejected):
    replies = {"chosen": [*chosen, EOS], "rejected": [*rejected, EOS]}
    if layout == "dpo":
        return {"prompt_ids": prompt} | {f"{side}_ids": ids for side, ids in replies.items()}
    if layout == "reward":
        return {f"{side}_ids": prompt + ids for side, ids in replies.items()}
    return {
        f"{side}_{name}": column
        for side, ids in replies.items()
        for name, column in [
            ("input_ids", prompt + ids),
            ("attention_mask", [1] * len(prompt + ids)),
            ("labels", [-100] * len(prompt) + ids),
        ]
    }


@pytest.mark.parametrize("format", ["jsonl", "huggingface"])
@pytest.mark.parametrize("layout", ["dpo", "reward", "labels"])
def test_each_layout_has_its_ids_and_verifies(project, format, layout):
    rows = [pair("q", "yes", "n"), {"chosen": "a", "rejected": "bc"}]
    rows.append({"chosen": "Q: yes", "rejected": "Q: no</s>"})
    write(project, rows, export={"format": format, "layout": layout})
    manifest = project.answer("accept: [no_prompt]")[key := f"{format}/out"].manifest
    sides = [(asked("q"), b"yes", b"n"), ([], b"a", b"bc"), ([*b"Q:"], b" yes", b" no")]
    assert exported(project, key) == [expected(layout, *own) for own in sides]
    assert project.rows("mixture/all") == [expected("labels", *own) for own in sides]
    assert manifest.ledger.written.tokens == sum(len(2 * p + [*c, *r]) + 2 for p, c, r in sides)
    [part], folder = manifest.details.parts, project.path(key)
    assert manifest.format.content_problem(part, [folder / part.files[0]]) is None


@pytest.mark.parametrize(
    ("layout", "change", "fault"),
    [
        ("dpo", {"chosen_ids": []}, "has an empty side"),
        ("dpo", {"prompt_ids": [260]}, "has an id out of range"),
        ("reward", {"chosen_ids": [7, 98, EOS]}, "has equal sides"),
        ("labels", {"rejected_labels": [-100, 5, EOS]}, "has a label that is not its id"),
        ("labels", {"chosen_attention_mask": [1, 0, 1]}, "has a mask that is not all ones"),
        ("labels", {"chosen_input_ids": [8, 97, EOS]}, "has two prompts"),
    ],
)
def test_verify_finds_a_wrong_pair(layout, change, fault):
    sound = expected(layout, [7], b"a", b"b")
    lists = {name: [sound[name], (sound | change)[name]] for name in sound}
    window = {
        name: Column(np.array(one + two), starts_of(np.array([len(one), len(two)])))
        for name, (one, two) in lists.items()
    }
    wrong = wrong_pairs(window, layout, 259)
    assert {name: rows.tolist() for name, rows in wrong.items() if rows.any()} == {
        fault: [False, True]
    }
    with pytest.raises(ValueError, match="not those of the layout"):
        wrong_pairs(window, "dpo" if layout == "reward" else "reward", 259)


def test_empty_equal_and_overlong_sides_are_dropped_and_counted(project):
    thinking = pair("q", "a", "a")
    thinking["chosen"][1]["reasoning_content"] = "which the template does not print"
    rows = [
        pair("q", "a", ""),
        pair("q", " ", "b"),
        {"chosen": turns("q"), "rejected": turns("q", "b")},
    ]
    rows += [{"chosen": turns("q", "a"), "rejected": None}]
    rows += [pair("q", "a", "a"), thinking, {"chosen": "Q: a", "rejected": "Q: a</s>"}]
    rows += [pair("q", "aaaa", "b"), pair("q", "a", "bbbb"), pair("q", "aaa", "bbb")]
    write(project, rows, {"max_tokens": len(asked("q")) + 4})
    outcomes = project.answer("accept: [omitted_reasoning]")
    assert dropped(outcomes["tokens/bytes/prefs"]) == {"empty": 3, "null": 1, "equal_sides": 3}
    assert dropped(outcomes["mixture/all"]) == {"too_long": 2}
    assert exported(project) == [expected("dpo", asked("q"), b"aaa", b"bbb")]
    assert project.json("plan")["mixtures"]["all"]["tokens"] == 2 * (len(asked("q")) + 4)


def test_a_pair_is_one_document_to_dedup_holdout_show_and_trace(project):
    rows = [pair(text, "a", "b") for text in texts(0, 20, 5, 9)]
    copies = [{"prompt": row["chosen"][:1]} | {k: row[k][1:] for k in row} for row in rows]
    for copy in copies:
        copy["chosen"] = [copy["chosen"][0] | {"id": 7, "rating": 5}]  # printed by no template
    swapped = {"prompt": "q", "chosen": turns("q", "b"), "rejected": turns("q", "a")}
    whole = [row | {"prompt": row["chosen"][0]["content"]} for row in [*rows, pair("q", "a", "b")]]
    mixture = {"dedup": True, "holdout": 5, "unit": "documents"}
    write(project, [*whole, *copies, swapped], mixture, pair={"prompt": "prompt"})
    outcomes = project.build()
    assert dropped(outcomes["mixture/all"]) == {"duplicate": 20}
    assert not said(outcomes["tokens/bytes/prefs"].findings)
    train, held = (project.rows("mixture/all", split) for split in ("train", "validation"))
    assert (len(train), len(held)) == (17, 5) and not any(row in train for row in held)
    [span] = project.json("show", "jsonl/out", 0)["spans"]
    assert [run["kind"] for run in span["runs"]] == ["untrained", "chosen", "untrained", "rejected"]
    assert "⟦a</s>⟧ ← chosen\n" in project.command("show", "mixture/all", 0)
    [traced] = project.json("trace", "jsonl/out", 0, "--raw")
    assert exported(project)[0]["prompt_ids"] == asked(traced["raw"]["prompt"])


def test_raw_rows_need_no_layout_and_are_the_pairs_that_were_kept(project):
    rows = [pair("q", "a", reply) | {"margin": 0.5} for reply in ("a", "b", "too long", "c")]
    export = {"format": "rows", "layout": None}
    write(project, rows, {"max_tokens": len(asked("q")) + 2}, export)
    project.build()
    assert pq.read_table(project.path("rows/out") / "data").to_pylist() == rows[1::2]


def test_keys_that_no_template_prints_do_not_make_two_chats_differ(project):
    extras = [{}, {"id": "m1", "timestamp": 5}, {"weight": 1, "meta": {"by": "x"}}]
    project.write_rows("a.jsonl", [{"m": [t | extra for t in turns("q", "a")]} for extra in extras])
    project.write_recipe(
        sources={"chats": {"path": "a.jsonl", "chat": "m"}},
        mixtures={"all": {"sources": ["chats"], "dedup": True}},
    )
    assert dropped(project.build()["mixture/all"]) == {"duplicate": 2}


@pytest.mark.parametrize("fields", [{}, {"prompt": "p"}])
def test_a_prompt_is_found_in_both_sides_whatever_else_its_turns_hold(project, fields):
    greeting = [{"role": "assistant", "content": "hi"}]
    rows = []
    for start in ([], greeting):
        sides = {k: [t | {"id": k} for t in start + v] for k, v in pair("q", "a", "b").items()}
        rows.append(sides | {"p": start + turns("q")})
    write(project, rows, pair=fields)
    project.build()
    prompts = [asked("q"), [TURN, *b"assistant\nhi", EOS, *asked("q")]]
    assert exported(project) == [expected("dpo", prompt, b"a", b"b") for prompt in prompts]


def test_parquet_and_a_rows_system_text_give_the_same_pair(project):
    row = {"system": "s", "q": "hi", "chosen": turns("", "a")[1:], "rejected": turns("", "b")[1:]}
    write(project, [], path="a.parquet", pair={"prompt": "q"})
    pq.write_table(pa.Table.from_pylist([row]), project.folder / "a.parquet")
    project.build()
    prompt = [TURN, *b"system\ns", EOS, *asked("hi")]
    assert exported(project) == [expected("dpo", prompt, b"a", b"b")]


@pytest.mark.parametrize(
    ("row", "fields", "name"),
    [
        ({"chosen": turns("q", "a"), "rejected": turns("r", "b")}, {}, "no_prompt"),
        ({"p": "other"} | pair("q", "a", "b"), {"prompt": "p"}, "unused_prompt"),
        ({"chosen": "q a", "rejected": "q b", "system": "s"}, {}, "unused_system"),
        ({"margin": 0} | pair("q", "a", "b"), {}, "unused_margin"),
    ],
)
def test_what_is_not_used_as_written_is_asked_about(project, row, fields, name):
    write(project, [row], pair=fields)
    assert "a.jsonl, line 1" in project.questions()[name]
    assert pieces_tokenized(project.answer(f"accept: [{name}]")) == 0
    assert len(exported(project)) == 1


@pytest.mark.parametrize(
    ("row", "fields"),
    [
        ({"prompt": "q", "chosen": " a", "rejected": " b"}, {}),
        ({"p": "q", "chosen": "q a", "rejected": "q b"}, {"prompt": "p"}),
    ],
)
def test_a_prompt_is_neither_lost_nor_doubled(project, row, fields):
    write(project, [row], pair=fields)
    project.build()
    assert exported(project) == [expected("dpo", [*b"q"], b" a", b" b")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"p": "q", "chosen": 1, "rejected": 0}, "line 1: its chosen is of type int"),
        ({"p": turns("s", "t", "q")} | pair("q", "a", "b"), "line 1: a side holds the last turn"),
        ({"p": "q", "good": "a", "bad": "b"}, "Its rows have: bad, good, p. Set `pair:`"),
    ],
)
def test_a_row_that_is_no_pair_stops_the_build(project, row, message):
    write(project, [row], pair={"prompt": "p"})
    with pytest.raises(DataError, match=message):
        project.build()


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"exports": {"x": {"from": "all", "format": "jsonl"}}}, "pairs need a `layout`"),
        ({"exports": {"x": {"from": "all", "format": "megatron"}}}, "cannot hold pairs"),
        ({"exports": {"x": {"from": "all", "format": "megatron", "layout": "dpo"}}}, "needs `form"),
        ({"exports": {"x": {"from": "web", "format": "jsonl", "layout": "dpo"}}}, "has none"),
        ({"packings": {"x": {"from": "all", "seq_len": 8}}}, "pairs are never packed"),
        ({"mixtures": {"x": {"sources": ["web", "prefs"]}}}, "a mixture of their own"),
        ({"sources": {"x": {"path": "a", "pair": {"chosen": "rejected"}}}}, "different fields"),
        ({"sources": {"x": {"path": "a", "pair": {}, "prompt": "p"}}}, "goes inside `pair`"),
        ({"sources": {"x": {"path": "a", "chat": {"user": "q"}}}}, "give `assistant`"),
    ],
)
def test_pairs_are_refused_where_they_make_no_sense(project, sections, message):
    sources = {"prefs": {"path": "a", "pair": {}}, "web": {"path": "b"}}
    mixtures = {"all": {"sources": ["prefs"]}, "web": {"sources": ["web"]}}
    project.write_recipe(**{"sources": sources, "mixtures": mixtures} | sections)
    with pytest.raises(RecipeError, match=message):
        project.graph()


def test_a_prompt_ends_with_the_generation_prompt_and_trains_nothing(project):
    rows = [{"prompt": turns("q"), "completion": "unused"}, {"prompt": "r"}]
    write(project, rows, export={"layout": None}, chat="prompt", train_on="none")
    project.build()
    assert [row["input_ids"] for row in exported(project)] == [asked("q"), asked("r")]
    assert {label for row in exported(project) for label in row["labels"]} == {-100}
    write(
        project, rows[1:], export={"layout": None}, chat={"user": "{{ prompt }}?"}, train_on="none"
    )
    project.build()
    assert project.ids("mixture/all") == [asked("r?")]
    write(project, [{"m": turns("q", "a")}], export={"layout": None}, chat="m", train_on="none")
    with pytest.raises(DataError, match="line 1: it ends with a reply"):
        project.build()


def test_every_kind_gives_the_same_prompt(project):
    from tokassets.sources.proposal import list_source
    from tokassets.sources.reader import PieceReader

    system = [{"role": "system", "content": "s"}]
    row = {"q": "why", "a": "so", "b": "no", "m": system + turns("why", "so", "and", "so")}
    project.write_rows("a.jsonl", [row | pair("why", "so", "no")])
    texts = {"prompt": "q", "chosen": "a", "rejected": "b"}
    sources = [{"text": "q"}, {"chat": "m"}, {"prompt": "{{ q }}", "completion": "{{ a }}"}]
    sources += [{"pair": fields} for fields in ({}, texts, texts | {"as_turns": True})]
    for source in [*sources, {"chat": "q", "train_on": "none"}]:
        corpus, [piece] = list_source("a", {"path": "a.jsonl"} | source, project.folder)
        [(_, document)] = PieceReader(corpus, piece).documents()
        assert corpus.kind.prompt(document) == "why"


def test_the_card_gives_shares_of_trained_tokens_where_the_mixture_counts_them(project):
    project.write_rows("a.jsonl", [chat("q" * 79, "a")])  # 2 of 99 tokens are trained
    project.write_rows("b.jsonl", [chat("q" * 9, "a" * 5)])  # 6 of 33

    def card(unit):
        project.write_recipe(
            sources={name: {"path": f"{name}.jsonl", "chat": "messages"} for name in "ab"},
            mixtures={"all": {"sources": ["a", "b"], "unit": unit}},
            exports={"out": {"from": "all", "format": "huggingface"}},
        )
        project.build()
        return (project.path("huggingface/out") / "README.md").read_text()

    assert "trained" not in card("tokens")
    assert "Share of trained tokens |\n" in (text := card("trained_tokens"))
    assert "| 75.00% | 25.00% |\n| b |" in text and "| 25.00% | 75.00% |\n\n" in text

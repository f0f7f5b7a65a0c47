"""`decontaminate` leaves out the documents that hold an item, and only those."""

import html
import json
import random
import textwrap

import pytest

from tokassets.base.errors import DataError, RecipeError
from tokassets.base.findings import QuestionError
from tokassets.commands.gc import collect
from tokassets.commands.verify import verify_key
from tokassets.compute.pool import InlinePool
from tokassets.decontamination import items as indexing
from tokassets.decontamination import scan, scores
from tokassets.decontamination.letters import folded
from tokassets.recipe.freshness import freshness
from tokassets.recipe.pages import fenced, wrapped
from tokassets.recipe.stage import Context
from tokassets.store.annotations import annotation_name
from tokassets_tests.decontamination.planting import chinese, decontaminated, dropped, page, words
from tokassets_tests.kit import EOS, built_keys, chat, pieces_tokenized, run_in_dagster

FORMS = [
    str,
    str.upper,
    lambda text: textwrap.indent(textwrap.fill(text, 20), "> "),
    lambda text: "-\n".join(textwrap.wrap(text.replace(" ", "\u00a0"), 9)),
    lambda text: f"“{text.replace(' ', '，').replace('a', 'ａ').replace('e', 'é')}”",
    lambda text: f"<p>{'<br>'.join(textwrap.wrap(html.escape(text), 40))}</p>",
    lambda text: f"**{' '.join(text)}**",
]
CODE = "def {0}(rows, limit):\n    kept = [row for row in rows if row.{0} > limit]\n    return kept"
INSTRUCTION = "Read the following question with care, and answer it with a single letter. "


def test_an_item_is_found_in_any_form_script_and_place(project, monkeypatch):
    monkeypatch.setattr(scan, "BATCH_TOKENS", 700)
    shortest = [words(n, 12).replace(" ", "")[:32] for n in range(3)]
    items = [*shortest, words(3, 15), words(4, 60), chinese(5, 16), chinese(6, 90)]
    items += [CODE.format("weight"), "Почему летом день длиннее, чем зимой, на севере?"]
    pages, expected = [], {}
    for number, item in enumerate(items):
        for form in FORMS:
            expected[len(pages)] = number
            pages += [page(form(item)), page(item[: len(item) // 3])]
    ledger = decontaminated(project, items, pages)["mixture/m"].manifest.ledger
    assert dropped(project) == expected
    kept = [[*text.encode(), EOS] for row, text in enumerate(pages) if row not in expected]
    assert sorted(project.ids("mixture/m")) == sorted(kept)
    assert ledger.dropped["contaminated"].rows == len(expected)


def test_a_score_is_the_share_of_the_item_that_one_document_has(project, monkeypatch):
    """Also where the index is made in many parts, and a document is scanned in sections."""
    for name, value in {"_CHUNK": 256, "_WINDOWS_AT_ONCE": 2000}.items():
        monkeypatch.setattr(indexing, name, value)
    for name, value in {"SECTION_TOKENS": 500, "SECTION_OVERLAP": 250}.items():
        monkeypatch.setattr(scan, name, value)
    rng, own = random.Random(1), [folded(words(n, 60))[:200] for n in range(30)]
    cuts = [sorted(rng.sample(range(201), 2)) for _ in own]
    pages = [
        "ж" * rng.randrange(450) + f"{text[a:b]}ж" for text, (a, b) in zip(own, cuts, strict=True)
    ]
    pages += [own[0][:25], own[0][25:50], f"{own[1][:25]}{'0' * 99}{own[1][100:125]}"]
    against = {"against": "quiz", "threshold": 0.01}
    decontaminated(
        project,
        [f"{INSTRUCTION * 2}{n}{t}" for n, t in enumerate(own)],
        pages,
        decontaminate=against,
    )
    found = {one["row"]: one for one in project.json("overlaps", "mixture/m")}
    assert [*found] == [n for n, (start, stop) in enumerate(cuts) if stop - start >= 32]
    for row, one in found.items():
        start, stop = cuts[row]
        assert (one["item"], one["text"]) == (row, own[row][start:stop])
        assert one["score"] == pytest.approx((stop - start) / 201, abs=0.006)


def test_a_few_changed_words_do_not_hide_an_item(project):
    item = words(0, 20).split()
    edited = [*item[:6], "other", *item[7:12], "<a href='/here'>", *item[12:17], *item[18:]]
    items, pages = [" ".join(item), "ab" * 200 + "c"], [page(" ".join(edited)), "ab" * 900]
    decontaminated(project, items, pages, {"accept": "short_items"})
    [one] = project.json("overlaps", "mixture/m")
    assert one["text"] == " ".join(edited)
    assert one["score"] == pytest.approx(1 - len(item[6] + item[17]) / len("".join(item)), abs=0.02)


QUESTIONS = [words(f"question {n}", 9) + "?" for n in range(5)]
ANSWERS = [[words(f"answer {n} {k}", 9) for k in range(4)] for n in range(5)]
OPTIONS = ["".join(f"\n{n}. {a}" for n, a in zip("ABCD", own, strict=True)) for own in ANSWERS]
PAIR = {name: name for name in ("prompt", "chosen", "rejected")}
SHAPES = {
    "template": {"template": INSTRUCTION + "{{ q }}{% for a in options %}\n- {{ a }}{% endfor %}"},
    "fields": {"template": "{{ instruction }} {{ q }} {{ options | join(' ') }}"},
    "text": {},
    "completion": {"prompt": "Question: {{ q }}", "completion": "{{ options | join }}"},
    "exchange": {"chat": {"user": "Q: {{ q }}", "assistant": "{{ options | join }}"}},
    "turns": {"chat": "messages"},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_question_is_scored_apart_from_its_answers_and_its_instruction(project, shape):
    system = {"role": "system", "content": words("system", 9)}
    items = [
        {"instruction": INSTRUCTION, "q": question, "options": answers}
        | {"text": INSTRUCTION + question + options}
        | {"messages": [system, *chat(INSTRUCTION + question, options)["messages"]]}
        for question, answers, options in zip(QUESTIONS, ANSWERS, OPTIONS, strict=True)
    ]
    stay = [INSTRUCTION + "Why?", ANSWERS[0][0], system["content"], INSTRUCTION + QUESTIONS[0][:12]]
    pages = [*stay, QUESTIONS[1], INSTRUCTION + QUESTIONS[2] + OPTIONS[2], " ".join(ANSWERS[3])]
    decontaminated(project, items, [*map(page, pages)], SHAPES[shape])
    assert dropped(project) == {4: 1, 5: 2, 6: 3}


def test_any_turn_of_a_chat_is_scanned(project):
    turns = [(QUESTIONS[0], "yes"), ("hello", "hi", "go on", QUESTIONS[1]), ("hello", "hi")]
    decontaminated(project, QUESTIONS, [chat(*own) for own in turns], web={"chat": "messages"})
    assert dropped(project) == {0: 0, 1: 1}


def test_a_pair_is_left_out_whole_and_may_be_an_item(project):
    pairs = [{"prompt": q, "chosen": " yes", "rejected": " no"} for q in ("Hello?", *QUESTIONS[:2])]
    pairs[0]["rejected"] += f" {QUESTIONS[2]}"
    items = [
        pair | {"prompt": question} for pair, question in zip(pairs, QUESTIONS[1:], strict=False)
    ]
    decontaminated(project, items, pairs, {"pair": PAIR}, {"pair": PAIR})
    assert dropped(project) == {0: 1, 2: 0}
    assert len(project.json("find", "mixture/m", QUESTIONS[0])) == 2


@pytest.mark.slow
def test_a_pinned_build_keeps_its_overlaps_and_can_be_searched(project):
    decontaminated(project, QUESTIONS, [page(QUESTIONS[0]), "some old text"])
    project.command("pin", "mixture/m", "first")
    decontaminated(project, QUESTIONS[::-1], ["some new text", page(QUESTIONS[0])])
    collect(project.graph(), delete=True, days=0, products=True)
    [old], [new] = (project.json("overlaps", key) for key in ("mixture/m@first", "mixture/m"))
    assert (old["row"], old["item"], new["row"], new["item"]) == (0, 0, 1, 4)
    for key in ("mixture/m", "tokens/bytes/web"):
        assert [hit["row"] for hit in project.json("find", f"{key}@first", "Old text")] == [1]
        assert project.json("find", key, "Old text") == []


def test_what_is_common_in_the_corpus_is_no_evidence_but_copies_of_an_item_are(project):
    licence, code = words("licence", 50), CODE.format("height")
    pages = [f"{licence}\n{n} {words(n, 9)}" for n in range(12)]
    pages += [f"{licence}\n{code}", page(code), *(f"{n} {QUESTIONS[0]}" for n in range(12))]
    outcomes = decontaminated(project, [f"# {licence}\n{code}", QUESTIONS[0]], pages)
    assert dropped(project) == {12: 0, 13: 0} | dict.fromkeys(range(14, 26), 1)
    [spared] = outcomes["overlaps/m"].findings.notes
    assert spared.startswith("12 documents have much") and "items.jsonl, row 0 (12)" in spared


def test_a_whole_question_is_common_only_if_distinct_documents_have_it_everywhere(
    project, monkeypatch
):
    monkeypatch.setattr(scores, "EVERYWHERE", (12, 1000))
    clause = words("clause", 30)
    items = [{"q": clause, "a": QUESTIONS[0]}, {"q": QUESTIONS[1], "a": "yes"}]
    pages = [*(f"{n} {clause}" for n in range(12)), clause + QUESTIONS[0], *[QUESTIONS[1]] * 12]
    decontaminated(project, items, pages, {"template": "{{ q }} {{ a }}"})
    assert dropped(project) == {12: 0} | dict.fromkeys(range(13, 25), 1)


def test_every_row_of_a_benchmark_is_accounted_for(project):
    items = [QUESTIONS[0], "What is 2 + 2?", QUESTIONS[0].upper(), {"other": 1}, "?!", "a" * 99]
    with pytest.raises(QuestionError, match=r"(?s)3 of 4 items are too short.*1 missing_field"):
        decontaminated(project, items, ["what is 2+2", page("What is 2 + 2?"), "a" * 99])
    outcome = project.answer("accept: [short_items]", "accept: [unread_items]")["items/bytes/quiz"]
    drops = {reason: amount.rows for reason, amount in outcome.manifest.ledger.dropped.items()}
    assert drops == {"too_short": 3, "duplicate": 1, "missing_field": 1}
    listed = "Too short to judge, 3 of quiz: items.jsonl, rows 1, 4, 5\n"
    assert project.command("overlaps", "mixture/m").endswith(listed)
    assert dropped(project) == {0: 1, 2: 5}
    decontaminated(project, ["?"], ["?", "!"], {"accept": "short_items"})
    assert len(project.ids("mixture/m")) == 2


def test_mistakes_are_refused_with_a_remedy(project, monkeypatch):
    for against, message in [
        (["quizz"], "did you mean 'quiz'"),
        (["web"], "also one of its sources"),
        (["quiz", "quiz"], "listed twice"),
        ({"against": "quiz", "threshold": 50}, "threshold"),
    ]:
        with pytest.raises(RecipeError, match=message):
            decontaminated(project, QUESTIONS, ["a"], decontaminate=against)
    with pytest.raises(DataError, match=r"benchmark 'quiz'.* no items .* rows have: question"):
        decontaminated(project, [{"question": QUESTIONS[0]}], ["a"])
    monkeypatch.setattr(indexing, "MAX_ITEMS", 4)
    with pytest.raises(DataError, match="at most 4 items"):
        decontaminated(project, QUESTIONS, ["a"])
    decontaminated(project, QUESTIONS, ["a"], decontaminate=None)
    with pytest.raises(RecipeError, match="checked against no benchmark"):
        dropped(project)


@pytest.mark.slow
def test_each_change_redoes_only_its_own_work(project, monkeypatch):
    scanned, real = [], scan.scan
    monkeypatch.setattr(scan, "scan", lambda *given: scanned.append(len(given[2])) or real(*given))
    most = words(0, 30)
    project.write_rows("a/1.jsonl", [page(QUESTIONS[0]), page(most[:130]), page(QUESTIONS[1]), "a"])
    project.write_rows("one.jsonl", [QUESTIONS[0], most])
    project.write_rows("two.jsonl", QUESTIONS[:2])

    def build(against):
        scanned.clear()
        sources = {"a": {"path": "a"}} | {
            name: {"path": f"{name}.jsonl"} for name in ("one", "two")
        }
        project.write_recipe(
            partitions=2,
            sources=sources,
            mixtures={"m": {"sources": "a", "decontaminate": against}},
        )
        outcomes = project.build()
        found = [
            (o["file"], o["row"], o["benchmark"]) for o in project.json("overlaps", "mixture/m")
        ]
        return outcomes, [(int(file[0]), *rest) for file, *rest in found]

    assert build("one")[1] == [(1, 0, "one"), (1, 1, "one")] and scanned == [1]
    assert built_keys(build("one")[0]) == scanned == []
    outcomes, found = build({"against": "one", "threshold": 0.9})
    assert (built_keys(outcomes), scanned, found) == (["mixture/m"], [], [(1, 0, "one")])
    outcomes, found = build(["one", "two"])
    assert (pieces_tokenized(outcomes), scanned) == (0, [1])
    assert found == [(1, 0, "one"), (1, 0, "two"), (1, 1, "one"), (1, 2, "two")]
    assert outcomes["mixture/m"].manifest.ledger.dropped["contaminated"].rows == 3
    project.write_rows("a/2.jsonl", ["b", QUESTIONS[1]])
    assert build(["one", "two"])[1][4:] == [(2, 1, "two")] and scanned == [2]
    project.write_rows("two.jsonl", QUESTIONS[:1])
    assert freshness(project.graph())["mixture/m"].reasons == ["two/two.jsonl changed"]
    outcomes, found = build(["one", "two"])
    assert (len(found), scanned) == (3, [1, 1])

    graph = project.graph()
    assert collect(graph, delete=True, days=0, products=False).garbage
    assert built_keys(build(["one", "two"])[0]) == scanned == []
    link = max(outcomes["overlaps/m"].manifest.all_links(), key=lambda link: link.size)
    file = project.folder / "store" / annotation_name(link.fingerprint)
    file.write_bytes(b"!" + file.read_bytes()[1:])
    assert [p.file for p in verify_key(graph, "overlaps/m", InlinePool()).problems] == [str(file)]
    assert build({"against": ["one", "two"], "threshold": 0.6})[1] == found and scanned == [1]


def test_weights_hold_in_every_bucket_and_exports_say_what_was_checked(project):
    for name in "ab":
        rows = [f"{name}{n:03}{QUESTIONS[n % 2] * (n % 3 == 0)}".ljust(99) for n in range(60)]
        project.write_rows(
            f"{name}.jsonl", [{"text": row, "odd": n % 2} for n, row in enumerate(rows)]
        )
    project.write_rows("quiz.jsonl", [*QUESTIONS, "Why?"])
    buckets = {"a": {"weight": 3, "sources": "a"}, "b": {"weight": 1, "sources": "b", "by": "odd"}}
    project.write_recipe(
        sources={name: {"path": f"{name}.jsonl"} for name in ("a", "b", "quiz")},
        mixtures={"m": {"buckets": buckets, "size": 4000, "holdout": 800, "decontaminate": "quiz"}},
        exports={"train": {"from": "m", "format": "megatron"}},
    )
    project.build()
    train, held = (project.ids("mixture/m", split) for split in ("train", "validation"))
    assert sorted(ids[0] for ids in train) == [*b"a" * 30, *b"b" * 10]
    assert not any(ord("?") in ids for ids in train + held)
    assert len(project.json("overlaps", "megatron/train")) == 40
    folder = project.path("megatron/train")
    checked = json.loads((folder / "manifest.json").read_text())["settings"]["mixture"]
    figures = {"items": 5, "too_short": 1, "items_seen": 2, "documents_dropped": 40}
    assert figures.items() <= checked["decontaminated"]["against"]["quiz"].items()
    [said] = json.loads((folder / "croissant.json").read_text())["rai:dataPreprocessingProtocol"]
    assert "against quiz" in said and "2 of 5 items were seen, and 40 documents" in said


HOSTILE = f"```\n{QUESTIONS[0][:30]}\x1b[2J\n{QUESTIONS[0][30:]}\n[red]<img>\u202e"


def test_corpus_text_stays_text(project):
    manifest = decontaminated(project, QUESTIONS, [HOSTILE, "a"])["overlaps/m"].manifest
    heading = "web/a.jsonl, row 0: 100% of quiz/items.jsonl, row 0"
    passage = HOSTILE.replace("```\n", "```\n⟦").replace("?", "⟧?")[:-5]
    assert project.command("overlaps", "mixture/m").splitlines() == [
        heading,
        "  " + passage.replace("\n", "\\n").replace("\x1b", "\\x1b") + "img>\\u202e",
        "",
        "Benchmark  Source  Items seen  Documents dropped  Kept as common",
        "quiz       web         1 of 5                  1               0",
    ]
    shown = project.graph().stage("overlaps/m").metadata(Context(InlinePool()), manifest)
    count, block = shown["passages"].text.split("\n\n", 1)
    assert count.startswith("1 of 1 passages.") and block.startswith("````text")
    lines = f"--- {heading} ---\n{passage}img>\u202e\nThe item: {QUESTIONS[0]}"
    assert block == fenced(wrapped(lines))


@pytest.mark.slow
def test_workers_and_dagster_give_the_same(project):
    decontaminated(project, [*QUESTIONS, "Why?"], [page(QUESTIONS[0]), "a"])
    run = run_in_dagster(project, "mixture/m")
    assert run.succeeded and all(run.checks.values())
    assert {"items/bytes/quiz", "overlaps/m"} <= run.materialized
    project.write_rows("web/b.jsonl", ["b", "c", page(QUESTIONS[3])])
    project.write_rows("items.jsonl", QUESTIONS)
    project.build(workers=2)
    assert dropped(project) == {0: 0, 2: 3}
    printed = project.cli("find", "tokens/bytes/web", QUESTIONS[3].upper())
    assert printed.stdout.startswith("web/b.jsonl, row 2: row 4 of tokens/bytes/web\n")
    assert "Searching: 100%" in printed.stderr

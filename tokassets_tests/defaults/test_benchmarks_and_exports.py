"""Benchmarks stay out, and an export neither harms a repository nor names who was taken down."""

import json

import pytest

from tokassets.base.errors import DataError
from tokassets.commands import show
from tokassets_tests.decontamination.planting import decontaminated, dropped, page, words
from tokassets_tests.defaults.small import texts_in, trained, write
from tokassets_tests.exports.test_pushing import hub  # noqa: F401
from tokassets_tests.kit import texts
from tokassets_tests.sources.sources import jsonl

QUESTIONS = [words(f"question {n}", 9) + "?" for n in range(6)]


@pytest.mark.parametrize("setting", ["decontaminate", "exclude"])
@pytest.mark.parametrize(("split", "left"), [({}, 1), ({"split": "test"}, 2)])
def test_every_split_of_a_hub_benchmark_is_looked_for(project, hub, setting, split, left):  # noqa: F811
    hub.add("me/quiz", {"train.jsonl": jsonl(QUESTIONS[0]), "test.jsonl": jsonl(QUESTIONS[1])})
    quiz = {"quiz": {"hub": "me/quiz"} | split}
    write(project, QUESTIONS[:3], mixture={setting: ["quiz"]}, sources=quiz)
    assert len(texts := trained(project)) == left and QUESTIONS[1] not in texts


@pytest.mark.parametrize("options", [4, 10])
def test_a_row_for_each_option_is_one_question(project, options):
    items = [{"q": q, "a": words(f"{q}{n}", 2)} for q in QUESTIONS for n in range(options)]
    pages = [page(QUESTIONS[4]), page("other")]
    decontaminated(project, items, pages, {"template": "{{ q }} {{ a }}"})
    assert [*dropped(project)] == [0]


@pytest.mark.parametrize(
    "stem",
    [
        "Which of the following statements is not correct?",
        "Choose the sentence that is punctuated correctly.",
    ],
)
def test_a_stock_stem_is_evidence_only_with_its_options(project, stem):
    options = words("options", 12)
    items = [{"q": stem, "a": options}, {"q": QUESTIONS[0], "a": "yes"}]
    pages = [page(f"{stem} {words('others', 12)}"), page(f"{stem} {options}")]
    decontaminated(project, items, pages, {"template": "{{ q }} {{ a }}"})
    assert [*dropped(project)] == [1]


def test_html_between_the_words_of_a_question_does_not_hide_it(project):
    question = "Which gas makes up the most of the air of the planet Venus?"
    forms = [
        question.replace(" ", "&nbsp;"),
        question.replace("the", "<b>the</b>"),
        " ".join(f'<span class="w">{word}</span>' for word in question.split()),
    ]
    decontaminated(project, [question], [*map(page, forms), page("<b>other</b>")])
    assert [*dropped(project)] == [0, 1, 2]


def test_a_question_is_found_alone_though_its_passage_is_printed_first(project):
    item = {"context": words("passage", 60), "question": QUESTIONS[0]}
    pages = [page(item["question"]), page(item["context"]), page("other")]
    decontaminated(project, [item], pages, {"template": "{{ context }}\nQ: {{ question }}"})
    assert [*dropped(project)] == [0, 1]


def test_rows_are_options_of_a_question_though_each_has_its_letter_and_its_key(project):
    items = [
        {
            "q": question,
            "letter": letter,
            "a": words(question + letter, 3),
            "key": "NJ"[letter == "B"],
        }
        for question in QUESTIONS
        for letter in "ABCD"
    ]
    source = {"template": "{{ q }} {{ letter }} {{ a }} {{ key }}"}
    decontaminated(project, items, [page(QUESTIONS[1]), page("other")], source)
    assert [*dropped(project)] == [0]


def test_an_item_whose_template_prints_a_null_is_still_looked_for(project):
    items = [{"hint": None, "q": question} for question in QUESTIONS]
    pages = [page(QUESTIONS[2]), page("other")]
    decontaminated(project, items, pages, {"template": "{{ hint }} {{ q }}"})
    assert dropped(project) == {0: 2}


def test_a_bucket_that_decontamination_empties_names_that_cause(project):
    with pytest.raises(DataError, match=r"left out: 2 by `decontaminate`\.$"):
        decontaminated(project, QUESTIONS, QUESTIONS[:2])


def pushing(project, **export):
    export = {"from": "m", "format": "huggingface", "push_to": "me/tokens"} | export
    write(project, texts(1, 5), {"license": "MIT"}, exports={"out": export})


def test_a_push_deletes_none_of_the_users_data(project, hub):  # noqa: F811
    files = {"data/train-00000-of-00009.parquet": b"mine"}
    repository = hub.add("me/tokens", dict(files), private=True)
    pushing(project)
    with pytest.raises(DataError, match="1 files that tokassets did not push"):
        project.build()
    assert repository.files == files


def test_a_push_asks_before_it_replaces_a_card(project, hub):  # noqa: F811
    repository = hub.add("me/tokens", {"README.md": b"mine"}, private=True)
    pushing(project)
    project.questions()
    assert repository.files == {"README.md": b"mine"}
    project.answer("accept: [replaced_card]")
    assert "manifest.json" in repository.files


def test_no_exported_or_pushed_file_has_a_canary(project, hub, monkeypatch):  # noqa: F811
    monkeypatch.setenv("PRIVATE", "canary-variable")
    rows = [
        {"text": text, "url": f"https://a.org/{n}", "by": "x"} for n, text in enumerate(texts(1, 9))
    ]
    rows[0]["by"], rows[1]["url"] = "canary-value", "https://canary-site.org/"
    project.write_rows("canary-variable/a.jsonl", rows)
    project.write_rows("canary-variable/canary-file.jsonl", [rows[1] | {"text": "other"}])
    (project.folder / "canary-list.txt").write_text("canary-site.org")
    drop = {"by": ["canary-value", "${PRIVATE}"], "url": {"file": "canary-list.txt"}}
    bucket = {"weight": 1, "sources": ["s"], "drop": {"by": "canary-bucket"}}
    source = {"path": "${PRIVATE}", "drop": {"by": "canary-source"}, "license": "MIT"}
    formats = ("huggingface", "megatron", "jsonl", "olmo", "rows")
    exports = {format: {"from": "m", "format": format} for format in formats}
    exports["huggingface"]["push_to"] = "me/tokens"
    project.write_recipe(
        sources={"s": source},
        mixtures={
            "first": {"sources": ["s"], "drop": drop, "size": 1, "unit": "documents"},
            "m": {"buckets": {"b": bucket}, "drop": drop, "after": "first"},
        },
        exports=exports,
    )
    project.build()
    assert len(texts_in(project)) == 6
    files = dict(hub.repositories["me/tokens"].files)
    for folder in (project.path(f"{format}/{format}") for format in formats):
        files |= {str(file): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    outside = str(project.folder).encode()  # which has this test's name
    assert len(files) > 25
    assert [name for name in files if b"canary" in files[name].replace(outside, b"")] == []


def test_show_cuts_a_huge_row_short(project, monkeypatch):
    monkeypatch.setattr(show, "_MOST_TOKENS", 10)
    write(project, ["a" * 99])
    project.build()
    assert "cut short: 90 more tokens" in project.command("show", "mixture/m", 0)
    assert "a" * 11 not in json.dumps(project.json("show", "mixture/m", 0))


@pytest.mark.slow
def test_an_after_of_too_many_passes_is_refused(project):
    project.write_rows("data/a.jsonl", ["a"])
    bucket = {"b": {"sources": "s", "passes": 9999}}
    project.write_recipe(
        sources={"s": {"path": "data"}},
        mixtures={
            "one": {"buckets": bucket},
            "two": {"buckets": bucket, "accept": "replanning"}
            | {"after": {"build": "one", "rows": 9999**2}},
        },
    )
    with pytest.raises(DataError, match="at most 10,000 passes"):
        project.build()

"""`tokassets sample` and the profile, and the same texts on the assets' pages."""

import pytest

from tokassets.base.errors import DataError, RecipeError
from tokassets.compute import shuffle
from tokassets.compute.pool import InlinePool
from tokassets.mixtures import selection
from tokassets.recipe.stage import Context
from tokassets_tests.commands.test_report import HOSTILE, Page
from tokassets_tests.kit import texts

ROWS = [
    {"text": text, "n": n, "lang": ("en", "fr", "de")[n % 3], "meta": {"score": n / 10}}
    for n, text in enumerate(texts(1, 300, 10, 60))
]
ROWS[7]["text"], ROWS[8]["text"], ROWS[9]["text"] = "spam " * 60, HOSTILE, ROWS[12]["text"]


@pytest.fixture
def built(project):
    project.write_rows("web/a.jsonl", [*ROWS[:200], {"text": "", "n": -1}])
    project.write_rows("web/b.jsonl", ROWS[200:])
    buckets = {
        "best": {"weight": 1, "sources": "web", "keep": {"meta.score": {"top": 0.2}}},
        "rest": {
            "weight": 1,
            "sources": "web",
            "by": "lang",
            "weights": {"en": 1, "fr": 1, "de": 0},
        },
    }
    first = {"buckets": buckets, "size": 2000, "holdout": 200, "dedup": True, "min_tokens": 15}
    first["drop"] = {"n": {"below": 5}}
    later = {"sources": "web", "after": {"build": "packed/p", "rows": 9, "partly_read": "skip"}}
    project.write_recipe(
        sources={"web": {"path": "web", "drop": {"n": [299]}}},
        mixtures={"all": first, "later": later},
        packings={"p": {"from": "all", "seq_len": 32}},
    )
    project.build()
    return project


def numbers(project, *words):
    return sorted(one["fields"]["n"] for one in project.json("sample", *words, "-n", 999))


@pytest.mark.slow
def test_a_condition_chooses_among_a_sources_documents(built):
    where = "{lang: fr, meta.score: {min: 19, below: 22}}"
    assert numbers(built, "tokens/bytes/web", "--where", where) == [*range(190, 220, 3)]
    [one] = built.json("sample", "tokens/bytes/web", "--where", "measured.repetition: {above: 0.5}")
    assert (one["source"], one["file"], one["row"], one["text"]) == (
        "web",
        "a.jsonl",
        7,
        "spam " * 60,
    )
    assert (
        one["fields"].items()
        >= {"lang": "fr", "meta": {"score": 0.7}, "measured.copies": 1}.items()
    )
    few = [built.json("sample", "tokens/bytes/web", "--seed", seed) for seed in (0, 0, 1)]
    assert len(few[0]) == 10 and few[0] == few[1] != few[2]
    assert "web/a.jsonl, row 8" in built.command("sample", "tokens/bytes/web", "--where", "n: 8")


@pytest.mark.slow
def test_a_bucket_gives_what_is_trained_on(built):
    trained = {bytes(ids[:-1]).decode() for ids in built.ids("mixture/all")}
    assert {one["text"] for one in built.json("sample", "packed/p", "-n", 999)} == trained
    best, rest = (numbers(built, "mixture/all", "--bucket", name) for name in ("best", "rest"))
    assert max(rest) < min(best) and len(best) + len(rest) == len(trained)
    french = numbers(built, "mixture/all", "--bucket", "rest/fr")
    assert french == numbers(built, "mixture/all", "--bucket", "rest", "--where", "lang: fr") != []


@pytest.mark.slow
@pytest.mark.parametrize("is_split", [False, True])
def test_every_document_is_in_a_split_or_behind_one_line_of_the_ledger(
    project, request, monkeypatch, is_split
):
    if is_split:
        monkeypatch.setattr(shuffle, "TASK_RECORDS", (40, 40))
        monkeypatch.setattr(selection, "_REACH", 8)
    built = request.getfixturevalue("built")
    for key, splits in (("mixture/all", ["train", "validation"]), ("mixture/later", ["train"])):
        found = [n for split in splits for n in numbers(built, key, "--split", split)]
        for reason, amount in built.graph().stage(key).built().ledger.dropped.items():
            behind = numbers(built, key, "--dropped", reason)
            assert len(behind) == amount.rows, reason
            found += behind
        assert sorted(found) == [*range(299)]


def test_rows_that_gave_no_document_are_shown_too(built):
    assert numbers(built, "tokens/bytes/web", "--dropped", "empty") == [-1]
    [one] = built.json("sample", "tokens/bytes/web", "--dropped", "filtered")
    assert (one["file"], one["row"], one["text"]) == ("b.jsonl", 99, ROWS[299]["text"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "error", "message"),
    [
        (["mixture/all", "--dropped", "dup"], RecipeError, "The ledger's lines are: .*duplicate"),
        (["mixture/all", "--bucket", "bets"], RecipeError, "did you mean 'best'"),
        (["mixture/all", "--where", "lnag: en"], DataError, "No row has the field 'lnag'"),
        (["mixture/all", "--where", "n: {over: 1}"], RecipeError, "In --where: n.over"),
        (["mixture/all", "--where", "n > 3"], RecipeError, "--where holds no settings"),
        (["raw/web"], RecipeError, "has no documents to look at"),
    ],
)
def test_a_wrong_word_is_named(built, words, error, message):
    with pytest.raises(error, match=message):
        built.command("sample", *words)


@pytest.mark.slow
def test_the_profile_has_each_field_in_tokens_and_texts_along_it(built, tmp_path):
    report = built.json("report", "tokens/bytes/web", "--out", tmp_path / "profile.html")
    rows = ROWS[:299]
    assert (report["documents"], report["tokens"]) == (299, sum(len(row["text"]) for row in rows))
    assert report["by"]["lang"]["fr"] == sum(len(row["text"]) for row in rows[1::3])
    assert report["by"]["measured.copies"]["2"] == 2 * len(ROWS[9]["text"])
    fields = report["profiles"][0]["fields"]
    assert sum(tokens for _, tokens in fields["meta.score"]["histogram"]) == report["tokens"]
    for example in fields["meta.score"]["examples"]:
        row = ROWS[round(10 * float(example["value"]))]
        assert example["text"][:80] == " ".join(row["text"].split())[:80]
    assert fields["measured.repetition"]["examples"][-1]["text"].startswith("spam spam")
    page = Page((tmp_path / "profile.html").read_text())
    assert "spam spam" in page.text and page.attributes.isdisjoint({"src", "href"})


def test_the_pages_show_the_texts_on_both_sides_of_a_threshold(built):
    graph, context = built.graph(), Context(InlinePool())
    mixture, fields = (graph.stage(f"{kind}/all") for kind in ("mixture", "fields"))
    shown = mixture.metadata(context, mixture.built())["beside_thresholds"].text
    assert (
        f"--- 4 is left out ---\n{ROWS[4]['text'].split()[0]}" in shown and "--- 5 passes" in shown
    )
    least = mixture.built().details.thresholds["best.keep:meta.score"]
    assert f"--- {least:.6g} passes" in shown and f"--- {least - 0.1:.6g} is left out" in shown
    page = fields.metadata(context, fields.built())
    assert "--- 29.8, in web ---\n1.298" in page["by web.meta.score"].text

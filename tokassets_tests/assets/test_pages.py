"""What the pages of assets say."""

import base64
import re
import warnings
from unittest.mock import MagicMock

import pytest

from tokassets.base.printable import in_figures
from tokassets.compute.pool import InlinePool
from tokassets.mixtures import pages
from tokassets.recipe.pages import plot_labels, wrapped
from tokassets.recipe.stage import Context
from tokassets_tests.kit import texts

SOURCES = {name: {"path": f"{name}.jsonl"} for name in "ab"}


@pytest.fixture
def two(project):
    for seed, name in enumerate("ab"):
        rows = [
            {"text": text, "score": seed + n / 200, "lang": ("中文", "हिन्दी")[n % 2]}
            for n, text in enumerate(texts(seed, 200, 50, 900))
        ]
        project.write_rows(f"{name}.jsonl", [*rows, {"text": name, "score": 1e9, "lang": "中文"}])
    return project


def page_of(project, key, **mixtures):
    project.write_recipe(sources=SOURCES, mixtures=mixtures)
    project.build()
    stage = project.graph().stage(key)
    return stage.metadata(Context(InlinePool()), stage.built())


def labels_in(markdown):
    svg = base64.b64decode(re.search(r"base64,([^)]*)", markdown.text)[1]).decode()
    return re.findall(r">([^<]+)</text>", svg)


@pytest.mark.slow
def test_a_mixture_shows_the_recipes_weights_and_each_sources_share(two):
    buckets = {name: {"weight": 1, "sources": [name]} for name in "ab"}
    buckets["a"]["keep"] = {"score": {"max": 0.1}}
    page = page_of(two, "mixture/m", m={"buckets": buckets, "size": 80_000, "when_short": "share"})
    assert [row["requested"] for row in page["shares"].rows] == ["50.000%"] * 2
    achieved = {row["bucket"]: row["achieved"] for row in page["shares"].rows}
    assert {row["source"]: row["share"] for row in page["sources"].rows} == achieved
    assert float(achieved["a"][:-1]) < 20
    assert max(map(len, page["sample"].text.splitlines())) <= 64


def test_a_new_bucket_starts_at_the_passes_that_earlier_stages_made_of_it(two):
    first = {"sources": ["a"], "size": 50_000}
    buckets = {"again": {"weight": 1, "sources": ["a"]}}
    page_of(two, "mixture/two", one=first, two={"after": "one", "buckets": buckets, "size": 20_000})
    manifest, axes = two.graph().stage("mixture/two").built(), MagicMock()
    pages.draw_stage_passes([*manifest.details.chain, manifest.stage_read("two")], axes)
    [(along, passes)] = [c.args for c in axes.plot.mock_calls if c.kwargs["label"] == "again"]
    supply = manifest.details.supply["again"]
    assert along == (50_000, 70_000)
    assert passes == pytest.approx((50_000 / supply, 70_000 / supply), abs=1e-5)


def test_a_renamed_stage_has_its_new_name(two):
    for first, second in (("one", "two"), ("start", "end")):
        mixtures = {first: {"sources": ["a"]}, second: {"sources": ["b"], "after": first}}
        page = page_of(two, f"mixture/{second}", **mixtures)
        assert f"tokens read: {first} | {second}" in labels_in(page["passes_across_stages"])


def test_a_field_is_pooled_and_marked_and_an_outlier_does_not_flatten_it(two):
    mixture = {"sources": ["a", "b"], "keep": {"score": {"min": 1.5}, "lang": ["中文"]}}
    with warnings.catch_warnings(action="error", category=UserWarning):
        page = page_of(two, "fields/m", m=mixture)
    assert {"中文", "हिन्दी"} <= set(labels_in(page["by lang"]))
    labels = labels_in(page["by score"])
    assert {"a", "b", "all", "threshold (dotted: the recipe's)"} <= set(labels)
    assert 1 < max(float(label) for label in labels if re.fullmatch(r"\d+\.\d+", label)) < 2.5
    before, after = page["by score"].text.split("THRESHOLD 1.5")
    numbers = [[*map(float, re.findall(r"--- ([\d.]+), in", part))] for part in (before, after)]
    assert max(numbers[0]) < 1.5 <= min(numbers[1])
    tokens = sum(two.graph().stage(f"tokens/bytes/{s}").built().ledger.written.tokens for s in "ab")
    assert f"| 50% | {tokens // 2:,} |" in page["by score"].text


def test_long_names_stay_apart_in_a_plot():
    names = [f"common_crawl_{part}_deduplicated_english" for part in ("2023", "2024", "2024b")]
    labels = plot_labels([*names, "web"])
    assert len(set(labels.values())) == 4 and labels["web"] == "web"
    assert "2023" in labels[names[0]]


@pytest.mark.parametrize(
    ("number", "text"),
    [(0.99996, "0.99996"), (0.5, "0.5"), (0.123456, "0.1235"), (1234567, "1,234,567"), (3, "3")],
)
def test_a_number_never_seems_rounder_than_it_is(number, text):
    assert in_figures(number) == text


def test_wide_letters_wrap_sooner():
    assert [*map(len, wrapped("中" * 40 + "\n\n" + "a" * 70).split("\n"))] == [32, 8, 0, 64, 6]


@pytest.mark.slow
def test_summaries_say_why_documents_left_and_nothing_of_helpers(two):
    two.write_rows("quiz.jsonl", ["Which planet of the solar system has the most moons of all?"])
    mixture = {"sources": ["a"], "keep": {"score": {"min": 0.5}}, "decontaminate": ["quiz"]}
    two.write_recipe(sources=SOURCES | {"quiz": {"path": "quiz.jsonl"}}, mixtures={"m": mixture})
    table = two.cli("build").stdout.partition("\n\n")[0]
    assert re.search(r"^mixture/m .* 100 keep:score$", table, re.M)
    assert not re.search("^(fields|overlaps|items)/", table, re.M)
    assert not re.search("Licence|limit|steps", two.command("plan"))
    totals = two.graph().stage("overlaps/m").totals(two.build()["overlaps/m"])
    assert totals["documents"] == 201 and "tokens" not in totals

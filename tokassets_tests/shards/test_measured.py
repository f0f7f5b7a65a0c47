"""The measured fields, against plain Python."""

import random
from itertools import chain

import numpy as np
import pytest

from tokassets.base.errors import RecipeError
from tokassets.shards import measured
from tokassets.shards.repetition import repeated_tokens
from tokassets_tests.copies.pages import edited, page, texts_of


def plainly_repeated(ids):
    repeated = set()
    for period in range(1, 65):
        start = 0
        for place in range(len(ids) - period + 1):
            if place == len(ids) - period or ids[place] != ids[place + period]:
                if place + period - start >= max(32, 4 * period):
                    repeated.update(range(start, place + period))
                start = place + 1
    return len(repeated)


@pytest.mark.parametrize("seed", range(8))
def test_repetition_is_that_of_a_plain_scan(seed):
    rng = random.Random(seed)

    def stretch():
        unit = rng.choices(range(9), k=rng.choice([1, 2, 3, 8, 13, 40, 64, 70]))
        return (unit * 40)[: rng.choice([0, 5, 31, 32, 33, 60, 160, 256, 300])]

    documents = [[n for _ in range(rng.randrange(4)) for n in stretch()] for _ in range(12)]
    documents += [[1, 2, 3]] * 200  # copies side by side are no repetition
    edges = np.cumsum([0, *map(len, documents)])
    counts = repeated_tokens(np.array([*chain(*documents)], np.uint16), edges)
    assert counts.tolist() == [*map(plainly_repeated, documents)]


SPAM, SPACES = page(1, 100).replace(" ", "x") + "buy now " * 50, "a" + " \n" * 200 + "b"
TEXTS = [page(0), SPAM, SPACES, "汉字" * 3, page(0), "", edited(page(0), 2)]


def write(project, **settings):
    project.write_rows("a.jsonl", TEXTS)
    project.write_rows("b.jsonl", [page(0)])
    sources = {name: {"path": f"{name}.jsonl", "accept": "null_field"} for name in "ab"}
    mixture = {"sources": ["a", "b"], "shuffle": False} | settings
    project.write_recipe(sources=sources, mixtures={"all": mixture})
    project.build()


def test_trace_shows_them(project, monkeypatch):
    monkeypatch.setattr(measured, "_BATCH_TOKENS", 50)
    write(project)
    fields = [project.json("trace", "mixture/all", row)[0]["fields"] for row in range(4)]
    assert [one["measured.tokens"] for one in fields] == [600, 500, 402, 18]
    assert [one["measured.repetition"] for one in fields] == [0, round(300 / 400, 3), 0, 0]
    assert [one["measured.copies"] for one in fields] == [3, 1, 1, 1]
    assert {one["measured.bytes_per_token"] for one in fields} == {1}
    assert "0.75" in project.command("trace", "mixture/all", 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"drop": {"measured.repetition": {"above": 0.5}}}, [0, 2, 3, 0, 6, 0]),
        ({"keep": {"measured.tokens": {"below": 500}}}, [2, 3]),
        ({"keep": {"measured.copies": {"min": 2}}}, [0, 0, 0]),
        ({"keep": {"measured.copies": [3]}, "dedup": True}, [0]),
        ({"keep": {"measured.copies": [4]}, "dedup": "near"}, [0]),
        ({"keep": {"measured.copies": [3]}, "dedup": {"near": 0.8, "except": "a"}}, [0]),
    ],
)
def test_they_serve_in_conditions(project, settings, kept):
    write(project, **settings)
    assert texts_of(project) == [TEXTS[place] for place in kept]
    assert project.json("plan")["warnings"] == []


@pytest.mark.slow
def test_copies_upsample_a_survivor_and_count_all_of_the_mixtures_sources(project):
    buckets = {
        "popular": {"passes": 2, "sources": "a", "keep": {"measured.copies": {"min": 3}}},
        "rest": {"passes": 1, "sources": ["a", "b"]},
    }
    write(project, sources=None, buckets=buckets, dedup=True)
    assert texts_of(project).count(page(0)) == 2
    by = project.json("report", "mixture/all", "--by", "measured.copies")["by"]["measured.copies"]
    assert by["3"] == 2 * 601


@pytest.mark.parametrize("encoding", ["cp1252", "latin-1"])
def test_mojibake_is_told_from_accents_and_other_scripts(project, encoding):
    sound = ["Été : «déjà» vu, à Zürich — Maß“", "汉字和标点。", "Привет", "it’s 👍🏽"]
    broken = [text.encode().decode(encoding, "replace") for text in sound]
    project.write_rows("a.jsonl", sound + broken)
    mixture = {"sources": "a", "shuffle": False, "drop": {"measured.mojibake": {"above": 0.2}}}
    project.write_recipe(sources={"a": {"path": "a.jsonl"}}, mixtures={"all": mixture})
    project.build()
    assert texts_of(project) == sound


def test_a_source_cannot_judge_by_them(project):
    project.write_recipe(sources={"a": {"path": "a", "drop": {"measured.tokens": {"below": 9}}}})
    with pytest.raises(RecipeError, match="move it to a mixture or a bucket"):
        project.graph()

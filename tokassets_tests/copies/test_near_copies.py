"""`dedup: near` removes a document only for one that stays, and that an oracle finds near."""

import random
import shutil
from itertools import chain, combinations

import numpy as np
import pytest

from tokassets.base.errors import DataError, RecipeError
from tokassets.compute import shuffle
from tokassets.copies import search
from tokassets.copies.components import least_linked
from tokassets.store.shard_file import Shard
from tokassets_tests.copies.pages import edited, jaccard, page, texts_of
from tokassets_tests.kit import built_keys, chat

SOURCES = {name: {"path": name} for name in ("web", "mirror")}


def write(project, dedup="near", others=None, **settings):
    mixture = {"sources": [*SOURCES], "dedup": dedup, "shuffle": False} | settings
    project.write_recipe(sources=SOURCES, mixtures={"all": mixture} | (others or {}))


@pytest.fixture
def mirrored(project):
    """Page n of the mirror has n edits, so that the similarities fall from 1 to about 0.6."""
    project.write_rows("web/a.jsonl", [{"text": page(n), "n": n, "score": 1} for n in range(30)])
    rows = [{"text": edited(page(n), n), "n": n, "score": 2 * (n % 2)} for n in range(30)]
    project.write_rows("mirror/a.jsonl", rows)
    return project


def unlike(threshold):
    copies = {edited(page(n), n): page(n) for n in range(30)}
    return [text for text, original in copies.items() if jaccard(text, original) < threshold]


def test_the_first_stays_and_each_removal_names_it(mirrored):
    write(mirrored)
    dropped = mirrored.build()["mixture/all"].manifest.ledger.dropped
    assert texts_of(mirrored) == [*map(page, range(30)), *unlike(0.8)]
    assert (dropped["duplicate"].rows, dropped["near_duplicate"].rows) == (1, 29 - len(unlike(0.8)))
    removed = mirrored.json("sample", "mixture/all", "--dropped", "near_duplicate", "-n", 99)
    assert len(removed) == dropped["near_duplicate"].rows > 8
    for one in removed:
        assert one["kept"] == {"source": "web", "file": "a.jsonl", "row": one["row"]}
        assert one["similarity"] == pytest.approx(jaccard(one["text"], page(one["row"])), abs=1e-12)


def test_other_settings_read_no_token_and_a_new_file_signs_only_itself(mirrored, monkeypatch):
    write(mirrored)
    mirrored.build()
    with monkeypatch.context() as patch:
        patch.setattr(Shard, "ids", None)
        for dedup in ({"near": 0.9}, {"near": 0.8, "except": "mirror"}, {"near": 1, "prefer": "n"}):
            write(mirrored, dedup)
            assert {*built_keys(mirrored.build())} <= {"fields/all", "mixture/all"}
    write(mirrored, {"near": 0.9})
    mirrored.write_rows("mirror/b.jsonl", [edited(page(3), 1, "new")])
    assert mirrored.build()["copies/all"].tallies[0].built == 1
    assert texts_of(mirrored) == [*map(page, range(30)), *unlike(0.9)]


@pytest.mark.slow
def test_prefer_chooses_among_exact_and_near_copies(mirrored):
    mirrored.write_rows("mirror/b.jsonl", [{"text": page(20), "score": 5}])
    write(mirrored, {"near": 0.9, "prefer": "score"}, holdout=601)
    mirrored.build()
    rows = [*mirrored.json("sample", "mixture/all", "-n", 99)]
    rows += mirrored.json("sample", "mixture/all", "--split", "validation")
    places = {(one["source"], one["file"], one["row"]) for one in rows}
    assert {("mirror", "a.jsonl", 1), ("web", "a.jsonl", 2), ("mirror", "b.jsonl", 0)} <= places
    assert places.isdisjoint(
        {("web", "a.jsonl", 1), ("mirror", "a.jsonl", 2), ("web", "a.jsonl", 20)}
    )


def test_prefer_takes_dates_and_refuses_words(project):
    project.write_rows("web/a.jsonl", [{"text": page(0), "day": "2024-05-01", "lang": "en"}])
    project.write_rows("mirror/a.jsonl", [{"text": edited(page(0), 1), "day": "2025-01-01T10:00Z"}])
    write(project, {"near": 0.8, "prefer": "day"})
    project.build()
    assert texts_of(project) == [edited(page(0), 1)]
    write(project, {"near": 0.8, "prefer": "lang"})
    with pytest.raises(DataError, match="`prefer` needs a number or a date, and `lang` is 'en'"):
        project.build()


def test_a_survivor_has_passed_the_filters_and_except_spares_a_source(mirrored):
    write(mirrored, drop={"score": [1]})
    mirrored.build()
    assert texts_of(mirrored) == [edited(page(n), n) for n in range(30)]
    write(mirrored, {"near": 0.8, "except": ["mirror"]})
    mirrored.build()
    assert len(texts_of(mirrored)) == 59


def test_a_chain_is_not_one_copy(project):
    versions = [page(0)]
    for step in range(8):
        versions.append(edited(versions[-1], 9, step))
    project.write_rows("web/a.jsonl", versions)
    project.write_rows("mirror/a.jsonl", ["tiny", "tinz"])
    write(project)
    project.build()
    expected = []
    for text in versions:
        if all(jaccard(text, kept) < 0.8 for kept in expected):
            expected.append(text)
    assert texts_of(project) == [*expected, "tiny", "tinz"] and 2 < len(expected) < 9


@pytest.mark.parametrize("best", [0, 137, 299])
def test_a_large_cluster_leaves_the_preferred_one(project, best):
    rows = [{"text": edited(page(0), 2, n), "score": -abs(n - best)} for n in range(300)]
    project.write_rows("web/a.jsonl", rows)
    template = page(1, 360)
    project.write_rows("mirror/a.jsonl", [template + page(n + 2, 240) for n in range(200)])
    write(project, {"near": 0.8, "prefer": "score"})
    project.build()
    kept = texts_of(project)
    assert (kept[0], len(kept)) == (rows[best]["text"], 201)


@pytest.mark.slow
def test_neither_tasks_nor_workers_change_a_byte(project, monkeypatch):
    rng, rows = random.Random(0), [page(n, 300) for n in range(40)]
    for number in range(400):
        rows.append(edited(rng.choice(rows), rng.randrange(5), number))
    project.write_rows("web/a.jsonl", rows[::2])
    project.write_rows("mirror/a.jsonl", rows[1::2])
    write(project, holdout=903, shuffle=True)
    project.build(workers=2)
    expected = [texts_of(project, split=split) for split in ("train", "validation")]
    assert all(jaccard(*pair) < 0.85 for pair in combinations(chain(*expected), 2))
    for name, value in (("CHUNK", 30), ("_LINKED_PAIRS", 20), ("_STORED_PAIRS", 50)):
        monkeypatch.setattr(search, name, value)
    monkeypatch.setattr(shuffle, "TASK_RECORDS", (70, 70))
    for kind in ("copies", "mixtures"):
        shutil.rmtree(project.folder / "store" / kind)
    assert len(project.build()["copies/all"].manifest.details.stems) > 3
    assert [texts_of(project, split=split) for split in ("train", "validation")] == expected


@pytest.mark.slow
@pytest.mark.parametrize("link", [{"after": "first"}, {"holdout": "first"}], ids=str)
def test_near_copies_of_a_borrowed_validation_and_of_what_was_read_stay_out(mirrored, link):
    first = {"sources": ["web"], "unit": "documents", "size": 10, "holdout": 10}
    write(mirrored, others={"first": first}, sources=["mirror"], **link)
    mirrored.build()
    earlier = texts_of(mirrored, "mixture/first", "validation")
    earlier += texts_of(mirrored, "mixture/first") if "after" in link else []
    copies = [edited(page(n), n) for n in range(30)]
    expected = [text for text in copies if all(jaccard(text, one) < 0.8 for one in earlier)]
    assert texts_of(mirrored) == expected and len(expected) < 28
    for one in mirrored.json("sample", "mixture/all", "--dropped", "near_duplicate"):
        assert one["kept"] == {"source": "web", "file": "a.jsonl", "row": one["row"]}


def test_a_later_stage_inherits_it_and_keeps_the_copy_that_was_read(mirrored):
    later = {"sources": ["mirror", "web"], "after": "all@run", "dedup": True}
    write(mirrored, size=10 * 601)
    mirrored.build()
    mirrored.command("pin", "mixture/all", "run")
    write(mirrored, size=10 * 601, others={"later": later})
    mirrored.build()
    read = texts_of(mirrored) + texts_of(mirrored, "mixture/later")
    assert len(read) == 30 + len(unlike(0.8))
    assert all(jaccard(*pair) < 0.8 for pair in combinations(read, 2))
    mirrored.write_recipe(sources=SOURCES, mixtures={"later": later})
    mirrored.answer("dedup: {near: 0.8}")


def test_chats_are_left_to_exact_dedup_unless_asked(project):
    project.write_rows("chats.jsonl", [chat("q", edited(page(0), n)) for n in (0, 0, 1)])
    for dedup, count in (("near", 2), ({"near": 0.8, "chats": True}, 1)):
        project.write_recipe(
            sources={"chats": {"path": "chats.jsonl", "chat": "messages"}},
            mixtures={"all": {"sources": "chats", "dedup": dedup}},
        )
        project.build()
        assert len(project.ids("mixture/all")) == count


@pytest.mark.slow
def test_plan_gc_and_verify_know_it(mirrored):
    write(mirrored)
    assert "near_duplicate" in mirrored.json("plan")["mixtures"]["all"]["known_once_tokenized"]
    mirrored.build()
    [bucket] = mirrored.json("plan")["mixtures"]["all"]["buckets"].values()
    assert bucket["supply"] == 601 * len(texts_of(mirrored))
    mirrored.command("gc", "--older-than", 0, "--yes")
    assert mirrored.json("verify", "copies/all")["ok"] and not built_keys(mirrored.build())
    write(mirrored, dedup=True)
    mirrored.build()
    mirrored.command("gc", "--older-than", 0, "--yes")
    assert not [
        *mirrored.folder.glob("store/copies/*/*"),
        *mirrored.folder.glob("store/annotations/*/*"),
    ]


@pytest.mark.parametrize(
    ("dedup", "message"),
    [
        ({"near": 80}, r"dedup\.near: from 0\.7 to 1, such as 0\.8, and not 80"),
        ({"near": 0.8, "except": "wbe"}, "there is no source 'wbe'; did you mean 'web'"),
        ({"near": 0.8, "prefers": "n"}, "the nearest is `prefer`"),
        ({"prefer": "n"}, "near"),
        ("fuzzy", "true.*near"),
    ],
)
def test_a_wrong_setting_is_named(project, dedup, message):
    write(project, dedup)
    with pytest.raises(RecipeError, match=message):
        project.graph()


@pytest.mark.parametrize("seed", range(5))
def test_linked_nodes_get_the_least_of_them(seed):
    rng = np.random.default_rng(seed)
    ones, others = rng.integers(0, 200, (2, 120))
    groups = [{node} for node in range(200)]
    for one, other in zip(ones, others, strict=True):
        merged = groups[one] | groups[other]
        groups = [merged if node in merged else group for node, group in enumerate(groups)]
    assert least_linked(200, ones, others).tolist() == [*map(min, groups)]

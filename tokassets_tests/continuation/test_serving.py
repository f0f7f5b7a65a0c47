"""What a name means to a job: `after`, `path`, `--run`, `log`, and what `gc` spares."""

import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tokassets
from tokassets.base.errors import DataError, RecipeError
from tokassets_tests.continuation.site import (
    SOURCES,
    TAKEDOWN,
    pages_in,
    stage,
    take_down,
    write_pages,
    write_stages,
)
from tokassets_tests.kit import Project, read_megatron

CURRICULUM = {"one": stage(40, holdout=10), "two": stage(40, after="one")}


@pytest.mark.parametrize("is_pinned", [False, True])
def test_after_is_refused_once_it_could_mean_two_builds(site, is_pinned):
    write_stages(site, **CURRICULUM)
    site.build()
    trained, held = (pages_in(site, "mixture/one", split) for split in ("train", "validation"))
    label = site.path("mixture/one").name
    if is_pinned:
        site.command("path", "megatron/one", "--run", label := "run1")
    write_pages(site, "b", range(100, 150))
    [asked] = site.questions().values()
    assert f"`after: one@{label}`" in asked and "web/b.jsonl is new" in asked
    assert ("accept: [replanning]" in asked) != is_pinned
    with pytest.raises(DataError, match=r"is not served|is behind"):
        site.command("path", "megatron/two")
    site.answer(f"after: one@{label}")
    assert set(pages_in(site, "mixture/two")).isdisjoint(trained + held)
    assert pages_in(site, "mixture/two", "validation") == held


@pytest.mark.slow
def test_replanning_follows_the_newest_until_a_build_is_pinned(site):
    write_stages(site, **CURRICULUM | {"two": stage(40, after="one", accept=["replanning"])})
    for number in (1, 2, 3):
        write_pages(site, number, range(100 * number, 100 * number + 20))
        site.build()
        assert set(pages_in(site, "mixture/two")).isdisjoint(pages_in(site, "mixture/one"))
    site.command("path", "megatron/one", "--run", "run1")
    site.build()
    write_pages(site, "b", range(500, 520))
    assert "`after: one@run1`" in site.questions()["pinned_stage"]


def test_a_rebuild_with_the_same_data_is_no_second_build(site):
    write_stages(site, **CURRICULUM)
    site.build()
    before = pages_in(site, "mixture/two")
    write_stages(site, **CURRICULUM | {"one": stage(40, holdout=10, min_tokens=2)})
    site.build()
    assert pages_in(site, "mixture/two") == before


def test_log_gives_each_build_with_its_cause_and_pins(site):
    write_stages(site, one=stage(**TAKEDOWN))
    assert site.json("log", "megatron/one") == []
    names = []
    for edit in (
        lambda: None,
        lambda: write_pages(site, "b", [100]),
        lambda: take_down(site, range(20)),
        lambda: write_stages(site, one=stage(**TAKEDOWN, seed=1)),
    ):
        edit()
        site.build()
        site.build()
        names.append(site.path("megatron/one").name)
    site.command("pin", f"megatron/one@{names[1]}", "second")
    log = site.json("log", "megatron/one")[::-1]
    assert [(one["fingerprint"], one["pins"]) for one in log] == [
        (name, ["second"] if name == names[1] else []) for name in names
    ]
    causes = [
        "first build",
        "web/b.jsonl is new",
        "gone.txt changed",
        "seed changed in mixture/one",
    ]
    assert [one["cause"] for one in log] == causes
    assert names[0] in site.command("log", "megatron/one")


@pytest.mark.slow
@pytest.mark.parametrize("where", ["mixture", "source", "earlier stage"])
@pytest.mark.parametrize("has_failed", [False, True])
def test_nothing_is_served_once_a_list_has_grown(site, where, has_failed):
    sources = {"web": {"path": "web"} | TAKEDOWN} if where == "source" else SOURCES
    mixtures = {"last": stage(60, **(TAKEDOWN if where == "mixture" else {}))}
    if where == "earlier stage":
        write_stages(site, first=stage(5, **TAKEDOWN))
        site.build()
        site.command("pin", "mixture/first", "run")
        mixtures["last"]["after"] = "first@run"
    write_stages(site, sources, **mixtures)
    site.build()
    old = site.path("megatron/last")
    take_down(site, range(70))
    if has_failed:
        with pytest.raises(DataError, match="Not enough data"):
            site.build()
    for serve in (
        lambda: site.command("path", "megatron/last"),
        lambda: tokassets.path(site.recipe, "megatron/last", run="new"),
        lambda: tokassets.open_dataset(site.recipe, "mixture/last"),
    ):
        with pytest.raises(DataError, match=r"is behind: (gone\.txt changed|.* was rebuilt)"):
            serve()
    assert tokassets.path(site.recipe, f"megatron/last@{old.name}") == str(old)


def test_a_build_behind_its_inputs_or_its_weights_is_not_served(site):
    (site.folder / "w.csv").write_text("lang,weight\nen,1\nfr,1\n")
    one = stage(20)
    one["buckets"]["web"] |= {"by": "lang", "weights": {"file": "w.csv"}}
    write_stages(site, one=one)
    site.build()
    (site.folder / "w.csv").write_text("lang,weight\nen,3\nfr,1\n")
    with pytest.raises(DataError, match=r"w\.csv changed"):
        site.command("path", "megatron/one")
    site.build("mixture/one")
    with pytest.raises(DataError, match="mixture/one was rebuilt"):
        site.command("path", "megatron/one")


def test_a_run_means_one_build_for_ever(site):
    write_stages(site, one=stage(50, **TAKEDOWN))
    site.build()
    launched = site.command("path", "megatron/one", "--run", "7b")
    documents = read_megatron(launched.strip())
    write_pages(site, "b", range(100, 150))
    take_down(site, range(20))
    write_stages(site, one=stage(50, **TAKEDOWN, seed=3))
    for _ in range(2):
        assert site.command("path", "megatron/one", "--run", "7b") == launched
        site.build()
        site.command("gc", "--older-than", 0, "--yes", "--exports")
    assert site.command("path", "megatron/one") != launched
    dataset = tokassets.open_dataset(site.recipe, "mixture/one", run="7b")
    assert [row["input_ids"].tolist() for row in dataset] == documents
    assert read_megatron(launched.strip()) == documents


def test_the_ranks_of_a_job_get_one_build_and_a_run_has_one_of_each_mixture(site):
    exports = {name: {"from": "one", "format": "megatron"} for name in "ab"}
    site.write_recipe(sources=SOURCES, mixtures={"one": stage()}, exports=exports)
    site.build()
    with ThreadPoolExecutor(4) as ranks:
        paths = ranks.map(lambda _: tokassets.path(site.recipe, "megatron/a", "job"), range(4))
        assert set(paths) == {str(site.path("megatron/a"))}
    write_pages(site, "b", [100])
    site.build()
    with pytest.raises(RecipeError, match="is of an earlier build of mixture/one"):
        site.command("path", "megatron/b", "--run", "job")


def test_a_pin_that_another_rank_makes_meanwhile_is_no_strangers(site, monkeypatch):
    write_stages(site, one=stage())
    site.build()
    refs = type(site.graph().stage("mixture/one").project.refs)
    own_pins = refs.own_pins

    def overtaken(self):
        pins = own_pins(self)
        monkeypatch.setattr(refs, "own_pins", own_pins)
        tokassets.path(site.recipe, "mixture/one", "job")
        return pins

    monkeypatch.setattr(refs, "own_pins", overtaken)
    assert tokassets.path(site.recipe, "mixture/one", "job") == str(site.path("mixture/one"))


def test_gc_spares_what_was_lately_current_or_read(site, monkeypatch):
    def after_days(days):
        monkeypatch.setattr(time, "time", lambda: now() + days * 86400)

    now = time.time
    write_stages(site, one=stage())
    site.build()
    read, before = site.path("mixture/one"), site.ids("mixture/one")
    job = tokassets.open_dataset(site.recipe, "mixture/one")
    write_pages(site, "a", range(200, 300))
    site.build()
    spared = site.json("gc", "--yes", "--exports")
    assert spared["garbage"] == [] and spared["spared_bytes"] > 0
    assert "It spares" in site.command("gc")
    after_days(10)
    assert [row["input_ids"].tolist() for row in job] == before
    after_days(20)
    site.command("gc", "--yes", "--exports")
    assert site.ids(f"mixture/one@{read.name}") == before
    after_days(40)
    assert site.json("gc", "--yes", "--exports")["spared_bytes"] == 0
    assert not read.exists()


@pytest.mark.slow
def test_building_like_a_later_stage_says_which_build_comes_first(site, tmp_path):
    write_stages(site, one=stage(40))
    site.build()
    first = shutil.copytree(
        site.command("path", "megatron/one", "--run", "r").strip(), tmp_path / "1"
    )
    write_pages(site, "b", range(100, 150))
    write_stages(site, one=stage(40), two=stage(after="megatron/one@r"))
    site.build()
    second = shutil.copytree(site.path("megatron/two"), tmp_path / "2")
    other = Project(shutil.copytree(site.folder, tmp_path / "other", ignore=lambda *_: ["store"]))
    with pytest.raises(DataError, match="Make that build first") as refusal:
        other.command("build", "--like", second)
    other.command("build", "--like", first)
    other.command(*re.search(r"`tokassets (pin [^`]+)`", str(refusal.value))[1].split())
    other.command("build", "--like", second)
    assert read_megatron(other.path("megatron/two")) == read_megatron(second)

"""A ban holds for the rest of a run, validation included, until it is lifted by name."""

import pytest

from tokassets.base.errors import DataError, RecipeError
from tokassets_tests.continuation.site import (
    SOURCES,
    TAKEDOWN,
    pages_in,
    stage,
    take_down,
    url_of,
    write_pages,
    write_stages,
)
from tokassets_tests.kit import BOS, EOS, notes_of, warnings_of

BANNED = set(range(10))
WITH_BANNED = SOURCES | {"banned": {"path": "banned.jsonl"}}
QUESTION = "Why do the leaves of a beech turn brown before they fall in autumn?"
FORMS = {
    "a list": TAKEDOWN,
    "values": {"drop": {"url": [url_of(n) for n in BANNED]}},
    "bounds": {"drop": {"n": {"below": 10}}},
    "keep": {"keep": {"n": {"min": 10}}},
    "exclude": {"exclude": ["banned"]},
}


def rest_of(project, *earlier):
    read = {page for key in earlier for page in pages_in(project, key)}
    return set(range(100)) - read


@pytest.mark.slow
@pytest.mark.parametrize("after", ["one", "one@run", "megatron/one@run"])
@pytest.mark.parametrize("ban", FORMS.values(), ids=FORMS)
def test_a_later_stage_that_omits_a_ban_has_it(site, ban, after):
    site.write_rows("banned.jsonl", [f"page {n:03}" for n in BANNED])
    write_stages(site, WITH_BANNED, one=stage(20, **ban))
    site.build()
    site.command("pin", "megatron/one", "run")
    two, three = stage(20, after=after), stage(after="two")
    write_stages(site, WITH_BANNED, one=stage(20, **ban), two=two, three=three)
    assert warnings_of(site.build()) == []
    assert rest_of(site, "mixture/one", "mixture/two", "mixture/three") == BANNED


def test_bans_add_up_and_a_later_keep_replaces(site):
    take_down(site, range(10, 20), "more.txt")
    one = stage(5, **TAKEDOWN, keep={"lang": "en"})
    two = stage(5, after="one", drop={"url": {"file": "more.txt"}})
    three = stage(after="two", drop={"url": [url_of(21)]}, keep={"lang": "fr"})
    write_stages(site, one=one, two=two, three=three)
    site.build()
    assert all(page % 2 == 0 and page >= 20 for page in pages_in(site, "mixture/two"))
    assert sorted(pages_in(site, "mixture/three")) == [*range(23, 100, 2)]


def test_benchmarks_and_dedup_are_inherited(site):
    site.write_rows("banned.jsonl", [QUESTION])
    site.write_rows("web/b.jsonl", [f"Quiz. {QUESTION}", *["page 500"] * 3])
    one = stage(1, decontaminate=["banned"], dedup=True, shuffle=False)
    write_stages(site, WITH_BANNED, one=one, two=stage(after="one"))
    site.build()
    assert sorted(pages_in(site, "mixture/two")) == [*range(1, 100), 500]
    write_stages(site, WITH_BANNED, one=one, two=stage(after="one", dedup=False))
    with pytest.raises(RecipeError, match=r"to end it, write `lift: \[dedup\]`"):
        site.graph()


def test_markers_are_inherited(site):
    write_stages(site, one=stage(5, begin_document="bos"), two=stage(after="one"))
    site.build()
    assert {(ids[0], ids[-1]) for ids in site.ids("mixture/two")} == {(BOS, EOS)}


def test_lift_ends_a_ban_for_good_and_must_name_one(site):
    one, three = stage(20, **TAKEDOWN), stage(after="two")
    write_stages(site, one=one, two=stage(1, after="one", lift=["drop.url"]), three=three)
    site.build()
    assert rest_of(site, "mixture/one", "mixture/two", "mixture/three") == set()
    write_stages(site, one=one, two=stage(after="one", lift=["drop.uri"]))
    with pytest.raises(DataError, match=r"names 'drop\.uri', and earlier stages hand on drop\.url"):
        site.build()


def test_a_ban_outlasts_the_entry_and_the_lines_that_stated_it(site):
    write_stages(site, one=stage(20, **TAKEDOWN))
    site.build()
    site.command("pin", "mixture/one", "run")
    unread = rest_of(site, "mixture/one")
    newly = sorted(unread - BANNED)[:3]
    take_down(site, newly)
    write_stages(site, two=stage(after="one@run"))
    site.build()
    site.command("gc", "--older-than", 0, "--yes", "--exports")
    assert set(pages_in(site, "mixture/two")) == unread - BANNED - set(newly)
    (site.folder / "gone.txt").unlink()
    with pytest.raises(DataError, match=r"gone\.txt, which is gone.*`lift: \[drop\.url\]`"):
        site.build()


def test_an_exclusion_that_the_recipe_has_lost_is_asked_for(site):
    site.write_rows("banned.jsonl", [f"page {n:03}" for n in BANNED])
    write_stages(site, WITH_BANNED, one=stage(20, exclude=["banned"]))
    site.build()
    site.command("pin", "mixture/one", "run")
    write_stages(site, WITH_BANNED, two=stage(after="one@run"))
    site.answer("exclude: [banned]")
    assert rest_of(site, "mixture/one@run", "mixture/two") == BANNED


def test_a_buckets_drop_must_be_repeated_or_lifted(site):
    one = stage(20)
    one["buckets"]["web"] |= TAKEDOWN
    write_stages(site, one=one, two=stage(after="one"))
    site.answer("lift: [web.drop.url]")
    assert rest_of(site, "mixture/one", "mixture/two") == set()
    write_stages(site, one=one, two=stage(after="one", **TAKEDOWN))
    site.build()
    assert rest_of(site, "mixture/one", "mixture/two") == BANNED


def test_a_copy_of_a_listed_page_stays_out_of_a_stage_with_other_sources(site):
    site.write_rows("mirror.jsonl", [{"text": f"page {n:03}", "url": "x"} for n in (3, 300)])
    sources = SOURCES | {"mirror": {"path": "mirror.jsonl"}}
    two = {"sources": ["mirror"], "after": "one"}
    write_stages(site, sources, one=stage(20, **TAKEDOWN), two=two)
    site.build()
    assert pages_in(site, "mixture/two") == [300]


@pytest.mark.slow
@pytest.mark.parametrize("link", [{"after": "one@run"}, {"holdout": "one"}], ids=str)
def test_a_takedown_leaves_a_validation_that_was_chosen_before(site, link):
    write_stages(site, one=stage(20, holdout=10))
    site.build()
    site.command("pin", "mixture/one", "run")
    held = pages_in(site, "mixture/one", "validation")
    take_down(site, held[:3])
    write_stages(site, one=stage(20, holdout=10), two=stage(**link, **TAKEDOWN))
    assert "3 of the 10 documents of the validation" in notes_of(site.build())
    assert pages_in(site, "mixture/two", "validation") == held[3:]
    assert set(held).isdisjoint(pages_in(site, "mixture/two"))
    assert site.json("verify", "megatron/two")["ok"]
    validation = site.json("report", "megatron/two")["stages"][-1]["validation"]
    assert validation == {"documents": 7, "removed": {"drop:url": 3}}


def test_a_shared_validation_is_cut_by_no_bound_and_asks_about_values(site):
    one = stage(20, holdout=10)
    write_stages(site, one=one, two=stage(holdout="one", drop={"n": {"below": 50}}))
    site.build()
    held = pages_in(site, "mixture/one", "validation")
    assert min(held) < 50 and pages_in(site, "mixture/two", "validation") == held
    write_stages(site, one=one, two=stage(holdout="one", drop={"url": [url_of(held[0])]}))
    site.answer("accept: [kept_in_validation]")
    assert pages_in(site, "mixture/two", "validation") == held


def test_a_page_that_a_source_took_down_leaves_the_validation(site):
    write_stages(site, one=stage(20, holdout=10))
    site.build()
    site.command("pin", "mixture/one", "run")
    held = pages_in(site, "mixture/one", "validation")
    take_down(site, held[:1])
    write_stages(site, {"web": {"path": "web"} | TAKEDOWN}, two=stage(after="one@run"))
    site.build()
    assert pages_in(site, "mixture/two", "validation") == held[1:]
    write_pages(site, "a", range(200, 300))
    assert "10 of the 10 documents" in site.questions()["lost_validation"]


def test_no_export_names_who_was_taken_down_by_an_earlier_stage(site):
    ban = {"drop": {"url": [{"file": "gone.txt"}, "https://canary.org/"]}}
    write_stages(site, one=stage(20, **ban), two=stage(after="one"))
    site.build()
    written = b"".join(file.read_bytes() for file in site.path("megatron/two").iterdir())
    assert b"canary" not in written and b"gone.txt" not in written


def test_a_domain_takes_its_subdomains_whatever_the_match(project):
    urls = ["https://blog.evil.net/p", "https://site.org/p?x=1", "https://notevil.net/"]
    project.write_rows(
        "web/a.jsonl", [{"text": f"page {n:03}", "url": url} for n, url in enumerate(urls)]
    )
    (project.folder / "gone.txt").write_text("evil.net\nhttps://site.org/p\n")
    write_stages(project, one=stage(drop={"url": {"file": "gone.txt", "match": "prefix"}}))
    project.build()
    assert pages_in(project, "mixture/one") == [2]


@pytest.mark.slow
def test_a_ban_outlasts_the_row_that_it_names(project):
    write_pages(project, "a", range(40))
    take_down(project, [99])
    write_stages(project, one=stage(5, holdout=5, **TAKEDOWN))
    project.build()
    project.command("pin", "mixture/one", "run")
    held, read = (pages_in(project, "mixture/one", split) for split in ("validation", "train"))
    banned = [held[0], min(set(range(40)) - {*held, *read})]
    take_down(project, banned)
    write_pages(project, "a", set(range(40)) - set(banned))
    mirrors = [{"text": f"page {n:03}", "url": f"https://mirror.org/{n}"} for n in banned]
    project.write_rows("web/b.jsonl", mirrors)
    write_stages(project, one=stage(5, holdout=5, **TAKEDOWN), two=stage(after="one@run"))
    project.build("mixture/two")
    project.command("gc", "--yes", "--older-than", 0)
    trained = pages_in(project, "mixture/two")
    assert set(trained) == set(range(40)) - {*held, *read, *banned}
    assert sorted(pages_in(project, "mixture/two", "validation")) == sorted(held[1:])
    # Its validation is of a file's earlier shard, whose rows are not counted a second time.
    assert project.json("report", "mixture/two")["stages"][-1]["documents"] == len(trained)


def test_a_text_that_a_ban_took_from_the_validation_is_not_trained_once_that_is_lifted(site):
    write_stages(site, one=stage(5, holdout=5))
    site.build()
    held = pages_in(site, "mixture/one", "validation")
    take_down(site, held[:1])
    two, three = stage(5, after="one", **TAKEDOWN), stage(after="two", lift=["drop.url"])
    write_stages(site, one=stage(5, holdout=5), two=two, three=three)
    site.build()
    assert rest_of(site, "mixture/one", "mixture/two", "mixture/three") == set(held)

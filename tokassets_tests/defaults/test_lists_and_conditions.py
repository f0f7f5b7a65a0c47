"""Every line of a list and every condition means what its author meant, or is refused."""

import datetime
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokassets.base.errors import DataError
from tokassets_tests.defaults.small import texts_in, trained, write
from tokassets_tests.kit import pieces_tokenized

URLS = {
    "good": "https://good.org/a",
    "blank": "",
    "alike": "https://notbad.org/a",
    "bad": "https://www.bad.org/a",
    "deeper": "http://blog.bad.org/b?x=1",
    "worse": "https://worse.net/c",
    "shop": "https://xn--bcher-kva.example/d",
}
PAGES = [{"text": name, "url": url} for name, url in URLS.items()]
SITE = {"bad", "deeper"}
ON_EITHER = pytest.mark.parametrize("owner", ["source", "mixture"])


def with_list(project, owner, content, match=None, field="url", rows=PAGES):
    (project.folder / "list.txt").write_text(content, "utf-8")
    listed = {"file": "list.txt"} | ({"match": match} if match else {})
    write(project, rows, **{owner: {"drop": {field: listed}}})


@pytest.mark.slow
@ON_EITHER
@pytest.mark.parametrize("match", [None, "domain"])
@pytest.mark.parametrize(
    ("content", "banned"),
    [
        ("bad.org", SITE),
        ("BAD.org,\nworse.net;", SITE | {"worse"}),
        ("bad.org worse.net", SITE | {"worse"}),
        ("# a list\nbad.org\xa0# asked in May", SITE),
        ("127.0.0.1 localhost\n0.0.0.0 bad.org worse.net", SITE | {"worse"}),
        ("[Adblock Plus]\n! a list\n||bad.org^", SITE),
        ("*.bad.org.", SITE),
        ("Bücher.example", {"shop"}),
    ],
)
def test_a_line_bans_the_sites_that_it_names(project, owner, match, content, banned):
    with_list(project, owner, content, match)
    assert trained(project) == [name for name in URLS if name not in banned]


@pytest.mark.slow
@ON_EITHER
@pytest.mark.parametrize("match", [None, "prefix"])
@pytest.mark.parametrize(
    "line",
    ["bad.org/a", "http://bad.org/a # gone", "https://www.bad.org/a\xa0", "<https://bad.org/a>"],
)
def test_a_line_bans_the_page_that_it_names(project, owner, match, line):
    with_list(project, owner, line, match)
    assert trained(project) == [name for name in URLS if name != "bad"]


@ON_EITHER
@pytest.mark.parametrize("line", ["see the letter of May", "bad.org/a"])
def test_a_line_that_is_no_domain_is_refused_by_its_number(project, owner, line):
    with_list(project, owner, f"worse.net\n\n{line}", "domain")
    with pytest.raises(DataError, match=r"list\.txt, line 3"):
        project.build()


@ON_EITHER
def test_an_empty_list_is_asked_about(project, owner):
    with_list(project, owner, "# nothing yet\n")
    project.answer("accept: [empty_list]")
    assert texts_in(project) == [*URLS]


@ON_EITHER
@pytest.mark.parametrize("line", ["1.23457E+17", "123456789012345000"])
def test_an_id_that_a_spreadsheet_rounded_is_refused(project, owner, line):
    with_list(project, owner, line, field="id", rows=[{"text": "a", "id": 123456789012345678}])
    with pytest.raises(DataError, match="line 1: a spreadsheet has rounded the id"):
        project.build()


def test_a_source_without_the_field_of_a_drop_is_asked_about(project):
    project.write_rows("other.jsonl", [{"text": "elsewhere", "link": URLS["bad"]}])
    mixture = {"sources": ["s", "other"], "drop": {"url": URLS["worse"]}}
    write(project, PAGES, mixture=mixture, sources={"other": {"path": "other.jsonl"}})
    assert pieces_tokenized(project.answer("accept: [other_lacks_url]")) == 0
    assert "elsewhere" in texts_in(project)


@pytest.mark.parametrize("dedup", [False, True])
def test_a_listed_page_goes_with_its_copies(project, dedup):
    rows = [{"text": "bad", "url": "https://mirror.example/1"}, *PAGES]
    with_list(project, "mixture", "bad.org", rows=rows)
    project.add_settings("mixtures", "m", dedup=dedup)
    assert project.build()["mixture/m"].manifest.ledger.dropped["copy_of_listed"].rows == 1
    assert texts_in(project) == [name for name in URLS if name not in SITE]


@ON_EITHER
def test_one_field_takes_a_list_of_conditions(project, owner):
    (project.folder / "sites.txt").write_text("bad.org")
    (project.folder / "pages.txt").write_text("worse.net/c")
    lists = [{"file": "sites.txt", "match": "domain"}, {"file": "pages.txt"}, None]
    write(project, PAGES, **{owner: {"drop": {"url": lists}}})
    assert trained(project) == ["good", "alike", "shop"]


@ON_EITHER
@pytest.mark.parametrize(
    "spell",
    [
        lambda day: day,
        lambda day: datetime.datetime(*day.timetuple()[:3], 23, 59, tzinfo=datetime.UTC),
        lambda day: f"{day}T23:59:00Z",
        lambda day: f"{day:%d.%m.%Y}",
        lambda day: f"{day:%B %d, %Y}",
    ],
)
def test_a_date_is_a_bound(project, owner, spell):
    days = [datetime.date(2024, 12, day) for day in (29, 30, 31)]
    (project.folder / "data").mkdir()
    table = pa.table({"text": ["early", "last", "late"], "date": [*map(spell, days)]})
    pq.write_table(table, project.folder / "data/a.parquet")
    write(project, **{owner: {"keep": {"date": {"max": "2024-12-30"}}}})
    assert trained(project) == ["early", "last"]


@ON_EITHER
def test_a_date_with_two_readings_is_refused(project, owner):
    keep = {"keep": {"date": {"below": "2025-01-15"}}}
    write(project, [{"text": "a", "date": "01/02/2025"}], **{owner: keep})
    with pytest.raises(DataError, match="not a date with one reading"):
        project.build()


@ON_EITHER
@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("meta.toxic", lambda score: json.dumps({"toxic": score})),
        ("meta.toxic", lambda score: str({"toxic": score})),
        ("meta.toxic", lambda score: [{"toxic": 0}, {"toxic": score}]),
        ("meta", lambda score: [[0, 10, 0.1], [10, 20, score]]),
    ],
)
def test_a_name_leads_into_json_text_lists_and_spans(project, owner, name, spell):
    rows = [{"text": "mild", "meta": spell(0.2)}, {"text": "toxic", "meta": spell(0.9)}]
    write(project, rows, **{owner: {"drop": {name: {"above": 0.5}}}})
    assert trained(project) == ["mild"]


def test_a_weight_of_zero_leaves_a_bucket_out_and_keeps_its_validation(project):
    project.write_rows("data/a.jsonl", [{"text": f"{n % 2}{n}", "odd": n % 2} for n in range(10)])
    buckets = {
        "odd": {"weight": 0, "sources": "s", "keep": {"odd": 1}},
        "even": {"weight": 1, "sources": "s"},
    }
    mixture = {"buckets": buckets, "unit": "documents", "holdout": {"each_bucket": 1}}
    project.write_recipe(sources={"s": {"path": "data"}}, mixtures={"m": mixture})
    assert [text[0] for text in trained(project)] == ["0"] * 4
    assert [text[0] for text in texts_in(project, "validation_odd")] == ["1"]

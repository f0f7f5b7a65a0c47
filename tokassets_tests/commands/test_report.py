"""`tokassets report`, and the card of an export, over what each stage of a run really read."""

import re
from collections import Counter
from html.parser import HTMLParser

import pytest

from tokassets.base.errors import DataError, RecipeError
from tokassets_tests.kit import chat

HOSTILE = '<script src="//x.example/a"></script> [a](http://x.example) | *b*'
ROWS = [
    {
        "text": f"page {n:03}" + "." * (n % 7),
        "url": f"https://www.site{n % 3}.org/{n}",
        "date": f"{2020 + n % 4}-03-0{1 + n % 9}T10:00:00Z",
        "license": ("MIT", "CC-BY-4.0")[n % 2],
        "topic": HOSTILE if n % 10 == 0 else "news",
    }
    for n in range(100)
]
BY_TEXT = {row["text"]: row for row in ROWS}


@pytest.fixture
def run(project):
    """Thirty documents of a first stage, and then all of a second, which adds maths."""
    project.write_rows("web.jsonl", ROWS)
    project.write_rows("maths.jsonl", [f"{n} + {n} = {2 * n}" for n in range(20)])
    project.write_rows("chats.jsonl", [chat("hello", "hi")])
    (project.folder / "gone.txt").write_text("https://elsewhere.org/1\n")
    sources = {name: {"path": f"{name}.jsonl"} for name in ("web", "maths")}
    sources["chats"] = {"path": "chats.jsonl", "chat": "messages"}
    mixtures = {
        "one": {"sources": ["web", "maths"], "drop": {"url": [{"file": "gone.txt"}]}},
        "two": {"sources": "web", "after": {"build": "one", "rows": 30}, "size": 200},
        "tuning": {"sources": "chats"},
    }
    mixtures["one"]["accept"] = ["maths_lacks_url"]
    exports = {"two": {"from": "two", "format": "megatron"}}
    project.write_recipe(sources=sources, mixtures=mixtures, exports=exports)
    project.build()
    return project


def texts_read(run):
    stages = (run.ids("mixture/one")[:30], run.ids("mixture/two"))
    return [[bytes(ids[:-1]).decode() for ids in rows] for rows in stages]


def tokens_by(texts, label_of):
    tokens = Counter()
    for text in texts:
        tokens[label_of(BY_TEXT.get(text))] += len(text) + 1
    return dict(tokens)


@pytest.mark.slow
def test_the_figures_are_those_of_what_was_read(run):
    first, second = texts_read(run)
    report = run.json("report", "megatron/two", "--by", "topic")
    read = first + second
    assert (report["documents"], report["tokens"]) == (len(read), sum(len(t) + 1 for t in read))
    assert [stage["documents"] for stage in report["stages"]] == [30, len(second)]
    assert report["by"] == {
        "source": tokens_by(read, lambda row: "web" if row else "maths"),
        "topic": tokens_by(read, lambda row: row["topic"] if row else "null"),
    }
    assert report["licences"] == tokens_by(read, lambda row: row["license"] if row else "null")
    assert report["days"] == tokens_by(read, lambda row: row["date"][:10] if row else "null")
    assert report["domains"] == tokens_by(read, lambda row: row["url"][12:21] if row else "null")
    supply = sum(len(text) + 1 for text in BY_TEXT)
    assert report["passes"]["source"]["web"] == round(report["by"]["source"]["web"] / supply, 4)


@pytest.mark.slow
def test_post_training_joins_it_and_the_last_stage_may_have_ended_early(run):
    first, second = texts_read(run)
    report = run.json("report", "mixture/two", "mixture/tuning", "--rows", 4)
    [tuning] = run.ids("mixture/tuning")
    assert [stage["tokens"] for stage in report["stages"]] == [
        sum(len(text) + 1 for text in first),
        sum(len(text) + 1 for text in second[:4]),
        len(tuning),
    ]


@pytest.mark.slow
def test_it_says_when_a_text_was_read_before_its_ban_and_names_people_on_request(run, tmp_path):
    first, _ = texts_read(run)
    places = [place for place, text in enumerate(first) if text in BY_TEXT][:2]
    urls = [BY_TEXT[first[place]]["url"] for place in places]
    (run.folder / "gone.txt").write_text("\n".join([*urls, "https://elsewhere.org/1"]))
    report = run.json("report", "megatron/two", "--out", tmp_path / "page.html")
    assert [(one["texts"], one["at"]) for one in report["takedowns"]] == [(2, places), (0, None)]
    assert urls[0] not in str(report) + (tmp_path / "page.html").read_text()
    lines = run.json("report", "megatron/two", "--lines")["lines"]
    assert {one["line"]: one["documents"] for one in lines} == dict.fromkeys(urls, 1)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.text += text


@pytest.mark.slow
def test_the_page_loads_nothing_and_corpus_text_stays_text(run, tmp_path):
    for name in ("page.html", "card.md"):
        run.command("report", "megatron/two", "--by", "topic", "--out", tmp_path / name)
    page = Page(html := (tmp_path / "page.html").read_text())
    assert HOSTILE in page.text and "2.3. Data crawled and scraped" in page.text
    assert page.tags.isdisjoint({"script", "link", "img", "a", "iframe"})
    assert page.attributes.isdisjoint({"src", "href"}) and "url(" not in html
    markdown = (tmp_path / "card.md").read_text()
    assert "script src" in markdown and not re.search(r"(?<!\\)(<script|\[a)", markdown)


@pytest.mark.slow
def test_a_source_that_has_changed_since_is_still_counted(run):
    before = run.json("report", "megatron/two")
    run.write_rows("web.jsonl", ["other"])
    after = run.json("report", "megatron/two")
    assert (after["tokens"], after["by"]) == (before["tokens"], before["by"])


@pytest.mark.slow
def test_a_wrong_field_or_file_is_refused(run, monkeypatch):
    with pytest.raises(DataError, match="has the field 'topc'"):
        run.json("report", "megatron/two", "--by", "topc")
    monkeypatch.chdir(run.folder)
    for _ in range(2):
        assert "Wrote report.html" in run.command("report", "megatron/two")
    (run.folder / "report.html").write_text("mine")
    with pytest.raises(RecipeError, match="is not a report of tokassets"):
        run.command("report", "megatron/two")


@pytest.mark.slow
def test_the_last_stages_card_says_that_it_is_one_and_gives_the_run(run):
    report, card = run.json("report", "megatron/two"), (run.path("megatron/two") / "README.md")
    maths, total = report["by"]["source"]["maths"], report["tokens"]
    assert "This is stage 2 of a run" in card.read_text()
    assert f"The run has {total:,} tokens" in card.read_text()
    assert f"| maths | {maths} | {maths / total:.2%} |" in card.read_text()

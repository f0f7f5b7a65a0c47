"""A filter, an annotation or a source format is one class, and gets everything else."""

import json
from dataclasses import dataclass

import pyarrow as pa
import pytest
from pydantic import Field

from tokassets.base.errors import RecipeError
from tokassets.mixtures.filters.base import FILTERS, DocumentFilter, list_filter
from tokassets.mixtures.settings import FILTER_SETTINGS
from tokassets.shards.annotations import ShardAnnotation
from tokassets.sources.formats.base import SOURCE_FORMATS, SourceFormat
from tokassets_tests.kit import built_keys, pieces_tokenized, run_in_dagster, texts

PAGES = texts(1, 60, 20, 60)


@dataclass(frozen=True)
class Spaces(ShardAnnotation):
    """How many spaces each document has."""

    name = "spaces"

    def compute(self, subject):
        shard = subject.open()
        index, start, counts = shard.index(), 0, []
        for length in index["length"].tolist():
            counts.append(int((shard.ids(start, start + length) == ord(" ")).sum()))
            start += length
        yield pa.table({"row": index["row"], "count": counts})


@dataclass(frozen=True)
class TooAiry(DocumentFilter):
    """Leaves out the documents that have more than `max_spaces` spaces."""

    setting = "max_spaces"
    declaration = (int | None, Field(None, description="The most spaces in a document."))
    is_inherited = True
    annotations = (Spaces(),)

    def rejects(self, documents):
        return documents.values(Spaces(), "count") > self.value


@pytest.fixture
def airy(project):
    list_filter(TooAiry)
    project.write_rows("web.jsonl", PAGES)
    yield project
    FILTERS.remove(TooAiry)
    del FILTER_SETTINGS["max_spaces"]


def write(project, later=None, **settings):
    mixtures = {"first": {"sources": ["web"]} | settings} | (later or {})
    exports = {"out": {"from": "first", "format": "megatron"}}
    project.write_recipe(sources={"web": {"path": "web.jsonl"}}, mixtures=mixtures, exports=exports)


def texts_of(project, key):
    return {bytes(ids[:-1]).decode() for ids in project.ids(key)}


def at_most(spaces):
    return {page for page in PAGES if page.count(" ") <= spaces}


def test_a_filter_has_its_setting_its_ledger_line_and_its_fingerprint(airy):
    write(airy, max_spaces=7)
    ledger = airy.build()["mixture/first"].manifest.ledger
    assert 0 < len(at_most(7)) < len(PAGES)
    assert texts_of(airy, "mixture/first") == at_most(7)
    assert ledger.dropped["max_spaces"].rows == len(PAGES) - len(at_most(7))
    assert built_keys(airy.build()) == []

    write(airy, max_spaces=5)
    assert "max_spaces" in str(airy.json("status")["assets"]["mixture/first"]["reasons"])
    assert built_keys(airy.build()) == ["mixture/first", "megatron/out"]  # not the annotation
    assert texts_of(airy, "mixture/first") == at_most(5)

    write(airy, max_spaces="few")
    with pytest.raises(RecipeError, match=r"mixtures\.first\.max_spaces"):
        airy.graph()


@pytest.mark.parametrize("changed", [TooAiry, Spaces])
def test_a_new_version_of_a_filter_or_an_annotation_is_built_anew(airy, monkeypatch, changed):
    write(airy, max_spaces=7)
    airy.build()
    monkeypatch.setattr(changed, "version", 2)
    assert airy.json("status")["assets"]["mixture/first"]["state"] == "stale"
    built = built_keys(airy.build())
    assert ("mixture/first" in built, "fields/first" in built) == (True, changed is Spaces)


def test_plan_runs_the_filter_before_and_after_tokenizing(airy):
    write(airy, max_spaces=7)
    supply = sum(len(page) + 1 for page in at_most(7))
    for _ in range(2):
        [bucket] = airy.json("plan")["mixtures"]["first"]["buckets"].values()
        assert bucket["supply"] == supply
        airy.build("tokens/bytes/web")


def test_the_annotation_is_verified_mended_and_collected(airy):
    write(airy, max_spaces=7)
    airy.build()
    [file] = airy.folder.glob("store/annotations/*/*")
    airy.command("gc", "--older-than", 0, "--yes")
    file.write_bytes(b"?" + file.read_bytes()[1:])
    assert not airy.json("verify", "fields/first")["ok"]
    write(airy, max_spaces=6)
    airy.build()
    assert texts_of(airy, "mixture/first") == at_most(6)
    write(airy)
    airy.build()
    airy.command("gc", "--older-than", 0, "--yes", "--exports")
    assert not file.exists()


@pytest.mark.slow
def test_the_filter_is_in_the_lineage(airy):
    write(airy, max_spaces=7)
    assert "fields/first" in run_in_dagster(airy, "megatron/out").materialized
    assert "fields/first" in airy.graph().stage("megatron/out").upstream
    airy.command("pin", "megatron/out", "before")
    write(airy, max_spaces=5)
    airy.build()
    changes = airy.json("diff", "megatron/out@before", "megatron/out")["settings"]
    assert [(row["a"], row["b"]) for row in changes if "max_spaces" in row["setting"]] == [(7, 5)]
    assert "max_spaces" in (airy.path("megatron/out") / "manifest.json").read_text()


def test_later_stages_inherit_the_filter(airy):
    buckets = {"web": {"weight": 1, "sources": ["web"], "max_passes": 9}}
    later = {
        "second": {"buckets": buckets, "after": "first", "size": 4000},
        "third": {"buckets": buckets, "after": "second", "size": 4000},
    }
    write(airy, later, max_spaces=7)
    airy.build()
    assert texts_of(airy, "mixture/second") == texts_of(airy, "mixture/third") == at_most(7)


def test_a_filter_that_becomes_inherited_rebuilds_the_later_stages(airy, monkeypatch):
    buckets = {"web": {"weight": 1, "sources": ["web"], "max_passes": 9}}
    write(airy, {"second": {"buckets": buckets, "after": "first", "size": 4000}}, max_spaces=7)
    with monkeypatch.context() as patch:
        patch.setattr(TooAiry, "is_inherited", False)
        airy.build()
        assert texts_of(airy, "mixture/second") == set(PAGES)
    airy.build()
    assert texts_of(airy, "mixture/second") == at_most(7)


def test_a_filter_whose_default_would_be_ignored_is_refused(monkeypatch):
    monkeypatch.setattr(TooAiry, "declaration", (int, Field(0)))
    with pytest.raises(TypeError, match="must be None or False"):
        list_filter(TooAiry)


@pytest.fixture
def stanzas():
    class Stanzas(SourceFormat):
        """A row is `name: value` lines, and a blank line ends it."""

        name = "stanzas"
        suffixes = (".stanzas",)

        def rows(self, parser):
            line = 1
            for stanza in b"".join(parser.text()).decode().strip().split("\n\n"):
                yield line, dict(pair.split(": ") for pair in stanza.split("\n"))
                line += stanza.count("\n") + 2

    yield
    del SOURCE_FORMATS["stanzas"]


def test_a_source_format_is_listed_filtered_traced_and_reused(project, stanzas):
    (project.folder / "data").mkdir()
    file = project.folder / "data/a.STANZAS"
    file.write_text("text: one\nlang: en\n\ntext: deux\nlang: fr\n\ntext: three\nlang: en\n")
    mixtures = {"all": {"sources": ["web"], "keep": {"lang": "en"}, "shuffle": False}}
    project.write_recipe(sources={"web": {"path": "data"}}, mixtures=mixtures)
    assert pieces_tokenized(project.build()) == 1
    assert texts_of(project, "mixture/all") == {"one", "three"}
    [span] = project.json("trace", "mixture/all", 1, "--raw")
    assert (span["row"], json.dumps(span["raw"])) == (2, '{"text": "three", "lang": "en"}')
    assert pieces_tokenized(project.build()) == 0
    file.write_text("text: four\nlang: en\n")
    assert pieces_tokenized(project.build()) == 1
    assert texts_of(project, "mixture/all") == {"four"}

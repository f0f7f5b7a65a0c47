"""A shard's bytes follow from its name alone, and an index notices one that does not."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tokassets.base.errors import DataError
from tokassets.sources.corrections import CORRECTIONS
from tokassets.sources.formats import json_rows
from tokassets.sources.pieces import PlainRun
from tokassets.store.shard_file import ENTRY, Footer, writing_shard
from tokassets_tests.kit import (
    EOS,
    SHORTEST,
    Project,
    built_keys,
    chat,
    pieces_tokenized,
    read_megatron,
    texts,
)
from tokassets_tests.operations.rig import data_of

GREETINGS = "{{ ['Hi ', 'Good day ', ''] | random }}{{ text }}"


def shard_bytes(project):
    return {file.name: file.read_bytes() for file in project.folder.glob("store/shards/*/*")}


def with_source(project, **source):
    project.write_recipe(**SHORTEST | {"sources": {"web": {"path": "data"} | source}})


def test_random_in_a_template_varies_by_row_and_never_by_build(project):
    project.write_rows("data/a.jsonl", texts(1, 60))
    with_source(project, template=GREETINGS)
    project.build()
    before = shard_bytes(project)
    assert {bytes(ids[:2]) for ids in project.ids("mixture/all")} == {b"Hi", b"Go", b"1."}
    shutil.rmtree(project.folder / "store/shards")
    assert built_keys(project.build(workers=1)) == ["tokens/bytes/web"]
    assert shard_bytes(project) == before


@pytest.mark.parametrize(
    "text", ["{{ lipsum() }}", "{{ text.upper }}", "{{ text | map('upper') }}"]
)
def test_a_template_that_would_print_other_text_each_time_is_refused(project, text):
    project.write_rows("data/a.jsonl", ["a"])
    with_source(project, template=text)
    with pytest.raises(DataError, match=r"a\.jsonl, line 1: the template failed"):
        project.build()


def test_a_correction_redoes_only_the_shards_that_it_covers(project, monkeypatch):
    project.write_rows("data/a.jsonl", texts(1, 9))
    sources = {
        name: {"path": "data", "template": t} for name, t in [("a", GREETINGS), ("b", "{{ text }}")]
    }
    project.write_recipe(sources=sources, mixtures={"all": {"sources": ["a", "b"]}})
    with monkeypatch.context() as before_the_correction:
        before_the_correction.delitem(CORRECTIONS, "random_templates")
        project.build()
    assert project.json("status")["assets"]["mixture/all"] == {
        "state": "stale",
        "reasons": ["tokassets has corrected how it reads a"],
    }
    assert built_keys(project.build()) == ["tokens/bytes/a", "mixture/all"]


@pytest.fixture
def shard_comes_back_different(project, monkeypatch):
    """Two documents trade a token, so that the shard keeps its size and its counts."""
    project.write_rows("data/a.jsonl", ["abc", "de"])
    mixtures = {"all": {"sources": ["web"], "shuffle": False}}
    project.write_recipe(**SHORTEST | {"mixtures": mixtures})
    project.build()
    shutil.rmtree(project.folder / "store/shards")
    monkeypatch.setattr(json_rows, "_texts_of", lambda *_: PlainRun(["ab", "cde"]))
    return [[*b"ab", EOS], [*b"cde", EOS]]


@pytest.mark.slow
def test_a_shard_that_comes_back_different_is_noticed(project, shard_comes_back_different):
    project.build("tokens/bytes/web")
    with pytest.raises(DataError, match="made again"):
        project.ids("mixture/all")
    assert "made again" in project.json("verify", "mixture/all")["problems"][0]["problem"]
    assert project.json("status")["assets"]["megatron/train"]["state"] == "stale"
    project.build()
    assert read_megatron(project.path("megatron/train")) == shard_comes_back_different


def test_an_export_alone_never_cuts_a_new_shard_by_old_offsets(project, shard_comes_back_different):
    project.build("tokens/bytes/web")
    shutil.rmtree(project.folder / "store/exports")
    with project.runner() as runner:
        runner.build("megatron/train")
    assert read_megatron(project.path("megatron/train")) == shard_comes_back_different


def test_a_released_index_notices_a_shard_of_other_counts(tmp_path):
    project = Project.from_template(
        Path(__file__).parents[1] / "compatibility/format_1", tmp_path / "p"
    )
    store = project.graph().store
    [link] = project.graph().stages["tokens/bytes/notes"].built().shards(store)
    with writing_shard(store, Footer(link.fingerprint, "uint16", False)) as writer:
        writer.append(np.array([(0, 0, 0, 99, 99, 7)], ENTRY), np.full(99, 7), None)
    with pytest.raises(DataError, match="made again"):
        project.ids("mixture/text")


@pytest.mark.parametrize(
    "paths", [["t.jsonl", "extra/t.jsonl"], ["./t.jsonl", "../t.jsonl"], ["*.jsonl", "extra"]]
)
def test_the_name_of_the_projects_folder_chooses_no_document(template, tmp_path, paths):
    results = []
    for name in ("one/proj", "two/proj_copy"):
        project = Project.from_template(template, tmp_path / name)
        for seed, file in enumerate(["t.jsonl", "extra/t.jsonl", "../t.jsonl"]):
            project.write_rows(file, texts(seed, 40))
        mixtures = {"all": {"sources": ["web"], "size": 2000}}
        project.write_recipe(
            **SHORTEST | {"sources": {"web": {"path": paths}}, "mixtures": mixtures}
        )
        project.build()
        results.append(data_of(project, "megatron/train"))
    assert results[0] == results[1]


@pytest.mark.parametrize("threads", [1, 3])
def test_rejected_rows_are_the_first_ones_with_their_text_on_any_threads(
    project, monkeypatch, threads
):
    monkeypatch.setattr("tokassets.sources.reader.BATCH_CHARACTERS", 1)
    monkeypatch.setattr(json_rows, "_texts_of", lambda *_: None)
    monkeypatch.setattr("tokassets.sources.reader.MAX_REJECTS", 3)
    monkeypatch.setattr("tokassets.shards.stage._threads", lambda *_: threads)
    unanswered, malformed = chat("nobody answers"), {"messages": 5}
    project.write_rows("data/a.jsonl", [unanswered, malformed] * 4 + [chat("q", "a")])
    project.write_recipe(
        sources={"web": {"path": "data", "chat": "messages", "on_bad_row": "skip"}},
        mixtures=SHORTEST["mixtures"],
    )
    assert pieces_tokenized(project.build()) == 1
    rejects = [*map(json.loads, (project.path("tokens/bytes/web") / "rejects.jsonl").open())]
    assert [reject["row"] for reject in rejects] == [0, 1, 2]
    assert ["nobody answers" in reject["raw"] for reject in rejects] == [True, False, True]

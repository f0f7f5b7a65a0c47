"""Features that each work alone also work where they meet.

A frozen cluster is in `operations/test_cluster.py`, and every command on S3 in
`operations/test_every_command.py`.
"""

import shutil
import sys
from contextlib import suppress
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokassets.base.errors import DamagedError, TokassetsError
from tokassets.commands import diff
from tokassets.commands.gc import collect
from tokassets.sources import storage
from tokassets.sources.formats.base import FormatOptions, Parser
from tokassets.sources.pieces import Cursor, Piece
from tokassets.sources.value_lists import ValueList
from tokassets.store.refs import Refs
from tokassets_tests.kit import EOS, SHORTEST, texts

QUESTION = "Which river runs through the old town of Tarnow and feeds its three stone mills?"
WEB = {"web": {"path": "web.jsonl"}}


def texts_of(project, key):
    return sorted(bytes(ids[:-1]).decode() for ids in project.ids(key))


@pytest.mark.parametrize("setting", ["decontaminate", "exclude"])
def test_training_on_a_benchmark_elsewhere_does_not_hide_its_test_file(project, setting):
    project.write_rows("gsm/train.jsonl", ["How many stones has the lowest of the mills, in all?"])
    project.write_rows("gsm/test.jsonl", [QUESTION])
    project.write_rows("web.jsonl", ["a clean page", QUESTION])
    mixtures = {"clean": {"sources": ["web"], setting: ["gsm"]}}
    for others in ({}, {"tuning": {"sources": ["gsm"]}}):
        project.write_recipe(sources=WEB | {"gsm": {"path": "gsm"}}, mixtures=mixtures | others)
        project.build()
        assert texts_of(project, "mixture/clean") == ["a clean page"]
    assert QUESTION not in texts_of(project, "mixture/tuning")


def test_test_files_take_no_room_from_the_training_files_that_a_limit_excludes(project):
    trained, tested = texts(1, 4, 99, 99), texts(2, 4, 99, 99)
    for number in range(4):
        project.write_rows(f"quiz/train-{number}.jsonl", [trained[number]])
        project.write_rows(f"quiz/test-{number}.jsonl", [tested[number]])
    project.write_rows("web.jsonl", [*trained, "clean"])
    sources = WEB | {"quiz": {"path": "quiz", "limit": {"bytes": 400}}}
    mixtures = {"tuning": {"sources": ["quiz"]}, "m": {"sources": ["web"], "exclude": ["quiz"]}}
    project.write_recipe(sources=sources, mixtures=mixtures)
    project.build()
    assert texts_of(project, "mixture/tuning") == sorted(trained)
    assert texts_of(project, "mixture/m") == ["clean"]


def test_the_raw_row_of_a_pin_whose_file_has_changed_is_refused_with_the_remedy(project):
    project.write_rows("data/a.jsonl", ["old"])
    project.write_recipe(**SHORTEST)
    project.build()
    project.command("pin", "megatron/train", "run")
    project.write_rows("data/a.jsonl", ["new"])
    project.build()
    with pytest.raises(TokassetsError, match="Trace without --raw"):
        project.command("trace", "megatron/train@run", 0, "--raw")


def test_one_unreadable_value_does_not_let_a_taken_down_page_through(project):
    titles = pa.array([b"fine", b"\xff\xfe"]).view(pa.string())
    urls = ["https://kept.org/", "https://gone.org/"]
    table = pa.table({"text": ["kept", "taken down"], "url": urls, "title": titles})
    pq.write_table(table, project.folder / "web.parquet")
    (project.folder / "gone.txt").write_text("gone.org\n")
    safe = {"sources": ["web"], "drop": {"url": {"file": "gone.txt", "match": "domain"}}}
    titled = {"sources": ["web"], "drop": {"title": "other"}}
    for mixtures in ({"titled": titled, "safe": safe}, {"safe": safe}):
        project.write_recipe(sources={"web": {"path": "web.parquet"}}, mixtures=mixtures)
        project.build()
        assert texts_of(project, "mixture/safe") == ["kept"]


@pytest.mark.parametrize("where", ["source", "mixture"])
@pytest.mark.parametrize("file", ["a.csv", "a.parquet", "a.jsonl"])
def test_null_has_one_meaning(project, where, file):
    (project.folder / "a.csv").write_text("text,lang\nknown,1\nunknown,\n")
    table = pa.table({"text": ["known", "unknown"], "lang": [1.0, float("nan")]})
    pq.write_table(table, project.folder / "a.parquet")
    rows = [{"text": "known", "lang": 1}, {"text": "a", "lang": ""}, {"text": "b", "lang": None}]
    project.write_rows("a.jsonl", [*rows, "c"])
    settings = {"source": {"path": file}, "mixture": {"sources": ["web"]}}
    settings[where]["drop"] = {"lang": [None]}
    project.write_recipe(sources={"web": settings["source"]}, mixtures={"m": settings["mixture"]})
    project.build()
    assert texts_of(project, "mixture/m") == ["known"]


def test_a_damaged_shard_that_only_a_pin_has_is_not_deleted(project):
    project.write_rows("data/a.jsonl", texts(1, 30))
    project.write_recipe(**SHORTEST)
    project.build()
    project.command("pin", "mixture/all", "run")
    [shard] = project.folder.glob("store/shards/*/*")
    shard.write_bytes(damaged := b"??" + shard.read_bytes()[2:])
    project.write_rows("data/a.jsonl", texts(2, 30))
    exports = {"old": {"from": "later", "format": "megatron"}}
    later = {"sources": ["web"], "after": {"build": "mixture/all@run", "rows": 9}}
    mixtures = SHORTEST["mixtures"] | {"later": later}
    project.write_recipe(sources=SHORTEST["sources"], mixtures=mixtures, exports=exports)
    with project.runner() as runner, suppress(DamagedError):
        for key in runner.graph.stages:
            runner.build(key)
    assert shard.read_bytes() == damaged

    shard.write_bytes(damaged[: len(damaged) // 2])  # its index too, which `after` must read
    later["after"]["rows"] = 10
    project.write_recipe(sources=SHORTEST["sources"], mixtures=mixtures, exports=exports)
    with suppress(DamagedError):
        project.build()
    assert shard.read_bytes() == damaged[: len(damaged) // 2]


def test_provenance_follows_the_list_of_the_mixture_that_lends_the_holdout(project, template):
    rows = [{"text": text, "id": number} for number, text in enumerate(texts(1, 40))]
    project.write_rows("web.jsonl", rows)
    mixtures = {
        "lender": {"sources": ["web"], "holdout": 300, "drop": {"id": {"file": "gone.txt"}}},
        "borrower": {"sources": ["web"], "holdout": "lender"},
    }
    exports = {"out": {"from": "borrower", "format": "megatron"}}
    project.write_recipe(sources=WEB, mixtures=mixtures, exports=exports)
    for listed in ("3\n", "3\n999\n"):  # the second entry matches nothing
        (project.folder / "gone.txt").write_text(listed)
        project.build()
    folder = project.path("megatron/out")
    inputs = (folder / "inputs.json").read_text()
    shutil.rmtree(project.folder / "store")
    shutil.copytree(template / "store", project.folder / "store")
    project.build()
    assert (project.path("megatron/out"), (folder / "inputs.json").read_text()) == (folder, inputs)


def test_a_collection_leaves_the_scratch_files_of_a_diff(project, monkeypatch):
    project.write_rows("data/a.jsonl", texts(1, 30))
    project.write_recipe(**SHORTEST)
    project.build()
    compare, collections = diff._compare, []

    def collect_and_compare(groups):
        collections.append(collect(project.graph(), delete=True, days=0, products=True))
        return compare(groups)

    monkeypatch.setattr(diff, "_compare", collect_and_compare)
    assert project.json("diff", "mixture/all", "megatron/train")["documents_in_both"] == 30
    assert [bool(one.running_builds) for one in collections] == [True]


def test_pinning_the_last_of_many_stages_reads_each_reference_once(project, monkeypatch):
    project.write_rows("web.jsonl", texts(1, 200, 9, 9))
    mixtures = {"s0": {"sources": ["web"], "size": 50}}
    for number in range(1, 16):
        last = f"s{number - 1}"
        follows = {"after": last, "exclude": [f"{last}/train"]}
        mixtures[f"s{number}"] = {"sources": ["web"], "size": 50} | follows
    project.write_recipe(sources=WEB, mixtures=mixtures)
    project.build()
    history, asked = Refs.history, []
    monkeypatch.setattr(Refs, "history", lambda refs, key: asked.append(key) or history(refs, key))
    project.command("pin", "mixture/s15", "run")
    assert "mixture/s0" in asked and len(asked) <= 2 * len(project.graph().stages)


@cache
def opened_files():
    """Return a list that gains the path of every file that this process opens from now on."""
    paths = []
    sys.addaudithook(lambda event, args: event == "open" and paths and paths.append(str(args[0])))
    return paths


@pytest.mark.slow
def test_loading_definitions_opens_no_file_of_a_source_of_tokens(project):
    from tokassets import build_definitions

    np.array([1, 2, EOS], "<u2").tofile(project.folder / "old.npy")
    sources = {"web": {"path": "old.npy", "format": "olmo", "tokenizer": "bytes"}}
    project.write_recipe(**SHORTEST | {"sources": sources})
    (opened := opened_files()).append("from here")
    try:
        build_definitions(project.recipe)
        ours = {path for path in opened if path.startswith(str(project.folder))}
    finally:
        opened.clear()
    assert ours == {str(project.recipe)}


def test_a_sources_list_is_searched_once_for_many_rows(project, monkeypatch):
    project.write_rows("data/a.jsonl", [{"text": "a", "id": number} for number in range(3000)])
    (project.folder / "gone.txt").write_text("7\n")
    source = {"path": "data/a.jsonl", "drop": {"id": {"file": "gone.txt"}}}
    project.write_recipe(**SHORTEST | {"sources": {"web": source}})
    holds, searches = ValueList.holds, []
    monkeypatch.setattr(ValueList, "holds", lambda *both: searches.append(1) or holds(*both))
    assert (
        project.build("tokens/bytes/web")["tokens/bytes/web"].manifest.ledger.written.rows == 2999
    )
    assert 0 < len(searches) < 30


@pytest.mark.slow
def test_the_status_sensor_cannot_build(project, monkeypatch, tmp_path):
    import dagster as dg

    from tokassets import build_definitions

    project.write_rows("data/a.jsonl", texts(1, 30))
    project.write_recipe(**SHORTEST)
    project.build()
    for stage in project.graph().stages.values():
        monkeypatch.setattr(type(stage), "make", None)
        monkeypatch.setattr(type(stage), "tasks", None, raising=False)
    sensor = build_definitions(project.recipe).resolve_sensor_def("tokassets_status")
    with dg.DagsterInstance.ephemeral() as instance:
        events = sensor(dg.build_sensor_context(instance)).asset_events
    recorded = [event for event in events if isinstance(event, dg.AssetMaterialization)]
    assert len(recorded) == len(project.graph().stages)


def test_no_task_of_the_old_listing_survives_a_new_one(project):
    project.write_rows("data/a.jsonl", ["old a"])
    project.write_rows("data/b.jsonl", ["old b"])
    tokenizers = {"bytes": "./bytes", "other": "./bytes"}
    mixtures = {name: {"sources": ["web"], "tokenizer": name} for name in tokenizers}
    project.write_recipe(tokenizers=tokenizers, sources=SHORTEST["sources"], mixtures=mixtures)
    project.build("raw/web", "tokenizer/bytes", "tokenizer/other")
    project.write_rows("data/a.jsonl", ["the new a"])
    with project.runner() as runner:
        runner.expect(keys := [key for key in runner.graph.stages if "raw/" not in key])
        for key in keys:
            runner.build(key)
    for name in tokenizers:
        assert texts_of(project, f"mixture/{name}") == ["old b", "the new a"]


def test_a_short_download_is_noticed_after_the_first_file_of_a_bundle(monkeypatch):
    def half(location, piece, cursor):
        cursor.read += 5
        yield b"12345"

    monkeypatch.setattr(storage, "stored_chunks", half)
    monkeypatch.setattr(Parser, "has_changed", lambda _: False)
    piece = Piece(path="b.txt", index=0, identity="", format="files", size=10, version="1")
    parser = Parser("b.txt", piece, FormatOptions(), ["text"], cursor=Cursor(read=1000))
    with pytest.raises(ConnectionError, match="ended early"):
        list(parser)


def test_the_hashes_of_imported_texts_are_collected(project):
    project.write_rows("old.jsonl", [{"ids": [97, 98]}, {"ids": [97, 98]}])
    sources = {"web": {"path": "old.jsonl", "ids": "ids", "tokenizer": "bytes"}}
    project.write_recipe(sources=sources, mixtures={"m": {"sources": ["web"], "dedup": True}})
    project.build()
    [hashes] = project.folder.glob("store/annotations/*/*")
    (of_format_3 := project.folder / "store/seen/texts" / ("0" * 32)).parent.mkdir(parents=True)
    of_format_3.write_bytes(bytes(24))
    project.command("gc", "--older-than", 0, "--yes")
    assert (hashes.exists(), of_format_3.exists()) == (True, False)
    project.write_rows("old.jsonl", [{"ids": [99]}])
    project.build()
    project.command("gc", "--older-than", 0, "--yes")
    assert not hashes.exists()


def test_no_exit_shows_a_credential_that_a_message_was_given(project, monkeypatch):
    from tokassets.sources.stage import SourceStage

    monkeypatch.setenv("FOLDER", "private-place")
    project.write_rows("private-place/a.jsonl", ["text"])
    project.write_recipe(sources={"web": {"path": "${FOLDER}/a.jsonl"}})
    said = "See https://me:secret@host/a?key=secret in private-place"
    monkeypatch.setattr(SourceStage, "warnings", lambda *_: [said])
    assert project.build()["raw/web"].warnings == ["See https://host/a in ${FOLDER}"]
    assert str(TokassetsError(said)) == "See https://host/a in private-place"

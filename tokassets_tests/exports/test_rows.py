"""The `rows` export."""

import json
import random
import shutil
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokassets.base.errors import DataError, RecipeError
from tokassets.exports import raw_folder
from tokassets.exports.shapes import Survey, table_of
from tokassets.shards.originals import OriginalPiece, require_whole
from tokassets.sources.formats.arrow_values import records_of
from tokassets_tests.kit import chat, texts


def values_of(table):
    return [row for batch in table.to_batches() for _, row in records_of(batch)]


def exported(folder, split="train"):
    files = sorted(folder.glob(f"data/{split}-*"))
    return [row for file in files for row in values_of(pq.read_table(file))]


def data_of(folder):
    return {file.name: file.read_bytes() for file in folder.glob("data/*")}


def write(project, export=None, **top):
    """Two sources of three files, one repeated, with rows that give no document. Rows by text."""
    rows = {}
    for number in range(2):
        own = [{"text": text, "n": n} for n, text in enumerate(texts(number, 12, 5, 30))]
        project.write_rows(
            f"a/lang=l{number}/x.jsonl", [{"text": ""}, *own[:5], {"n": 1}, *own[5:]]
        )
        rows |= {row["text"]: {"lang": f"l{number}", "tags": None} | row for row in own}
    own = [{"tags": [text], "text": text} for text in texts(2, 8, 5, 30)]
    pq.write_table(pa.Table.from_pylist(own), project.folder / "b.parquet", row_group_size=3)
    buckets = {name: {"weight": 1, "sources": [name], "max_passes": 4} for name in "ab"}
    project.write_recipe(
        sources={"a": {"path": "a", "accept": "missing_field"}, "b": {"path": "b.parquet"}},
        mixtures={"m": {"buckets": buckets, "size": 36, "holdout": 4, "unit": "documents"}},
        exports={"r": {"from": "m", "format": "rows"} | (export or {})},
        **{"partitions": 3} | top,
    )
    return rows | {row["text"]: {"lang": None, "n": None} | row for row in own}


def test_the_rows_are_the_mixtures_and_each_piece_is_read_once(project, monkeypatch):
    rows, read, reader = write(project), Counter(), OriginalPiece.reader
    monkeypatch.setattr(raw_folder, "_GROUP_BYTES", (1, 1))
    monkeypatch.setattr(raw_folder, "_WINDOW_BYTES", 200)
    monkeypatch.setattr(
        OriginalPiece, "reader", lambda self, *a: read.update([self.piece]) or reader(self, *a)
    )
    project.build()
    folder = project.path("rows/r")
    for split in ("train", "validation"):
        chosen = [bytes(ids[:-1]).decode() for ids in project.ids("mixture/m", split)]
        assert exported(folder, split) == [rows[text] for text in chosen]
    assert len(data_of(folder)) == 4
    [note] = project.build()["rows/r"].findings.notes
    assert "lack a field" in note and "tags (20)" in note
    assert list(read.values()) == [1, 1, 1]
    [span] = project.json("trace", "rows/r", 20, "--raw")
    assert span["raw"].items() <= exported(folder)[20].items()

    project.write_rows(
        "a/lang=l0/x.jsonl", [{"text": text, "n": -1} for text in texts(0, 12, 5, 30)]
    )
    project.build()
    assert {row["n"] for row in exported(project.path("rows/r")) if row["lang"] == "l0"} == {-1}


def test_partitions_and_a_lost_file_give_the_same_bytes(project, monkeypatch):
    write(project)
    project.build()
    whole = data_of(folder := project.path("rows/r"))
    for name in ("exports", "receipts"):
        shutil.rmtree(project.folder / "store" / name)
    monkeypatch.setattr(raw_folder, "_GROUP_BYTES", (1, 1))
    with project.runner() as runner:
        assert not runner.build("rows/r", [1]).is_complete
    assert len(data_of(folder)) == 1
    assert project.build()["rows/r"].tallies[1].reused == 1
    assert data_of(folder) == whole
    min(folder.glob("data/*")).unlink()
    assert sum(share.built for share in project.build()["rows/r"].tallies.values()) == 1
    assert data_of(folder) == whole
    assert not list(project.folder.glob("store/.partial/*"))

    write(project, {"fields": ["n", "text"]})
    project.build()
    assert list(exported(project.path("rows/r"))[0]) == ["n", "text"]
    project.command("gc", "--older-than", 0, "--exports", "--yes")
    assert [*folder.parent.iterdir()] == [project.path("rows/r")] != [folder]


def test_a_borrowed_holdout_of_each_bucket_has_its_rows_too(project, monkeypatch):
    rows, read, reader = write(project), Counter(), OriginalPiece.reader
    monkeypatch.setattr(
        OriginalPiece, "reader", lambda self, *a: read.update([self.piece]) or reader(self, *a)
    )
    recipe = json.loads(project.recipe.read_text())
    lender = recipe["mixtures"]["m"] | {"holdout": {"each_bucket": 2}}
    low = {"weight": 1, "sources": ["a"], "keep": {"n": {"max": 5}}}
    buckets = {"low": low, "high": {"weight": 1, "sources": ["a"]}}
    recipe["mixtures"] = {"lender": lender, "m": {"buckets": buckets, "holdout": "lender"}}
    project.write_recipe(**recipe)
    project.build()
    for split in ("train", "validation_a", "validation_b"):
        chosen = [bytes(ids[:-1]).decode() for ids in project.ids("mixture/m", split)]
        assert exported(project.path("rows/r"), split) == [rows[text] for text in chosen] != []
    assert list(read.values()) == [1, 1, 1]


def test_what_cannot_be_written_is_refused(project):
    write(project, {"fields": ["txt"]})
    with pytest.raises(DataError, match="No row has the field 'txt'"):
        project.build()
    write(project)
    project.write_rows("a/lang=l0/x.jsonl", texts(9, 14))
    with project.runner() as runner, pytest.raises(DataError, match=r"x\.jsonl: it changed"):
        runner.build("rows/r")
    stream = project.graph().stage("mixture/m").built().stream(project.graph().store)
    documents = stream.rows(0, 2).spans.copy()
    documents["start"][1] = 3
    stream.table = replace(stream.table, has_remainders=True)
    with pytest.raises(DataError, match=r"only an unread part of .* `partly_read: skip`"):
        require_whole(stream, documents)
    sections = json.loads(project.recipe.read_text()) | {
        "packings": {"p": {"from": "m", "seq_len": 8}}
    }
    project.write_recipe(**sections | {"exports": {"r": {"from": "p", "format": "rows"}}})
    with pytest.raises(RecipeError, match="a block has no raw row; write `from: m`"):
        project.graph()


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_columns_of_one_name_are_refused_unless_they_are_left_out(project, name):
    (project.folder / "a.csv").write_text("text,note,note\nhello,1,2\n")
    table = pa.Table.from_arrays([["hello"], [1], [2]], ["text", "note", "note"])
    pq.write_table(table, project.folder / "a.parquet")
    recipe = {"sources": {"a": {"path": name}}, "mixtures": {"m": {"sources": ["a"]}}}
    export = {"from": "m", "format": "rows"}
    project.write_recipe(**recipe, exports={"r": export})
    with pytest.raises(DataError, match="has 2 columns named 'note'"):
        project.build()
    project.write_recipe(**recipe, exports={"r": export | {"fields": "text"}})
    project.build()
    assert exported(project.path("rows/r")) == [{"text": "hello"}]


def surveyed(*groups):
    survey = Survey()
    for rows in groups:
        own = Survey()
        for row in rows:
            own.see(row)
        survey.merge(own)
    return survey.schema(None)


def round_trip(rows):
    schema, warnings = surveyed(rows)
    pq.write_table(table_of(rows, schema), sink := pa.BufferOutputStream())
    return values_of(pq.read_table(pa.BufferReader(sink.getvalue()))), " ".join(warnings)


def random_value(rng, depth=0):
    match rng.randrange(4 if depth < 3 else 1):
        case 0:
            return rng.choice([None, True, 1, 2**60 + 1, 2**70, 0.5, "", "1"])
        case 1:
            return [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return {key: random_value(rng, depth + 1) for key in rng.sample("ab", rng.choice([0, 1, 2, 2]))}


def test_any_json_comes_back_as_it_was_however_the_rows_are_grouped():
    rng = random.Random(0)
    for _ in range(300):
        rows = [{"x": random_value(rng)} for _ in range(rng.randint(1, 3))]
        found, warned = round_trip(rows)
        assert found == rows
        assert json.dumps(found) == json.dumps(rows) or "as floats" in warned
        assert surveyed(rows) == surveyed(*([row] for row in rows))


@pytest.mark.parametrize(
    ("values", "written", "warning"),
    [
        ([1, 0.5], [1.0, 0.5], "as floats"),
        ([2**53 + 1, 0.5], None, "as JSON"),
        ([True, 1], None, "as JSON"),
        (["a", float("nan")], ["a", None], "NaN is written as null"),
        ([b"\xff", None], None, ""),
        ([Decimal("1.5"), Decimal("100.25")], None, ""),
        ([datetime(2020, 1, 2, 3, tzinfo=UTC)], None, ""),
        ([{"role": "a", "content": "b"}, {"content": "c", "role": "d"}], None, ""),
    ],
)
def test_a_value_that_changes_is_warned_of(values, written, warning):
    found, warned = round_trip([{"x": value} for value in values])
    assert [row["x"] for row in found] == (written or values)
    assert warning in warned and bool(warning) == bool(warned)


def test_values_that_no_type_holds_are_refused():
    for values in ([b"a", "a"], [b"a", Decimal(1)]):
        with pytest.raises(DataError, match=r"The field `x` .* `fields:`"):
            round_trip([{"x": value} for value in values])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_chats_from_workers_load_in_datasets_and_mlcroissant(project, tmp_path, monkeypatch):
    import datasets
    import mlcroissant

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    rows = [chat(t, "a") | {"my id": t, "answer": n or "x"} for n, t in enumerate(texts(1, 6))]
    rows[0]["messages"][0]["name"] = "Ada"
    project.write_rows("a.jsonl", rows)
    project.write_recipe(
        sources={"a": {"path": "a.jsonl", "chat": "messages"}},
        mixtures={"m": {"sources": ["a"], "shuffle": False}},
        exports={"r": {"from": "m", "format": "rows"}},
        partitions=2,
    )
    project.build(workers=2)
    folder = project.path("rows/r")
    assert [*datasets.load_dataset(str(folder), split="train", cache_dir=tmp_path)] == rows
    records = mlcroissant.Dataset(folder / "croissant.json").records("train")
    assert [[*record.values()] for record in records] == [[row["my id"].encode()] for row in rows]
    assert "Sound" in project.command("verify", "rows/r")

"""A folder is read as the tool that wrote it would read it."""

import gzip
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from tokassets.base.errors import DataError, RecipeError
from tokassets_tests.kit import SHORTEST, chat, notes_of, pieces_tokenized, said
from tokassets_tests.sources.sources import jsonl, pin, read, write


def parquet(*rows):
    sink = pa.BufferOutputStream()
    records = [{"text": row} if isinstance(row, str) else row for row in rows]
    pq.write_table(pa.Table.from_pylist(records), sink)
    return sink.getvalue().to_pybytes()


def notes(folder, **settings):
    """What the listing notes, where it asks nothing."""
    findings = pin(folder, **settings)[1].findings
    assert not findings.questions
    return " ".join(findings.notes)


def asked(folder, **settings):
    return {q.name: q.problem for q in pin(folder, **settings)[1].findings.questions}


def test_what_spark_leaves_beside_its_rows_needs_no_word(tmp_path):
    marks = dict.fromkeys(
        ["d/_SUCCESS", "d/.a.parquet.crc", "d/_committed_12", "d/._a.jsonl"], b"x"
    )
    write(tmp_path, marks | {"d/a.parquet": parquet("a"), "d/README.md": b"x"})
    assert (read(tmp_path, path="d").texts, notes(tmp_path, path="d")) == (["a"], "")


@pytest.mark.parametrize("path", ["d", "d/**/*.jsonl"])
def test_unfinished_files_are_passed_over_and_other_underscores_are_not(tmp_path, path):
    write(tmp_path, {"d/_raw/a.jsonl": jsonl("a"), "d/_temporary/0/a.jsonl": jsonl("again")})
    assert read(tmp_path, path=path).texts == ["a"]
    assert "_temporary/0/a.jsonl" in notes(tmp_path, path=path)


def write_delta(table, *rows, **options):
    write_deltalake(table, pa.Table.from_pylist(rows), **options)


def delta_table(folder):
    """Its second version replaces one row."""
    rows = [{"text": "en/old", "lang": "en"}, {"text": "fr/a b", "lang": "f r"}]
    write_delta(folder / "t", *rows, partition_by="lang")
    write_delta(
        folder / "t", {"text": "en/new", "lang": "en"}, mode="overwrite", predicate="lang = 'en'"
    )


@pytest.mark.parametrize(
    "path", ["t", ".", "t/*/*.parquet", "**/*.parquet", ["t/lang=en", "t/lang=f%20r/"]]
)
def test_a_delta_table_gives_its_live_rows_however_it_is_named(tmp_path, path):
    delta_table(tmp_path)
    assert sorted(read(tmp_path, path=path).texts) == ["en/new", "fr/a b"]
    assert read(tmp_path, path=path, keep={"lang": "en"}).texts == ["en/new"]


def test_a_delta_log_may_start_at_a_checkpoint(tmp_path):
    delta_table(tmp_path)
    DeltaTable(tmp_path / "t").create_checkpoint()
    (tmp_path / f"t/_delta_log/{0:020}.json").unlink()
    assert sorted(read(tmp_path, path="t").texts) == ["en/new", "fr/a b"]


def add_version(table, *actions):
    write(table, {f"_delta_log/{2:020}.json": jsonl(*actions)})


def actions_of(table, kind):
    lines = [line for log in sorted(table.glob("_delta_log/*.json")) for line in log.open()]
    return [action[kind] for action in map(json.loads, lines) if kind in action]


def lose_a_version(table):
    (table / f"_delta_log/{0:020}.json").unlink()


def lose_a_file(table):
    (table / actions_of(table, "add")[-1]["path"]).unlink()


def map_columns(table):
    [metadata] = actions_of(table, "metaData")
    mapped = metadata | {"configuration": {"delta.columnMapping.mode": "name"}}
    add_version(table, {"metaData": mapped})


def delete_by_vector(table):
    features = {"readerFeatures": ["deletionVectors"], "writerFeatures": ["deletionVectors"]}
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7} | features
    vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "sizeInBytes": 34, "cardinality": 1}
    added = actions_of(table, "add")[-1] | {"deletionVector": vector | {"offset": 1}}
    add_version(table, {"protocol": protocol}, {"add": added})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lose_a_version, "log cannot be followed"),
        (lose_a_file, "which is missing"),
        (map_columns, "is a Delta table, and"),
        (delete_by_vector, "is a Delta table, and"),
        (lambda table: add_version(table, {"add": 5}), "log cannot be followed"),
    ],
)
def test_a_delta_table_that_cannot_be_read_right_is_refused(tmp_path, spoil, message):
    delta_table(tmp_path)
    spoil(tmp_path / "t")
    with pytest.raises(DataError, match=message):
        pin(tmp_path, path="t")


@pytest.mark.parametrize(
    ("name", "kind"),
    [("metadata/v2.metadata.json", "Iceberg"), ("f-0_0-22-22_20240101120000000.parquet", "Hudi")],
)
def test_other_tables_with_versions_are_refused(tmp_path, name, kind):
    write(tmp_path, {"t/data/a.parquet": parquet("a"), f"t/{name}": b"{}"})
    with pytest.raises(DataError, match=kind):
        pin(tmp_path, path="t")
    assert read(tmp_path, path="t/data/*.parquet").texts == ["a"]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train.jsonl", "test.jsonl"),
        ("x_train-0.jsonl", "x_dev.jsonl"),
        ("train/a.jsonl", "Test/a.jsonl"),
    ],
)
def test_a_folder_with_splits_gives_one(tmp_path, train, test):
    write(
        tmp_path,
        {f"d/{train}": jsonl("a"), f"d/{test}": jsonl("held"), "d/latest.jsonl": jsonl("b")},
    )
    assert sorted(read(tmp_path, path="d").texts) == ["a", "b"]
    assert f"left out as validation or test data: {test}." in notes(tmp_path, path="d")
    assert read(tmp_path, path="d", split="validation" if "dev" in test else "test").texts == [
        "held"
    ]
    assert "latest.jsonl" in asked(tmp_path, path="d", split="train")["unread_files"]
    assert test in asked(tmp_path, path="d/**/*.jsonl")["test_files"]
    assert notes(tmp_path, path=[f"d/{train}", f"d/{test}"]) == ""
    with pytest.raises(RecipeError, match="no split 'extra'"):
        pin(tmp_path, path="d", split="extra")


def test_a_folder_that_is_only_excluded_keeps_its_test_files(project):
    project.write_rows("data/a.jsonl", ["kept", "asked"])
    project.write_rows("quiz/train.jsonl", ["other"])
    project.write_rows("quiz/test.jsonl", ["asked"])
    project.write_recipe(
        sources={"web": {"path": "data"}, "quiz": {"path": "quiz"}},
        mixtures={"all": {"sources": ["web"], "exclude": ["quiz"], "end_document": None}},
    )
    project.build()
    assert project.ids("mixture/all") == [[*b"kept"]]


def test_links_to_one_file_or_folder_are_read_once(tmp_path):
    write(
        tmp_path, {"d/v2/a.jsonl": jsonl("a"), "d/copy.jsonl": jsonl("a"), "far.jsonl": jsonl("b")}
    )
    (tmp_path / "d/latest").symlink_to("v2")
    (tmp_path / "d/b.jsonl").symlink_to("v2/a.jsonl")
    (tmp_path / "d/far.jsonl").symlink_to("../far.jsonl")
    os.link(tmp_path / "d/v2/a.jsonl", tmp_path / "d/z.jsonl")
    listing = pin(tmp_path, path="d")[1]
    assert [piece.path for piece in listing.pieces] == ["copy.jsonl", "far.jsonl", "v2/a.jsonl"]
    assert "b.jsonl, latest/a.jsonl, z.jsonl" in listing.findings.notes[0]


@pytest.mark.parametrize(
    ("link", "path"), [("b.jsonl", "d"), ("more", "d"), ("b.jsonl", "d/b.jsonl")]
)
def test_a_broken_link_is_named(tmp_path, link, path):
    write(tmp_path, {"d/a.jsonl": jsonl("a")})
    (tmp_path / "d" / link).symlink_to("nowhere")
    with pytest.raises(DataError, match=f"d/{link} is a broken link, to nowhere"):
        pin(tmp_path, path=path)


def test_one_file_in_two_forms_is_asked_about(tmp_path):
    write(tmp_path, {"a.jsonl": jsonl("a"), "a.jsonl.gz": gzip.compress(jsonl("a"))})
    assert "a.jsonl = a.jsonl.gz" in asked(tmp_path, path=".")["copied_files"]


@pytest.mark.parametrize("is_whole", [True, False])
def test_an_export_inside_a_source_is_not_read(project, is_whole):
    project.write_rows("data/a.jsonl", ["one"])
    exports = {"out": {"from": "all", "format": "jsonl", "to": "data/out"}}
    project.write_recipe(**SHORTEST | {"sources": {"web": {"path": "data"}}, "exports": exports})
    project.build()
    if not is_whole:
        (project.path("jsonl/out") / "manifest.json").unlink()
    outcomes = project.build()
    assert [piece.path for piece in outcomes["raw/web"].manifest.details.pieces] == ["a.jsonl"]
    assert (pieces_tokenized(outcomes), not notes_of(outcomes)) == (0, is_whole)


def test_partition_folders_are_fields_and_equal_files_in_two_give_two_shards(project):
    for folder in ("lang=en/n=1", "lang=f%2Fr/n=2", "lang=__HIVE_DEFAULT_PARTITION__/n=3"):
        project.write_rows(f"data/{folder}/a.jsonl", ["same"])
    project.write_rows("data/lang=de/n=4/a.jsonl", [{"text": "own", "lang": "nl"}])
    source = {"path": "data", "template": "{{ lang }}{{ n + 1 }}{{ text }}"}
    project.write_recipe(
        sources={"web": source}, mixtures={"all": {"sources": ["web"], "end_document": None}}
    )
    project.answer("accept: [null_field]")
    assert sorted(map(bytes, project.ids("mixture/all"))) == [b"en2same", b"f/r3same", b"nl5own"]


@pytest.mark.parametrize(
    ("names", "settings", "expected"),
    [
        ("training_data/train training_data/test", {}, "training_data/train"),
        ("train-0-of-2-abc123def test-0-of-1-0123abcd", {}, "train-0-of-2-abc123def"),
        ("train_stations web_dev", {}, "train_stations web_dev"),
        ("train train_eval", {}, "train train_eval"),
        ("train_sft-0 train_gen-0", {"split": "train_sft"}, "train_sft-0"),
        ("dev valid train", {"split": "dev"}, "dev"),
        ("train/a test/b", {"split": "train", "format": "files"}, "train/a"),
        ("train test", {"split": "test", "path": "d/*.jsonl"}, "test"),
    ],
)
def test_a_split_is_told_by_its_siblings_or_by_its_very_name(tmp_path, names, settings, expected):
    write(tmp_path, {f"d/{name}.jsonl": jsonl(name) for name in names.split()})
    listing = pin(tmp_path, **{"path": "d"} | settings)[1]
    assert [piece.path for piece in listing.pieces] == [f"{n}.jsonl" for n in expected.split()]
    assert bool(said(listing.findings)) == (not settings)


def test_what_lies_beside_a_table_or_a_saved_data_set_is_read_and_its_caches_are_not(tmp_path):
    delta_table(tmp_path)
    write_delta(tmp_path / "t/in", {"text": "inner"})
    write(tmp_path, {"t/extra.jsonl": jsonl("extra")})
    write(tmp_path, {"t/saved/state.json": b"{}", "t/saved/cache-1.arrow": b"x"})
    assert sorted(read(tmp_path, path="t").texts) == ["en/new", "extra", "fr/a b", "inner"]


def test_a_partition_folder_gives_only_a_field_that_the_source_names(tmp_path):
    write(tmp_path, {"d/system=linux/id=007/a.jsonl": jsonl(chat("q", "a"))})
    assert len(read(tmp_path, path="d", chat="messages").chats[0].messages) == 2
    assert read(tmp_path, path="d", template="{{ system }}{{ id }}").texts == ["linux007"]

"""A corpus is read whole and once, or the build asks."""

import gzip

import pytest
from deltalake import DeltaTable
from ruamel.yaml import YAML

from tokassets.base.errors import DataError
from tokassets_tests.defaults.small import texts_in, trained, write
from tokassets_tests.kit import notes_of, pieces_tokenized, run_in_dagster
from tokassets_tests.sources import sources
from tokassets_tests.sources.test_folders import add_version, delta_table, write_delta


@pytest.mark.parametrize(
    ("other", "source", "name"),
    [
        ({"text": "x", "title": None}, {"template": "{{ title }}{{ text }}"}, "null_field"),
        ({"content": "x"}, {}, "missing_field"),
        ({"content": "the text is here", "text": None}, {}, "null_field"),
    ],
)
def test_rows_that_give_no_document_are_asked_about_above_one_in_a_hundred(
    project, other, source, name
):
    sound = [{"text": str(n), "title": ""} for n in range(200)]
    write(project, [*sound, other], source)
    assert len(trained(project)) == 200
    write(project, [*sound[:10], *[other] * 90], source)
    question = project.questions()[name]
    assert "90 of 100 rows" in question and "a.jsonl, line 11" in question
    assert pieces_tokenized(project.answer(f"accept: [{name}]")) == 0
    assert len(texts_in(project)) == 10


@pytest.mark.parametrize(
    ("names", "path", "line", "read"),
    [
        ("a-00000-of-00004.jsonl a-00003-of-00004.jsonl", "data", "accept: [missing_files]", 2),
        ("a.jsonl part-00002", "data", "accept: [unread_files]", 1),
        ("a.jsonl a.jsonl.1", "data", "accept: [unread_files]", 1),
        ("a.jsonl test.jsonl", "data/*.jsonl", "split: train", 1),
        ("a.jsonl a.jsonl.gz", "data", "accept: [copied_files]", 2),
        ("one.txt two.txt", "data", "format: files", 2),
    ],
)
def test_files_with_two_readings_are_asked_about(project, names, path, line, read):
    for name in names.split():
        content = sources.jsonl(name)
        sources.write(
            project.folder,
            {f"data/{name}": gzip.compress(content) if name.endswith(".gz") else content},
        )
    write(project, source={"path": path})
    project.answer(line)
    assert len(texts_in(project)) == read


def test_the_first_files_of_a_series_are_a_sample_and_other_files_no_data(project):
    for number in range(2):
        project.write_rows(f"data/a-0000{number}-of-00004.jsonl", [str(number)])
    sources.write(project.folder, {"data/logo.png": b"x", "data/a.jsonl.sha256": b"0"})
    write(project)
    assert trained(project) == ["0", "1"]
    assert "The first 2 of 4 files" in notes_of(project.build())


def test_stray_quotes_in_a_table_are_asked_about(project):
    lines = ["id\ttext", '0\t"open', *(f"{n}\trow" for n in range(1, 28)), '28\tshut"']
    sources.write(project.folder, {"data/a.tsv": "\n".join(lines).encode()})
    write(project)
    project.answer("quoting: false")
    assert len(texts_in(project)) == 29


def test_a_bucket_whose_documents_all_exceed_its_target_is_asked_about(project):
    project.write_rows("short.jsonl", [f"{n:04}" for n in range(50)])
    project.write_rows("long.jsonl", ["x" * 500])
    buckets = {name: {"weight": 1, "sources": name} for name in ("short", "long")}
    project.write_recipe(
        sources={name: {"path": f"{name}.jsonl"} for name in buckets},
        mixtures={"m": {"buckets": buckets, "size": 200}},
    )
    assert "'long' by 100 of 100" in project.questions()["missed_target"]
    with pytest.raises(DataError, match="not served while a question is open"):
        project.ids("mixture/m")
    project.answer("accept: [missed_target]")
    assert len(texts_in(project)) == 20


def test_a_delta_table_in_a_folder_like_a_partition_gives_its_live_rows(project):
    delta_table(project.folder / "data/dt=2026-01-01")
    write(project, source={"keep": {"lang": "en"}})
    assert trained(project) == ["en/new"]


def test_a_delta_table_that_a_catalog_manages_is_refused(project):
    delta_table(project.folder / "data")
    features = {"readerFeatures": ["catalogManaged"], "writerFeatures": ["catalogManaged"]}
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7} | features
    add_version(project.folder / "data/t", {"protocol": protocol})
    write(project)
    with pytest.raises(DataError, match="is a Delta table, and"):
        project.build()


def test_a_delta_table_with_random_prefixes_keeps_its_partition_values(project):
    table = project.folder / "data"
    write_delta(
        table, {"text": "a", "lang": "en"}, {"text": "b", "lang": "fr"}, partition_by="lang"
    )
    [log] = table.glob("_delta_log/*.json")
    for value, prefix in (("en", "Xk"), ("fr", "9q")):
        (table / f"lang={value}").rename(table / prefix)
        log.write_text(log.read_text().replace(f"lang={value}/", f"{prefix}/"))
    write(project, mixture={"keep": {"lang": "fr"}})
    assert trained(project) == ["b"]


def test_a_delta_log_may_start_at_a_checkpoint_with_a_uuid(project):
    delta_table(project.folder / "data")
    DeltaTable(project.folder / "data/t").create_checkpoint()
    log = project.folder / "data/t/_delta_log"
    [checkpoint] = log.glob("*.checkpoint.parquet")
    checkpoint.rename(log / f"{1:020}.checkpoint.3a0d65cd-4056-49b8-937b-95f9e3ee90e5.parquet")
    for name in (f"{0:020}.json", "_last_checkpoint"):
        (log / name).unlink()
    write(project)
    assert sorted(trained(project)) == ["en/new", "fr/a b"]


@pytest.mark.slow
def test_init_gives_each_folder_a_source(project):
    for name in ("web", "code", "math"):
        for number in range(2):
            project.write_rows(f"data/{name}/part_{number}.jsonl", [f"{name} {number}"])
    project.recipe.unlink()
    project.command("init", project.folder / "data", "--tokenizer", project.folder / "bytes")
    written = YAML(typ="safe").load(project.recipe)["sources"]
    assert {name: source["path"].rpartition("/")[2] for name, source in written.items()} == {
        name: name for name in ("web", "code", "math")
    }


def with_three_questions(project):
    (project.folder / "list.txt").write_text("")
    project.write_rows("other/test.jsonl", ["held"])
    project.write_rows("other/a.jsonl", ["other"])
    write(
        project,
        [{"text": "a", "url": "u"}, {"content": "b"}],
        mixture={"sources": ["s", "other"], "drop": {"url": {"file": "list.txt"}}}
        | {"accept": "other_lacks_url"},
        sources={"other": {"path": "other/*.jsonl"}},
    )


@pytest.mark.slow
def test_all_questions_come_at_once_from_a_build_and_from_a_plan(project):
    with_three_questions(project)
    planned, built = project.cli("plan"), project.cli("build", exits=1)
    for name in ("missing_field", "test_files", "empty_list"):
        assert f"{name}]`" in built.stderr and f"{name}]`" in planned.stdout + planned.stderr


@pytest.mark.slow
def test_in_dagster_a_question_is_a_failed_check_that_blocks(project):
    write(project, ["a", {"content": "b"}])
    run = run_in_dagster(project, "mixture/m")
    assert not run.succeeded and "mixture/m" not in run.materialized
    assert run.checks["tokens/bytes/s", "questions_answered"] is False
    project.add_settings("sources", "s", accept="missing_field")
    assert run_in_dagster(project, "mixture/m").checks["tokens/bytes/s", "questions_answered"]

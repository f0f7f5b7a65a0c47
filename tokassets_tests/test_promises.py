"""The four promises: same bytes, a ledger that balances, exact reuse, nothing half-written."""

import json
import os
import shutil

import pytest

from tokassets.base.errors import DataError
from tokassets.store.manifest import Amount
from tokassets_tests.kit import (
    EOS,
    SHORTEST,
    Project,
    built_keys,
    pieces_tokenized,
    read_megatron,
    texts,
)

FILES = {"a": texts(1, 400), "b": texts(2, 7), "c": texts(3, 90, 500, 3000)}


@pytest.fixture
def web(project):
    for name, rows in FILES.items():
        project.write_rows(f"data/{name}.jsonl", rows)
    project.write_recipe(**SHORTEST)
    return project


def data_files(project):
    folder = project.path("megatron/train")
    return folder.name, {f.name: f.read_bytes() for f in folder.glob("train_*")}


def test_every_document_is_written_once_with_its_end_marker(web):
    web.build()
    expected = [[*text.encode(), EOS] for rows in FILES.values() for text in rows]
    written = read_megatron(web.path("megatron/train"))
    assert sorted(written) == sorted(expected)
    assert written != expected


@pytest.mark.slow
def test_workers_engine_folder_and_listing_order_change_no_byte(web, template, tmp_path):
    web.build(workers=1)
    other = Project.from_template(template, tmp_path / "elsewhere")
    for name in reversed(FILES):
        other.write_rows(f"data/{name}.jsonl", FILES[name])
    reference = {"bytes": {"path": "./bytes", "engine": "reference"}}
    other.write_recipe(**SHORTEST, tokenizers=reference)
    outcomes = other.build(workers=3)
    assert outcomes["tokenizer/bytes"].facts["engine"] == "reference"
    assert data_files(other) == data_files(web)


def test_partitions_only_move_the_cuts_between_files(project):
    project.write_rows("data/a.jsonl", texts(1, 500, 2000, 4000))
    project.write_recipe(**SHORTEST)
    project.build()
    whole = read_megatron(project.path("megatron/train"))
    project.write_recipe(**SHORTEST, partitions=4)
    assert pieces_tokenized(project.build()) == 0
    assert len(list(project.path("megatron/train").glob("*.bin"))) == 4
    assert read_megatron(project.path("megatron/train")) == whole


def test_the_ledger_names_every_row_that_is_not_written(project):
    rows = ["abc", "", {"text": None}, {"other": 1}, "abc", "a" * 50, "de"]
    project.write_rows("data/a.jsonl", rows)
    mixture = {"sources": ["web"], "dedup": True, "max_tokens": 10}
    project.write_recipe(**SHORTEST | {"mixtures": {"all": mixture}})
    outcomes = project.answer("accept: [missing_field]")
    ledgers = {key: outcome.manifest.ledger for key, outcome in outcomes.items()}
    tokens, mixed = ledgers["tokens/bytes/web"], ledgers["mixture/all"]
    assert (tokens.read.rows, tokens.written) == (7, Amount(4, 58))
    assert tokens.dropped == dict.fromkeys(["empty", "null", "missing_field"], Amount(1))
    assert mixed.dropped == {"duplicate": Amount(1, 3), "too_long": Amount(1, 50)}
    assert mixed.added == {"markers": Amount(0, 2)}
    assert mixed.written == ledgers["megatron/train"].written == Amount(2, 7)


def test_a_second_build_makes_nothing(web):
    assert pieces_tokenized(web.build()) == 3
    assert not any(s.built for outcome in web.build().values() for s in outcome.tallies.values())


def test_one_changed_byte_redoes_one_piece_even_with_size_and_time_kept(web):
    web.build()
    file = web.folder / "data/b.jsonl"
    before = file.stat()
    file.write_bytes(file.read_bytes().replace(b"2.0 ", b"2,0 "))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert pieces_tokenized(web.build()) == 1
    assert any(bytes(ids[:4]) == b"2,0 " for ids in read_megatron(web.path("megatron/train")))


def test_touching_renaming_and_moving_redo_no_piece(web, tmp_path):
    web.build()
    (web.folder / "data/a.jsonl").touch()
    (web.folder / "data/b.jsonl").rename(web.folder / "data/z.jsonl")
    assert pieces_tokenized(web.build()) == 0
    moved = Project(shutil.move(web.folder, tmp_path / "moved"))
    assert moved.path("megatron/train").is_relative_to(moved.folder)
    assert pieces_tokenized(moved.build()) == 0
    assert str(moved.folder) in (moved.path("megatron/train") / "data_args.json").read_text()
    shutil.move(moved.folder / "store", tmp_path / "store")
    moved.write_recipe(**SHORTEST, store=str(tmp_path / "store"))
    assert not built_keys(moved.build())
    assert moved.path("megatron/train").is_relative_to(tmp_path / "store")


@pytest.mark.slow
def test_a_change_to_the_tokenizers_content_redoes_every_piece(web):
    web.build()
    file = web.folder / "bytes/tokenizer.json"
    content = json.loads(file.read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(content))
    assert pieces_tokenized(web.build()) == 3
    swapped = FILES["b"][0].translate(str.maketrans("ab", "ba"))
    assert [*swapped.encode(), EOS] in read_megatron(web.path("megatron/train"))


def test_a_new_seed_reads_no_raw_text(web):
    web.build()
    first = read_megatron(web.path("megatron/train"))
    shutil.rmtree(web.folder / "data")
    web.write_recipe(**SHORTEST | {"mixtures": {"all": {"sources": ["web"], "seed": 1}}})

    with web.runner() as run:
        run.build("mixture/all")
        run.build("megatron/train")
    second = read_megatron(web.path("megatron/train"))
    assert second != first
    assert sorted(second) == sorted(first)


def test_a_failed_build_leaves_the_last_complete_one_in_place(web):
    web.build()
    before = data_files(web)
    web.write_rows("data/d.jsonl", texts(4, 900))
    (web.folder / "data/e.jsonl").write_text('{"text": "fine"}\n{"text": oops}\n')
    with pytest.raises(DataError, match=r"e\.jsonl, line 2"):
        web.build()
    assert data_files(web) == before
    web.write_rows("data/e.jsonl", ["mended"])
    assert pieces_tokenized(web.build()) == 1  # d.jsonl was finished, and kept


def test_an_export_is_invisible_until_its_last_partition_is_written(project):
    project.write_rows("data/a.jsonl", texts(1, 300, 2000, 4000))
    project.write_recipe(**SHORTEST, partitions=2)
    project.build("mixture/all")
    assert not project.build(partitions=[1])["megatron/train"].is_complete
    with pytest.raises(DataError, match="no complete build"):
        project.path("megatron/train")
    project.build(partitions=[0])
    assert len(read_megatron(project.path("megatron/train"))) == 300


def test_a_mixture_refuses_a_source_that_lacks_partitions(web):
    web.write_recipe(**SHORTEST, partitions=3)
    for partition in (0, 1):
        with pytest.raises(DataError, match=r"--partition-range 0\.\.\.2"):
            web.build(partitions=[partition])
    web.build("mixture/all", partitions=[2])
    assert len(web.ids("mixture/all")) == 497


def test_two_recipes_that_read_alike_never_get_each_others_tokens(web, template, tmp_path):
    store = str(web.folder / "store")
    web.write_recipe(**SHORTEST, store=store)
    web.build()
    other = Project.from_template(template, tmp_path / "other")
    other.write_rows("data/a.jsonl", ["other"])
    other.write_recipe(**SHORTEST, store=store)
    with pytest.raises(DataError, match="no complete build"):
        other.path("megatron/train")
    other.build()
    assert len(read_megatron(other.path("megatron/train"))) == 1
    assert len(read_megatron(web.path("megatron/train"))) == 497


def test_sixty_four_partitions_cut_one_stream_into_files_that_sort_in_order(web):
    import gzip

    exports = {"plain": {"from": "all", "format": "jsonl"}}
    web.write_recipe(**SHORTEST | {"exports": exports}, partitions=64)
    web.build()
    files = sorted(web.path("jsonl/plain").glob("train_*"))
    rows = [
        json.loads(line) for f in files for line in gzip.decompress(f.read_bytes()).splitlines()
    ]
    assert len(files) == 64
    assert rows == web.rows("mixture/all")

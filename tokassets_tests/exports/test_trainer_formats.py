"""The trainers' formats as exports: what is refused or warned of, the commands, and `verify`."""

import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokassets.base.errors import DataError, RecipeError
from tokassets.commands.verify import verify_folder
from tokassets.compute.pool import InlinePool
from tokassets.exports.usage import folded
from tokassets.store.files import Store
from tokassets_tests.exports.trainers import (
    EVERY_FORMAT,
    MIXTURES,
    PACKINGS,
    built_project,
    key_of,
    usage,
    write_project,
)
from tokassets_tests.kit import built_keys, texts

ORIGINS = dict(EVERY_FORMAT)  # one for each format


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return built_project(tmp_path_factory.mktemp("trainers"), 16, EVERY_FORMAT)


def problems(folder):
    found = verify_folder(Store(str(folder)), "", InlinePool()).problems
    return [(own.file.removeprefix(f"{folder}/"), own.problem) for own in found]


@pytest.mark.parametrize(
    ("format", "origin", "message"),
    [
        *((f, "chats", f"{f} files have no loss mask") for f in ("nanotron", "llmc", "litdata")),
        ("mds", "packs", "only as the `turns` of one chat.*write `from: chats`"),
        ("mds", "bins", "the padding would be trained; remove `pad_multiple`"),
    ],
)
def test_no_mask_is_dropped_in_silence(project, format, origin, message):
    bins = {"from": "docs", "seq_len": 64, "method": "whole", "pad_multiple": 8}
    write_project(project, [(format, origin)], packings=PACKINGS | {"bins": bins})
    with pytest.raises(RecipeError, match=message):
        project.graph()


@pytest.mark.slow
def test_each_trap_is_in_the_usage_lines_and_nothing_else(project):
    expected = {
        ("nanotron", "docs"): None,
        ("nanotron", "blocks"): None,
        ("nanotron", "even"): "`sequence_length` . 1 .* `seq_len: 33`",
        ("nanotron", "led"): "restarts positions at every EOS.*`end_document: eos`",
        ("nanotron", "bins"): "undoes `whole`",
        ("litdata", "blocks"): None,
        ("litdata", "even"): "litgpt reads windows .* `seq_len: 33`",
        ("olmo", "even"): None,
        ("olmo", "chats"): "splits a chat whose turns end in EOS.*use_array_if_local=False",
        ("llmc", "led"): None,
        ("llmc", "docs"): "`begin_document: eos` and `end_document: null`",
        ("llmc", "both"): "an empty one between every two",
        ("mds", "even"): None,
        ("mds", "chats"): None,
        ("mds", "docs"): "cuts each row to its `max_seq_len`",
        ("megatron_sft", "padded"): None,
        ("megatron_sft", "chats"): "nothing is packed",
    }
    mixtures = MIXTURES | {"both": {"sources": ["web"], "begin_document": "eos"}}
    packings = PACKINGS | {
        "even": {"from": "docs", "seq_len": 32},
        "bins": {"from": "docs", "seq_len": 64, "method": "whole", "pad_multiple": 8},
    }
    keys = write_project(project, [*expected], mixtures=mixtures, packings=packings, partitions=1)
    project.add_settings("exports", "nanotron_bins", accept="trained_padding")
    project.build(*keys)
    for key, pattern in zip(keys, expected.values(), strict=True):
        stage = project.graph().stage(key)
        format = stage.built().format
        notes = format.packing_notes(stage._packed_as) + format.mixture_notes()
        assert [bool(re.search(pattern or "", own)) for own in notes] == [True] * bool(pattern)
        assert all(note in project.usage(key) for note in notes)
        assert problems(project.path(key)) == []


@pytest.mark.slow
def test_a_copy_verifies_and_a_second_build_writes_nothing(built, tmp_path):
    keys = [f"{format}/{format}_{origin}" for format, origin in EVERY_FORMAT]
    for key in keys:
        assert problems(shutil.copytree(built.path(key), tmp_path / key)) == []
    assert built_keys(built.build(*keys)) == []


@pytest.mark.slow
@pytest.mark.parametrize(("format", "origin"), ORIGINS.items())
def test_show_trace_and_find_answer_as_for_its_origin(built, format, origin):
    key, text = f"{format}/{format}_{origin}", texts(1, 40)[7][:12]
    text = texts(3, 2, longest=30)[0] if origin in ("chats", "padded") else text
    shown = built.json("show", key_of(origin), 1)
    assert built.json("show", key, 1) == shown | {"key": key}
    for command, *rest in (("trace", 1, "--raw"), ("find", text)):
        assert built.json(command, key, *rest) == built.json(command, key_of(origin), *rest) != []


def changed(at, byte):
    return lambda content: content[:at] + bytes([byte]) + content[at:][1:]


def with_column(name, change):
    def rewrite(content):
        rows, sink = pq.read_table(pa.BufferReader(content)).to_pylist(), pa.BufferOutputStream()
        rows[0][name] = change(rows[0][name])
        pq.write_table(pa.Table.from_pylist(rows), sink)
        return sink.getvalue().to_pybytes()

    return rewrite


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "pattern", "damage", "message"),
    [
        ("nanotron_docs", "*.ds", changed(-1, 9), "has an id out of range"),
        ("nanotron_docs", "*.index", changed(0, 1), "row 0 is missing its end marker"),
        ("nanotron_blocks", "*.index", changed(7, 1), "boundaries do not rise"),
        ("olmo_chats", "labels*", changed(0, 2), "neither 0 nor 1"),
        ("olmo_docs", "*.gz", lambda content: content[:-9], "cannot be read"),
        ("llmc_led", "*train*", changed(8, 0), "header does not agree"),
        ("llmc_led", "*train*", changed(-1, 9), "it has an id out of range"),
        ("litdata_docs", "*.bin", changed(3, 255), "header does not agree"),
        ("litdata_docs", "*.bin", lambda content: content[:-2], "offsets do not rise"),
        ("litdata_blocks", "*.bin", changed(-1, 9), "has an id out of range"),
        ("mds_blocks", "*.mds", changed(-33 * 4 - 1, 32), "shape does not agree"),
        ("mds_blocks", "*.mds", changed(-33 * 4 - 3, 1), "size does not agree"),
        ("mds_docs", "*.mds", lambda c: c.replace(b"tokens", b"tokenz"), "header is not that"),
        ("mds_chats", "*.mds", changed(-1, 32), "turns cannot be read"),
        ("megatron_sft_packs", "*", with_column("loss_mask", lambda m: [0, *m[:-1]]), "next token"),
        ("megatron_sft_packs", "*", with_column("seq_start_id", lambda s: s[1:]), "in order"),
        ("megatron_sft_padded", "*", with_column("input_ids", lambda i: [*i[:-1], 1]), "padded"),
    ],
)
def test_verify_says_what_is_wrong_in_a_file(built, tmp_path, name, pattern, damage, message):
    folder = shutil.copytree(built.path(f"{name.rpartition('_')[0]}/{name}"), tmp_path / "copy")
    file = min(folder.glob(pattern if name == "llmc_led" else f"train/{pattern}"))
    file.write_bytes(damage(file.read_bytes()))
    [(first, _), (second, problem)] = problems(folder)
    assert first == second == str(file.relative_to(folder))
    assert message in problem


@pytest.mark.slow
def test_each_buckets_holdout_has_files_of_its_own(project):
    import mlcroissant

    names = ["a", "a_000000", "train", "epoch_2", "validation_"]
    for number, name in enumerate(names):
        project.write_rows(f"{name}.jsonl", texts(number, 8, 20, 40))
    buckets = {name: {"weight": 1, "sources": [name]} for name in names}
    project.write_recipe(
        sources={name: {"path": f"{name}.jsonl"} for name in names},
        mixtures={"all": {"buckets": buckets, "holdout": {"each_bucket": 80}}},
        exports={format: {"from": "all", "format": format} for format in ORIGINS},
    )
    outcomes = project.answer("accept: [missed_target]")
    splits = [f"validation_{name}" for name in names]
    for format in ORIGINS:
        key = f"{format}/{format}"
        folder, manifest = project.path(key), outcomes[key].manifest
        assert problems(folder) == []
        assert not mlcroissant.Dataset(folder / "croissant.json").metadata.issues.errors
        for name, split in zip(names, splits, strict=True):
            pattern = f"llmc_val_{name}_??????.bin" if format == "llmc" else f"{split}/*"
            [part] = manifest.by_label[split]
            paths = [folder / file for file in part.files]
            beside = [file for file in folder.glob(pattern) if file not in paths]
            assert {file.suffix for file in beside} <= {".json", ".metadata"}
            ids = [id for run in manifest.format.read(paths) for id in run["input_ids"].values]
            assert ids == [id for row in project.ids("mixture/all", split) for id in row]
            assert pattern.rstrip("?.bin*/") in usage(project, key)
    croissant = mlcroissant.Dataset(project.path("megatron_sft/megatron_sft") / "croissant.json")
    ids = [list(row["validation_a/input_ids"]) for row in croissant.records("validation_a")]
    assert ids == project.ids("mixture/all", "validation_a")


def test_nanotrons_metadata_follows_a_moved_project(project):
    [key] = write_project(project, [("nanotron", "docs")])
    project.build(key)
    project.folder = project.folder.rename(project.folder.with_name("moved"))
    project.build(key)
    metadata = (project.path(key) / "train/train_00000.ds.metadata").read_text()
    assert metadata.startswith(f"{project.path(key)}/tokenizer|2\n")
    project.folder = project.folder.rename(project.folder.with_name("a|b"))
    with pytest.raises(RecipeError, match=r"cannot read a tokenizer's path with `\|`"):
        project.build(key)


def test_a_file_whose_offsets_would_wrap_is_not_written(project, monkeypatch):
    monkeypatch.setattr("tokassets.exports.item_files._MOST_BYTES", 1000)
    with pytest.raises(DataError, match=r"past 4 GiB.*Export a packing"):
        project.build(*write_project(project, [("litdata", "docs")]))


@pytest.mark.slow
def test_the_build_prints_each_trainers_lines_and_dagster_shows_them(project):
    from tokassets.assets.instance import open_instance

    keys = write_project(project, [("olmo", "blocks"), ("megatron", "docs"), ("jsonl", "docs")])
    printed = project.cli("build", *keys, "--workers", 1).stdout
    for key in keys[:2]:
        assert f"\nTo train on {key}:\n{usage(project, key)}\n\n" in printed
        assert str(project.path(key)) in usage(project, key)
    assert printed.count("To train on") == 2
    with open_instance(project.folder / ".tokassets") as instance:
        [asset] = [own for own in instance.all_asset_keys() if own.path[-1] == "olmo_blocks"]
        shown = instance.get_latest_materialization_event(asset).asset_materialization.metadata
    assert "\n".join(map(folded, usage(project, keys[0]).splitlines())) in shown["usage"].value

"""`tokassets verify`, on copied exports and on keys."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

from tokassets.base.errors import DataError
from tokassets.commands.verify import verify_folder, verify_key
from tokassets.compute.pool import InlinePool
from tokassets.store.files import Store
from tokassets.store.manifest import Manifest, record_of
from tokassets_tests.kit import BOS, EOS, SHORTEST, Project, chat, texts

DATA = {
    "megatron": "train_00000.bin",
    "huggingface": "data/train-00000-of-00001.parquet",
    "jsonl": "train_00000.jsonl.gz",
}
PACKINGS = {
    "concat": {"from": "all", "seq_len": 16, "begin_block": "<turn>"},
    "single": {"from": "all", "seq_len": 8, "method": "single", "begin_block": "<turn>"},
    "stratified": {"from": "all", "seq_len": 16, "method": "stratified"},
    "whole": {"from": "all", "seq_len": 16, "method": "whole", "pad_multiple": 4, "epochs": 2},
    "sft": {"from": "talk", "seq_len": 128},
}


@pytest.fixture(scope="module")
def built(template, tmp_path_factory):
    project = Project.from_template(template, tmp_path_factory.mktemp("verify") / "project")
    project.write_rows("data/a.jsonl", texts(1, 8, 10, 30))
    project.write_rows("chats.jsonl", [chat(t, t) for t in texts(2, 4, 5, 9)])
    project.write_recipe(
        sources=SHORTEST["sources"] | {"chats": {"path": "chats.jsonl", "chat": "messages"}},
        mixtures={
            "all": {"sources": ["web"], "begin_document": "bos"},
            "talk": {"sources": ["chats", "web"]},
        },
        packings=PACKINGS,
        exports={format: {"from": "all", "format": format} for format in DATA}
        | {name: {"from": name, "format": "jsonl"} for name in [*PACKINGS, "talk"]}
        | {"sae": {"from": "concat", "format": "huggingface"}},
    )
    project.build()
    return project


@pytest.fixture
def copy(built, tmp_path):
    return lambda key: shutil.copytree(built.path(key), tmp_path / "copy")


def problems(folder):
    found = verify_folder(Store(str(folder)), "", InlinePool()).problems
    return [(str(Path(p.file).relative_to(folder)), p.problem) for p in found]


def flip(file, place, bits=1):
    content = bytearray(file.read_bytes())
    content[place] ^= bits
    file.write_bytes(content)


def bless(folder, name):
    """Make the checksums agree with a changed file, as if it had been written wrong."""
    manifest = Manifest.read(Store(str(folder)), "")
    manifest.files[name] = record_of(folder / name)
    manifest.commit(Store(str(folder.parent)), folder.name)


def test_every_asset_that_was_built_is_sound(built):
    graph = built.graph()
    results = {key: verify_key(graph, key, InlinePool()) for key in graph.stages}
    assert {key: result.problems for key, result in results.items() if result.problems} == {}
    assert all(result.files for result in results.values())


@pytest.mark.parametrize("format", DATA)
@pytest.mark.parametrize("damage", ["missing", "cut short", "too long"])
def test_a_missing_cut_or_grown_file_is_named(copy, format, damage):
    folder = copy(f"{format}/{format}")
    file = folder / DATA[format]
    content = file.read_bytes()
    file.unlink()
    if damage != "missing":
        file.write_bytes(content[:-3] if damage == "cut short" else content + b"\0\0")
    found = problems(folder)
    assert {name for name, _ in found} == {DATA[format]}
    assert found[0][1].startswith(damage)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "name", "stride"),
    [
        *((format, name, 3) for format, name in DATA.items()),
        ("megatron", "train_00000.idx", 1),
        ("huggingface", "README.md", 200),
        ("megatron", "manifest.json", 13),
    ],
)
def test_a_flipped_bit_anywhere_is_found(copy, format, name, stride):
    folder = copy(f"{format}/{format}")
    for place in range(0, (folder / name).stat().st_size, stride):
        flip(folder / name, place)
        assert name in dict(problems(folder)), place
        flip(folder / name, place)
    assert problems(folder) == []


def test_an_extra_file_is_named_but_not_what_readers_leave(copy):
    folder = copy("huggingface/sae")
    for name in (".gitattributes", "data/train-00001-of-00001.parquet"):
        (folder / name).touch()
    [(name, problem)] = problems(folder)
    assert (name, problem[:5]) == ("data/train-00001-of-00001.parquet", "extra")


def test_the_path_to_a_local_tokenizer_may_be_edited_or_deleted(copy):
    folder = copy("huggingface/sae")
    flip(folder / "sae_lens.json", 9)
    assert problems(folder) == []
    (folder / "sae_lens.json").unlink()
    (folder / "tokenizer/tokenizer.json").unlink()
    assert problems(folder) == [("tokenizer/tokenizer.json", "missing")]


@pytest.mark.parametrize("name", ["manifest.json", "data_args.json", "train_00000.idx"])
def test_any_missing_file_is_named(copy, name):
    folder = copy("megatron/megatron")
    (folder / name).unlink()
    assert problems(folder) == [(name, "missing")]


@pytest.mark.parametrize(
    ("name", "place", "problem"),
    [
        ("train_00000.idx", 18, "header does not agree"),
        ("train_00000.idx", 34 + 4 * 8 + 8, "offsets do not agree"),
        ("train_00000.idx", 34 + 4 * 7, "the index covers"),
        ("train_00000.bin", 3, "row 0 has an id out of range"),
        ("train_00000.bin", 0, "row 0 is missing its begin marker"),
        ("train_00000.bin", -2, "row 7 is missing its end marker"),
    ],
)
def test_wrong_content_is_found_although_the_checksums_agree(copy, name, place, problem):
    folder = copy("megatron/megatron")
    flip(folder / name, place, bits=2)
    bless(folder, name)
    [found] = problems(folder)
    assert found[0] == name
    assert problem in found[1]


@pytest.mark.parametrize(
    ("key", "change", "problem"),
    [
        ("jsonl", {"input_ids": [BOS, -1, EOS]}, "row 1 has an id out of range"),
        ("jsonl", {"input_ids": []}, "row 1 is empty"),
        ("jsonl", {"input_ids": [BOS, EOS]}, "not what the manifest says"),
        ("concat", {"input_ids": [259] * 15}, "row 1 is not of the block's length"),
        ("concat", {"input_ids": [1] * 16}, "row 1 is missing its begin marker"),
        ("sft", {"seq_lengths": [1]}, "row 1 has seq_lengths that do not sum"),
        ("talk", {"labels": [1]}, "row 1 has labels of another length"),
        ("talk", {"input_ids": [1], "labels": [2]}, "row 1 has a label that is not its id"),
    ],
)
def test_a_wrong_row_is_named(copy, key, change, problem):
    folder = copy(f"jsonl/{key}")
    file = folder / DATA["jsonl"]
    rows = [json.loads(line) for line in gzip.decompress(file.read_bytes()).splitlines()]
    rows[1] |= change
    file.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    bless(folder, file.name)
    [found] = problems(folder)
    assert problem in found[1]


@pytest.mark.slow
def test_the_command_needs_no_recipe_and_exits_1_naming_the_file(copy, tmp_path):
    folder, nowhere = copy("megatron/megatron"), Project(tmp_path)
    assert nowhere.cli("verify", "copy").stdout.startswith("Sound")
    flip(folder / "train_00000.bin", 4)
    result = json.loads(nowhere.cli("verify", "copy", "--json", exits=1).stdout)
    assert [problem["file"] for problem in result["problems"]] == [f"{folder}/train_00000.bin"]


def test_a_key_is_verified_with_its_shards(project):
    project.write_rows("data/a.jsonl", texts(1, 20))
    project.write_recipe(**SHORTEST, packings={"blocks": {"from": "all", "seq_len": 16}})
    with pytest.raises(DataError, match="no complete build"):
        verify_key(project.graph(), "mixture/all", InlinePool())
    project.build()
    [shard] = (file for file in (project.folder / "store/shards").rglob("*") if file.is_file())
    flip(shard, 10)
    for key in ("tokens/bytes/web", "mixture/all", "packed/blocks"):
        [problem] = verify_key(project.graph(), key, InlinePool()).problems
        assert problem.file == str(shard)
    assert verify_key(project.graph(), "megatron/train", InlinePool()).problems == []

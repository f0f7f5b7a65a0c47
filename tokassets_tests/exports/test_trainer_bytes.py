"""The bytes of the trainers' files, on documents small enough to check by eye."""

import gzip
import json
import struct
from itertools import pairwise

import pyarrow.parquet as pq
import pytest

from tokassets.commands.verify import verify_key
from tokassets.compute.pool import InlinePool
from tokassets_tests.kit import BOS, EOS, PAD

IDS = [97, 98, EOS, 99, 100, 101, 102, EOS, 103, 104, 105, EOS]


# The first ends in the pad token itself, which is not padding. The last trains on nothing after 6.
LABELLED = [
    {"input_ids": [1, 2, PAD], "labels": [-100, 2, -100]},
    {"input_ids": [3, 4, 5, EOS], "labels": [3, -100, 5, EOS]},
    {"input_ids": [5, 6, 7, 8, 9], "labels": [-100, 6, -100, -100, -100]},
]


def build(project, format, packing=None, mixture=None, rows=None, **settings):
    project.write_rows("a.jsonl", rows or ["ab", "cdef", "ghi"])
    source = {"ids": "input_ids", "tokenizer": "bytes"} if rows else {}
    project.write_recipe(
        partitions=1,
        sources={"web": {"path": "a.jsonl"} | source},
        mixtures={"all": {"sources": ["web"], "shuffle": False} | (mixture or {})},
        packings={"p": {"from": "all", "shuffle": False} | packing} if packing else {},
        exports={"out": {"from": "p" if packing else "all", "format": format} | settings},
    )
    project.build()
    assert verify_key(project.graph(), f"{format}/out", InlinePool()).problems == []
    return project.path(f"{format}/out")


def test_nanotron(project):
    folder = build(project, "nanotron")
    assert (folder / "train/train_00000.ds").read_bytes() == struct.pack("<12H", *IDS)
    assert (folder / "train/train_00000.ds.index").read_bytes() == struct.pack("<3Q", 3, 8, 12)
    metadata = (folder / "train/train_00000.ds.metadata").read_text()
    assert metadata == f"{folder}/tokenizer|2\n12\n12.0 T"


def test_a_blocks_markers_belong_to_the_documents_beside_them(project):
    packing = {"seq_len": 7, "begin_block": "bos", "separator": "<pad>"}
    data = build(project, "nanotron", packing) / "train/train_00000.ds"
    blocks = [BOS, 97, 98, EOS, PAD, 99, 100, BOS, 101, 102, EOS, PAD, 103, 104]
    assert data.read_bytes() == struct.pack("<14H", *blocks)
    assert data.with_suffix(".ds.index").read_bytes() == struct.pack("<4Q", 5, 7, 12, 14)


def test_olmo(project):
    folder = build(project, "olmo", dtype="int32")
    ids, index = sorted((folder / "train").iterdir(), reverse=True)
    assert (ids.name, ids.read_bytes()) == ("token_ids_part_0000.npy", struct.pack("<12I", *IDS))
    assert gzip.decompress(index.read_bytes()) == b"0,3\n3,8\n8,12\n"
    facts = json.loads((folder / "dataset.json").read_text())
    assert facts == {"dtype": "uint32", "vocab_size": 260, "eos_token_id": EOS}


@pytest.mark.parametrize(
    ("settings", "header", "code"),
    [
        ({}, (20240520, 1, 12, 0), "H"),
        ({"dtype": "int32"}, (20240801, 7, 12, 0), "I"),
        ({"dtype": "int32", "header": "automodel"}, (278895051, 1, 12, 4), "I"),
    ],
)
def test_llmc(project, settings, header, code):
    mixture = {"begin_document": "eos", "end_document": None}
    content = (
        build(project, "llmc", None, mixture, **settings) / "out_train_000001.bin"
    ).read_bytes()
    assert content == struct.pack(f"<4i1008x12{code}", *header, EOS, *IDS[:-1])


def test_litdata(project):
    folder = build(project, "litdata", dtype="int32") / "train"
    assert (folder / "chunk-0-0.bin").read_bytes() == struct.pack("<17I", 3, 20, 32, 52, 68, *IDS)
    index = json.loads((folder / "index.json").read_text())
    chunk = {"chunk_bytes": 68, "chunk_size": 3, "dim": 12, "filename": "chunk-0-0.bin"}
    assert (index["chunks"], index["config"]["data_format"]) == ([chunk], ["no_header_tensor:16"])


def test_mds_tokens(project):
    content = (build(project, "mds") / "train/shard.00000.mds").read_bytes()
    count, first, second = struct.unpack_from("<3I", content)
    assert (count, content[first:second]) == (3, struct.pack("<I2B3i", 14, 4, 3, *IDS[:3]))


def test_mds_turns_never_end_without_labels_and_lose_no_id(project):
    content = (build(project, "mds", rows=LABELLED) / "train/shard.00000.mds").read_bytes()
    offsets = struct.unpack_from("<4I", content, 4)
    assert [json.loads(content[start + 4 : stop]) for start, stop in pairwise(offsets)] == [
        [{"input_ids": [1], "labels": [2], "trailing_ids": [PAD]}],
        [{"input_ids": [], "labels": [3]}, {"input_ids": [4], "labels": [5, EOS]}],
        [{"input_ids": [5], "labels": [6], "trailing_ids": [7, 8, 9]}],
    ]


@pytest.mark.parametrize(
    ("multiple", "ids", "mask", "starts"),
    [
        (1, [1, 2, PAD, 3, 4, 5, EOS], [1, 0, 0, 0, 1, 1, 0], [0, 3]),
        (4, [1, 2, PAD, EOS, EOS, 3, 4, 5, EOS, EOS], [1, 0, 0, 0, 0, 0, 1, 1, 0, 0], [0, 5]),
    ],
)
def test_megatron_sft(project, multiple, ids, mask, starts):
    packing = {"seq_len": 8, "pad_multiple": multiple}
    folder = build(project, "megatron_sft", packing, rows=LABELLED[:2])
    table = pq.read_table(folder / "train/train_00000.idx.parquet")
    assert table.to_pylist() == [{"input_ids": ids, "loss_mask": mask, "seq_start_id": starts}]
    assert [str(column.type.value_type) for column in table.schema] == ["int32", "int8", "int32"]

"""A validation split for each bucket, and one that many mixtures share."""

import gzip
import json

import pyarrow.parquet as pq
import pytest

from tokassets.base.errors import RecipeError
from tokassets_tests.kit import built_keys, read_megatron, texts

SOURCES = {name: {"path": f"{name}.jsonl"} for name in "abc"}


@pytest.fixture
def data(project):
    for seed, name in enumerate("ab"):
        rows = [{"text": text, "n": n % 3} for n, text in enumerate(texts(seed, 150, 8, 40))]
        project.write_rows(f"{name}.jsonl", rows)
    project.write_rows("c.jsonl", texts(0, 150, 8, 40) + texts(5, 20, 8, 40))  # copies of a
    return project


def general(a=1, **settings):
    buckets = {"a": {"weight": a, "sources": "a", "by": "n"}, "b": {"weight": 1, "sources": "b"}}
    return {"buckets": buckets, "holdout": {"each_bucket": 300}} | settings


def test_each_bucket_has_its_split_in_every_format_whatever_the_weights(data):
    exports = {name: {"from": "g", "format": name} for name in ("megatron", "jsonl", "huggingface")}
    data.write_recipe(
        sources=SOURCES, mixtures={"g": general(), "h": general(7, seed=3)}, exports=exports
    )
    data.build()
    folder = data.path("megatron/megatron")
    for seed, split in enumerate(["validation_a", "validation_b"]):
        held = data.ids("mixture/g", split)
        assert sum(map(len, held)) == 300
        assert {bytes(ids[:-1]).decode() for ids in held} <= set(texts(seed, 150, 8, 40))
        assert not [ids for ids in held if ids in data.ids("mixture/g")]
        assert data.ids("mixture/h", split) == read_megatron(folder, split) == held
        lines = gzip.decompress((data.path("jsonl/jsonl") / f"{split}_00000.jsonl.gz").read_bytes())
        assert [json.loads(line)["input_ids"] for line in lines.splitlines()] == held
        [file] = data.path("huggingface/huggingface").glob(f"data/{split}-*")
        assert pq.read_table(file)["input_ids"].to_pylist() == held
    valid = json.loads((folder / "data_args.json").read_text())["valid"]
    assert valid == [f"{folder}/validation_{name}_00000" for name in "ab"]


@pytest.mark.slow
@pytest.mark.parametrize("holdout", [400, {"each_bucket": 300}])
def test_twenty_mixtures_have_the_same_validation_bytes_and_none_trains_on_them(data, holdout):
    mixtures = {"g": general(holdout=holdout)} | {
        f"m{n}": {"sources": [["c"], ["b", "c"], ["a"]][n % 3], "seed": n, "dedup": n % 2 == 0}
        | {"holdout": "m0" if n == 19 else "g"}
        for n in range(20 if holdout == 400 else 2)
    }
    exports = {name: {"from": name, "format": "megatron"} for name in mixtures}
    data.write_recipe(sources=SOURCES, mixtures=mixtures, exports=exports)
    data.build()
    graph = data.graph()
    folders = [data.folder / graph.path(f"megatron/{name}") for name in mixtures]
    files = [{f.name: f.read_bytes() for f in folder.glob("validation*")} for folder in folders]
    assert files[0]
    assert all(own == files[0] for own in files)
    splits = graph.stage("mixture/m1").split_names[1:]
    held = [ids for split in splits for ids in read_megatron(folders[0], split)]
    assert not [ids for folder in folders for ids in read_megatron(folder) if ids in held]
    assert len(read_megatron(folders[1])) == 170 - sum(ids[0] == ord("0") for ids in held)
    [span] = data.json("trace", "megatron/m0", 0, "--split", splits[-1], "--raw")
    assert span["raw"]["text"] + "</s>" == span["text"]


def test_a_new_weight_in_the_lender_rebuilds_no_borrower(data):
    def build(weight):
        borrower = {"sources": ["c"], "holdout": "g"}
        data.write_recipe(sources=SOURCES, mixtures={"g": general(weight), "m": borrower})
        return built_keys(data.build())

    build(1)
    assert build(5) == ["mixture/g"]


def test_a_holdout_is_shared_only_between_mixtures_with_the_same_markers(data):
    other = {"sources": ["c"], "holdout": "g", "begin_document": "bos"}
    data.write_recipe(sources=SOURCES, mixtures={"g": general(), "m": other})
    with pytest.raises(RecipeError, match=r"another `begin_document`.*exclude: \[g/validation\]"):
        data.graph()
    other = {"sources": ["c"], "exclude": ["g/validation"], "begin_document": "bos"}
    data.write_recipe(sources=SOURCES, mixtures={"g": general(), "m": other})
    data.build()
    assert len(data.ids("mixture/m")) == 170 - len(data.ids("mixture/g", "validation_a"))

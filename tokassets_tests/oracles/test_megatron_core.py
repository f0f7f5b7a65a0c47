"""megatron-core reads the exports, and `trace --step` names the rows of its samples."""

import json
import re
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from tokassets.base.errors import DataError
from tokassets.commands.verify import verify_key
from tokassets.compute.pool import InlinePool
from tokassets.exports.formats.megatron import Megatron
from tokassets.layouts.megatron import encode_index
from tokassets_tests.kit import BOS, EOS, PAD, SHORTEST, Project, built_keys, texts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

TOKENIZER = SimpleNamespace(vocab_size=260, eod=EOS, eos=EOS, pad=PAD, unique_identifiers={})


@pytest.fixture
def group(tmp_path, monkeypatch):
    from torch import distributed

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = distributed.FileStore(str(tmp_path / "group"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def build(blend, cache, sizes=(60, 0, 0), split="100,0,0", length=128):
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import get_blend_from_list

    if split:
        blends = {"blend": get_blend_from_list([str(word) for word in blend]), "split": split}
    else:
        blends = {"blend_per_split": [*map(get_blend_from_list, blend)]}
    config = GPTDatasetConfig(
        **blends,
        sequence_length=length,
        random_seed=7,
        path_to_cache=cache and str(cache),
        tokenizer=TOKENIZER,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    return BlendedMegatronDatasetBuilder(GPTDataset, list(sizes), lambda: True, config).build()


def tokens_of(sample):
    return [*sample["tokens"].tolist(), int(sample["labels"][-1])]


def traced(project, cache, step, batch, *options):
    """By sample, the tokens that the named rows of the raw files give; None for foreign data."""
    words = ["--step", step, "--global-batch", batch, "--cache", cache, *options]
    samples, files = {}, {}
    for span in project.json("trace", "megatron/train", *words):
        if span["length"] is None:
            samples[span["sample"]] = None
            continue
        tokens = samples.setdefault(span["sample"], [])
        assert span["start"] == len(tokens)
        if span["source"] is None:
            tokens += [BOS] * span["length"]
            continue
        if span["file"] not in files:
            files[span["file"]] = (project.folder / "data" / span["file"]).read_text().splitlines()
        document = [*json.loads(files[span["file"]][span["row"]])["text"].encode(), EOS]
        tokens += document[span["document_start"] :][: span["length"]]
    return samples


def real(dataset, step, batch):
    return {n: tokens_of(dataset[n]) for n in range(step * batch, (step + 1) * batch)}


@pytest.fixture
def small(project):
    project.write_rows("data/a.jsonl", ["", *texts(1, 40, 1, 300), "x"])
    project.write_recipe(**SHORTEST)
    project.build()
    return project


def prefix(project, name="train"):
    return project.path(f"megatron/{name}") / "train_00000"


@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_indexed_dataset_reads_every_document(project, dtype):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    project.write_rows("data/a.jsonl", ["ab", "cde"])
    project.write_recipe(
        sources=SHORTEST["sources"],
        mixtures={"all": {"sources": ["web"], "shuffle": False}},
        exports={"train": {"from": "all", "format": "megatron", "dtype": dtype}},
    )
    project.build()
    dataset = IndexedDataset(str(prefix(project)))
    assert dataset.sequence_lengths.tolist() == [3, 4]
    assert dataset.document_indices.tolist() == [0, 1, 2]
    assert dataset[0].dtype == dtype
    assert [dataset[n].tolist() for n in range(2)] == [[97, 98, EOS], [99, 100, 101, EOS]]


def test_offsets_past_2_to_the_31_are_those_of_megatrons_writer(tmp_path):
    from megatron.core.datasets.indexed_dataset import _IndexWriter

    lengths = [2**30 - 1, 2**30, 2**30, 5]
    with _IndexWriter(str(tmp_path / "real.idx"), np.int32) as writer:
        writer.write(lengths, None, list(range(5)))
    ours = encode_index(np.array(lengths, dtype=np.int32), "int32")
    assert ours == (tmp_path / "real.idx").read_bytes()
    assert np.frombuffer(ours, "<i8", 4, 50).tolist() == [0, 2**32 - 4, 2**33 - 4, 3 * 2**32 - 4]


def test_data_args_feed_a_blend_whose_steps_are_traced(project, group, tmp_path):
    project.write_rows("data/a.jsonl", texts(1, 1200, 1, 200))
    project.write_rows("data/b.jsonl", texts(2, 300, 1000, 4000))
    mixtures = {"all": {"sources": ["web"], "holdout": 5000}}
    project.write_recipe(**SHORTEST | {"mixtures": mixtures}, partitions=3)
    project.build()
    folder, cache = project.path("megatron/train"), tmp_path / "cache"
    data_args = json.loads((folder / "data_args.json").read_text())
    train, valid, _ = build(
        [data_args[s] for s in ("train", "valid", "test")], cache, (400, 20, 0), None
    )
    assert type(train).__name__ == "BlendedDataset"
    drawn = Counter(int(train[n]["dataset_id"]) for n in range(400))
    assert [drawn[n] for n in range(3)] == pytest.approx([400 / 3] * 3, abs=4)
    for step, batch in [(0, 400), (7, 16)]:
        assert traced(project, cache, step, batch) == real(train, step, batch)
    assert traced(project, cache, 1, 8, "--split", "validation") == real(valid, 1, 8)


@pytest.mark.parametrize("most_tokens", [1 << 30, 2000], ids=["one file", "three files"])
def test_full_validation_reads_each_sample_once(project, group, monkeypatch, most_tokens):
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import get_blend_from_list

    monkeypatch.setattr(Megatron, "file_tokens", (1, most_tokens))
    project.write_rows("data/a.jsonl", texts(1, 100))
    project.write_recipe(**SHORTEST | {"mixtures": {"all": {"sources": ["web"], "holdout": 5000}}})
    parts = project.build()["megatron/train"].manifest.details.parts
    held = [part for part in parts if part.split == "validation"]
    folder = project.path("megatron/train")
    file = folder / "data_args.json"
    weighted = [word for part in held for word in (str(part.tokens), f"{folder}/{part.stem}")]
    file.write_text(json.dumps(json.loads(file.read_text()) | {"valid": weighted}))
    assert built_keys(project.build()) == []

    data_args = json.loads(file.read_text())
    assert data_args["valid"] == weighted[1::2] and len(held) == (3 if most_tokens == 2000 else 1)
    config = GPTDatasetConfig(
        blend_per_split=[get_blend_from_list(data_args[s]) for s in ("train", "valid", "test")],
        full_validation=True,
        sequence_length=32,
        random_seed=7,
        path_to_cache=str(project.folder / "cache"),
        tokenizer=TOKENIZER,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    sizes = [10, None, 0]  # as Megatron asks with that flag
    valid = BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config).build()[1]
    samples = {tuple(tokens_of(valid[n])) for n in range(len(valid))}
    assert len(valid) == len(samples) == sum((part.tokens - 1) // 32 for part in held)
    options = ("--split", "validation")
    assert traced(project, project.folder / "cache", 1, 8, *options) == real(valid, 1, 8)


def test_one_prefix_is_traced_over_epochs_and_megatrons_own_split(small, group, tmp_path):
    train, valid, _ = build([prefix(small)], tmp_path / "cache", (200, 10, 0), "80,20,0")
    assert traced(small, tmp_path / "cache", 0, len(train)) == real(train, 0, len(train))
    assert traced(small, tmp_path / "cache", 1, 5, "--split", "validation") == real(valid, 1, 5)
    with pytest.raises(DataError, match="There is no step 1"):
        traced(small, tmp_path / "cache", 1, len(train))


def test_the_default_cache_is_traced_and_is_no_extra_file(small, group):
    train, _, _ = build([prefix(small)], None)
    assert traced(small, small.path("megatron/train"), 2, 4) == real(train, 2, 4)
    assert verify_key(small.graph(), "megatron/train", InlinePool()).problems == []


def test_blocks_are_traced_with_their_markers(small, group, tmp_path):
    small.write_recipe(
        **SHORTEST | {"exports": {"train": {"from": "blocks", "format": "megatron"}}},
        packings={"blocks": {"from": "all", "seq_len": 50, "begin_block": "bos"}},
    )
    small.build()
    train, _, _ = build([prefix(small)], tmp_path / "cache")
    assert traced(small, tmp_path / "cache", 0, 60) == real(train, 0, 60)


def test_a_blend_with_other_data_traces_only_this_stores(small, group, template, tmp_path):
    other = Project.from_template(template, tmp_path / "other")
    other.write_rows("data/a.jsonl", texts(9, 40))
    other.write_recipe(**SHORTEST)
    other.build()
    stranger = shutil.copytree(other.path("megatron/train"), tmp_path / "stranger")
    (stranger / "manifest.json").write_text('{"made_by": "another tool"}')
    copy = shutil.copytree(small.path("megatron/train"), tmp_path / "renamed")
    blend = [2, copy / "train_00000", 1, prefix(other), 1, stranger / "train_00000"]
    train, _, _ = build(blend, tmp_path / "cache")
    expected = {n: None if train[n]["dataset_id"] else tokens_of(train[n]) for n in range(40)}
    assert sum(tokens is None for tokens in expected.values()) == 20
    assert traced(small, tmp_path / "cache", 0, 40) == expected
    step = ("--step", 0, "--global-batch", 40, "--cache", tmp_path / "cache", "--raw")
    rows = (small.folder / "data/a.jsonl").read_text().splitlines()
    for span in small.json("trace", "megatron/train", *step):
        assert span.get("raw") == (span["source"] and json.loads(rows[span["row"]]))


def test_a_rebuilt_export_shares_a_cache_with_the_old_one(small, group, tmp_path):
    cache = tmp_path / "cache"
    old, _, _ = build([prefix(small)], cache)
    [description] = cache.glob("*-train-description.txt")
    small.write_rows("data/b.jsonl", ["Z" * 20_000])
    small.write_recipe(**SHORTEST)
    small.build()
    new, _, _ = build([prefix(small)], cache)
    assert any(ord("Z") in tokens for tokens in real(new, 0, 60).values())
    with pytest.raises(DataError, match="several runs"):
        traced(small, cache, 0, 8)
    assert traced(small, description, 0, 8) == real(old, 0, 8)
    with pytest.raises(DataError, match="--data-cache-path"):
        traced(small, tmp_path / "nowhere", 0, 8)


def test_each_buckets_holdout_is_a_validation_set_of_its_own(project, tmp_path):
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import get_blend_from_list

    project.write_rows("data/a.jsonl", [c * n for c in "xy" for n in range(20, 80)])
    buckets = {
        "short": {"weight": 9, "sources": "web", "max_tokens": 50},
        "long": {"weight": 1, "sources": "web"},
    }
    mixture = {"buckets": buckets, "holdout": {"each_bucket": 385}, "accept": "missed_target"}
    project.write_recipe(**SHORTEST | {"mixtures": {"all": mixture}})
    project.build()
    data_args = json.loads((project.path("megatron/train") / "data_args.json").read_text())
    config = GPTDatasetConfig(
        blend_per_split=[get_blend_from_list(data_args[s]) for s in ("train", "valid", "test")],
        multiple_validation_sets=True,
        full_validation=True,
        sequence_length=128,
        random_seed=7,
        path_to_cache=str(tmp_path / "cache"),
        tokenizer=TOKENIZER,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    _, sets, _ = BlendedMegatronDatasetBuilder(
        GPTDataset, [4, None, 0], lambda: True, config
    ).build()
    for name, dataset in zip(buckets, sets, strict=True):
        read = [token for n in range(2) for token in dataset[n]["tokens"].tolist()]
        read += tokens_of(dataset[2])
        held = project.ids("mixture/all", f"validation_{name}")
        assert sorted(read) == sorted(token for ids in held for token in ids)


@pytest.mark.parametrize("partitions", [1, 3])
def test_the_printed_number_of_samples_repeats_none(project, group, tmp_path, partitions):
    project.write_rows("data/a.jsonl", texts(1, 500, 1000, 4000))
    project.write_recipe(**SHORTEST, partitions=partitions)
    tokens = project.build()["megatron/train"].manifest.ledger.written.tokens
    spare = int(re.search(r"Train on (\d+) samples fewer", project.usage("megatron/train"))[1])
    blend = json.loads((project.path("megatron/train") / "data_args.json").read_text())["train"]
    count = tokens // 1024 - spare
    dataset = build(blend, tmp_path / "cache", (count, 0, 0), length=1024)[0]
    read = [dataset[n]["tokens"].tolist() for n in range(count)]
    starts = [
        bytes(sample[place + 1 : place + 41])
        for sample in read
        for place, id in enumerate(sample[:-41])
        if id == EOS
    ]
    assert len(set(starts)) == len(starts) > 450

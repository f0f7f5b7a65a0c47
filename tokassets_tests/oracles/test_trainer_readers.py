"""Each trainer's own reader gives our tokens, boundaries and masks.

Where the build prints Python or YAML for a trainer, the reader is opened by those very lines.
"""

import importlib.util
import shlex
import sys
from itertools import chain, groupby, islice, pairwise
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
from ruamel.yaml import YAML

from tokassets.commands.verify import verify_key
from tokassets.compute.pool import InlinePool
from tokassets_tests.exports.trainers import EVERY_FORMAT, FAR, built_project, key_of, named, usage
from tokassets_tests.kit import EOS, PAD

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("readers")]
OTHERS = {
    "automodel": {"from": "led", "format": "llmc", "header": "automodel"},
    "aligned": {"from": "blocks", "format": "llmc", "header": "automodel"},
}


@pytest.fixture(scope="module", params=[16, 32], ids=lambda bits: f"{bits}-bit")
def built(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    project = built_project(folder, request.param, named(EVERY_FORMAT) | OTHERS)
    assert (max(map(max, project.ids("mixture/docs"))) == FAR) == (request.param == 32)
    project.id_bytes = request.param // 8
    return project


def bare_packages(readers, *names):
    """Their modules import, and their `__init__.py`, which needs a whole trainer, is not run."""
    for name in names:
        package = ModuleType(name)
        package.__path__ = [str(readers.joinpath(*name.split(".")))]
        sys.modules.setdefault(name, package)


def run_usage(project, key, **names):
    exec(usage(project, key), names)
    return names


def windows_of_files(project, key, origin, size):
    """What a reader gives that cuts each training file apart: windows, and their positions."""
    rows, ids, positions = project.ids(key_of(origin)), [], []
    parts = project.graph().stage(key).built().by_label["train"]
    assert len(parts) > 1
    for own in (rows[part.start : part.stop] for part in parts):
        tokens, places = [*chain(*own)], [place for row in own for place in range(len(row))]
        for start in range(0, len(tokens) - size + 1, size):
            ids.append(tokens[start : start + size])
            positions.append([min(n, place) for n, place in enumerate(places[start:][:size])])
    return ids, positions


def test_datatrove(built):
    from datatrove.utils.dataset import DatatroveFolderDataset
    from transformers import AutoTokenizer

    def read(key, split, length, **options):
        folder = built.path(key) / split
        line = min(folder.glob("*.metadata")).read_text().partition("\n")[0]
        width = int(line.rpartition("|")[2])
        dataset = DatatroveFolderDataset(
            str(folder), length, "*.ds", False, width, return_positions=True, **options
        )
        samples = [dataset[n] for n in range(len(dataset))]
        return tuple([s[name].tolist() for s in samples] for name in ("input_ids", "positions"))

    key = "nanotron/nanotron_docs"
    expected = windows_of_files(built, key, "docs", 17)
    assert read(key, "train", 16) == expected
    assert read(key, "train", 16, positions_from_eos_token_id=EOS) == expected

    key = "nanotron/nanotron_blocks"
    config = YAML(typ="safe").load(usage(built, key))
    [folder] = config["data_stages"][0]["data"]["dataset"]["dataset_folder"]
    length, name = config["tokens"]["sequence_length"], config["tokenizer"]
    assert read(key, folder, length)[0] == built.ids("packed/blocks")
    assert read(key, "train_epoch_2", length)[0] == built.ids("packed/blocks", epoch=1)
    assert read(key, "validation", length)[0] == built.ids("packed/blocks", "validation")
    assert read(key, folder, length) == read(key, folder, length, positions_from_eos_token_id=EOS)
    metadata = (built.path(key) / "train/train_00000.ds.metadata").read_text()
    assert metadata.startswith(f"{name['tokenizer_name_or_path']}|{built.id_bytes}\n")
    assert AutoTokenizer.from_pretrained(name["tokenizer_name_or_path"]).eos_token_id == EOS


def test_datatrove_writes_a_count_as_we_do():
    import humanize

    from tokassets.layouts.nanotron import _metric

    counts = [1, 12, 999, 1000, 1234, 99_949, 118_000_000, 2**30]
    assert [*map(_metric, counts)] == [humanize.metric(count, unit="T") for count in counts]


def test_olmo_core(built, tmp_path, monkeypatch):
    from concurrent.futures import ThreadPoolExecutor

    from olmo_core.data import TokenizerConfig

    # Its workers would each import torch again.
    monkeypatch.setattr("concurrent.futures.ProcessPoolExecutor", ThreadPoolExecutor)
    tokenizer = TokenizerConfig(vocab_size=FAR + 1, eos_token_id=EOS, pad_token_id=PAD)

    def read(origin, length=None):
        names = {"tokenizer": tokenizer, "work_dir": str(tmp_path / origin), "length": length}
        dataset = run_usage(built, f"olmo/olmo_{origin}", **names)["dataset"]
        dataset.prepare()
        return dataset, [dataset[n] for n in range(len(dataset))]

    expected, _ = windows_of_files(built, "olmo/olmo_docs", "docs", 16)
    assert [item["input_ids"].tolist() for item in read("docs", 16)[1]] == expected
    assert [item["input_ids"].tolist() for item in read("blocks")[1]] == built.ids("packed/blocks")

    # It packs the chats anew. Each must come whole, though every turn of it ends in EOS.
    def spelled(ids, labels):
        return "".join(
            f"{id}{'-' if label == -100 else '+'} " for id, label in zip(ids, labels, strict=True)
        )

    chats = [spelled(row["input_ids"], row["labels"]) for row in built.rows("mixture/chats")]
    for origin in ("chats", "packs", "padded"):
        found = []
        for item in read(origin, 256)[1]:
            ids = item["input_ids"].numpy()
            labels = np.where(item["label_mask"], ids, -100)
            rest = spelled(ids, labels).replace(f"{PAD}- ", "")
            while rest:
                found.append(next(own for own in chats if rest.startswith(own)))
                rest = rest.removeprefix(found[-1])
        assert sorted(found) == sorted(chats)


def test_automodel(built, readers):
    file = readers / "nemo_automodel/components/datasets/llm/nanogpt_dataset.py"
    spec = importlib.util.spec_from_file_location("nanogpt_dataset", file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    def read(key, flag, count, length, **options):
        words = shlex.split(usage(built, key), comments=True)
        dataset = module.NanogptDataset(words[words.index(flag) + 1], length, **options)
        return [[*s["input_ids"], s["labels"][-1]] for s in islice(dataset, count)]

    train, flag = "--dataset.file_pattern", "--validation_dataset.file_pattern"
    expected, _ = windows_of_files(built, "llmc/automodel", "led", 17)
    again = [*expected, expected[0]]  # it starts over after the last
    assert read("llmc/automodel", train, len(again), 16) == again
    if built.id_bytes == 2:  # it reads llm.c's own header too
        assert read("llmc/llmc_led", "--input_bin", len(again), 16) == again
    starts = [ids[:4] for ids in built.ids("mixture/led")]
    assert read("llmc/automodel", train, len(starts), 3, bos_token=EOS, align_to_bos=True) == starts
    held = built.ids("packed/blocks", "validation")
    assert read("llmc/aligned", flag, len(held) + 1, 32) == [*held, held[0]]


def test_litdata(built):
    def read(origin, **names):
        key = f"litdata/litdata_{origin}"
        blocks = [block.tolist() for block in run_usage(built, key, **names)["dataset"]]
        assert verify_key(built.graph(), key, InlinePool()).problems == []  # it left nothing there
        return blocks

    assert read("docs", length=16) == windows_of_files(built, "litdata/litdata_docs", "docs", 17)[0]
    assert read("blocks") == built.ids("packed/blocks")


def test_streaming(built, readers, tmp_path):
    bare_packages(readers, "streaming")
    from streaming.base import LocalDataset, MDSWriter

    def read(origin, split=None):
        config = YAML(typ="safe").load(usage(built, f"mds/mds_{origin}"))["train_loader"]["dataset"]
        [stream] = config["streams"].values()
        dataset = LocalDataset(stream["local"], split or stream["split"])
        return [dataset[n] for n in range(len(dataset))]

    for origin in ("docs", "blocks"):
        for split in ("train", "validation"):
            ids = [sample["tokens"].tolist() for sample in read(origin, split)]
            assert ids == built.ids(key_of(origin), split)

    for sample, row in zip(read("chats"), built.rows("mixture/chats"), strict=True):
        pairs = zip(row["input_ids"], row["labels"], strict=True)
        runs = [[id for id, _ in run] for _, run in groupby(pairs, lambda pair: pair[1] == -100)]
        assert [ids for turn in sample["turns"] for ids in turn.values()] == runs
        assert {(*turn,) for turn in sample["turns"]} == {("input_ids", "labels")}

    columns = {"tokens": "ndarray:int32"}
    with MDSWriter(out=str(tmp_path / "theirs"), columns=columns, size_limit=None) as writer:
        for sample in read("docs", "validation"):
            writer.write(sample)
    ours = built.path("mds/mds_docs") / "validation"
    for name in ("index.json", "shard.00000.mds"):
        assert (ours / name).read_bytes() == (tmp_path / "theirs" / name).read_bytes()


def test_streaming_with_rows_whose_length_takes_one_two_and_four_bytes(project, readers):
    bare_packages(readers, "streaming")
    from streaming.base import LocalDataset

    lengths = [255, 256, 65_535, 65_536]
    project.write_rows("a.jsonl", ["a" * (length - 1) for length in lengths])
    project.write_recipe(
        sources={"web": {"path": "a.jsonl"}},
        mixtures={"all": {"sources": ["web"], "shuffle": False}},
        exports={"out": {"from": "all", "format": "mds", "dtype": "uint16"}},
    )
    project.build()
    dataset = LocalDataset(str(project.path("mds/out")), "train")
    assert [dataset[n]["tokens"].tolist() for n in range(4)] == project.ids("mixture/all")
    assert verify_key(project.graph(), "mds/out", InlinePool()).problems == []


@pytest.fixture
def bridge(readers):
    inner = ("data", "data.datasets", "data.packing", "training", "training.tokenizers", "utils")
    bare_packages(readers, "megatron.bridge", *(f"megatron.bridge.{name}" for name in inner))
    for name in ("training.tokenizers.tokenizer", "utils.common_utils"):
        sys.modules.setdefault(f"megatron.bridge.{name}", MagicMock())
    from megatron.bridge.data.packing.parquet import GPTSFTPackedParquetDataset

    def batches(project, origin, split="train"):
        specs = run_usage(project, f"megatron_sft/megatron_sft_{origin}", length=256)["specs"]
        dataset = GPTSFTPackedParquetDataset(
            specs.packed_train_data_path if split == "train" else specs.packed_val_data_path,
            SimpleNamespace(eos_id=EOS),
            pad_seq_to_mult=specs.pad_seq_to_mult,
            max_seq_length=specs.packed_sequence_size,
            pad_to_max_length=True,
            prompt_template="{input} {output}",
            label_key="output",
            truncation_field="input",
        )
        for n in range(len(dataset)):
            batch = dataset.collate_fn([dataset[n]])
            yield {name: v[0].tolist() for name, v in batch.items() if hasattr(v, "tolist")}

    return batches


@pytest.mark.parametrize("origin", ["docs", "blocks", "packs", "padded"])
def test_megatron_bridge(built, bridge, origin):
    for split in ("train", "validation"):
        rows = built.rows(key_of(origin), split)
        for batch, row in zip(bridge(built, origin, split), rows, strict=True):
            ids, labels = row["input_ids"], row.get("labels", row["input_ids"])
            ends = [n + 1 for n, id in enumerate(ids) if id == EOS or n + 1 == len(ids)]
            ends = np.cumsum(row["seq_lengths"]).tolist() if "seq_lengths" in row else ends
            starts = batch.get("cu_seqlens_q_padded", batch["cu_seqlens_q"])
            trained = 0
            for number, (start, stop) in enumerate(pairwise([0, *ends])):
                stop -= ids[start:stop].count(PAD)
                own = slice(starts[number], starts[number] + stop - start - 1)
                assert np.diff(batch["cu_seqlens_q"])[number] == stop - start - 1
                assert batch["tokens"][own] == ids[start : stop - 1]
                assert batch["position_ids"][own] == [*range(stop - start - 1)]
                targets = np.where(batch["loss_mask"][own], batch["labels"][own], -100)
                assert targets.tolist() == labels[start + 1 : stop]
                trained += sum(batch["loss_mask"][own])
            assert sum(batch["loss_mask"]) == trained
            assert PAD not in batch["tokens"]
            assert origin != "padded" or not any(start % 8 for start in starts)

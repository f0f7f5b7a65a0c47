"""The printed lines fit the export at hand: its validation, its address and its stage."""

import shlex

import pytest
from ruamel.yaml import YAML

from tokassets.exports.usage import folded, usage_of
from tokassets_tests.kit import texts

MIXTURES = {
    "plain": {"sources": ["a"], "size": 3000, "begin_document": "eos", "end_document": None},
    "held": {"sources": ["a"], "size": 3000, "holdout": 500},
    "each": {
        "buckets": {name: {"weight": 1, "sources": [name]} for name in "ab"},
        "holdout": {"each_bucket": 500},
    },
    "later": {"sources": ["b"], "after": "held"},
}


@pytest.fixture
def lines(project):
    for seed, name in enumerate("ab"):
        project.write_rows(f"{name}.jsonl", texts(seed, 100))

    def of(format, mixture, address="/data/export"):
        project.write_recipe(
            sources={name: {"path": f"{name}.jsonl"} for name in "ab"},
            mixtures=MIXTURES,
            exports={"out": {"from": mixture, "format": format}},
        )
        return usage_of(project.build(f"{format}/out")[f"{format}/out"].manifest, address, None)

    return of


@pytest.mark.parametrize(
    ("mixture", "flags"),
    [
        ("plain", ["--eval-iters", "0"]),
        ("held", ["--full-validation"]),
        ("each", ["--multiple-validation-sets", "--full-validation"]),
    ],
)
def test_megatron_validates_on_what_there_is(lines, mixture, flags):
    assert shlex.split(lines("megatron", mixture)[0])[4:] == [*flags, "--eval-interval", "1000"]


def test_a_later_stage_says_how_to_follow_the_one_before(lines):
    assert "give --train-samples" in lines("megatron", "later")[-1]
    first, later = (
        YAML(typ="safe").load("\n".join(lines("nanotron", m))) for m in ("held", "later")
    )
    assert [one["data_stages"][0]["start_training_step"] for one in (first, later)] == [1, "STEP"]


def test_llmc_reads_more_than_one_batch_and_validates_only_on_a_holdout(lines):
    plain, held = (shlex.split(lines("llmc", mixture)[0]) for mixture in ("plain", "held"))
    assert plain[4:] == ["--overfit_single_batch", "0"]
    assert held[6:8] == ["--input_val_bin", "/data/export/out_val_??????.bin"]


@pytest.mark.parametrize(
    ("format", "scheme"),
    [("llmc", "s3"), ("axolotl", "s3"), ("megatron_sft", "gs"), ("olmo", "az"), ("mds", "sftp")],
)
def test_no_line_has_an_address_that_its_trainer_cannot_open(lines, format, scheme):
    first, *rest = lines(format, "held", f"{scheme}://bucket/export")
    assert f"cannot open {scheme}://" in first and "Copy" in first
    assert "://" not in "".join(rest) and f"./{format}-" in "".join(rest)


def test_on_s3_megatron_and_nanotron_get_what_they_cannot_read_there(lines):
    assert "--no-mmap-bin-files" in lines("megatron", "held", "s3://bucket/export")[1]
    assert "Give the export a `to`" in lines("megatron", "held", "az://bucket/export")[0]
    config = YAML(typ="safe").load("\n".join(lines("nanotron", "held", "s3://bucket/export")))
    dataset = config["data_stages"][0]["data"]["dataset"]
    assert (dataset["vocab_size"], dataset["token_size_in_bytes"]) == (260, 2)


def test_a_line_that_is_folded_for_a_page_means_the_same(lines):
    command, *comments = lines("megatron", "later", "/data/a --b")
    assert shlex.split(folded(command).replace("\\\n", "")) == shlex.split(command)
    short = [line for comment in comments for line in folded(comment).splitlines()]
    assert all(line.startswith("# ") and len(line) <= 80 for line in short)

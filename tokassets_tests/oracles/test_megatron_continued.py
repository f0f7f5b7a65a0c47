"""Megatron's real samples before a step, and the mixture that continues from it."""

import json
import random
import shutil
from collections import Counter
from itertools import pairwise

import pytest

from tokassets.base.errors import DataError
from tokassets.exports.formats.megatron import Megatron
from tokassets_tests.kit import Project, built_keys, read_megatron
from tokassets_tests.oracles.test_megatron_core import TOKENIZER, build, group  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

WORDS = 6000
SOURCES = {"web": {"path": "web.jsonl"}}


@pytest.fixture(scope="module")
def unique_template(tmp_path_factory):
    """Each word of the corpus is its own token, and occurs once."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    project, rng = Project(tmp_path_factory.mktemp("unique")), random.Random(0)
    words = [f"w{n}" for n in range(WORDS)]
    tokenizer = Tokenizer(models.WordLevel({w: n for n, w in enumerate([*words, "?"])}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(project.folder / "words.json"))
    cuts = [0, *sorted(rng.sample(range(1, WORDS), 70)), WORDS]
    project.write_rows("web.jsonl", [" ".join(words[a:b]) for a, b in pairwise(cuts)])
    write(project, {})
    project.build()
    return project.folder


@pytest.fixture
def unique(unique_template, tmp_path, monkeypatch):
    monkeypatch.setattr(TOKENIZER, "vocab_size", WORDS + 1)
    monkeypatch.setattr(TOKENIZER, "pad", WORDS)
    return Project.from_template(unique_template, tmp_path / "project")


def write(project, afters, passes=1, **top):
    bucket = {"weight": 1, "sources": "web"}
    mixtures = {"one": {"buckets": {"web": bucket}, "end_document": None}}
    for name, after in afters.items():
        own = {"buckets": {"web": bucket | {"max_passes": passes}}, "after": after, "seed": 3}
        mixtures[name] = mixtures["one"] | own
    exports = {name: {"from": name, "format": "megatron"} for name in mixtures}
    words = {"words": "./words.json"}
    project.write_recipe(
        tokenizers=words, sources=SOURCES, mixtures=mixtures, exports=exports, **top
    )


def train_on(project, name, cache, samples, length=32):
    data_args = json.loads((project.path(f"megatron/{name}") / "data_args.json").read_text())
    blend = data_args["train"] if len(data_args["train"]) > 2 else data_args["train"][1:]
    return build(blend, project.folder / cache, (samples, 0, 0), length=length)[0]


def inputs(dataset, count):
    return Counter(token for n in range(count) for token in dataset[n]["tokens"].tolist())


def left(project, name):
    return Counter(
        token for ids in read_megatron(project.path(f"megatron/{name}")) for token in ids
    )


@pytest.mark.parametrize("partitions", [1, 3])
def test_three_changes_read_the_pool_exactly_once(unique, group, monkeypatch, partitions):  # noqa: F811
    monkeypatch.setattr(Megatron, "file_tokens", (1, 1 << 30))
    read, afters, earlier = Counter(), {}, "one"
    write(unique, afters, partitions=partitions)
    unique.build()
    for name, length in (("two", 32), ("three", 16), ("four", 48)):
        dataset = train_on(unique, earlier, "cache", 40, length)
        assert type(dataset).__name__ == ("GPTDataset", "BlendedDataset")[partitions > 1]
        read += inputs(dataset, 7 * 4)
        unique.command("pin", f"megatron/{earlier}", "run")
        steps = {"samples": 28} if name == "three" else {"step": 7, "global_batch": 4}
        afters[name] = {"build": f"megatron/{earlier}@run", "cache": "cache"} | steps
        write(unique, afters, partitions=partitions)
        assert built_keys(unique.build()) == [
            f"{kind}/{name}" for kind in ("read", "mixture", "megatron")
        ]
        assert read + left(unique, name) == Counter(range(WORDS))
        earlier = name
    shutil.rmtree(unique.folder / "cache")
    unique.command("gc", "--older-than", 0, "--yes", "--exports")
    assert {asset["state"] for asset in unique.json("status")["assets"].values()} == {"fresh"}
    assert not built_keys(unique.build())
    [span] = unique.json("trace", "megatron/four", 0, "--raw")
    assert (
        span["raw"]["text"].split()[span["document_start"] :][: span["length"]]
        == span["text"].split()
    )


def test_a_cache_of_several_epochs_leaves_what_was_read_least(unique):
    dataset = train_on(unique, "one", "cache", 500)
    write(unique, {"two": {"build": "megatron/one", "samples": 300, "cache": "cache"}}, passes=3)
    unique.build()
    read = inputs(dataset, 300)
    assert max(read.values()) > 1
    assert read + left(unique, "two") == Counter(dict.fromkeys(range(WORDS), 3))
    by_samples = unique.json(
        "trace",
        "megatron/one",
        "--samples",
        6,
        "--global-batch",
        3,
        "--cache",
        unique.folder / "cache",
    )
    assert {span["sample"] for span in by_samples} == {6, 7, 8}


def test_a_cache_that_cannot_answer_is_refused(unique):
    after = {"build": "megatron/one", "step": 7, "global_batch": 4, "cache": "cache"}
    train_on(unique, "one", "cache", 40)
    write(unique, {"two": after | {"step": 99}})
    with pytest.raises(DataError, match=r"has 187 samples, which make 46 steps of 4.*no step 99"):
        unique.build()
    write(unique, {"two": after, "three": after | {"build": "megatron/two"}})
    with pytest.raises(
        DataError, match=r"no Megatron index of the train split of megatron/two@\w+, only of"
    ):
        unique.build()
    train_on(unique, "one", "cache", 40, length=16)
    write(unique, {"two": after | {"step": 8}})
    with pytest.raises(DataError, match="holds several runs"):
        unique.build()

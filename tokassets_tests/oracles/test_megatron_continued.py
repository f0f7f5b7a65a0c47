"""Megatron's real samples before a step, and the mixture that continues from it."""

import json
import random
import shutil
from collections import Counter
from itertools import pairwise

import pytest

from tokassets.base.errors import DataError
from tokassets.exports.formats.megatron import Megatron
from tokassets_tests.kit import EOS, Project, built_keys, read_megatron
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


def test_a_cache_that_holds_only_the_parts_of_a_blend_is_refused(unique, group, monkeypatch):  # noqa: F811
    monkeypatch.setattr(Megatron, "file_tokens", (1, 1 << 30))
    write(unique, {}, partitions=3)
    unique.build()
    assert "--data-cache-path" in unique.usage("megatron/one")
    folder = unique.path("megatron/one")
    build(json.loads((folder / "data_args.json").read_text())["train"], None, (40, 0, 0), length=32)
    for cache in (folder, next(folder.rglob("*description.txt"))):
        after = {"build": "megatron/one", "samples": 8, "cache": str(cache)}
        write(unique, {"two": after}, partitions=3)
        with pytest.raises(DataError, match=r"single files of a blend.*--data-cache-path"):
            unique.build()


def test_a_blend_of_two_exports_is_counted_and_reported(unique, group):  # noqa: F811
    halves = {
        "short": {"sources": "web", "end_document": None, "max_tokens": 90},
        "long": {"sources": "web", "end_document": None, "min_tokens": 91},
    }
    after = {"build": "megatron/short", "samples": 29, "cache": "cache"}

    def build_with(mixtures):
        exports = {name: {"from": name, "format": "megatron"} for name in mixtures}
        words = {"words": "./words.json"}
        unique.write_recipe(tokenizers=words, sources=SOURCES, mixtures=mixtures, exports=exports)
        unique.build()

    build_with(halves)
    blend = [
        word for name in halves for word in (1, unique.path(f"megatron/{name}") / "train_00000")
    ]
    read = inputs(build(blend, unique.folder / "cache", (40, 0, 0), length=32)[0], 29)
    build_with(halves | {"two": {"sources": "web", "after": after}})
    assert read + left(unique, "two") == Counter(range(WORDS))
    stages = unique.json("report", "megatron/two")["stages"]
    assert [stage["tokens"] for stage in stages] == [29 * 32, WORDS - 29 * 32]


def test_the_reports_totals_are_a_count_of_what_the_samples_gave(project, group):  # noqa: F811
    """Each row is one letter again and again, so that a token tells its row's fields."""
    rng, letters = random.Random(0), {"web": "abcdef", "code": "uvwxyz"}
    for source, own in letters.items():
        rows = [{"text": c * n, "letter": c, "url": f"u{c}{n}"} for c in own for n in range(20, 60)]
        project.write_rows(f"{source}.jsonl", rng.sample(rows, len(rows)))
    (project.folder / "gone.txt").write_text("none\n")
    recipe = {"sources": {name: {"path": f"{name}.jsonl"} for name in letters}}
    recipe |= {"mixtures": {}, "exports": {}}
    counted, settings, samples = Counter(), {"drop": {"url": {"file": "gone.txt"}}}, {}
    for name, steps in (("one", 30), ("two", 21), ("three", 9)):
        buckets = {s: {"weight": rng.randint(1, 3), "sources": s, "max_passes": 2} for s in letters}
        recipe["mixtures"][name] = {"buckets": buckets, "size": 7000} | settings
        recipe["exports"][name] = {"from": name, "format": "megatron"}
        project.write_recipe(**recipe)
        project.build()
        samples[name] = train_on(project, name, f"cache-{name}", 4 * steps)
        counted += inputs(samples[name], 4 * steps)
        how_far = {"step": steps, "global_batch": 4, "cache": f"cache-{name}"}
        settings = {"after": {"build": f"megatron/{name}"} | how_far}

    (project.folder / "gone.txt").write_text("".join(f"ua{n}\n" for n in range(20, 60)))
    last = ["--step", 9, "--global-batch", 4, "--cache", project.folder / "cache-three"]
    report = project.json("report", "megatron/three", "--by", "letter", *last)
    assert report["tokens"] == counted.total() == 60 * 4 * 32
    ends = {c: tokens - counted[ord(c)] for c, tokens in report["by"]["letter"].items()}
    assert min(ends.values()) > 0 and sum(ends.values()) == counted[EOS]
    for source, own in letters.items():
        assert report["by"]["source"][source] == sum(report["by"]["letter"][c] for c in own)
    with_a = {n // 4 for n in range(120) if ord("a") in samples["one"][n]["tokens"].tolist()}
    # A step may also hold only the end marker of such a row.
    assert with_a <= set(report["takedowns"][0]["at"]) and len(with_a) < 30
    assert len(report["takedowns"][0]["at"]) <= len(with_a) + 1

"""The example recipes build, scaled down, on local stand-ins with the data sets' fields."""

import random
from collections import Counter
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tokassets.recipe.graph import Graph
from tokassets_tests.kit import EOS, chat, read_megatron, texts, warnings_of
from tokassets_tests.mixtures.pools import apportion

EXAMPLES = Path(__file__).parent.parent / "examples"


def with_stand_ins(project, name, rows):
    """The example's sections, with each source read from local `rows`."""
    sections = YAML(typ="safe").load((EXAMPLES / name).read_text())
    del sections["tokenizers"]
    for source, settings in sections["sources"].items():
        for key in ("hub", "config", "files", "limit"):
            settings.pop(key, None)
        settings["path"] = project.write_rows(f"{source}.jsonl", rows[source]).name
    return sections | {"partitions": 2}


def test_continued_pretraining_has_the_stated_sizes():
    small, large = Graph(EXAMPLES / "continued_pretraining.yaml").recipe.mixtures.values()
    assert (small.size, large.size, small.seed) == (10**9, 5 * 10**9, 42)
    assert small.model_dump(exclude={"size"}) == large.model_dump(exclude={"size"})
    assert sum(apportion(small, small.holdout).values()) == 2048 * 8192


@pytest.mark.slow
def test_continued_pretraining_builds(project):
    rows = {name: texts(n, 500, 5, 40) for n, name in enumerate(["fineweb", "fineweb_edu", "cci3"])}
    options = {"opa": "w", "opb": "x", "opc": "y", "opd": "z", "cop": 2, "exp": None}
    rows |= {
        "starcoder": [{"content": text} for text in texts(3, 400, 5, 40)],
        "openwebmath": texts(4, 300, 5, 40),
        "sciq": [
            {"support": "", "question": text, "correct_answer": "a"} for text in texts(5, 20, 5, 40)
        ],
        "medmcqa": [{"question": text} | options for text in texts(6, 20, 5, 40)],
        "openorca": [{"question": text, "response": "r"} for text in texts(7, 90, 5, 40)],
    }
    sections = with_stand_ins(project, "continued_pretraining.yaml", rows)
    for mixture, size in zip(sections["mixtures"].values(), (6400, 32_000), strict=True):
        mixture |= {"size": size, "holdout": 6400, "align": 64}
    for packing in sections["packings"].values():
        packing["seq_len"] = 64
    project.write_recipe(**sections)
    outcomes = project.build()
    assert warnings_of(outcomes) == []
    for name, scale in (("1b", 1), ("5b", 5)):
        manifest = outcomes[f"packed/blocks_{name}"].manifest
        blocks = manifest.details.splits["train"].bucket_blocks
        assert list(blocks.values()) == [scale * n for n in (25, 20, 25, 15, 10, 3, 2)]
        assert not manifest.ledger.dropped
    small, large = project.path("megatron/cpt_1b"), project.path("megatron/cpt_5b")
    assert read_megatron(small, "validation") == read_megatron(large, "validation")
    trained = {tuple(ids) for ids in read_megatron(large)}
    assert not trained & {tuple(ids) for ids in read_megatron(large, "validation")}
    assert sum(tuple(ids) not in trained for ids in read_megatron(small)) <= 7
    assert any(ids[-11:] == (*b"Answer: y\n", EOS) for ids in trained)


def test_sft_builds(project):
    assert Graph(EXAMPLES / "sft_1m.yaml").recipe.mixtures["sft"].size == 10**6
    subsets = ["longalign", "smol-magpie-ultra", "apigen-80k"]
    rows = [
        chat(subsets[n % 3], reply) | {"source": subsets[n % 3]}
        for n, reply in enumerate(texts(1, 240, 5, 240))
    ]
    sections = with_stand_ins(project, "sft_1m.yaml", {"smoltalk": rows})
    sections["mixtures"]["sft"] |= {"size": 100, "holdout": 10, "max_tokens": 256}
    sections["packings"]["blocks"]["seq_len"] = 256
    project.write_recipe(**sections)
    outcomes = project.build()
    assert warnings_of(outcomes) == []
    chats = Counter(bytes(id_ for id_ in ids if id_ < 256) for ids in project.ids("mixture/sft"))
    assert list(chats.values()) == [1] * 100
    assert not any(b"longalign" in text for text in chats)
    assert sum(len(row["seq_lengths"]) for row in project.rows("packed/blocks", epoch=1)) == 100
    assert not outcomes["packed/blocks"].manifest.ledger.dropped
    assert any(project.path("huggingface/blocks").glob("data/train_epoch_2*.parquet"))


@pytest.mark.slow
def test_topics_and_quality_builds(project):
    sections = YAML(typ="safe").load((EXAMPLES / "topics_and_quality.yaml").read_text())
    del sections["tokenizers"]
    rng = random.Random(0)
    rows = [
        {"text": f"{n:09}", "topic": f"t{rng.randrange(24)}", "quality": n / 6000}
        | {"url": f"https://www.site{n % 50}.example/{n}"}
        for n in range(6000)
    ]
    project.write_rows("data/web/a.jsonl", rows)
    (project.folder / "takedowns.txt").write_text("site7.example\n")
    sections["mixtures"]["pretraining"]["holdout"] = {"each_bucket": 30}
    sections["mixtures"]["flatter_topics"] |= {"size": 20_000, "simulate": 60_000}
    project.write_recipe(**sections | {"partitions": 2})
    outcomes = project.answer(*["accept: [missed_target]"] * 2)  # 192 buckets of a few documents
    assert warnings_of(outcomes) == []
    assert len(outcomes["mixture/pretraining"].manifest.details.splits["train"].buckets) == 192

    def numbers(export, split="train"):
        documents = read_megatron(project.path(f"megatron/{export}"), split)
        return Counter(int(bytes(ids[:-1])) for ids in documents)

    seen, bands = numbers("pretraining"), sections["mixtures"]["pretraining"]["buckets"]
    held = {n for band in bands for n in numbers("pretraining", f"validation_{band}")}
    assert held == {n for band in bands for n in numbers("flatter_topics", f"validation_{band}")}
    assert len(held) == 24
    for low, high, passes in ((5700, 6000, 7), (5400, 5700, 5), (3600, 4200, 1), (0, 2400, 0)):
        allowed = (n for n in range(low, high) if n % 50 != 7 and n not in held)
        assert {seen[n] for n in allowed} == {passes}
    trained = {*seen, *numbers("flatter_topics")}
    assert not trained & held and not any(n % 50 == 7 for n in trained)


@pytest.mark.slow
def test_the_sweep_example_plans_its_candidates(project):
    names = ("english", "code", "chinese", "math")
    rows = {name: texts(n, 300, 5, 40) for n, name in enumerate(names)}
    sections = with_stand_ins(project, "choose_weights.yaml", rows)
    sections["tokenizers"] = {"bytes": str(EXAMPLES / "bytes")}
    sections["mixtures"]["general"] |= {"size": 8000, "holdout": {"each_bucket": 200}}
    sections["sweeps"]["mix"]["size"] = 4000
    project.write_recipe(**sections)
    outcomes = project.build("candidates/mix", "packed/natural_blocks")
    assert warnings_of(outcomes) == []
    assert len({one.data for one in outcomes["candidates/mix"].manifest.details.candidates}) == 20

"""The guides to buckets, a run and a corpus: their recipes and commands, scaled down."""

import json
import re
import shlex
import shutil
import subprocess
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
from ruamel.yaml import YAML

import tokassets
from tokassets_tests.copies.pages import edited, page
from tokassets_tests.kit import EOS, built_keys, read_megatron, texts
from tokassets_tests.oracles.test_megatron_core import (
    build,
    group,  # noqa: F401
)
from tokassets_tests.sweeps.domains import write_domains
from tokassets_tests.test_docs import ROOT, blocks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def scaled(text, numbers):
    for old, new in numbers.items():
        text = re.sub(rf"\b{old}\b", str(new), text)
    return text


def recipe(name, number, numbers):
    sections = YAML(typ="safe").load(scaled(blocks(ROOT / "docs" / name, "yaml")[number], numbers))
    sections.pop("tokenizers", None)
    return sections


def documents(project, export, split="train"):
    return Counter(
        map(tuple, read_megatron(tokassets.path(project.recipe, f"megatron/{export}"), split))
    )


def test_quality_and_language(project):
    rows = [
        {"text": text, "score": n % 50 / 10, "lang": ("en", "en", "fr")[n % 3]}
        | {"url": f"http://s{n % 7}.example/"}
        for n, text in enumerate(texts(1, 600, 5, 40))
    ]
    project.write_rows("data/web/a.jsonl", rows)
    (project.folder / "takedown.txt").write_text("s1.example\n")
    project.write_recipe(**recipe("buckets.md", 0, {"20K": 100}))
    buckets = project.build()["mixture/general"].manifest.details.splits["train"].buckets
    assert list(buckets) == ["best", "good", "world/en", "world/fr"]
    (project.folder / "takedown.txt").write_text("s1.example\ns2.example\n")
    outcomes = project.build()
    assert built_keys(outcomes) == ["mixture/general", "megatron/train"]
    by_text = {row["text"].encode(): row for row in rows}
    hosts = {by_text[bytes(ids[:-1])]["url"][7:9] for ids in documents(project, "train")}
    assert hosts == {"s0", "s3", "s4", "s5", "s6"}


class Reader:
    """Does what a page says, a block at a time. Its YAML adds to one recipe."""

    def __init__(self, project, name, numbers):
        self.project, self.numbers, self.recipe = project, numbers, {}
        text = (ROOT / "docs" / name).read_text("utf-8")
        self.blocks = re.findall(r"^```(\w*)\n(.*?)^```", text, re.M | re.S)
        self.blocks = [(language, block) for language, block in self.blocks if language]

    def follow(self, count, **names):
        """Run the next blocks. Return what the commands printed, or what the Python defined."""
        printed = ""
        for language, block in (self.blocks.pop(0) for _ in range(count)):
            block = scaled(block, self.numbers).replace("openai-community/gpt2", "./bytes")
            if language == "python":
                exec(block, names)
                return names
            if language == "sh":
                printed += self._run(block)
                continue
            for section, entries in YAML(typ="safe").load(block).items():
                known = self.recipe.get(section, {})
                self.recipe[section] = known | entries if isinstance(entries, dict) else entries
            self.project.write_recipe(**self.recipe)
        return printed

    def _run(self, lines):
        """Run commands of tokassets in this process, and all else in a shell."""
        printed = ""
        for line in lines.replace("\\\n", "").splitlines():
            line = re.sub(r"\$\((tokassets .*?)\)", lambda inner: self._run(inner[1]).strip(), line)
            words = shlex.split(line)
            if words[0] == "tokassets":
                printed += self.project.command(*words[1:])
            elif words[0] == "python":
                self.launched = dict(pairwise(words))
            else:
                subprocess.run(line, shell=True, check=True)
        return printed


def launched_data(reader, steps):
    """Return the inputs of each step of the last launch, by Megatron's own data sets."""
    data_args = json.loads(Path(reader.launched["--per-split-data-args-path"]).read_text())
    cache, length = (
        Path(reader.launched["--data-cache-path"]).absolute(),
        int(reader.launched["--seq-length"]),
    )
    dataset = build(data_args["train"][1:], cache, (4 * steps, 0, 0), length=length)[0]
    samples = [bytes(t % 256 for t in dataset[n]["tokens"].tolist()) for n in range(4 * steps)]
    return [b"".join(samples[n : n + 4]) for n in range(0, 4 * steps, 4)]


def test_the_life_of_a_run(project, group, monkeypatch):  # noqa: F811
    monkeypatch.chdir(project.folder)
    pages = texts(1, 1600, 10, 60)
    pages[::20] = [f"{n} " + "buy now " * 12 for n in range(80)]
    rows = [{"text": t, "score": n, "url": f"u{n}", "lang": "en"} for n, t in enumerate(pages)]
    project.write_rows("data/web/a.jsonl", rows[:1400])
    project.write_rows("new-crawl.jsonl", rows[1400:])
    project.write_rows("data/code/a.jsonl", texts(2, 400, 10, 60))
    (project.folder / "takedown.txt").write_text("u1\n")
    numbers = {"42B": 16000, "20B": 9000, "8.4B": 6000, "10M": 900, "4096": 32, "256": 4}
    reader = Reader(project, "stages.md", numbers)

    reader.follow(3)
    steps, first = launched_data(reader, 100), reader.launched["--per-split-data-args-path"]
    assert first.startswith(reader.follow(1).strip())
    spike = next(n for n in range(20, 100) if b"buy now buy now" in steps[n])
    numbers |= {"21007": spike, "21000": spike - 2}
    assert re.search(r" 0\.9\d +0\.00 +1 +'.*buy", reader.follow(1))
    reader.follow(2)
    launched_data(reader, 60)

    assert "web/new-crawl.jsonl is new" in reader.follow(2)
    held = documents(project, "general@7b", "validation")
    requested = [row for row in rows if (*row["text"].encode(), EOS) in held][:2] + rows[1500:1510]
    early = next(row for row in rows if row["text"].encode() in steps[3])
    (project.folder / "requests.txt").write_text(
        "".join(f"{r['url']}\n" for r in [*requested, early])
    )
    reader.follow(1)
    rescue, anneal = (documents(project, f"{name}@7b") for name in ("rescue", "anneal"))
    assert not any(b"buy now" in bytes(ids[:-1]) for ids in rescue + anneal)
    banned = Counter((*row["text"].encode(), EOS) for row in [*requested, early])
    spam = Counter(ids for ids in held if b"buy now" in bytes(ids[:-1]))
    assert documents(project, "anneal@7b", "validation") == held - banned - spam != held - spam
    assert not anneal & (held + banned) and not rescue & held

    assert early["url"] in reader.follow(1)
    report = project.json("report", "megatron/anneal@7b")
    later = [sum(len(ids) * n for ids, n in own.items()) for own in (rescue, anneal)]
    assert [stage["tokens"] for stage in report["stages"]] == [(spike - 2) * 4 * 32, *later]
    assert 3 in report["takedowns"][0]["at"]
    assert "validation changed" in (project.folder / "report.html").read_text()
    reader.follow(1)
    assert not reader.blocks and documents(project, "anneal") == anneal


def test_from_a_new_corpus_to_a_cleaned_mixture(project, monkeypatch):
    import dagster as dg

    monkeypatch.chdir(project.folder)
    pages = [*map(page, range(40)), edited(page(39), 2), page(38), page(5), "buy now " * 99]
    project.write_rows("data/web/a.jsonl", [{"id": n, "text": t} for n, t in enumerate(pages)])
    reader = Reader(project, "corpus.md", {})
    assert "buy now" in reader.follow(3)
    defined = reader.follow(1, classify=lambda given: [pages.index(text) / 4 for text in given])
    with dg.DagsterInstance.ephemeral() as instance:
        assert dg.materialize([defined["scores"]], instance=instance).success
    assert "edu.score: 10.75" in reader.follow(2)
    assert "like web/a.jsonl, row 40" in reader.follow(2) and not reader.blocks
    trained = Counter(
        bytes(ids[:-1]).decode() for ids in read_megatron(project.path("megatron/train"))
    )
    assert trained == Counter([*pages[4:39], pages[38], pages[40], pages[40]])


@pytest.mark.slow
def test_choose_the_weights(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    write_domains(project, (600, 100))
    sizes = {"10B": "8000", "100M": "4000", "1M": "400", "1024": "32", "256": "16", "768": "32"}
    reader = Reader(project, "sweeps.md", sizes | {"layers: 4": "layers: 1", "3e-3": "1e-2"})
    assert "Rank correlation" in reader.follow(2)
    for name in ("ratios.csv", "metrics.csv"):
        shutil.copy(project.path("sweep/mix") / name, name)
    trained_here = (project.path("sweep/mix") / "weights.csv").read_text()
    assert reader.follow(2).split()[-1] == str(project.path("megatron/runs/3"))
    project.build()
    assert (project.path("sweep/mix") / "weights.csv").read_text() == trained_here
    assert reader.follow(1)["weights"]["code"] <= 0.4
    reader.follow(1)
    project.build()
    assert {chr(ids[0]).isdigit() for ids in project.ids("mixture/no_code")} == {False}

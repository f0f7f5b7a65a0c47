"""Runs tokassets and its peers side by side on a folder of JSONL files, and prints ratios.

    python -m venv PEER && PEER/bin/pip install gigatoken==0.10.0 datatrove==0.10.1 orjson
    python benchmarks/speed.py CORPUS WORK [SECTION ...] --peer-python PEER/bin/python

Rows of CORPUS have a `text` field. WORK takes about 60 times the corpus's size. Every time is the
wall time of a whole command, start-up included.
"""

import argparse
import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import corpora
import psutil
import pyarrow.ipc
import xxhash

import tokassets
from tokassets.compute.pool import usable_cores

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILIES = {
    "Byte-level BPE": GPT2,
    "Byte-level BPE, digits apart": SMOL,
    "SentencePiece BPE": None,
    "Unigram": "google-t5/t5-small",
    "WordPiece": "google-bert/bert-base-uncased",
}
WEIGHTS = (25, 20, 25, 15, 10, 3, 2)
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "DAGSTER_DISABLE_TELEMETRY": "1"}
os.environ["TOKASSETS_CACHE"] = "off"  # so that an empty store freezes and probes its tokenizer


@dataclass
class Timing:
    seconds: float
    largest_mb: float  # the peak resident size of any one process
    total_mb: float  # the peak of their sum
    output: str
    cpu_seconds: float  # of all its processes


def measure(*command, cwd=None, python=sys.executable):
    os.sync()  # so that one run does not pay for the last one's writes
    largest = total = 0
    ended = threading.Event()

    def watch(root):
        nonlocal largest, total
        while not ended.wait(0.2):
            with suppress(psutil.Error):
                sizes = [p.memory_info().rss for p in [root, *root.children(recursive=True)]]
                largest, total = max(largest, *sizes), max(total, sum(sizes))

    with tempfile.TemporaryFile("w+") as log:
        started, before = time.perf_counter(), os.times()
        process = psutil.Popen(
            [python, *map(str, command)],
            cwd=cwd,
            env=os.environ | QUIET,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )
        threading.Thread(target=watch, args=(process,), daemon=True).start()
        output, _ = process.communicate()
        seconds = time.perf_counter() - started
        ended.set()
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{command} failed:\n{log.read()[-3000:]}")
    now = os.times()
    cpu = now.children_user + now.children_system - before.children_user - before.children_system
    return Timing(seconds, largest / 1e6, total / 1e6, output, cpu)


def warm(data):
    """Every run finds its input in the page cache."""
    for file in filter(Path.is_file, data.iterdir()):
        with file.open("rb") as content:
            while content.read(1 << 24):
                pass


def digest(ids):
    return xxhash.xxh3_128_digest(ids.astype("<i8").tobytes())


class Bench:
    def __init__(self, corpus, work, peer_python=sys.executable):
        self.peer_python = peer_python
        self.corpus, self.work, self.project = corpus, work, work / "project"
        self.peer_output = work / "peer"

    def shaped(self, make):
        return make(self.corpus, self.work)

    def write_recipe(self, tokenizer, **sections):
        recipe = {"partitions": 4, "tokenizers": {"main": tokenizer}} | sections
        (self.project / "tokassets.yaml").write_text(json.dumps(recipe))

    def build(self, *keys):
        return measure("-m", "tokassets", "build", "--json", *keys, cwd=self.project)

    def start(self, tokenizer, frozen=True, **sections):
        """A new project, with nothing in its store but, if `frozen`, the tokenizer."""
        shutil.rmtree(self.project, ignore_errors=True)
        self.project.mkdir(parents=True)
        self.write_recipe(tokenizer, **sections)
        if frozen:
            self.build("tokenizer/main")

    def sections(self, data, marker, **source):
        path = data / "*.jsonl" if data == self.corpus else data
        return {
            "sources": {"web": {"path": str(path)} | source},
            "mixtures": {"all": {"sources": ["web"], "end_document": marker}},
            "exports": {"train": {"from": "all", "format": "megatron"}},
        }

    def ours(self, data, tokenizer=GPT2, frozen=True, partitions=4, **source):
        """To shuffled Megatron files."""
        marker = "sep" if "bert" in tokenizer else "eos"
        self.start(
            tokenizer, frozen, partitions=partitions, **self.sections(data, marker, **source)
        )
        warm(data)
        timing = self.build()
        if json.loads(timing.output)["pieces_reused"]:
            raise RuntimeError("a piece was reused, so the time is not that of the whole corpus")
        return timing

    def chats(self):
        """To shards with masks. A few excerpts of code spell a control token."""
        sources = {"chats": {"path": str(self.shaped(corpora.chats)), "chat": "messages"}}
        tokenizer = {"path": SMOL, "special_tokens_in_text": "parse"}
        self.start(tokenizer, sources=sources, mixtures={"all": {"sources": ["chats"]}})
        return self.build("tokens/main/chats")

    def frozen_file(self):
        return next(self.project.glob("store/tokenizers/*/tokenizer.json"))

    def peer(self, name, data, tokenizer=""):
        shutil.rmtree(self.peer_output, ignore_errors=True)
        self.peer_output.mkdir()
        warm(data)
        script = Path(__file__).with_name("peers.py")
        python = self.peer_python if name in ("megatron_fast", "datatrove") else sys.executable
        return measure(
            script, name, data, self.peer_output, tokenizer, usable_cores(), python=python
        )

    def compare_with_datasets_map(self, markers):
        """Each of our documents, less its end `markers`, against what the peer just wrote."""
        theirs = Counter()
        for file in self.peer_output.rglob("cache-*.arrow"):
            for batch in pyarrow.ipc.open_stream(file):
                theirs.update(digest(row.values.to_numpy()) for row in batch["input_ids"])
        dataset = tokassets.open_dataset(self.project, "mixture/all")
        ours = Counter(digest(row["input_ids"][: -markers or None]) for row in dataset)
        print(f"\nOf {len(dataset):,} documents, {(ours & theirs).total():,} have the peer's ids.")


def table(title, *header):
    print(f"\n## {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)


def row(label, timing, *ratios):
    cells = [label, f"{timing.seconds:.1f}", f"{timing.largest_mb:,.0f}", *ratios]
    print(f"| {' | '.join(f'{c:.2f}' if isinstance(c, float) else c for c in cells)} |", flush=True)


def median(run, times=3):
    return sorted((run() for _ in range(times)), key=lambda timing: timing.seconds)[times // 2]


def peers(bench):
    table("The corpus, GPT-2", "Run", "s", "Largest process, MB", "Time / ours")
    cold, warm = bench.ours(bench.corpus, frozen=False), median(lambda: bench.ours(bench.corpus))
    row("tokassets, tokenizer frozen", warm, 1.0)
    row("tokassets, empty store", cold, cold.seconds / warm.seconds)
    for name, tokenizer in (("datatrove", bench.frozen_file()), ("datasets_map", GPT2)):
        timing = bench.peer(name, bench.corpus, tokenizer)
        row(name, timing, timing.seconds / warm.seconds)
    bench.compare_with_datasets_map(markers=1)


def scale(bench):
    header = ["Largest process, MB", "All processes, MB", "Time / 40 files"]
    table("Ten times the corpus", "Run", "s", *header)
    small, data = median(lambda: bench.ours(bench.corpus)), bench.shaped(corpora.tenfold)
    base = median(lambda: bench.ours(data))

    def compared(label, timing):
        row(label, timing, f"{timing.total_mb:,.0f}", timing.seconds / base.seconds)

    compared("tokassets, the corpus once", small)
    compared("tokassets, 40 files", base)
    for make in (
        corpora.one_file,
        corpora.small_files,
        corpora.gzipped,
        corpora.zstd,
        corpora.parquet,
    ):
        compared(make.__name__, bench.ours(bench.shaped(make)))


def in_turns(*runs, times=3):
    """The median of each, so that a machine whose speed drifts slows them alike."""
    rounds = [[run() for run in runs] for _ in range(times)]
    return [sorted(own, key=lambda t: t.seconds)[times // 2] for own in zip(*rounds, strict=True)]


def megatron(bench):
    table("Ten times the corpus, GPT-2", "Run", "s", "Largest process, MB", "Time / Megatron's")
    data = bench.shaped(corpora.four_files)

    def second_mixture():
        recipe = json.loads((bench.project / "tokassets.yaml").read_text())
        recipe["mixtures"]["all"]["seed"] = 1
        bench.write_recipe(GPT2, **recipe)
        return bench.build()

    ours, again, theirs = in_turns(
        partial(bench.ours, data),
        second_mixture,
        lambda: bench.peer("megatron_fast", data, bench.frozen_file()),
    )
    timings = {"Megatron's fast method": theirs, "tokassets": ours, "A second mixture": again}
    for label, timing in timings.items():
        row(label, timing, timing.seconds / theirs.seconds)


def short(bench):
    table("Documents of 200 characters", "Run", "s", "Largest process, MB", "Time / the loop's")
    data = bench.shaped(corpora.short_documents)
    ours, bare = in_turns(
        partial(bench.ours, data), lambda: bench.peer("bare", data, bench.frozen_file())
    )
    for label, timing in {"Bare loop": bare, "tokassets": ours}.items():
        row(label, timing, timing.seconds / bare.seconds)


def digits(bench):
    table("The corpus, SmolLM2", "Run", "s", "Largest process, MB", "Ratio")

    def run(loader):
        bench.start({"path": SMOL, "loader": loader}, **bench.sections(bench.corpus, "eos"))
        return bench.build()

    without, with_step = in_turns(partial(run, "auto"), partial(run, "file"))
    for label, timing in {"No `Digits` step": without, "With one": with_step}.items():
        row(label, timing, timing.seconds / without.seconds)


def pages(bench):
    table("50,000 pages", "Run", "s", "Largest process, MB", "Ratio")
    jsonl, files = in_turns(
        partial(bench.ours, bench.shaped(corpora.pages_as_jsonl)),
        partial(bench.ours, bench.shaped(corpora.pages_as_files), format="files"),
    )
    for label, timing in {"As one JSONL file": jsonl, "As 50,000 files": files}.items():
        row(label, timing, timing.seconds / jsonl.seconds)


def families(bench):
    table(
        "An eighth of the corpus",
        "Family",
        "s",
        "Largest process, MB",
        "Engine",
        "datatrove / ours",
    )
    data = bench.shaped(corpora.eighth)
    for family, tokenizer in FAMILIES.items():
        ours = bench.ours(data, tokenizer or str(bench.shaped(corpora.sentencepiece_bpe)))
        ref = next(bench.project.glob("store/refs/*/tokenizer/main/*.json"))
        engine = json.loads(ref.read_text())["facts"]["engine"]
        theirs = bench.peer("datatrove", data, bench.frozen_file())
        row(
            f"{family} ({tokenizer or 'trained here'})", ours, engine, theirs.seconds / ours.seconds
        )


def chats(bench):
    table("100,000 chats, SmolLM2", "Run", "s", "Largest process, MB", "Time / ours")
    data = bench.shaped(corpora.chats)
    ours, theirs = bench.chats(), bench.peer("datasets_map", data, SMOL)
    row("tokassets, with masks", ours, 1.0)
    row("datasets_map", theirs, theirs.seconds / ours.seconds)
    bench.build()
    bench.compare_with_datasets_map(markers=0)


def remix(bench):
    """A changed weight in a 1B-token mixture, and then a build with nothing to do."""
    files = corpora.files_of(bench.shaped(corpora.tenfold))[:: corpora.COPIES // 2][: len(WEIGHTS)]

    def sections(weights):
        buckets = {
            f"b{n}": {"weight": weight, "sources": [f"s{n}"], "max_passes": 100}
            for n, weight in enumerate(weights)
        }
        return {
            "sources": {f"s{n}": {"path": str(file)} for n, file in enumerate(files)},
            "mixtures": {"mix": {"buckets": buckets, "size": "1B", "align": 8192}},
            "packings": {"blocks": {"from": "mix", "seq_len": 8192, "method": "stratified"}},
            "exports": {"train": {"from": "blocks", "format": "megatron"}},
        }

    bench.start(GPT2, **sections(WEIGHTS))
    bench.build("mixture/mix")
    bench.write_recipe(GPT2, **sections((24, 21, *WEIGHTS[2:])))
    timing = bench.build()
    assets = json.loads(timing.output)["assets"]
    tokens, dropped = assets["megatron/train"]["tokens"], assets["packed/blocks"]["dropped"]
    table("A new weight", "Run", "s", "Largest process, MB", "Notes")
    row(
        f"{tokens:,} tokens",
        timing,
        f"{tokens / timing.seconds / 1e6:.0f}M tokens/s; {timing.total_mb:,.0f} MB in all; "
        f"packing dropped {dropped or 'nothing'}",
    )
    trace = median(
        lambda: measure("-m", "tokassets", "trace", "megatron/train", 99_999, cwd=bench.project)
    )
    row("`trace` of one block", trace, "")
    empty, idle = median(lambda: bench.peer("empty_dagster", bench.project)), median(bench.build)
    row("an empty Dagster run", empty, "")
    row(
        "a build with nothing to do",
        idle,
        f"{idle.seconds / empty.seconds:.2f} times the empty run",
    )


SECTIONS = {
    section.__name__: section
    for section in (megatron, short, digits, peers, scale, pages, families, chats, remix)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("corpus", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("sections", nargs="*", help=f"by default all of: {', '.join(SECTIONS)}")
    parser.add_argument("--peer-python", default=sys.executable)
    arguments = parser.parse_args()
    bench = Bench(arguments.corpus.resolve(), arguments.work.resolve(), arguments.peer_python)
    compileall.compile_dir(Path(tokassets.__file__).parent, quiet=1)  # as an install would
    for name in arguments.sections or SECTIONS:
        SECTIONS[name](bench)

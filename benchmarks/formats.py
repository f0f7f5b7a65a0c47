"""How fast each format of bare ids is written, beside the Megatron export of the same mixture.

    python benchmarks/formats.py FOLDER_OF_JSONL

The files are tokenized once, and a mixture repeats them. The formats then take turns for some
rounds, so that a busy machine slows them alike, and each figure is the median of its rounds. The
time is that of the whole export, checksums and syncing included, with the workers already started.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from tokassets.recipe.graph import Graph
from tokassets.recipe.runner import Runner

EXPORTS = {
    "megatron": {"format": "megatron"},
    "nanotron": {"format": "nanotron"},
    "olmo": {"format": "olmo"},
    "llmc": {"format": "llmc"},
    "litdata": {"format": "litdata"},
    "mds_uint16": {"format": "mds", "dtype": "uint16"},
    "mds": {"format": "mds"},
}


def cpu_seconds():
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in (own, *own.children(recursive=True)))


def recipe_for(options):
    """Each round has exports of its own, since a runner builds an asset once."""
    bucket = {"sources": ["text"], "passes": options.passes}
    return {
        "tokenizers": {"base": options.tokenizer},
        "sources": {"text": {"path": str(options.corpus.resolve() / "*.jsonl")}},
        "mixtures": {"all": {"buckets": {"text": bucket}}},
        "exports": {
            f"{name}_{number}": {"from": "all"} | settings
            for number in range(options.rounds + 1)
            for name, settings in EXPORTS.items()
        },
    }


def timed(runner, key, tokens):
    """Seconds, CPU seconds and bytes. The files are removed, so the disk holds one export."""
    wall, cpu = time.perf_counter(), cpu_seconds()
    runner.build(key)
    wall, cpu = time.perf_counter() - wall, cpu_seconds() - cpu
    manifest = runner.outcomes[key].manifest
    assert manifest.ledger.written.tokens == tokens
    shutil.rmtree(runner.graph.stage(key).location(manifest.folder))
    return wall, cpu, sum(record.bytes for record in manifest.files.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--passes", type=int, default=3, help="of the mixture over the files")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    runs = {name: [] for name in EXPORTS}
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "tokassets.yaml").write_text(json.dumps(recipe_for(options)))
        graph = Graph(Path(scratch))
        with Runner(graph, graph.open_pool(options.workers)) as runner:
            for key in graph.with_upstream(["mixture/all"]):
                runner.build(key)
            size = runner.outcomes["mixture/all"].manifest.split_sizes()["train"]
            timed(runner, f"megatron/megatron_{options.rounds}", size.tokens)  # warms the caches
            for number in range(options.rounds):
                for name, settings in EXPORTS.items():
                    key = f"{settings['format']}/{name}_{number}"
                    runs[name].append(timed(runner, key, size.tokens))
    medians = {name: [*map(statistics.median, zip(*runs[name], strict=True))] for name in runs}
    print(f"{size.tokens:,} tokens in {size.rows:,} documents, {options.workers} workers\n")
    print("| Format | MB | Seconds | CPU seconds | M tokens a second | Of Megatron's speed |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, (wall, cpu, written) in medians.items():
        rates = f"{size.tokens / wall / 1e6:.0f} | {medians['megatron'][0] / wall:.0%}"
        print(f"| {name} | {written / 1e6:,.0f} | {wall:.2f} | {cpu:.2f} | {rates} |")


if __name__ == "__main__":
    main()

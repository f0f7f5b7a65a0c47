"""Builds the same recipes with this checkout and with an earlier one, in turns, and compares.

    git worktree add OTHER COMMIT
    python benchmarks/release.py CORPUS WORK OTHER [--times 5]

Rows of CORPUS have a `text` field. Each run starts from a store that holds only the frozen
tokenizer. Times and peaks are medians. It fails if any data file of any export differs.
"""

import argparse
import compileall
import hashlib
import json
import os
import shutil
import statistics
import sys
from pathlib import Path

import corpora
from speed import GPT2, SMOL, measure, table, warm

BUILD = ["-m", "tokassets", "build"]
MATERIALIZE = [
    *["-m", "dagster", "asset", "materialize", "-m", "tokassets.definitions"],
    *["--select", "*", "--partition-range", "0...3"],
]
DATA_SUFFIXES = (".bin", ".idx", ".parquet", ".gz")


def plain(corpus, work):
    return {
        "tokenizers": {"main": GPT2},
        "sources": {"web": {"path": str(corpus / "*.jsonl")}},
        "mixtures": {"all": {"sources": ["web"]}},
        "exports": {"train": {"from": "all", "format": "megatron"}},
    }


def everything(corpus, work):
    """Weighted buckets, a holdout, chats and every packing method."""
    sources = {file.stem: {"path": str(file)} for file in corpora.files_of(corpus)}
    buckets = {
        name: {"weight": weight, "sources": [name], "max_passes": 4}
        for weight, name in enumerate(sources, 1)
    }
    sources["chats"] = {"path": str(corpora.chats(corpus, work)), "chat": "messages"}
    text = {"buckets": buckets, "size": "40M", "holdout": "1M", "align": 2048, "dedup": True}
    packings = {
        method: {"from": "text", "seq_len": 2048, "method": method}
        for method in ("concat", "stratified", "single", "whole")
    }
    exports = {name: {"from": name, "format": "megatron"} for name in ["text", *packings]}
    return {
        "tokenizers": {"main": SMOL},
        "sources": sources,
        "mixtures": {"text": text, "talk": {"sources": ["chats"], "holdout": "100k"}},
        "packings": packings | {"turns": {"from": "talk", "seq_len": 4096}},
        "exports": exports | {"tuning": {"from": "turns", "format": "huggingface"}},
    }


def data_of(project):
    """By export and name, the hash of each data file."""
    hashes = {}
    for manifest in project.glob("store/exports/*/*/manifest.json"):
        export = json.loads(manifest.read_text())["settings"]["name"]
        for file in manifest.parent.rglob("*"):
            if file.suffix in DATA_SUFFIXES:
                with file.open("rb") as content:
                    hashes[export, file.name] = hashlib.file_digest(content, "sha256").digest()
    return hashes


def compare(checkouts, work, recipe, command, times):
    """For each checkout, the median seconds, largest process and sum of all processes."""
    timings = {checkout: [] for checkout in checkouts}
    results = []
    for turn in range(times):
        for checkout in checkouts[:: -1 if turn % 2 else 1]:
            frozen = work / f"frozen-{checkouts.index(checkout)}"
            project = work / "project"
            os.environ.update(PYTHONPATH=str(checkout), DAGSTER_HOME=str(project / "home"))
            shutil.rmtree(project, ignore_errors=True)
            if turn:
                shutil.copytree(frozen, project)
            else:
                project.mkdir(parents=True)
                (project / "tokassets.yaml").write_text(json.dumps({"partitions": 4} | recipe))
                measure(*BUILD, "tokenizer/main", cwd=project)
                shutil.rmtree(frozen, ignore_errors=True)
                shutil.copytree(project, frozen)
            timings[checkout].append(measure(*command, cwd=project))
            results.append(data_of(project))
    if not results[0] or any(result != results[0] for result in results):
        sys.exit("The data files differ.")
    figures = ("seconds", "largest_mb", "total_mb")
    return [
        [statistics.median(getattr(timing, figure) for timing in own) for figure in figures]
        for own in timings.values()
    ]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for name in ("corpus", "work", "other"):
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    parser.add_argument("--times", type=int, default=5)
    parser.add_argument(
        "--only", nargs="+", default=[], help="plain, everything, build, materialize"
    )
    options = parser.parse_args()
    checkouts = [Path(__file__).resolve().parents[1], options.other]
    for checkout in checkouts:
        compileall.compile_dir(checkout / "tokassets", quiet=1)  # as an install would
    warm(options.corpus)
    header = ["s", "Largest process, MB", "All processes, MB"]
    table("This checkout / the other, with the same data files", "Recipe", "Command", *header)
    for make in (plain, everything):
        for label, command in (("build", BUILD), ("materialize", MATERIALIZE)):
            if not {make.__name__, label} >= set(options.only):
                continue
            recipe = make(options.corpus, options.work)
            ours, theirs = compare(checkouts, options.work, recipe, command, options.times)
            cells = [f"{a:.1f} / {b:.1f} = {a / b:.2f}" for a, b in zip(ours, theirs, strict=True)]
            print(f"| {make.__name__} | {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

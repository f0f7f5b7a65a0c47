"""Preference pairs: `tokassets build` against the preparation in TRL's DPOTrainer.

    python benchmarks/pairs.py TEXT.jsonl

The pairs are cut from the `text` of that file's rows. Each tool runs in a process of its own, on
the same cores, from a JSONL file to ids on disk, and the two must give the same ids. TRL's time is
that of `_prepare_dataset` alone. Ours is that of the whole command, once its tokenizer is frozen.
"""

import argparse
import json
import os
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

COLUMNS = ["prompt_ids", "chosen_ids", "rejected_ids"]


def write_pairs(texts, file, count):
    """Of about UltraFeedback's lengths: a prompt has 650 characters on average, a reply 1,200."""
    with texts.open(encoding="utf-8") as lines:
        text = "\n".join(json.loads(line)["text"] for line in islice(lines, 50_000))
    rng = random.Random(0)

    def turn(role, mean):
        start, length = rng.randrange(len(text) - 100 * mean), int(rng.expovariate(1 / mean))
        return [{"role": role, "content": f"Well, {text[start : start + length + 20]}"}]

    with file.open("w", encoding="utf-8") as out:
        for _ in range(count):
            sides = {side: turn("assistant", 1200) for side in ("chosen", "rejected")}
            print(json.dumps({"prompt": turn("user", 650), **sides}), file=out)


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def timed(action):
    wall, cpu = time.perf_counter(), cpu_seconds()
    result = action()
    return time.perf_counter() - wall, cpu_seconds() - cpu, result


def trl(folder, tokenizer, workers):
    import datasets
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    auto = AutoTokenizer.from_pretrained(tokenizer)
    rows = datasets.Dataset.from_json(str(folder / "pairs.jsonl"), cache_dir=str(folder / "cache"))
    config = DPOConfig(str(folder), max_length=None, dataset_num_proc=workers, bf16=False)
    trainer = SimpleNamespace(_tokenizer=auto)
    *times, ids = timed(lambda: DPOTrainer._prepare_dataset(trainer, rows, auto, config, "train"))
    ids.select_columns(COLUMNS).to_parquet(folder / "trl.parquet")
    return times


def ours(folder, tokenizer, workers):
    recipe = {
        "compute": {"workers": workers},
        "tokenizers": {"main": {"path": tokenizer, "special_tokens_in_text": "parse"}},
        "sources": {"pairs": {"path": "pairs.jsonl", "pair": {"prompt": "prompt"}}},
        "mixtures": {"all": {"sources": ["pairs"], "shuffle": False}},
        "exports": {"dpo": {"from": "all", "format": "huggingface", "layout": "dpo"}},
    }
    (folder / "tokassets.yaml").write_text(json.dumps(recipe))

    def run(*words):
        command = [sys.executable, "-m", "tokassets", *words]
        return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True)

    run("build", "tokenizer/main")
    tokens = timed(lambda: run("build", "tokens/main/pairs"))[:2]
    for made in ("shards", "tokens"):
        shutil.rmtree(folder / "store" / made)
    whole = timed(lambda: run("build"))[:2]
    return tokens, whole, Path(run("path", "huggingface/dpo").stdout.strip())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path)
    parser.add_argument("--pairs", type=int, default=20_000)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DAGSTER_DISABLE_TELEMETRY="1")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1) as apart:
        folder = Path(scratch)
        write_pairs(args.texts, folder / "pairs.jsonl", args.pairs)
        theirs = apart.submit(trl, folder, args.tokenizer, args.workers).result()
        tokens, whole, export = ours(folder, args.tokenizer, args.workers)

        import pyarrow.parquet as pq

        found, expected = pq.read_table(export / "data"), pq.read_table(folder / "trl.parquet")
        if not found.equals(expected.cast(found.schema)):
            sys.exit("The ids differ from TRL's.")
        megabytes = (folder / "pairs.jsonl").stat().st_size / 1e6
    print(f"{args.pairs:,} pairs, {megabytes:.0f} MB, {args.tokenizer}, {args.workers} workers.")
    print("The ids are equal.\n\n| | Seconds | CPU seconds | Pairs a second | Times TRL |")
    print("|---|---|---|---|---|")
    rows = {"TRL's preparation": theirs, "`build tokens/…`": tokens, "`build`, to Parquet": whole}
    for name, (wall, cpu) in rows.items():
        rate, ratio = args.pairs / wall, theirs[0] / wall
        print(f"| {name} | {wall:.1f} | {cpu:.1f} | {rate:,.0f} | {ratio:.1f} |")


if __name__ == "__main__":
    main()

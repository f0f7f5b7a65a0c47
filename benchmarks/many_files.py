"""A source of many small JSONL files: a first build, and one with nothing to do.

    python benchmarks/many_files.py CORPUS WORK [--files 30000 300000] [--other CHECKOUT]

Each file has four rows of 500 characters from CORPUS. MB is that of the largest process.
"""

import argparse
import json
import os
import shutil
import time
from itertools import cycle, islice
from pathlib import Path

import corpora
import orjson
from speed import GPT2, measure, table

ROWS, CHARACTERS = 4, 500


def write_files(corpus, folder, count):
    texts = (orjson.loads(line)["text"] for line in corpora.lines_of(*corpora.files_of(corpus)))
    starts = cycle([text[:CHARACTERS] for text in texts])
    for number in range(count):
        file = folder / f"{number // 1000:03}" / f"part-{number:06}.jsonl"
        file.parent.mkdir(parents=True, exist_ok=True)
        rows = ({"text": f"{number} {text}"} for text in islice(starts, ROWS))
        file.write_bytes(b"".join(orjson.dumps(row) + b"\n" for row in rows))
    time.sleep(3)  # a file that is newer is hashed at every build


def run(name, checkout, data, project):
    shutil.rmtree(project, ignore_errors=True)
    project.mkdir(parents=True)
    recipe = {"tokenizers": {"main": GPT2}, "sources": {"web": {"path": str(data)}}}
    recipe["mixtures"] = {"all": {"sources": ["web"]}}
    recipe["exports"] = {"train": {"from": "all", "format": "megatron"}}
    (project / "tokassets.yaml").write_text(json.dumps(recipe))
    os.environ["PYTHONPATH"] = str(checkout)
    _, first, again = (
        measure("-m", "tokassets", "build", *keys, cwd=project)
        for keys in (["tokenizer/main"], [], [])
    )
    listed = [file for file in project.glob("store/**/*.json") if "tokenizers" not in file.parts]
    cells = [first.cpu_seconds, first.largest_mb, again.cpu_seconds, again.largest_mb]
    cells.append(sum(file.stat().st_size for file in listed) / 1e6)
    print(f"| {name} | {' | '.join(f'{cell:,.1f}' for cell in cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for name in ("corpus", "work", "--other"):
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    parser.add_argument("--files", type=int, nargs="+", default=[30_000, 300_000])
    options = parser.parse_args()
    table(
        "Small files", "Files", "CPU s", "MB", "Nothing to do, CPU s", "MB", "JSON in the store, MB"
    )
    for count in options.files:
        if not (data := options.work / "corpora" / f"files{count}").exists():
            write_files(options.corpus, data, count)
        run(f"{count:,}", Path(__file__).resolve().parents[1], data, options.work / "files")
        if options.other:
            run(f"{count:,}, by the other", options.other, data, options.work / "other")


if __name__ == "__main__":
    main()

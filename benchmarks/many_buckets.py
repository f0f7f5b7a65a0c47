"""Time and memory of planning 480 buckets beside 7, and of a takedown list, over one pool.

    python benchmarks/many_buckets.py [--documents 10e6] [--listed 1e6] [--times 1] [--folder DIR]

The pool is that of `synthetic.py`, with a column for each of 24 topics, 20 bands, a score and a
URL. Every mixture takes nearly all of it. The list has a tenth of the pool's URLs by default, and
reading it is part of the time. Each plan runs in a fresh process. 10M documents need 6 GB of disk.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from synthetic import WEIGHTS, peaks, write_pool

from tokassets.base.arrow import table_from
from tokassets.base.randomness import derive_seed
from tokassets.compute.pool import LocalPool, usable_cores
from tokassets.mixtures.filters.conditions import ConditionFilter
from tokassets.mixtures.inputs import MixtureInputs
from tokassets.mixtures.mix import build_mixture
from tokassets.mixtures.settings import Mixture
from tokassets.reading.gather import Framing
from tokassets.reading.stream import ShardEntry
from tokassets.shards.row_values import BLOCK_ROWS
from tokassets.sources.lists import NamedFile
from tokassets.sources.values import FieldBlock
from tokassets.store.annotations import Annotation, AnnotationLink, ArrowTable, ensure_annotations
from tokassets.store.files import Store

TOPICS, BANDS = [f"topic{n}" for n in range(24)], range(20)
POOLED = {"sources": list(WEIGHTS), "passes": 1}
SEVEN = {
    "buckets": {name: {"weight": weight, "sources": [name]} for name, weight in WEIGHTS.items()}
}
VARIANTS: dict[str, dict[str, Any]] = {
    "7 buckets, a source each": SEVEN,
    "480, by topic and band": {"buckets": {"web": POOLED | {"by": ["topic", "band"]}}},
    "480, as 20 `top` bands by topic": {
        "buckets": {
            f"band{n}": POOLED | {"keep": {"score": {"top": (n + 1) / 20}}, "by": "topic"}
            for n in BANDS
        }
    },
    "480, each with its own `keep`": {
        "buckets": {
            f"{topic}_{n}": POOLED | {"keep": {"topic": topic, "band": str(n)}}
            for topic in TOPICS
            for n in BANDS
        }
    },
    "7, less a list of URLs": SEVEN | {"drop": {"url": {"file": "urls.txt"}}},
    "7, less a list of prefixes": SEVEN
    | {"drop": {"url": {"file": "urls.txt", "match": "prefix"}}},
}


@dataclass(frozen=True)
class Drawn(Annotation[list[Any]]):
    """The values of a field, as `FieldValues` would store them had they been read from a file."""

    name = "drawn"
    shard: str
    field: str

    def identity(self, subject: list[Any]) -> Any:
        return vars(self)

    def compute(self, subject: list[Any]) -> Iterator[ArrowTable]:
        for first in range(0, len(subject), BLOCK_ROWS):
            values = subject[first : first + BLOCK_ROWS]
            rows = np.arange(first, first + len(values), dtype=np.uint32)
            yield table_from(row=rows, value=FieldBlock.of(values).to_column())


def write_columns(store: Store, share: float) -> None:
    """And the list, which has that share of the URLs."""
    links, listed = {}, []
    for entry in (ShardEntry(**entry) for entry in store.read_json("pool.json", list)):
        rng, count = np.random.default_rng(derive_seed(entry.fingerprint)), entry.documents
        sites, pages = rng.integers(10**6, size=count), rng.integers(2**60, size=count)
        pairs = zip(sites.tolist(), pages.tolist(), strict=True)
        fields = {
            "topic": rng.choice(TOPICS, count).tolist(),
            "band": rng.choice(BANDS, count).tolist(),
            "score": rng.normal(2, 1, count).tolist(),
            "url": [
                f"https://www.site{site}.example/articles/{page:x}.html" for site, page in pairs
            ],
        }
        listed += fields["url"][: round(count * share)]
        for name, values in fields.items():
            [link] = ensure_annotations(store, values, [Drawn(entry.fingerprint, name)])[0].values()
            links.setdefault(entry.fingerprint, {})[name] = link
    store.write("columns.json", orjson.dumps(links))
    store.write("urls.txt", "\n".join(listed).encode())


def plan(store: Store, variant: str, workers: int) -> None:
    """Prints the seconds, the documents selected and the buckets."""
    shards = [ShardEntry(**entry) for entry in store.read_json("pool.json", list)]
    mixture, links = (
        Mixture.model_validate(VARIANTS[variant]),
        store.read_json("columns.json", dict),
    )
    columns = {
        (e.source, e.path, e.identity): {
            n: AnnotationLink(**link) for n, link in links[e.identity].items()
        }
        for e in shards
    }
    started = time.perf_counter()
    named = {name: listed for rule in mixture.rules() for name, listed in rule.files.items()}
    files = {name: NamedFile.read(listed.file, Path(store.url)) for name, listed in named.items()}
    framing = Framing("uint16", None, 0, False)
    filters = [
        replace(one, files={listed: files[name] for name, listed in one.value.files.items()})
        for one in ConditionFilter.of(mixture)
    ]
    inputs = MixtureInputs(
        mixture, framing, "none", shards, filters, annotations=columns, files=files
    )
    with closing(LocalPool(workers)) as pool:
        manifest = build_mixture(store, pool, inputs)
    train = manifest.details.splits["train"]
    print(time.perf_counter() - started, train.documents, len(train.buckets))
    store.remove_folder(manifest.folder)


def measure(folder: str, variant: str, workers: int) -> tuple[float, int, int, list[int]]:
    command = [sys.executable, __file__, "--plan", variant, "--folder", folder]
    memory: dict[int, int] = {}
    with subprocess.Popen([*command, "--workers", str(workers)], stdout=subprocess.PIPE) as child:
        while child.poll() is None:
            memory |= peaks(child.pid)
            time.sleep(0.1)
        if child.returncode:
            sys.exit(f"Planning {variant} failed.")
        seconds, selected, missed = child.communicate()[0].split()
    return float(seconds), int(selected), int(missed), list(memory.values())


def main() -> None:
    parser = argparse.ArgumentParser(description="Planning 480 buckets, and a takedown list.")
    parser.add_argument("--documents", type=float, default=10e6)
    parser.add_argument("--listed", type=float, default=1e6)
    parser.add_argument("--times", type=int, default=1)
    parser.add_argument("--workers", type=int, default=usable_cores())
    parser.add_argument("--folder", help="where the temporary store goes")
    parser.add_argument("--plan", choices=VARIANTS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.plan:
        plan(Store(options.folder), options.plan, options.workers)
        return
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        write_pool(Store(folder), int(options.documents))
        write_columns(Store(folder), options.listed / options.documents)
        print("The pool is written.", file=sys.stderr)
        runs = [
            [measure(folder, variant, options.workers) for variant in VARIANTS]
            for _ in range(options.times)
        ]
    print("| Mixture | Buckets | Selected | s | Ratio | MB in all |\n|---|--:|--:|--:|--:|--:|")
    base = statistics.median(run[0][0] for run in runs)
    for variant, results in zip(VARIANTS, zip(*runs, strict=True), strict=True):
        seconds = statistics.median(result[0] for result in results)
        _, selected, buckets, _ = results[0]
        memory = max(sum(result[3]) for result in results) / 1e6
        figures = f"{buckets} | {selected:,} | {seconds:.1f} | {seconds / base:.2f} | {memory:,.0f}"
        print(f"| {variant} | {figures} |")


if __name__ == "__main__":
    main()

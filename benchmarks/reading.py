"""What it costs to read blocks of 2,048 tokens with `open_dataset`: CPU, open files and requests.

    PYTHONPATH=. python benchmarks/reading.py [--tokens 64e6] [--folder DIR]

The shards are those of `synthetic.py`, with documents of about 50 and of about 1,000 tokens.
Each way of reading opens the data set anew. A pass in order is of all of epoch 1, and includes
checking the index and computing the epoch; the other ways are timed after that is done.
S3 is moto's server on loopback, with a quarter as many tokens. Linux.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from unittest.mock import patch

import numpy as np
from synthetic import mix, pack

from tokassets.compute.pool import InlinePool
from tokassets.reading.ahead import DatasetRow
from tokassets.reading.dataset import Dataset
from tokassets.reading.stream import IndexManifest
from tokassets.store.files import Store
from tokassets_tests.servers.s3 import serve_s3

STRETCHES = (3, 64)
MEAN_TOKENS = 16  # of a document, before it is stretched
RANDOM_ROWS = 2000
LEAST_RATE = 20e6


def in_batches(dataset: Dataset) -> Iterable[DatasetRow]:
    """As one of a DataLoader's four workers reads batches of 8."""
    for start in range(8, len(dataset) - 8, 32):
        yield from dataset.__getitems__(range(start, start + 8))


def at_random(dataset: Dataset) -> Iterable[DatasetRow]:
    rows = np.random.default_rng(0).integers(len(dataset), size=RANDOM_ROWS)
    return map(dataset.__getitem__, rows)


WAYS = {"in order": iter, "every fourth batch of 8": in_batches, "at random": at_random}


def open_files() -> int:
    return len(os.listdir("/proc/self/fd"))


def read(
    store: Store, index: IndexManifest, way: Callable[[Dataset], Iterable[DatasetRow]]
) -> tuple[float, int]:
    """Tokens a CPU second, and the most files that the data set kept open between two rows."""
    before, started = open_files(), time.process_time()
    dataset = Dataset(index.address(store))
    dataset.set_epoch(1)
    if way is not iter:
        dataset[0]
        started = time.process_time()
    tokens = most = 0
    for number, row in enumerate(way(dataset)):
        tokens += len(row["input_ids"])
        most = most if number % 100 else max(most, open_files() - before)
    return tokens / (time.process_time() - started), most


def local(root: str, tokens: int) -> None:
    print("| Tokens a document | Method | Rows | M tokens a CPU second | Open files |")
    print("|---|---|---|---|---|")
    rates = []
    for stretch in STRETCHES:
        store = Store(f"{root}/local-{stretch}")
        mixture = mix(store, tokens // (MEAN_TOKENS * stretch), stretch)
        mean = mixture.ledger.written.tokens / mixture.ledger.written.rows
        for method in ("concat", "whole"):
            packing = pack(store, InlinePool(), mixture, method)
            for name, way in WAYS.items():
                rate, files = read(store, packing, way)
                rates += [rate] * (way is iter)
                print(f"| {mean:,.0f} | {method} | {name} | {rate / 1e6:.1f} | {files} |")
    print(f"\nIn order: at least {min(rates) / 1e6:.1f}M (target: {LEAST_RATE / 1e6:.0f}M)\n")


def remote(root: str, tokens: int) -> None:
    print("| Spans on S3 | Shards | MB of shards | Requests for an epoch |")
    print("|---|---|---|---|")
    for stretch in STRETCHES:
        store = Store(f"{root}/remote-{stretch}")
        mixture = mix(store, tokens // (MEAN_TOKENS * stretch), stretch)
        packing, shards = pack(store, InlinePool(), mixture, "concat"), mixture.shards(store)
        spans = packing.stored("train").spans
        with serve_s3() as s3, patch.dict(os.environ, s3.env):
            s3.upload(Path(store.url), "*/*/*.*", to="bucket")
            s3.requests.clear()
            read(Store("s3://bucket"), packing, iter)
            size = sum(shard.size for shard in shards)
            print(f"| {spans:,} | {len(shards)} | {size / 1e6:,.0f} | {len(s3.requests):,} |")


def main() -> None:
    parser = argparse.ArgumentParser(description="The costs of reading with open_dataset.")
    parser.add_argument("--tokens", type=float, default=64e6)
    parser.add_argument("--folder", help="where the temporary stores go")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as root:
        local(root, int(options.tokens))
        remote(root, int(options.tokens) // 4)


if __name__ == "__main__":
    main()

"""CPU and memory of mixing, packing and exporting, as the corpus grows tenfold.

    python benchmarks/scale.py [--documents 1e7 1e8] [--only METHOD ...] [--folder DIR]
    python benchmarks/scale.py --tasks 12500 [--folder DIR]

The shards are those of `synthetic.py`. Each step runs in a fresh process with two workers. MB is
the peak of the largest of them, and the driver's share leaves out its imports. 100M documents need
about 50 GB of disk. Linux.

With `--tasks`, each task takes so few records that there are that many of them.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

from synthetic import inputs_of, pack, peaks, write_pool

from tokassets.compute import shuffle
from tokassets.compute.pool import LocalPool, Pool
from tokassets.exports.cuts import cut
from tokassets.exports.folder import ExportJob, fetch_parts, write_part
from tokassets.exports.formats.megatron import Megatron
from tokassets.exports.resolved import ResolvedExport
from tokassets.mixtures.mix import build_mixture
from tokassets.reading.stream import IndexManifest
from tokassets.store.files import Store

METHODS = ("concat", "stratified", "whole", "single")
EXPORT_FILES = 8
SHRUNK_RECORDS = 200  # of a task, under `--tasks`


@dataclass
class Cost:
    cpu_seconds: float  # of all processes
    driver_seconds: float
    largest_mb: float
    driver_mb: float


def export(store: Store, pool: Pool, index: IndexManifest) -> None:
    """Check the shards and write Megatron files, as the stage does."""
    origin, megatron = (
        index.address(store),
        Megatron(ResolvedExport.model_construct(dtype="uint16")),
    )
    parts = cut(origin, "train", 0, EXPORT_FILES, megatron.file_tokens, pool)
    parts = [replace(part, files=tuple(megatron.file_names(part))) for part in parts]
    job = ExportJob(origin, megatron, ["input_ids"], store, "export", "none")
    with ExitStack() as stack:
        fetched = fetch_parts(origin, pool, parts, stack)
        receipts = pool.map(partial(write_part, job), [*zip(parts, fetched, strict=True)])
    if sum(receipt.written.tokens for receipt in receipts) != index.split_sizes()["train"].tokens:
        sys.exit("The export has other tokens than the index.")


def step(action: str, root: str, folder: str, records: str) -> None:
    """Prints the folder of the index, the driver's CPU seconds, and two peaks in bytes."""
    store, started = Store(root), time.process_time()
    if int(records):
        shuffle.TASK_RECORDS = (int(records), int(records))
    with closing(LocalPool(2)) as pool:
        if action == "mix":
            index = build_mixture(store, pool, inputs_of(store, "dedup+holdout")).commit(store)
        elif action == "export":
            export(store, pool, index := IndexManifest.load(store, folder))
        else:
            index = pack(store, pool, IndexManifest.load(store, folder), action)
        memory = peaks(os.getpid())
    print(index.folder, time.process_time() - started, max(memory.values()), memory[os.getpid()])


def measure(store: Store, action: str, folder: str, records: int) -> tuple[str, Cost]:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, __file__, "--step", action, store.url, folder, str(records)]
    folder, driver, largest, own = subprocess.check_output(command, text=True).split()
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    cost = Cost(seconds, float(driver), int(largest) / 1e6, int(own) / 1e6)
    print(action, cost, file=sys.stderr, flush=True)
    return folder, cost


def costs(
    parent: str | None, documents: int, methods: list[str], records: int = 0
) -> dict[str, Cost]:
    with tempfile.TemporaryDirectory(dir=parent) as root:
        store, found = Store(root), {}
        write_pool(store, documents, **({"shard_documents": records} if records else {}))
        mixture, found["Mixing"] = measure(store, "mix", "", records)
        for method in methods:
            packing, found[f"Packing, `{method}`"] = measure(store, method, mixture, records)
            if method == methods[0]:
                _, found["Exporting it"] = measure(store, "export", packing, records)
                store.remove_folder("export")
            store.remove_folder(packing)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--documents", type=float, nargs=2, default=[1e7, 1e8])
    parser.add_argument("--tasks", type=int)
    parser.add_argument("--only", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--folder", help="where the temporary stores go")
    parser.add_argument("--step", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        step(*options.step)
    elif options.tasks:
        documents = options.tasks * SHRUNK_RECORDS
        print("| Step | Driver, MB | Driver, CPU s |\n|---|---|---|")
        for name, cost in costs(options.folder, documents, options.only, SHRUNK_RECORDS).items():
            print(f"| {name} | {cost.driver_mb:,.0f} | {cost.driver_seconds:.1f} |")
    else:
        few, many = (costs(options.folder, int(n), options.only) for n in options.documents)
        print("| Step | CPU s | Ratio | MB | Ratio | Driver's share | Driver, MB |")
        print("|---" * 7 + "|")
        for (name, small), large in zip(few.items(), many.values(), strict=True):
            print(
                f"| {name} | {small.cpu_seconds:.1f}, {large.cpu_seconds:.1f} "
                f"| {large.cpu_seconds / small.cpu_seconds:.1f} "
                f"| {small.largest_mb:.0f}, {large.largest_mb:.0f} "
                f"| {large.largest_mb / small.largest_mb:.2f} "
                f"| {large.driver_seconds / large.cpu_seconds:.1%} "
                f"| {small.driver_mb:.0f}, {large.driver_mb:.0f} |"
            )


if __name__ == "__main__":
    main()

"""Time and memory of planning a seven-bucket mixture, as the pool grows tenfold.

    python benchmarks/mixing_scale.py [--documents 2e6 20e6] [--workers N] [--folder DIR]

The shards are real ones with synthetic content: lognormal lengths with a mean of about 16 tokens,
and 2% exact copies. Planning reads only their indexes, so short documents save disk and change no
work but the search that closes each target. The mixture takes the most that the weights allow,
which is nearly the whole pool. Each plan runs in a fresh process, whose memory is sampled with its
workers'. The time includes starting the workers. 20M documents need about 10 GB of disk. Linux.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import orjson

from tokassets.base.randomness import derive_seed, random_keys
from tokassets.compute.pool import LocalPool, usable_cores
from tokassets.mixtures.filters.base import filters_of
from tokassets.mixtures.inputs import MixtureInputs
from tokassets.mixtures.mix import build_mixture
from tokassets.mixtures.settings import Mixture
from tokassets.reading.gather import Framing
from tokassets.reading.stream import ShardEntry
from tokassets.store.files import Store
from tokassets.store.manifest import fingerprint
from tokassets.store.shard_file import ENTRY, Footer, writing_shard

WEIGHTS = {"web": 25, "edu": 20, "chinese": 25, "code": 15, "maths": 10, "science": 3, "qa": 2}
VARIANTS = {"plain": {}, "dedup+holdout": {"dedup": True, "holdout": 8192 * 16}}
SHARD_DOCUMENTS = 50_000
MOST_BYTES = 1.5e9
MOST_RATIO_PER_TENFOLD = 12


def write_shard(
    store: Store, source: str, bucket: int, number: int, count: int, stretch: int
) -> ShardEntry:
    seed, name = derive_seed(source, number), fingerprint("shard", source=source, number=number)
    rng = np.random.default_rng(seed)
    texts = np.where(rng.random(count) < 0.02, rng.integers(count, size=count), np.arange(count))
    entries = np.zeros(count, dtype=ENTRY)
    entries["row"], entries["first"] = np.arange(count), 1
    entries["hash_high"], entries["hash_low"] = (random_keys(seed ^ n, texts) for n in (0, 1))
    lengths = np.ceil(stretch * rng.lognormal(2.4, 0.8, count))
    entries["length"] = entries["trained"] = lengths[texts]
    with writing_shard(store, Footer(name, "uint16", is_chat=False)) as writer:
        writer.append(entries, np.ones(entries["length"].sum(), dtype=np.uint16), None)
    tokens = writer.footer.tokens
    return ShardEntry(source, f"{number:05}", name, name, 0, count, tokens, writer.size, bucket)


def write_pool(store: Store, documents: int, stretch: int = 1) -> None:
    """The documents are `stretch` times as long as 16 tokens, on average."""
    shards = []
    for bucket, (source, weight) in enumerate(WEIGHTS.items()):
        own = documents * weight // 100
        for number, start in enumerate(range(0, own, SHARD_DOCUMENTS)):
            count = min(SHARD_DOCUMENTS, own - start)
            shards.append(write_shard(store, source, bucket, number, count, stretch))
    store.write("pool.json", orjson.dumps(shards))


def inputs_of(store: Store, variant: str = "plain") -> MixtureInputs:
    shards = [ShardEntry(**entry) for entry in store.read_json("pool.json", list)]
    buckets = {name: {"weight": weight, "sources": [name]} for name, weight in WEIGHTS.items()}
    mixture = Mixture.model_validate({"buckets": buckets, "seed": 42} | VARIANTS[variant])
    return MixtureInputs(
        mixture, Framing("uint16", None, 0, False), "none", shards, filters=filters_of(mixture)
    )


def plan(store: Store, variant: str, workers: int) -> None:
    """Prints the seconds, the documents selected and the tokens missed."""
    inputs = inputs_of(store, variant)
    started = time.perf_counter()
    with closing(LocalPool(workers)) as pool:
        manifest = build_mixture(store, pool, inputs)
    seconds, train = time.perf_counter() - started, manifest.details.splits["train"]
    print(seconds, train.documents, sum(bucket.miss for bucket in train.buckets.values()))
    store.remove_folder(manifest.folder)


def peaks(pid: int) -> dict[int, int]:
    """The most bytes that a process, and each of its children, has had resident so far."""
    found = {}
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError, KeyError):
            fields = dict(line.split(":", 1) for line in status.read_text().splitlines())
            if pid in (int(fields["Pid"]), int(fields["PPid"])):
                found[int(fields["Pid"])] = int(fields["VmHWM"].split()[0]) * 1024
    return found


def measure(
    folder: str, variant: str, workers: int, script: str = __file__
) -> tuple[float, int, int, list[int]]:
    command = [sys.executable, script, "--plan", variant, "--folder", folder]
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
    parser = argparse.ArgumentParser(description="Time and memory of planning a mixture.")
    parser.add_argument("--documents", type=float, nargs=2, default=[2e6, 20e6])
    parser.add_argument("--workers", type=int, default=usable_cores())
    parser.add_argument("--folder", help="where the temporary store goes")
    parser.add_argument("--plan", choices=VARIANTS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.plan:
        plan(Store(options.folder), options.plan, options.workers)
        return
    print(f"{options.workers} workers. Together is the sum of every process's own peak.\n")
    print("| Mixture | Pool | Selected | Tokens missed | Seconds | Largest, MB | Together, MB |")
    print("|---|---|---|---|---|---|---|")
    times: dict[str, list[float]] = {variant: [] for variant in VARIANTS}
    most = 0
    for documents in map(int, options.documents):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            write_pool(Store(folder), documents)
            for variant in VARIANTS:
                seconds, selected, missed, memory = measure(folder, variant, options.workers)
                times[variant].append(seconds)
                most = max(most, sum(memory))
                print(
                    f"| {variant} | {documents:,} | {selected:,} | {missed:,} | {seconds:.2f} "
                    f"| {max(memory) / 1e6:,.0f} | {sum(memory) / 1e6:,.0f} |",
                    flush=True,
                )
    allowed = MOST_RATIO_PER_TENFOLD * options.documents[1] / options.documents[0] / 10
    print(f"\nMemory: {most / 1e9:.2f} GB together (target: under {MOST_BYTES / 1e9} GB)")
    for variant, (small, large) in times.items():
        print(f"{variant}: {large / small:.1f} times as long (target: at most {allowed:g})")


if __name__ == "__main__":
    main()

"""Pools of real shards with synthetic content, for the benchmarks that run below Dagster.

Lengths are lognormal with a mean of about 16 tokens, and 2% of the documents are exact copies.
Planning reads only the shards' indexes, so short documents save disk and change little of its work.
"""

from contextlib import suppress
from pathlib import Path

import numpy as np
import orjson

from tokassets.base.randomness import derive_seed, random_keys
from tokassets.compute.pool import InlinePool, Pool
from tokassets.mixtures.filters.base import filters_of
from tokassets.mixtures.inputs import MixtureInputs
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.mixtures.mix import build_mixture
from tokassets.mixtures.settings import Mixture
from tokassets.packings.planner import build_packing
from tokassets.packings.settings import Packing, ResolvedPacking
from tokassets.reading.gather import Framing
from tokassets.reading.stream import IndexManifest, ShardEntry
from tokassets.store.files import Store
from tokassets.store.manifest import fingerprint
from tokassets.store.shard_file import ENTRY, Footer, writing_shard

WEIGHTS = {"web": 25, "edu": 20, "chinese": 25, "code": 15, "maths": 10, "science": 3, "qa": 2}
VARIANTS = {"plain": {}, "dedup+holdout": {"dedup": True, "holdout": 8192 * 16}}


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


def write_pool(
    store: Store, documents: int, stretch: int = 1, shard_documents: int = 50_000
) -> None:
    """The documents are `stretch` times as long as 16 tokens, on average."""
    shards = []
    for bucket, (source, weight) in enumerate(WEIGHTS.items()):
        own = documents * weight // 100
        for number, start in enumerate(range(0, own, shard_documents)):
            count = min(shard_documents, own - start)
            shards.append(write_shard(store, source, bucket, number, count, stretch))
    store.write("pool.json", orjson.dumps(shards))


def inputs_of(store: Store, variant: str = "plain") -> MixtureInputs:
    shards = [ShardEntry(**entry) for entry in store.read_json("pool.json", list)]
    buckets = {name: {"weight": weight, "sources": [name]} for name, weight in WEIGHTS.items()}
    mixture = Mixture.model_validate({"buckets": buckets, "seed": 42} | VARIANTS[variant])
    return MixtureInputs(
        mixture, Framing("uint16", None, 0, False), "none", shards, filters=filters_of(mixture)
    )


def peaks(pid: int) -> dict[int, int]:
    """The most bytes that a process, and each of its children, has had resident so far."""
    found = {}
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError, KeyError):
            fields = dict(line.split(":", 1) for line in status.read_text().splitlines())
            if pid in (int(fields["Pid"]), int(fields["PPid"])):
                found[int(fields["Pid"])] = int(fields["VmHWM"].split()[0]) * 1024
    return found


def mix(store: Store, documents: int, stretch: int = 1) -> MixtureManifest:
    write_pool(store, documents, stretch)
    return build_mixture(store, InlinePool(), inputs_of(store)).commit(store)


def pack(store: Store, pool: Pool, mixture: IndexManifest, method: str) -> IndexManifest:
    seq_len = 8 if method == "single" else 2048  # which most documents then fill
    given = {"method": method, "seq_len": seq_len, "seed": 0, "pad": None}
    defaults = {key: field.default for key, field in Packing.model_fields.items()}
    settings = {key: (defaults | given)[key] for key in ResolvedPacking.model_fields}
    return build_packing(store, pool, mixture, ResolvedPacking(**settings)).commit(store)

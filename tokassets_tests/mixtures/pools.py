"""Mixtures and packings of documents that are given as ids, with no tokenizer and no raw files."""

import hashlib
from dataclasses import dataclass

import numpy as np

from tokassets.compute.pool import InlinePool
from tokassets.mixtures.filters.base import filters_of
from tokassets.mixtures.inputs import MixtureInputs
from tokassets.mixtures.mix import build_mixture
from tokassets.mixtures.settings import Mixture
from tokassets.mixtures.targets import Demand, declared_leaves
from tokassets.packings.planner import build_packing
from tokassets.packings.settings import ResolvedPacking
from tokassets.reading.dataset import Dataset
from tokassets.reading.gather import Framing
from tokassets.reading.stream import ShardEntry
from tokassets.store.files import Store
from tokassets.store.manifest import Manifest
from tokassets.store.shard_file import ENTRY, Footer, writing_shard


def documents(label, lengths):
    """Distinct where they are longer than 1: the first id is `label`, the others count from 100."""
    return [(label, *[100 + n] * (length - 1)) for n, length in enumerate(lengths)]


def buckets(max_passes=1, **weights):
    return {
        name: {"weight": weight, "sources": [name], "max_passes": max_passes}
        for name, weight in weights.items()
    }


def apportion(mixture, size):
    demand = Demand(mixture, declared_leaves(mixture))
    amounts = demand.apportion(demand.shares([1] * len(mixture.strata)), size)
    return dict(zip(mixture.strata, amounts, strict=True))


@dataclass
class Built:
    store: Store
    manifest: Manifest

    def __post_init__(self):
        assert self.manifest.ledger.imbalance() is None
        self.manifest.commit(self.store)

    def ids(self, split="train", epoch=0):
        dataset = Dataset(self.manifest.address(self.store), split)
        dataset.set_epoch(epoch)
        return [tuple(row["input_ids"].tolist()) for row in dataset]

    def facts(self, split="train"):
        return self.manifest.details.splits[split]

    def pack(self, seq_len, method="concat", pool=None, **given):
        settings = dict.fromkeys(["begin_block", "separator", "overlong", "max_documents", "pad"])
        settings |= {"seq_len": seq_len, "method": method, "pad_multiple": 1}
        settings |= {"shuffle": True, "seed": 0} | given
        packing = build_packing(
            self.store, pool or InlinePool(), self.manifest, ResolvedPacking(**settings)
        )
        return Built(self.store, packing)


def _write_shard(store, rows):
    name = hashlib.md5(repr(rows).encode()).hexdigest()
    entries = np.zeros(len(rows), dtype=ENTRY)
    for n, row in enumerate(rows):
        digest = hashlib.md5(repr(tuple(row)).encode()).digest()
        high, low = (int.from_bytes(half, "big") for half in (digest[:8], digest[8:]))
        entries[n] = (n, high, low, len(row), len(row), row[0])
    with writing_shard(store, Footer(name, "int32", is_chat=False)) as writer:
        writer.append(entries, np.array([id_ for row in rows for id_ in row]), None)
    return name, writer.footer.tokens, writer.size


def mix(folder, pools, *, chunk=None, piece=10**9, begin=None, end=None, **settings):
    """`pools` has each source's documents, which are cut into shards of `piece` of them."""
    store, shards = Store(str(folder)), []
    mixture = Mixture(**({} if "buckets" in settings else {"sources": list(pools)}) | settings)
    for place, bucket in enumerate(mixture.strata.values()):
        for source in bucket.sources:
            for start in range(0, len(pools[source]), piece):
                rows = pools[source][start : start + piece]
                name, tokens, size = _write_shard(store, rows)
                shards.append(
                    ShardEntry(source, "file", name, name, start, len(rows), tokens, size, place)
                )
    inputs = MixtureInputs(
        mixture, Framing("int32", begin, end, False), "none", shards, filters=filters_of(mixture)
    )
    return Built(store, build_mixture(store, InlinePool(), inputs, chunk))

"""From the indexes of shards and the columns of fields to a mixture's splits and manifest."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tokassets.core.errors import DataError
from tokassets.core.manifest import Amount
from tokassets.core.pool import Pool, grouped
from tokassets.core.scratch import scratch_folder
from tokassets.core.store import Store, adapter_of
from tokassets.mixtures import manifest as mixtures
from tokassets.mixtures.candidates import Frames, shard_tasks
from tokassets.mixtures.job import MixJob, MixtureInputs, candidates_in
from tokassets.mixtures.merge import describe_split, write_split
from tokassets.mixtures.routing import Router, stored_list, survey, traced_in
from tokassets.mixtures.selection import Tier, segments_of, select, slices_of
from tokassets.mixtures.supply import Supply, screen
from tokassets.mixtures.targets import Demand, Reserve, Targets
from tokassets.mixtures.tops import least_value, thresholds
from tokassets.mixtures.weights import leaves_of
from tokassets.overlaps.manifest import ListedFiles
from tokassets.rows.spans import Records, amount_of
from tokassets.rows.stream import SHARD_TABLE, ShardEntry, ShardList
from tokassets.sources.folders import some

CHUNK = 125_000
LARGEST_CHUNK = 2_000_000
_HELD_SEGMENT = 1024


def _job(
    store: Store, pool: Pool, scratch: str, inputs: MixtureInputs, chunk: int | None
) -> tuple[MixJob, list[str]]:
    """With its lists at hand, its thresholds found and its buckets named; and warnings."""
    mixture, pooled = inputs.mixture, Counter[str]()
    for entry in inputs.shards:
        pooled[entry.source] += entry.documents
    # Every chunk has a slice for every other, so a large pool takes larger ones.
    chunk = chunk or min(LARGEST_CHUNK, max(CHUNK, 100 * math.isqrt(pooled.total())))
    overlaps = ListedFiles.of(store, inputs.overlaps) if inputs.overlaps else None
    tokenizer = inputs.tokenizer if mixture.compares_texts else None
    frames = Frames(store, inputs.framing, inputs.unmarked, overlaps, tokenizer)
    lists: dict[str, Any] = {}
    for rule in mixture.rules():
        if rule.file and not rule.is_trace and rule.test not in lists:
            name, match = f"{scratch}/list-{len(lists)}", rule.file.match
            store.write(name, inputs.files[rule.name].values(rule.field, match).to_bytes())
            lists[rule.test] = partial(stored_list, store, name, match)

    def tasks_of(sources: set[str]) -> list[list[object]]:
        shards = [entry for entry in inputs.shards if entry.source in sources]
        return [[*task] for task in shard_tasks(shards, inputs.columns, chunk)]

    read = partial(candidates_in, frames)
    ranked = {source for rule in mixture.rules() if rule.top for source in mixture.pool_of(rule)}
    ranks = thresholds(mixture, pool, read, tasks_of(ranked))
    router = Router(mixture, lists, ranks, traced=traced_in(mixture, inputs.files))
    parted = {source for b in mixture.strata.values() if b.by for source in b.sources}
    surveys = pool.map(partial(survey, router, read), tasks_of(parted))
    leaves, warnings = leaves_of(mixture, surveys, inputs.files)
    warnings += [w for listed in router.traced.values() for w in listed.strays(inputs.shards)]
    router = replace(router, leaves=leaves)
    return MixJob(frames, scratch, router, chunk, pooled, [*inputs.borrowed.splits]), warnings


@dataclass(frozen=True)
class Measured:
    """The figures that a build would start from."""

    demand: Demand
    supply: Supply
    reserves: list[Reserve]  # what training may draw on
    thresholds: dict[str, float]
    warnings: list[str]


def _measure(job: MixJob, pool: Pool, inputs: MixtureInputs, warnings: list[str]) -> Measured:
    supply = screen(job, pool, inputs)
    least = {name: least_value(rank) for name, rank in job.router.ranks.items()}
    if idle := [r.name for r in job.mixture.rules() if r.test not in supply.matched]:
        warnings = [
            *warnings,
            f"No document matches {some([f'`{name}`' for name in idle])}. Values are compared "
            "exactly; `tokassets plan` shows those that each field has.",
        ]
    reserves = _cut_to_scale(job, pool, supply) if job.mixture.simulate else supply.reserves
    return Measured(job.demand, supply, reserves, least, warnings)


def _cut_to_scale(job: MixJob, pool: Pool, supply: Supply) -> list[Reserve]:
    """Leaves in `supply` the first documents of each bucket's order, by size / simulate."""
    job, mixture = replace(job, scratch=f"{job.scratch}/simulated"), job.mixture
    cuts = [-(-size * (mixture.size or 0) // (mixture.simulate or 1)) for size in supply.sizes]
    orders = select(job, pool, supply.tiers, supply.reserves, cuts, supply.ledger, "simulate")
    slices = [(n, one) for n, order in enumerate(orders) for one in slices_of(job, order)]
    supply.tiers = [*map(Tier, grouped(slices, [b - a for _, (_, a, b) in slices], job.chunk))]
    return [Reserve(int(order["size"].sum())) for order in orders]


def measure_supply(store: Store, pool: Pool, inputs: MixtureInputs) -> Measured:
    """It leaves nothing in the store."""
    with scratch_folder(store) as scratch:
        job, warnings = _job(store, pool, scratch, inputs, None)
        return _measure(job, pool, inputs, warnings)


def build_mixture(
    store: Store, pool: Pool, inputs: MixtureInputs, chunk: int | None = None
) -> mixtures.MixtureManifest:
    """Reads the shards' indexes and columns, and neither their tokens nor any raw text."""
    name = inputs.fingerprint
    folder = f"{mixtures.MixtureManifest.KIND}/{name}"
    with scratch_folder(store) as scratch:
        job, warnings = _job(store, pool, scratch, inputs, chunk)
        measured = _measure(job, pool, inputs, warnings)
        supply, reserves, names = (
            measured.supply,
            measured.reserves,
            [n.name for n in job.router.leaves],
        )
        asked = job.demand.training(supply.sizes, reserves, " ".join(measured.warnings))
        orders = {"train": select(job, pool, supply.tiers, reserves, asked.amounts, supply.ledger)}
        if not any(map(len, orders["train"])):
            remedy = "Raise `size`" if job.mixture.size else "Lower `align`, or add sources"
            raise DataError(f"No whole document fits a size of {sum(asked.amounts):,}. {remedy}.")
        targets = {"train": dict(zip(names, asked.amounts, strict=True))}
        for number, (split, held) in enumerate(supply.holdout.items()):
            targets[split] = held.targets
            orders[split] = [_held(job, f"held-{number}-{n}", d) for n, d in enumerate(held.orders)]
        written = {split: write_split(job, pool, folder, split, orders[split]) for split in orders}
    splits = {
        s: describe_split(job, inputs.shards, written[s], orders[s], targets[s]) for s in orders
    }
    manifest = mixtures.MixtureManifest(
        fingerprint=name,
        settings=_resolved(inputs, job.demand, asked, orders["train"]),
        needs=[inputs.tokenizer],
        ledger=supply.ledger,
        warnings=measured.warnings + asked.warnings,
        details=mixtures.MixtureDetails(
            {name: reserve.size for name, reserve in zip(names, reserves, strict=True)},
            supply.longest,
            splits,
            [entry for entry in job.mixture.exclude or [] if entry not in supply.matched],
            borrowed=[*inputs.borrowed.splits],
            files={rule: file.digest for rule, file in inputs.files.items()},
            after=[reading.folder for reading in inputs.readings],
            chain=[stage for last in inputs.readings[-1:] for stage in last.details.chain],
            spent={n: sum(r.spent) for n, r in zip(names, reserves, strict=True) if r.spent},
            thresholds=measured.thresholds,
        ),
    )
    shards, used = list(inputs.shards), set[int]()
    manifest.ledger.read = Amount(sum(job.pooled.values()), sum(entry.tokens for entry in shards))
    for file in (file for of_split in written.values() for file in of_split):
        manifest.files[file.name] = file.record
        manifest.ledger.add("markers", Amount(0, file.markers))
        used.update(file.shards.tolist())
    used.update(_add_borrowed(store, manifest, inputs, shards))
    manifest.ledger.written = sum(manifest.split_sizes().values(), Amount())
    table = adapter_of(ShardList).dump_json(ShardList(shards, sorted(used)), exclude_defaults=True)
    manifest.put(store, SHARD_TABLE, table)
    return manifest


def _held(job: MixJob, file: str, documents: Records) -> Records:
    return segments_of(job, file, documents, np.arange(0, len(documents), _HELD_SEGMENT))


def _resolved(
    inputs: MixtureInputs, demand: Demand, asked: Targets, orders: list[Records]
) -> mixtures.ResolvedMixture:
    """Where the buckets as built differ from those declared, it has both."""
    settings = inputs.settings
    declared = {bucket["name"]: bucket for bucket in settings["buckets"]}
    built = [
        {"name": leaf.name, "share": str(share)}
        | {key: declared[leaf.declared][key] for key in ("passes", "sources")}
        for leaf, share in zip(demand.leaves, asked.shares, strict=True)
    ]
    if built != settings["buckets"]:
        settings |= {"buckets": built, "declared": settings["buckets"]}
    names = {leaf.name for leaf in demand.leaves}
    if others := [name for name in inputs.borrowed.buckets if name not in names]:
        settings["other_buckets"] = others
    if any((order["round"] % 2 == 0).any() for order in orders):
        settings["has_remainders"] = True
    return mixtures.ResolvedMixture(**settings)


def _add_borrowed(
    store: Store,
    manifest: mixtures.MixtureManifest,
    inputs: MixtureInputs,
    shards: list[ShardEntry],
) -> list[int]:
    """Writes those splits, and adds to `shards` what they need. Returns the places of those."""
    borrowed, settings = inputs.borrowed, manifest.settings
    known = {(e.source, e.path, e.fingerprint, e.first_row): n for n, e in enumerate(shards)}
    places = []
    for entry in borrowed.shards:
        places.append(known.get((entry.source, entry.path, entry.fingerprint, entry.first_row), -1))
        if places[-1] < 0:
            places[-1] = len(shards)
            shards.append(entry)
    names = [bucket.name for bucket in settings.buckets] + settings.other_buckets
    buckets = np.array([*map(names.index, borrowed.buckets)])
    for name, (split, given) in borrowed.splits.items():
        documents, start = given.copy(), 0
        documents["shard"] = np.array(places)[given["shard"]]
        documents["bucket"] = buckets[given["bucket"]]
        for file in split.files:
            manifest.put(store, file.name, documents[start : start + file.documents].tobytes())
            start += file.documents
        manifest.details.splits[name] = split
        manifest.ledger.add("shared_holdout", amount_of(documents, "length"))
    return places

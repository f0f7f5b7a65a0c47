"""From the indexes and annotations of shards to a mixture's splits and manifest."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tokassets.base.arrays import Integers, Records
from tokassets.base.errors import DataError
from tokassets.base.findings import Findings
from tokassets.base.printable import some
from tokassets.compute.pool import Pool
from tokassets.compute.shuffle import records_a_task
from tokassets.mixtures import manifest as mixtures
from tokassets.mixtures.borrowing import Borrowed
from tokassets.mixtures.candidates import Frames, PoolReader
from tokassets.mixtures.examples import EdgeExample
from tokassets.mixtures.filters.base import FILTERS, ClusterFilter, DocumentFilter, Filter
from tokassets.mixtures.inputs import MixtureInputs
from tokassets.mixtures.job import MixJob
from tokassets.mixtures.left_out import LEFT_OUT, LEFT_OUT_FILE, MixingLedger
from tokassets.mixtures.merge import WrittenSplit, describe_split, write_split
from tokassets.mixtures.routing import Router, survey
from tokassets.mixtures.selection import segments_of, select, tiers_of
from tokassets.mixtures.supply import Supply, screen
from tokassets.mixtures.targets import Demand, Reserve, Targets
from tokassets.mixtures.validation_bans import Cleared, without_banned
from tokassets.mixtures.weights import leaves_of
from tokassets.reading.spans import amount_of, joined
from tokassets.reading.stream import SHARD_TABLE, ShardEntry, ShardList
from tokassets.store.files import Store, adapter_of
from tokassets.store.manifest import Amount, Ledger
from tokassets.store.scratch import scratch_folder

_HELD_SEGMENT = 1024


@dataclass(frozen=True)
class Measured:
    """A mixture after its filters, with the figures that selection starts from."""

    job: MixJob
    supply: Supply
    reserves: list[Reserve]  # what training may draw on
    thresholds: dict[str, float]
    edges: dict[str, list[EdgeExample]]
    findings: Findings
    validation: Cleared  # that it takes from another mixture
    causes: str  # of what the filters left out, for an empty bucket


def measure(
    store: Store, pool: Pool, scratch: str, inputs: MixtureInputs, chunk: int | None = None
) -> Measured:
    """Prepare the filters, name the buckets, and screen the pool. It writes only to `scratch`."""
    mixture, pooled = inputs.mixture, Counter[str]()
    for entry in inputs.shards:
        pooled[entry.source] += entry.documents
    chunk = chunk or records_a_task(pooled.total())
    tokenizer = inputs.tokenizer if inputs.reads_text_hashes else None
    frames = Frames(store, inputs.framing, inputs.unmarked, tokenizer, inputs.sample_weights)
    reader = PoolReader(
        pool,
        frames,
        scratch,
        inputs.shards,
        inputs.annotations,
        chunk,
        inputs.watched,
        inputs.former,
    )

    by_kind = {kind: [one for one in inputs.filters if type(one) is kind] for kind in FILTERS}
    prepared = {
        kind: kind.prepared(filters, reader) for kind, filters in by_kind.items() if filters
    }
    filters = [one for of_kind in prepared.values() for one in of_kind]
    router = Router(mixture, [one for one in filters if isinstance(one, DocumentFilter)])
    parted = {source for b in mixture.strata.values() if b.by for source in b.sources}
    leaves, questions = leaves_of(
        mixture, reader.map(partial(survey, router), parted), inputs.files
    )
    router = replace(router, leaves=leaves)

    job = MixJob(
        frames, scratch, router, chunk, pooled, [*inputs.borrowed.splits], mixture.match == "prompt"
    )
    for one in filters:
        if isinstance(one, ClusterFilter) and one.has_preference:
            job = replace(job, preferring=one.for_workers())
    supply = screen(job, reader, replace(inputs, filters=filters))
    findings = Findings([], questions)
    for kind, of_kind in prepared.items():
        findings += kind.findings(of_kind, supply.notes, mixture)
    thresholds = {name: least for one in router.filters for name, least in one.thresholds.items()}
    reserves = _cut_to_scale(job, pool, supply) if mixture.simulate else supply.reserves
    is_shared, causes = not mixture.after, _causes(filters, supply.ledger)
    validation = without_banned(inputs.borrowed, filters, reader, is_shared, inputs.doubted_sources)
    findings += validation.findings
    edges = {
        name: examples
        for one in router.filters
        for name, examples in one.edges(supply.notes).items()
    }
    return Measured(job, supply, reserves, thresholds, edges, findings, validation, causes)


def _causes(filters: Sequence[Filter], ledger: Ledger) -> str:
    """Say which settings left documents out, those that left out most first."""
    settings = {"copy_of_holdout": "holdout"} | {one.reason: one.asked_by for one in filters}
    drops = sorted(ledger.dropped.items(), key=lambda item: -item[1].rows)
    said = [
        f"{amount.rows:,} " + (f"by `{settings[why]}`" if why in settings else f"as {why}")
        for why, amount in drops
    ]
    return f"Documents were left out: {some(said)}." if said else ""


def _cut_to_scale(job: MixJob, pool: Pool, supply: Supply) -> list[Reserve]:
    """Leave in `supply` the first documents of each bucket's order, by size / simulate."""
    job, mixture = replace(job, scratch=f"{job.scratch}/simulated"), job.mixture
    cuts = [-(-size * (mixture.size or 0) // (mixture.simulate or 1)) for size in supply.sizes]
    orders = select(job, pool, supply.tiers, supply.reserves, cuts, supply.ledger, "simulate")
    supply.tiers = tiers_of(job, orders)
    return [Reserve(int(order["size"].sum())) for order in orders]


def build_mixture(
    store: Store, pool: Pool, inputs: MixtureInputs, chunk: int | None = None
) -> mixtures.MixtureManifest:
    """Write a mixture's files from indexes and annotations. No token or raw text is read."""
    name = inputs.fingerprint
    folder = f"{mixtures.MixtureManifest.KIND}/{name}"
    with scratch_folder(store) as scratch:
        measured = measure(store, pool, scratch, inputs, chunk)
        job, supply, reserves = measured.job, measured.supply, measured.reserves
        names = [leaf.name for leaf in job.router.leaves]
        hints = [measured.causes, *measured.findings.notes]
        hints += [f"{one.problem}. {one.remedy}" for one in measured.findings.questions]
        asked = job.demand.training(supply.sizes, reserves, " ".join(filter(None, hints)))
        orders = {"train": select(job, pool, supply.tiers, reserves, asked.amounts, supply.ledger)}
        if not any(map(len, orders["train"])):
            remedy = "Raise `size`" if job.mixture.size else "Lower `align`, or add sources"
            raise DataError(f"No whole document fits a size of {sum(asked.amounts):,}. {remedy}.")
        targets = {"train": dict(zip(names, asked.amounts, strict=True))}
        for number, (split, held) in enumerate(supply.holdout.items()):
            targets[split] = held.targets
            orders[split] = [_held(job, f"held-{number}-{n}", d) for n, d in enumerate(held.orders)]
        written = {s: write_split(job, pool, inputs.shards, folder, s, orders[s]) for s in orders}
    splits = {s: describe_split(job, written[s], orders[s], targets[s]) for s in orders}
    manifest = mixtures.MixtureManifest(
        fingerprint=name,
        settings=_resolved(inputs, job.demand, asked, orders["train"]),
        needs=[inputs.tokenizer],
        findings=measured.findings + Findings(asked.notes),
        details=mixtures.MixtureDetails(
            {name: reserve.size for name, reserve in zip(names, reserves, strict=True)},
            supply.longest,
            splits,
            borrowed=[*measured.validation.borrowed.splits],
            files={rule: file.digest for rule, file in inputs.files.items()},
            after=[reading.folder for reading in inputs.readings],
            chain=[stage for last in inputs.readings[-1:] for stage in last.details.chain],
            spent={n: sum(r.spent) for n, r in zip(names, reserves, strict=True) if r.spent},
            thresholds=measured.thresholds,
            handed_on=[*inputs.handed_on],
            edges=measured.edges,
            asked=asked.wished,
        ),
    )
    supply.ledger.read = Amount(sum(job.pooled.values()), sum(e.tokens for e in inputs.shards))
    borrowed, cleared = measured.validation.borrowed, measured.validation.ledger
    add_files(store, manifest, supply.ledger, inputs.shards, [*written.values()], borrowed, cleared)
    return manifest


def add_files(
    store: Store,
    manifest: mixtures.MixtureManifest,
    ledger: MixingLedger,
    pooled: Sequence[ShardEntry],
    written: list[WrittenSplit],
    borrowed: Borrowed,
    cleared: MixingLedger | None = None,
) -> None:
    """List a mixture's own files, write the others, and close its ledger.

    `cleared` has what left the borrowed validation.
    """
    shards, used, cleared = list(pooled), set[int](), cleared or MixingLedger()
    for split in written:
        used.update(np.flatnonzero(split.uses_shard).tolist())
        for file in split.files:
            manifest.files[file.name] = file.record
            ledger.add("markers", Amount(0, file.markers))
    places = _places_among(shards, borrowed.shards)
    used.update(_add_borrowed(store, manifest, ledger, borrowed, places))
    for records in (records for parts in cleared.left_out.values() for records in parts):
        records["shard"] = places[records["shard"]]
    ledger.absorb(cleared)
    ledger.written = sum(manifest.split_sizes().values(), Amount())
    manifest.ledger = ledger.plain()
    if left_out := ledger.recorded():
        manifest.details.left_out.update({why: len(records) for why, records in left_out.items()})
        manifest.put(store, LEFT_OUT_FILE, joined([*left_out.values()], LEFT_OUT).tobytes())
    table = adapter_of(ShardList).dump_json(ShardList(shards, sorted(used)), exclude_defaults=True)
    manifest.put(store, SHARD_TABLE, table)


def _held(job: MixJob, file: str, documents: Records) -> Records:
    return segments_of(job, file, documents, np.arange(0, len(documents), _HELD_SEGMENT))


def _resolved(
    inputs: MixtureInputs, demand: Demand, asked: Targets, orders: list[Records]
) -> mixtures.ResolvedMixture:
    """Return the settings to record.

    Where the buckets as built differ from those declared, both.
    """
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


def _places_among(shards: list[ShardEntry], borrowed: list[ShardEntry]) -> Integers:
    """Return the place of each borrowed shard among `shards`, which gains those that it lacks."""
    known = {(e.source, e.path, e.fingerprint, e.first_row): n for n, e in enumerate(shards)}
    places = []
    for entry in borrowed:
        places.append(known.get((entry.source, entry.path, entry.fingerprint, entry.first_row), -1))
        if places[-1] < 0:
            places[-1] = len(shards)
            shards.append(entry)
    return np.array(places, np.int64)


def _add_borrowed(
    store: Store,
    manifest: mixtures.MixtureManifest,
    ledger: Ledger,
    borrowed: Borrowed,
    places: Integers,
) -> set[int]:
    """Write the borrowed splits. Return the places of the shards that they use."""
    settings, used = manifest.settings, set[int]()
    names = [bucket.name for bucket in settings.buckets] + settings.other_buckets
    buckets = np.array([*map(names.index, borrowed.buckets)])
    for name, (split, given) in borrowed.splits.items():
        documents, start = given.copy(), 0
        documents["shard"] = places[given["shard"]]
        documents["bucket"] = buckets[given["bucket"]]
        for file in split.files:
            manifest.put(store, file.name, documents[start : start + file.documents].tobytes())
            start += file.documents
        manifest.details.splits[name] = split
        ledger.add("shared_holdout", amount_of(documents, "length"))
        used.update(np.unique(documents["shard"]).tolist())
    return used

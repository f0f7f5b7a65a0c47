"""The index of each candidate, from one pass of its mixture's filters.

A candidate is a scale model. A bucket that the full mixture reads once gives the first documents
of its order. One that it repeats is cut to scale first, and then read as often.
"""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial

from tokassets.base.arrays import Records
from tokassets.base.errors import DataError
from tokassets.compute.pool import InlinePool, Pool, Progress, grouped
from tokassets.mixtures.borrowing import borrow
from tokassets.mixtures.inputs import MixtureInputs
from tokassets.mixtures.job import MixJob
from tokassets.mixtures.left_out import MixingLedger
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.mixtures.merge import describe_split, write_split
from tokassets.mixtures.mix import add_files, measure
from tokassets.mixtures.selection import (
    closed_at,
    leading,
    select,
    sorted_orders,
    tiers_of,
    totals_of,
)
from tokassets.mixtures.targets import Reserve
from tokassets.reading.spans import amount_of
from tokassets.store.files import Store
from tokassets.store.manifest import Amount, Ledger
from tokassets.store.scratch import scratch_folder

_ROUNDING = 1e-6  # of passes, by the digits of a share
_MOST_IN_A_TASK = 4


@dataclass(frozen=True)
class Design:
    """What one candidate is to be."""

    number: int
    fingerprint: str
    shares: dict[str, float]  # by bucket
    full_size: int  # of the mixture that it stands for


@dataclass(frozen=True)
class _Shared:
    job: MixJob
    base: MixtureManifest
    size: int
    supplies: list[int]
    orders: list[Records]  # of each bucket, sorted as far as any candidate can reach
    ledger: Ledger  # of all that is not in those


def plan_candidates(
    store: Store,
    pool: Pool,
    inputs: MixtureInputs,
    base: MixtureManifest,
    size: int,
    caps: dict[str, float],
    designs: Sequence[Design],
) -> None:
    """Write and commit a mixture for each design. `base` is the build that `inputs` give."""
    with scratch_folder(store) as scratch:
        measured = measure(store, pool, scratch, inputs)
        job, supply, ledger = measured.job, measured.supply, measured.supply.ledger
        reach = [
            min(reserve.size, math.ceil(caps.get(leaf.name, 0) * size) + job.mixture.align)
            for leaf, reserve in zip(job.router.leaves, supply.reserves, strict=True)
        ]
        orders = sorted_orders(job, pool, supply.tiers, supply.reserves, reach, ledger)[1]
        for held in supply.holdout.values():  # which it takes from `base`, as a borrower does
            ledger.drop("copy_of_holdout", sum(map(amount_of, held.orders), Amount()))
        ledger.read = base.ledger.read
        shared = _Shared(job, base, size, supply.sizes, orders, ledger.plain())
        most = min(_MOST_IN_A_TASK, max(1, len(designs) // pool.workers))
        progress = Progress("Planning candidates", "tokens", len(designs) * size)
        groups = grouped(designs, [1] * len(designs), most)
        for place, _ in pool.start(partial(_plan_all, shared), groups):
            progress.advance(len(groups[place]) * size)


def _plan_all(shared: _Shared, designs: list[Design]) -> None:
    for design in designs:
        manifest = _plan(shared, design)
        if imbalance := manifest.ledger.imbalance():
            raise DataError(f"A check of candidate {design.number} failed: {imbalance}.")
        manifest.commit(shared.job.store)


def _plan(shared: _Shared, design: Design) -> MixtureManifest:
    job, base, store = shared.job, shared.base, shared.job.store
    names = [leaf.name for leaf in job.router.leaves]
    weights = [Fraction(str(design.shares.get(name, 0))) for name in names]
    shares = [weight / sum(weights) for weight in weights]
    asked = job.demand.apportion(shares, shared.size)
    passes = [
        max(1, math.ceil(share * design.full_size / max(1, supply) - _ROUNDING))
        for share, supply in zip(shares, shared.supplies, strict=True)
    ]
    cuts = [
        -(-supply * shared.size // design.full_size) if count > 1 else supply
        for supply, count in zip(shared.supplies, passes, strict=True)
    ]

    ledger = MixingLedger(**vars(deepcopy(shared.ledger)), most=1)
    offered = [*map(leading, shared.orders, map(min, asked, cuts))]
    offered = closed_at(job, offered, cuts, f"cut-{design.number}")
    whole, part = (sum(map(totals_of, orders), Amount()) for orders in (shared.orders, offered))
    ledger.drop("not_selected", Amount(whole.rows - part.rows, whole.tokens - part.tokens))
    reserves = [Reserve(int(order["size"].sum())) for order in offered]
    targets = [min(n, r.within(most)) for n, r, most in zip(asked, reserves, passes, strict=True)]

    tiers, job = tiers_of(job, offered), replace(job, scratch=f"{job.scratch}/{design.number}")
    orders = select(job, InlinePool(), tiers, reserves, targets, ledger) if any(targets) else []
    if not any(map(len, orders)):
        raise DataError(f"No whole document fits candidate {design.number}. Raise `size`.")
    folder = f"{MixtureManifest.KIND}/{design.fingerprint}"
    shards = base.pooled_shards(store)
    written = write_split(job, InlinePool(), shards, folder, "train", orders)
    train = describe_split(job, written, orders, dict(zip(names, asked, strict=True)))
    store.remove_folder(job.scratch)

    buckets = [
        bucket.plain() | {"share": str(share)}
        for bucket, share in zip(base.settings.buckets, shares, strict=True)
    ]
    settings = base.settings.plain() | {"buckets": buckets, "size": shared.size, "holdout": 0}
    if design.full_size != shared.size:
        settings["simulate"] = design.full_size
    borrowed = borrow(store, base)
    supplies = dict(zip(names, cuts, strict=True))
    details = replace(
        base.details, supply=supplies, splits={"train": train}, borrowed=[*borrowed.splits]
    )
    manifest = MixtureManifest(
        fingerprint=design.fingerprint,
        settings=type(base.settings)(**settings),
        needs=base.needs,
        details=replace(details, left_out={}, edges={}),
    )
    add_files(store, manifest, MixingLedger(**vars(ledger.plain())), shards, [written], borrowed)
    return manifest

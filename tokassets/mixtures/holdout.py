"""The validation splits that a mixture chooses from its own pool, by hash."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np

from tokassets.base.arrays import Records, repeats_previous
from tokassets.base.errors import DataError
from tokassets.compute.pool import InlinePool, Pool
from tokassets.compute.shuffle import Dealer, Group, range_of, shuffle
from tokassets.mixtures.closing import WINDOW, choose
from tokassets.mixtures.job import MixJob, Screened
from tokassets.mixtures.match_keys import are_among, match_keys, without_match_keys
from tokassets.mixtures.settings import VALIDATION, EachBucket
from tokassets.reading.spans import joined
from tokassets.store.scratch import GroupedFile, Slice, read_records


@dataclass(frozen=True)
class HeldSplit:
    targets: dict[str, int]  # by bucket
    orders: list[Records]  # likewise


def hold_out(job: MixJob, sifted: list[Screened]) -> dict[str, HeldSplit]:
    """Return each bucket's distinct texts with the lowest hashes, whatever the seed and the
    size.
    """
    mixture, leaves, files = job.mixture, job.router.leaves, [result.file for result in sifted]
    splits = {}
    if isinstance(mixture.holdout, EachBucket):
        size = -(-mixture.holdout.each_bucket // mixture.align) * mixture.align
        for name, group in groupby(range(len(leaves)), lambda place: leaves[place].declared):
            if (split := f"{VALIDATION}_{name}") not in job.inherited:
                splits[split] = HeldSplit({name: size}, [_lowest(job, files, name, [*group], size)])
    elif mixture.own_splits and VALIDATION not in job.inherited:
        sizes = job.demand.holdout(np.sum([result.sizes for result in sifted], axis=0).tolist())
        targets = {leaf.name: size for leaf, size in zip(leaves, sizes, strict=True)}
        orders = [_lowest(job, files, leaves[n].name, [n], size) for n, size in enumerate(sizes)]
        splits[VALIDATION] = HeldSplit(targets, orders)
    for name, held in splits.items():
        if not any(map(len, held.orders)):
            size, of = sum(held.targets.values()), "" if name == VALIDATION else f" for {name}"
            raise DataError(f"No whole document fits a holdout of {size:,}{of}. Raise it.")
    return splits


def _lowest(
    job: MixJob, files: list[GroupedFile], name: str, leaves: list[int], target: int
) -> Records:
    """Return the lowest texts of consecutive `leaves`. `files` are ascending ranges of keys."""
    slices = (file.between(leaves[0], leaves[-1] + 1) for file in files)
    lowest = np.empty(0, dtype=job.compared)
    sizes, enough = job.sizes(lowest), 16 * WINDOW
    while len(lowest) < enough and (batch := _next_slices(slices, min(job.chunk, enough))):
        documents = read_records(job.store, batch, job.compared)
        if len(leaves) > 1:
            documents = documents.take(np.lexsort(match_keys(documents)[::-1]))
        lowest = joined(
            [lowest, documents.compress(~repeats_previous(*match_keys(documents)))], job.compared
        )
        sizes = job.sizes(lowest)
        enough = int(np.searchsorted(np.cumsum(sizes), target, side="right")) + 16 * WINDOW
    if sizes.sum() < target:
        texts = "unread texts" if job.mixture.after else "texts"
        raise DataError(
            f"The holdout needs {target:,} {job.mixture.unit_name} of bucket {name!r}, whose "
            f"distinct {texts} have {sizes.sum():,}. "
            "Lower `holdout`, or add sources."
        )
    held = lowest[:enough].compress(choose(sizes[:enough], target))
    return held if job.mixture.shuffle else held.take(np.argsort(held["key"]))


def _next_slices(slices: Iterator[Slice], documents: int) -> list[Slice]:
    """Take slices until they have so many documents."""
    batch = []
    for name, start, stop in slices:
        batch.append((name, start, stop))
        if (documents := documents - (stop - start)) <= 0:
            break
    return batch


def withhold(
    job: MixJob, pool: Pool, sifted: list[Screened], splits: dict[str, HeldSplit]
) -> list[Screened]:
    """Take every copy of a held-out text, in any bucket, out of each range of keys."""
    held = joined([part for split in splits.values() for part in split.orders], job.compared)
    deal, folder = partial(_deal_held, len(sifted)), f"{job.scratch}/held"
    groups = shuffle(InlinePool(), job.store, folder, job.compared, deal, [held]).groups(
        len(sifted)
    )
    tasks = [(number, sifted[number].file, group) for number, group in enumerate(groups)]
    return pool.map(partial(_without_held, job), tasks)


def _deal_held(ranges: int, dealer: Dealer, held: Records) -> None:
    dealer.deal(held, range_of(held["match_high"], ranges))


def _without_held(job: MixJob, task: tuple[int, GroupedFile, Group]) -> Screened:
    (number, file, group), ledger = task, job.ledger()
    documents, held = (
        read_records(job.store, [(file.name, 0, len(file))], job.compared),
        group.read(),
    )
    is_held = are_among(match_keys(documents), match_keys(held))
    removed = documents.compress(is_held)
    places = [(one["shard"].astype(np.uint64), one["row"]) for one in (removed, held)]
    ledger.leave_out("copy_of_holdout", removed.compress(~are_among(*places)))
    return job.leave(f"training-{number}", without_match_keys(documents.compress(~is_held)), ledger)

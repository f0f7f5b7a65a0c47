"""From shards to each bucket's supply: through the filters, less the holdout and what was read.

1. Each task admits a chunk of the shards: the filters of documents route them to their buckets.
2. If texts are compared, the documents are shuffled by their match keys. Each task then sifts one
   range of keys through the filters of groups, and sets aside what earlier stages read. A filter
   of clusters first sees what the others leave, and then judges in a second sifting.
3. The holdout is chosen, and its copies leave the pool. Pairs are first shuffled again, by prompt.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import cast

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, Records
from tokassets.compute.pool import A
from tokassets.compute.shuffle import Dealer, Group, range_of, shuffle
from tokassets.mixtures.candidates import PoolReader, ShardSlice, shard_tasks
from tokassets.mixtures.continuing import leave_by_use, shuffle_uses
from tokassets.mixtures.filters.base import ClusterFilter, GroupFilter, Sifted, SortedGroup
from tokassets.mixtures.filters.copies import CopiesOfBorrowed
from tokassets.mixtures.holdout import HeldSplit, hold_out, withhold
from tokassets.mixtures.inputs import MixtureInputs
from tokassets.mixtures.job import MixJob, Screened
from tokassets.mixtures.left_out import MixingLedger
from tokassets.mixtures.match_keys import (
    PromptLinks,
    match_keys,
    prompt_links,
    with_match_keys,
    with_preference,
    without_match_keys,
)
from tokassets.mixtures.noticed import Noticed
from tokassets.mixtures.routing import NOWHERE, Routed
from tokassets.mixtures.selection import Tier
from tokassets.mixtures.targets import Reserve
from tokassets.mixtures.text_lists import KeysTask, prompts_of
from tokassets.mixtures.usage import USE, origin_keys
from tokassets.reading.origins import RowKeys
from tokassets.reading.spans import DOCUMENT, joined
from tokassets.store.scratch import GroupedFile, read_records

# A text that a filter compares the pool with. `list` is the place of its list among all filters'.
_OTHER_TEXT = np.dtype([("match_high", "<u8"), ("match_low", "<u8"), ("list", "<u4")])


@dataclass
class Supply:
    tiers: list[Tier]
    reserves: list[Reserve]
    longest: int  # in tokens
    ledger: MixingLedger  # the drops so far
    notes: Noticed
    holdout: dict[str, HeldSplit] = field(default_factory=dict)

    @property
    def sizes(self) -> list[int]:
        return [reserve.size for reserve in self.reserves]


@dataclass(frozen=True)
class _Sifting:
    """What the tasks that sift ranges of keys share."""

    filters: list[GroupFilter]  # without their lists
    lists: list[tuple[int, str]]  # each list's filter, by its place, and its name there
    places: RowKeys
    keeps_keys: bool  # for a later step that compares the documents too


def screen(job: MixJob, reader: PoolReader, inputs: MixtureInputs) -> Supply:
    """Return the supply that is left by `inputs.filters`, which must be prepared."""
    pool, ledger, notes = reader.pool, MixingLedger(), Noticed()

    def counted(results: list[A]) -> list[A]:
        for result in cast(list[Routed | Screened], results):
            ledger.absorb(result.ledger)
            notes.update(result.notes)
        return results

    chunks = shard_tasks(inputs.shards, inputs.annotations, job.chunk)
    of_clusters = [one for one in inputs.filters if isinstance(one, ClusterFilter)]
    filters = [one for one in inputs.filters if isinstance(one, GroupFilter)]
    filters = [one for one in filters if not isinstance(one, ClusterFilter)]
    are_late = [inputs.holds_out_prompts and isinstance(f, CopiesOfBorrowed) for f in filters]
    late = [*compress(filters, are_late)]
    filters = [one for one, is_late in zip(filters, are_late, strict=True) if not is_late]
    if filters or inputs.readings or (job.mixture.holdout and not inputs.holds_out_prompts):
        ranges = job.chunks_for(_records_compared(inputs, filters))
        deal = partial(_admit_by_key, job, ranges)
        admitted = shuffle(pool, job.store, f"{job.scratch}/admitted", job.compared, deal, chunks)
        counted(admitted.results)
        groups, evidence = admitted.groups(ranges), {}
        for number, one in enumerate(of_clusters):
            first = replace(job, scratch=f"{job.scratch}/before-{number}")
            left = counted(_sift_all(first, reader, None, filters, groups))
            groups = [Group.of_file(job.store, job.compared, result.file) for result in left]
            informed = one.informed(Sifted(reader, groups, _declared_places(job)))
            filters, evidence[one.reason] = [replace(informed, left_out=None)], informed.left_out
        results = counted(_sift_all(job, reader, inputs, filters, groups))
        ledger.left_out |= {
            why: [records] for why, records in evidence.items() if records is not None
        }
    else:
        results = counted(pool.map(partial(_admit_by_bucket, job), [*enumerate(chunks)]))

    begun = [Tier([file], round) for one in results for round, file in one.begun.items()]
    used = [result.begun_sizes for result in results if result.begun_sizes is not None]
    longest = max((result.longest for result in results), default=0)
    if inputs.holds_out_prompts:
        job = replace(job, by_prompt=True)
        results = counted(_sift_by_prompt(job, reader, replace(inputs, readings=()), late, results))
    if holdout := hold_out(job, results):
        results = counted(withhold(job, pool, results, holdout))
        for name, split in holdout.items():
            holdout[name] = replace(split, orders=[*map(without_match_keys, split.orders)])

    sizes = np.zeros((max(map(len, used), default=1), job.buckets), dtype=np.int64)
    for rows in (*used, *(result.sizes[None] for result in results)):
        sizes[: len(rows)] += rows
    reserves = [Reserve(size, spent) for size, *spent in sizes.T.tolist()]
    tiers = [Tier([result.file]) for result in results] + begun
    return Supply(tiers, reserves, longest, ledger, notes, holdout)


def _records_compared(inputs: MixtureInputs, filters: list[GroupFilter]) -> int:
    pooled = sum(entry.documents for entry in inputs.shards)
    others = sum(texts.documents for one in filters for texts in one.others.values())
    used = sum(file.bytes for reading in inputs.readings for file in reading.uses.values())
    return pooled + others + used // USE.itemsize


def _with_order_keys(
    job: MixJob, part: ShardSlice, documents: Records, declared: Integers
) -> Records:
    """Give each its `key`. Unshuffled, that is its place in its bucket's sources, spread out."""
    mixture, entry = job.mixture, part.entry
    if mixture.shuffle:
        documents["key"] = RowKeys(mixture.seed, [(entry.source, entry)]).of(documents, 0)
        return documents
    ordinals = np.arange(part.start, part.stop, dtype=np.uint64) + np.uint64(part.before)
    for place, bucket in enumerate(mixture.strata.values()):
        if entry.source in bucket.sources:
            counts = [job.pooled.get(source, 0) for source in bucket.sources]
            before, in_bucket = sum(counts[: bucket.sources.index(entry.source)]), declared == place
            stride = np.uint64((2**64 - 1) // sum(counts))
            documents["key"][in_bucket] = (ordinals[in_bucket] + np.uint64(before)) * stride
    return documents


def _admit(job: MixJob, parts: list[ShardSlice]) -> tuple[Records, Routed]:
    """Return the documents that a bucket takes, with their preference if the job has one."""
    routed, kept = Routed(job.ledger()), []
    for part in parts:
        opened = job.frames.open(part)
        declared, leaves = job.router.route(candidates := opened.candidates(), routed)
        documents = _with_order_keys(job, part, opened.documents(), declared)
        documents["bucket"], is_taken = leaves, leaves != NOWHERE
        if job.preferring:
            documents = with_preference(documents, job.preferring.preference(candidates))
        kept.append(documents if is_taken.all() else documents.compress(is_taken))
    return joined(kept, job.compared if job.preferring else DOCUMENT), routed


def _admit_by_bucket(job: MixJob, task: tuple[int, list[ShardSlice]]) -> Screened:
    number, parts = task
    documents, routed = _admit(job, parts)
    return replace(job.leave(f"admitted-{number}", documents, routed.ledger), notes=routed.notes)


def _admit_by_key(job: MixJob, ranges: int, dealer: Dealer, parts: list[ShardSlice]) -> Routed:
    documents, routed = _admit(job, parts)
    if not job.preferring:
        prompts = prompts_of(parts) if job.by_prompt else None
        documents = with_match_keys(job.store, documents, prompts)
    dealer.deal(documents, range_of(documents["match_high"], ranges))
    return routed


def _sift_all(
    job: MixJob,
    reader: PoolReader,
    inputs: MixtureInputs | None,
    filters: list[GroupFilter],
    admitted: list[Group],
) -> list[Screened]:
    """Sift each range. With no `inputs`, another sifting follows, and nothing is set aside."""
    pool, ranges, readings = reader.pool, len(admitted), inputs.readings if inputs else ()
    lists = [(place, name) for place, one in enumerate(filters) for name in one.others]
    parts = [
        (number, task)
        for number, (place, name) in enumerate(lists)
        for task in filters[place].others[name].tasks(reader, job.by_prompt)
    ]
    deal = partial(_deal_others, ranges)
    others = shuffle(pool, job.store, f"{job.scratch}/others", _OTHER_TEXT, deal, parts)
    uses = shuffle_uses(job, pool, readings, ranges)
    places = origin_keys(inputs.shards if inputs and readings else [])
    is_by_prompt_next = inputs and inputs.holds_out_prompts and not job.by_prompt
    keeps_keys = inputs is None or bool(job.mixture.own_splits and not is_by_prompt_next)
    sifting = _Sifting([replace(one, others={}) for one in filters], lists, places, keeps_keys)
    tasks = zip(range(ranges), admitted, others.groups(ranges), uses, strict=True)
    return pool.map(partial(_sift, job, sifting), [*tasks])


def _sift_by_prompt(
    job: MixJob,
    reader: PoolReader,
    inputs: MixtureInputs,
    filters: list[GroupFilter],
    results: list[Screened],
) -> list[Screened]:
    """Shuffle what has passed so far by its prompts, and sift it through more filters."""
    job, ranges = replace(job, scratch=f"{job.scratch}/prompts"), max(1, len(results))
    deal = partial(_deal_by_prompt, job, prompt_links(inputs.shards, inputs.annotations), ranges)
    files = [result.file for result in results]
    dealt = shuffle(reader.pool, job.store, f"{job.scratch}/dealt", job.compared, deal, files)
    return _sift_all(job, reader, inputs, filters, dealt.groups(ranges))


def _deal_by_prompt(
    job: MixJob, prompts: PromptLinks, ranges: int, dealer: Dealer, file: GroupedFile
) -> None:
    documents = read_records(job.store, [file.whole], DOCUMENT)
    documents = with_match_keys(job.store, documents, prompts)
    dealer.deal(documents, range_of(documents["match_high"], ranges))


def _deal_others(ranges: int, dealer: Dealer, part: tuple[int, KeysTask]) -> None:
    number, read_keys = part
    high, low = read_keys()
    texts = np.empty(len(high), _OTHER_TEXT)
    texts["match_high"], texts["match_low"], texts["list"] = high, low, number
    dealer.deal(texts, range_of(high, ranges))


def _sift(job: MixJob, sifting: _Sifting, task: tuple[int, Group, Group, Group]) -> Screened:
    number, admitted, other_texts, uses = task
    documents, others = _by_match_key(job, admitted.read()), other_texts.read()
    ledger, notes = job.ledger(), Noticed()
    for place, one in enumerate(sifting.filters):
        its_lists = {
            name: match_keys(others.compress(others["list"] == list_number))
            for list_number, (owner, name) in enumerate(sifting.lists)
            if owner == place
        }
        rejected = one.rejects(SortedGroup(documents, its_lists, notes))
        if rejected.any():
            ledger.leave_out(one.reason, documents.compress(rejected))
            documents = documents.compress(~rejected)
    if not sifting.keeps_keys:
        documents = without_match_keys(documents)
    screened = leave_by_use(job, number, documents, uses.read(), sifting.places, ledger)
    return replace(screened, notes=notes)


def _declared_places(job: MixJob) -> NDArray[np.uint16]:
    places = {name: place for place, name in enumerate(job.mixture.strata)}
    return np.array([places[leaf.declared] for leaf in job.router.leaves], dtype=np.uint16)


def _by_match_key(job: MixJob, documents: Records) -> Records:
    """Sort stably by match key, preference and declared bucket. Copies keep their shards' order."""
    high, low = match_keys(documents)
    keys = [_declared_places(job)[documents["bucket"]], low, high]
    if job.by_prompt:  # a second shuffle has lost that order
        keys[:0] = [documents["row"], documents["shard"]]
    elif job.preferring:
        keys.insert(1, -documents["preference"])
    return documents.take(np.lexsort(keys))

"""Turns how far a run got in a build into uses: which slices of which texts it read, and when."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokassets.base.arrays import Integers
from tokassets.base.errors import DataError, RecipeError
from tokassets.base.findings import Question
from tokassets.base.printable import some
from tokassets.compute.pool import Pool, grouped
from tokassets.compute.shuffle import Dealer, Group, shuffle
from tokassets.continuation.builds import Build, indexes_of
from tokassets.continuation.megatron_cache import MegatronCache
from tokassets.exports.format import ExportManifest
from tokassets.mixtures.manifest import MixtureManifest, sums_by
from tokassets.mixtures.settings import MAX_PASSES
from tokassets.mixtures.usage import (
    TIMES,
    USE,
    USE_TIME,
    USES,
    HowFar,
    StageRead,
    UsageDetails,
    UsageManifest,
    UsedShards,
    origin_keys,
)
from tokassets.reading.spans import PADDING
from tokassets.reading.stream import IndexAddress, IndexManifest, ShardEntry, ShardTable, Stream
from tokassets.reading.text_hashes import with_hashes
from tokassets.store.files import Store
from tokassets.store.manifest import FileRecord, record_of
from tokassets.store.scratch import scratch_folder
from tokassets.store.shard_file import Shard

_SPANS = 1 << 18  # about as many in one task. Readings of format 3 rest on this number
# A slice of a document that the run read, on its way to the task that has its shard.
_READ_SPAN = np.dtype(
    [(name, "<u8") for name in ("row", "sample")]
    + [(name, "<u4") for name in ("shard", "body", "begins", "start", "length", "times_read")]
)


class Reach(NamedTuple):
    """How far a run got in a build: so many rows in order, or samples of a Megatron cache."""

    rows: int | None = None  # with no cache, None means all of them
    cache: MegatronCache | None = None
    samples: int = 0


@dataclass(frozen=True)
class _Passage:
    """Consecutive rows of one epoch, or slices of them that a scratch file lists."""

    index: IndexAddress
    epoch: int
    start: int
    stop: int
    times: int = 1
    slices: str | None = None


class _Dealt(NamedTuple):
    by_bucket: Integers  # tokens
    between: int  # the tokens of no document


def shard_groups(table: ShardTable) -> list[range]:
    """Return the places of the shards that share a file of uses."""
    groups = grouped(range(len(table.shards)), [entry.documents for entry in table.shards], _SPANS)
    return [range(group[0], group[-1] + 1) for group in groups]


@lru_cache(1)
def _stream(index: IndexAddress, epoch: int) -> Stream:
    return index.stream("train", epoch)


def _deal_spans(firsts: Integers, dealer: Dealer, passage: _Passage) -> _Dealt:
    """Deal a passage's spans by shard. `firsts` has the place of each group's first shard."""
    stream = _stream(passage.index, passage.epoch)
    if passage.slices:
        listed = np.frombuffer(passage.index.store.read(passage.slices), np.int64)
        rows, starts, stops, samples = listed.reshape(-1, 4).T
        if rows.max() >= passage.stop - passage.start:
            raise DataError("The cache names more documents than the export has.")
        spans, places = stream.take(rows + passage.start).cut(starts, stops)
        samples = samples[places]
    else:
        taken = stream.rows(passage.start, passage.stop)
        numbers = passage.epoch * len(stream) + np.arange(passage.start, passage.stop)
        spans, samples = taken.spans, np.repeat(numbers, np.diff(taken.bounds))
    is_text = spans["shard"] < PADDING
    between, spans = int(spans["length"][~is_text].sum()), spans.compress(is_text)
    read = np.empty(len(spans), _READ_SPAN)
    for name in ("row", "shard", "body", "begins", "start", "length"):
        read[name] = spans[name]
    read["times_read"], read["sample"] = passage.times, samples[is_text]
    dealer.deal(read, firsts.searchsorted(spans["shard"], side="right") - 1)
    tokens = sums_by(spans["bucket"], spans["length"], len(stream.table.bucket_names))
    return _Dealt(tokens * passage.times, between * passage.times)


class _Named(NamedTuple):
    files: dict[str, FileRecord]
    by_source: Counter[str]  # tokens


def _name_texts(
    store: Store, tokenizer: str, folder: str, task: tuple[str, int, list[ShardEntry], Group]
) -> _Named:
    """Write the uses of one group of shards, in an order that only what was read decides."""
    stem, first, shards, group = task
    spans = group.read()
    order = ("sample", "times_read", "length", "start", "row", "shard")
    spans = spans.take(np.lexsort([spans[name] for name in order]))
    spans["shard"] -= first
    uses, by_source = np.zeros(len(spans), dtype=USE), Counter[str]()
    edges = spans["shard"].searchsorted(range(len(shards) + 1)).tolist()
    for entry, (start, stop) in zip(shards, pairwise(edges), strict=True):
        if start < stop:
            index = with_hashes(store, tokenizer, entry, Shard.open(store, entry).index())
            part = spans[start:stop]
            at = index["row"].searchsorted(part["row"] - np.uint64(entry.first_row))
            for field, known in (("hash_high",) * 2, ("hash_low",) * 2, ("body", "length")):
                uses[field][start:stop] = index[known][at]
            by_source[entry.source] += int(part["length"].astype(np.int64) @ part["times_read"])
    times = np.empty(len(spans), USE_TIME)
    is_past_body = spans["start"] + spans["length"] > spans["begins"] + spans["body"]
    times["sample"] = spans["sample"]
    times["is_ended"] = is_past_body & (spans["body"] < uses["body"])
    uses["start"], uses["length"] = spans["start"], spans["length"] - times["is_ended"]
    uses["times"], uses["origin"] = (
        spans["times_read"],
        origin_keys(shards).of(spans, spans["shard"]),
    )
    files = {}
    for name, content in ((stem + USES, uses.tobytes()), (stem + TIMES, times.tobytes())):
        store.write(f"{folder}/{name}", content, durable=True)
        files[name] = record_of(content)
    return _Named(files, by_source)


class Recorder:
    """Records one stage of a run. Its files go into `folder`, and `manifest` lists them."""

    def __init__(self, store: Store, pool: Pool, manifest: UsageManifest, folder: str) -> None:
        self._store, self._pool = store, pool
        self._manifest, self._folder = manifest, folder

    def record(self, label: str, build: Build, reach: Reach) -> UsageManifest:
        store, manifest = self._store, self._manifest
        main = MixtureManifest.load(store, manifest.details.mixture)
        passages: dict[str, list[_Passage]] = defaultdict(list, {main.folder: []})  # by mixture
        stages, between = [], 0
        with scratch_folder(store) as scratch:
            due = None
            if reach.cache:
                due = self._add_sampled(passages, reach.cache, reach.samples, main, scratch)
            else:
                passages[main.folder] += _in_order(store, build, reach.rows, main)
            for number, (folder, of_mixture) in enumerate(passages.items()):
                mixture = MixtureManifest.load(store, folder)
                stage, others = self._of_mixture(number, mixture, of_mixture, scratch)
                stages.append(stage)
                between += others
        counted = between + sum(sum(stage.tokens.values()) for stage in stages)
        if due not in (None, counted):
            raise DataError(
                f"The samples should hold {due:,} tokens, and give {counted:,} in {build.name}. "
                "The cache is of other data that had the same path."
            )
        blended = [MixtureManifest.load(store, folder) for folder in [*passages][1:]]
        earlier = [folder for one in (*blended, main) for folder in one.details.after]
        manifest.needs = [*dict.fromkeys([*manifest.needs, *passages, *earlier])]
        manifest.details = replace(
            manifest.details,
            earlier=[*dict.fromkeys(earlier)],
            chain=[*main.details.chain, _as_one(label, stages)],
            blended=[mixture.folder for mixture in blended],
            tokens_between=between,
        )
        return manifest

    def _of_mixture(
        self, number: int, mixture: MixtureManifest, passages: list[_Passage], scratch: str
    ) -> tuple[StageRead, int]:
        """Write the uses of one mixture's documents. Return its figures, and the tokens of none."""
        store, table = self._store, mixture.table(self._store)
        groups = shard_groups(table)
        deal = partial(_deal_spans, np.array([group.start for group in groups]))
        spans = shuffle(self._pool, store, f"{scratch}/spans-{number}", _READ_SPAN, deal, passages)
        tasks = []
        for place, (shards, group) in enumerate(
            zip(groups, spans.groups(len(groups)), strict=True)
        ):
            if len(group):
                stem = f"{number}-{place:05}"
                tasks.append((stem, shards.start, table.shards[shards.start : shards.stop], group))
                used = UsedShards(mixture.folder, shards.start, shards.stop)
                self._manifest.details.shards[stem + USES] = used
        by_source = Counter[str]()
        for named in self._pool.map(
            partial(_name_texts, store, table.tokenizer_folder, self._folder), tasks
        ):
            self._manifest.files |= named.files
            by_source += named.by_source
        nothing = np.zeros(len(table.bucket_names), dtype=np.int64)
        tokens = sum((dealt.by_bucket for dealt in spans.results), nothing).tolist()
        stage = mixture.stage_read("", dict(zip(table.bucket_names, tokens, strict=True)))
        between = sum(dealt.between for dealt in spans.results)
        return replace(stage, sources=dict(sorted(by_source.items()))), between

    def _add_sampled(
        self,
        passages: dict[str, list[_Passage]],
        cache: MegatronCache,
        count: int,
        main: MixtureManifest,
        scratch: str,
    ) -> int:
        """Add what Megatron's first samples read. Return how many tokens that must be."""
        store, due, written, others = self._store, 0, 0, []
        for member in cache.read_before(count):
            indexes = indexes_of(store, member.origin) if member.origin else []
            if not (member.part and indexes and _is_alike(store, indexes[-1], main)):
                others.append(member)
                continue
            if (part := member.part).split != "train":
                raise DataError(f"The run trained on {member.prefix}, which is validation.")
            passage = _Passage(indexes[0].address(store), part.epoch, part.start, part.stop)
            for slices in member.slices():
                store.write(name := f"{scratch}/slices-{written}", slices.tobytes())
                passages[indexes[-1].folder].append(replace(passage, slices=name))
                written += 1
            due += member.tokens
        if others:
            prefixes = some([member.prefix for member in others], 3)
            problem = (
                f"{sum(member.samples for member in others):,} of the {count:,} samples are of "
                f"other data ({prefixes}), and what they read is not counted"
            )
            self._manifest.findings.questions.append(Question("other_data", problem))
        return due


def _is_alike(store: Store, other: IndexManifest, main: MixtureManifest) -> bool:
    """Say whether a place in a document of one mixture is the same place in the other's."""
    assert isinstance(other, MixtureManifest)
    tokenizers = {one.table(store).tokenizer.text_key for one in (other, main)}
    return len(tokenizers) == 1 and other.settings.begin == main.settings.begin


def _as_one(label: str, stages: list[StageRead]) -> StageRead:
    """Return the figures of the mixtures of a blend. Later ones' buckets get their numbers."""
    tokens, passes, sources = dict[str, int](), dict[str, float](), Counter[str]()
    before: dict[str, float] = {}
    for number, stage in enumerate(stages, 1):
        suffix = f" ({number})" if number > 1 else ""
        tokens |= {name + suffix: count for name, count in stage.tokens.items()}
        passes |= {name + suffix: count for name, count in stage.passes.items()}
        before |= {name + suffix: count for name, count in stage.passes_before.items()}
        sources.update(stage.sources)
    return StageRead(label, tokens, passes, dict(sources), before)


def _in_order(
    store: Store, build: Build, rows: int | None, mixture: MixtureManifest
) -> Iterator[_Passage]:
    """Yield the passages that were read. Finished epochs have the same tokens, and count as one."""
    index, export = build.indexes(store)[0], build.manifest
    size = index.split_sizes()["train"]
    written = export.settings.epochs if isinstance(export, ExportManifest) else None
    epochs, rest = (written or 1, 0) if rows is None else divmod(rows, size.rows)
    if rows and rows > size.rows * (written or MAX_PASSES):
        remedy = "If the trainer went round again, name the packing, or give it more `epochs`"
        raise RecipeError(
            f"{build.key} has {size.rows * (written or 1):,} rows, and `rows` is {rows:,}. "
            f"{remedy if written else f'That is over {MAX_PASSES:,} epochs'}."
        )
    documents = mixture.details.splits["train"].documents
    step = max(1, _SPANS * size.rows // (size.rows + documents))
    for epoch, count, times in ((0, size.rows if epochs else 0, epochs), (epochs, rest, 1)):
        for start in range(0, count, step):
            yield _Passage(index.address(store), epoch, start, min(start + step, count), times)


def empty_reading(store: Store, build: Build, name: str, settings: HowFar) -> UsageManifest:
    """Return the manifest of a reading of `build`, with no files yet."""
    if not (indexes := build.indexes(store)):
        raise DataError(f"The mixture of {build.name} is gone from the store.")
    details = UsageDetails(indexes[-1].folder, [])
    needs = [build.manifest.folder]
    return UsageManifest(fingerprint=name, settings=settings, needs=needs, details=details)

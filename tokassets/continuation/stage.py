"""The asset `read/MIXTURE`: what a run had read of an earlier build when this mixture took over."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tokassets.base.arrays import Integers
from tokassets.base.errors import DataError, RecipeError
from tokassets.base.findings import Findings, Question
from tokassets.base.printable import some
from tokassets.base.settings import SettingError, locate, no_such
from tokassets.compute.pool import Pool, grouped
from tokassets.compute.shuffle import Dealer, Group, shuffle
from tokassets.continuation.builds import Build, find_build
from tokassets.continuation.megatron_cache import MegatronCache
from tokassets.exports.format import FORMATS, ExportManifest
from tokassets.exports.formats.megatron import Megatron
from tokassets.exports.stage import ExportStage
from tokassets.mixtures.after import After
from tokassets.mixtures.chain import ContinuationStage
from tokassets.mixtures.manifest import MixtureManifest, sums_by
from tokassets.mixtures.settings import MAX_PASSES
from tokassets.mixtures.stage import MixtureStage
from tokassets.mixtures.usage import USE, UsageDetails, UsageManifest, origin_keys
from tokassets.packings.stage import PackingStage
from tokassets.reading.spans import PADDING
from tokassets.reading.stream import IndexAddress, IndexManifest, ShardEntry, Stream
from tokassets.reading.text_hashes import with_hashes
from tokassets.recipe.outcome import Made, StoredUnit
from tokassets.recipe.pages import Metadata, Table, code
from tokassets.recipe.stage import AnyStage, Context
from tokassets.store.files import Store
from tokassets.store.manifest import Amount, FileRecord, fingerprint, record_of
from tokassets.store.scratch import scratch_folder
from tokassets.store.shard_file import Shard

_SPANS = 1 << 18  # about as many in one task
# A slice of a document that the run read, on its way to the task that has its shard.
_READ_SPAN = np.dtype(
    [("row", "<u8"), *((n, "<u4") for n in ("shard", "body", "start", "length", "times_read"))]
)


@dataclass(frozen=True)
class _Passage:
    """Consecutive rows of one epoch, or slices of them that a scratch file lists."""

    epoch: int
    start: int
    stop: int
    times: int = 1
    slices: str | None = None


@dataclass(frozen=True)
class _ReadJob:
    index: IndexAddress
    firsts: Integers  # the place of each group's first shard


@lru_cache(1)
def _stream(index: IndexAddress, epoch: int) -> Stream:
    return index.stream("train", epoch)


def _deal_spans(job: _ReadJob, dealer: Dealer, passage: _Passage) -> tuple[Integers, int]:
    """Deal a passage's spans by shard. Return its tokens by bucket, and its tokens in all."""
    store = job.index.store
    stream = _stream(job.index, passage.epoch)
    if passage.slices:
        rows, starts, stops = np.frombuffer(store.read(passage.slices), np.int64).reshape(-1, 3).T
        if rows.max() >= passage.stop - passage.start:
            raise DataError("The cache names more documents than the export has.")
        spans = stream.take(rows + passage.start).cut(starts, stops)
    else:
        spans = stream.rows(passage.start, passage.stop).spans
    total = int(spans["length"].sum())
    spans = spans.compress(spans["shard"] < PADDING)
    tokens = sums_by(spans["bucket"], spans["length"], len(stream.table.bucket_names))
    read = np.empty(len(spans), _READ_SPAN)
    for name in ("row", "shard", "body", "start", "length"):
        read[name] = spans[name]
    read["times_read"] = passage.times
    dealer.deal(read, job.firsts.searchsorted(spans["shard"], side="right") - 1)
    return tokens * passage.times, total


def _name_texts(
    store: Store,
    tokenizer: str,
    folder: str,
    task: tuple[str, list[tuple[int, ShardEntry]], Group],
) -> FileRecord:
    """Write the uses of one group of shards, in an order that only what was read decides."""
    name, shards, group = task
    spans = group.read()
    spans = spans.take(
        np.lexsort([spans[n] for n in ("times_read", "length", "start", "row", "shard")])
    )
    uses = np.zeros(len(spans), dtype=USE)
    uses["times"] = spans["times_read"]
    for field in ("body", "start", "length"):
        uses[field] = spans[field]
    edges = spans["shard"].searchsorted([*(place for place, _ in shards), PADDING]).tolist()
    for (_, entry), start, stop in zip(shards, edges, edges[1:], strict=False):
        if start < stop:
            index = with_hashes(store, tokenizer, entry, Shard.open(store, entry).index())
            part = spans[start:stop]
            at = index["row"].searchsorted(part["row"] - np.uint64(entry.first_row))
            for field in ("hash_high", "hash_low"):
                uses[field][start:stop] = index[field][at]
    spans["shard"] -= shards[0][0]
    uses["origin"] = origin_keys([entry for _, entry in shards]).of(spans, spans["shard"])
    store.write(f"{folder}/{name}", content := uses.tobytes(), durable=True)
    return record_of(content)


class EarlierRun(NamedTuple):
    build: Build
    cache: MegatronCache | None
    manifest: UsageManifest  # as it is stored, or with no files yet


class ReadStage(ContinuationStage[EarlierRun]):
    prefix = "read"
    noun = "`after` of mixture"
    manifest_type = UsageManifest
    rows_are = "spans"
    has_ledger = False
    settings: After

    @cached_property
    def _build(self) -> str:
        """What `after` names, as `KEY` or `KEY@NAME`."""
        build = self.settings.build
        return build if "/" in build.partition("@")[0] else f"{MixtureStage.prefix}/{build}"

    @cached_property
    def _readable(self) -> dict[str, AnyStage]:
        """The stages of the recipe that a trainer can read, by key."""
        stages: list[AnyStage] = [*self.project.entries(MixtureStage).values()]
        stages += self.project.entries(PackingStage).values()
        stages += self.project.entries(ExportStage).values()
        return {stage.key: stage for stage in stages}

    @cached_property
    def inputs(self) -> list[AnyStage]:
        if "@" in self._build:
            return []
        if self._build not in self._readable:
            name = self.settings.build
            if "/" in name:
                raise SettingError(
                    no_such("mixture, packing or export", name, self._readable), "after"
                )
            raise SettingError(
                no_such("mixture", name, self.project.entries(MixtureStage)), "after"
            )
        return [self._readable[self._build]]

    @property
    def pinned_inputs(self) -> list[AnyStage]:
        key, at, _ = self._build.partition("@")
        return [self._readable[key]] if at and key in self._readable else []

    @property
    def earlier_mixture(self) -> str | None:
        """The mixture's name, found by settings alone: the packing or export may not be valid."""
        if not self.inputs:
            return None
        [read], project = self.inputs, self.project
        name = read.settings.origin if read in project.entries(ExportStage).values() else read.name
        if name not in project.entries(MixtureStage) and (
            packing := project.entries(PackingStage).get(name)
        ):
            name = packing.settings.mixture
        return name if name in project.entries(MixtureStage) else None

    def validate(self) -> None:
        super().validate()
        after, key = self.settings, self._build.partition("@")[0]
        format = FORMATS.get(key.partition("/")[0])
        is_megatron = format is not None and issubclass(format, Megatron)
        if after.cache and not is_megatron:
            raise SettingError(f"`cache` is Megatron's, and {key} is not; give `rows`", "after")
        if is_megatron and after.rows is not None:
            raise SettingError(
                "Megatron shuffles its rows, so give `step`, `global_batch` and `cache`; for a "
                "trainer that reads these files in order, name the mixture or packing",
                "after",
            )

    def identity(self) -> dict[str, Any]:
        return self.settings.identity("partly_read")

    def describe(self) -> str:
        after = self.settings
        if after.cache:
            amount = f"The first {after.sample_count:,} Megatron samples"
        else:
            amount = "All" if after.rows is None else f"The first {after.rows:,} rows"
        return f"{amount} of {code(self._build)}, which mixture `{self.name}` continues from."

    def resolve(self, context: Context) -> EarlierRun:
        with self.naming():
            return self._earlier_run(context)

    def _earlier_run(self, context: Context) -> EarlierRun:
        after, name = self.settings, self._build
        for stage in self.inputs:
            name = f"{stage.key}@{context.manifest(stage).fingerprint}"
        build = find_build(self.project, name, is_whole=False)
        if not (indexes := build.indexes(self.store)):
            raise DataError(f"The mixture of {self._build} is gone from the store.")
        mixture = indexes[-1]
        assert isinstance(mixture, MixtureManifest)
        settings = {
            "build": build.manifest.folder,
            "rows": after.rows,
            "samples": after.sample_count,
            "cache": after.cache and self.project.redact(after.cache),
        }
        cache = None
        if after.cache:
            try:
                folder = Path(locate(after.cache, self.project.folder))
                cache = MegatronCache(self.project, name, folder, "train")
            except DataError:
                if kept := self._kept(settings):
                    return EarlierRun(build, None, kept)
                raise
        wanted = fingerprint("reading", settings=settings, run=cache and cache.description)
        earlier = mixture.details.after
        manifest = UsageManifest(
            fingerprint=wanted,
            settings=settings,
            needs=[*dict.fromkeys([build.manifest.folder, mixture.folder, *earlier])],
            details=UsageDetails(mixture.folder, earlier),
        )
        return EarlierRun(build, cache, manifest)

    def _kept(self, settings: dict[str, Any]) -> UsageManifest | None:
        """Return what was read from this very cache while it was there."""
        names = (
            self.find(self.folder_of(name)) for name in self.store.children(UsageManifest.KIND)
        )
        same = [other for other in names if other and other.settings == settings]
        ours = [other for other in same if (ref := self.ref()) and ref.folder == other.folder]
        return (ours or same)[0] if len(ours or same) == 1 else None

    def fingerprint(self, resolved: EarlierRun) -> str:
        return resolved.manifest.fingerprint

    def make(
        self, context: Context, resolved: EarlierRun, partitions: Sequence[int]
    ) -> Made[UsageManifest]:
        with self.naming():
            if self.settings.cache and not resolved.cache:
                raise DataError(
                    f"What was read of {self._build} is damaged in the store, and "
                    f"{self.settings.cache} is gone. Restore that folder."
                )
            self._record(context.pool, *resolved)
        return Made(resolved.manifest)

    def units(self, manifest: UsageManifest) -> Iterator[StoredUnit]:
        for place, (name, record) in enumerate(manifest.files.items()):
            partition = place % self.project.partitions
            yield StoredUnit(name, partition, record.bytes // USE.itemsize, 0, record.bytes)

    def explain(self, resolved: EarlierRun, manifest: UsageManifest) -> list[str]:
        return [f"{self._build} is another build now, or its cache belongs to a different run"]

    def entry_for(self, question: Question) -> AnyStage:
        return self.project.entries(MixtureStage)[self.name]

    def findings(self, context: Context, resolved: EarlierRun, manifest: UsageManifest) -> Findings:
        if not self.inputs or self.settings.rows is None:
            return manifest.findings
        question = Question(
            "replanning",
            f"`after` counts rows of whatever {self._build} is now, and a new file changes those",
            f"Run `tokassets pin {self._build} NAME`, and write {self._build}@NAME.",
        )
        return manifest.findings + Findings([], [question])

    def _record(
        self, pool: Pool, build: Build, cache: MegatronCache | None, manifest: UsageManifest
    ) -> None:
        store, indexes = self.store, build.indexes(self.store)
        mixture = MixtureManifest.load(store, manifest.details.mixture)
        shards = list(enumerate(mixture.table(store).shards))
        groups = grouped(shards, [entry.documents for _, entry in shards], _SPANS)
        with scratch_folder(store) as scratch:
            job = _ReadJob(indexes[0].address(store), np.array([g[0][0] for g in groups]))
            due = None
            if cache:
                passages, due = self._sampled(cache, scratch, manifest.findings)
            else:
                passages = self._in_order(build, indexes[0], mixture)
            deal = partial(_deal_spans, job)
            spans = shuffle(pool, store, f"{scratch}/spans", _READ_SPAN, deal, passages)
            if due not in (None, counted := sum(total for _, total in spans.results)):
                raise DataError(
                    f"The samples should hold {due:,} tokens, and give {counted:,} in "
                    f"{self._build}. The cache is of other data that had the same path."
                )
            tasks = [
                (f"{number:05}.uses", groups[number], group)
                for number, group in enumerate(spans.groups(len(groups)))
                if len(group)
            ]
            tokenizer = mixture.table(store).tokenizer_folder
            records = pool.map(partial(_name_texts, store, tokenizer, manifest.folder), tasks)
        manifest.files = {name: record for (name, *_), record in zip(tasks, records, strict=True)}
        names = mixture.table(store).bucket_names
        tokens = sum(
            (by_bucket for by_bucket, _ in spans.results), np.zeros(len(names), dtype=np.int64)
        )
        read = dict(zip(names, tokens.tolist(), strict=True))
        label = self._build.partition("/")[2]
        manifest.details.chain.extend([*mixture.details.chain, mixture.stage_read(label, read)])

    def _in_order(
        self, build: Build, index: IndexManifest, mixture: MixtureManifest
    ) -> list[_Passage]:
        """Return the passages that were read.

        Every epoch has the same tokens, so those that were finished are counted as one.
        """
        size: Amount = index.split_sizes()["train"]
        rows, export = self.settings.rows, build.manifest
        written = export.settings.epochs if isinstance(export, ExportManifest) else None
        epochs, rest = (written or 1, 0) if rows is None else divmod(rows, size.rows)
        if rows and rows > size.rows * (written or MAX_PASSES):
            remedy = "If the trainer went round again, name the packing, or give it more `epochs`"
            raise RecipeError(
                f"{self._build} has {size.rows * (written or 1):,} rows, and `rows` is {rows:,}. "
                f"{remedy if written else f'That is over {MAX_PASSES:,} epochs'}."
            )
        documents = mixture.details.splits["train"].documents
        step = max(1, _SPANS * size.rows // (size.rows + documents))
        return [
            _Passage(epoch, start, min(start + step, count), times)
            for epoch, count, times in ((0, size.rows * bool(epochs), epochs), (epochs, rest, 1))
            for start in range(0, count, step)
        ]

    def _sampled(
        self, cache: MegatronCache, scratch: str, findings: Findings
    ) -> tuple[list[_Passage], int]:
        """Return the passages that Megatron's samples read, and how many tokens they must hold."""
        after, count = self.settings, self.settings.sample_count or 0
        cache.require_samples(count, after.step, after.global_batch or 1)
        passages: list[_Passage] = []
        members = cache.read_before(count)
        if count and not any(member.part for member in members):
            raise DataError(f"No sample of {after.cache} is of {self._build}.")
        for member in members:
            for slices in member.slices() if (part := member.part) else ():
                self.store.write(name := f"{scratch}/slices-{len(passages)}", slices.tobytes())
                assert part is not None
                if part.split != "train":
                    raise DataError(f"The run trained on {member.prefix}, which is validation.")
                passages.append(_Passage(part.epoch, part.start, part.stop, slices=name))
        if others := [member for member in members if not member.part]:
            prefixes = some([member.prefix for member in others], 3)
            problem = (
                f"{sum(member.samples for member in others):,} of the {count:,} samples are of "
                f"other data ({prefixes}), and what they read is not counted"
            )
            findings.questions.append(Question("other_data", problem))
        return passages, sum(member.tokens for member in members if member.part)

    def metadata(self, context: Context, manifest: UsageManifest) -> Metadata:
        last = manifest.details.chain[-1]
        rows = [
            {"bucket": name, "tokens": f"{tokens:,}", "passes so far": f"{last.passes[name]:.2f}"}
            for name, tokens in last.tokens.items()
        ]
        return {"tokens_read": sum(last.tokens.values()), "read": Table(rows)}

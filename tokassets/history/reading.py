"""The asset `read/MIXTURE`: what a run had read of an earlier build when this mixture took over."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from tokassets.core.errors import DataError, RecipeError, without_credentials
from tokassets.core.manifest import Amount, FileRecord, fingerprint, record_of
from tokassets.core.pages import Metadata, Table, code
from tokassets.core.pool import Pool, grouped
from tokassets.core.scratch import scratch_folder
from tokassets.core.settings import SettingError, locate, no_such
from tokassets.core.shard_file import Shard
from tokassets.core.stage import Context, Outcome, Plan, Stage, Tally
from tokassets.core.store import Store
from tokassets.exports.format import FORMATS, ExportManifest
from tokassets.exports.formats.megatron import Megatron
from tokassets.exports.stage import ExportStage
from tokassets.history.builds import Build, find_build
from tokassets.history.megatron_cache import MegatronCache
from tokassets.mixtures.after import After
from tokassets.mixtures.manifest import MixtureManifest, sums_by
from tokassets.mixtures.settings import MAX_PASSES
from tokassets.mixtures.stage import MixtureStage
from tokassets.mixtures.usage import USE, UsageDetails, UsageManifest, place_keys
from tokassets.packings.stage import PackingStage
from tokassets.rows.shuffle import Dealer, Group, shuffle
from tokassets.rows.spans import PADDING, Integers
from tokassets.rows.stream import IndexAddress, IndexManifest, ShardEntry, Stream
from tokassets.rows.text_hashes import with_hashes
from tokassets.sources.folders import some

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
    """Writes the uses of one group of shards, in an order that only what was read decides."""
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
            own = spans[start:stop]
            at = index["row"].searchsorted(own["row"] - np.uint64(entry.first_row))
            for field in ("hash_high", "hash_low"):
                uses[field][start:stop] = index[field][at]
    spans["shard"] -= shards[0][0]
    uses["place"] = place_keys([entry for _, entry in shards]).of(spans, spans["shard"])
    store.write(f"{folder}/{name}", content := uses.tobytes(), durable=True)
    return record_of(content)


class ReadStage(Stage[UsageManifest]):
    prefix = "read"
    noun = "`after` of mixture"
    manifest_type = UsageManifest
    rows_are = "spans"
    has_ledger = False
    settings: After

    def __init__(self, mixture: MixtureStage, after: After) -> None:
        super().__init__(mixture.project, mixture.name, after)
        self._mixture = mixture

    def link(self) -> None:
        """Before any other stage is linked, since a mixture inherits from the one before it."""
        after, project = self.settings, self.project
        mixtures, packings = project.entries(MixtureStage), project.entries(PackingStage)
        entries: list[Stage[Any]] = [*mixtures.values(), *packings.values()]
        entries += project.entries(ExportStage).values()
        stages: dict[str, Stage[Any]] = {stage.key: stage for stage in entries}
        name, at, label = after.build.partition("@")
        key = name if "/" in name else f"{MixtureStage.prefix}/{name}"
        self._build = f"{key}{at}{label}"
        if key not in stages and not at:
            known = ("mixture", mixtures) if key != name else ("mixture, packing or export", stages)
            raise SettingError(no_such(known[0], name, known[1]), "after")
        format = FORMATS.get(key.partition("/")[0])
        if after.cache and not (format and issubclass(format, Megatron)):
            raise SettingError(f"`cache` is Megatron's, and {key} is not; give `rows`", "after")
        if format and issubclass(format, Megatron) and after.rows is not None:
            raise SettingError(
                "Megatron shuffles its rows, so give `step`, `global_batch` and `cache`; for a "
                "trainer that reads these files in order, name the mixture or packing",
                "after",
            )
        self._mixture.read = self
        if at:
            self.shown_after = [stages[key]] if key in stages else []
            return
        self.inputs = [earlier := stages[key]]
        if isinstance(earlier, ExportStage):
            earlier = (mixtures | packings).get(earlier.settings.origin, earlier)
        if isinstance(earlier, PackingStage):
            earlier = mixtures.get(earlier.settings.mixture, earlier)
        self._mixture.continues = earlier if isinstance(earlier, MixtureStage) else None

    def identity(self) -> dict[str, Any]:
        return self.settings.identity("partly_read")

    def describe(self) -> str:
        after = self.settings
        if after.cache:
            amount = f"The first {after.sample_count:,} Megatron samples"
        else:
            amount = "All" if after.rows is None else f"The first {after.rows:,} rows"
        return f"{amount} of {code(self._build)}, which mixture `{self.name}` continues from."

    def _find(self, context: Context) -> tuple[Build, MegatronCache | None, UsageManifest]:
        """The earlier build, its cache, and the manifest: as it is stored, or with no files yet."""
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
            "cache": after.cache and without_credentials(self.project.redact(after.cache)),
        }
        cache = None
        if after.cache:
            try:
                folder = Path(locate(after.cache, self.project.folder))
                cache = MegatronCache(self.project, name, folder, "train")
            except DataError:
                if kept := self._kept(settings):
                    return build, None, kept
                raise
        own = fingerprint("reading", settings=settings, run=cache and cache.description)
        earlier = mixture.details.after
        manifest = UsageManifest(
            fingerprint=own,
            settings=settings,
            needs=[*dict.fromkeys([build.manifest.folder, mixture.folder, *earlier])],
            details=UsageDetails(mixture.folder, earlier),
        )
        return build, cache, manifest

    def _kept(self, settings: dict[str, Any]) -> UsageManifest | None:
        """What was read from this very cache while it was there."""
        names = (self.find_named(name) for name in self.store.children(UsageManifest.KIND))
        same = [other for other in names if other and other.settings == settings]
        own = [other for other in same if (ref := self.ref()) and ref.folder == other.folder]
        return (own or same)[0] if len(own or same) == 1 else None

    def plan(self, context: Context, partitions: Sequence[int]) -> Plan[UsageManifest]:
        def commit(_: list[Any]) -> Outcome[UsageManifest]:
            with self.naming():
                build, cache, manifest = self._find(context)
                if (found := self.find(manifest.folder)) is None:
                    self._record(context.pool, build, cache, manifest)
            manifest, shares = found or manifest, {n: Tally() for n in partitions}
            for place, record in enumerate(manifest.files.values()):
                if tally := shares.get(place % self.project.partitions):
                    tally.count(not found, record.bytes // USE.itemsize, 0, record.bytes)
            return Outcome(manifest, shares, is_new=not found, warnings=self._unpinned())

        return Plan(commit)

    def _unpinned(self) -> list[str]:
        if not self.inputs or self.settings.rows is None:
            return []
        return [
            f"`after` counts rows of whatever {self._build} is now, and a new file or weight "
            f"changes those. Run `tokassets pin {self._build} NAME`, and write {self._build}@NAME."
        ]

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
                passages, due = self._sampled(cache, scratch, manifest.warnings)
            else:
                passages = self._in_order(build, indexes[0], mixture)
            deal = partial(_deal_spans, job)
            spans = shuffle(pool, store, f"{scratch}/spans", _READ_SPAN, deal, passages)
            if due not in (None, found := sum(total for _, total in spans.results)):
                raise DataError(
                    f"The samples should hold {due:,} tokens, and give {found:,} in {self._build}. "
                    "The cache is of other data that had the same path."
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
        """Every epoch has the same tokens, so those that were finished are counted as one."""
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
        self, cache: MegatronCache, scratch: str, warnings: list[str]
    ) -> tuple[list[_Passage], int]:
        """With the tokens that they must hold."""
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
            prefixes = some([without_credentials(member.prefix) for member in others], 3)
            warnings.append(
                f"{sum(member.samples for member in others):,} of the {count:,} samples are of "
                f"other data ({prefixes}), and what they read is not counted."
            )
        return passages, sum(member.tokens for member in members if member.part)

    def outside_changes(self, context: Context, manifest: UsageManifest) -> list[str]:
        with self.naming():
            is_same = self._find(context)[2].fingerprint == manifest.fingerprint
        return [] if is_same else [f"{self._build} or its cache is another than was read"]

    def metadata(self, context: Context, manifest: UsageManifest) -> Metadata:
        last = manifest.details.chain[-1]
        rows = [
            {"bucket": name, "tokens": f"{tokens:,}", "passes so far": f"{last.passes[name]:.2f}"}
            for name, tokens in last.tokens.items()
        ]
        return {"tokens_read": sum(last.tokens.values()), "read": Table(rows)}

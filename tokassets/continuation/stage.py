"""The asset `read/MIXTURE`: what a run had read of an earlier build when this mixture took over."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tokassets.base.errors import DataError
from tokassets.base.findings import Findings, Question
from tokassets.base.settings import SettingError, locate, no_such
from tokassets.continuation.builds import Build, find_build
from tokassets.continuation.choice import choice_of_builds
from tokassets.continuation.megatron_cache import MegatronCache
from tokassets.continuation.recording import Reach, Recorder, empty_reading
from tokassets.exports.format import FORMATS
from tokassets.exports.formats.megatron import Megatron
from tokassets.exports.stage import ExportStage
from tokassets.mixtures.after import After
from tokassets.mixtures.chain import ContinuationStage
from tokassets.mixtures.stage import MixtureStage
from tokassets.mixtures.usage import USE, HowFar, UsageManifest
from tokassets.packings.stage import PackingStage
from tokassets.recipe.outcome import Made, StoredUnit
from tokassets.recipe.pages import Metadata, Table, code
from tokassets.recipe.stage import AnyStage, Context
from tokassets.store.manifest import fingerprint


class EarlierRun(NamedTuple):
    build: Build
    cache: MegatronCache | None
    manifest: UsageManifest  # as it is stored, or with no files yet


class ReadStage(ContinuationStage[EarlierRun]):
    prefix = "read"
    group = "already_read"
    is_helper = True
    noun = "`after` of mixture"
    manifest_type = UsageManifest
    rows_are = "spans"
    has_ledger = False
    settings: After

    @cached_property
    def build_name(self) -> str:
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
        if "@" in self.build_name:
            return []
        if self.build_name not in self._readable:
            name = self.settings.build
            if "/" in name:
                raise SettingError(
                    no_such("mixture, packing or export", name, self._readable), "after"
                )
            raise SettingError(
                no_such("mixture", name, self.project.entries(MixtureStage)), "after"
            )
        return [self._readable[self.build_name]]

    @property
    def pinned_inputs(self) -> list[AnyStage]:
        key, _, label = self.build_name.partition("@")
        is_ours = label and "/" not in label and key in self._readable
        return [self._readable[key]] if is_ours else []

    @property
    def is_pinned(self) -> bool:
        return "@" in self.build_name

    @property
    def earlier_mixture(self) -> str | None:
        """The mixture's name, found by settings alone: the packing or export may not be valid."""
        (key, _, label), project = self.build_name.partition("@"), self.project
        if "/" in label or (read := self._readable.get(key)) is None:
            return None
        name = read.settings.origin if read in project.entries(ExportStage).values() else read.name
        if name not in project.entries(MixtureStage) and (
            packing := project.entries(PackingStage).get(name)
        ):
            name = packing.settings.mixture
        return name if name in project.entries(MixtureStage) else None

    def validate(self) -> None:
        super().validate()
        after, key = self.settings, self.build_name.partition("@")[0]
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
        return f"{amount} of {code(self.build_name)}, which mixture `{self.name}` continues from."

    def resolve(self, context: Context) -> EarlierRun:
        with self.naming():
            return self._earlier_run(context)

    def _earlier_run(self, context: Context) -> EarlierRun:
        after, name = self.settings, self.build_name
        for stage in self.inputs:
            name = f"{stage.key}@{context.manifest(stage).fingerprint}"
        build = find_build(self.project, name, is_whole=False)
        settings = HowFar(
            build=build.manifest.folder,
            rows=after.rows,
            samples=after.sample_count,
            cache=after.cache and self.project.redact(after.cache),
        )
        cache = None
        if after.cache:
            try:
                folder = Path(locate(after.cache, self.project.folder))
                cache = MegatronCache(self.project, name, folder, "train")
            except DataError:
                if kept := self._kept(settings):
                    return EarlierRun(build, None, kept)
                raise
        run = cache and [cache.description, after.global_batch]
        wanted = fingerprint("reading", version=2, settings=settings.plain(), run=run)
        manifest = empty_reading(self.store, build, wanted, settings)
        manifest.details = replace(manifest.details, global_batch=after.global_batch)
        return EarlierRun(build, cache, manifest)

    def _kept(self, settings: HowFar) -> UsageManifest | None:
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
                    f"What was read of {self.build_name} is damaged in the store, and "
                    f"{self.settings.cache} is gone. Restore that folder."
                )
            (build, cache, manifest), after = resolved, self.settings
            count = after.sample_count or 0
            if cache:
                cache.require_samples(count, after.step, after.global_batch or 1)
            recorder = Recorder(self.store, context.pool, manifest, manifest.folder)
            label = self.build_name.partition("/")[2]
            return Made(recorder.record(label, build, Reach(after.rows, cache, count)))

    def units(self, manifest: UsageManifest) -> Iterator[StoredUnit]:
        for place, (name, record) in enumerate(manifest.uses.items()):
            partition = place % self.project.partitions
            yield StoredUnit(name, partition, record.bytes // USE.itemsize, 0, record.bytes)

    def explain(self, resolved: EarlierRun, manifest: UsageManifest) -> list[str]:
        return [f"{self.build_name} is another build now, or its cache belongs to a different run"]

    def entry_for(self, question: Question) -> AnyStage:
        return self.project.entries(MixtureStage)[self.name]

    def findings(self, context: Context, resolved: EarlierRun, manifest: UsageManifest) -> Findings:
        if self.is_pinned or self.project.rebuild.pieces:
            return manifest.findings
        questions = choice_of_builds(self.project, resolved.build, self.settings)
        return manifest.findings + Findings([], questions)

    def metadata(self, context: Context, manifest: UsageManifest) -> Metadata:
        last = manifest.details.chain[-1]
        rows = [
            {"bucket": name, "tokens": f"{tokens:,}", "passes so far": f"{last.passes[name]:.2f}"}
            for name, tokens in last.tokens.items()
        ]
        return {"tokens_read": sum(last.tokens.values()), "read": Table(rows)}

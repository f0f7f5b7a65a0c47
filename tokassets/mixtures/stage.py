"""The asset `mixture/NAME`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial
from itertools import takewhile
from typing import Any, Self, cast

from tokassets.base.findings import Findings, Question
from tokassets.base.printable import some
from tokassets.base.settings import SettingError
from tokassets.mixtures import pages
from tokassets.mixtures.borrowing import Borrowed
from tokassets.mixtures.chain import LinkedMixture
from tokassets.mixtures.fields import AnnotationRequest, FieldsStage, absent_fields
from tokassets.mixtures.filters.base import (
    DocumentFilter,
    Filter,
    FilterInputs,
    GroupFilter,
    filters_of,
    handed_on_by,
    inherited_filters,
)
from tokassets.mixtures.filters.copies import CopiesOfBorrowed
from tokassets.mixtures.inputs import MixtureInputs, with_lacking_annotations
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.mixtures.mix import build_mixture
from tokassets.mixtures.questions import marker_questions, missed_targets, source_note_questions
from tokassets.mixtures.settings import EachBucket, WeightsFile
from tokassets.mixtures.usage import UsageManifest
from tokassets.recipe.outcome import Made
from tokassets.recipe.pages import Chart, Metadata, code
from tokassets.recipe.stage import AnyStage, Check, Context, SourceUse
from tokassets.shards.annotations import ShardAnnotation, ShardKey
from tokassets.shards.row_values import FieldValues, PromptHashes
from tokassets.sources.lists import NamedFile
from tokassets.store.annotations import AnnotationLink, annotation_name
from tokassets.tokenizers.encoder import unload_encoders
from tokassets.tokenizers.frozen import Frozen


class MixtureStage(LinkedMixture[MixtureInputs]):
    prefix = noun = "mixture"
    section = "mixtures"
    manifest_type = MixtureManifest

    @cached_property
    def filters(self) -> list[Filter]:
        """The mixture's filters, and those that it inherits from stages of this recipe."""
        earlier = takewhile(lambda mixture: mixture.continued, (self, *self.lenders))
        handed_on = [
            item for m in earlier for item in handed_on_by(cast(Self, m.continued).settings)
        ]
        return self._with_inherited(handed_on)

    def _with_inherited(self, handed_on: Iterable[tuple[str, Any]]) -> list[Filter]:
        filters = filters_of(self.settings)
        for inherited in inherited_filters(self.settings, handed_on):
            if inherited not in filters:
                filters.append(inherited)
        return filters

    def annotation_requests(self, filters: Sequence[Filter]) -> list[AnnotationRequest]:
        """Return the annotations that those filters, `by` and `match: prompt` read."""
        mixture = self.settings
        needed: dict[str, dict[str, ShardAnnotation]] = defaultdict(dict)  # by source and label
        for one in filters:
            for source in mixture.sources_of(
                one.bucket if isinstance(one, DocumentFilter) else None
            ):
                needed[source].update(
                    {annotation.label: annotation for annotation in one.annotations}
                )
        for bucket in mixture.strata.values():
            for source in bucket.sources:
                needed[source].update({name: FieldValues(name) for name in bucket.by or []})
        requests = {
            (source.name, "training"): AnnotationRequest(
                self.shards_of(source),
                "training",
                [needed[source.name][n] for n in sorted(needed[source.name])],
            )
            for source in self.pooled_sources
        }
        groups = [one for one in filters if isinstance(one, GroupFilter)]
        if self.holds_out_prompts:
            groups = [one for one in groups if isinstance(one, CopiesOfBorrowed)]
        if self.holds_out_prompts or (mixture.match == "prompt" and (groups or mixture.holdout)):
            for shards, view in (item for one in groups for item in one.compared_shards(self)):
                requests.setdefault((shards.name, view), AnnotationRequest(shards, view, []))
            for request in requests.values():
                request.annotations.insert(0, PromptHashes())
        return [request for request in requests.values() if request.annotations]

    @cached_property
    def fields(self) -> FieldsStage | None:
        requests = self.annotation_requests(self.filters)
        return FieldsStage(self.name, requests) if requests else None

    @cached_property
    def inputs(self) -> list[AnyStage]:
        stages: list[AnyStage] = [*map(self.shards_of, self.pooled_sources)]
        stages += [stage for one in self.filters for stage in one.stages(self)]
        if self.fields:
            stages.append(self.fields)
        return [*{stage.key: stage for stage in stages}.values()]

    @property
    def source_uses(self) -> list[SourceUse]:
        trained = [SourceUse(name, "training", True) for name in self.settings.source_names]
        return trained + [use for one in self.filters for use in one.source_uses]

    def validate(self) -> None:
        _ = self.tokenizer, self.sources
        super().validate()
        pairs = [source.name for source in self.sources if source.settings.pair]
        if pairs and (rest := [s.name for s in self.sources if s.name not in pairs]):
            raise SettingError(
                f"{pairs[0]!r} has preference pairs and {rest[0]!r} does not, and no trainer "
                "reads both; give the pairs a mixture of their own"
            )

    def describe(self) -> str:
        mixture, unit, holdout = self.settings, self.settings.unit_name, self.settings.holdout
        total = sum(bucket.weight or 0 for bucket in mixture.strata.values())
        parts = [
            (
                f"{b.passes} passes of"
                if b.passes
                else f"{float((b.weight or 0) / (total or 1)) * 100:.3g}%"
            )
            + f" {name}"
            + (f" by {' and '.join(map(code, b.by))}" if b.by else "")
            for name, b in sorted(mixture.strata.items(), key=lambda item: -(item[1].weight or 0))
        ]
        listed = some(parts if mixture.buckets else mixture.source_names, pages.NAMED_BUCKETS)
        size = f"{mixture.size:,} {unit}" if mixture.size else f"as many {unit} as there are"
        if isinstance(holdout, EachBucket):
            held = f", and {holdout.each_bucket:,} of each bucket held out"
        elif isinstance(holdout, str):
            held = f", with the validation of `{holdout}`"
        else:
            held = f", and {holdout:,} held out" if holdout else ""
        after = f", after {code(mixture.after.build)}" if mixture.after else ""
        size = size if total else "those passes"
        return f"Mixture of {listed}{after}.\n\nFor training, {size}{held}."

    def identity(self) -> dict[str, Any]:
        return self.settings.identity() | {"order of buckets": list(self.settings.strata)}

    def check_tokenizer(self, frozen: Frozen) -> None:
        self.framing(frozen)

    def named_files(self) -> dict[str, NamedFile]:
        """Read the mixture's lists, by their rules, and its weights, as `BUCKET.weights`."""
        rules = self.settings.rules()
        paths = {name: listed.file for rule in rules for name, listed in rule.files.items()}
        for name, bucket in self.settings.strata.items():
            if isinstance(bucket.weights, WeightsFile):
                paths[f"{name}.weights"] = bucket.weights.file
        with self.naming():
            read = {path: NamedFile.read(path, self.project.folder) for path in {*paths.values()}}
        return {name: read[path] for name, path in paths.items()}

    def resolve(self, context: Context) -> MixtureInputs:
        readings, earlier = [], None  # `earlier` is the build whose validation it has
        if self.continuation:
            last = context.manifest(self.continuation)
            readings = [*(UsageManifest.load(self.store, f) for f in last.details.earlier), last]
            earlier = MixtureManifest.load(self.store, last.details.mixture)
        elif self.lenders:
            earlier = context.manifest(self.lenders[0])
        inherited = earlier.details.handed_on if earlier and readings else []
        filters = self._with_inherited(inherited)
        annotations = context.manifest(self.fields).links() if self.fields else {}
        unforeseen = [
            one for one in filters[len(filters_of(self.settings)) :] if one not in self.filters
        ]
        requests = self.annotation_requests(unforeseen) if unforeseen else []
        return replace(
            self.inputs_with(context, filters, annotations, earlier),
            lacking=[wanted for request in requests for wanted in request.wanted(context)],
            readings=readings,
            handed_on=[*inherited, *(s for s in handed_on_by(self.settings) if s not in inherited)],
        )

    def inputs_with(
        self,
        context: Context,
        filters: Sequence[Filter],
        annotations: dict[ShardKey, dict[str, AnnotationLink]],
        earlier: MixtureManifest | None = None,
    ) -> MixtureInputs:
        """Return its pool in the builds that `context` has, with those filters resolved."""
        frozen, files = self.tokenizer.frozen(context), self.named_files()
        framing, borrowed = self.framing(frozen), Borrowed()
        if earlier:
            with self.naming():
                framing, borrowed = self._inherit(earlier, frozen)
        first_buckets: dict[str, int] = {}
        for place, bucket in enumerate(self.settings.strata.values()):
            first_buckets = dict.fromkeys(bucket.sources, place) | first_buckets
        shards = [
            entry
            for source in self.pooled_sources
            for entry in self.shards_of(source).entries(
                context, "training", first_buckets[source.name]
            )
        ]
        given = FilterInputs(self, context, files, borrowed, annotations)
        return MixtureInputs(
            self.settings,
            framing,
            frozen.folder,
            shards,
            filters=[one.resolved(given) for one in filters],
            unmarked={source.name for source in self.sources if not source.kind.takes_markers},
            annotations=annotations,
            files=files,
            borrowed=borrowed,
            holds_out_prompts=self.holds_out_prompts,
        )

    def fingerprint(self, resolved: MixtureInputs) -> str:
        return resolved.fingerprint

    def make(
        self, context: Context, resolved: MixtureInputs, partitions: Sequence[int]
    ) -> Made[MixtureManifest]:
        context.pool.tell_idle(unload_encoders)
        inputs = with_lacking_annotations(context, resolved)
        with self.naming():
            self._absent_fields(context)  # a misspelt one is refused before the work
            manifest = build_mixture(self.store, context.pool, inputs)
        names = {annotation_name(name) for wanted in inputs.lacking for name in wanted.fingerprints}
        manifest.details.annotations.extend(sorted(names))
        for name in sorted(set(self.settings.own_splits) & resolved.borrowed.splits.keys()):
            manifest.findings.notes.append(f"{name} is inherited, whatever `holdout` says.")
        return Made(manifest)

    def _absent_fields(self, context: Context) -> Findings:
        if not self.fields:
            return Findings()
        return absent_fields(self.settings, context.manifest(self.fields).details)

    def explain(self, resolved: MixtureInputs, manifest: MixtureManifest) -> list[str]:
        then = manifest.details.files
        edited = {
            file.location for name, file in resolved.files.items() if file.digest != then.get(name)
        }
        changes = [
            f"{location.rpartition('/')[2].partition('?')[0]} changed" for location in edited
        ]
        if changes:
            return sorted(changes)
        checksums = {
            entry.fingerprint: entry.checksum for entry in manifest.table(self.store).shards
        }
        if any(checksums.get(e.fingerprint) not in (None, e.checksum) for e in resolved.shards):
            return [f"a shard of {self.key} was made again"]
        return []

    def foreseen_questions(self, context: Context) -> list[Question]:
        return marker_questions(self, self.tokenizer.frozen(context))

    def findings(
        self, context: Context, resolved: MixtureInputs, manifest: MixtureManifest
    ) -> Findings:
        questions = [*source_note_questions(self, context), *self._lapsed_bans(manifest)]
        found = self._absent_fields(context) + manifest.findings + missed_targets(manifest)
        return found + Findings([], questions)

    @property
    def checks(self) -> list[Check]:
        return [*super().checks, shares_match_weights]

    def metadata(self, context: Context, manifest: MixtureManifest) -> Metadata:
        return pages.tables_of(manifest) | super().metadata(context, manifest)

    def charts(self, manifest: MixtureManifest) -> dict[str, Chart]:
        charts: dict[str, Chart] = {"lengths": partial(pages.draw_lengths, manifest)}
        if len(manifest.settings.buckets) > 1:
            charts["shares_along_stream"] = partial(pages.draw_shares, manifest)
        if manifest.details.chain:
            chain = [*manifest.details.chain, manifest.stage_read(self.name)]
            charts["shares_across_stages"] = partial(pages.draw_stage_shares, chain)
            charts["passes_across_stages"] = partial(pages.draw_stage_passes, chain)
        return charts


def shares_match_weights(context: Context, manifest: MixtureManifest) -> str | None:
    """Targets follow the weights, and each bucket is within one document of its target."""
    settings, details = manifest.settings, manifest.details
    shares = {bucket.name: Fraction(bucket.share) for bucket in settings.buckets}
    for name, split in details.splits.items():
        budget = sum(result.target for result in split.buckets.values())
        is_weighted = manifest.is_weighted(name)
        for label, result in () if name in details.borrowed else split.buckets.items():
            achieved = result.counted_in(settings.unit)
            due = shares[label] * budget if is_weighted else Fraction(result.target)
            is_near = 0 <= result.target - achieved < details.longest
            if abs(result.target - due) >= settings.align or not is_near:
                return f"bucket {label!r} of {name} has {achieved:,} of {float(due):,.0f}"
    return None

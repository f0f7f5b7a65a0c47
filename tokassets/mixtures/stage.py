"""The asset `mixture/NAME`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

from tokassets.base.errors import DataError, RecipeError
from tokassets.base.findings import Findings, Question, QuestionError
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
)
from tokassets.mixtures.filters.conditions import ConditionFilter
from tokassets.mixtures.filters.copies import CopiesOfBorrowed
from tokassets.mixtures.former import former_shards, listed_fields
from tokassets.mixtures.inheritance import (
    continuing,
    handed_on_by,
    lacks_bans,
    lapsed_bans,
    needs_other_stages,
    require_liftable,
    unlifted,
    with_inherited,
)
from tokassets.mixtures.inputs import MixtureInputs, with_lacking_annotations
from tokassets.mixtures.manifest import HandedOn, MixtureManifest
from tokassets.mixtures.mix import build_mixture
from tokassets.mixtures.questions import (
    marker_questions,
    missed_targets,
    remainder_questions,
    source_note_questions,
)
from tokassets.mixtures.recorded_bans import (
    copy_name,
    edited_lists,
    recorded_by,
    require_sound_copies,
    to_record,
    with_present_lists,
)
from tokassets.mixtures.settings import EachBucket, Mixture, WeightsFile
from tokassets.mixtures.usage import UsageManifest, readings_until
from tokassets.mixtures.weighing import WEIGHTS, WeighingStage, with_weights
from tokassets.mixtures.weights import read_weights
from tokassets.recipe.outcome import Made
from tokassets.recipe.pages import Chart, Metadata, code
from tokassets.recipe.stage import AnyStage, Check, Context, Project, SourceUse
from tokassets.shards.annotations import ShardAnnotation, ShardKey
from tokassets.shards.row_values import FieldValues, PromptHashes
from tokassets.sources.attached import AttachedStage
from tokassets.sources.lists import NamedFile
from tokassets.sources.stage import SourceStage
from tokassets.store.annotations import AnnotationLink, annotation_name
from tokassets.store.refs import Ref
from tokassets.tokenizers.encoder import unload_encoders
from tokassets.tokenizers.frozen import Frozen


class MixtureStage(LinkedMixture[MixtureInputs]):
    prefix = noun = "mixture"
    group = "mixtures"
    has_report = True
    section = "mixtures"
    manifest_type = MixtureManifest

    def __init__(self, project: Project, name: str, settings: Mixture, written: Any = None) -> None:
        super().__init__(project, name, settings, written)
        self.stated = vars(self).pop("settings")

    @cached_property
    def settings(self) -> Mixture:
        """Its entry, with what it inherits from the recipe's entries for earlier stages."""
        chain = [self, *self.forerunners]
        settings = chain[-1].stated
        for stage in reversed(chain[:-1]):
            is_pinned = stage.continued is None
            try:
                settings = continuing(stage.stated, stage.name, settings, is_pinned)
            except SettingError:
                if stage is self:
                    raise
                settings = stage.stated  # that stage reports it
        if isinstance(settings.weights, dict):
            return with_weights(settings, settings.weights, {})
        return settings

    @cached_property
    def sweep(self) -> WeighingStage[Any, Any] | None:
        """The stage that finds its weights, if one does."""
        if not isinstance(name := self.stated.weights, str):
            return None
        return self.named(WeighingStage, name, WEIGHTS)  # type: ignore[type-abstract]

    @cached_property
    def filters(self) -> list[Filter]:
        return filters_of(self.settings)

    def annotation_requests(
        self, filters: Sequence[Filter], watched: Sequence[SourceStage]
    ) -> list[AnnotationRequest]:
        """Return the annotations that those filters, `by` and `match: prompt` read.

        Of the `watched` sources, only the mixture's `drop` reads any.
        """
        mixture = self.settings
        needed: dict[str, dict[str, ShardAnnotation]] = defaultdict(dict)  # by source and label
        for one in filters:
            sources = mixture.sources_of(one.bucket if isinstance(one, DocumentFilter) else None)
            if isinstance(one, ConditionFilter) and one.bans(is_shared=False):
                sources = [*sources, *(source.name for source in watched)]
            for source in sources:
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
            for source in (*self.pooled_sources, *watched)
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
        requests = self.annotation_requests(self.filters, self.watched_sources)
        return FieldsStage(self, requests) if requests else None

    @cached_property
    def inputs(self) -> list[AnyStage]:
        return self._inputs_for(self.filters, self.watched_sources)

    @property
    def stated_inputs(self) -> list[AnyStage]:
        return self._inputs_for(filters_of(self.stated), [])

    def _inputs_for(self, filters: list[Filter], watched: list[SourceStage]) -> list[AnyStage]:
        stages: list[AnyStage] = [*map(self.shards_of, (*self.pooled_sources, *watched))]
        stages += [stage for one in filters for stage in one.stages(self)]
        stages += [self.sweep] if self.sweep else []
        if requests := self.annotation_requests(filters, watched):
            fields = FieldsStage(self, requests)
            stages += [*fields.attachments, fields]
        if self.continuation and self.continuation.is_pinned:  # whose conditions may name any
            sources = (*self.pooled_sources, *watched)
            stages += [AttachedStage(one, name) for one in sources for name in one.settings.fields]
        return [*{stage.key: stage for stage in stages}.values()]

    @property
    def source_uses(self) -> list[SourceUse]:
        names = [*self.settings.source_names, *(source.name for source in self.watched_sources)]
        trained = [SourceUse(name, "training", True) for name in names]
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
        if mixture.weights:
            giver = f"sweep `{mixture.weights}`" if self.sweep else "a file"
            listed = f"{some([*mixture.strata], pages.NAMED_BUCKETS)}, with the weights of {giver}"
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
        return self.stated.identity() | {"order of buckets": list(self.settings.strata)}

    def max_id(self, context: Context) -> int:
        """Return a bound on its ids: the largest of its sources' shards and its markers."""
        settings = context.manifest(self).settings
        shards = (context.manifest(self.shards_of(source)) for source in self.sources)
        markers = filter(None, (settings.begin, settings.end))
        return max([*(source.details.max_id for source in shards), *markers])

    def check_tokenizer(self, frozen: Frozen) -> None:
        self.framing(frozen)

    def named_files(self, mixture: Mixture | None = None) -> dict[str, NamedFile]:
        """Read the mixture's lists, by their rules, and its weights, as `BUCKET.weights`."""
        mixture = mixture or self.settings
        paths = {name: one.file for rule in mixture.rules() for name, one in rule.files.items()}
        for name, bucket in mixture.strata.items():
            if isinstance(bucket.weights, WeightsFile):
                paths[f"{name}.weights"] = bucket.weights.file
        if isinstance(mixture.weights, WeightsFile):
            paths[WEIGHTS] = mixture.weights.file
        with self.naming():
            read = {path: NamedFile.read(path, self.project.folder) for path in {*paths.values()}}
            require_sound_copies(self.store, read)
        return {name: read[path] for name, path in paths.items()}

    def resolve(self, context: Context) -> MixtureInputs:
        readings, earlier = [], None  # `earlier` is the build whose validation it has
        mixture, inherited = self.settings, list[HandedOn]()
        if self.continuation:
            last = context.manifest(self.continuation)
            readings = readings_until(self.store, last)
            earlier = MixtureManifest.load(self.store, last.details.mixture)
            mixture, inherited = self._with_recorded([earlier, *self._blended([last])])
        elif self.lenders:
            earlier = context.manifest(self.lenders[0])
        mixture = self.weighed(context, mixture)
        filters = filters_of(mixture)
        annotations = context.manifest(self.fields).links() if self.fields else {}
        unforeseen = [one for one in filters if one.annotations and one.reason not in self._reasons]
        requests = self.annotation_requests(unforeseen, self.watched_sources) if unforeseen else []
        builds = [MixtureManifest.load(self.store, one.details.mixture) for one in readings]
        # What a ban took out of a validation stays out of training, even once it is lifted.
        thinned = [before for before, later in pairwise(builds) if later.has_thinned_validation]
        kept_out = self._blended(readings) + thinned
        inputs = self.inputs_with(context, mixture, filters, annotations, earlier, kept_out)
        others = (self.shards_of(source) for source in self.watched_sources)
        watched = [entry for shards in others for entry in shards.entries(context, "training")]
        former, links = former_shards(self.store, mixture, builds, [*inputs.shards, *watched])
        return replace(
            inputs,
            lacking=FieldsStage(self, requests).resolve(context) if requests else [],
            readings=readings,
            handed_on=to_record(self.project, mixture, inputs.files, inherited),
            inherited=inherited,
            annotations={**links, **inputs.annotations},
            watched=watched,
            former=former,
            doubted_sources=self._doubted_sources(inputs, earlier),
        )

    @property
    def _reasons(self) -> set[str]:
        return {one.reason for one in self.filters}

    def _blended(self, readings: list[UsageManifest]) -> list[MixtureManifest]:
        folders = (folder for reading in readings for folder in reading.details.blended)
        return [MixtureManifest.load(self.store, folder) for folder in dict.fromkeys(folders)]

    def _with_recorded(self, earlier: list[MixtureManifest]) -> tuple[Mixture, list[HandedOn]]:
        """Return its settings with what those builds hand on, and what of that is not lifted."""
        recorded = [item for one in earlier for item in recorded_by(self.store, one)]
        stated = [item for stage in self.forerunners[:1] for item in handed_on_by(stage.settings)]
        items = unlifted(recorded, self.settings)
        applicable = [item for item in items if not needs_other_stages(item)]
        files = self.named_files()
        with self.naming():
            require_liftable(recorded + stated, self.settings)
            applicable = with_present_lists(self.project, self.settings, files, applicable)
            try:
                return with_inherited(self.settings, applicable), items
            except SettingError as error:
                raise RecipeError(f"{error}.") from None

    def _doubted_sources(self, inputs: MixtureInputs, earlier: MixtureManifest | None) -> set[str]:
        """Return the sources of its validation in which a row that is gone may have been listed."""
        borrowed = {shard.source for shard in inputs.borrowed.shards}
        known = {*earlier.details.files.values()} if earlier else set()
        rules = [r for r in inputs.mixture.rules() if (r.verb, r.bucket) == ("drop", None)]
        if any(inputs.files[name].digest not in known for rule in rules for name in rule.files):
            return borrowed
        sources = (*self.pooled_sources, *self.watched_sources)
        return borrowed & {source.name for source in sources if source.settings.lists}

    def inputs_with(
        self,
        context: Context,
        mixture: Mixture,
        filters: Sequence[Filter],
        annotations: dict[ShardKey, dict[str, AnnotationLink]],
        earlier: MixtureManifest | None = None,
        blended: Sequence[MixtureManifest] = (),
    ) -> MixtureInputs:
        """Return its pool in the builds that `context` has, with those filters resolved."""
        frozen, files = self.tokenizer.frozen(context), self.named_files(mixture)
        framing, borrowed = self.framing(frozen), Borrowed()
        if earlier:
            with self.naming():
                framing, borrowed = self._inherit(earlier, frozen)
        borrowed = replace(borrowed, blended=[*blended])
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
            mixture,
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

    def weighed(self, context: Context, mixture: Mixture | None = None) -> Mixture:
        """Return its settings with the weights of its file or its sweep, if it has one."""
        if not (mixture := mixture or self.settings).weights:
            return mixture
        files = self.named_files(mixture)
        if self.sweep:
            found = self.sweep.found_weights(context)
            if (weights := found.weights) is None:
                raise QuestionError(self.still_open(found.questions))
        else:
            with self.naming():
                weights = read_weights(files[WEIGHTS], ["bucket"])
                if not weights:
                    raise files[WEIGHTS].error("it has no rows; give each bucket a `weight`")
        try:
            return with_weights(mixture, weights, files)
        except SettingError as error:
            origin = self.sweep.key if self.sweep else files[WEIGHTS].location
            raise DataError(f"In mixture {self.name!r}, with {origin}: {error}.") from None

    def fingerprint(self, resolved: MixtureInputs) -> str:
        return resolved.fingerprint

    def make(
        self, context: Context, resolved: MixtureInputs, partitions: Sequence[int]
    ) -> Made[MixtureManifest]:
        context.pool.tell_idle(unload_encoders)
        inputs, figures = with_lacking_annotations(context, resolved)
        with self.naming():
            self._absent_fields(context)  # a misspelt one is refused before the work
            findings = absent_fields(inputs.mixture, self.stated, figures)
            manifest = build_mixture(self.store, context.pool, inputs)
        manifest.findings += findings
        if self.fields and listed_fields(inputs.mixture):
            manifest.details = replace(manifest.details, fields=context.ref(self.fields).folder)
        names = {annotation_name(name) for wanted in inputs.lacking for name in wanted.fingerprints}
        manifest.details.annotations.extend(sorted(names))
        for name in sorted(set(self.settings.own_splits) & resolved.borrowed.splits.keys()):
            manifest.findings.notes.append(f"{name} is inherited, whatever `holdout` says.")
        return Made(manifest)

    def deliver(
        self, resolved: MixtureInputs, ref: Ref, manifest: MixtureManifest
    ) -> dict[str, str | None]:
        """Keep a copy of each list that later stages inherit."""
        wanted = {copy for item in resolved.handed_on for copy in item.copies}
        for name, file in {copy_name(file): file for file in resolved.files.values()}.items():
            if name in wanted and not self.store.exists(name):
                self.store.write(name, file.content, durable=True)
        return {}

    def _absent_fields(self, context: Context) -> Findings:
        if not self.fields:
            return Findings()
        return absent_fields(self.settings, self.stated, context.manifest(self.fields).details)

    def explain(self, resolved: MixtureInputs, manifest: MixtureManifest) -> list[str]:
        if changes := _edited(resolved.files, manifest):
            return changes
        if resolved.handed_on != manifest.details.handed_on and self.continuation:
            return [f"what {self.key} inherits changed"]
        checksums = {
            entry.fingerprint: entry.checksum for entry in manifest.table(self.store).shards
        }
        if any(checksums.get(e.fingerprint) not in (None, e.checksum) for e in resolved.shards):
            return [f"a shard of {self.key} was made again"]
        return []

    def edited_files(self, ref: Ref) -> list[str]:
        files = self.named_files()
        if not (files or self.continuation):
            return []
        if (manifest := MixtureManifest.read(self.store, ref.folder)) is None:
            return []
        if manifest.format_version < 4:  # it inherited nothing
            own = {name: files[name] for name in files.keys() & manifest.details.files.keys()}
            return _edited(own, manifest)
        recorded = manifest.details.handed_on
        if changes := _edited(files, manifest):
            return changes
        # No digest covers the bans that it has from the entry of a pinned build.
        if self.forerunners and lacks_bans(
            recorded, to_record(self.project, self.settings, files, [])
        ):
            return [f"what {self.key} inherits changed"]
        known = {file.location for file in files.values()}
        with self.naming():
            return [*edited_lists(self.project, recorded, known)] if self.continuation else []

    def foreseen_questions(self, context: Context) -> list[Question]:
        return marker_questions(self, self.tokenizer.frozen(context))

    def findings(
        self, context: Context, resolved: MixtureInputs, manifest: MixtureManifest
    ) -> Findings:
        questions = [*source_note_questions(self, context), *remainder_questions(manifest)]
        questions += lapsed_bans(resolved.mixture, resolved.inherited)
        questions += self.sweep.found_weights(context).questions if self.sweep else []
        found = self._absent_fields(context) + manifest.findings + missed_targets(manifest)
        return found + Findings([], questions)

    @property
    def checks(self) -> list[Check]:
        return [*super().checks, shares_match_weights]

    def metadata(self, context: Context, manifest: MixtureManifest) -> Metadata:
        texts = {"beside_thresholds": pages.texts_beside_thresholds(self.store, manifest)}
        return pages.tables_of(manifest) | super().metadata(context, manifest) | texts

    @property
    def _stage_names(self) -> list[str]:
        return [stage.name for stage in (*self.forerunners[::-1], self)]

    @property
    def page_settings(self) -> str:
        return " ".join(self._stage_names) if self.continuation else ""

    def charts(self, manifest: MixtureManifest) -> dict[str, Chart]:
        charts: dict[str, Chart] = {"lengths": partial(pages.draw_lengths, manifest)}
        if len(manifest.settings.buckets) > 1:
            charts["shares_along_stream"] = partial(pages.draw_shares, manifest)
        if manifest.details.chain:
            chain = [*manifest.details.chain, manifest.stage_read(self.name)]
            if len(names := self._stage_names) == len(chain):  # they may have been renamed since
                chain = [replace(one, name=name) for one, name in zip(chain, names, strict=True)]
            charts["shares_across_stages"] = partial(pages.draw_stage_shares, chain)
            charts["passes_across_stages"] = partial(pages.draw_stage_passes, chain)
        return charts


def _edited(files: Mapping[str, NamedFile], manifest: MixtureManifest) -> list[str]:
    then = manifest.details.files
    return sorted({f"{f.name} changed" for rule, f in files.items() if f.digest != then.get(rule)})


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

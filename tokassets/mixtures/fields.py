"""The asset `fields/MIXTURE`: the annotations that a mixture's filters and its `by` read."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tokassets.base.errors import DataError
from tokassets.base.findings import Findings, Question, as_name
from tokassets.base.printable import some, spelled
from tokassets.base.settings import Settings
from tokassets.copies.counts import CopyCounter, Nearness
from tokassets.mixtures.chain import LinkedMixture
from tokassets.mixtures.copies_stage import CopiesStage
from tokassets.mixtures.distribution import Distribution, FieldTally, Presence, summary_of
from tokassets.mixtures.examples import Example, excerpt_of
from tokassets.mixtures.field_origins import FieldOrigins
from tokassets.mixtures.field_pages import field_views
from tokassets.mixtures.settings import Mixture
from tokassets.recipe.pages import Markdown, Metadata, Previews, Table, code
from tokassets.recipe.stage import AnyStage, Context, View
from tokassets.shards.annotations import (
    AnnotatedDetails,
    AnnotatedShard,
    AnnotationsManifest,
    AnnotationStage,
    LinkedShard,
    ShardAnnotation,
    Wanted,
)
from tokassets.shards.row_values import FieldAnnotation, FieldValues, lacking_in
from tokassets.shards.stage import ShardsStage
from tokassets.sources.attached import AttachedStage
from tokassets.sources.conditions import Bounds, bounds_of, values_of
from tokassets.sources.file_settings import COPIES
from tokassets.sources.notes import LEAST_FULL_ROWS
from tokassets.store.annotations import AnnotationFile, AnnotationLink
from tokassets.store.manifest import fingerprint

_MOST_PLOTS = 8
_PAGES_VERSION = 1  # raise it when they would be drawn otherwise

FieldFigures = dict[tuple[str, str], tuple[FieldTally, Presence]]  # by source and field


class AnnotationRequest(NamedTuple):
    """The annotations that a mixture needs of one view of a source."""

    shards: ShardsStage
    view: View
    annotations: list[ShardAnnotation]

    def wanted(self, context: Context) -> list[Wanted]:
        return [
            Wanted(shard, self.annotations) for shard in self.shards.annotated(context, self.view)
        ]

    @property
    def fields(self) -> list[str]:
        return [one.field for one in self.annotations if isinstance(one, FieldValues)]

    @property
    def attachments(self) -> list[AttachedStage]:
        source = self.shards.source
        names = dict.fromkeys(map(source.settings.attachment_of, self.fields))
        return [AttachedStage(source, name) for name in names if name]


@dataclass(frozen=True, kw_only=True)
class FieldsDetails(AnnotatedDetails):
    # Both are by source and field.
    distributions: dict[str, dict[str, Distribution]]
    presence: dict[str, dict[str, Presence]] = field(default_factory=dict)
    pooled: dict[str, Distribution] = field(default_factory=dict)  # of those that several have


@dataclass(kw_only=True)
class FieldsManifest(AnnotationsManifest):
    KIND = "fields"
    details: FieldsDetails

    @classmethod
    def upgraded(cls, content: dict[str, Any]) -> dict[str, Any]:
        if content["format_version"] == 1:
            pieces = content["details"].pop("pieces")
            columns = [column for piece in pieces for column in piece["columns"].values()]
            content["details"]["old_containers"] = columns
        return content


def field_figures(task: list[Wanted], linked: list[LinkedShard]) -> FieldFigures:
    """Tally the fields of some shards, in a worker."""
    figures: FieldFigures = {}
    for (shard, annotations), links in zip(task, linked, strict=True):
        for name in (one.field for one in annotations if isinstance(one, FieldAnnotation)):
            key = shard.corpus.name, name
            tally, presence = figures.get(key) or (FieldTally(), Presence())
            figures[key] = tally, presence + _tally(shard, name, links.links[name], tally)
    return figures


def _tally(shard: AnnotatedShard, name: str, link: AnnotationLink, tally: FieldTally) -> Presence:
    if link.rows != shard.summary.rows:
        raise DataError(
            f"{shard.corpus.name}/{shard.summary.path} has other rows when {name} is looked for in "
            "its header. Remove the lines above its header."
        )
    opened, presence, done = shard.open(), Presence(), 0
    for table in AnnotationFile(shard.store, link.fingerprint).tables():
        presence += Presence(table.num_rows, *lacking_in(table))
        index = opened.index(done, min(done + table.num_rows, shard.summary.documents))
        index = index[index["row"] < presence.rows]
        tally.add(shard.key, table, index)
        done += len(index)
    if presence.rows and presence.lacking == presence.rows:
        return replace(presence, bare_file=shard.summary.path)
    return replace(
        presence, has_full_piece=presence.rows >= LEAST_FULL_ROWS and not presence.lacking
    )


def summed(figures: Iterable[FieldFigures]) -> FieldFigures:
    sums: FieldFigures = {}
    for key, (tally, presence) in (item for part in figures for item in part.items()):
        total, present = sums.get(key) or (FieldTally(), Presence())
        total.absorb(tally)
        sums[key] = total, present + presence
    return sums


def details_of(shards: list[LinkedShard], figures: list[FieldFigures]) -> FieldsDetails:
    tallies: dict[str, dict[str, FieldTally]] = defaultdict(dict)
    presence: dict[str, dict[str, Presence]] = defaultdict(dict)
    for (source, name), (tally, present) in summed(figures).items():
        tallies[source][name], presence[source][name] = tally, present
    distributions = {
        source: {name: tally.distribution() for name, tally in by_field.items()}
        for source, by_field in tallies.items()
    }
    pooled = {}
    for name, count in Counter(name for by_field in tallies.values() for name in by_field).items():
        if count > 1:
            total = FieldTally()
            for by_field in tallies.values():
                total.absorb(by_field.get(name, FieldTally()))
            pooled[name] = total.distribution()
    return FieldsDetails(
        shards=shards, distributions=distributions, presence=dict(presence), pooled=pooled
    )


class FieldsStage(AnnotationStage[FieldsManifest, list[Wanted]]):
    prefix = noun = "fields"
    group = "fields"
    is_helper = True
    doing = "Fields of"
    manifest_type = FieldsManifest
    rows_are = "pieces"
    has_ledger = False
    starts_ahead = False  # two mixtures side by side would each read the same piece
    summarise = field_figures

    def __init__(self, mixture: LinkedMixture[Any], requests: list[AnnotationRequest]) -> None:
        super().__init__(mixture.project, mixture.name, Settings())
        self.mixture, self.requests = mixture, requests
        self.attachments = [stage for request in requests for stage in request.attachments]
        self.counts_copies = any(COPIES in request.fields for request in requests)
        stages: list[AnyStage] = [*(request.shards for request in requests), *self.attachments]
        if self.counts_copies:
            stages += map(mixture.shards_of, mixture.pooled_sources)
            stages += [CopiesStage(mixture)] if mixture.settings.near else []
        self.inputs = [*{stage.key: stage for stage in stages}.values()]

    def identity(self) -> dict[str, Any]:
        labels: dict[str, dict[str, None]] = defaultdict(dict)
        for shards, _, annotations in self.requests:
            labels[shards.name].update(dict.fromkeys(one.label for one in annotations))
        identity = {"the list of fields": {source: [*names] for source, names in labels.items()}}
        if self.counts_copies and (near := self.mixture.settings.near):
            identity["dedup"] = near.identity("prefer")
        return identity

    def describe(self) -> str:
        labels = sorted({one.label for request in self.requests for one in request.annotations})
        return (
            f"Fields {some([*map(code, labels)])} for mixture `{self.name}`.\n\n"
            "A file for each piece and field, which every mixture shares. A new threshold, list "
            "or weight reads only these."
        )

    def resolve(self, context: Context) -> list[Wanted]:
        attached = {(one.owner.name, one.label): one.listed(context) for one in self.attachments}
        origins = FieldOrigins(attached, self._counter(context) if self.counts_copies else None)
        with self.naming():
            return origins.located(
                [one for request in self.requests for one in request.wanted(context)]
            )

    def _counter(self, context: Context) -> CopyCounter:
        mixture, nearness = self.mixture, None
        if near := mixture.settings.near:
            nearness = Nearness(context.manifest(CopiesStage(mixture)), near.near, near.spared)
        stages = map(mixture.shards_of, mixture.pooled_sources)
        return CopyCounter(
            [s for one in stages for s in one.annotated(context, "training")], nearness
        )

    def fingerprint(self, resolved: list[Wanted]) -> str:
        shards = [(w.shard.key, w.shard.summary.fingerprint, w.fingerprints) for w in resolved]
        return fingerprint("fields", shards=shards)

    def wanted(self, resolved: list[Wanted]) -> list[Wanted]:
        return resolved

    def manifest_of(
        self,
        context: Context,
        resolved: list[Wanted],
        shards: list[LinkedShard],
        summaries: list[Any],
    ) -> FieldsManifest:
        details = details_of(shards, summaries)
        for request in self.requests:
            _require_values(request, details.distributions.get(request.shards.name, {}))
        return FieldsManifest(fingerprint=self.fingerprint(resolved), details=details)

    @property
    def _bounds(self) -> dict[str, list[Bounds]]:
        bounds: dict[str, list[Bounds]] = defaultdict(list)
        for rule in self.mixture.settings.rules():
            bounds[rule.field] += bounds_of(rule.condition)
        return {name: of_field for name, of_field in bounds.items() if of_field}

    @property
    def page_settings(self) -> str:
        return repr(self._bounds) if self._bounds else ""

    def metadata(self, context: Context, manifest: FieldsManifest) -> Metadata:
        views = field_views(manifest.details.distributions, manifest.details.pooled, self._bounds)
        version = f"{_PAGES_VERSION} {self.page_settings}"
        previews = Previews(self.store, manifest.fingerprint, version)
        if (sections := previews.recall()) is None:
            frozen = self.mixture.tokenizer.frozen(context)
            shards = {
                e.key: e for one in self.requests for e in one.shards.entries(context, one.view)
            }

            def excerpt(example: Example) -> str:
                return excerpt_of(self.store, frozen, shards[example.shard], example.row)

            shaped = [view for view in views if view.pooled.has_shape][:_MOST_PLOTS]
            sections = {f"by {spelled(view.name)}": view.section(excerpt) for view in shaped}
            previews.remember(sections)
        rows = [
            {"field": spelled(view.name), "of the tokens": spelled(summary_of(view.pooled))}
            for view in views
        ]
        table = {"distributions": Table(rows)} if rows else {}
        return table | {label: Markdown(section) for label, section in sections.items()}


def _require_values(request: AnnotationRequest, distributions: dict[str, Distribution]) -> None:
    """Refuse an attached field that `missing: null` has left null for a whole source."""
    source = request.shards.source
    for name in filter(source.settings.attachment_of, request.fields):
        if name in distributions and [*distributions[name].values] == ["null"]:
            raise DataError(
                f"`{name}` is null for every document of source {source.name!r}. Check the "
                "column's name, and that the keys or the names of the files agree."
            )


def absent_fields(mixture: Mixture, stated: Mixture, details: FieldsDetails) -> Findings:
    """Refuse a field that no row has, and ask about one that a source or a whole file lacks.

    `stated` is the mixture without what it inherits.
    """
    presence = {
        (source, name): present
        for source, by_field in details.presence.items()
        for name, present in by_field.items()
    }
    needed = {
        (source, rule.field)
        for rule in mixture.rules()
        if rule.verb == "keep" and None not in values_of(rule.condition)
        for source in mixture.sources_of(rule.bucket)
    }
    needed |= {(s, f) for b in mixture.strata.values() for s in b.sources for f in b.by or []}
    known = {name for (_, name), present in presence.items() if present.lacking < present.rows}
    inherited = {rule.field for rule in mixture.rules()} - {rule.field for rule in stated.rules()}
    if mixture.near and mixture.near.prefer and not stated.near:
        inherited.add(mixture.near.prefer)
    known |= inherited
    findings = Findings()
    expecting = {
        (source, rule.field): rule
        for rule in mixture.rules()
        if None not in values_of(rule.condition)
        for source in mixture.sources_of(rule.bucket)
    }
    for (source, name), present in presence.items():
        if source not in mixture.source_names:
            continue
        if present.lacking == present.rows and ((source, name) in needed or name not in known):
            remedy = "move the condition to a bucket" if name in known else "mend the name"
            if name in inherited:
                remedy = f"end the earlier stage's condition with `lift: [keep.{name}]`"
            raise DataError(
                f"No row of source {source!r} has the field {name!r}. Its rows have: "
                f"{some(present.others, 30) or 'no fields'}. Add the field, or {remedy}."
            )
        if not present.lacking:
            continue
        problem = f"{present.lacking:,} of the {present.rows:,} rows of {source!r} lack `{name}`"
        rule = expecting.get((source, name))
        # A flag that only the rows to drop have is missing in whole files, and that is no fault.
        is_sparse = present.lacking < present.rows and not present.has_full_piece
        if rule and present.bare_file and (rule.files or rule.verb == "keep" or not is_sparse):
            findings.questions.append(
                Question(
                    f"{source}_lacks_{as_name(name)}",
                    f"{problem}, so `{rule.setting}` cannot judge them",
                    f"They have {some(present.others, 30) or 'other fields'}. If one of those "
                    "holds it, give that a condition too.",
                    f"{source}/{present.bare_file}",
                )
            )
        else:
            findings.notes.append(f"{problem}, which counts as null there.")
    return findings

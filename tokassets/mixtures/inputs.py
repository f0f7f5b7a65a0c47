"""What a mixture is made from, and its fingerprint."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tokassets.base.settings import as_list
from tokassets.mixtures.borrowing import Borrowed, named_shards
from tokassets.mixtures.fields import FieldsDetails, details_of, field_figures
from tokassets.mixtures.filters.base import Filter
from tokassets.mixtures.manifest import HandedOn
from tokassets.mixtures.settings import Mixture
from tokassets.mixtures.targets import Demand, declared_leaves
from tokassets.mixtures.usage import UsageManifest
from tokassets.reading.gather import Framing
from tokassets.reading.stream import ShardEntry
from tokassets.recipe.stage import Context
from tokassets.shards.annotations import AnnotationLinks, Wanted, ensure_on
from tokassets.sources.lists import NamedFile
from tokassets.store.manifest import fingerprint

# The manifest has these as ids, as content or through the shards, and not as they are written.
_RESOLVED = "tokenizer buckets sources begin_document end_document exclude after decontaminate"


@dataclass(frozen=True)
class MixtureInputs:
    mixture: Mixture
    framing: Framing
    tokenizer: str  # its folder
    shards: list[ShardEntry]
    filters: Sequence[Filter] = ()
    unmarked: Collection[str] = ()  # the sources whose documents take no markers
    annotations: AnnotationLinks = field(default_factory=dict)
    # Those of filters that only a pinned earlier build names, which no stage has ensured.
    lacking: Sequence[Wanted] = ()
    files: Mapping[str, NamedFile] = field(default_factory=dict)  # by rule, or `BUCKET.weights`
    borrowed: Borrowed = field(default_factory=Borrowed)
    readings: Sequence[UsageManifest] = ()  # of earlier stages, the first first
    handed_on: Sequence[HandedOn] = ()  # to later stages
    inherited: Sequence[HandedOn] = ()  # from the builds of earlier ones
    watched: Sequence[ShardEntry] = ()  # of the sources of earlier stages, or of a lender
    former: Sequence[ShardEntry] = ()  # of earlier stages, from files that have changed since
    # The sources whose documents leave the validation once they are gone, since a list is new.
    doubted_sources: Collection[str] = ()
    holds_out_prompts: bool = False  # though all else compares whole texts
    sample_weights: Mapping[str, float] = field(default_factory=dict)  # by source, in a plan

    @property
    def reads_text_hashes(self) -> bool:
        return bool(self.mixture.holdout) or any(one.reads_text_hashes for one in self.filters)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that decide the order, with markers as ids and weights as shares."""
        mixture, framing = self.mixture, self.framing
        demand = Demand(mixture, declared_leaves(mixture))
        shares = demand.shares([1] * len(demand.leaves))
        buckets = [
            {"name": name, "share": str(share), "passes": bucket.most_passes}
            | self._by_content(bucket.identity("weight", "passes", "max_passes"), f"{name}.")
            | ({"each": str(bucket.passes.normalize())} if bucket.passes else {})
            for (name, bucket), share in zip(mixture.strata.items(), shares, strict=True)
        ]
        settings = self._by_content(mixture.identity(*_RESOLVED.split()), "")
        if isinstance(mixture.holdout, str):
            settings["holdout"] = 0
        if mixture.after:
            settings["partly_read"] = mixture.after.partly_read
        if self.holds_out_prompts:
            settings["held_out_by"] = "prompt"
        for one in self.filters:
            settings |= one.recorded
        return settings | {
            "dtype": framing.dtype,
            "begin": framing.begin,
            "end": framing.end,
            "has_chats": framing.has_masks,
            "has_pairs": framing.has_pairs,
            "buckets": buckets,
        }

    def _by_content(self, settings: dict[str, Any], prefix: str) -> dict[str, Any]:
        """Return the settings with a digest in place of each file's path."""
        places = {f"{prefix}weights": settings.get("weights")}
        for verb in ("keep", "drop"):
            for name, rule in settings.get(verb, {}).items():
                listed = [
                    part for part in as_list(rule) if isinstance(part, dict) and "file" in part
                ]
                for number, part in enumerate(listed, 1):
                    places[f"{prefix}{verb}:{name}" + (f"#{number}" if number > 1 else "")] = part
        for name in places.keys() & self.files.keys():
            places[name]["file"] = self.files[name].digest  # type: ignore[index]
        return settings

    @cached_property
    def fingerprint(self) -> str:
        annotations = {
            (*key, label): link.fingerprint
            for key, links in self.annotations.items()
            for label, link in links.items()
        }
        for wanted in self.lacking:
            for annotation, name in zip(wanted.annotations, wanted.fingerprints, strict=True):
                annotations[*wanted.shard.key, annotation.label] = name
        return fingerprint(
            "mixture",
            settings=self.settings,
            shards=named_shards(self.shards),
            filters=[[one.reason, one.version, one.identity()] for one in self.filters],
            handed_on=[(item.name, item.value) for item in self.handed_on],
            watched=named_shards([*self.watched, *self.former]),
            doubted=sorted(self.doubted_sources),
            annotations=sorted(annotations.items()),
            uses=[file.sha256 for reading in self.readings for file in reading.uses.values()],
            chain=[reading.details.chain for reading in self.readings[-1:]],
        )


def with_lacking_annotations(
    context: Context, inputs: MixtureInputs
) -> tuple[MixtureInputs, FieldsDetails]:
    """Ensure the annotations that no stage has. Return the inputs with them, and their figures."""
    annotations = dict(inputs.annotations)
    results = ensure_on(context.pool, inputs.lacking, field_figures, context.damaged)
    for shard in (shard for ensured in results for shard in ensured.shards):
        annotations[shard.key] = {**annotations.get(shard.key, {}), **shard.links}
    figures = details_of([], [ensured.summary for ensured in results])
    return replace(inputs, annotations=annotations), figures

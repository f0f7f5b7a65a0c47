"""A mixture's supply before it is built. Its real filters run, on its shards or on samples."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from tokassets.base.arrays import Integers
from tokassets.base.errors import DamagedError, DataError
from tokassets.base.findings import Question
from tokassets.commands.plan.forecast import Estimated, SourceForecast
from tokassets.compute.pool import InlinePool, Pool
from tokassets.mixtures.distribution import Distribution
from tokassets.mixtures.field_origins import FieldOrigins, is_gathered
from tokassets.mixtures.fields import absent_fields, details_of, field_figures
from tokassets.mixtures.filters.base import Filter, GroupFilter
from tokassets.mixtures.inputs import MixtureInputs, with_lacking_annotations
from tokassets.mixtures.manifest import sizes_in, sums_by
from tokassets.mixtures.mix import measure
from tokassets.mixtures.questions import source_note_questions
from tokassets.mixtures.routing import NOWHERE
from tokassets.mixtures.settings import EachBucket, Mixture, Unit
from tokassets.mixtures.stage import MixtureStage
from tokassets.mixtures.targets import Demand, Reserve, Targets
from tokassets.reading.spans import DOCUMENT, amount_of, joined
from tokassets.recipe.stage import Context
from tokassets.shards.annotations import Wanted, ensure_all, links_of
from tokassets.store.files import Store
from tokassets.store.manifest import Amount
from tokassets.store.scratch import read_records, scratch_folder
from tokassets.tokenizers.frozen import TokenizerManifest


@dataclass(frozen=True)
class BucketForecast:
    """What one bucket is expected to supply, in the mixture's unit."""

    supply: Estimated  # after the filters
    left: Estimated  # for training, after the holdout
    held: int
    shortest: float  # it has a document no larger than this
    spent: Sequence[int] = ()  # of each pass, by earlier stages


@dataclass(frozen=True)
class MixtureForecast:
    demand: Demand
    buckets: list[BucketForecast]  # one for each of the demand's leaves
    ratios: dict[str, dict[Unit, float]]  # by declared bucket: other units, for one of its own
    thresholds: dict[str, float] = field(default_factory=dict)
    unknown: Sequence[str] = ()  # the reasons of the filters whose toll no sample can tell
    distributions: dict[str, dict[str, Distribution]] = field(default_factory=dict)
    questions: list[Question] = field(default_factory=list)
    masked_lengths: Integers = field(default_factory=lambda: np.empty(0, np.int64))  # sampled
    passed: Amount = field(default_factory=Amount)  # of the sample, by the filters

    def reserves(self, end: str) -> list[Reserve]:
        """Return each bucket's reserve, with every supply at one `end` of its range: low, likely or
        high.
        """
        mixture = self.demand.mixture
        part, whole = (mixture.size or 0, mixture.simulate) if mixture.simulate else (1, 1)
        return [Reserve(-(-getattr(b.left, end) * part // whole), b.spent) for b in self.buckets]

    def asked(self, end: str) -> Targets:
        return self.demand.asked([getattr(b.left, end) for b in self.buckets], self.reserves(end))


class _SampleContext(Context):
    """Has frozen tokenizers, and a sample of each source in place of its tokens."""

    def __init__(
        self, tokenizers: dict[str, TokenizerManifest], samples: dict[str, SourceForecast]
    ) -> None:
        super().__init__(InlinePool())
        self._manifests |= tokenizers
        for key, source in samples.items():
            self._manifests[key] = source.manifest


def sampled_forecast(
    stage: MixtureStage,
    mixture: Mixture,
    tokenizers: dict[str, TokenizerManifest],
    samples: dict[str, SourceForecast],
) -> MixtureForecast:
    """Run the filters that need only `samples`, which are by the keys of their tokens.

    A filter that needs more, or that compares the rows that were not read, may take everything.
    """
    context, sources = (
        _SampleContext(tokenizers, samples),
        [s.settings for s in stage.pooled_sources],
    )

    def are_sampled(fields: Iterable[str]) -> bool:
        return not any(is_gathered(name, source) for name in fields for source in sources)

    usable = [one for one in stage.filters if are_sampled(a.label for a in one.annotations)]
    filters = [one for one in usable if all(map(context.has, one.stages(stage)))]
    unparted = {
        name: bucket.model_copy(update={"by": None, "weights": None})
        for name, bucket in mixture.strata.items()
        if not are_sampled(bucket.by or ())
    }
    if unparted:
        mixture = mixture.model_copy(update={"buckets": mixture.strata | unparted})
    pooled = {s.name: samples[stage.shards_of(s).key] for s in stage.pooled_sources}
    is_whole = all(source.sample.is_whole for source in pooled.values())

    def is_known(one: Filter) -> bool:
        if isinstance(one, GroupFilter) and one.compares_pool and not is_whole:
            return False
        stages = one.stages(stage)
        return all(other.key in samples and samples[other.key].sample.is_whole for other in stages)

    unknown = [one.reason for one in stage.filters if one not in usable or not is_known(one)]
    unknown += [f"{name}.by" for name in unparted]
    unknown += ["already_read"] if mixture.after else []
    wanted = [
        Wanted(
            samples[request.shards.key].shard,
            [a for a in request.annotations if are_sampled([a.label])],
        )
        for request in stage.annotation_requests(filters, [])
        if request.shards.key in samples
    ]
    with stage.naming():
        ensured = ensure_all((), field_figures, FieldOrigins().located(wanted))
        inputs = stage.inputs_with(context, mixture, filters, links_of(ensured.shards))
        store = next(iter(pooled.values())).shard.store
        forecast = _scaled(store, inputs, pooled, [*dict.fromkeys(unknown)])
        details = details_of([], [ensured.summary])
    questions = [*stage.foreseen_questions(context), *source_note_questions(stage, context)]
    with suppress(DataError):  # a field that no sampled row has is warned of
        questions += absent_fields(mixture, stage.stated, details).questions
    distributions = details.distributions
    for source, by_field in distributions.items():
        for name, distribution in by_field.items():
            by_field[name] = distribution.scaled(pooled[source].sample.scale)
    forecast = replace(
        forecast, distributions=distributions, questions=questions + forecast.questions
    )
    if is_whole and not unknown:
        return _measured_forecast(store, InlinePool(), inputs, forecast, [])
    return forecast


def _scaled(
    store: Store, inputs: MixtureInputs, sources: dict[str, SourceForecast], unknown: list[str]
) -> MixtureForecast:
    """Return the supplies of whole sources, by the share of their samples that each bucket gets."""
    mixture, framing = inputs.mixture, inputs.framing
    weights = {name: source.sample.scale for name, source in sources.items()}
    unsplit = mixture.model_copy(update={"holdout": 0, "simulate": None})
    with scratch_folder(store) as scratch:
        screening = replace(inputs, mixture=unsplit, sample_weights=weights)
        measured = measure(store, InlinePool(), scratch, screening)
        files = [file for tier in measured.supply.tiers for file in tier.files]
        passed = read_records(store, [file.whole for file in files], DOCUMENT)
    demand = Demand(mixture, measured.job.router.leaves)
    leaf_of = {}
    for place, entry in enumerate(inputs.shards):
        rows, of_source = (
            sources[entry.source].sample.entries["row"],
            passed[passed["shard"] == place],
        )
        leaf_of[entry.source] = np.full(len(rows), NOWHERE)
        leaf_of[entry.source][rows.searchsorted(of_source["row"])] = of_source["bucket"]

    is_whole = all(source.sample.is_whole for source in sources.values())
    sums: dict[str, Counter[Unit]] = defaultdict(Counter)
    supplies, shortest = [], []
    for place, (leaf, bucket) in enumerate(zip(demand.leaves, demand.buckets, strict=True)):
        supply = Estimated()
        for name in bucket.sources:
            passing = leaf_of[name] == place if inputs.filters or bucket.by else None
            units: set[Unit] = {mixture.unit, "tokens", "documents"}
            amounts = {unit: sources[name].amount(unit, framing, passing) for unit in units}
            sums[leaf.declared].update({unit: amount.likely for unit, amount in amounts.items()})
            supply += amounts[mixture.unit]
        # A value of `by` that the sample missed would take its own part of the weight.
        is_sure = not unknown and (is_whole or (bucket.weights is None and bucket.alpha == 1))
        supplies.append(supply if is_sure else replace(supply, low=0))
        sizes = sizes_in(mixture.unit, passed[passed["bucket"] == place])
        shortest.append(int(sizes.min()) if len(sizes) else math.inf)

    # Every copy of a held-out text leaves the pool, in whichever bucket it is.
    held = _held(demand, [supply.likely for supply in supplies])
    copies = np.unique(passed["hash_high"], return_counts=True)[1]
    spans_buckets = len(np.unique(passed[["hash_high", "bucket"]])) > len(copies)
    buckets = []
    for supply, apart, least in zip(supplies, held, shortest, strict=True):
        loss = int(copies.max(initial=1)) * (sum(held) if spans_buckets else apart)
        if mixture.match == "prompt" and any(held):
            loss = supply.low  # any number of texts may have a held-out prompt
        left = (supply.low - loss, supply.likely - apart, supply.high - apart)
        buckets.append(BucketForecast(supply, Estimated(*(max(0, n) for n in left)), apart, least))
    ratios = {
        name: {unit: total / max(1, totals[mixture.unit]) for unit, total in totals.items()}
        for name, totals in sums.items()
    }
    # A value that a part of the rows lacks may well be in the rest.
    questions = [q for q in measured.findings.questions if is_whole or q.name != "absent_values"]
    return MixtureForecast(
        demand,
        buckets,
        ratios,
        measured.thresholds,
        unknown,
        questions=questions,
        masked_lengths=passed["length"][passed["has_mask"] == 1].astype(np.int64),
        passed=amount_of(passed, "length"),
    )


def _held(demand: Demand, supplies: list[int]) -> list[int]:
    """Return about what each bucket gives to validation."""
    if not isinstance(holdout := demand.mixture.holdout, EachBucket):
        return demand.holdout(supplies)
    totals: Counter[str] = Counter()
    for leaf, supply in zip(demand.leaves, supplies, strict=True):
        totals[leaf.declared] += supply
    pairs = zip(demand.leaves, supplies, strict=True)
    return [-(-holdout.each_bucket * n // max(1, totals[leaf.declared])) for leaf, n in pairs]


def exact_forecast(
    stage: MixtureStage, context: Context, sampled: MixtureForecast, warnings: list[str]
) -> MixtureForecast:
    """Return the figures of a build, from its inputs' builds, which must be fresh."""
    inputs, doubts = stage.resolve(context), list[str]()
    inputs, _ = with_lacking_annotations(context, inputs)
    forecast = _measured_forecast(stage.store, context.pool, inputs, sampled, doubts)
    warnings += [f"In mixture {stage.name!r}: {warning}" for warning in doubts]
    return forecast


def _measured_forecast(
    store: Store, pool: Pool, inputs: MixtureInputs, sampled: MixtureForecast, warnings: list[str]
) -> MixtureForecast:
    mixture, is_possible = inputs.mixture, True
    with scratch_folder(store) as scratch:
        try:
            measured = measure(store, pool, scratch, inputs)
        except DamagedError:
            raise
        except DataError as error:  # if the holdout cannot be chosen, nothing is left to train on
            warnings.append(str(error))
            unsplit = replace(inputs, mixture=mixture.model_copy(update={"holdout": 0}))
            measured, is_possible = measure(store, pool, f"{scratch}/unsplit", unsplit), False
    supply, demand = measured.supply, Demand(mixture, measured.job.router.leaves)
    apart = joined([part for split in supply.holdout.values() for part in split.orders], DOCUMENT)
    held = sums_by(apart["bucket"], sizes_in(mixture.unit, apart), len(supply.reserves)).tolist()
    reserves = supply.reserves
    if not is_possible:
        reserves, held = [Reserve(0)] * len(held), supply.sizes
    longest = min(supply.longest, 1) if mixture.unit == "documents" else supply.longest
    seen = {n.name: b.shortest for n, b in zip(sampled.demand.leaves, sampled.buckets, strict=True)}
    buckets = [
        BucketForecast(
            Estimated.exactly(reserve.size + size),
            Estimated.exactly(reserve.size),
            size,
            min(longest, seen.get(leaf.name, longest)),
            reserve.spent,
        )
        for leaf, reserve, size in zip(demand.leaves, reserves, held, strict=True)
    ]
    return replace(
        sampled,
        demand=demand,
        buckets=buckets,
        thresholds=measured.thresholds,
        unknown=(),
        questions=_each_kind_once(measured.findings.questions, sampled.questions),
    )


def _each_kind_once(exact: list[Question], sampled: list[Question]) -> list[Question]:
    names = {question.name for question in exact}
    return exact + [question for question in sampled if question.name not in names]

"""What a build would need and give: exact where shards exist, else estimated from a sample."""

import math
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import chain
from typing import Any

import numpy as np

from tokassets.base.errors import TokassetsError
from tokassets.base.findings import OpenQuestion, Question, listed_questions
from tokassets.commands.plan.forecast import EncodedSample, SourceForecast
from tokassets.commands.plan.sampling import sample_source
from tokassets.commands.plan.supplies import MixtureForecast, exact_forecast, sampled_forecast
from tokassets.compute.pool import Pool, usable_cores
from tokassets.exports.stage import ExportStage
from tokassets.mixtures.manifest import Sizes
from tokassets.mixtures.settings import MAX_PASSES, MAX_SIZE
from tokassets.mixtures.stage import MixtureStage
from tokassets.packings.stage import PackingStage
from tokassets.reading.gather import Framing
from tokassets.reading.spans import DOCUMENT
from tokassets.recipe.freshness import freshness
from tokassets.recipe.graph import Graph
from tokassets.recipe.stage import AnyStage, Context, of_kind
from tokassets.shards.manifest import ShardsManifest
from tokassets.shards.questions import questions_of
from tokassets.shards.stage import ShardsStage
from tokassets.sources.listing.inventory import Inventory
from tokassets.sources.reader import Corpus
from tokassets.sources.stage import SourceStage, views_needed
from tokassets.store.files import Store
from tokassets.store.manifest import Amount
from tokassets.store.shard_file import ENTRY
from tokassets.tokenizers.encoder import Encoder
from tokassets.tokenizers.frozen import Frozen
from tokassets.tokenizers.stage import freeze

Report = dict[str, Any]

_SAMPLE_SHARE = 0.02
_SAMPLE_BYTES = (128 << 10, 4 << 20)  # of a source: the least and the most
_EXCLUDED_BYTES = 16 << 20  # a source that a mixture excludes is read whole up to this size
_UNFILTERED = {"keep": {}, "drop": {}, "on_bad_row": "skip"}
_HEADROOM = 1.1  # on a suggested limit, for the error of the estimate
_OVERHEAD = 1.5  # reading, hashing and writing, as a multiple of encoding alone
STEP_TOKENS = 2**22
_MOST_SHORTAGES = 8


def estimate_build(graph: Graph, pool: Pool) -> Report:
    """Estimate what a build would need and give.

    It freezes the tokenizers, and leaves nothing else in the store.
    """
    graph.validate_against_files()
    with tempfile.TemporaryDirectory(prefix="tokassets-") as folder:
        return _estimate(graph, pool, Store(folder), {})


def sampled_questions(graph: Graph, pool: Pool) -> dict[str, list[OpenQuestion]]:
    """Return, by key, the open questions that samples show. An error ends the search."""
    questions: dict[str, list[OpenQuestion]] = {}
    with (
        suppress(TokassetsError, OSError),
        tempfile.TemporaryDirectory(prefix="tokassets-") as folder,
    ):
        _estimate(graph, pool, Store(folder), questions)
    return questions


def _estimate(
    graph: Graph, pool: Pool, samples: Store, questions: dict[str, list[OpenQuestion]]
) -> Report:
    """`questions` gets the open ones as they are found."""

    def ask(stage: AnyStage, found: Iterable[Question]) -> None:
        questions[stage.key] = stage.still_open(found)

    warnings: list[str] = []
    stages, context = graph.entries(MixtureStage), Context(pool)
    tokenizers, frozen, engines = {}, {}, {}
    for tokenizer in dict.fromkeys(stage.tokenizer for stage in stages.values()):
        tokenizers[tokenizer.key], _ = freeze(tokenizer.request(), graph.store)
        frozen[tokenizer] = Frozen.of(graph.store, tokenizers[tokenizer.key])
        engines[tokenizer], _ = tokenizer.admit(frozen[tokenizer], pool)
        ask(tokenizer, tokenizer.that_matter(tokenizers[tokenizer.key].findings).questions)
    built = [other.key for stage in stages.values() for other in stage.inputs if other.ref()]
    states = freshness(graph, built) if built else {}
    fresh = {key for key, state in states.items() if state.state == "fresh"}

    estimates, inventories, sources, sampled = {}, {}, {}, 0
    trained_part = set()  # the sources of which only the training files are sampled
    for shards in of_kind(ShardsStage, graph.stages.values()):
        source, tokenizer = shards.source, shards.tokenizer
        views = views_needed(graph, source.name, tokenized_only=True)
        inventories[source.name] = inventory = source.inventory(pool, views[0], identify=False)
        ask(source, inventory.findings.questions)
        corpus = source.corpus(inventory.origin)
        encoder = corpus.kind.encoder(frozen[tokenizer], engines[tokenizer])
        manifest = context.manifest(shards) if shards.key in fresh else None
        sample, unfiltered, read = _samples(
            corpus, inventory, encoder, manifest is None, "whole" in views
        )
        shard = sample.as_shard(samples, corpus, frozen[tokenizer])
        stand_in = sample.as_manifest(shard, encoder)
        known = manifest or stand_in
        found = questions_of(corpus, known.counts, known.details.examples)
        is_sampled = not (manifest or sample.is_whole)
        ask(shards, [_of_a_sample(question) for question in found] if is_sampled else found)
        estimate = SourceForecast(
            corpus.kind, sample, unfiltered, _sizes(manifest), shard, stand_in
        )
        estimates[shards.key], sampled = estimate, sampled + read
        sources[shards.key] = _source(source, inventory, estimate, frozen[tokenizer].dtype)
        if inventory.has_held_out and views[0] == "training":
            trained_part.add(source.name)
    mixtures, forecasts = {}, {}
    for name, stage in stages.items():
        if stage.sweep and not (
            stage.sweep.key in fresh and stage.sweep.found_weights(context).weights
        ):
            warnings.append(
                f"Mixture {name!r} is known once sweep {stage.sweep.name!r} has weights."
            )
            continue
        # A sample lacks the test files that training leaves out, and that an exclusion has.
        unsampled = {use.source for use in stage.source_uses if use.view == "whole"} & trained_part
        usable = {k: e for k, e in estimates.items() if e.shard.corpus.name not in unsampled}
        forecast = sampled_forecast(stage, stage.weighed(context), tokenizers, usable)
        if all(other.key in fresh for other in stage.inputs):
            with suppress(OSError, TokassetsError):  # a read-only store has no room to sort in
                forecast = exact_forecast(stage, context, forecast, warnings)
        mixtures[name], distributions = _mixture(forecast, inventories), forecast.distributions
        if stage.fields and stage.fields.key in fresh:
            distributions = context.manifest(stage.fields).details.distributions
        mixtures[name]["fields"] = {
            source: {
                field: asdict(replace(spread, histogram=[], examples=[]))
                for field, spread in by_field.items()
            }
            for source, by_field in distributions.items()
        }
        warnings += [
            f"No row of source {source!r} that was read has the field {field!r}."
            for source, of_source in mixtures[name]["fields"].items()
            for field, spread in of_source.items()
            if [*spread["values"]] == ["null"]
        ]
        warnings += _shortages(stage, mixtures[name]["buckets"], forecast)
        ask(stage, forecast.questions)
        forecasts[name] = forecast
    planned = [one for one in graph.entries(PackingStage).values() if one.mixture.name in mixtures]
    for packing in planned:
        ask(packing, _overlong(packing, forecasts[packing.mixture.name]))
    packings = {
        packing.name: {
            "blocks": -(-mixtures[packing.mixture.name]["tokens"] // packing.settings.seq_len)
        }
        for packing in planned
        if packing.method != "single"
    }
    exports = {}
    for name, export in graph.entries(ExportStage).items():
        if export.mixture.name not in mixtures:
            continue
        # For compressed formats, the size of the bare ids stands in.
        of_source = frozen[export.tokenizer]
        dtype = export.dtype(of_source) if export.format.dtypes else of_source.dtype
        tokens = mixtures[export.mixture.name]["tokens"] * export.epochs
        exports[name] = {"tokens": tokens, "bytes_to_store": tokens * np.dtype(dtype).itemsize}
        ask(export, export.foreseen_questions(context))
    workers = min(pool.workers, usable_cores()) if pool.is_local else pool.workers
    seconds = _OVERHEAD * sum(estimate.sample.seconds for estimate in estimates.values())
    stored = [*sources.values(), *mixtures.values(), *exports.values()]
    return {
        "sources": sources,
        "mixtures": mixtures,
        "packings": packings,
        "exports": exports,
        "bytes_sampled": sampled,
        "bytes_to_read": sum(source["bytes_to_read"] for source in sources.values()),
        "bytes_to_store": sum(entry["bytes_to_store"] for entry in stored),
        "seconds_to_tokenize": round(seconds / workers, 1),
        "workers": workers,
        "questions": [*map(graph.redact, listed_questions([*chain(*questions.values())]))],
        "warnings": [graph.redact(warning) for warning in dict.fromkeys(warnings)],
    }


def _stored_bytes(inventory: Inventory) -> int:
    return sum(piece.size for piece in inventory.pieces)


def _samples(
    corpus: Corpus, inventory: Inventory, encoder: Encoder, is_unbuilt: bool, is_excluded: bool
) -> tuple[EncodedSample, EncodedSample | None, int]:
    """Return a sample, one without the source's conditions if it is needed, and the bytes read."""
    size = _stored_bytes(inventory)
    budget = int(np.clip(size * _SAMPLE_SHARE, *_SAMPLE_BYTES))
    if is_excluded and size <= _EXCLUDED_BYTES:
        budget = size
    sample = sample_source(corpus, inventory.pieces, budget)
    unfiltered, read = None, sample.bytes_read
    if is_unbuilt and (corpus.source.keep or corpus.source.drop) and not sample.is_whole:
        corpus = replace(corpus, source=corpus.source.model_copy(update=_UNFILTERED))
        everything = sample_source(corpus, inventory.pieces, budget)
        unfiltered = EncodedSample(everything, encoder, size)
        read += everything.bytes_read
    return EncodedSample(sample, encoder, size), unfiltered, read


def _sizes(shards: ShardsManifest | None) -> Sizes | None:
    if shards is None:
        return None
    written, trained = shards.ledger.written, sum(s.trained for s in shards.details.shards)
    return Sizes(written.rows, written.tokens, trained)


def _source(stage: SourceStage, inventory: Inventory, source: SourceForecast, dtype: str) -> Report:
    bare = Framing(dtype, None, None, stage.kind.has_mask)
    tokens, documents = source.amount("tokens", bare), source.amount("documents", bare)
    width = np.dtype(dtype).itemsize + stage.kind.has_mask
    return {
        "files": len({piece.path for piece in inventory.pieces}),
        "bytes_to_read": _stored_bytes(inventory),
        "documents": documents.likely,
        "documents_range": [documents.low, documents.high],
        "tokens": tokens.likely,
        "tokens_range": [tokens.low, tokens.high],
        "bytes_to_store": tokens.likely * width + documents.likely * ENTRY.itemsize,
        "license": stage.credit(inventory.origin)["license"],
    }


def _mixture(forecast: MixtureForecast, inventories: dict[str, Inventory]) -> Report:
    demand, asked = forecast.demand, forecast.asked("likely")
    surely, perhaps = _suffices(forecast, "low"), _suffices(forecast, "high")
    buckets, totals = {}, dict.fromkeys(("tokens", "documents"), 0.0)
    for place, reserve in enumerate(forecast.reserves("likely")):
        leaf, supply, need = demand.leaves[place], forecast.buckets[place], asked.amounts[place]
        bucket = demand.buckets[place]
        passes = need / max(1, reserve.size)
        drawn = passes / float(bucket.passes or bucket.max_passes) * supply.left.likely
        fraction = (
            (drawn + supply.held) / max(1, supply.supply.likely) if reserve.size else math.inf
        )
        buckets[leaf.name] = {
            "weight": float(asked.shares[place]),
            "supply": supply.supply.likely,
            "supply_range": [supply.supply.low, supply.supply.high],
            "need": need,
            "holdout": supply.held,
            "passes": round(passes, 3),
            "enough": surely[place],
            "may_be_enough": surely[place] or perhaps[place],
            "limit_bytes": {name: _limit(inventories[name], fraction) for name in bucket.sources},
        }
        for unit, ratio in forecast.ratios[leaf.declared].items():
            totals[unit] = totals.get(unit, 0) + need * (
                1 if unit == demand.mixture.unit else ratio
            )
    return {unit: round(totals[unit]) for unit in ("tokens", "documents")} | {
        "unit": demand.mixture.unit,
        "buckets": buckets,
        "thresholds": forecast.thresholds,
        "known_once_tokenized": [*forecast.unknown],
        "steps": round(totals["tokens"] / STEP_TOKENS, 1),
        "step_tokens": STEP_TOKENS,
        "bytes_to_store": round(totals["documents"] * DOCUMENT.itemsize),
    }


def _limit(inventory: Inventory, fraction: float) -> int | None:
    """Return the `limit` that gives that much of the present supply; None if it takes
    everything.
    """
    limit = _stored_bytes(inventory) * fraction * _HEADROOM
    return math.ceil(limit) if limit + 1 < inventory.available_bytes else None


def _suffices(forecast: MixtureForecast, end: str) -> list[bool]:
    """Say of each bucket whether a build would find enough, and a document for each split."""
    demand, needs = forecast.demand, forecast.asked(end).amounts
    mixture, buckets = demand.mixture, forecast.buckets
    shortest = [
        1 if end == "high" and b.supply.low < b.supply.high else b.shortest for b in buckets
    ]
    splits = [needs]
    if mixture.own_splits == ["validation"]:
        splits.append(demand.holdout([bucket.supply.likely for bucket in buckets]))
    is_possible = sum(needs) <= MAX_SIZE and all(
        any(target >= least for target, least in zip(targets, shortest, strict=True))
        for targets in splits
    )
    rows = zip(needs, forecast.reserves(end), demand.buckets, strict=True)
    return [
        is_possible
        and max(need, mixture.when_short == "fail" and not bucket.by)
        <= reserve.within(min(bucket.most_passes, MAX_PASSES))
        for need, reserve, bucket in rows
    ]


def _shortages(stage: MixtureStage, buckets: Report, forecast: MixtureForecast) -> list[str]:
    warnings = []
    for (label, bucket), supply in zip(buckets.items(), forecast.buckets, strict=True):
        left = supply.left
        has = f"{left.low:,} to {left.high:,}" if left.low < left.high else f"{left.low:,}"
        remedy = "raise its `max_passes` or `limit`, or lower `size`"
        if bucket["may_be_enough"]:
            covered = {key for other in stage.inputs for key in other.upstream}
            keys = " ".join(other.key for other in stage.inputs if other.key not in covered)
            remedy = f"for the exact figure, plan again after `tokassets build {keys}`"
        elif bucket["passes"] > MAX_PASSES:
            remedy = f"a bucket makes at most {MAX_PASSES:,} passes, so lower `size`"
        elif 0 < bucket["need"] <= left.high:
            remedy = "no whole document fits, so raise `size` or `holdout`"
        if not bucket["enough"]:
            warnings.append(
                f"Bucket {label!r} of {stage.name!r} needs {bucket['need']:,} and has {has}: "
                f"{remedy}."
            )
    if more := len(warnings[_MOST_SHORTAGES:]):
        warnings[_MOST_SHORTAGES:] = [f"{more:,} more buckets of {stage.name!r} may be short."]
    return warnings


def _of_a_sample(question: Question) -> Question:
    return replace(question, problem=f"{question.problem} (counted in a sample)")


def _overlong(packing: PackingStage, forecast: MixtureForecast) -> list[Question]:
    lengths = forecast.masked_lengths[forecast.masked_lengths > packing.settings.seq_len]
    if packing.method != "whole" or packing.settings.overlong or not len(lengths):
        return []
    lost = Amount(len(lengths), int(lengths.sum()))
    return [_of_a_sample(packing.overlong_question(lost, forecast.passed, ""))]

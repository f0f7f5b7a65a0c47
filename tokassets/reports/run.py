"""The figures of a whole run, over what was really read at each stage."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from tokassets.base.errors import DataError
from tokassets.compute.pool import Pool, grouped
from tokassets.compute.shuffle import records_a_task
from tokassets.continuation.builds import Build
from tokassets.continuation.recording import Reach
from tokassets.mixtures.candidates import Frames, PoolReader
from tokassets.mixtures.field_origins import is_derived
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.mixtures.settings import VALIDATION
from tokassets.reading.dataset import validation_splits
from tokassets.reading.spans import joined
from tokassets.recipe.stage import Project
from tokassets.reports.breakdown import OTHER, UNKNOWN, Breakdown
from tokassets.reports.browser import Browser
from tokassets.reports.counting import (
    BY_SOURCE,
    LISTED,
    Links,
    PoolShard,
    ReportJob,
    StageCounts,
    Surveyed,
    TokenCounts,
    UsesTask,
    count_uses,
    survey_shards,
)
from tokassets.reports.row_fields import known_fields, with_rows
from tokassets.reports.stages import RunStage, stages_of
from tokassets.reports.takedowns import TakedownList, counts_by_line, filters_for, lists_of
from tokassets.shards.annotations import ShardKey
from tokassets.sources.pieces import Origin
from tokassets.sources.stage import SourceManifest, SourceStage
from tokassets.sources.values import NULL_LABEL
from tokassets.store.scratch import scratch_folder, write_records
from tokassets.store.shard_file import OPEN_COST_BYTES

BETWEEN = "(between documents)"  # a packing's own markers and padding
LICENCES, DAYS, DOMAINS = "(licence)", "(date)", "(url)"  # the breakdowns that need no `--by`
_FORMS: dict[str, Any] = {"licence": "value", "date": "day", "url": "domain"}
_TASK_BYTES = 32 << 20
_MOST_DOMAINS = 1000


@dataclass
class RunFigures:
    """What `tokassets report --json` prints."""

    tokens: int
    documents: int  # that were read, wholly or in part, with their repeats
    stages: list[dict[str, Any]]
    by: dict[str, dict[str, int]]  # for `source` and each field, the tokens of each value
    passes: dict[str, dict[str, float]]  # likewise: those tokens, over all that the sources have
    sources: dict[str, dict[str, Any]]  # what is stated of each, and the rows that it left out
    fields: dict[str, dict[str, str]]  # by source, those taken for a licence, a date and a URL
    licences: dict[str, int]
    days: dict[str, int]
    domains: dict[str, int]
    takedowns: list[dict[str, Any]]
    lines: list[dict[str, Any]] | None = field(default=None)


def run_figures(
    project: Project,
    pool: Pool,
    ends: Sequence[tuple[Build, Reach, int | None]],
    by: Sequence[str] = (),
    with_lines: bool = False,
) -> RunFigures:
    store = project.store
    with scratch_folder(store) as scratch:
        stages = stages_of(store, pool, scratch, ends)
        shards = _pool_shards(project, stages)
        sources = dict.fromkeys(shard.entry.source for shard in shards)
        known = {
            name: known_fields([s.rows for s in shards if s.rows.parts and s.entry.source == name])
            for name in sources
        }
        lists = lists_of(project, [build.key for build, *_ in ends], stages)
        frames = Frames(store, stages[-1].mixtures[0].settings.framing, ())
        entries = [shard.entry for shard in shards]
        reader = PoolReader(pool, frames, scratch, entries, {}, records_a_task(0))
        breakdowns = [Breakdown(name, dict.fromkeys(sources, name)) for name in dict.fromkeys(by)]
        breakdowns = [one for one in breakdowns if one.name != BY_SOURCE] + [
            *_known_breakdowns(known)
        ]
        job = ReportJob(store, breakdowns, filters_for(lists, reader), with_lines)
        surveyed = _survey(job, pool, _with_derived_fields(project, pool, job, stages, shards))
        counted = _count(job, pool, scratch, stages, surveyed)
    whole = TokenCounts()
    for stage, result in zip(stages, counted, strict=True):
        if between := stage.reading.details.tokens_between:
            for name in (BY_SOURCE, *(one.name for one in breakdowns)):
                result.counts.by[name][BETWEEN] += between
        whole.absorb(result.counts)
    asked = {name: dict(whole.by[name].most_common()) for name in (BY_SOURCE, *by)}
    for name in by:
        if asked[name].keys() <= {NULL_LABEL, BETWEEN}:
            raise DataError(f"No row that the run read has the field {name!r}. Check its spelling.")
    return RunFigures(
        tokens=whole.by[BY_SOURCE].total(),
        documents=whole.documents,
        stages=[_stage_figures(*both) for both in zip(stages, counted, strict=True)],
        by=asked,
        passes={name: _passes(asked[name], surveyed.supply.by[name]) for name in asked},
        sources={name: _source_figures(project, name, stages, surveyed) for name in sources},
        fields={name: fields for name, fields in known.items() if fields},
        licences=dict(whole.by[LICENCES].most_common()),
        days=dict(sorted(whole.by[DAYS].items())),
        domains=dict(whole.by[DOMAINS].most_common(_MOST_DOMAINS)),
        takedowns=[*_takedown_figures(lists, stages, counted)],
        lines=counts_by_line(lists, _read_values(surveyed, counted)) if with_lines else None,
    )


def _markers(mixture: MixtureManifest) -> int:
    return (mixture.settings.begin is not None) + (mixture.settings.end is not None)


def _pool_shards(project: Project, stages: Sequence[RunStage]) -> list[PoolShard]:
    """Return the shards of every stage's pool, each once."""
    shards: dict[tuple[ShardKey, str], PoolShard] = {}
    for mixture in (one for stage in reversed(stages) for one in stage.mixtures):
        table, later = mixture.table(project.store), {one.entry.source for one in shards.values()}
        new = [
            e for e in mixture.pooled_shards(project.store) if (e.key, e.fingerprint) not in shards
        ]
        for entry, rows in zip(new, with_rows(project, table.tokenizer, new), strict=True):
            shards[entry.key, entry.fingerprint] = PoolShard(
                entry,
                rows,
                table.tokenizer_folder,
                _markers(mixture),
                entry.source not in later,
                {},
            )
    return [*shards.values()]


def _with_derived_fields(
    project: Project,
    pool: Pool,
    job: ReportJob,
    stages: Sequence[RunStage],
    shards: list[PoolShard],
) -> list[PoolShard]:
    """Give each shard its measured and attached fields, as in the last mixture that pools it."""
    fields = [
        name
        for source, stage in project.entries(SourceStage).items()
        for name in job.fields_of(source)
        if is_derived(name, stage.settings)
    ]
    links: dict[ShardKey, Links] = {}
    for mixture in (one for stage in reversed(stages) for one in stage.mixtures) if fields else ():
        browser = Browser.of_mixture(project, pool, mixture)
        places = [n for n in browser.pooled if browser.entries[n].key not in links]
        # An earlier stage may have files that have changed since, which then count as unknown.
        with suppress(DataError) if links else nullcontext():
            links |= browser.links([*dict.fromkeys(fields)], places)
    return [replace(shard, links=links.get(shard.entry.key, {})) for shard in shards]


def _known_breakdowns(known: dict[str, dict[str, str]]) -> Iterator[Breakdown]:
    for role, form in _FORMS.items():
        if fields := {source: found[role] for source, found in known.items() if role in found}:
            yield Breakdown(f"({role})", fields, form)


def _survey(job: ReportJob, pool: Pool, shards: list[PoolShard]) -> Surveyed:
    sizes = [shard.entry.size + OPEN_COST_BYTES for shard in shards]
    tasks = grouped(shards, sizes, min(_TASK_BYTES, sum(sizes) // pool.workers + 1))
    surveyed = Surveyed()
    with closing(pool.start(partial(survey_shards, job), tasks)) as results:
        for _, result in results:
            surveyed.absorb(result)
    return surveyed


def _count(
    job: ReportJob, pool: Pool, scratch: str, stages: Sequence[RunStage], surveyed: Surveyed
) -> list[StageCounts]:
    listed = {name: f"{scratch}/listed-{number}" for number, name in enumerate(surveyed.listed)}
    for name, file in listed.items():
        write_records(job.store, file, np.unique(joined(surveyed.listed[name], LISTED)))
    tasks, owners = [], []
    for number, stage in enumerate(stages):
        batch = stage.reading.details.global_batch or 1
        for uses in stage.uses_files(job.store):
            links = {entry.key: surveyed.links.get(entry.key, {}) for entry in uses.shards}
            tasks.append(UsesTask(uses, links, listed, _markers(stage.mixtures[0]), batch))
            owners.append(number)
    counted = [StageCounts() for _ in stages]
    with closing(pool.start(partial(count_uses, job), tasks)) as results:
        for place, result in results:
            counted[owners[place]].absorb(result)
    return counted


def _passes(read: dict[str, int], supply: Counter[str]) -> dict[str, float]:
    labels = read.keys() - {UNKNOWN, OTHER}
    return {
        name: round(read[name] / supply[name], 4)
        for name in read
        if name in labels and supply[name]
    }


def _stage_figures(stage: RunStage, counted: StageCounts) -> dict[str, Any]:
    mixture, read = stage.mixtures[0], stage.reading.details.chain[-1]
    dropped = sum(
        (Counter({why: n.rows for why, n in one.ledger.dropped.items()}) for one in stage.mixtures),
        Counter[str](),
    )
    left = {why: n for why, n in dropped.items() if why.startswith(f"{VALIDATION}.")}
    checked = mixture.settings.decontaminated
    splits = mixture.details.splits
    return {
        "name": stage.name,
        "mixture": mixture.fingerprint,
        "is_whole": stage.is_whole,
        "tokens": counted.counts.by[BY_SOURCE].total(),
        "documents": counted.counts.documents,
        "sources": dict(counted.counts.by[BY_SOURCE].most_common()),
        "buckets": read.tokens,
        "passes": read.passes,
        "dropped": {why: n for why, n in dropped.most_common() if why not in left},
        "benchmarks": {name: one.plain() for name, one in checked.against.items()}
        if checked
        else {},
        "validation": {
            "documents": sum(splits[name].documents for name in validation_splits(splits)),
            "removed": {why.partition(".")[2]: n for why, n in left.items()},
        },
    }


def _source_figures(
    project: Project, name: str, stages: Sequence[RunStage], surveyed: Surveyed
) -> dict[str, Any]:
    """Return what the last export that was read states of a source, or else the recipe."""
    stated: dict[str, Any] = {}
    if source := project.entries(SourceStage).get(name):
        listing = (ref := source.ref()) and SourceManifest.read(project.store, ref.folder)
        stated = source.credit(listing.details.origin if listing else Origin())
    for stage in stages:
        if stage.export and (credit := stage.export.settings.sources.get(name)):
            stated |= {key: value for key, value in credit.plain().items() if value}
    dropped = {why: n for (owner, why), n in surveyed.dropped.items() if owner == name}
    keys = ("hub", "revision", "url", "creator", "description", "license")
    return {key: stated.get(key) for key in keys} | {"dropped": dropped}


def _takedown_figures(
    lists: Sequence[TakedownList], stages: Sequence[RunStage], counted: Sequence[StageCounts]
) -> Iterator[dict[str, Any]]:
    for name in dict.fromkeys(one.field for one in lists):
        for stage, result in zip(stages, counted, strict=True):
            read = result.listed[name]
            yield {
                "field": name,
                "stage": stage.name,
                "texts": len(read.texts),
                "tokens": read.tokens,
                "unchecked": read.unchecked,
                "unit": stage.clock,
                "at": sorted(read.times) if stage.clock else None,
            }


def _read_values(surveyed: Surveyed, counted: Sequence[StageCounts]) -> dict[str, Counter[str]]:
    """Count, by field and value, the listed texts that any stage read."""
    values: dict[str, Counter[str]] = defaultdict(Counter)
    for (name, text), labels in surveyed.values.items():
        if any(text in result.listed[name].texts for result in counted):
            values[name].update(labels)
    return values

"""The sensor that keeps the UI in step with `tokassets status`. It builds nothing."""

import json
import time
from contextlib import suppress
from typing import Any

import dagster as dg

from tokassets.assets.automation import (
    UNFINISHED,
    explained,
    fingerprint_of,
    is_building,
    is_starting,
)
from tokassets.assets.names import Namespace
from tokassets.assets.records import Recorded, events_of_build, verdict_on
from tokassets.assets.resource import RecipeResource, graph_of
from tokassets.base.errors import TokassetsError
from tokassets.compute.pool import InlinePool
from tokassets.recipe.freshness import Freshness, freshness, notices, outcome_of
from tokassets.recipe.graph import Graph
from tokassets.recipe.outcome import Made
from tokassets.recipe.stage import Context, reusable
from tokassets.sources.stage import SourceStage
from tokassets.store.manifest import fingerprint

_SECONDS = 15
_REST = 3  # times as long as listing took, before the next
_SECONDS_A_HUB_SOURCE = 15  # which spends about an eighth of the Hub's quota of API calls
_MOST_MATERIALIZATIONS = 300  # in one tick; Dagster's SQLite takes about 20 a second


def define_status_sensor(resource: RecipeResource, names: Namespace) -> dg.SensorDefinition:
    @dg.sensor(
        name=names.name("tokassets_status"),
        description="Each tick lists the recipe's open questions and warnings, and sets the check "
        "`up_to_date` of its assets. It builds nothing.",
        minimum_interval_seconds=_SECONDS,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def status(context: dg.SensorEvaluationContext) -> dg.SensorResult | dg.SkipReason:
        return explained(names, lambda: _tick(context, resource, names))

    return status


def _tick(
    context: dg.SensorEvaluationContext, resource: RecipeResource, names: Namespace
) -> dg.SensorResult | dg.SkipReason:
    try:
        graph = graph_of(resource)
        graph.validate_against_files()
    except TokassetsError as error:
        broken = dict.fromkeys(names.keys, Freshness("stale", [str(error)]))
        records = Recorded(context.instance, names, names.keys)
        verdicts = _new_verdicts(names, records, broken, set(), "Mend the recipe, and save it.")
        return dg.SensorResult(asset_events=verdicts, skip_reason=names.shown(str(error)))
    if is_building(graph):
        return dg.SkipReason("A build of this recipe is running, and reports for itself.")
    recipe, started = fingerprint("recipe", settings=graph.digests), time.time()
    last_recipe, not_before = json.loads(context.cursor or '["", 0]')
    if recipe == last_recipe and started < not_before:
        return dg.SkipReason("Its sources were listed a moment ago; see the ticks before.")
    gone = Freshness("stale", [names.outdated(graph) or ""])
    states = dict.fromkeys(names.keys, gone) | freshness(graph)
    said = "\n".join(map(names.shown, notices(states))) or "No open question, and no warning."
    records = Recorded(context.instance, names, names.keys)
    # A run that is about to build an asset will report on it.
    runs = context.instance.get_run_records(dg.RunsFilter(statuses=UNFINISHED))
    starting = {run.dagster_run.run_id for run in runs if is_starting(run)}
    states = {key: states[key] for key in names.keys if records.planned_by(key) not in starting}
    hub_sources = sum(bool(stage.settings.hub) for stage in graph.entries(SourceStage).values())
    rest = max(_REST * (time.time() - started), _SECONDS_A_HUB_SOURCE * hub_sources)
    events: list[Any] = []
    recorded, shared = set(), Context(InlinePool())
    for key, state in states.items() if graph.partitions == names.graph.partitions else ():
        if state.state == "fresh" and not _is_shown(records, graph, key):
            if len(events) >= _MOST_MATERIALIZATIONS:
                break
            with suppress(TokassetsError):  # it has just changed, as the next tick will say
                events += _built_elsewhere(graph, names, key, shared)
                recorded.add(key)
    if is_building(graph):
        return dg.SkipReason("A build of this recipe has begun, and reports for itself.")
    events += _new_verdicts(names, records, states, recorded)
    cursor = json.dumps([recipe, started + rest])
    return dg.SensorResult(asset_events=events, skip_reason=said, cursor=cursor)


def _is_shown(records: Recorded, graph: Graph, key: str) -> bool:
    return records.has(key, fingerprint_of(graph, key)) and records.has_page_of(graph.stages[key])


def _built_elsewhere(graph: Graph, names: Namespace, key: str, context: Context) -> list[Any]:
    """Return the events of a fresh build that this instance did not see, or saw fail afterwards."""
    stage = graph.stages[key]
    partitions = [*range(graph.partitions if stage.is_partitioned else 1)]
    resolved = stage.resolve(context)
    manifest = reusable(context, stage, resolved)
    if manifest is None or manifest.fingerprint != fingerprint_of(graph, key):
        return []
    outcome = outcome_of(context, stage, resolved, Made(manifest, new_units=()), partitions)
    outcome.facts = context.ref(stage).facts
    return events_of_build(names, stage, context, outcome)


def _new_verdicts(
    names: Namespace,
    records: Recorded,
    states: dict[str, Freshness],
    recorded: set[str],
    remedy: str = "",
) -> list[Any]:
    verdicts = []
    for key, state in states.items():
        is_grey = state.state == "missing" and records.last(key) is None
        answer = "Answer it in the recipe; `tokassets status` has the line to add."
        advice = answer if state.questions else remedy
        now = verdict_on(names, key, state.state, state.reasons, advice, is_grey)
        shown = records.verdict(key)
        if key in recorded or not shown or shown.description != now.description:
            verdicts.append(now)
    return verdicts

"""What keeps a recipe's assets true and current: its sensors, its schedule and their jobs."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import dagster as dg

from tokassets.assets.names import Namespace
from tokassets.assets.records import Recorded
from tokassets.assets.resource import RecipeResource, graph_of
from tokassets.base.errors import RecipeError, TokassetsError, explaining_storage
from tokassets.base.printable import message_of
from tokassets.recipe.freshness import freshness
from tokassets.recipe.graph import Graph
from tokassets.store.leases import leases

T = TypeVar("T")
Decision = dg.RunRequest | dg.SkipReason

UNFINISHED = [
    dg.DagsterRunStatus.QUEUED,
    dg.DagsterRunStatus.NOT_STARTED,
    dg.DagsterRunStatus.STARTING,
    dg.DagsterRunStatus.STARTED,
    dg.DagsterRunStatus.CANCELING,
]
_REASON_CHARACTERS = 200
_SECONDS_TO_TAKE_A_LEASE = 600  # for a run that has started


def explained(names: Namespace, action: Callable[[], T]) -> T:
    try:
        with explaining_storage():
            return action()
    except TokassetsError as error:
        message = message_of(error, names.graph.redact)
    # Raised out here, so that no cause, which might hold a credential, is logged with it.
    raise dg.Failure(message)


def is_building(graph: Graph) -> bool:
    return any(leases(graph.store, "build", graph.refs.owner).values())


def is_starting(run: dg.RunRecord) -> bool:
    """Say whether an unfinished run may yet take a lease."""
    return time.time() - (run.start_time or time.time()) < _SECONDS_TO_TAKE_A_LEASE


def fingerprint_of(graph: Graph, key: str) -> str:
    ref = graph.stages[key].ref()
    return ref.folder.rpartition("/")[2] if ref else ""


def scheduled_keys(graph: Graph) -> list[str]:
    """Return the keys that the schedule builds.

    Training and publishing run only where `select` names them, even as another's upstream.
    """
    select = (graph.recipe.schedule and graph.recipe.schedule.select) or []
    wanted = graph.with_upstream(select) if select else list(graph.stages)
    return [key for key in wanted if key in select or not graph.stages[key].is_on_request]


def define_refresh(names: Namespace) -> Any:
    """Return the job whose assets the schedule and the sensor of `deps` choose from."""
    return dg.define_asset_job(
        names.name("refresh"),
        selection=dg.AssetSelection.assets(
            *map(names.keys.__getitem__, scheduled_keys(names.graph))
        ),
        executor_def=dg.in_process_executor,
        run_tags=names.own_tag,
    )


def _in_the_way(graph: Graph, names: Namespace, instance: dg.DagsterInstance) -> str | None:
    """Describe the build that a new run would overlap, if there is one.

    Dagster shows a killed run as started for ever. Its lease lapses, so it is marked failed here.
    """
    has_lease = is_building(graph)
    ours = dg.RunsFilter(job_name=names.name("refresh"), statuses=UNFINISHED, tags=names.own_tag)
    for record in instance.get_run_records(ours):
        if has_lease or is_starting(record):
            return f"Run {record.dagster_run.run_id[:8]} has not finished."
        instance.report_run_failed(record.dagster_run, "Its process is gone: it holds no lease.")
    return "Another build of this recipe is running." if has_lease else None


def _present(resource: RecipeResource, names: Namespace) -> Graph:
    """Return the recipe that a run launched now would build."""
    graph = graph_of(resource)
    if problem := names.outdated(graph):
        raise RecipeError(problem)
    if not set(scheduled_keys(graph)) <= set(scheduled_keys(names.graph)):
        raise RecipeError("The recipe schedules more assets than it did. Reload the definitions.")
    return graph


def _decide(
    graph: Graph, names: Namespace, instance: dg.DagsterInstance, keys: list[str]
) -> Decision:
    states = freshness(graph, keys)
    stale = {key for key, state in states.items() if state.state != "fresh"}
    # What is left out of `keys` and is not fresh holds back all that lies below it.
    held = stale - set(keys)
    records = Recorded(instance, names, set(keys) - stale)
    due = [key for key in keys if key in stale or not records.has(key, fingerprint_of(graph, key))]
    if not (ready := [key for key in due if held.isdisjoint(graph.stages[key].upstream)]):
        waiting = f"Waiting for {', '.join(sorted(held))}, which `select` does not name."
        return dg.SkipReason(waiting if due else "Everything is fresh.")
    first = next((key for key in ready if key in stale), ready[0])
    why = next(iter(states[first].reasons), "it is not recorded on this instance")
    reason = names.shown(f"{first}: {why}")[:_REASON_CHARACTERS]
    return dg.RunRequest(
        asset_selection=[names.keys[key] for key in ready],
        tags=names.range_tags(ready) | names.own_tag | {"tokassets/reason": reason},
    )


def define_schedule(resource: RecipeResource, names: Namespace, job: Any) -> dg.ScheduleDefinition:
    settings = names.graph.recipe.schedule
    assert settings is not None

    def decide(instance: dg.DagsterInstance) -> Decision:
        graph = _present(resource, names)
        if graph.recipe.schedule is None:
            return dg.SkipReason("The recipe no longer has a schedule.")
        if build := _in_the_way(graph, names, instance):
            return dg.SkipReason(build)
        return _decide(graph, names, instance, scheduled_keys(graph))

    @dg.schedule(
        name=names.name("refresh_schedule"),
        description="Builds whatever is missing or stale, and otherwise skips.",
        job=job,
        cron_schedule=settings.cron,
        execution_timezone=settings.timezone,
        default_status=dg.DefaultScheduleStatus.RUNNING,
    )
    def refresh(context: dg.ScheduleEvaluationContext) -> Decision:
        return explained(names, lambda: decide(context.instance))

    return refresh


def define_deps_sensor(resource: RecipeResource, names: Namespace, job: Any) -> dg.SensorDefinition:
    def decide(context: dg.SensorEvaluationContext) -> Decision:
        graph, instance = _present(resource, names), context.instance
        deps = {dep for stage in graph.stages.values() for dep in stage.deps}
        entries = instance.get_asset_records([dg.AssetKey(dep.split("/")) for dep in deps])
        seen = int(context.cursor or 0)
        news = {
            record.asset_entry.asset_key.to_user_string(): last
            for record in entries
            if (last := record.asset_entry.last_materialization_record) and last.storage_id > seen
        }
        if not news:
            return dg.SkipReason("No asset in `deps` was materialized since the last look.")
        # That run may still be writing other partitions, or go on to build these assets itself.
        runs = dg.RunsFilter(run_ids=[last.run_id for last in news.values()], statuses=UNFINISHED)
        if instance.get_runs_count(runs):
            return dg.SkipReason("The run that materialized an asset in `deps` has not finished.")
        if build := _in_the_way(graph, names, instance):
            return dg.SkipReason(build)
        touched = {key for key, stage in graph.stages.items() if news.keys() & set(stage.deps)}
        scheduled = scheduled_keys(graph)
        below = [key for key in scheduled if touched & {key, *graph.stages[key].upstream}]
        keys = [key for key in graph.with_upstream(below) if key in scheduled]
        decision = (
            _decide(graph, names, instance, keys) if keys else dg.SkipReason("Not scheduled.")
        )
        context.update_cursor(str(max(last.storage_id for last in news.values())))
        return decision

    @dg.sensor(
        name=names.name("tokassets_deps"),
        description="Builds what is stale below a source, once an asset in its `deps` is made.",
        job=job,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def follow(context: dg.SensorEvaluationContext) -> Decision:
        return explained(names, lambda: decide(context))

    return follow

"""A recipe as Dagster definitions with their schedule, and as one run in this process."""

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import dagster as dg

from tokassets.assets.asset import Namespace, define_asset
from tokassets.core.errors import TokassetsError, explaining_storage
from tokassets.core.leases import leases
from tokassets.engine.graph import Graph, freshness
from tokassets.engine.runner import Runner

_UNFINISHED = [
    dg.DagsterRunStatus.QUEUED,
    dg.DagsterRunStatus.NOT_STARTED,
    dg.DagsterRunStatus.STARTING,
    dg.DagsterRunStatus.STARTED,
    dg.DagsterRunStatus.CANCELING,
]
_REASON_CHARACTERS = 200
_SECONDS_TO_TAKE_A_LEASE = 600  # for a run that has started
_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
# Capturing the output would hide the terminal from the progress bar, and start helper processes
# that print tracebacks on Ctrl-C. The run's own log is kept regardless.
_NO_CAPTURE = {
    "compute_logs": {
        "module": "dagster._core.storage.noop_compute_log_manager",
        "class": "NoOpComputeLogManager",
    }
}


def scheduled_keys(graph: Graph) -> list[str]:
    """Training and publishing run only where `select` names them, even as another's upstream."""
    assert graph.recipe.schedule is not None
    select = graph.recipe.schedule.select or []
    wanted = graph.with_upstream(select) if select else list(graph.stages)
    return [key for key in wanted if key in select or not graph.stages[key].is_on_request]


def _in_the_way(graph: Graph, instance: dg.DagsterInstance, job: str) -> str | None:
    """In words, the build that a new run would overlap.

    Dagster shows a killed run as started for ever. Its lease lapses, so it is marked failed here.
    """
    is_building = any(leases(graph.store, "build", graph.refs.owner).values())
    for record in instance.get_run_records(dg.RunsFilter(job_name=job, statuses=_UNFINISHED)):
        is_new = time.time() - (record.start_time or time.time()) < _SECONDS_TO_TAKE_A_LEASE
        if is_building or is_new:
            return f"Run {record.dagster_run.run_id[:8]} has not finished."
        instance.report_run_failed(record.dagster_run, "Its process is gone: it holds no lease.")
    return "Another build of this recipe is running." if is_building else None


def define_schedule(graph: Graph, names: Namespace) -> dg.ScheduleDefinition:
    settings, keys = graph.recipe.schedule, scheduled_keys(graph)
    assert settings is not None
    job = dg.define_asset_job(
        names.name("refresh"),
        selection=dg.AssetSelection.assets(*map(names.key, keys)),
        executor_def=dg.in_process_executor,
    )

    @dg.schedule(
        name=names.name("refresh_schedule"),
        description="Builds whatever is missing or stale, and otherwise skips.",
        job=job,
        cron_schedule=settings.cron,
        execution_timezone=settings.timezone,
        default_status=dg.DefaultScheduleStatus.RUNNING,
    )
    def refresh(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        try:
            with explaining_storage():
                return decide(context.instance)
        except TokassetsError as error:
            message = graph.redact(str(error))
        # Raised out here, so that no cause, which might hold a credential, is logged with it.
        raise dg.Failure(message)

    def decide(instance: dg.DagsterInstance) -> dg.RunRequest | dg.SkipReason:
        if build := _in_the_way(graph, instance, job.name):
            return dg.SkipReason(build)
        states = freshness(graph, keys)
        due = {key for key in keys if states[key].state != "fresh"}
        # What is left out of the schedule and is not fresh holds back all that lies below it.
        held = {key for key, state in states.items() if state.state != "fresh"} - due
        ready = [key for key in keys if key in due and not held & set(graph.with_upstream([key]))]
        if not ready:
            waiting = f"Waiting for {', '.join(sorted(held))}, which `select` does not name."
            return dg.SkipReason(waiting if due else "Everything is fresh.")
        reason = graph.redact(f"{ready[0]}: {states[ready[0]].reasons[0]}")
        is_ranged = any(graph.stages[key].is_partitioned for key in ready)
        return dg.RunRequest(
            asset_selection=[names.key(key) for key in ready],
            tags=(names.range_tags if is_ranged else {})
            | {"tokassets/reason": reason[:_REASON_CHARACTERS]},
        )

    return refresh


def build_definitions(
    recipe_path: str | os.PathLike[str] | None = None, key_prefix: str | Sequence[str] | None = None
) -> dg.Definitions:
    """The recipe's assets, checks and schedule. It reads the recipe and nothing else.

    Give each recipe its own `key_prefix` to merge several into one code location.
    """
    graph = Graph(recipe_path)
    prefix = key_prefix.split("/") if isinstance(key_prefix, str) else list(key_prefix or [])
    names = Namespace(prefix, graph.partitions)

    @dg.resource(description="The workers and the lease on the store, kept for the whole run.")
    def run_resource(_: dg.InitResourceContext) -> Iterator[Runner]:
        with Runner(graph, graph.open_pool()) as runner:
            yield runner

    return dg.Definitions(
        assets=[define_asset(stage, names) for stage in graph.stages.values()],
        resources={names.resource: run_resource},
        schedules=[define_schedule(graph, names)] if graph.recipe.schedule else [],
        # Steps cost seconds in other executors, and the parallel work is inside each step.
        executor=dg.in_process_executor,
    )


def launch(runner: Runner, keys: Sequence[str], home: Path) -> tuple[str, list[Exception] | None]:
    """Materialize every partition of `keys`, recorded on the instance that the UI shows.

    Returns the run's id and, unless it succeeded, its failures: none if it was interrupted.
    """
    stages = runner.graph.stages
    names = Namespace([], runner.graph.partitions)
    failures: list[Exception] = []
    # Given a folder, this instance is a lasting one that obeys the folder's `dagster.yaml`.
    with dg.DagsterInstance.local_temp(str(home), overrides=_NO_CAPTURE) as instance:
        result = dg.materialize(
            [define_asset(stage, names, failures) for stage in stages.values()],
            selection=[names.key(key) for key in keys],
            resources={names.resource: dg.ResourceDefinition.hardcoded_resource(runner)},
            instance=instance,
            tags=names.range_tags if any(stages[key].is_partitioned for key in keys) else {},
            run_config=_QUIET,
            raise_on_error=False,
        )
    return result.run_id, None if result.success else failures

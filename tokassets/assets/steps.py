"""Any stage as a Dagster asset, with its checks."""

import os
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import dagster as dg

from tokassets.assets.home import REPORTS_VARIABLE
from tokassets.assets.names import ANSWERED, UP_TO_DATE, Namespace
from tokassets.assets.records import (
    BUILD_TAG,
    PARTIAL_TAG,
    Recorded,
    events_of_build,
    materializations,
    metadata_by_partition,
    page_tags,
    verdict_on,
    whole_tags,
)
from tokassets.assets.resource import runner_of
from tokassets.assets.run_log import logging_to
from tokassets.base.errors import DataError, RecipeError, TokassetsError
from tokassets.base.findings import QuestionError, listed_questions
from tokassets.base.printable import message_of
from tokassets.recipe.outcome import Outcome
from tokassets.recipe.runner import CheckError, Runner
from tokassets.recipe.stage import AnyStage

# The executors under which one runner serves every step, so that their tasks can overlap.
_ONE_PROCESS = ("in_process", "execute_in_process_executor")
_UP_TO_DATE = "What the store holds is what the recipe and its sources give now."
_ANSWERED = "The recipe settles all that the data leaves open to two readings."
_UNJUDGED = "Not judged, since other partitions are not built."


def define_asset(
    stage: AnyStage, names: Namespace, failures: dict[str, Exception] | None = None
) -> dg.AssetsDefinition:
    """Return the Dagster asset of a stage.

    Whatever stopped its last attempt is also kept in `failures`.
    """
    key, failures = names.keys[stage.key], {} if failures is None else failures

    def dependency(upstream: AnyStage) -> dg.AssetDep:
        fans_in = upstream.is_partitioned and not stage.follows_partitions
        mapping = dg.AllPartitionMapping() if fans_in else None
        return dg.AssetDep(names.keys[upstream.key], partition_mapping=mapping)

    outside = [
        dg.AssetDep(name.split("/"), partition_mapping=dg.AllPartitionMapping())
        for name in dict.fromkeys(stage.deps)
    ]
    checks = [
        dg.AssetCheckSpec(check.__name__, asset=key, description=check.__doc__, blocking=True)
        for check in stage.checks
    ]
    checks.append(dg.AssetCheckSpec(ANSWERED, asset=key, description=_ANSWERED, blocking=True))
    asset = partial(
        dg.asset,
        key=key,
        description=_description(stage),
        deps=[*map(dependency, names.graph.drawn_inputs[stage.key]), *outside],
        group_name=names.name(stage.group),
        kinds={stage.prefix},  # the graph shows only the last part of a key
        partitions_def=names.partitions if stage.is_partitioned else None,
        code_version=stage.digest,
        required_resource_keys={names.resource},
        check_specs=[dg.AssetCheckSpec(UP_TO_DATE, asset=key, description=_UP_TO_DATE), *checks],
    )

    def materialize(context: dg.AssetExecutionContext) -> Iterator[Any]:
        failures.pop(stage.key, None)
        try:
            runner = _runner(context, names)
            with logging_to(context.log, runner, names):
                if context.run.parent_run_id:
                    yield from _outdated_inputs(runner, stage.key, names)
                result = _materialize(context, runner, stage.key, names)
        except Exception as error:
            failure = failures[stage.key] = error
        else:
            yield result
            return
        if not isinstance(failure, TokassetsError):
            raise failure
        message = message_of(failure, stage.project.redact)
        yield from failed_checks(names, failure)
        if "`tokassets build" in message:
            message += f" In the UI, launch the job {names.update_job}."
        # Raised out here, so that no cause, which might hold a credential, is logged with it.
        raise dg.Failure(message, allow_retries=not isinstance(failure, DataError | RecipeError))

    # One run for all partitions needs `backfill_policy`, and a user cannot help its being in beta.
    with warnings.catch_warnings(action="ignore", category=dg.BetaWarning):
        return asset(backfill_policy=dg.BackfillPolicy.single_run())(materialize)


def _description(stage: AnyStage) -> str:
    if not stage.has_report:
        return stage.describe()
    address = os.environ.get(REPORTS_VARIABLE)
    report = f"[its report]({address}/{stage.key})" if address else "its report"
    return f"{stage.describe()}\n\nThe rest is in {report}: `tokassets report {stage.key}`."


def failed_checks(names: Namespace, failure: TokassetsError) -> list[dg.AssetCheckResult]:
    """Return the results of the checks that had run when a build failed."""
    if isinstance(failure, CheckError):
        return _check_results(names, failure.problems)
    if not isinstance(failure, QuestionError):
        return []
    lines = [*map(names.shown, listed_questions(failure.questions))]
    metadata = {"questions": dg.MetadataValue.json(lines)}
    return [
        dg.AssetCheckResult(
            check_name=ANSWERED, passed=False, description=" ".join(lines), metadata=metadata
        )
    ]


def _outdated_inputs(runner: Runner, key: str, names: Namespace) -> Iterator[Any]:
    """Build again what was built upstream, if an edit has since outdated it.

    A run that is re-executed leaves out the steps that succeeded, though the remedy that its error
    gave may be a setting of one of those.
    """
    graph = runner.graph
    for stage in (graph.stages[other] for other in graph.with_upstream([key]) if other != key):
        try:
            runner.context.ref(stage)
        except DataError:
            if stage.is_on_request or not graph.refs.history(stage.key):
                return
            yield from events_of_build(names, stage, runner.context, runner.build(stage.key))


def _materialize(
    context: dg.AssetExecutionContext, runner: Runner, key: str, names: Namespace
) -> dg.MaterializeResult[Any]:
    stage = runner.graph.stages[key]
    every = [*range(runner.graph.partitions if stage.is_partitioned else 1)]
    is_keyed = stage.is_partitioned and (
        context.has_partition_key or context.has_partition_key_range
    )
    asked = sorted(map(int, context.partition_keys)) if is_keyed else every
    outcome, shown = runner.build(key, asked), set(asked)
    behind: list[int] = []
    if len(asked) < len(every):
        outcome, shown, behind = _catch_up(context.instance, runner, stage, names, asked)
    for warning in outcome.warnings:
        context.log.warning(names.shown(warning))
    fingerprint = outcome.manifest.fingerprint
    is_whole = outcome.is_complete and shown >= set(every)
    tags = whole_tags(names, fingerprint) if is_whole else {BUILD_TAG: fingerprint}
    if not outcome.is_complete:
        tags[PARTIAL_TAG] = fingerprint
    metadata = metadata_by_partition(stage, runner.context, outcome, [*behind, *asked])
    others = {partition: metadata.pop(partition) for partition in behind}
    for event in materializations(names, stage, others, {BUILD_TAG: fingerprint}):
        context.log_event(event)
    for partition, entries in metadata.items() if is_keyed else ():
        context.add_asset_metadata(entries, partition_key=str(partition))
    is_judged = outcome.is_complete or stage.follows_partitions
    problems = {check.__name__: None if is_judged else _UNJUDGED for check in stage.checks}
    problems[ANSWERED] = None if outcome.is_complete else _UNJUDGED
    return dg.MaterializeResult(
        metadata=None if is_keyed else metadata[asked[-1]],
        tags=tags | page_tags(stage),
        data_version=dg.DataVersion(fingerprint) if outcome.is_complete else None,
        check_results=[
            _as_result(_verdict(context.instance, runner, stage, names)),
            *_check_results(names, problems),
        ],
    )


def _runner(context: dg.AssetExecutionContext, names: Namespace) -> Runner:
    runner = runner_of(getattr(context.resources, names.resource))
    if not runner.outcomes:
        if problem := names.outdated(runner.graph):
            raise RecipeError(problem)
        selected = context.run.asset_selection
        if selected and context.job_def.executor_def.name in _ONE_PROCESS:
            runner.expect(key for key, asset in names.keys.items() if asset in selected)
    return runner


def _catch_up(
    instance: dg.DagsterInstance,
    runner: Runner,
    stage: AnyStage,
    names: Namespace,
    asked: list[int],
) -> tuple[Outcome[Any], set[int], list[int]]:
    """Return the outcome, the partitions that show as built, and those to record again.

    Dagster cannot take a partition's green away. So where the others are green from another build,
    an asset that is served only whole is finished, rather than pass for finished.
    """
    outcome = runner.outcomes[stage.key]
    green = instance.get_materialized_partitions(names.keys[stage.key])
    others = sorted({n for n in range(runner.graph.partitions) if str(n) in green} - set(asked))
    last = Recorded(instance, names, [stage.key]).tags(stage.key)
    is_other_build = others and last.get(BUILD_TAG) != outcome.manifest.fingerprint
    if outcome.is_complete or (is_other_build and not stage.follows_partitions):
        outcome = runner.build(stage.key)
    if last.get(PARTIAL_TAG) == outcome.manifest.fingerprint and not stage.follows_partitions:
        for tally in (outcome.tallies[n] for n in others if n in outcome.tallies):
            tally.built, tally.reused = tally.built + tally.reused, 0  # by the runs before this one
    is_news = outcome.is_complete and (
        is_other_build or any(t.built for t in outcome.tallies.values())
    )
    return outcome, {*asked, *others}, others if is_news else []


def _verdict(
    instance: dg.DagsterInstance, runner: Runner, stage: AnyStage, names: Namespace
) -> dg.AssetCheckEvaluation:
    """Return the verdict on a new build, which is as far behind as its inputs were found to be."""
    if not runner.outcomes[stage.key].is_complete:
        return verdict_on(names, stage.key, "partial", ["other partitions are not built"])
    unseen = [other.key for other in stage.upstream.values() if other.key not in runner.outcomes]
    records = Recorded(instance, names, unseen)
    verdicts = [verdict for key in unseen if (verdict := records.verdict(key))]
    reasons = [str(verdict.metadata["why"].value) for verdict in verdicts if not verdict.passed]
    return verdict_on(names, stage.key, "stale" if reasons else "fresh", [*dict.fromkeys(reasons)])


def _as_result(verdict: dg.AssetCheckEvaluation) -> dg.AssetCheckResult:
    return dg.AssetCheckResult(
        check_name=verdict.check_name,
        passed=verdict.passed,
        severity=verdict.severity,
        description=verdict.description,
        metadata=verdict.metadata,
    )


def _check_results(names: Namespace, problems: dict[str, str | None]) -> list[dg.AssetCheckResult]:
    severity = dg.AssetCheckSeverity
    return [
        dg.AssetCheckResult(
            check_name=name,
            passed=not problem,
            severity=severity.WARN if problem == _UNJUDGED else severity.ERROR,
            description=problem and names.shown(problem),
        )
        for name, problem in problems.items()
    ]

"""`tokassets build` as a job, since Dagster's own choice of stale assets ignores partitions.

It is one step that records what it builds. It plans no asset, so to cancel it fails none.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import dagster as dg

from tokassets.assets.automation import explained
from tokassets.assets.instance import due_among
from tokassets.assets.names import ANSWERED, Namespace
from tokassets.assets.records import events_of_build, verdict_on
from tokassets.assets.resource import runner_of
from tokassets.assets.run_log import logging_to
from tokassets.assets.steps import failed_checks
from tokassets.base.errors import TokassetsError
from tokassets.base.findings import QuestionError
from tokassets.base.printable import message_of
from tokassets.recipe.freshness import freshness, gathered
from tokassets.recipe.runner import Runner


def define_update(loaded: Namespace) -> dg.JobDefinition:
    @dg.op(name=loaded.name("tokassets_build"), required_resource_keys={loaded.resource})
    def build(context: dg.OpExecutionContext) -> Iterator[Any]:
        runner = explained(loaded, lambda: runner_of(getattr(context.resources, loaded.resource)))
        names = Namespace(runner.graph, loaded.prefix)
        with logging_to(context.log, runner, names):
            yield from _update(context, runner, names)

    @dg.job(
        name=loaded.update_job,
        description="Builds every asset of the recipe that is out of date, and nothing else. "
        "Its log ends with all of the recipe's warnings and open questions.",
        executor_def=dg.in_process_executor,
    )
    def update() -> None:
        build()

    return update


def _update(context: dg.OpExecutionContext, runner: Runner, names: Namespace) -> Iterator[Any]:
    stages = runner.graph.stages
    runner.expect(stages)
    due, _ = due_among(runner, [*stages], context.instance, names)
    runner.expect(due)
    failures: dict[str, TokassetsError] = {}
    for key in due:
        if not failures.keys().isdisjoint(stages[key].upstream):
            continue
        try:
            outcome = runner.build(key)
            yield from events_of_build(names, stages[key], runner.context, outcome)
            yield verdict_on(names, key, "fresh", [])
        except TokassetsError as error:
            failures[key] = error
            yield from _failed(names, key, error)
    if failures:
        yield from _verdicts_on_the_rest(runner, names)
    for line in gathered({key: outcome.warnings for key, outcome in runner.outcomes.items()}):
        context.log.warning(names.shown(line))
    errors = [error for error in failures.values() if not isinstance(error, QuestionError)]
    if runner.questions:
        errors.append(QuestionError(runner.look_ahead([*stages])))
    if errors:
        messages = (message_of(error, runner.graph.redact) for error in errors)
        raise dg.Failure("\n".join(dict.fromkeys(messages)), allow_retries=False)
    if not due:
        context.log.info("Everything is fresh.")
    yield dg.Output(None, metadata={"assets": due})


def _verdicts_on_the_rest(runner: Runner, names: Namespace) -> Iterator[dg.AssetCheckEvaluation]:
    """Say of what could not be built what `tokassets status` would."""
    with suppress(TokassetsError):  # the failure says it
        for key, state in freshness(runner.graph).items():
            if state.state in ("stale", "partial"):
                yield verdict_on(names, key, state.state, state.reasons, "See the run's error.")


def _failed(names: Namespace, key: str, error: TokassetsError) -> Iterator[dg.AssetCheckEvaluation]:
    for result in failed_checks(names, error):
        yield dg.AssetCheckEvaluation(
            names.keys[key],
            result.check_name or ANSWERED,
            result.passed,
            result.metadata,
            description=result.description,
        )

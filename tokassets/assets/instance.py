"""A Dagster run in this process of only what is due, and the instance that it is recorded on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dagster as dg

from tokassets.assets.home import is_ours
from tokassets.assets.names import Namespace
from tokassets.assets.records import Recorded
from tokassets.assets.steps import define_asset
from tokassets.base.findings import QuestionError
from tokassets.recipe.runner import Runner

_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
# Capturing the output would hide the terminal from the progress bar, and start helper processes
# that print tracebacks on Ctrl-C. The run's own log is kept regardless.
_NO_CAPTURE = {
    "module": "dagster._core.storage.noop_compute_log_manager",
    "class": "NoOpComputeLogManager",
}
_TUNED_FOR = "1.13."  # any other release of Dagster keeps its own event log


def open_instance(home: Path) -> dg.DagsterInstance:
    """Return a lasting instance, which obeys the folder's `dagster.yaml`."""
    overrides: dict[str, Any] = {"compute_logs": _NO_CAPTURE}
    if is_ours(home) and dg.__version__.startswith(_TUNED_FOR):
        config = {"base_dir": str(home / "history" / "runs")}
        overrides["event_log_storage"] = {
            "module": "tokassets.assets.event_log",
            "class": "KeptEventLog",
            "config": config,
        }
    return dg.DagsterInstance.local_temp(str(home), overrides=overrides)


@dataclass(frozen=True)
class Launch:
    run_id: str  # where nothing was due, of the last run that recorded any of the assets
    keys: list[str]  # those that were due
    failures: list[Exception] | None  # None if it succeeded, and empty if it was interrupted


def due_among(
    runner: Runner, keys: Sequence[str], instance: dg.DagsterInstance, names: Namespace
) -> tuple[list[str], Recorded]:
    """Return those of `keys` that are stale or are not recorded, and the records of the rest."""
    settled = runner.settle(keys)
    records = Recorded(instance, names, settled)
    fresh = {key for key, name in settled.items() if records.is_up_to_date(key, name)}
    return [key for key in keys if key not in fresh], records


def launch(runner: Runner, keys: Sequence[str], instance: dg.DagsterInstance) -> Launch:
    """Materialize every partition of those of `keys` that are due."""
    names, stages = Namespace(runner.graph), runner.graph.stages
    due, records = due_among(runner, keys, instance, names)
    if not due:
        ran = [last for last in map(records.last, keys) if last and last.run_id]
        return Launch(max(ran, key=lambda last: last.storage_id).run_id if ran else "", [], None)
    runner.expect(due)
    failures: dict[str, Exception] = {}
    # An input must be defined, though it does not run, for its partitions to be known.
    defined = dict.fromkeys(
        key
        for due_key in due
        for key in (*(s.key for s in runner.graph.drawn_inputs[due_key]), due_key)
    )
    result = dg.materialize(
        [define_asset(stages[key], names, failures) for key in defined],
        selection=[names.keys[key] for key in due],
        resources={names.resource: dg.ResourceDefinition.hardcoded_resource(runner)},
        instance=instance,
        tags=names.range_tags(due),
        run_config=_QUIET,
        raise_on_error=False,
    )
    if result.success:
        return Launch(result.run_id, due, None)
    errors = [error for error in failures.values() if not isinstance(error, QuestionError)]
    if len(errors) < len(failures):
        errors.append(QuestionError(runner.look_ahead(keys)))
    return Launch(result.run_id, due, errors)

"""A Dagster run in this process of only what is due, and the instance that it is recorded on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import dagster as dg
import sqlalchemy
from dagster._core.storage.event_log.sqlite.sqlite_event_log import SqliteEventLogStorage

from tokassets.assets.home import is_ours
from tokassets.assets.names import Namespace
from tokassets.assets.records import Recorded
from tokassets.assets.steps import define_asset
from tokassets.engine.runner import Runner

_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
# Capturing the output would hide the terminal from the progress bar, and start helper processes
# that print tracebacks on Ctrl-C. The run's own log is kept regardless.
_NO_CAPTURE = {
    "module": "dagster._core.storage.noop_compute_log_manager",
    "class": "NoOpComputeLogManager",
}
_LOCK_SECONDS = 60


class KeptEventLog(SqliteEventLogStorage):
    """Dagster's SQLite event log, in the same files, with connections that are kept open.

    Dagster's own makes an engine and syncs the disk several times for each event. This rests on its
    internals, so it serves only the instance that tokassets makes.
    """

    @classmethod
    def from_config_value(cls, inst_data: Any, config_value: Any) -> Self:
        return cls(inst_data=inst_data, **config_value)

    @cached_property
    def _engines(self) -> dict[str, sqlalchemy.Engine]:
        return {}

    @contextmanager
    def _connect(self, shard: str) -> Iterator[sqlalchemy.Connection]:
        with self._db_lock:
            if shard not in self._engines:
                address, options = self.conn_string_for_shard(shard), {"timeout": _LOCK_SECONDS}
                engine = self._engines[shard] = sqlalchemy.create_engine(
                    address, connect_args=options
                )
                # With a write-ahead log, a power cut can then lose the last events and no more.
                sqlalchemy.event.listen(
                    engine, "connect", lambda opened, _: opened.execute("PRAGMA synchronous=NORMAL")
                )
                self._initdb(engine)
            with self._engines[shard].begin() as connection:
                yield connection

    def dispose(self) -> None:
        super().dispose()
        while self._engines:
            self._engines.popitem()[1].dispose()


def open_instance(home: Path) -> dg.DagsterInstance:
    """A lasting instance, which obeys the folder's `dagster.yaml`."""
    overrides: dict[str, Any] = {"compute_logs": _NO_CAPTURE}
    if is_ours(home):
        config = {"base_dir": str(home / "history" / "runs")}
        overrides["event_log_storage"] = {
            "module": __name__,
            "class": "KeptEventLog",
            "config": config,
        }
    return dg.DagsterInstance.local_temp(str(home), overrides=overrides)


@dataclass(frozen=True)
class Launch:
    run_id: str  # where nothing was due, of the last run that recorded any of the assets
    keys: list[str]  # those that were due
    failures: list[Exception] | None  # None if it succeeded, and empty if it was interrupted


def launch(
    runner: Runner, keys: Sequence[str], instance: dg.DagsterInstance, prefix: Sequence[str] = ()
) -> Launch:
    """Materialize every partition of those of `keys` that are stale or are not recorded."""
    names, stages = Namespace(runner.graph, prefix), runner.graph.stages
    settled = runner.settle(keys)
    records = Recorded(instance, names, settled)
    fresh = {key for key, name in settled.items() if records.is_up_to_date(key, name)}
    if not (due := [key for key in keys if key not in fresh]):
        ran = [last for last in map(records.last, fresh) if last and last.run_id]
        return Launch(max(ran, key=lambda last: last.storage_id).run_id if ran else "", [], None)
    failures: dict[str, Exception] = {}
    # An input must be defined, though it does not run, for its partitions to be known.
    defined = dict.fromkeys(
        key for own in due for key in (*(s.key for s in runner.graph.drawn_inputs[own]), own)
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
    return Launch(result.run_id, due, None if result.success else list(failures.values()))

"""A quicker event log, for the instance that tokassets makes. Only this file rests on Dagster's
internals, and it is used only with the releases that it was tested with.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self

import sqlalchemy
from dagster._core.storage.event_log.sqlite.sqlite_event_log import SqliteEventLogStorage

_LOCK_SECONDS = 60


class KeptEventLog(SqliteEventLogStorage):
    """Dagster's SQLite event log, in the same files, with connections that are kept open.

    Dagster's own makes an engine and syncs the disk several times for each event.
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

"""Which files of a Delta table are live, as the `deltalake` library reads its log."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from tokassets.base.errors import DataError, reason_of, require_extra
from tokassets.sources import storage

LOG = "_delta_log"
_CATALOG = {"catalogManaged", "catalogOwned-preview"}


def live_files(table: str, log: list[str]) -> dict[str, str]:
    """Return the paths below `table` in its latest version, each with its partition as folders.

    `log` names the files in its log.
    """
    require_extra("delta", f"The Delta table {table}")
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaError

    with _local_log(table, log) as folder:
        try:
            state = DeltaTable(folder)
            if _CATALOG & {*(state.protocol().reader_features or [])}:
                raise _unreadable(table, "a catalog may hold later versions than its log")
            if state.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
                raise _unreadable(table, "it maps its columns to other names")
            may_delete = "deletionVectors" in (state.protocol().reader_features or [])
            if may_delete and any(batch.num_rows for batch in state.deletion_vectors()):
                raise _unreadable(table, "it has deletion vectors, so its files hold deleted rows")
            paths = _paths(state)
        except (DeltaError, OSError) as error:
            raise _unreadable(table, f"its log cannot be followed ({reason_of(error)})") from None
    if any(path.startswith("/") or ":/" in path for path in paths):
        raise _unreadable(table, "it is a shallow clone, whose files lie elsewhere")
    return paths


def _paths(state: Any) -> dict[str, str]:
    actions, names = state.get_add_actions(flatten=True), state.metadata().partition_columns
    columns = [actions[name].to_pylist() for name in ("path", *(f"partition.{n}" for n in names))]
    return {
        unquote(path): "/".join(map(_as_folder, names, values))
        for path, *values in zip(*columns, strict=True)
    }


def _as_folder(name: str, value: Any) -> str:
    text = "__HIVE_DEFAULT_PARTITION__" if value is None else str(value)
    return f"{quote(name, '')}={quote(text.lower() if isinstance(value, bool) else text, '')}"


@contextmanager
def _local_log(table: str, log: list[str]) -> Iterator[str]:
    """Yield a local folder with the table's log, since the library lacks our credentials."""
    if storage.is_local(table):
        yield table
        return
    checkpoints = [name[:20] for name in log if re.fullmatch(r"\d{20}\.checkpoint\.parquet", name)]
    needed = [name for name in log if name >= max(checkpoints, default="")]  # and `_sidecars/`
    with tempfile.TemporaryDirectory(prefix="tokassets-") as folder:
        for name in needed:
            copy = Path(folder, LOG, name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            with storage.open_stored(f"{table}/{LOG}/{name}") as file, copy.open("wb") as target:
                shutil.copyfileobj(file, target)
        yield folder


def _unreadable(table: str, why: str) -> DataError:
    return DataError(
        f"{table} is a Delta table, and {why}. Write its rows to plain Parquet, and name that."
    )

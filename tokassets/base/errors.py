"""Failures. A message says what, where and the remedy, and holds no credential."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from tokassets.base.redaction import without_credentials

_EXTRAS = {
    "s3": ("s3fs",),
    "azure": ("adlfs",),
    "dask": ("distributed",),
    "slurm": ("dask_jobqueue", "cryptography"),
    "delta": ("deltalake",),
    "models": ("torch", "accelerate"),
}


def reason_of(error: BaseException | None) -> str:
    """Return a library's message as a part of one of ours: on one line, with no credential or
    period.
    """
    return without_credentials(" ".join(str(error).split())).rstrip(".") or type(error).__name__


class TokassetsError(Exception):
    """Shown as its message alone, never as a traceback."""

    exit_code = 1

    def __init__(self, message: str) -> None:
        super().__init__(type(message)(without_credentials(message)))  # `Lines` stay `Lines`


class RecipeError(TokassetsError):
    """The recipe or the command is wrong."""

    exit_code = 2


class DataError(TokassetsError):
    """The input or the store is wrong, or a check failed. Trying again cannot help."""


class DamagedError(DataError):
    """A file that the store made is missing or no longer matches its checksum."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name  # below the store's root


class TransientError(TokassetsError):
    """Storage or the network failed in a way that may pass. It is retried."""


def require_extra(extra: str, needed_for: str) -> None:
    """Refuse, with the command that helps, unless the optional dependencies are installed."""
    if any(find_spec(module) is None for module in _EXTRAS[extra]):
        raise RecipeError(
            f"{needed_for} needs the `{extra}` extra. "
            f'Run `pip install ".[{extra}]"` in a clone of tokassets.'
        )


@contextmanager
def explaining_storage() -> Iterator[None]:
    """Turn a failure of the disk or of access into a message."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space" if full else "Check the paths, permissions and credentials"
        raise TokassetsError(
            f"Cannot read or write: {error}. {remedy}, and build again; finished work is kept."
        ) from error


class BadFile(Exception):
    """The rest of a file cannot be read, so skipping would lose an unknown number of rows."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.reason, self.line = reason, line

"""Failures. A message says what, where and the remedy, and holds no credential.

One that may pass is retried.
"""

import errno
import logging
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, TypeVar

_USER_INFO = re.compile(r"(?<!\w)(\w*://)([^/\s'\"]+@)")
_CONTAINER = re.compile(r"(abfss?|az|wasbs?)://[$a-z0-9-]+@")  # Azure puts it where a user goes
_QUERY = re.compile(r"(://[^\s?'\"]+)\?[^\s'\"=/]+=[^\s'\"]*")
_SHORTEST_SECRET = 6  # shorter values, such as a seed, would match ordinary text
_EXTRAS = {
    "s3": ("s3fs",),
    "azure": ("adlfs",),
    "dask": ("distributed",),
    "delta": ("deltalake",),
    "models": ("torch", "accelerate"),
}
T = TypeVar("T")

ATTEMPTS = 6
_LONGEST_WAIT_SECONDS = 900  # whatever a server asks for
_SPENT_QUOTA = re.compile(r";\s*r=0\s*;\s*t=(\d+)")  # none remain, for t more seconds
_PASSING_ERRNOS = {
    errno.EBUSY,  # s3fs's word for "slow down" and "service unavailable"
    errno.ESTALE,
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.EHOSTUNREACH,
    errno.ETIMEDOUT,
    getattr(errno, "EREMOTEIO", errno.EIO),
}
# By name, so that no client library is imported only to be recognised.
_PASSING_CLASSES = {
    "ConnectionError",
    "TimeoutError",
    "FSTimeoutError",
    "HTTPClientError",
    "IncompleteReadError",
    "ClientConnectionError",
    "ClientPayloadError",
    "TransportError",
    "ServiceRequestError",
    "ServiceResponseError",
}
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}


def without_credentials(text: str) -> str:
    """`text` with the user, password and query of every URL removed."""
    text = _USER_INFO.sub(lambda url: url[0] if _CONTAINER.fullmatch(url[0]) else url[1], text)
    return _QUERY.sub(r"\1", text)


def reason_of(error: BaseException | None) -> str:
    """A library's message as a part of one of ours: on one line, with no credential or period."""
    return without_credentials(" ".join(str(error).split())).rstrip(".") or type(error).__name__


@dataclass
class Redactor:
    """Puts `${VAR}` back for each value that the recipe took from the environment."""

    variables: dict[str, str] = field(default_factory=dict)

    def __call__(self, text: str) -> str:
        for name, value in sorted(self.variables.items(), key=lambda item: -len(item[1])):
            if len(value) >= _SHORTEST_SECRET:
                text = text.replace(value, f"${{{name}}}")
        return without_credentials(text)

    def restore(self, text: str) -> str:
        return re.sub(r"\$\{(\w+)\}", lambda match: self.variables.get(match[1], match[0]), text)

    def deeply(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.deeply(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.deeply(item) for item in value]
        return self(value) if isinstance(value, str) else value


class TokassetsError(Exception):
    """Shown as its message alone, never as a traceback."""

    exit_code = 1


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
    """Turns a failure of the disk or of access into a message."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space" if full else "Check the paths, permissions and credentials"
        raise TokassetsError(
            f"Cannot read or write: {error}. {remedy}, and build again; finished work is kept."
        ) from error


def _status(error: BaseException) -> object:
    """The HTTP status, wherever botocore, httpx, aiohttp or Azure's client keeps it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(response, "status_code", None) or getattr(error, "status", None)


def is_transient(error: BaseException) -> bool:
    """Whether `error`, or what caused it, is a failure of the network or of a busy server."""
    if isinstance(error, TokassetsError):
        return isinstance(error, TransientError)
    return (
        any(kind.__name__ in _PASSING_CLASSES for kind in type(error).__mro__)
        or (isinstance(error, OSError) and error.errno in _PASSING_ERRNOS)
        or _status(error) in _PASSING_STATUSES
        or (error.__cause__ is not None and is_transient(error.__cause__))
    )


def asked_wait(error: BaseException | None) -> float:
    """The seconds that the server behind `error` said to wait, or 0."""
    while error is not None and _status(error) not in _PASSING_STATUSES:
        error = error.__cause__ or error.__context__
    headers = getattr(getattr(error, "response", error), "headers", None) or {}
    asked = [*_SPENT_QUOTA.findall(headers.get("RateLimit", "")), headers.get("Retry-After", "")]
    return min(max(map(float, filter(str.isdecimal, asked)), default=0), _LONGEST_WAIT_SECONDS)


def seconds_in(variable: str, default: float) -> float:
    """Return the time that an environment variable gives, or `default` if it is not set."""
    given = os.environ.get(variable) or str(default)
    with suppress(ValueError):
        if 0 <= float(given) < math.inf:
            return float(given)
    raise RecipeError(f"${variable} is {given!r}. Set it to a number, such as 10.")


def retrying(action: Callable[[], T], doing: str) -> T:
    """Run `action`, again after doubling waits while it fails transiently.

    `doing` completes "gave up ...". Waits start at `$TOKASSETS_RETRY_SECONDS`, by default 1, and
    each is longer by what the server asks for, so that a spent rate limit is waited out.
    """
    import tenacity  # not for `import tokassets` alone

    doubling = tenacity.wait_exponential(seconds_in("TOKASSETS_RETRY_SECONDS", 1))

    def wait(state: tenacity.RetryCallState) -> float:
        seconds = asked_wait(state.outcome.exception() if state.outcome else None)
        if seconds and state.attempt_number < ATTEMPTS:  # or the build would seem to hang
            logging.getLogger("tokassets").warning(
                "Waiting %d seconds before %s again, as the server asks.", seconds, doing
            )
        return seconds + doubling(state)

    attempts = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        wait=wait,
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        sleep=time.sleep,
    )
    try:
        return attempts(action)
    except tenacity.RetryError as last:
        error = last.last_attempt.exception()
        # Not a TransientError, so that an outer loop does not multiply the attempts.
        raise TokassetsError(
            f"Gave up {doing} after {ATTEMPTS} attempts: {reason_of(error)}. Finished work is "
            "kept; build again when the service is back."
        ) from error


class BadFile(Exception):
    """The rest of a file cannot be read, so skipping would lose an unknown number of rows."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.reason, self.line = reason, line

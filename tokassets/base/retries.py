"""Which failures of storage and the network may pass, and trying again after them."""

import errno
import logging
import math
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from tokassets.base.errors import RecipeError, TokassetsError, TransientError, reason_of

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


def _status(error: BaseException) -> object:
    """Return the HTTP status, wherever botocore, httpx, aiohttp or Azure's client keeps it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(response, "status_code", None) or getattr(error, "status", None)


def is_transient(error: BaseException) -> bool:
    """Say whether `error`, or what caused it, is a failure of the network or of a busy server."""
    if isinstance(error, TokassetsError):
        return isinstance(error, TransientError)
    return (
        any(kind.__name__ in _PASSING_CLASSES for kind in type(error).__mro__)
        or (isinstance(error, OSError) and error.errno in _PASSING_ERRNOS)
        or _status(error) in _PASSING_STATUSES
        or (error.__cause__ is not None and is_transient(error.__cause__))
    )


def asked_wait(error: BaseException | None) -> float:
    """Return the seconds that the server behind `error` said to wait, or 0."""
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

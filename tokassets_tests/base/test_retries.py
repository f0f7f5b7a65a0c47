"""Failures that may pass are retried, and no others."""

import errno
from unittest.mock import Mock

import pytest

from tokassets.base.errors import DataError, RecipeError, TokassetsError, TransientError
from tokassets.base.redaction import without_credentials
from tokassets.base.retries import retrying


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr("tokassets.base.retries.time", clock := Mock())
    monkeypatch.setenv("TOKASSETS_RETRY_SECONDS", "10")
    return lambda: [call.args[0] for call in clock.sleep.call_args_list]


@pytest.mark.parametrize(
    "error", [ConnectionResetError(), TimeoutError(), OSError(errno.ESTALE, ""), TransientError("")]
)
def test_a_passing_failure_is_retried(error, waits):
    assert retrying(Mock(side_effect=[error, error, "done"]), "reading") == "done"
    assert waits() == [10, 20]


@pytest.mark.parametrize("error", [DataError(""), PermissionError(), OSError(errno.ENOSPC, "")])
def test_bad_data_and_lasting_failures_are_not(error, waits):
    with pytest.raises(type(error)):
        retrying(Mock(side_effect=[error, "done"]), "reading")
    assert waits() == []


def test_nested_retries_do_not_multiply(waits):
    with pytest.raises(TokassetsError, match="Gave up reading after 6 attempts"):
        retrying(lambda: retrying(Mock(side_effect=TimeoutError), "reading"), "building")
    assert waits() == [10, 20, 40, 80, 160]


def test_a_wait_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("TOKASSETS_RETRY_SECONDS", "10s")
    with pytest.raises(RecipeError, match="TOKASSETS_RETRY_SECONDS is '10s'"):
        retrying(list, "reading")


def refusal(status, headers):
    error = OSError("Refused for url: https://me:secret@host/a?signature=secret.\nTry later.")
    error.response = Mock(status_code=status, headers=headers)
    return error


@pytest.mark.parametrize(
    ("status", "headers", "asked"),
    [
        (429, {"RateLimit": '"api";r=0;t=287'}, 287),
        (503, {"RateLimit": '"api";r=950;t=287'}, 0),
        (503, {"Retry-After": "45"}, 45),
        (429, {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}, 0),
        (429, {"Retry-After": "9" * 400}, 900),
    ],
)
def test_a_wait_is_longer_by_what_the_server_asks(status, headers, asked, waits, caplog):
    assert retrying(Mock(side_effect=[refusal(status, headers), "done"]), "reading") == "done"
    assert waits() == [asked + 10]
    assert (f"Waiting {asked} seconds before reading again" in caplog.text) == bool(asked)


def test_giving_up_is_told_on_one_line_without_credentials(waits):
    with pytest.raises(TokassetsError) as caught:
        retrying(Mock(side_effect=refusal(429, {})), "reading")
    assert str(caught.value) == (
        "Gave up reading after 6 attempts: Refused for url: https://host/a Try later. Finished "
        "work is kept; build again when the service is back."
    )


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("abfss://data@me.dfs.core.windows.net/a", "abfss://data@me.dfs.core.windows.net/a"),
        ("az://data@me.blob.core.windows.net/a?sig=k", "az://data@me.blob.core.windows.net/a"),
        ("abfss://data:secret@me/a", "abfss://me/a"),
        ("https://secret@host/a", "https://host/a"),
    ],
)
def test_a_container_is_not_taken_for_a_credential(url, shown):
    assert without_credentials(f"Cannot read {url} now") == f"Cannot read {shown} now"

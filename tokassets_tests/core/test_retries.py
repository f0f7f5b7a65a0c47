"""Failures that may pass are retried, and no others."""

import errno
from unittest.mock import Mock

import pytest

from tokassets.core.errors import DataError, RecipeError, TokassetsError, TransientError, retrying


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr("tokassets.core.errors.time", clock := Mock())
    monkeypatch.setenv("TOKASSETS_RETRY_SECONDS", "10")
    return lambda: [call.args[0] for call in clock.sleep.call_args_list]


@pytest.mark.parametrize(
    "error", [ConnectionResetError(), TimeoutError(), OSError(errno.ESTALE, ""), TransientError()]
)
def test_a_passing_failure_is_retried(error, waits):
    assert retrying(Mock(side_effect=[error, error, "done"]), "reading") == "done"
    assert waits() == [10, 20]


@pytest.mark.parametrize("error", [DataError(), PermissionError(), OSError(errno.ENOSPC, "")])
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

import os
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest

from tokassets.base import errors
from tokassets.base.errors import DataError, RecipeError, TokassetsError
from tokassets.compute.pool import listening
from tokassets.models.child import run_in_child


def run(code, say=print):
    setup = "import os, time; from tokassets.models.child import advance, announce\n"
    return run_in_child(partial(exec, setup + code, {}), "Testing", say)


def test_results_progress_and_errors_come_back(capfd):
    assert run_in_child(partial(pow, 2, 5), "Testing", print) == 32
    said = []
    with pytest.raises(DataError, match=r"^mend it\n"):
        run(
            "print('noise', end=''); announce('half way')\n"
            "from tokassets.base.errors import DataError; raise DataError('mend it')",
            said.append,
        )
    assert said == ["half way"]
    assert capfd.readouterr() == ("", "")


def test_a_child_moves_the_progress_bar():
    heard = []
    with listening(lambda work: heard.append((work.what, work.unit, work.done, work.total))):
        run("for amount in (0, 2, 0, 3): advance(amount, 5, 'tokens')")
    assert heard == [("Testing", "tokens", done, 5) for done in (0, 2, 5)]


def test_a_killed_child_is_explained():
    with pytest.raises(TokassetsError, match=r"(?s)Testing stopped .* lack of memory.*last words"):
        run(f"print('last words'); os.kill(os.getpid(), {int(signal.SIGKILL)})")


def test_an_interrupt_stops_the_child():
    def interrupt(message):
        raise KeyboardInterrupt(message)

    with pytest.raises(KeyboardInterrupt) as caught:
        run("announce(os.getpid()); time.sleep(600)", interrupt)
    assert not psutil.pid_exists(int(caught.value.args[0]))


def test_without_torch_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda _: None)
    with pytest.raises(RecipeError, match="Testing needs the `models` extra"):
        run("pass")


def test_the_build_side_imports_neither_torch_nor_transformers():
    script = (
        "import sys; import tokassets.models.evaluation\n"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_a_launchers_fsdp_does_not_reach_a_child(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    assert run_in_child(partial(os.getenv, "ACCELERATE_USE_FSDP"), "Looking", print) is None

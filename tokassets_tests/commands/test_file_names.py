"""A file's name cannot start a line or reorder one, wherever it is shown."""

import sys

import pytest

from tokassets.base.printable import spelled
from tokassets.commands import app
from tokassets.commands.terminal import warn
from tokassets_tests.kit import SHORTEST

NAME = "a\nError: b\u202e\t\u200f\u2028.jsonl"
SPELLED = r"a\nError: b\u202e\t\u200f\u2028.jsonl"


@pytest.fixture
def odd(project):
    project.write_rows(f"data/{NAME}", ["one\ntwo"])
    project.write_recipe(**SHORTEST | {"sources": {"web": {"path": "data"}}})
    return project


def test_only_what_a_terminal_would_act_on_is_spelled():
    assert spelled("é 中 שלום\x1b\x7f\x85\udc80\u2066") == r"é 中 שלום\x1b\x7f\x85\udc80\u2066"


@pytest.mark.slow
def test_in_results_and_warnings(odd, capsys):
    odd.build()
    assert f"web/{SPELLED}, row 0 (tokens 0 to 7) ──\none\ntwo" in odd.command(
        "show", "mixture/all", 0
    )
    assert odd.command("trace", "mixture/all", 0, "--raw").count(SPELLED) == 2
    assert odd.json("trace", "mixture/all", 0)[0]["file"] == NAME
    (odd.path("megatron/train") / NAME).write_text("stray")
    assert SPELLED in odd.command("verify", "megatron/train")
    odd.write_rows(f"data/{NAME}", ["three"])
    assert f"web/{SPELLED} changed" in odd.command("status")
    warn(f"{NAME} is odd.")
    assert capsys.readouterr().err == f"Warning: {SPELLED} is odd.\n"


def error_lines(project, monkeypatch, capsys, *words):
    monkeypatch.setattr(sys, "argv", ["tokassets", *words, "--recipe", str(project.recipe)])
    monkeypatch.setattr(app.signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit):
        app.main()
    return capsys.readouterr().err.splitlines()


def test_in_errors_which_keep_their_own_lines(odd, monkeypatch, capsys):
    (odd.folder / "data" / NAME).write_text("{oops\n")
    [line] = error_lines(odd, monkeypatch, capsys, "plan")
    assert f"{SPELLED}, line 1" in line
    odd.write_recipe(partitions=0, **{NAME: 1})
    first, second = error_lines(odd, monkeypatch, capsys, "status")
    assert SPELLED in first and "partitions" in second


@pytest.mark.slow
def test_in_dagster_and_the_error_of_a_build(odd):
    import dagster as dg

    from tokassets.assets.records import _for_dagster
    from tokassets.base.printable import spelled
    from tokassets.recipe.pages import Table

    odd.write_rows(f"bad/{NAME}", [{"text": 5}])
    odd.write_recipe(
        sources={name: {"path": name} for name in ("data", "bad")},
        mixtures={name: {"sources": [name]} for name in ("data", "bad")},
    )
    *_, error = odd.cli("build", exits=1).stderr.splitlines()
    assert error.startswith("Error: ") and f"{SPELLED}, line 1" in error
    with dg.DagsterInstance.local_temp(str(odd.folder / ".tokassets")) as instance:
        event = instance.get_latest_materialization_event(dg.AssetKey(["mixture", "data"]))
        [failure] = instance.all_logs(event.run_id, of_type=dg.DagsterEventType.STEP_FAILURE)
    assert f"data/{SPELLED}, row 0" in event.asset_materialization.metadata["sample"].value
    assert SPELLED in failure.dagster_event.event_specific_data.user_failure_data.description
    shown = _for_dagster(
        {"text": NAME, "json": {NAME: [NAME]}, "table": Table([{"file": NAME}])}, spelled
    )
    assert (shown["text"], shown["json"].value) == (SPELLED, {SPELLED: [SPELLED]})
    assert shown["table"].records[0].data == {"file": SPELLED}

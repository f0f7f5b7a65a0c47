"""Runs that were trained elsewhere: their table, the fit, and the mixture that takes it."""

import random

import pytest

import tokassets
from tokassets.base.errors import DataError
from tokassets_tests.kit import notes_of, run_in_dagster
from tokassets_tests.sweeps.domains import (
    LETTERS,
    lawful_losses,
    sweep_recipe,
    table_of,
    write_domains,
    write_table,
)

SWEEP = {
    "metrics": {"file": "metrics.csv"},
    "mixtures": {"final": {"extends": "general", "weights": "mix"}},
}


@pytest.fixture
def swept(project):
    write_domains(project)
    sweep_recipe(project, **SWEEP)
    assert "write their results to metrics.csv" in project.questions()["no_weights"]
    return project


def found(project):
    rows = table_of(project.path("sweep/mix") / "weights.csv")
    return {row["bucket"]: float(row["weight"]) for row in rows}


def test_the_weights_are_found_and_a_mixture_takes_them(swept):
    write_table(swept.folder / "metrics.csv", lawful_losses(swept)[::-1])
    outcomes = swept.build()
    weights, folder = found(swept), swept.path("sweep/mix")
    assert 1 / 3 < weights["web"] < 0.38  # the law is even, and the supplies pull towards web
    assert weights["code"] == pytest.approx(weights["math"], abs=0.01)
    built = outcomes["mixture/final"].manifest.details.splits["train"].buckets
    assert {n: built[n].tokens / 12000 for n in LETTERS} == pytest.approx(weights, abs=1e-3)
    assert "rank correlation on runs left out is 1.00" in notes_of(outcomes)

    supply = outcomes["mixture/general"].manifest.details.supply
    fit = tokassets.fit_weights(folder / "ratios.csv", folder / "metrics.csv")
    assert fit.best(supply) == pytest.approx(weights, abs=1e-6)
    swept.add_settings("mixtures", "final", weights={"file": str(folder / "weights.csv")})
    before = outcomes["mixture/final"].manifest.details.splits["train"]
    assert swept.build()["mixture/final"].manifest.details.splits["train"] == before


def test_the_best_weights_stay_within_the_supplies(swept):
    rows = [{"run": row["run"], "loss": row["code_loss"]} for row in lawful_losses(swept)]
    write_table(swept.folder / "metrics.csv", rows)
    swept.add_settings("sweeps", "mix", kl=0.001)
    details = swept.build()["mixture/final"].manifest.details
    assert details.splits["train"].buckets["code"].target == 4 * details.supply["code"]


def test_missing_failed_and_diverged_runs_are_named_and_left_out(swept):
    rows = lawful_losses(swept)
    rows[4]["web_loss"] = "nan"
    rows[7] |= {f"{name}_loss": 11.0 for name in LETTERS}
    write_table(swept.folder / "metrics.csv", rows[:2] + rows[3:])
    questions = swept.questions()
    named = {name: text.split(": ")[2].partition(".")[0] for name, text in questions.items()}
    assert named == {"missing_runs": "mix/2", "failed_runs": "mix/4", "diverged_runs": "mix/7"}
    swept.add_settings("sweeps", "mix", accept=[*questions])
    assert "mix/7" in notes_of(swept.build())
    assert 1 / 3 < found(swept)["web"] < 0.38
    assert swept.json("report", "sweep/mix")["fitted"] == [0, 1, 3, 5, 6, 8, 9, 10, 11]


@pytest.mark.slow
@pytest.mark.parametrize("key", ["run", "name", "index"])
def test_results_of_data_that_has_changed_are_refused(swept, key):
    write_table(swept.folder / "metrics.csv", lawful_losses(swept, key))
    swept.build()
    swept.add_settings("mixtures", "general", drop={"n": [*range(0, 300, 9)]})
    with pytest.raises(DataError, match="has changed since"):
        swept.build()
    (swept.folder / "metrics.csv").unlink()
    swept.build("sweep/mix")
    write_table(swept.folder / "metrics.csv", lawful_losses(swept))
    assert swept.build()["mixture/final"].is_complete


def test_an_edited_table_stops_the_mixture_from_being_served(swept):
    write_table(swept.folder / "metrics.csv", rows := lawful_losses(swept))
    swept.build()
    write_table(
        swept.folder / "metrics.csv", [row | {"web_loss": 2 * row["web_loss"]} for row in rows]
    )
    with pytest.raises(DataError, match="the metrics of sweep mix changed"):
        tokassets.path(swept.recipe, "mixture/final")
    with pytest.raises(DataError, match="the metrics of sweep mix changed"):
        swept.json("report", "sweep/mix")


def test_weights_from_noise_are_refused_until_they_are_accepted(swept):
    draw = random.Random(0)
    rows = [{"run": row["run"], "loss": draw.gauss(3, 0.05)} for row in lawful_losses(swept)]
    write_table(swept.folder / "metrics.csv", rows)
    assert swept.answer("accept: [weak_evidence]")["mixture/final"].is_complete


def test_several_rows_of_a_run_must_be_seeds(swept):
    rows = [
        {"run": row["run"], "seed": seed, "loss": row["code_loss"] + 0.01 * seed}
        for row in lawful_losses(swept)
        for seed in (1, 2, 3)
    ]
    write_table(swept.folder / "metrics.csv", rows)
    swept.build()
    assert swept.json("report", "sweep/mix")["mean"]["noise"] == pytest.approx(0.01)
    write_table(swept.folder / "metrics.csv", [{"run": r["run"], "loss": r["loss"]} for r in rows])
    with pytest.raises(DataError, match="line 3: mix/0 has a row above"):
        swept.build()


def test_a_metric_whose_direction_is_unknown_is_refused(swept):
    rows = [{"run": row["run"], "quiz": 9 - row["code_loss"]} for row in lawful_losses(swept)]
    write_table(swept.folder / "metrics.csv", rows)
    with pytest.raises(DataError, match="'quiz' may be no validation loss"):
        swept.build()
    swept.add_settings("sweeps", "mix", maximize="quiz")
    swept.build()
    assert found(swept)["code"] > 0.7


def test_a_table_as_people_save_it_gives_the_same_weights(swept):
    write_table(swept.folder / "metrics.csv", rows := lawful_losses(swept))
    swept.build()
    expected = found(swept)
    lines = ["Results of the sweep", "", "Name;State;Step;" + ";".join([*rows[0]][1:])]
    for row in rows:
        numbers = ";".join(str(value).replace(".", ",") for value in [*row.values()][1:])
        lines += [f"job_{row['run'].upper()};finished;500;{numbers}", ";;;;;"]
    (swept.folder / "metrics.csv").write_text("\r\n".join(lines), "utf-8-sig")
    swept.build()
    assert found(swept) == expected


@pytest.mark.slow
def test_its_page_and_its_report_have_both_plots(swept):
    write_table(swept.folder / "metrics.csv", lawful_losses(swept))
    assert run_in_dagster(swept, "mixture/final").succeeded
    with swept.runner() as runner:
        stage = runner.graph.stage("sweep/mix")
        page = stage.metadata(runner.context, stage.built())
    assert all("data:image/svg" in page[name].text for name in ("predictions", "effects"))
    assert "Rank correlation" in swept.command(
        "report", "sweep/mix", "--out", swept.folder / "r.html"
    )
    assert (swept.folder / "r.html").read_text().count("<img ") == 2

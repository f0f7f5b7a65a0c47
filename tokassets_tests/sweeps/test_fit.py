"""`fit_weights`, on runs whose law is known."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import rel_entr

import tokassets
from tokassets.base.errors import DataError
from tokassets.sweeps.draws import drawn_candidates


def write_runs(folder, shares, values):
    for name, rows in (("ratios", shares), ("metrics", values)):
        header = ",".join(["index", *(f"{name[0]}{n}" for n in range(rows.shape[1]))])
        lines = [",".join(map(str, [n, *row])) for n, row in enumerate(rows.tolist())]
        order = lines if name == "ratios" else lines[::-1]
        (folder / f"{name}.csv").write_text("\n".join([header, *order]))
    return folder / "ratios.csv", folder / "metrics.csv"


@pytest.mark.parametrize("seed", range(6))
def test_the_law_is_recovered_and_its_optimum_is_a_general_solvers(tmp_path, seed):
    draw, count = np.random.default_rng(seed), 3 + 3 * seed
    slopes, prior = draw.normal(0, 1 + seed / 2, (4, count)), draw.dirichlet(np.full(count, 3))
    shares, caps = draw.dirichlet(np.ones(count), 10 * count), np.minimum(1, 2.5 * prior)
    fit = tokassets.fit_weights(*write_runs(tmp_path, shares, 3 + np.exp(shares @ slopes.T)))
    assert fit.predict([prior]) == pytest.approx(3 + np.exp([slopes @ prior]), abs=1e-3)

    def objective(weights):
        return fit.predict(weights).mean() + 0.05 * rel_entr(weights, prior).sum()

    whole, bounds = {"type": "eq", "fun": lambda w: w.sum() - 1}, [(1e-12, cap) for cap in caps]
    general = minimize(objective, prior, bounds=bounds, constraints=whole, tol=1e-13).x
    best = fit.best(*(dict(zip(fit.buckets, row, strict=True)) for row in (prior, caps)))
    best = np.array([*best.values()])
    assert objective(best) <= objective(general) + 1e-9
    assert best == pytest.approx(general, abs=2e-3)
    assert best.sum() == pytest.approx(1) and (best <= caps).all()


def test_no_run_is_left_out_or_fitted_in_silence(tmp_path):
    shares = np.random.default_rng(0).dirichlet(np.ones(3), 20)
    values = 3 + np.exp(-shares)
    values[3, 1], values[5] = np.nan, 50
    files = write_runs(tmp_path, shares, values)
    with pytest.raises(DataError, match="lack a finite value: 3"):
        tokassets.fit_weights(*files)
    with pytest.raises(DataError, match="look diverged: 5"):
        tokassets.fit_weights(*files, leave_out=[3])
    fit = tokassets.fit_weights(*files, leave_out=[3, 5])
    assert (fit.buckets, fit.metrics) == (["r0", "r1", "r2"], ["m0", "m1", "m2"])
    with pytest.raises(DataError, match=r"caps of 0\.9 in all"):
        fit.best(caps=dict.fromkeys(fit.buckets, 0.3))
    with pytest.raises(DataError, match="have no row: 19"):
        tokassets.fit_weights(*write_runs(tmp_path, shares, 3 + shares[:19]))


@pytest.mark.parametrize("count", [2, 5, 480])
def test_draws_are_distinct_and_within_the_caps(count):
    prior = np.random.default_rng(count).dirichlet(np.ones(count))
    caps = np.minimum(1, 3 * prior)
    rows = drawn_candidates(prior, caps, 20, seed=0)
    assert rows.sum(axis=1) == pytest.approx(1, abs=1e-6) and (rows <= caps + 1e-9).all()
    assert len({*map(tuple, rows)}) == 20
    assert (drawn_candidates(prior, caps, 7, seed=0) == rows[:7]).all()
    assert (drawn_candidates(prior, caps, 7, seed=1) != rows[:7]).any()


@pytest.mark.parametrize("logged", [0, -1, 0.001])
def test_one_value_that_no_evaluation_gave_is_refused(tmp_path, logged):
    shares = np.random.default_rng(0).dirichlet(np.ones(3), 14)
    values = 2 + np.exp(-3 * shares)
    values[6, 1] = logged
    with pytest.raises(DataError, match="look diverged: 6"):
        tokassets.fit_weights(*write_runs(tmp_path, shares, values))


def test_a_column_beside_the_losses_is_not_taken_for_one(tmp_path):
    shares = np.random.default_rng(0).dirichlet(np.ones(2), 12)
    values = np.column_stack([3 + np.exp(-shares[:, 0]), np.full(12, 500), np.arange(12) + 60])
    ratios, metrics = write_runs(tmp_path, shares, values)
    metrics.write_text(metrics.read_text().replace("m0,m1,m2", "loss,step,runtime"))
    with pytest.raises(DataError, match="'runtime' may be no loss"):
        tokassets.fit_weights(ratios, metrics)
    fit = tokassets.fit_weights(ratios, metrics, minimize=["loss"])
    assert fit.predict({"r0": 1, "r1": 0}) == pytest.approx([3 + np.exp(-1)], abs=1e-3)


def test_the_second_candidate_is_uniform_though_the_natural_one_is_near_it():
    rows = drawn_candidates(np.array([0.418, 0.26, 0.322]), np.ones(3), 4, seed=0)
    assert rows[1] == pytest.approx([1 / 3] * 3)

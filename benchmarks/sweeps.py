"""The fit of a sweep on RegMix's runs, its optimum, and the cost of planning candidates.

    python benchmarks/sweeps.py REGMIX WORK [fit optimum many plan]

REGMIX is the folder `data` of sail-sg/regmix. `optimum` needs cvxpy.
"""

import json
import random
import shutil
import sys
import time
from pathlib import Path

import numpy as np
from looking import tokassets, write_recipe, write_rows
from scipy.stats import spearmanr
from speed import table

import tokassets as product

DOCUMENTS = 10_000_000
PILE_CC = "metric/the_pile_pile_cc_val_loss"


def numbers_in(file):
    return np.loadtxt(file, delimiter=",", skiprows=1)[:, 1:]


def fitted(regmix):
    return product.fit_weights(regmix / "train_mixture_1m.csv", regmix / "train_pile_loss_1m.csv")


def fit(regmix, work):
    started = time.process_time()
    result = fitted(regmix)
    seconds, place = time.process_time() - started, result.metrics.index(PILE_CC)
    table(f"Fitted on 512 runs in {seconds:.1f} CPU s", "Other runs at", "Pile-CC", "Mean of 13")
    for size in ("1m", "1B"):
        predicted = result.predict(numbers_in(regmix / f"test_mixture_{size}.csv"))
        measured = numbers_in(regmix / f"test_pile_loss_{size}.csv")
        one = spearmanr(predicted[:, place], measured[:, place]).statistic
        mean = spearmanr(predicted.mean(axis=1), measured.mean(axis=1)).statistic
        print(f"| {size} | {one:.3f} | {mean:.3f} |")


def optimum(regmix, work):
    """Compare with cvxpy, and build the weights from sources that are just as large as the caps."""
    import cvxpy

    result, size = fitted(regmix), 2_000_000
    prior = numbers_in(regmix / "train_mixture_1m.csv").mean(axis=0)
    supplies = np.round(prior / prior.sum() * size).astype(int)
    prior, caps = supplies / supplies.sum(), np.minimum(1, 2 * supplies / size)
    best = result.best(*(dict(zip(result.buckets, row, strict=True)) for row in (prior, caps)))
    weights, slopes = cvxpy.Variable(len(prior)), result._law.slopes
    loss = cvxpy.sum(cvxpy.exp(slopes @ weights)) / len(slopes)
    goal = cvxpy.Minimize(loss + 0.05 * cvxpy.sum(cvxpy.rel_entr(weights, prior)))
    exact = {"tol_gap_abs": 1e-11, "tol_gap_rel": 1e-11, "tol_feas": 1e-11}
    cvxpy.Problem(goal, [cvxpy.sum(weights) == 1, weights <= caps]).solve("CLARABEL", **exact)
    found = np.array([*best.values()])
    print(f"\nLargest difference from cvxpy: {np.abs(found - weights.value).max():.1e}")

    shutil.rmtree(project := work / "optimum", ignore_errors=True)
    for name, supply in zip(result.buckets, supplies, strict=True):
        write_rows(project / f"{name}.jsonl", ({"text": "a"} for _ in range(supply)))
    buckets = {name: {"sources": name, "max_passes": 2} for name in result.buckets}
    mixture = {"buckets": buckets, "weights": best, "size": size, "unit": "documents"}
    sources = {name: {"path": f"{name}.jsonl"} for name in result.buckets}
    write_recipe(project, sources=sources, mixtures={"best": mixture})
    built = json.loads(tokassets(project, "build", "--json").output)["assets"]["mixture/best"]
    print(
        f"With {np.isclose(found, caps).sum()} buckets at their caps, it built {built['rows']:,}."
    )


def many(regmix, work):
    draw, buckets, runs = np.random.default_rng(0), 480, 2400
    prior = draw.dirichlet(np.full(buckets, 2))
    shares = draw.dirichlet(np.full(buckets, 0.05), runs)
    losses = (
        3 + np.exp(shares @ draw.normal(0, 2, (buckets, 13))) + draw.normal(0, 0.01, (runs, 13))
    )
    work.mkdir(parents=True, exist_ok=True)
    for name, rows in (("ratios", shares), ("metrics", losses)):
        header = ",".join(["index", *(f"{name}_{n}" for n in range(rows.shape[1]))])
        numbered = np.column_stack([np.arange(runs), rows])
        np.savetxt(work / f"{name}.csv", numbered, "%.8g", ",", header=header, comments="")
    started = time.perf_counter()
    result = product.fit_weights(work / "ratios.csv", work / "metrics.csv")
    between = time.perf_counter()
    result.best(*(dict(zip(result.buckets, row, strict=True)) for row in (prior, 4 * prior)))
    print(
        f"\n{buckets} buckets, {runs:,} runs, 13 metrics: read and fitted in "
        f"{between - started:.1f} s, and optimised in {time.perf_counter() - between:.2f} s."
    )


def plan(regmix, work):
    project, names = work / "candidates", [f"s{n}" for n in range(8)]
    if not project.exists():
        draw = random.Random(0)
        for name in names:
            counts = range(DOCUMENTS // len(names))
            rows = ({"text": f"{name} {n}" + " a" * draw.randrange(20)} for n in counts)
            write_rows(project / f"{name}.jsonl", rows)
    for made in ("mixtures", "candidates", "sweeps"):
        shutil.rmtree(project / "store" / made, ignore_errors=True)
    buckets = {name: {"weight": 1, "sources": name, "max_passes": 4} for name in names}
    general = {
        "buckets": buckets,
        "size": "100M",
        "holdout": {"each_bucket": "100k"},
        "dedup": True,
    }
    sources = {name: {"path": f"{name}.jsonl"} for name in names}
    sweeps = {
        name: {"from": "general", "candidates": 64, "size": size}
        for name, size in (("small", "2M"), ("large", "10M"))
    }
    write_recipe(project, sources=sources, mixtures={"general": general}, sweeps=sweeps)
    tokassets(project, "build", *(f"tokens/main/{name}" for name in names))
    table(f"{DOCUMENTS:,} documents", "", "s", "Of which planning", "MB", "Pieces tokenized")
    for key in ("mixture/general", "candidates/small", "candidates/large"):
        timing = tokassets(project, "build", key, "--json")
        result = json.loads(timing.output)
        cells = [f"{timing.seconds:.1f}", f"{result['assets'][key]['seconds']:.1f}"]
        cells += [f"{timing.largest_mb:.0f}", str(result["pieces_tokenized"])]
        print(f"| {key} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (fit, optimum, many, plan)}
    for chosen in sys.argv[3:] or parts:
        parts[chosen](Path(sys.argv[1]), Path(sys.argv[2]).absolute())

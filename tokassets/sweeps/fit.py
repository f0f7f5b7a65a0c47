"""`tokassets.fit_weights`: the best weights from two tables of runs, with no recipe."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from tokassets.base.arrays import Floats
from tokassets.base.errors import DataError
from tokassets.base.printable import some
from tokassets.sources.lists import NamedFile
from tokassets.sweeps.law import Law, diverged
from tokassets.sweeps.runs import is_loss
from tokassets.sweeps.settings import DEFAULT_KL
from tokassets.sweeps.tables import MAX_METRICS, RunTable

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class WeightFit:
    """What some runs say of how each metric depends on the buckets' shares."""

    buckets: list[str]
    metrics: list[str]
    _law: Law  # of the metrics times their signs, so that lower is better
    _signs: Floats
    _mean_shares: Floats

    def predict(self, weights: ArrayLike | Mapping[str, float]) -> Floats:
        """Return the metrics for each row of `weights`, whose columns are the `buckets`."""
        if isinstance(weights, Mapping):
            weights = self._by_bucket("weights", weights, None)
        rows = np.asarray(weights, dtype=np.float64)
        if rows.shape[-1:] != (len(self.buckets),) or not (rows.sum(axis=-1) > 0).all():
            raise DataError(f"Give rows of {len(self.buckets):,} weights, not all of them 0.")
        return self._law.predict(rows / rows.sum(axis=-1, keepdims=True)) * self._signs

    def best(
        self,
        prior: Mapping[str, float] | None = None,
        caps: Mapping[str, float] | None = None,
        kl: float = DEFAULT_KL,
    ) -> dict[str, float]:
        """Return the shares with the least mean metric + `kl` * KL(shares ‖ `prior`).

        `prior` is by default the mean of the runs' shares. `caps` has the largest share of any
        buckets.
        """
        natural = self._mean_shares if prior is None else self._by_bucket("prior", prior, None)
        limits = self._by_bucket("caps", caps or {}, 1.0)
        if not kl > 0:
            raise DataError(f"`kl` is {kl}. Give a number above 0.")
        if (room := limits[natural > 0].sum()) < 1 - 1e-9:
            raise DataError(f"The buckets with a prior have caps of {room:g} in all, and need 1.")
        shares = self._law.best(natural / natural.sum(), limits, kl)
        return dict(zip(self.buckets, shares.tolist(), strict=True))

    def _by_bucket(self, what: str, given: Mapping[str, float], default: float | None) -> Floats:
        if unknown := [name for name in given if name not in self.buckets]:
            raise DataError(f"`{what}` has {unknown[0]!r}; the buckets are {some(self.buckets)}.")
        values = np.array([given.get(name, default) for name in self.buckets], dtype=np.float64)
        for place in np.flatnonzero(~(values >= 0))[:1].tolist():
            raise DataError(f"`{what}` needs a number from 0 up for {self.buckets[place]!r}.")
        return np.minimum(values, 1e300)


def fit_weights(
    ratios: FilePath,
    metrics: FilePath,
    *,
    minimize: Collection[str] = (),
    maximize: Collection[str] = (),
    leave_out: Collection[str | int] = (),
) -> WeightFit:
    """Fit each metric to the shares of the runs. The files' rows are joined by their first column.

    Lower is better, but for the metrics in `maximize`. With `minimize`, only those that are named
    count. A run that is missing, failed or diverged is refused until it is in `leave_out`.
    """
    mixed, measured = (
        RunTable.read(NamedFile.read(os.fspath(path), Path.cwd())) for path in (ratios, metrics)
    )
    (runs, buckets), (results, names) = _runs_and_columns(mixed), _runs_and_columns(measured)
    mixed.require_even_sums(buckets)
    if unknown := [name for name in (*minimize, *maximize) if name not in names]:
        raise measured.file.error(f"it has no metric {unknown[0]!r}, only {some(names)}")
    losses = [*minimize] or [name for name in names if is_loss(name, buckets)] or names
    others = [name for name in names if name not in (*losses, *maximize)]
    if not minimize and (varying := [n for n in others if len(set(measured.columns[n])) > 1]):
        problem = f"{some([*map(repr, varying)])} may be no loss, as {losses[0]!r} is"
        raise measured.file.error(f"{problem}. Pass the metrics that count in `minimize`")
    if len(names := [name for name in names if name not in others]) > MAX_METRICS:
        raise measured.file.error(f"it has {len(names):,} metrics, and the most is {MAX_METRICS}")
    signs = np.array([-1.0 if name in maximize else 1.0 for name in names])
    unwanted = {str(run) for run in leave_out}
    shares_of = _by_run(mixed, runs, mixed.shares(buckets))
    kept = [place for place, run in enumerate(results) if run not in unwanted]
    results, values = [results[place] for place in kept], measured.numbers(names)[kept] * signs

    def refuse(faulty: list[str], fault: str) -> None:
        if faulty:
            raise measured.file.error(
                f"these runs {fault}: {some(faulty)}. Mend them, or pass them in `leave_out`"
            )

    present = unwanted | set(results)
    refuse([run for run in results if run not in shares_of], f"are not in {mixed.file.name}")
    refuse([run for run in shares_of if run not in present], "have no row")
    refuse(
        [results[n] for n in np.flatnonzero(np.isnan(values).any(axis=1))], "lack a finite value"
    )
    if len(results) < 2:
        raise measured.file.error("a fit needs more runs; about five for each bucket will do")
    shares = np.array([shares_of[run] for run in results])
    refuse([results[n] for n in diverged(shares, values)], "look diverged")
    return WeightFit(buckets, names, Law.fitted(shares, values), signs, shares.mean(axis=0))


def _runs_and_columns(table: RunTable) -> tuple[list[str], list[str]]:
    """Return the cells of the first column, and the names of the later ones that hold numbers."""
    first = next(iter(table.columns), None)
    if first is None or not (names := [name for name in table.numeric if name != first]):
        raise table.file.error("it needs a column that names the runs, and then some of numbers")
    return table.columns[first], names


def _by_run(table: RunTable, runs: list[str], shares: Floats) -> dict[str, Floats]:
    rows: dict[str, Floats] = {}
    for run, row, line in zip(runs, shares, table.lines, strict=True):
        if not np.array_equal(rows.setdefault(run, row), row):
            raise table.file.error(f"run {run!r:.60} has other weights above; rename one", line)
    return rows

"""The results of a sweep's runs, from its own trials or from a table, and which can be fitted."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from tokassets.base.arrays import Floats
from tokassets.base.findings import Question
from tokassets.base.printable import some
from tokassets.sweeps.candidates import CandidatesDetails, run_names
from tokassets.sweeps.law import diverged
from tokassets.sweeps.settings import Sweep
from tokassets.sweeps.tables import KEYS, MAX_METRICS, SEED, RunTable, number_in

_LOSS = re.compile(
    r"loss(es)?\b|\b(bpb|bpc|nll|ppl|ce|bits|perplexity|entropy|err(or)?)\b", re.IGNORECASE
)
_NO_GOAL = re.compile(r"train|scale|weight|\b(std|aux|z|delta|neg)", re.IGNORECASE)


@dataclass(frozen=True)
class Runs:
    """A row for each run. A candidate with several seeds has several."""

    metrics: list[str]
    candidates: list[int]
    values: Floats  # NaN where a run has no finite value
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class SoundResults:
    """A row for each candidate that has a sound run, with the mean of its seeds."""

    metrics: list[str]
    candidates: list[int]
    means: Floats
    noise: Floats | None  # by metric, and then of their mean: the standard deviation of seeds
    questions: list[Question]


def runs_in_table(
    table: RunTable, name: str, sweep: Sweep, planned: CandidatesDetails, changed: Collection[int]
) -> Runs:
    """Read a table of metrics. `changed` are the candidates that have had other data."""
    numbers = _candidates_of(table, name, planned, changed)
    seeds, seen = table.columns.get(SEED, [""] * len(numbers)), set()
    for number, seed, line in zip(numbers, seeds, table.lines, strict=True):
        if (number, seed) in seen:
            raise table.file.error(
                f"{name}/{number} has a row above. Keep only the last step of each run, and tell "
                f"runs of one candidate apart in a column `{SEED}`",
                line,
            )
        seen.add((number, seed))
    metrics, notes = _metrics_of(table, sweep, planned.buckets)
    return Runs(metrics, numbers, table.numbers(metrics), notes)


def _key_columns(table: RunTable) -> list[str]:
    return [key for key in KEYS if key in table.columns] or [*table.columns][:1]


def _candidates_of(
    table: RunTable, name: str, planned: CandidatesDetails, changed: Collection[int]
) -> list[int]:
    """Return the candidate of each row. Any cell may hold its `run`, else a key its number."""
    run = re.compile(rf"(?<![a-z0-9]){name}-(\d{{1,9}})-([0-9a-f]{{12}})", re.IGNORECASE)
    plain = re.compile(rf"(?:(?:sweep/)?{name}[/_-])?(\d{{1,9}})(?:\.0)?", re.IGNORECASE)
    numbers, stale = [], []
    for place, line in enumerate(table.lines):
        cells = (column[place] for column in table.columns.values())
        keys = [table.columns[key][place] for key in _key_columns(table)]
        named = next(filter(None, map(run.search, cells)), None)
        found = {
            int(match[1]) for match in ([named] if named else map(plain.fullmatch, keys)) if match
        }
        if len(found) != 1 or (number := min(found)) >= len(planned.candidates):
            example = run_names(name, 0, planned.candidates[0])[0]
            raise table.file.error(
                f"{keys[0]!r:.80} names none of the {len(planned.candidates):,} candidates. Give "
                f"each row its `run` from ratios.csv, such as {example}",
                line,
            )
        if named and named[2].lower() != planned.candidates[number].digest:
            stale.append(named[0])
        elif not named and number in changed:
            raise table.file.error(
                f"the data of {name}/{number} has changed since it was first built, and this row "
                "does not say which it was trained on. Give it the `run` that it had then",
                line,
            )
        numbers.append(number)
    if stale:
        raise table.file.error(
            f"{len(stale):,} runs are of candidates whose data has changed since: "
            f"{some(stale, 3)}. Remove their rows and train them again, or restore the "
            "sources and the recipe"
        )
    return numbers


def _metrics_of(table: RunTable, sweep: Sweep, buckets: list[str]) -> tuple[list[str], list[str]]:
    """Return the columns to fit, and notes. Only a name says whether lower is better."""
    file, columns = table.file, [n for n in table.numeric if n not in _key_columns(table)]
    if chosen := [*(sweep.minimize or ()), *(sweep.maximize or ())]:
        if lacking := [name for name in chosen if name not in table.columns]:
            raise file.error(f"it has no column {lacking[0]!r}, only {some(columns)}")
        return [*dict.fromkeys(chosen)], []
    constant = [n for n in columns if len({*map(number_in, table.columns[n])}) == 1]
    if len(table.lines) == 1:
        constant = [name for name in columns if not is_loss(name, buckets)]
    if not 0 < len(columns := [name for name in columns if name not in constant]) <= MAX_METRICS:
        raise file.error(f"it has {len(columns):,} columns whose numbers vary; give `minimize`")
    if unclear := [name for name in columns if not is_loss(name, buckets)]:
        losses = ", ".join(name for name in columns if name not in unclear) or unclear[0]
        raise file.error(
            f"{some([*map(repr, unclear)])} may be no validation loss. Give the sweep the metrics "
            f"that count, like `minimize: [{losses}]`, and any accuracies in `maximize`"
        )
    notes = [f"{some(constant)} of {file.name} never varied, and were not fitted."]
    return columns, notes if constant else []


def is_loss(column: str, buckets: list[str]) -> bool:
    if column.removeprefix("validation_") in (*buckets, "validation"):
        return True
    words = re.sub(r"[\W_]+", " ", column)
    return bool(_LOSS.search(words) and not _NO_GOAL.search(words))


def signs_of(metrics: Sequence[str], sweep: Sweep) -> Floats:
    """Return the factor of each metric that makes lower better."""
    return np.array([-1.0 if name in (sweep.maximize or ()) else 1.0 for name in metrics])


def sound_results(name: str, sweep: Sweep, planned: CandidatesDetails, runs: Runs) -> SoundResults:
    """Leave out the runs that cannot be fitted, each kind with a question that names them."""
    numbers, signs = np.array(runs.candidates, np.int64), signs_of(runs.metrics, sweep)
    shares = np.array([one.shares for one in planned.candidates])[numbers]
    is_finite = np.isfinite(runs.values.sum(axis=1))
    is_sound, finite = is_finite.copy(), np.flatnonzero(is_finite)
    if len(finite):
        is_sound[finite[diverged(shares[finite], runs.values[finite] * signs)]] = False
    faults = {
        "missing_runs": ("have no result", {*range(len(planned.candidates))} - {*runs.candidates}),
        "failed_runs": ("have a run with no finite result", {*numbers[~is_finite].tolist()}),
        "diverged_runs": (
            "have a run far from what its weights explain, as if it diverged or was not measured",
            {*numbers[is_finite & ~is_sound].tolist()},
        ),
    }
    remedy = "Lower `learning_rate`." if sweep.train else "Train them, and add or mend their rows."
    questions = [
        Question(
            kind,
            f"{len(faulty):,} of {len(planned.candidates):,} candidates {fault}: "
            + some([f"{name}/{number}" for number in sorted(faulty)], 20),
            f"{remedy} Otherwise the fit leaves those runs out.",
        )
        for kind, (fault, faulty) in faults.items()
        if faulty
    ]
    seeds = defaultdict(list)
    for number, row in zip(numbers[is_sound].tolist(), runs.values[is_sound], strict=True):
        seeds[number].append([*row, (row * signs).mean()])
    means = np.array([np.mean(seeds[number], axis=0)[:-1] for number in sorted(seeds)])
    noise = None
    if freedom := sum(len(rows) - 1 for rows in seeds.values()):
        noise = np.sqrt(sum(len(rows) * np.var(rows, axis=0) for rows in seeds.values()) / freedom)
    return SoundResults(runs.metrics, sorted(seeds), means, noise, questions)

"""Tables of runs as people save them, and as a sweep writes them in olmix's layout."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tokassets.base.arrays import Floats
from tokassets.base.printable import some
from tokassets.sources.conditions import number_of
from tokassets.sources.lists import NamedFile
from tokassets.sweeps.settings import MAX_BUCKETS

KEYS = ("run", "name", "index")  # the columns that say which candidate a row is of
SEED = "seed"
RATIOS, METRICS, WEIGHTS = "ratios.csv", "metrics.csv", "weights.csv"
MAX_ROWS = 50_000
MAX_METRICS = 200
_SUM_TOLERANCE = 0.02  # tables round their shares


def number_in(cell: str) -> float:
    """Return a cell's number, or NaN. A comma is a decimal one, and 5% is 0.05."""
    number = number_of(cell.removesuffix("%").replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    if number is None or not math.isfinite(number):
        return math.nan
    return number / 100 if cell.endswith("%") else number


def _are_whole(sums: Any) -> Any:
    """Say whether shares with these sums make up 1 or 100."""
    return (np.abs(sums - 1) < _SUM_TOLERANCE) | (np.abs(sums / 100 - 1) < _SUM_TOLERANCE)


@dataclass(frozen=True)
class RunTable:
    file: NamedFile
    lines: list[int | None]
    columns: dict[str, list[str]]

    @classmethod
    def read(cls, file: NamedFile, names: Sequence[str] = ()) -> Self:
        """Read a table. Columns that are among `names` but for letter case get that spelling."""
        table, wanted = cls(file, [], {}), [*KEYS, SEED, *names]
        if twice := [name for name, n in Counter(file.header(wanted)).items() if name and n > 1]:
            raise file.error(f"two columns are named {twice[0]!r}; rename one")
        for line, row in file.whole_rows(wanted):
            if len(table.lines) == MAX_ROWS or len(row) > 2 * MAX_BUCKETS:
                limits = f"{MAX_ROWS:,} rows or {2 * MAX_BUCKETS:,} columns"
                raise file.error(f"it has over {limits}; give one row for each run")
            table.lines.append(line)
            for name, cell in row.items():
                table.columns.setdefault(name, []).append(cell.strip())
        return table

    @property
    def numeric(self) -> list[str]:
        """The columns that hold a number somewhere, and are no key."""
        return [
            name
            for name, cells in self.columns.items()
            if name not in (*KEYS, SEED, "")
            and not re.fullmatch(r"Unnamed: \d+", name)  # the row numbers that pandas wrote
            and not all(math.isnan(number_in(cell)) for cell in cells)
        ]

    def numbers(self, names: Sequence[str]) -> Floats:
        """Return those columns, with NaN for each cell that is no finite number."""
        for name in names:
            cells = self.columns[name]
            grouped = [re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", cell) for cell in cells]
            if any(grouped) and any("." in cell for cell in cells):
                place = next(place for place, match in enumerate(grouped) if match)
                problem = f"{cells[place]!r} has a comma, and `{name}` has decimal points"
                raise self.file.error(f"{problem}; write it without", self.lines[place])
        rows = [[*map(number_in, self.columns[name])] for name in names]
        return np.array(rows, dtype=np.float64).reshape(len(names), len(self.lines)).T

    def shares(self, buckets: Sequence[str]) -> Floats:
        """Return those columns as rows that sum to 1."""
        if len(buckets) > MAX_BUCKETS:
            raise self.file.error(
                f"it has {len(buckets):,} buckets, and the most is {MAX_BUCKETS:,}"
            )
        weights = self.numbers(buckets)
        is_empty = np.array([self.columns[name] for name in buckets]).T == ""
        # An empty cell is 0 where the row is whole without it, as in a pivot table.
        weights[is_empty & _are_whole(np.nansum(weights, axis=1))[:, None]] = 0
        for row, column in np.argwhere(~(weights >= 0))[:1].tolist():
            cell = self.columns[buckets[column]][row]
            problem = f"the weight {cell!r:.60} of {buckets[column]!r} is not a number from 0 up"
            raise self.file.error(problem, self.lines[row])
        for row in np.flatnonzero(weights.sum(axis=1) == 0)[:1].tolist():
            raise self.file.error("every weight is 0; raise one", self.lines[row])
        if len(weights) > 2 and np.allclose(weights[-1], weights[:-1].sum(axis=0), rtol=1e-3):
            raise self.file.error(
                "this row is the sum of those above. Delete it, or if it is a candidate, write it "
                "as shares that sum to 1",
                self.lines[-1],
            )
        normalised: Floats = weights / weights.sum(axis=1, keepdims=True)
        return normalised

    def require_even_sums(self, buckets: Sequence[str]) -> None:
        """Refuse columns that were taken for buckets, if the rows are no shares of one whole."""
        sums = np.nansum(self.numbers(buckets), axis=1)
        is_off = np.abs(sums / np.median(sums) - 1) > _SUM_TOLERANCE
        if is_off.any() or not _are_whole(np.median(sums)):
            row = int(is_off.argmax())
            raise self.file.error(
                f"{some([*map(repr, buckets)])} sum to {sums[row]:g}, and not to 1 or 100; remove "
                "any column that is no bucket",
                self.lines[row],
            )


def csv_bytes(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """Return a table. A heading that a spreadsheet would take for a formula gets a leading '."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow([f"'{name}" if re.match(r"[=+\-@\t\r]", name) else name for name in header])
    writer.writerows(rows)
    return text.getvalue().encode()

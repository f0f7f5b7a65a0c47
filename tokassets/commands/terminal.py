"""Printing. Results go to stdout, and all else to stderr."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tokassets.base.printable import spelled
from tokassets.base.redaction import Redactor

_UNLIMITED = 10_000

redact = Redactor()  # a command gives it the variables of each recipe that it loads


def console() -> Console:
    """Return the console for results. Lines that go to a file or a pipe are never wrapped."""
    width = None if sys.stdout.isatty() else _UNLIMITED
    return Console(width=width, markup=False, highlight=False, emoji=False)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=str))


def tabulate(
    header: Sequence[str], rows: Iterable[Sequence[str | Text]], right: Sequence[str] = ()
) -> None:
    """Print a table. Columns named in `right` hold numbers."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for name in header:
        is_number = name in right
        table.add_column(
            name,
            justify="right" if is_number else "left",
            overflow="fold",
            no_wrap=is_number or name == header[0],
        )
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(spelled(cell)) for cell in row))
    out = console()
    with out.capture() as captured:
        out.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def warn(message: str) -> None:
    print(f"Warning: {spelled(redact(message))}", file=sys.stderr)


def scaled(amount: float, units: Sequence[str] = ("", "K", "M", "B", "T")) -> str:
    """Return an amount as three figures and a unit."""
    power = next((n for n in range(len(units)) if amount < 999.5 * 1000**n), len(units) - 1)
    return f"{amount / 1000**power:.3g}{units[power]}"


def in_bytes(amount: float) -> str:
    return scaled(amount, (" B", " KB", " MB", " GB", " TB", " PB"))


def in_time(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"

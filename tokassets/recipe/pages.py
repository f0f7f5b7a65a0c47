"""What a stage shows of an asset, apart from Dagster: tables, Markdown and plots."""

import base64
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokassets.base.printable import spelled
from tokassets.base.redaction import without_credentials
from tokassets.store.manifest import Ledger

Metadata = dict[str, Any]  # numbers, text and JSON stand for themselves
Chart = Callable[[Any], None]  # draws on matplotlib's axes


@dataclass(frozen=True)
class Table:
    rows: list[dict[str, Any]]


@dataclass(frozen=True)
class Markdown:
    text: str


@dataclass(frozen=True)
class Schema:
    types: dict[str, str]  # by column


def ledger_metadata(ledger: Ledger) -> Metadata:
    lines = {
        "read": ledger.read,
        **{f"+ {reason}": amount for reason, amount in ledger.added.items()},
        **{f"- {reason}": amount for reason, amount in ledger.dropped.items()},
        "= written": ledger.written,
    }
    units = ["rows", "tokens"] if any(amount.tokens for amount in lines.values()) else ["rows"]
    rows = [
        {"entry": name} | {unit: f"{getattr(amount, unit):,}" for unit in units}
        for name, amount in lines.items()
    ]
    return {"dagster/row_count": ledger.written.rows, "ledger": Table(rows)}


def code(text: Any) -> str:
    """Return a span of Markdown that nothing in `text` can end."""
    text = spelled(without_credentials(str(text)))
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def fenced(text: str) -> str:
    """Return a code block that nothing in `text` can end, so that corpus text stays text."""
    text = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{text}\n{fence}"


def markdown_image(label: str, png: bytes) -> str:
    return f"![{label}](data:image/png;base64,{base64.b64encode(png).decode()})"


def plotted(chart: Chart) -> str:
    """Return a chart as a Markdown image."""
    return markdown_image(*drawn(chart))


def drawn(chart: Chart, dpi: int = 90) -> tuple[str, bytes]:
    """Return a chart's title, and the chart as a PNG."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 2.8), dpi=dpi)
    figure.subplots_adjust(left=0.13, right=0.97, bottom=0.17, top=0.89)
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    chart(axes)
    figure.savefig(image := io.BytesIO(), format="png")
    return axes.get_title("left"), image.getvalue()

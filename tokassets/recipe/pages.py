"""What a stage shows of an asset, apart from Dagster: tables, Markdown and plots."""

import base64
import io
import re
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len

from tokassets.base.printable import spelled
from tokassets.base.redaction import without_credentials
from tokassets.store.files import Store
from tokassets.store.manifest import Ledger

Metadata = dict[str, Any]  # numbers, text and JSON stand for themselves
Chart = Callable[[Any], None]  # draws on matplotlib's axes
SVG = "svg+xml"
_PAGE_COLUMNS = 64


@dataclass(frozen=True)
class Table:
    rows: list[dict[str, Any]]


@dataclass(frozen=True)
class Markdown:
    text: str


@dataclass(frozen=True)
class Schema:
    types: dict[str, str]  # by column


@dataclass(frozen=True)
class Previews:
    """The Markdown of one object's page, which is kept in the store until `version` changes."""

    store: Store
    fingerprint: str
    version: str

    @property
    def _name(self) -> str:
        return f"previews/{self.fingerprint}.json"

    def recall(self) -> dict[str, str] | None:
        kept = self.store.recall(self._name, dict[str, str]) or {}
        return kept if kept.pop("version", None) == self.version else None

    def remember(self, markdown: dict[str, str]) -> None:
        self.store.remember(self._name, markdown | {"version": self.version})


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


def wrapped(text: str) -> str:
    """Return the text in lines that fit an asset's page, where nothing wraps by itself."""
    lines = []
    for line in text.split("\n"):
        width = _PAGE_COLUMNS * len(line) // max(1, len(line), cell_len(line))
        lines += textwrap.wrap(line, max(1, width), replace_whitespace=False) or [""]
    return "\n".join(lines)


def markdown_image(label: str, content: bytes, kind: str = "png") -> str:
    return f"![{label}]({data_address(content, kind)})"


def data_address(image: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def plotted(chart: Chart) -> str:
    """Return a chart as a Markdown image."""
    title, svg = drawn(chart)
    return markdown_image(re.sub(r"[^\w ,.%-]", "", title), svg, SVG)


def drawn(chart: Chart) -> tuple[str, bytes]:
    """Return a chart's title, and the chart as SVG.

    Its labels stay text, so that the browser finds a font for any script.
    """
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=(6.0, 2.7))
        figure.subplots_adjust(left=0.13, right=0.97, bottom=0.17, top=0.89)
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        chart(axes)
        figure.savefig(
            image := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None}
        )
    return axes.get_title("left"), image.getvalue()


def shortened(name: str, most: int = 16) -> str:
    """Return a name that is fit for a plot, where `$` would start a formula."""
    name = spelled(name).replace("$", "\N{FULLWIDTH DOLLAR SIGN}")
    if cell_len(name) > len(name):  # wide letters
        most = most * len(name) // cell_len(name)
    return name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}"


def plot_labels(names: Iterable[str]) -> dict[str, str]:
    """Return a short label for each name. Where two would be alike, they show where they differ."""
    names, alike = [*dict.fromkeys(names)], defaultdict(list)
    for name in names:
        alike[shortened(name)].append(name)
    labels: dict[str, str] = {}
    for group in alike.values():
        start = max(0, _letters_in_common(group) - 3) if len(group) > 1 else 0
        for name in group:
            label = shortened(f"…{name[start:]}" if start else name)
            labels[name] = f"{label} ({len(labels) + 1})" if label in labels.values() else label
    return {name: labels[name] for name in names}


def _letters_in_common(names: list[str]) -> int:
    columns = enumerate(zip(*names, strict=False))
    return next((n for n, letters in columns if len(set(letters)) > 1), min(map(len, names)))

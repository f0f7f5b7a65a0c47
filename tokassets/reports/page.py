"""A report as parts, and those as one HTML file or as Markdown. All their text stays text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

from tokassets.base.markdown import as_markdown, markdown_table
from tokassets.base.printable import harmless
from tokassets.recipe.pages import SVG, Chart, data_address, drawn, plotted

GENERATOR = '<meta name="generator" content="tokassets">'
_COLOURS = ("#3b6fb6", "#e1812c", "#3a923a", "#c03d3e", "#8564b0", "#845b53", "#d684bd", "#2aa9b8")
_REST_COLOUR = "#9aa0a6"
_LONGEST_CELL = 300  # characters
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; max-width: 60rem; margin: 2rem auto;
  padding: 0 1.5rem; overflow-wrap: anywhere }
h2 { border-bottom: 1px solid #d0d7de; margin-top: 2.2rem } h3, h4 { margin-bottom: .4rem }
table { border-collapse: collapse; margin: .6rem 0 1.2rem; width: 100% }
th, td { padding: .25rem .6rem; border-bottom: 1px solid #e6e9ed; text-align: left;
  vertical-align: top; unicode-bidi: plaintext }
th { background: #f6f8fa; overflow-wrap: normal }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.plot { width: 30% } .bar { display: flex; height: 1.1rem; margin-top: .15rem }
.bar span { min-width: 1px } .key span { display: inline-block; width: .8rem; height: .8rem;
  margin: 0 .3rem 0 .9rem } .stages td { border: 0 } .stages .plot { width: 62% }
.open { background: #fff8dc; border-left: 4px solid #d4a72c; padding: .4rem .8rem }
.excerpts { table-layout: fixed } .excerpts th { width: 13% } .excerpts th + th + th { width: 74% }
img { width: min(100%, 46rem) } .text { font: 12.5px/1.45 ui-monospace, monospace }
"""


@dataclass(frozen=True)
class Heading:
    level: int
    text: str

    def html(self) -> str:
        return f"<h{self.level}>{_text(self.text)}</h{self.level}>"

    def markdown(self) -> str:
        return f"{'#' * self.level} {as_markdown(self.text)}"


@dataclass(frozen=True)
class Paragraph:
    text: str

    def html(self) -> str:
        return f"<p>{_text(self.text)}</p>"

    def markdown(self) -> str:
        return as_markdown(self.text)


@dataclass(frozen=True)
class ToFill:
    """A part of the page that only the user can write."""

    text: str

    def html(self) -> str:
        return f'<p class="open"><b>To be completed by the provider:</b> {_text(self.text)}</p>'

    def markdown(self) -> str:
        return f"> **To be completed by the provider:** {as_markdown(self.text)}"


@dataclass(frozen=True)
class PageTable:
    """A table whose columns from `numbers_from` on hold numbers. Each row may have a bar."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numbers_from: int = 1
    bars: Sequence[float] = ()

    def _cells(self, tag: str, row: Sequence[str]) -> str:
        kinds = [' class="number"' if n >= self.numbers_from else "" for n in range(len(row))]
        cells = zip(kinds, row, strict=True)
        return "".join(f"<{tag}{kind}>{_text(_short(cell))}</{tag}>" for kind, cell in cells)

    def html(self) -> str:
        head = self._cells("th", self.header) + ('<th class="plot"></th>' if self.bars else "")
        rows, longest = [self._cells("td", row) for row in self.rows], max(self.bars, default=0)
        for place, size in enumerate(self.bars):
            rows[place] += f"<td>{_bar([(size / (longest or 1), _COLOURS[0], '')])}</td>"
        return "<table>" + "".join(f"<tr>{row}</tr>" for row in [head, *rows]) + "</table>"

    def markdown(self) -> str:
        return markdown_table(self.header, ([*map(_short, row)] for row in self.rows))


@dataclass(frozen=True)
class Excerpts:
    """Rows of a value, a share and a document's text. Each share may have a bar."""

    header: Sequence[str]  # of the first two columns
    rows: Sequence[Sequence[str]]
    bars: Sequence[float] = ()

    def html(self) -> str:
        longest, rows = max(self.bars, default=0) or 1, []
        for place, (value, share, text) in enumerate(self.rows):
            bar = _bar([(self.bars[place] / longest, _COLOURS[0], "")]) if self.bars else ""
            cells = f'<td>{_text(_short(value))}</td><td class="number">{_text(share)}{bar}</td>'
            rows.append(f'<tr>{cells}<td class="text">{_text(text)}</td></tr>')
        head = f'<th>{_text(self.header[0])}</th><th class="number">{_text(self.header[1])}</th>'
        return f'<table class="excerpts"><tr>{head}<th>A text</th></tr>{"".join(rows)}</table>'

    def markdown(self) -> str:
        return markdown_table([*self.header, "A text"], self.rows)


@dataclass(frozen=True)
class StackedShares:
    """A bar for each label, divided among its parts. Markdown has the tables instead."""

    bars: Sequence[tuple[str, Mapping[str, int]]]
    parts: Sequence[str]  # the largest first

    def html(self) -> str:
        colours = dict(zip(self.parts, _COLOURS, strict=False))
        rows = []
        for label, sizes in self.bars:
            total = sum(sizes.values()) or 1
            shares = [(sizes.get(name, 0) / total, name) for name in colours]
            shares.append(
                (sum(n for name, n in sizes.items() if name not in colours) / total, "others")
            )
            bar = _bar(
                [
                    (s, colours.get(name, _REST_COLOUR), f"{name}: {s:.1%}")
                    for s, name in shares
                    if s
                ]
            )
            rows.append(f'<tr><td>{_text(label)}</td><td class="plot">{bar}</td></tr>')
        named = colours | ({"others": _REST_COLOUR} if len(self.parts) > len(colours) else {})
        key = "".join(f'<span style="background:{c}"></span>{_text(n)}' for n, c in named.items())
        return f'<table class="stages">{"".join(rows)}</table><p class="key">{key}</p>'

    def markdown(self) -> str:
        return ""


@dataclass(frozen=True)
class Picture:
    chart: Chart

    def html(self) -> str:
        title, svg = drawn(self.chart)
        return f'<img alt="{_text(title)}" src="{data_address(svg, SVG)}">'

    def markdown(self) -> str:
        return plotted(self.chart)


PagePart = Heading | Paragraph | ToFill | PageTable | Excerpts | StackedShares | Picture


def _text(text: str) -> str:
    return escape(harmless(text))


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_CELL else text[:_LONGEST_CELL] + "…"


def _bar(parts: Sequence[tuple[float, str, str]]) -> str:
    spans = (
        f'<span style="width:{share:.2%};background:{colour}" title="{_text(title)}"></span>'
        for share, colour, title in parts
    )
    return f'<div class="bar">{"".join(spans)}</div>'


def html_page(title: str, parts: Sequence[PagePart]) -> str:
    policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
            f'{GENERATOR}<meta http-equiv="Content-Security-Policy" content="{policy}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{_text(title)}</title><style>{_STYLE}</style></head><body>",
            *(part.html() for part in (Heading(1, title), *parts)),
            "</body></html>\n",
        ]
    )


def markdown_page(title: str, parts: Sequence[PagePart]) -> str:
    texts = (part.markdown() for part in (Heading(1, title), *parts))
    return "\n\n".join(filter(None, texts)) + "\n"

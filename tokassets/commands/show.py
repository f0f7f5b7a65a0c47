"""`tokassets show`: prints a row's text, with its boundaries, markers and trained tokens."""

from rich.text import Text

from tokassets.base.printable import harmless, spelled
from tokassets.commands.terminal import console, print_json
from tokassets.commands.trace import stream_of, traced_spans
from tokassets.reading.pairs import SIDES
from tokassets.reading.stream import runs_of, spans_of
from tokassets.recipe.graph import Graph

_STYLES = {"text": "", "untrained": "dim", "marker": "bold magenta", "padding": "dim blue"}
_MOST_TOKENS = 1 << 17
_TRAINED_STYLE = "green"


def print_row(graph: Graph, key: str, row: int, split: str, epoch: int, as_json: bool) -> None:
    stream = stream_of(graph, key, split, epoch)
    spans = spans_of(stream, row)
    tokens = int(spans["length"].sum())
    spans = stream.rows(row, row + 1).clipped(0, _MOST_TOKENS) if tokens > _MOST_TOKENS else spans
    traced = traced_spans(stream.table, spans)
    for place, span in enumerate(traced):
        span["runs"] = runs_of(stream.table, spans[place : place + 1])
    if as_json:
        print_json(
            {"key": key, "split": split, "row": row, "tokens": tokens, "spans": traced}
            | {"is_cut_short": tokens > _MOST_TOKENS}
        )
        return
    out = console()
    out.print(Text(f"{key}, {split} row {row:,}: {tokens:,} tokens", "bold"))
    for span in traced:
        origin = f"{span['source']}/{span['file']}, row {span['row']:,}" if span["source"] else None
        where = f"tokens {span['start']:,} to {span['start'] + span['length'] - 1:,}"
        out.print(Text(spelled(f"── {origin or span['runs'][0]['kind']} ({where}) ──"), "cyan"))
        has_mask = any(run["kind"] == "untrained" for run in span["runs"])
        text = Text()
        for run in span["runs"]:
            if run["kind"] in SIDES:
                text.append(f"⟦{harmless(run['text'])}⟧", _TRAINED_STYLE)
                text.append(f" ← {run['kind']}\n", "cyan")
                continue
            is_trained = has_mask and run["kind"] == "text"
            # Brackets carry the highlight where there is no colour.
            edges = "⟦⟧" if is_trained else "⟨⟩" if run["kind"] == "marker" else ("", "")
            style = _TRAINED_STYLE if is_trained else _STYLES[run["kind"]]
            text.append(f"{edges[0]}{harmless(run['text'])}{edges[1]}", style)
        out.print(text, soft_wrap=True)
    if tokens > _MOST_TOKENS:
        out.print(Text(f"── cut short: {tokens - _MOST_TOKENS:,} more tokens follow ──", "cyan"))
    out.print(Text("\n⟨marker⟩" + ("  ⟦trained⟧" if stream.has_labels else ""), "dim"))

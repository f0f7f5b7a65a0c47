"""`tokassets trace`: from the rows of an asset back to the raw rows."""

import json
from collections import Counter, defaultdict
from contextlib import suppress
from functools import cache
from typing import Any

from tokassets.base.arrays import Records, starts_of
from tokassets.base.errors import DataError, RecipeError, TokassetsError
from tokassets.base.printable import spelled
from tokassets.commands.terminal import print_json, tabulate
from tokassets.compute.pool import InlinePool
from tokassets.continuation.builds import find_build
from tokassets.continuation.megatron_cache import StepSample
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.reading.spans import PADDING
from tokassets.reading.stream import ShardTable, Stream, spans_of, trace_spans
from tokassets.recipe.graph import Graph
from tokassets.reports.browser import Browser
from tokassets.reports.samples import is_cheap_to_count, measures_of
from tokassets.sources.fields import cleaned
from tokassets.sources.file_settings import BYTES_PER_TOKEN, COPIES, MOJIBAKE, REPETITION, TOKENS
from tokassets.sources.formats.base import CHANGED
from tokassets.sources.pieces import BadRow, Piece
from tokassets.sources.reader import Corpus, PieceReader
from tokassets.sources.stage import SourceStage

_EXCERPT_CHARACTERS = 40
_MEASURES = {
    TOKENS: "Tokens",
    BYTES_PER_TOKEN: "B/token",
    REPETITION: "Repetition",
    MOJIBAKE: "Mojibake",
    COPIES: "Copies",
}
Traced = list[dict[str, Any]]


def stream_of(graph: Graph, key: str, split: str, epoch: int) -> Stream:
    """Return the rows of a build of a mixture, a packing or an export."""
    return find_build(graph, key).with_rows().stream(graph.store, split, epoch)


def raw_rows(graph: Graph, parts: list[tuple[ShardTable, Records]]) -> list[Any]:
    """Return the original row of each span of the parts.

    Each piece is read from its source once.
    """

    @cache
    def listed(name: str) -> dict[tuple[str, str], tuple[Corpus, Piece]]:
        source = graph.entries(SourceStage).get(name)
        if source is None:
            return {}
        pins = graph.refs.pins().values()
        folders = [pin.folders[source.key] for pin in pins if source.key in pin.folders]
        listings = [*folders, *(ref.folder for ref in filter(None, [source.ref()]))]
        return {
            (piece.path, piece.identity): (corpus, piece)
            for raw in filter(None, map(source.find, listings))
            for corpus in [source.corpus(raw.details.origin)]
            for piece in raw.details.all_pieces
        }

    spans = [(table, span) for table, of_part in parts for span in of_part]
    wanted: dict[tuple[str, str, str], dict[int, int]] = defaultdict(dict)  # rows by place
    for place, (table, span) in enumerate(spans):
        if span["shard"] < PADDING:
            shard = table.shards[span["shard"]]
            path, row = shard.origin(int(span["row"]))
            wanted[shard.source, path, shard.pieces[path]][place] = row - shard.first_row
    originals: dict[int, Any] = {}
    for (source, path, identity), rows in wanted.items():
        changed = DataError(
            f"{source}/{path} has changed since these tokens were made, so its "
            "row cannot be read. Trace without --raw."
        )
        if (listed_piece := listed(source).get((path, identity))) is None:
            raise changed
        try:
            read = _read_rows(*listed_piece, set(rows.values()))
        except DataError as error:
            raise changed if CHANGED in str(error) else error from None
        originals |= {place: read[row] for place, row in rows.items()}
    return [originals.get(place) for place in range(len(spans))]


def _read_rows(corpus: Corpus, piece: Piece, rows: set[int]) -> dict[int, Any]:
    """Return those rows of a piece with all their fields.

    The piece is read to its end, to check it.
    """
    reader = PieceReader(corpus, piece)
    reader.parser.whole_rows = reader.parser.exact_numbers = True
    records = {
        row: record.raw if isinstance(record, BadRow) else cleaned(record, Counter())
        for row, record in enumerate(reader.records())
        if row in rows
    }
    if missing := rows - records.keys():
        raise DataError(
            f"{piece.path} has no row {min(missing)} in its piece {piece.index}. Build again."
        )
    return records


def traced_spans(table: ShardTable, spans: Records) -> Traced:
    return [vars(span) for span in trace_spans(table, spans)]


def _add_raw(graph: Graph, traced: Traced, parts: list[tuple[ShardTable, Records]]) -> None:
    """Add its raw row to each span of `traced`, which has the spans of all the parts in order."""
    for span, row in zip(traced, raw_rows(graph, parts), strict=True):
        span["raw"] = row


def _add_measures(graph: Graph, traced: Traced, parts: list[tuple[ShardTable, Records]]) -> None:
    """Add the measured fields of its whole document to each span, as `_add_raw` adds rows."""
    spans = [(table, span) for table, of_part in parts for span in of_part]
    by_mixture: dict[str, list[tuple[dict[str, Any], tuple[int, int]]]] = defaultdict(list)
    known: dict[tuple[str, int, int], dict[str, float]] = {}
    for shown, (table, span) in zip(traced, spans, strict=True):
        place, row, shown["fields"] = int(span["shard"]), int(span["row"]), {}
        if place < PADDING:
            if (key := (table.folder, place, row)) not in known:
                extent = int(span["offset"]), int(table.entry_of(span)["length"])
                known[key] = measures_of(table.tokenizer, table.bodies.shard(place), *extent)
            shown["fields"] |= known[key]
            by_mixture[table.folder].append((shown["fields"], (place, row)))
    for folder, documents in by_mixture.items():
        browser = Browser.of_mixture(graph, InlinePool(), MixtureManifest.load(graph.store, folder))
        with suppress(OSError, TokassetsError):  # counting needs room in the store
            places = [place for _, place in documents]
            counts = browser.values([COPIES], places) if is_cheap_to_count(browser) else []
            for (fields, _), count in zip(documents, counts, strict=False):
                fields |= count


def print_trace(
    graph: Graph, stream: Stream, row: int, position: int | None, raw: bool, as_json: bool
) -> None:
    spans, before = spans_of(stream, row), 0
    if position is not None:
        starts = starts_of(spans["length"])
        if position >= starts[-1]:
            last = starts[-1] - 1
            raise RecipeError(f"Row {row:,} has positions 0 to {last:,}, not {position:,}.")
        place = int(starts.searchsorted(position, side="right")) - 1
        spans, before = spans[place : place + 1], int(starts[place])
    traced = traced_spans(stream.table, spans)
    _add_measures(graph, traced, [(stream.table, spans)])
    if raw:
        _add_raw(graph, traced, [(stream.table, spans)])
    _print([span | {"start": span["start"] + before} for span in traced], as_json)


def print_step(graph: Graph, samples: list[StepSample], raw: bool, as_json: bool) -> None:
    foreign = dict.fromkeys(("source", "file", "row", "length")) | {"start": 0, "text": ""}
    traced: Traced = []
    for sample in samples:
        stream, place = sample.stream, {"sample": sample.number, "prefix": sample.prefix}
        spans = traced_spans(stream.table, sample.spans) if stream else [foreign]
        traced += [place | span for span in spans]
    ours = [span for span in traced if span["length"] is not None]
    parts = [(sample.stream.table, sample.spans) for sample in samples if sample.stream]
    _add_measures(graph, ours, parts)
    if raw:
        _add_raw(graph, ours, parts)
    _print(traced, as_json)


def _measure(span: dict[str, Any], name: str) -> str:
    value = span.get("fields", {}).get(name)
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.2f}"


def _print(traced: Traced, as_json: bool) -> None:
    if as_json:
        print_json(traced)
        return
    numbers = [name for name in ("sample", "start", "length") if name in traced[0]]
    rows = (
        [
            *("" if span[name] is None else f"{span[name]:,}" for name in numbers),
            span["source"] or ("(marker)" if span["length"] else "(not from this store)"),
            span["file"] or ("" if span["length"] else span["prefix"]),
            "" if span["row"] is None else f"{span['row']:,}",
            *(_measure(span, name) for name in _MEASURES),
            repr(span["text"][:_EXCERPT_CHARACTERS])
            + ("…" if len(span["text"]) > _EXCERPT_CHARACTERS else ""),
        ]
        for span in traced
    )
    header = [*map(str.title, numbers), "Source", "File", "Row", *_MEASURES.values(), "Text"]
    tabulate(header, rows, right=[*map(str.title, numbers), "Row", *_MEASURES.values()])
    for span in (span for span in traced if span.get("raw") is not None):
        original = json.dumps(span["raw"], ensure_ascii=False, default=str)
        origin = f"{span['source']}/{span['file']}, row {span['row']:,}"
        print(f"\n{spelled(origin)}:\n{spelled(original)}")

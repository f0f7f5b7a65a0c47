"""From the rows of an asset back to the raw rows."""

from collections import Counter, defaultdict
from functools import cache
from typing import Any

from tokassets.core.errors import DataError
from tokassets.engine.graph import Graph
from tokassets.history.builds import find_build
from tokassets.rows.spans import PADDING, Records
from tokassets.rows.stream import ShardTable, Stream
from tokassets.sources.fields import cleaned
from tokassets.sources.pieces import BadRow, Piece
from tokassets.sources.reader import Corpus, PieceReader
from tokassets.sources.stage import SourceStage


def stream_of(graph: Graph, key: str, split: str, epoch: int) -> Stream:
    """The rows of a build of a mixture, a packing or an export."""
    return find_build(graph, key).with_rows().stream(graph.store, split, epoch)


def raw_rows(graph: Graph, parts: list[tuple[ShardTable, Records]]) -> list[Any]:
    """The original row of each span of the parts. Each piece is read from its source once."""

    @cache
    def pinned(name: str) -> dict[tuple[str, str], tuple[Corpus, Piece]]:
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

    spans = [(table, span) for table, own in parts for span in own]
    wanted: dict[tuple[str, str, str], dict[int, int]] = defaultdict(dict)  # rows by place
    for place, (table, span) in enumerate(spans):
        if span["shard"] < PADDING:
            shard = table.shards[span["shard"]]
            path, row = shard.origin(int(span["row"]))
            wanted[shard.source, path, shard.pieces[path]][place] = row - shard.first_row
    originals: dict[int, Any] = {}
    for (source, path, identity), rows in wanted.items():
        if (found := pinned(source).get((path, identity))) is None:
            raise DataError(
                f"{source}/{path} has changed since these tokens were made, so its "
                "row cannot be read. Trace without --raw."
            )
        read = _read_rows(*found, set(rows.values()))
        originals |= {place: read[row] for place, row in rows.items()}
    return [originals.get(place) for place in range(len(spans))]


def _read_rows(corpus: Corpus, piece: Piece, rows: set[int]) -> dict[int, Any]:
    """Those rows of a piece with all their fields. The piece is read to its end, to check it."""
    reader = PieceReader(corpus, piece)
    reader.parser.whole_rows = reader.parser.exact_numbers = True
    found = {
        row: record.raw if isinstance(record, BadRow) else cleaned(record, Counter())
        for row, record in enumerate(reader.records())
        if row in rows
    }
    if missing := rows - found.keys():
        raise DataError(
            f"{piece.path} has no row {min(missing)} in its piece {piece.index}. Build again."
        )
    return found

"""The raw rows that the documents of an index were made from."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokassets.base.arrays import Integers, Records
from tokassets.base.errors import DataError
from tokassets.reading.gather import body_slices
from tokassets.reading.stream import ShardTable, Stream
from tokassets.recipe.stage import AnyStage, Context
from tokassets.sources.fields import cleaned
from tokassets.sources.formats.base import SOURCE_FORMATS
from tokassets.sources.listing.folders import partition_fields
from tokassets.sources.pieces import BadRow, Piece, bundle_of
from tokassets.sources.reader import Corpus, PieceReader
from tokassets.sources.stage import sources_among

ListedSources = Mapping[str, tuple[Corpus, Sequence[Piece]]]


def listed_sources(context: Context, mixture: AnyStage) -> ListedSources:
    """Return all the sources that a mixture is built from, with those of a borrowed validation."""
    sources = sources_among(mixture.upstream.values())
    listings = {source: context.manifest(source).details for source in sources}
    return {s.name: (s.corpus(listed.origin), listed.all_pieces) for s, listed in listings.items()}


@dataclass(frozen=True)
class OriginalPiece:
    """The piece that a shard was made from."""

    corpus: Corpus
    piece: Piece
    first_row: int  # in its file

    def reader(self, fields: Sequence[str] | None = None) -> PieceReader:
        """Return a reader of whole rows. Given `fields`, it may leave the others out."""
        reader = PieceReader(self.corpus, self.piece)
        reader.parser.exact_numbers = True
        if fields and SOURCE_FORMATS[self.piece.format].is_columnar:
            reader.parser.wanted = fields
        else:
            reader.parser.whole_rows = True
        return reader

    def rows(self, reader: PieceReader, wanted: Collection[int]) -> Iterator[tuple[int, Any]]:
        """Yield the `wanted` rows, each with its number in the file and the fields of its folders.

        Only when it ends is the piece known to be the one that was tokenized.
        """
        logged, read_count = self.piece.logged_folders, 0
        folders = partition_fields(
            logged.split("/") if logged else self.piece.member.split("/")[:-1]
        )
        for row, record in enumerate(reader.records()):
            if row + self.first_row not in wanted:
                continue
            try:
                if not isinstance(record, dict):
                    raise record if isinstance(record, BadRow) else BadRow("it has no fields")
                record = cleaned(folders | record, reader.notes)
            except BadRow as bad:
                raise DataError(
                    f"{reader.where(row)}: the row cannot be read whole: {bad.reason}. Mend it, or "
                    "leave it out with `drop`."
                ) from None
            read_count += 1
            yield row + self.first_row, record
        if read_count != len(wanted):
            raise DataError(f"{self.piece.path} lacks rows that were tokenized. Build again.")


def originals_of(table: ShardTable, sources: ListedSources) -> tuple[list[OriginalPiece], Integers]:
    """Return the pieces that the index uses, each once, and for each shard's place its piece's
    place.
    """
    listed = {
        (name, piece.path, piece.identity): piece
        for name, (_, listed) in sources.items()
        for piece in listed
    }
    pieces: list[OriginalPiece] = []
    numbers: dict[tuple[str, str, str, int], int] = {}
    piece_of = np.full(len(table.shards), -1, np.int64)
    for place, shard in table.used.items():
        key = (shard.source, shard.path, shard.identity, shard.first_row)
        parts = [(shard.source, *part) for part in shard.pieces.items()]
        if changed := next((part for part in parts if part not in listed), None):
            raise DataError(
                f"{shard.source}/{changed[1]} is no longer the file that the mixture's tokens were "
                "made from, so its rows cannot be read. Restore it, or run `tokassets build`."
            )
        if key not in numbers:
            numbers[key] = len(pieces)
            piece = bundle_of([listed[part] for part in parts])
            pieces.append(OriginalPiece(sources[shard.source][0], piece, shard.first_row))
        piece_of[place] = numbers[key]
    return pieces, piece_of


def require_whole(stream: Stream, documents: Records) -> None:
    """Refuse the remainder of a document, for which a raw row would be too much."""
    table = stream.table
    for span in documents if table.has_remainders and stream.split == "train" else ():
        if body_slices(np.array([span]))[2][0] < table.entry_of(span)["length"]:
            shard = table.shards[span["shard"]]
            path, row = shard.origin(int(span["row"]))
            raise DataError(
                f"The mixture holds only an unread part of {shard.source}/{path}, row {row:,}, "
                "and a raw row cannot be cut. Set `partly_read: skip` in the mixture's `after`."
            )

"""Many small files, a document each, share shards: a shard each would cost more than their text."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from tokassets.base.randomness import derive_seed
from tokassets.compute.pool import grouped
from tokassets.sources.formats.base import SOURCE_FORMATS
from tokassets.sources.listing.inventory import LEAST_PIECE_BYTES
from tokassets.sources.pieces import Piece, bundle_of

MOST_ALONE = 1000  # small files of one source
FILES_A_BUNDLE = 512  # on average
_SMALL_BYTES = 256 << 10


def _is_small(piece: Piece) -> bool:
    return SOURCE_FORMATS[piece.format].is_one_row and piece.size <= _SMALL_BYTES


def are_many(pieces: Sequence[Piece]) -> bool:
    return sum(map(_is_small, pieces)) > MOST_ALONE


def bundled(pieces: Sequence[Piece]) -> Iterator[Piece]:
    """Yield the pieces in order, the small ones in bundles.

    A new file changes only those near it.
    """
    starts = 0

    def run_of(piece: Piece) -> tuple[object, ...]:
        nonlocal starts
        starts += derive_seed("bundle", piece.path) % FILES_A_BUNDLE == 0
        fields = [folder for folder in piece.member.split("/")[:-1] if "=" in folder]
        return (_is_small(piece), starts, piece.entry, fields)

    for (is_small, *_), run in groupby(pieces, key=run_of):
        run_pieces = list(run)
        if is_small:
            yield from map(
                bundle_of, grouped(run_pieces, [p.size for p in run_pieces], LEAST_PIECE_BYTES)
            )
        else:
            yield from run_pieces

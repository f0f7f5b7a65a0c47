"""Many small files share shards, since a shard each would cost more than their text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from tokassets.base.randomness import derive_seed
from tokassets.compute.pool import grouped
from tokassets.sources.formats.base import SOURCE_FORMATS, SourceFormat
from tokassets.sources.listing.inventory import LEAST_PIECE_BYTES
from tokassets.sources.pieces import Piece, bundle_of
from tokassets.sources.reader import MAX_FIELDS
from tokassets.store.files import Store
from tokassets.store.shard_file import Footer, Shard, ShardWriter, writing_shard

MOST_ALONE = 1000  # small files of one source
FILES_A_BUNDLE = 512  # on average
_SMALL_BYTES = 256 << 10


def _is_small(piece: Piece) -> bool:
    return SOURCE_FORMATS[piece.format].can_be_bundled and piece.size <= _SMALL_BYTES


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
        return (_is_small(piece), starts, piece.entry, piece.format, fields, piece.logged_folders)

    for (is_small, *_), run in groupby(pieces, key=run_of):
        run_pieces = list(run)
        if is_small:
            yield from map(
                bundle_of, grouped(run_pieces, [p.size for p in run_pieces], LEAST_PIECE_BYTES)
            )
        else:
            yield from run_pieces


def join_shards(
    store: Store, fingerprint: str, singles: list[Shard], format: SourceFormat
) -> ShardWriter | None:
    """Write a bundle from the shards of its files, unless one of them lacks a wanted field."""
    footers = [single.footer for single in singles]
    if any(not one.documents and "missing_field" in one.dropped for one in footers):
        return None
    footer = Footer(fingerprint, footers[0].dtype, footers[0].is_chat)
    with writing_shard(store, footer) as writer:
        for single, own in zip(singles, footers, strict=True):
            entries = single.index().copy()
            entries["row"] += footer.rows
            mask = np.frombuffer(single.read(own.masks_at, own.index_at), np.uint8)
            writer.append(entries, single.ids(0, own.tokens), mask)
            writer.rejects += [one | {"row": one["row"] + footer.rows} for one in single.rejects()]
            footer.rows += own.rows
        footer.lines = footers[-1].lines
        footer.dropped = dict(sum((Counter(one.dropped) for one in footers), Counter[str]()))
        footer.notes = dict(sum((Counter(one.notes) for one in footers), Counter[str]()))
        footer.fields = [*dict.fromkeys(name for one in footers for name in one.fields)][
            :MAX_FIELDS
        ]
        footer.file_rows = [] if format.is_one_row else [one.rows for one in footers]
    return writer

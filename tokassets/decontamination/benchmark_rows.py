"""Reads a benchmark's rows into letters, for its index."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from tokassets.base.arrays import starts_of
from tokassets.base.errors import DataError
from tokassets.decontamination.letters import speller_of
from tokassets.decontamination.manifest import ItemsManifest
from tokassets.decontamination.parts import in_parts, parts_of
from tokassets.sources.pieces import Piece
from tokassets.sources.reader import Corpus, PieceReader
from tokassets.store.files import Store
from tokassets.store.manifest import Amount
from tokassets.tokenizers.encoder import text_encoder
from tokassets.tokenizers.frozen import Frozen

UNREAD = ("missing_field", "null", "empty", "malformed")  # why a row may give no item
_SHOWN_CHARACTERS = 600


@dataclass(frozen=True)
class ItemsJob:
    store: Store
    corpus: Corpus
    pieces: list[Piece]
    frozen: Frozen
    engine: str


class ItemRow(NamedTuple):
    file: int
    row: int
    parts: list[str]
    letters: list[bytes]  # of each part


def _readers(job: ItemsJob, corpus: Corpus) -> Iterator[tuple[int, int, PieceReader]]:
    """Yield each piece's file, first row and reader, which must be read before the next."""
    corpus = replace(corpus, nulls_are_empty=True)  # the other values of that row still count
    for file, (_, pieces) in enumerate(groupby(job.pieces, key=lambda piece: piece.path)):
        first_row = 0
        for reader in (PieceReader(corpus, piece) for piece in pieces):
            yield file, first_row, reader
            first_row += reader.rows


def printed_documents(job: ItemsJob) -> Iterator[tuple[int, int, Any]]:
    """Yield each row's file, number and document, with the template's own words."""
    for file, first_row, reader in _readers(job, job.corpus):
        for batch in reader:
            for row, document in zip(batch.rows, batch.documents, strict=True):
                yield file, first_row + row, document


def item_texts(job: ItemsJob, wanted: set[tuple[str, int]]) -> dict[tuple[str, int], str]:
    """Return the start of the items at some files and rows."""
    paths, texts = [*dict.fromkeys(piece.path for piece in job.pieces)], {}
    for file, row, document in printed_documents(replace(job, corpus=in_parts(job.corpus))):
        if (paths[file], row) in wanted:
            texts[paths[file], row] = " | ".join(parts_of(document))[:_SHOWN_CHARACTERS]
    return texts


def item_rows(job: ItemsJob, manifest: ItemsManifest) -> Iterator[ItemRow]:
    """Yield the rows that give an item, and count the others.

    They pass through the tokenizer, so they lose whatever the corpus's text has lost.
    """
    fields = set[str]()
    encoder, speller = text_encoder(job.frozen, job.engine), speller_of(job.frozen)
    for file, first_row, reader in _readers(job, in_parts(job.corpus)):
        for batch in reader:
            parts = [parts_of(document) for document in batch.documents]
            encoded = encoder.encode_uncounted([part for row_parts in parts for part in row_parts])
            letters = speller.prose(encoded.ids)
            edges = letters.starts(starts_of(encoded.lengths)).tolist()
            firsts = starts_of(np.array([*map(len, parts)])).tolist()
            for row, texts, (first, last) in zip(batch.rows, parts, pairwise(firsts), strict=True):
                if reasons := [r for at, r in encoded.refused.items() if first <= at < last]:
                    raise DataError(f"{reader.where(row)}: {reasons[0]}")
                if not texts:
                    reader.dropped["empty"] += 1
                    continue
                spelt = [letters.text[a:b] for a, b in pairwise(edges[first : last + 1])]
                yield ItemRow(file, first_row + row, texts, spelt)
        fields.update(reader.fields)
        manifest.ledger.read += Amount(reader.rows)
        for reason, rows in reader.dropped.items():
            manifest.ledger.drop(reason, Amount(rows))
    if sum(manifest.ledger.dropped.values(), Amount()) == manifest.ledger.read:
        drops = ", ".join(f"{n.rows:,} {reason}" for reason, n in manifest.ledger.dropped.items())
        raise DataError(
            f"It has no items ({drops or 'its files have no rows'}). "
            + (f"Its rows have: {', '.join(sorted(fields))}. " if fields else "")
            + "Set its `text`, `template` or `chat`, and check its `keep` and `drop`."
        )

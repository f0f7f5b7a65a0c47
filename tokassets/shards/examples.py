"""Finds the row that a question points to, by reading a piece again."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from tokassets.sources.notes import TEXT_ELSEWHERE
from tokassets.sources.pieces import Piece
from tokassets.sources.reader import Corpus, PieceReader
from tokassets.tokenizers.encoder import Encoder

_ENCODED_AT_ONCE = 64
_ROWS_COMPARED = 2000  # for a field that stands in for the text
_LEAST_TEXT = 8  # characters


def first_row_with(note: str, corpus: Corpus, piece: Piece, encoder: Encoder) -> str:
    """Return the file and line of the first row with a note, or that is dropped for that reason."""
    reader = PieceReader(corpus, piece)
    waiting: list[tuple[int, Any]] = []

    def among_waiting() -> int | None:
        if waiting and encoder.encode([document for _, document in waiting]).notes[note]:
            return next((row for row, one in waiting if encoder.encode([one]).notes[note]), None)
        return None

    found = None
    for row, document in reader.documents():
        if reader.notes[note] or reader.dropped[note]:
            found = row
            break
        if document is not None:
            waiting.append((row, document))
        if len(waiting) == _ENCODED_AT_ONCE:
            if (found := among_waiting()) is not None:
                break
            waiting.clear()
    if found is None and (found := among_waiting()) is None:
        return piece.path
    return reader.piece_of(found).path + reader.place_of(found)


def _whole_rows(corpus: Corpus, piece: Piece) -> Iterator[tuple[dict[str, Any], bool]]:
    """Yield a piece's first rows with all their fields, and whether each gave a document."""
    whole, reader = PieceReader(corpus, piece), PieceReader(corpus, piece)
    whole.parser.whole_rows = True
    lost = 0
    for record, (_, document) in zip(whole.records(), reader.documents(), strict=False):
        before, lost = lost, reader.dropped["null"] + reader.dropped["empty"]
        if isinstance(record, dict) and (document is not None or lost > before):
            yield record, document is not None


def _members(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a row's fields by dotted name, down to three levels."""
    for name, value in record.items():
        if isinstance(value, dict) and prefix.count(".") < 2:
            yield from _members(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def fields_in_its_place(corpus: Corpus, pieces: Sequence[Piece]) -> Counter[str]:
    """Note the fields with text in rows that are null or empty, and in no row that is not."""
    counts: dict[bool, Counter[str]] = {True: Counter(), False: Counter()}
    for piece in pieces:
        for record, is_document in islice(_whole_rows(corpus, piece), _ROWS_COMPARED):
            counts[is_document].update(
                name
                for name, value in _members(record)
                if name not in corpus.named and isinstance(value, str | list)
                if len(value) >= (_LEAST_TEXT if isinstance(value, str) else 1)
                if is_document or not isinstance(value, str) or " " in value or not value.isascii()
            )
    only_there = {name: n for name, n in counts[False].items() if name not in counts[True]}
    return Counter({f"{TEXT_ELSEWHERE}:{name}": n for name, n in only_there.items()})

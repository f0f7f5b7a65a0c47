"""A small sample of a source's documents, and the stored bytes that it stands for."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tokassets.base.retries import retrying
from tokassets.sources import storage
from tokassets.sources.formats.base import SOURCE_FORMATS, LineFormat
from tokassets.sources.pieces import Piece
from tokassets.sources.reader import Batch, Corpus, PieceReader

_WINDOW_BYTES = 8 << 10
_MOST_LOCAL_WINDOWS = 1024
_MOST_REMOTE_WINDOWS = 32  # each costs a request
_LEAST_PREFIX_BYTES = 256 << 10
_MOST_FILES_PROBED = 256


@dataclass
class SourceSample:
    """`tokens * stored bytes / bytes_covered` estimates the source's tokens."""

    documents: list[Any] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)  # of each document, counted along all the parts
    pieces: list[tuple[Piece, int]] = field(default_factory=list)  # each part, with its rows
    bytes_read: int = 0
    bytes_covered: int = 0  # the stored bytes that the sampled rows, dropped ones too, stand for
    parts: list[tuple[int, int]] = field(default_factory=list)  # documents, and bytes covered
    tallies: list[Counter[str]] = field(default_factory=list)  # each part's notes and drops
    dropped: Counter[str] = field(default_factory=Counter)
    is_whole: bool = False
    is_even: bool = False  # its parts are windows from all over the source


def sample_source(corpus: Corpus, pieces: list[Piece], budget_bytes: int) -> SourceSample:
    """Sample about `budget_bytes` of stored data: windows where a file can be entered, else
    starts.
    """
    total, sample = sum(piece.size for piece in pieces), SourceSample()
    if total <= budget_bytes:
        plan = [(piece, piece.size) for piece in pieces]
        sample.is_whole = True
    else:
        share = max(1, budget_bytes) / total
        if sum(piece.stop is None for piece in pieces) <= _MOST_FILES_PROBED:
            pieces = [_as_range(corpus, piece, sample) for piece in pieces]
        ranges = [piece for piece in pieces if _is_range(piece)]
        local = storage.is_local(corpus.locate(pieces[0]))
        plan = _windows(ranges, share, _MOST_LOCAL_WINDOWS if local else _MOST_REMOTE_WINDOWS)
        plan += _prefixes([piece for piece in pieces if not _is_range(piece)], share)
        sample.is_even = len(ranges) == len(pieces)
    rows_before = 0
    for piece, quota in plan:
        read = partial(_read, corpus, piece, quota, not sample.documents)
        part = retrying(read, f"sampling source {corpus.name!r}")
        sample.documents += part.documents
        sample.rows += [row + rows_before for row in part.rows]
        sample.pieces += part.pieces
        sample.tallies += part.tallies
        sample.dropped += part.dropped
        rows_before += part.pieces[0][1]
        sample.bytes_read += part.bytes_read
        sample.bytes_covered += part.bytes_covered
        sample.parts.append((len(part.documents), part.bytes_covered))
    return sample


def _is_range(piece: Piece) -> bool:
    return piece.stop is not None and isinstance(SOURCE_FORMATS[piece.format], LineFormat)


def _as_range(corpus: Corpus, piece: Piece, sample: SourceSample) -> Piece:
    """Return a whole piece as a range of bytes, if it can be one.

    A local file that was too small to cut may still be entered at any line.
    """
    location = corpus.locate(piece)
    format = SOURCE_FORMATS[piece.format]
    if piece.stop is None and isinstance(format, LineFormat) and storage.is_local(location):
        with storage.explaining(location), storage.open_stored(location) as file:
            head = file.read(_WINDOW_BYTES)
        sample.bytes_read += len(head)
        if format.can_enter_at_any_line(head, corpus.source.format_options()):
            return replace(piece, stop=piece.size)
    return piece


def _windows(pieces: list[Piece], share: float, most: int) -> list[tuple[Piece, int]]:
    """Return evenly spaced windows.

    A row is taken if it starts in one, so no long row is likelier.
    """
    total = sum(piece.size for piece in pieces)
    count = max(1, min(most, int(total * share / _WINDOW_BYTES)))
    width = math.ceil(total * share / count)
    starts = [max(0, (2 * n + 1) * total // (2 * count) - width // 2) for n in range(count)]
    plan, offset = [], 0
    for piece in pieces:
        for start in starts:
            low, high = max(start - offset, 0), min(start + width - offset, piece.size)
            if low < high:
                span = replace(piece, start=piece.start + low, stop=piece.start + high)
                plan.append((replace(span, size=high - low), high - low))
        offset += piece.size
    return plan


def _prefixes(pieces: list[Piece], share: float) -> list[tuple[Piece, int]]:
    """Return the same fraction of pieces that are evenly spread in size."""
    if not pieces:
        return []
    budget = sum(piece.size for piece in pieces) * share
    count = math.ceil(len(pieces) * share)
    if not SOURCE_FORMATS[pieces[0].format].is_one_row:
        count = min(len(pieces), max(count, int(budget / _LEAST_PREFIX_BYTES)))
    by_size = sorted(pieces, key=lambda piece: piece.size)
    chosen = [by_size[(2 * n + 1) * len(pieces) // (2 * count)] for n in range(count)]
    fraction = budget / max(1, sum(piece.size for piece in chosen))
    return [(piece, math.ceil(piece.size * fraction)) for piece in chosen]


def _read(corpus: Corpus, piece: Piece, quota: int, is_first: bool) -> SourceSample:
    piece = replace(piece, identity="")  # since it may not be read to its end
    reader, sample = PieceReader(corpus, piece), SourceSample()
    cursor = reader.parser.cursor
    cursor.chunk_bytes = max(_WINDOW_BYTES, min(quota // 16, cursor.chunk_bytes))
    covered = rows = 0
    for row, document in reader.documents():
        # Stop only where the parser needed more bytes, having used up those before.
        if reader.covered != covered and quota <= covered < piece.size and quota < piece.size:
            break
        covered, rows = reader.covered, row + 1
        if document is not None:
            sample.documents.append(document)
            sample.rows.append(row)
    else:
        covered = piece.size
    if sample.documents and is_first:
        reader.inspect(Batch(sample.rows, sample.documents))
    sample.tallies, sample.dropped = [reader.notes + reader.dropped], reader.dropped
    sample.pieces, sample.bytes_read, sample.bytes_covered = [(piece, rows)], cursor.read, covered
    return sample

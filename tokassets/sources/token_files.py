"""Files that are tokens already: how they are cut, what identifies a piece, and its rows."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from typing import IO, Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokassets.sources import storage
from tokassets.sources.pieces import BadFile, Cursor, Piece, RawRow
from tokassets.sources.settings import IDS, LABELS, Source
from tokassets.sources.token_index import CUT, StoredRange, mask_of, token_range
from tokassets.tokenizers.id_rows import IdRows
from tokassets.tokenizers.imported import IdScheme

MAX_DOCUMENT_TOKENS = 1 << 26
UNTRAINED = -100
_CHUNK_BYTES = 1 << 18
_HEADLESS = ("olmo", "nanotron")  # whose dtype is worked out


def hash_tokens(location: str, piece: Piece) -> str:
    """Of its ids, their dtype, the lengths of its documents and their masks."""
    own = token_range(location, piece)
    hasher = xxhash.xxh3_128(f"{own.dtype} {own.lengths is None}".encode())
    hasher.update(b"" if own.lengths is None else own.lengths.tobytes())
    for name in (location, mask_of(location, piece.format)):
        if name and storage.exists(name):
            with storage.open_stored(name) as file:
                size = file.seek(0, 2)  # a mask has one byte where the ids have several
                start, stop = (at * size // max(1, own.size) for at in (own.start, own.stop))
                file.seek(start)
                for at in range(start, stop, _CHUNK_BYTES):
                    hasher.update(file.read(min(_CHUNK_BYTES, stop - at)))
    return hasher.hexdigest()


def cut_tokens(
    location: str, whole: Piece, step: int, source: Source, scheme: IdScheme | None
) -> list[Piece]:
    """Every `step` bytes. With no index, at the start of the next document."""
    own = token_range(location, replace(whole, stop=0))
    cuts = list(range(step, whole.size, step))
    if own.lengths is None and scheme is None:
        return [whole]
    if own.lengths is None and scheme:
        dtype, found = _dtype(own, source, scheme), [0]
        with storage.open_stored(location, block_bytes=_CHUNK_BYTES) as file:
            for at in (at for at in cuts if at > max(found[-1], own.start)):
                file.seek(at)
                while len(ids := _read(file, dtype, min(_CHUNK_BYTES, whole.size - at))):
                    if len(edges := _edges(ids, whole.format, scheme)):
                        at += int(edges[0]) * dtype.itemsize
                        break
                    at += ids.nbytes
                found.append(at)
        cuts = sorted(set(found) - {0, whole.size})
    return [
        replace(whole, index=index, size=stop - start, start=start, stop=stop)
        for index, (start, stop) in enumerate(pairwise([0, *cuts, whole.size]))
    ]


def token_rows(
    location: str, piece: Piece, source: Source, scheme: IdScheme, cursor: Cursor, in_runs: bool
) -> Iterator[RawRow]:
    """A row a document, with its markers: its `input_ids`, and `labels` if it has a mask."""
    own = token_range(location, piece)
    dtype = _dtype(own, source, scheme)
    with ExitStack() as stack:
        masks = _masks(location, piece, source, own, dtype)
        if masks:
            stack.enter_context(masks).seek(own.start // dtype.itemsize)
        file = stack.enter_context(storage.open_stored(location))
        if piece.format in _HEADLESS:
            _require_width(file, dtype, own.size)
        file.seek(own.start)
        windows = (
            _by_markers(file, dtype, own, piece, scheme, cursor)
            if own.lengths is None
            else _by_lengths(file, dtype, own.lengths, cursor)
        )
        done = 0
        for run in windows:
            ids = run.ids
            done += ids.nbytes
            cursor.read = cursor.covered = piece.size * done // max(1, own.stop - own.start)
            if masks is None:
                is_plain = in_runs and run and run.lengths.all()
                yield from [(None, run)] if is_plain else ((None, {IDS: own}) for own in run)
                continue
            mask = _read(masks, np.dtype(np.uint8), len(ids))
            if mask.max(initial=0) > 1:
                raise BadFile(f"its mask has the byte {mask.max()}, and may have 0 or 1. {CUT}")
            labels = IdRows(np.where(mask, ids.astype(np.int64), UNTRAINED), run.edges)
            yield from ((None, {IDS: a, LABELS: b}) for a, b in zip(run, labels, strict=True))


def _masks(
    location: str, piece: Piece, source: Source, own: StoredRange, dtype: np.dtype[Any]
) -> IO[bytes] | None:
    mask = mask_of(location, piece.format)
    is_there = mask is not None and source.labels is not False and storage.exists(mask)
    name = (mask or "labels_mask_*.npy").rpartition("/")[2]
    if is_there and not source.labels:
        raise BadFile(
            f"it has a mask, {name}. Give the source `labels: true`, or `false` to drop it"
        )
    if source.labels and not is_there:
        raise BadFile(f"its mask {name} is missing. Copy it too, or give the file its own source")
    if not (mask and is_there):
        return None
    file = storage.open_stored(mask)
    if (size := file.seek(0, 2)) * dtype.itemsize != own.size:
        file.close()
        raise BadFile(
            f"it has {own.size // dtype.itemsize:,} tokens of {dtype.name}, and its mask {name} "
            f"{size:,}. Copy both again, or set `dtype:`"
        )
    return file


def _dtype(own: StoredRange, source: Source, scheme: IdScheme) -> np.dtype[Any]:
    """Where nothing says, the least that holds the vocabulary, as OLMo takes it."""
    least = np.min_scalar_type(scheme.frozen.max_id)
    dtype = np.dtype(own.dtype or source.dtype or least)
    if source.dtype not in (None, dtype.name):
        raise BadFile(
            f"by its index it holds {dtype.name}, and `dtype` is {source.dtype}. Remove `dtype`, "
            "or copy the file again if it is cut short"
        )
    if source.format in _HEADLESS and dtype.itemsize < least.itemsize:
        raise BadFile(
            f"it is read as {dtype.name}, and the ids of tokenizer {scheme.tokenizer!r} need "
            f"{least.name}. Mend `tokenizer` or `dtype`, or copy the file again if it is cut short"
        )
    if own.size % dtype.itemsize:
        raise BadFile(
            f"its {own.size:,} bytes are no whole number of {dtype.name} ids, so it is cut short. "
            f"{CUT}, or set `dtype:`"
        )
    return dtype


def _read(file: IO[bytes], dtype: np.dtype[Any], size: int) -> NDArray[Any]:
    if len(content := file.read(size)) != size:
        raise BadFile(f"it was cut short as it was read. {CUT}")
    return np.frombuffer(content, dtype)


def _require_width(file: IO[bytes], dtype: np.dtype[Any], size: int) -> None:
    """Small ids, read at half their width, alternate with zeros."""
    head = _read(file, dtype, min(size, 256 * dtype.itemsize))
    if not head[1::2].any() and np.count_nonzero(head[::2]) > max(4, len(head) // 4):
        raise BadFile(
            f"read as {dtype.name}, every second id is 0, so its ids are wider than that. Set "
            "`dtype:` on the source, or copy the file again if it is cut short"
        )


def _by_lengths(
    file: IO[bytes], dtype: np.dtype[Any], lengths: NDArray[np.int64], cursor: Cursor
) -> Iterator[IdRows]:
    if lengths.max(initial=0) > MAX_DOCUMENT_TOKENS:
        raise BadFile(f"a document has more than {MAX_DOCUMENT_TOKENS:,} tokens. Split it")
    places, row = np.concatenate([[0], np.cumsum(lengths)]), 0
    while row < len(lengths):
        reach = places[row] + cursor.chunk_bytes // dtype.itemsize
        stop = min(len(lengths), int(places.searchsorted(reach)))
        edges = places[row : stop + 1] - places[row]
        yield IdRows(_read(file, dtype, int(edges[-1]) * dtype.itemsize), edges)
        row = stop


def _delimiter(format: str, scheme: IdScheme) -> tuple[int, str]:
    """With the setting that gives it."""
    is_before = scheme.begin is not None and (format == "llmc" or scheme.end is None)
    if (delimiter := scheme.begin if is_before else scheme.end) is None:
        raise BadFile(
            "it has no index, and no marker is known to part its documents. Give the source "
            "`begin_document` or `end_document`"
        )
    return delimiter, "begin_document" if is_before else "end_document"


def _edges(ids: NDArray[Any], format: str, scheme: IdScheme) -> NDArray[np.int64]:
    delimiter, setting = _delimiter(format, scheme)
    return np.flatnonzero(ids == delimiter) + (setting == "end_document")


def _by_markers(
    file: IO[bytes],
    dtype: np.dtype[Any],
    own: StoredRange,
    piece: Piece,
    scheme: IdScheme,
    cursor: Cursor,
) -> Iterator[IdRows]:
    delimiter, setting = _delimiter(piece.format, scheme)
    remedy = f"Set `{setting}` on the source to the id that parts them, or mend its `tokenizer`"
    pending: list[NDArray[Any]] = []
    held, step = 0, cursor.chunk_bytes - cursor.chunk_bytes % 8
    for at in range(own.start, own.stop, step):
        ids = _read(file, dtype, min(step, own.stop - at))
        if reason := scheme.foreign(ids):
            raise BadFile(reason)
        if at == own.start and setting == "begin_document" and ids[0] != delimiter:
            if ids[0] == scheme.frozen.specials["bos"]:
                raise BadFile(
                    f"it begins with BOS, and its documents are taken to begin with "
                    f"{scheme.shown(delimiter)}. Give the source `begin_document: bos`"
                )
            cursor.notes["begins_inside"] += 1
        if len(edges := _edges(ids, piece.format, scheme) + held):
            ids = np.concatenate([*pending, ids])
            yield IdRows(ids, np.append(0, edges[edges > 0]))
            pending, held, ids = [], 0, ids[edges[-1] :]
        pending.append(ids)
        if (held := held + len(ids)) > MAX_DOCUMENT_TOKENS:
            raise BadFile(
                f"no {scheme.shown(delimiter)} parts its documents within {held:,} tokens. {remedy}"
            )
    if held and setting == "end_document":
        raise BadFile(
            f"it does not end with {scheme.shown(delimiter)}, and has no index, so it is cut short "
            f"or its documents end otherwise. {CUT}. Or: {remedy[0].lower()}{remedy[1:]}"
        )
    if held:
        if pending[0][0] != delimiter and held > _CHUNK_BYTES:
            raise BadFile(f"no {scheme.shown(delimiter)} parts its documents. {remedy}")
        yield IdRows(np.concatenate(pending), np.array([0, held]))

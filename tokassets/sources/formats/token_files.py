"""What the formats share whose files are ids end to end: cutting, identity and rows."""

import re
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import IO, Any, ClassVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokassets.base.errors import BadFile
from tokassets.documents.id_rows import IDS, LABELS, UNTRAINED, IdRows
from tokassets.documents.imported import IdScheme
from tokassets.layouts.ranges import CUT, ByteRange, StoredRange
from tokassets.sources import storage
from tokassets.sources.decoding import refuse_other_content
from tokassets.sources.formats.base import (
    CHANGED,
    FormatOptions,
    Parser,
    SourceFormat,
    pieces_between,
)
from tokassets.sources.pieces import Cursor, Piece, RawRow

MAX_DOCUMENT_TOKENS = 1 << 26
INDEX_BLOCK_BYTES = 1 << 16  # of a remote index, to read at a time
NUMPY_MAGIC = b"\x93NUMPY"
_HEAD_BYTES = 1024
_CHUNK_BYTES = 1 << 18


class TokenFormat(SourceFormat):
    """A trainer's files. A row is a document with its markers: `input_ids`, and maybe `labels`."""

    suffix: ClassVar[str]  # of a file of ids; it selects no format, since trainers share them
    other_suffixes: ClassVar[tuple[str, ...]] = ()  # that count where no file has `suffix`
    mask_dtype: ClassVar[str] = "u1"  # a wider one holds labels
    states_dtype: ClassVar[bool] = True  # else the dtype is worked out, and checked
    begins_with_delimiter: ClassVar[bool] = False  # its trainer puts EOS before each document
    holds_tokens = can_be_cut = True

    @abstractmethod
    def read_range(self, location: str, wanted: ByteRange, head: bytes, size: int) -> StoredRange:
        """Return the documents that start in those bytes, or with no index those very bytes."""

    @abstractmethod
    def is_format_of(self, location: str, head: bytes) -> bool:
        """Say whether a file with this format's suffix is of this format."""

    def read_array(self, location: str, wanted: ByteRange, size: int) -> StoredRange:
        """Return those bytes of a file that has a NumPy header."""
        raise BadFile("it is a NumPy array. Give the source `format: olmo`")

    def mask_of(self, location: str) -> str | None:
        """Return the file that would say of each token whether it is trained."""
        return None

    def stated_tokenizer(self, location: str) -> str | None:
        return None

    def _range_of(self, location: str, piece: Piece) -> StoredRange:
        with storage.open_stored(location, block_bytes=INDEX_BLOCK_BYTES) as file:
            head, size = file.read(_HEAD_BYTES), file.seek(0, 2)
        if head.startswith(b"version https:"):
            refuse_other_content(head)
        if head.startswith(NUMPY_MAGIC):
            return self.read_array(location, (piece.start, piece.stop), size)
        return self.read_range(location, (piece.start, piece.stop), head, size)

    def content_hash(self, location: str, piece: Piece) -> str:
        """Hash the piece's ids, their dtype, the lengths of its documents and their masks."""
        stored = self._range_of(location, piece)
        hasher = xxhash.xxh3_128(f"{stored.dtype} {stored.lengths is None}".encode())
        hasher.update(b"" if stored.lengths is None else stored.lengths.tobytes())
        for name in (location, self.mask_of(location)):
            if name and storage.exists(name):
                with storage.open_stored(name) as file:
                    size = file.seek(0, 2)  # a mask has one byte where the ids have several
                    edges = (stored.start, stored.stop)
                    start, stop = (at * size // max(1, stored.size) for at in edges)
                    file.seek(start)
                    for at in range(start, stop, _CHUNK_BYTES):
                        hasher.update(file.read(min(_CHUNK_BYTES, stop - at)))
        if neighbours := self.neighbours(location):
            before, following = neighbours
            hasher.update(b"follows" if piece.start == 0 and storage.exists(before) else b"")
            if stored.stop == stored.size and storage.exists(following):
                for chunk in storage.stored_chunks(following, replace(piece, stop=None), Cursor()):
                    hasher.update(chunk)
        return hasher.hexdigest()

    def cut(self, location: str, whole: Piece, step: int, options: FormatOptions) -> list[Piece]:
        """Cut every `step` bytes; or, with no index, at the start of the next document."""
        stored = self._range_of(location, replace(whole, stop=0))
        steps = range(step, whole.size, step)
        if stored.lengths is not None:
            return pieces_between(whole, steps)
        if (scheme := options.scheme) is None:
            return [whole]
        dtype, delimiter, cuts = self._dtype(stored, options, scheme), self._delimiter(scheme), [0]
        with storage.open_stored(location, block_bytes=_CHUNK_BYTES) as file:
            for at in (at for at in steps if at > max(cuts[-1], stored.start)):
                file.seek(at)
                while len(ids := _read(file, dtype, min(_CHUNK_BYTES, whole.size - at))):
                    if len(edges := delimiter.edges_in(ids)):
                        at += int(edges[0]) * dtype.itemsize
                        break
                    at += ids.nbytes
                cuts.append(at)
        return pieces_between(whole, sorted(set(cuts) - {0, whole.size}))

    def rows(self, parser: Parser) -> Iterator[RawRow]:
        if (scheme := parser.options.scheme) is None:
            raise BadFile("it holds tokens, and text is needed here. Give a source of text")
        before = self.version(parser.location)
        rows = self._rows(parser, scheme)
        if parser.whole_rows:
            rows = ((line, {name: ids.tolist() for name, ids in row.items()}) for line, row in rows)
        yield from rows
        if parser.has_changed() or before != self.version(parser.location):
            raise BadFile(CHANGED)

    def _rows(self, parser: Parser, scheme: IdScheme) -> Iterator[RawRow]:
        location, cursor = parser.location, parser.cursor
        stored = self._range_of(location, parser.piece)
        dtype = self._dtype(stored, parser.options, scheme)
        with ExitStack() as stack:
            mask_dtype = np.dtype(self.mask_dtype)
            masks = _masks(self.mask_of(location), parser.options.labels, stored, dtype, mask_dtype)
            is_unused = not masks and storage.exists(self.mask_of(location) or "")
            if masks:
                stack.enter_context(masks).seek(
                    stored.start // dtype.itemsize * mask_dtype.itemsize
                )
            file = stack.enter_context(storage.open_stored(location))
            if not (self.states_dtype or stored.has_header):
                _require_width(file, dtype, stored.size)
            file.seek(stored.start)
            if stored.lengths is None:
                seams = self._seams(parser, stored, dtype, delimiter := self._delimiter(scheme))
                runs = _by_markers(file, dtype, stored, delimiter, scheme, cursor, seams)
            else:
                runs = _by_lengths(file, dtype, stored.lengths, cursor)
            done, total = 0, max(1, stored.stop - stored.start)
            for run in runs:
                done += run.ids.nbytes
                cursor.read = cursor.covered = parser.piece.size * min(done, total) // total
                if is_unused:
                    cursor.notes["unused_mask_file"] += len(run)
                if masks:
                    yield from _labelled(run, masks, mask_dtype)
                elif parser.run_field and run and run.lengths.all():
                    yield None, run
                else:
                    yield from ((None, {IDS: ids}) for ids in run)

    def _seams(
        self, parser: Parser, stored: StoredRange, dtype: np.dtype[Any], delimiter: "_Delimiter"
    ) -> "_Seams":
        """Return how a piece joins the files before and after it, if documents run across them."""
        if not (delimiter.is_before and (neighbours := self.neighbours(parser.location))):
            return _Seams()
        before, following = neighbours
        seams = _Seams(follows=parser.piece.start == 0 and storage.exists(before))
        if stored.stop < stored.size or not storage.exists(following):
            return seams
        head = self._range_of(following, replace(parser.piece, start=0, stop=None))
        with storage.open_stored(following, block_bytes=_CHUNK_BYTES) as file:
            file.seek(head.start)
            for at in range(head.start, head.stop, _CHUNK_BYTES):
                ids = _read(file, dtype, min(_CHUNK_BYTES, head.stop - at))
                edges = delimiter.edges_in(ids)
                seams.rest.append(ids[: edges[0]] if len(edges) else ids)
                if len(edges):
                    return seams
                if at - head.start > MAX_DOCUMENT_TOKENS * dtype.itemsize:
                    break
            else:
                if not any(map(storage.exists, self.neighbours(following)[1:])):
                    return seams
        raise BadFile("its last document runs through all of the next file. Write larger files")

    def _delimiter(self, scheme: IdScheme) -> "_Delimiter":
        is_before = scheme.begin is not None and (self.begins_with_delimiter or scheme.end is None)
        if (token := scheme.begin if is_before else scheme.end) is None:
            raise BadFile(
                "it has no index, and no marker is known to part its documents. Give the source "
                "`begin_document` or `end_document`"
            )
        return _Delimiter(token, is_before)

    def _dtype(
        self, stored: StoredRange, options: FormatOptions, scheme: IdScheme
    ) -> np.dtype[Any]:
        """Return the ids' dtype: where nothing says, the least that holds the vocabulary."""
        least = np.min_scalar_type(scheme.frozen.max_id)
        dtype = np.dtype(stored.dtype or options.dtype or least)
        if options.dtype not in (None, dtype.name):
            raise BadFile(
                f"by its index it holds {dtype.name}, and `dtype` is {options.dtype}. Remove "
                "`dtype`, or copy the file again if it is cut short"
            )
        if not (self.states_dtype or stored.has_header) and dtype.itemsize < least.itemsize:
            raise BadFile(
                f"it is read as {dtype.name}, and the ids of tokenizer {scheme.tokenizer!r} need "
                f"{least.name}. Mend `tokenizer` or `dtype`, or copy the file again if it is cut "
                "short"
            )
        if stored.size % dtype.itemsize:
            raise BadFile(
                f"its {stored.size:,} bytes are no whole number of {dtype.name} ids, so it is cut "
                f"short. {CUT}, or set `dtype:`"
            )
        return dtype


@dataclass(frozen=True)
class _Delimiter:
    """The id that parts the documents of a file with no index."""

    token: int
    is_before: bool  # each document; else it is after each

    def edges_in(self, ids: NDArray[Any]) -> NDArray[np.int64]:
        """Return the places at which documents start."""
        return np.flatnonzero(ids == self.token) + (0 if self.is_before else 1)


@dataclass(frozen=True)
class _Seams:
    follows: bool = False  # the file before it has read on to its first delimiter
    rest: list[NDArray[Any]] = field(default_factory=list)  # of its last document, in the next


def numbered_neighbours(location: str) -> list[str]:
    """Return the names before and after one such as `web_000002.bin`, if it has a number."""
    if not (match := re.fullmatch(r"(.*\D)(\d+)(\.\w+)", location)) or storage.is_http(location):
        return []
    stem, number, suffix = match.groups()
    return [f"{stem}{int(number) + step:0{len(number)}}{suffix}" for step in (-1, 1)]


def _labelled(run: IdRows, masks: IO[bytes], dtype: np.dtype[Any]) -> Iterator[RawRow]:
    """Yield the rows of a run with their labels, by the next values of `masks`."""
    values = _read(masks, dtype, len(run.ids) * dtype.itemsize)
    if dtype.itemsize == 1:
        if values.max(initial=0) > 1:
            raise BadFile(f"its mask has the byte {values.max()}, and may have 0 or 1. {CUT}")
        values = np.where(values, run.ids.astype(np.int64), UNTRAINED)
    labels = IdRows(values, run.edges)
    for ids, row_labels in zip(run, labels, strict=True):
        yield None, {IDS: ids, LABELS: row_labels}


def _masks(
    mask: str | None,
    labels: bool | str | None,
    stored: StoredRange,
    dtype: np.dtype[Any],
    mask_dtype: np.dtype[Any],
) -> IO[bytes] | None:
    """Open the file `mask` if the setting `labels` asks for it. Refuse where it is missing."""
    is_there = mask is not None and bool(labels) and storage.exists(mask)
    name = (mask or "labels_mask_*.npy").rpartition("/")[2]
    if labels and not is_there:
        raise BadFile(
            f"its mask {name} is missing. Copy it too, or give the file a source of its own"
        )
    if not (mask and is_there):
        return None
    file = storage.open_stored(mask)
    if (size := file.seek(0, 2) // mask_dtype.itemsize) * dtype.itemsize != stored.size:
        file.close()
        raise BadFile(
            f"it has {stored.size // dtype.itemsize:,} tokens of {dtype.name}, and its mask {name} "
            f"{size:,}. Copy both again, or set `dtype:`"
        )
    return file


def _read(file: IO[bytes], dtype: np.dtype[Any], size: int) -> NDArray[Any]:
    if len(content := file.read(size)) != size:
        raise BadFile(f"it was cut short as it was read. {CUT}")
    return np.frombuffer(content, dtype)


def _require_width(file: IO[bytes], dtype: np.dtype[Any], size: int) -> None:
    """Refuse a file that has wider ids than `dtype`.

    Small ids, read at half their width, alternate with zeros.
    """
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


def _by_markers(
    file: IO[bytes],
    dtype: np.dtype[Any],
    stored: StoredRange,
    delimiter: _Delimiter,
    scheme: IdScheme,
    cursor: Cursor,
    seams: _Seams,
) -> Iterator[IdRows]:
    setting = "begin_document" if delimiter.is_before else "end_document"
    remedy = f"Set `{setting}` on the source to the id that parts them, or mend its `tokenizer`"
    pending: list[NDArray[Any]] = []
    is_skipping = seams.follows
    held, step = 0, cursor.chunk_bytes - cursor.chunk_bytes % 8
    for at in range(stored.start, stored.stop, step):
        ids = _read(file, dtype, min(step, stored.stop - at))
        if reason := scheme.foreign(ids):
            raise BadFile(reason)
        if at == stored.start and delimiter.is_before and ids[0] != delimiter.token:
            if ids[0] == scheme.frozen.specials["bos"]:
                raise BadFile(
                    f"it begins with BOS, and its documents are taken to begin with "
                    f"{scheme.shown(delimiter.token)}. Give the source `begin_document: bos`"
                )
            cursor.notes["continued" if seams.follows else "begins_inside"] += 1
        if is_skipping:
            edges = delimiter.edges_in(ids)
            ids, is_skipping = ids[edges[0] if len(edges) else len(ids) :], not len(edges)
        if len(edges := delimiter.edges_in(ids) + held):
            ids = np.concatenate([*pending, ids])
            yield IdRows(ids, np.append(0, edges[edges > 0]))
            pending, held, ids = [], 0, ids[edges[-1] :]
        pending.append(ids)
        if (held := held + len(ids)) > MAX_DOCUMENT_TOKENS:
            raise BadFile(
                f"no {scheme.shown(delimiter.token)} parts its documents within {held:,} tokens. "
                f"{remedy}"
            )
    if held and not (delimiter.is_before or scheme.are_whole):
        raise BadFile(
            f"it does not end with {scheme.shown(delimiter.token)}, and has no index, so it is cut "
            f"short or its documents end otherwise. {CUT}. If that id begins each document, give "
            "the source `begin_document: eos` and `end_document: null`; if it holds packed blocks, "
            "make both `null`. Or: "
            f"{remedy[0].lower()}{remedy[1:]}"
        )
    if held:
        is_begun = next(ids for ids in pending if len(ids))[0] == delimiter.token
        if not is_begun and held > _CHUNK_BYTES:
            raise BadFile(f"no {scheme.shown(delimiter.token)} parts its documents. {remedy}")
        ids = np.concatenate([*pending, *seams.rest])
        yield IdRows(ids, np.array([0, len(ids)]))

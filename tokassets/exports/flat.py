"""What the formats share whose data files are ids end to end."""

import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers
from tokassets.exports.format import ExportFormat, ExportManifest
from tokassets.exports.resolved import ResolvedExport
from tokassets.exports.span_columns import DOCUMENT_LENGTHS
from tokassets.packings.settings import Packing
from tokassets.reading.stream import Column, Stream
from tokassets.store.files import write_behind
from tokassets.store.manifest import FileRecord, record_of

_RUN_TOKENS = 1 << 22


class HashedFile:
    """A file that another thread hashes as it is written. `record` is set once it is closed."""

    record: FileRecord

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb")
        self._digest = hashlib.sha256()
        self._hasher = ThreadPoolExecutor(1)
        self._hashed: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def write(self, values: NDArray[Any]) -> None:
        """Write some values, which must not change afterwards."""
        content = values.view(np.uint8).data
        if self._hashed:
            self._hashed.result()
        self._hashed = self._hasher.submit(self._digest.update, content)
        self._file.write(content)
        write_behind(self._file)  # so the final sync waits less, and no shard leaves the cache

    def __exit__(self, *error: object) -> None:
        with self._file:
            self._hasher.shutdown()
            self.record = FileRecord(self._file.tell(), self._digest.hexdigest())


def written(path: Path, content: bytes) -> FileRecord:
    path.write_bytes(content)
    return record_of(content)


def read_runs(path: Path, dtype: str, starts: Integers, skip_bytes: int = 0) -> Iterator[Column]:
    """Yield the rows that `starts` bound, a few at a time, if they cover the file after its
    header.
    """
    if len(starts) < 2 or starts[0] or (np.diff(starts) <= 0).any():
        raise ValueError("its boundaries do not rise from 0")
    size, due = path.stat().st_size - skip_bytes, int(starts[-1]) * np.dtype(dtype).itemsize
    if size != due:
        raise ValueError(f"its boundaries cover {due:,} bytes, and the data has {size:,}")
    row, count = 0, len(starts) - 1
    with path.open("rb") as file:
        file.seek(skip_bytes)
        while row < count:
            stop = min(count, int(starts.searchsorted(starts[row] + _RUN_TOKENS)))
            values = np.fromfile(file, dtype=dtype, count=starts[stop] - starts[row])
            yield Column(values, starts[row : stop + 1] - starts[row])
            row = stop


def every(step: int, tokens: int) -> Integers:
    return np.append(np.arange(0, tokens, step), tokens)


def listed(names: Iterable[str]) -> str:
    named = [*names]
    return ", ".join(named if len(named) < 7 else [*named[:3], "...", *named[-2:]])


def supply_note(manifest: ExportManifest) -> str:
    """Return a comment that says how many windows one pass over the training files gives."""
    train = manifest.by_label["train"]
    if manifest.settings.block_tokens:
        return f"# One epoch is {sum(part.amount.rows for part in train):,} samples."
    return (
        f"# Its {sum(part.tokens for part in train):,} tokens give up to {len(train):,} fewer "
        "samples than they would fill, since the reader drops the tail of each file."
    )


def other_splits(manifest: ExportManifest, shown: str | None = None) -> list[str]:
    """Return a comment that names the folders which the lines before it leave out."""
    others = listed(f"{label}/" for label in manifest.by_label if label not in ("train", shown))
    return [f"# Beside train/, and read in the same way: {others}"] if others else []


def eos_notes(export: ResolvedExport, habit: str) -> list[str]:
    """Return the notes for a trainer that takes every EOS, and nothing else, for the end of a
    document.
    """
    mixture, packing = export.mixture, export.packing
    said = f"{habit} at every EOS, and nowhere else"
    if mixture.has_chats:
        return [f"{said}, which splits a chat whose turns end in EOS, and joins those with none."]
    if export.eos is None or export.eos not in (mixture.end, packing and packing.separator):
        return [f"{said}, and these documents do not end in it; set `end_document: eos`."]
    if export.eos == mixture.begin:
        return [f"{said}, and these documents also begin with it; set `begin_document: null`."]
    return []


def extra_token_notes(packing: Packing | None, trainer: str, setting: str) -> list[str]:
    """Return the notes for a trainer whose windows have one token more than the length that
    `setting` gives.
    """
    # Training lengths are even, so an odd block has its extra token.
    if packing is None or packing.method == "whole" or packing.seq_len % 2:
        return []
    return [
        f"{trainer} reads windows of `{setting}` + 1 tokens, so these blocks stay aligned only if "
        f"that is {packing.seq_len - 1}. To train on {packing.seq_len}, give the packing "
        f"`seq_len: {packing.seq_len + 1}`."
    ]


class FlatFormat(ExportFormat):
    """A format of bare ids.

    Its trainer cuts each file into windows of its own. `int32` and uint32 are the same bytes.
    """

    dtypes = ("uint16", "int32")
    file_tokens = (1 << 18, 1 << 30)  # the trainer drops each file's tail, so none is tiny
    window_tokens = 1 << 22

    @property
    def id_bytes(self) -> int:
        return np.dtype(self.export.dtype).itemsize

    @property
    def keeps_rows(self) -> bool:
        return self.export.packing is None or self.export.block_tokens is not None

    def columns(self, stream: Stream) -> list[str]:
        masks = ["labels"] if self.keeps_mask and self.export.has_labels else []
        return ["input_ids", *masks, DOCUMENT_LENGTHS]

    def row_starts(self, documents: Integers) -> Integers:
        """Return where the rows start, given where the documents start and the last one ends."""
        if (size := self.export.block_tokens) is None:
            return documents
        starts = every(size, int(documents[-1]))
        if (np.diff(documents) <= 0).any() or not np.isin(starts, documents).all():
            raise ValueError("its boundaries do not rise, or do not end each block")
        return starts

    @classmethod
    def packing_notes(cls, packing: Packing | None) -> list[str]:
        if packing is None or packing.method != "whole":
            return []
        return [
            f"{cls.trainer} joins and re-cuts whatever it is given, which undoes `whole`. "
            f"Export the mixture {packing.mixture!r} instead."
        ]

"""A shard: the tokens of one piece of a source, in one file that checks itself.

ids       uint16 or int32, the documents end to end, with no markers
masks     uint8 a token, 0 where it is not trained; only where the kind of document has a mask
index     an ENTRY a document
rejects   JSON, the rows that were skipped as malformed
sums      uint64, the XXH3 of each 64 KiB of all the above
footer    JSON, then its length (uint64), the XXH3 of sums and footer (uint64), and MAGIC
"""

import shutil
import struct
import tempfile
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Protocol, Self

import numpy as np
import orjson
import xxhash
from numpy.typing import NDArray

from tokassets.base.errors import DamagedError
from tokassets.store.files import Store, write_behind
from tokassets.store.presence import note_missed

MAGIC = b"TOKSHRD1"
BLOCK_BYTES = 1 << 16
ENTRY = np.dtype(
    [
        ("row", "<u8"),  # in the piece
        ("hash_high", "<u8"),  # XXH3-128 of the text, whatever the tokenizer
        ("hash_low", "<u8"),
        ("length", "<u4"),
        ("trained", "<u4"),
        # The first id, which decides whether a begin marker is added. A pair takes no marker, and
        # has here the length of its longer side.
        ("first", "<u4"),
    ]
)
_TRAILER = struct.Struct("<QQ8s")
_CHUNK_BYTES = 16 * BLOCK_BYTES
_ENTRIES_AT_ONCE = 1 << 16
_SPOOL_BYTES = 8 << 20
OPEN_COST_BYTES = 32 << 10  # what opening a shard costs, as bytes read


def shard_name(fingerprint: str) -> str:
    return f"shards/{fingerprint[:2]}/{fingerprint}.shard"


@dataclass
class Footer:
    fingerprint: str
    dtype: str
    is_chat: bool  # it has masks
    documents: int = 0
    tokens: int = 0
    trained: int = 0
    max_id: int = 0
    body_bytes: int = 0  # all that comes before the sums
    rows: int = 0  # of the piece, dropped ones included
    lines: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    notes: dict[str, int] = field(default_factory=dict)
    fields: list[str] = field(default_factory=list)  # of rows that lacked the wanted one
    file_rows: list[int] = field(default_factory=list)  # of a bundle; see `FromFiles`

    @property
    def masks_at(self) -> int:
        return self.tokens * np.dtype(self.dtype).itemsize

    @property
    def index_at(self) -> int:
        return self.masks_at + self.tokens * self.is_chat

    @property
    def rejects_at(self) -> int:
        return self.index_at + self.documents * ENTRY.itemsize


class ShardLink(Protocol):
    """How a manifest or an index names a shard, and the very bytes that it was made from."""

    fingerprint: str
    size: int
    documents: int
    tokens: int
    checksum: str | None  # the trailer's; format 1 recorded only the counts


class ShardWriter:
    """Holds no more than a batch in memory, however large the shard."""

    def __init__(self, footer: Footer, file: IO[bytes], masks: IO[bytes], index: IO[bytes]) -> None:
        self.footer = footer
        self.rejects: list[dict[str, Any]] = []
        self.size = 0  # of the finished file
        self.checksum = ""
        self._file, self._masks, self._index = file, masks, index
        self._sums: list[int] = []
        self._block = xxhash.xxh3_64()

    def append(self, entries: NDArray[Any], ids: NDArray[Any], mask: NDArray[Any] | None) -> None:
        footer = self.footer
        footer.documents += len(entries)
        footer.tokens += len(ids)
        footer.trained += int(entries["trained"].sum())
        footer.max_id = max(footer.max_id, int(ids.max(initial=0)))
        self.write(np.ascontiguousarray(ids, dtype=footer.dtype).view(np.uint8).data)
        self._index.write(entries.tobytes())
        if mask is not None:
            self._masks.write(mask.tobytes())

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        rest = memoryview(data)
        while rest:
            part = rest[: BLOCK_BYTES - self.footer.body_bytes % BLOCK_BYTES]
            self._block.update(part)
            self.footer.body_bytes += len(part)
            rest = rest[len(part) :]
            if self.footer.body_bytes % BLOCK_BYTES == 0:
                self._sums.append(self._block.intdigest())
                self._block.reset()

    def finish(self) -> None:
        for section in (self._masks, self._index):
            section.seek(0)
            shutil.copyfileobj(section, self)
        self.write(orjson.dumps(self.rejects))
        if self.footer.body_bytes % BLOCK_BYTES:
            self._sums.append(self._block.intdigest())
        said = {name: v for name, v in vars(self.footer).items() if v or name != "file_rows"}
        footer = orjson.dumps(said, option=orjson.OPT_SORT_KEYS)
        tail = np.array(self._sums, dtype="<u8").tobytes() + footer
        self._file.write(tail + _TRAILER.pack(len(footer), xxhash.xxh3_64_intdigest(tail), MAGIC))
        self.checksum = xxhash.xxh3_64_hexdigest(tail)
        self.size = self._file.tell()


@contextmanager
def writing_shard(store: Store, footer: Footer) -> Iterator[ShardWriter]:
    """Yield a shard's writer. The shard appears, whole, only if the block ends without an error."""
    with (
        store.writing(shard_name(footer.fingerprint)) as partial,
        partial.open("wb") as file,
        tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as masks,
        tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as index,
    ):
        writer = ShardWriter(footer, file, masks, index)
        yield writer
        writer.finish()
        if store.is_local and writer.size >= _CHUNK_BYTES:
            write_behind(file)  # while tokenizing leaves the disk idle, and not during the export


class Shard:
    """A reader that checks every byte that it returns."""

    def __init__(self, store: Store, fingerprint: str, copy: Path | None = None) -> None:
        """Reads `copy`, a local copy of the shard, in place of the store's file if it is given."""
        self.name = shard_name(fingerprint)
        self._location = store.location(self.name)
        self._store = Store(str(copy.parent)) if copy else store
        self._file = copy.name if copy else self.name
        try:
            tail = self._raw(-(16 << 10))
            footer_bytes, checksum, magic = _TRAILER.unpack(tail[-_TRAILER.size :])
            end = footer_bytes + _TRAILER.size
            tail = self._raw(-end) if magic == MAGIC and end > len(tail) else tail
            self.footer = Footer(**orjson.loads(tail[-end : -_TRAILER.size]))
            sums_bytes = 8 * -(-self.footer.body_bytes // BLOCK_BYTES)
            end += sums_bytes
            tail = (self._raw(-end) if end > len(tail) else tail)[-end : -_TRAILER.size]
        except (struct.error, ValueError, TypeError, OverflowError):
            raise self._damaged() from None
        is_sound = magic == MAGIC and xxhash.xxh3_64_intdigest(tail) == checksum
        if not is_sound or self.footer.fingerprint != fingerprint:
            raise self._damaged()
        self._sums = np.frombuffer(tail[:sums_bytes], dtype="<u8")
        self.size = self.footer.body_bytes + end
        self.checksum = xxhash.xxh3_64_hexdigest(tail)

    @classmethod
    def open(cls, store: Store, link: ShardLink, copy: Path | None = None) -> Self:
        """Open a shard. Refuse a sound one too, if it is not the one that `link` was made from."""
        try:
            shard = cls(store, link.fingerprint, copy)
        except DamagedError as error:
            note_missed(store, error.name)
            raise
        counts = (shard.footer.documents, shard.footer.tokens)
        if counts != (link.documents, link.tokens) or link.checksum not in (None, shard.checksum):
            raise DamagedError(
                f"The shard {shard._location} was made again, with other bytes than this build "
                "was made from. Run `tokassets build`.",
                shard.name,
            )
        return shard

    def _damaged(self, state: str = "damaged") -> DamagedError:
        return DamagedError(
            f"The shard {self._location} is {state}. Delete it if it is there, and run "
            "`tokassets build` to make it again.",
            self.name,
        )

    def _raw(self, start: int, stop: int | None = None) -> bytes:
        try:
            return self._store.read(self._file, start, stop)
        except FileNotFoundError:
            raise self._damaged("missing") from None

    def read(self, start: int, stop: int) -> memoryview:
        """Return a range of the body's bytes."""
        first = start // BLOCK_BYTES
        begin = first * BLOCK_BYTES
        end = min(-(-stop // BLOCK_BYTES) * BLOCK_BYTES, self.footer.body_bytes)
        data = memoryview(self._raw(begin, end))
        for block, at in enumerate(range(0, end - begin, BLOCK_BYTES), first):
            if xxhash.xxh3_64_intdigest(data[at : at + BLOCK_BYTES]) != self._sums[block]:
                raise self._damaged()
        return data[start - begin : stop - begin]

    def verify(self) -> None:
        size = self.footer.body_bytes
        step = _CHUNK_BYTES if self._store.is_local else 32 * _CHUNK_BYTES
        for start in range(0, size, step):
            self.read(start, min(start + step, size))

    def ids(self, start: int, stop: int) -> NDArray[Any]:
        width = np.dtype(self.footer.dtype).itemsize
        return np.frombuffer(self.read(start * width, stop * width), dtype=self.footer.dtype)

    def index(self, start: int = 0, stop: int | None = None) -> NDArray[np.void]:
        at, stop = self.footer.index_at, self.footer.documents if stop is None else stop
        data = self.read(at + start * ENTRY.itemsize, at + stop * ENTRY.itemsize)
        return np.frombuffer(data, dtype=ENTRY)

    def entry_of(self, row: int) -> np.void:
        """Return the index's entry for the document that a row of the piece gave."""
        count = self.footer.documents
        # Rows that gave no document have no entry, so the row's is no later than its number.
        nearest = (max(0, row - self.footer.rows + count), min(row, count - 1))
        at = bisect_left(range(count), row, *nearest, key=lambda n: self.index(n, n + 1)["row"][0])
        entry: np.void = self.index(at, at + 1)[0]
        return entry

    def extent_of(self, row: int) -> tuple[int, int]:
        """Return where the document of a row of the piece starts, and its length."""
        offset = 0
        for start in range(0, self.footer.documents, _ENTRIES_AT_ONCE):
            index = self.index(start, min(start + _ENTRIES_AT_ONCE, self.footer.documents))
            at = int(index["row"].searchsorted(row))
            offset += int(index["length"][:at].sum())
            if at < len(index):
                return offset, int(index["length"][at])
        raise self._damaged()

    def rejects(self) -> list[dict[str, Any]]:
        return list(orjson.loads(self.read(self.footer.rejects_at, self.footer.body_bytes)))

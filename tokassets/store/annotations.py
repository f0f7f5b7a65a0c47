"""An annotation: values for the documents of one shard, kept in a file beside it.

The file is blocks of rows, each an Arrow IPC stream of one table, and then:

footer   JSON: the fingerprint, and each block's start, stop, XXH3, rows and first `row`
trailer  the footer's length and its XXH3 (uint64), and MAGIC

Every table has the column `row`, the row of the piece that a value belongs to, in ascending order.
"""

import io
import struct
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import IO, Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np
import orjson
import xxhash
from numpy.typing import NDArray

from tokassets.base.arrow import to_numpy
from tokassets.base.errors import DamagedError, DataError
from tokassets.store.files import Store
from tokassets.store.manifest import damaged_file, fingerprint

ANNOTATIONS = "annotations"  # the folder of the store
MAGIC = b"TOKANNO1"
_TRAILER = struct.Struct("<QQ8s")
_TAIL_BYTES = 4 << 10  # usually hold the footer

ArrowTable = Any
Subject = TypeVar("Subject")  # what an annotation is computed from


class Annotation(ABC, Generic[Subject]):
    """A name, a version, and a way to compute values. A subclass is a frozen dataclass."""

    name: ClassVar[str]
    version: ClassVar[int] = 1  # raise it when the same subject could give other values

    @property
    def label(self) -> str:
        """The annotation's name among those of one shard."""
        return f"({self.name})"

    @abstractmethod
    def identity(self, subject: Subject) -> Any:
        """Return all that decides its values, as JSON. No other annotation is part of that."""

    @abstractmethod
    def compute(self, subject: Subject) -> Iterable[ArrowTable]:
        """Yield the values as tables that each fit in memory."""

    @classmethod
    def compute_together(
        cls, annotations: Sequence[Self], subject: Subject
    ) -> Iterator[tuple[int, ArrowTable]]:
        """Yield the tables of several, each with its annotation's place.

        A subclass may read the subject once for all, if each gets just what `compute` gives it.
        """
        for place, annotation in enumerate(annotations):
            for table in annotation.compute(subject):
                yield place, table

    def fingerprint(self, subject: Subject) -> str:
        decides = {"name": self.name, "version": self.version, "of": self.identity(subject)}
        return fingerprint("annotation", **decides)


def annotation_name(fingerprint: str) -> str:
    return f"{ANNOTATIONS}/{fingerprint[:2]}/{fingerprint}.arrows"


@dataclass(frozen=True)
class AnnotationLink:
    """How a manifest names the file of an annotation."""

    fingerprint: str
    size: int
    rows: int


class _StoredBlock(NamedTuple):
    start: int
    stop: int
    checksum: int
    rows: int
    first_row: int


class _AnnotationWriter:
    def __init__(self, file: IO[bytes], fingerprint: str) -> None:
        self._file = file
        self._fingerprint = fingerprint
        self._blocks: list[_StoredBlock] = []

    def add(self, table: ArrowTable) -> None:
        import pyarrow as pa

        if not table.num_rows:
            return
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as stream:
            stream.write_table(table.combine_chunks())
        content, start = sink.getvalue(), self._file.tell()
        self._file.write(content)
        checksum, first_row = xxhash.xxh3_64_intdigest(content), table["row"][0].as_py()
        self._blocks.append(
            _StoredBlock(start, self._file.tell(), checksum, table.num_rows, first_row)
        )

    def finish(self) -> AnnotationLink:
        blocks = [tuple(block) for block in self._blocks]
        footer = orjson.dumps({"fingerprint": self._fingerprint, "blocks": blocks})
        self._file.write(
            footer + _TRAILER.pack(len(footer), xxhash.xxh3_64_intdigest(footer), MAGIC)
        )
        rows = sum(block.rows for block in self._blocks)
        return AnnotationLink(self._fingerprint, self._file.tell(), rows)


class AnnotationFile:
    """A reader that checks every byte that it returns."""

    def __init__(self, store: Store, fingerprint: str) -> None:
        self._store = store
        self._name = annotation_name(fingerprint)
        try:
            tail = self._read(-_TAIL_BYTES)
            length, checksum, magic = _TRAILER.unpack(tail[-_TRAILER.size :])
            end = length + _TRAILER.size
            if magic == MAGIC and end > len(tail):
                tail = self._read(-end)
        except (struct.error, OverflowError):
            raise damaged_file(store, self._name) from None
        footer = tail[-end : -_TRAILER.size]
        is_sound = magic == MAGIC and xxhash.xxh3_64_intdigest(footer) == checksum
        if not is_sound or (content := orjson.loads(footer))["fingerprint"] != fingerprint:
            raise damaged_file(store, self._name)
        self._blocks = [_StoredBlock(*block) for block in content["blocks"]]
        size = end + max((block.stop for block in self._blocks), default=0)
        self.link = AnnotationLink(fingerprint, size, sum(block.rows for block in self._blocks))

    def _read(self, start: int, stop: int | None = None) -> bytes:
        try:
            return self._store.read(self._name, start, stop)
        except FileNotFoundError:
            raise damaged_file(self._store, self._name) from None

    def _content(self, block: _StoredBlock) -> bytes:
        if (
            xxhash.xxh3_64_intdigest(content := self._read(block.start, block.stop))
            != block.checksum
        ):
            raise damaged_file(self._store, self._name)
        return content

    def _table(self, block: _StoredBlock) -> ArrowTable:
        import pyarrow as pa

        return pa.ipc.open_stream(self._content(block)).read_all()

    def verify(self) -> None:
        for block in self._blocks:
            self._content(block)

    def tables(self) -> Iterator[ArrowTable]:
        return map(self._table, self._blocks)

    def tables_for(self, rows: NDArray[np.int64]) -> Iterator[tuple[ArrowTable, NDArray[np.int64]]]:
        """Yield the tables that would hold some ascending rows, each with its share of those."""
        edges = [
            *rows.searchsorted([block.first_row for block in self._blocks]).tolist(),
            len(rows),
        ]
        for block, (start, stop) in zip(self._blocks, pairwise(edges), strict=True):
            if start < stop:
                yield self._table(block), rows[start:stop]


def ensure_annotations(
    store: Store,
    subject: Subject,
    annotations: Sequence[Annotation[Subject]],
    damaged: Collection[str] = (),
) -> tuple[dict[str, AnnotationLink], bool]:
    """Compute those that the store lacks. Return all their links, and whether any is new."""
    links: dict[str, AnnotationLink] = {}  # by fingerprint, which two labels may share
    names = [annotation.fingerprint(subject) for annotation in annotations]
    missing: dict[type[Any], dict[str, Annotation[Subject]]] = defaultdict(dict)
    for name, annotation in zip(names, annotations, strict=True):
        if annotation_name(name) not in damaged:
            with suppress(DamagedError):
                links[name] = AnnotationFile(store, name).link
                continue
        missing[type(annotation)][name] = annotation
    for kind, by_name in missing.items():
        with ExitStack() as stack:
            writers = []
            for name in by_name:
                path = stack.enter_context(store.writing(annotation_name(name)))
                writers.append(_AnnotationWriter(stack.enter_context(path.open("wb")), name))
            for place, table in kind.compute_together([*by_name.values()], subject):
                writers[place].add(table)
            links |= {name: writer.finish() for name, writer in zip(by_name, writers, strict=True)}
    labels = [annotation.label for annotation in annotations]
    return {label: links[name] for label, name in zip(labels, names, strict=True)}, bool(missing)


def read_or_compute(
    store: Store, subject: Subject, annotation: Annotation[Subject]
) -> list[ArrowTable]:
    """Return the tables of an annotation that no stage ensures. A read-only store keeps none."""
    name = annotation.fingerprint(subject)
    with suppress(DamagedError, PermissionError):
        return [*AnnotationFile(store, name).tables()]
    tables = [*annotation.compute(subject)]
    writer = _AnnotationWriter(content := io.BytesIO(), name)
    for table in tables:
        writer.add(table)
    writer.finish()
    store.remember(annotation_name(name), content.getvalue())
    return tables


def values_at(
    store: Store, link: AnnotationLink, rows: NDArray[np.int64], *columns: str
) -> list[NDArray[Any]]:
    """Return an annotation's numeric columns at some ascending rows. Each must have a value."""
    parts: list[list[NDArray[Any]]] = [[] for _ in columns]
    for table, wanted in AnnotationFile(store, link.fingerprint).tables_for(rows):
        present = to_numpy(table["row"])
        places = np.minimum(present.searchsorted(wanted), len(present) - 1)
        places = places[present[places] == wanted]
        for values, column in zip(parts, columns, strict=True):
            values.append(to_numpy(table[column])[places])
    if sum(map(len, parts[0])) != len(rows):
        name = store.location(annotation_name(link.fingerprint))
        raise DataError(f"The annotation {name} has no value for some documents of its shard.")
    return [np.concatenate(values) for values in parts]

"""The folder of a `rows` export, whose data comes from the sources and not from the shards.

The rows go through the relay, so each piece is read once. A parcel's first section is pickled rows,
and its second is their sizes. The rows are surveyed on the way, which gives all files one schema.

No worker holds more than the row numbers of its task and a window of rows.
"""

import hashlib
import pickle
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any

import numpy as np
import orjson

from tokassets.base.arrays import Integers, Records, starts_of
from tokassets.base.errors import DataError
from tokassets.compute.disk_arrays import Spill
from tokassets.compute.pool import Pool, grouped
from tokassets.exports.folder import ExportFolder, ExportJob, receipt_for, rows_of
from tokassets.exports.format import ExportManifest, Part, PartWindows, Receipt
from tokassets.exports.formats.rows import SUMMARY, croissant_split
from tokassets.reading.relay import Answers, Delivery, Requests, relay
from tokassets.shards.originals import ListedSources, OriginalPiece, originals_of, require_whole
from tokassets.store.files import Store
from tokassets.store.manifest import Amount, record_of
from tokassets.store.scratch import scratch_folder

_GROUP_BYTES = (16 << 20, 256 << 20)  # of the pieces that one task reads: the least and the most
_WINDOW_BYTES = 8 << 20
_WINDOW_ROWS = 1 << 14
_NOTES = b"tokassets.warnings"  # in the schema of every file
PieceGroup = list[tuple[int, OriginalPiece]]  # each with its place among all pieces


@dataclass(frozen=True)
class RowsJob:
    job: ExportJob
    piece_of: Integers  # by a shard's place
    firsts: Integers  # the place of each group's first piece

    def groups_of(self, documents: Records) -> Integers:
        pieces: Integers = self.piece_of[documents["shard"]]
        return np.searchsorted(self.firsts, pieces, side="right") - 1


def _request(rows_job: RowsJob, part: Part) -> Requests:
    origin = rows_job.job.origin
    documents = rows_of(origin, part).spans
    require_whole(origin.stream(part.split), documents)
    return [(documents, rows_job.groups_of(documents))]


def _answer(
    rows_job: RowsJob,
    missing: list[int],
    pieces: PieceGroup,
    requests: Spill,
    edges: Integers,
    answers: Answers,
) -> Any:
    """Send their rows to the `missing` parts. Return the survey of all parts' rows in the group."""
    from tokassets.exports.shapes import Survey, as_meant  # an export of tokens may need no Arrow

    fields = rows_job.job.format.export.options.get("fields")
    wanted, survey = requests.read(slice(None)), Survey()
    places = np.zeros((len(wanted), 2), np.int64)  # of each wanted row in `spool`, and its size
    by_piece = np.argsort(rows_job.piece_of[wanted["shard"]], kind="stable")
    ascending = rows_job.piece_of[wanted["shard"][by_piece]]
    with tempfile.TemporaryFile(prefix="tokassets-") as spool:
        for piece, original in pieces:
            in_piece = by_piece[slice(*np.searchsorted(ascending, [piece, piece + 1]))]
            rows, which = np.unique(wanted["row"][in_piece], return_inverse=True)
            reader, spooled = original.reader(fields), []
            for _, row in original.rows(reader, set(rows.tolist())):
                row = as_meant({key: row[key] for key in fields or row if key in row}, original)
                survey.see(row)
                spooled.append((spool.tell(), spool.write(pickle.dumps(row))))
            _require_distinct(original, reader.parser.cursor.columns, fields)
            places[in_piece] = np.array(spooled, np.int64).reshape(-1, 2)[which]
            survey.surrogates += reader.notes["surrogates_replaced"]
        for part in missing:
            if len(of_part := places[edges[part] : edges[part + 1]]):
                answers.send(part, _slices(spool, of_part), [of_part[:, 1].tobytes()])
    return survey


def _require_distinct(
    original: OriginalPiece, columns: list[str], fields: list[str] | None
) -> None:
    for name, count in Counter(columns).items():
        if count > 1 and name in (fields or [name]):
            raise DataError(
                f"{original.corpus.name}/{original.piece.path} has {count} columns named {name!r}, "
                "and a row keeps only one. Rename them, or leave them out with `fields:`."
            )


def _slices(file: IO[bytes], places: Integers) -> Iterator[bytes]:
    for start, size in places:
        file.seek(start)
        yield file.read(size)


def _receive(delivery: Delivery, spool: IO[bytes]) -> Integers:
    """Copy the rows to `spool`, and return the place and size of each there."""
    spool.seek(sum(delivery.copy_to(spool).values()))
    sizes = np.frombuffer(spool.read(), np.int64)
    return np.stack([starts_of(sizes)[:-1], sizes], axis=1)


def _write(rows_job: RowsJob, schema: Any, task: tuple[Part, Delivery]) -> Receipt:
    from tokassets.exports.shapes import table_of

    (part, delivery), job = task, rows_job.job
    documents, written = rows_of(job.origin, part).spans, Amount()

    def tables(spool: IO[bytes], places: Integers) -> Iterator[Any]:
        nonlocal written
        rows: list[dict[str, Any]] = []
        size = 0
        for count, data in enumerate(_slices(spool, places), 1):
            rows.append(pickle.loads(data))
            # Not the length of `data`, which depends on the objects that a row happens to share.
            size += len(repr(rows[-1]))
            if size >= _WINDOW_BYTES or len(rows) == _WINDOW_ROWS or count == len(places):
                table = table_of(rows, schema)
                tokens = documents["length"][written.rows : written.rows + table.num_rows].sum()
                written += Amount(table.num_rows, int(tokens))
                yield table
                rows, size = [], 0

    [name] = part.files
    with (
        tempfile.TemporaryFile(prefix="tokassets-") as spool,
        job.root.writing(f"{job.folder}/{name}", durable=True) as path,
    ):
        places = np.empty((len(documents), 2), np.int64)
        order = np.argsort(rows_job.groups_of(documents), kind="stable")
        places[order] = _receive(delivery, spool)
        job.format.write(PartWindows(part, tables(spool, places)), [path])
        record = record_of(path)
    return receipt_for(job, part, [record], 0, written)


def schema_of(root: Store, folder: str, part: Part) -> Any:
    """Return an export's schema, from the footer of one written file. All have the same."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    name = f"{folder}/{part.files[0]}"
    size = int.from_bytes(root.read(name, -8)[:4], "little")
    try:
        return pq.read_schema(pa.BufferReader(b"PAR1" + root.read(name, -8 - size)))
    except (pa.ArrowException, OSError):
        raise DataError(f"{root.location(name)} is damaged. Delete it and build again.") from None


def column_types(root: Store, folder: str, manifest: ExportManifest) -> dict[str, str]:
    schemas = (schema_of(root, folder, part) for part in manifest.details.parts[:1])
    return {column.name: str(column.type) for schema in schemas for column in schema}


class RawFolder(ExportFolder):
    def __init__(self, sources: ListedSources, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._sources = sources

    def _schema(self, manifest: ExportManifest) -> Any:
        return schema_of(self._job.root, self._job.folder, manifest.details.parts[0])

    def _work(
        self, pool: Pool, parts: list[Part], missing: list[Part], stack: ExitStack
    ) -> tuple[Callable[[Any], Receipt], list[Any]]:
        """Return the task that writes a part, and its arguments.

        Every part's rows are surveyed, so that the schema is the same whichever are missing.
        """
        from tokassets.exports.shapes import Survey

        job = self._job
        originals, piece_of = originals_of(job.origin.stream().table, self._sources)
        pieces, sizes = list(enumerate(originals)), [original.piece.size for original in originals]
        groups = grouped(
            pieces, sizes, int(np.clip(sum(sizes) // (2 * pool.workers), *_GROUP_BYTES))
        )
        rows_job = RowsJob(job, piece_of, np.array([group[0][0] for group in groups]))
        numbers = {part: number for number, part in enumerate(parts)}
        deliveries, surveys = relay(
            pool,
            self._store,
            stack.enter_context(scratch_folder(self._store)),
            outputs=parts,
            request=partial(_request, rows_job),
            groups=groups,
            answer=partial(_answer, rows_job, [numbers[part] for part in missing]),
            hasher=hashlib.sha256,  # so that only what a worker of this build wrote is unpickled
        )
        survey = Survey()
        for of_group in surveys:
            survey.merge(of_group)
        schema, notes = survey.schema(job.format.export.options.get("fields"))
        schema = schema.with_metadata({_NOTES: orjson.dumps(notes)})
        tasks = [(part, deliveries[numbers[part]]) for part in missing]
        return partial(_write, rows_job, schema), tasks

    def _manifest(self, receipts: dict[Part, Receipt], is_complete: bool) -> ExportManifest:
        manifest = super()._manifest(receipts, is_complete)
        manifest.details = replace(
            manifest.details, columns=self._schema(manifest).names if receipts else []
        )
        if receipts:
            manifest.findings.notes += orjson.loads(self._schema(manifest).metadata[_NOTES])
        return manifest

    def _croissant(self, manifest: ExportManifest) -> dict[str, Any]:
        document = super()._croissant(manifest)
        document["description"], schema = SUMMARY, self._schema(manifest)
        for label in dict.fromkeys(part.label for part in manifest.details.parts):
            files, records = croissant_split(label, schema)
            document["distribution"].append(files)
            document["recordSet"][-1:-1] = [records] if records["field"] else []
        return document

"""An export's folder: its data files, made by partition, and the provenance beside them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from tokassets.base.markdown import as_markdown
from tokassets.compute.pool import Pool, Progress
from tokassets.exports import croissant
from tokassets.exports import format as formats
from tokassets.exports.card import CARD, card_of
from tokassets.exports.cuts import cut, kept_stream
from tokassets.exports.format import Part, PartWindows
from tokassets.exports.inputs import INPUTS, InputList
from tokassets.exports.relayed_tokens import RelayedTokens, received, relay_tokens
from tokassets.exports.resolved import ResolvedExport
from tokassets.exports.span_columns import SPAN_COLUMNS
from tokassets.reading.gather import Bodies, FileBodies, LocalFile
from tokassets.reading.spans import Rows, windows
from tokassets.reading.stream import (
    GATHER_SPANS,
    Columns,
    IndexAddress,
    IndexManifest,
    ShardTable,
    ids_in,
)
from tokassets.recipe.outcome import Made, Tasks
from tokassets.shards.damage import damaged_shards
from tokassets.store import manifest as manifests
from tokassets.store.files import Store, as_json
from tokassets.store.manifest import Amount, FileRecord, Ledger, Manifest
from tokassets.store.scratch import scratch_folder
from tokassets.store.shard_file import Shard, shard_name
from tokassets.tokenizers.frozen import PRETRAINED, TokenizerManifest

# Among many documents, the spans of one gather lie far apart, and reading them costs more. So a
# gather grows with the documents, up to the point from which the relay is cheaper.
_DOCUMENTS_A_GATHER = 1 << 26
MOST_DOCUMENTS_IN_PLACE = 2 * _DOCUMENTS_A_GATHER
_MOST_THREADS = 4  # that gather for one file; more would wait for the one that writes


@dataclass(frozen=True)
class ExportJob:
    origin: IndexAddress
    format: formats.ExportFormat
    columns: list[str]
    root: Store  # where the export goes
    folder: str  # below `root`
    fingerprint: str


def rows_of(origin: IndexAddress, part: Part) -> Rows:
    return kept_stream(origin, part.split, part.epoch).rows(part.start, part.stop)


def _chunks_of(origin: IndexAddress, part: Part) -> Iterator[Rows]:
    return kept_stream(origin, part.split, part.epoch).in_chunks(part.start, part.stop)


def _in_place(table: ShardTable, place: int) -> LocalFile:
    """Return a shard of a local store as a file. The stage has checked it."""
    entry = table.shards[place]
    masks_at = Shard.open(table.store, entry).footer.masks_at if table.framing.has_masks else 0
    return LocalFile(table.store.location(shard_name(entry.fingerprint)), masks_at)


def _documents_in(table: ShardTable) -> int:
    return sum(entry.documents for entry in table.used.values())


def fetch_parts(
    origin: IndexAddress, pool: Pool, parts: list[Part], stack: ExitStack
) -> Sequence[RelayedTokens | None]:
    """Check every shard that is used. Relay its tokens, unless they are better read in place."""
    store, table = origin.store, origin.stream().table
    if not store.is_local or _documents_in(table) > MOST_DOCUMENTS_IN_PLACE:
        scratch = stack.enter_context(scratch_folder(store))
        return relay_tokens(pool, table, scratch, parts, partial(_chunks_of, origin))
    if damaged := damaged_shards(store, pool, table.used.values()):
        raise damaged[0]
    return [None] * len(parts)


def write_part(
    job: ExportJob, task: tuple[Part, RelayedTokens | None], threads: int = 1
) -> formats.Receipt:
    part, relayed = task
    stream = kept_stream(job.origin, part.split, part.epoch)
    written, max_id = Amount(), 0
    scattered = 0 if relayed else _documents_in(stream.table)
    spans = GATHER_SPANS * (1 + scattered // _DOCUMENTS_A_GATHER)

    def gathered(rows: Iterable[Rows], bodies: Bodies) -> Iterator[Columns]:
        nonlocal written, max_id
        rows = windows(rows, job.format.window_tokens)
        for window, columns in stream.with_columns(rows, bodies, job.columns, threads, spans):
            columns |= {n: of(window) for n, of in SPAN_COLUMNS.items() if n in job.columns}
            ids = ids_in(columns)
            written += Amount(len(ids.bounds) - 1, len(ids.values))
            max_id = max(max_id, int(ids.values.max()))
            yield columns

    with ExitStack() as stack:
        rows = _chunks_of(job.origin, part)
        rows, bodies = (
            stack.enter_context(received(relayed, rows))
            if relayed
            else (rows, FileBodies(partial(_in_place, stream.table)))
        )
        names = [f"{job.folder}/{name}" for name in part.files]
        paths = [stack.enter_context(job.root.writing(name, durable=True)) for name in names]
        records = job.format.write(PartWindows(part, gathered(rows, bodies)), paths)
        records = records or [*map(manifests.record_of, paths)]
    return receipt_for(job, part, records, max_id, written)


def receipt_for(
    job: ExportJob, part: Part, records: list[FileRecord], max_id: int, written: Amount
) -> formats.Receipt:
    """Record in the store that a part is finished."""
    receipt = formats.Receipt(dict(zip(part.files, records, strict=True)), max_id, part, written)
    job.origin.store.write_json(f"receipts/{job.fingerprint}/{part.stem}.json", receipt)
    return receipt


@dataclass(kw_only=True)
class ElsewhereManifest(Manifest):
    """Stands in the store for an export at a `to`, so that `gc` keeps what traces it."""

    KIND = "elsewhere"
    IS_PRODUCT = True


@dataclass(frozen=True)
class ExportInputs:
    store: Store
    origin: IndexManifest
    tokenizer: TokenizerManifest
    settings: ResolvedExport
    croissants: dict[str, Any]  # by source
    listed: InputList

    @property
    def format(self) -> formats.ExportFormat:
        return formats.FORMATS[self.settings.format](self.settings)

    @property
    def data_fingerprint(self) -> str:
        return self.settings.data_fingerprint(self.origin.folder)

    @cached_property
    def copies(self) -> dict[str, bytes]:
        """The files that the export takes from its sources and tokenizer, and their list."""
        files = {croissant.source_croissant_name(s): as_json(c) for s, c in self.croissants.items()}
        for name in self.format.tokenizer_files():
            frozen, relative = self.tokenizer, f"{PRETRAINED}/{name}"
            content = manifests.read_listed(
                self.store, frozen.folder, relative, frozen.files[relative]
            )
            files[f"{formats.TOKENIZER_FOLDER}/{name}"] = content
        return files | {INPUTS: as_json(self.listed)}

    def has_data(self, manifest: formats.ExportManifest) -> bool:
        return manifest.settings.data_fingerprint(manifest.origin) == self.data_fingerprint

    def has_provenance(self, manifest: formats.ExportManifest) -> bool:
        return manifest.settings.plain() == self.settings.plain() and all(
            manifest.files.get(name) == manifests.record_of(content)
            for name, content in self.copies.items()
        )

    def streams(self) -> list[tuple[str, int]]:
        """Return the split and the epoch of each stream."""
        return [
            (split, epoch)
            for split in self.origin.split_sizes()
            for epoch in range(self.settings.epochs if split == "train" else 1)
        ]


class ExportFolder:
    """The folder of an export that is being written.

    `folder` is below `root`. `earlier` is its manifest, which has the same data.
    """

    def __init__(
        self, inputs: ExportInputs, root: Store, folder: str, earlier: formats.ExportManifest | None
    ) -> None:
        self.inputs = inputs
        self._store = inputs.store
        self._earlier = earlier
        origin = inputs.origin.address(inputs.store)
        columns = inputs.format.columns(origin.stream())
        name = folder.rpartition("/")[2]
        self._job = ExportJob(origin, inputs.format, columns, root, folder, name)

    @property
    def fingerprint(self) -> str:
        return self._job.fingerprint

    def tasks(self, pool: Pool, partitions: Sequence[int]) -> Tasks[formats.ExportManifest]:
        with ExitStack() as stack:
            parts = list(self._earlier.details.parts) if self._earlier else None
            if parts is None or len(self._finished(parts)) < len(parts):
                inputs = self.inputs
                origin = inputs.origin.laid_out(self._store, pool, inputs.streams(), stack)
                self._job = replace(self._job, origin=origin)
            return self._tasks(pool, parts or self._parts(pool), partitions, stack)

    def _tasks(
        self, pool: Pool, parts: list[Part], partitions: Sequence[int], stack: ExitStack
    ) -> Tasks[formats.ExportManifest]:
        job, earlier = self._job, self._earlier
        done = self._finished(parts)
        missing = [p for p in parts if p.partition in partitions and p not in done]

        def finish(new: list[formats.Receipt]) -> Made[formats.ExportManifest]:
            known = done | dict(zip(missing, new, strict=True))
            if len(known) < len(parts):  # another run may have written the others meanwhile
                known = self._finished(parts) | known
            receipts = {part: known[part] for part in parts if part in known}
            is_complete = len(receipts) == len(parts)
            manifest = self._manifest(receipts, is_complete)
            if is_complete:
                self._describe(manifest)
            return Made(manifest, {part.stem for part in missing}, is_complete)

        if not missing:
            return Tasks(finish)
        if earlier:  # or it would pass for whole again, before its new files are checked
            for part, receipt in done.items():
                self._store.write_json(f"receipts/{job.fingerprint}/{part.stem}.json", receipt)
            job.root.remove(f"{job.folder}/{manifests.MANIFEST}")
        write, tasks = self._work(pool, parts, missing, stack)
        weights = [part.tokens for part in missing]
        progress = Progress(f"Writing {self.inputs.settings.name}", "tokens", sum(weights))
        return Tasks(finish, write, tasks, weights, progress, stack.pop_all())

    def _work(
        self, pool: Pool, parts: list[Part], missing: list[Part], stack: ExitStack
    ) -> tuple[Callable[[Any], formats.Receipt], list[Any]]:
        """Return what writes a part in a worker, and its argument for each of the `missing`
        ones.
        """
        fetched = fetch_parts(self._job.origin, pool, missing, stack)
        idle = pool.workers // len(missing) if pool.is_local else 1  # cores, for each file
        write = partial(write_part, self._job, threads=max(1, min(idle, _MOST_THREADS)))
        return write, list(zip(missing, fetched, strict=True))

    def _parts(self, pool: Pool) -> list[Part]:
        parts = []
        for split, epoch in self.inputs.streams():
            count = self.inputs.settings.partitions if split == "train" else 1
            parts += cut(self._job.origin, split, epoch, count, self._job.format.file_tokens, pool)
        return [replace(part, files=tuple(self._job.format.file_names(part))) for part in parts]

    def _finished(self, parts: list[Part]) -> dict[Part, formats.Receipt]:
        """Return the parts that were written, and whose files are still there at their size."""
        sizes = self._job.root.sizes(self._job.folder)
        stored = formats.receipts_of(self._store, self._job.fingerprint)
        receipts = {receipt.part: receipt for receipt in stored if receipt.part}
        receipts |= self._earlier.receipts() if self._earlier else {}
        return {
            part: receipt
            for part in parts
            if (receipt := receipts.get(part))
            and tuple(receipt.records) == part.files
            and all(sizes.get(name) == record.bytes for name, record in receipt.records.items())
        }

    def _manifest(
        self, receipts: dict[Part, formats.Receipt], is_complete: bool
    ) -> formats.ExportManifest:
        inputs = self.inputs
        sizes = inputs.origin.split_sizes()
        due = [sizes[split] for split, _ in inputs.streams()]
        ledger = Ledger(
            read=sum(due if is_complete else [part.amount for part in receipts], Amount()),
            written=sum((receipt.written for receipt in receipts.values()), Amount()),
        )
        max_id = max((receipt.max_id for receipt in receipts.values()), default=0)
        given = [name for name in self._job.columns if name not in SPAN_COLUMNS]
        columns = [*inputs.format.own_columns] or given
        return formats.ExportManifest(
            kind=f"{formats.ExportManifest.KIND}/{inputs.settings.format}",
            fingerprint=self._job.fingerprint,
            versions=manifests.versions_of("tokenizers", "transformers", "numpy", "pyarrow"),
            settings=inputs.settings,
            needs=[inputs.origin.folder],
            files={name: record for r in receipts.values() for name, record in r.records.items()},
            ledger=ledger,
            details=formats.ExportDetails(columns, max_id, list(receipts)),
        )

    def _describe(self, manifest: formats.ExportManifest) -> None:
        """Write the provenance, in place of any earlier one."""
        root, folder = self._job.root, self._job.folder
        card = {CARD: card_of(manifest, as_markdown(manifest.settings.summary))}
        for name, content in (
            self.inputs.copies | card | manifest.format.sidecars(manifest)
        ).items():
            manifest.put(root, name, content, folder)
        manifest.put(root, croissant.CROISSANT, as_json(self._croissant(manifest)), folder)
        outdated = self._earlier.files.keys() - manifest.files.keys() if self._earlier else ()
        root.remove(*(f"{folder}/{name}" for name in outdated))
        self.locate(manifest)

    def _croissant(self, manifest: formats.ExportManifest) -> dict[str, Any]:
        return croissant.describe(manifest)

    def locate(self, manifest: formats.ExportManifest) -> None:
        """Write the files that hold the export's location, if they are missing or wrong."""
        root, folder = self._job.root, self._job.folder
        for name, content in manifest.format.located(root, folder, manifest).items():
            if not root.exists(f"{folder}/{name}") or root.read(f"{folder}/{name}") != content:
                root.write(f"{folder}/{name}", content, durable=True)
        stand_in = ElsewhereManifest(fingerprint=manifest.fingerprint, needs=manifest.needs)
        if folder != manifest.folder and not ElsewhereManifest.read(self._store, stand_in.folder):
            stand_in.commit(self._store)

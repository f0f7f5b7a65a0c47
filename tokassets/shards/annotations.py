"""Annotations of a source's shards, and the stage that ensures, links and checks them."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from tokassets.base.arrays import Records
from tokassets.base.errors import DataError
from tokassets.compute.pool import Pool, Progress, grouped
from tokassets.reading.stream import ShardEntry
from tokassets.reading.text_hashes import with_hashes
from tokassets.recipe.outcome import Made, StoredUnit, Tasks
from tokassets.recipe.stage import Context, ParallelStage, Resolved
from tokassets.shards.manifest import ShardSummary
from tokassets.sources.pieces import Origin, Piece
from tokassets.sources.reader import Corpus, PieceReader
from tokassets.sources.settings import Source
from tokassets.sources.stage import partition_of
from tokassets.store.annotations import (
    ANNOTATIONS,
    Annotation,
    AnnotationLink,
    annotation_name,
    ensure_annotations,
)
from tokassets.store.files import Store
from tokassets.store.manifest import Manifest
from tokassets.store.presence import are_present
from tokassets.store.scratch import scratch_folder
from tokassets.store.shard_file import OPEN_COST_BYTES, Shard, ShardLink
from tokassets.tokenizers.frozen import Frozen

ShardKey = tuple[str, str, str]  # a source, and the path and identity of a shard's piece
AnnotationLinks = Mapping[ShardKey, Mapping[str, AnnotationLink]]  # then by label

_TASK_BYTES = 16 << 20  # smaller shards share a task


@dataclass(frozen=True)
class AnnotatedShard:
    """A shard, with the rows that it was made from."""

    store: Store
    corpus: Corpus
    frozen: Frozen
    summary: ShardSummary
    # Its piece; or, for a sample, several pieces, each with how many of its rows were read.
    parts: Sequence[tuple[Piece, int | None]]

    @classmethod
    def without_rows(cls, store: Store, frozen: Frozen, entry: ShardEntry) -> Self:
        """Return a shard of which only the tokens can be read, as an index lists it."""
        known = ShardSummary.__dataclass_fields__.keys() & vars(entry).keys()
        summary = ShardSummary(
            **{name: getattr(entry, name) for name in known},
            dtype=frozen.dtype,
            is_chat=False,
            index=0,
            raw_bytes=0,
        )
        return cls(
            store, Corpus(entry.source, Source(path=["."]), Path(), Origin()), frozen, summary, ()
        )

    @property
    def key(self) -> ShardKey:
        return self.corpus.name, self.summary.path, self.summary.identity

    @property
    def piece(self) -> Piece:
        """The piece whose identity stands for its rows."""
        if not self.parts:
            raise DataError(
                f"{self.corpus.name}/{self.summary.path} is no longer the file that these tokens "
                "were made from, so its fields cannot be read."
            )
        return replace(self.parts[0][0], identity=self.summary.identity)

    def open(self) -> Shard:
        return Shard.open(self.store, self.summary)

    def hashed_index(self, start: int = 0, stop: int | None = None) -> Records:
        """Return the shard's index, in which imported documents have their hashes too."""
        index = self.open().index(start, stop)
        return with_hashes(self.store, self.frozen.folder, self.summary, index)

    def documents(self) -> Iterator[Any]:
        """Yield the document of each row, or None where it gave none."""
        for piece, count in self.parts:
            yield from islice((d for _, d in PieceReader(self.corpus, piece).documents()), count)

    def records(self, fields: Sequence[str]) -> Iterator[tuple[PieceReader, Any]]:
        """Yield each row with its reader. A row has at least `fields`, or is a `BadRow`."""
        for piece, count in self.parts:
            reader = PieceReader(replace(self.corpus, fields=tuple(fields)), piece)
            reader.parser.exact_numbers = reader.parser.replaces_bad_text = True
            if not reader.format.finds_header:
                reader.parser.wanted = fields  # Parquet's text stays unread
            yield from ((reader, record) for record in islice(reader.records(), count))


class ShardAnnotation(Annotation[AnnotatedShard]):
    """An annotation that a filter can ask for. By default it depends on the shard's tokens."""

    reads_source: ClassVar[bool] = False  # else it reads only the shard

    def identity(self, subject: AnnotatedShard) -> Any:
        return [subject.summary.fingerprint, subject.summary.checksum, vars(self)]

    @classmethod
    def prepared(
        cls, asked: Sequence[tuple[AnnotatedShard, Self]], driver: "AnnotationDriver"
    ) -> Sequence[Self]:
        """Return all that are asked for of this kind as the workers get them, in the same order.

        A kind whose values come from beyond their shard brings them together here.
        """
        return [annotation for _, annotation in asked]


class AnnotationDriver(NamedTuple):
    """What `ShardAnnotation.prepared` may use."""

    pool: Pool
    scratch: Callable[[], str]  # gives a new folder, which lasts until the annotations are made
    damaged: Collection[str]


class Wanted(NamedTuple):
    shard: AnnotatedShard
    annotations: Sequence[ShardAnnotation]

    @property
    def fingerprints(self) -> list[str]:
        return [annotation.fingerprint(self.shard) for annotation in self.annotations]

    @property
    def cost(self) -> int:
        """About how many bytes must be read to compute them."""
        reads_source = any(annotation.reads_source for annotation in self.annotations)
        summary = self.shard.summary
        return OPEN_COST_BYTES + (summary.raw_bytes if reads_source else summary.size)


@dataclass(frozen=True)
class LinkedShard:
    """The annotations that a manifest lists for one shard."""

    source: str
    path: str
    identity: str
    documents: int
    tokens: int
    links: dict[str, AnnotationLink]  # by label

    @property
    def key(self) -> ShardKey:
        return self.source, self.path, self.identity


def links_of(shards: Iterable[LinkedShard]) -> dict[ShardKey, dict[str, AnnotationLink]]:
    links: dict[ShardKey, dict[str, AnnotationLink]] = {}
    for shard in shards:
        links.setdefault(shard.key, {}).update(shard.links)
    return links


@dataclass
class Ensured:
    """What a task did for some shards."""

    shards: list[LinkedShard]
    new: list[ShardKey]  # those for which anything was computed
    summary: Any = None


Summarise = Callable[[list[Wanted], list[LinkedShard]], Any]


def ensure_all(
    damaged: Collection[str], summarise: Summarise | None, task: list[Wanted]
) -> Ensured:
    """Compute what some shards lack, in a worker. `summarise` then looks at the results there."""
    ensured = Ensured([], [])
    for shard, annotations in task:
        links, is_new = ensure_annotations(shard.store, shard, annotations, damaged)
        ensured.shards.append(
            LinkedShard(*shard.key, shard.summary.documents, shard.summary.tokens, links)
        )
        if is_new:
            ensured.new.append(shard.key)
    if summarise:
        ensured.summary = summarise(task, ensured.shards)
    return ensured


def prepared_tasks(
    wanted: Sequence[Wanted], pool: Pool, damaged: Collection[str], resources: ExitStack
) -> list[list[Wanted]]:
    """Return the arguments of `ensure_all`. They are good until `resources` is closed."""
    driver = AnnotationDriver(
        pool, lambda: resources.enter_context(scratch_folder(wanted[0].shard.store)), damaged
    )
    by_kind: dict[type[ShardAnnotation], list[Any]] = defaultdict(list)
    for shard, annotations in wanted:
        for annotation in annotations:
            by_kind[type(annotation)].append((shard, annotation))
    ready = {kind: iter(kind.prepared(asked, driver)) for kind, asked in by_kind.items()}
    return _in_tasks(
        [Wanted(one.shard, [next(ready[type(a)]) for a in one.annotations]) for one in wanted], pool
    )


def ensure_on(
    pool: Pool,
    wanted: Sequence[Wanted],
    summarise: Summarise | None = None,
    damaged: Collection[str] = (),
) -> list[Ensured]:
    """Ensure annotations outside any stage."""
    with ExitStack() as resources:
        tasks = prepared_tasks(wanted, pool, damaged, resources)
        return pool.map(partial(ensure_all, damaged, summarise), tasks)


def _in_tasks(wanted: Sequence[Wanted], pool: Pool) -> list[list[Wanted]]:
    costs = [one.cost for one in wanted]
    return grouped(wanted, costs, min(_TASK_BYTES, sum(costs) // pool.workers + 1))


@dataclass
class OldContainer:
    """A file of `shards/` in which version 1 of a manifest kept an annotation."""

    fingerprint: str
    size: int
    tokens: int
    checksum: str | None
    documents: int = 0


@dataclass(frozen=True, kw_only=True)
class AnnotatedDetails:
    shards: list[LinkedShard] = field(default_factory=list)
    old_containers: list[OldContainer] = field(default_factory=list)


@dataclass(kw_only=True)
class AnnotationsManifest(Manifest):
    """The manifest of a stage that ensures annotations."""

    VERSION = 2  # 1 kept them in `shards/`
    details: AnnotatedDetails

    def links(self) -> dict[ShardKey, dict[str, AnnotationLink]]:
        """Return its links by shard and label, for a later stage to read."""
        if self.format_version == 1:
            raise DataError(f"An earlier release made {self.folder}. Run `tokassets build`.")
        return links_of(self.details.shards)

    def all_links(self) -> list[AnnotationLink]:
        return [*{link: None for shard in self.details.shards for link in shard.links.values()}]

    def shared_files(self) -> list[str]:
        return [annotation_name(link.fingerprint) for link in self.all_links()]

    def made_files(self) -> list[str]:
        return super().made_files() + self.shared_files()

    def shards(self, store: Store, *, used_only: bool = False) -> Sequence[ShardLink]:
        return self.details.old_containers

    def is_whole(self, store: Store, folder: str) -> bool:
        expected = {annotation_name(link.fingerprint): link.size for link in self.all_links()}
        is_there = are_present(store, ANNOTATIONS, expected)
        return is_there and super().is_whole(store, folder)


Linking = TypeVar("Linking", bound=AnnotationsManifest)


class AnnotationStage(ParallelStage[Linking, Resolved]):
    """A stage that annotates all shards, whichever partitions run, and links the results."""

    doing: ClassVar[str]  # in the progress bar, before its name
    summarise: ClassVar[Summarise | None] = None

    @abstractmethod
    def wanted(self, resolved: Resolved) -> list[Wanted]: ...

    @abstractmethod
    def manifest_of(
        self, context: Context, resolved: Resolved, shards: list[LinkedShard], summaries: list[Any]
    ) -> Linking:
        """Return its manifest, given the links of all that was wanted, and each task's summary."""

    def tasks(
        self, context: Context, resolved: Resolved, partitions: Sequence[int]
    ) -> Tasks[Linking]:
        with ExitStack() as stack, self.naming():
            items = prepared_tasks(self.wanted(resolved), context.pool, context.damaged, stack)
            resources = stack.pop_all()
        weights = [sum(one.cost for one in item) for item in items]

        def finish(results: list[Ensured]) -> Made[Linking]:
            shards = [shard for result in results for shard in result.shards]
            manifest = self.manifest_of(context, resolved, shards, [r.summary for r in results])
            return Made(manifest, {"/".join(key) for result in results for key in result.new})

        task = partial(ensure_all, context.damaged, type(self).summarise)
        progress = Progress(f"{self.doing} {self.name}", "bytes", sum(weights))
        return Tasks(finish, task, items, weights, progress, resources)

    def units(self, manifest: Linking) -> Iterator[StoredUnit]:
        for shard in manifest.details.shards:
            partition = partition_of(shard.path, self.project.partitions)
            rows, tokens = (shard.documents, shard.tokens) if self.has_ledger else (1, 0)
            size = sum(link.size for link in shard.links.values())
            yield StoredUnit("/".join(shard.key), partition, rows, tokens, size)

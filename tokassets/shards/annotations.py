"""Annotations of a source's shards, and the stage that ensures, links and checks them."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, ClassVar, NamedTuple, TypeVar

from tokassets.base.errors import DataError
from tokassets.compute.pool import Pool, Progress, grouped
from tokassets.recipe.outcome import Made, StoredUnit, Tasks
from tokassets.recipe.stage import Context, ParallelStage, Resolved
from tokassets.shards.manifest import ShardSummary
from tokassets.sources.pieces import Piece
from tokassets.sources.reader import Corpus, PieceReader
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

    @property
    def key(self) -> ShardKey:
        return self.corpus.name, self.summary.path, self.summary.identity

    @property
    def piece(self) -> Piece:
        """The piece whose identity stands for its rows."""
        return replace(self.parts[0][0], identity=self.summary.identity)

    def open(self) -> Shard:
        return Shard.open(self.store, self.summary)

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


def in_tasks(wanted: Sequence[Wanted], pool: Pool) -> list[list[Wanted]]:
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
        is_there = expected.items() <= store.sizes_of(ANNOTATIONS, [*expected]).items()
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
        items = in_tasks(self.wanted(resolved), context.pool)
        weights = [sum(one.cost for one in item) for item in items]

        def finish(results: list[Ensured]) -> Made[Linking]:
            shards = [shard for result in results for shard in result.shards]
            manifest = self.manifest_of(context, resolved, shards, [r.summary for r in results])
            return Made(manifest, {"/".join(key) for result in results for key in result.new})

        task = partial(ensure_all, context.damaged, type(self).summarise)
        progress = Progress(f"{self.doing} {self.name}", "bytes", sum(weights))
        return Tasks(finish, task, items, weights, progress)

    def units(self, manifest: Linking) -> Iterator[StoredUnit]:
        for shard in manifest.details.shards:
            partition = partition_of(shard.path, self.project.partitions)
            rows, tokens = (shard.documents, shard.tokens) if self.has_ledger else (1, 0)
            size = sum(link.size for link in shard.links.values())
            yield StoredUnit("/".join(shard.key), partition, rows, tokens, size)

"""Where a field comes from: the rows themselves, attached files, the shards or the whole pool."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tokassets.copies.counts import CopyCounter
from tokassets.shards.annotations import AnnotatedShard, ShardAnnotation, Wanted
from tokassets.shards.gathered import Gatherer
from tokassets.shards.measured import OWN_MEASURES, MeasuredValues
from tokassets.shards.row_values import FieldValues
from tokassets.sources.attached import AttachedFiles
from tokassets.sources.file_settings import COPIES
from tokassets.sources.settings import Source


def is_gathered(field: str, source: Source) -> bool:
    """Say whether a field of a source is known only once all of it is tokenized."""
    return field == COPIES or source.attachment_of(field) is not None


def is_derived(field: str, source: Source) -> bool:
    """Say whether a field is not one of the rows' own."""
    return field in OWN_MEASURES or is_gathered(field, source)


@dataclass(frozen=True)
class FieldOrigins:
    """Filters and commands ask for any field as `FieldValues`. This gives its real annotation."""

    attached: Mapping[tuple[str, str], AttachedFiles] = field(
        default_factory=dict
    )  # by source and name
    counter: CopyCounter | None = None

    def located(self, wanted: Sequence[Wanted]) -> list[Wanted]:
        """Return what to ensure. `wanted` has all of a source's shards, if it has any."""
        joins = {key: self._join(key, wanted) for key in self.attached}

        def real(shard: AnnotatedShard, asked: ShardAnnotation) -> ShardAnnotation:
            if not isinstance(asked, FieldValues):
                return asked
            if asked.field in OWN_MEASURES:
                return MeasuredValues(asked.field)
            name, dot, _ = asked.field.partition(".")
            gatherer = (
                self.counter if asked.field == COPIES else joins.get((shard.corpus.name, name))
            )
            return gatherer.annotation(asked.field, shard) if gatherer and dot else asked

        return [Wanted(shard, [real(shard, one) for one in asked]) for shard, asked in wanted]

    def _join(self, key: tuple[str, str], wanted: Sequence[Wanted]) -> Gatherer:
        from tokassets.shards.keyed_join import KeyedJoin  # they need Arrow
        from tokassets.shards.parallel_join import ParallelJoin

        files = self.attached[key]
        if files.settings.key:
            return KeyedJoin(files, files.settings.key)
        shards = {one.shard.key: one.shard for one in wanted if one.shard.corpus.name == key[0]}
        return ParallelJoin(files, [*shards.values()])

"""The documents of a build, with any of their fields, for the commands that look at them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import chain
from typing import Any, Self, cast

import numpy as np

from tokassets.base.errors import DataError, RecipeError
from tokassets.compute.pool import Pool, grouped
from tokassets.continuation.builds import Build, upstream_folders
from tokassets.copies.counts import CopyCounter, Nearness
from tokassets.copies.manifest import CopiesManifest
from tokassets.mixtures.dedup import NearDedup
from tokassets.mixtures.field_origins import FieldOrigins
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.reading.stream import RowsManifest, ShardEntry
from tokassets.recipe.stage import Project
from tokassets.reports.row_fields import fields_in, with_rows
from tokassets.shards.annotations import (
    AnnotatedShard,
    Ensured,
    ShardKey,
    Summarise,
    Wanted,
    ensure_on,
    links_of,
)
from tokassets.shards.manifest import ShardsManifest
from tokassets.shards.row_values import BLOCK_ROWS, FieldValues, block_of
from tokassets.shards.stage import entry_of
from tokassets.sources.attached import AttachedFiles, AttachedStage
from tokassets.sources.file_settings import COPIES
from tokassets.sources.stage import SourceStage
from tokassets.sources.values import FieldBlock
from tokassets.store.annotations import AnnotationFile, AnnotationLink
from tokassets.store.files import Store
from tokassets.store.shard_file import Footer, Shard
from tokassets.tokenizers.frozen import Frozen, TokenizerManifest
from tokassets.tokenizers.stage import TokenizerStage

_FOOTERS_A_TASK = 500
_ROWS_THAT_NAME_COLUMNS = 100


class Browser:
    """The shards of a source's tokens or of a mixture. It makes the annotations that it needs."""

    def __init__(
        self,
        project: Project,
        pool: Pool,
        frozen: Frozen,
        entries: Sequence[ShardEntry],
        mixture: MixtureManifest | None = None,
    ) -> None:
        self.project, self.store, self.pool = project, project.store, pool
        self.frozen, self.entries, self.mixture = frozen, entries, mixture
        # A mixture's table ends with the shards that only its validation has.
        self.pooled = range(len(mixture.pooled_shards(self.store) if mixture else entries))
        self._listed: dict[tuple[str, str], AttachedFiles] = {}

    @classmethod
    def of_mixture(cls, project: Project, pool: Pool, mixture: MixtureManifest) -> Self:
        table = mixture.table(project.store)
        return cls(project, pool, table.tokenizer, table.shards, mixture)

    @classmethod
    def of_build(cls, project: Project, pool: Pool, build: Build) -> Self:
        """Return it for a source's tokens, or for the mixture that a build is made from."""
        if not isinstance(build.manifest, ShardsManifest):
            if not (
                isinstance(build.manifest, RowsManifest)
                and (indexes := build.indexes(project.store))
            ):
                raise RecipeError(
                    f"{build.key} has no documents to look at. Give tokens/TOKENIZER/SOURCE, a "
                    "mixture, a packing or an export."
                )
            return cls.of_mixture(project, pool, cast(MixtureManifest, indexes[-1]))
        _, tokenizer, source = build.key.split("/")
        key = f"{TokenizerStage.prefix}/{tokenizer}"
        folders = (
            build.pin.folders if build.pin else upstream_folders(project, build.key, build.folder)
        )
        if key not in folders:
            raise DataError(f"The store no longer says which tokenizer made {build.name}.")
        frozen = Frozen.of(project.store, TokenizerManifest.load(project.store, folders[key]))
        entries = [entry_of(source, shard) for shard in build.manifest.details.shards]
        return cls(project, pool, frozen, entries)

    @cached_property
    def shards(self) -> list[AnnotatedShard]:
        shards = with_rows(self.project, self.frozen, self.entries)
        tasks = grouped(self.entries, [1] * len(shards), _FOOTERS_A_TASK)
        footers = self.pool.for_job_of(len(tasks) - 1).map(partial(_footers, self.store), tasks)
        return [
            replace(shard, summary=replace(shard.summary, **vars(footer)))
            for shard, footer in zip(shards, chain(*footers), strict=True)
        ]

    @cached_property
    def clusters(self) -> CopiesManifest | None:
        folder = self.mixture and self.mixture.settings.copies
        return CopiesManifest.load(self.store, folder) if folder else None

    @cached_property
    def _attached(self) -> dict[tuple[str, str], AttachedStage]:
        sources = self.project.entries(SourceStage)
        pooled = [sources[name] for name in {e.source for e in self.entries} & sources.keys()]
        return {
            (s.name, name): AttachedStage(s, name) for s in pooled for name in s.settings.fields
        }

    def _files_of(self, key: tuple[str, str]) -> AttachedFiles:
        if key not in self._listed:
            self._listed[key] = self._attached[key].present(self.pool)
        return self._listed[key]

    def attached_fields(self) -> dict[str, list[str]]:
        """Return, by source, the columns that the first rows of its attached files have."""
        fields: dict[str, list[str]] = defaultdict(list)
        for (source, name), stage in sorted(self._attached.items()):
            columns = fields_in(self._files_of((source, name)).first_rows(_ROWS_THAT_NAME_COLUMNS))
            key = stage.entry.their_key or stage.entry.key
            fields[source] += [f"{name}.{column}" for column in columns if column != key]
        return fields

    def _counter(self) -> CopyCounter:
        nearness = None
        if self.mixture and self.clusters:
            near = NearDedup.model_validate(self.mixture.settings.plain()["dedup"])
            nearness = Nearness(self.clusters, near.near, near.spared)
        return CopyCounter([self.shards[place] for place in self.pooled], nearness)

    def ensure(
        self, fields: Sequence[str], places: Iterable[int], summarise: Summarise | None = None
    ) -> list[Ensured]:
        """Make the annotations of some fields, for the shards at some places."""
        prefixes = {name.partition(".")[0] for name in fields if "." in name}
        attached = {key: self._files_of(key) for key in self._attached if key[1] in prefixes}
        origins = FieldOrigins(attached, self._counter() if COPIES in fields else None)
        asked = [*map(FieldValues, dict.fromkeys(fields))]
        pooled = [Wanted(self.shards[place], asked) for place in self.pooled]
        others = [Wanted(shard, asked) for shard in self.shards[len(pooled) :]]
        # The files that only a validation has may be older, so no row is joined by its place.
        keyed = {key: files for key, files in attached.items() if files.settings.key}
        wanted = origins.located(pooled) + replace(origins, attached=keyed).located(others)
        return ensure_on(self.pool, [wanted[place] for place in places], summarise)

    def links(
        self, fields: Sequence[str], places: Iterable[int]
    ) -> dict[ShardKey, Mapping[str, AnnotationLink]]:
        return {**links_of(s for done in self.ensure(fields, places) for s in done.shards)}

    def values(
        self, fields: Sequence[str], documents: Sequence[tuple[int, int]]
    ) -> list[dict[str, Any]]:
        """Return those fields of some documents, each a shard's place and a row of its file."""
        links, values = self.links(fields, sorted({place for place, _ in documents})), {}

        @lru_cache(64)
        def block(place: int, name: str, number: int) -> FieldBlock:
            file = AnnotationFile(self.store, links[self.entries[place].key][name].fingerprint)
            [(table, rows)] = file.tables_for(np.array([number * BLOCK_ROWS]))
            return block_of(table, rows)[0]

        for place, row in sorted(set(documents)):
            number, within = divmod(row - self.entries[place].first_row, BLOCK_ROWS)
            values[place, row] = {n: block(place, n, number).value_of(within) for n in fields}
        return [values[document] for document in documents]


def _footers(store: Store, entries: list[ShardEntry]) -> list[Footer]:
    return [Shard.open(store, entry).footer for entry in entries]

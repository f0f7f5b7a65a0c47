"""Fields whose values come from beyond their shard. A shuffle brings them to their rows."""

import dataclasses
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, starts_of
from tokassets.base.arrow import to_numpy
from tokassets.base.errors import DamagedError
from tokassets.compute.pool import grouped
from tokassets.compute.shuffle import Group, Shuffled
from tokassets.shards.annotations import AnnotatedShard, AnnotationDriver
from tokassets.shards.row_values import BLOCK_ROWS, FieldAnnotation, field_table
from tokassets.sources.pieces import digest
from tokassets.store.annotations import AnnotationFile, ArrowTable, annotation_name
from tokassets.store.files import Store
from tokassets.store.manifest import damaged_file


class RowBlocks:
    """Numbers the blocks of rows of some shards, which are the groups of that shuffle."""

    def __init__(self, shards: Sequence[AnnotatedShard]) -> None:
        self._firsts = starts_of(np.array([-(-s.summary.rows // BLOCK_ROWS) for s in shards]))

    def of(self, shards: NDArray[Any] | int, rows: NDArray[Any]) -> Integers:
        """Return the group of each row, given the place of its shard."""
        groups: Integers = self._firsts[shards] + rows.astype(np.int64) // BLOCK_ROWS
        return groups

    def by_shard(self, shuffled: Shuffled[Any]) -> list[list[Group]]:
        groups = shuffled.groups(int(self._firsts[-1]))
        return [groups[start:stop] for start, stop in pairwise(self._firsts.tolist())]


class Gatherer(ABC):
    """Has the values of some fields for any of a set of shards. It stays in the driver."""

    compares_shards = False  # so if one shard lacks its values, it must see the others too

    @abstractmethod
    def identity(self, shard: AnnotatedShard) -> Any:
        """Return all that decides a shard's values, but for its own tokens."""

    @abstractmethod
    def gather(
        self, driver: AnnotationDriver, shards: Sequence[AnnotatedShard], fields: Sequence[str]
    ) -> list[list[Group]]:
        """Return, for each shard, a group of tables for each block of its rows.

        They have the column `row`, and one for each field: numbers, or `FieldBlock.to_cells`.
        A row that is in none is null.
        """

    def annotation(self, field: str, shard: AnnotatedShard) -> "GatheredValues":
        return GatheredValues(field, digest(self.identity(shard)), self)


@dataclass(frozen=True)
class GatheredValues(FieldAnnotation):
    name = "gathered"

    decided_by: str
    gatherer: Gatherer | None = dataclasses.field(
        default=None, compare=False
    )  # until it is prepared
    blocks: Sequence[Group] | None = dataclasses.field(
        default=None, compare=False
    )  # if the store lacks it

    def identity(self, subject: AnnotatedShard) -> Any:
        return [subject.summary.fingerprint, subject.summary.checksum, self.field, self.decided_by]

    @classmethod
    def prepared(
        cls, asked: Sequence[tuple[AnnotatedShard, Self]], driver: AnnotationDriver
    ) -> list[Self]:
        names = [annotation.fingerprint(shard) for shard, annotation in asked]
        sound = [name for name in names if annotation_name(name) not in driver.damaged]
        pool, tasks = (
            driver.pool.for_job_of(len(sound) / 5000),
            grouped(sound, [1] * len(sound), 500),
        )
        stored = {*chain(*pool.map(partial(_readable, asked[0][0].store), tasks))}
        ready = [replace(annotation, gatherer=None) for _, annotation in asked]
        lacking: dict[Gatherer, list[int]] = defaultdict(list)
        for place, (_, annotation) in enumerate(asked):
            if annotation.gatherer and names[place] not in stored:
                lacking[annotation.gatherer].append(place)
        for gatherer, places in lacking.items():
            shards = {asked[place][0].key: asked[place][0] for place in places}
            if gatherer.compares_shards:
                shards |= {shard.key: shard for shard, one in asked if one.gatherer is gatherer}
            fields = [*dict.fromkeys(ready[place].field for place in places)]
            blocks = gatherer.gather(driver, [*shards.values()], fields)
            by_key = dict(zip(shards, blocks, strict=True))
            for place in places:
                ready[place] = replace(ready[place], blocks=by_key[asked[place][0].key])
        return ready

    def compute(self, subject: AnnotatedShard) -> Iterator[ArrowTable]:
        from tokassets.sources.values import NULL_CELL, FieldBlock  # it needs Arrow

        if self.blocks is None:  # its file was there a moment ago
            raise damaged_file(subject.store, annotation_name(self.fingerprint(subject)))
        for first, group in zip(
            range(0, subject.summary.rows, BLOCK_ROWS), self.blocks, strict=True
        ):
            count, table = min(BLOCK_ROWS, subject.summary.rows - first), group.table()
            places = to_numpy(table["row"]).astype(np.int64) - first if table else np.empty(0, int)
            if table and "binary" not in str(table[self.field].type):
                numbers = np.full(count, np.nan)
                numbers[places] = to_numpy(table[self.field])
                yield field_table(FieldBlock.of_numbers(numbers), first)
                continue
            cells, given = [NULL_CELL] * count, table[self.field].to_pylist() if table else []
            for place, cell in zip(places.tolist(), given, strict=True):
                cells[place] = cell
            yield field_table(FieldBlock.from_cells(cells), first)


def _readable(store: Store, fingerprints: list[str]) -> list[str]:
    readable = []
    for name in fingerprints:
        with suppress(DamagedError):
            readable.append(AnnotationFile(store, name).link.fingerprint)
    return readable

"""Reads shards and annotations whole, on the pool, to find those that are damaged."""

from collections.abc import Iterable, Sequence
from functools import partial

from tokassets.base.errors import DamagedError
from tokassets.compute.pool import Pool, grouped
from tokassets.store.annotations import AnnotationFile, AnnotationLink
from tokassets.store.files import Store
from tokassets.store.shard_file import OPEN_COST_BYTES, Shard, ShardLink

VERIFY_BYTES = 64 << 20  # in one task


def damaged_shards(store: Store, pool: Pool, links: Iterable[ShardLink]) -> list[DamagedError]:
    """Read the shards whole."""
    distinct = list({link.fingerprint: link for link in links}.values())
    groups = grouped(distinct, [link.size + OPEN_COST_BYTES for link in distinct], VERIFY_BYTES)
    return [
        error
        for errors in pool.map(partial(_damaged_shards_among, store), groups)
        for error in errors
    ]


def _damaged_shards_among(store: Store, links: list[ShardLink]) -> list[DamagedError]:
    errors = []
    for link in links:
        try:
            Shard.open(store, link).verify()
        except DamagedError as error:
            errors.append(error)
    return errors


def damaged_annotations(store: Store, pool: Pool, links: Sequence[AnnotationLink]) -> list[str]:
    """Read the files whole, and return the names of those that are damaged or missing."""
    groups = grouped(links, [link.size + OPEN_COST_BYTES for link in links], VERIFY_BYTES)
    return [
        name
        for names in pool.map(partial(_damaged_annotations_among, store), groups)
        for name in names
    ]


def _damaged_annotations_among(store: Store, links: list[AnnotationLink]) -> list[str]:
    names = []
    for link in links:
        try:
            AnnotationFile(store, link.fingerprint).verify()
        except DamagedError as error:
            names.append(error.name)
    return names

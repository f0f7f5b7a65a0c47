"""The one gather, which turns spans into tokens for exports, data sets, `show` and `trace`."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, Records, starts_of
from tokassets.compute.copies import READ_COST_BYTES, Filler, copy_runs, fill_from
from tokassets.reading.spans import MARKER, PADDING, ranges
from tokassets.store.files import Store
from tokassets.store.shard_file import BLOCK_BYTES, Shard, ShardLink


@dataclass(frozen=True)
class Framing:
    """What a mixture's spans need, beside the shards, to become tokens."""

    dtype: str
    begin: int | None
    end: int | None
    has_masks: bool
    has_pairs: bool = False  # and no other documents


class Bodies(Protocol):
    """Where the bodies of documents are read."""

    read_cost: int  # of one more read, as bytes read

    def opened(self, shard: int, *, masks: bool) -> AbstractContextManager[Filler]:
        """Open a shard's ids, or its masks. Positions count from the start of those."""


@dataclass(frozen=True)
class LocalFile:
    path: str
    masks_at: int


class FileBodies:
    """Local files that the caller has already checked."""

    read_cost = READ_COST_BYTES

    def __init__(self, file_of: Callable[[int], LocalFile]) -> None:
        self._file_of = lru_cache(None)(file_of)

    @contextmanager
    def opened(self, shard: int, *, masks: bool) -> Iterator[Filler]:
        file = self._file_of(shard)
        descriptor = os.open(file.path, os.O_RDONLY)
        try:
            yield partial(fill_from, descriptor, file.path, file.masks_at if masks else 0)
        finally:
            os.close(descriptor)


class CheckedBodies:
    """Shards anywhere, each byte checked whenever it is read."""

    read_cost = 2 * BLOCK_BYTES

    def __init__(self, store: Store, link_of: Callable[[int], ShardLink]) -> None:
        self.shard = lru_cache(4096)(lambda shard: Shard.open(store, link_of(shard)))

    @contextmanager
    def opened(self, shard: int, *, masks: bool) -> Iterator[Filler]:
        file = self.shard(shard)
        base = file.footer.masks_at if masks else 0

        def fill(start: int, into: memoryview) -> None:
            into[:] = file.read(base + start, base + start + len(into))

        yield fill


def body_slices(spans: Records) -> tuple[Integers, Integers, Integers]:
    """Return each span's begin markers (0 or 1), where its body starts in the shard, and how
    long.
    """
    start = spans["start"].astype(np.int64) - spans["begins"]
    first = np.maximum(start, 0)
    count = np.minimum(start + spans["length"], spans["body"]) - first
    count[spans["shard"] >= PADDING] = 0
    return first - start, spans["offset"].astype(np.int64) + first, count


def gather_ids(spans: Records, framing: Framing, bodies: Bodies) -> NDArray[Any]:
    """Return the spans' tokens, end to end."""
    places = starts_of(spans["length"])
    ids = np.empty(places[-1], dtype=framing.dtype)
    leading, sources, counts = body_slices(spans)
    is_own = spans["shard"] >= PADDING
    document_spans = spans[is_own]
    ids[ranges(places[:-1][is_own], document_spans["length"])] = np.repeat(
        document_spans["offset"], document_spans["length"]
    )
    if framing.begin is not None:
        ids[places[:-1][leading > 0]] = framing.begin
    if framing.end is not None:
        ids[places[1:][~is_own & (leading + counts < spans["length"])] - 1] = framing.end
    opened, targets = partial(bodies.opened, masks=False), places[:-1] + leading
    copy_runs(opened, spans["shard"], sources, targets, counts, ids, bodies.read_cost)
    return ids


def gather_mask(spans: Records, bodies: Bodies) -> NDArray[np.uint8]:
    """Return 1 for each trained token: all text, a document's own mask, and no padding."""
    places = starts_of(spans["length"])
    mask = np.repeat((spans["shard"] != PADDING).astype(np.uint8), spans["length"])
    leading, sources, counts = body_slices(spans)
    mask[places[:-1][(leading > 0) & (spans["has_mask"] == 1)]] = 0  # it begins a prompt
    counts[(spans["has_mask"] == 0) | (spans["shard"] == MARKER)] = 0
    opened, targets = partial(bodies.opened, masks=True), places[:-1] + leading
    copy_runs(opened, spans["shard"], sources, targets, counts, mask, bodies.read_cost)
    return mask

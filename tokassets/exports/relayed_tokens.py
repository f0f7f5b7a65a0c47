"""Gathering an export's tokens through the relay: from object storage, or among many documents.

Each group of shards is read once and checked. A parcel's first section is ids, and its second
is their masks, if the mixture has any.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from tokassets.base.arrays import Integers, Records, starts_of
from tokassets.base.errors import DamagedError, DataError
from tokassets.compute.disk_arrays import Spill
from tokassets.compute.pool import Pool, grouped
from tokassets.exports.format import Part
from tokassets.reading import gather
from tokassets.reading.relay import Answers, Delivery, Requests, relay
from tokassets.reading.spans import Rows, sums_before
from tokassets.reading.stream import GATHER_SPANS, ShardEntry, ShardTable
from tokassets.store.files import Store
from tokassets.store.shard_file import Shard, shard_name

_GROUP_BYTES = (64 << 20, 4 << 30)  # of shards on a worker's disk: the least and the most
_LEAST_DOCUMENT_BYTES = 1 << 10  # so that the spans of a window lie close, however short
_WINDOW_TOKENS = 1 << 23

ShardGroup = list[tuple[int, ShardEntry]]  # each with its place
_RowsOf = Callable[[Part], Iterable[Rows]]


@dataclass(frozen=True)
class RelayedTokens:
    """What one output file needs, in the order of its requests."""

    delivery: Delivery
    dtype: str
    firsts: Integers  # the place of each group's first shard


def relay_tokens(
    pool: Pool, table: ShardTable, scratch: str, parts: list[Part], rows_of: _RowsOf
) -> list[RelayedTokens]:
    """Store the tokens of each part apart from all others. `rows_of` runs in the workers."""
    used = list(table.used.items())
    sizes = [max(entry.size, entry.documents * _LEAST_DOCUMENT_BYTES) for _, entry in used]
    groups = grouped(used, sizes, int(np.clip(sum(sizes) // (2 * pool.workers), *_GROUP_BYTES)))
    firsts = np.array([group[0][0] for group in groups])
    deliveries, _ = relay(
        pool,
        table.store,
        scratch,
        outputs=parts,
        request=partial(_request, firsts, rows_of),
        groups=groups,
        answer=partial(_answer, table.store, table.framing),
    )
    return [RelayedTokens(delivery, table.framing.dtype, firsts) for delivery in deliveries]


def _bodies_of(firsts: Integers, spans: Records) -> tuple[Integers, Records, Integers]:
    """Return the places of the spans that need a shard, their bare bodies, and their groups."""
    _, sources, counts = gather.body_slices(spans)
    places = np.flatnonzero(counts)
    bare = spans.take(places)
    bare["offset"], bare["start"], bare["begins"] = sources[places], 0, 0
    bare["body"] = bare["length"] = counts[places]
    return places, bare, np.searchsorted(firsts, bare["shard"], side="right") - 1


def _request(firsts: Integers, rows_of: _RowsOf, part: Part) -> Requests:
    return (_bodies_of(firsts, rows.spans)[1:] for rows in rows_of(part))


def _answer(
    store: Store,
    framing: gather.Framing,
    shards: ShardGroup,
    wanted: Spill,
    edges: Integers,
    answers: Answers,
) -> None:
    def spans_between(first: int, last: int) -> Iterator[Records]:
        for start in range(first, last, GATHER_SPANS):
            spans = wanted.read(slice(start, min(start + GATHER_SPANS, last)))
            windows = np.cumsum(spans["length"], dtype=np.int64) // _WINDOW_TOKENS
            yield from np.split(spans, np.flatnonzero(np.diff(windows)) + 1)

    needed = {place for spans in wanted for place in np.unique(spans["shard"]).tolist()}
    with tempfile.TemporaryDirectory(prefix="tokassets-") as folder:
        files = {n: _fetch(store, e, Path(folder, str(n))) for n, e in shards if n in needed}
        bodies = gather.FileBodies(files.__getitem__)
        for output, (first, last) in enumerate(pairwise(edges.tolist())):
            if first == last:
                continue
            ids = (gather.gather_ids(s, framing, bodies) for s in spans_between(first, last))
            masked = spans_between(first, last) if framing.has_masks else ()
            masks = (gather.gather_mask(spans, bodies).data for spans in masked)
            answers.send(output, (window.view(np.uint8).data for window in ids), masks)


def _fetch(store: Store, entry: ShardEntry, copy: Path) -> gather.LocalFile:
    name = shard_name(entry.fingerprint)
    try:
        if store.is_local:
            copy = Path(store.location(name)).resolve(strict=True)
        else:
            store.download(name, copy)
    except FileNotFoundError:
        raise DamagedError(f"The shard {store.location(name)} is missing.", name) from None
    shard = Shard.open(store, entry, copy)
    shard.verify()
    return gather.LocalFile(str(copy), shard.footer.masks_at)


@contextmanager
def received(
    relayed: RelayedTokens, rows: Iterable[Rows]
) -> Iterator[tuple[Iterator[Rows], gather.FileBodies]]:
    """Yield `rows` as they point into a local copy of their bodies, and that copy."""
    with tempfile.NamedTemporaryFile(prefix="tokassets-") as file:
        sizes = relayed.delivery.copy_to(file)
        tokens = np.zeros(len(relayed.firsts), dtype=np.int64)
        tokens[[*sizes]] = np.array([*sizes.values()]) // np.dtype(relayed.dtype).itemsize
        copy = gather.LocalFile(file.name, masks_at=sum(sizes.values()))
        yield _redirected(relayed, rows, starts_of(tokens)), gather.FileBodies(lambda _: copy)


def _redirected(relayed: RelayedTokens, parts: Iterable[Rows], edges: Integers) -> Iterator[Rows]:
    """Point rows into the copy, where group `n` gave the tokens `edges[n]:edges[n + 1]`."""
    reached = edges[:-1].copy()
    for rows in parts:
        places, bare, groups = _bodies_of(relayed.firsts, rows.spans)
        starts, spans = sums_before(groups, bare["length"], reached), rows.spans.copy()
        if (reached > edges[1:]).any():
            break
        # Unsigned, so the offset of a body whose start is not here may wrap, and wraps back.
        spans["offset"][places] += starts.astype(np.uint64) - bare["offset"]
        spans["shard"][places] = 0
        yield Rows(spans, rows.bounds)
    if (reached != edges[1:]).any():
        raise DataError(
            f"A scratch file in {relayed.delivery.store.url} lacks tokens. Build again."
        )

"""Joins attached files to a source by a key: both sides are shuffled by the hash of its text."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from tokassets.base.arrow import table_from, to_arrow, to_numpy
from tokassets.base.errors import DataError
from tokassets.compute.pool import grouped
from tokassets.compute.shuffle import TABLES, Dealer, Group, range_of, shuffle
from tokassets.shards.annotations import AnnotatedShard, AnnotationDriver
from tokassets.shards.attached_rows import AttachedRows, column_of, own_blocks
from tokassets.shards.gathered import Gatherer, RowBlocks
from tokassets.shards.row_values import BLOCK_ROWS, FieldValues
from tokassets.sources.attached import AttachedFiles
from tokassets.sources.pieces import Piece, digest
from tokassets.sources.values import FieldBlock, as_flags
from tokassets.store.annotations import ArrowTable

_RANGE_ROWS = 250_000  # of the source, that one task joins
_RANGE_BYTES = 8 << 20  # of the attached files, likewise
_DEALT_BLOCKS = 4  # in one scratch file
_TASK_BYTES = 32 << 20


class _Fault(NamedTuple):
    """How many rows of one range are at fault, and the key of the first."""

    rows: int
    key: str
    shard: int  # its place, if the key is missing
    row: int


class KeyedJoin(Gatherer):
    def __init__(self, files: AttachedFiles, key: str) -> None:
        self._files, self._key = files, key
        self.compares_shards = not files.settings.shared_key
        reading = files.settings.identity("deps", "path", "revision")
        self._content = digest(reading, [(piece.path, piece.identity) for piece in files.pieces])

    def identity(self, shard: AnnotatedShard) -> Any:
        return [self._content, FieldValues(self._key).identity(shard)]

    def gather(
        self, driver: AnnotationDriver, shards: Sequence[AnnotatedShard], fields: Sequence[str]
    ) -> list[list[Group]]:
        pool, store, scratch = driver.pool, shards[0].store, driver.scratch()
        files, pieces = replace(self._files, pieces=()), self._files.pieces
        sizes = [piece.size for piece in pieces]
        ranges = 1 + max(
            sum(s.summary.rows for s in shards) // _RANGE_ROWS, sum(sizes) // _RANGE_BYTES
        )

        deal_theirs = partial(_deal_attached, files, fields, ranges)
        groups = grouped(pieces, sizes, min(_TASK_BYTES, sum(sizes) // pool.workers + 1))
        theirs = shuffle(pool, store, f"{scratch}/theirs", TABLES, deal_theirs, groups)
        deal_ours = partial(_deal_documents, self._key, driver.damaged, ranges)
        tasks = grouped([*enumerate(shards)], [s.summary.raw_bytes for s in shards], _TASK_BYTES)
        ours = shuffle(pool, store, f"{scratch}/ours", TABLES, deal_ours, tasks)

        blocks, pairs = (
            RowBlocks(shards),
            zip(ours.groups(ranges), theirs.groups(ranges), strict=True),
        )
        joined = shuffle(pool, store, f"{scratch}/joined", TABLES, partial(_join, blocks), [*pairs])
        self._require_single([doubled for doubled, _, _ in joined.results if doubled])
        if not files.settings.shared_key:
            self._require_own([shared for _, _, shared in joined.results if shared])
        if files.settings.missing:
            self._require_all([missing for _, missing, _ in joined.results if missing], shards)
        return blocks.by_shard(joined)

    def _require_single(self, doubled: list[_Fault]) -> None:
        if doubled:
            raise DataError(
                f"In {self._files.corpus.name}, {sum(fault.rows for fault in doubled):,} rows "
                f"repeat a key with other values, such as {min(f.key for f in doubled)!r:.200}. "
                "Leave one row for each key, or give a `key` that tells them apart."
            )

    def _require_own(self, shared: list[_Fault]) -> None:
        if shared:
            raise DataError(
                f"{sum(fault.rows for fault in shared):,} documents have the `{self._key}` of "
                f"another text, such as {min(f.key for f in shared)!r:.200}, and would get its row "
                f"of {self._files.corpus.name}. Give a `key` that tells them apart, or if they are "
                f"meant to share, give `{self._files.name}` in `fields` `shared_key: true`."
            )

    def _require_all(self, missing: list[_Fault], shards: Sequence[AnnotatedShard]) -> None:
        if missing:
            first = min(missing, key=lambda fault: (fault.shard, fault.row))
            source, summary = shards[first.shard].corpus.name, shards[first.shard].summary
            path, row = summary.origin(summary.first_row + first.row)
            key = f"`{self._key}` {first.key!r:.200}" if first.key else f"no `{self._key}`"
            raise DataError(
                f"{sum(fault.rows for fault in missing):,} documents have no row in "
                f"{self._files.corpus.name}, such as {source}/{path}, row {row:,}, which has "
                f"{key}. Add their rows, or give `{self._files.name}` in `fields` the line "
                "`missing: null`."
            )


def _keys_in(block: FieldBlock, name: str, owner: str) -> Any:
    """Return each row's key as text, so that 7 meets "7" and " 7". A null is empty."""
    if block.bounds is not None or block.are_unreadable().any():
        raise DataError(f"In {owner}, `{name}` is not one value in each row, so it is no key.")
    unpadded = pc.ascii_trim_whitespace(block.texts.view(pa.large_string()))
    return unpadded.view(block.texts.type).take(to_arrow(block.codes))


def _deal_by_key(dealer: Dealer, tables: Iterable[ArrowTable], ranges: int) -> None:
    held: list[ArrowTable] = []
    for table in chain(tables, [None]):
        held += [table] if table else []
        if held and (table is None or sum(map(len, held)) >= _DEALT_BLOCKS * BLOCK_ROWS):
            whole, held = pa.concat_tables(held), []
            keys = map(xxhash.xxh3_64_intdigest, whole["key"].to_pylist())
            dealer.deal_table(whole, range_of(np.fromiter(keys, np.uint64), ranges))


def _deal_attached(
    files: AttachedFiles, fields: Sequence[str], ranges: int, dealer: Dealer, pieces: list[Piece]
) -> None:
    key = files.settings.their_key or files.settings.key or ""
    rows = AttachedRows(files, pieces, [key, *map(column_of, fields)])

    def tables() -> Iterator[ArrowTable]:
        while len((blocks := rows.take(BLOCK_ROWS))[key].codes):
            keys = _keys_in(blocks[key], key, files.corpus.name)
            cells = {field: blocks[column_of(field)].to_cells() for field in fields}
            has_key = np.flatnonzero(~blocks[key].rows_with(blocks[key].are_null()))
            yield table_from(None, key=keys, **cells).take(to_arrow(has_key))

    _deal_by_key(dealer, tables(), ranges)


def _deal_documents(
    key: str,
    damaged: Collection[str],
    ranges: int,
    dealer: Dealer,
    shards: list[tuple[int, AnnotatedShard]],
) -> None:
    def tables() -> Iterator[ArrowTable]:
        for place, shard in shards:
            opened, done = shard.open(), 0
            for number, block in enumerate(own_blocks(shard, key, damaged)):
                first, keys = number * BLOCK_ROWS, _keys_in(block, key, shard.corpus.name)
                index = opened.index(done, min(done + BLOCK_ROWS, shard.summary.documents))
                index = index[index["row"] < first + BLOCK_ROWS]
                rows, texts = index["row"].astype(np.int64), index["hash_low"] ^ index["length"]
                done += len(rows)
                places = np.full(len(rows), place, np.uint32)
                keys = keys.take(to_arrow(rows - first))
                yield table_from(key=keys, shard=places, row=rows, text=texts)

    _deal_by_key(dealer, tables(), ranges)


def _join(
    blocks: RowBlocks, dealer: Dealer, sides: tuple[Group, Group]
) -> tuple[_Fault | None, _Fault | None, _Fault | None]:
    """Deal each document's values to its block.

    Return the keys that they have twice, those that they lack, and those that our texts share.
    """
    ours, theirs = (group.table() for group in sides)
    doubled = _doubled(theirs) if theirs else None
    if not ours:
        return doubled, None, None
    shared = None
    shards, rows, is_found = (
        to_numpy(ours["shard"]),
        to_numpy(ours["row"]),
        np.zeros(len(ours), bool),
    )
    if theirs:
        places = pc.index_in(ours["key"], value_set=theirs["key"].chunk(0))
        is_found = as_flags(pc.is_valid(places))
        if is_found.any():
            shared = _doubled(
                ours.select(["key", "text"]).filter(pc.is_valid(places)).combine_chunks()
            )
        values = theirs.drop_columns("key").take(pc.drop_null(places))
        values = values.append_column("row", to_arrow(rows[is_found]))
        dealer.deal_table(values, blocks.of(shards[is_found], rows[is_found]))
    if not len(lost := np.flatnonzero(~is_found)):
        return doubled, None, shared
    first = int(lost[np.lexsort((rows[lost], shards[lost]))[0]])
    key = ours["key"][first].as_py().decode()
    return doubled, _Fault(len(lost), key, int(shards[first]), int(rows[first])), shared


def _doubled(theirs: ArrowTable) -> _Fault | None:
    firsts = theirs.take(pc.index_in(theirs["key"], value_set=theirs["key"].chunk(0)))
    differ = [as_flags(pc.not_equal(theirs[name], firsts[name])) for name in theirs.column_names]
    if not len(places := np.flatnonzero(np.logical_or.reduce(differ))):
        return None
    return _Fault(len(places), min(theirs["key"].take(to_arrow(places)).to_pylist()).decode(), 0, 0)

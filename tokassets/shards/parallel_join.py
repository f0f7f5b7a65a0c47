"""Joins attached files to a source by place: a file for each file, and a row for each row."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, pairwise
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tokassets.base.arrow import table_from
from tokassets.base.errors import DataError
from tokassets.base.printable import some
from tokassets.compute.pool import grouped
from tokassets.compute.shuffle import TABLES, Dealer, Group, shuffle
from tokassets.shards.annotations import AnnotatedShard, AnnotationDriver, ShardKey
from tokassets.shards.attached_rows import AttachedRows, column_of, own_blocks
from tokassets.shards.gathered import Gatherer, RowBlocks
from tokassets.shards.row_values import BLOCK_ROWS
from tokassets.sources.attached import AttachedFiles
from tokassets.sources.decoding import has_compressed_name
from tokassets.sources.formats.base import format_of
from tokassets.sources.pieces import Piece
from tokassets.sources.values import FieldBlock
from tokassets.store.shard_file import OPEN_COST_BYTES

_TASK_BYTES = 32 << 20
_MOST_SHARED_COLUMNS = 16  # that are kept, of a bundle
_ID = re.compile(r"(?i)(.*[_ .-])?(id|uuid|guid)")
_LEAST_DISTINCT_SHARE = 0.9  # of a column that tells rows apart
_KEY_REMEDY = "To join them by a field, give the entry of `fields` a `key`."


class _RowRun(NamedTuple):
    """The rows that one shard has of one file."""

    place: int | None  # of the shard, among those that are asked for
    shard: AnnotatedShard
    first: int  # in the shard
    rows: int


class _Twins(NamedTuple):
    """A file of the source, and its attached file."""

    path: str
    runs: list[_RowRun]
    pieces: list[Piece]


def _stem(path: str) -> str:
    """Return a file's path without the suffixes of its format and its compression."""
    bare = PurePosixPath(path)
    bare = bare.with_suffix("") if has_compressed_name(path) else bare
    return str(bare.with_suffix("") if format_of(path) else bare)


class ParallelJoin(Gatherer):
    def __init__(self, files: AttachedFiles, shards: Sequence[AnnotatedShard]) -> None:
        """`shards` are all those of the source, in order."""
        self._files = files
        self._shards: dict[str, list[_RowRun]] = defaultdict(list)  # by file
        for shard in shards:
            summary = shard.summary
            starts = summary.file_starts.tolist() if summary.files else [0, summary.rows]
            for path, (start, stop) in zip(summary.pieces, pairwise(starts), strict=True):
                self._shards[path].append(_RowRun(None, shard, start, stop - start))
        self._pieces: dict[str, list[Piece]] = defaultdict(list)
        for piece in files.pieces:
            self._pieces[piece.path].append(piece)
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for path in self._pieces:
            self._by_stem[_stem(path)].append(path)
        self._stems = Counter(map(_stem, self._shards))

    def _twin_of(self, path: str) -> list[Piece]:
        names, owner = self._by_stem.get(_stem(path), []), self._files.corpus.name
        if path in self._pieces or (len(self._pieces) == len(self._shards) == 1):
            return self._pieces.get(path) or [*self._files.pieces]
        if len(names) > 1 or (names and self._stems[_stem(path)] > 1):
            raise DataError(
                f"Which file of {owner} goes with {path} is unclear: {some(names)}. Give the two "
                f"the same name. {_KEY_REMEDY}"
            )
        if not names and self._files.settings.missing:
            raise DataError(
                f"{owner} has no file named as {path} is; it has {some([*self._pieces], 3)}. Add "
                f"one, or allow that with `missing: null`. {_KEY_REMEDY}"
            )
        return self._pieces[names[0]] if names else []

    def identity(self, shard: AnnotatedShard) -> Any:
        twins = [
            (
                [piece.identity for piece in self._twin_of(path)],
                [run.shard.summary.identity for run in self._shards[path]],
            )
            for path in shard.summary.pieces
        ]
        reading = self._files.settings.identity("deps", "path", "revision")
        return [reading, twins, shard.summary.first_row]

    def gather(
        self, driver: AnnotationDriver, shards: Sequence[AnnotatedShard], fields: Sequence[str]
    ) -> list[list[Group]]:
        places, twins = {shard.key: place for place, shard in enumerate(shards)}, []
        for path in dict.fromkeys(path for shard in shards for path in shard.summary.pieces):
            runs = [run._replace(place=places.get(run.shard.key)) for run in self._shards[path]]
            if pieces := self._twin_of(path):
                twins.append(_Twins(path, runs, pieces))
        sizes = [OPEN_COST_BYTES + sum(piece.size for piece in one.pieces) for one in twins]
        tasks = grouped(twins, sizes, min(_TASK_BYTES, sum(sizes) // driver.pool.workers + 1))
        blocks, files = RowBlocks(shards), replace(self._files, pieces=())
        deal = partial(_deal_rows, files, fields, blocks, driver.damaged)
        folder = f"{driver.scratch()}/rows"
        return blocks.by_shard(shuffle(driver.pool, shards[0].store, folder, TABLES, deal, tasks))


def _deal_rows(
    files: AttachedFiles,
    fields: Sequence[str],
    blocks: RowBlocks,
    damaged: Collection[str],
    dealer: Dealer,
    task: list[_Twins],
) -> None:
    shard_of = {run.shard.key: run.shard for twins in task for run in twins.runs}

    @lru_cache(_MOST_SHARED_COLUMNS)
    def cells_of_bundle(key: ShardKey, name: str) -> list[bytes]:
        return [*chain.from_iterable(_cells_of(shard_of[key], name, damaged))]

    def cells_of(run: _RowRun, name: str) -> Iterator[list[bytes]]:
        if not run.shard.summary.files:
            return _cells_of(run.shard, name, damaged)
        cells = cells_of_bundle(run.shard.key, name)[run.first : run.first + run.rows]
        return (cells[start : start + BLOCK_ROWS] for start in range(0, run.rows, BLOCK_ROWS))

    for twins in task:
        source = twins.runs[0].shard.corpus
        shared = _shared_columns(replace(files, pieces=twins.pieces), twins.runs[0].shard)
        rows = AttachedRows(files, twins.pieces, [*map(column_of, fields), *shared.values()])
        due, shift = sum(run.rows for run in twins.runs), None
        for run in twins.runs:
            ours = {name: cells_of(run, name) for name in shared}
            for start in range(0, run.rows, BLOCK_ROWS):
                before, count = rows.taken, min(BLOCK_ROWS, run.rows - start)
                values = rows.take(count)
                if rows.taken < before + count:
                    break
                for name, column in shared.items():
                    theirs = _comparable(run.shard, name, values[column])
                    shift = shift or _shift(name, next(ours[name]), theirs, before)
                if run.place is not None:
                    numbers = np.arange(count) + start + run.first
                    cells = {field: values[column_of(field)].to_cells() for field in fields}
                    dealer.deal_table(
                        table_from(None, row=numbers, **cells), blocks.of(run.place, numbers)
                    )
        names = f"{files.corpus.name}/{twins.pieces[0].path}", f"{source.name}/{twins.path}"
        total = rows.taken + rows.count_rest()
        if total < due or (total > due and not source.source.limit):  # which may end within a file
            raise DataError(
                f"{names[0]} has {total:,} rows, and {names[1]} has {due:,}, counting those that "
                f"it leaves out. {_KEY_REMEDY}"
            )
        if shift:
            raise DataError(f"{names[0]} is not in the order of {names[1]}: {shift}. {_KEY_REMEDY}")


def _text_field(shard: AnnotatedShard) -> str | None:
    """Return the field whose hash the shard has, if its documents are one field as it stands."""
    source, kind = shard.corpus.source, shard.corpus.kind
    return source.text if kind.is_bare_string and not (source.has_templates or source.fim) else None


def _shared_columns(files: AttachedFiles, shard: AnnotatedShard) -> dict[str, str]:
    """Return the fields that both sides have, each with its spelling in the attached files."""
    firsts, first = files.first_rows(1), next(shard.records(()), None)
    if not (firsts and first and isinstance(first[1], dict)) or first[0].format.is_one_row:
        return {}
    theirs = {
        str(name).strip().casefold(): str(name)
        for name, value in firsts[0].items()
        if isinstance(value, str | int)
    }
    unusable = set(shard.corpus.content_fields) - {_text_field(shard)}
    names = (name for name in first[0].field_names(first[1]) if name not in unusable)
    return {name: theirs[name.casefold()] for name in names if name.casefold() in theirs}


def _cells_of(shard: AnnotatedShard, name: str, damaged: Collection[str]) -> Iterator[list[bytes]]:
    """Yield the source's side of a shared column, by block. A text is its hash."""
    if name != _text_field(shard):
        yield from (_comparable(shard, name, block) for block in own_blocks(shard, name, damaged))
        return
    index = shard.open().index()
    for first in range(0, shard.summary.rows, BLOCK_ROWS):
        cells = [b""] * min(BLOCK_ROWS, shard.summary.rows - first)
        part = index[slice(*index["row"].searchsorted([first, first + BLOCK_ROWS]))]
        for row, low in part[["row", "hash_low"]].tolist():
            cells[row - first] = b"%016x" % low
        yield cells


def _comparable(shard: AnnotatedShard, name: str, block: FieldBlock) -> list[bytes]:
    texts = [cell[1:] for cell in block.to_cells().to_pylist()]  # so that 7 meets "7"
    if name == _text_field(shard):
        return [xxhash.xxh3_128_hexdigest(text)[16:].encode() for text in texts]
    return texts


def _shift(name: str, ours: list[bytes], theirs: list[bytes], first_row: int) -> str | None:
    """Say where a column that tells rows apart differs. Another may well have new values."""
    pairs = enumerate(zip(ours, theirs, strict=True))
    differing = [row for row, (one, other) in pairs if one != other and one and other]
    known = set(ours) - {b""}
    if not differing or len(known) < _LEAST_DISTINCT_SHARE * sum(map(bool, ours)):
        return None
    moved = sum(theirs[row] in known for row in differing)
    if not (_ID.fullmatch(name) or 2 * moved >= len(differing)):
        return None
    here, there = (cells[differing[0]].decode(errors="replace") for cells in (theirs, ours))
    return f"in row {first_row + differing[0]:,}, `{name}` is {here!r:.100} and not {there!r:.100}"

"""Pins a source: which pieces it has now, and what each holds. It hashes only what has changed."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import orjson
import xxhash

from tokassets.core.errors import DataError, RecipeError, TokassetsError, without_credentials
from tokassets.core.pool import Pool, grouped
from tokassets.core.store import Store
from tokassets.sources import formats, storage
from tokassets.sources.files import Search, SourceFile, find_files
from tokassets.sources.kinds import kind_of
from tokassets.sources.parser import CHANGED, content_identity
from tokassets.sources.pieces import BadFile, Origin, Piece, digest
from tokassets.sources.settings import Source
from tokassets.sources.token_files import cut_tokens
from tokassets.sources.token_index import companions, joint_version
from tokassets.tokenizers.imported import IdScheme

# A file written twice within one tick of its clock keeps its times; FAT's tick is 2 seconds.
SETTLED_SECONDS = 2.0
_TASK_BYTES = 256 << 20
_OPEN_BYTES = 128 << 10  # what opening a file costs, as bytes hashed

Located = tuple[str, Piece]
LEAST_PIECE_BYTES = 8 << 20
MOST_PIECE_BYTES = 256 << 20
PIECES_A_FILE = 64
_MOST_CROISSANT_BYTES = 16 << 20
_SECONDS_TO_CUT = 0.009  # a file
_HASHED_BYTES_A_SECOND = 1.8e9


def identified(
    pieces: list[Located], file_sizes: dict[str, int], store: Store | None, memo: str, pool: Pool
) -> list[Piece]:
    """The pieces with identities. Local hashes are remembered in one store file, named `memo`."""
    name = f"seen/{memo}.json"
    format_at = {location: piece.format for location, piece in pieces}
    states = {
        location: _state(location, size, format_at[location])
        for location, size in file_sizes.items()
        if storage.is_local(location)
    }
    seen = (store.recall(name, dict[str, str]) if store and states else None) or {}
    keys = [
        digest(state, piece.format, piece.start, piece.stop)
        if (state := states.get(location))
        else ""
        for location, piece in pieces
    ]
    identities = [
        digest(piece.format, piece.version, piece.start, piece.stop)
        if piece.version
        else seen.get(key)
        for key, (_, piece) in zip(keys, pieces, strict=True)
    ]
    places = [place for place, identity in enumerate(identities) if not identity]
    unknown = [pieces[place] for place in places]
    costs = [piece.size + _OPEN_BYTES for _, piece in unknown]
    hashing = pool.for_job_of(sum(costs) / _HASHED_BYTES_A_SECOND)
    results = hashing.map(_hash, grouped(unknown, costs, _TASK_BYTES))
    for place, identity in zip(places, (item for task in results for item in task), strict=True):
        identities[place] = identity
    for location in {location for location, _ in unknown} & set(states):
        if states[location] not in (
            "",
            _state(location, file_sizes[location], format_at[location]),
        ):
            raise DataError(f"{location}: {CHANGED}.")
    now_seen = {key: identity for key, identity in zip(keys, identities, strict=True) if key}
    if store is not None and now_seen.keys() - seen.keys():
        store.remember(name, now_seen)
    return [
        replace(piece, identity=identity or "")
        for (_, piece), identity in zip(pieces, identities, strict=True)
    ]


def _state(location: str, size: int, format: str) -> str:
    """Changes whenever the file does; empty while the file is too new for that to hold."""
    with storage.explaining(location):
        status, version = os.stat(location), joint_version(location, format)
        others = [os.stat(other) for other in companions(location, format) if os.path.exists(other)]
    if status.st_size != size:
        raise DataError(f"{location}: {CHANGED}.")
    if time.time() - max(own.st_ctime for own in (status, *others)) < SETTLED_SECONDS:
        return ""
    return digest(os.fsencode(location).hex(), version)


def _hash(pieces: list[Located]) -> list[str]:
    identities = []
    for location, piece in pieces:
        try:
            with storage.explaining(location):
                identities.append(content_identity(location, piece))
        except BadFile as bad:
            raise DataError(f"{without_credentials(location)}: {bad.reason}.") from None
    return identities


@dataclass
class Inventory:
    pieces: list[Piece]  # by path, then index
    origin: Origin
    available_bytes: int  # before `limit`
    warnings: list[str]
    croissant_failure: str | None = None  # why it is unknown whether the source has one


def pin_source(
    name: str,
    source: Source,
    folder: Path,
    store: Store | None,
    pool: Pool,
    *,
    identify: bool = True,
    is_trained: bool = True,
    scheme: IdScheme | None = None,
) -> Inventory:
    """List a source. Without `identify`, only the heads and footers of large files are read.

    A folder's test files are part of it only if it is not trained on, as a benchmark is not.
    """
    kind_of(name, source).templates()  # refuses one that is not valid, before any work
    failure = None
    warnings: list[str] = []
    if source.hub is not None:
        from tokassets.sources.hub import hub_croissant, hub_files

        files, origin = hub_files(name, source, warnings)
        try:
            origin = origin.model_copy(update={"croissant": hub_croissant(str(origin.hub))})
        except TokassetsError as error:
            failure = str(error)
    else:
        files = find_files(
            Search(name, source, folder, store.url if store else None, is_trained, warnings)
        )
        origin = Origin(croissant=_local_croissant(files, warnings))
    _require_formats(name, source, {file.whole.format for file in files})
    if source.format is None and any(file.whole.format == "lines" for file in files):
        warnings.append(
            "Each line of a text file is a document. Set `format: lines` to confirm that, or "
            "`format: files` for a document a file."
        )
    chosen = sorted(
        _choose(files, source, pool, scheme), key=lambda item: (item[1].path, item[1].index)
    )
    pieces = [piece for _, piece in chosen]
    if identify:
        used = {location for location, _ in chosen}
        sizes = {file.location: file.whole.size for file in files if file.location in used}
        paths = [without_credentials(path) for path in source.path or []]
        pieces = identified(chosen, sizes, store, digest(name, paths), pool)
    available = sum(file.whole.size for file in files)
    return Inventory(pieces, origin, available, list(dict.fromkeys(warnings)), failure)


def _require_formats(name: str, source: Source, present: set[str]) -> None:
    """Refuse a setting that no file would take, or that only some of the files would."""
    if source.rows and (others := sorted(present - {"json", "jsonl"})):
        raise RecipeError(f"Source {name!r}: `rows` is for JSON, not {others[0]}. Remove it.")
    if (source.columns or not source.quoting) and present.isdisjoint(formats.TABLES):
        setting = "columns" if source.columns else "quoting"
        raise RecipeError(f"Source {name!r}: `{setting}` is for CSV and TSV. Remove it.")


def _choose(
    files: list[SourceFile], source: Source, pool: Pool, scheme: IdScheme | None
) -> Iterator[Located]:
    """Files in the order of their paths' hashes, and a file's pieces in order, up to the limit."""
    room = source.limit.bytes if source.limit else float("inf")
    reached, total = [], 0
    for file in sorted(files, key=_order):
        if total >= room:
            break
        reached.append(file)
        total += file.whole.size
    large = [file for file in reached if may_be_cut(file.whole) and not source.rows]
    cutter = pool.for_job_of(len(large) * _SECONDS_TO_CUT)
    cut_one = partial(cut, encoding=source.encoding)
    if source.format in formats.TOKEN_SUFFIXES:
        cut_one = partial(_by_documents, source=source, scheme=scheme)
    cuts = dict(zip(large, cutter.map(cut_one, large), strict=True))
    for file in reached:
        for piece in cuts.get(file, [file.whole]):
            if room > 0:
                yield file.location, piece
                room -= piece.size


def _order(file: SourceFile) -> tuple[int, str]:
    return xxhash.xxh3_64_intdigest(file.whole.path.encode()), file.whole.path


def _local_croissant(files: list[SourceFile], warnings: list[str]) -> dict[str, Any] | None:
    """The `croissant.json` in the folder that was listed, or beside the first file."""
    if not files or not storage.is_local(files[0].location):
        return None
    first = files[0]
    listed = first.location.removesuffix(first.whole.member)
    for folder in (listed, os.path.dirname(first.location)):
        try:
            with open(os.path.join(folder, "croissant.json"), "rb") as file:
                content = orjson.loads(file.read(_MOST_CROISSANT_BYTES))
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            warnings.append(f"Its croissant.json cannot be read ({reason}), and is left out.")
            continue
        if isinstance(content, dict):
            return content
    return None


def piece_bytes(file_bytes: int) -> int:
    size = LEAST_PIECE_BYTES
    while size < MOST_PIECE_BYTES and size * PIECES_A_FILE < file_bytes:
        size *= 2
    return size


def may_be_cut(whole: Piece) -> bool:
    """Decided without opening the file."""
    return (
        whole.size > LEAST_PIECE_BYTES
        and whole.format in (*formats.LINE_BASED, "parquet", *formats.TOKEN_SUFFIXES)
        and not formats.has_compressed_name(whole.path)
    )


def cut(file: SourceFile, encoding: str | None) -> list[Piece]:
    """The file's pieces, cut at places that depend on it alone. Reads only its head and footer."""
    whole = file.whole
    head = storage.read_head(file.location) if may_be_cut(whole) else None
    if head and whole.format == "parquet" and head.startswith(b"PAR1"):
        return _by_row_groups(file)
    if not head or not formats.can_cut_at_lines(head, whole.format, encoding):
        return [whole]
    step = piece_bytes(whole.size)
    bounds = [(start, min(start + step, whole.size)) for start in range(0, whole.size, step)]
    return [
        replace(whole, index=index, size=stop - start, start=start, stop=stop)
        for index, (start, stop) in enumerate(bounds)
    ]


def _by_documents(file: SourceFile, source: Source, scheme: IdScheme | None) -> list[Piece]:
    try:
        with storage.explaining(file.location):
            step = piece_bytes(file.whole.size)
            return cut_tokens(file.location, file.whole, step, source, scheme)
    except BadFile as bad:
        raise DataError(f"{without_credentials(file.location)}: {bad.reason}.") from None


def _by_row_groups(file: SourceFile) -> list[Piece]:
    from tokassets.sources.columnar import row_groups

    try:
        with (
            storage.explaining(file.location),
            storage.open_stored(file.location, block_bytes=1 << 16) as stored,
        ):
            groups = row_groups(stored)
    except BadFile as bad:
        raise DataError(f"{without_credentials(file.location)}: {bad.reason}.") from None
    whole, step = file.whole, piece_bytes(file.whole.size)
    pieces: list[Piece] = []
    start = size = first_row = rows = 0
    for stop, (group_rows, group_bytes) in enumerate(groups, 1):
        size, rows = size + group_bytes, rows + group_rows
        if stop == len(groups):
            size = whole.size - sum(piece.size for piece in pieces)
        elif size < step:
            continue
        piece = replace(whole, index=len(pieces), size=size, first_row=first_row)
        pieces.append(replace(piece, start=start, stop=stop))
        start, size, first_row = stop, 0, rows
    return pieces or [whole]

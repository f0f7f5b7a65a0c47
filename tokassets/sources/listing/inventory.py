"""Lists a source: which pieces it has now, and what each holds. It hashes only what has changed."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import orjson
import xxhash

from tokassets.base.errors import BadFile, DataError, RecipeError, TokassetsError
from tokassets.base.findings import Findings, Question
from tokassets.base.redaction import without_credentials
from tokassets.compute.pool import Pool, grouped
from tokassets.documents.imported import IdScheme
from tokassets.documents.kinds import kind_of
from tokassets.recipe.stage import View
from tokassets.sources import decoding, storage
from tokassets.sources.formats.base import CHANGED, SOURCE_FORMATS, FormatOptions, SourceFormat
from tokassets.sources.listing.files import Search, SourceFile, find_files
from tokassets.sources.pieces import Origin, Piece, digest
from tokassets.sources.settings import Source
from tokassets.store.files import Store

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
    """Return the pieces with identities.

    Local hashes are remembered in one store file, named `memo`.
    """
    name = f"seen/{memo}.json"
    format_at = {location: SOURCE_FORMATS[piece.format] for location, piece in pieces}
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
        piece.with_identity(identity or "")
        for (_, piece), identity in zip(pieces, identities, strict=True)
    ]


def _state(location: str, size: int, format: SourceFormat) -> str:
    """Return a value that changes with the file; empty while the file is too new for that to
    hold.
    """
    with storage.explaining(location):
        status, version = os.stat(location), format.version(location)
        beside = (*format.companions(location), *format.neighbours(location))
        others = [os.stat(other) for other in beside if os.path.exists(other)]
    if status.st_size != size:
        raise DataError(f"{location}: {CHANGED}.")
    if time.time() - max(status_of.st_ctime for status_of in (status, *others)) < SETTLED_SECONDS:
        return ""
    return digest(os.fsencode(location).hex(), version)


def _hash(pieces: list[Located]) -> list[str]:
    identities = []
    for location, piece in pieces:
        try:
            with storage.explaining(location):
                identities.append(SOURCE_FORMATS[piece.format].identity(location, piece))
        except BadFile as bad:
            raise DataError(f"{location}: {bad.reason}.") from None
    return identities


@dataclass
class Inventory:
    pieces: list[Piece]  # by path, then index
    origin: Origin
    available_bytes: int  # before `limit`
    findings: Findings
    croissant_failure: str | None = None  # why it is unknown whether the source has one
    has_held_out: bool = False  # so its two views differ


def take_inventory(
    name: str,
    source: Source,
    folder: Path,
    store: Store | None,
    pool: Pool,
    *,
    identify: bool = True,
    view: View = "training",
    scheme: IdScheme | None = None,
) -> Inventory:
    """List a source. Without `identify`, only the heads and footers of large files are read."""
    kind_of(name, source).templates()  # refuses one that is not valid, before any work
    failure = None
    findings = Findings()
    held_out: list[str] = []
    trained: list[SourceFile] = []  # where `limit` could leave them out of the whole view
    if source.hub is not None:
        from tokassets.sources.listing.hub import hub_croissant, hub_files

        files, origin = hub_files(Search(name, source, folder, None, view, findings, held_out))
        try:
            origin = origin.model_copy(update={"croissant": hub_croissant(str(origin.hub))})
        except TokassetsError as error:
            failure = str(error)
    else:
        store_root = store.url if store else None
        files = find_files(Search(name, source, folder, store_root, view, findings, held_out))
        origin = Origin(croissant=_local_croissant(files, findings))
        one_of_each = {file.whole.entry: file.location for file in files}
        pool.require_visible(f"source {name!r}", [*one_of_each.values()])
        if view == "whole" and held_out and source.limit:
            trained = find_files(Search(name, source, folder, store_root, "training", Findings()))
    formats = [SOURCE_FORMATS[name] for name in sorted({file.whole.format for file in files})]
    _require_formats(name, source, formats)
    plain = [file.whole.path for file in files if SOURCE_FORMATS[file.whole.format].is_plain_text]
    if plain and source.format is None and source.hub is None:
        problem = f"{len(plain):,} files are plain text, whose lines may each be a document or not"
        remedy = (
            "Give the source `format: files` for a document a file, or `format: lines` for a "
            "document a line."
        )
        findings.questions.append(Question("plain_text", problem, remedy, plain[0]))
    chosen = [*_choose(files, source, pool, scheme)]
    if trained:  # the whole view has all that training reads, whatever test files take its room
        path_of = {file.location: file.whole.path for file in files}
        of_training = (
            (location, replace(piece, path=path_of[location]))
            for location, piece in _choose(trained, source, pool, scheme)
        )
        chosen = [*{*chosen, *of_training}]
    chosen.sort(key=lambda item: (item[1].path, item[1].index))
    pieces = [piece for _, piece in chosen]
    if identify:
        used = {location for location, _ in chosen}
        sizes = {file.location: file.whole.size for file in files if file.location in used}
        paths = [without_credentials(path) for path in source.path or []]
        pieces = identified(chosen, sizes, store, digest(name, paths, view), pool)
    available = sum(file.whole.size for file in files)
    return Inventory(pieces, origin, available, findings + Findings(), failure, bool(held_out))


def _require_formats(name: str, source: Source, present: list[SourceFormat]) -> None:
    """Refuse a setting that no file would take, or that only some of the files would."""
    if source.rows and (others := [f.name for f in present if "rows" not in f.settings]):
        raise RecipeError(f"Source {name!r}: `rows` is for JSON, not {others[0]}. Remove it.")
    setting = "columns" if source.columns else "quoting"
    is_given = source.columns or not source.quoting
    if is_given and not any(setting in format.settings for format in present):
        raise RecipeError(f"Source {name!r}: `{setting}` is for CSV and TSV. Remove it.")


def _choose(
    files: list[SourceFile], source: Source, pool: Pool, scheme: IdScheme | None
) -> Iterator[Located]:
    """Yield pieces up to the limit: files in the order of their paths' hashes, each in order."""
    room = source.limit.bytes if source.limit else float("inf")
    reached, total = [], 0
    for file in sorted(files, key=_order) if source.limit else files:
        if total >= room:
            break
        reached.append(file)
        total += file.whole.size
    large = [file for file in reached if may_be_cut(file.whole) and not source.rows]
    cutter = pool.for_job_of(len(large) * _SECONDS_TO_CUT)
    cut_one = partial(_cut, source.format_options(scheme))
    cuts = dict(zip((file.location for file in large), cutter.map(cut_one, large), strict=True))
    for file in reached:
        for piece in cuts.get(file.location, [file.whole]):
            if room > 0:
                yield file.location, piece
                room -= piece.size


def _order(file: SourceFile) -> tuple[int, str]:
    return xxhash.xxh3_64_intdigest(file.whole.path.encode()), file.whole.path


def _local_croissant(files: list[SourceFile], findings: Findings) -> dict[str, Any] | None:
    """Return the `croissant.json` in the folder that was listed, or beside the first file."""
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
            findings.notes.append(f"Its croissant.json cannot be read ({reason}), and is left out.")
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
    """Say whether a file may be cut, without opening it."""
    return (
        whole.size > LEAST_PIECE_BYTES
        and SOURCE_FORMATS[whole.format].can_be_cut
        and not decoding.has_compressed_name(whole.path)
    )


def _cut(options: FormatOptions, file: SourceFile) -> list[Piece]:
    format, step = SOURCE_FORMATS[file.whole.format], piece_bytes(file.whole.size)
    try:
        with storage.explaining(file.location):
            return format.cut(file.location, file.whole, step, options)
    except BadFile as bad:
        raise DataError(f"{file.location}: {bad.reason}.") from None

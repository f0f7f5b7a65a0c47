"""Expands a source's files, folders, globs and URLs into the files that hold its data."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from tokassets.base.errors import DataError, RecipeError
from tokassets.base.findings import Findings
from tokassets.base.printable import some
from tokassets.base.redaction import without_credentials
from tokassets.base.retries import retrying
from tokassets.base.settings import locate
from tokassets.recipe.stage import View
from tokassets.sources import storage
from tokassets.sources.formats.base import format_of, formats_where
from tokassets.sources.formats.token_files import TokenFormat
from tokassets.sources.listing import doubts, folders
from tokassets.sources.listing.doubts import SizeOf
from tokassets.sources.listing.folders import data_files, names_hidden
from tokassets.sources.listing.splits import named_split, without_held_out
from tokassets.sources.pieces import Piece
from tokassets.sources.settings import Source
from tokassets.store.files import AZURE, find_remote

_WILDCARD = re.compile(r"[*?[]")
_LOGGED = "logged_folders"  # among what is known of a file
Infos = dict[str, dict[str, Any]]  # what the file system says of each file, by its name


@dataclass(frozen=True)
class SourceFile:
    location: str
    whole: Piece
    as_written: str = ""  # its path as the recipe spells it, so with no folder above the recipe's
    inode: tuple[int, int] | None = field(default=None, compare=False)  # with its device


@dataclass(frozen=True)
class Search:
    name: str
    source: Source
    folder: Path  # the recipe's
    store_root: str | None  # it is never entered
    view: View
    findings: Findings
    held_out: list[str] = field(default_factory=list)  # gets the files that training leaves out


def location_of(entry: str, folder: Path, depth: int, member: str) -> str:
    """Return `member` below a source's path, less the last `depth` parts of that path."""
    if depth:
        parts = entry.rstrip("/").split("/")[:-depth]
        entry = "/".join(parts) or ("/" if parts else ".")
    root = locate(entry, folder)
    return f"{root.rstrip('/')}/{member}" if member else root


def matching(pattern: str, names: list[str]) -> list[str]:
    """Return the names that a glob matches, itself or by a folder above them."""
    from fsspec.utils import glob_translate

    pattern = re.sub(r"(^|/)\*\*(?=[^/])", r"\1**/*", pattern)  # the Hub's `**.json`
    try:
        expression = re.compile(glob_translate(pattern))
    except ValueError as error:
        raise RecipeError(f"{pattern!r} is not a valid glob: {error}.") from None
    return [name for name in names if expression.match(name)] or [
        name
        for name in names
        if any(expression.match(str(parent)) for parent in PurePosixPath(name).parents[:-1])
    ]


def find_files(search: Search) -> list[SourceFile]:
    """Return the source's files, each once, with paths that differ."""
    files: dict[str, SourceFile] = {}
    for number, entry in enumerate(search.source.path or []):
        expand = partial(_expand, search, number, entry)
        for file in retrying(expand, f"listing source {search.name!r}"):
            if files.setdefault(file.location, file) is not file:
                search.findings.notes.append(
                    f"{file.whole.path} is listed twice, and is read once."
                )
    distinct = _without_links(list(files.values()), search.findings)
    if not (search.source.stated_format and search.source.stated_format.is_one_row):
        search.findings.extend(doubts.of_copies({f.as_written: f.whole.size for f in distinct}))
    return _with_unique_paths(distinct)


def _without_links(files: list[SourceFile], findings: Findings) -> list[SourceFile]:
    """Keep one of several names for a file: the first that is no link."""
    names = Counter(file.inode for file in files if file.inode and file.whole.size)
    shared = [file for file in files if names[file.inode] > 1]  # type: ignore[index]
    first: dict[Any, SourceFile] = {}
    for file in sorted(shared, key=lambda file: os.path.realpath(file.location) != file.location):
        # Some mounts give all files one inode.
        is_hard = os.stat(file.location).st_nlink > 1
        first.setdefault(file.inode if is_hard else os.path.realpath(file.location), file)
    if links := set(shared) - set(first.values()):
        paths = sorted(file.whole.path for file in links)
        findings.notes.append(f"Passed over as links to files that are read once: {some(paths)}.")
        return [file for file in files if file not in links]
    return files


def _expand(search: Search, number: int, entry: str) -> list[SourceFile]:
    name, folder = search.name, search.folder
    location = locate(entry, folder)
    if storage.is_http(location) and "*" in urlsplit(location).path:
        raise RecipeError(f"Source {name!r}: a web server cannot be searched. List each URL.")
    with storage.explaining(location):
        parts, depth = entry.rstrip("/").split("/"), 0
        below: Infos = {}
        literal = storage.is_http(location) or os.path.lexists(location)
        if by_prefix := _by_prefix(search.source, location):
            member = by_prefix[0].rpartition("/")[2]
            whole = whole_piece(name, search.source, member, *by_prefix)
            whole = replace(whole, entry=number, depth=1, member=member)
            written = _as_written(entry, 1, member)
            _ask_of_masks_beside(search, by_prefix[0])
            return [SourceFile(by_prefix[0], whole, written, by_prefix[1].get("inode"))]
        if not literal and _WILDCARD.search(entry):
            first = next(
                place
                for place, part in enumerate(parts)
                if _WILDCARD.search(part)
                and not os.path.isdir(locate("/".join(parts[: place + 1]), folder))
            )
            depth = len(parts) - first
        elif not (below := _below(search, location)) and (info := _file_info(location)) is not None:
            path = _shown_path(location).rpartition("/")[2]
            whole = replace(whole_piece(name, search.source, path, location, info), entry=number)
            _ask_of_masks_beside(search, location)
            return [SourceFile(location, whole, _as_written(entry, 0, ""), info.get("inode"))]
        root, pattern = location_of(entry, folder, depth, ""), "/".join(parts[len(parts) - depth :])
        files = []
        for member, listed in _members(search, location, root, pattern, below).items():
            location = f"{root.rstrip('/')}/{member}"
            info = listed if "size" in listed else _local_info(location)
            place = {"entry": number, "depth": depth, "member": member}
            place |= {"logged_folders": listed.get(_LOGGED)}
            whole = whole_piece(name, search.source, member, location, info, **place)
            written = _as_written(entry, depth, member)
            files.append(SourceFile(location, whole, written, info.get("inode")))
        return files


def _below(search: Search, location: str) -> Infos:
    """List a bucket's path that looks like a folder. Asking first if it is one costs as much."""
    if not location.startswith(("s3://", "s3a://", *AZURE)) or "." in location.rpartition("/")[2]:
        return {}
    return _list(location, None, "", search.store_root)


def _by_prefix(source: Source, location: str) -> tuple[str, dict[str, Any]] | None:
    """Return the file of tokens that a prefix or an index stands for, as in Megatron's `--data-
    path`.
    """
    format = source.stated_format
    if not isinstance(format, TokenFormat) or location.endswith((format.suffix, "/")):
        return None
    file = location.removesuffix(".idx") + format.suffix
    return (file, info) if (info := _file_info(file)) else None


def _ask_of_masks_beside(search: Search, location: str) -> None:
    """Look for masks in the folder of one local file of tokens."""
    if isinstance(search.source.stated_format, TokenFormat) and storage.is_local(location):
        folder, _, name = location.rpartition("/")
        with suppress(PermissionError):
            beside = [entry.name for entry in os.scandir(folder) if entry.is_file()]
            _ask_of_masks(search, [name], beside, lambda n: _local_info(f"{folder}/{n}")["size"])


def _ask_of_masks(search: Search, tokens: list[str], names: list[str], size_of: SizeOf) -> None:
    if isinstance(format := search.source.stated_format, TokenFormat):
        known = {other for name in tokens for other in format.companions(name)}
        others = [name for name in names if name not in known and not name.endswith(".idx")]
        search.findings.extend(doubts.of_masks(tokens, others, size_of))


def _members(search: Search, location: str, root: str, pattern: str, known: Infos) -> Infos:
    """Return the data files below `root`: those that match `pattern`, if there is one."""
    is_shallow = pattern and "**" not in pattern
    depth = pattern.count("/") + 1 if is_shallow else None
    infos = known or _list(root, depth, pattern, search.store_root)
    names = matching(pattern, sorted(infos)) if pattern else sorted(infos)
    if is_shallow and not names and "." not in pattern.rpartition("/")[2]:
        infos = _list(root, None, pattern, search.store_root)  # the glob may match folders
        names = matching(pattern, sorted(infos))
    if names := _holding_rows(search, root.rstrip("/"), pattern, names, infos):
        return {name: infos[name] for name in names}
    near = root
    while storage.is_local(near) and not os.path.isdir(near):
        near = os.path.dirname(near)
    held = sorted(os.listdir(near) if storage.is_local(near) else infos)
    raise DataError(
        f"Source {search.name!r}: no data file matches {location}; "
        f"{near} holds {some(held) or 'nothing'}. Mend `path`, or set "
        "`format:` if the extensions are unusual."
    )


def _holding_rows(
    search: Search, root: str, pattern: str, names: list[str], infos: Infos
) -> list[str]:
    source, findings = search.source, search.findings
    has_split = names and source.given("split")

    def size_of(name: str) -> int:
        known = infos[name] if "size" in infos[name] else _local_info(f"{root}/{name}")
        return int(known["size"] or 0)

    if not pattern and (saved := _saved_files(search, root, names)) is not None:
        return saved
    if storage.is_local(root):  # a broken link with no extension may stand for a whole folder
        for name in (name for name in names if "." not in name.rpartition("/")[2]):
            _local_info(f"{root}/{name}")
    names = folders.without_own_objects(root, names, infos, findings)
    if source.stated_format and source.stated_format.is_one_row:
        names = data_files(source, names, pattern, findings)
        return (
            named_split(search.name, source, names, not pattern, findings) if has_split else names
        )
    if not pattern:
        folders.refuse_other_tables(root, names)
    names, logged = folders.without_dead_files(
        root, names, infos, lambda log: sorted(_list(log, 2, "", None))
    )
    for name, logged_folders in logged.items():
        infos[name] = infos[name] | {_LOGGED: logged_folders}
    names = data_files(source, names, pattern, findings, root, size_of)
    if has_split:
        names = named_split(search.name, source, names, not pattern, findings)
    else:
        is_trained = search.view == "training"
        trained = without_held_out(
            source, names, not pattern, findings if is_trained else Findings(), size_of
        )
        search.held_out.extend(set(names) - set(trained))
        names = trained if is_trained else names
    findings.extend(doubts.of_series(names, infos))
    if not pattern:
        findings.extend(doubts.of_lost_parts(names, infos))
    _ask_of_masks(search, names, [*infos], size_of)
    return names


def _saved_files(search: Search, root: str, names: list[str]) -> list[str] | None:
    """Return the files of a `save_to_disk` folder: of its split, or for a benchmark of all."""
    source = search.source
    splits = [] if source.given("split") else folders.saved_splits(names)
    search.held_out.extend(split for split in splits if split != source.split)
    if search.view != "whole" or not splits:
        return folders.saved_split(search.name, source, root, names)
    sources = (source.model_copy(update={"split": split}) for split in splits)
    return [
        name for one in sources for name in folders.saved_split(search.name, one, root, names) or []
    ]


def whole_piece(
    name: str, source: Source, path: str, location: str, info: dict[str, Any], **place: Any
) -> Piece:
    format = source.stated_format or format_of(path)
    if format is None:
        of_rows = formats_where(lambda format: not (format.holds_tokens or format.is_one_row))
        of_tokens = formats_where(lambda format: format.holds_tokens)
        raise RecipeError(
            f"Source {name!r}: the extension of {path} names no format. Set `format:` to files "
            f"(a document each) or one of {', '.join(of_rows)}; or for tokens, to one of "
            f"{', '.join(of_tokens)}."
        )
    if path != path.encode(errors="replace").decode():
        raise DataError(f"Source {name!r}: the file name {path!r} is not UTF-8. Rename the file.")
    version = storage.version_of(location, info)
    if version and (format.holds_tokens or format.companions(location)):
        with storage.explaining(location):
            version = format.version(location)
    return Piece(path, 0, info.get("size") or 0, "", format.name, version=version, **place)


def _shown_path(location: str) -> str:
    if storage.is_http(location):
        return unquote(without_credentials(location).partition("?")[0].partition("://")[2])
    return without_credentials(location).rpartition("://")[2]


def _as_written(entry: str, depth: int, member: str) -> str:
    if not storage.is_local(entry.removeprefix("file://")):
        return _shown_path(location_of(entry, Path(), depth, member))
    return os.path.normpath(os.path.join(entry.removeprefix("file://"), *[".."] * depth, member))


def _file_info(location: str) -> dict[str, Any] | None:
    """Return the description of a file, or None if `location` is not one."""
    if storage.is_local(location):
        if os.path.isdir(location) or not os.path.lexists(location):
            return None
        info = _local_info(location)
        if not os.path.isfile(location):
            raise DataError(f"{location} is a pipe or a device. Save its content to a file.")
        return info
    filesystem, path = storage.filesystem_of(location)
    try:
        info = dict(filesystem.info(path))
    except FileNotFoundError:
        if storage.is_http(location):
            raise
        return None
    return info if info["type"] == "file" else None


def _local_info(location: str) -> dict[str, Any]:
    try:
        status = os.stat(location)
    except OSError:
        if not os.path.islink(location):
            raise
        raise DataError(
            f"{location} is a broken link, to {os.readlink(location)}. Mend it or remove it."
        ) from None
    return {"size": status.st_size, "inode": (status.st_dev, status.st_ino)}


def _list(root: str, depth: int | None, pattern: str, store_root: str | None) -> Infos:
    if storage.is_local(root):
        if not os.path.isdir(root):
            return {}
        store = os.path.realpath(store_root) if store_root else ""
        return {name: {} for name in _walk(root, depth, names_hidden(pattern), {store}, True)}
    filesystem, path = storage.filesystem_of(root)
    prefix = f"{path.rstrip('/')}/"
    inside = f"{store_root.rstrip('/')}/" if store_root else "\0"
    return {
        name[len(prefix) :]: info
        for name, info in find_remote(filesystem, path, depth).items()
        if name.startswith(prefix) and not name.endswith("/")
        if root.startswith(inside)
        or not f"{root.rstrip('/')}/{name[len(prefix) :]}".startswith(inside)
    }


def _walk(folder: str, depth: int | None, hidden: bool, skip: set[str], top: bool) -> Iterator[str]:
    """Yield the files below a folder.

    Links are followed, but not into `skip`. Errors are raised.
    """
    real = os.path.realpath(folder)
    if real in skip and not top:
        return
    with os.scandir(folder) as scan:
        entries = list(scan)
    for entry in entries:
        if not entry.is_dir():
            if entry.is_file() or entry.is_symlink():  # a broken link fails later, by name
                yield entry.name
        elif depth != 1 and (hidden or not entry.name.startswith(".")):
            below = _walk(entry.path, depth and depth - 1, hidden, skip | {real}, False)
            yield from (f"{entry.name}/{name}" for name in below)


def _with_unique_paths(files: list[SourceFile]) -> list[SourceFile]:
    """Give the files paths that differ.

    Clashing paths take as many of the folders that the recipe names as tell them apart.
    """
    paths = [file.whole.path for file in files]
    if len(set(paths)) == len(paths):
        return files
    while True:
        counts, before = Counter(paths), list(paths)
        for place, path in enumerate(before):
            if counts[path] > 1:
                parts = files[place].as_written.strip("/").split("/")
                paths[place] = "/".join(parts[-path.count("/") - 2 :])
        if paths == before:
            break
    return [  # URLs may differ only in their queries
        replace(file, whole=replace(file.whole, path=f"{path}#{n}" if counts[path] > 1 else path))
        for n, (file, path) in enumerate(zip(files, paths, strict=True))
    ]

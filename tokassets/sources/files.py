"""Expands a source's files, folders, globs and URLs into the files that hold its data."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

import orjson

from tokassets.core.errors import DataError, RecipeError, retrying, without_credentials
from tokassets.core.settings import locate
from tokassets.core.store import find_remote
from tokassets.sources import storage
from tokassets.sources.formats import format_of
from tokassets.sources.pieces import Piece
from tokassets.sources.settings import Source

_WILDCARD = re.compile(r"[*?[]")
_SIDECAR = re.compile(
    r"(readme|licen[cs]e)(\.(md|txt|rst))?|(croissant|state|dataset_(info|infos|dict))\.json"
    r"|_success|_(common_)?metadata|thumbs\.db|desktop\.ini|tokassets\.yaml",
    re.IGNORECASE,
)
Infos = dict[str, dict[str, Any]]  # what the file system says of each file, by its name


@dataclass(frozen=True)
class SourceFile:
    location: str
    whole: Piece
    as_written: str = ""  # its path as the recipe spells it, so with no folder above the recipe's


def location_of(entry: str, folder: Path, depth: int, member: str) -> str:
    """`member` below a source's path, less the last `depth` parts of that path."""
    if depth:
        parts = entry.rstrip("/").split("/")[:-depth]
        entry = "/".join(parts) or ("/" if parts else ".")
    root = locate(entry, folder)
    return f"{root.rstrip('/')}/{member}" if member else root


def some(names: list[str]) -> str:
    more = f" and {len(names) - 8:,} more" if len(names) > 8 else ""
    return ", ".join(names[:8]) + more


def matching(pattern: str, names: list[str]) -> list[str]:
    """The names that a glob matches, itself or by a folder above them."""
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


def find_files(
    name: str, source: Source, folder: Path, store_root: str | None, warnings: list[str]
) -> list[SourceFile]:
    """The source's files, each once, with paths that differ."""
    files: dict[str, SourceFile] = {}
    for number, entry in enumerate(source.path or []):
        expand = partial(_expand, name, source, number, entry, folder, store_root, warnings)
        for file in retrying(expand, f"listing source {name!r}"):
            if files.setdefault(file.location, file) is not file:
                warnings.append(f"{file.whole.path} is listed more than once, and is read once.")
    return _with_unique_paths(list(files.values()))


def _expand(
    name: str,
    source: Source,
    number: int,
    entry: str,
    folder: Path,
    store_root: str | None,
    warnings: list[str],
) -> list[SourceFile]:
    location = locate(entry, folder)
    if storage.is_http(location) and "*" in urlsplit(location).path:
        raise RecipeError(f"Source {name!r}: a web server cannot be searched. List each URL.")
    with storage.explaining(location):
        parts, depth = entry.rstrip("/").split("/"), 0
        literal = storage.is_http(location) or os.path.exists(location)
        if not literal and _WILDCARD.search(entry):
            first = next(
                place
                for place, part in enumerate(parts)
                if _WILDCARD.search(part)
                and not os.path.isdir(locate("/".join(parts[: place + 1]), folder))
            )
            depth = len(parts) - first
        elif (info := _file_info(location)) is not None:
            path = _shown_path(location).rpartition("/")[2]
            whole = whole_piece(name, source, path, location, info)
            return [SourceFile(location, replace(whole, entry=number), _as_written(entry, 0, ""))]
        root, pattern = location_of(entry, folder, depth, ""), "/".join(parts[len(parts) - depth :])
        infos = _list(root, depth if depth and "**" not in pattern else None, pattern, store_root)
        names = matching(pattern, sorted(infos)) if depth else sorted(infos)
        if depth and not names and "**" not in pattern and "." not in parts[-1]:
            infos = _list(root, None, pattern, store_root)  # the glob may match folders
            names = matching(pattern, sorted(infos))
        if not depth:
            names = _saved_data_set(name, source, root, names)
        names = data_files(source, names, pattern, warnings)
        if not names:
            near = root
            while storage.is_local(near) and not os.path.isdir(near):
                near = os.path.dirname(near)
            held = sorted(os.listdir(near) if storage.is_local(near) else infos)
            raise DataError(
                without_credentials(
                    f"Source {name!r}: no data file matches {location} ; {near} holds "
                    f"{some(held) or 'nothing'}. Mend `path`, or set `format:` if the extensions "
                    "are unusual."
                ).replace(" ; ", "; ")
            )
        files = []
        for member in names:
            location = location_of(entry, folder, depth, member)
            info = infos[member] or {"size": os.path.getsize(location)}
            whole = whole_piece(name, source, member, location, info)
            whole = replace(whole, entry=number, depth=depth, member=member)
            files.append(SourceFile(location, whole, _as_written(entry, depth, member)))
        return files


def whole_piece(name: str, source: Source, path: str, location: str, info: dict[str, Any]) -> Piece:
    format = source.format or format_of(path)
    if format is None:
        raise RecipeError(
            f"Source {name!r}: the extension of {path} names no format. Set `format:` to files "
            "(a document each), lines, jsonl, json, csv, tsv, parquet or arrow."
        )
    if path != path.encode(errors="replace").decode():
        raise DataError(f"Source {name!r}: the file name {path!r} is not UTF-8. Rename the file.")
    version = storage.version_of(location, info)
    return Piece(path, 0, info.get("size") or 0, "", format, version=version)


def _shown_path(location: str) -> str:
    if storage.is_http(location):
        return unquote(without_credentials(location).partition("?")[0].partition("://")[2])
    return without_credentials(location).rpartition("://")[2]


def _as_written(entry: str, depth: int, member: str) -> str:
    if not storage.is_local(entry.removeprefix("file://")):
        return _shown_path(location_of(entry, Path(), depth, member))
    return os.path.normpath(os.path.join(entry.removeprefix("file://"), *[".."] * depth, member))


def _file_info(location: str) -> dict[str, Any] | None:
    """None unless `location` is a file."""
    if storage.is_local(location):
        if os.path.isdir(location) or not os.path.exists(location):
            return None
        if not os.path.isfile(location):
            raise DataError(f"{location} is a pipe or a device. Save its content to a file.")
        return {"size": os.path.getsize(location)}
    filesystem, path = storage.filesystem_of(location)
    try:
        info: dict[str, Any] = filesystem.info(path)
    except FileNotFoundError:
        if storage.is_http(location):
            raise
        return None
    return info if info["type"] == "file" else None


def _list(root: str, depth: int | None, pattern: str, store_root: str | None) -> Infos:
    if storage.is_local(root):
        if not os.path.isdir(root):
            return {}
        store = os.path.realpath(store_root) if store_root else ""
        return {name: {} for name in _walk(root, depth, _names_hidden(pattern), {store}, True)}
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
    """Follows links, but not into `skip`: the store and the folders above. Errors are raised."""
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


def _names_hidden(pattern: str) -> bool:
    return any(part.startswith(".") for part in pattern.split("/"))


def _saved_data_set(name: str, source: Source, root: str, names: list[str]) -> list[str]:
    """Of a `save_to_disk` folder, only the split's own files: not other splits, nor caches."""
    prefix = ""
    if "dataset_dict.json" in names:
        prefix = f"{source.split}/"
        if f"{prefix}state.json" not in names:
            splits = [item.split("/")[0] for item in names if item.endswith("/state.json")]
            raise RecipeError(
                f"Source {name!r} has no split {source.split!r}. Set `split:` to one of "
                f"{some(splits)}."
            )
    elif not {"state.json", "dataset_info.json"} <= set(names):
        if source.given("split"):
            raise RecipeError(
                f"Source {name!r}: `split` needs `hub` or a `save_to_disk` folder. Remove it, and "
                "name the split's files in `path`."
            )
        return names
    state = without_credentials(f"{root}/{prefix}state.json")
    with storage.open_stored(f"{root}/{prefix}state.json") as file:
        try:
            items = orjson.loads(file.read())["_data_files"]
            listed = [prefix + item["filename"] for item in items]
        except (ValueError, KeyError, TypeError):
            raise DataError(f"{state} is damaged. Save the data set again.") from None
    if missing := sorted(set(listed) - set(names)):
        raise DataError(f"{state} lists {some(missing)}, which is missing. Copy it again.")
    return listed


def data_files(source: Source, names: list[str], pattern: str, warnings: list[str]) -> list[str]:
    """`names` less what is not data, which is reported in `warnings`."""
    passed: dict[str, list[str]] = defaultdict(list)
    kept = []
    for name in names:
        # `**/*.md` as documents means the READMEs too.
        asked = source.format == "files" and PurePosixPath(pattern).suffix
        if (_names_hidden(name) and not _names_hidden(pattern)) or "__MACOSX/" in name:
            passed["hidden"].append(name)
        elif _SIDECAR.fullmatch(name.rpartition("/")[2]) and not asked:
            passed["describing the data"].append(name)
        elif not (source.format or format_of(name)):
            passed["of no known format (`format:` would read them)"].append(name)
        else:
            kept.append(name)
    if not source.format and any(format_of(name) != "lines" for name in kept):
        passed["plain text beside structured data"] = [n for n in kept if format_of(n) == "lines"]
        kept = [name for name in kept if format_of(name) != "lines"]
    warnings += [f"Passed over as {why}: {some(files)}." for why, files in passed.items() if files]
    return kept


def _with_unique_paths(files: list[SourceFile]) -> list[SourceFile]:
    """Clashing paths take as many of the folders that the recipe names as tell them apart."""
    paths = [file.whole.path for file in files]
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

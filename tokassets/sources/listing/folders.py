"""Which files of a folder hold its rows, as the tool that wrote the folder would read it."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

import orjson

from tokassets.base.errors import DataError, RecipeError
from tokassets.sources import storage
from tokassets.sources.decoding import has_compressed_name
from tokassets.sources.formats.base import format_of
from tokassets.sources.formats.parquet import Parquet
from tokassets.sources.formats.token_files import TokenFormat
from tokassets.sources.listing import delta
from tokassets.sources.settings import Source
from tokassets.store.manifest import MANIFEST

_SIDECAR = re.compile(
    r"(readme|licen[cs]e)(\.(md|txt|rst))?|(croissant|state|dataset_(info|infos|dict))\.json"
    r"|_success|_(started|committed)_\d+|_(common_)?metadata|thumbs\.db|desktop\.ini"
    r"|tokassets\.yaml",
    re.IGNORECASE,
)
_OTHER_TABLES = {
    "Iceberg": r"(^|/)metadata/[^/]+\.metadata\.json$",
    "Hudi": r"_\d+-\d+-\d+_\d{14,17}\.parquet$",
    "Spark streaming": r"(^|/)_spark_metadata/",
}
_LOCATED = ("data_args.json", "sae_lens.json")  # in an export, and not in its manifest
_OWN_FOLDER = re.compile(r"(.*/)?([0-9a-f]{32})/")
_OWN_FILE = re.compile(
    r"(train|validation)\w*_\d{5}\.jsonl\.gz|data/(train|validation)\w*-\d{5}-of-\d{5}\.parquet"
)


def some(names: list[str], most: int = 8) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def names_hidden(path: str) -> bool:
    return any(part.startswith(".") for part in path.split("/"))


def partition_fields(folders: list[str]) -> dict[str, Any]:
    """Return what folders such as `lang=en` say of their rows, with plain whole numbers as
    numbers.
    """
    fields: dict[str, Any] = {}
    for name, _, value in (folder.partition("=") for folder in folders if "=" in folder):
        is_null = value == "__HIVE_DEFAULT_PARTITION__"
        is_whole = re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value)
        fields[unquote(name)] = None if is_null else int(value) if is_whole else unquote(value)
    return fields


def data_files(source: Source, names: list[str], pattern: str, warnings: list[str]) -> list[str]:
    """Return `names` less what is not data. Any that could have been is reported in `warnings`."""
    stated = source.stated_format
    if isinstance(stated, TokenFormat):
        names = _token_files(stated, names, warnings)
    are_documents = stated is not None and stated.is_one_row
    passed: dict[str, list[str]] = defaultdict(list)
    kept = []
    # `**/*.md` as documents means the READMEs too.
    asked = are_documents and PurePosixPath(pattern).suffix
    saved = {name.removesuffix("state.json") for name in names if name.endswith("state.json")}
    is_sparks = not are_documents and any(n.endswith("_SUCCESS") for n in names)
    for name in names:
        base, format = name.rpartition("/")[2], stated or format_of(name)
        if base.startswith("cache-") and name.removesuffix(base) in saved:
            continue
        if "__MACOSX/" in name or base.startswith("._") or re.fullmatch(r"\..*\.crc", base):
            continue
        if names_hidden(name) and not names_hidden(pattern):
            passed["hidden"] += [name] if format else []
        elif _SIDECAR.fullmatch(base) and not asked:
            passed["describing the data"] += [name] if are_documents else []
        elif not format:
            passed["of no known format (`format:` would read them)"].append(name)
        elif _is_scratch(name, pattern, is_sparks or isinstance(format, Parquet)):
            passed["unfinished or private, as Spark and pyarrow take a leading _"].append(name)
        else:
            kept.append(name)
    plain = {name for name in kept if (format := format_of(name)) and format.is_plain_text}
    if not stated and len(plain) < len(kept):
        passed["plain text beside structured data"] = [name for name in kept if name in plain]
        kept = [name for name in kept if name not in plain]
    warnings += [f"Passed over as {why}: {some(files)}." for why, files in passed.items() if files]
    return kept


def _token_files(format: TokenFormat, names: list[str], warnings: list[str]) -> list[str]:
    """Return the files that hold ids, and not their indexes and masks."""
    files = [name for name in names if name.endswith(format.suffix)]
    beside = {other for name in files for other in format.companions(name)}
    rest = [name for name in names if name not in beside and not names_hidden(name)]
    orphan = re.compile(r"(\.idx|\.ds\.index|labels_mask[^/]*\.npy)$")
    if files and (orphans := [name for name in rest if orphan.search(name)]):
        raise DataError(
            f"The tokens that go with {some(orphans)} are missing, or not `format: {format.name}`. "
            "Copy them too, or name the other files in `path`."
        )
    known = (format.suffix, ".json", ".md", ".yaml")
    if passed := [name for name in rest if not name.endswith(known)]:
        warnings.append(f"Passed over as not of `format: {format.name}`: {some(passed)}.")
    return [name for name in files if name not in beside]


def _is_scratch(name: str, pattern: str, is_sparks: bool) -> bool:
    if "/_" not in f"/{name}" or "/_" in f"/{pattern}":
        return False
    parts = [part for part in name.split("/") if part.startswith("_") and "=" not in part]
    return "_temporary" in parts or (is_sparks and bool(parts))


def _manifest_at(location: str) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty one if it holds anything else."""
    with suppress(ValueError, TypeError), storage.open_stored(location) as file:
        return {**orjson.loads(file.read())}
    return {}


def without_own_objects(
    root: str, names: list[str], listed: Collection[str], warnings: list[str]
) -> list[str]:
    """Return `names` less the exports, whole or unfinished, and the other objects that tokassets
    wrote.

    If `root` is itself an export, those are the files beside its data.
    """
    top = _manifest_at(f"{root}/{MANIFEST}") if MANIFEST in listed else {}
    if str(top.get("kind")).startswith("exports/"):
        beside = {
            MANIFEST,
            *_LOCATED,
            *(n for n in top.get("files", ()) if n.endswith((".json", ".jinja"))),
        }
        names = [name for name in names if name not in beside]
    folders = {name: match for name in listed if (match := _OWN_FOLDER.match(name))}
    ours = set()
    for name, match in folders.items():
        is_manifest = name == match[0] + MANIFEST
        if is_manifest and _manifest_at(f"{root}/{name}").get("fingerprint") == match[2]:
            ours.add(match[0])
    alike = {match[0] for name, match in folders.items() if _OWN_FILE.fullmatch(name, match.end())}
    if unfinished := sorted(alike - ours):
        warnings.append(
            f"Passed over as unfinished exports of tokassets: {some(unfinished)}. Name them in "
            "`path` if they are data."
        )
    ours |= alike
    return [name for name in names if name not in folders or folders[name][0] not in ours]


def without_dead_files(
    root: str, names: list[str], listed: Collection[str], files_in: Callable[[str], list[str]]
) -> list[str]:
    """Return `names` less the logs of Delta tables and the files that those have replaced.

    `listed` is all that is known to be below `root`, which may be a partition of a table.
    """
    tables = {name.partition(f"{delta.LOG}/")[0] for name in listed if f"{delta.LOG}/" in name}
    files = defaultdict(list)  # by the innermost table that they could belong to
    for name in (name for name in names if name.endswith(".parquet")):
        above = [name[: match.end()] for match in re.finditer("^|/", name)]
        folder_of = re.sub(r"([^/]*=[^/]*/)*[^/]*$", "", name)
        files[next((table for table in reversed(above) if table in tables), folder_of)].append(name)
    dead = {name for name in names if f"{delta.LOG}/" in name}
    for table in sorted({*tables, *files}):
        folder = re.sub(r"(/[^/]*=[^/]*)*/*$", "", f"{root}/{table}")
        if not (log := files_in(f"{folder}/{delta.LOG}")):
            continue
        live = {f"{folder}/{path}" for path in delta.live_files(folder, log)}
        dead.update(name for name in files[table] if f"{root}/{name}" not in live)
        if f"{table}{delta.LOG}/{log[0]}" in listed and (
            gone := sorted(path for path in live if path[len(root) + 1 :] not in listed)
        ):
            raise DataError(f"The Delta log lists {some(gone)}, which is missing. Copy it again.")
    return [name for name in names if name not in dead]


def refuse_other_tables(root: str, names: list[str]) -> None:
    for kind, pattern in _OTHER_TABLES.items():
        if marker := next(filter(re.compile(pattern).search, names), None):
            raise DataError(
                f"{root} holds a table written by {kind} ({marker}), whose "
                "files may hold replaced or deleted rows. Write its rows to plain Parquet; or, if "
                "all are live, name them with a glob such as `data/**/*.parquet`."
            )


def saved_split(name: str, source: Source, root: str, names: list[str]) -> list[str] | None:
    """Return the files of one split of a `save_to_disk` folder, without its caches."""
    prefix = ""
    if "dataset_dict.json" in names:
        prefix = f"{source.split}/"
        if f"{prefix}state.json" not in names:
            splits = [item.split("/")[0] for item in names if item.endswith("/state.json")]
            raise no_split(name, source, splits)
    elif not {"state.json", "dataset_info.json"} <= set(names):
        return None
    state = f"{root}/{prefix}state.json"
    with storage.open_stored(state) as file:
        try:
            items = orjson.loads(file.read())["_data_files"]
            listed = [prefix + item["filename"] for item in items]
        except (ValueError, KeyError, TypeError):
            raise DataError(f"{state} is damaged. Save the data set again.") from None
    if missing := sorted(set(listed) - set(names)):
        raise DataError(f"{state} lists {some(missing)}, which is missing. Copy it again.")
    return listed


def no_split(name: str, source: Source, splits: list[str]) -> RecipeError:
    remedy = f"Set `split:` to one of {some(splits)}"
    if not splits:
        remedy = "Remove `split`, and name the split's files in `path`"
    return RecipeError(f"Source {name!r} has no split {source.split!r}. {remedy}.")


def warn_of_copies(names: list[str], warnings: list[str]) -> None:
    """Warn of files that seem to be copies.

    One data set is often kept in two formats, or both compressed and not.
    """
    by_stem = defaultdict(list)
    for name in names:
        if format_of(name):
            by_stem[name.rsplit(".", 1 + has_compressed_name(name))[0]].append(name)
    if copies := [" = ".join(group) for group in by_stem.values() if len(group) > 1]:
        warnings.append(
            f"Files that differ only in their extensions are all read: {some(copies)}. If they "
            "hold the same rows, name one kind in `path`, as in `data/*.parquet`."
        )

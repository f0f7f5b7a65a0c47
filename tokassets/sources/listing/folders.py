"""Which files of a folder hold its rows, as the tool that wrote the folder would read it."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

import orjson

from tokassets.base.errors import DataError, RecipeError
from tokassets.base.findings import NOTABLE_SHARE, Findings
from tokassets.base.printable import some
from tokassets.sources import storage
from tokassets.sources.formats.base import format_of
from tokassets.sources.formats.parquet import Parquet
from tokassets.sources.formats.token_files import TokenFormat
from tokassets.sources.listing import delta, doubts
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
_LEAST_CORPUS_BYTES = 4096  # less plain text is somebody's notes
_TOKENS = (".bin", ".npy", ".ds")
_LOCATED = ("data_args.json", "sae_lens.json")  # in an export, and not in its manifest
_OWN_FOLDER = re.compile(r"(.*/)?([0-9a-f]{32})/")
_OWN_FILE = re.compile(
    r"(train|validation)\w*_\d{5}\.jsonl\.gz|data/(train|validation)\w*-\d{5}-of-\d{5}\.parquet"
)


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


def data_files(
    source: Source,
    names: list[str],
    pattern: str,
    findings: Findings,
    root: str | None = None,
    size_of: doubts.SizeOf = lambda name: 0,
) -> list[str]:
    """Return `names`, which are below `root`, less what is not data. `findings` gets the others."""
    stated = source.stated_format
    if isinstance(stated, TokenFormat):
        names = _token_files(stated, names, findings)
    unknown = []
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
            unknown.append(name)
        elif _is_scratch(name, pattern, is_sparks or isinstance(format, Parquet)):
            passed["unfinished or private, as Spark and pyarrow take a leading _"].append(name)
        else:
            kept.append(name)
    plain = {name for name in kept if (format := format_of(name)) and format.is_plain_text}
    if not stated and len(plain) < len(kept):
        kept = [name for name in kept if name not in plain]
        size = sum(map(size_of, plain))
        if size > _LEAST_CORPUS_BYTES and size > NOTABLE_SHARE * sum(map(size_of, kept)):
            why, remedy = "as plain text beside structured data", "Give them a source of their own."
            findings.questions.append(doubts.unread(why, [*plain], remedy))
        else:
            passed["plain text beside structured data"] = sorted(plain)
    findings.extend(doubts.of_unknown_format(root, unknown, kept))
    findings.notes += [
        f"{len(files):,} files are passed over as {why}: {some(files)}."
        for why, files in passed.items()
        if files
    ]
    return kept


def _token_files(format: TokenFormat, names: list[str], findings: Findings) -> list[str]:
    """Return the files that hold ids, and not their indexes and masks."""
    files = [name for name in names if name.endswith(format.suffix)]
    files = files or [name for name in names if name.endswith(format.other_suffixes)]
    beside = {other for name in files for other in format.companions(name)}
    rest = [name for name in names if name not in beside and not names_hidden(name)]
    orphan = re.compile(r"(\.idx|\.ds\.index|labels_mask[^/]*\.npy)$")
    if files and (orphans := [name for name in rest if orphan.search(name)]):
        raise DataError(
            f"The tokens that go with {some(orphans)} are missing, or not `format: {format.name}`. "
            "Copy them too, or name the other files in `path`."
        )
    known = (format.suffix, ".json", ".md", ".yaml")
    if passed := [name for name in rest if not name.endswith(known) and name not in files]:
        parts = [name for name in passed if f"{format.suffix}." in name or name.endswith(_TOKENS)]
        if parts := [name for name in parts if not doubts.is_beside_data(name)]:
            why = f"since they are not named as `format: {format.name}` needs"
            findings.questions.append(doubts.unread(why, parts, "Name the others in `path`."))
        else:
            findings.notes.append(f"{len(passed):,} files hold no tokens: {some(passed)}.")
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
    root: str, names: list[str], listed: Collection[str], findings: Findings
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
        findings.notes.append(
            f"Passed over as unfinished exports of tokassets: {some(unfinished)}."
        )
    ours |= alike
    return [name for name in names if name not in folders or folders[name][0] not in ours]


def without_dead_files(
    root: str, names: list[str], listed: Collection[str], files_in: Callable[[str], list[str]]
) -> tuple[list[str], dict[str, str]]:
    """Return `names` less the logs of Delta tables and the files that those have replaced.

    Also return, for each live file whose path lacks its partition values, folders that spell them.
    `listed` is all that is known to be below `root`, which may be a part of a table.
    """
    tables = {name.partition(f"{delta.LOG}/")[0] for name in listed if f"{delta.LOG}/" in name}
    files = defaultdict(list)  # by the folder of the innermost table that they could belong to
    log_in = cache(lambda folder: files_in(f"{folder}/{delta.LOG}"))
    for name in (name for name in names if name.endswith(".parquet")):
        above = [name[: match.end()] for match in re.finditer("^|/", name)]
        if (table := next((table for table in reversed(above) if table in tables), None)) is None:
            table = re.sub(r"([^/]*=[^/]*/)*[^/]*$", "", name)
        files[table].append(name)
    dead, logged = {name for name in names if f"{delta.LOG}/" in name}, {}
    dead |= _overwritten(root, listed)
    for table in sorted({*tables, *files}):
        folder = f"{root}/{table}".rstrip("/")
        while not log_in(folder) and _may_be_in_a_table(folder):
            folder = folder.rpartition("/")[0]
        if not (log := log_in(folder)):
            continue
        live = {f"{folder}/{path}": at for path, at in delta.live_files(folder, log).items()}
        for name in files[table]:
            if f"{root}/{name}" not in live:
                dead.add(name)
            elif (folders := live[f"{root}/{name}"]) and not all(
                f"{part.partition('=')[0]}=" in f"{root}/{name}"[len(folder) :]
                for part in folders.split("/")
            ):
                logged[name] = folders
        if f"{table}{delta.LOG}/{log[0]}" in listed and (
            gone := sorted(path for path in live if path[len(root) + 1 :] not in listed)
        ):
            raise DataError(f"The Delta log lists {some(gone)}, which is missing. Copy it again.")
    return [name for name in names if name not in dead], logged


def _overwritten(root: str, listed: Collection[str]) -> set[str]:
    """Return the files that Databricks' records, `_committed_N`, say were replaced."""
    removed = set()
    for record in filter(None, map(re.compile(r"(.*/|)_committed_\w+").fullmatch, listed)):
        location = f"{root}/{record[0]}"
        with storage.explaining(location), storage.open_stored(location, seek=False) as file:
            content = file.read()
        with suppress(ValueError, KeyError, TypeError):  # other writers leave a bare marker
            removed |= {record[1] + name for name in orjson.loads(content)["removed"]}
    return removed


def _may_be_in_a_table(folder: str) -> bool:
    """Say whether a folder is named as a partition, or as a random prefix of a Delta table."""
    return re.search(r"[^/]/([^/]*=[^/]*|[A-Za-z0-9]{2})$", folder) is not None


def refuse_other_tables(root: str, names: list[str]) -> None:
    for kind, pattern in _OTHER_TABLES.items():
        if marker := next(filter(re.compile(pattern).search, names), None):
            raise DataError(
                f"{root} holds a table written by {kind} ({marker}), whose "
                "files may hold replaced or deleted rows. Write its rows to plain Parquet; or, if "
                "all are live, name them with a glob such as `data/**/*.parquet`."
            )


def saved_splits(names: list[str]) -> list[str]:
    """Return the splits of a folder that a `DatasetDict` was saved to."""
    is_saved = "dataset_dict.json" in names
    return [item.split("/")[0] for item in names if is_saved and item.endswith("/state.json")]


def saved_split(name: str, source: Source, root: str, names: list[str]) -> list[str] | None:
    """Return the files of one split of a `save_to_disk` folder, without its caches."""
    prefix = ""
    if "dataset_dict.json" in names:
        prefix = f"{source.split}/"
        if f"{prefix}state.json" not in names:
            raise no_split(name, source, saved_splits(names))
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

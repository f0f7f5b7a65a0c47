"""What a mixture records for later stages, and how they read it back.

The store keeps a copy of each list, so a line that is removed from the file still holds for the
rest of the run.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from tokassets.base.errors import DataError
from tokassets.base.settings import as_list, locate
from tokassets.mixtures.inheritance import BANS, BUCKET_DROP, bucket_drops, handed_on_by, is_list
from tokassets.mixtures.manifest import LISTS, HandedOn, MixtureManifest
from tokassets.mixtures.settings import Mixture
from tokassets.mixtures.usage import UsageManifest
from tokassets.recipe.stage import Project
from tokassets.sources import storage
from tokassets.sources.lists import NamedFile
from tokassets.store.files import Store


def copy_name(file: NamedFile) -> str:
    """Return where the store keeps a list. A table is told by its suffix."""
    suffix = PurePosixPath(file.name).suffix.lower()
    return f"{LISTS}/{file.digest}{suffix if re.fullmatch(r'[.][a-z0-9]+', suffix) else ''}"


def _with_lists(item: HandedOn, change: Callable[[str], str]) -> HandedOn:
    """Return an item of `keep` or `drop` with `change` applied to the path of each list."""
    [(name, condition)] = item.value.items()
    parts = [
        part | {"file": change(part["file"])} if is_list(part) else part
        for part in as_list(condition)
    ]
    return replace(item, value={name: parts if isinstance(condition, list) else parts[0]})


def to_record(
    project: Project,
    mixture: Mixture,
    files: Mapping[str, NamedFile],
    inherited: Sequence[HandedOn],
) -> list[HandedOn]:
    """Return what a mixture hands on. Its settings hold what it inherits, and `files` its lists."""
    by_location = {file.location: file for file in files.values()}
    copies = project.store.location(LISTS)
    items = []
    for item in handed_on_by(mixture):
        paths: dict[str, str] = {}

        def copied(path: str, paths: dict[str, str] = paths) -> str:
            name = copy_name(by_location[locate(path, project.folder)])
            if not path.startswith(f"{copies}/"):
                paths[name] = project.redact(path)
            return name

        is_condition = item.setting in ("keep", "drop")
        items.append(replace(_with_lists(item, copied), paths=paths) if is_condition else item)
    return items + [item for item in inherited if item.setting == BUCKET_DROP and item not in items]


def recorded_by(store: Store, mixture: MixtureManifest) -> list[HandedOn]:
    """Return what a built mixture hands on."""
    if mixture.format_version >= 4:
        return mixture.details.handed_on
    items = [*_of_an_old_mixture(mixture)]
    for reading in mixture.details.after:  # it inherited nothing, so each earlier stage counts
        folder = UsageManifest.load(store, reading).details.mixture
        older = _of_an_old_mixture(MixtureManifest.load(store, folder))
        items += [item for item in older if item.setting in (*BANS, BUCKET_DROP)]
    return items


def _of_an_old_mixture(mixture: MixtureManifest) -> Iterator[HandedOn]:
    """Yield the items of a manifest of format 3 or less. It has digests in place of its lists."""
    settings = mixture.settings.plain()
    buckets = {
        bucket["name"]: {"weight": 1, "sources": bucket["sources"], "drop": bucket.get("drop", {})}
        for bucket in settings.get("declared") or settings["buckets"]
    }
    given: dict[str, Any] = {n: settings[n] for n in ("keep", "drop", "dedup") if n in settings}
    if checked := mixture.settings.decontaminated:
        given["decontaminate"] = {"against": [*checked.against], "threshold": checked.threshold}
    for item in handed_on_by(Mixture.model_validate(given | {"sources": ["any"]})):
        is_condition = item.setting in ("keep", "drop")
        yield _with_lists(item, f"{LISTS}/".__add__) if is_condition else item
    yield from bucket_drops(buckets)
    if "excluded" in mixture.ledger.dropped:
        yield HandedOn("exclude", "exclude", None)


def with_present_lists(
    project: Project,
    mixture: Mixture,
    own_files: Mapping[str, NamedFile],
    items: Sequence[HandedOn],
) -> list[HandedOn]:
    """Return recorded items with their lists where they can be read.

    A `drop` has each list both as it was and as it is now. A `keep` has it as it is now.
    """
    own = {
        (rule.setting, listed.match, own_files[name].digest)
        for rule in mixture.rules()
        for name, listed in rule.files.items()
    }
    own_lists = {name for name, *_ in own}
    resolved = []
    for item in items:
        if item.setting == "keep" and item.value.keys() <= mixture.keep.keys():
            continue
        if not (copies := item.copies):
            resolved.append(item)
            continue
        [condition] = item.value.values()
        if item.setting == "keep":
            resolved.append(_with_lists(item, partial(_present, project, item)))
            continue
        [copy] = copies
        digest = _digest_in(copy)
        if (item.name, condition.get("match"), digest) in own:
            continue
        has_copy, has_moved = project.store.exists(copy), item.name in own_lists
        if item.paths and (_exists(project, item.paths[copy]) or not has_moved):
            path = _present(project, item, copy)
            resolved.append(_with_lists(item, {copy: path}.__getitem__))
            has_copy &= NamedFile.read(path, project.folder).digest != digest
        elif not (has_copy or has_moved):
            raise _lost(project, item, copy)
        if has_copy:
            resolved.append(_with_lists(item, project.store.location))
    return resolved


def _digest_in(copy: str) -> str:
    return copy.rpartition("/")[2].partition(".")[0]


def _exists(project: Project, path: str) -> bool:
    return storage.exists(locate(project.redact.restore(path), project.folder))


def _present(project: Project, item: HandedOn, copy: str) -> str:
    """Return the path that a list had. Refuse if it is no longer there, since it may have grown."""
    if (path := item.paths.get(copy)) and _exists(project, path):
        return project.redact.restore(path)
    if path or not project.store.exists(copy):
        raise _lost(project, item, copy)
    return project.store.location(copy)


def _lost(project: Project, item: HandedOn, copy: str) -> DataError:
    [name] = item.value
    was = f"the list {item.paths[copy]}, which is gone" if copy in item.paths else "a list"
    is_kept = project.store.exists(copy)
    kept = f" The store has it as it was, in {project.store.location(copy)}." if is_kept else ""
    return DataError(
        f"An earlier stage has `{item.name}` from {was}. Say where it is now, with "
        f"`{item.setting}: {{{name}: {{file: FILE}}}}`, or end it with `lift: [{item.name}]`.{kept}"
    )


def require_sound_copies(store: Store, files: Mapping[str, NamedFile]) -> None:
    for file in files.values():
        is_copy = file.location.startswith(f"{store.location(LISTS)}/")
        if is_copy and _digest_in(file.location) != file.digest:
            raise DataError(f"{file.location}, an earlier stage's list, is damaged. Restore it.")


def edited_lists(project: Project, items: Sequence[HandedOn], known: set[str]) -> Iterator[str]:
    """Name the recorded lists whose files have changed since, but for those at `known` places."""
    for copy, written in {c: path for item in items for c, path in item.paths.items()}.items():
        path = project.redact.restore(written)
        if locate(path, project.folder) not in known:
            file = NamedFile.read(path, project.folder)
            if file.digest != _digest_in(copy):
                yield f"{file.name} changed"

"""One build of an asset, as `KEY`, `KEY@NAME`, `KEY@PROJECT/NAME` or `KEY@FINGERPRINT` names it."""

import os
import re
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tokassets.base.errors import DataError, RecipeError
from tokassets.base.redaction import without_credentials
from tokassets.exports.format import ExportManifest
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.reading.stream import IndexManifest, RowsManifest
from tokassets.recipe.stage import Project
from tokassets.store.files import Store
from tokassets.store.leases import holding
from tokassets.store.manifest import MANIFEST, OBJECT_KINDS, Manifest
from tokassets.store.refs import Pin

_FINGERPRINT = re.compile("[0-9a-f]{32}")
_PIN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


@dataclass(frozen=True)
class Build:
    name: str  # as it was asked for
    key: str
    root: Store
    folder: str  # below `root`
    manifest: Any
    pin: Pin | None = None

    @property
    def location(self) -> str:
        return without_credentials(self.root.location(self.folder))

    def with_rows(self) -> RowsManifest:
        if not isinstance(self.manifest, RowsManifest):
            raise RecipeError(
                f"{self.key} has no rows to look at. Give a mixture, packing or export."
            )
        return self.manifest

    def indexes(self, store: Store) -> list[IndexManifest]:
        rows = self.with_rows()
        return indexes_of(store, rows.origin if isinstance(rows, ExportManifest) else rows.folder)


def indexes_of(store: Store, folder: str) -> list[IndexManifest]:
    """Return an index and those that its rows come through, the mixture last, or none at all."""
    indexes = []
    while index := IndexManifest.read(store, folder):
        indexes.append(index)
        if isinstance(index, MixtureManifest):
            return indexes
        [folder] = index.read_through()
    return []


def find_build(project: Project, name: str, *, is_whole: bool = True) -> Build:
    """Return the build that `name` stands for.

    It looks at the store, and at no source. Unless `is_whole`, files may be missing.
    """
    key, at, label = name.strip("/").partition("@")
    if not at:
        stage = project.stage(key)
        manifest = stage.built()
        return Build(key, key, *stage.root_and_folder(manifest.folder), manifest)
    known = project.stages.get(key)
    pin = None if _FINGERPRINT.fullmatch(label) else _pin_named(project, key, label)
    if pin:
        folders = [pin.folders[key]]
    else:
        kinds = [known.manifest_type.KIND] if known else OBJECT_KINDS
        prefix = key.partition("/")[0]
        folders = [f"{kind}/{part}{label}" for kind in kinds for part in ("", f"{prefix}/")]
    for folder in folders:
        places = [known.root_and_folder(folder)] if known else []
        if pin and pin.root and pin.key == key:
            places.append((Store(pin.root), folder.rpartition("/")[2]))
        for root, below in dict.fromkeys([*places, (project.store, folder)]):
            if manifest := (Manifest.find if is_whole else Manifest.read)(root, below):
                return Build(f"{key}@{label}", key, root, below, manifest, pin)
    if pin:
        raise DataError(
            f"Files of {key}@{label} are missing. `tokassets verify {key}@{label}` names them, and "
            "`tokassets build --like` makes a build again."
        )
    project.stage(key)
    raise DataError(f"The store has no complete build of {key} with fingerprint {label}.")


def find_build_or_copy(project: Project, name: str) -> Build:
    """Return the build that `name` stands for, which may be the folder or URL of an export."""
    if "://" not in name and not os.path.exists(f"{name}/{MANIFEST}"):
        if os.path.isdir(name) and name.partition("@")[0].strip("/") not in project.stages:
            raise RecipeError(f"{name} has no {MANIFEST}. Give the folder of an export, or a key.")
        return find_build(project, name, is_whole=False)
    root = Store(name if "://" in name else os.path.abspath(name))
    export = ExportManifest.load(root, "")
    key = f"{export.settings.format}/{export.settings.name}"
    return Build(without_credentials(name), key, root, "", export)


def _pin_named(project: Project, key: str, label: str) -> Pin:
    """Return the pin of that name on `key` itself, or on an asset that was built from it."""
    owner, _, name = label.rpartition("/")
    pins = [pin for pin in project.refs.pins(owner or None).values() if key in pin.folders]
    if pin := pin_among(pins, key, name):
        return pin
    names = ", ".join(sorted({pin.name for pin in pins}))
    has = f"Its pins are {names}" if names else "It has none"
    if owner:
        raise RecipeError(f"In this store, {key} of project {owner!r} has no pin {name!r}. {has}.")
    if not pins:
        project.stage(key)
    raise RecipeError(
        f"{key} has no pin {name!r}. {has}. `tokassets log {key}` lists its builds, and "
        f"`tokassets pin {key}@FINGERPRINT {name}` names one."
    )


def pin_among(pins: Iterable[Pin], key: str, name: str) -> Pin | None:
    named = [pin for pin in pins if pin.name == name and key in pin.folders]
    named.sort(key=lambda pin: pin.key != key)
    if named and named[0].key != key and len({pin.folders[key] for pin in named}) > 1:
        raise RecipeError(
            f"{' and '.join(pin.key for pin in named)} have the pin {name!r}, and were made from "
            f"different builds of {key}. Name one by its fingerprint."
        )
    return named[0] if named else None


def upstream_folders(project: Project, key: str, folder: str) -> dict[str, str]:
    """Return the builds that one was made from, by key, as far as references still say."""
    folders: dict[str, str] = {}
    waiting = deque([(key, folder)])
    while waiting:
        key, folder = waiting.popleft()
        refs = project.refs.history(key) if key in project.stages else []
        if key in project.stages and (present := project.stages[key].ref()):
            refs.insert(0, present)  # it may be from another of the project's places
        upstream = next((ref.upstream for ref in refs if ref.folder == folder), {})
        new = {other: built for other, built in upstream.items() if other not in folders}
        folders |= new
        waiting += new.items()
    return folders


def pin_of(project: Project, build: Build, name: str) -> Pin:
    """Return a pin that would keep a build. It is not stored yet."""
    if not _PIN_NAME.fullmatch(name) or _FINGERPRINT.fullmatch(name):
        raise RecipeError(f"{name!r} cannot name a pin. Use letters, digits and _ . -, like run1.")
    key, folder = build.key, build.manifest.folder
    upstream = build.pin.folders if build.pin and build.pin.key == key else {}
    upstream = upstream or upstream_folders(project, key, folder)
    root = None if build.root == project.store else without_credentials(build.root.url)
    return Pin(key, name, upstream | {key: folder}, root, time.time())


def require_free(pins: Iterable[Pin], wanted: Pin) -> None:
    """Refuse a name that another build of that key has, in any letter case."""
    key = wanted.key
    for pin in pins:
        is_namesake = (pin.key, pin.name.lower()) == (key, wanted.name.lower())
        if is_namesake and pin.folders[key] != wanted.folders[key]:
            raise RecipeError(
                f"{key}@{pin.name} names another build, which a run may be reading. Choose "
                f"another name, or first run `tokassets pin --remove {key} {pin.name}`."
            )


def pin_build(project: Project, given: str, name: str) -> Build:
    with holding(project.store, "build"):  # so that no collection takes it meanwhile
        build = find_build(project, given)
        pin = pin_of(project, build, name)
        require_free(project.refs.pins().values(), pin)
        require_free([project.refs.put_pin(pin)], pin)
    return build


def remove_pin(project: Project, key: str, name: str) -> None:
    if "/" in name:
        raise RecipeError(f"{key}@{name} is another project's pin. Remove it from there.")
    pin = _pin_named(project, key, name)
    if pin.key != key:
        raise RecipeError(f"The pin {name!r} is on {pin.key}, and only keeps {key} for it.")
    pins = project.refs.pins()
    project.store.remove(*(f for f in pins if (pins[f].key, pins[f].name) == (key, name)))

"""References: for each project that uses a store, what each of its assets last built.

    refs/<owner>/recipe.json                  who the project is, and its last build's settings
    refs/<owner>/<asset key>/<settings>.json  a Ref
    refs/<owner>/pins/<name>/<asset key>.json a Pin

The owner is the recipe's `name`, else the place of its file. Several projects can have one place,
as containers do. The first then has `refs/<owner>`, and each other `refs/<owner>-<site>`.
"""

import os
import socket
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated

import psutil
from pydantic import Field

from tokassets.base.errors import DataError
from tokassets.store.files import Store
from tokassets.store.manifest import fingerprint

REGISTRATION = "recipe.json"
PINS = "pins"
SITE_FILE = ".tokassets/site"  # beside the recipe


@dataclass(frozen=True)
class Ref:
    """A complete build of one asset, which passed its checks, and may await answers."""

    folder: Annotated[str, Field(pattern=r"^(\w+/)+[0-9a-f]{32}$")]
    upstream: dict[str, str]  # by key, the folder that it was built from
    settings: dict[str, str]  # a digest of each of its own settings, to say which has changed
    facts: dict[str, str | None]  # of the build, and not of the object
    time: float = field(compare=False)
    questions: list[str] = field(default_factory=list)  # open ones, so that it is not served


@dataclass(frozen=True)
class Pin:
    """A name for one build, which `gc` keeps with all that it was built from."""

    key: str
    name: str
    folders: dict[str, str]  # by key: its own, and those upstream
    root: str | None  # where an export is, if not in the store
    time: float


@dataclass(frozen=True)
class Registration:
    place: str
    settings: dict[str, str]  # by key, the digest of the settings that it last built with
    name: str | None = None
    site: str | None = None  # None where the name or the place is enough
    version: int = 1  # from 2, `place` has no links in it


class Refs:
    """The references of one project. Two recipes may read the same and mean different files."""

    def __init__(self, store: Store, recipe: Path, name: str | None) -> None:
        self._store = store
        self._name = name
        # The file itself may be a link to a recipe that several projects share.
        self._recipe = recipe.parent.resolve() / recipe.name
        self._root = os.path.realpath(store.url) if store.is_local else None
        self._place = _place_of(self._recipe, self._root)
        self._place_with_links = _place_of(recipe, store.url if store.is_local else None)
        self.owner = _owner_folder(name=name) if name else _owner_folder(place=self._place)

    @cached_property
    def folder(self) -> str:
        """Where this project's own references are."""
        first = self._registration(self.owner)
        if self._name or (first and first.site is None):
            return self.owner
        site = self._site(create=False)
        other = f"{self.owner}-{site}"
        return other if (first and first.site != site) or self._registration(other) else self.owner

    def register(self, settings: dict[str, str]) -> list[str]:
        """Record the project, with the digest of each asset's settings. Return warnings."""
        site = None if self._name or self._has_store_inside() else self._site(create=True)
        for stale in ("folder", "_lenders"):
            vars(self).pop(stale, None)
        before = self._registration(self.folder)
        now = Registration(self._place, settings, self._name, site, version=2)
        if before != now:
            self._store.write_json(f"{self.folder}/{REGISTRATION}", now, durable=True)
        if self._name and before and self._is_another_file(before.place):
            return [
                f"The recipe at {before.place} has the name {self._name!r} too, and the two "
                "replace each other's builds. Give each project a `name:` of its own."
            ]
        if site and self._lenders:
            return [
                "This store has builds that may be another project's, since its recipe has the "
                "same path. Set `name:` in each recipe; until then `gc` keeps them all."
            ]
        return []

    def put(self, key: str, settings: str, ref: Ref) -> None:
        self._store.write_json(f"{self.folder}/{key}/{settings}.json", ref, durable=True)

    def get(self, key: str, settings: str) -> Ref | None:
        """Return this project's last build with these settings."""
        with suppress(DataError):  # the next build writes it again
            return self._store.read_json(f"{self.folder}/{key}/{settings}.json", Ref)
        return None

    def borrow(self, key: str, settings: str) -> Ref | None:
        """Return the last build that was recorded for this very path, as by an earlier
        container.
        """
        refs = (self._store.recall(f"{f}/{key}/{settings}.json", Ref) for f in self._lenders)
        return max(filter(None, refs), key=lambda ref: ref.time, default=None)

    def history(self, key: str) -> list[Ref]:
        """Return the builds with any settings, the last first."""
        folders = [f"{folder}/{key}" for folder in (self.folder, *self._lenders)]
        refs = (
            self._store.recall(f"{folder}/{name}", Ref)
            for folder in folders
            for name in self._store.children(folder)
        )
        return sorted(filter(None, refs), key=lambda ref: -ref.time)

    def pins(self) -> dict[str, Pin]:
        """Return this project's pins, by their files."""
        pins = {}
        for folder in (f"{owner}/{PINS}" for owner in (self.folder, *self._lenders)):
            for name in (f"{folder}/{name}" for name in self._store.sizes(folder)):
                if pin := self._store.read_json(name, Pin):
                    pins[name] = pin
        return pins

    def put_pin(self, pin: Pin) -> None:
        self._store.write_json(f"{self.folder}/{PINS}/{pin.name}/{pin.key}.json", pin, durable=True)

    def is_used_by_others(self, key: str, object_folder: str) -> bool:
        """Say whether another project has that build of `key`, or may have."""
        others = {f"refs/{name}" for name in self._store.children("refs")} - {self.folder}
        try:
            refs = [
                self._store.read_json(f"{other}/{key}/{name}", Ref)
                for other in others
                for name in self._store.sizes(f"{other}/{key}")
            ]
        except (DataError, PermissionError):
            return True
        return any(ref and ref.folder == object_folder for ref in refs)

    def _registration(self, folder: str) -> Registration | None:
        return self._store.recall(f"{folder}/{REGISTRATION}", Registration)

    @cached_property
    def _lenders(self) -> list[str]:
        """The other folders of references that this recipe's path leads to."""
        if self._name:
            return []
        folders = [f"refs/{name}" for name in self._store.children("refs")]
        same_place = [f for f in folders if f.startswith(self.owner) and f != self.folder]
        # Format 1 followed no links, so it took all the projects that link to a store for one.
        linked = _owner_folder(place=self._place_with_links)
        old = self._registration(linked) if linked != self.owner else None
        is_ours = old and old.version == 1 and not self._is_another_file(old.place)
        return [*same_place, linked] if is_ours else same_place

    def _is_another_file(self, place: str) -> bool:
        other = Path(self._root or "", place)
        return os.path.exists(other) and other.parent.resolve() / other.name != self._recipe

    def _has_store_inside(self) -> bool:
        """Say whether the store is inside the project.

        Then no other project can be at this path.
        """
        if self._root is None or not Path(self._root).is_relative_to(self._recipe.parent):
            return False
        between = {Path(self._root), *Path(self._root).parents} - set(self._recipe.parents)
        return not any(Path(mount.mountpoint) in between for mount in psutil.disk_partitions(True))

    def _site(self, *, create: bool) -> str:
        """Return what tells this copy of the project's folder from others that have the same
        path.
        """
        file = self._recipe.parent / SITE_FILE
        mark = socket.gethostname()  # serves for a read-only folder
        with suppress(OSError):
            if create and not file.exists():
                file.parent.mkdir(exist_ok=True)
                file.write_text(uuid.uuid4().hex)
            mark = file.read_bytes().hex()
        return fingerprint("site", mark=mark)[:8]


def _place_of(recipe: Path, local_store: str | None) -> str:
    """Return the recipe's path, relative to a local store so that the two can move together."""
    return os.path.relpath(recipe, local_store) if local_store else str(recipe)


def _owner_folder(**known_by: str) -> str:
    return f"refs/{fingerprint('recipe', **known_by)[:16]}"

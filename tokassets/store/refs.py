"""References: for each project that uses a store, what each of its assets last built.

    refs/<owner>/recipe.json                  who the project is, and its last build's settings
    refs/<owner>/<asset key>/<settings>.json  a Ref
    refs/<owner>/log/<asset key>.json         the builds that it has served; see `history.py`
    refs/<owner>/pins/<name>/<asset key>.json a Pin

The owner is the recipe's `name`, else the place of its file. Several recipes can have one name, and
in containers one place. The first then has `refs/<owner>`, and each other `refs/<owner>-<suffix>`.
Those of one name share their pins.
"""

import os
import socket
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field, replace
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
    place: str | None = None  # of the recipe that made it


@dataclass(frozen=True)
class Registration:
    place: str
    settings: dict[str, str]  # by key, the digest of the settings that it last built with
    name: str | None = None
    site: str | None = None  # None where the name or the place is enough
    version: int = 1  # from 2, `place` has no links in it
    is_copy: bool = False  # another recipe of that name was seen to exist when it first built
    time: float = field(default=0, compare=False)  # of its last change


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
        if self._name:
            is_first = first is None or first.place in (self._place, self._place_with_links)
            suffix = fingerprint("place", place=self._place)[:8]
            return self.owner if is_first else f"{self.owner}-{suffix}"
        if first and first.site is None:
            return self.owner
        site = self._site(create=False)
        other = f"{self.owner}-{site}"
        return other if (first and first.site != site) or self._registration(other) else self.owner

    @property
    def registration(self) -> Registration | None:
        return self._registration(self.folder)

    def register(self, settings: dict[str, str]) -> list[str]:
        """Record the project, with the digest of each asset's settings. Return warnings."""
        site = None if self._name or self._has_store_inside() else self._site(create=True)
        for stale in ("folder", "_others", "_lenders", "_forerunners"):
            vars(self).pop(stale, None)
        places = [other.place for other in self._others.values()]
        namesakes = [*filter(self._is_another_file, places)] if self._name else []
        before = self.registration
        is_copy = before.is_copy if before else bool(namesakes)
        now = Registration(self._place, settings, self._name, site, 2, is_copy, time.time())
        if before != now:
            self._store.write_json(f"{self.folder}/{REGISTRATION}", now, durable=True)
        if namesakes:
            return [
                f"The recipe at {namesakes[0]} has the name {self._name!r} too, so the two share "
                "their pins. Give each project a `name:` of its own."
            ]
        if site and self._others:
            return [
                "This store has builds that may be another project's, since its recipe has the "
                "same path. Set `name:` in each recipe; until then `gc` keeps them all."
            ]
        return []

    @property
    def has_strangers(self) -> bool:
        """Whether a recipe with no name has built from this very path, and may be another."""
        return not self._name and bool(self._others)

    @cached_property
    def unnamed(self) -> "Refs | None":
        """The references that this recipe had before it got its `name`, if it had any."""
        if not self._name:
            return None
        before = Refs(self._store, self._recipe, None)
        return before if before.registration else None

    def put(self, key: str, settings: str, ref: Ref) -> None:
        self._store.write_json(f"{self.folder}/{key}/{settings}.json", ref, durable=True)

    def get(self, key: str, settings: str) -> Ref | None:
        """Return this project's last build with these settings."""
        with suppress(DataError):  # the next build writes it again
            return self._store.read_json(f"{self.folder}/{key}/{settings}.json", Ref)
        return None

    def borrow(self, key: str, settings: str) -> Ref | None:
        """Return the last build that this project made elsewhere, for where it has made none."""
        refs = (self._store.recall(f"{f}/{key}/{settings}.json", Ref) for f in self._lenders)
        return max(filter(None, refs), key=lambda ref: ref.time, default=None)

    @property
    def past_folders(self) -> list[str]:
        """Its own folder, and those that may hold its earlier builds."""
        return [self.folder, *self._forerunners]

    def history(self, key: str) -> list[Ref]:
        """Return the last build with each of any settings, the last first."""
        refs = (ref for folder in self.past_folders for ref in refs_in(self._store, folder, key))
        return sorted(refs, key=lambda ref: -ref.time)

    def pins(self, project: str | None = None) -> dict[str, Pin]:
        """Return this project's pins, or those of the one with that name, by their files."""
        owners = [self.owner] if self._name else self.past_folders
        pins = {}
        for owner in [_owner_folder(name=project)] if project else owners:
            for name in (f"{owner}/{PINS}/{name}" for name in self._store.sizes(f"{owner}/{PINS}")):
                if pin := self._store.read_json(name, Pin):
                    pins[name] = pin
        return pins

    def own_pins(self) -> list[Pin]:
        """Return those that cannot be of a stranger whose recipe has the same path."""
        strangers = () if self._name else tuple(f"{folder}/" for folder in self._others)
        return [pin for file, pin in self.pins().items() if not file.startswith(strangers)]

    def put_pin(self, pin: Pin) -> Pin:
        """Store a pin unless its key has one of that name. Return the one that stands."""
        file = f"{self.owner if self._name else self.folder}/{PINS}/{pin.name}/{pin.key}.json"
        self._store.create_json(file, replace(pin, place=self._place))
        return self._store.read_json(file, Pin) or pin

    def is_of_a_namesake(self, pin: Pin) -> bool:
        return pin.place is not None and self._is_another_file(pin.place)

    def is_gone(self, registration: Registration) -> bool:
        """Say whether another project's recipe is known to be no longer where it built."""
        return self._root is not None and not os.path.exists(Path(self._root, registration.place))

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
    def _others(self) -> dict[str, Registration]:
        """The other folders of this name, or of this path, each with its registration."""
        folders = (f"refs/{name}" for name in self._store.children("refs"))
        alike = (f for f in folders if f.startswith(self.owner) and f != self.folder)
        return {folder: known for folder in alike if (known := self._registration(folder))}

    @cached_property
    def _lenders(self) -> list[str]:
        """The other folders whose builds may be served as this project's."""
        if self._name:
            return [folder for folder, other in self._others.items() if not other.is_copy]
        # Format 1 followed no links, so it took all the projects that link to a store for one.
        linked = _owner_folder(place=self._place_with_links)
        old = self._registration(linked) if linked != self.owner else None
        return [linked] if old and old.version == 1 and not self._is_another_file(old.place) else []

    @cached_property
    def _forerunners(self) -> list[str]:
        """The other folders that it may have built into, as before it was moved."""
        if not self._name:
            return [*self._others, *self._lenders]
        is_copy = bool((own := self.registration) and own.is_copy)
        return [] if is_copy else self._lenders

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


def refs_in(store: Store, folder: str, key: str) -> list[Ref]:
    names = (f"{folder}/{key}/{name}" for name in store.children(f"{folder}/{key}"))
    return [ref for name in names if (ref := store.recall(name, Ref))]


def _place_of(recipe: Path, local_store: str | None) -> str:
    """Return the recipe's path, relative to a local store so that the two can move together."""
    return os.path.relpath(recipe, local_store) if local_store else str(recipe)


def _owner_folder(**known_by: str) -> str:
    return f"refs/{fingerprint('recipe', **known_by)[:16]}"

"""Which files of a store no project needs: by references, pins, and what was in use lately."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from tokassets.base.errors import DamagedError, DataError
from tokassets.exports.folder import ElsewhereManifest
from tokassets.mixtures.manifest import LISTS
from tokassets.recipe.graph import Graph
from tokassets.sources.dates import DAY_SECONDS
from tokassets.store.annotations import ANNOTATIONS
from tokassets.store.files import PARTIAL
from tokassets.store.history import LOG, READ_MARK_SECONDS, READS, ReadMark, logged_in
from tokassets.store.manifest import MANIFEST, OBJECT_KINDS, Manifest
from tokassets.store.refs import PINS, REGISTRATION, Pin, Ref, Registration
from tokassets.store.shard_file import shard_name

_OBJECT = re.compile(r"((\w+)/(?:\w+/)?[0-9a-f]{32})/(.+)")
_REF = re.compile(r"(refs/[^/]+)/(.+)/([0-9a-f]{32})\.json")
_LOG = re.compile(rf"(refs/[^/]+)/{LOG}/(.+)\.json")
_PIN = re.compile(rf"refs/[^/]+/{PINS}/.+\.json")
_OLD_TEXT_HASHES = "seen/texts"  # where format 3 kept them
_SHARED = {
    ANNOTATIONS: re.compile(rf"{ANNOTATIONS}/\w\w/[0-9a-f]{{32}}\.arrows|{_OLD_TEXT_HASHES}/.+"),
    LISTS: re.compile(rf"{LISTS}/[0-9a-f]{{32}}[.\w]*"),
}
_OTHER_FOLDERS = ("refs", "shards", "receipts", "previews", "leases", READS, PARTIAL)

Candidate = tuple[str, str, list[str]]  # what, why, and its files, which may be gone already


class StoreContents:
    """A store as it is listed once. `products` lets outdated exports and models go too."""

    def __init__(self, graph: Graph, products: bool) -> None:
        self._graph, self._store, self._products = graph, graph.store, products
        store = graph.store
        self.sizes = {
            f"{folder}/{name}": size
            for folder in (*OBJECT_KINDS, *_OTHER_FOLDERS, *_SHARED, _OLD_TEXT_HASHES)
            for name, size in store.sizes(folder).items()
        }
        self._files: dict[str, list[str]] = defaultdict(list)  # by object
        for match in filter(None, map(_OBJECT.fullmatch, self.sizes)):
            if match[2] in OBJECT_KINDS:
                self._files[match[1]].append(match[3])
        self._manifests = {folder: Manifest.read(store, folder) for folder in self._files}
        self._refs: dict[str, Ref] = {}  # by file
        self._assets: dict[tuple[str, str], list[str]] = defaultdict(list)  # by owner and key
        for match in filter(None, map(_REF.fullmatch, self.sizes)):
            if ref := store.read_json(match[0], Ref):
                self._refs[match[0]] = ref
                self._assets[match[1], match[2]].append(match[0])
        logs = {(log[1], log[2]) for log in filter(None, map(_LOG.fullmatch, self.sizes))}
        self._logged = logs | self._assets.keys()
        owners = {owner for owner, _ in self._assets} - {graph.refs.folder}
        self._registrations = {owner: self._registration(owner) for owner in owners}
        if own := graph.refs.registration:
            self._registrations[graph.refs.folder] = own

    def _registration(self, owner: str) -> Registration:
        registration = self._store.read_json(f"{owner}/{REGISTRATION}", Registration)
        if registration is None:
            raise DataError(
                f"{self._store.location(owner)} has lost its {REGISTRATION}. Build that project "
                "again, or delete the folder if the project is gone."
            )
        return registration

    def _moved_at(self, owner: str) -> float | None:
        """Return when a named project that is gone from this place first built at a later one."""
        refs, old = self._graph.refs, self._registrations.get(owner)
        if owner == refs.folder or not (old and old.name and refs.is_gone(old)):
            return None
        others = (one for one in self._registrations.values() if one.name == old.name)
        later = (one.time for one in others if one.time > old.time and not one.is_copy)
        return min(later, default=None)

    def _current(self) -> Iterator[Ref]:
        """Yield the references that some project needs.

        An asset that was not yet built with its recipe's present settings keeps its last build,
        which the next one is likely to reuse.
        """
        for (owner, key), files in self._assets.items():
            is_own = owner == self._graph.refs.folder
            settings = self._graph.digests if is_own else self._registrations[owner].settings
            if key in settings and self._moved_at(owner) is None:
                last = max((self._refs[name] for name in files), key=lambda ref: ref.time)
                yield self._refs.get(f"{owner}/{key}/{settings[key]}.json", last)

    def _current_since(self, start: float) -> Iterator[str]:
        for owner, key in self._logged:
            registration = self._registrations.get(owner)
            is_listed = registration is not None and key in registration.settings
            for build in logged_in(self._store, owner, key):
                end = self._moved_at(owner) or (time.time() if is_listed else build.time)
                if (build.until or end) > start:
                    yield build.folder

    def _read_since(self, start: float) -> dict[str, str]:
        """Return the folders that were read, by their marks."""
        names = (name for name in self.sizes if name.startswith(f"{READS}/"))
        marks = {name: mark for name in names if (mark := self._store.recall(name, ReadMark))}
        return {
            n: mark.folder for n, mark in marks.items() if mark.time + READ_MARK_SECONDS > start
        }

    def _is_spared(self, folder: str) -> bool:
        return _kind_of(folder).IS_PRODUCT and not self._products

    def _live(self, lately_used: list[str]) -> set[str]:
        """Return the folders of the objects to keep."""
        refs = [*self._current(), *(r for r in self._refs.values() if self._is_spared(r.folder))]
        waiting = [folder for ref in refs for folder in (ref.folder, *ref.upstream.values())]
        waiting += [*lately_used, *filter(self._is_spared, self._files)]
        pins = (self._store.read_json(name, Pin) for name in self.sizes if _PIN.fullmatch(name))
        waiting += [folder for pin in filter(None, pins) for folder in pin.folders.values()]
        live: set[str] = set()
        while waiting:
            if (folder := waiting.pop()) not in live:
                live.add(folder)
                stand_in = f"{ElsewhereManifest.KIND}/{folder.rpartition('/')[2]}"
                if stand_in in self._files:
                    waiting.append(stand_in)
                if manifest := self._manifests.get(folder):
                    waiting += manifest.lineage()
        return live

    def _shard_names(self, manifest: Manifest) -> set[str]:
        return {shard_name(link.fingerprint) for link in manifest.shards(self._store)}

    def unneeded(self, days: float) -> Iterator[Candidate]:
        """Yield what may go, if all that was current or read within `days` stays."""
        start = time.time() - days * DAY_SECONDS
        read = self._read_since(start) if days else {}
        live = self._live([*read.values(), *self._current_since(start)] if days else [])
        kept = [*filter(None, map(self._manifests.get, live))]
        dead = [folder for folder in self._files if folder not in live]
        shards: set[str] = set()
        for manifest in filter(None, map(self._manifests.get, dead)):
            with suppress(DamagedError):  # a damaged table owns nothing
                shards |= self._shard_names(manifest)
        for manifest in kept:
            shards -= self._shard_names(manifest)
        # Shards go before the manifests that own them, so that a stopped collection can go on.
        yield "shards", "of pieces that no recipe has now", sorted(shards)
        shared = {name for manifest in kept for name in manifest.shared_files()}
        for what, pattern in _SHARED.items():
            names = [name for name in filter(pattern.fullmatch, self.sizes) if name not in shared]
            yield what, "that no mixture reads now", names
        yield from map(self._dead_object, dead)
        outdated = [name for name, ref in self._refs.items() if ref.folder not in live]
        marks = self._read_since(0).items()
        outdated += [name for name, folder in marks if folder not in live]
        yield "refs", "to what is outdated", outdated

    def _dead_object(self, folder: str) -> Candidate:
        name = folder.rpartition("/")[2]
        caches = [f"receipts/{name}/{receipt}" for receipt in self._store.sizes(f"receipts/{name}")]
        if manifest := self._manifests[folder]:
            files = [*manifest.files, *manifest.unlisted_files(), MANIFEST]
            caches += [f"previews/{name}.json", f"previews/{name}-edges.json"]
            return folder, "outdated", [*caches, *(f"{folder}/{file}" for file in files)]
        files = _kind_of(folder).unfinished_files(self._store, folder, self._files[folder])
        return folder, "never finished", [*(f"{folder}/{file}" for file in files), *caches]


def _kind_of(folder: str) -> type[Manifest]:
    if (kind := OBJECT_KINDS.get(folder.partition("/")[0])) is None:
        raise DataError(f"{folder} is of a kind that is new to this tokassets. Upgrade it.")
    return kind

"""`tokassets gc`: finds what the store made and no project needs, and abandoned partial writes.

Whatever cannot be read might need anything, so nothing is deleted then.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from tokassets.base.errors import DamagedError, DataError
from tokassets.commands.terminal import in_bytes, print_json, tabulate
from tokassets.exports.folder import ElsewhereManifest
from tokassets.recipe.graph import Graph
from tokassets.store.annotations import ANNOTATIONS
from tokassets.store.files import PARTIAL, Store
from tokassets.store.leases import holding, leases
from tokassets.store.manifest import MANIFEST, OBJECT_KINDS, Manifest
from tokassets.store.refs import PINS, REGISTRATION, Pin, Ref, Registration
from tokassets.store.shard_file import shard_name

_OBJECT = re.compile(r"((\w+)/(?:\w+/)?[0-9a-f]{32})/(.+)")
_REF = re.compile(r"(refs/[^/]+)/(.+)/([0-9a-f]{32})\.json")
_PIN = re.compile(rf"refs/[^/]+/{PINS}/.+\.json")
_ANNOTATION = re.compile(rf"{ANNOTATIONS}/\w\w/[0-9a-f]{{32}}\.arrows")
_OLD_TEXT_HASHES = "seen/texts"  # where format 3 kept them
_OTHER_FOLDERS = (
    "refs",
    "shards",
    ANNOTATIONS,
    _OLD_TEXT_HASHES,
    "receipts",
    "previews",
    "leases",
    PARTIAL,
)

Candidate = tuple[str, str, list[str]]  # what, why, and its files, which may be gone already


@dataclass
class Garbage:
    what: str
    why: str
    files: list[str]  # in an order that is safe to stop at
    bytes: int


@dataclass
class GarbageReport:
    garbage: list[Garbage]
    running_builds: int  # while there are any, nothing is looked at


def collect(graph: Graph, *, delete: bool, products: bool) -> GarbageReport:
    """Find the garbage, and delete it if `delete`.

    `products` includes outdated exports, models and evaluations.
    """
    store = graph.store
    if not store.children("refs"):
        return GarbageReport([], 0)
    with holding(store, "gc") if delete else nullcontext():
        try:
            report = _survey(graph, products)
        except (DataError, PermissionError) as error:
            raise DataError(
                f"Nothing was deleted, since what some project needs is unknown. {error}"
                + (". Ask its owner for the right to read it." * isinstance(error, OSError))
            ) from error
        for item in report.garbage if delete else []:
            store.remove(*item.files)
            _require_gone(store, item.files)
            _remove_empty_folders(store, item.files)
    return report


def _require_gone(store: Store, names: list[str]) -> None:
    """Refuse to go on where files remain. S3 answers a refused deletion of several with success."""
    if store.is_local:
        return
    for folder in {name.partition("/")[0] for name in names}:
        inside = [name for name in names if name.startswith(f"{folder}/")]
        if left := sorted(store.sizes_of(folder, inside).keys() & set(inside)):
            raise DataError(
                f"{len(left):,} files could not be deleted, such as {store.location(left[0])}. "
                "Check that you may delete there, and that no lock holds them."
            )


def _survey(graph: Graph, products: bool) -> GarbageReport:
    store = graph.store
    builds = leases(store, "build")
    if running := sum(builds.values()):
        return GarbageReport([], running)
    sizes = {
        f"{folder}/{name}": size
        for folder in (*OBJECT_KINDS, *_OTHER_FOLDERS)
        for name, size in store.sizes(folder).items()
    }
    lapsed = [name for name, is_live in (builds | leases(store, "gc")).items() if not is_live]
    abandoned = [name for name in sizes if name.startswith(f"{PARTIAL}/tokassets-")]
    candidates = [
        *_unneeded(graph, sizes, products),
        ("leases", "left by a killed run", lapsed),
        (PARTIAL, "abandoned writes", abandoned),
    ]
    garbage = [
        Garbage(what, why, present, sum(sizes[name] for name in present))
        for what, why, files in candidates
        if (present := [name for name in files if name in sizes])
    ]
    return GarbageReport(garbage, 0)


def _refs(graph: Graph, names: Iterable[str]) -> tuple[dict[str, Ref], set[str]]:
    """Return every reference by its file, and the files of those that some project needs.

    An asset that was not yet built with its recipe's present settings keeps its last build,
    which the next one is likely to reuse.
    """
    store = graph.store
    refs: dict[str, Ref] = {}
    by_asset: dict[tuple[str, str], list[str]] = defaultdict(list)
    for match in filter(None, map(_REF.fullmatch, names)):
        if ref := store.read_json(match[0], Ref):
            refs[match[0]] = ref
            by_asset[match[1], match[2]].append(match[0])
    settings = {graph.refs.folder: graph.digests}
    for folder in {folder for folder, _ in by_asset} - {graph.refs.folder}:
        if (registration := store.read_json(f"{folder}/{REGISTRATION}", Registration)) is None:
            raise DataError(
                f"{store.location(folder)} has lost its {REGISTRATION}. Build that project again, "
                "or delete the folder if the project is gone."
            )
        settings[folder] = registration.settings
    needed = set()
    for (folder, key), files in by_asset.items():
        if digest := settings[folder].get(key):
            present = f"{folder}/{key}/{digest}.json"
            needed.add(present if present in refs else max(files, key=lambda n: refs[n].time))
    return refs, needed


def _kind_of(folder: str) -> type[Manifest]:
    if (kind := OBJECT_KINDS.get(folder.partition("/")[0])) is None:
        raise DataError(f"{folder} is of a kind that is new to this tokassets. Upgrade it.")
    return kind


def _shard_names(store: Store, manifest: Manifest) -> set[str]:
    return {shard_name(link.fingerprint) for link in manifest.shards(store)}


def _unneeded(graph: Graph, sizes: dict[str, int], products: bool) -> Iterator[Candidate]:
    store = graph.store
    refs, needed = _refs(graph, sizes)
    files: dict[str, list[str]] = defaultdict(list)
    for match in filter(None, map(_OBJECT.fullmatch, sizes)):
        if match[2] in OBJECT_KINDS:
            files[match[1]].append(match[3])
    manifests = {folder: Manifest.read(store, folder) for folder in files}

    def is_spared(folder: str) -> bool:
        return _kind_of(folder).IS_PRODUCT and not products

    kept = [ref for name, ref in refs.items() if is_spared(ref.folder) or name in needed]
    waiting = [folder for ref in kept for folder in (ref.folder, *ref.upstream.values())]
    waiting += filter(is_spared, files)
    pins = (store.read_json(name, Pin) for name in sizes if _PIN.fullmatch(name))
    waiting += [folder for pin in filter(None, pins) for folder in pin.folders.values()]
    live: set[str] = set()
    live_shards: set[str] = set()
    live_annotations: set[str] = set()
    while waiting:
        if (folder := waiting.pop()) not in live:
            stand_in = f"{ElsewhereManifest.KIND}/{folder.rpartition('/')[2]}"
            live |= {folder}
            if stand_in in files:
                waiting.append(stand_in)
            if manifest := manifests.get(folder):
                waiting += manifest.lineage()
                live_shards |= _shard_names(store, manifest)
                live_annotations.update(manifest.annotation_files())
    dead = [folder for folder in files if folder not in live]
    shards: set[str] = set()
    for manifest in filter(None, map(manifests.get, dead)):
        with suppress(DamagedError):  # a damaged table owns nothing
            shards |= _shard_names(store, manifest)
    # Shards go before the manifests that own them, so that a stopped collection can be finished.
    yield "shards", "of pieces that no recipe has now", sorted(shards - live_shards)
    annotations = [
        n for n in sizes if _ANNOTATION.fullmatch(n) or n.startswith(f"{_OLD_TEXT_HASHES}/")
    ]
    yield (
        ANNOTATIONS,
        "that no mixture reads now",
        [n for n in annotations if n not in live_annotations],
    )
    for folder in dead:
        name = folder.rpartition("/")[2]
        caches = [f"receipts/{name}/{receipt}" for receipt in store.sizes(f"receipts/{name}")]
        if manifest := manifests[folder]:
            files_of_kind = [*manifest.files, *manifest.unlisted_files(), MANIFEST]
            caches.append(f"previews/{name}.json")
            yield folder, "outdated", [*caches, *(f"{folder}/{file}" for file in files_of_kind)]
        else:
            files_of_kind = _kind_of(folder).unfinished_files(store, folder, files[folder])
            yield (
                folder,
                "never finished",
                [*(f"{folder}/{file}" for file in files_of_kind), *caches],
            )
    yield "refs", "to what is outdated", [n for n, ref in refs.items() if ref.folder not in live]


def _remove_empty_folders(store: Store, names: list[str]) -> None:
    if store.is_local:
        folders = {parent for name in names for parent in list(Path(name).parents)[:-2]}
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):  # it is not empty
                Path(store.location(str(folder))).rmdir()


def print_garbage(graph: Graph, delete: bool, products: bool, as_json: bool) -> None:
    collection = collect(graph, delete=delete, products=products)
    total = sum(item.bytes for item in collection.garbage)
    if as_json:
        print_json(asdict(collection) | {"bytes": total, "deleted": delete and bool(total)})
    elif collection.running_builds:
        print("A build is using this store, so nothing is garbage yet. Try again when it ends.")
    elif not collection.garbage:
        print("There is nothing to delete.")
    else:
        rows = ([g.what, f"{len(g.files):,}", in_bytes(g.bytes), g.why] for g in collection.garbage)
        tabulate(["What", "Files", "Size", "Why"], rows, right=["Files", "Size"])
        print(f"\n{'Deleted' if delete else '--yes deletes these'} {in_bytes(total)}.")

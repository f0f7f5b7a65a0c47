"""`tokassets gc`: finds what the store made and no project needs, and abandoned partial writes.

Whatever cannot be read might need anything, so nothing is deleted then.
"""

from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from tokassets.base.errors import DataError
from tokassets.commands.garbage import StoreContents
from tokassets.commands.terminal import in_bytes, print_json, tabulate
from tokassets.recipe.graph import Graph
from tokassets.store.files import PARTIAL, Store
from tokassets.store.leases import holding, leases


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
    spared_bytes: int = 0  # kept only since they were current or read lately


def collect(graph: Graph, *, delete: bool, products: bool, days: float) -> GarbageReport:
    """Find the garbage, and delete it if `delete`.

    `products` includes outdated exports, models and evaluations. What was current or read within
    `days` is no garbage.
    """
    store = graph.store
    if not store.children("refs"):
        return GarbageReport([], 0)
    with holding(store, "gc") if delete else nullcontext():
        try:
            report = _survey(graph, products, days)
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


def _survey(graph: Graph, products: bool, days: float) -> GarbageReport:
    store = graph.store
    builds = leases(store, "build")
    if running := sum(builds.values()):
        return GarbageReport([], running)
    contents = StoreContents(graph, products)
    sizes = contents.sizes
    lapsed = [name for name, is_live in (builds | leases(store, "gc")).items() if not is_live]
    abandoned = [name for name in sizes if name.startswith(f"{PARTIAL}/tokassets-")]

    def garbage_after(days: float) -> list[Garbage]:
        candidates = [
            *contents.unneeded(days),
            ("leases", "left by a killed run", lapsed),
            (PARTIAL, "abandoned writes", abandoned),
        ]
        return [
            Garbage(what, why, present, sum(sizes[name] for name in present))
            for what, why, files in candidates
            if (present := [name for name in files if name in sizes])
        ]

    garbage = garbage_after(days)
    at_once = garbage_after(0) if days else garbage
    spared = sum(item.bytes for item in at_once) - sum(item.bytes for item in garbage)
    return GarbageReport(garbage, 0, spared)


def _remove_empty_folders(store: Store, names: list[str]) -> None:
    if store.is_local:
        folders = {parent for name in names for parent in list(Path(name).parents)[:-2]}
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):  # it is not empty
                Path(store.location(str(folder))).rmdir()


def print_garbage(graph: Graph, delete: bool, products: bool, days: float, as_json: bool) -> None:
    collection = collect(graph, delete=delete, products=products, days=days)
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
    if collection.spared_bytes and not as_json:
        print(
            f"It spares {in_bytes(collection.spared_bytes)} that were current or read within "
            f"{days:g} days, and that a job may be reading; `--older-than 0` does not."
        )

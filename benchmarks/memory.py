"""Peak memory of packing, exporting and reading an epoch, as the corpus grows tenfold.

    python benchmarks/memory.py [--documents 5e5 5e6] [--only NAME ...] [--folder DIR]

The shards are those of `mixing_scale.py`. Each step runs in a fresh process with one worker, and
its figure is the larger of their peaks. The export is one Megatron file, and it and the reading
are of epoch 1, which has to be computed first. 5M documents need about 3 GB of disk. Linux.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from contextlib import closing
from functools import partial

from mixing_scale import inputs_of, peaks, write_pool

from tokassets.compute.pool import InlinePool, LocalPool, Pool
from tokassets.exports.folder import ExportJob, write_part
from tokassets.exports.format import Part
from tokassets.exports.formats.megatron import Megatron
from tokassets.exports.resolved import ResolvedExport
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.mixtures.mix import build_mixture
from tokassets.packings.planner import build_packing
from tokassets.packings.settings import Packing, ResolvedPacking
from tokassets.reading.dataset import Dataset
from tokassets.reading.stream import IndexManifest
from tokassets.store.files import Store

PACKINGS = {
    "concat": {"method": "concat"},
    "concat+markers": {"method": "concat", "begin_block": 2, "separator": 3},
    "stratified": {"method": "stratified"},
    "single": {"method": "single", "seq_len": 8},  # most documents fill such a block
    "single+few": {"method": "single", "seq_len": 32},  # and few fill this
    "whole": {"method": "whole"},
    "whole+padding": {"method": "whole", "pad_multiple": 8, "pad": 0},
}
MOST_RATIO = 1.5


def mix(store: Store, documents: int, stretch: int = 1) -> MixtureManifest:
    write_pool(store, documents, stretch)
    return build_mixture(store, InlinePool(), inputs_of(store)).commit(store)


def pack(store: Store, pool: Pool, mixture: IndexManifest, name: str) -> IndexManifest:
    given = {"seq_len": 2048, "seed": 0, "pad": None} | PACKINGS[name]
    defaults = {key: field.default for key, field in Packing.model_fields.items()}
    settings = {key: (defaults | given)[key] for key in ResolvedPacking.model_fields}
    return build_packing(store, pool, mixture, ResolvedPacking(**settings)).commit(store)


def export(store: Store, pool: Pool, index: IndexManifest) -> None:
    size = index.split_sizes()["train"]
    part = Part("train", 1, 0, 1, 0, 0, size.rows, size.tokens, ("train.bin", "train.idx"))
    megatron = Megatron(ResolvedExport.model_construct(dtype="uint16"))
    job = ExportJob(index.address(store), megatron, ["input_ids"], store, "export", "none")
    [receipt] = pool.map(partial(write_part, job), [(part, None)])
    if receipt.written != size:
        sys.exit(f"The export has {receipt.written}, and the index {size}.")


def read(store: Store, index: IndexManifest) -> None:
    dataset = Dataset(index.address(store))
    dataset.set_epoch(1)
    if sum(len(row["input_ids"]) for row in dataset) != index.split_sizes()["train"].tokens:
        sys.exit("The data set has other tokens than the index.")


def step(action: str, root: str, folder: str, name: str) -> None:
    """Prints the folder of the index, and the peak in bytes."""
    store = Store(root)
    index = IndexManifest.load(store, folder)
    with closing(LocalPool(1)) as pool:
        if action == "pack":
            index = pack(store, pool, index, name)
        elif action == "export":
            export(store, pool, index)
        else:
            read(store, index)
        print(index.folder, max(peaks(os.getpid()).values()))


def measure(store: Store, folder: str, name: str) -> dict[str, tuple[int, float]]:
    """The peak and the CPU seconds of each step."""
    found = {}
    for action in ("pack", "export", "read")[name not in PACKINGS :]:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        command = [sys.executable, __file__, "--step", action, store.url, folder, name]
        folder, peak = subprocess.check_output(command, text=True).split()
        found[action] = int(peak), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    if name in PACKINGS:
        store.remove_folder(folder)
    return found


def main() -> None:
    names = [*PACKINGS, "mixture"]
    parser = argparse.ArgumentParser(description="Memory of packing, exporting and reading.")
    parser.add_argument("--documents", type=float, nargs=2, default=[5e5, 5e6])
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--folder", help="where the temporary stores go")
    parser.add_argument("--step", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        step(*options.step)
        return
    few, many = map(int, options.documents)
    print(f"| Rows | Step | MB at {few:,} | MB at {many:,} | Ratio | CPU seconds at {many:,} |")
    print("|---|---|---|---|---|---|")
    ratios = {}
    with tempfile.TemporaryDirectory(dir=options.folder) as root:
        stores = {count: Store(f"{root}/{count}") for count in (few, many)}
        mixtures = {store: mix(store, count).folder for count, store in stores.items()}
        for name in options.only:
            small, large = (measure(store, folder, name) for store, folder in mixtures.items())
            for action, (peak, seconds) in large.items():
                ratios[f"{name}, {action}"] = ratio = peak / small[action][0]
                print(
                    f"| {name} | {action} | {small[action][0] / 1e6:,.0f} | {peak / 1e6:,.0f} "
                    f"| {ratio:.2f} | {seconds:.1f} |",
                    flush=True,
                )
    worst = max(ratios, key=ratios.__getitem__)
    print(f"\nLargest ratio: {ratios[worst]:.2f} ({worst}; target: at most {MOST_RATIO})")


if __name__ == "__main__":
    main()

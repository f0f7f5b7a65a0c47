"""Compare `pack_lengths` with its certified bound and with best-fit-decreasing, as Markdown.

Each packer runs in a fresh process. The lightbinpack columns need that package to be importable.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from tokassets.packings.bins.greedy import best_fit_decreasing
from tokassets.packings.bins.packer import pack_lengths, repack
from tokassets.packings.bins.problem import BinProblem, count_bins

SYNTHETIC = {
    "OpenHermes-like": (lambda rng, n: rng.lognormal(5.762, 0.72, n), 8, 4096),
    "Hard": (lambda rng, n: rng.gamma(6, 4096 / 18, n), 16, 4096),
    "Long": (lambda rng, n: rng.lognormal(8.6, 1.3, n), 16, 131072),
}
PUBLISHED_BOUNDS = {"lengths_squad": 40_195, "lengths_wikipedia": 8_135_727}
COLUMNS = [
    "Set", "Samples", "Capacity", "Bound", "Bins", "Best-fit", "lightbinpack", "CPU s",
    "lightbinpack CPU s", "Time ratio", "Peak MB", "Repack CPU s", "Pairs repeated",
]  # fmt: skip


def load(source: str | Path, samples: int) -> tuple[np.ndarray, int]:
    """The lengths, in random order, and the capacity of a synthetic set or a histogram file."""
    rng = np.random.default_rng(0)
    if isinstance(source, Path):
        histogram = json.loads(source.read_text())
        lengths = np.repeat(histogram["lengths"], histogram["counts"])
        rng.shuffle(lengths)
        return lengths, histogram["capacity"]
    draw, shortest, capacity = SYNTHETIC[source]
    return np.clip(draw(rng, samples), shortest, capacity).astype(np.int64), capacity


def repeated_pairs(before: np.ndarray, after: np.ndarray) -> float:
    """The share of the pairs that have a bin in common `before`, and again `after`."""

    def pairs(labels: np.ndarray) -> int:
        counts = np.unique(labels, return_counts=True)[1]
        return int(counts @ (counts - 1)) // 2

    return pairs(before * len(before) + after) / max(1, pairs(before))


def measure_ours(source: str | Path, samples: int) -> dict[str, float]:
    lengths, capacity = load(source, samples)
    start = time.process_time()
    packing = pack_lengths(lengths, capacity)
    packed = time.process_time()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    next_epoch = repack(lengths, packing.bin_of, capacity, seed=1)
    return {
        "seconds": packed - start,
        "repack_seconds": time.process_time() - packed,
        "peak_mb": peak * (1 if sys.platform == "darwin" else 1024) / 1e6,
        "samples": len(lengths),
        "capacity": capacity,
        "bound": packing.lower_bound,
        "bins": packing.bins,
        "best_fit": count_bins(best_fit_decreasing(BinProblem.of(lengths, capacity, None))),
        "repeated": repeated_pairs(packing.bin_of, next_epoch),
    }


def measure_lightbinpack(source: str | Path, samples: int) -> dict[str, float]:
    from lightbinpack import obfd

    lengths, capacity = load(source, samples)
    as_list = lengths.tolist()
    start = time.process_time()
    bins = obfd(as_list, capacity)
    return {"seconds": time.process_time() - start, "bins": len(bins)}


def row(source: str | Path, samples: int) -> list[str]:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, mp_context=context, max_tasks_per_child=1) as pool:
        ours = pool.submit(measure_ours, source, samples).result()
        peer = None
        if find_spec("lightbinpack"):
            peer = pool.submit(measure_lightbinpack, source, samples).result()
    bound = ours["bound"]
    if bound != PUBLISHED_BOUNDS.get(Path(source).stem, bound) or ours["bins"] > bound + 1:
        sys.exit(f"{source}: {ours['bins']:,} bins and a bound of {bound:,}, which is a fault.")
    return [
        source.stem.removeprefix("lengths_") if isinstance(source, Path) else source,
        f"{ours['samples']:,}",
        f"{ours['capacity']:,}",
        f"{bound:,}",
        f"{ours['bins'] - bound:+,}",
        f"{ours['best_fit'] - bound:+,}",
        f"{peer['bins'] - bound:+,}" if peer else "n/a",
        f"{ours['seconds']:.2f}",
        f"{peer['seconds']:.2f}" if peer else "n/a",
        f"{ours['seconds'] / peer['seconds']:.2f}" if peer else "n/a",
        f"{ours['peak_mb']:.0f}",
        f"{ours['repack_seconds']:.2f}",
        f"{ours['repeated']:.3%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1_000_000, help="in each synthetic set")
    parser.add_argument(
        "--histograms",
        type=Path,
        metavar="DIR",
        help="a folder of lengths_*.json files, each with `lengths`, `counts` and `capacity`",
    )
    options = parser.parse_args()
    files = sorted(options.histograms.glob("lengths_*.json")) if options.histograms else []
    if options.histograms and not files:
        parser.error(f"{options.histograms} has no lengths_*.json")
    print("|", " | ".join(COLUMNS), "|\n|" + "---|" * len(COLUMNS))
    for source in [*SYNTHETIC, *files]:
        print("|", " | ".join(row(source, options.samples)), "|", flush=True)


if __name__ == "__main__":
    main()

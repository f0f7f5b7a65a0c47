"""Copying many runs of bytes out of files, in few reads and with no Python step for each run."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers
from tokassets.base.errors import DataError

Filler = Callable[[int, memoryview], None]  # fills a buffer from a place in one file
READ_COST_BYTES = 16 << 10  # what a read of a local file costs, as bytes read
_STRETCH_BITS = 22  # a stretch of 4 MiB stays in the processor's cache
_FILE_BITS = 40
_FEW_READS = 4  # are made sooner than they are joined
_FEW_RUNS = 32  # are copied sooner one by one


def fill_from(descriptor: int, name: str, base: int, start: int, into: memoryview) -> None:
    """Read from a local file into a buffer. Given its first three arguments, this is a `Filler`."""
    if os.preadv(descriptor, [into], base + start) != len(into):
        raise DataError(f"{name} was cut short as it was read. Build again.")


def copy_runs(
    opened: Callable[[int], AbstractContextManager[Filler]],
    files: NDArray[Any],
    sources: Integers,
    targets: Integers,
    counts: Integers,
    into: NDArray[Any],
    read_cost: int = READ_COST_BYTES,
) -> None:
    """Copy `counts[i]` items from `sources[i]` in the file `files[i]` to `into[targets[i]:]`.

    The runs in one stretch of a file share a read, unless they are more than `read_cost` bytes
    apart on average. One file is open at a time, and none is mapped, so only `into` stays resident.
    """
    order = np.flatnonzero(counts)
    if not len(order):
        return
    addresses = (files[order].astype(np.int64) << _FILE_BITS) + sources[order] * into.itemsize
    ascending = addresses.argsort()
    order, addresses = order[ascending], addresses[ascending]
    files = files[order]
    sources, targets, sizes = (part[order] * into.itemsize for part in (sources, targets, counts))
    firsts = _first_runs(addresses, sizes, read_cost)
    stops = np.maximum.reduceat(sources + sizes, firsts)
    lasts = np.append(firsts[1:], len(order))
    columns = (files[firsts], sources[firsts], stops, targets[firsts], firsts, lasts)
    reads = zip(*(column.tolist() for column in columns), strict=True)
    output = into.view(np.uint8).data
    for file, file_reads in groupby(reads, key=itemgetter(0)):
        with opened(file) as fill:
            for _, start, stop, target, first, last in file_reads:
                if last - first == 1:
                    fill(start, output[target : target + stop - start])
                    continue
                stretch, runs = np.empty(stop - start, np.uint8).data, slice(first, last)
                fill(start, stretch)
                _spread(stretch, sources[runs] - start, output, targets[runs], sizes[runs])


def _first_runs(addresses: Integers, sizes: Integers, read_cost: int) -> Integers:
    """Return the indexes of the runs that begin a read. The runs are in the order of addresses."""
    if len(addresses) <= _FEW_READS:
        return np.arange(len(addresses))
    stretches = addresses >> _STRETCH_BITS
    is_first = np.ones(len(addresses) + 1, dtype=np.bool_)
    is_first[1:-1] = stretches[1:] != stretches[:-1]
    edges = is_first.nonzero()[0]
    counts = edges[1:] - edges[:-1]
    extents = np.maximum.reduceat(addresses + sizes, edges[:-1]) - addresses[edges[:-1]]
    return (is_first[:-1] | (extents > counts * read_cost).repeat(counts)).nonzero()[0]


def _spread(
    stretch: memoryview, sources: Integers, into: memoryview, targets: Integers, sizes: Integers
) -> None:
    """Copy runs out of a stretch of bytes.

    A run of `width` to twice as many bytes is its first `width` bytes and its last.

    NumPy copies those for all such runs at once, as items of arrays that start at every byte.
    """
    if len(sizes) <= _FEW_RUNS:
        places = (sources.tolist(), targets.tolist(), sizes.tolist())
        for source, target, size in zip(*places, strict=True):
            into[target : target + size] = stretch[source : source + size]
        return
    powers = np.frexp(sizes)[1] - 1
    for power in np.bincount(powers).nonzero()[0].tolist():
        width, of_width = 1 << power, (powers == power).nonzero()[0]
        read, written = (
            np.ndarray(len(buffer) - width + 1, f"V{width}", buffer, strides=(1,))
            for buffer in (stretch, into)
        )
        for shift in (0, sizes[of_width] - width):
            written[targets[of_width] + shift] = read[sources[of_width] + shift]

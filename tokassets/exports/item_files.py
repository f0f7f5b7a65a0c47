"""The layout that MDS shards and litdata chunks share.

items N (u32), where each starts in the file and the last ends (u32[N + 1]), a preamble, items
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, starts_of
from tokassets.base.errors import DataError
from tokassets.exports.flat import HashedFile
from tokassets.store.manifest import FileRecord

FILE_TOKENS = (1 << 18, 1 << 24)  # about the 64 MiB that both libraries write
_MOST_BYTES = 2**32 - 1


def write_items(
    path: Path, runs: Iterable[tuple[NDArray[Any], Integers]], preamble: bytes = b""
) -> FileRecord:
    """Write a file of items. A run is some items end to end, and the bytes of each.

    The offsets come first, so a whole file is held in memory.
    """
    contents, sizes = zip(*runs, strict=True)
    starts = starts_of(np.concatenate(sizes))
    starts += 4 * (1 + len(starts)) + len(preamble)
    if starts[-1] > _MOST_BYTES:
        raise DataError(
            f"A row of {max(run_sizes.max() for run_sizes in sizes):,} bytes takes its file past 4 "
            "GiB, which this format cannot address. Export a packing, or give the source "
            "`max_tokens`."
        )
    with HashedFile(path) as file:
        file.write(np.append(len(starts) - 1, starts).astype("<u4"))
        for content in (np.frombuffer(preamble, np.uint8), *contents):
            file.write(content)
    return file.record


def item_starts(path: Path, preamble: bytes = b"") -> Integers:
    """Return each item's first byte, then the file's size. Raise ValueError unless they fill it."""
    size = path.stat().st_size
    with path.open("rb") as file:
        count = int.from_bytes(file.read(4), "little")
        if not 0 < count <= size // 4 - 2:
            raise ValueError("its header does not agree with its size")
        starts = np.frombuffer(file.read(4 * (count + 1)), "<u4").astype(np.int64)
        if file.read(len(preamble)) != preamble:
            raise ValueError("its header is not that of this export")
        if (starts[0], starts[-1]) != (file.tell(), size) or (np.diff(starts) <= 0).any():
            raise ValueError("its offsets do not rise from its header to its end")
    return starts

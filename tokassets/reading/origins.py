"""From a row of a shard to its file. A bundle has the rows of its files end to end."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, Records, starts_of
from tokassets.base.randomness import derive_seed, random_keys

_ROW_BITS = 38


class FromFiles:
    """A shard, as a manifest or an index lists it."""

    path: str  # of a bundle, that of its first file
    identity: str
    files: dict[str, str]  # of a bundle only: by path, each file's identity
    file_rows: list[int]  # of a bundle, unless each of its files is one row

    @property
    def pieces(self) -> dict[str, str]:
        """The identity of each piece that the shard was made from, by its path."""
        return self.files or {self.path: self.identity}

    @property
    def file_starts(self) -> Integers:
        """The `row` at which each file starts, and for a bundle, where the last one ends."""
        return (
            starts_of(np.array(self.file_rows))
            if self.file_rows
            else np.arange(len(self.files) + 1)
        )

    def origin(self, row: int) -> tuple[str, int]:
        """Return the file that a span's `row` is in, and its number there."""
        if not self.files:
            return self.path, row
        starts = self.file_starts
        file = int(starts.searchsorted(row, "right")) - 1
        return list(self.files)[file], row - int(starts[file])


class RowKeys:
    """Random keys that depend on a label and on a row's source, file and number, however stored."""

    def __init__(self, label: str | int, shards: Sequence[tuple[str, FromFiles]]) -> None:
        seeds = [derive_seed(label, source, path) for source, s in shards for path in s.pieces]
        self._seeds = np.array(seeds, dtype=np.uint64)
        self._starts = None  # where each file does, with the index of its shard in the high bits
        if any(shard.files for _, shard in shards):
            starts = (shard.file_starts[: len(shard.pieces)] for _, shard in shards)
            self._starts = np.concatenate([(n << _ROW_BITS) + one for n, one in enumerate(starts)])

    def of(self, spans: Records, shards: NDArray[np.uint32] | int) -> NDArray[np.uint64]:
        """Return each span's key. `shards` has its index among the shards that were given."""
        if self._starts is None:
            return random_keys(self._seeds[shards], spans["row"])
        rows = (np.asarray(shards, np.int64) << _ROW_BITS) + spans["row"].astype(np.int64)
        files = self._starts.searchsorted(rows, "right") - 1
        return random_keys(self._seeds[files], rows - self._starts[files])

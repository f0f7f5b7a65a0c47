"""From a row of a shard to its file. In a bundle, row `n` is the only row of the `n`th file."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Records, starts_of
from tokassets.base.randomness import derive_seed, random_keys


class FromFiles:
    """A shard, as a manifest or an index lists it."""

    path: str  # of a bundle, that of its first file
    identity: str
    files: dict[str, str]  # of a bundle only: by path, each file's identity

    @property
    def pieces(self) -> dict[str, str]:
        """The identity of each piece that the shard was made from, by its path."""
        return self.files or {self.path: self.identity}

    def origin(self, row: int) -> tuple[str, int]:
        """Return the file that a span's `row` is in, and its number there."""
        return (list(self.files)[row], 0) if self.files else (self.path, row)


class RowKeys:
    """Random keys that depend on a label and on a row's source, file and number, however stored."""

    def __init__(self, label: str | int, shards: Sequence[tuple[str, FromFiles]]) -> None:
        seeds = [derive_seed(label, source, path) for source, s in shards for path in s.pieces]
        self._seeds = np.array(seeds, dtype=np.uint64)
        self._firsts = starts_of(np.array([len(shard.pieces) for _, shard in shards]))
        self._is_bundle = np.array([bool(shard.files) for _, shard in shards], dtype=np.bool_)

    def of(self, spans: Records, shards: NDArray[np.uint32] | int) -> NDArray[np.uint64]:
        """Return each span's key. `shards` has its index among the shards that were given."""
        rows, firsts = spans["row"], self._firsts[shards]
        if not self._is_bundle.any():
            return random_keys(self._seeds[firsts], rows)
        files = rows * self._is_bundle[shards]
        return random_keys(self._seeds[firsts + files.astype(np.int64)], rows - files)

"""Items that are too short to be found inside a text, and are found as whole documents."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_intdigest

from tokassets.base.arrays import Integers
from tokassets.decontamination.letters import MARKUP, folded

# `size` is the number of bytes that were hashed if they are letters, and 0 for a chat's content.
WHOLE_KEY = np.dtype([("hash", "<u8"), ("size", "<u4"), ("item", "<u4")])


def _hash_of(content: bytes) -> int:
    return xxh3_128_intdigest(content) >> 64  # as a shard's `hash_high`


def keys_of(item: int, letters: bytes, document: Any) -> Iterable[tuple[int, int, int]]:
    """Return the keys of an item's values alone, and of the document that its source gives."""
    keys = {(_hash_of(letters), len(letters), item)} if letters else set()
    if isinstance(document, str):
        if printed := folded(MARKUP.sub(b"", document.encode()).decode()).encode():
            keys.add((_hash_of(printed), len(printed), item))
    elif hasattr(document, "canonical"):
        keys.add((_hash_of(document.canonical()), 0, item))
    return sorted(keys)


class WholeItems:
    def __init__(self, keys: NDArray[np.void]) -> None:
        self._items = dict(zip(keys["hash"].tolist(), keys["item"].tolist(), strict=True))
        self._sizes = np.unique(keys["size"][keys["size"] > 0])
        self._contents = keys["hash"][keys["size"] == 0]

    def among(
        self, text: bytes, edges: Integers, hashes: NDArray[np.uint64]
    ) -> Iterator[tuple[int, int]]:
        """Yield the place of each document that is an item, with that item.

        `edges` part the documents' letters in `text`, and `hashes` are of their contents.
        """
        if not self._items:
            return
        is_copy = np.isin(hashes, self._contents)
        for place in np.flatnonzero(is_copy | np.isin(np.diff(edges), self._sizes)).tolist():
            letters = text[edges[place] : edges[place + 1]]
            key = int(hashes[place]) if is_copy[place] else _hash_of(letters)
            if key in self._items:
                yield place, self._items[key]

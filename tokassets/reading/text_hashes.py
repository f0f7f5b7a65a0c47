"""The hashes of texts that were imported as tokens, which are decoded only once they are needed.

Until then a shard's index, and the records of a mixture that compares no texts, hold 0 for them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokassets.base.arrays import Records, batches_of, starts_of
from tokassets.base.arrow import table_from, to_numpy
from tokassets.store.annotations import Annotation, ArrowTable, annotation_name, read_or_compute
from tokassets.store.files import Store
from tokassets.store.shard_file import Shard, ShardLink
from tokassets.tokenizers.decoding import text_decoder
from tokassets.tokenizers.frozen import Frozen, TokenizerManifest

_BATCH_TOKENS = 1 << 16


def lack_hashes(records: Records) -> NDArray[np.bool_]:
    return np.asarray((records["hash_high"] | records["hash_low"]) == 0)


def digests_of(frozen: Frozen, ids: NDArray[Any], edges: NDArray[np.int64]) -> bytes:
    """Return the hashes of the text of each `ids[edges[n] : edges[n + 1]]`, end to end."""
    return b"".join(map(xxhash.xxh3_128_digest, text_decoder(frozen).decode(ids, edges)))


@lru_cache(2)
def _frozen(store: Store, folder: str) -> Frozen:
    return Frozen.of(store, TokenizerManifest.load(store, folder))


@dataclass(frozen=True)
class ImportedShard:
    store: Store
    tokenizer: str  # its folder
    link: ShardLink


@dataclass(frozen=True)
class TextHashes(Annotation[ImportedShard]):
    """The XXH3-128 of each document's decoded text."""

    name = "text_hashes"

    def identity(self, subject: ImportedShard) -> Any:
        return [subject.link.fingerprint, subject.link.checksum]

    def compute(self, subject: ImportedShard) -> Iterator[ArrowTable]:
        shard, frozen = (
            Shard.open(subject.store, subject.link),
            _frozen(subject.store, subject.tokenizer),
        )
        index = shard.index()
        batches = batches_of(starts_of(index["length"]), _BATCH_TOKENS)
        digests = b"".join(
            digests_of(frozen, shard.ids(int(edges[0]), int(edges[-1])), edges - edges[0])
            for edges in batches
        )
        yield hash_table(index["row"], digests)


def hash_table(rows: NDArray[Any], digests: bytes) -> ArrowTable:
    """Return the table of an annotation that is a 128-bit hash of each row."""
    high, low = np.frombuffer(digests, ">u8").astype(np.uint64).reshape(-1, 2).T
    return table_from(row=rows.astype(np.uint32), high=high, low=low)


def text_hashes_file(link: ShardLink) -> str:
    """Return the file in which the hashes of a shard's texts are kept, once they are needed."""
    return annotation_name(TextHashes().fingerprint(ImportedShard(Store(""), "", link)))


def with_hashes(
    store: Store, tokenizer: str, link: ShardLink, records: Records, first_row: int = 0
) -> Records:
    """Return records of one shard with their hashes. Their `row` counts from `first_row`."""
    if not lack_hashes(records[:1]).any():
        return records
    [table] = read_or_compute(store, ImportedShard(store, tokenizer, link), TextHashes())
    at = to_numpy(table["row"]).searchsorted(records["row"] - np.uint64(first_row))
    records = records.copy()
    records["hash_high"], records["hash_low"] = (
        to_numpy(table["high"])[at],
        to_numpy(table["low"])[at],
    )
    return records

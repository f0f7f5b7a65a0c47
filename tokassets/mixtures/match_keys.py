"""What `dedup`, `holdout` and `exclude` compare: the hash of a text, or of a prompt.

While documents are compared they have a match key, in the fields `match_high` and `match_low`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Records, starts_of
from tokassets.base.errors import DataError
from tokassets.mixtures.candidates import Flags
from tokassets.reading.spans import DOCUMENT
from tokassets.reading.stream import ShardEntry
from tokassets.shards.annotations import AnnotationLinks
from tokassets.shards.row_values import PromptHashes
from tokassets.store.annotations import AnnotationLink, values_at
from tokassets.store.files import Store

MatchKeys = tuple[NDArray[np.uint64], NDArray[np.uint64]]  # the high halves and the low ones
PromptLinks = Mapping[int, tuple[AnnotationLink, int]]  # by a shard's place, with its first row


_FIELDS: dict[str, Any] = dict(DOCUMENT.fields or {})  # each with its dtype and its offset


def _with_key_at(high: int, low: int, **more: Any) -> np.dtype[np.void]:
    fields: Any = _FIELDS | {"match_high": ("<u8", high), "match_low": ("<u8", low)} | more
    return cast(np.dtype[np.void], np.dtype(fields))


# The key of a text is the hash that a document has already, under a second name.
BY_TEXT = _with_key_at(_FIELDS["hash_high"][1], _FIELDS["hash_low"][1])
WITH_PREFERENCE = _with_key_at(
    _FIELDS["hash_high"][1], _FIELDS["hash_low"][1], preference=("<f8", DOCUMENT.itemsize)
)
BY_PROMPT = _with_key_at(DOCUMENT.itemsize, DOCUMENT.itemsize + 8)


def text_keys(records: Records) -> MatchKeys:
    return records["hash_high"], records["hash_low"]


def match_keys(records: Records) -> MatchKeys:
    return records["match_high"], records["match_low"]


def prompt_links(shards: Sequence[ShardEntry], annotations: AnnotationLinks) -> PromptLinks:
    links, label = {}, PromptHashes().label
    for place, entry in enumerate(shards):
        if (link := annotations.get(entry.key, {}).get(label)) is None:
            raise DataError(
                f"The prompts of {entry.source}/{entry.path} cannot be read, since another mixture "
                "has it only from a pinned build. Give the mixture `match: text`."
            )
        links[place] = link, entry.first_row
    return links


def with_match_keys(store: Store, documents: Records, prompts: PromptLinks | None) -> Records:
    """Return documents with the keys of their prompts, or with no `prompts` of their texts."""
    if prompts is None:
        return documents.view(BY_TEXT)
    wide = np.zeros(len(documents), dtype=BY_PROMPT)
    wide[list(DOCUMENT.names or ())] = documents
    order = np.lexsort((documents["row"], documents["shard"]))
    edges = starts_of(np.bincount(documents["shard"]))
    for place in np.flatnonzero(np.diff(edges)).tolist():
        in_shard, (link, first_row) = order[edges[place] : edges[place + 1]], prompts[place]
        rows = documents["row"][in_shard].astype(np.int64) - first_row
        hashes = values_at(store, link, rows, "high", "low")
        wide["match_high"][in_shard], wide["match_low"][in_shard] = hashes
    return wide


def with_preference(documents: Records, preference: NDArray[np.float64]) -> Records:
    wide = np.zeros(len(documents), dtype=WITH_PREFERENCE)
    wide[list(DOCUMENT.names or ())], wide["preference"] = documents, preference
    return wide


def preference_of(documents: Records) -> NDArray[np.float64]:
    has_one = documents.dtype == WITH_PREFERENCE
    return documents["preference"] if has_one else np.zeros(len(documents))


def without_match_keys(documents: Records) -> Records:
    if documents.dtype.itemsize == DOCUMENT.itemsize:
        return documents.view(DOCUMENT)
    return documents[list(DOCUMENT.names or ())].astype(DOCUMENT)


def _as_bytes(keys: MatchKeys) -> NDArray[np.bytes_]:
    return np.stack(keys, axis=1).view("S16").reshape(-1)


def are_among(keys: MatchKeys, others: MatchKeys) -> Flags:
    shared = np.isin(keys[0], others[0])
    shared[shared] = np.isin(_as_bytes((keys[0][shared], keys[1][shared])), _as_bytes(others))
    return shared

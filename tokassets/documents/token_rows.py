"""From a row's ids, labels and attention mask to a document."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokassets.base.errors import BadFile
from tokassets.documents.id_rows import ATTENTION, LABELS, UNTRAINED, MaskedIds
from tokassets.sources.pieces import BadRow, Dropped, Row

# Trainers take a mask or boundaries from these.
_UNUSED = ("completion_mask", "assistant_masks", "loss_mask", "seq_lengths", "seq_start_id")
BESIDE_IDS = (ATTENTION, *_UNUSED)


def _numbers(name: str, value: Any, count: int | None = None) -> NDArray[Any]:
    is_whole = isinstance(value, list) and all(isinstance(n, int) and abs(n) < 2**63 for n in value)
    if not (is_whole or isinstance(value, np.ndarray)):
        raise BadRow(f"`{name}` is not a list of whole numbers")
    if count not in (None, len(value)):
        raise BadRow(f"`{name}` has {len(value):,} items, for {count:,} ids")
    return np.array(value, np.int64) if is_whole else np.asarray(value)


def ids_document(values: Row, others: Row, notes: Counter[str]) -> NDArray[Any] | MaskedIds:
    """Make the document of a row of ids.

    `values` has the ids, and then the labels if the source takes them. Padding is left out.
    """
    (name, value), *labelled = values.items()
    ids, mask = _numbers(name, value), None
    if isinstance(others.get(LABELS), list | np.ndarray):
        raise BadFile(
            "it has `labels`. Give the source `labels: true` to train only on those, or "
            "`labels: false` to train on every id"
        )
    for name, value in labelled:
        labels = _numbers(name, value, len(ids))
        mask = labels != UNTRAINED
        if (mask & (labels != ids)).any():
            raise BadRow(f"`{name}` is not the ids with -100 for some; it must not be shifted")
    for name in others.keys() & _UNUSED:
        notes[f"unused_beside_ids:{name}"] += 1
    if ATTENTION in others:
        is_real = _numbers(ATTENTION, others[ATTENTION], len(ids)) != 0
        if padding := len(ids) - int(np.count_nonzero(is_real)):
            notes["padding_removed"] += padding
            ids, mask = ids[is_real], None if mask is None else mask[is_real]
    if not len(ids):
        raise Dropped("empty")
    return ids if mask is None else MaskedIds(ids, mask.view(np.uint8))

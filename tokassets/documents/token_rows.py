"""From a row's ids, its mask and its attention mask to a document."""

import re
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tokassets.documents.id_rows import (
    ATTENTION,
    LABELS,
    NO_MASKS,
    PROMPT_LENGTH,
    UNTRAINED,
    MaskedIds,
)
from tokassets.sources.pieces import BadRow, Dropped, Row

if TYPE_CHECKING:
    from tokassets.documents.imported import IdScheme

KNOWN_MASKS = (LABELS, "completion_mask", "assistant_masks")  # as transformers and TRL read them
_MOST_ROLES = 4  # a list with a word for each id, and more kinds of word, holds its tokens
_OF_THE_LOSS = re.compile("(?i)mask|label|loss|weight|train|target")
IdFlags = NDArray[np.bool_]


def _numbers(name: str, value: Any, count: int | None = None, kinds: str = "iub") -> NDArray[Any]:
    try:
        numbers = np.asarray(value) if isinstance(value, list | np.ndarray) else None
    except ValueError:
        numbers = None
    if numbers is None or numbers.ndim != 1 or (len(numbers) and numbers.dtype.kind not in kinds):
        raise BadRow(f"`{name}` is not a list of whole numbers")
    if count not in (None, len(numbers)):
        raise BadRow(f"`{name}` has {len(numbers):,} items, for {count:,} ids")
    is_list_of_ids = isinstance(value, list) and numbers.dtype.kind != "f"
    return numbers.astype(np.int64) if is_list_of_ids or not len(numbers) else numbers


def _mask(name: str, value: Any, ids: NDArray[Any]) -> IdFlags:
    """Read labels, a 0 or a 1 for each id, or the length of the prompt."""
    if type(value) is int and not re.search("(?i)(answer|response|completion|target)_?len", name):
        return np.arange(len(ids)) >= value
    if type(value) is int:
        return np.arange(len(ids)) >= len(ids) - value
    labels = _numbers(name, value, len(ids), "iubf")
    mask: IdFlags = labels != UNTRAINED
    if not (mask & (labels != ids)).any():
        return mask
    if not np.isin(labels, (0, 1)).all():
        raise BadRow(
            f"`{name}` is neither a 0 or a 1 for each id, nor the ids with -100 for some; it must "
            "not be shifted"
        )
    return labels.astype(np.bool_)


def _may_be_other_mask(name: str, value: Any, ids: NDArray[Any], mask: IdFlags | None) -> bool:
    """Say whether a field could say that other ids are trained than `mask` does."""
    if name in (ATTENTION, *NO_MASKS) or not isinstance(value, list | np.ndarray | int):
        return False
    if isinstance(value, int):
        return mask is None and 0 < value < len(ids) and bool(PROMPT_LENGTH.search(name))
    try:
        other = _mask(name, value, ids)
    except BadRow:
        if mask is None and len(value) == len(ids) and all(isinstance(v, str) for v in value):
            return 1 < len(set(value)) <= min(_MOST_ROLES, len(ids) // 3)
        is_span = len(value) == 2 < len(ids) and all(isinstance(n, int | np.integer) for n in value)
        if mask is None and is_span and 0 < value[0] < value[1] == len(ids):
            return True
        is_numbers = len(value) > 1 and all(isinstance(n, int | float | np.number) for n in value)
        is_shifted = is_numbers and len(value) == len(ids) and UNTRAINED in value
        return is_shifted or (is_numbers and mask is None and bool(_OF_THE_LOSS.search(name)))
    if not (other.any() or _OF_THE_LOSS.search(name)):
        return False
    return bool((~other if mask is None else mask & ~other).any())


def _unpadded(
    ids: NDArray[Any], attended: IdFlags, mask: IdFlags | None, scheme: "IdScheme"
) -> IdFlags:
    """Say which ids are no padding.

    Where EOS pads too, a packer that masks by id gives 0 to the separators, which must stay.
    """
    hidden = set(ids[~attended].tolist())
    if len(hidden - {scheme.end, scheme.begin}) > 1:
        raise BadRow(
            f"`{ATTENTION}` is 0 at ids that differ, which are no padding; if it says what is "
            f"trained, give the source `labels: {ATTENTION}`"
        )
    is_real, places = attended.copy(), np.flatnonzero(attended)
    if not len(places):
        return is_real
    inside, after = slice(places[0], places[-1]), places[-1] + 1
    is_real[inside] |= (ids[inside] == scheme.end) | (ids[inside] == scheme.begin)
    if after < len(ids) and ids[after] == scheme.end != ids[after - 1]:
        is_masked_by_id = bool((is_real != attended).any())
        is_real[after] = is_masked_by_id or (mask is not None and bool(mask[after]))
    return is_real


def ids_document(
    values: Row, others: Row, notes: Counter[str], scheme: "IdScheme"
) -> NDArray[Any] | MaskedIds:
    """Make the document of a row of ids.

    `values` has the ids, and then the mask if the source takes one. Padding is left out.
    """
    (name, value), *labelled = values.items()
    ids, mask = _numbers(name, value), None
    for name, value in labelled:
        mask = _mask(name, value, ids)
    if ATTENTION in others:
        attended = _numbers(ATTENTION, others[ATTENTION], len(ids), "iubf") != 0
        is_real = attended if attended.all() else _unpadded(ids, attended, mask, scheme)
    else:
        is_real = np.ones(len(ids), np.bool_)
    for name, value in others.items():
        unpadded = mask if is_real.all() else is_real if mask is None else mask & is_real
        if _may_be_other_mask(name, value, ids, unpadded):
            notes[f"unused_mask:{name}"] += 1
    if padding := len(ids) - int(np.count_nonzero(is_real)):
        notes["padding_removed"] += padding
        ids, mask = ids[is_real], None if mask is None else mask[is_real]
    if not len(ids):
        raise Dropped("empty")
    return ids if mask is None else MaskedIds(ids, mask.view(np.uint8))

"""From a row's ids, its mask and its attention mask to a document."""

from collections import Counter
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tokassets.documents.id_masks import IdFlags, is_whole, mask_of, numbers_of, require_one_reading
from tokassets.documents.id_rows import ATTENTION, MaskedIds
from tokassets.documents.mask_signs import is_finer_mask, signs_of, signs_of_mask
from tokassets.sources.pieces import BadRow, Dropped, Row

if TYPE_CHECKING:
    from tokassets.documents.imported import IdScheme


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


def _where_real(value: Any, is_real: IdFlags) -> Any:
    """Return a field less its padding, if it has a value for each id."""
    if not (isinstance(value, list | np.ndarray) and len(value) == len(is_real)):
        return value
    return value[is_real] if isinstance(value, np.ndarray) else [*compress(value, is_real)]


def ids_document(
    values: Row, others: Row, notes: Counter[str], scheme: "IdScheme"
) -> NDArray[Any] | MaskedIds:
    """Make the document of a row of ids.

    `values` has the ids, and then the mask if the source takes one. Padding is left out.
    """
    (name, value), *labelled = values.items()
    ids, mask = numbers_of(name, value), None
    for name, value in labelled:
        mask = mask_of(name, value, ids)
    if ATTENTION in others:
        numbered = numbers_of(ATTENTION, others[ATTENTION], len(ids), "iubf")
        if mask is not None and numbered.max(initial=0) > 1:  # each example has its number
            notes[f"joined_examples:{ATTENTION}"] += 1
        attended = numbered != 0
        is_real = attended if attended.all() else _unpadded(ids, attended, mask, scheme)
    else:
        is_real = np.ones(len(ids), np.bool_)
    if padding := len(ids) - int(np.count_nonzero(is_real)):
        notes["padding_removed"] += padding
        for name, value in labelled:
            require_one_reading(name, value, is_real)
        others = {name: _where_real(value, is_real) for name, value in others.items()}
        ids, mask = ids[is_real], None if mask is None else mask[is_real]
    for name, value in others.items():
        notes.update(signs_of(name, value, ids, mask, scheme))
    if not len(ids):
        raise Dropped("empty")
    if mask is not None:
        notes.update(signs_of_mask(ids, mask, scheme))
    if any(is_whole(value) for _, value in labelled):
        notes.update(f"finer_mask:{name}" for name in others if is_finer_mask(name, others[name]))
    return ids if mask is None else MaskedIds(ids, mask.view(np.uint8))

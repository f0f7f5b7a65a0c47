"""Which of a row's ids a field marks as trained."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokassets.documents.id_rows import LABELS, UNTRAINED
from tokassets.sources.pieces import BadRow

IdFlags = NDArray[np.bool_]
KNOWN_MASKS = (LABELS, "completion_mask", "assistant_masks")  # as transformers and TRL read them
_OF_THE_REPLY = re.compile(
    "(?i)answer|response|completion|target|tgt|output|reply|assistant|label|loss|generated|suffix"
)
_A_PLACE = re.compile("(?i)start|begin|offset|first|from|pos|idx|index|(^|_)at$")


def numbers_of(name: str, value: Any, count: int | None = None, kinds: str = "iub") -> NDArray[Any]:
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


def mask_of(name: str, value: Any, ids: NDArray[Any]) -> IdFlags:
    """Read labels, a 0 or a 1 for each id, or the prompt's or the reply's length or ids."""
    if is_whole(value):
        if value < 0:
            raise BadRow(f"`{name}` is {value}, which is no length")
        return _from(len(ids) - int(value) if counts_the_reply(name) else int(value), ids)
    part = numbers_of(name, value, kinds="iubf")
    if name != LABELS and 1 < len(part) < len(ids):
        if np.array_equal(part, ids[: len(part)]):
            return _from(len(part), ids)
        if np.array_equal(part, ids[-len(part) :]):
            return _from(len(ids) - len(part), ids)
    labels = numbers_of(name, part, len(ids), "iubf")
    mask: IdFlags = labels != UNTRAINED
    if not (mask & (labels != ids)).any():
        return mask
    if not np.isin(labels, (0, 1)).all():
        raise BadRow(
            f"`{name}` is neither a 0 or a 1 for each id, nor the ids with -100 for some; it must "
            "not be shifted"
        )
    return labels.astype(np.bool_)


def _from(first: int, ids: NDArray[Any]) -> IdFlags:
    return np.arange(len(ids)) >= first


def require_one_reading(name: str, value: Any, is_real: IdFlags) -> None:
    """Refuse a length that is counted from a padded end of the row."""
    if is_whole(value) and is_real.any() and not is_real[-1 if counts_the_reply(name) else 0]:
        raise BadRow(
            f"the row is padded where `{name}` counts from, and that may count the padding or "
            "not; give it a 0 or a 1 for each id, or leave the padding out"
        )


def counts_the_reply(name: str) -> bool:
    return bool(_OF_THE_REPLY.search(name) and not _A_PLACE.search(name))


def is_whole(value: Any) -> bool:
    """Say whether a value is a whole number. pandas makes floats of a column with a gap."""
    is_number = isinstance(value, int | float | np.integer) and not isinstance(value, bool)
    return is_number and value % 1 == 0

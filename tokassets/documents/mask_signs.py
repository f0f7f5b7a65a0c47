"""Signs that a field beside a row's ids says which of them are trained, whatever its name."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tokassets.documents.id_masks import IdFlags, counts_the_reply, is_whole, mask_of
from tokassets.documents.id_rows import ATTENTION, NO_MASKS, UNTRAINED
from tokassets.sources.notes import AT_OTHER_SEAM, AT_SEAM, INSIDE_IDS, UNUSED_MASK
from tokassets.sources.pieces import BadRow
from tokassets.tokenizers.decoding import text_decoder

if TYPE_CHECKING:
    from tokassets.documents.imported import IdScheme

_OF_THE_LOSS = re.compile("(?i)mask|label|loss|weight|train|target|assistant|completion|response")
_PROMPT = "prompt|context|ctx|source|src|prefix|instruction|query|question"
_REPLY = "answer|response|completion|target|assistant|label|loss|reply"
_PROMPT_LENGTH = re.compile(
    rf"(?i)({_PROMPT})_?(len|size|tok|end)|({_REPLY})_?(start|offset|begin|len)"
    rf"|(^|_)(n|num|len)_({_PROMPT})(_tok\w*)?$"
)
_OF_EXAMPLES = re.compile(r"(cu_)?(seq|doc|sample|example)[a-z]*?_?(len|start|offset|bound)\w*")
_MOST_ROLES = 4  # a list with a value for each id, and more kinds of value, names no roles
_SHORTEST_PART = 4  # ids; smaller numbers fall in the opening that all rows share
_PROMPT_ENDS = tuple("\n:?.!>]=：？。")


def signs_of(
    name: str, value: Any, ids: NDArray[Any], mask: IdFlags | None, scheme: "IdScheme"
) -> Iterator[str]:
    """Yield the notes of a field that could say that other ids are trained than `mask` does."""
    if _parts_examples(name, value) and (mask is not None or not _has_markers(ids, scheme)):
        yield f"joined_examples:{name}"
    if name in (ATTENTION, *NO_MASKS):
        return
    if isinstance(value, list | np.ndarray):
        try:
            other = mask_of(name, value, ids)
        except BadRow:
            if len(value) and _is_like_mask(name, value, ids, mask, scheme):
                yield f"unreadable_mask:{name}"
            return
        is_untrained = ~other if mask is None else mask & ~other
        if is_untrained.any() and (other.any() or _OF_THE_LOSS.search(name)):
            yield f"{UNUSED_MASK}:{name}"
    elif mask is None and is_whole(value) and 0 < value < len(ids):
        yield from _signs_of_number(name, int(value), ids, scheme)


def signs_of_mask(ids: NDArray[Any], mask: IdFlags, scheme: "IdScheme") -> list[str]:
    """Return the note of a mask that stops short of the row's end marker, if this one does."""
    last = len(mask) - 1 - int(mask[::-1].argmax())
    if not mask[last] or last + 1 == len(ids) or ids[last] == scheme.end:
        return []
    if ids[last + 1] == scheme.end:
        return ["untrained_end"]
    is_padding = len(set(ids[last + 1 :].tolist())) == 1
    return ["inverted_mask"] if mask[0] and not is_padding else []


def is_finer_mask(name: str, value: Any) -> bool:
    """Say whether a list leaves out parts of a reply, which no length can."""
    is_list = isinstance(value, list | np.ndarray) and _OF_THE_LOSS.search(name)
    if name in (ATTENTION, *NO_MASKS) or not (is_list and all(map(is_whole, value))):
        return False
    flags = np.asarray(value)
    return bool(np.isin(flags, (0, 1)).all() and not np.trim_zeros(flags).all())


def _has_markers(ids: NDArray[Any], scheme: "IdScheme") -> bool:
    return bool(((ids[1:-1] == scheme.end) | (ids[1:-1] == scheme.begin)).any())


def _parts_examples(name: str, value: Any) -> bool:
    """Say whether a field shows that a row holds several examples, as packers write one."""
    if not isinstance(value, list | np.ndarray):
        return False
    if name == "position_ids":
        return bool(np.count_nonzero(np.asarray(value) == 2) > 1)  # padding repeats 0 or 1
    return bool(_OF_EXAMPLES.fullmatch(name)) and len(value) > (2 if "cu_" in name else 1)


def _signs_of_number(name: str, number: int, ids: NDArray[Any], scheme: "IdScheme") -> list[str]:
    """A count of words falls anywhere in a row. A prompt's length falls where a text ends."""
    if _PROMPT_LENGTH.search(name):
        return [f"{UNUSED_MASK}:{name}"]
    if number < _SHORTEST_PART:
        return []
    place = len(ids) - number if counts_the_reply(name) else number
    places = {AT_SEAM: place, AT_OTHER_SEAM: len(ids) - place}
    seams = [sign for sign, place in places.items() if _is_seam(ids, place, scheme)]
    return [f"{sign}:{name}" for sign in (INSIDE_IDS, *seams)]


def _is_seam(ids: NDArray[Any], place: int, scheme: "IdScheme") -> bool:
    """Say whether a line, a sentence or a turn ends just before that place."""
    if not _SHORTEST_PART <= place < len(ids) or (ids[place:] == ids[-1]).all():
        return False  # a marker or padding is no reply
    around, decoder = ids[place - 3 : place + 1], text_decoder(scheme.frozen)
    if scheme.foreign(around):
        return False
    before, after = decoder.text(around[:-1]).rstrip(" "), decoder.text(around[-1:])
    has_control = decoder.is_control[around[-2:]].any()
    return bool(has_control or before.endswith(_PROMPT_ENDS) or after.startswith("\n"))


def _is_like_mask(
    name: str, value: Any, ids: NDArray[Any], mask: IdFlags | None, scheme: "IdScheme"
) -> bool:
    """Say whether a list that is no mask may say what is trained in a way of its own."""
    are_numbers = len(value) > 1 and all(isinstance(n, int | float | np.number) for n in value)
    if are_numbers and len(value) == len(ids) and UNTRAINED in value:  # shifted labels
        return True
    if mask is not None:
        return False
    is_named = bool(_OF_THE_LOSS.search(name))
    if are_numbers and is_named:
        return True
    if len(value) == len(ids):
        return _are_roles(value, ids, scheme)
    return _are_spans(value, len(ids), is_named)


def _are_roles(value: Any, ids: NDArray[Any], scheme: "IdScheme") -> bool:
    """Say whether a value for each id sorts them into a few runs, which are not just documents."""
    if not all(isinstance(item, str | int | np.integer) for item in value):
        return False
    if not 1 < len(set(value)) <= min(_MOST_ROLES, len(ids) // 3):
        return False
    roles = np.asarray(value)
    changes = np.flatnonzero(roles[1:] != roles[:-1])
    part_documents = (ids[changes] == scheme.end) | (ids[changes + 1] == scheme.begin)
    return roles.dtype.kind == "U" or not part_documents.all()


def _are_spans(value: Any, count: int, is_named: bool) -> bool:
    """Say whether a list has the start and the stop of replies, of which the last ends the row."""
    spans = value if isinstance(value[0], list | dict) else [value]
    edges = []
    for span in spans:
        members = span.values() if isinstance(span, dict) else span
        if not isinstance(span, dict | list | np.ndarray):
            return False
        if len(own := sorted(filter(is_whole, members))) != 2:
            return False
        edges += own
    are_inside = edges == sorted(edges) and edges[0] >= 0 and edges[-1] <= count
    is_a_part = edges[0] > 0 or len(edges) > 2
    return count > 2 and are_inside and is_a_part and (is_named or edges[-1] >= count - 2)

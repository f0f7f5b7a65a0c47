"""A `Digits` step for fastokens, which is many times faster on GPT-2's pattern alone.

Where no token has a digit beside another character, that step changes little. It keeps a run of
white space before a digit whole, and parts the numerals that are not ASCII from their neighbours.
So texts are cut at those places, and the step is left out.
"""

import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import starts_of
from tokassets.tokenizers.engines.normalizing import IdsAndLengths
from tokassets.tokenizers.frozen import steps_of

_SPACE, _DIGIT, _NUMERAL = 1, 2, 3
_LAST_PLANE_WITH_NUMERALS = 1
_Encode = Callable[[list[str]], IdsAndLengths]


def without_digits_step(content: dict[str, Any]) -> dict[str, Any] | None:
    """Return a tokenizer's JSON without that step; None unless `cut_at_digits` makes up for it."""
    match [*steps_of(content["pre_tokenizer"])]:
        case [
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True} as rest,
        ] if content["model"]["type"] == "BPE" and not content["normalizer"]:
            added = {token["content"]: token["single_word"] for token in content["added_tokens"]}
            may_be_cut = re.compile(r"(^|\s)\d|[^\x00-\x7f]").search
            has_digit = re.compile(r"[0-9].|.[0-9]").search
            if not (
                any(added.values())
                or any(map(may_be_cut, added))
                or any(map(has_digit, content["model"]["vocab"].keys() - added))
            ):
                return content | {"pre_tokenizer": rest}
    return None


def _kinds_of_characters() -> NDArray[np.uint8]:
    """The reference says what a numeral is, since each library has its own release of Unicode."""
    from tokenizers.pre_tokenizers import Digits

    kinds = np.zeros(0x110000, np.uint8)
    points = [*range(0xD800), *range(0xE000, (_LAST_PLANE_WITH_NUMERALS + 1) << 16)]
    kinds[[point for point in points if chr(point).isspace()]] = _SPACE
    parts = Digits(individual_digits=True).pre_tokenize_str("aa".join(map(chr, points)))
    kinds[[ord(part) for part, _ in parts if len(part) == 1]] = _NUMERAL
    kinds[ord("0") : ord("9") + 1] = _DIGIT
    return kinds


def cut_at_digits(encode: _Encode) -> _Encode:
    table = _kinds_of_characters()

    def encode_parts(texts: list[str]) -> IdsAndLengths:
        whole = "".join(texts)
        kinds = table.take(np.frombuffer(whole.encode("utf-32-le"), "<u4"))
        places = np.flatnonzero(kinds >= _DIGIT)
        numerals = places[kinds[places] == _NUMERAL]
        places = places[places >= 2]
        spaced = places[(kinds[places - 1] == _SPACE) & (kinds[places - 2] == _SPACE)]
        text_edges = starts_of(np.fromiter(map(len, texts), np.int64, len(texts)))
        edges = np.unique(np.concatenate([text_edges, spaced, numerals, numerals + 1]))
        ids, lengths = encode([whole[start:stop] for start, stop in pairwise(edges.tolist())])
        return ids, np.diff(starts_of(lengths)[edges.searchsorted(text_edges)])

    return encode_parts

"""Which words of an item tell it from others, and which rows are the options of one question."""

import re

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokassets.base.arrays import Integers
from tokassets.decontamination.letters import folded

MOST_OPTIONS = 16  # rows that one question may have
_LONGEST_PHRASED = 400  # characters; in a longer part, common words decide nothing
_A_KEY = re.compile(r"(?i)true|false|yes|no|[01](\.0)?|(in)?correct|right|wrong")
_WORD = re.compile(r"[^\W_]+")

# The words with which any quiz asks. A benchmark's own stock phrases are learnt, in any language.
_QUIZ_WORDS = frozenset(
    """
    a about above according accurate accurately all an and answer answers any applies apply
    appropriate are as at be been being below best by can cannot choice choices choose complete
    completes concerning consider considered correct correctly could define defined defines
    definition describe described describes description did do does each example examples except
    explain explains explanation fact facts false following follows for from given had has have how
    identify if in inaccurate incorrect is it its least likely listed may might most must no not of
    on one ones only option options or other pick question questions refer refers regarding
    respect right s select sentence sentences should shown statement statements term than that the
    their them there these they this those to true two valid was were what when where which who
    why will with would wrong you
    alternative alternatives among assertion assertions blank claim claims conclusion conclusions
    diagnosis fill indicate inference inferred mark next probable proposition propositions provided
    response responses single step suitable
    """.split()  # noqa: SIM905
)


def telling_bytes(part: str, letters: bytes) -> bytes:
    """Return a flag for each byte of a part's letters: whether it is outside every quiz word."""
    if len(part) <= _LONGEST_PHRASED:
        words = _WORD.findall(
            part.lower() if part.isascii() else " ".join(map(folded, part.split()))
        )
        flags = [(b"\0" if word in _QUIZ_WORDS else b"\1") * len(word.encode()) for word in words]
        if "".join(words).encode() == letters:  # else the tokenizer has lost some
            return b"".join(flags)
    return b"\1" * len(letters)


def stem_of(parts: list[str]) -> int:
    """Return a hash of what a row would share with the other options of its question, or 0.

    It is odd if that text asks something.
    """
    if len(parts) > 2 and _A_KEY.fullmatch(parts[-1].strip()):  # which says if its option is right
        parts = parts[:-1]
    if len(parts) > 1:
        stem, rest = "".join(part for part in parts[:-1] if len(part.strip()) > 1), parts[-1]
    else:
        stem, mark, rest = "".join(parts).rpartition("?")
        stem += mark
    if not stem or "?" in rest:  # then the stem is a passage or an instruction
        return 0
    return xxhash.xxh3_64_intdigest(stem.encode()) >> 3 << 2 | 2 | ("?" in stem)


def question_numbers(stems: NDArray[np.int64]) -> Integers:
    """Return for each item the first that has its question: itself, unless rows are options."""
    distinct, firsts, places, counts = np.unique(
        stems, return_index=True, return_inverse=True, return_counts=True
    )
    is_instruction = (counts == len(stems)) & (distinct % 2 == 0)
    is_question = (distinct != 0) & (counts <= MOST_OPTIONS) & ~is_instruction
    return np.where(is_question[places], firsts[places], np.arange(len(stems)))

"""Which words of an item tell it from others, and which rows are the options of one question."""

import re
from array import array

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokassets.base.arrays import Integers
from tokassets.decontamination.letters import folded

MOST_OPTIONS = 16  # rows that one question may have
_LONGEST_PHRASED = 400  # characters; in a longer part, common words decide nothing
_MOST_KEYS = 2  # values of a last part that says whether its option is right
_AN_ORDER = re.compile(r"(?i)\W*(choose|select|pick|mark|circle|tick)\b\D*")
_MOST_IN_AN_ORDER = 2  # words of its own, with which it still says nothing without its options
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
        if _AN_ORDER.fullmatch(part) and len({*words} - _QUIZ_WORDS) <= _MOST_IN_AN_ORDER:
            return bytes(len(letters))
        if "".join(words).encode() == letters:  # else the tokenizer has lost some
            return b"".join(flags)
    return b"\1" * len(letters)


class Stems:
    """Learns from a benchmark's rows, one by one, which of them are options of one question."""

    def __init__(self) -> None:
        self._plain, self._keyed = array("q"), array("q")
        self._keys = set[str]()

    def __len__(self) -> int:
        return len(self._plain)

    def add(self, parts: list[str]) -> None:
        self._plain.append(_stem_of(parts))
        if len(self._keys) <= _MOST_KEYS:
            self._keys.add(parts[-1].strip().casefold())
            self._keyed.append(_stem_of(parts[:-1]) if len(parts) > 2 else self._plain[-1])

    def question_numbers(self) -> Integers:
        have_keys = len(self._keys) <= _MOST_KEYS
        return _question_numbers(np.asarray(self._keyed if have_keys else self._plain))


def _stem_of(parts: list[str]) -> int:
    """Return a hash of what a row would share with the other options of its question, or 0.

    It is odd if that text asks something.
    """
    if len(parts) > 1:
        stem, rest = "".join(part for part in parts[:-1] if len(part.strip()) > 1), parts[-1]
    else:
        stem, mark, rest = "".join(parts).rpartition("?")
        stem += mark
    if not stem or "?" in rest:  # then the stem is a passage or an instruction
        return 0
    return xxhash.xxh3_64_intdigest(stem.encode()) >> 3 << 2 | 2 | ("?" in stem)


def _question_numbers(stems: NDArray[np.int64]) -> Integers:
    """Return for each item the first that has its question: itself, unless rows are options."""
    distinct, firsts, places, counts = np.unique(
        stems, return_index=True, return_inverse=True, return_counts=True
    )
    is_instruction = (counts == len(stems)) & (distinct % 2 == 0)
    is_question = (distinct != 0) & (counts <= MOST_OPTIONS) & ~is_instruction
    return np.where(is_question[places], firsts[places], np.arange(len(stems)))

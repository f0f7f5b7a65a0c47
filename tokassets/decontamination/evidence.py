"""How much of an item, or of its question, the letters that a document shares with it amount to.

Questions on one subject share many phrases. So shared letters count in full only if they run from
the text's start to its end, or make a passage.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokassets.decontamination.items import LEAST_LETTERS, LEAST_OWN_LETTERS

# A score of 1 needs so many letters unbroken, or so many in all; a lower one, fewer in proportion.
UNBROKEN_LETTERS, SCATTERED_LETTERS = 128, 400
_LONGEST_WORD = 16  # letters, which may be replaced in any text
_LEAST_KEPT = 0.85  # of a text with several changes
_LEAST_TELLING = 0.3  # of its letters outside quiz words
_MOST_INSERTED = 0.3


class SharedText(NamedTuple):
    """An item or its question, with a value for each byte."""

    weights: NDArray[np.uint8]  # the letters that it counts for
    counted: NDArray[np.uint8]  # the same, but 0 where it is not the item's own
    telling: NDArray[np.uint8]  # 0 in the words that any quiz has
    covered: NDArray[np.bool_]  # the document has it
    inserted: int  # letters of other words that the document has in between

    def score(self, question: int) -> float:
        """Return the higher share: of the first `question` bytes, or of them all.

        Different questions often have the same options, so those need twice the passage.
        """
        asked = self._first(question)
        of_question = asked._share() if asked._is_spanned() else asked._share_in_passage(1)
        is_whole = self.covered[self.counted > 0].all()
        return max(of_question, self._share() if is_whole else self._share_in_passage(2))

    def _first(self, size: int) -> "SharedText":
        weights, counted, telling = self.weights[:size], self.counted[:size], self.telling[:size]
        return SharedText(weights, counted, telling, self.covered[:size], self.inserted)

    def _share(self) -> float:
        """Return the covered share of the counted letters; 0 if so few may agree by chance."""
        shared = int(self.counted[self.covered].sum())
        if self.weights[self.covered].sum() < LEAST_LETTERS:
            return 0.0
        if shared < LEAST_OWN_LETTERS and not self.covered.all():
            return 0.0
        is_telling = (self.counted * self.telling)[self.covered].any()
        return shared / int(self.counted.sum()) if is_telling else 0.0

    def _share_in_passage(self, times: int) -> float:
        letters = self.counted * self.covered
        breaks = ~self.covered
        breaks[1:-1] &= breaks[:-2] | breaks[2:]  # one lost letter may be an option's label
        unbroken = np.bincount(np.cumsum(breaks), letters).max()
        length = max(unbroken / UNBROKEN_LETTERS, letters.sum() / SCATTERED_LETTERS)
        return min(self._share(), float(length) / times)

    def _is_spanned(self) -> bool:
        """Say whether the document has the text from end to end, with few changes."""
        told = self.counted * self.telling
        if told[self.covered].sum() < _LEAST_TELLING * told.sum():
            return False
        if self.inserted > _MOST_INSERTED * self.weights.sum():
            return False
        own = np.flatnonzero(self.counted)
        lost = own[~self.covered[own]]
        if not len(lost):
            return True
        is_one_word = lost[-1] - lost[0] < _LONGEST_WORD
        has_ends = self.covered[[0, own[0]]].any() and self.covered[[own[-1], -1]].any()
        return bool(has_ends and (is_one_word or self._share() >= _LEAST_KEPT))

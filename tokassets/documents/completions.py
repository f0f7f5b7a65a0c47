"""A prompt and its completion as one text, with no chat template. The prompt is not trained."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokassets.tokenizers.encoder import Encoded, TextEncoder

ENDS_IN_CONTROL = "ends_in_control_token"  # which may be the mixture's end marker
_LONGEST_CONTROL = 100


class Completion(NamedTuple):
    prompt: str
    completion: str

    def canonical(self) -> bytes:
        return (self.prompt + self.completion).encode()


class CompletionEncoder:
    """The encoder of prompts with their completions.

    As in TRL, training starts where the ids stop being those of the prompt alone.
    """

    def __init__(self, plain: TextEncoder) -> None:
        self.plain = plain

    def encode(self, documents: list[Completion]) -> Encoded:
        encoded = self.plain.encode([self.text_of(document) for document in documents])
        prompts = self.plain.encode_uncounted([document.prompt for document in documents])
        encoded.mask = np.ones(len(encoded.ids), np.uint8)
        encoded.notes[ENDS_IN_CONTROL] += sum(map(self._ends_in_control, documents))
        start = prompt_start = 0
        for length, prompt_length in zip(encoded.lengths, prompts.lengths, strict=True):
            shared = min(length, prompt_length)
            is_same = encoded.ids[start:][:shared] == prompts.ids[prompt_start:][:shared]
            encoded.mask[start:][:shared] = ~np.logical_and.accumulate(is_same)
            start += length
            prompt_start += prompt_length
        return encoded

    def _ends_in_control(self, item: Completion) -> bool:
        end = item.completion.rstrip()[-_LONGEST_CONTROL:]
        return any(match.end() == len(end) for match in self.plain.controls.finditer(end))

    def content(self, item: Completion) -> bytes:
        return item.canonical()

    def sizes(self, items: Sequence[Completion], encoded: Encoded) -> NDArray[np.int64]:
        return np.array([len(item.prompt) + len(item.completion) for item in items], np.int64)

    def text_of(self, item: Completion) -> str:
        return item.prompt + item.completion

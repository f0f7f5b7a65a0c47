"""From the spans of a text to the tokens that overlap them."""

import unicodedata
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from tokassets.tokenizers.chat.templates import Extent
from tokassets.tokenizers.engines.admission import Ids, guarded
from tokassets.tokenizers.frozen import Frozen, steps_of, vocabulary

Mask = NDArray[np.uint8]
_UNKNOWN_BYTES = 1 << 40  # no text is that long, so a chat with such a token never adds up


class Masker:
    """Places tokens by their lengths in bytes where that is certain, else by the reference."""

    def __init__(self, frozen: Frozen) -> None:
        self._tokenizer = vocabulary(frozen)
        content = orjson.loads(frozen.read_tokenizer())
        normalizers = list(steps_of(content["normalizer"]))
        self._composes = bool(normalizers)
        self._token_bytes: NDArray[np.int64] | None = None
        if all(step["type"] == "NFC" for step in normalizers) and _only_splits_bytes(content):
            sizes = np.full(frozen.max_id + 1, _UNKNOWN_BYTES, np.int64)
            model = content["model"]
            sizes[list(model["vocab"].values())] = list(map(len, model["vocab"]))
            for token in content["added_tokens"]:
                sizes[token["id"]] = len(token["content"].encode())
            if model.get("unk_token") in model["vocab"]:
                sizes[model["vocab"][model["unk_token"]]] = _UNKNOWN_BYTES
            self._token_bytes = sizes

    @property
    def counts_bytes(self) -> bool:
        return self._token_bytes is not None

    def by_bytes(self, text: str, ids: Ids, spans: list[Extent]) -> Mask | None:
        """Return the mask, or None unless the tokens spell the text byte for byte.

        Without normalization tokens can only lose bytes, so it is enough that the lengths add up.
        """
        if self._token_bytes is None or not len(ids):
            return None
        edges = [edge for span in spans for edge in span]
        size = len(text)
        if not text.isascii():
            if self._composes and not unicodedata.is_normalized("NFC", text):
                return None
            size = done = 0
            for place, edge in enumerate(edges):
                size += len(text[done:edge].encode())
                edges[place], done = size, edge
            size += len(text[done:].encode())
        ends = self._token_bytes.take(ids).cumsum()
        if ends[-1] != size:
            return None
        # The tokens that hold each span's first byte and its last.
        holders = ends.searchsorted([edge + 1 - place % 2 for place, edge in enumerate(edges)])
        mask = np.zeros(len(ids), np.uint8)
        for first, last in holders.reshape(-1, 2).tolist():
            mask[first : last + 1] = 1
        return mask

    def by_offsets(self, text: str, spans: list[Extent]) -> tuple[Ids, Mask]:
        """Return the reference's ids and their mask. It may raise `EngineError`."""
        [encoding] = guarded(lambda: self._tokenizer.encode_batch([text], add_special_tokens=False))
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        mask = np.zeros(len(starts), np.uint8)
        for start, end in spans:
            mask[(starts < end) & (np.maximum(ends, starts + 1) > start)] = 1
        return np.array(encoding.ids, np.uint32), mask


def _only_splits_bytes(content: dict[str, Any]) -> bool:
    """Say whether this is byte-level BPE, a character of the vocabulary to a byte, that adds
    none.
    """
    model, steps = content["model"], list(steps_of(content["pre_tokenizer"]))
    kinds = [step["type"] for step in steps]
    return (
        model["type"] == "BPE"
        and not any(map(model.get, ("continuing_subword_prefix", "end_of_word_suffix")))
        and not model.get("byte_fallback")
        and kinds.count("ByteLevel") == 1
        and set(kinds) <= {"ByteLevel", "Split", "Digits", "Punctuation"}
        and not any(step.get("add_prefix_space") for step in steps)
    )

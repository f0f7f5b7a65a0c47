"""What comes before a text is cut into words, for engines that do only the rest."""

from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from tokassets.tokenizers.frozen import any_of, steps_of

IdsAndLengths = tuple[NDArray[np.uint32], NDArray[np.int64]]

_MAX_ADDED_TOKENS = 2048  # searching for more costs what an engine saves
# These look no further than a character and its marks, so never across two ASCII characters.
_STAYS_IN_A_GRAPHEME = {
    *("BertNormalizer", "Precompiled", "Lowercase", "StripAccents"),
    *("NFC", "NFD", "NFKC", "NFKD"),
}
_SHORTEST_SHORTCUT = 24  # fewer ASCII characters cost the reference less than another call does


def steps_in(part: Any) -> list[dict[str, Any]]:
    """Return the steps of a loaded normalizer or pre-tokenizer."""
    return [] if part is None else list(steps_of(orjson.loads(part.__getstate__())))


class Normalizer:
    """Gives the reference's normalized text. Where it can, it looks runs of ASCII up in a table."""

    def __init__(self, reference: Any) -> None:
        self._exactly = reference.normalizer.normalize_str if reference.normalizer else str
        kinds = {step["type"] for step in steps_in(reference.normalizer)}
        self._has_table = bool(kinds) and kinds <= _STAYS_IN_A_GRAPHEME
        # 0 stands for a byte that the reference must see.
        table = bytearray(256)
        for byte in range(128):
            if len(normalized := self._exactly(chr(byte)).encode()) == 1:
                table[byte] = normalized[0]
        if self._exactly("\r\n") != "\r\n".translate(table):  # ASCII's one grapheme of two
            table[ord("\r")] = 0
        self._table = bytes(table)

    def __call__(self, text: str) -> bytes:
        if not self._has_table:
            return str(self._exactly(text)).encode()
        raw = text.encode()
        looked_up = raw.translate(self._table)
        if 0 not in looked_up:
            return looked_up
        unknown = np.flatnonzero(np.frombuffer(looked_up, np.uint8) == 0)
        gaps = np.flatnonzero(np.diff(unknown) > _SHORTEST_SHORTCUT)
        # A run takes a character from each side, which a mark may be attached to.
        starts = [max(0, int(unknown[0]) - 1), *(unknown[gaps + 1] - 1).tolist()]
        stops = [*(unknown[gaps] + 2).tolist(), int(unknown[-1]) + 2]
        parts, done = [], 0
        for start, stop in zip(starts, stops, strict=True):
            parts += [looked_up[done:start], self._exactly(raw[start:stop].decode()).encode()]
            done = stop
        return b"".join([*parts, looked_up[done:]])


def packed_ids(tokenizer: Any, text: str) -> bytes:
    [row] = tokenizer.encode_batch_fast([text], add_special_tokens=False)
    return array("I", row.ids).tobytes()


def after_normalizing(
    reference: Any, rest: Callable[[list[bytes]], IdsAndLengths]
) -> Callable[[list[str]], IdsAndLengths]:
    """Return an engine that gives `rest` normalized texts, in UTF-8. An empty one must get no ids.

    The rules of added tokens are not imitated: the reference encodes whole a text that spells one.
    """
    added = reference.get_added_tokens_decoder().values()
    if len(added) > _MAX_ADDED_TOKENS:
        raise ValueError(f"it has more than {_MAX_ADDED_TOKENS:,} added tokens")
    normalize = Normalizer(reference)
    as_written = any_of(token.content for token in added)
    as_normalized = any_of(normalize(token.content).decode() for token in added if token.normalized)

    def encode(texts: list[str]) -> IdsAndLengths:
        normalized = list(map(normalize, texts))
        whole = {}
        for place, text in enumerate(texts):
            if as_written.search(text) or as_normalized.search(normalized[place].decode()):
                whole[place] = packed_ids(reference, text)
                normalized[place] = b""
        ids, lengths = rest(normalized)
        if places := list(whole):
            starts = np.cumsum(lengths)[places]
            lengths[places] = [len(row) // 4 for row in whole.values()]
            missing = np.frombuffer(b"".join(whole.values()), np.uint32)
            ids = np.insert(ids, np.repeat(starts, lengths[places]), missing)
        return ids, lengths

    return encode

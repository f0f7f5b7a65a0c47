"""Ids back to the bytes of their text, fast enough to do for every imported document."""

import re
from collections.abc import Callable
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from tokassets.tokenizers.encoder import LOADED
from tokassets.tokenizers.frozen import Frozen, steps_of, vocabulary

_PROBES = ("Two  spaces,\ta Tab\r\n\n", " e\u0301 ﬁ ｆ", "汉字 👍🏽 don't .")
_SENTENCEPIECE = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]
_STRIP = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
# Byte-level BPE spells printable bytes as themselves, and the others from U+0100 up.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
BYTE_OF_LETTER = {256 + place: byte for place, byte in enumerate(_UNPRINTABLE)}
_BYTE_LEVEL = re.compile("[!-~¡-¬®-Ń]*")


def _byte_level(token: str) -> bytes:
    is_spelled = _BYTE_LEVEL.fullmatch(token)
    return token.translate(BYTE_OF_LETTER).encode("latin-1") if is_spelled else token.encode()


def _sentencepiece(token: str) -> bytes:
    is_byte = re.fullmatch("<0x[0-9A-Fa-f]{2}>", token)
    return bytes.fromhex(token[3:5]) if is_byte else token.replace("▁", " ").encode()


class _TokenBytes(dict[int, bytes]):
    """The bytes of each id, worked out on first use: an import decodes only a small sample."""

    def __init__(
        self, tokens: list[Any], spell: Callable[[str], bytes], literal: dict[int, bytes]
    ) -> None:
        super().__init__(literal)
        self._tokens, self._spell = tokens, spell

    def __missing__(self, id_: int) -> bytes:
        return self.setdefault(id_, self._spell(self._tokens[id_] or ""))

    @cached_property
    def table(self) -> Any:
        """The bytes of every id, as an Arrow array. `pa.array` would load pandas."""
        import pyarrow as pa

        spelled = [
            self.get(id_) or self._spell(token or "") for id_, token in enumerate(self._tokens)
        ]
        offsets = np.cumsum([0, *map(len, spelled)], dtype=np.int64)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(spelled))]
        return pa.Array.from_buffers(pa.large_binary(), len(spelled), buffers)


class TextDecoder:
    """A thread-safe decoder.

    Where a token's bytes do not depend on its neighbours, it looks them up.
    """

    def __init__(self, frozen: Frozen) -> None:
        self._tokenizer = tokenizer = vocabulary(frozen)
        tokens = list(map(tokenizer.id_to_token, range(frozen.max_id + 1)))
        self.gaps = [id_ for id_, token in enumerate(tokens) if token is None]
        added = tokenizer.get_added_tokens_decoder()
        self.is_control = np.zeros(len(tokens), np.bool_)
        self.is_control[[id_ for id_, token in added.items() if token.special]] = True
        steps = [*steps_of(tokenizer.decoder and orjson.loads(tokenizer.decoder.__getstate__()))]
        self._strips = steps == [*_SENTENCEPIECE, _STRIP]
        self._spellings = None
        if [step["type"] for step in steps] == ["ByteLevel"]:
            literal = {id_: token.content.encode() for id_, token in added.items()}
            self._spellings = _TokenBytes(tokens, _byte_level, literal)
        elif self._strips or steps == _SENTENCEPIECE:
            self._spellings = _TokenBytes(tokens, _sentencepiece, {})

    def decode(self, ids: NDArray[Any], edges: NDArray[np.int64]) -> list[Any]:
        """Return the bytes of each `ids[edges[n] : edges[n + 1]]`.

        Ids may spell some that are not UTF-8.

        Every id must be in the vocabulary.
        """
        if self._spellings is None:
            rows = (ids[start:stop].tolist() for start, stop in pairwise(edges.tolist()))
            return [self._tokenizer.decode(row, skip_special_tokens=False).encode() for row in rows]
        import pyarrow as pa
        import pyarrow.compute as pc

        buffers = [None, pa.py_buffer(np.ascontiguousarray(ids))]
        places = pa.Array.from_buffers(pa.from_numpy_dtype(ids.dtype), len(ids), buffers)
        _, offsets, data = pc.take(self._spellings.table, places, boundscheck=False).buffers()
        view, ends = memoryview(data), np.frombuffer(offsets, np.int64)[edges].tolist()
        texts = [view[start:stop] for start, stop in pairwise(ends)]
        return [text[bytes(text[:1]) == b" " :] for text in texts] if self._strips else texts

    def text(self, ids: NDArray[Any]) -> str:
        """Return the text of some ids, with U+FFFD for what is not UTF-8."""
        if self._spellings is None:
            return str(self._tokenizer.decode(ids.tolist(), skip_special_tokens=False))
        content = b"".join(map(self._spellings.__getitem__, ids.tolist()))
        return (content.removeprefix(b" ") if self._strips else content).decode(errors="replace")

    def encoded(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    @cached_property
    def is_blank(self) -> NDArray[np.bool_]:
        """Which ids spell nothing but white space."""
        edges = np.arange(len(self.is_control) + 1)
        return np.array([not bytes(text).strip() for text in self.decode(edges[:-1], edges)])

    @cached_property
    def is_lossy(self) -> bool:
        """Whether it is seen to change texts, as by lower case, Unicode forms or white space."""
        return any(self.text(np.array(self.encoded(text), np.int64)) != text for text in _PROBES)


@lru_cache(maxsize=2)
def text_decoder(frozen: Frozen) -> TextDecoder:
    return TextDecoder(frozen)


LOADED.append(text_decoder)

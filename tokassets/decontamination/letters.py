"""Tokens as letters: their text in one case, less accents, white space and punctuation.

The result depends on the text alone, however it was cut into tokens. Digits count as letters, and
control tokens as nothing.
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, starts_of
from tokassets.store.shard_file import Shard
from tokassets.tokenizers.decoding import BYTE_OF_LETTER
from tokassets.tokenizers.frozen import Frozen, steps_of, vocabulary

BATCH_TOKENS = 1 << 18

_CONTEXT_TOKENS = 16
_SHOWN_TOKENS = 512  # of each end of a passage
_ASCII_MARKS = bytes(byte for byte in range(128) if not chr(byte).isalnum())
# HTML that stands inside sentences. Its letters would part those of a question.
MARKUP = re.compile(
    rb"</?(?:a|b|i|u|p|br|em|strong|span|su[bp]|code|font|mark)(?: [\w-]++=[^<>]{1,96}+)? ?/?>"
    rb"|&#?\w{2,8};"
)
# A token that holds the start of it, and one that could go on from `<` or `&` to a tag or entity.
_OPENING = re.compile(rb"</?[a-z]|&#?\w")
_AFTER_OPENING = re.compile(rb"[/#\w]")
_MARKUP_TOKENS = 128  # the most that are followed
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
# By a character's first byte: which of the four bytes from there are its own.
_OWN_BYTES = np.repeat(np.array([0xFFFF, 0xFFFFFF, 0xFFFFFFFF], np.uint32), [0xE0, 0x10, 0x10])
# By a byte, the letters that it counts for. A Chinese character tells as much as two.
WEIGHTS = np.repeat(np.array([1, 0, 1, 2, 1], np.uint8), [0x80, 0x40, 0x24, 0x06, 0x16])


def folded(text: str) -> str:
    """Return the letters of a text. Marks that are vowels, as in Hindi or Thai, are among them."""
    plain = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).upper().casefold())
    return "".join(
        character
        for character in plain
        if unicodedata.category(character)[0] in "LNM"
        and not (unicodedata.combining(character) or "\ufe00" <= character <= "\ufe0f")
    )


@lru_cache(1 << 16)
def _replacement(key: int) -> bytes | None:
    """Return the letters of one character, given its UTF-8 as a number; None if it stays as it
    is.
    """
    old = key.to_bytes(4, "little").rstrip(b"\0")
    try:
        new = folded(old.decode()).encode()
    except UnicodeDecodeError:
        return None
    return None if new == old else new


def words_of(text: bytes | NDArray[np.uint8], width: int) -> NDArray[Any]:
    """Return a view of the number of `width` bytes that starts at each byte."""
    return np.ndarray(max(0, len(text) - width + 1), f"<u{width}", text, strides=(1,))


def _binary(content: bytes, starts: Integers) -> Any:
    import pyarrow as pa  # loading a recipe needs none

    buffers = [None, pa.py_buffer(starts), pa.py_buffer(content)]
    return pa.Array.from_buffers(pa.large_binary(), len(starts) - 1, buffers)


def _taken(pieces: Any, places: NDArray[Any]) -> tuple[bytes, Integers]:
    """Return those pieces end to end, and where each starts."""
    import pyarrow as pa

    kind = pa.from_numpy_dtype(places.dtype)
    indices = pa.Array.from_buffers(kind, len(places), [None, pa.py_buffer(places)])
    _, offsets, content = pieces.take(indices).buffers()
    starts = np.frombuffer(offsets, np.int64, len(places) + 1)
    return content[: starts[-1]].to_pybytes(), starts


@dataclass(frozen=True)
class Letters:
    """The letters of some tokens, as UTF-8, with the ways between those bytes and the tokens."""

    text: bytes
    _tokens: Integers  # where each starts, before characters outside ASCII are folded
    _before: Integers  # where the stretches start that folding keeps and replaces, in turns
    _after: Integers

    def starts(self, tokens: NDArray[Any]) -> Integers:
        """Return where tokens start in `text`.

        Each must begin a character, as a document's first does.
        """
        before = self._tokens[tokens]
        stretch = np.searchsorted(self._before, before, "right") - 1
        return np.asarray(self._after[stretch] + before - self._before[stretch])

    def tokens(self, start: int, stop: int) -> tuple[int, int]:
        """Return the range of tokens that spell `text[start:stop]`."""
        first, last = self._origin(start)[0], self._origin(stop - 1)[1]
        begin, end = self._tokens.searchsorted([first, last], "right").tolist()
        return begin - 1, end

    def _origin(self, place: int) -> tuple[int, int]:
        """Return the first and the last byte that gave this one."""
        stretch = int(self._after.searchsorted(place, "right")) - 1
        if stretch % 2:
            return int(self._before[stretch]), int(self._before[stretch + 1]) - 1
        origin = int(self._before[stretch] + place - self._after[stretch])
        return origin, origin


class Speller:
    """Turns one tokenizer's ids into letters."""

    def __init__(self, pieces: Sequence[bytes], unknown: int | None = None) -> None:
        """`pieces` has the bytes of each id. `unknown` stands for whatever they cannot spell."""
        self.unknown = unknown
        kept = [piece.translate(None, _ASCII_MARKS).lower() for piece in pieces]
        if unknown is not None:
            kept[unknown] = b""
        self._pieces = _binary(b"".join(kept), starts_of(np.array([*map(len, kept), 0])))
        self._whole = _binary(b"".join(pieces), starts_of(np.array([*map(len, pieces)])))
        self._may_open = np.array([b"<" in piece or b"&" in piece for piece in pieces])
        self._opens = np.array([bool(_OPENING.search(piece)) for piece in pieces])
        self._goes_on = np.array([bool(_AFTER_OPENING.match(piece)) for piece in pieces])

    def prose(self, ids: NDArray[Any]) -> Letters:
        """Return the letters less those of `MARKUP`."""
        marks = np.flatnonzero(self._may_open.take(ids))
        following = ids.take(marks + 1, mode="clip")
        blocks = marks[self._opens[ids[marks]] | self._goes_on[following]] // _MARKUP_TOKENS
        places = np.union1d(blocks, blocks + 1)[:, None] * _MARKUP_TOKENS
        places = (places + np.arange(_MARKUP_TOKENS)).ravel()
        if not len(places := places[places < len(ids)]):
            return self.letters(ids)
        text, starts = _taken(self._whole, ids[places])
        if not (spans := [match.span() for match in MARKUP.finditer(text)]):
            return self.letters(ids)
        edges = np.array([span for span in spans if span[1] - span[0] <= _MARKUP_TOKENS], np.int64)
        # A token is markup if its last byte is: `<b` is, and `>the` is not.
        is_markup = edges.ravel().searchsorted(starts[1:]) % 2 == 1
        ids = ids.astype(np.uint32)
        ids[places[is_markup]] = len(self._may_open)  # the piece with no letters
        return self.letters(ids)

    def letters(self, ids: NDArray[Any]) -> Letters:
        # A token may hold part of a character, so only ASCII can be folded ahead of time.
        text, tokens = _taken(self._pieces, np.ascontiguousarray(ids))
        padded = np.frombuffer(text + bytes(3), np.uint8)
        leads = np.flatnonzero(padded >= 0xC0)
        keys = words_of(padded, 4)[leads] & _OWN_BYTES[padded[leads]]
        changes = {k: new for k in np.unique(keys).tolist() if (new := _replacement(k)) is not None}
        if not changes:
            return Letters(text, tokens, *[np.array([0, len(text)])] * 2)
        changed = np.array(sorted(changes), np.uint32)
        which = changed.searchsorted(keys).clip(max=len(changed) - 1)
        is_changed = changed[which] == keys
        leads, which = leads[is_changed], which[is_changed]
        ends = leads + np.bitwise_count(_OWN_BYTES[padded[leads]]) // 8
        before = np.concatenate([[0], np.stack([leads, ends], axis=1).ravel(), [len(text)]])
        news = [changes[key] for key in sorted(changes)]
        edges = np.append(before[:-1], len(text) + starts_of(np.array([*map(len, news)])))
        order = np.arange(len(before) - 1)
        order[1::2] = len(order) + which
        text, after = _taken(_binary(b"".join([text, *news]), edges), order)
        return Letters(text, tokens, before, after)


@lru_cache(2)
def speller_of(frozen: Frozen) -> Speller:
    content, tokenizer = orjson.loads(frozen.read_tokenizer()), vocabulary(frozen)
    parts = (content.get(name) for name in ("normalizer", "pre_tokenizer", "decoder"))
    is_byte_level = any(step["type"] == "ByteLevel" for part in parts for step in steps_of(part))
    model = content["model"]
    pieces = [b""] * (frozen.max_id + 1)
    for token, id_ in tokenizer.get_vocab(with_added_tokens=False).items():
        text = token.removeprefix(model.get("continuing_subword_prefix") or "")
        text = text.removesuffix(model.get("end_of_word_suffix") or "")
        if is_byte_level:
            pieces[id_] = text.translate(BYTE_OF_LETTER).encode("latin-1", "ignore")
        elif model.get("byte_fallback") and (byte := _BYTE_PIECE.fullmatch(text)):
            pieces[id_] = bytes.fromhex(byte[1])
        else:
            pieces[id_] = text.replace("▁", "").encode()
    for id_, added in tokenizer.get_added_tokens_decoder().items():
        pieces[id_] = b"" if added.special else added.content.encode()
    token = model.get("unk_token")
    unknown = tokenizer.token_to_id(token) if token else model.get("unk_id")
    return Speller(pieces, unknown)


def passage(
    frozen: Frozen, shard: Shard, first: int, start: int, stop: int, last: int
) -> tuple[str, str, str]:
    """Return the tokens `start:stop` of the document `first:last` as text, between their contexts.

    The middle of a long passage is left out.
    """
    first, last = max(first, start - _CONTEXT_TOKENS), min(last, stop + _CONTEXT_TOKENS)
    if stop - start > 2 * _SHOWN_TOKENS:
        head, tail = start + _SHOWN_TOKENS, stop - _SHOWN_TOKENS
        before, opening, _ = passage(frozen, shard, first, start, head, head)
        _, closing, after = passage(frozen, shard, tail, tail, stop, last)
        return before, f"{opening} … {closing}", after
    runs = np.split(shard.ids(first, last), [start - first, stop - first])
    before, text, after = frozen.decode_runs([run.tolist() for run in runs])
    bare = text.lstrip()
    return before.lstrip("\ufffd") + text[: len(text) - len(bare)], bare, after.rstrip("\ufffd")

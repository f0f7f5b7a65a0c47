"""The engine `words`: it cuts text where the reference would, and remembers each word's ids."""

import re
import string
from array import array
from collections.abc import Callable
from itertools import compress, groupby, repeat
from operator import attrgetter, is_
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from tokassets.tokenizers.engines.normalizing import IdsAndLengths, packed_ids, steps_in

Ask = Callable[[list[bytes]], list[bytes]]  # from words to the ids of each, as `uint32`

CACHE_BYTES = 64 << 20
_ENTRY_BYTES = 128  # what Python needs to keep a word, beside its bytes and its ids
_CUTS_AT_SPACE = {"WhitespaceSplit", "Whitespace", "BertPreTokenizer"}
_STAYS_IN_A_WORD = _CUTS_AT_SPACE | {"Metaspace", "Punctuation", "Digits"}
# A double holds exactly any sum of so many scores, if each is a multiple of the step and no larger.
_EXACT_TERMS = 1 << 16
_EXACT_STEP = 2.0**-30
_EXACT_SCORE = 100
_NO_ID = b"\xff" * 4
_ID = attrgetter("id")


def _keeps_words_apart(steps: list[dict[str, Any]]) -> bool:
    return (
        any(step["type"] in _CUTS_AT_SPACE for step in steps[:1])
        and all(step["type"] in _STAYS_IN_A_WORD for step in steps)
        and all(step.get("prepend_scheme") != "first" for step in steps)  # a text's first word
    )


def _word_starts(steps: list[dict[str, Any]]) -> NDArray[np.bool_]:
    """Say, by two bytes, whether the pre-tokenizer is sure to start a word between them."""
    spaces = list(string.whitespace.encode())
    alone = list(string.punctuation.encode()) if steps[0]["type"] == "BertPreTokenizer" else []
    starts = np.zeros((256, 256), np.bool_)
    starts[spaces + alone] = starts[:, alone] = True
    starts[:, spaces] = False  # they trail a word, and are stripped once it is known to be distinct
    return starts


def _ascii_prefix(steps: list[dict[str, Any]]) -> bytes | None:
    """Return what the pre-tokenizer puts before a word of ASCII; None if it may do more than
    that.
    """
    kinds, marker = [step["type"] for step in steps], steps[-1].get("replacement", "")
    if kinds == ["WhitespaceSplit", "Metaspace"] and not marker.isascii():
        return str(marker).encode() if steps[-1]["prepend_scheme"] == "always" else b""
    return b"" if kinds in (["WhitespaceSplit"], ["BertPreTokenizer"]) else None


def _edges(rows: list[bytes]) -> NDArray[np.int64]:
    return np.cumsum([0, *map(len, rows)], dtype=np.int64)


def _pairs(data: bytes) -> NDArray[np.uint16]:
    """Return each two neighbouring bytes, as their place in a table of 256 by 256."""
    return np.ndarray(max(0, len(data) - 1), ">u2", data, strides=1)


def _binary(data: bytes, edges: NDArray[np.int64]) -> Any:
    """Return an Arrow array of the slices of `data` between `edges`."""
    import pyarrow as pa

    buffers = [None, pa.py_buffer(edges), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, buffers)


class WordCache:
    """Cuts texts where `starts` allows, and calls `ask` for the ids of each distinct word once.

    A full cache is replaced, never emptied, for threads.
    """

    def __init__(self, starts: NDArray[np.bool_], ask: Ask) -> None:
        self._starts = starts
        self._ask = ask
        self._known: dict[bytes, bytes] = {}
        self._bytes = 0

    def encode(self, texts: list[bytes]) -> IdsAndLengths:
        data, text_edges = b"".join(texts), _edges(texts)
        if not data:
            return np.empty(0, np.uint32), np.zeros(len(texts), np.int64)
        is_edge = np.empty(len(data) + 1, np.bool_)
        is_edge[1:-1] = self._starts.take(_pairs(data))
        is_edge[text_edges] = True
        word_edges = np.flatnonzero(is_edge)
        words = _binary(data, word_edges).dictionary_encode()
        rows = self._rows(list(map(bytes.strip, words.dictionary.to_pylist())))
        _, offsets, ids = _binary(b"".join(rows), _edges(rows)).take(words.indices).buffers()
        edges = np.frombuffer(offsets, np.int64)[np.searchsorted(word_edges, text_edges)] // 4
        return np.frombuffer(ids, np.uint32, edges[-1]), np.diff(edges)

    def _rows(self, words: list[bytes]) -> list[bytes]:
        if self._bytes > CACHE_BYTES:
            self._known, self._bytes = {}, 0
        known = self._known
        found: list[Any] = list(map(known.get, words))
        lacking = list(compress(range(len(words)), map(is_, found, repeat(None))))
        if new := list(dict.fromkeys(map(words.__getitem__, lacking))):
            rows = self._ask(new)
            known.update(zip(new, rows, strict=True))
            self._bytes += _ENTRY_BYTES * len(new) + sum(map(len, new)) + sum(map(len, rows))
            for place in lacking:
                found[place] = known[words[place]]
        return found


def _ask_whole(model: Any) -> Ask:
    tokenize = model.tokenize
    return lambda words: [array("I", map(_ID, tokenize(word.decode()))).tobytes() for word in words]


def _is_rounded(score: float) -> bool:
    return score % _EXACT_STEP != 0 or abs(score) > _EXACT_SCORE


def _ask_in_parts(model: Any, prefix: bytes) -> Ask:
    """Return an `Ask` for a Unigram's ASCII words, which keep their punctuation and repeat less.

    A word is cut between two characters that no piece has side by side. The scores before the cut
    then add the same to every split of the rest, so they decide nothing unless a sum is rounded.
    A word in which that could happen is left whole.
    """
    content, whole = orjson.loads(model.__getstate__()), _ask_whole(model)
    entries, unknown = content["vocab"], content["unk_id"]
    if unknown is None or _is_rounded(min(score for _, score in entries)):  # it scores the unknown
        return whole
    encoded = ((piece.encode(), score) for piece, score in entries if piece)
    usable = [(piece, score) for piece, score in encoded if piece.removeprefix(prefix).isascii()]
    starts = np.zeros((256, 256), np.bool_)
    # Unknown tokens fuse, so a part starts with a known character.
    starts[:, [piece[0] for piece, _ in usable if len(piece) == 1]] = True
    starts[:, list(entries[unknown][0].encode()[:1])] = False
    starts.put(_pairs(b"\xff".join(piece for piece, _ in usable)), False)  # UTF-8 has no such byte
    rounded = sorted(piece for piece, score in usable if _is_rounded(score))
    by_initial = [  # far quicker to search for than a flat list
        re.escape(initial) + b"(?:%s)" % b"|".join(re.escape(piece[1:]) for piece in group)
        for initial, group in groupby(rounded, lambda piece: piece[:1])
    ]
    has_rounded = re.compile(b"|".join(by_initial) or rb"\A(?!)").search

    def ask_parts(parts: list[bytes]) -> list[bytes]:
        rows = zip(parts, whole(parts), strict=True)
        return [_NO_ID if has_rounded(part) else row for part, row in rows]

    parts = WordCache(starts, ask_parts)

    def ask(words: list[bytes]) -> list[bytes]:
        ids, lengths = parts.encode(words)
        rows = _binary(ids.tobytes(), 4 * np.cumsum(np.append(0, lengths))).to_pylist()
        return [
            whole([word])[0] if _NO_ID in row or len(word) > _EXACT_TERMS else row
            for word, row in zip(words, rows, strict=True)
        ]

    return ask


def by_words(reference: Any) -> WordCache:
    """Return an engine of normalized texts, for a tokenizer that cuts at white space and drops it.

    WordPiece and most Unigram tokenizers do. There a word's ids cannot depend on its neighbours.
    """
    from tokenizers import Tokenizer

    if not _keeps_words_apart(steps := steps_in(reference.pre_tokenizer)):
        raise ValueError("a word's ids may depend on its neighbours")
    model = reference.model
    starts, prefix = _word_starts(steps), _ascii_prefix(steps)
    bare = Tokenizer(model)
    bare.pre_tokenizer = reference.pre_tokenizer
    if prefix is None:
        return WordCache(starts, lambda words: [packed_ids(bare, word.decode()) for word in words])
    is_unigram = type(model).__name__ == "Unigram"
    ask_model = _ask_in_parts(model, prefix) if is_unigram else _ask_whole(model)

    def ask(words: list[bytes]) -> list[bytes]:
        # For these the pre-tokenizer, which would double the time, only adds the prefix.
        plain = [word for word in words if word and word.isascii()]
        rows = dict(zip(plain, ask_model([prefix + word for word in plain]), strict=True))
        return [rows.get(word) or packed_ids(bare, word.decode()) for word in words]

    return WordCache(starts, ask)

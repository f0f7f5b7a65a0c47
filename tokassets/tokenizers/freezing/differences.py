"""Finds a text to which two readings of one tokenizer give different ids."""

from typing import Any

from tokassets.tokenizers.controls import added_tokens
from tokassets.tokenizers.engines.admission import EngineError, guarded, hard_strings
from tokassets.tokenizers.frozen import any_of

_FIRST_PIECES = 512  # where SentencePiece keeps a user's own symbols
_VOCABULARY_SAMPLE = 4096


def hard_texts(backend: Any) -> list[str]:
    return hard_strings(added_tokens(backend))


def plain_texts(backend: Any) -> list[str]:
    """Return hard strings and a sample of the vocabulary, but none that spells an added token."""
    ids = backend.get_vocab(with_added_tokens=False)
    pieces = [piece.replace("▁", " ") for piece in sorted(ids, key=ids.get)]
    texts = hard_strings(pieces[:_FIRST_PIECES]) + pieces[:: 1 + len(pieces) // _VOCABULARY_SAMPLE]
    added = any_of(added_tokens(backend))
    return [text for text in texts if not added.search(text)]


def ids_of(backend: Any, texts: list[str]) -> list[list[int] | None]:
    def one(text: str) -> list[int] | None:
        try:
            return list(guarded(lambda: backend.encode(text, add_special_tokens=False)).ids)
        except EngineError:  # a vocabulary without an unknown token
            return None

    return [one(text) for text in texts]


def difference(backend: Any, texts: list[str], expected: list[Any]) -> str | None:
    """Return the shortest of `texts` that does not get its `expected` ids, quoted for a message."""
    rows = zip(texts, ids_of(backend, texts), expected, strict=True)
    differing = [text for text, left, right in rows if left != right]
    return repr(min(differing, key=len)[:40]) if differing else None

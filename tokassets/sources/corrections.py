"""Faults in how a release read sources, each with the pieces that it could have got wrong."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress

from tokassets.sources.conditions import ValuesFile
from tokassets.sources.formats.base import SOURCE_FORMATS
from tokassets.sources.lists import NamedFile, spellings_of
from tokassets.sources.pieces import Piece, digest
from tokassets.sources.reader import Corpus

Scope = Callable[[Piece], bool]


def _random_templates(corpus: Corpus) -> Scope:
    """`random` and `lipsum` gave other text on every reading."""
    draws = any(template.draws_at_random for template in corpus.kind.templates().values())
    return lambda piece: draws


def _web_archives(corpus: Corpus) -> Scope:
    """Their headers were read as text."""
    return lambda piece: bool(re.search(r"(?i)\.(warc|wet|wat)(\.\w+)?$", piece.path))


def _whole_rows(corpus: Corpus) -> Scope:
    """Parts of chats were lost, and JSON in columns and Python's repr were taken for text."""
    kind = corpus.kind
    is_composed = kind.has_mask or bool(kind.template_texts())
    formats = {"parquet", "arrow", "csv", "tsv"}
    if corpus.source.on_bad_row == "skip":
        formats.add("json")
    return lambda piece: not corpus.source.tokenizer and (is_composed or piece.format in formats)


def _nulls(corpus: Corpus) -> Scope:
    """In a source's `keep` and `drop`, NaN and empty text were not null, and NaN was "nan"."""
    conditions = [*corpus.source.keep.values(), *corpus.source.drop.values()]
    names_null = any(isinstance(c, list) and (None in c or "nan" in c) for c in conditions)
    return lambda piece: names_null


def _binary_columns(corpus: Corpus) -> Scope:
    """A value that `drop` lists in the recipe matched nothing in a column of bytes."""
    has_list = any(isinstance(condition, list) for condition in corpus.source.drop.values())
    return lambda piece: has_list and SOURCE_FORMATS[piece.format].is_columnar


def _international_domains(corpus: Corpus) -> Scope:
    """A listed domain with one of the four letters that IDNA 2008 keeps had another's Punycode."""
    conditions = [*corpus.source.keep.values(), *corpus.source.drop.values()]
    files = [c.file for c in conditions if isinstance(c, ValuesFile) and c.match == "domain"]
    lists = (NamedFile.read(file, corpus.folder).text for file in files)
    words = (
        word for text in lists for word in text.split() if not word.isascii() or b"xn--" in word
    )
    is_affected = False
    for word in words:
        with suppress(UnicodeError):
            is_affected |= bool(
                re.search("[ßς\u200c\u200d]", spellings_of(word.decode())[0].decode())
            )
    return lambda piece: is_affected


# A name enters the fingerprints of its pieces' shards and no others. Never rename or remove one.
CORRECTIONS: dict[str, Callable[[Corpus], Scope]] = {
    "random_templates": _random_templates,
    "web_archives": _web_archives,
    "whole_rows": _whole_rows,
    "nulls": _nulls,
    "binary_columns": _binary_columns,
    "international_domains": _international_domains,
}


def corrected_identities(corpus: Corpus, pieces: Iterable[Piece]) -> list[str]:
    """Return each piece's identity, with its corrections and the fields that its folders name."""
    scopes = {name: make(corpus) for name, make in sorted(CORRECTIONS.items())}
    identities = []
    for piece in pieces:
        parts = [piece.identity, *(name for name, covers in scopes.items() if covers(piece))]
        named = corpus.partition(piece)
        identities.append(" ".join([*parts, digest(named)] if named else parts))
    return identities

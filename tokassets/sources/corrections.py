"""Faults in how a release read sources, each with the pieces that it could have got wrong."""

import re
from collections.abc import Callable, Iterable

from tokassets.sources.cells import truth_of
from tokassets.sources.conditions import values_of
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
    names_null = any({None, "nan"} & {*values_of(c)} for c in conditions)
    return lambda piece: names_null


def _conditions(corpus: Corpus) -> Scope:
    """Lines of lists, paths into JSON text, span scores and near misses matched nothing."""
    source = corpus.source
    is_affected = bool(source.drop or source.lists) or any("." in name for name in source.keep)
    return lambda piece: is_affected


def _flags_and_markers(corpus: Corpus) -> Scope:
    """Flags, masks, prompts and control tokens were passed over, doubled or cut."""
    source = corpus.source
    is_affected = bool(corpus.kind.has_mask or source.fim or source.tokenizer)
    return lambda piece: is_affected


def _typed_cells(corpus: Corpus) -> Scope:
    """Flags and lists that a text spells, and a dump's escapes, were taken for plain text."""
    in_template = any(template.reads_types for template in corpus.kind.templates().values())
    kept = [value for condition in corpus.source.keep.values() for value in values_of(condition)]
    is_affected = in_template or any(truth_of(value) is not None for value in kept)
    scopes = _conditions(corpus), _flags_and_markers(corpus)  # which now see more of a row
    return lambda piece: (
        is_affected or piece.format in ("csv", "tsv") or any(covers(piece) for covers in scopes)
    )


# A name enters the fingerprints of its pieces' shards and no others. Never rename or remove one.
CORRECTIONS: dict[str, Callable[[Corpus], Scope]] = {
    "random_templates": _random_templates,
    "web_archives": _web_archives,
    "whole_rows": _whole_rows,
    "nulls": _nulls,
    "conditions": _conditions,
    "flags_and_markers": _flags_and_markers,
    "typed_cells": _typed_cells,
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

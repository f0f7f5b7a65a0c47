"""`inputs.json`: the files that an export was built from, so that a copy can say so."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Self

from tokassets.recipe.stage import View
from tokassets.sources.stage import SourceDetails

INPUTS = "inputs.json"


@dataclass(frozen=True)
class SourceInputs:
    files: dict[str, list[str]]  # by path, the identity of each piece that was read
    revision: str | None = None  # on the Hub
    lists: list[str] | None = None

    @classmethod
    def of(cls, raw: SourceDetails, views: Collection[View]) -> Self:
        """Return the files that are in any of those views."""
        files: dict[str, list[str]] = {}
        pieces = {piece for view in views for piece in raw.pieces_of(view)}
        for piece in sorted(pieces, key=lambda piece: (piece.path, piece.index)):
            files.setdefault(piece.path, []).append(piece.identity)
        return cls(files, raw.origin.revision, raw.origin.lists)


@dataclass(frozen=True)
class InputList:
    sources: dict[str, SourceInputs]  # all that are upstream, trained on or not
    lists: dict[str, str] = field(default_factory=dict)  # by `MIXTURE.RULE`, each file's digest

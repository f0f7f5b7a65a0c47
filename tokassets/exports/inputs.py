"""`inputs.json`: the files that an export was built from, so that a copy can say so.

A file that may have given it no document stands there as a digest, since its name may say who was
taken down.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Self

from tokassets.recipe.stage import View
from tokassets.sources.pieces import UNNAMED_FILE, unnamed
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
        pieces = ((p.path, p.index, p.identity) for view in views for p in raw.pieces_of(view))
        for path, _, identity in sorted(dict.fromkeys(pieces)):
            files.setdefault(path, []).append(identity)
        return cls(files, raw.origin.revision, raw.origin.lists)


@dataclass(frozen=True)
class InputList:
    sources: dict[str, SourceInputs]  # all that are upstream, trained on or not
    lists: dict[str, str] = field(default_factory=dict)  # by `MIXTURE.RULE`, each file's digest

    def _renamed(self, rename: Callable[[str, str], str]) -> "InputList":
        sources = {
            name: replace(
                one, files=dict(sorted((rename(name, p), v) for p, v in one.files.items()))
            )
            for name, one in self.sources.items()
        }
        return replace(self, sources=sources)

    def naming_only(self, named: Collection[tuple[str, str]]) -> "InputList":
        """Return it with a digest for each file that is not in `named`, by source and path."""
        return self._renamed(
            lambda source, path: path if (source, path) in named else unnamed(path)
        )

    def with_names(self, paths: Iterable[str]) -> "InputList":
        """Return it with the names again of those files that are among `paths`."""
        known = {unnamed(path): path for path in paths if not path.startswith(UNNAMED_FILE)}
        return self._renamed(lambda source, path: known.get(path, path))

    @property
    def paths(self) -> set[str]:
        return {path for source in self.sources.values() for path in source.files}

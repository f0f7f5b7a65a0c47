"""The asset `attached/SOURCE/NAME`: the listed files of one entry of a source's `fields`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from tokassets.base.findings import Question
from tokassets.base.printable import some
from tokassets.base.settings import as_list
from tokassets.compute.pool import Pool
from tokassets.recipe.pages import code
from tokassets.recipe.stage import AnyStage, Context
from tokassets.sources.file_settings import AttachedFields
from tokassets.sources.pieces import Origin, Piece
from tokassets.sources.reader import Corpus, PieceReader
from tokassets.sources.settings import Source
from tokassets.sources.stage import SourceStage


@dataclass(frozen=True)
class AttachedFiles:
    """Listed files of columns, and how to read them."""

    name: str  # of their entry in `fields`
    settings: AttachedFields
    corpus: Corpus
    pieces: Sequence[Piece]  # by path, and in order within each file

    def reader(self, piece: Piece, columns: Sequence[str]) -> PieceReader:
        """Return a reader of rows that have at least `columns`, or with none of whole rows."""
        key = self.settings.their_key or self.settings.key
        source = self.corpus.source.model_copy(update={"text": [*columns, key or "id"][0]})
        reader = PieceReader(replace(self.corpus, source=source, fields=tuple(columns)), piece)
        reader.parser.exact_numbers = reader.parser.replaces_bad_text = True
        reader.parser.whole_rows = not columns
        return reader

    def first_rows(self, count: int) -> list[dict[str, Any]]:
        rows = (row for piece in self.pieces for row in self.reader(piece, ()).records())
        return [row for row in islice(rows, count) if isinstance(row, dict)]


class AttachedStage(SourceStage):
    """Its files are listed as a source's are. The mixtures that name its columns join them."""

    prefix = "attached"
    is_helper = True
    noun = "`fields`"
    section = ""

    def __init__(self, owner: SourceStage, label: str) -> None:
        self.owner, self.label, self.entry = owner, label, owner.settings.fields[label]
        stated = self.entry.model_fields_set & Source.model_fields.keys()
        source = Source(**{name: getattr(self.entry, name) for name in stated})
        super().__init__(
            owner.project, f"{owner.name}/{label}", source, owner.written["fields"][label]
        )

    def describe(self) -> str:
        places = some([*map(code, as_list(self.written.get("path") or self.written["hub"]))], 3)
        how = f"by {code(self.entry.key)}" if self.entry.key else "a row for each row"
        return f"Fields `{self.label}.*` of source `{self.owner.name}`.\n\nFrom {places}, {how}."

    def identity(self) -> dict[str, Any]:
        return self.entry.identity("deps")

    def entry_for(self, question: Question) -> AnyStage:
        return self.owner

    def listed(self, context: Context) -> AttachedFiles:
        """Return its files as a build has listed them."""
        details = context.manifest(self).details
        return self._files(details.origin, details.pieces_of("whole"))

    def present(self, pool: Pool) -> AttachedFiles:
        """Return its files as they are now."""
        inventory = self.inventory(pool, "whole")
        return self._files(inventory.origin, inventory.pieces)

    def _files(self, origin: Origin, pieces: Sequence[Piece]) -> AttachedFiles:
        return AttachedFiles(self.label, self.entry, self.corpus(origin), pieces)

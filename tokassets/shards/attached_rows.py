"""Reads attached files in blocks of values, for a join by key or by place."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any

from tokassets.base.errors import DataError
from tokassets.base.printable import some
from tokassets.shards.annotations import AnnotatedShard
from tokassets.shards.row_values import FieldValues, value_in
from tokassets.sources.attached import AttachedFiles
from tokassets.sources.fields import MISSING
from tokassets.sources.pieces import BadRow, Piece
from tokassets.sources.values import FieldBlock
from tokassets.store.annotations import AnnotationFile, ensure_annotations


class AttachedRows:
    """The rows of some pieces, end to end, of which a caller takes so many at a time."""

    def __init__(
        self, files: AttachedFiles, pieces: Sequence[Piece], columns: Sequence[str]
    ) -> None:
        self._files, self._columns = files, [*dict.fromkeys(columns)]
        self._rows = (row for piece in pieces for row in self._values_in(piece))
        self.taken = 0

    def _values_in(self, piece: Piece) -> Iterator[list[Any]]:
        reader = self._files.reader(piece, self._columns)
        unseen, names = set(self._columns), list[str]()
        for row, record in enumerate(reader.records()):
            if not isinstance(record, dict):
                reason = record.reason if isinstance(record, BadRow) else "it has no fields"
                raise DataError(f"{reader.where(row)}: {reason}. Mend the row.")
            values = [value_in(reader, record, column) for column in self._columns]
            if unseen:
                unseen -= {
                    c for c, v in zip(self._columns, values, strict=True) if v is not MISSING
                }
                names = names or reader.field_names(record)
            yield values
        settings = self._files.settings
        if settings.missing is None:
            unseen &= {settings.their_key or settings.key}
        if unseen and reader.rows:
            raise DataError(
                f"No row of {self._files.corpus.name}/{piece.path} has the column "
                f"{min(unseen)!r}. Its rows have: {some(names, 30)}."
            )

    def take(self, count: int) -> dict[str, FieldBlock]:
        """Return the next rows by column: `count` of them, unless the files end."""
        rows = [*islice(self._rows, count)]
        self.taken += len(rows)
        return {
            column: FieldBlock.of([row[place] for row in rows])
            for place, column in enumerate(self._columns)
        }

    def count_rest(self) -> int:
        return sum(1 for _ in self._rows)


def column_of(field: str) -> str:
    """Return the name that a field such as `edu.score` has in its files."""
    return field.partition(".")[2]


def own_blocks(shard: AnnotatedShard, name: str, damaged: Collection[str]) -> Iterator[FieldBlock]:
    """Yield a field of the source's own rows. It is kept, so that new scores read no corpus."""
    links, _ = ensure_annotations(shard.store, shard, [FieldValues(name)], damaged)
    for table in AnnotationFile(shard.store, links[name].fingerprint).tables():
        yield FieldBlock.from_column(table["value"].chunk(0))

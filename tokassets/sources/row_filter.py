"""A source's own `keep` and `drop`, which judge its rows before they are tokenized."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from tokassets.sources.conditions import Condition, ValuesFile
from tokassets.sources.fields import MISSING, look_up
from tokassets.sources.listed import Listed
from tokassets.sources.lists import NamedFile
from tokassets.sources.matching import Matcher, matcher_for
from tokassets.sources.notes import ALL_LACK, LACKS, NONE_LACK, doubt_prefix
from tokassets.sources.pieces import BadRow
from tokassets.sources.settings import Source
from tokassets.sources.values import FieldBlock


class RowFilter:
    """Judges the rows of one piece, a batch at a time."""

    def __init__(self, source: Source, folder: Path, list_digests: Sequence[str]) -> None:
        """`list_digests` are those that `source.list_files` had when the source was listed."""
        digests = dict(zip(source.list_files, list_digests, strict=False))

        def matcher(field: str, condition: Condition) -> Matcher:
            def read_list(listed: ValuesFile) -> Listed:
                return _unchanged_list(listed, field, folder, digests.get(listed.file))

            return matcher_for(field, condition, read_list)

        self._keep = [matcher(*rule) for rule in source.keep.items()]
        self._drop = [matcher(*rule) for rule in source.drop.items()]
        self.row_notes: dict[int, list[str]] = {}  # of the last batch, by a row's place
        self._rows, self._lacking = 0, Counter[str]()

    def judge(self, records: Sequence[Any]) -> list[bool | BadRow]:
        """Return whether each row stays. One that cannot be judged, nor left out, is malformed."""
        is_out = np.zeros(len(records), np.bool_)
        objections: dict[int, BadRow] = {}
        self.row_notes = defaultdict(list)
        self._rows += len(records)
        for verb, matchers in (("keep", self._keep), ("drop", self._drop)):
            for matcher in matchers:
                values = [
                    look_up(r, matcher.field) if isinstance(r, dict) else MISSING for r in records
                ]
                verdicts = matcher.judge(FieldBlock.of(values))
                matches, unjudged = verdicts.matches, verdicts.unjudged
                is_out |= (matches if verb == "drop" else ~matches) & ~unjudged
                for row in np.flatnonzero(unjudged).tolist():
                    objections.setdefault(row, BadRow(verdicts.objection(row)[0]))
                for row, value in enumerate(values):
                    if value is MISSING:
                        self._lacking[f"{verb}.{matcher.field}"] += 1
                        self.row_notes[row].append(f"{LACKS}:{matcher.field}")
                for name, rows in verdicts.doubts():
                    for row in np.flatnonzero(rows).tolist():
                        self.row_notes[row].append(f"{doubt_prefix(verb, matcher.field)}{name}")
        return [False if out else objections.get(row, True) for row, out in enumerate(is_out)]

    def piece_notes(self) -> dict[str, int]:
        """Return the notes of the fields that all the judged rows lack, or that none does."""
        notes = {}
        for verb, matchers in (("keep", self._keep), ("drop", self._drop)):
            for field in (matcher.field for matcher in matchers if self._rows):
                if (lacking := self._lacking[f"{verb}.{field}"]) in (0, self._rows):
                    notes[f"{ALL_LACK if lacking else NONE_LACK}:{field}"] = self._rows
        return notes


@lru_cache(4)
def _unchanged_list(listed: ValuesFile, field: str, folder: Path, digest: str | None) -> Listed:
    file = NamedFile.read(listed.file, folder)
    if digest not in (None, file.digest):
        raise file.error("it changed since the source was listed. Build again")
    return file.values(field, listed.match)

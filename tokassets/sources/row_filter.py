"""A source's own `keep` and `drop`, which judge its rows before they are tokenized."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from tokassets.sources.conditions import Condition, ValuesFile
from tokassets.sources.fields import MISSING, look_up
from tokassets.sources.lists import NamedFile
from tokassets.sources.matching import Matcher, matcher_for
from tokassets.sources.pieces import BadRow
from tokassets.sources.settings import Source
from tokassets.sources.values import FieldBlock, ValueList


class RowFilter:
    """Judges the rows of one piece, a batch at a time."""

    def __init__(self, source: Source, folder: Path, list_digests: Sequence[str]) -> None:
        """`list_digests` are those that `source.list_files` had when the source was listed."""
        digests = dict(zip(source.list_files, list_digests, strict=False))

        def matcher(field: str, condition: Condition) -> Matcher:
            def read_list(listed: ValuesFile) -> ValueList:
                return _unchanged_list(listed, field, folder, digests.get(listed.file))

            return matcher_for(field, condition, read_list)

        self._keep = [matcher(*rule) for rule in source.keep.items()]
        self._drop = [matcher(*rule) for rule in source.drop.items()]
        self.unmatched = [*source.drop]  # the fields of `drop` that no row has met so far
        self.missing = 0  # how often a row lacked a field, since a misspelt `drop` is silent

    def judge(self, records: Sequence[Any]) -> list[bool | BadRow]:
        """Return whether each row stays. One that cannot be judged, nor left out, is malformed."""
        is_out = np.zeros(len(records), np.bool_)
        objections: dict[int, BadRow] = {}
        is_row = np.array([isinstance(record, dict) for record in records])
        for matchers, is_drop in ((self._keep, False), (self._drop, True)):
            for matcher in matchers:
                values = [
                    look_up(r, matcher.field) if isinstance(r, dict) else None for r in records
                ]
                self.missing += sum(value is MISSING for value in values)
                block = FieldBlock.of(values)
                matches, unjudged = matcher.matches(block), matcher.cannot_judge(block)
                is_out |= (matches if is_drop else ~matches) & ~unjudged
                if is_drop and matcher.field in self.unmatched and (matches & is_row).any():
                    self.unmatched.remove(matcher.field)
                for row in np.flatnonzero(unjudged).tolist():
                    objections.setdefault(row, BadRow(matcher.objection(block, row)[0]))
        return [False if out else objections.get(row, True) for row, out in enumerate(is_out)]


@lru_cache(4)
def _unchanged_list(listed: ValuesFile, field: str, folder: Path, digest: str | None) -> ValueList:
    file = NamedFile.read(listed.file, folder)
    if digest not in (None, file.digest):
        raise file.error("it changed since the source was listed. Build again")
    return file.values(field, listed.match)

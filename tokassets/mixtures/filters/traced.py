"""Documents that a file lists as `trace --json` prints them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tokassets.mixtures.candidates import Candidates, Flags
from tokassets.reading.stream import ShardEntry
from tokassets.sources.lists import NamedFile

_REMEDY = "give the output of `tokassets trace --json`"


def _entries(file: NamedFile) -> Iterator[Any]:
    """Yield the entries of a trace. Several outputs may follow each other, as `>>` leaves them."""
    text, at, space = file.text.decode(), 0, re.compile(r"[\s\ufeff]*")
    while (at := space.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, at = json.JSONDecoder().raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise file.error(f"it is not JSON; {_REMEDY}", getattr(error, "lineno", None)) from None
        yield from value if isinstance(value, list) else [value]


@dataclass(frozen=True)
class TracedDocuments:
    """Documents that a trace lists: by the hash of the text, and so with every copy; else by
    row.
    """

    hashes: NDArray[np.uint64]  # the high halves and the low ones
    rows: dict[tuple[str, str], list[int]]  # by source and file

    @classmethod
    def read(cls, file: NamedFile) -> Self:
        hashes, rows = set(), defaultdict(list)
        for entry in _entries(file):
            match entry:
                case {"hash": str(digest)} if re.fullmatch("[0-9a-f]{32}", digest):
                    hashes.add(divmod(int(digest, 16), 2**64))
                case {"source": str(source), "file": str(path), "row": int(row)} if (
                    0 <= row < 2**63
                ):
                    rows[source, path].append(row)
                case {"source": None}:  # a marker, or another store's data
                    pass
                case _:
                    raise file.error(f"{entry!r:.60} has no source, file and row; {_REMEDY}")
        return cls(np.array(sorted(hashes), dtype=np.uint64).reshape(-1, 2).T, dict(rows))

    @property
    def is_empty(self) -> bool:
        return not (self.hashes.size or self.rows)

    def holds(self, candidates: Candidates) -> Flags:
        index, (highs, lows) = candidates.index, self.hashes
        is_listed = np.isin(index["hash_high"], highs) & np.isin(index["hash_low"], lows)
        entry = candidates.entry
        starts = entry.file_starts.tolist()
        listed = [
            starts[number] + row
            for number, path in enumerate(entry.pieces)
            for row in self.rows.get((entry.source, path), [])
            if not entry.files or row < starts[number + 1] - starts[number]
        ]
        return is_listed | np.isin(index["row"].astype(np.int64) + entry.first_row, listed)

    def strays(self, shards: Sequence[ShardEntry]) -> list[str]:
        """Return the listed files that are not among those shards."""
        lacking = self.rows.keys() - {(e.source, path) for e in shards for path in e.pieces}
        return sorted(map("/".join, lacking))

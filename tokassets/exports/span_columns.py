"""Columns that a format may ask for beside a stream's own. They need only the spans."""

from collections.abc import Callable

import numpy as np

from tokassets.base.arrays import starts_of
from tokassets.reading.spans import MARKER, PADDING, Rows
from tokassets.reading.stream import Column

DOCUMENT_LENGTHS = "document_lengths"
IS_PADDING = "is_padding"


def _document_lengths(rows: Rows) -> Column:
    """Return the lengths of each row's documents, or of their parts in it. They add up to the row.

    A block's begin marker counts to the document after it; padding or a separator, to that before.
    """
    shards, firsts = rows.spans["shard"], rows.bounds[:-1]
    is_start = shards < PADDING
    is_start[firsts[shards[firsts] == MARKER] + 1] = False
    is_start[firsts] = True
    edges = starts_of(rows.spans["length"])[np.append(is_start, True)]
    return Column(np.diff(edges), starts_of(is_start)[rows.bounds])


def _is_padding(rows: Rows) -> Column:
    """Say which tokens are padding. The ids cannot tell: a document may end in the pad token."""
    lengths = rows.spans["length"]
    is_padding = np.repeat(rows.spans["shard"] == PADDING, lengths)
    return Column(is_padding, starts_of(lengths)[rows.bounds])


SPAN_COLUMNS: dict[str, Callable[[Rows], Column]] = {
    DOCUMENT_LENGTHS: _document_lengths,
    IS_PADDING: _is_padding,
}

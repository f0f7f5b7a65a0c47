"""What is counted as a source is read and encoded.

A count is a *note*. Its name may go on after a colon, with a detail such as a field.
"""

from collections.abc import Mapping
from dataclasses import dataclass

LACKS = "lacks"  # rows without a field that `keep` or `drop` names
ALL_LACK, NONE_LACK = "all_lack", "none_lack"  # the rows of pieces of which all, or none, do
LEAST_FULL_ROWS = 10  # that all have a field, to show that it is no flag of a few rows
IN_SPLIT = "in_split"  # rows that a field puts in a split, as `FIELD=VALUE`
# Of the first texts of each piece: those that end with a marker, and that have it inside too.
SPELLED_END, SPELLED_TURNS = "spelled_end", "spelled_turns"
FORGED = "forged_turns"
UNDESIRABLE, MARGIN, INEXACT_COPIES = "undesirable_replies", "unused_margin", "inexact_copies"
BEGUN, ENDED = "begin_markers_removed", "end_markers_removed"
PAIRS_JUDGED, PAIRS_STRANGE = "ids_judged", "ids_strange"
UNUSED_MASK = "unused_mask"
# A number beside the ids that is less than their count, and those that fall where a text ends:
# counted from the end that its name says, or from the other.
INSIDE_IDS, AT_SEAM, AT_OTHER_SEAM = "inside_ids", "at_seam", "at_other_seam"
TEXT_ELSEWHERE = "text_elsewhere"  # a field that rows with no document have, and others lack


def doubt_prefix(verb: str, field: str) -> str:
    """Return how the notes of one condition's doubts begin."""
    return f"doubt:{verb}.{field}\t"


@dataclass(frozen=True)
class Counts:
    """What was counted of a source, or of a sample of it."""

    rows: int
    documents: int
    dropped: Mapping[str, int]
    notes: Mapping[str, int]

    def detailed(self, prefix: str) -> dict[str, int]:
        """Return the counts of the notes that begin so, by the rest of their names."""
        notes = self.notes.items()
        return {n.removeprefix(prefix): count for n, count in notes if n.startswith(prefix)}

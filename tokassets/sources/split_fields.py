"""The words that name splits, and the fields by which one file holds the rows of several."""

import re
from typing import Any

# The words by which `datasets` tells splits. A name with two is taken for the earlier here.
SPLIT_WORDS = {
    "test": "test|testing|tst|eval|evaluation",
    "validation": "validation|valid|dev|val|h[eo]ld[-_]?out",
    "train": "train|training",
}
_A_SPLIT = re.compile("|".join(SPLIT_WORDS.values()), re.IGNORECASE)
_LONGEST_WORD = 10
SPLIT_COLUMN = re.compile(r"(?i)split|partition|fold|usage|(^|_|sub|data)set$")


def names_split(value: Any) -> bool:
    return type(value) is str and len(value) <= _LONGEST_WORD and bool(_A_SPLIT.fullmatch(value))


def is_training(value: str) -> bool:
    return bool(re.fullmatch(SPLIT_WORDS["train"], value, re.IGNORECASE))


def split_fields(record: Any) -> list[str]:
    """Return the fields of a row whose value names a split."""
    items = record.items() if isinstance(record, dict) else ()
    return [name for name, value in items if names_split(value)]

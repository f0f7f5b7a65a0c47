"""Tokens by the values of a field: as they stand, by domain or by day."""

from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokassets.base.arrays import Integers
from tokassets.mixtures.candidates import Candidates
from tokassets.mixtures.manifest import sums_by
from tokassets.sources.conditions import TRUTHS, number_of
from tokassets.sources.dates import seconds_of
from tokassets.sources.value_lists import as_places, hosts_of
from tokassets.sources.values import NULL_LABEL, FieldBlock, as_array

UNKNOWN, OTHER = "(its file has changed)", "(other values)"
_MOST_VALUES = 20_000  # beyond these, the smallest of each part count as `OTHER`
_EPOCH_SECONDS = (5e8, 5e9)  # a number between these is taken for a time


@dataclass(frozen=True)
class Breakdown:
    """One way to divide tokens. `fields` has, by source, the field that it goes by."""

    name: str
    fields: dict[str, str]
    form: Literal["value", "domain", "day"] = "value"

    def tokens(self, documents: Candidates, weights: Integers) -> Counter[str]:
        """Sum the documents' `weights` by their labels."""
        field = self.fields.get(documents.source)
        if field is None or field not in documents.annotations:
            return +Counter({UNKNOWN if field else NULL_LABEL: int(weights.sum())})
        counts, start = Counter[str](), 0
        for block, rows in documents.blocks(field):
            counts.update(self._of_block(block, rows, weights[start : start + len(rows)]))
            start += len(rows)
        return pruned(+counts)

    def _of_block(self, block: FieldBlock, rows: Integers, weights: Integers) -> Counter[str]:
        counts = Counter[str]()
        if block.bounds is not None:  # a row with a list has the label of all its items
            labels = self._labels(block.texts).to_pylist()
            for row, weight in zip(rows.tolist(), weights.tolist(), strict=True):
                items = sorted({self._final(labels[code]) for code in block.items_of(row)})
                counts[", ".join(items) or NULL_LABEL] += weight
            return counts
        distinct = pc.dictionary_encode(self._labels(block.texts))
        codes = as_array(distinct.indices, np.int64)[block.codes[rows]]
        sums = sums_by(codes, weights, len(distinct.dictionary))
        present = np.flatnonzero(sums)
        labels = distinct.dictionary.take(as_places(present)).to_pylist()
        for label, tokens in zip(labels, sums[present].tolist(), strict=True):
            counts[self._final(label)] += tokens
        return counts

    def _labels(self, texts: Any) -> Any:
        if self.form == "domain":
            return pc.replace_substring_regex(hosts_of(texts), r"^www\d?\.", "")
        texts = texts.cast(pa.large_string())
        if self.form == "day":  # most times begin with their day, and need no parsing
            return pc.replace_substring_regex(texts, r"^(\d{4}-\d\d-\d\d)[ T].*", r"\1")
        return texts

    def _final(self, label: str) -> str:
        if self.form == "day":
            return _day_of(label)
        return label.lower() if label.lower() in TRUTHS else label or NULL_LABEL


def _day_of(text: str) -> str:
    seconds, number = seconds_of(text), number_of(text) or 0
    for scaled in (number, number / 1000):
        if seconds is None and _EPOCH_SECONDS[0] < scaled < _EPOCH_SECONDS[1]:
            seconds = scaled
    return (
        NULL_LABEL if seconds is None else datetime.fromtimestamp(seconds, UTC).date().isoformat()
    )


def pruned(counts: Counter[str]) -> Counter[str]:
    """Return the counts with the same total, and a bounded number of labels."""
    if len(counts) <= 2 * _MOST_VALUES:
        return counts
    largest = Counter(dict(counts.most_common(_MOST_VALUES)))
    largest[OTHER] += counts.total() - largest.total()
    return largest

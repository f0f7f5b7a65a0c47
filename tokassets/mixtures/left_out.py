"""Which documents stand behind each line of a mixture's ledger, for `tokassets sample`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Records
from tokassets.base.randomness import random_keys
from tokassets.reading.spans import amount_of, joined
from tokassets.store.manifest import Amount, Ledger

LEFT_OUT_FILE = "left_out.rows"
NEAR_DUPLICATE = "near_duplicate"  # the line whose documents name the one that stays
MOST_RECORDED = 100_000  # for each line, of a pool that has more
LEAST_RECORDED_A_TASK = 16
# A near copy also has the document that stays, whose shard is a place among the compared ones.
LEFT_OUT = np.dtype(
    [
        ("row", "<u8"),
        ("kept_row", "<u8"),
        ("shard", "<u4"),
        ("kept_shard", "<u4"),
        ("similarity", "<f8"),
    ]
)


def chosen_among(rows: NDArray[Any], shards: NDArray[Any] | int, most: int) -> Records:
    """Return `most` of some documents, at random, as records of `LEFT_OUT`."""
    records = np.zeros(len(rows), LEFT_OUT)
    records["row"], records["shard"] = rows, shards
    return thinned(records, most)


def thinned(records: Records, most: int) -> Records:
    if len(records) <= most:
        return records
    keys = random_keys(records["shard"].astype(np.uint64), records["row"])
    return records.take(np.sort(np.argpartition(keys, most)[:most]))


@dataclass
class MixingLedger(Ledger):
    """A ledger that keeps some of the documents that it drops: at most `most` for each reason."""

    most: int = MOST_RECORDED
    left_out: dict[str, list[Records]] = field(default_factory=dict)

    def leave_out(self, reason: str, documents: Records, amount: Amount | None = None) -> None:
        """Drop documents, which count for their bodies unless `amount` is given."""
        self.drop(reason, amount_of(documents) if amount is None else amount)
        self.record(reason, chosen_among(documents["row"], documents["shard"], self.most))

    def record(self, reason: str, records: Records) -> None:
        if len(records):
            parts = self.left_out.setdefault(reason, [])
            parts.append(records)
            if len(parts) > 64 or sum(map(len, parts)) > 2 * self.most:
                parts[:] = [thinned(joined(parts, LEFT_OUT), self.most)]

    def absorb(self, other: Ledger) -> None:
        super().absorb(other)
        for reason, parts in other.left_out.items() if isinstance(other, MixingLedger) else ():
            self.record(reason, joined(parts, LEFT_OUT))

    def plain(self) -> Ledger:
        return Ledger(self.read, self.written, self.added, self.dropped)

    def recorded(self) -> dict[str, Records]:
        """Return the documents of each line that the ledger has, by their reasons in order."""
        parts = {why: self.left_out[why] for why in sorted(self.dropped) if why in self.left_out}
        return {why: thinned(joined(parts[why], LEFT_OUT), self.most) for why in parts}

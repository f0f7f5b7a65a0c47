"""What earlier stages have read, and so what each pass still offers.

A token that was read n times is on offer from pass n, counted from 0. So a document is whole from
the pass after its most-read token, and before that its less-read stretches are documents of their
own. Uses are of texts: they follow a document to another file, source or bucket.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, Records, starts_of
from tokassets.mixtures.left_out import MixingLedger
from tokassets.reading.gather import body_slices
from tokassets.reading.origins import RowKeys
from tokassets.reading.spans import UNKNOWN_ID
from tokassets.reading.stream import ShardEntry
from tokassets.store.files import Store
from tokassets.store.manifest import Amount, FileRecord, Manifest, Record

# So many `times`, a slice of a framed document was read. `origin` tells copies of a text apart.
USE = np.dtype(
    [(name, "<u8") for name in ("hash_high", "hash_low", "origin")]
    + [(name, "<u4") for name in ("body", "start", "length", "times")]
)
# Beside each use: the row or the sample that first read it, and whether it ended with a marker
# that was added to a remainder, and is no part of its document.
USE_TIME = np.dtype([("sample", "<u8"), ("is_ended", "u1")])
USES, TIMES = ".uses", ".times"  # the suffixes of their files


@dataclass(frozen=True)
class StageRead:
    """One stage of a chain, by declared bucket."""

    name: str
    tokens: dict[str, int]
    passes: dict[str, float]  # along the chain, at its end
    sources: dict[str, int] = field(default_factory=dict)  # tokens; format 3 does not say
    passes_before: dict[str, float] = field(default_factory=dict)  # at its start; likewise


@dataclass(frozen=True)
class UsedShards:
    """The consecutive shards of a mixture's table that one file of uses is of."""

    mixture: str
    start: int
    stop: int


@dataclass(frozen=True)
class UsageDetails:
    mixture: str  # the folder of the one that was read
    earlier: list[str]  # the folders of what the stages before that one read
    chain: list[StageRead] = field(default_factory=list)
    blended: list[str] = field(default_factory=list)  # other mixtures that the same run read
    shards: dict[str, UsedShards] = field(default_factory=dict)  # by file; format 3 does not say
    tokens_between: int = 0  # a packing's own markers and padding
    global_batch: int | None = None


class HowFar(Record):
    """How far a run got in a build. With neither `rows` nor `samples`, it read all of it."""

    build: str  # its folder
    rows: int | None = None
    samples: int | None = None
    cache: str | None = None


@dataclass(kw_only=True)
class UsageManifest(Manifest):
    KIND = "readings"

    settings: HowFar
    details: UsageDetails

    @property
    def uses(self) -> dict[str, FileRecord]:
        return {name: record for name, record in self.files.items() if name.endswith(USES)}

    @classmethod
    def unfinished_files(cls, store: Any, folder: str, names: list[str]) -> list[str]:
        return [name for name in names if name.endswith((USES, TIMES))]


def readings_until(store: Store, last: UsageManifest) -> list[UsageManifest]:
    """Return what each stage of a run has read, the first first."""
    return [*(UsageManifest.load(store, folder) for folder in last.details.earlier), last]


def origin_keys(shards: list[ShardEntry]) -> RowKeys:
    """Return keys that name each span's source, file and row."""
    return RowKeys("place", [(entry.source, entry) for entry in shards])


def _owners(documents: Records, places: NDArray[np.uint64], uses: Records) -> Integers:
    """Return the document that each use counts against, or -1. `documents` are sorted by hash.

    That is the very row, if it is still there. The uses of rows that are gone are dealt to the
    copies that are left, first to those with none of their own.
    """
    high, low, place = (
        np.concatenate([column, uses[name]])
        for column, name in zip(
            (documents["hash_high"], documents["hash_low"], places), USE.names or (), strict=False
        )
    )
    order = np.lexsort((place, low, high))  # stable, so a document comes before its uses
    high, low, place = high[order], low[order], place[order]
    is_new_text = np.append(True, (high[1:] != high[:-1]) | (low[1:] != low[:-1]))
    is_new_row = is_new_text | np.append(True, place[1:] != place[:-1])
    firsts = np.flatnonzero(is_new_row)
    owner, text = order[firsts], np.cumsum(is_new_text)[firsts]
    is_here, is_used = owner < len(documents), np.diff(firsts, append=len(order)) > 1
    here, gone = np.flatnonzero(is_here), np.flatnonzero(~is_here)
    here = here[np.lexsort((is_used[here], text[here]))]
    start, stop = (text[here].searchsorted(text[gone], side) for side in ("left", "right"))
    turn = np.arange(len(gone)) - text[gone].searchsorted(text[gone])
    heirs = np.append(owner[here], -1)[start + turn % np.maximum(stop - start, 1)]
    owner[gone] = np.where(stop > start, heirs, -1)
    owners = np.empty(len(order), dtype=np.int64)
    owners[order] = owner[np.cumsum(is_new_row) - 1]
    return owners[len(documents) :]


class Coverage:
    """How often each token of some documents was read, as stretches of equal counts."""

    def __init__(
        self, documents: Records, places: NDArray[np.uint64], uses: Records, shortest: Integers
    ) -> None:
        """`shortest` has, for each bucket, the fewest tokens that a remainder may have."""
        self._documents = documents
        self._shortest = shortest
        owners = _owners(documents, places, uses)
        uses, owners = uses.compress(owners >= 0), owners[owners >= 0]
        self._starts = starts_of(lengths := documents["length"].astype(np.int64))
        # A text that is now encoded otherwise has its uses in proportion, and is never cut.
        now = lengths[owners]
        then = now - documents["body"][owners] + uses["body"]
        self._is_recoded = np.bincount(owners[then != now], minlength=len(documents)) > 0
        begins = uses["start"].astype(np.int64)
        ends = [self._starts[owners] + at * now // then for at in (begins, begins + uses["length"])]
        self._edges, which = np.unique(np.concatenate([*ends, self._starts]), return_inverse=True)
        times = uses["times"].astype(np.int64)
        steps = np.bincount(which[: 2 * len(uses)], np.append(times, -times), len(self._edges))
        self._counts = np.cumsum(steps.astype(np.int64))[:-1]
        firsts = self._edges.searchsorted(self._starts)
        self._owners = np.repeat(np.arange(len(documents)), np.diff(firsts))
        self.most = np.maximum.reduceat(self._counts, firsts[:-1])

    def _stretches(self, chosen: Integers) -> tuple[Records, Integers]:
        """Join the uses that touch. Return the stretches, and the document of each."""
        owners = self._owners[chosen]
        is_first = (np.diff(chosen, prepend=-2) > 1) | (np.diff(owners, prepend=-1) > 0)
        is_last = np.append(is_first[1:], True)[: len(chosen)]
        owners, begins = owners[is_first], self._edges[chosen[is_first]]
        parts = self._documents.take(owners)
        parts["start"] = begins - self._starts[owners]
        parts["length"] = parts["trained"] = self._edges[chosen[is_last] + 1] - begins
        parts["first"][parts["start"] > 0] = UNKNOWN_ID
        # The end marker follows the body, so a body that is cut short brings it forward.
        whole, stops = self._documents.take(owners), parts["start"] + parts["length"]
        is_cut = (whole["length"] > whole["begins"] + whole["body"]) & (stops < whole["length"])
        parts["body"][is_cut] = (stops - parts["begins"])[is_cut]
        parts["length"] = parts["trained"] = parts["length"] + is_cut
        return parts, owners

    def _are_long_enough(self, parts: Records) -> NDArray[np.bool_]:
        is_long: NDArray[np.bool_] = parts["length"] >= self._shortest[parts["bucket"]]
        return is_long

    def offers(
        self, is_cut: bool, passes: int, ledger: MixingLedger
    ) -> Iterator[tuple[int, Records]]:
        """Yield, by round, what comes on offer in so many passes.

        The ledger gets what the first lacks.
        """
        documents, most = self._documents, self.most
        can_cut = (documents["has_mask"] == 0) & ~self._is_recoded & is_cut
        uneven = np.flatnonzero(self._counts < most[self._owners])
        unread, owners = self._stretches(uneven[self._counts[uneven] == 0])
        sizes, is_kept = body_slices(unread)[2], can_cut[owners]
        is_short = is_kept & ~self._are_long_enough(unread)
        short = Amount(int(is_short.sum()), int(sizes[is_short].sum()))
        ledger.leave_out("short_remainder", unread.compress(is_short), short)
        is_skipped = np.bincount(owners[~is_kept], minlength=len(documents)) > 0
        read = documents.compress((most > 0) & ~is_skipped)
        tokens = int(documents["body"][most > 0].sum()) - int(sizes.sum())
        ledger.leave_out("already_read", read, Amount(len(read), tokens))
        skipped = Amount(int(is_skipped.sum()), int(sizes[~is_kept].sum()))
        ledger.leave_out("partly_read", documents.compress(is_skipped), skipped)
        ledger.add("remainders", Amount(int(is_kept.sum())))
        uneven = uneven[can_cut[self._owners[uneven]]]
        for number in range(min(passes, int(most.max()))):
            uneven = uneven[most[self._owners[uneven]] > number]
            if len(chosen := uneven[self._counts[uneven] <= number]):
                parts = self._stretches(chosen)[0]
                if len(parts := parts.compress(self._are_long_enough(parts))):
                    yield 2 * number, parts
        for count in np.unique(most[most < passes]).tolist():
            yield 2 * count + 1, documents.compress(most == count)

"""The packing methods: blocks of a fixed length by SAELens's rules, and of whole documents."""

from array import array
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, Records, starts_of
from tokassets.reading import spans as row_spans
from tokassets.reading.spans import Rows
from tokassets.store.manifest import Amount, Ledger

Method = Literal["concat", "stratified", "whole", "single"]
Overlong = Literal["split", "drop", "truncate"]
_Cuts = tuple[Integers, Integers, Integers]  # for each span, its document, start and length
_SpanTest = Callable[[Records], NDArray[np.bool_]]
SHARD_BITS = 40  # a token's address is its shard's place, then its offset in this many bits


@dataclass(frozen=True)
class Markers:
    begin_block: int | None = None
    separator: int | None = None
    end_document: int | None = None
    # Addresses of the tokens of bodies that are `begin_block`, which is never added before itself.
    occurrences: Container[int] = frozenset()


def concatenate(
    chunks: Iterable[Records], seq_len: int, markers: Markers, ledger: Ledger
) -> Iterator[Rows]:
    """Join documents into blocks that have markers of their own.

    Every token is in a block, but for one tail that is shorter than a block.
    """
    # The unfinished block, and which of its spans begin a document.
    spans, is_first = np.empty(0, row_spans.SPAN), np.empty(0, np.bool_)
    for documents in chunks:
        used = int(spans["length"].sum())
        owners, starts, lengths = _cut_with_markers(documents, seq_len, markers, used)
        spans = row_spans.joined([spans, _spans(documents, owners, starts, lengths)], spans.dtype)
        is_first = np.append(is_first, starts == 0)
        places = starts_of(spans["length"])
        bounds = np.searchsorted(places, np.arange(0, places[-1] + 1, seq_len))
        end = bounds[-1]
        ledger.add("markers", Amount(0, int((spans["shard"][:end] == row_spans.MARKER).sum())))
        ledger.written += Amount(int(is_first[:end].sum()))
        yield Rows(spans[:end], bounds)
        spans, is_first = spans[end:], is_first[end:]
    tokens = int(spans["length"][spans["shard"] != row_spans.MARKER].sum())
    ledger.drop("tail", Amount(int(is_first.sum()), tokens))


def cut_into_blocks(
    documents: Records, seq_len: int, before: int, blocks: int, ledger: Ledger
) -> tuple[Records, Integers]:
    """Return the spans of documents that follow so many tokens, and the block of each.

    With no markers, that is known without the documents before. What is past `blocks` is the tail.
    """
    owners, starts, lengths = _cut(documents["length"], seq_len, before % seq_len)
    numbers = (before + starts_of(lengths)[:-1]) // seq_len
    end = int(numbers.searchsorted(blocks))
    ledger.written += Amount(int((starts[:end] == 0).sum()))
    ledger.drop("tail", Amount(int((starts[end:] == 0).sum()), int(lengths[end:].sum())))
    return _spans(documents, owners[:end], starts[:end], lengths[:end]), numbers[:end]


def one_per_block(documents: Records, seq_len: int, begin: int | None, ledger: Ledger) -> Rows:
    """Return the start of each document that fills a block."""
    is_marked = np.zeros(len(documents), dtype=np.bool_)
    if begin is not None:
        is_marked = documents["first"] != begin
    needed, lengths = seq_len - is_marked.astype(np.int64), documents["length"].astype(np.int64)
    fills = lengths >= needed
    ledger.drop("shorter_than_block", Amount(int((~fills).sum()), int(lengths[~fills].sum())))
    ledger.drop("truncated", Amount(0, int((lengths - needed)[fills].sum())))
    ledger.add("markers", Amount(0, int(is_marked[fills].sum())))
    ledger.written += Amount(int(fills.sum()))
    counts = 1 + is_marked[fills]
    bounds, owners = starts_of(counts), np.repeat(np.flatnonzero(fills), counts)
    starts, span_lengths = np.zeros(len(owners), dtype=np.int64), needed[owners]
    marker_places = bounds[:-1][is_marked[fills]]
    starts[marker_places], span_lengths[marker_places] = ~(begin or 0), 1
    return Rows(_spans(documents, owners, starts, span_lengths), bounds)


def _spans(documents: Records, owners: Integers, starts: Integers, lengths: Integers) -> Records:
    """Return spans of some documents.

    A start below 0 stands for the marker whose id is its complement.
    """
    spans = row_spans.as_spans(documents).take(owners)
    is_marker = starts < 0
    marks = np.zeros(int(is_marker.sum()), dtype=row_spans.SPAN)
    marks["shard"], marks["offset"] = row_spans.MARKER, ~starts[is_marker]
    marks["bucket"] = spans["bucket"][is_marker]
    spans["start"] += np.maximum(starts, 0).astype(np.uint32)
    spans[is_marker] = marks
    spans["length"] = lengths
    return spans


def _cut(lengths: NDArray[Any], seq_len: int, used: int) -> _Cuts:
    """Cut documents at the ends of blocks. `used` tokens are in the first block already."""
    firsts = starts_of(lengths)
    ends = np.arange(seq_len - used, firsts[-1], seq_len)
    edges = np.sort(np.concatenate([firsts, ends]), kind="stable")
    edges = edges[np.append(True, edges[1:] != edges[:-1])]
    owners = np.searchsorted(firsts, edges[:-1], side="right") - 1
    return owners, edges[:-1] - firsts[owners], np.diff(edges)


def _cut_with_markers(documents: Records, seq_len: int, markers: Markers, used: int) -> _Cuts:
    """Cut as `_cut` does. A marker depends on where the last block ended, so go in order."""
    begin_block = markers.begin_block
    separator = markers.separator
    occurrences = markers.occurrences
    ends_with_begin = markers.end_document == begin_block
    shards, offsets = (documents[name].astype(np.int64) for name in ("shard", "offset"))
    bodies = (shards << SHARD_BITS) + offsets
    skipped = documents["start"].astype(np.int64)  # of a remainder's document
    columns = (documents["length"], documents["first"], bodies - documents["begins"] + skipped)
    body_ends = documents["body"] + documents["begins"] - skipped
    spans = array("q")
    for owner, (length, first, address, body_end) in enumerate(
        zip(*(column.tolist() for column in (*columns, body_ends)), strict=True)
    ):
        if used and separator is not None and first != separator:
            spans.extend((owner, ~separator, 1))
            used = (used + 1) % seq_len
        at = 0
        while at < length:
            if not used and begin_block is not None:
                if at == 0 and first != row_spans.UNKNOWN_ID:
                    is_next = first == begin_block
                else:
                    is_next = ends_with_begin if at >= body_end else address + at in occurrences
                if not is_next:
                    spans.extend((owner, ~begin_block, 1))
                    used = 1
            taken = min(length - at, seq_len - used)
            spans.extend((owner, at, taken))
            at, used = at + taken, (used + taken) % seq_len
    owners, starts, lengths = np.frombuffer(spans, dtype=np.int64).reshape(-1, 3).T
    return owners, starts, lengths


def fit(
    documents: Records,
    seq_len: int,
    overlong: Overlong | None,
    has_trained: _SpanTest,
    ledger: Ledger,
) -> Records:
    """Return spans of at most `seq_len`. By default a document is split, unless it has a mask."""
    spans = row_spans.as_spans(documents)
    is_long, has_mask = spans["length"] > seq_len, spans["has_mask"] == 1
    if overlong == "truncate":
        cut_masked = np.flatnonzero(is_long & has_mask)
        kept = spans.copy()
        kept["length"][is_long] = seq_len
        is_dropped = np.zeros(len(spans), dtype=np.bool_)
        is_dropped[cut_masked] = ~has_trained(kept.take(cut_masked))
        ledger.drop("nothing_trained", row_spans.amount_of(spans.compress(is_dropped), "length"))
        lost = (spans["length"] - kept["length"])[~is_dropped]
        ledger.drop("truncated", Amount(0, int(lost.sum())))
        ledger.written += Amount(int((~is_dropped).sum()))
        return kept.compress(~is_dropped)
    is_dropped = is_long if overlong == "drop" else is_long & has_mask
    ledger.drop("longer_than_block", row_spans.amount_of(spans.compress(is_dropped), "length"))
    counts = np.where(is_dropped, 0, -(-spans["length"].astype(np.int64) // seq_len))
    parts = spans.take(np.repeat(np.arange(len(spans)), counts))
    within = row_spans.ranges(np.zeros(len(spans)), counts) * seq_len
    parts["start"], parts["length"] = (
        parts["start"] + within,
        np.minimum(parts["length"] - within, seq_len),
    )
    ledger.written += Amount(int(np.count_nonzero(counts)))
    return parts


def seats(spans: Records, pad_multiple: int) -> Integers:
    """Return the room that each span takes, in multiples."""
    return -(-spans["length"].astype(np.int64) // pad_multiple)


def pad(blocks: Rows, pad_multiple: int, pad_id: int) -> Rows:
    """Return the blocks with each span followed by its padding."""
    spans = blocks.spans
    padding = seats(spans, pad_multiple) * pad_multiple - spans["length"]
    is_padded = padding > 0
    if not is_padded.any():
        return blocks
    places = starts_of(1 + is_padded)
    padded = np.zeros(places[-1], dtype=row_spans.SPAN)
    padded["shard"], padded["offset"] = row_spans.PADDING, pad_id
    padded[places[:-1]] = spans
    padded["length"][places[:-1][is_padded] + 1] = padding[is_padded]
    return Rows(padded, places[blocks.bounds])

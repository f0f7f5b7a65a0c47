"""From the tokens of a row to the characters of their documents."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import numpy as np
import xxhash

from tokassets.base.arrays import Records, starts_of
from tokassets.reading import gather
from tokassets.reading.spans import PADDING
from tokassets.reading.stream import ShardTable, trace_spans
from tokassets.tokenizers.frozen import Frozen, vocabulary

_CONTEXT_TOKENS = 8
_NO_TEXT = dict.fromkeys(("character_start", "character_stop", "is_verbatim"))


def character_edges(
    frozen: Frozen, ids: list[int], first: int, last: int
) -> tuple[str, dict[int, tuple[int, int]]]:
    """Return the text of `ids`, and for each `n` from `first` to `last`, how much of it `ids[:n]`
    gives.

    That is two counts: the characters that are complete, and those that are begun.
    """
    tokenizer = vocabulary(frozen)

    def decode(start: int, stop: int) -> str:
        return str(tokenizer.decode(ids[start:stop], skip_special_tokens=False))

    whole = decode(0, len(ids))
    while (head := decode(0, first)).endswith("\ufffd") or not whole.startswith(head):
        first -= 1
    # A decoder needs some context for its spaces, and it must begin with a whole character.
    context = max(0, first - _CONTEXT_TOKENS)
    while context and decode(context, first).startswith("\ufffd"):
        context -= 1
    done, clean, known = len(head), first, len(decode(context, first))
    edges = {first: (done, done)}
    for stop in range(first + 1, last + 1):
        new = decode(context, stop)[known:]
        complete = done + len(commonprefix([new, whole[done : done + len(new)]]))  # noqa: RUF071
        is_cut = complete < done + len(new)
        edges[stop] = (complete, min(complete + is_cut, len(whole)))
        if new and not (is_cut or new.endswith("\ufffd")):
            context, clean, done, known = clean, stop, complete, len(decode(clean, stop))
    return whole, edges


def trace_row(
    table: ShardTable, spans: Records, positions: Sequence[int] | None
) -> list[dict[str, Any]]:
    """Return each span of a row, or the span at each of `positions`. A document is decoded once."""
    starts = starts_of(spans["length"]).tolist()
    ranges = [(place, starts[place], starts[place + 1]) for place in range(len(spans))]
    if positions is not None:
        places = np.searchsorted(starts, positions, side="right") - 1
        ranges = [(place, at, at + 1) for place, at in zip(places.tolist(), positions, strict=True)]
    traced: dict[tuple[int, int, int], dict[str, Any]] = {}
    for place in {place for place, *_ in ranges}:
        span, before = spans[place : place + 1], starts[place]
        of_span = [key for key in ranges if key[0] == place]
        [origin] = trace_spans(table, span)
        ids = gather.gather_ids(span, table.framing, table.bodies).tolist()
        of_ranges = _characters(
            table,
            span,
            origin.hash,
            [(start - before, stop - before) for _, start, stop in of_span],
        )
        for key, (characters, text) in zip(of_span, of_ranges, strict=True):
            traced[key] = vars(origin) | {"start": before} | characters
            if positions is not None:
                token = ids[key[1] - before]
                text = table.tokenizer.decode([token]) if text is None else text
                traced[key] |= {"position": key[1], "token": token, "token_text": text}
    return [dict(traced[key]) for key in ranges]


def _characters(
    table: ShardTable, span: Records, digest: str | None, ranges: list[tuple[int, int]]
) -> list[tuple[dict[str, Any], str | None]]:
    """Return where the characters of some ranges of a span's tokens are, and those characters."""
    if span["shard"][0] >= PADDING:
        return [(_NO_TEXT, None)] * len(ranges)
    body = span.copy()
    body["body"] = table.entry_of(span[0])["length"]  # a remainder's is cut short
    body["start"], body["length"] = span["begins"], body["body"]
    ids = gather.gather_ids(body, table.framing, table.bodies).tolist()
    shift = int(span["start"][0]) - int(span["begins"][0])
    within = np.clip(np.array(ranges) + shift, 0, int(span["body"][0]))
    text, edges = character_edges(table.tokenizer, ids, int(within.min()), int(within.max()))
    is_verbatim = not span["has_mask"][0] and xxhash.xxh3_128_hexdigest(text.encode()) == digest
    results: list[tuple[dict[str, Any], str | None]] = []
    for first, last in within.tolist():
        start, stop = edges[first][0], edges[last][1]
        place = dict(zip(_NO_TEXT, (start, stop, is_verbatim), strict=True))
        results.append((place, text[start:stop]) if first < last else (_NO_TEXT, None))
    return results

"""Every place where shards have one text: as letters, or as its very ids. It needs no index."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice, pairwise
from typing import Any

import numpy as np

from tokassets.base.arrays import Integers, starts_of
from tokassets.base.errors import RecipeError
from tokassets.compute.pool import Pool, Progress, grouped
from tokassets.decontamination.letters import BATCH_TOKENS, folded, passage, speller_of
from tokassets.store.files import Store
from tokassets.store.shard_file import OPEN_COST_BYTES, Shard, ShardLink
from tokassets.tokenizers.encoder import text_encoder
from tokassets.tokenizers.engines.admission import REFERENCE
from tokassets.tokenizers.frozen import Frozen

MAX_MATCHES = 100_000
MAX_TEXT_CHARACTERS = 100_000
_TASK_BYTES = 32 << 20
_CARRIED_BYTES = 8  # beyond the text's own, for a character that the end of a batch cuts
_OTHER_IDS = (
    "A text has other ids after a space, or beside other characters. Without --exact, those are "
    "found too."
)
_UNKNOWN = "The tokenizer cannot spell all of the text, so only the rest was looked for."


@dataclass(frozen=True)
class Query:
    store: Store
    frozen: Frozen
    ids: tuple[int, ...]
    letters: bytes | None  # None: only the ids themselves match

    @classmethod
    def of(cls, store: Store, frozen: Frozen, text: str, *, exact: bool) -> "Query":
        if (
            not 0 < len(text) <= MAX_TEXT_CHARACTERS
            or text.encode(errors="ignore").decode() != text
        ):
            raise RecipeError(f"Give a text of 1 to {MAX_TEXT_CHARACTERS:,} characters, in UTF-8.")
        ids = text_encoder(frozen, REFERENCE).encode_uncounted([text]).ids
        if not (len(ids) and (exact or folded(text))):
            remedy = "Give more of it" if exact else "Look for its very ids with --exact"
            raise RecipeError(f"The text has no {'tokens' if exact else 'letters'}. {remedy}.")
        letters = None if exact else speller_of(frozen).letters(ids).text
        if letters == b"":
            raise RecipeError(
                "To this tokenizer the text is only control tokens and unknown ones, which have no "
                "letters. Look for its very ids with --exact."
            )
        return cls(store, frozen, tuple(ids.tolist()), letters)

    def doubts(self, is_found: bool) -> list[str]:
        """Return why the answer may not be the one that was meant."""
        if self.letters is None:
            return [_OTHER_IDS] if not is_found else []
        return [_UNKNOWN] if speller_of(self.frozen).unknown in self.ids else []


@dataclass(frozen=True)
class TokenMatch:
    """Some tokens of one document."""

    shard: str  # its fingerprint
    document: int  # in the shard
    row: int  # in the piece
    offset: int  # of the document in the shard
    start: int  # in the document
    stop: int
    before: str
    text: str
    after: str


def _with_ids(shard: Shard, wanted: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    order = np.argsort(wanted)[::-1].tolist()  # high ids tend to be rare
    last = shard.footer.tokens - len(wanted) + 1
    for start in range(0, last, BATCH_TOKENS):
        count = min(BATCH_TOKENS, last - start)
        ids = shard.ids(start, start + count + len(wanted) - 1)
        places = np.flatnonzero(ids[order[0] :][:count] == wanted[order[0]])
        for offset in order[1:]:
            if len(places):
                places = places[ids[places + offset] == wanted[offset]]
        yield from ((place, place + len(wanted)) for place in (start + places).tolist())


def _with_letters(shard: Shard, query: Query, starts: Integers) -> Iterator[tuple[int, int]]:
    """Yield where the shard has the query's letters.

    Each batch begins with the tokens of the last letters before it, however far back.
    """
    speller, wanted, start = speller_of(query.frozen), query.letters or b"", 0
    for done, stop in pairwise([*range(0, starts[-1], BATCH_TOKENS), int(starts[-1])]):
        letters, at = speller.letters(shard.ids(start, stop)), -1
        while (at := letters.text.find(wanted, at + 1)) >= 0:
            begin, end = letters.tokens(at, at + len(wanted))
            if start + end > done:
                yield start + begin, start + end
        if (kept := len(letters.text) - len(wanted) - _CARRIED_BYTES) > 0:
            start += letters.tokens(kept, kept + 1)[0]
        start = max(start, int(starts[starts.searchsorted(stop, "right") - 1]))


def _matches(query: Query, link: ShardLink) -> Iterator[TokenMatch]:
    shard = Shard.open(query.store, link)
    entries = shard.index()
    starts = starts_of(entries["length"])
    ranges = _with_letters(shard, query, starts) if query.letters else _with_ids(shard, query.ids)
    for (start, stop), _ in groupby(ranges):  # the same tokens may have it twice
        document = int(starts.searchsorted(start, "right")) - 1
        first, last = starts[document : document + 2].tolist()
        if stop <= last:
            place = (document, int(entries["row"][document]), first, start - first, stop - first)
            texts = passage(query.frozen, shard, first, start, stop, last)
            yield TokenMatch(link.fingerprint, *place, *texts)


def _search(query: Query, links: list[ShardLink]) -> list[TokenMatch]:
    return list(islice((m for link in links for m in _matches(query, link)), MAX_MATCHES + 1))


def search(query: Query, links: list[Any], pool: Pool) -> dict[str, list[TokenMatch]]:
    """Return the matches in each shard that has any, by fingerprint, in the order of their
    tokens.
    """
    distinct = list({link.fingerprint: link for link in links}.values())
    tasks = grouped(distinct, [link.size + OPEN_COST_BYTES for link in distinct], _TASK_BYTES)
    progress = Progress("Searching", "tokens", sum(link.tokens for link in distinct))
    progress.advance(0)
    by_shard: dict[str, list[TokenMatch]] = {}
    count = 0
    with closing(pool.start(partial(_search, query), tasks)) as finished:
        for place, matches in finished:
            if (count := count + len(matches)) > MAX_MATCHES:
                raise RecipeError(f"The text is in over {MAX_MATCHES:,} places. Give more of it.")
            for match in matches:
                by_shard.setdefault(match.shard, []).append(match)
            progress.advance(sum(link.tokens for link in tasks[place]))
    return by_shard

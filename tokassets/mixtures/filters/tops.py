"""Where the best share of a pool's tokens ends, exactly and in bounded memory.

A document's rank is its value and then its text's hash, as one number of 128 bits. Each round
reads the pool and finds the next 16 bits of the rank at which the share is reached.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers
from tokassets.mixtures.candidates import Candidates, Flags, PoolReader
from tokassets.mixtures.manifest import sums_by
from tokassets.mixtures.settings import FieldRule

_DIGIT, _WORD = 16, 64
_SIGN = np.uint64(1 << 63)
Words = NDArray[np.uint64]


@dataclass(frozen=True)
class _Probe:
    """The documents of a pool whose ranks start with some bits."""

    field: str
    sources: frozenset[str]
    rank: int = 0  # those bits, then zeros
    known: int = 0  # how many


_Counts = dict[_Probe, tuple[Integers, Integers, Integers]]  # next digits, tokens and documents


def _ordered(numbers: NDArray[np.float64]) -> Words:
    """Return integers that sort as the numbers do."""
    bits = (numbers + 0.0).view(np.uint64)  # the sum makes -0 into 0
    return np.where(bits >= _SIGN, ~bits, bits | _SIGN)


def least_value(rank: int) -> float:
    """Return the least value that a document at or above `rank` can have."""
    word = np.array([rank >> _WORD], dtype=np.uint64)
    return float(np.where(word >= _SIGN, word ^ _SIGN, ~word).view(np.float64)[0])


def ranked(candidates: Candidates, field: str) -> Words:
    """Return the high half of each one's rank, which is 0 where it has no number."""
    numbers = candidates.numbers(field)
    return np.where(np.isnan(numbers), np.uint64(0), _ordered(numbers))


def reaches(candidates: Candidates, words: Words, rank: int) -> Flags:
    high, low = map(np.uint64, divmod(rank, 1 << _WORD))
    is_above, tied = words > high, np.flatnonzero(words == high)
    is_above[tied] = (candidates.index["hash_high"][tied] >= low) & (high > 0)
    return is_above


def _count(probes: Sequence[_Probe], chunk: Iterable[Candidates]) -> tuple[_Counts, dict[str, int]]:
    """Count the next digits of each probe's documents, and the tokens of each source."""
    histograms: dict[_Probe, list[tuple[NDArray[np.uint16], Integers]]] = defaultdict(list)
    totals: dict[str, int] = defaultdict(int)
    for candidates in chunk:
        tokens = np.round(candidates.lengths * candidates.weight).astype(np.int64)
        totals[candidates.source] += int(tokens.sum())
        words: dict[str, tuple[Words, NDArray[np.uint16]]] = {}
        for probe in (probe for probe in probes if candidates.source in probe.sources):
            if probe.field not in words:
                values = ranked(candidates, probe.field)
                words[probe.field] = (values, (values >> (_WORD - _DIGIT)).astype(np.uint16))
            values, leads = words[probe.field]
            high, low = divmod(probe.rank, 1 << _WORD)
            places = np.flatnonzero(leads == high >> (_WORD - _DIGIT) if probe.known else leads)
            word, wanted = values[places], np.uint64(high)
            if probe.known >= _WORD:
                places = places[word == wanted]
                word, wanted = candidates.index["hash_high"][places], np.uint64(low)
            rest = _WORD - probe.known % _WORD
            is_in = (word ^ wanted) >> (rest - 1) < 2
            digits = ((word[is_in] >> (rest - _DIGIT)) % 2**_DIGIT).astype(np.uint16)
            histograms[probe].append((digits, tokens[places[is_in]]))
    counts = {}
    for probe, parts in histograms.items():
        digits, lengths = (np.concatenate(column) for column in zip(*parts, strict=True))
        seen = np.flatnonzero(documents := np.bincount(digits))
        counts[probe] = (seen, sums_by(digits, lengths, 0)[seen], documents[seen])
    return counts, totals


def least_ranks(pools: Mapping[FieldRule, Collection[str]], reader: PoolReader) -> dict[str, int]:
    """Return, for each rule, the least rank of the fewest documents that reach its `top`."""
    probes = {rule: _Probe(rule.field, frozenset(sources)) for rule, sources in pools.items()}
    ranked_sources = {source for sources in pools.values() for source in sources}
    due: dict[Any, Fraction] = {}  # the tokens that a rule still wants, among those of its probe
    ranks = {}
    while probes:
        distinct = list(dict.fromkeys(probes.values()))
        results = reader.map(partial(_count, distinct), ranked_sources)
        for probe in distinct:
            tokens, documents = np.zeros((2, 2**_DIGIT), dtype=np.int64)
            for digits, own_tokens, own_documents in (c[probe] for c, _ in results if probe in c):
                tokens[digits] += own_tokens
                documents[digits] += own_documents
            above = np.cumsum(tokens[::-1])
            for rule in [rule for rule in probes if probes[rule] == probe]:
                if not probe.known:
                    total = sum(
                        n
                        for _, of_source in results
                        for s, n in of_source.items()
                        if s in probe.sources
                    )
                    due[rule] = min(Fraction(str(rule.top)) * total, Fraction(int(above[-1])))
                back = int(np.searchsorted(above, -(-due[rule] // 1)))
                digit, known = len(above) - 1 - back, probe.known + _DIGIT
                due[rule] -= int(above[back] - tokens[digit])
                rank = probe.rank | digit << (2 * _WORD - known)
                probes[rule] = _Probe(probe.field, probe.sources, rank, known)
                if (
                    known == 2 * _WORD
                    or not documents[digit]
                    or (documents[digit] == 1 and known >= 3 * _DIGIT)
                ):
                    ranks[rule.name] = probes.pop(rule).rank
    return ranks

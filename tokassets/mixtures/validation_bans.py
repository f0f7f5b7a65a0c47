"""Takes banned texts out of a validation that another mixture chose."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tokassets.base.arrays import Integers, Records
from tokassets.base.findings import Findings, Question
from tokassets.mixtures.borrowing import Borrowed
from tokassets.mixtures.candidates import Flags, PoolReader
from tokassets.mixtures.filters.base import Filter
from tokassets.mixtures.left_out import MixingLedger
from tokassets.mixtures.match_keys import MatchKeys, are_among, text_keys
from tokassets.mixtures.settings import VALIDATION
from tokassets.mixtures.text_lists import KeysTask, SourceTexts, TextList
from tokassets.reading.spans import DOCUMENT, amount_of, joined

_GONE = "gone_from_its_source"
_MOST_GONE_SHARE = 0.1  # above it, the sources were more likely replaced than cleared


@dataclass
class Cleared:
    """A borrowed validation without its banned texts."""

    borrowed: Borrowed
    ledger: MixingLedger = field(default_factory=MixingLedger)  # its shards are the borrowed ones
    findings: Findings = field(default_factory=Findings)

    def remove(self, reason: str, keys: MatchKeys) -> None:
        for name, (_, documents) in self.borrowed.splits.items():
            if (is_gone := are_among(text_keys(documents), keys)).any():
                amount = amount_of(documents.compress(is_gone), "length")
                self.ledger.add("shared_holdout", amount)
                self.ledger.leave_out(f"{VALIDATION}.{reason}", documents.compress(is_gone), amount)
                self.borrowed = self.borrowed.without(name, is_gone)

    @property
    def documents(self) -> Records:
        return joined([documents for _, documents in self.borrowed.splits.values()], DOCUMENT)


def without_banned(
    borrowed: Borrowed,
    filters: Sequence[Filter],
    reader: PoolReader,
    is_shared: bool,
    doubted_sources: Collection[str],
) -> Cleared:
    """Apply the bans of prepared filters.

    A text of the `doubted_sources` that no shard has any more cannot be judged, and leaves too.
    """
    cleared = Cleared(borrowed)
    total = len(cleared.documents)
    for one in filters if total else ():
        for ban in one.bans(is_shared):
            is_banned = _are_in(ban.texts, cleared.documents, reader)
            if ban.is_certain:
                cleared.remove(one.reason, text_keys(cleared.documents.compress(is_banned)))
            elif is_banned.any():
                cleared.findings.questions.append(_kept_question(one, int(is_banned.sum())))
    is_doubted = np.array([shard.source in doubted_sources for shard in borrowed.shards], np.bool_)
    if len(doubted := cleared.documents.compress(is_doubted[cleared.documents["shard"]])):
        present = SourceTexts([*reader.shards, *reader.watched])
        gone = doubted.compress(~_are_in(present, doubted, reader))
        cleared.remove(_GONE, text_keys(gone))
        if len(gone) > max(1, _MOST_GONE_SHARE * total):
            cleared.findings.questions.append(_gone_question(len(gone), total))
    if removed := total - len(cleared.documents):
        cleared.findings.notes.append(
            f"{removed:,} of the {total:,} documents of the validation that it takes over are "
            "banned, and have left it. Its losses no longer compare with earlier ones."
        )
    return cleared


def _are_in(texts: TextList, documents: Records, reader: PoolReader) -> Flags:
    is_in = np.zeros(len(documents), np.bool_)
    meet = partial(_places_among, text_keys(documents))
    for places in reader.pool.map(meet, texts.tasks(reader, False) if len(documents) else []):
        is_in[places] = True
    return is_in


def _places_among(keys: MatchKeys, read_others: KeysTask) -> Integers:
    return np.flatnonzero(are_among(keys, read_others()))


def _kept_question(one: Filter, count: int) -> Question:
    return Question(
        "kept_in_validation",
        f"{count:,} documents of the validation that it shares match `{one.asked_by}`, and would "
        "stay there, so that the two mixtures can be compared",
        "To take them down, list the values in a `file`, or give the other mixture that `drop`.",
    )


def _gone_question(count: int, total: int) -> Question:
    return Question(
        "lost_validation",
        f"{count:,} of the {total:,} documents of its validation are no longer in any source, so "
        "they cannot be checked against its lists, and would leave it",
        "To keep them, restore their files, and the entry of the mixture that chose them.",
    )

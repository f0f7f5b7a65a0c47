"""A source under one tokenizer: its shards, and the account of its rows."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Annotated, Any, Self

import orjson

from tokassets.base.errors import DataError
from tokassets.reading.origins import FromFiles
from tokassets.reading.text_hashes import text_hashes_file
from tokassets.recipe.stage import View
from tokassets.shards.questions import Evidence
from tokassets.sources.notes import Counts
from tokassets.sources.reader import Corpus
from tokassets.sources.stage import VIEWS, in_view
from tokassets.store.files import Store
from tokassets.store.manifest import BRIEF_IF_LONG, Amount, Ledger, Manifest
from tokassets.store.presence import are_present
from tokassets.store.shard_file import Footer, Shard, ShardLink, shard_name

REJECTS = "rejects.jsonl"


@dataclass(kw_only=True)
class ShardSummary(Footer, FromFiles):
    """A shard's footer, and its piece's place in the source."""

    path: str
    index: int
    identity: str
    size: int
    raw_bytes: int
    first_row: int = 0  # of the piece in its file
    checksum: str | None = None
    files: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ShardsDetails:
    notes: dict[str, int]
    max_id: int
    shards: Annotated[
        list[ShardSummary], BRIEF_IF_LONG
    ]  # of the first of its `views`, which the ledger accounts for
    # As a source's manifest has them. One of version 2 or less does not say.
    views: list[View] = field(default_factory=lambda: [*VIEWS])
    whole_shards: list[ShardSummary] | None = None
    examples: dict[str, str] = field(default_factory=dict)  # by note, a file and a line

    def shards_of(self, view: View) -> list[ShardSummary]:
        return in_view(view, self.views, self.shards, self.whole_shards)

    @property
    def all_shards(self) -> list[ShardSummary]:
        if self.whole_shards is None:
            return self.shards
        shards = [*self.whole_shards, *self.shards]
        distinct = {(shard.path, shard.index, shard.fingerprint): shard for shard in shards}
        return [*distinct.values()]


@dataclass(kw_only=True)
class ShardsManifest(Manifest):
    KIND = "tokens"
    VERSION = 4  # 2 records each shard's checksum, 3 its views, and 4 the rows of bundled files

    settings: dict[str, Any]  # how the source was read; only ever shown
    details: ShardsDetails

    @classmethod
    def of(
        cls,
        fingerprint: str,
        settings: dict[str, Any],
        shards: list[ShardSummary],
        views: Sequence[View] = VIEWS,
        whole_shards: list[ShardSummary] | None = None,
    ) -> Self:
        ledger = ledger_of(shards)
        notes = sum((Counter(shard.notes) for shard in shards if shard.notes), Counter[str]())
        details = ShardsDetails(
            dict(sorted(notes.items())),
            max((shard.max_id for shard in shards), default=0),
            _in_order(shards),
            [*views],
            None if whole_shards is None else _in_order(whole_shards),
        )
        return cls(fingerprint=fingerprint, settings=settings, ledger=ledger, details=details)

    def is_whole(self, store: Store, folder: str) -> bool:
        expected = {shard_name(shard.fingerprint): shard.size for shard in self.details.all_shards}
        return are_present(store, "shards", expected) and super().is_whole(store, folder)

    def shards(self, store: Store, *, used_only: bool = False) -> Sequence[ShardLink]:
        return self.details.all_shards

    def made_files(self) -> list[str]:
        shards = [shard_name(shard.fingerprint) for shard in self.details.all_shards]
        return super().made_files() + shards

    def shared_files(self) -> list[str]:
        return [*map(text_hashes_file, self.details.all_shards)]

    def finish(self, store: Store, corpus: Corpus) -> None:
        """Number the rows of a source that has every piece, and refuse one that gave nothing."""
        rejects: list[dict[str, Any]] = []
        for shards in (self.details.shards, self.details.whole_shards or []):
            _number_rows(shards, corpus)
        for _, group in groupby(self.details.shards, key=lambda shard: shard.path):
            line = 0
            for shard in group:
                if shard.dropped.get("malformed"):
                    rejects += [
                        {"file": file, **reject, "row": in_file}
                        | ({} if reject.get("line") is None else {"line": line + reject["line"]})
                        for reject in Shard.open(store, shard).rejects()
                        for file, in_file in [shard.origin(shard.first_row + reject["row"])]
                    ]
                line += shard.lines
        _require_field(corpus, self.details.shards, f"source {corpus.name!r}")
        if skipped := self.ledger.dropped.get("malformed"):
            self.put(store, REJECTS, b"".join(orjson.dumps(r) + b"\n" for r in rejects))
            self.findings.notes.append(
                f"{skipped.rows:,} malformed rows were skipped; see {REJECTS}."
            )
        if not self.ledger.written.rows:
            drops = ", ".join(f"{n.rows:,} {reason}" for reason, n in self.ledger.dropped.items())
            raise DataError(
                f"Source {corpus.name!r} has no documents ({drops or 'its files have no rows'}). "
                "Check its files and its text, keep and drop settings."
            )

    @property
    def counts(self) -> Counts:
        ledger = self.ledger
        dropped = {reason: amount.rows for reason, amount in ledger.dropped.items()}
        return Counts(ledger.read.rows, ledger.written.rows, dropped, self.details.notes)

    def add_evidence(self, evidence: Evidence) -> None:
        self.details.notes.update(evidence.notes)
        self.details.examples.update(evidence.examples)


def ledger_of(shards: Sequence[ShardSummary]) -> Ledger:
    tokens, dropped = sum(shard.tokens for shard in shards), Counter[str]()
    ledger = Ledger(
        read=Amount(sum(shard.rows for shard in shards)),
        written=Amount(sum(shard.documents for shard in shards), tokens),
    )
    ledger.add("tokenized", Amount(0, tokens))
    for shard in (shard for shard in shards if shard.dropped):
        dropped.update(shard.dropped)
    for reason, rows in dropped.items():
        ledger.drop(reason, Amount(rows))
    return ledger


def _in_order(shards: list[ShardSummary]) -> list[ShardSummary]:
    return sorted(shards, key=lambda shard: (shard.path, shard.index))


def _number_rows(shards: list[ShardSummary], corpus: Corpus) -> None:
    """Give each shard its first row in its file. Refuse a file in which no row has the field."""
    for path, group in groupby(shards, key=lambda shard: shard.path):
        of_file, row = list(group), 0
        if corpus.source.on_bad_row == "fail":
            _require_field(corpus, of_file, f"{corpus.name}/{path}")
        for shard in of_file:
            shard.first_row = row
            row += shard.rows


def _named(corpus: Corpus) -> str:
    return "the field " + " or ".join(map(repr, corpus.kind.fields))


def _require_field(corpus: Corpus, shards: list[ShardSummary], where: str) -> None:
    """Refuse a field that every row lacks."""
    if any(s.documents for s in shards) or not any("missing_field" in s.dropped for s in shards):
        return
    raise lacks_field(corpus, where, {name for shard in shards for name in shard.fields})


def lacks_field(corpus: Corpus, where: str, fields: Iterable[str]) -> DataError:
    return DataError(
        f"No row of {where} has {_named(corpus)}. Its rows have: "
        f"{', '.join(sorted(fields)) or 'no fields'}. Set `{corpus.kind.setting}:` in "
        f"source {corpus.name!r}, or `rows:` if the rows are in a list under one of those."
    )

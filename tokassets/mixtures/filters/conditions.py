"""`keep` and `drop`, of a mixture or of a bucket. Each of their fields is one filter."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import product
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tokassets.base.errors import DataError
from tokassets.base.findings import Findings, Question
from tokassets.base.printable import some
from tokassets.base.settings import Settings, as_list
from tokassets.mixtures.candidates import (
    Candidates,
    Flags,
    PoolReader,
)
from tokassets.mixtures.examples import EdgeExample, Example
from tokassets.mixtures.filters.base import Ban, DocumentFilter, FilterInputs
from tokassets.mixtures.filters.tops import least_ranks, least_value, ranked, reaches
from tokassets.mixtures.filters.traced import TracedDocuments
from tokassets.mixtures.noticed import BESIDE_A_BOUND, Noticed
from tokassets.mixtures.settings import FieldRule, Mixture
from tokassets.mixtures.text_lists import RejectedTexts
from tokassets.shards.annotations import ShardAnnotation
from tokassets.shards.row_values import FieldValues
from tokassets.sources.conditions import (
    MET,
    Bounds,
    ValuesFile,
    bounds_of,
    doubt_question,
    files_of,
    open_doubts,
    values_of,
)
from tokassets.sources.lists import NamedFile
from tokassets.store.files import Store
from tokassets.store.manifest import fingerprint

if TYPE_CHECKING:
    from tokassets.sources.listed import Listed
    from tokassets.sources.matching import Verdicts


@dataclass(frozen=True)
class ConditionFilter(DocumentFilter):
    setting = "drop"  # and `keep`
    version = 3
    value: FieldRule
    sources: Sequence[str] = ()  # that it judges
    files: Mapping[ValuesFile, NamedFile] = field(default_factory=dict)  # until it is prepared
    # What `prepared` gives it, by its kind of condition.
    lists_in_scratch: Mapping[ValuesFile, str] = field(default_factory=dict)
    least_rank: int | None = None
    traced: Sequence[TracedDocuments] = ()
    questions: Sequence[Question] = ()

    @classmethod
    def of(cls, mixture: Mixture) -> list[Self]:
        return [cls(rule, rule.bucket, mixture.sources_of(rule.bucket)) for rule in mixture.rules()]

    @property
    def reason(self) -> str:
        return self.value.name

    @property
    def asked_by(self) -> str:
        return self.value.setting

    @property
    def annotations(self) -> list[ShardAnnotation]:
        return [] if self.value.is_trace else [FieldValues(self.value.field)]

    @property
    def reads_text_hashes(self) -> bool:
        return bool(self.value.top or self.value.is_trace)

    @property
    def thresholds(self) -> dict[str, float]:
        return {} if self.least_rank is None else {self.reason: least_value(self.least_rank)}

    def resolved(self, inputs: FilterInputs) -> Self:
        files = {listed: inputs.files[name] for name, listed in self.value.files.items()}
        return replace(self, files=files)

    def identity(self) -> Any:
        def of_part(part: Any) -> Any:
            if isinstance(part, ValuesFile):
                return [self.files[part].digest, part.match]
            return part.identity() if isinstance(part, Settings) else part

        return [*map(of_part, as_list(self.value.condition))]

    @classmethod
    def prepared(cls, filters: Sequence[Self], reader: PoolReader) -> list[Self]:
        """Store each list once for all tasks, and find every `top` in the same passes."""
        ranks = least_ranks({one.value: one.sources for one in filters if one.value.top}, reader)
        return [
            replace(one._with_lists(reader), least_rank=ranks.get(one.reason)) for one in filters
        ]

    def _with_lists(self, reader: PoolReader) -> Self:
        if self.value.is_trace:
            traced = [*map(TracedDocuments.read, self.files.values())]
            strays = sorted({name for one in traced for name in one.strays(reader.shards)})
            asked = [_stray_question(strays)] if strays else []
            files = zip(self.files.values(), traced, strict=True)
            asked += [file.emptiness() for file, one in files if one.is_empty]
            return replace(self, files={}, traced=traced, questions=asked)
        store, name, stored = reader.frames.store, self.value.field, {}
        for listed, file in self.files.items():
            key = fingerprint("list", content=file.digest, field=name, match=listed.match)
            stored[listed] = f"{reader.scratch}/list-{key}"
            if not store.exists(stored[listed]):
                store.write(stored[listed], file.values(name, listed.match).to_bytes())
        empty = [f.emptiness() for one, f in self.files.items() if f.is_empty(name, one.match)]
        return replace(self, files={}, lists_in_scratch=stored, questions=empty)

    def with_parts(self, parts: list[Any]) -> Self:
        """Return it with only some of its condition's alternatives."""
        return replace(self, value=replace(self.value, condition=parts))

    def can_judge(self, documents: Candidates) -> bool:
        return self.value.is_trace or self.value.field in documents.annotations

    def bans(self, is_shared: bool) -> list[Ban]:
        """Take listed documents out of any validation. A shared one is not cut by bounds."""
        rule = self.value
        if rule.verb != "drop" or self.bucket is not None:
            return []
        if not is_shared:
            return [Ban(RejectedTexts([self]))]
        parts: dict[bool, list[Any]] = {
            True: files_of(rule.condition),
            False: values_of(rule.condition),
        }
        return [
            Ban(RejectedTexts([self.with_parts(listed)]), is_certain)
            for is_certain, listed in parts.items()
            if listed
        ]

    def _verdicts(self, documents: Candidates) -> "list[tuple[Verdicts, Any]]":
        """Return the verdicts on each block of the field, with its rows that are documents."""
        from tokassets.sources.matching import matcher_for  # it needs Arrow

        rule = self.value
        if (key := ("verdicts", rule.test)) not in documents.memo:

            def read_list(listed: ValuesFile) -> "Listed":
                return _stored_list(documents.store, self.lists_in_scratch[listed])

            matcher = matcher_for(rule.field, rule.condition, read_list)
            blocks = documents.blocks(rule.field)
            documents.memo[key] = [(matcher.judge(block), rows) for block, rows in blocks]
        return list(documents.memo[key])

    def check(self, documents: Candidates, waiting: Flags) -> None:
        rule, start = self.value, 0
        for verdicts, rows in () if rule.is_trace else self._verdicts(documents):
            wrong = verdicts.unjudged[rows] & waiting[start : start + len(rows)]
            if wrong.any():
                place = int(wrong.argmax())
                problem, value = verdicts.objection(int(rows[place]))
                remedy = "Mend the row, or the condition."
                if value is not None:
                    setting = f"`drop: {{{rule.field}: [{value!r:.60}]}}`"
                    remedy = f"Mend the row, or leave such rows out with {setting} on the mixture."
                raise DataError(f"{documents.where(start + place)}: {problem}. {remedy}")
            start += len(rows)

    def rejects(self, documents: Candidates) -> Flags:
        """Try each distinct condition once, however many buckets have it."""
        rule = self.value
        if rule.test not in documents.memo:
            documents.memo[rule.test] = self.matching(documents)
            if documents.memo[rule.test].any():
                documents.notes.add(rule.test)
            if not rule.is_trace:
                self._note_doubts(documents)
                self._note_edges(documents, documents.memo[rule.test])
        matching: Flags = documents.memo[rule.test]
        return matching if rule.verb == "drop" else ~matching

    @property
    def _bounds(self) -> list[float]:
        """The numbers at which its verdict changes."""
        ranges = [bounds for bounds in bounds_of(self.value.condition) if not bounds.are_dates]
        given = [
            getattr(one, name)
            for one in ranges
            for name in one.given("min", "max", "above", "below")
        ]
        return [*given, *self.thresholds.values()]

    def _note_edges(self, documents: Candidates, is_match: Flags) -> None:
        numbers = documents.numbers(self.value.field) if self._bounds else np.empty(0)
        for bound, matches in product(filter(math.isfinite, self._bounds), (False, True)):
            places = np.flatnonzero((is_match == matches) & np.isfinite(numbers))
            distances = np.abs(numbers[places] - bound)
            if len(places) > BESIDE_A_BOUND:
                places = places[np.argpartition(distances, BESIDE_A_BOUND)[:BESIDE_A_BOUND]]
            pairs = zip(documents.rows[places].tolist(), numbers[places].tolist(), strict=True)
            examples = [Example(documents.entry.key, row, f"{n:.6g}", n) for row, n in pairs]
            documents.notes.add_nearest((self.value.test, bound, matches), examples)

    def edges(self, notes: Noticed) -> dict[str, list[EdgeExample]]:
        examples = [
            EdgeExample(example, bound, matches == (self.value.verb == "keep"))
            for bound, matches in product(self._bounds, (False, True))
            for example in notes.nearest.get((self.value.test, bound, matches), ())
        ]
        examples.sort(key=lambda one: (one.bound, one.example.number))
        return {self.reason: examples} if examples else {}

    def _note_doubts(self, documents: Candidates) -> None:
        start = 0
        for verdicts, rows in self._verdicts(documents):
            for name, flags in verdicts.doubts():
                if len(places := start + np.flatnonzero(flags[rows])):
                    example = "" if name.startswith(MET) else documents.where(int(places[0]))
                    documents.notes.add(f"{self.value.test}\t{name}", len(places), example)
            start += len(rows)

    def matching(self, documents: Candidates) -> Flags:
        rule = self.value
        if self.traced:
            return np.logical_or.reduce([one.holds(documents) for one in self.traced])  # type: ignore[no-any-return]
        is_match = np.ones(len(documents), np.bool_)
        if not rule.top or rule.condition != Bounds(top=rule.top):
            flags = [verdicts.matches[rows] for verdicts, rows in self._verdicts(documents)]
            is_match = np.concatenate([np.empty(0, np.bool_), *flags])
        if self.least_rank is None:
            return is_match
        if ("ranks", rule.field) not in documents.memo:
            documents.memo["ranks", rule.field] = ranked(documents, rule.field)
        return is_match & reaches(documents, documents.memo["ranks", rule.field], self.least_rank)

    @classmethod
    def findings(cls, filters: Sequence[Self], notes: Noticed, mixture: Mixture) -> Findings:
        findings = Findings()
        for one in filters:
            findings.questions += one.questions
            if one.value.test not in notes:
                findings.notes.append(f"0 documents match `{one.asked_by}`.")
        for test, one in {one.value.test: one for one in reversed(filters)}.items():
            prefix = f"{test}\t"
            names = [name.removeprefix(prefix) for name in notes.counts if name.startswith(prefix)]
            for doubt, name in open_doubts(names):
                seen = notes.counts[prefix + name], notes.examples[prefix + name]
                findings.questions.append(doubt_question(one.asked_by, doubt, *seen))
        return findings


def _stray_question(files: list[str]) -> Question:
    return Question(
        "stray_documents",
        f"The list of documents names {len(files):,} files that the mixture does not read, so "
        f"those entries drop nothing: {some(files)}",
        "Check their `source` and `file`.",
    )


@lru_cache(8)
def _stored_list(store: Store, name: str) -> "Listed":
    """Read a list from a scratch file, once for all of a worker's tasks."""
    from tokassets.sources.listed import Listed

    return Listed.from_bytes(store.read(name))

"""Multiple-choice questions from a source, or from the raw rows of a mixture's split."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tokassets.base.errors import DataError
from tokassets.models.items import ChoiceQuestion
from tokassets.models.settings import QuestionFields
from tokassets.reading.stream import Stream
from tokassets.shards.originals import ListedSources, originals_of, require_whole
from tokassets.sources.fields import MISSING, look_up
from tokassets.sources.pieces import Piece
from tokassets.sources.reader import Corpus, PieceReader

PROMPT = "Question: {}\nAnswer:"  # as lm-evaluation-harness asks ARC and others


class QuestionReader:
    """A malformed row is an error with its line, or counted where its source says to skip it."""

    def __init__(self, fields: Mapping[str, QuestionFields]) -> None:
        self._fields = fields  # by source
        self._skipped: Counter[str] = Counter()

    @property
    def warnings(self) -> list[str]:
        return [
            f"{count:,} rows of {name!r} are not questions, and were skipped."
            for name, count in self._skipped.items()
            if count
        ]

    def of_source(self, name: str, corpus: Corpus, pieces: Sequence[Piece]) -> list[ChoiceQuestion]:
        questions = []
        for piece in pieces:
            reader = PieceReader(corpus, piece)
            questions += [self._read(name, reader, record) for record in reader.kept_records()]
            self._skipped[corpus.name] += reader.dropped["malformed"]
        return _required(questions, f"{corpus.name!r}", "its path and its filters")

    def of_split(self, stream: Stream, sources: ListedSources) -> list[ChoiceQuestion]:
        """Return a split's questions, in its order. Each piece is read once."""
        documents = stream.rows(0, len(stream)).spans
        require_whole(stream, documents)
        originals, piece_of = originals_of(stream.table, sources)
        pieces, questions = piece_of[documents["shard"]], {}
        for piece in np.unique(pieces).tolist():
            original = originals[piece]
            name, reader = original.corpus.name, original.reader()
            wanted = set(documents["row"][pieces == piece].tolist())
            for row, record in original.rows(reader, wanted):
                questions[piece, row] = self._read(name, reader, record)
            self._skipped[name] += reader.dropped["malformed"]
        ordered = [questions[place] for place in zip(pieces, documents["row"], strict=True)]
        return _required(ordered, f"The split {stream.split!r}", "`fields`")

    def _read(self, name: str, reader: PieceReader, record: Any) -> ChoiceQuestion | None:
        try:
            return question_of(record, self._fields.get(name) or QuestionFields())
        except ValueError as error:
            reader.reject(reader.rows - 1, str(error))
            return None


def _required(read: list[ChoiceQuestion | None], where: str, check: str) -> list[ChoiceQuestion]:
    if not (questions := list(filter(None, read))):
        raise DataError(f"{where} has no questions. Check {check}.")
    return questions


def question_of(record: Any, fields: QuestionFields) -> ChoiceQuestion:
    """Return a row's question. Raise ValueError, with what is wrong, if it has none."""

    def value_of(name: str) -> Any:
        if (value := look_up(record, name)) is MISSING:
            raise ValueError(
                f"it has no `{name}`, only {', '.join(record)}; the evaluation's `fields` can name "
                "another"
            )
        return value

    question, answer = value_of(fields.question), value_of(fields.answer)
    first, *others = fields.choices
    choices = [*map(value_of, fields.choices)] if others else value_of(first)
    if not isinstance(question, str) or not question.strip():
        raise ValueError(f"`{fields.question}` must be text")
    if not isinstance(choices, list) or len(choices) < 2:
        raise ValueError(
            f"`{first}` must be a list of two or more texts; the evaluation's `fields` can name "
            "another, such as `choices.text`"
        )
    if not all(isinstance(choice, str) and choice for choice in choices):
        raise ValueError(f"every one of `{', '.join(fields.choices)}` must be text, and not empty")
    labels = look_up(record, f"{first.rpartition('.')[0]}.label")
    if fields.labels:
        labels = value_of(fields.labels)
    elif others and answer in fields.choices:
        labels = fields.choices
    has_labels = isinstance(labels, list) or bool(fields.labels)
    place = _labelled(answer, labels, choices) if has_labels else _unlabelled(answer, choices)
    if place is None:
        allowed = f"an index from 0 to {len(choices) - 1}, the text of a choice, or its letter"
        if has_labels:
            allowed = f"exactly one of its labels, one for each choice, which are {labels!r}"
        raise ValueError(f"`{fields.answer}` is {answer!r}; it must be {allowed}")
    return ChoiceQuestion(PROMPT.format(question), choices, place)


def _labelled(answer: Any, labels: Any, choices: list[str]) -> int | None:
    """Return the choice whose label is the answer.

    Nothing else is tried: ARC's key "2" is its second choice, even if another choice reads 2.
    """
    fits = isinstance(labels, list) and len(labels) == len(choices) and labels.count(answer) == 1
    return labels.index(answer) if fits else None


def _unlabelled(answer: Any, choices: list[str]) -> int | None:
    if isinstance(answer, str):
        if answer in choices:
            return choices.index(answer)
        if re.fullmatch("[A-Z]", answer):
            answer = ord(answer) - ord("A")
    return answer if type(answer) is int and 0 <= answer < len(choices) else None

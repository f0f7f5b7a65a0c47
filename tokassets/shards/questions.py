"""The questions that a source's shards raise, or a sample of its rows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tokassets.base.findings import NOTABLE_SHARE, Question
from tokassets.shards.examples import fields_in_its_place, first_row_with
from tokassets.sources.notes import FORGED, MARGIN, UNDESIRABLE, Counts
from tokassets.sources.pieces import Piece
from tokassets.sources.questions import forged_question, source_questions
from tokassets.sources.reader import Corpus
from tokassets.tokenizers.frozen import Frozen

_ASKED_ELSEWHERE = (FORGED, UNDESIRABLE, MARGIN)  # and so need their examples too
Tallied = Sequence[tuple[Piece, Mapping[str, int]]]  # each piece with its notes and its drops


@dataclass(frozen=True)
class Evidence:
    """What the counts alone do not tell. It takes reading some rows again."""

    notes: dict[str, int]  # further ones
    examples: dict[str, str]  # by note or reason, a file and a line


def _asked(corpus: Corpus, counts: Counts) -> list[tuple[str, Question]]:
    return source_questions(corpus.name, corpus.source, corpus.content_fields, counts)


def has_lost_rows(counts: Counts) -> bool:
    lost = counts.dropped.get("null", 0) + counts.dropped.get("empty", 0)
    return lost > NOTABLE_SHARE * (counts.rows - counts.dropped.get("filtered", 0))


def notes_to_show(corpus: Corpus, counts: Counts) -> list[str]:
    """Return the notes of which an open question needs an example."""
    asked = [note for note, question in _asked(corpus, counts) if question.is_open(corpus.source)]
    return asked + [note for note in counts.notes if note.partition(":")[0] in _ASKED_ELSEWHERE]


def gather_evidence(
    corpus: Corpus, frozen: Frozen, engine: str, counts: Counts, pieces: Tallied
) -> Evidence:
    notes = Counter[str]()
    if has_lost_rows(counts):
        losing = [piece for piece, tally in pieces if tally.get("null") or tally.get("empty")]
        notes = fields_in_its_place(corpus, [*dict.fromkeys([*losing[:1], pieces[0][0]])])
    examples = {}
    for note in notes_to_show(corpus, replace(counts, notes={**counts.notes, **notes})):
        if piece := next((piece for piece, tally in pieces if tally.get(note)), None):
            encoder = corpus.kind.encoder(frozen, engine)
            examples[note] = first_row_with(note, corpus, piece, encoder)
    return Evidence(dict(notes), examples)


def questions_of(corpus: Corpus, counts: Counts, examples: Mapping[str, str]) -> list[Question]:
    questions = [
        replace(question, example=examples.get(note, ""))
        for note, question in _asked(corpus, counts)
    ]
    if forged := counts.notes.get(FORGED):
        questions.append(forged_question(corpus.name, forged, examples.get(FORGED, "")))
    return questions

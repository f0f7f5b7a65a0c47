"""What a build notices in its input: notes, which change nothing, and questions, which stop it.

A question is asked where the data has two readings. A setting of the entry answers it, or its name
in the entry's `accept`. Neither is needed to find it, so findings can be stored with an object.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from tokassets.base.errors import DataError
from tokassets.base.printable import Lines, spelled
from tokassets.base.settings import Settings, as_list, no_such

NOTABLE_SHARE = 0.01  # of a source or a bucket, above which a loss is asked about

# What `accept` takes, and what each allows. A `*` stands for the name of a field or a source.
ACCEPTABLE = {
    "converted_tokenizer": "A SentencePiece model that gives other ids once it is converted",
    "unlisted_tokens": "Tokens that only the files beside a tokenizer list, which stay text",
    "missing_tokens": "Control tokens that the chat template spells and the vocabulary lacks",
    "unread_files": "Files that look like a part of the corpus, and are not read",
    "missing_files": "A gap in a series of files such as `-00003-of-00008`",
    "copied_files": "Files that look like copies of each other, and are all read",
    "test_files": "Files that are named as test data, and are trained on",
    "test_rows": "Rows that a field such as `split` names as test data, and are trained on",
    "dumped_cells": "Cells with a tool's `NULL`, `NA`, `\\N` or `\\n`, which stay text",
    "missing_field": "Over 1% of rows that give no document, since they lack a field",
    "null_field": "Over 1% of rows that give no document, since a field is null or empty",
    "*_lacks_*": "A source, or a whole file of one, without a field that a condition names",
    "empty_list": "A list file with no values",
    "near_misses": "Values that a condition misses only by letter case, spelling or separators",
    "pages_below": "Pages below a listed one, which then do not match",
    "stray_documents": "Listed documents of files that the mixture does not read",
    "omitted_*": "A part of chats that the template does not print, such as `omitted_reasoning`",
    "unused_*": "A field of the rows that is not used, such as `unused_system`",
    "unread_variable": "A variable that the chat template never reads",
    "no_stop_token": "A chat template that ends a reply with no stop token",
    "flag_*": "An unknown flag on replies, or beside a chat, which then changes nothing",
    "turn_weights": "Replies with a weight other than 0 or 1, which are trained in full",
    "flagged_prompts": "Turns that are flagged for training, and are not replies",
    "flagged_replies": "Replies that are flagged as not to be trained, and are trained",
    "undesirable_replies": "Rows that mark their reply as one to avoid, and are trained",
    "no_prompt": "Over 1% of pairs whose sides share no prompt",
    "foreign_markers": "Texts that end with another tokenizer's marker, which is trained as text",
    "doubled_marker": "Rendered chats as plain text, which get an end marker after their own",
    "unlike_tokenizer": "Ids that the source's tokenizer would not give for their text",
    "trailing_padding": "Rows of ids that begin or end with a run of one token",
    "untrained_end": "A mask of ids that leaves out the end marker of most replies",
    "joined_examples": "Packed rows of ids, each of which becomes one document",
    "unanswered": "Chats of which most end with a prompt, and no reply to it",
    "lossy_decoding": "Text that is lost between the tokenizer of imported ids and another",
    "inexact_copies": "Imported ids whose raw copies `dedup`, `holdout` and `exclude` can miss",
    "engine_mismatch": "Shards from a fast engine that was once caught giving other ids",
    "short_items": "A benchmark of which over a quarter is too short to be found inside a text",
    "unread_items": "A benchmark of which over 1% of rows give no item",
    "missed_target": "A bucket that falls short of its target, since no document is cut",
    "absent_values": "Weights of `by` for values that no document has",
    "replanning": "An `after` that follows the newest of several builds, while no other has a pin",
    "kept_in_validation": "Documents of a shared validation that match values in `drop`",
    "lost_validation": "Over a tenth of a validation that leaves it, since its rows are gone",
    "unparted_remainders": "Remainders of documents that no marker parts from the text before",
    "other_data": "Samples of a Megatron run that are of data from outside this store",
    "trained_padding": "Padding in a format that has no mask",
    "replaced_card": "A push over a README that tokassets did not write",
    "missing_runs": "Candidates of a sweep that have no result, which the fit leaves out",
    "failed_runs": "Runs of a sweep with no finite result, which the fit leaves out",
    "diverged_runs": "Runs of a sweep that are far worse than the rest, which the fit leaves out",
    "weak_evidence": "Weights from a sweep whose results are no better than noise",
    "other_tokenizer": "Training data whose tokenizer cuts text otherwise than the model's",
}


def _known(names: list[str]) -> list[str]:
    for name in names:
        if not any(fnmatchcase(name, pattern) for pattern in ACCEPTABLE):
            problem = no_such("finding", name, ACCEPTABLE).partition("; the recipe has")[0]
            raise ValueError(f"{problem.rstrip('?')}; a refusal prints the line to add")
    return names


def as_name(text: str) -> str:
    """Return a field's name as it stands in the name of a finding."""
    return re.sub(r"\W+", "_", text.lower()).strip("_")[:60]


class Entry(Settings):
    """The settings of one named entry of a recipe."""

    accept: Annotated[
        list[str],
        BeforeValidator(as_list),
        AfterValidator(_known),
        WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}}),
    ] = Field(
        [],
        exclude=True,  # from every dump, and so from every fingerprint and manifest
        description="The build goes on despite these [findings](questions.md). It decides no byte.",
    )


@dataclass(frozen=True)
class Question:
    """Something that only the user can settle."""

    name: str  # which `accept` takes, if it is in `ACCEPTABLE`
    problem: str  # what was found, with its count; a sentence with no period
    remedy: str = ""  # sentences, with the lines that change the result
    example: str = ""  # its file and line
    answered_by: str = ""  # a setting of the entry that closes it, whatever its value
    is_the_tokenizers: bool = False  # that entry is the stage's tokenizer, and not its own

    @property
    def is_acceptable(self) -> bool:
        return any(fnmatchcase(self.name, pattern) for pattern in ACCEPTABLE)

    def is_open(self, entry: Entry) -> bool:
        return self.answered_by not in entry.model_fields_set and self.name not in entry.accept


@dataclass
class Findings:
    notes: list[str] = field(default_factory=list)  # sentences, each with its count
    questions: list[Question] = field(default_factory=list)

    def __add__(self, other: "Findings") -> "Findings":
        """Return those of both, each once."""
        return Findings(
            [*dict.fromkeys(self.notes + other.notes)],
            [*dict.fromkeys(self.questions + other.questions)],
        )

    def extend(self, other: "Findings") -> None:
        self.notes += other.notes
        self.questions += other.questions


def redacted(findings: Findings, redact: Callable[[str], str]) -> Findings:
    """Return the findings with `redact` applied to all their text."""
    questions = [
        replace(q, problem=redact(q.problem), remedy=redact(q.remedy), example=redact(q.example))
        for q in findings.questions
    ]
    return Findings([*map(redact, findings.notes)], questions)


@dataclass(frozen=True)
class OpenQuestion:
    """A question, with the entry of the recipe that must answer it."""

    question: Question
    entry: str  # such as "source 'web'"
    accepted: tuple[str, ...] = ()  # what its `accept` has already

    def accept_line(self, *names: str) -> str:
        return f"`accept: [{', '.join(dict.fromkeys([*self.accepted, *names]))}]`"

    def __str__(self) -> str:
        question = self.question
        example = f", as in {question.example}" if question.example else ""
        sentences = [f"In {self.entry}: {question.problem}{example}.", question.remedy]
        if question.is_acceptable:
            line = self.accept_line(question.name)
            sentences.append(f"To go on as it is, give {self.entry} {line}.")
        return " ".join(filter(None, sentences))


def listed_questions(questions: Sequence[OpenQuestion]) -> list[str]:
    """Return a line for each, and one for each entry that could accept several."""
    distinct = [*dict.fromkeys(questions)]
    lines = [f"{number}. {one}" for number, one in enumerate(distinct, 1)]
    for entry in dict.fromkeys(one.entry for one in distinct):
        acceptable = [one for one in distinct if one.entry == entry and one.question.is_acceptable]
        if len(names := dict.fromkeys(one.question.name for one in acceptable)) > 1:
            lines.append(f"To go on with all of {entry}: {acceptable[0].accept_line(*names)}.")
    return [*map(spelled, lines)]


class QuestionError(DataError):
    """The build stops until the recipe answers some questions."""

    def __init__(self, questions: Sequence[OpenQuestion]) -> None:
        self.questions = [*dict.fromkeys(questions)]
        count = len(self.questions)
        heading = "The recipe must answer " + (f"{count} questions" if count > 1 else "a question")
        lines = [f"{heading}. Finished work is kept.", *listed_questions(self.questions)]
        super().__init__(Lines("\n".join(lines)))

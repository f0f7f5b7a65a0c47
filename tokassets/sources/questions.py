"""The questions that the counts of a source raise."""

from collections.abc import Iterator
from dataclasses import dataclass

from tokassets.base.findings import NOTABLE_SHARE, Question, as_name
from tokassets.sources.conditions import doubt_question, open_doubts, values_of
from tokassets.sources.notes import (
    ALL_LACK,
    AT_OTHER_SEAM,
    AT_SEAM,
    BEGUN,
    ENDED,
    FORGED,
    INSIDE_IDS,
    LACKS,
    LEAST_FULL_ROWS,
    NONE_LACK,
    PAIRS_JUDGED,
    PAIRS_STRANGE,
    TEXT_ELSEWHERE,
    UNUSED_MASK,
    Counts,
    doubt_prefix,
)
from tokassets.sources.settings import Source

# The least count and share of strange pairs of ids. A tokenizer's markers speak for it.
_STRANGE, _STRANGE_IF_BARE, _FEW_PAIRS = (4, 0.1), (10, 0.03), 100
_LEAST_NULL_ROWS = 10
_LEAST_SEAMS, _SEAM_SHARE = 5, 0.8


@dataclass(frozen=True)
class _Asking:
    name: str  # these three may hold `{count}`, `{detail}`, and `{slug}` for it as a name
    problem: str
    remedy: str
    answered_by: str = ""
    above: float = 0  # it is asked only above this share of the documents


_AS_BLOCKS = (
    "If they are packed blocks, give the source `begin_document: null` and `end_document: null`, "
    "which keeps them as they are. If each is a document, give it `end_document: eos`."
)
_LOSSY = "Decoding the ids for another tokenizer loses text: "
_ASKED = {
    "stray_quotes": _Asking(
        "stray_quotes",
        "In {count} rows, quotes do not pair or a quoted cell holds what look like whole rows",
        "If quotes are ordinary characters in this file, give the source `quoting: false`. If they "
        "do enclose cells, give it `quoting: true`.",
        answered_by="quoting",
    ),
    "turn_weights": _Asking(
        "turn_weights",
        "{count} replies have a weight other than 0 or 1, and would be trained in full, since a "
        "mask holds no weights",
        "Make each weight 0 or 1.",
    ),
    "flagged_prompts": _Asking(
        "flagged_prompts",
        "{count} turns that are not replies are flagged for training, and would not be trained",
        "To train every turn, give the source `train_on: all`.",
        answered_by="train_on",
    ),
    "flags_overruled": _Asking(
        "flagged_replies",
        "{count} replies are flagged as not to be trained, and `train_on: all` would train them",
        "To obey the flags, remove `train_on`.",
    ),
    "flagged_sides": _Asking(
        "flagged_replies",
        "In {count} pairs a reply is flagged as not to be trained, and would be trained",
        "Remove those pairs.",
    ),
    "flag": _Asking(
        "flag_{slug}",
        "{count} replies have the flag `{detail}`, whose meaning is not known, so they would be "
        "trained whatever it says",
        "If it says whether to train a reply, write that as `train: true` or `train: false`.",
    ),
    "turn_mask": _Asking(
        "flag_{slug}",
        "{count} rows have `{detail}`, which looks like a flag for each turn, and is not used",
        "If it says which replies to train, put `train: false` on each of the others.",
    ),
    "unused": _Asking(
        "unused_{slug}",
        "{count} rows have a `{detail}` that is not used",
        "If it belongs in the document, put it among the turns, in the prompt, or in a template.",
    ),
    "unread_variable": _Asking(
        "unread_variable",
        "The chat template never reads `{detail}`, which {count} chats set",
        "Check its spelling, or give the tokenizer a `chat_template` that reads it.",
    ),
    "no_stop_token": _Asking(
        "no_stop_token",
        "The chat template ends a reply with no stop token, so {count} chats would not teach a "
        "model to stop",
        "Give the tokenizer a `chat_template` with `{{% generation %}}` tags that hold one.",
    ),
    "no_prompt": _Asking(
        "no_prompt",
        "{count} pairs have no prompt that both sides share, so all of each side is its reply",
        "If the prompt is in a field of its own, name it as `prompt` in `pair`.",
        above=NOTABLE_SHARE,
    ),
    "unused_prompt": _Asking(
        "unused_prompt",
        "In {count} pairs the sides are whole chats, and no turn of theirs is the text in "
        "`prompt`, which is not used",
        "If it belongs in the chats, put it among their turns.",
    ),
    "unused_context": _Asking(
        "unused_context",
        "{count} pairs have a `context` that is not used",
        "To put it after the instruction, as for Alpaca's rows, rename it `input`.",
    ),
    "unused_in_pair": _Asking(
        "unused_{slug}",
        "{count} pairs of plain text have a `{detail}` that is not used",
        "To put them through the chat template with it, add `as_turns: true` to `pair`.",
    ),
    "other_end_marker": _Asking(
        "end_marker",
        "{count} documents end with the control token {detail}, which is not the tokenizer's EOS",
        "If it is their end marker, give the source `end_document: {first_word}`. If it is a part "
        "of them, give it `end_document: eos`.",
        answered_by="end_document",
        above=NOTABLE_SHARE,
    ),
    "markers_inside": _Asking(
        "end_marker",
        "{count} rows hold a marker and do not end with one, so they would get one in mid-text",
        _AS_BLOCKS,
        answered_by="end_document",
        above=NOTABLE_SHARE,
    ),
    "trailing_padding": _Asking(
        "trailing_padding",
        "{count} rows begin or end with a run of one token, which would be kept",
        "If it is padding, give the rows a field named `attention_mask` that is 0 there.",
        above=NOTABLE_SHARE,
    ),
    "untrained_end": _Asking(
        "untrained_end",
        "In {count} rows the mask ends just before the end marker, so a model would not learn to "
        "stop",
        "If the marker was taken for padding, train the first one. If the mask is shifted, as "
        "Megatron's `loss_mask` is, move its values one place later.",
        above=0.5,
    ),
    "inverted_mask": _Asking(
        "untrained_end",
        "In {count} rows the mask trains the start and not the end",
        "If true marks the ids to leave out, as in torchtune, invert it.",
        above=0.5,
    ),
    "finer_mask": _Asking(
        "unused_{slug}",
        "In {count} rows `{detail}` leaves out a part of the reply, which would be trained",
        "Give it a 0 or a 1 for each id, and give the source `labels: {detail}`.",
    ),
    "joined_examples": _Asking(
        "joined_examples",
        "By `{detail}`, {count} rows hold several examples, which would be one document and see "
        "each other",
        "Import the rows from before they were packed, and pack them here.",
    ),
    "unanswered": _Asking(
        "unanswered",
        "{count} chats end with a prompt, and no reply to it",
        "If that reply is in another field, name both, as in `chat: [messages, response]`.",
        above=0.5,
    ),
    "dumped_cells": _Asking(
        "dumped_cells",
        "{count} rows have `NULL`, `NA`, `\\N`, `\\n` or `b'…'`, as tools write a null, a line "
        "break or bytes, and would keep that as text",
        "Save the table as CSV with empty cells for nulls, as Postgres does `WITH (FORMAT csv, "
        "HEADER)`.",
        above=NOTABLE_SHARE,
    ),
    UNUSED_MASK: _Asking(
        "mask",
        "{count} rows have `{detail}`, which may say which ids are trained, and is not used",
        "To train only on those, give the source `labels: {detail}`. To train on every id, give it "
        "`labels: false`.",
        answered_by="labels",
    ),
    AT_SEAM: _Asking(
        "mask",
        "In {count} rows `{detail}` looks like the length of a prompt or a reply, and is not used",
        "To train only on the replies, give the source `labels: {detail}`. To train on every id, "
        "give it `labels: false`.",
        answered_by="labels",
    ),
    AT_OTHER_SEAM: _Asking(
        "mask",
        "In {count} rows `{detail}` looks like a length, whose name does not say of what",
        "To train only on the replies, rename it `prompt_length` or `completion_length`, and give "
        "the source that as `labels`. To train on every id, give it `labels: false`.",
        answered_by="labels",
    ),
    "unreadable_mask": _Asking(
        "mask",
        "{count} rows have `{detail}`, which may say which ids are trained, and is not used",
        "To train only on those, write it as a 0 or a 1 for each id, and give the source that "
        "as `labels`. To train on every id, give it `labels: false`.",
        answered_by="labels",
    ),
    "blamed": _Asking(
        "flag_{slug}",
        "{count} replies are marked by their `{detail}` as none to imitate, and would be trained",
        "To leave one untrained, give it `train: false`.",
    ),
    "unused_mask_file": _Asking(
        "mask",
        "{count} documents have a mask in a file beside them, which is not used",
        "To train only on what it marks, give the source `labels: true`. To train on every id, "
        "give it `labels: false`.",
        answered_by="labels",
    ),
    "inexact_text": _Asking(
        "lossy_decoding",
        _LOSSY + "the source's tokenizer does not give back case, spaces or Unicode forms, in up "
        "to {count} documents",
        "Use the raw text, if you have it.",
    ),
    "broken_characters": _Asking(
        "lossy_decoding",
        _LOSSY + "in {count} documents they spell a part of a character, which becomes U+FFFD",
        "Use the raw text, if you have it.",
        above=NOTABLE_SHARE,
    ),
    "unknown_tokens": _Asking(
        "lossy_decoding",
        _LOSSY + "{count} ids are the unknown token, whose text is gone",
        "Use the raw text, if you have it.",
        above=NOTABLE_SHARE,
    ),
    "controls_as_text": _Asking(
        "lossy_decoding",
        _LOSSY + "{count} control tokens of the source's tokenizer are plain text to the other",
        "List them in the other's `add_tokens`.",
    ),
    "omitted": _Asking(
        "omitted_{slug}",
        "The chat template leaves out {part} ({count} counted), as `apply_chat_template` does",
        "To train on them, give the tokenizer a `chat_template` that prints them.",
    ),
}
_PARTS = {
    "calls": "tool calls",
    "results": "tools' results",
    "tools": "lists of tools",
    "reasoning": "the reasoning of last replies",
    "documents": "lists of documents",
}


def source_questions(
    name: str, source: Source, fields: list[str], counts: Counts
) -> list[tuple[str, Question]]:
    """Return the questions of a source, each after the note or the drop that an example shows.

    `fields` are those that its documents are made from.
    """
    return [
        *_of_lost_rows(source, fields, counts),
        *_of_conditions(name, source, counts),
        *_of_notes(counts),
        *_of_ids(source, counts),
        *_of_pairs(source, counts),
    ]


def _of_notes(counts: Counts) -> Iterator[tuple[str, Question]]:
    for note, count in sorted(counts.notes.items()):
        kind, _, detail = note.partition(":")
        asking = _ASKED.get(kind)
        if asking is None or count <= asking.above * counts.documents:
            continue
        if kind == "flag" and f"not_a_flag:{detail}" in counts.notes:
            continue
        if kind in (AT_SEAM, AT_OTHER_SEAM) and _is_chance(count, detail, counts):
            continue
        words = {
            "count": f"{count:,}",
            "detail": detail,
            "slug": as_name(detail),
            "first_word": detail.partition(" ")[0],
            "part": _PARTS.get(detail, f"the text of {detail} turns"),
        }
        texts = (text.format(**words) for text in (asking.name, asking.problem, asking.remedy))
        name, problem, remedy = texts
        yield note, Question(name, problem, remedy, answered_by=asking.answered_by)


def _is_chance(count: int, field: str, counts: Counts) -> bool:
    """Say whether a number falls where a text ends in too few rows to be a length."""
    tried = counts.notes[f"{INSIDE_IDS}:{field}"]
    return count < max(_SEAM_SHARE * tried, min(_LEAST_SEAMS, counts.documents))


def _of_lost_rows(
    source: Source, fields: list[str], counts: Counts
) -> Iterator[tuple[str, Question]]:
    judged = counts.rows - counts.dropped.get("filtered", 0)
    of_all, named = f"of {judged:,} rows", " or ".join(f"`{name}`" for name in fields)
    if (lacking := counts.dropped.get("missing_field", 0)) > NOTABLE_SHARE * judged:
        problem = f"{lacking:,} {of_all} lack {named}, and would be left out"
        remedy = "If they are of another kind, give them a source of their own, or a `template`."
        yield "missing_field", Question("missing_field", problem, remedy)
    nulls, empty = (counts.dropped.get(reason, 0) for reason in ("null", "empty"))
    reason, lost = "null" if nulls else "empty", nulls + empty
    if lost <= NOTABLE_SHARE * judged:
        return
    if elsewhere := next(iter(counts.detailed(f"{TEXT_ELSEWHERE}:")), None):
        problem = f"{lost:,} {of_all} have nothing in {named}, and some have text in `{elsewhere}`"
        remedy = "To read both, give the source a `template`, or give those rows a source."
    elif source.has_templates and nulls > NOTABLE_SHARE * judged:
        problem = f"A template prints a null in {nulls:,} {of_all}, which would be left out"
        remedy = "To print nothing there, write `{{ FIELD or '' }}`."
    elif lost >= max(_LEAST_NULL_ROWS, judged / 2):
        problem = f"{lost:,} {of_all} give a null or nothing, and would be left out"
        remedy = "Check the fields that the source names."
    else:
        return
    yield reason, Question("null_field", problem, remedy)


def _of_conditions(name: str, source: Source, counts: Counts) -> Iterator[tuple[str, Question]]:
    for field in source.drop:
        if counts.notes.get(note := f"{LACKS}:{field}", 0) >= counts.rows:
            problem = f"None of its {counts.rows:,} rows has `{field}`, so `drop` drops nothing"
            yield note, Question(f"{name}_lacks_{as_name(field)}", problem, "Check its spelling.")
    for verb, conditions in (("keep", source.keep), ("drop", source.drop)):
        for field, condition in conditions.items():
            bare = counts.notes.get(note := f"{ALL_LACK}:{field}")
            is_usual = counts.notes.get(f"{NONE_LACK}:{field}", 0) >= LEAST_FULL_ROWS
            if bare and is_usual and None not in values_of(condition):
                problem = f"{bare:,} rows, all those of some files, lack `{field}`"
                remedy = f"If another field holds it there, give that a condition in `{verb}` too."
                yield note, Question(f"{name}_lacks_{as_name(field)}", problem, remedy)
            doubts = counts.detailed(prefix := doubt_prefix(verb, field))
            for doubt, rest in open_doubts(doubts):
                yield prefix + rest, doubt_question(f"{verb}.{field}", doubt, doubts[rest], "")


def _of_ids(source: Source, counts: Counts) -> Iterator[tuple[str, Question]]:
    notes = counts.notes
    judged, strange = notes.get(PAIRS_JUDGED, 0), notes.get(PAIRS_STRANGE, 0)
    is_bare = not (source.labels or BEGUN in notes or ENDED in notes)
    least, share = _STRANGE_IF_BARE if is_bare and judged > _FEW_PAIRS else _STRANGE
    if strange >= max(least, share * judged):
        problem = (
            f"Its `tokenizer` would not put {strange:,} of {judged:,} sampled pairs of its ids "
            "side by side, so another one may have made them"
        )
        remedy = "Set `tokenizer` to the one that made the files."
        yield PAIRS_STRANGE, Question("unlike_tokenizer", problem, remedy)
    ended = notes.get(ENDED, 0)
    is_explained = "markers_inside" in notes or counts.detailed("other_end_marker:")
    unended = counts.documents - ended
    if ended and unended > NOTABLE_SHARE * counts.documents and not is_explained:
        problem = f"{unended:,} documents lack the end marker that {ended:,} have"
        yield "unended", Question("end_marker", problem, _AS_BLOCKS, answered_by="end_document")


def _of_pairs(source: Source, counts: Counts) -> Iterator[tuple[str, Question]]:
    inside = counts.notes.get("prompt_in_sides", 0)
    if source.pair and source.pair.prompt_in_sides is None and 0 < 2 * inside < counts.documents:
        problem = f"In {inside:,} of {counts.documents:,} pairs both sides begin with the prompt"
        remedy = (
            "If those replies echo it, add `prompt_in_sides: false` to `pair`. If those sides are "
            "whole texts, add `prompt_in_sides: true`."
        )
        yield "prompt_in_sides", Question("prompt_in_sides", problem, remedy)


def forged_question(source: str, count: int, example: str) -> Question:
    """Return the tokenizer's question of chats that spell control tokens."""
    return Question(
        FORGED,
        f"The chats of source {source!r} spell {count:,} control tokens, each of which could "
        "forge a turn",
        "To read them as control tokens, give the tokenizer `special_tokens_in_text: parse`. To "
        "leave those chats out, give it `special_tokens_in_text: text`, and the source "
        "`on_bad_row: skip`.",
        example,
        answered_by="special_tokens_in_text",
        is_the_tokenizers=True,
    )

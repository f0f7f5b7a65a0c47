"""Signs that a field which the recipe does not name belongs in a document, or speaks of it."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

from tokassets.sources.cells import truth_of
from tokassets.sources.notes import SPELLED_END, SPELLED_TURNS, UNDESIRABLE
from tokassets.sources.pieces import Row


def _words(pattern: str) -> str:
    """Return the pattern of a field's name that has such a word."""
    return rf"(?<![a-z])({pattern})(?![a-z])"


_TRAINING = "train(able|ing)?|sft|loss|learn|supervised?"
_PRAISE = "desirable|approved|accepted|good|correct|valid|passed|success|reward"
_OPINION = "label|kto_tag|rating|feedback|vote|verdict|preference|thumbs?(_up)?$"
_REMOVAL = "skip(ped)?|ignored?|excluded?|discard(ed)?|drop|deleted|masked|undesirable|bad|rejected"
_A_COUNT = re.compile("(?i)" + _words("counts?|n|num|id|idx|index|steps?|tokens|len|length"))
_FOR_USE = re.compile(rf"(?i){_words(f'{_TRAINING}|weight')}|^(use|keep|include)d?$")
_FOR_REPLY = re.compile("(?i)" + _words(f"{_PRAISE}|{_OPINION}"))
_STATE = re.compile("(?i)" + _words("status|state|review|decision|outcome"))
_NOT_FOR = re.compile(
    rf"(?i)^((is|should|to)_)?({_REMOVAL}|thumbs?_down)$"
    rf"|{_words(f'{_REMOVAL}|not?|dont')}.*{_words(f'{_TRAINING}|use')}"
)
_BLAME = re.compile(
    r"(?i)-1(\.0)?|👎|undesir\w*|bad|reject\w*|(thumbs?)?[ _-]?down(vote)?|dislike\w*|incorrect"
    r"|wrong|unhelpful|fail(ed|ure)?|error|timeout|cancell?ed|denied|declined|deleted"
)
_PART = re.compile(
    r"(?i)(sys(tem)?|developer)[ _-]?(message|msg|text|prompt|instructions?|content)"
    r"|instructions|preamble|input|context|passage"
    r"|(\w+_)?(reasoning|thinking|thoughts?|cot|chain_of_thought|rationale)(_content|_trace)?"
)
_REPLY = re.compile(
    "(?i)" + _words("response|completion|output|answer|reply|assistant|target|generation") + "$"
)
VERDICTS = ("label", "kto_tag", "desirable", "trainable", "train")  # the usual ones, as in KTO
_A_MARKER = re.compile(r"(</s>|<[|｜][^<>\s]+[|｜]>|<(eos|end\w+)>)$")
_COMPARED = 40  # characters of a field that are looked for in the document


@lru_cache(4096)
def is_watched(name: str) -> bool:
    """Say whether a field of that name is read beside a document that has a mask."""
    judges = any(words.search(name) for words in (_FOR_USE, _FOR_REPLY, _NOT_FOR, _STATE))
    return bool(judges or name == "mask" or _REPLY.search(name) or _PART.fullmatch(name))


def is_blame(value: Any) -> bool:
    return isinstance(value, str | int | float) and bool(_BLAME.fullmatch(str(value)[:20].strip()))


def is_against(name: str, value: Any, is_of_one_reply: bool = True) -> bool:
    """Say whether a field says not to train. A pair's ratings may be of either side."""
    if _NOT_FOR.search(name):
        return truth_of(value) is True
    if _STATE.search(name):  # of which a 0 is often the good one
        return is_blame(value)
    if name == "mask":  # NeMo names the role that is not trained
        return isinstance(value, str) and value.lower() == "assistant"
    is_for = _FOR_USE.search(name) or (is_of_one_reply and _FOR_REPLY.search(name))
    return bool(is_for and not _A_COUNT.search(name)) and (
        truth_of(value) is False or is_blame(value)
    )


def note_verdicts(row: Row, notes: Counter[str], is_of_one_reply: bool = True) -> None:
    """Note the fields that mark a row as one not to train on."""
    for name, value in row.items():
        if is_against(name, value, is_of_one_reply):
            spelled = str(value).lower() if str(value).lower() in ("true", "false") else value
            notes[f"{UNDESIRABLE}:{name}={spelled}"] += 1


def note_unused_texts(
    row: Row, texts: Callable[[], Iterable[str]], notes: Counter[str], lacks_reply: bool = False
) -> None:
    """Note the fields that are named as a part of a document, and that none of its `texts` has."""
    for name, value in row.items():
        if not (_PART.fullmatch(name) or (lacks_reply and _REPLY.search(name))):
            continue
        start = value.strip()[:_COMPARED] if isinstance(value, str) else ""
        is_text = " " in start or not start.isascii() or name == "input" or lacks_reply
        if start and is_text and not any(start in text for text in texts()):
            notes[f"unused:{name}"] += 1


def note_spelled_ends(texts: Sequence[str], notes: Counter[str]) -> None:
    """Note what most texts end with, if it is spelled as the end markers of tokenizers are."""
    ends = (_A_MARKER.search(text[-_COMPARED:].rstrip()) for text in texts)
    for marker, count in Counter(end[0] for end in ends if end).items():
        if 2 * count > len(texts):
            notes[f"{SPELLED_END}:{marker}"] += count
            if 2 * sum(text.count(marker) > 1 for text in texts) > len(texts):
                notes[f"{SPELLED_TURNS}:{marker}"] += count

"""A benchmark's rows as parts of text, so that a question can be told from its answers."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tokassets.sources.reader import Corpus
from tokassets.sources.settings import ChatFields
from tokassets.tokenizers.chat.messages import Chat, TextPair

_CUT = "\x1f"
_OPTIONS = re.compile(r"(?<=\s)\(?[Aa][.):]\s(?=.{1,1000}?\s\(?[Bb][.):]\s)", re.DOTALL)
_AFTER_PASSAGE = re.compile(  # with no statement of Jinja before it
    r"(?i)(?P<before>(?=[^%]*?\{\{ *(context|passage|article|paragraph|story|support)\b[^%]*?"
    r"\{\{ *(question|query))[^%]*?)(?P<question>\{\{ *(question|query)\w* *\}\})"
)
_ANSWER = re.compile(r"^(?=(?:Answer|Solution|Choices|Options)\s?:)", re.MULTILINE | re.IGNORECASE)


def _question_first(template: str) -> str:
    """Return a template with its question ahead of a passage, which would be taken for it."""
    match = _AFTER_PASSAGE.match(template)
    return match["question"] + match["before"] + template[match.end() :] if match else template


def _values_only(template: str) -> str:
    """Return a template that prints the same values, with a cut before each, and none of its own
    words.
    """
    import jinja2

    return "".join(
        "" if kind == "data" else _CUT * (kind == "variable_begin") + text
        for _, kind, text in jinja2.Environment().lex(_question_first(template))
    )


def in_parts(corpus: Corpus) -> Corpus:
    """Return the same rows, read so that `parts_of` can cut them."""
    corpus.kind.templates()  # refuses a broken one in the words that the recipe has
    source, texts = corpus.source, corpus.kind.template_texts()
    changes: dict[str, Any] = {name: _values_only(text) or _CUT for name, text in texts.items()}
    if isinstance(source.chat, ChatFields):
        changes = {"chat": source.chat.model_copy(update=changes)}
    elif "text" in changes:
        changes = {"template": changes["text"]}
    return replace(corpus, source=source.model_copy(update=changes))


def _texts(document: Any) -> Iterator[str]:
    if isinstance(document, str):
        yield document
    elif isinstance(document, Chat):
        yield from _texts(document.messages)
    elif isinstance(document, TextPair):  # each side begins with the prompt, which counts once
        prompt = document.prompt or ""
        yield from (prompt, *(side.removeprefix(prompt) for side in document[1:3]))
    elif isinstance(document, dict):
        if document.get("role") not in ("system", "developer"):
            yield from _texts(document.get("content"))
    elif isinstance(document, list | tuple):
        for part in document:
            yield from _texts(part)


def parts_of(document: Any) -> list[str]:
    """Return each turn but the system's, and each printed value, cut where options or answers
    start.
    """
    return [
        part
        for text in _texts(document)
        for part in _ANSWER.sub(_CUT, _OPTIONS.sub(_CUT, text, count=1)).split(_CUT)
        if part
    ]

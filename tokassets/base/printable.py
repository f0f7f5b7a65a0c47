"""Text fit to show: no file name or corpus can start a line, move a cursor or reorder a message."""

import re
from collections.abc import Callable

# Control characters, line separators, surrogates, and those that set the direction of text.
_ACTIVE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def spelled(text: str, keep: str = "") -> str:
    """Return `text` with those characters as escapes, but for the ones in `keep`."""
    return _ACTIVE.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


def harmless(text: str) -> str:
    """Escape the control characters of a text, apart from its newlines and tabs."""
    return spelled(text, keep="\n\t")


class Lines(str):
    """An error's message that has several lines on purpose. Its maker spells the names in it."""


def message_of(error: Exception, redact: Callable[[str], str] = str) -> str:
    """Return an error's message on one line, unless it is `Lines`.

    Other newlines came with names.
    """
    has_lines = any(isinstance(argument, Lines) for argument in error.args)
    return (harmless if has_lines else spelled)(redact(str(error)))


def some(names: list[str], most: int = 8) -> str:
    """Return the first few names, and how many more there are."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def in_figures(number: float, figures: int = 4) -> str:
    """Return a number with so many figures, or with more where it would seem round and is not."""
    if 10**figures <= abs(number) < 1e15:
        return f"{number:,.0f}"
    for count in range(figures, 16):
        if float(text := f"{number:.{count}g}") != float(f"{number:.2g}"):
            break
    return text

"""Text from users and corpora in Markdown, where it must stay text."""

import re
from collections.abc import Iterable, Sequence


def as_markdown(text: object) -> str:
    """Return `text` on one line, with nothing in it that Markdown or HTML would act on."""
    line = " ".join("".join(c if c.isprintable() else " " for c in str(text)).split())
    return re.sub(r"([\\`*_\[\]<>|&!#~$:@])", r"\\\1", line).replace("www.", r"www\.")


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[*map(as_markdown, header)], ["---"] * len(header)]
    lines += ([*map(as_markdown, row)] for row in rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)

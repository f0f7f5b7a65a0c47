"""Looks at files and proposes the settings of their sources."""

import os
import re
from collections import Counter
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from tokassets.core.errors import DataError, TokassetsError, without_credentials
from tokassets.core.pool import InlinePool
from tokassets.core.settings import locate
from tokassets.sources.formats import format_of
from tokassets.sources.inventory import pin_source
from tokassets.sources.pieces import BadRow, Origin, Piece
from tokassets.sources.reader import Corpus, PieceReader
from tokassets.sources.settings import Source

_ROWS = 200
_TEXT_FIELDS = ("text", "content", "body", "document", "article", "code", "raw_content")
_EXCHANGES = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("input", "output"),
)


def propose_sources(paths: list[str], folder: Path) -> dict[str, dict[str, Any]]:
    """A source for each path, as typed in the working folder, for a recipe in `folder`."""
    sources: dict[str, dict[str, Any]] = {}
    for path in dict.fromkeys(paths):
        name = stem = _name(path)
        number = 1
        while name in sources:
            number += 1
            name = f"{stem}_{number}"
        sources[name] = _propose(name, _relative(path, folder), folder)
    return sources


def _name(path: str) -> str:
    parts = without_credentials(locate(path, Path.cwd())).split("/")
    for part in reversed(parts):
        words = re.findall(r"[a-z0-9]+", re.split(r"[.*?[]", part.lower())[0])
        if words:
            name = "_".join(words)
            return name if name[0].isalpha() else f"data_{name}"
    return "data"


def _relative(path: str, folder: Path) -> str:
    location = locate(path, Path.cwd())
    if "://" in location:
        return location
    relative = os.path.relpath(location, folder)
    return location if relative.startswith("../../") else relative


def _propose(name: str, path: str, folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {"path": path}
    try:
        corpus, pieces = _list(name, settings, folder)
    except TokassetsError as error:
        try:  # files of no known format
            corpus, pieces = _list(name, {**settings, "format": "files"}, folder)
        except TokassetsError:
            raise error from None
    pieces = sorted(pieces, key=lambda piece: -piece.size)
    if pieces[0].format in ("files", "lines"):
        first = _records(corpus, replace(pieces[0], format="lines"))[:1]
        if not first or not re.fullmatch(r'\{\s*".*\}\s*', first[0]["text"]):
            several = len({piece.path for piece in pieces}) > 1
            lines = format_of(pieces[0].path) == "lines" and not several
            return {**settings, "format": "lines" if lines else "files"}
        settings["format"], pieces = "jsonl", [replace(pieces[0], format="jsonl")]
    records = _records(corpus, pieces[0])
    content = _content(records)
    if content is None:
        fields = ", ".join(records[0]) if records else "no rows"
        raise DataError(
            f"{without_credentials(corpus.locate(pieces[0]))} has no field of text or chat "
            f"({fields}). Give files whose rows hold text, or write the source with `template:`."
        )
    return {**settings, **content}


def _list(name: str, settings: dict[str, Any], folder: Path) -> tuple[Corpus, list[Piece]]:
    source = Source.model_validate(settings)
    listing = pin_source(name, source, folder, None, InlinePool(), identify=False)
    return Corpus(name, source, folder, Origin()), listing.pieces


def _records(corpus: Corpus, piece: Piece) -> list[dict[str, Any]]:
    reader = PieceReader(corpus, piece)
    reader.parser.whole_rows = True
    rows = list(islice(reader.records(), _ROWS))
    if rows and all(isinstance(row, BadRow) for row in rows):
        raise DataError(f"{reader.where(0)}: {rows[0].reason}.")
    return [row for row in rows if isinstance(row, dict)]


def _is_chat(value: Any) -> bool:
    if isinstance(value, str):
        return re.match(r'\[\s*\{.*"(role|from)"\s*:', value[:4096], re.DOTALL) is not None
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def _measure(record: dict[str, Any], prefix: str, lengths: Counter[str]) -> None:
    for key, value in record.items():
        if isinstance(value, str):
            lengths[f"{prefix}{key}"] += len(value)
        elif isinstance(value, dict) and prefix.count(".") < 3:
            _measure(value, f"{prefix}{key}.", lengths)


def _content(records: list[dict[str, Any]]) -> dict[str, Any] | None:
    chats = Counter(key for record in records for key, value in record.items() if _is_chat(value))
    if chats:
        return {"chat": "messages" if "messages" in chats else chats.most_common(1)[0][0]}
    lengths: Counter[str] = Counter()
    for record in records:
        _measure(record, "", lengths)
    spelled = {name.lower(): name for name in sorted(lengths) if lengths[name]}
    if "text" in spelled:
        return {"text": spelled["text"]}
    for question, reply in _EXCHANGES:
        if question in spelled and reply in spelled:
            user = f"{{{{ {spelled[question]} }}}}"
            for extra in (spelled.get(key) for key in ("input", "context") if key != question):
                if extra:
                    user += f"{{% if {extra} is defined and {extra} %}}\n\n{{{{ {extra} }}}}"
                    user += "{% endif %}"
            chat = {"user": user, "assistant": f"{{{{ {spelled[reply]} }}}}"}
            if system := spelled.get("system") or spelled.get("system_prompt"):
                chat = {"system": f"{{{{ {system} | default('') }}}}", **chat}
            return {"chat": chat}
    known = [spelled[name] for name in _TEXT_FIELDS if name in spelled] or list(spelled.values())
    return {"text": max(known, key=lengths.__getitem__)} if known else None

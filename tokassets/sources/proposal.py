"""Looks at files and proposes their sources: one for each kind of file that a path holds."""

import json
import os
import re
from collections import defaultdict
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import Any

from tokassets.base.errors import DataError, RecipeError, TokassetsError
from tokassets.base.findings import Findings
from tokassets.base.printable import some
from tokassets.base.redaction import without_credentials
from tokassets.base.settings import locate
from tokassets.compute.pool import InlinePool
from tokassets.documents.chats import holds_turns
from tokassets.sources.formats.base import SOURCE_FORMATS, format_of
from tokassets.sources.formats.json_rows import Json
from tokassets.sources.formats.plain_text import TextLines
from tokassets.sources.formats.tables import Tsv
from tokassets.sources.formats.token_files import TokenFormat
from tokassets.sources.imports import token_format, with_found_labels
from tokassets.sources.listing.files import Search, SourceFile, find_files
from tokassets.sources.listing.inventory import take_inventory
from tokassets.sources.listing.splits import names_a_split
from tokassets.sources.pieces import BadRow, Origin, Piece, Row
from tokassets.sources.reader import Corpus, PieceReader
from tokassets.sources.settings import Source
from tokassets.sources.shapes import (
    UNNAMED,
    Choice,
    Unrecognised,
    row_list,
    settings_for,
    values_by_field,
)

SAMPLE_ROWS = 200
_MOST_SOURCES = 100
_PART_OF_ONE = re.compile(r"=|^[\d_.-]+/|^[0-9a-f]{2}/")  # a partition, a date or a prefix
_FEW_FILES = 200  # are each looked at; of more, one stands for those that differ only in digits


def propose_sources(paths: list[str], folder: Path, choice: Choice) -> dict[str, Row]:
    """Return the sources for paths as typed in the working folder, for a recipe in `folder`."""
    sources: dict[str, Row] = {}
    for path in dict.fromkeys(part for given in paths for part in _corpora_in(given)):
        for stem, settings in _propose(_relative(path, folder), _name(path), folder, choice):
            names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
            sources[next(name for name in names if name not in sources)] = settings
    proposed = json.dumps(
        [{**source, "path": None} for source in sources.values()], ensure_ascii=False
    )
    for field in filter(None, [choice.text, *choice.chat]):
        if not re.search(rf"(?<!\w){re.escape(field)}(?!\w)", proposed):
            raise RecipeError(f"No file has anything in a field {field!r}. Check its spelling.")
    return sources


def _files_in(path: str) -> list[SourceFile]:
    """Return the data files of a local folder; none if it has none, or is no folder."""
    if not os.path.isdir(path):
        return []
    try:
        source = Source.model_validate({"path": path})
        return find_files(Search("any", source, Path.cwd(), None, "whole", Findings()))
    except TokassetsError:
        return []


def _has_plain_text(path: str, folder: str) -> bool:
    files = _files_in(os.path.join(path, folder))
    return any(SOURCE_FORMATS[file.whole.format].is_plain_text for file in files)


def _corpora_in(path: str) -> list[str]:
    """Return the folders in a local folder, if each holds a corpus of its own; else the path."""
    if not (files := _files_in(path)):
        return [path]
    found = {"".join(file.whole.member.partition("/")[:2]) for file in files}
    # Plain text is passed over beside structured data, but a folder of it is a corpus too.
    others = (f"{name}/" for name in os.listdir(path) if not name.startswith((".", "_")))
    tops = sorted(
        found | {top for top in others if top not in found and _has_plain_text(path, top)}
    )
    are_named = all(
        top.endswith("/") and not _PART_OF_ONE.search(top) and not names_a_split(top)
        for top in tops
    )
    is_series = len({re.sub(r"\d+", "0", top) for top in tops}) < len(tops)
    if not (are_named and 1 < len(tops) <= _MOST_SOURCES) or is_series:
        return [path]
    return [os.path.join(path, top.rstrip("/")) for top in tops]


def list_source(name: str, settings: Row, folder: Path) -> tuple[Corpus, list[Piece]]:
    """Return the source, and the first piece of each file that is not empty."""
    source = Source.model_validate(settings)
    listing = take_inventory(name, source, folder, None, InlinePool(), identify=False)
    pieces = [piece for piece in listing.pieces if piece.index == 0 and piece.size]
    if not pieces:
        raise DataError(f"Source {name!r}: its files are empty. Give files that hold data.")
    return Corpus(name, source, folder, Origin()), pieces


def stated_tokenizer(name: str, settings: Row, folder: Path) -> str | None:
    """Return the one that a source of tokens names itself, as datatrove's files do."""
    format = SOURCE_FORMATS.get(settings.get("format", ""))
    if not isinstance(format, TokenFormat):
        return None
    corpus, pieces = list_source(name, settings, folder)
    return format.stated_tokenizer(corpus.locate(pieces[0]))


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


def _propose(path: str, name: str, folder: Path, choice: Choice) -> list[tuple[str, Row]]:
    settings: Row = {"path": path}
    if format := token_format(path, folder):
        settings |= {"format": format, "tokenizer": UNNAMED}
        has_mask = with_found_labels(name, Source.model_validate(settings), folder).labels
        return [(name, settings | ({"labels": has_mask} if has_mask else {}))]
    try:
        corpus, pieces = list_source(name, settings, folder)
    except TokassetsError as error:
        if "`format:`" not in str(error):
            raise
        try:  # files of no known format
            corpus, pieces = list_source(name, settings | {"format": "files"}, folder)
        except TokassetsError:
            raise error from None
    if SOURCE_FORMATS[pieces[0].format].is_plain_text:
        largest = max(pieces, key=lambda piece: piece.size)
        first = _rows(corpus, replace(largest, format="lines"))
        if not first or not re.fullmatch(r'\{\s*".*\}\s*', first[0]["text"]):
            is_lines = isinstance(format_of(largest.path), TextLines) and len(pieces) == 1
            is_lines &= not _run_on([row["text"] for row in first])
            return [(name, settings | {"format": "lines" if is_lines else "files"})]
        settings["format"], pieces = "jsonl", [replace(piece, format="jsonl") for piece in pieces]
    kinds = _kinds(corpus, pieces, choice)
    if len(kinds) == 1:
        return [(name, settings | kinds[0][0])]
    return [
        (_name(files[0]) if len(files) == 1 else name, settings | {"path": files} | content)
        for content, of_kind in kinds
        for files in [[_relative(corpus.locate(piece), folder) for piece in of_kind]]
    ]


def _run_on(lines: list[str]) -> bool:
    """Say whether texts go on from line to line, as in a wrapped book or up to a marker."""
    if any(re.fullmatch(r"<\S+>", line.strip()) for line in lines):
        return True
    ends = [line.rstrip()[-1:] for line in lines]
    has_sentences = any(re.search(r"\w\. [A-Z]|\w\.$", line) for line in lines)
    joined = sum(
        a not in ".!?\"'" and b[:1].islower() for a, b in zip(ends, lines[1:], strict=False)
    )
    return has_sentences and 4 * joined > len(lines)


def _kinds(corpus: Corpus, pieces: list[Piece], choice: Choice) -> list[tuple[Row, list[Piece]]]:
    """Return the files, grouped by the settings that read them."""
    alike = defaultdict(list)
    for piece in pieces:
        alike[piece.path if len(pieces) <= _FEW_FILES else re.sub(r"\d+", "0", piece.path)].append(
            piece
        )
    kinds: dict[str, list[Piece]] = defaultdict(list)
    for group in alike.values():
        if content := _content(corpus, max(group, key=lambda piece: piece.size), choice):
            kinds[json.dumps(content)] += group
    if not kinds:
        raise DataError(f"Source {corpus.name!r}: its files have no rows. Give files that do.")
    return [(json.loads(content), of_kind) for content, of_kind in kinds.items()]


def _content(corpus: Corpus, piece: Piece, choice: Choice) -> Row:
    """Return the settings that read one file; none if it has no rows."""
    layout: Row = {}
    try:
        rows = _rows(corpus, piece, choice)
    except DataError as error:
        if piece.format != Tsv.name or "`quoting: false`" not in str(error):
            raise
        layout["quoting"] = False  # with quoting, it cannot be read at all
        rows = _rows(corpus, piece, choice, **layout)
    is_one_object = piece.format == Json.name and len(rows) == 1
    if is_one_object and not any(map(holds_turns, rows[0].values())) and (key := row_list(rows)):
        layout["rows"] = key
        rows = _rows(corpus, piece, choice, **layout)
    try:
        settings = settings_for(rows, choice) if rows else {}
        if is_one_object and not layout and "template" in settings:
            raise Unrecognised(
                "are one object with a list of texts, which may be one document or many"
            )
    except Unrecognised as unknown:
        raise _refusal(corpus, piece, rows, unknown) from None
    return settings and layout | settings


def _refusal(corpus: Corpus, piece: Piece, rows: list[Row], unknown: Unrecognised) -> DataError:
    fields = [f"`{name[:60]}`" for name in values_by_field(rows)]
    header = ""
    if SOURCE_FORMATS[piece.format].finds_header:
        header = " If its first line is a row and not a header, give the source `columns:`."
    return DataError(
        f"{corpus.locate(piece)}: its rows {unknown}. Their fields are "
        f"{some(fields, 40)}. Name the one to train on with `--text FIELD` or `--chat FIELD` "
        f"(twice, for a prompt and its reply), or write the source with `template:`, or for "
        f"token ids with `ids:`.{header}"
    )


def _rows(corpus: Corpus, piece: Piece, choice: Choice | None = None, **layout: Any) -> list[Row]:
    if choice:  # a table's header is the line that names the field
        layout["text"] = choice.text or next(iter(choice.chat), "text")
    reader = PieceReader(replace(corpus, source=corpus.source.model_copy(update=layout)), piece)
    reader.parser.whole_rows = True
    rows = list(islice(reader.records(), SAMPLE_ROWS))
    if rows and not any(isinstance(row, dict) for row in rows):
        reason = (
            rows[0].reason
            if isinstance(rows[0], BadRow)
            else "its rows are not objects with fields"
        )
        raise DataError(f"{reader.where(0)}: {reason}.")
    return [row for row in rows if isinstance(row, dict)]

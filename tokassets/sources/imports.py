"""What a source of tokens leaves unsaid: its markers, whether it has a mask, and its format."""

import os
from contextlib import suppress
from pathlib import Path

from tokassets.base.errors import TokassetsError
from tokassets.base.findings import Findings
from tokassets.documents.id_masks import KNOWN_MASKS
from tokassets.documents.id_rows import LABELS
from tokassets.documents.imported import IdScheme
from tokassets.sources import storage
from tokassets.sources.formats.base import SOURCE_FORMATS
from tokassets.sources.formats.token_files import TokenFormat
from tokassets.sources.formats.trainers import OlmoFiles
from tokassets.sources.listing.files import Search, find_files
from tokassets.sources.pieces import Origin
from tokassets.sources.reader import Corpus, PieceReader
from tokassets.sources.settings import AUTO, Source
from tokassets.tokenizers.frozen import Frozen


def scheme_of(name: str, source: Source, frozen: Frozen) -> IdScheme:
    """Return a source's markers and tokenizer.

    Documents that stay as they are still have the usual markers, which are no part of a text.
    """
    begin, end = source.begin_document, source.end_document
    if are_whole := begin is None and end is None:
        begin = end = AUTO
    last = frozen.specials["sep" if frozen.specials["eos"] is None else "eos"]
    format = source.stated_format
    begins_with_eos = isinstance(format, TokenFormat) and format.begins_with_delimiter
    first = last if begins_with_eos else frozen.specials["bos"]
    return IdScheme(
        name,
        str(source.tokenizer),
        frozen,
        first if begin == AUTO else frozen.marker(begin, "begin_document"),
        last if end == AUTO else frozen.marker(end, "end_document"),
        are_whole,
    )


def may_have_unstated_mask(source: Source) -> bool:
    """Say whether only its files can tell if a source has a mask. That holds for local ones."""
    format = source.stated_format
    takes_labels = source.ids or (format and "labels" in format.settings)
    paths = [path.removeprefix("file://") for path in source.path or []]
    is_local = paths and all(map(storage.is_local, paths))
    return bool(source.labels is None and takes_labels and is_local)


def with_found_labels(name: str, source: Source, folder: Path) -> Source:
    """Return the settings with `labels` if they do not say, and the first file has a mask.

    It never fails: a mask that is not seen here is refused when its file is read.
    """
    if not may_have_unstated_mask(source):
        return source
    has_mask: bool | str = False
    format = source.stated_format
    with suppress(TokassetsError):
        files = find_files(Search(name, source, folder, None, "training", Findings()))
        for file in [file for file in files if file.whole.size][:1]:
            if isinstance(format, TokenFormat):
                has_mask = os.path.exists(format.mask_of(file.location) or "")
            else:
                reader = PieceReader(Corpus(name, source, folder, Origin()), file.whole)
                reader.parser.whole_rows = True
                row = next(reader.records(), None)
                row = row if isinstance(row, dict) else {}
                known = next((n for n in KNOWN_MASKS if isinstance(row.get(n), list)), False)
                has_mask = known == LABELS or known
    return source.model_copy(update={"labels": has_mask}) if has_mask else source


def token_format(path: str, folder: Path) -> str | None:
    """Return the format of the tokens at a path, by the names and headers of its files."""
    for format in SOURCE_FORMATS.values():
        if not isinstance(format, TokenFormat):
            continue
        source = Source.model_validate({"path": path, "format": format.name, "tokenizer": "any"})
        with suppress(TokassetsError):
            first = find_files(Search("any", source, folder, None, "training", Findings()))[
                0
            ].location
            if first.endswith(format.suffix):
                with storage.explaining(first):
                    if format.is_format_of(first, storage.read_head(first) or b""):
                        return format.name
    return OlmoFiles.name if _is_bare_bin(path, folder) else None


def _is_bare_bin(path: str, folder: Path) -> bool:
    """Say whether a path has `.bin` files of ids with no header and no index, as nanoGPT's."""
    source = Source.model_validate({"path": path, "format": OlmoFiles.name, "tokenizer": "any"})
    with suppress(TokassetsError):
        first = find_files(Search("any", source, folder, None, "training", Findings()))[0].location
        head = storage.read_head(first) or b""
        return first.endswith(".bin") and min(head, default=0xFF) < ord("	")
    return False

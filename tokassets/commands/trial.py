"""Tries a proposed source on its first rows, and shows a document as it will be trained."""

from collections import Counter
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path

from tokassets.base.errors import DataError
from tokassets.base.printable import harmless, spelled
from tokassets.commands.terminal import warn
from tokassets.shards.tasks import encode_batch
from tokassets.sources.imports import scheme_of
from tokassets.sources.listing.folders import some
from tokassets.sources.notes import warnings_of
from tokassets.sources.pieces import Row
from tokassets.sources.proposal import SAMPLE_ROWS, list_source
from tokassets.sources.reader import Batch, PieceReader
from tokassets.tokenizers.encoder import Encoded
from tokassets.tokenizers.engines.admission import REFERENCE
from tokassets.tokenizers.frozen import Frozen

_SAMPLE_CHARACTERS = 1 << 17
_SHOWN_CHARACTERS = 600


def try_source(
    name: str, settings: Row, folder: Path, tokenizer: str, frozen: Frozen, marker: str | None
) -> str:
    """Return a report on a source's first rows. Refuse a source if they would stop a build."""
    corpus, pieces, warnings = list_source(name, settings, folder)
    if corpus.source.tokenizer:
        corpus = replace(corpus, scheme=scheme_of(name, corpus.source, frozen))
    kind, batch, size = corpus.kind, Batch(), 0
    kind.check_tokenizer(tokenizer, frozen)
    for piece in pieces:
        reader = PieceReader(corpus, piece)
        for row, document in islice(reader.documents(), SAMPLE_ROWS):
            if document is not None:
                batch.rows.append(row)
                batch.documents.append(document)
                if (size := size + kind.size(document)) > _SAMPLE_CHARACTERS:
                    break
        if batch.rows:
            break
    else:
        raise DataError(f"Source {name!r}: its first rows give no document. Check their fields.")
    reader.inspect(batch)
    encoded = encode_batch(reader, kind.encoder(frozen, REFERENCE), batch)
    reader.reject_all(batch, encoded)
    if not encoded.lengths.any():
        raise DataError(f"Source {name!r}: its first rows give no tokens. Check their fields.")
    first = int(encoded.lengths.nonzero()[0][0])
    for warning in [*warnings, *warnings_of(Counter(encoded.notes) + reader.notes)]:
        warn(f"{name}: {warning}")
    end = frozen.marker(marker, "end_document") if kind.takes_markers else None
    text = _first_document(encoded, int(encoded.lengths[first]), frozen, kind.is_pair)
    text += "" if end is None else f"⟨{frozen.decode([end])}⟩"
    legend = ", with ⟦what is trained⟧" if kind.has_mask else ""
    lines = [f"── {name}: {spelled(piece.path)}, row {batch.rows[first]}{legend} ──", text]
    whole = PieceReader(corpus, piece)
    whole.parser.whole_rows = True
    read = {field.partition(".")[0] for field in corpus.wanted} | {*corpus.wanted}
    if unread := [field for field in next(whole.records()) if field not in read]:
        lines.append(f"Not read: {spelled(some(unread))}")
    return harmless("\n".join(lines))


def _first_document(encoded: Encoded, length: int, frozen: Frozen, is_pair: bool) -> str:
    mask = [0] * length if encoded.mask is None else encoded.mask[:length].tolist()
    pairs = zip(encoded.ids[:length].tolist(), mask, strict=True)
    runs = [(flag, [id_ for id_, _ in run]) for flag, run in groupby(pairs, lambda pair: pair[1])]
    texts = frozen.decode_runs([ids for _, ids in runs])
    forms = ["{}", "⟦{}⟧ ← chosen\n", "⟦{}⟧ ← rejected"] if is_pair else ["{}", "⟦{}⟧"]
    text = "".join(forms[flag].format(t) for (flag, _), t in zip(runs, texts, strict=True))
    if len(text) <= 2 * _SHOWN_CHARACTERS:
        return text
    return f"{text[:_SHOWN_CHARACTERS]}\n[…]\n{text[-_SHOWN_CHARACTERS:]}"

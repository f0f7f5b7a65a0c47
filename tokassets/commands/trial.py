"""Tries a proposed source on its first rows, and shows a document as it will be trained."""

from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path

from tokassets.base.errors import DataError
from tokassets.base.printable import harmless, some, spelled
from tokassets.documents.id_rows import ids_of
from tokassets.shards.tasks import encode_batch
from tokassets.sources.imports import scheme_of
from tokassets.sources.notes import BEGUN, ENDED
from tokassets.sources.pieces import Row
from tokassets.sources.proposal import SAMPLE_ROWS, list_source
from tokassets.sources.reader import Batch, PieceReader
from tokassets.tokenizers.encoder import Encoded
from tokassets.tokenizers.engines.admission import REFERENCE
from tokassets.tokenizers.frozen import Frozen

_SAMPLE_CHARACTERS = 1 << 17
_SHOWN_CHARACTERS = 600


@dataclass(frozen=True)
class Trial:
    report: str
    answers: Row  # the settings that its first rows call for
    longest: int  # of its documents with a mask, in tokens
    has_both_markers: bool  # its rows are ids, with BOS and EOS


def try_source(
    name: str, settings: Row, folder: Path, tokenizer: str, frozen: Frozen, marker: str | None
) -> Trial:
    """Try a source's first rows. Refuse it if they are malformed."""
    corpus, pieces = list_source(name, settings, folder)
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
    end = frozen.marker(marker, "end_document") if kind.takes_markers else None
    text = _first_document(encoded, int(encoded.lengths[first]), frozen, kind.is_pair)
    if end is not None and not (kind.has_mask and encoded.ids[encoded.lengths[first] - 1] == end):
        text += f"⟨{frozen.decode([end])}⟩"
    legend = ", with ⟦what is trained⟧" if kind.has_mask else ""
    lines = [f"── {name}: {spelled(piece.path)}, row {batch.rows[first]}{legend} ──", text]
    whole = PieceReader(corpus, piece)
    whole.parser.whole_rows = True
    read = {field.partition(".")[0] for field in corpus.wanted} | {*corpus.wanted}
    if unread := [field for field in next(whole.records()) if field not in read]:
        lines.append(f"Not read: {spelled(some(unread))}")
    notes = encoded.notes + reader.notes
    answers: Row = {}
    for note, count in notes.items():
        kind_of_note, _, detail = note.partition(":")
        if kind_of_note == "other_end_marker" and count == len(batch.rows):
            answers["end_document"] = frozen.decode([int(detail.split()[0])])
    if "markers_inside" in notes and len({len(ids_of(one)) for one in batch.documents[:-1]}) == 1:
        answers |= {"begin_document": None, "end_document": None}  # packed blocks
    longest = int(encoded.lengths.max()) if kind.has_mask else 0
    return Trial(harmless("\n".join(lines)), answers, longest, BEGUN in notes and ENDED in notes)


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

"""Reads a whole source, as the tokenizing stage would."""

import json
from collections import Counter
from dataclasses import dataclass, field

from tokassets.compute.pool import InlinePool
from tokassets.sources.listing.inventory import take_inventory
from tokassets.sources.reader import Corpus, PieceReader
from tokassets.sources.settings import Source


def jsonl(*rows) -> bytes:
    """A string stands for a row with that text."""
    records = ({"text": row} if isinstance(row, str) else row for row in rows)
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def pin(folder, store=None, identify=True, **settings):
    source = Source.model_validate(settings)
    listing = take_inventory("web", source, folder, store, InlinePool(), identify=identify)
    return Corpus("web", source, folder, listing.origin), listing


@dataclass
class Content:
    texts: list = field(default_factory=list)
    chats: list = field(default_factory=list)
    rows: list = field(default_factory=list)  # from 0 in each file
    dropped: Counter = field(default_factory=Counter)
    readers: list = field(default_factory=list)


def read(folder, **settings) -> Content:
    corpus, listing = pin(folder, **settings)
    content, before = Content(), Counter()
    for piece in listing.pieces:
        reader, kept = PieceReader(corpus, piece), 0
        for batch in reader:
            (content.chats if corpus.source.chat else content.texts).extend(batch.documents)
            content.rows += [before[piece.path] + row for row in batch.rows]
            kept += len(batch.rows)
        assert reader.rows == kept + reader.dropped.total()
        before[piece.path] += reader.rows
        content.dropped += reader.dropped
        content.readers.append(reader)
    return content

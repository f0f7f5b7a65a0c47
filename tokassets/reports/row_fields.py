"""The fields of the rows behind a built mixture, as far as its files or the store have them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from tokassets.base.errors import DamagedError, DataError, TokassetsError
from tokassets.reading.stream import ShardEntry
from tokassets.shards.annotations import AnnotatedShard
from tokassets.shards.manifest import ShardSummary
from tokassets.shards.originals import OriginalPiece
from tokassets.shards.row_values import FieldValues
from tokassets.sources.fields import structure_in
from tokassets.sources.listing.folders import partition_fields
from tokassets.sources.pieces import Piece, bundle_of
from tokassets.sources.reader import Corpus
from tokassets.sources.stage import SourceManifest, SourceStage
from tokassets.store.annotations import AnnotationFile, AnnotationLink, ensure_annotations
from tokassets.tokenizers.frozen import Frozen

_SAMPLE_ROWS = 100
# The last part of a field's name, by what it is taken to hold.
_KNOWN = {
    "licence": re.compile(r"(?i)(detected_|oa_)?licen[sc]es?(_name|_id|_type)?"),
    "date": re.compile(r"(?i)date|timestamp|(created|published|crawl)(_at|_date)?|date_\w+"),
    "url": re.compile(r"(?i)((source|page|warc.target).)?ur[il]|link"),
}


class SourceRows:
    """Leads from the shards of one source, in any of its builds, to their rows."""

    def __init__(self, source: SourceStage, frozen: Frozen) -> None:
        self._source, self._frozen = source, frozen
        self._pieces: dict[tuple[str, str], tuple[Corpus, Piece]] = {}  # by path and identity
        for listing in self._listings():
            with suppress(TokassetsError):
                corpus = source.corpus(listing.details.origin)
                for piece in listing.details.all_pieces:
                    self._pieces.setdefault((piece.path, piece.identity), (corpus, piece))

    def _listings(self) -> Iterator[SourceManifest]:
        source, project = self._source, self._source.project
        folders = [ref.folder for ref in (source.ref(),) if ref]
        folders += [build.folder for build in project.history.builds(source.key)]
        folders += [
            p.folders[source.key] for p in project.refs.pins().values() if source.key in p.folders
        ]
        for folder in dict.fromkeys(folders):
            if listing := SourceManifest.read(source.store, folder):
                yield listing

    def shard(self, entry: ShardEntry) -> AnnotatedShard | None:
        """Return a shard with its piece, or None if no listing has that any more."""
        listed = [self._pieces.get(key) for key in entry.pieces.items()]
        if not all(listed):
            return None
        corpora, pieces = zip(*filter(None, listed), strict=True)
        piece = bundle_of([*pieces])
        summary = ShardSummary(
            entry.fingerprint,
            self._frozen.dtype,
            is_chat=False,
            path=entry.path,
            index=piece.index,
            identity=entry.identity,
            size=entry.size,
            raw_bytes=piece.size,
        )
        return AnnotatedShard(
            self._source.store, corpora[0], self._frozen, summary, [(piece, None)]
        )


def known_fields(shards: Sequence[AnnotatedShard]) -> dict[str, str]:
    """Return the fields of a source's first rows that hold a licence, a date and a URL."""
    found: dict[str, str] = {}
    for shard in (*shards[:1], *shards[1:][-1:]):
        with suppress(TokassetsError, OSError, IndexError):
            reader = OriginalPiece(shard.corpus, shard.piece, 0).reader()
            folders = partition_fields(shard.piece.member.split("/")[:-1])
            for record in islice(reader.records(), _SAMPLE_ROWS):
                for name in _names_in(folders | record) if isinstance(record, dict) else ():
                    for role, pattern in _KNOWN.items():
                        if pattern.fullmatch(name.rpartition(".")[2]):
                            found.setdefault(role, name)
    return found


def _names_in(record: dict[str, Any]) -> Iterator[str]:
    """Yield the names of a row's fields, and then of those one level down."""
    yield from map(str, record)
    for name, value in record.items():
        inner = structure_in(value) if isinstance(value, str) and "meta" in str(name) else value
        yield from (f"{name}.{key}" for key in inner) if isinstance(inner, dict) else ()


def field_links(shard: AnnotatedShard | None, fields: Sequence[str]) -> dict[str, AnnotationLink]:
    """Return the annotations of those fields that exist or can still be made, in a worker."""
    if shard is None:
        return {}
    annotations = [*map(FieldValues, fields)]
    with suppress(DataError, OSError, IndexError):  # its file has changed, or is gone
        return ensure_annotations(shard.store, shard, annotations)[0]
    links = {}
    for annotation in annotations:
        with suppress(DamagedError):
            links[annotation.label] = AnnotationFile(
                shard.store, annotation.fingerprint(shard)
            ).link
    return links

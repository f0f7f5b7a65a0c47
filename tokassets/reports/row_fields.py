"""The fields of the rows behind a built mixture, as far as its files or the store have them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from tokassets.base.errors import DataError, TokassetsError
from tokassets.base.settings import as_list
from tokassets.reading.stream import ShardEntry
from tokassets.recipe.stage import Project
from tokassets.shards.annotations import AnnotatedShard
from tokassets.shards.originals import OriginalPiece
from tokassets.shards.row_values import FieldValues
from tokassets.sources.fields import look_up, structure_in
from tokassets.sources.listing.folders import partition_fields
from tokassets.sources.pieces import Piece, bundle_of
from tokassets.sources.reader import Corpus
from tokassets.sources.stage import SourceManifest, SourceStage
from tokassets.store.annotations import AnnotationFile, AnnotationLink, ensure_annotations
from tokassets.tokenizers.frozen import Frozen

_SAMPLE_ROWS = 100
_LONGEST_VALUE = 2000  # characters; a longer one is content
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

    def shard(self, entry: ShardEntry) -> AnnotatedShard:
        """Return a shard, with its piece if any listing still has that."""
        bare = AnnotatedShard.without_rows(self._source.store, self._frozen, entry)
        listed = [self._pieces.get(key) for key in entry.pieces.items()]
        if not all(listed):
            return bare
        corpora, pieces = zip(*filter(None, listed), strict=True)
        piece = bundle_of([*pieces])
        summary = replace(bare.summary, index=piece.index, raw_bytes=piece.size)
        return replace(bare, corpus=corpora[0], summary=summary, parts=[(piece, None)])


def with_rows(
    project: Project, frozen: Frozen, entries: Sequence[ShardEntry]
) -> list[AnnotatedShard]:
    """Return shards with their rows, as far as the recipe and the store can still find those."""
    sources = project.entries(SourceStage)
    rows = {
        name: SourceRows(sources[name], frozen)
        for name in {e.source for e in entries} & sources.keys()
    }
    return [
        rows[e.source].shard(e)
        if e.source in rows
        else AnnotatedShard.without_rows(project.store, frozen, e)
        for e in entries
    ]


def first_rows(shards: Sequence[AnnotatedShard]) -> Iterator[dict[str, Any]]:
    """Yield some whole rows of the first, the middle and the last shard."""
    for place in sorted({0, len(shards) // 2, len(shards) - 1}) if shards else ():
        with suppress(TokassetsError, OSError):
            shard = shards[place]
            reader = OriginalPiece(shard.corpus, shard.piece, 0).reader()
            folders = partition_fields(shard.piece.member.split("/")[:-1])
            records = islice(reader.records(), _SAMPLE_ROWS)
            yield from (folders | record for record in records if isinstance(record, dict))


def fields_in(rows: Iterable[dict[str, Any]]) -> list[str]:
    """Return the fields, down to one level inside an object, that hold short values."""
    longest: dict[str, int] = {}
    for row in rows:
        for name in _names_in(row):
            values = [value for value in as_list(look_up(row, name)) if value is not None]
            is_object = any(
                isinstance(value, dict) or str(value).startswith("{") for value in values
            )
            size = _LONGEST_VALUE + 1 if is_object else max(map(len, map(str, values)), default=0)
            longest[name] = max(size, longest.get(name, 0))
    return [name for name, size in longest.items() if 0 < size <= _LONGEST_VALUE]


def known_fields(shards: Sequence[AnnotatedShard]) -> dict[str, str]:
    """Return the fields of a source's first rows that hold a licence, a date and a URL."""
    found: dict[str, str] = {}
    for name in (name for row in first_rows(shards) for name in _names_in(row)):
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


def field_links(shard: AnnotatedShard, fields: Sequence[str]) -> dict[str, AnnotationLink]:
    """Return the annotations of those fields that exist or can still be made, in a worker."""
    annotations = [*map(FieldValues, fields)]
    with suppress(DataError, OSError):  # its file has changed, or is gone
        return ensure_annotations(shard.store, shard, annotations)[0]
    links = {}
    for annotation in annotations:
        with suppress(DataError):
            links[annotation.label] = AnnotationFile(
                shard.store, annotation.fingerprint(shard)
            ).link
    return links

"""`tokassets find`: from a text to its raw rows, the rows of an asset, and Megatron's steps."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tokassets.base.arrays import Integers, starts_of
from tokassets.base.errors import DataError, RecipeError
from tokassets.commands.passages import (
    MOST_SHOWN,
    note_on_rest,
    numbered,
    print_passage,
)
from tokassets.commands.progress import showing_progress
from tokassets.commands.terminal import print_json, warn
from tokassets.compute.pool import Pool
from tokassets.continuation.builds import Build, find_build
from tokassets.continuation.megatron_cache import MegatronCache
from tokassets.decontamination.search import Query, TokenMatch, search
from tokassets.exports.format import Part
from tokassets.reading.gather import body_slices
from tokassets.reading.stream import Stream
from tokassets.recipe.graph import Graph
from tokassets.shards.manifest import ShardsManifest
from tokassets.tokenizers.frozen import Frozen, TokenizerManifest

_ROWS_AT_ONCE = 1 << 16
_OFFSET_BITS = 40
Matches = dict[str, list[TokenMatch]]  # by shard
Whereabouts = tuple[str, str, int, TokenMatch]  # a source, a file, a row in it, and a match there


@dataclass
class Occurrence:
    source: str
    file: str
    row: int  # from 0 in its file
    document_start: int  # in tokens, with no marker
    length: int
    before: str
    text: str
    after: str
    rows: list[int] = field(default_factory=list)  # of the asset, with any of those tokens
    steps: list[int] | None = None


@dataclass
class Occurrences:
    found: list[Occurrence]
    warnings: list[str]


@dataclass(frozen=True)
class TrainingRun:
    cache: Path
    global_batch: int


def find(
    graph: Graph,
    pool: Pool,
    key: str,
    text: str,
    *,
    exact: bool = False,
    split: str = "train",
    epoch: int = 0,
    run: TrainingRun | None = None,
) -> Occurrences:
    """Return every place inside a document that has the text, by source, file and row."""
    steps = _StepFinder(graph, key, run.cache, split) if run else None
    build = find_build(graph, key)
    if isinstance(build.manifest, ShardsManifest):
        if (split, epoch) != ("train", 0):
            raise RecipeError(f"{build.key} has no splits or epochs. Give a mixture, or neither.")
        query = Query.of(graph.store, _tokenizer_of(graph, build), text, exact=exact)
        return _in_source(build, query, pool)
    stream = build.with_rows().stream(graph.store, split, epoch)
    query = Query.of(graph.store, stream.table.tokenizer, text, exact=exact)
    streams = [stream, *(steps.streams(stream) if steps else [])]
    matches = search(query, [e for one in streams for e in one.table.used.values()], pool)
    rows: dict[Whereabouts, set[int]] = defaultdict(set)
    for whereabouts, row, _, _ in _appearances(stream, matches, 0, len(stream)):
        rows[whereabouts].add(row)
    samples = steps.samples_with(matches) if steps else {}
    occurrences = [
        _occurrence(
            whereabouts,
            sorted(rows.get(whereabouts, ())),
            sorted({n // run.global_batch for n in samples.get(whereabouts, ())}) if run else None,
        )
        for whereabouts in {*rows, *samples}
    ]
    occurrences.sort(
        key=lambda one: (one.source, one.file, one.row, one.document_start, one.length)
    )
    warnings = query.doubts(bool(matches))
    shown = {match for *_, match in [*rows, *samples]}
    if others := sum(match not in shown for in_shard in matches.values() for match in in_shard):
        warnings.append(
            f"Its sources have the text in at least {others:,} more places, outside the {split} "
            f"split of {key}. To see them, give a source's tokens/TOKENIZER/SOURCE."
        )
    return Occurrences(occurrences, warnings)


def _occurrence(
    whereabouts: Whereabouts, rows: list[int], steps: list[int] | None = None
) -> Occurrence:
    source, file, row, match = whereabouts
    texts = (match.before, match.text, match.after)
    return Occurrence(source, file, row, match.start, match.stop - match.start, *texts, rows, steps)


def _tokenizer_of(graph: Graph, tokens: Build) -> Frozen:
    """Return the tokenizer that made a source's tokens, which only a pin or a reference knows."""
    key, folder = f"tokenizer/{tokens.key.split('/')[1]}", tokens.manifest.folder
    refs = [ref for ref in graph.refs.history(tokens.key) if ref.folder == folder]
    if (stage := graph.stages.get(tokens.key)) and (ref := stage.ref()) and ref.folder == folder:
        refs.append(ref)  # it may be another project's
    known = [*([tokens.pin.folders] if tokens.pin else []), *(ref.upstream for ref in refs)]
    if not (frozen_at := next((folders[key] for folders in known if key in folders), None)):
        raise DataError(f"Nothing says which tokenizer made {tokens.name}. Give a mixture of it.")
    return Frozen.of(graph.store, TokenizerManifest.load(graph.store, frozen_at))


def _in_source(tokens: Build, query: Query, pool: Pool) -> Occurrences:
    """Search the tokens of one source, whose rows are its documents, counted along its files."""
    source, shards = tokens.key.rpartition("/")[2], tokens.manifest.details.shards
    matches = search(query, shards, pool)
    firsts = starts_of(np.array([shard.documents for shard in shards])).tolist()
    occurrences = [
        _occurrence((source, file, row, m), [first + m.document])
        for shard, first in zip(shards, firsts, strict=False)
        for m in matches.get(shard.fingerprint, [])
        for file, row in [shard.origin(shard.first_row + m.row)]
    ]
    return Occurrences(occurrences, query.doubts(bool(occurrences)))


def _appearances(
    stream: Stream, matches: Matches, first: int, last: int
) -> Iterator[tuple[Whereabouts, int, int, int]]:
    """Yield each of the rows `first:last` that has tokens of a match, with their range in it."""
    shards = stream.table.shards
    by_document: dict[int, list[TokenMatch]] = defaultdict(list)
    for place, entry in enumerate(shards):
        for match in matches.get(entry.fingerprint, []):
            by_document[place << _OFFSET_BITS | match.offset].append(match)
    wanted = np.array([*by_document], np.uint64)
    for start in range(first, last, _ROWS_AT_ONCE) if by_document else ():
        rows = stream.rows(start, min(start + _ROWS_AT_ONCE, last))
        keys = rows.spans["shard"].astype(np.uint64) << _OFFSET_BITS | rows.spans["offset"]
        chosen = np.flatnonzero(np.isin(keys, wanted))
        spans, starts = rows.spans[chosen], starts_of(rows.spans["length"])
        leading, sources, counts = body_slices(spans)
        owners = rows.bounds.searchsorted(chosen, "right") - 1
        in_row = starts[chosen] - starts[rows.bounds[owners]] + leading
        columns = (keys[chosen], spans["row"], start + owners, in_row, sources, counts)
        for key, raw_row, row, at, source, count in zip(
            *(c.tolist() for c in columns), strict=True
        ):
            for match in by_document[key]:
                low = max(match.offset + match.start - source, 0)
                high = min(match.offset + match.stop - source, count)
                if low < high:
                    entry = shards[key >> _OFFSET_BITS]
                    file, number = entry.origin(raw_row)
                    yield (entry.source, file, number, match), row, at + low, at + high


class _StepFinder(MegatronCache):
    """Reads the cache the other way: from tokens to the samples that have them."""

    def _ours(self) -> Iterator[tuple[int, Stream, Part]]:
        """Yield each data set of the export in the run: its place in the blend, stream and part."""
        for place, member in enumerate(self._top.members):
            prefix = member["dataset_path"]
            if self._is_ours(prefix):
                if (located := self._locate(prefix)) is None:
                    raise DataError(f"The store no longer has the build that {prefix} is from.")
                yield place, *located

    def streams(self, present: Stream) -> list[Stream]:
        """Return the streams that the run read, which may be of an earlier build."""
        streams = [stream for _, stream, _ in self._ours()]
        if any(s.table.tokenizer_folder != present.table.tokenizer_folder for s in streams):
            raise DataError(
                "The cache is of a build with another tokenizer. Give that build's key."
            )
        return streams

    def samples_with(self, matches: Matches) -> dict[Whereabouts, set[int]]:
        """Return the samples that hold each match.

        A sample is one token longer than the sequence.
        """
        samples: dict[Whereabouts, set[int]] = defaultdict(set)
        for place, stream, part in self._ours():
            if not (seen := list(_appearances(stream, matches, part.start, part.stop))):
                continue
            cached = self._member(place)
            documents, cuts = cached.array("document_index"), cached.array("sample_index")
            uses = _places_of(documents, {row - part.start for _, row, _, _ in seen})
            cut_keys = cuts[:, 0].astype(np.int64) << 32 | cuts[:, 1]
            holders: dict[int, set[Whereabouts]] = defaultdict(set)  # by sample, before shuffling
            for whereabouts, row, start, stop in seen:
                for use in uses.get(row - part.start, []):
                    low, high = cut_keys.searchsorted(
                        [use << 32 | start, use << 32 | stop]
                    ).tolist()
                    for sample in range(max(low - 1, 0), min(high, len(cut_keys) - 1)):
                        holders[sample].add(whereabouts)
            shuffled = _places_of(cached.array("shuffle_index"), {*holders})
            by_number = {
                n: holders[sample] for sample, numbers in shuffled.items() for n in numbers
            }
            if self._top.is_blend:
                drawn = _places_of(self._top.array("dataset_sample_index"), {*by_number})
                members = self._top.array("dataset_index")
                by_number = {
                    n: by_number[numbers]
                    for numbers in drawn
                    for n in drawn[numbers]
                    if members[n] == place
                }
            for number, numbers in by_number.items():
                for whereabouts in numbers:
                    samples[whereabouts].add(number)
        return samples


def _places_of(array: Integers, values: set[int]) -> dict[int, list[int]]:
    """Return where a mapped array has each of those values."""
    places, wanted = defaultdict(list), np.array([*values], np.int64)
    for start in range(0, len(array), step := 64 * _ROWS_AT_ONCE):
        for place in (
            start + np.flatnonzero(np.isin(array[start : start + step], wanted))
        ).tolist():
            places[int(array[place])].append(place)
    return places


def print_findings(
    graph: Graph, key: str, text: str, workers: int | None, as_json: bool, **options: Any
) -> None:
    with closing(graph.open_pool(workers)) as pool, showing_progress():
        findings = find(graph, pool, key, text, **options)
    for warning in findings.warnings:
        warn(warning)
    occurrences = findings.found
    if as_json:
        print_json([{k: v for k, v in vars(one).items() if v is not None} for one in occurrences])
        return
    for one in occurrences[:MOST_SHOWN]:
        steps = "" if one.steps is None else f"; {numbered('step', one.steps)}"
        there = f"{numbered('row', one.rows)} of {key}{steps}"
        print_passage(
            f"{one.source}/{one.file}, row {one.row:,}: {there}", one.before, one.text, one.after
        )
    documents = len({(one.source, one.file, one.row) for one in occurrences})
    hits = f"{len(occurrences):,} hit{'s' if len(occurrences) > 1 else ''}"
    total = (
        f"\n{hits} in {documents:,} document{'s' if documents > 1 else ''} of"
        if occurrences
        else "No hit in"
    )
    print(f"{total} {key}.{note_on_rest(len(occurrences))}")

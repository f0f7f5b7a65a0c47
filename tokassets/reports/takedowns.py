"""The takedown lists of a run, and which of their lines name texts that it read."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokassets.base.errors import DataError
from tokassets.mixtures.candidates import PoolReader
from tokassets.mixtures.filters.conditions import ConditionFilter
from tokassets.mixtures.recorded_bans import recorded_by
from tokassets.mixtures.settings import TRACED, FieldRule
from tokassets.mixtures.stage import MixtureStage
from tokassets.recipe.stage import Project, of_kind
from tokassets.reports.stages import RunStage
from tokassets.sources.conditions import Match, ValuesFile, files_of
from tokassets.sources.list_lines import read_lines
from tokassets.sources.listed import Listed
from tokassets.sources.lists import NamedFile
from tokassets.sources.matching import Matcher
from tokassets.sources.stage import SourceStage
from tokassets.sources.values import Booleans, FieldBlock


@dataclass(frozen=True)
class TakedownList:
    field: str
    match: Match | None
    file: NamedFile
    sources: tuple[str, ...] | None = None  # that it is for; None means all


def lists_of(
    project: Project, keys: Iterable[str], stages: Sequence[RunStage]
) -> list[TakedownList]:
    """Return the lists that the stages were built with, and those that the recipe has now."""
    named: list[tuple[str, ValuesFile, tuple[str, ...] | None]] = []
    present = [project.stages[key] for key in keys if key in project.stages]
    for stage in present:
        for mixture in of_kind(MixtureStage, (stage, *stage.upstream.values())):
            drops = mixture.settings.drop.items()
            named += [(name, file, None) for name, rule in drops for file in files_of(rule)]
    for name, source in project.entries(SourceStage).items():
        drops = source.settings.drop.items()
        named += [(field, file, (name,)) for field, rule in drops for file in files_of(rule)]
    lists = [
        TakedownList(field, listed.match, NamedFile.read(listed.file, project.folder), sources)
        for field, listed, sources in named
    ]
    lists += _recorded(project, stages)
    return [
        *{(one.field, one.match, one.file.digest, one.sources): one for one in lists[::-1]}.values()
    ][::-1]


def _recorded(project: Project, stages: Sequence[RunStage]) -> Iterator[TakedownList]:
    items = (item for s in stages for one in s.mixtures for item in recorded_by(project.store, one))
    for item in (item for item in items if item.setting == "drop" and item.copies):
        [(field, listed)] = item.value.items()
        paths = [*map(project.redact.restore, item.paths.values())]
        for path in [*paths, project.store.location(listed["file"])]:
            with suppress(DataError):  # it has moved, or an earlier release kept no copy
                yield TakedownList(field, listed.get("match"), NamedFile.read(path, project.folder))


def filters_for(lists: Sequence[TakedownList], reader: PoolReader) -> list[ConditionFilter]:
    """Return a prepared filter for each list."""
    filters = []
    for one in lists:
        listed = ValuesFile(file=one.file.digest, match=one.match)
        rule = FieldRule(None, "drop", one.field, listed)
        filters.append(ConditionFilter(rule, None, one.sources or (), files={listed: one.file}))
    return ConditionFilter.prepared(filters, reader)


def counts_by_line(
    lists: Sequence[TakedownList], values: Mapping[str, Counter[str]]
) -> list[dict[str, Any]]:
    """Return the lines that name documents which were read. `values` counts those, by field."""
    counts: dict[tuple[str, str], int] = defaultdict(int)
    for one in (one for one in lists if one.field != TRACED and values.get(one.field)):
        block = FieldBlock.of([*values[one.field]])
        documents = np.array([*values[one.field].values()])
        for line, rows in _matching_lines(one, one.file.lines(one.field)[0], block):
            counts[one.field, line.decode()] = int(documents[rows].sum())
    ordered = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    return [{"field": field, "line": line, "documents": n} for (field, line), n in ordered]


def _matching_lines(
    listed: TakedownList, lines: list[bytes], block: FieldBlock
) -> Iterator[tuple[bytes, Booleans]]:
    """Halve the lines until each part matches nothing or is one line, since few of them match."""
    try:
        values = Listed.of(read_lines(lines, listed.match, listed.file.error), listed.match)
        rows = Matcher(listed.field, [], [values]).judge(block).matches
    except DataError:  # a title, which is known as one only above the other lines
        rows = np.full(len(block.codes), len(lines) > 1)
    if rows.any() and len(lines) == 1:
        yield lines[0], rows
    elif rows.any():
        yield from _matching_lines(listed, lines[: len(lines) // 2], block)
        yield from _matching_lines(listed, lines[len(lines) // 2 :], block)

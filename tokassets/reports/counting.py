"""The two passes of a run's report, on the workers: over its shards, and then over its uses."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tokassets.base.arrays import Integers, Records
from tokassets.mixtures.candidates import Candidates
from tokassets.mixtures.field_origins import is_derived
from tokassets.mixtures.filters.conditions import ConditionFilter
from tokassets.mixtures.manifest import sums_by
from tokassets.mixtures.match_keys import are_among, text_keys
from tokassets.mixtures.usage import USE, USE_TIME, origin_keys
from tokassets.reading.stream import ShardEntry
from tokassets.reading.text_hashes import with_hashes
from tokassets.reports.breakdown import Breakdown, pruned
from tokassets.reports.row_fields import field_links
from tokassets.reports.stages import UsesFile
from tokassets.shards.annotations import AnnotatedShard, ShardKey
from tokassets.store.annotations import AnnotationLink
from tokassets.store.files import Store
from tokassets.store.manifest import read_listed
from tokassets.store.shard_file import Shard

BY_SOURCE = "source"
MOST_TIMES = 10_000  # steps that are told for one list in one stage
LISTED = np.dtype([("hash_high", "<u8"), ("hash_low", "<u8")])
Links = Mapping[str, AnnotationLink]


@dataclass(frozen=True)
class ReportJob:
    store: Store
    breakdowns: Sequence[Breakdown]
    takedowns: Sequence[ConditionFilter]  # prepared
    keeps_values: bool  # of listed documents, for the count of each line

    def fields_of(self, source: str) -> list[str]:
        fields = [one.fields[source] for one in self.breakdowns if source in one.fields]
        fields += [one.value.field for one in self.lists_for(source) if not one.value.is_trace]
        return [*dict.fromkeys(fields)]

    def lists_for(self, source: str) -> list[ConditionFilter]:
        return [one for one in self.takedowns if not one.sources or source in one.sources]


@dataclass(frozen=True)
class PoolShard:
    entry: ShardEntry
    rows: AnnotatedShard
    tokenizer: str  # its folder
    markers: int  # that each text takes
    is_latest: bool  # it is in the last pool that has its source
    links: Links  # of the fields that are not its rows' own


@dataclass
class TokenCounts:
    """Tokens by source and by each breakdown's labels. Each adds up over tasks."""

    documents: int = 0
    by: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def add(self, job: ReportJob, documents: Candidates, tokens: Integers) -> None:
        self.by[BY_SOURCE][documents.source] += int(tokens.sum())
        for one in job.breakdowns:
            self.by[one.name].update(one.tokens(documents, tokens))
            self.by[one.name] = pruned(self.by[one.name])

    def absorb(self, other: "TokenCounts") -> None:
        self.documents += other.documents
        for name, counts in other.by.items():
            self.by[name].update(counts)
            self.by[name] = pruned(self.by[name])


@dataclass
class Surveyed:
    """What some shards hold, read or not."""

    supply: TokenCounts = field(default_factory=TokenCounts)
    links: dict[ShardKey, Links] = field(default_factory=dict)
    dropped: Counter[tuple[str, str]] = field(default_factory=Counter)  # rows, by source and reason
    listed: dict[str, list[Records]] = field(default_factory=lambda: defaultdict(list))  # by field
    values: dict[tuple[str, int], list[str]] = field(
        default_factory=dict
    )  # by field and `hash_low`

    def absorb(self, other: "Surveyed") -> None:
        self.supply.absorb(other.supply)
        self.links |= other.links
        self.dropped += other.dropped
        self.values |= other.values
        for name, parts in other.listed.items():
            self.listed[name] += parts


def survey_shards(job: ReportJob, shards: list[PoolShard]) -> Surveyed:
    surveyed = Surveyed()
    for shard in shards:
        entry, opened = shard.entry, Shard.open(job.store, shard.entry)
        source = shard.rows.corpus.source
        own = [name for name in job.fields_of(entry.source) if not is_derived(name, source)]
        links = surveyed.links[entry.key] = {**field_links(shard.rows, own), **shard.links}
        index = opened.index()
        if lists := job.lists_for(entry.source):
            index = with_hashes(job.store, shard.tokenizer, entry, index)
        lengths = index["length"].astype(np.int64) + (0 if opened.footer.is_chat else shard.markers)
        documents = Candidates(job.store, entry, index, lengths, links)
        if shard.is_latest:
            surveyed.supply.add(job, documents, lengths)
            surveyed.dropped.update(
                {(entry.source, why): n for why, n in opened.footer.dropped.items()}
            )
        for one in (one for one in lists if one.value.is_trace or one.value.field in links):
            _note_listed(surveyed, one, documents, job.keeps_values)
    return surveyed


def _note_listed(
    surveyed: Surveyed, one: ConditionFilter, documents: Candidates, keeps_values: bool
) -> None:
    name, is_listed = one.value.field, one.matching(documents)
    listed = np.empty(int(is_listed.sum()), LISTED)
    for half in ("hash_high", "hash_low"):
        listed[half] = documents.index[half][is_listed]
    surveyed.listed[name].append(listed)
    start = 0
    for block, rows in documents.blocks(name) if keeps_values and not one.value.is_trace else ():
        for place in np.flatnonzero(is_listed[start : start + len(rows)]).tolist():
            key = name, int(documents.index["hash_low"][start + place])
            labels = [*map(block.label, block.items_of(rows[place]).tolist())]
            surveyed.values[key] = [*dict.fromkeys([*surveyed.values.get(key, ()), *labels])]
        start += len(rows)


@dataclass
class ListedRead:
    """What one stage read of the texts that the lists on one field name."""

    texts: set[int] = field(default_factory=set)  # their `hash_low`
    tokens: int = 0
    times: set[int] = field(default_factory=set)  # steps, samples or rows
    unchecked: int = 0  # documents whose field is no longer known

    def absorb(self, other: "ListedRead") -> None:
        self.texts |= other.texts
        self.tokens += other.tokens
        self.times = set(sorted(self.times | other.times)[:MOST_TIMES])
        self.unchecked += other.unchecked


@dataclass
class StageCounts:
    counts: TokenCounts = field(default_factory=TokenCounts)
    listed: dict[str, ListedRead] = field(default_factory=lambda: defaultdict(ListedRead))

    def absorb(self, other: "StageCounts") -> None:
        self.counts.absorb(other.counts)
        for name, read in other.listed.items():
            self.listed[name].absorb(read)


@dataclass(frozen=True)
class UsesTask:
    file: UsesFile
    links: Mapping[ShardKey, Links]
    listed: Mapping[str, str]  # by field, the scratch file of the texts that its lists name
    markers: int
    batch: int  # samples in a step


def count_uses(job: ReportJob, task: UsesTask) -> StageCounts:
    store, file, result = job.store, task.file, StageCounts()
    contents = [read_listed(store, file.folder, *item) for item in file.files.items()]
    uses = np.frombuffer(contents[0], USE)
    times = np.frombuffer(contents[1], USE_TIME) if contents[1:] else np.zeros(len(uses), USE_TIME)
    tokens = (uses["length"].astype(np.int64) + times["is_ended"]) * uses["times"]
    for name, listed in task.listed.items():
        is_listed = are_among(text_keys(uses), text_keys(np.frombuffer(store.read(listed), LISTED)))
        steps = np.unique(times["sample"][is_listed] // task.batch)[:MOST_TIMES]
        texts = set(uses["hash_low"][is_listed].tolist())
        result.listed[name] = ListedRead(texts, int(tokens[is_listed].sum()), {*steps.tolist()})
    origins, owners = np.unique(uses["origin"], return_inverse=True)
    by_origin = sums_by(owners, tokens, len(origins))
    of_documents = sums_by(owners, uses["length"].astype(np.int64) * uses["times"], len(origins))
    is_counted = np.zeros(len(origins), np.bool_)  # a validation may have a file's earlier shard
    for entry in file.shards if len(uses) else ():
        shard = Shard.open(store, entry)
        index = shard.index()
        rows = np.empty(len(index), [("row", "<u8")])
        rows["row"] = index["row"].astype(np.uint64) + np.uint64(entry.first_row)
        keys = origin_keys([entry]).of(rows, 0)
        places = np.minimum(origins.searchsorted(keys), len(origins) - 1)
        is_read = (origins[places] == keys) & ~is_counted[places]
        is_counted[places[is_read]] = True
        index, places, links = index[is_read], places[is_read], task.links.get(entry.key, {})
        lengths = index["length"].astype(np.int64) + (0 if shard.footer.is_chat else task.markers)
        result.counts.documents += int((-(-of_documents[places] // lengths)).sum())
        if len(index):
            result.counts.add(
                job, Candidates(store, entry, index, lengths, links), by_origin[places]
            )
        for name in {
            one.value.field for one in job.lists_for(entry.source) if not one.value.is_trace
        }:
            result.listed[name].unchecked += 0 if name in links else len(index)
    return result

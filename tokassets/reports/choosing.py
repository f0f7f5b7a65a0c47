"""Chooses documents at random: of some shards or a mixture, by conditions, buckets and reasons."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tokassets.base.arrays import Integers, Records
from tokassets.base.errors import DataError
from tokassets.base.printable import some
from tokassets.compute.pool import grouped
from tokassets.compute.shuffle import Dealer, Group, shuffle
from tokassets.mixtures.candidates import Frames, PoolReader, ShardSlice
from tokassets.mixtures.distribution import Presence
from tokassets.mixtures.fields import FieldsDetails, details_of, field_figures
from tokassets.mixtures.filters.conditions import ConditionFilter
from tokassets.mixtures.settings import POOLED_BUCKET, FieldRule, Mixture
from tokassets.mixtures.text_lists import IndexFile
from tokassets.reading.gather import Framing
from tokassets.reading.origins import RowKeys
from tokassets.reading.spans import joined
from tokassets.reports.browser import Browser
from tokassets.shards.annotations import links_of
from tokassets.sources.conditions import Condition
from tokassets.sources.file_settings import MEASURED_FIELDS
from tokassets.sources.lists import NamedFile
from tokassets.store.files import Store
from tokassets.store.scratch import scratch_folder

_CHUNK = 500_000  # documents of the shards that one task looks at
_DOCUMENT = np.dtype([("row", "<u8"), ("shard", "<u4"), ("bucket", "<u4")])
# `bucket` is its place among a mixture's, or for one that was left out its place in the record.
CHOSEN = np.dtype([*_DOCUMENT.descr, ("key", "<u8")])


class Selection(NamedTuple):
    most: int
    where: Mapping[str, Condition]
    seed: int = 0


def choose_documents(
    browser: Browser,
    query: Selection,
    among: Records | list[IndexFile] | None,
    buckets: Collection[int] | None = None,
) -> Records:
    """Return up to `query.most` records of `CHOSEN`, in random order.

    They are `among` some records of `LEFT_OUT`, those of some `buckets` in a mixture's files, or
    all of the pool.
    """
    store, pool, entries = browser.store, browser.pool, browser.entries
    places = browser.pooled if among is None else range(len(entries))
    mixture = Mixture(sources=[POOLED_BUCKET]).model_copy(update={"keep": query.where})
    rules = mixture.rules()
    ensured = (
        browser.ensure([r.field for r in rules if not r.is_trace], places, field_figures)
        if rules
        else []
    )
    _require_present(details_of([], [done.summary for done in ensured]))
    links = links_of(shard for done in ensured for shard in done.shards)
    framing = (
        browser.mixture.settings.framing
        if browser.mixture
        else Framing(browser.frozen.dtype, None, None, False)
    )
    unmarked = {shard.corpus.name for shard in browser.shards if shard.summary.is_chat}
    frames = Frames(store, framing, unmarked, browser.frozen.folder if rules else None)
    tasks = grouped(
        [
            ShardSlice(n, entries[n], 0, entries[n].documents, links.get(entries[n].key, {}))
            for n in places
        ],
        [entries[n].documents + 1000 for n in places],
        _CHUNK,
    )
    with scratch_folder(store) as scratch:
        reader = PoolReader(
            pool, frames, scratch, [entries[n] for n in browser.pooled], links, _CHUNK
        )
        filters = _prepared(browser, rules, reader)
        groups: Sequence[Group | None] = [None] * len(tasks)
        if among is not None:
            firsts = np.array([task[0].place for task in tasks])
            deal, parts = (
                partial(_deal_documents, store, firsts, buckets),
                among if isinstance(among, list) else [among],
            )
            groups = shuffle(pool, store, f"{scratch}/among", _DOCUMENT, deal, parts).groups(
                len(tasks)
            )
        choose = partial(_choose, frames, filters, query.most, query.seed)
        return _first(
            joined(pool.map(choose, [*zip(tasks, groups, strict=True)]), CHOSEN), query.most
        )


def _require_present(figures: FieldsDetails) -> None:
    by_field: dict[str, Presence] = defaultdict(Presence)
    for name, presence in (item for one in figures.presence.values() for item in one.items()):
        by_field[name] += presence
    for name, presence in by_field.items():
        if presence.rows and presence.lacking == presence.rows:
            known = some([*presence.others, *MEASURED_FIELDS], 30)
            raise DataError(f"No row has the field {name!r}. The rows have: {known}.")


def _prepared(
    browser: Browser, rules: list[FieldRule], reader: PoolReader
) -> list[ConditionFilter]:
    folder, sources = browser.project.folder, [*{entry.source for entry in browser.entries}]
    filters = [
        ConditionFilter(
            rule,
            None,
            sources,
            {one: NamedFile.read(one.file, folder) for one in rule.files.values()},
        )
        for rule in rules
    ]
    return ConditionFilter.prepared(filters, reader)


def _deal_documents(
    store: Store,
    firsts: Integers,
    buckets: Collection[int] | None,
    dealer: Dealer,
    part: Records | IndexFile,
) -> None:
    given = part.documents(store) if isinstance(part, IndexFile) else part
    documents = np.empty(len(given), _DOCUMENT)
    documents["row"], documents["shard"] = given["row"], given["shard"]
    documents["bucket"] = given["bucket"] if isinstance(part, IndexFile) else np.arange(len(given))
    if buckets is not None:
        documents = documents.compress(np.isin(documents["bucket"], [*buckets]))
    dealer.deal(documents, firsts.searchsorted(documents["shard"], "right") - 1)


def _choose(
    frames: Frames,
    filters: list[ConditionFilter],
    count: int,
    seed: int,
    task: tuple[list[ShardSlice], Group | None],
) -> Records:
    parts, group = task
    among, chosen = None if group is None else group.read(), np.empty(0, CHOSEN)
    for part in parts:
        listed = None if among is None else among.compress(among["shard"] == part.place)
        if listed is not None and not len(listed):
            continue
        candidates = frames.open(part).candidates()
        found = np.zeros(len(candidates), CHOSEN)
        found["row"], found["shard"] = candidates.rows + part.entry.first_row, part.place
        is_wanted = np.full(len(found), listed is None)
        if listed is not None:
            places = found["row"].searchsorted(listed["row"])
            is_wanted[places], found["bucket"][places] = True, listed["bucket"]
        for one in filters:
            one.check(candidates, is_wanted)
            is_wanted &= ~one.rejects(candidates)
        found = found.compress(is_wanted)
        found["key"] = RowKeys(f"sample {seed}", [(part.entry.source, part.entry)]).of(found, 0)
        chosen = _first(joined([chosen, found], CHOSEN), count)
    return chosen


def _first(chosen: Records, count: int) -> Records:
    return chosen.take(np.argsort(chosen["key"], kind="stable")[:count])

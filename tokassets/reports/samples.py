"""What `tokassets sample` shows: documents with their places, their texts and their fields."""

from collections import Counter, defaultdict
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from tokassets.base.arrays import Records, starts_of
from tokassets.base.errors import DataError, RecipeError
from tokassets.base.printable import some
from tokassets.base.randomness import derive_seed, random_keys
from tokassets.base.settings import no_such
from tokassets.mixtures.left_out import NEAR_DUPLICATE
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.mixtures.text_lists import SplitTexts
from tokassets.reading.stream import ShardEntry
from tokassets.reports.browser import Browser
from tokassets.reports.choosing import Selection, choose_documents
from tokassets.shards.annotations import AnnotatedShard
from tokassets.shards.measured import OWN_MEASURES, measure_documents
from tokassets.shards.originals import OriginalPiece
from tokassets.sources.fields import MISSING, cleaned, look_up
from tokassets.sources.file_settings import COPIES, TOKENS
from tokassets.sources.pieces import BadRow
from tokassets.sources.reader import Corpus, PieceReader
from tokassets.store.manifest import Ledger
from tokassets.store.shard_file import Shard
from tokassets.tokenizers.frozen import Frozen

MOST_TOKENS = 1 << 17  # of one text
_MOST_COUNTED = 5_000_000  # documents
SampledDocument = dict[str, Any]


def sample_of_pool(browser: Browser, query: Selection) -> list[SampledDocument]:
    return _described(browser, query, choose_documents(browser, query, None))


def sample_of_split(
    browser: Browser, mixture: MixtureManifest, query: Selection, split: str, bucket: str | None
) -> list[SampledDocument]:
    if split not in mixture.details.splits:
        raise RecipeError(f"In this mixture, {no_such('split', split, mixture.details.splits)}")
    names = mixture.table(browser.store).bucket_names
    buckets = [n for n, name in enumerate(names) if bucket in (None, name, name.partition("/")[0])]
    if not buckets:
        raise RecipeError(f"In this mixture, {no_such('bucket', bucket or '', names)}")
    chosen = choose_documents(browser, query, SplitTexts(mixture, [split]).files, buckets)
    samples = _described(browser, query, chosen)
    return [one | {"bucket": names[n]} for one, n in zip(samples, chosen["bucket"], strict=True)]


def require_reason(reason: str, ledger: Ledger) -> None:
    if reason not in ledger.dropped:
        lines = some([*ledger.dropped], 30) or "none"
        raise RecipeError(f"Nothing was left out as {reason!r}. The ledger's lines are: {lines}.")


def sample_of_left_out(
    browser: Browser, mixture: MixtureManifest, query: Selection, reason: str
) -> list[SampledDocument]:
    require_reason(reason, mixture.ledger)
    if reason not in mixture.details.left_out:
        if mixture.format_version < 4:
            raise DataError("An earlier release built this mixture, and recorded only its counts.")
        return []
    left_out = mixture.left_out(browser.store, reason)
    chosen = choose_documents(browser, query, left_out)
    samples = _described(browser, query, chosen)
    if reason == NEAR_DUPLICATE and browser.clusters:
        for sample, record in zip(samples, left_out[chosen["bucket"]], strict=True):
            entry, row = (
                browser.clusters.details.compared[record["kept_shard"]],
                int(record["kept_row"]),
            )
            sample["kept"] = _place(entry, row)
            sample["similarity"] = float(record["similarity"])
    return samples


def _place(entry: ShardEntry, row: int) -> SampledDocument:
    path, number = entry.origin(row)
    return {"source": entry.source, "file": path, "row": number}


def _described(browser: Browser, query: Selection, chosen: Records) -> list[SampledDocument]:
    documents: list[tuple[int, int]] = chosen[["shard", "row"]].tolist()
    rows: dict[int, list[int]] = defaultdict(list)
    for place, row in sorted(documents):
        rows[place].append(row)
    tasks = [(browser.shards[place], of_shard) for place, of_shard in rows.items()]
    seconds = sum(shard.summary.raw_bytes for shard, _ in tasks) / 1e8
    read = browser.pool.for_job_of(seconds).map(_read, tasks)
    by_place = dict(zip(sorted(documents), chain(*read), strict=True))
    samples = [
        _place(browser.entries[place], row) | by_place[place, row] for place, row in documents
    ]

    if documents and (COPIES in query.where or is_cheap_to_count(browser)):
        for sample, values in zip(samples, browser.values([COPIES], documents), strict=True):
            sample["fields"] |= values
    with suppress(DataError):  # the attached files do not fit, or no longer do
        _add_attached(browser, samples, documents)
    return samples


def _add_attached(
    browser: Browser, samples: list[SampledDocument], documents: list[tuple[int, int]]
) -> None:
    for source, names in browser.attached_fields().items():
        own = [place for place, sample in enumerate(samples) if sample["source"] == source]
        values = browser.values(names, [documents[place] for place in own])
        for place, of_document in zip(own, values, strict=True):
            samples[place]["fields"] |= of_document


def is_cheap_to_count(browser: Browser) -> bool:
    """Say whether `measured.copies` is worth showing unasked: it is there, or takes seconds."""
    is_named = browser.mixture is not None and COPIES in str(browser.mixture.settings.plain())
    documents = sum(entry.documents + 1000 for entry in browser.entries)
    return is_named or documents <= _MOST_COUNTED


def measures_of(frozen: Frozen, shard: Shard, offset: int, length: int) -> dict[str, float]:
    """Return the measured fields that one document's own tokens give."""
    lengths = np.array([length])
    measures = {
        n: measure_documents(n, frozen, shard, offset, lengths)[0].item() for n in OWN_MEASURES
    }
    return measures | {TOKENS: length}


def _read(task: tuple[AnnotatedShard, list[int]]) -> list[SampledDocument]:
    """Return the text and the fields of some ascending rows. Those of a changed file are lost."""
    shard, rows = task
    first_row, own = shard.summary.first_row, dict[int, dict[str, Any]]()
    with suppress(DataError, OSError):
        original = OriginalPiece(shard.corpus, shard.piece, first_row)
        own = dict(original.rows(original.reader(), set(rows)))
    opened, samples = shard.open(), []
    index = opened.index()
    starts = starts_of(index["length"])
    for row, at in zip(
        rows,
        index["row"].searchsorted(np.array(rows, np.uint64) - np.uint64(first_row)),
        strict=True,
    ):
        offset, length = int(starts[at]), int(index["length"][at])
        text = shard.frozen.decode(opened.ids(offset, offset + min(length, MOST_TOKENS)).tolist())
        fields = _without_content(own.get(row, {}), shard.corpus)
        samples.append(
            {"text": text, "fields": fields | measures_of(shard.frozen, opened, offset, length)}
        )
    return samples


def _without_content(row: dict[str, Any], corpus: Corpus) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name not in corpus.content_fields}


def sample_of_lost_rows(browser: Browser, query: Selection, reason: str) -> list[SampledDocument]:
    """Return rows of a source that gave no document. They come from as few shards as will do."""
    if query.where:
        raise RecipeError("--where judges documents, and these rows gave none. Remove it.")
    shards = [shard for shard in browser.shards if shard.summary.dropped.get(reason)]
    shards.sort(key=lambda shard: derive_seed(query.seed, shard.summary.fingerprint))
    samples: list[SampledDocument] = []
    for shard in shards:
        if len(samples) < query.most:
            samples += _lost_rows(shard, reason, query.most - len(samples), query.seed)
    return samples


def _lost_rows(shard: AnnotatedShard, reason: str, most: int, seed: int) -> list[SampledDocument]:
    opened, reader = shard.open(), PieceReader(shard.corpus, shard.piece)
    rows, before = {reject["row"] for reject in opened.rejects()}, Counter[str]()
    unexplained = set(range(opened.footer.rows)) - set(opened.index()["row"].tolist()) - rows
    rows = rows if reason == "malformed" else set()
    for row, document in reader.documents():
        if document is None:
            unexplained.discard(row)
            rows |= {row} if reader.dropped[reason] > before[reason] else set()
            before = reader.dropped.copy()
    listed = np.array(sorted(rows or unexplained), np.int64)  # else an encoder refused them
    wanted = set(listed[np.argsort(random_keys(seed, listed))[:most]].tolist())
    whole, samples = OriginalPiece(shard.corpus, shard.piece, 0).reader(), []
    for row, record in enumerate(whole.records()):
        if row in wanted:
            path, number = shard.summary.origin(shard.summary.first_row + row)
            fields = cleaned(record, Counter()) if isinstance(record, dict) else {}
            content = [look_up(fields, name) for name in shard.corpus.content_fields]
            text = "\n".join(str(value) for value in content if value not in (None, MISSING))
            place = {"source": shard.corpus.name, "file": path, "row": number}
            text = record.raw if isinstance(record, BadRow) else text
            samples.append(place | {"text": text, "fields": _without_content(fields, shard.corpus)})
    return samples

"""The profile of a source's tokens: each field's distribution, with texts from along it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import numpy as np

from tokassets.base.errors import DataError
from tokassets.continuation.builds import Build
from tokassets.mixtures.candidates import Candidates
from tokassets.mixtures.distribution import Distribution
from tokassets.mixtures.examples import excerpt_of
from tokassets.mixtures.fields import FieldFigures, field_figures, summed
from tokassets.reports.browser import Browser
from tokassets.reports.counting import BY_SOURCE
from tokassets.reports.page import Excerpts, Heading, PagePart, PageTable, Paragraph
from tokassets.reports.row_fields import fields_in, first_rows
from tokassets.shards.annotations import LinkedShard, Wanted
from tokassets.shards.stage import entry_of
from tokassets.sources.file_settings import BYTES_PER_TOKEN, COPIES, MOJIBAKE, REPETITION, TOKENS

_MOST_FIELDS = 24  # that it finds by itself
_ROWS_OF_MANY = 6  # of a field whose values are nearly all different
_MEANINGS = {
    TOKENS: "Each document's length, without markers.",
    COPIES: "How many documents of the source have the very same text.",
    REPETITION: "The share of a document that is a few tokens, again and again. Spam is high.",
    MOJIBAKE: "The share of its bytes that were decoded with the wrong encoding.",
    BYTES_PER_TOKEN: "Base64, and what the tokenizer does not know are low.",
}


@dataclass
class FieldProfile:
    distribution: Distribution
    values: dict[str, int]  # tokens, of up to a thousand
    texts: list[str]  # of the distribution's examples


@dataclass
class Profile:
    key: str
    source: str
    documents: int
    tokens: int
    text_bytes: int
    dropped: dict[str, int]  # rows, by reason
    fields: dict[str, FieldProfile]


def profile_of(browser: Browser, build: Build, by: Sequence[str]) -> Profile:
    """Measure the documents of one source's tokens. `by` adds fields that its first rows lack."""
    source, written = build.key.rpartition("/")[2], build.manifest.ledger.written
    readable = [shard for shard in browser.shards if shard.parts]
    content = readable[0].corpus.content_fields if readable else []
    found = [name for name in fields_in(first_rows(readable)) if name not in content]
    found = [*browser.attached_fields().get(source, ()), *found][:_MOST_FIELDS]
    names = [*dict.fromkeys([*_MEANINGS, *(name for name in by if name != BY_SOURCE), *found])]
    ensured = browser.ensure(names, browser.pooled, _figures_and_bytes)
    figures = summed(done.summary[0] for done in ensured)
    shards, fields = {entry.key: entry for entry in browser.entries}, {}
    for name in names if written.rows else ():
        tally, presence = figures[source, name]
        if name in by and presence.lacking == presence.rows:
            raise DataError(f"No row of {source!r} has the field {name!r}. Check its spelling.")
        distribution = tally.distribution()
        texts = [
            excerpt_of(browser.store, browser.frozen, shards[one.shard], one.row)
            for one in distribution.examples
        ]
        fields[name] = FieldProfile(distribution, dict(tally.values.most_common()), texts)
    dropped = {why: amount.rows for why, amount in build.manifest.ledger.dropped.items()}
    text_bytes = round(sum(done.summary[1] for done in ensured))
    return Profile(build.name, source, written.rows, written.tokens, text_bytes, dropped, fields)


def _figures_and_bytes(task: list[Wanted], linked: list[LinkedShard]) -> tuple[FieldFigures, float]:
    """Return the figures of some shards, and the bytes of their texts, to a part in 1,000."""
    total = 0.0
    for (shard, _), links in zip(task, linked, strict=True):
        index = shard.open().index()
        entry = entry_of(shard.corpus.name, shard.summary)
        documents = Candidates(
            shard.store, entry, index, index["length"].astype(np.int64), links.links
        )
        total += float(documents.numbers(BYTES_PER_TOKEN) @ documents.lengths)
    return field_figures(task, linked), total


def profile_figures(profiles: Sequence[Profile]) -> dict[str, Any]:
    """Return what `--json` prints. The totals count each source once, by its first key."""
    firsts = [*{one.source: one for one in reversed(profiles)}.values()][::-1]
    by: dict[str, Counter[str]] = defaultdict(Counter)
    for one in firsts:
        by[BY_SOURCE][one.source] = one.tokens
        for name, field in one.fields.items():
            by[name].update(field.values)
    return {
        "tokens": sum(one.tokens for one in firsts),
        "documents": sum(one.documents for one in firsts),
        "stages": [],
        "by": by,
        "profiles": [
            vars(one)
            | {"fields": {name: _field_figures(field) for name, field in one.fields.items()}}
            for one in profiles
        ],
    }


def _field_figures(field: FieldProfile) -> dict[str, Any]:
    pairs = zip(field.distribution.examples, field.texts, strict=True)
    examples = [{"value": one.label, "text": text} for one, text in pairs]
    return vars(field.distribution) | {"examples": examples}


def profile_page(profiles: Sequence[Profile]) -> list[PagePart]:
    parts: list[PagePart] = [_side_by_side(profiles)]
    parts.append(
        Paragraph(
            "Shares are of tokens. To read more documents, run `tokassets sample KEY --where "
            "'FIELD: {above: N}'`. To leave them out, give a mixture that condition under `drop`."
        )
    )
    for profile in profiles:
        parts.append(Heading(2, profile.key))
        if profile.dropped:
            lost = ", ".join(f"{count:,} {why}" for why, count in profile.dropped.items())
            parts.append(Paragraph(f"Rows that gave no document: {lost}."))
        for name, field in profile.fields.items():
            parts.append(Heading(3, name))
            parts += [Paragraph(_MEANINGS[name])] if name in _MEANINGS else []
            parts += _of_numbers(field) if field.distribution.histogram else _of_values(field)
    return parts


def _side_by_side(profiles: Sequence[Profile]) -> PageTable:
    firsts = {one.source: one.tokens for one in reversed(profiles)}
    rows = []
    for one in profiles:
        single = one.fields[COPIES].values.get("1", 0) if one.fields else 0
        rows.append(
            [
                one.key,
                f"{one.documents:,}",
                f"{one.tokens:,}",
                f"{one.text_bytes / max(1, one.tokens):.2f}",
                f"{1 - single / max(1, one.tokens):.1%}",
                f"{one.tokens / max(1, firsts[one.source]):.1%}",
            ]
        )
    header = [
        "Key",
        "Documents",
        "Tokens",
        "Bytes a token",
        "With a copy",
        "Of the first tokenizer's",
    ]
    columns = len(header) - (len(firsts) == len(profiles))
    return PageTable(
        header[:columns],
        [row[:columns] for row in rows],
        bars=[p.tokens for p in profiles] if profiles[1:] else (),
    )


def _share(tokens: float, distribution: Distribution) -> str:
    return f"{tokens / max(1, distribution.tokens):.2%}"


def _of_numbers(field: FieldProfile) -> Iterator[PagePart]:
    distribution = field.distribution
    lows = [f"{low:,.8g}" for low, _ in distribution.histogram]
    names = [*(f"{low} to under {high}" for low, high in pairwise(lows)), f"{lows[-1]} and up"]
    sizes = [tokens for _, tokens in distribution.histogram]
    if (rest := distribution.tokens - sum(sizes)) > 0:
        names, sizes = [*names, "(no number)"], [*sizes, rest]
    rows = [[name, _share(size, distribution)] for name, size in zip(names, sizes, strict=True)]
    yield PageTable(["Value", "Share"], rows, bars=sizes)
    pairs = zip(distribution.examples, field.texts, strict=True)
    yield Excerpts(
        ["Value", "Share below"],
        [[one.label, f"{one.share_below:.2%}", text] for one, text in pairs],
    )


def _of_values(field: FieldProfile) -> Iterator[PagePart]:
    distribution, values = field.distribution, field.distribution.values
    texts = dict(zip((one.label for one in distribution.examples), field.texts, strict=True))
    if not distribution.is_whole and sum(values.values()) < distribution.tokens / 4:
        yield Paragraph("It has many different values. These have the most tokens.")
        values = dict(islice(values.items(), _ROWS_OF_MANY))
    rows = [
        [value, _share(tokens, distribution), texts.get(value, "")]
        for value, tokens in values.items()
    ]
    yield Excerpts(["Value", "Share"], rows, [*values.values()])

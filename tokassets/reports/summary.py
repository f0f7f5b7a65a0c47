"""A run's figures as a page.

The headings are those of the European Commission's template for the public summary of training
content. What the store cannot know is left open, and marked.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from tokassets.base.printable import some
from tokassets.base.settings import as_list
from tokassets.reports.breakdown import OTHER
from tokassets.reports.counting import BY_SOURCE
from tokassets.reports.page import Heading, PagePart, PageTable, Paragraph, StackedShares, ToFill
from tokassets.reports.run import RunFigures
from tokassets.sources.values import NULL_LABEL

_MOST_ROWS = 25
_MOST_TIMES_SHOWN = 30
_NOT_STATED = "not stated"
_REASONS = {
    "not_selected": "Not needed for the size",
    "already_read": "Read by an earlier stage",
    "partly_read": "Begun by an earlier stage, and not cut",
    "short_remainder": "Remainder below the least length",
    "duplicate": "Copy of another document",
    "near_duplicate": "Near copy of another document",
    "contaminated": "Holds an item of a benchmark",
    "excluded": "Text of an excluded source or split",
    "copy_of_holdout": "Text of the validation",
    "copy_of_listed": "Copy of a document on a takedown list",
    "too_short": "Too short",
    "too_long": "Too long",
    "no_bucket": "Taken by no bucket",
    "filtered": "By the source's conditions",
}
_OTHER_SOURCES = {
    "2.2. Private non-publicly available datasets obtained from third parties": (
        "Which sources were licensed or otherwise obtained from third parties."
    ),
    "2.3. Data crawled and scraped from online sources": (
        "Which sources you crawled, with which crawler, how it behaved, and when."
    ),
    "2.4. User data": "Whether any source comes from users of your models or services.",
    "2.5. Synthetic data": "Which sources a model wrote, and which model.",
    "2.6. Other sources of data": "Any source that fits none of the above.",
}


def summary_of_run(run: RunFigures) -> list[PagePart]:
    return [*_overview(run), *_general(run), *_data_sources(run), *_processing(run)]


def _overview(run: RunFigures) -> Iterator[PagePart]:
    whole = [stage["name"] for stage in run.stages if stage["is_whole"]]
    yield Paragraph(
        f"The run has {run.tokens:,} tokens of {run.documents:,} documents, repeats included, in "
        f"{len(run.stages):,} {'stages' if run.stages[1:] else 'stage'}. Each stage counts as far "
        "as it was read, and a document each time that any of it was."
        + (f" Counted to the end: {some(whole)}." if whole else "")
    )
    rows = [
        [
            stage["name"],
            f"{stage['documents']:,}",
            f"{stage['tokens']:,}",
            _share(stage["tokens"], run),
        ]
        for stage in run.stages
    ]
    bars = [stage["tokens"] for stage in run.stages]
    yield PageTable(["Stage", "Documents", "Tokens", "Share"], rows, bars=bars)
    yield StackedShares(
        [(stage["name"], stage["sources"]) for stage in run.stages], [*run.by[BY_SOURCE]]
    )


def _share(tokens: int, run: RunFigures) -> str:
    return f"{tokens / max(1, run.tokens):.2%}"


def _shares(
    title: str,
    tokens: Mapping[str, int],
    run: RunFigures,
    passes: Mapping[str, float] | None = None,
    others: str = "(all others)",
) -> PageTable:
    """Return a table of the first values, and one row for all the other tokens of the run."""
    shown = [*tokens.items()][:_MOST_ROWS]
    if rest := run.tokens - sum(count for _, count in shown):
        shown.append((others, rest))
    rows = [[_label(name), f"{count:,}", _share(count, run)] for name, count in shown]
    for row, (name, _) in zip(rows, shown, strict=True) if passes is not None else ():
        row.append(f"{passes[name]:.2f}" if passes and name in passes else "")
    header = [title, "Tokens", "Share", *(["Passes"] if passes is not None else [])]
    return PageTable(header, rows, bars=[count for _, count in shown])


def _label(value: str) -> str:
    return "(none)" if value == NULL_LABEL else value


def _general(run: RunFigures) -> Iterator[PagePart]:
    yield Heading(2, "1. General information")
    yield Heading(3, "1.1. Provider identification")
    yield ToFill("The provider's name and contact details, and any authorised representative's.")
    yield Heading(3, "1.2. Model identification")
    yield ToFill(
        "The model's name and version, what it was derived from, and when it was released."
    )
    yield Heading(3, "1.3. Modalities, overall training data size and other characteristics")
    size = "under 1 billion" if run.tokens < 10**9 else "1 billion to 10 trillion"
    size = "over 10 trillion" if run.tokens > 10**13 else size
    yield Paragraph(
        f"Text, {size} tokens. Passes are the tokens that were read, over all that the sources "
        "have before any filter."
    )
    for name, tokens in run.by.items():
        yield _shares("Source" if name == BY_SOURCE else name, tokens, run, run.passes[name])
    buckets = [
        [stage["name"], name, f"{tokens:,}", f"{stage['passes'][name]:.2f}"]
        for stage in run.stages
        for name, tokens in stage["buckets"].items()
    ]
    yield PageTable(["Stage", "Bucket", "Tokens", "Passes over its supply so far"], buckets, 2)
    yield from _dates(run)
    yield ToFill("The languages and the kinds of content, where no table above gives them.")


def _from_field(run: RunFigures, role: str) -> str:
    return some([f"{name}'s {found[role]}" for name, found in run.fields.items() if role in found])


def _dates(run: RunFigures) -> Iterator[PagePart]:
    days = [day for day in run.days if day[0].isdigit()]
    if not days:
        yield ToFill("When the data was collected. No source's rows have a date.")
        return
    yield Heading(4, "Dates")
    yield Paragraph(f"From {days[0][:10]} to {days[-1][-10:]}, by {_from_field(run, 'date')}.")
    years = Counter[str]()
    for day in reversed(days):
        years[day[:4]] += run.days[day]
    yield _shares("Year", years, run)


def _data_sources(run: RunFigures) -> Iterator[PagePart]:
    yield Heading(2, "2. List of data sources")
    yield Heading(3, "2.1. Publicly available datasets")
    rows = [
        [name, *_origin_and_licence(run.sources[name]), _share(tokens, run)]
        for name, tokens in run.by[BY_SOURCE].items()
        if name in run.sources
    ]
    yield PageTable(["Source", "Origin", "Licence", "Share"], rows, 3)
    yield ToFill(
        "These are all of the run's sources. Move those that are not public to 2.2 to 2.6."
    )
    if run.licences:
        yield Heading(4, "Licences of single documents")
        yield Paragraph(f"By {_from_field(run, 'licence')}.")
        yield _shares("Licence", run.licences, run)
    for heading, wanted in _OTHER_SOURCES.items():
        yield Heading(3, heading)
        yield ToFill(wanted)
        if heading.startswith("2.3") and run.domains:
            yield Heading(4, "The largest domains")
            yield Paragraph(f"By {_from_field(run, 'url')}, whoever crawled them.")
            named = {name: n for name, n in run.domains.items() if name not in (NULL_LABEL, OTHER)}
            yield _shares("Domain", named, run, others="(other domains, or no URL)")


def _origin_and_licence(source: dict[str, Any]) -> tuple[str, str]:
    origin = source["hub"] or source["url"] or "files"
    revision = f" at {source['revision'][:12]}" if source["revision"] else ""
    return f"{origin}{revision}", ", ".join(map(str, as_list(source["license"] or _NOT_STATED)))


def _processing(run: RunFigures) -> Iterator[PagePart]:
    yield Heading(2, "3. Data processing aspects")
    yield Heading(
        3, "3.1. Respect of reservation of rights from text and data mining exception or limitation"
    )
    yield ToFill("Which opt-outs were honoured as the data was collected, and how.")
    yield from _takedowns(run)
    yield Heading(3, "3.2. Removal of illegal content")
    yield ToFill(
        "Which of the filters below, and which before them, serve to remove illegal content."
    )
    yield Heading(4, "What was left out")
    yield Paragraph("These figures are of each whole mixture, however far it was read.")
    dropped = [(f"source {name}", one["dropped"]) for name, one in run.sources.items()]
    dropped += [(stage["name"], stage["dropped"]) for stage in run.stages]
    rows = [
        [where, _reason(why), f"{n:,}"] for where, counts in dropped for why, n in counts.items()
    ]
    yield PageTable(["Where", "Why", "Documents"], rows, 2) if rows else Paragraph("Nothing.")
    yield Heading(3, "3.3. Other information")
    yield from _benchmarks(run)
    yield from _validation(run)


def _reason(why: str) -> str:
    if why.partition(":")[0] in ("drop", "keep"):
        verb, _, field = why.partition(":")
        return f"{'Matches' if verb == 'drop' else 'Fails'} the condition on {field}"
    return _REASONS.get(why, why.replace("_", " "))


def _takedowns(run: RunFigures) -> Iterator[PagePart]:
    yield Heading(4, "Takedown lists")
    if not run.takedowns:
        yield Paragraph("The run has none.")
        return
    is_read = any(one["texts"] for one in run.takedowns)
    unchecked = sum(one["unchecked"] for one in run.takedowns)
    verdict = (
        "Texts that the lists now name were read before their ban."
        if is_read
        else ("No text that the lists name was read.")
    )
    if unchecked:
        verdict = verdict if is_read else "No text that the lists name is known to have been read."
        verdict += f" {unchecked:,} documents could not be checked, since their files have changed."
    yield Paragraph(f"{verdict} Exact copies count. Each stage's steps or rows count from 0.")
    rows = [
        [one["field"], one["stage"], _when(one), f"{one['texts']:,}", f"{one['tokens']:,}"]
        for one in run.takedowns
    ]
    yield PageTable(["Lists on", "Stage", "Read at", "Texts", "Tokens"], rows, 3)


def _when(read: dict[str, Any]) -> str:
    if not read["texts"]:
        return ""
    if read["at"] is None:
        return "not recorded"
    return f"{read['unit']}s {some([*map(str, read['at'])], _MOST_TIMES_SHOWN)}"


def _benchmarks(run: RunFigures) -> Iterator[PagePart]:
    yield Heading(4, "Benchmarks")
    figures = ("items", "too_short", "items_seen", "documents_dropped")
    rows = [
        [stage["name"], name, *(f"{checked[figure]:,}" for figure in figures)]
        for stage in run.stages
        for name, checked in stage["benchmarks"].items()
    ]
    if unchecked := [stage["name"] for stage in run.stages if not stage["benchmarks"]]:
        yield Paragraph(f"Checked against no benchmark: {some(unchecked)}.")
    if rows:
        header = [
            "Stage",
            "Benchmark",
            "Items",
            "Too short to judge",
            "Items seen",
            "Documents left out",
        ]
        yield PageTable(header, rows, 2)
        yield Paragraph("Paraphrases and translations were not looked for.")


def _validation(run: RunFigures) -> Iterator[PagePart]:
    yield Heading(4, "Validation")
    changed = [stage for stage in run.stages if stage["validation"]["removed"]]
    for stage in changed:
        removed, left = (
            sum(stage["validation"]["removed"].values()),
            stage["validation"]["documents"],
        )
        yield Paragraph(
            f"The validation changed at {stage['name']}: {removed:,} banned documents left it, and "
            f"{left:,} remain. Losses before and after do not compare."
        )
    if not changed:
        held = max(stage["validation"]["documents"] for stage in run.stages)
        yield Paragraph(
            f"{held:,} documents are held out, and none has left." if held else "None is held out."
        )

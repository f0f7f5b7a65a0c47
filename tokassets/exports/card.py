"""`README.md`: the short card of an export, with the run that it is a stage of."""

from collections import Counter
from collections.abc import Sequence

import orjson

from tokassets.base.markdown import as_markdown, markdown_table
from tokassets.exports.format import ExportManifest
from tokassets.exports.resolved import ResolvedExport

CARD = "README.md"
_CLOSING = (
    "Each source's own terms apply. `manifest.json` has every setting and checksum, and\n"
    "`croissant.json` the provenance; `tokassets verify FOLDER` checks a copy.\n"
)


def card_of(manifest: ExportManifest, summary: str, tags: Sequence[str] = ()) -> bytes:
    """Return the card. With `tags`, it has the header by which `datasets` finds the splits."""
    settings, rows, tokens = manifest.settings, Counter[str](), Counter[str]()
    for part in manifest.details.parts:
        rows[part.label] += part.stop - part.start
        tokens[part.label] += part.tokens
    sections = [_header(manifest, [*rows], tags)] if tags else []
    sections += [f"# {as_markdown(settings.name)}", summary]
    if earlier := settings.earlier_stages:
        sections.append(
            f"**This is stage {len(earlier) + 1} of a run**, and no account of what a model saw: "
            "see [the whole run](#the-whole-run)."
        )
    splits = ([label, f"{rows[label]:,}", f"{tokens[label]:,}"] for label in rows)
    sections += [markdown_table(["Split", "Rows", "Tokens"], splits)]
    sections += ["## Sources", _sources_table(settings)]
    if earlier:
        sections += ["## The whole run", *_whole_run(settings)]
    return "\n\n".join([*sections, _CLOSING]).encode()


def _header(manifest: ExportManifest, labels: list[str], tags: Sequence[str]) -> str:
    config = {
        "config_name": "default",
        # `load_dataset` keys its cache by this, so it cannot serve the rows of another build.
        "description": f"tokassets export {manifest.fingerprint}",
        "data_files": [{"split": label, "path": f"data/{label}-*"} for label in labels],
    }
    return f"---\nconfigs: {orjson.dumps([config]).decode()}\ntags: [{', '.join(tags)}]\n---"


def _sources_table(settings: ResolvedExport) -> str:
    shares = ["Share of this stage" if settings.earlier_stages else "Share of training tokens"]
    if any(source.trained_share is not None for source in settings.sources.values()):
        shares = ["Share of all tokens", "Share of trained tokens"]
    rows = (
        [
            name,
            source.hub or source.url or "files",
            source.revision or "",
            ", ".join(source.licenses) or "not stated",
            *(f"{share:.2%}" for share in (source.share, source.trained_share)[: len(shares)]),
        ]
        for name, source in settings.sources.items()
    )
    return markdown_table(["Source", "Origin", "Revision", "Licence", *shares], rows)


def _whole_run(settings: ResolvedExport) -> list[str]:
    own = {name: source.tokens * settings.epochs for name, source in settings.sources.items()}
    stages = [(stage.name, stage.sources) for stage in settings.earlier_stages]
    stages.append((f"{settings.name} (this export)", own))
    by_source = sum((Counter(sources) for _, sources in stages), Counter[str]())
    total = by_source.total()
    by_stage = ([name, f"{sum(sources.values()):,}"] for name, sources in stages)
    shares = (
        [name, f"{tokens:,}", f"{tokens / total:.2%}"] for name, tokens in by_source.most_common()
    )
    return [
        f"The run has {total:,} tokens: what was read of each earlier stage, and all of this one. "
        "`tokassets report` gives the full account.",
        markdown_table(["Stage", "Tokens"], by_stage),
        markdown_table(["Source", "Tokens", "Share of the run"], shares),
    ]

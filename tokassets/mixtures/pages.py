"""What the UI shows of a mixture: its tables and plots."""

import math
from collections import Counter
from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np

from tokassets.base.printable import spelled
from tokassets.mixtures.examples import excerpt_of, listed_examples
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.mixtures.usage import StageRead
from tokassets.recipe.pages import Markdown, Metadata, Table, code
from tokassets.store.files import Store

NAMED_BUCKETS = 8  # in a description or a legend
_FURTHEST_BUCKETS = 3
_MOST_RULES = 8  # whose texts are shown


def tables_of(manifest: MixtureManifest) -> Metadata:
    unit, splits = manifest.settings.unit, manifest.details.splits
    shares, supplies = [], []  # one table would be too wide for its page
    for bucket in manifest.settings.buckets:
        result = splits["train"].buckets[bucket.name]
        achieved = result.counted_in(unit)
        supply = manifest.details.supply[bucket.name]
        spent = manifest.details.spent.get(bucket.name, 0)
        shares.append(
            {
                "bucket": spelled(bucket.name),
                "requested": f"{float(Fraction(bucket.share)):.3%}",
                "achieved": f"{achieved / splits['train'].counted_in(unit):.3%}",
                unit: f"{achieved:,}",
            }
        )
        supplies.append(
            {
                "bucket": spelled(bucket.name),
                "supply": f"{supply:,}",
                "passes": f"{(achieved + spent) / max(1, supply):.2f}",
                "unused": f"{max(0, supply - spent - result.first_pass):,}",
                "miss": f"{result.miss:,}",
            }
        )
    sizes = {f"{name}_tokens": split.tokens for name, split in splits.items()}
    tops = [{"rule": n, "from": f"{least:.6g}"} for n, least in manifest.details.thresholds.items()]
    tables = {"shares": Table(shares), "supply": Table(supplies)}
    return sizes | tables | ({"thresholds": Table(tops)} if tops else {})


def texts_beside_thresholds(store: Store, manifest: MixtureManifest) -> Markdown | None:
    if not (edges := manifest.details.edges):
        return None
    name, table = f"previews/{manifest.fingerprint}-edges.json", manifest.table(store)
    if (text := store.recall(name, str)) is None:
        shards = {entry.key: entry for entry in manifest.pooled_shards(store)}
        sections = []
        for rule, examples in [*edges.items()][:_MOST_RULES]:
            texts = listed_examples(
                (
                    f"{one.label} {'passes' if edge.passes else 'is left out'}",
                    excerpt_of(store, table.tokenizer, shards[one.shard], one.row),
                )
                for edge in examples
                for one in [edge.example]
            )
            sections.append(f"{code(rule)}\n\n{texts}")
        store.remember(name, text := "\n\n".join(sections))
    return Markdown(text)


def draw_lengths(manifest: MixtureManifest, axes: Any) -> None:
    train = manifest.details.splits["train"]
    axes.set_title("Lengths of documents", loc="left")
    counts: dict[int, int] = {}
    for length, count in train.lengths:
        half_octave = int(2 * math.log2(length + 0.5))
        counts[half_octave] = counts.get(half_octave, 0) + count
    axes.bar([n / 2 for n in counts], list(counts.values()), width=0.46, align="edge")
    powers = range(min(counts) // 2, max(counts) // 2 + 2, 1 + (max(counts) - min(counts)) // 16)
    axes.set_xticks(powers, [f"{2 ** (n % 10)}{' KMG'[n // 10]}".strip() for n in powers])
    axes.set(xlabel="tokens", ylabel="documents", yscale="log", ylim=(0.5, None))


def draw_shares(manifest: MixtureManifest, axes: Any) -> None:
    """Draw each bucket's share.

    Many buckets are drawn against their weights, and only the furthest are named.
    """
    train, buckets = manifest.details.splits["train"], manifest.settings.buckets
    points = np.array([point for point in train.curve if sum(point)], dtype=float)
    along = 100 * points.sum(axis=1) / train.counted_in(manifest.settings.unit)
    shares = 100 * points / points.sum(axis=1, keepdims=True)
    weights = np.array([100 * float(Fraction(bucket.share)) for bucket in buckets])
    if len(buckets) <= NAMED_BUCKETS:
        axes.set_title("Shares along the stream", loc="left")
        for place, bucket in enumerate(buckets):
            [line] = axes.plot(along, shares[:, place], label=shortened(bucket.name))
            axes.axhline(weights[place], color=line.get_color(), linestyle=":")
        axes.set(xlabel="% of the stream (dotted: the weight)", ylabel="% so far", ylim=(0, None))
    else:
        axes.set_title(f"Shares of {len(buckets):,} buckets along the stream", loc="left")
        ratios = np.where(weights > 0, shares / np.maximum(weights, 1e-300), 1)
        axes.fill_between(along, ratios.min(axis=1), ratios.max(axis=1), color="0.85", label="all")
        for place in np.argsort(-abs(ratios - 1).mean(axis=0))[:_FURTHEST_BUCKETS]:
            axes.plot(along, ratios[:, place], label=shortened(buckets[place].name), linewidth=1)
        axes.axhline(1, color="0.3", linestyle=":")
        axes.set(
            xlabel="% of the stream (named: the furthest)", ylabel="so far ÷ weight", ylim=(0, 2)
        )
    _add_legend(axes)


def _largest(chain: list[StageRead]) -> list[str]:
    totals = sum((Counter(stage.tokens) for stage in chain), Counter[str]())
    return [name for name, _ in totals.most_common()]


def _mark_stages(chain: list[StageRead], axes: Any) -> list[int]:
    """Mark the stages. Return the token at which each begins, and then where the last ends."""
    from matplotlib.ticker import EngFormatter

    edges = [0, *accumulate(sum(stage.tokens.values()) for stage in chain)]
    for edge in edges[1:-1]:
        axes.axvline(edge, color="0.2", linewidth=1)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    names = " | ".join(shortened(stage.name) for stage in chain[-4:])
    axes.set(xlabel=f"tokens read: {'… | ' if len(chain) > 4 else ''}{names}", xlim=(0, edges[-1]))
    return edges


def _add_legend(axes: Any) -> None:
    axes.figure.subplots_adjust(right=0.76)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")


def draw_stage_shares(chain: list[StageRead], axes: Any) -> None:
    axes.set_title("Shares across stages", loc="left")
    edges, names = _mark_stages(chain, axes), _largest(chain)
    widths, below = np.diff(edges), np.zeros(len(chain))
    for name in names[:NAMED_BUCKETS]:
        shares = 100 * np.array([s.tokens.get(name, 0) for s in chain]) / np.maximum(widths, 1)
        axes.bar(edges[:-1], shares, widths, below, align="edge", label=shortened(name))
        below += shares
    if names[NAMED_BUCKETS:]:
        axes.bar(edges[:-1], 100 - below, widths, below, align="edge", color="0.85", label="others")
    axes.set(ylabel="% of the stage", ylim=(0, 100))
    _add_legend(axes)


def draw_stage_passes(chain: list[StageRead], axes: Any) -> None:
    axes.set_title("Passes across stages", loc="left")
    edges = _mark_stages(chain, axes)
    for place, name in enumerate(_largest(chain)):
        passes = [0.0]
        for stage in chain:
            passes.append(stage.passes.get(name, passes[-1]))
        look = (
            {"label": shortened(name)} if place < NAMED_BUCKETS else {"color": "0.85", "zorder": 1}
        )
        axes.plot(edges, passes, **look)
    axes.set(ylabel="passes so far", ylim=(0, None))
    _add_legend(axes)


def shortened(name: str, most: int = 16) -> str:
    """Return a name that is fit for a plot, where `$` would start a formula."""
    name = spelled(name).replace("$", "\N{FULLWIDTH DOLLAR SIGN}")
    return name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}"

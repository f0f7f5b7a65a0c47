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
from tokassets.recipe.pages import Markdown, Metadata, Table, code, plot_labels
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
        asked = manifest.details.asked.get(bucket.name, bucket.share)
        shares.append(
            {
                "bucket": spelled(bucket.name),
                "requested": f"{float(Fraction(asked)):.3%}",
                "achieved": f"{achieved / splits['train'].counted_in(unit):.3%}",
            }
        )
        supplies.append(
            {
                "bucket": spelled(bucket.name),
                unit: f"{achieved:,}",
                "supply": f"{supply:,}",
                "passes": f"{(achieved + spent) / max(1, supply):.2f}",
                "unused": f"{max(0, supply - spent - result.first_pass):,}",
                "miss": f"{result.miss:,}",
            }
        )
    sizes = {f"{name}_tokens": split.tokens for name, split in splits.items()}
    tops = [{"rule": n, "from": f"{least:.6g}"} for n, least in manifest.details.thresholds.items()]
    sources = [
        {"source": name, "share": f"{n / splits['train'].tokens:.3%}", "tokens": f"{n:,}"}
        for name, n in Counter(splits["train"].source_tokens).most_common()
    ]
    tables = {"shares": Table(shares), "sources": Table(sources), "supply": Table(supplies)}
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
        labels = plot_labels(bucket.name for bucket in buckets)
        axes.set_title("Shares along the stream", loc="left")
        for place, bucket in enumerate(buckets):
            [line] = axes.plot(along, shares[:, place], label=labels[bucket.name])
            axes.axhline(weights[place], color=line.get_color(), linestyle=":")
        axes.set(xlabel="% of the stream (dotted: the weight)", ylabel="% so far", ylim=(0, None))
    else:
        axes.set_title(f"Shares of {len(buckets):,} buckets along the stream", loc="left")
        ratios = np.where(weights > 0, shares / np.maximum(weights, 1e-300), 1)
        axes.fill_between(along, ratios.min(axis=1), ratios.max(axis=1), color="0.85", label="all")
        furthest = np.argsort(-abs(ratios - 1).mean(axis=0))[:_FURTHEST_BUCKETS]
        labels = plot_labels(buckets[place].name for place in furthest)
        for place in furthest:
            axes.plot(along, ratios[:, place], label=labels[buckets[place].name], linewidth=1)
        axes.axhline(1, color="0.3", linestyle=":")
        axes.set(
            xlabel="% of the stream (named: the furthest)", ylabel="so far ÷ weight", ylim=(0, 2)
        )
    add_legend(axes)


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
    labels = plot_labels(stage.name for stage in chain)
    names = " | ".join(labels[stage.name] for stage in chain[-4:])
    axes.set(xlabel=f"tokens read: {'… | ' if len(chain) > 4 else ''}{names}", xlim=(0, edges[-1]))
    return edges


def add_legend(axes: Any) -> None:
    axes.figure.subplots_adjust(right=0.76)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")


def draw_stage_shares(chain: list[StageRead], axes: Any) -> None:
    axes.set_title("Shares across stages", loc="left")
    edges, names = _mark_stages(chain, axes), _largest(chain)
    widths, below = np.diff(edges), np.zeros(len(chain))
    for name, label in plot_labels(names[:NAMED_BUCKETS]).items():
        shares = 100 * np.array([s.tokens.get(name, 0) for s in chain]) / np.maximum(widths, 1)
        axes.bar(edges[:-1], shares, widths, below, align="edge", label=label)
        below += shares
    if names[NAMED_BUCKETS:]:
        axes.bar(edges[:-1], 100 - below, widths, below, align="edge", color="0.85", label="others")
    axes.set(ylabel="% of the stage", ylim=(0, 100))
    add_legend(axes)


def draw_stage_passes(chain: list[StageRead], axes: Any) -> None:
    axes.set_title("Passes across stages", loc="left")
    edges, names = _mark_stages(chain, axes), _largest(chain)
    labels = plot_labels(names[:NAMED_BUCKETS])
    for name in names:
        points: list[tuple[int, float]] = []
        for stage, begin, end in zip(chain, edges, edges[1:], strict=False):
            if name in stage.passes or points:
                # Earlier stages may have read a bucket's documents under another name.
                before = stage.passes_before.get(name, points[-1][1] if points else 0)
                points += [(begin, before), (end, stage.passes.get(name, before))]
        look = {"label": labels[name]} if name in labels else {"color": "0.85", "zorder": 1}
        axes.plot(*zip(*points, strict=True), **look)
    axes.set(ylabel="passes so far", ylim=(0, None))
    add_legend(axes)

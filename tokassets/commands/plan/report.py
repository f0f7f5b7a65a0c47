"""`tokassets plan`: prints what a build would need and give."""

from contextlib import closing
from typing import Any

from tokassets.commands.plan.estimate import estimate_build
from tokassets.commands.terminal import in_bytes, in_time, print_json, scaled, tabulate, warn
from tokassets.compute.pool import LocalPool
from tokassets.mixtures.distribution import Distribution, summary_of
from tokassets.mixtures.settings import Mixture
from tokassets.mixtures.stage import MixtureStage
from tokassets.recipe.graph import Graph
from tokassets.sources.stage import SourceStage

_MOST_BUCKETS = 64
_MOST_VALUES = 12


def _ranged(low: int, high: int) -> str:
    return " to ".join(dict.fromkeys([scaled(low), scaled(high)]))


def _notable(buckets: dict[str, Any]) -> dict[str, Any]:
    """Return the buckets to show, in their order: of many, those that are read most often."""
    hardest = sorted(buckets, key=lambda name: (buckets[name]["enough"], -buckets[name]["passes"]))
    return {name: bucket for name, bucket in buckets.items() if name in hardest[:_MOST_BUCKETS]}


def _print_sources(sources: dict[str, Any], with_licences: bool) -> None:
    header = ["Source", "Files", "To read", "Documents", "Tokens"]
    if with_licences:
        header.append("Licence")
    rows = (
        [
            key,
            f"{source['files']:,}",
            in_bytes(source["bytes_to_read"]),
            _ranged(*source["documents_range"]),
            _ranged(*source["tokens_range"]),
            str(source["license"] or "not stated"),
        ]
        for key, source in sources.items()
    )
    tabulate(header, (row[: len(header)] for row in rows), right=header[1:5])


def _print_buckets(buckets: dict[str, Any], with_limits: bool) -> None:
    header = ["Bucket", "Weight", "Supply", "Need", "Passes", "Enough"]
    if with_limits:
        header.append("A limit that would do")
    shown = _notable(buckets)
    rows = (
        [
            label,
            f"{bucket['weight']:.1%}",
            _ranged(*bucket["supply_range"]),
            scaled(bucket["need"]),
            f"{bucket['passes']:.2f}",
            "yes" if bucket["enough"] else "maybe" if bucket["may_be_enough"] else "NO",
            ", ".join(
                f"{source}: {in_bytes(limit) if limit else 'all of it'}"
                for source, limit in bucket["limit_bytes"].items()
            ),
        ]
        for label, bucket in shown.items()
    )
    tabulate(header, (row[: len(header)] for row in rows), right=header[1:5])
    if hidden := len(buckets) - len(shown):
        print(f"and {hidden:,} more that need fewer passes, which --json lists.")


def _shaping_fields(mixture: Mixture) -> set[str]:
    """Return the fields whose spread decides a supply. Those that only a list judges do not."""
    fields = {rule.field for rule in mixture.rules() if not rule.files}
    return fields | {field for bucket in mixture.strata.values() for field in bucket.by or []}


def _print_fields(mixture: dict[str, Any], shaping: set[str]) -> None:
    rows = [
        [f"{source}.{field}", summary_of(Distribution(**spread), _MOST_VALUES)]
        for source, of_source in mixture["fields"].items()
        for field, spread in of_source.items()
        if field in shaping
    ]
    rows += [[rule, f"takes {least:.6g} and up"] for rule, least in mixture["thresholds"].items()]
    if rows:
        print()
        tabulate(["Field", "Of its source's tokens"], rows)


def print_plan(graph: Graph, as_json: bool) -> None:
    # Samples are not worth a wait in a queue.
    with closing(LocalPool() if graph.recipe.compute.slurm else graph.open_pool()) as pool:
        report = estimate_build(graph, pool)
    if as_json:
        print_json(report)
        return
    sources = [stage.settings for stage in graph.entries(SourceStage).values()]
    _print_sources(report["sources"], any(source.license for source in sources))
    for name, mixture in report["mixtures"].items():
        unit = mixture["unit"].replace("_", " ")
        print(f"\nmixture/{name}: about {scaled(mixture['tokens'])} tokens. In {unit}:")
        _print_buckets(mixture["buckets"], any(source.hub or source.limit for source in sources))
        if unknown := mixture["known_once_tokenized"]:
            print(f"What is left out as {', '.join(unknown)} is known once tokenized.")
        _print_fields(mixture, _shaping_fields(graph.entries(MixtureStage)[name].stated))
    print()
    for name, packing in report["packings"].items():
        print(f"packed/{name}: about {packing['blocks']:,} blocks.")
    print(
        f"From an empty store: {in_bytes(report['bytes_to_read'])} to read, "
        f"{in_bytes(report['bytes_to_store'])} to store, and "
        f"{in_time(report['seconds_to_tokenize'])} of tokenizing on {report['workers']} workers.\n"
        f"Times, and what is not yet tokenized, are estimated from a sample of "
        f"{in_bytes(report['bytes_sampled'])}."
    )
    if report["questions"]:
        print("\nA build will stop until the recipe answers these:", *report["questions"], sep="\n")
    for warning in report["warnings"]:
        warn(warning)

"""`tokassets plan`, `status`, `verify` and `gc`."""

import os
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from typing import Any

from rich.text import Text

from tokassets.cli.terminal import in_bytes, in_time, print_json, scaled, tabulate, warn
from tokassets.core.errors import RecipeError, without_credentials
from tokassets.core.manifest import MANIFEST
from tokassets.core.pool import LocalPool
from tokassets.core.printable import spelled
from tokassets.core.store import Store
from tokassets.engine.estimate import estimate_build
from tokassets.engine.freshness import freshness
from tokassets.engine.garbage import collect
from tokassets.engine.graph import KINDS, Graph
from tokassets.engine.verify import verify_folder, verify_key
from tokassets.exports.format import FORMATS
from tokassets.history.reading import ReadStage
from tokassets.mixtures.distribution import Distribution, summary_of
from tokassets.mixtures.fields import FieldsStage
from tokassets.shards.stage import ShardsStage

_MOST_BUCKETS = 64
_COLOURS = {"fresh": "green", "stale": "yellow", "partial": "yellow", "missing": "red"}


def _ranged(low: int, high: int) -> str:
    return " to ".join(dict.fromkeys([scaled(low), scaled(high)]))


def _notable(buckets: dict[str, Any]) -> dict[str, Any]:
    """In their order: of many, those that are read most often."""
    hardest = sorted(buckets, key=lambda name: (buckets[name]["enough"], -buckets[name]["passes"]))
    return {name: bucket for name, bucket in buckets.items() if name in hardest[:_MOST_BUCKETS]}


def _print_fields(mixture: dict[str, Any]) -> None:
    rows = [
        [f"{source}.{field}", summary_of(Distribution(**spread))]
        for source, own in mixture["fields"].items()
        for field, spread in own.items()
    ]
    rows += [[rule, f"takes {least:.6g} and up"] for rule, least in mixture["thresholds"].items()]
    if rows:
        print()
        tabulate(["Field", "Of its source's tokens"], rows)


def print_plan(graph: Graph, as_json: bool) -> None:
    with closing(graph.open_pool()) as pool:
        report = estimate_build(graph, pool)
    if as_json:
        print_json(report)
        return
    header = ["Source", "Files", "To read", "Documents", "Tokens", "Licence"]
    rows = (
        [
            key,
            f"{source['files']:,}",
            in_bytes(source["bytes_to_read"]),
            _ranged(*source["documents_range"]),
            _ranged(*source["tokens_range"]),
            str(source["license"] or "not stated"),
        ]
        for key, source in report["sources"].items()
    )
    tabulate(header, rows, right=header[1:5])
    for name, mixture in report["mixtures"].items():
        print(
            f"\nmixture/{name}: about {scaled(mixture['tokens'])} tokens, or {mixture['steps']:,} "
            f"steps of {mixture['step_tokens']:,}. In {mixture['unit'].replace('_', ' ')}:"
        )
        shown = _notable(mixture["buckets"])
        header = ["Bucket", "Weight", "Supply", "Need", "Passes", "Enough", "A limit that would do"]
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
        tabulate(header, rows, right=header[1:5])
        if hidden := len(mixture["buckets"]) - len(shown):
            print(f"and {hidden:,} more that need fewer passes, which --json lists.")
        if unknown := mixture["known_once_tokenized"]:
            print(f"What is left out as {', '.join(unknown)} is known once tokenized.")
        _print_fields(mixture)
    print()
    for name, packing in report["packings"].items():
        print(f"packed/{name}: about {packing['blocks']:,} blocks, a step for each global batch.")
    print(
        f"From an empty store: {in_bytes(report['bytes_to_read'])} to read, "
        f"{in_bytes(report['bytes_to_store'])} to store, and "
        f"{in_time(report['seconds_to_tokenize'])} of tokenizing on {report['workers']} workers.\n"
        f"Times, and what is not yet tokenized, are estimated from a sample of "
        f"{in_bytes(report['bytes_sampled'])}."
    )
    for warning in report["warnings"]:
        warn(warning)


def print_status(graph: Graph, as_json: bool) -> None:
    states = freshness(graph)
    reasons = {key: [graph.redact(r) for r in state.reasons] for key, state in states.items()}
    if as_json:
        assets = {key: {"state": states[key].state, "reasons": reasons[key]} for key in states}
        print_json({"assets": assets, "command": graph.materialize_command()})
        return
    rows: list[list[str | Text]] = [
        [key, Text(state.state, _COLOURS[state.state]), "; ".join(reasons[key])]
        for key, state in states.items()
    ]
    tabulate(["Asset", "State", "Why"], rows)
    print(f"\nBuild with `tokassets build`, or with:\n  {graph.materialize_command()}")


def print_verification(target: str, load_graph: Callable[[], Graph], as_json: bool) -> None:
    prefixes = [
        *FORMATS,
        *(getattr(kind, "prefix", None) for kind in (*KINDS, ShardsStage, FieldsStage, ReadStage)),
    ]
    is_key = target.partition("/")[0] in prefixes and not os.path.exists(f"{target}/{MANIFEST}")
    with closing(LocalPool()) as pool:
        if "://" in target or (os.path.isdir(target) and not is_key):
            root = Store(target if "://" in target else os.path.abspath(target))
            result = verify_folder(root, "", pool)
        elif is_key or not os.path.isabs(target):
            result = verify_key(load_graph(), target, pool)
        else:
            raise RecipeError(f"There is no folder {target}. Give an export's folder, or a key.")
    for warning in result.warnings:
        warn(warning)
    problems = [vars(p) | {"file": without_credentials(p.file)} for p in result.problems]
    if as_json:
        print_json(asdict(result) | {"ok": not problems, "problems": problems})
    else:
        for problem in problems:
            print(spelled(f"{problem['file']}: {problem['problem']}"))
        remedy = "Copy it again, or in a store delete these files and run `tokassets build`."
        sound = f"Sound: {result.files:,} files, {in_bytes(result.bytes)}."
        print(f"Not sound. {remedy}" if problems else sound)
    sys.exit(1 if problems else 0)


def print_garbage(graph: Graph, delete: bool, products: bool, as_json: bool) -> None:
    collection = collect(graph, delete=delete, products=products)
    total = sum(item.bytes for item in collection.garbage)
    if as_json:
        print_json(asdict(collection) | {"bytes": total, "deleted": delete and bool(total)})
    elif collection.running_builds:
        print("A build is using this store, so nothing is garbage yet. Try again when it ends.")
    elif not collection.garbage:
        print("There is nothing to delete.")
    else:
        rows = ([g.what, f"{len(g.files):,}", in_bytes(g.bytes), g.why] for g in collection.garbage)
        tabulate(["What", "Files", "Size", "Why"], rows, right=["Files", "Size"])
        print(f"\n{'Deleted' if delete else '--yes deletes these'} {in_bytes(total)}.")

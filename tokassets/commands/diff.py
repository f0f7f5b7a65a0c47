"""`tokassets diff`: how two builds differ in settings, input files, shares and documents."""

import json
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from tokassets.base.arrays import Records, repeats_previous
from tokassets.base.printable import spelled
from tokassets.commands.like import file_changes, inputs_of
from tokassets.commands.terminal import print_json, tabulate
from tokassets.compute.pool import LocalPool, Pool
from tokassets.compute.shuffle import Dealer, Group, range_of, shuffle
from tokassets.continuation.builds import Build, find_build_or_copy
from tokassets.exports.format import ExportManifest
from tokassets.exports.resolved import with_digests
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.mixtures.match_keys import are_among, text_keys
from tokassets.mixtures.text_lists import IndexFile
from tokassets.recipe.graph import Graph
from tokassets.store.files import Store
from tokassets.store.scratch import scratch_folder

_MOST_ROWS = 40

_TEXT = np.dtype([("hash_high", "<u8"), ("hash_low", "<u8")])
_TEXTS_A_TASK = 1 << 21
_SECONDS_A_TEXT = 4e-7
_FIGURES = ("content", "tokens", "share")  # of a source's credit, which files and shares give


def _flat(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if (
        isinstance(value, list)
        and value
        and all(isinstance(v, dict) and "name" in v for v in value)
    ):
        value = {item["name"]: {k: v for k, v in item.items() if k != "name"} for item in value}
    if not (isinstance(value, dict) and value):
        yield path, value
        return
    for key, item in value.items():
        yield from _flat(item, f"{path}.{key}".lstrip("."))


def _settings(store: Store, build: Build, are_values_known: bool) -> dict[str, Any]:
    """Return a build's settings. An export has only digests of the values of conditions."""
    if isinstance(build.manifest, ExportManifest):
        settings = build.manifest.settings.plain()
        for credit in settings["sources"].values():
            for name in _FIGURES:
                del credit[name]
            credit["reading"] = with_digests(credit["reading"])
        is_stored = are_values_known and (indexes := build.indexes(store))
        settings["mixture"] = indexes[-1].settings.plain() if is_stored else settings["mixture"]
    else:
        *packings, mixture = build.indexes(store)
        settings = {"mixture": mixture.settings.plain(), "packing": None}
        settings |= {"packing": packings[0].settings.plain()} if packings else {}
        settings["tokenizer"] = {"content": mixture.stream(store).table.tokenizer.text_key}
    if not are_values_known:
        settings["mixture"] = with_digests(settings["mixture"])
    if declared := settings["mixture"].pop("declared", None):
        settings["mixture"]["buckets"] = declared
    flat = dict(_flat(settings, ""))
    flat.pop("mixture.decontaminated.overlaps", None)  # a folder of the store, and no setting
    return flat


def differing_settings(store: Store, a: Build, b: Build) -> list[dict[str, Any]]:
    """Return the settings that differ. An export and an index are compared on the index's."""
    are_stored = bool(a.indexes(store) and b.indexes(store))
    ours, theirs = _settings(store, a, are_stored), _settings(store, b, are_stored)
    names = list(ours | theirs)
    if isinstance(a.manifest, ExportManifest) != isinstance(b.manifest, ExportManifest):
        names = [n for n in names if n.startswith(("mixture", "packing", "tokenizer.content"))]
    pairs = ((name, ours.get(name), theirs.get(name)) for name in names)
    return [{"setting": name, "a": x, "b": y} for name, x, y in pairs if _differ(x, y)]


def _differ(a: Any, b: Any) -> bool:
    """Say whether two values of a setting differ. One that a manifest lacks is off."""
    are_off = all(value is None or value is False or value == {} for value in (a, b))
    return bool(a != b) and not are_off


def _shares(build: Build, mixture: MixtureManifest | None) -> dict[str, float]:
    """Return each source's and each bucket's share of the training tokens."""
    if mixture is None:
        return {
            f"source {n}": credit.share for n, credit in build.manifest.settings.sources.items()
        }
    train = mixture.details.splits["train"]
    tokens = {f"bucket {name}": bucket.tokens for name, bucket in train.buckets.items()}
    tokens |= {f"source {name}": count for name, count in train.source_tokens.items()}
    return {name: round(count / train.tokens, 6) for name, count in tokens.items()}


def _deal_texts(store: Store, ranges: int, dealer: Dealer, file: IndexFile) -> None:
    texts = file.documents(store)[["hash_high", "hash_low"]].astype(_TEXT)
    dealer.deal(texts, range_of(texts["hash_high"], ranges))


def _distinct(group: Group) -> Records:
    texts = group.read()
    texts = texts.take(np.lexsort((texts["hash_low"], texts["hash_high"])))
    return texts.compress(~repeats_previous(*text_keys(texts)))


def _compare(groups: tuple[Group, ...]) -> list[int]:
    a, b = map(_distinct, groups)
    both = int(are_among(text_keys(a), text_keys(b)).sum())
    return [len(a) - both, len(b) - both, both]


def _overlap(store: Store, pool: Pool, a: MixtureManifest, b: MixtureManifest) -> list[int]:
    """Count the distinct training texts: only in the first, only in the second, and in both."""
    documents = sum(mixture.details.splits["train"].documents for mixture in (a, b))
    ranges = -(-documents // _TEXTS_A_TASK)
    pool, deal = pool.for_job_of(documents * _SECONDS_A_TEXT), partial(_deal_texts, store, ranges)
    with scratch_folder(store) as scratch:
        sides = []
        for side, mixture in (("a", a), ("b", b)):
            names = [file.name for file in mixture.details.splits["train"].files]
            files = [IndexFile(mixture.folder, name, mixture.files[name]) for name in names]
            texts = shuffle(pool, store, f"{scratch}/{side}", _TEXT, deal, files)
            sides.append(texts.groups(ranges))
        counts = pool.map(_compare, [*zip(*sides, strict=True)])
    return [*map(sum, zip(*counts, strict=True))]


def compare(store: Store, pool: Pool, a: Build, b: Build) -> dict[str, Any]:
    """Return how two builds differ.

    The counts of documents are None where the store lacks the mixture of a copied export.
    """
    ours, theirs = (
        next((index for index in build.indexes(store) if isinstance(index, MixtureManifest)), None)
        for build in (a, b)
    )
    is_known = ours is not None and theirs is not None
    shares = [_shares(a, ours), _shares(b, theirs)]
    names = [name for name in shares[0] | shares[1] if is_known or name.startswith("source")]
    counts = _overlap(store, pool, ours, theirs) if ours and theirs else [None] * 3
    changes = file_changes(inputs_of(store, a), inputs_of(store, b))
    return {
        "a": a.manifest.fingerprint,
        "b": b.manifest.fingerprint,
        "settings": differing_settings(store, a, b),
        "files": [{"file": file, "change": change} for file, change in changes],
        "shares": [
            {"of": name, "a": shares[0].get(name, 0), "b": shares[1].get(name, 0)}
            for name in names
            if shares[0].get(name, 0) != shares[1].get(name, 0)
        ],
        **dict(
            zip(("documents_only_a", "documents_only_b", "documents_in_both"), counts, strict=True)
        ),
    }


def _section(header: list[str], rows: list[list[str]], right: list[str]) -> None:
    if rows:
        tabulate(header, rows[:_MOST_ROWS], right)
        more = len(rows) - _MOST_ROWS
        print(f"and {more:,} more, which --json lists.\n" if more > 0 else "")


def _shown(value: object) -> str:
    return "" if value is None else json.dumps(value, ensure_ascii=False).strip('"')


def print_diff(graph: Graph, first: str, second: str, as_json: bool) -> None:
    a, b = (find_build_or_copy(graph, name) for name in (first, second))
    with closing(LocalPool(graph.recipe.compute.workers)) as pool:
        report = compare(graph.store, pool, a, b)
    if as_json:
        print_json(report)
        return
    print(
        spelled(f"A: {a.name} ({report['a']})"),
        spelled(f"B: {b.name} ({report['b']})"),
        "",
        sep="\n",
    )
    rows = [[row["setting"], _shown(row["a"]), _shown(row["b"])] for row in report["settings"]]
    _section(["Setting", "A", "B"], rows, [])
    _section(["Input file", "In B"], [[row["file"], row["change"]] for row in report["files"]], [])
    shares = sorted(report["shares"], key=lambda row: -abs(row["a"] - row["b"]))
    rows = [[row["of"], f"{row['a']:.3%}", f"{row['b']:.3%}"] for row in shares]
    _section(["Share of tokens", "A", "B"], rows, ["A", "B"])
    if not (report["settings"] or report["files"] or report["shares"]):
        print("They have the same settings, input files and shares.")
    if report["documents_in_both"] is None:
        print("Documents cannot be compared, since this store lacks the mixture of one.")
    else:
        print(
            "Distinct training texts: {documents_in_both:,} in both, {documents_only_a:,} only in "
            "A, {documents_only_b:,} only in B.".format(**report)
        )

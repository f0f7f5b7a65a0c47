"""`tokassets build`."""

import atexit
import gc
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tokassets.assets.home import dagster_home
from tokassets.base.errors import DataError, RecipeError, TokassetsError
from tokassets.base.findings import QuestionError
from tokassets.base.printable import Lines, message_of, some, spelled
from tokassets.commands.diff import differing_settings
from tokassets.commands.like import rebuild_of, require_inputs
from tokassets.commands.progress import showing_progress
from tokassets.commands.terminal import in_bytes, in_time, print_json, tabulate, warn
from tokassets.continuation.builds import Build, find_build, find_build_or_copy
from tokassets.continuation.same_data import have_same_data
from tokassets.packings.stage import PackingStage
from tokassets.reading.stage import IndexStage
from tokassets.recipe.api import figures_of
from tokassets.recipe.freshness import gathered
from tokassets.recipe.graph import Graph
from tokassets.recipe.runner import Runner
from tokassets.recipe.stage import of_kind
from tokassets.shards.stage import ShardsStage

_SAME_SETTINGS = "Its settings are the same, so another release may have read the files otherwise"
_MOST_REASONS = 8
_FEW = 8  # assets of one kind that each get a line


def run_build(
    graph: Graph, keys: list[str], workers: int | None, as_json: bool, like: str | None = None
) -> None:
    started, model = time.perf_counter(), find_build_or_copy(graph, like) if like else None
    selected = graph.with_upstream([*keys, model.key] if model else keys or graph.stages)
    if not selected:
        raise RecipeError(f"{graph.file} declares nothing to build. See `tokassets init`.")
    if model:
        graph = Graph(graph.file, rebuild=rebuild_of(graph, model))
    home = dagster_home(graph.file)
    with _interruptible(), Runner(graph, graph.open_pool(workers)) as runner, showing_progress():
        if model:
            require_inputs(graph, model, runner.context.pool)
        runner.expect(selected)
        runner.start_first_tasks()
        from tokassets.assets.instance import launch, open_instance

        gc.freeze()  # the command turned collection off for the imports
        gc.enable()
        atexit.register(gc.freeze)  # nor is there any need to collect on the way out
        with open_instance(home) as instance:
            launched = launch(runner, selected, instance)
        failures = launched.failures and [
            _with_sampled(runner, selected, error) for error in launched.failures
        ]
    outcomes = runner.outcomes
    for line in gathered({key: outcome.warnings for key, outcome in outcomes.items()}):
        warn(line)
    if failures is not None:
        _raise_failures(failures)
    if model:
        _require_same(graph, model)
    assets = {key: figures_of(graph.stages[key], outcomes[key]) for key in selected}
    pieces = [assets[stage.key] for stage in of_kind(ShardsStage, map(graph.stage, selected))]
    summary: dict[str, Any] = {
        "run_id": launched.run_id,
        "seconds": round(time.perf_counter() - started, 3),
        "pieces_tokenized": sum(asset["built"] for asset in pieces),
        "pieces_reused": sum(asset["reused"] for asset in pieces),
    }
    if as_json:
        print_json(summary | {"materialized": launched.keys, "assets": assets})
    else:
        usages = {key: graph.stages[key].usage(outcomes[key].manifest) for key in selected}
        asked = {graph.stage(key).asset.key for key in keys}
        shown = {k: one for k, one in assets.items() if k in asked or not graph.stages[k].is_helper}
        _print_summary(graph, shown, summary, usages)


@contextmanager
def _interruptible() -> Iterator[None]:
    """End as an interrupted run does, though Dagster has not yet begun one."""
    try:
        yield
    except KeyboardInterrupt:
        _raise_failures([])


def _with_sampled(runner: Runner, keys: list[str], error: Exception) -> Exception:
    """Add to some open questions those that samples show of the stages behind them."""
    stages = [runner.graph.stages[key] for key in keys]
    stages = [stage for stage in stages if isinstance(stage, ShardsStage | IndexStage)]
    if not isinstance(error, QuestionError) or all(map(runner.context.has, stages)):
        return error
    from tokassets.commands.plan.estimate import sampled_questions

    sampled = sampled_questions(runner.graph, runner.context.pool)
    unseen = [key for key in keys if not runner.context.has(runner.graph.stages[key])]
    return QuestionError([*error.questions, *(q for key in unseen for q in sampled.get(key, []))])


def _raise_failures(failures: list[Exception]) -> None:
    """Raise each distinct message once. An error that is not expected keeps its traceback."""
    if not failures:
        print("Interrupted. Finished work is kept.", file=sys.stderr)
        sys.exit(130)
    expected = [failure for failure in failures if isinstance(failure, TokassetsError)]
    if len(expected) < len(failures):
        raise next(failure for failure in failures if not isinstance(failure, TokassetsError))
    messages = dict.fromkeys(message_of(failure) for failure in expected)
    combined = TokassetsError(Lines("\n".join(messages)))
    combined.exit_code = max(failure.exit_code for failure in expected)
    raise combined


def _counted(count: int, plural: str) -> str:
    return f"{count:,} {plural.removesuffix('s') if count == 1 else plural}"


def _row(label: str, rows_are: str, assets: list[dict[str, Any]]) -> list[str]:
    rows, tokens, size, built, reused = (
        sum(asset[name] for asset in assets)
        for name in ("rows", "tokens", "bytes", "built", "reused")
    )
    work = f"{built:,} of {built + reused:,} built" if built and reused else None
    return [
        label,
        _counted(rows, rows_are),
        f"{tokens:,}" if tokens else "",
        in_bytes(size),
        work or ("built" if built else "reused"),
        _left_out(assets, in_tokens=rows_are == PackingStage.rows_are),
    ]


def _left_out(assets: list[dict[str, Any]], in_tokens: bool) -> str:
    """Say how much each reason of the ledger left out, the most first."""
    amounts, unit = Counter[str](), "tokens" if in_tokens else "rows"
    for asset in assets:
        amounts.update({reason: amount[unit] for reason, amount in asset["dropped"].items()})
    label = "tokens: " if in_tokens else ""
    parts = [f"{n:,} {label}{why}" for why, n in amounts.most_common() if n]
    return some(parts, _MOST_REASONS)


def _rows(graph: Graph, assets: dict[str, Any]) -> Iterator[list[str]]:
    """Yield the summary's rows.

    Many assets of one kind share a row, above those few of them that were built.
    """
    kinds: dict[str, list[str]] = {}
    for key in assets:
        kinds.setdefault(key.rpartition("/")[0], []).append(key)
    for kind, keys in kinds.items():
        rows_are = graph.stages[keys[0]].rows_are
        if len(keys) > _FEW:
            yield _row(f"{kind}/* ({len(keys):,})", rows_are, [assets[key] for key in keys])
            built = [key for key in keys if assets[key]["built"]]
            keys = built if len(built) <= _FEW else []
            yield from (_row(f"  {key}", rows_are, [assets[key]]) for key in keys)
        else:
            yield from (_row(key, rows_are, [assets[key]]) for key in keys)


def _print_summary(
    graph: Graph, assets: dict[str, Any], summary: dict[str, Any], usages: dict[str, list[str]]
) -> None:
    header = ["Asset", "Holds", "Tokens", "Size", "Work", "Left out"]
    tabulate(header, _rows(graph, assets), right=header[2:4])
    for key, lines in usages.items():
        if lines:  # not indented, so that Python and YAML can be pasted
            print(f"\nTo train on {key}:", *map(spelled, lines), sep="\n")
    tokenized = _counted(summary["pieces_tokenized"], "pieces")
    seconds, reused = in_time(summary["seconds"]), summary["pieces_reused"]
    print(f"\nDone in {seconds}: {tokenized} tokenized, {reused:,} reused.")
    used = {upstream for key in assets for upstream in graph.stages[key].upstream}
    here = os.getcwd() + os.sep
    for key in (key for key in assets if key not in used):
        print(spelled(f"{key}: {assets[key]['path'].removeprefix(here)}"))


def _require_same(graph: Graph, model: Build) -> None:
    """Refuse unless `build --like` gave the very data of the build that it was to repeat."""

    built = find_build(graph, model.key)
    if not have_same_data(graph.store, built.manifest, model.manifest):
        names = some([row["setting"] for row in differing_settings(graph.store, model, built)])
        cause = f"These settings differ: {names}" if names else _SAME_SETTINGS
        raise DataError(
            f"{model.key} was built from the same files as {model.name}, and has other data. "
            f"{cause}; see `tokassets diff {model.name} {model.key}`."
        )

"""Whether each stage is up to date. The answer is the same for every kind, and builds nothing."""

from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, Literal

from tokassets.base.errors import TokassetsError
from tokassets.compute.pool import LocalPool
from tokassets.recipe.graph import Graph
from tokassets.recipe.outcome import M, Made, Outcome, tallies_of
from tokassets.recipe.stage import AnyStage, Context, Resolved, Stage
from tokassets.store.history import LoggedBuild
from tokassets.store.manifest import Manifest
from tokassets.store.presence import keeping
from tokassets.store.refs import Ref

State = Literal["fresh", "stale", "partial", "missing"]
_FIRST = "first build"
_MOST_CAUSES = 8


@dataclass(frozen=True)
class Freshness:
    state: State
    reasons: list[str]


def freshness(graph: Graph, keys: Iterable[str] | None = None) -> dict[str, Freshness]:
    """Judge `keys` and their upstream. It lists the sources, and needs no cluster and no write."""
    graph.validate_against_files()
    states: dict[str, Freshness] = {}
    with (
        closing(LocalPool(graph.recipe.compute.workers)) as pool,
        graph.ref_files.copied(graph.refs.folder),
        keeping({}),
    ):
        context = Context(pool)
        for key in graph.with_upstream(keys or graph.stages):
            try:
                states[key] = _judge(context, graph.stages[key], states)
            except TokassetsError as error:
                states[key] = Freshness("stale", [str(error)])
    return states


def _judge(context: Context, stage: AnyStage, states: dict[str, Freshness]) -> Freshness:
    """Judge one stage, given the `states` of its inputs."""
    inherited: dict[str, None] = {}
    for key in (other.key for other in stage.inputs):
        if states[key].state == "stale":
            inherited.update(dict.fromkeys(states[key].reasons))
        elif states[key].state != "fresh":
            inherited[f"{key} is {states[key].state}"] = None
    if ref := stage.ref():
        if (manifest := stage.find(ref.folder)) is None:
            return Freshness("partial", ["some of its files are missing, or it failed a check"])
        reasons = [*inherited] or _reasons(context, stage, ref, manifest)
        return Freshness("stale" if reasons else "fresh", reasons)
    if history := stage.project.refs.history(stage.key):
        edits = _edits_since(stage, history[0])
        return Freshness("stale", [*edits, *inherited] or ["settings changed upstream"])
    if not inherited and (progress := stage.unfinished(context)):
        return Freshness("partial", [progress])
    return Freshness("missing", ["never built"])


def _edits_since(stage: AnyStage, ref: Ref) -> list[str]:
    now, then = stage.setting_digests(), ref.settings
    changed = [name for name in now | then if now.get(name) != then.get(name)]
    return [f"{', '.join(changed)} changed in {stage.key}"] if changed else []


def cause_of(stage: AnyStage, resolved: Any, ref: Ref, last: LoggedBuild | None) -> str:
    """Say, for the log, why `ref` takes the place of a stage's `last` build."""
    project = stage.project
    refs = project.refs.history(stage.key) if last else []
    if not (last and refs):
        return _FIRST
    before = next((one for one in refs if one.folder == last.folder), refs[0])
    causes = _edits_since(stage, before)
    for key, folder in before.upstream.items():
        if ref.upstream.get(key, folder) != folder and (logged := project.history.last(key)):
            causes += [cause for cause in logged.cause.split("; ") if cause != _FIRST]
    with suppress(TokassetsError):
        if not causes and (manifest := stage.find(last.folder)):
            causes = stage.differences(resolved, manifest)
    causes = [*dict.fromkeys(causes)][:_MOST_CAUSES] or ["its inputs changed"]
    return project.redact("; ".join(causes))


def _reasons(context: Context, stage: AnyStage, ref: Ref, manifest: Manifest) -> list[str]:
    """Say why a stage's last build is not current, though those of its inputs are."""
    if not ref.questions and (changes := changes_since(context, stage, ref, manifest)):
        return changes
    resolved = stage.resolve(context)
    if differences := stage.differences(resolved, manifest):
        return differences
    asked = (
        stage.foreseen_questions(context) + stage.findings(context, resolved, manifest).questions
    )
    if questions := stage.still_open(asked):
        return [f"{stage.key} asks: {one.question.problem}" for one in questions]
    return [f"the questions of {stage.key} are newly answered"] if ref.questions else []


def changes_since(context: Context, stage: AnyStage, ref: Ref, manifest: Manifest) -> list[str]:
    """Say what has changed since a build, as far as that shows without resolving the stage."""
    rebuilt = [s.key for s in stage.inputs if context.ref(s).folder != ref.upstream.get(s.key)]
    return [f"{key} was rebuilt" for key in rebuilt] or stage.evident_changes(context, manifest)


def outcome_of(
    context: Context,
    stage: Stage[M, Resolved],
    resolved: Resolved,
    made: Made[M],
    partitions: Sequence[int],
) -> Outcome[M]:
    tallies = tallies_of(stage.units(made.manifest), made.new_units, partitions)
    outcome = Outcome(made.manifest, tallies, made.is_complete)
    outcome.warnings = [*stage.warnings(resolved, made.manifest)]
    if made.is_complete:
        outcome.findings = stage.findings(context, resolved, made.manifest)
    return outcome

"""Whether each stage is up to date. The answer is the same for every kind, and builds nothing."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from tokassets.base.errors import TokassetsError
from tokassets.base.findings import OpenQuestion, listed_questions
from tokassets.base.printable import some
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
_NEWLY_NAMED = "built before the recipe had a `name`; a build will reuse that"
_MOST_CAUSES = 8
_MOST_KEYS = 100


@dataclass(frozen=True)
class Freshness:
    state: State
    reasons: list[str]
    questions: list[OpenQuestion] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # of its build, while that is current


def notices(states: Mapping[str, Freshness]) -> list[str]:
    """Return the open questions and the warnings of a whole recipe, a line each."""
    questions = [question for state in states.values() for question in state.questions]
    warnings = gathered({key: state.warnings for key, state in states.items()})
    return [*listed_questions(questions), *(f"Warning: {line}" for line in warnings)]


def gathered(warnings: Mapping[str, Sequence[str]]) -> list[str]:
    """Return each distinct warning once, after the keys of the assets that have it."""
    keys: dict[str, list[str]] = {}
    for key, of_asset in warnings.items():
        for warning in dict.fromkeys(of_asset):
            keys.setdefault(warning, []).append(key)
    return [f"{some(of_warning, _MOST_KEYS)}: {warning}" for warning, of_warning in keys.items()]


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
        if inherited:
            return Freshness("stale", [*inherited | dict.fromkeys(_edited_files(stage, ref))])
        return _judge_build(context, stage, ref, manifest)
    questions: list[OpenQuestion] = []
    with suppress(TokassetsError):  # its tokenizer is not built either
        questions = stage.still_open(stage.foreseen_questions(context))
    if history := stage.project.refs.history(stage.key):
        edits = _edits_since(stage, history[0])
        return Freshness("stale", [*edits, *inherited] or ["settings changed upstream"], questions)
    if not inherited and (progress := stage.unfinished(context)):
        return Freshness("partial", [progress])
    before = stage.project.refs.unnamed
    if before and before.get(stage.key, stage.digest):
        return Freshness("missing", [_NEWLY_NAMED], questions)
    return Freshness("missing", ["never built"], questions)


def _edited_files(stage: AnyStage, ref: Ref) -> list[str]:
    with suppress(TokassetsError):  # the build will say what is wrong with one
        return stage.edited_files(ref)
    return []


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
    causes += _edited_files(stage, before) if causes else []
    with suppress(TokassetsError):
        if not causes and (manifest := stage.find(last.folder)):
            causes = stage.differences(resolved, manifest)
    causes = [*dict.fromkeys(causes)][:_MOST_CAUSES] or ["its inputs changed"]
    return project.redact("; ".join(causes))


def _judge_build(context: Context, stage: AnyStage, ref: Ref, manifest: Manifest) -> Freshness:
    """Judge a stage's last build, when those of its inputs are current."""
    if not ref.questions and (changes := changes_since(context, stage, ref, manifest)):
        return Freshness("stale", changes)
    resolved = stage.resolve(context)
    if differences := stage.differences(resolved, manifest):
        return Freshness("stale", differences)
    asked = (
        stage.foreseen_questions(context) + stage.findings(context, resolved, manifest).questions
    )
    questions = stage.still_open(asked)
    reasons = [f"{stage.key} asks: {one.question.problem}" for one in questions]
    if ref.questions and not questions:
        reasons = [f"the questions of {stage.key} are newly answered"]
    state: State = "stale" if reasons else "fresh"
    return Freshness(state, reasons, questions, stage.warnings(resolved, manifest))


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

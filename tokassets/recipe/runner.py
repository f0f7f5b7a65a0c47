"""Builds stages: runs their tasks on one pool, checks the result, and only then publishes it."""

import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NoReturn, Self

from tokassets.base import errors
from tokassets.base.findings import OpenQuestion, QuestionError, redacted
from tokassets.base.retries import retrying
from tokassets.compute.pool import Pool
from tokassets.exports.stage import ExportStage
from tokassets.recipe.freshness import cause_of, changes_since, outcome_of
from tokassets.recipe.graph import Graph
from tokassets.recipe.outcome import Made, Outcome, RunningTasks, Tally
from tokassets.recipe.stage import AnyStage, Context, ParallelStage, of_kind, reusable
from tokassets.shards.damage import damaged_shards
from tokassets.shards.stage import ShardsStage
from tokassets.store.history import LoggedBuild
from tokassets.store.leases import holding
from tokassets.store.manifest import MANIFEST, Manifest
from tokassets.store.presence import Listings, keeping
from tokassets.store.refs import Pin, Ref
from tokassets.store.shard_file import shard_name

_MOST_DRAFT_TOKENS = 10**9  # above it, nobody should wait for more questions
_TASKS_AHEAD = 4  # for each worker, of the stages whose turn has not come


class CheckError(errors.DataError):
    def __init__(self, key: str, problems: dict[str, str | None]) -> None:
        failed = " ".join(f"{name}: {problem}" for name, problem in problems.items() if problem)
        super().__init__(f"A check failed, so {key} is not served. {failed}")
        self.problems = problems  # by check; None for one that passed


class _Attempt:
    """One try at a resolved stage, whose object was found or whose tasks were started."""

    def __init__(self, stage: AnyStage, context: Context, partitions: Sequence[int]) -> None:
        self.stage = stage
        self.partitions = partitions
        self.started = time.perf_counter()
        self.foreseen = stage.still_open(stage.foreseen_questions(context))
        self.resolved = stage.resolve(context)
        self.reused = reusable(context, stage, self.resolved)
        self._context = context
        self._running: RunningTasks[Any] | None = None

    def start_tasks(self) -> None:
        if not (self.reused or self._running) and isinstance(self.stage, ParallelStage):
            tasks = self.stage.tasks(self._context, self.resolved, self.partitions)
            self._running = RunningTasks(tasks, self._context.pool)

    @property
    def task_count(self) -> int:
        return len(self._running.tasks.items) if self._running else 0

    def finish(self) -> Made[Any]:
        if self.reused:
            return Made(self.reused, new_units=())
        if self._running:
            return self._running.finish()
        return self.stage.make(self._context, self.resolved, self.partitions)

    def close(self) -> None:
        """Stop its tasks."""
        if self._running:
            self._running.resources.close()


class Runner:
    """One run over a graph. As a context, it closes the pool and gives the lease back."""

    def __init__(self, graph: Graph, pool: Pool) -> None:
        self.graph = graph
        self.context = Context(pool)
        self.outcomes: dict[str, Outcome[Any]] = {}
        self.questions: dict[str, list[OpenQuestion]] = {}  # by key, those that stopped a stage
        self._expected: set[str] = set()
        self._asked: set[str] = set()  # whose turn has come, or that were started before it
        self._ahead: dict[str, _Attempt] = {}
        self._settled: dict[str, Outcome[Any] | errors.TokassetsError] = {}
        self._lease: ExitStack | None = None
        self._listings: Listings = {}
        self._has_changed_refs = False
        self._warming: object = None  # its tasks stop once nothing holds it

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._lease or ExitStack(), closing(self.context.pool), self.context.resources:
            self._abandon_ahead()
            if self._has_changed_refs and not (failure or self.graph.store.is_local):
                with suppress(OSError, errors.TokassetsError):
                    self.graph.ref_files.renew_copy(self.graph.refs.folder)

    def expect(self, keys: Iterable[str]) -> None:
        """Say that these will be built too, so that their tasks may fill idle cores."""
        is_first = not self._expected
        self._expected = set(keys)
        pool = self.context.pool
        is_nearby = is_first and pool.is_local and self.graph.store.is_local
        if is_nearby and not all(self.graph.stages[key].ref() for key in self._expected):
            # There is work to come, so the first workers load its code while Dagster starts.
            self._warming = pool.start(repr, [ExportStage] * min(pool.workers, 4))
            self._start_early()

    def _start_early(self) -> None:
        """Start the early work of one new stage only, since a tokenizer's takes a whole process."""
        for key, stage in self.graph.stages.items():
            if key in self._expected and not (stage.inputs or stage.ref()):
                with suppress(Exception):  # it is tried again in its turn, and fails then
                    if stage.start_early(self.context):
                        return

    def start_first_tasks(self) -> None:
        """Give the workers what needs only sources and tokenizers, while Dagster starts."""
        stages = [stage for key, stage in self.graph.stages.items() if key in self._expected]
        if not self._warming or self.context.early_work:
            return
        for stage in (stage for stage in stages if not stage.inputs):
            try:
                self._settled[stage.key] = self.build(stage.key)
            except errors.TokassetsError as error:
                self._settled[stage.key] = error
        self._start_ahead(range(self.graph.partitions))

    def settle(self, keys: Iterable[str]) -> dict[str, str]:
        """Pin the sources and reuse whatever is fresh. Return the fingerprints of those assets.

        A later `build` of one gives the same outcome, or raises what stopped it here.
        """
        graph = self.graph
        with keeping(self._listings), ExitStack() as stack:
            with suppress(OSError, errors.TokassetsError):  # each stage then fails in its turn
                stack.enter_context(graph.ref_files.copied(graph.refs.folder))
            return self._settle(keys)

    def _settle(self, keys: Iterable[str]) -> dict[str, str]:
        fresh: set[str] = set()
        for stage in (self.graph.stages[key] for key in keys):
            if stage.key in self._settled:
                fresh.update({stage.key} & self.outcomes.keys())
                continue
            try:
                with errors.explaining_storage():
                    ref = stage.ref()
                    if not ref or any(other.key not in fresh for other in stage.inputs):
                        continue
                    if stage.inputs and not self._is_fresh(stage, ref):
                        continue
                self._settled[stage.key] = self.build(stage.key)
                fresh.add(stage.key)
            except errors.TokassetsError as error:
                self._settled[stage.key] = error
        return {
            key: self.outcomes[key].manifest.fingerprint for key in self.outcomes if key in fresh
        }

    def _is_fresh(self, stage: AnyStage, ref: Ref) -> bool:
        """Say whether a stage's last build is current. The next `build` goes on from here."""
        attempt = _Attempt(stage, self.context, self._every_partition(stage))
        if not attempt.reused or attempt.reused.folder != ref.folder:
            return False
        if ref.questions or changes_since(self.context, stage, ref, attempt.reused):
            return False
        self._ahead[stage.key] = attempt
        return True

    def _every_partition(self, stage: AnyStage) -> range:
        return range(self.graph.partitions if stage.is_partitioned else 1)

    def build(self, key: str, partitions: Sequence[int] | None = None) -> Outcome[Any]:
        """Build some partitions of a stage, by default all. Damage upstream is mended, once."""
        if isinstance(settled := self._settled.pop(key, None), Exception):
            raise settled
        if settled:
            return settled
        stage = self.graph.stages[key]
        self._asked.add(key)
        mended: list[str] = []
        attempt = partial(self._build, stage, partitions)
        with errors.explaining_storage(), keeping(self._listings):
            warnings = self._enter_store()
            try:
                while True:
                    try:
                        outcome = retrying(attempt, f"building {key}")
                        break
                    except errors.DamagedError as damage:
                        if damage.name in mended:
                            raise _beyond_repair(stage, damage) from damage
                        mended.append(damage.name)
                        self._mend(stage, damage)
                    except QuestionError as error:
                        self.questions[key] = error.questions
                        raise
                    except errors.DataError:
                        if not self._list_again(stage):
                            raise
            finally:
                self.context.damaged = frozenset()
        outcome.warnings += warnings
        outcome.warnings += [f"{name} was damaged or missing, and was rebuilt." for name in mended]
        outcome.warnings = [*map(self.graph.redact, outcome.warnings)]
        outcome.findings = redacted(outcome.findings, self.graph.redact)
        return outcome

    def build_all(self, keys: Sequence[str], partitions: Sequence[int] | None = None) -> None:
        """Build `keys`, which are in order. Raise all the questions that stop any, at once."""
        for key in keys:
            if self.questions.keys().isdisjoint(self.graph.stages[key].upstream):
                with suppress(QuestionError):
                    self.build(key, partitions)
        if self.questions:
            raise QuestionError(self.look_ahead(keys))

    def look_ahead(self, keys: Sequence[str]) -> list[OpenQuestion]:
        """Return the open questions, with those that the stages behind them would ask next.

        Small indexes are cheap, so they are made from the builds that await answers, unserved.
        """
        self._abandon_ahead()
        stages = [self.graph.stages[key] for key in keys]
        tokenized = filter(self.context.has, of_kind(ShardsStage, stages))
        tokens = sum(self.context.manifest(stage).ledger.written.tokens for stage in tokenized)
        for stage in stages:
            if stage.key in self.outcomes or stage.key in self.questions:
                continue
            questions = []
            with suppress(errors.TokassetsError, OSError):  # it fails in its turn
                questions = stage.still_open(stage.foreseen_questions(self.context))
                is_quick = not stage.is_costly and tokens <= _MOST_DRAFT_TOKENS
                if is_quick and all(map(self.context.has, stage.inputs)):
                    questions += self._questions_of_draft(stage)
            if questions:
                self.questions[stage.key] = questions
        return [question for key in keys for question in self.questions.get(key, [])]

    def _questions_of_draft(self, stage: AnyStage) -> list[OpenQuestion]:
        with closing(_Attempt(stage, self.context, self._every_partition(stage))) as attempt:
            manifest = attempt.finish().manifest
        self._check(stage, manifest)
        if not attempt.reused:
            self._commit(stage, manifest)
        self.context.record(stage, Ref(manifest.folder, {}, {}, {}, time.time()), manifest)
        return stage.still_open(stage.findings(self.context, attempt.resolved, manifest).questions)

    def _list_again(self, stage: AnyStage) -> bool:
        """List anew the sources that an earlier run listed. Say whether any has changed since."""
        has_changed = False
        for source in (other for other in stage.inputs if other.is_listing):
            listed = None if source.key in self.outcomes else source.ref()
            if listed and self._build(source, None).manifest.folder != listed.folder:
                self._abandon_ahead()  # their tasks are of the old listing
                self.context.say(f"The files of {source.key} have changed, and were listed again.")
                has_changed = True
        return has_changed

    def _enter_store(self) -> list[str]:
        if self._lease:
            return []
        self.graph.validate_against_files()
        with ExitStack() as lease:
            lease.enter_context(holding(self.graph.store, "build", self.graph.refs.owner))
            before = self.graph.refs.registration
            warnings = self.graph.refs.register(self.graph.digests)
            for key in before.settings.keys() - self.graph.stages.keys() if before else ():
                self.graph.history.add(key, None)
            self._lease = lease.pop_all()
        return warnings

    def _build(self, stage: AnyStage, partitions: Sequence[int] | None) -> Outcome[Any]:
        if partitions is None or not stage.is_partitioned:
            partitions = self._every_partition(stage)
        if stage.key in self._ahead and list(self._ahead[stage.key].partitions) != list(partitions):
            self._abandon_ahead()
        self.context.start_others = partial(self._start_ahead, partitions)
        attempt = self._ahead.pop(stage.key, None) or _Attempt(stage, self.context, partitions)
        with closing(attempt):
            if attempt.foreseen and stage.is_costly:
                self._withhold(stage, attempt.foreseen)
            attempt.start_tasks()
            if attempt.task_count:
                self.context.start_others()
            made = attempt.finish()
        self._check(stage, made.manifest)
        outcome = outcome_of(self.context, stage, attempt.resolved, made, partitions)
        if earlier := self.outcomes.get(stage.key):  # it ran again, to mend damage
            for partition, tally in outcome.tallies.items():
                again = min(tally.reused, earlier.tallies.get(partition, Tally()).built)
                tally.built += again
                tally.reused -= again
        if outcome.is_complete:
            self._publish(attempt, outcome)
        outcome.seconds = time.perf_counter() - attempt.started
        self.outcomes[stage.key] = outcome
        return outcome

    def _start_ahead(self, partitions: Sequence[int]) -> None:
        waiting = self._expected - self.outcomes.keys()
        room = _TASKS_AHEAD * self.context.pool.workers
        for stage in of_kind(ParallelStage, self.graph.stages.values()):  # type: ignore[type-abstract]
            if sum(attempt.task_count for attempt in self._ahead.values()) >= room:
                return
            is_ready = stage.key in waiting and waiting.isdisjoint(stage.upstream)
            if is_ready and stage.starts_ahead and stage.key not in self._asked:
                self._asked.add(stage.key)
                with suppress(Exception):  # it is tried again in its turn, and fails then
                    attempt = _Attempt(stage, self.context, partitions)
                    if not attempt.foreseen:
                        attempt.start_tasks()
                    self._ahead[stage.key] = attempt

    def _abandon_ahead(self) -> None:
        while self._ahead:
            with suppress(OSError, errors.TokassetsError):  # `gc` clears what is left
                self._ahead.popitem()[1].close()

    def _check(self, stage: AnyStage, manifest: Manifest) -> None:
        problems = {check.__name__: check(self.context, manifest) for check in stage.checks}
        if any(problems.values()):
            # It may have passed before. Without its manifest, no reference or reader finds it.
            root, folder = stage.root_and_folder(manifest.folder)
            root.remove(f"{folder}/{MANIFEST}")
            raise CheckError(stage.key, problems)

    @cached_property
    def _pins(self) -> list[Pin]:
        return list(self.graph.refs.pins().values())

    def _publish(self, attempt: _Attempt, outcome: Outcome[Any]) -> None:
        stage, refs, manifest = attempt.stage, self.graph.refs, outcome.manifest
        if not attempt.reused:
            self._commit(stage, manifest)
        outcome.facts = stage.facts(self.context, attempt.resolved, manifest)
        known = stage.ref()
        if known and known.folder == manifest.folder and attempt.reused:
            outcome.facts = known.facts | outcome.facts
        upstream = {other.key: self.context.ref(other).folder for other in stage.inputs}
        ref = Ref(manifest.folder, upstream, stage.setting_digests(), outcome.facts, time.time())
        if questions := attempt.foreseen + stage.still_open(outcome.findings.questions):
            self.context.record(stage, ref, manifest)
            self._withhold(stage, questions, ref)
        last = self.graph.history.last(stage.key)
        is_replaced = last is None or last.folder != ref.folder
        if last and is_replaced:
            outcome.warnings += [
                f"This build supersedes {pin.key}@{pin.name}, which is kept. A job that is reading "
                "that one must not be resumed on this one, whose earlier rows differ too: continue "
                "from it with `after`."
                for pin in self._pins
                if (pin.key, pin.folders[pin.key]) == (stage.key, last.folder)
            ]
        if last is None or is_replaced or last.until:
            cause = cause_of(stage, attempt.resolved, ref, last)
            data = manifest.data_digest(self.graph.store)
            self.graph.history.add(stage.key, LoggedBuild(ref.folder, ref.time, cause, data))
        if is_replaced or ref != refs.get(stage.key, stage.digest):
            refs.put(stage.key, stage.digest, ref)
            self._has_changed_refs = True
        self.context.record(stage, ref, manifest)
        if delivered := stage.deliver(attempt.resolved, ref, manifest):
            outcome.facts.update(delivered)
            refs.put(stage.key, stage.digest, ref)

    def _commit(self, stage: AnyStage, manifest: Manifest) -> None:
        manifest.warnings = [*map(self.graph.redact, manifest.warnings)]
        manifest.findings = redacted(manifest.findings, self.graph.redact)
        manifest.commit(*stage.root_and_folder(manifest.folder))

    def _withhold(
        self, stage: AnyStage, questions: list[OpenQuestion], ref: Ref | None = None
    ) -> NoReturn:
        """Mark the stage's build as not to be served. Its reference still keeps it from `gc`."""
        if ref := ref or stage.ref():
            self.graph.history.add(stage.key, None)
            problems = [self.graph.redact(one.question.problem) for one in questions]
            self.graph.refs.put(stage.key, stage.digest, replace(ref, questions=problems))
        raise QuestionError(questions)

    def _mend(self, stage: AnyStage, damage: errors.DamagedError) -> None:
        """Have whatever is damaged upstream of `stage` written again, over the damaged file.

        Nothing is deleted: a file that this recipe cannot make again may be all that a pin has.
        """
        self._abandon_ahead()
        self._listings.clear()
        store, context = self.graph.store, self.context
        # A shard is judged by the stage that made it: an index may only be behind.
        makers = of_kind(ShardsStage, stage.upstream.values())
        links = [shard for maker in makers for shard in context.manifest(maker).shards(store)]
        damaged = {error.name for error in damaged_shards(store, context.pool, links)}
        if damage.name not in {shard_name(link.fingerprint) for link in links}:
            damaged.add(damage.name)
        context.damaged = frozenset(damaged)
        for other in stage.upstream.values():
            # One with no inputs would look at the outside again, which this run has fixed.
            manifest = other.find(context.ref(other).folder)
            if other.inputs or manifest is None or not damaged.isdisjoint(manifest.made_files()):
                self._build(other, None)


def _beyond_repair(stage: AnyStage, damage: errors.DamagedError) -> errors.DamagedError:
    return errors.DamagedError(
        f"{stage.key} needs {stage.store.location(damage.name)}, which is damaged or missing, and "
        "which this recipe does not make again. Restore that file. If it is of a pinned build, "
        "`tokassets build --like KEY@NAME` makes it from that build's input files.",
        damage.name,
    )

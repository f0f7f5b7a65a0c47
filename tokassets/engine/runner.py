"""Builds stages: runs their tasks on one pool, checks the result, and only then publishes it."""

import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property, partial
from typing import Any, Self

from tokassets.core import errors
from tokassets.core.leases import holding
from tokassets.core.manifest import MANIFEST
from tokassets.core.pool import Pool
from tokassets.core.refs import Pin, Ref
from tokassets.core.shard_file import damaged_shards, shard_name
from tokassets.core.stage import Context, Outcome, Stage, Tally
from tokassets.engine.graph import Freshness, Graph, judge
from tokassets.exports.stage import ExportStage
from tokassets.shards.stage import ShardsStage
from tokassets.tokenizers.stage import TokenizerStage

_TASKS_AHEAD = 4  # for each worker, of the stages whose turn has not come


class CheckError(errors.DataError):
    def __init__(self, key: str, problems: dict[str, str | None]) -> None:
        failed = " ".join(f"{name}: {problem}" for name, problem in problems.items() if problem)
        super().__init__(f"A check failed, so {key} is not served. {failed}")
        self.problems = problems  # by check; None for one that passed


class _Started:
    """A plan whose tasks are on the pool. Closing `resources` stops them."""

    def __init__(self, stage: Stage[Any], context: Context, partitions: Sequence[int]) -> None:
        self.time = time.perf_counter()
        self.partitions = partitions
        self.plan = plan = stage.plan(context, partitions)
        with plan.resources:
            self._finished = context.pool.start(plan.task, plan.items)
            self.resources = plan.resources.pop_all()
        self.resources.callback(self._finished.close)
        if plan.progress:
            plan.progress.advance(0)

    def finish(self) -> Outcome[Any]:
        results = {}
        for place, result in self._finished:
            results[place] = result
            if self.plan.progress:
                self.plan.progress.advance(self.plan.weights[place])
        return self.plan.commit([results[place] for place in range(len(results))])


class Runner:
    """One run over a graph. As a context, it closes the pool and gives the lease back."""

    def __init__(self, graph: Graph, pool: Pool) -> None:
        self.graph = graph
        self.context = Context(pool)
        self.outcomes: dict[str, Outcome[Any]] = {}
        self._expected: set[str] = set()
        self._asked: set[str] = set()  # whose turn has come, or that were started before it
        self._ahead: dict[str, _Started] = {}
        self._settled: dict[str, Outcome[Any] | errors.TokassetsError] = {}
        self._lease: ExitStack | None = None
        self._warming: object = None  # its tasks stop once nothing holds it

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lease or ExitStack(), closing(self.context.pool):
            self._abandon_ahead()

    def expect(self, keys: Iterable[str]) -> None:
        """These will be built too, so their tasks may fill the cores that others leave idle."""
        is_first = not self._expected
        self._expected = set(keys)
        pool = self.context.pool
        is_nearby = is_first and pool.is_local and self.graph.store.is_local
        if is_nearby and not all(self.graph.stages[key].ref() for key in self._expected):
            # There is work to come, so the first workers load its code while Dagster starts.
            self._warming = pool.start(repr, [ExportStage] * min(pool.workers, 4))
            self._start_freezing()

    def _start_freezing(self) -> None:
        """Of one new tokenizer only, since each takes a process that holds transformers."""
        for key, stage in self.graph.stages.items():
            if key in self._expected and isinstance(stage, TokenizerStage) and not stage.ref():
                with suppress(Exception):  # it is planned again in its turn, and fails then
                    self._ahead[key] = _Started(stage, self.context, range(1))
                return

    def settle(self, keys: Iterable[str]) -> dict[str, str]:
        """Pin the sources and reuse whatever is fresh. Gives those assets' fingerprints.

        A later `build` of one gives the same outcome, or raises what stopped it here.
        """
        fresh: dict[str, Freshness] = {}
        for stage in (self.graph.stages[key] for key in keys):
            try:
                with errors.explaining_storage():
                    is_due = not stage.ref() or any(s.key not in fresh for s in stage.inputs)
                    if is_due or (stage.inputs and judge(self.context, stage, fresh).reasons):
                        continue
                self._settled[stage.key] = self.build(stage.key)
                fresh[stage.key] = Freshness("fresh", [])
            except errors.TokassetsError as error:
                self._settled[stage.key] = error
        return {key: self.outcomes[key].manifest.fingerprint for key in fresh}

    def build(self, key: str, partitions: Sequence[int] | None = None) -> Outcome[Any]:
        """By default every partition. Damage that it meets upstream is mended, once."""
        if isinstance(settled := self._settled.pop(key, None), Exception):
            raise settled
        if settled:
            return settled
        stage = self.graph.stages[key]
        self._asked.add(key)
        mended: dict[str, str] = {}
        attempt = partial(self._build, stage, partitions)
        with errors.explaining_storage():
            warnings = self._enter_store()
            while True:
                try:
                    outcome = errors.retrying(attempt, f"building {key}")
                    break
                except errors.DamagedError as damage:
                    if damage.name in mended:
                        raise
                    mended[damage.name] = f"{damage.name} was damaged or missing, and was rebuilt."
                    self._mend(stage, damage)
                except errors.DataError:
                    if not self._pin_again(stage):
                        raise
        outcome.warnings += [*warnings, *mended.values()]
        return outcome

    def _pin_again(self, stage: Stage[Any]) -> bool:
        """Whether a source that an earlier run pinned has changed, as when a row was mended."""
        if not isinstance(stage, ShardsStage) or stage.source.key in self.outcomes:
            return False
        if (pinned := stage.source.ref()) is None:
            return False
        if self._build(stage.source, None).manifest.folder == pinned.folder:
            return False
        self.context.say(f"The files of {stage.source.key} have changed, and were listed again.")
        return True

    def _enter_store(self) -> list[str]:
        if self._lease:
            return []
        with ExitStack() as lease:
            lease.enter_context(holding(self.graph.store, "build", self.graph.refs.owner))
            warnings = self.graph.refs.register(self.graph.digests)
            self._lease = lease.pop_all()
        return warnings

    def _build(self, stage: Stage[Any], partitions: Sequence[int] | None) -> Outcome[Any]:
        if partitions is None or not stage.is_partitioned:
            partitions = range(self.graph.partitions if stage.is_partitioned else 1)
        if stage.key in self._ahead and list(self._ahead[stage.key].partitions) != list(partitions):
            self._abandon_ahead()
        self.context.start_others = partial(self._start_ahead, partitions)
        started = self._ahead.pop(stage.key, None) or _Started(stage, self.context, partitions)
        with started.resources:
            if started.plan.items:
                self.context.start_others()
            outcome = started.finish()
        self._check(stage, outcome)
        if earlier := self.outcomes.get(stage.key):  # it ran again, to mend damage
            for partition, tally in outcome.shares.items():
                again = min(tally.reused, earlier.shares.get(partition, Tally()).built)
                tally.built += again
                tally.reused -= again
        if outcome.is_complete:
            self._publish(stage, outcome)
        outcome.seconds = time.perf_counter() - started.time
        self.outcomes[stage.key] = outcome
        return outcome

    def _start_ahead(self, partitions: Sequence[int]) -> None:
        waiting = self._expected - self.outcomes.keys()
        room = _TASKS_AHEAD * self.context.pool.workers
        for key, stage in self.graph.stages.items():
            if sum(len(started.plan.items) for started in self._ahead.values()) >= room:
                return
            is_ready = key in waiting and waiting.isdisjoint(stage.upstream)
            if is_ready and stage.is_partitioned and key not in self._asked:
                self._asked.add(key)
                with suppress(Exception):  # it is planned again in its turn, and fails then
                    self._ahead[key] = _Started(stage, self.context, partitions)

    def _abandon_ahead(self) -> None:
        while self._ahead:
            with suppress(OSError, errors.TokassetsError):  # `gc` clears what is left
                self._ahead.popitem()[1].resources.close()

    def _check(self, stage: Stage[Any], outcome: Outcome[Any]) -> None:
        problems = {check.__name__: check(self.context, outcome.manifest) for check in stage.checks}
        if any(problems.values()):
            # It may have passed before. Without its manifest, no reference or reader finds it.
            root, folder = stage.place(outcome.manifest.folder)
            root.remove(f"{folder}/{MANIFEST}")
            raise CheckError(stage.key, problems)

    @cached_property
    def _pins(self) -> list[Pin]:
        return list(self.graph.refs.pins().values())

    def _publish(self, stage: Stage[Any], outcome: Outcome[Any]) -> None:
        refs, manifest = self.graph.refs, outcome.manifest
        if outcome.is_new:
            manifest.commit(*stage.place(manifest.folder))
        known = stage.ref()
        if known and known.folder == manifest.folder and not outcome.is_new:
            outcome.facts = known.facts | outcome.facts
        upstream = {other.key: self.context.ref(other).folder for other in stage.inputs}
        ref = Ref(manifest.folder, upstream, stage.setting_digests(), outcome.facts, time.time())
        pins = [pin for pin in self._pins if pin.key == stage.key]
        last = [ref.folder for ref in refs.history(stage.key)[:1]] if pins else []
        if is_replaced := last not in ([], [ref.folder]):
            outcome.warnings += [
                f"This build supersedes {pin.key}@{pin.name}, which is kept. A job that is reading "
                "that one must not be resumed on this one, whose earlier rows differ too: continue "
                "from it with `after`."
                for pin in pins
                if [pin.folders[pin.key]] == last
            ]
        if is_replaced or ref != refs.get(stage.key, stage.digest):
            refs.put(stage.key, stage.digest, ref)
        self.context.record(stage, ref, manifest)
        if delivered := stage.deliver(ref, manifest):
            outcome.facts.update(delivered)
            refs.put(stage.key, stage.digest, ref)

    def _mend(self, stage: Stage[Any], damage: errors.DamagedError) -> None:
        """Delete whatever is damaged upstream of `stage`, and build on from there."""
        self._abandon_ahead()
        store, context = self.graph.store, self.context
        # A shard is judged by the stage that made it: an index may only be behind.
        makers = [other for other in stage.upstream.values() if isinstance(other, ShardsStage)]
        links = [shard for maker in makers for shard in context.manifest(maker).details.shards]
        if damage.name not in {shard_name(link.fingerprint) for link in links}:
            store.remove(damage.name)
        store.remove(*(error.name for error in damaged_shards(store, context.pool, links)))
        for other in stage.upstream.values():
            # One with no inputs would look at the outside again, which this run has pinned.
            if other.inputs or other.find(context.ref(other).folder) is None:
                self._build(other, None)

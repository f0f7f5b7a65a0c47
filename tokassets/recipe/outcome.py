"""What making a stage takes and gives: its tasks, its result, and the counts of each partition."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from tokassets.base.findings import Findings
from tokassets.compute.pool import Pool, Progress
from tokassets.store.manifest import Manifest

M = TypeVar("M", bound=Manifest)


@dataclass(frozen=True)
class StoredUnit:
    """A part of an object that is made or reused as a whole, such as a shard or a data file."""

    name: str
    partition: int  # 0 in an asset that has no partitions
    rows: int
    tokens: int
    bytes: int
    dropped: Mapping[str, int] = field(default_factory=dict)  # rows, by reason


@dataclass(frozen=True)
class Made(Generic[M]):
    """An object whose files are written. The runner checks it, and then commits its manifest."""

    manifest: M
    new_units: Collection[str] | None = None  # the names of those made now; None means all
    is_complete: bool = True  # else the manifest covers only some partitions, and is never written


@dataclass
class Tasks(Generic[M]):
    """Work for the pool, and what turns its results into an object."""

    finish: Callable[[list[Any]], Made[M]]  # takes the results in the order of the items
    task: Callable[[Any], Any] = lambda item: None
    items: Sequence[Any] = ()
    weights: Sequence[int] = ()  # of each item, in the unit of `progress`
    progress: Progress | None = None
    resources: ExitStack = field(default_factory=ExitStack)  # closed after `finish`


class RunningTasks(Generic[M]):
    """Tasks that are on the pool. Closing `resources` stops them."""

    def __init__(self, tasks: Tasks[M], pool: Pool) -> None:
        self.tasks = tasks
        with tasks.resources:
            self._finished = pool.start(tasks.task, tasks.items)
            self.resources = tasks.resources.pop_all()
        self.resources.callback(self._finished.close)
        if tasks.progress:
            tasks.progress.advance(0)

    def finish(self) -> Made[M]:
        results = {}
        for place, result in self._finished:
            results[place] = result
            if self.tasks.progress:
                self.tasks.progress.advance(self.tasks.weights[place])
        return self.tasks.finish([results[place] for place in range(len(results))])


@dataclass
class Tally:
    """What one partition holds, and how much of it this run had to make."""

    rows: int = 0
    tokens: int = 0
    bytes: int = 0
    built: int = 0  # units
    reused: int = 0
    dropped: Counter[str] = field(default_factory=Counter)  # rows, by reason
    work: int = 0  # tokens made in this run


def tallies_of(
    units: Iterable[StoredUnit], new_units: Collection[str] | None, partitions: Sequence[int]
) -> dict[int, Tally]:
    """Count the units of each of `partitions`. Of several with one name, only the first is new."""
    tallies, counted = {partition: Tally() for partition in partitions}, set()
    for unit in units:
        if (tally := tallies.get(unit.partition)) is None:
            continue
        tally.rows += unit.rows
        tally.tokens += unit.tokens
        tally.bytes += unit.bytes
        tally.dropped.update(unit.dropped)
        if (new_units is None or unit.name in new_units) and unit.name not in counted:
            counted.add(unit.name)
            tally.built += 1
            tally.work += unit.tokens
        else:
            tally.reused += 1
    return tallies


@dataclass
class Outcome(Generic[M]):
    """What one run of a stage gave."""

    manifest: M
    tallies: dict[int, Tally]  # by partition
    is_complete: bool = True
    facts: dict[str, str | None] = field(default_factory=dict)  # kept in the reference
    warnings: list[str] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)
    seconds: float = 0.0

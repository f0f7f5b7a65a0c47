"""What a run's log says of long work."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import dagster as dg

from tokassets.assets.names import Namespace
from tokassets.compute.pool import Progress, listening
from tokassets.recipe.runner import Runner

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def logging_to(log: dg.DagsterLogManager, runner: Runner, names: Namespace) -> Iterator[None]:
    """Send the runner's news and its progress to a run's log."""
    last_line = time.monotonic()

    def say(line: str) -> None:
        log.info(names.shown(line))

    def listen(work: Progress) -> None:
        nonlocal last_line
        if work.done == work.total or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            say(f"{work.what}: {work.done / work.total:.0%} of {work.total:,} {work.unit}")
            last_line = time.monotonic()

    runner.context.say = runner.context.pool.log = say
    with listening(listen):
        yield

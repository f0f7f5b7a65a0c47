"""Progress bars on a terminal, and a line now and then anywhere else."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, TaskID, TaskProgressColumn, TextColumn
from rich.progress import Progress as Bars

from tokassets.commands.terminal import in_bytes, in_time, scaled
from tokassets.compute.pool import Progress, WorkUnit, listening

_SECONDS_BETWEEN_LINES = 10
_FEW = 8  # pieces of work that each keep a line once they are done


def _figures(unit: WorkUnit, done: int, total: int, seconds: float) -> str:
    size = in_bytes if unit == "bytes" else lambda amount: f"{scaled(amount)} tokens"
    if not done:
        return size(total)
    left = seconds * (total - done) / done
    ending = f"{in_time(left)} left" if left else in_time(seconds)
    return f"{size(total)}, {size(done / max(seconds, 1e-6))}/s, {ending}"


@contextmanager
def showing_progress() -> Iterator[None]:
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}"),
        BarColumn(24),
        TaskProgressColumn(),
        TextColumn("{task.fields[figures]}"),
    )
    bars = Bars(*columns, console=console, disable=not console.is_terminal, redirect_stdout=False)
    tasks: dict[Progress, tuple[TaskID, float]] = {}
    last_line = time.monotonic()

    def listen(work: Progress) -> None:
        nonlocal last_line
        now = time.monotonic()
        done, total = work.done, work.total
        if work not in tasks:
            tasks[work] = bars.add_task(work.what, total=total, figures=""), now
        task, started = tasks[work]
        figures = _figures(work.unit, done, total, now - started)
        is_listed = len(tasks) <= _FEW or now - started > _SECONDS_BETWEEN_LINES
        bars.update(task, completed=done, figures=figures, visible=done < total or is_listed)
        if bars.disable and (
            (done == total and is_listed) or now - last_line > _SECONDS_BETWEEN_LINES
        ):
            print(f"{work.what}: {done / total:.0%} of {figures}", file=sys.stderr)
            last_line = now

    if not bars.disable:
        bars.start()
    try:
        with listening(listen):
            yield
    finally:
        if not bars.disable:
            bars.stop()

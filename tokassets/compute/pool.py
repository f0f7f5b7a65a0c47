"""The one seam for parallel work: what every pool offers, and the pool of local processes."""

import math
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import traceback
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any, Literal, TypeVar, cast

from tokassets.base.errors import TokassetsError
from tokassets.base.retries import retrying
from tokassets.store.files import Store

A = TypeVar("A")
R = TypeVar("R")
Results = Generator[tuple[int, R], None, None]
STARTED: Any = None
SMALL_JOB_SECONDS = 0.15  # about what it takes to start a worker
_MAX_DEATHS_PER_TASK = 3
WORKER_ENVIRONMENT = {
    # The pool is the parallelism; libraries that start a thread per core would fight it.
    "FASTOKENS_BPE_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # glibc would give each batch's buffers back to the system, and fault them in for the next.
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
}


class Pool(ABC):
    """Runs a module-level function, or a `partial` of one, over picklable items.

    A task may run more than once, after a transient failure or a lost worker, so it must be
    idempotent. The first other failure is raised in the caller.
    """

    is_local = True  # so a task may take, with threads, the cores that the others leave idle
    log: Callable[[str], None] | None = None  # gets its news, such as of workers that queue

    @property
    @abstractmethod
    def workers(self) -> int: ...

    @abstractmethod
    def _run(self, task: Callable[[A], R], items: Sequence[A]) -> Results[R]:
        """Hand the tasks over, yields `STARTED`, and then yields their results."""

    def start(self, task: Callable[[A], R], items: Sequence[A]) -> Results[R]:
        """Queue the items behind all earlier ones, and return at once.

        Iterating gives each item's place and result, as it finishes. Closing stops the rest.
        """
        results = self._run(task, items) if items else InlinePool()._run(task, items)
        next(results)
        return results

    def map(self, task: Callable[[A], R], items: Sequence[A]) -> list[R]:
        """Return the results in the order of the items."""
        with closing(self.start(task, items)) as finished:
            results = dict(finished)
        return [results[place] for place in range(len(items))]

    def for_job_of(self, seconds: float) -> "Pool":
        """Return this pool, or the calling process for a job that is too small to hand over."""
        return InlinePool() if seconds < SMALL_JOB_SECONDS else self

    def require_visible(self, what: str, locations: Sequence[str]) -> None:  # noqa: B027
        """Have a worker refuse its tasks unless it sees these files. A local one always does."""

    def require_shared(self, what: str, root: Store) -> None:  # noqa: B027
        """Have a worker refuse its tasks unless it sees what is written to `root` here."""

    def tell_idle(self, task: Callable[[], None]) -> None:  # noqa: B027
        """Have each local worker that has nothing to do run `task`."""

    def close(self) -> None:  # noqa: B027
        """Stop whatever is running, at once."""


class InlinePool(Pool):
    """Runs each task in the calling process, when its result is asked for."""

    workers = 1

    def _run(self, task: Callable[[A], R], items: Sequence[A]) -> Results[R]:
        yield STARTED
        for place, item in enumerate(items):
            yield place, run_task(task, item)


def run_task(task: Callable[[Any], R], item: Any) -> R:
    return retrying(partial(task, item), "reading or writing")


def pickled(task: Callable[[A], R], items: Sequence[A]) -> list[Callable[[], R]]:
    """Return a call for each item that holds only bytes, so that any thread may send it.

    Pickling asks an object for its `__dict__`. If two threads are the first to ask at once,
    CPython 3.11 can give the object two dicts over the same values, and free those twice. So
    whatever tasks share is pickled here, once, in the thread that made it.
    """
    shared = pickle.dumps(task)
    return [partial(_run_pickled, shared, pickle.dumps(item)) for item in items]


def _run_pickled(task: bytes, item: bytes) -> Any:
    return run_task(pickle.loads(task), pickle.loads(item))


def in_threads(task: Callable[[A], R], items: Iterable[A], threads: int) -> Iterator[tuple[A, R]]:
    """Yield each item with its result, in order. The caller's thread reads a few items ahead."""
    if threads == 1:
        yield from ((item, task(item)) for item in items)
        return
    pending: deque[tuple[A, futures.Future[R]]] = deque()
    with futures.ThreadPoolExecutor(threads) as executor:
        for item in items:
            pending.append((item, executor.submit(task, item)))
            if len(pending) > threads:
                oldest, future = pending.popleft()
                yield oldest, future.result()
        yield from ((item, future.result()) for item, future in pending)


def grouped(items: Sequence[A], weights: Sequence[int], most: int) -> list[list[A]]:
    """Return consecutive runs of `items` that weigh at most `most` each, or are one heavier
    item.
    """
    groups: list[list[A]] = []
    room = 0
    for item, weight in zip(items, weights, strict=True):
        if not groups or weight > room:
            groups.append([])
            room = most
        groups[-1].append(item)
        room -= weight
    return groups


WorkUnit = Literal["bytes", "tokens"]
Listener = Callable[["Progress"], None]
_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Tell `listener` of all progress, as well as those that listen already."""
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


@dataclass(eq=False)
class Progress:
    what: str
    unit: WorkUnit
    total: int
    done: int = 0

    def advance(self, amount: int) -> None:
        self.done += amount
        for listener in _listeners.get() if self.total else ():
            listener(self)


def usable_cores() -> int:
    """Return the cores that this process may use, within its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


class WorkerDiedError(Exception):
    """The argument is the process's exit status."""


class Worker:
    """One process, which imports only what its tasks need and cannot outlive this one.

    The standard library's pool imports the caller's main module, and so Dagster, in every worker.
    loky's adds two helper processes, and one death fails all the tasks that it has.
    """

    def __init__(self, environment: Mapping[str, str], log: IO[bytes] | None = None) -> None:
        """Start the process. With no `log`, only its errors are shown."""
        self._connection, theirs = Pipe()
        # A killed worker cannot delete its copies of remote files, which may be gigabytes.
        self._temporary = tempfile.mkdtemp(prefix="tokassets-")
        script = f"import {__name__} as pool; pool.serve({theirs.fileno()}, {self._temporary!r})"
        path = os.pathsep.join(entry or os.getcwd() for entry in sys.path)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", script],
            stdin=subprocess.PIPE,
            stdout=log or subprocess.DEVNULL,
            stderr=log,
            pass_fds=[theirs.fileno()],
            env={**os.environ, **environment, "PYTHONPATH": path},
            process_group=0,  # Ctrl-C reaches only the parent, which then stops the workers
        )
        theirs.close()

    def call(self, task: Callable[[], R]) -> R:
        """Run `task` in the process. No other thread may share its objects: see `pickled`."""
        try:
            self._connection.send(task)
            result, error = self._connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerDiedError(self._process.wait()) from None
        if error is not None:
            raise error
        return cast(R, result)

    def stop(self) -> None:
        with self._process:
            self._process.kill()
        shutil.rmtree(self._temporary, ignore_errors=True)


def serve(descriptor: int, temporary: str) -> None:
    """Run a worker: answer the driver's tasks until it hangs up."""

    def exit_with_parent() -> None:
        os.read(0, 1)  # the parent never writes, so this returns when it is gone
        shutil.rmtree(temporary, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    tempfile.tempdir = temporary
    connection = Connection(descriptor)
    with suppress(EOFError, ConnectionError):
        while message := connection.recv_bytes():
            connection.send(_answer(message))
    exit_with_parent()


def _answer(message: bytes) -> tuple[Any, Exception | None]:
    """Run one task, and return its result or its error.

    An error has its traceback as a note, and a stand-in if it does not survive pickling.
    """
    try:
        return pickle.loads(message)(), None
    except Exception as error:
        try:
            portable = pickle.loads(pickle.dumps(error))
        except Exception:
            portable = RuntimeError(f"{type(error).__name__}: {error}")
        portable.add_note(f"In a worker:\n{''.join(traceback.format_exception(error))}")
        return None, portable


class LocalPool(Pool):
    """Starts workers when they are first needed, keeps them, and replaces any that die."""

    def __init__(self, workers: int | None = None) -> None:
        self._count = workers or usable_cores()
        self._threads = futures.ThreadPoolExecutor(self._count)  # each waits for one worker
        self._lock = threading.Lock()
        self._idle: list[Worker] = []
        self._busy: dict[object, set[Worker]] = {}  # by batch, for as long as it is wanted

    @property
    def workers(self) -> int:
        return self._count

    def _run(self, task: Callable[[A], R], items: Sequence[A]) -> Results[R]:
        batch = object()
        self._busy[batch] = set()
        try:
            places = {
                self._threads.submit(self._call, batch, call): place
                for place, call in enumerate(pickled(task, items))
            }
            yield STARTED
            for future in futures.as_completed(places):
                yield places.pop(future), future.result()
        finally:
            self._stop(batch)

    def _call(self, batch: object, call: Callable[[], R]) -> R:
        for _ in range(_MAX_DEATHS_PER_TASK):
            with self._lock:
                if batch not in self._busy:
                    raise futures.CancelledError
                worker = self._idle.pop() if self._idle else Worker(WORKER_ENVIRONMENT)
                self._busy[batch].add(worker)
            status = None
            try:
                return worker.call(call)
            except WorkerDiedError as death:
                status = str(death)
            finally:
                with self._lock:
                    self._busy.get(batch, set()).discard(worker)
                    if batch in self._busy and status is None:
                        self._idle.append(worker)
                    else:
                        worker.stop()
        raise TokassetsError(
            f"A worker died {_MAX_DEATHS_PER_TASK} times on the same task (exit status "
            f"{status}). Unless it printed another cause above, it most likely lacked memory: "
            "build again with fewer `--workers`. Finished work is kept."
        )

    def tell_idle(self, task: Callable[[], None]) -> None:
        with self._lock, suppress(WorkerDiedError):  # its next task replaces it
            for worker in self._idle:
                worker.call(task)

    def _stop(self, batch: object) -> None:
        with self._lock:
            for worker in self._busy.pop(batch, ()):
                worker.stop()

    def close(self) -> None:
        for batch in list(self._busy):
            self._stop(batch)
        self._threads.shutdown(cancel_futures=True)
        while self._idle:
            self._idle.pop().stop()

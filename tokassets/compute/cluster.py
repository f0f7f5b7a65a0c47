"""A pool on an existing Dask cluster, and what a worker must have and see to join it."""

import itertools
import logging
import math
import queue
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from itertools import islice
from typing import Any

from tokassets.base.errors import RecipeError, TokassetsError, require_extra
from tokassets.base.retries import seconds_in
from tokassets.base.version import VERSION, installed_version
from tokassets.compute.pool import STARTED, A, Pool, R, Results, pickled
from tokassets.store.files import PARTIAL, Store

_CONNECT_SECONDS = 15
_ANSWER_SECONDS = 60
_SILENCE_VARIABLE = "TOKASSETS_WORKER_SECONDS"
_SILENCE_SECONDS = 600  # for which a build goes on with no worker that answers
_LOOKS_AT_WORKERS = 20  # within that time
_TASKS_PER_THREAD = 4
_MOST_FILES_SHOWN = 32  # the latest, since every task carries their names


# Those that decide bytes, or whose objects travel between the driver and the workers.
_LIBRARIES = ("tokenizers", "transformers", "fastokens", "numpy", "pyarrow", "jinja2", "pydantic")


@cache
def own_versions() -> tuple[tuple[str, str | None], ...]:
    python = ".".join(map(str, sys.version_info[:2]))
    libraries = ((name, installed_version(name)) for name in _LIBRARIES)
    return (("Python", python), ("tokassets", VERSION), *libraries)


@dataclass(frozen=True)
class Requirements:
    versions: tuple[tuple[str, str | None], ...]
    # Each is what the worker must see, and a file of it.
    probes: tuple[tuple[str, str], ...] = ()  # that the driver wrote
    files: tuple[tuple[str, str], ...] = ()


def require(requirements: Requirements, worker: str) -> None:
    """Refuse a worker that does not meet the requirements. This runs in that worker."""
    versions = dict(own_versions())
    for name, version in requirements.versions:
        if versions.get(name) != version:
            raise RecipeError(
                f"The Dask worker {worker} has {name} {versions.get(name)}, and this machine has "
                f"{version}. Install the same versions on both."
            )
    for what, location in (*requirements.probes, *requirements.files):
        _require_file(what, location, worker)


@lru_cache(4096)
def _require_file(what: str, location: str, worker: str) -> None:
    folder, _, name = location.rpartition("/")
    try:
        problem = None if Store(folder).exists(name) else f"it finds no {location}"
    except (OSError, TokassetsError) as error:
        problem = str(error).rstrip(".")
    if problem:
        raise RecipeError(
            f"The Dask worker {worker} cannot see {what}: {problem}. Use "
            "a shared file system or object storage, and give the workers its credentials."
        )


class DaskPool(Pool):
    """Connects to a scheduler when it is first needed; the cluster itself is left as it is."""

    is_local = False
    _tending_seconds = math.inf  # between calls of `_tend_workers`, at most

    def __init__(self, address: str, store: Store) -> None:
        self._address = address
        self._store = store
        self._requirements = Requirements(own_versions())
        self._priorities = itertools.count(step=-1)
        self._resources = ExitStack()
        self._failure: TokassetsError | None = None
        self._connected: Any = None
        self._tasks_done = 0

    @property
    def _client(self) -> Any:
        if self._failure:  # every other step would wait as long, to fail in the same way
            raise self._failure
        if self._connected is None:
            try:
                self._connected = self._connect()
                self.require_shared("the store", self._store)
                self._require_of_every_worker(self._connected)
            except TokassetsError as error:
                self._failure = error
                raise
        return self._connected

    def _connect(self) -> Any:
        require_extra("dask", "`compute: {dask: ...}`")
        from distributed import Client

        try:
            client = Client(self._address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise TokassetsError(
                f"No Dask scheduler answers at {self._address}: {error}. Start one, or "
                "build locally with `--workers N`."
            ) from error
        self._resources.callback(client.close)
        seconds = seconds_in(_SILENCE_VARIABLE, _SILENCE_SECONDS)
        try:
            client.wait_for_workers(1, timeout=seconds)
        except TimeoutError as error:
            raise TokassetsError(
                f"No worker joined the Dask scheduler at {self._address} in "
                f"{seconds:g} seconds. Start some, and build again."
            ) from error
        return client

    @cached_property
    def workers(self) -> int:
        return max(1, int(sum(self._client.nthreads().values())))

    def _require_of_every_worker(self, client: Any) -> None:
        """Check all the workers.

        A worker that does not answer is leaving, or is checked with its first task.
        """
        try:
            answers = client.run(
                _require_here,
                self._requirements,
                on_error="return",
                callback_timeout=_ANSWER_SECONDS,
            )
        except TimeoutError:
            return
        for worker, answer in answers.items():
            if isinstance(answer, TokassetsError):
                raise answer
            if isinstance(answer, Exception) and not isinstance(answer, OSError):
                raise RecipeError(
                    f"The Dask worker {worker} cannot run tokassets {VERSION} ({answer}). "
                    "Install the same environment there."
                )

    def require_visible(self, what: str, locations: Sequence[str]) -> None:
        files = (*self._requirements.files, *((what, location) for location in locations))
        self._requirements = replace(self._requirements, files=files[-_MOST_FILES_SHOWN:])

    def require_shared(self, what: str, root: Store) -> None:
        """Write a probe, which stays until the pool closes, for the workers that join later."""
        probe = f"{PARTIAL}/tokassets-{uuid.uuid4().hex}.probe"
        root.write(probe, b"probe")
        self._resources.callback(_remove_probe, root, probe)
        probes = (*self._requirements.probes, (what, root.location(probe)))
        self._requirements = replace(self._requirements, probes=probes)

    def _run(self, task: Callable[[A], R], items: Sequence[A]) -> Results[R]:
        client = self._client
        import distributed

        waiting, job = enumerate(pickled(task, items)), uuid.uuid4().hex
        running: dict[Any, int] = {}
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def submit(count: int) -> None:
            if client.status != "running":
                raise self._lost()
            for place, call in islice(waiting, count):
                key, priority = f"tokassets-{job}-{place}", next(self._priorities)
                future = client.submit(_Call(self._requirements, call), key=key, priority=priority)
                running[future] = place
                future.add_done_callback(finished.put)

        try:
            submit(max(_TASKS_PER_THREAD * self.workers, 4096))
            yield STARTED
            while running:
                future = self._next_finished(finished)
                try:
                    result = future.result()
                except distributed.KilledWorker as error:
                    raise TokassetsError(
                        "Dask workers kept dying on one task, most likely for lack of memory. "
                        "Finished work is kept; give each thread more memory and build again."
                    ) from error
                except CancelledError as error:
                    raise self._lost() from error
                self._tasks_done += 1
                place = running.pop(future)
                future.release()
                submit(1)
                yield place, result
        finally:
            if running and client.status == "running":
                with suppress(OSError):  # the scheduler is gone, and its tasks with it
                    client.cancel(list(running))

    def _next_finished(self, finished: queue.SimpleQueue[Any]) -> Any:
        """Wait for a task to end, for as long as any worker sends the scheduler heartbeats."""
        limit = seconds_in(_SILENCE_VARIABLE, _SILENCE_SECONDS)
        heartbeats: dict[str, float] = {}
        heard, has_warned = time.monotonic(), False
        while True:
            if self._tend_workers():
                heard = time.monotonic()
            with suppress(queue.Empty):
                return finished.get(timeout=min(limit / _LOOKS_AT_WORKERS, self._tending_seconds))
            if self._client.status != "running":
                raise self._lost()
            workers = self._client.scheduler_info(n_workers=-1)["workers"]
            latest = {address: worker["last_seen"] for address, worker in workers.items()}
            if not latest.items() <= heartbeats.items():
                heartbeats, heard, has_warned = latest, time.monotonic(), False
            silence = time.monotonic() - heard
            if silence >= limit:
                raise TokassetsError(
                    f"No worker of the scheduler at {self._address} has answered for {limit:g} "
                    "seconds. Finished work is kept; restart the workers and build again, or set "
                    f"${_SILENCE_VARIABLE} to wait longer."
                )
            if silence >= limit / 10 and not has_warned:
                has_warned = True
                logging.getLogger("tokassets").warning(
                    "No Dask worker answers. The build fails in %d seconds unless one does.",
                    limit - silence,
                )

    def _tend_workers(self) -> bool:
        """Do what keeps workers coming, and say whether any are on their way."""
        return False

    def _lost(self) -> TokassetsError:
        return TokassetsError(
            f"The Dask scheduler at {self._address} is gone, or cancelled this build's tasks. "
            "Finished work is kept; build again when the cluster is back."
        )

    def close(self) -> None:
        self._resources.close()


def _remove_probe(root: Store, name: str) -> None:
    with suppress(OSError, TokassetsError):
        root.remove(name)


def _require_here(requirements: Requirements, dask_worker: Any) -> None:
    require(requirements, dask_worker.address)


class _Call:
    """Hides a task's arguments from Dask, which would search and rebuild them."""

    def __init__(self, requirements: Requirements, call: Callable[[], Any]) -> None:
        self._requirements = requirements
        self._call = call

    def __call__(self) -> Any:
        import distributed

        # A batch system's workers join at any time, so the checks at the start miss some.
        require(self._requirements, distributed.get_worker().address)
        return self._call()

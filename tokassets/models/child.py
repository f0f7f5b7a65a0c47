"""Runs a task in one child process or several, which cannot outlive the build.

A child gives back all of its memory and its GPU, and keeps torch out of the build's process.
"""

import os
import pickle
import signal
import socket
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from typing import IO, Any, cast

from tokassets.base.errors import TokassetsError, require_extra
from tokassets.base.printable import Lines
from tokassets.compute.pool import Progress, R, Worker, WorkerDiedError, WorkUnit, usable_cores
from tokassets.recipe.outcome import M, Made, StoredUnit
from tokassets.recipe.stage import Context, Stage

Say = Callable[[str], None]

_NEWS, _PROGRESS = "tokassets-news: ", "tokassets-progress: "
_LOOPBACK = "127.0.0.1"
_READ_SECONDS = 0.2  # between two looks at the children's output
_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONUNBUFFERED": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# accelerate's would turn on FSDP or DeepSpeed, whatever `args` says.
_LAUNCHER_MODES = ("TORCHELASTIC_USE_AGENT_STORE", "ACCELERATE_USE_")

_rendezvous: list[Any] = []  # keeps the first child's server open


def announce(message: str) -> None:
    """In a child, pass a line to the `say` of `run_in_child`."""
    os.write(1, f"\n{_NEWS}{message}\n".encode())


def advance(amount: int, total: int, unit: WorkUnit) -> None:
    """In a child, move the build's progress bar. All the processes share one `total`."""
    os.write(1, f"\n{_PROGRESS}{amount} {total} {unit}\n".encode())


def rank_and_count() -> tuple[int, int]:
    """Return which child this process is, and how many there are."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def work_alone(gpus: int) -> tuple[int, int]:
    """In a child, leave the others' group and take a GPU in turn. Return `rank_and_count`."""
    rank, count = rank_and_count()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)
    if gpus and count > 1:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus))))
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[rank % gpus]
    return rank, count


def gpu_count(what: str) -> int:
    """Return how many GPUs a child could use."""
    require_extra("models", what)
    child = Worker(_ENVIRONMENT)
    try:
        return child.call(_count_gpus)
    finally:
        child.stop()


def _count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def run_in_child(task: Callable[[], R], what: str, say: Say, processes: int = 1) -> R:
    """Run a picklable task in children, and return the first one's result.

    Raise any TokassetsError.
    """
    require_extra("models", what)
    with ExitStack() as stack:
        log = stack.enter_context(tempfile.NamedTemporaryFile("ab", prefix="tokassets-"))
        waiters = stack.enter_context(ThreadPoolExecutor(processes))
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // processes))
        environment = _ENVIRONMENT | {"OMP_NUM_THREADS": threads}
        children = [Worker(environment, log) for _ in range(processes)]
        for child in children:
            stack.callback(child.stop)
        port = children[0].call(_serve_rendezvous) if processes > 1 else None
        shared = pickle.dumps(task)  # here, since the waiting threads must not pickle one object
        tasks = (partial(_run, shared, rank, processes, port) for rank in range(processes))
        calls = [
            waiters.submit(c.call, its_task) for c, its_task in zip(children, tasks, strict=True)
        ]
        tail = _follow(stack.enter_context(open(log.name, "rb")), calls, what, say)
        errors = [error for call in calls if call.done() and (error := call.exception())]
    for error in sorted(errors, key=lambda error: not isinstance(error, TokassetsError)):
        if isinstance(error, TokassetsError):
            raise error
        ending = f"stopped with exit status {error}" if type(error) is WorkerDiedError else "failed"
        cause = ", most likely for lack of memory" if error.args == (-signal.SIGKILL,) else ""
        message = (
            f"{what} {ending}{cause}. Checkpoints and finished shards are kept, so building again "
            f"resumes. Its last output:\n{tail}{''.join(getattr(error, '__notes__', []))}"
        )
        raise TokassetsError(Lines(message.rstrip()))
    return cast(R, calls[0].result())


def _follow(log: IO[bytes], calls: list[Future[R]], what: str, say: Say) -> str:
    """Pass on news and progress until all end or one fails. Return the last other output."""
    tail: deque[str] = deque(maxlen=80)
    bar, rest, has_ended = None, b"", False
    while not has_ended:
        done, running = wait(calls, _READ_SECONDS, FIRST_EXCEPTION)
        has_ended = not running or any(call.exception() for call in done)
        *lines, rest = (rest + log.read() + (b"\n" if has_ended else b"")).split(b"\n")
        for line in (line.decode(errors="replace") for line in lines):
            if line.startswith(_NEWS):
                say(line.removeprefix(_NEWS))
            elif line.startswith(_PROGRESS):
                amount, total, unit = line.removeprefix(_PROGRESS).split()
                bar = bar or Progress(what, cast(WorkUnit, unit), int(total))
                if int(amount) or not bar.done:
                    bar.advance(int(amount))
            elif line.strip():
                tail.append(f"{line}\n")
    return "".join(tail)


def _serve_rendezvous() -> int:
    """Start the store at which the children meet, and return its port.

    torch's own server listens on every interface, but it reuses one that is on its port.
    """
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    listener = socket.create_server((_LOOPBACK, 0))
    port, descriptor = int(listener.getsockname()[1]), listener.detach()
    server = TCPStore(
        _LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=descriptor
    )
    _rendezvous.append(server)
    return port


def _run(task: bytes, rank: int, count: int, port: int | None) -> Any:
    """Run the task in a child, in the environment that torchrun would give it."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    modes = [name for name in os.environ if name.startswith(_LAUNCHER_MODES)]
    for name in (*place, *modes):  # the build may run under a launcher
        os.environ.pop(name, None)
    if count > 1:
        os.environ.update({name: str(number) for name, number in place.items()})
        os.environ.update(MASTER_ADDR=_LOOPBACK, MASTER_PORT=str(port))
    else:  # with several GPUs in sight, Trainer would multiply the batch size by their number
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.partition(",")[0]
    return pickle.loads(task)()


Draft = tuple[M, Callable[[], M]]  # a manifest with no files yet, and what fills and commits it


class ChildStage(Stage[M, Draft[M]]):
    """A stage whose object is made whole, in a child process, and has no ledger."""

    rows_are = "models"
    is_partitioned = False
    has_ledger = False
    is_on_request = True

    @property
    def row_count(self) -> int:
        return 1

    def fingerprint(self, resolved: Draft[M]) -> str:
        return resolved[0].fingerprint

    def make(self, context: Context, resolved: Draft[M], partitions: Sequence[int]) -> Made[M]:
        with self.naming():
            return Made(resolved[1]())

    def units(self, manifest: M) -> list[StoredUnit]:
        return [StoredUnit(manifest.fingerprint, 0, self.row_count, 0, manifest.size)]

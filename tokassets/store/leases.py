"""Leases keep builds and garbage collection apart.

Each side writes its lease and then looks for the other's, so they never both go ahead. A lease is
renewed while its holder lives.
"""

import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal

import psutil

from tokassets.base.errors import DataError, TokassetsError
from tokassets.store.files import Store

Role = Literal["build", "gc"]

LEASE_SECONDS = 900

_RENEW_SECONDS = 60


def _machine() -> str:
    """Return a name for the space in which a process id means something."""
    with suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


@dataclass(frozen=True)
class Lease:
    machine: str
    pid: int
    expires: float
    recipe: str | None = None

    @property
    def is_live(self) -> bool:
        return self.expires > time.time() and (self.machine != _machine() or _runs(self.pid))


def _runs(pid: int) -> bool:
    """Say whether a process runs. It asks with a signal, since /proc may hide other users'."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return True
    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return True


def leases(store: Store, role: Role, recipe: str | None = None) -> dict[str, bool]:
    """Say of each lease whether it is live.

    With `recipe`, only those that were taken for it count.
    """
    alive = {}
    for name in (f"leases/{name}" for name in store.sizes("leases") if name.startswith(role)):
        try:
            lease = store.read_json(name, Lease)
        except DataError:  # writes are atomic, so its machine lost power
            alive[name] = False
            continue
        if lease and recipe in (None, lease.recipe):
            alive[name] = lease.is_live
    return alive


@contextmanager
def holding(store: Store, role: Role, recipe: str | None = None) -> Iterator[None]:
    """Hold a lease for the length of the block. A build waits here for any collection to end."""
    name, released = f"leases/{role}-{uuid.uuid4().hex}.json", threading.Event()

    def renew() -> None:
        store.write_json(name, Lease(_machine(), os.getpid(), time.time() + LEASE_SECONDS, recipe))

    def keep_renewing() -> None:
        while not released.wait(_RENEW_SECONDS):
            with suppress(OSError, TokassetsError):  # there are many more tries before it lapses
                renew()

    try:
        renew()
    except FileNotFoundError:  # a collection cleared the partial file of this very write
        renew()
    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        while role == "build" and any(leases(store, "gc").values()):
            time.sleep(1)
        yield
    finally:
        released.set()
        renewer.join()  # or a last renewal could bring the lease back
        with suppress(OSError, TokassetsError):
            store.remove(name)

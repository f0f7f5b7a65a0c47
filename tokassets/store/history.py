"""Which builds each asset of a project has served, and when any build was last read.

`after`, `gc` and `tokassets log` go by these.
"""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise

from tokassets.base.errors import TokassetsError
from tokassets.store.files import Store
from tokassets.store.refs import Refs, refs_in

LOG = "log"  # beside a project's references
READS = "reads"  # a folder of the store
READ_MARK_SECONDS = 3600  # a mark is renewed once it is so old


@dataclass(frozen=True)
class LoggedBuild:
    folder: str
    time: float  # from when it was the asset's present build
    cause: str
    data: str | None = None  # its `data_digest`, which outlasts it
    until: float | None = None

    @property
    def fingerprint(self) -> str:
        return self.folder.rpartition("/")[2]


def logged_in(store: Store, folder: str, key: str) -> list[LoggedBuild]:
    """Return the builds of one folder of references, the first first."""
    if (logged := store.recall(f"{folder}/{LOG}/{key}.json", list[LoggedBuild])) is not None:
        return logged
    # A store of format 3 or less has no log, and only the last build with each of the settings.
    refs = sorted(refs_in(store, folder, key), key=lambda ref: ref.time)
    builds = [
        LoggedBuild(ref.folder, ref.time, "not recorded") for ref in refs if not ref.questions
    ]
    return [replace(one, until=later.time) for one, later in pairwise(builds)] + builds[-1:]


@dataclass(frozen=True)
class History:
    store: Store
    refs: Refs

    def builds(self, key: str) -> list[LoggedBuild]:
        """Return an asset's builds, the newest first. One that came back stands twice."""
        logs = (logged_in(self.store, folder, key) for folder in self.refs.past_folders)
        return sorted((one for log in logs for one in log), key=lambda one: -one.time)

    def last(self, key: str) -> LoggedBuild | None:
        return next(reversed(logged_in(self.store, self.refs.folder, key)), None)

    def add(self, key: str, build: LoggedBuild | None) -> None:
        """Say that an asset serves another build from now on, or none."""
        logged = logged_in(self.store, self.refs.folder, key)
        is_open = bool(logged) and logged[-1].until is None
        if build and logged and logged[-1].folder == build.folder:
            logged[-1] = replace(logged[-1], until=None)
        elif build or is_open:
            if is_open:
                logged[-1] = replace(logged[-1], until=time.time())
            logged += [build] if build else []
        else:
            return
        self.store.write_json(f"{self.refs.folder}/{LOG}/{key}.json", logged, durable=True)


@dataclass(frozen=True)
class ReadMark:
    folder: str
    time: float


def mark_read(store: Store, folder: str) -> None:
    """Tell `gc` that a job reads this build. A reader that may not write there leaves no mark."""
    name = f"{READS}/{folder.rpartition('/')[2]}.json"
    with suppress(OSError, TokassetsError):
        known = store.recall(name, ReadMark)
        if known is None or known.time < time.time() - READ_MARK_SECONDS:
            store.write_json(name, ReadMark(folder, time.time()))

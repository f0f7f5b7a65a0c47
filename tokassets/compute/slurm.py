"""A pool of Dask workers in Slurm jobs, which last as long as one build.

dask-jobqueue gives the scheduler and the jobs' script. The jobs are submitted here, since it would
neither replace one that has left the queue, nor pass on what Slurm says of one that it refuses.
"""

import logging
import re
import shlex
import shutil
import subprocess
import sys
import time
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from tokassets.base.errors import RecipeError, TokassetsError, require_extra
from tokassets.base.settings import Positive, Settings, Texts, at_most
from tokassets.compute.cluster import DaskPool
from tokassets.compute.pool import WORKER_ENVIRONMENT
from tokassets.store.files import Store

MAX_JOBS = 1000
MAX_CORES = 1024
SLURM_FOLDER = ".tokassets/slurm"  # beside the recipe
_COMMAND_SECONDS = 120
_LEAVING_SECONDS = 60
_SECONDS_BETWEEN_LOOKS = (2, 30)  # at the queue: at first, and at most
_LOG_LINES = 5
# Why a job waits, where it would for ever.
_HOPELESS = re.compile(
    r"Per(Job|Node)|^(Partition(\w+Limit|Config)|Invalid\w+|Bad\w+|\w+NotAllowed)$"
)
_ENVIRONMENT = WORKER_ENVIRONMENT | {
    "PYTHONSAFEPATH": "1",
    # On Python 3.11, Dask's profiler can freeze a worker.
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
}


def _written_like(pattern: str, example: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.IGNORECASE):
            raise ValueError(f"{text!r} is not understood; write it like {example}")
        return text

    return AfterValidator(check)


_WORD = r"[\w.,:@+-]+"
_MEMORY = r"(\d{1,12}) ?([KMGT])(?:i?B)?"


class Slurm(Settings):
    """The Slurm jobs that `tokassets build` submits for its workers."""

    jobs: Annotated[Positive, at_most(MAX_JOBS, "give each more `cores`")] = Field(
        1, description="This many jobs run or wait at a time. One that ends is replaced."
    )
    cores: Annotated[Positive, at_most(MAX_CORES, "a job has one node")] = Field(
        description="Each job has this many cores of one node, and a worker on each."
    )
    memory: Annotated[str, _written_like(_MEMORY, "200GB")] = Field(
        description="Each job has this much memory, such as `200GB`, which to Slurm is 200 GiB."
    )
    walltime: Annotated[str, _written_like(r"(\d+-)?\d+(:\d+){0,2}", '"04:00:00"')] = Field(
        "01:00:00", description="Each job has this time limit, as `sbatch --time` takes it."
    )
    partition: Annotated[str, _written_like(_WORD, "cpu")] | None = Field(
        None, description="The jobs run in this partition."
    )
    account: Annotated[str, _written_like(_WORD, "my_lab")] | None = Field(
        None, description="The jobs are charged to this account."
    )
    interface: Annotated[str, _written_like(_WORD, "ib0")] | None = Field(
        None, description="The build and its workers talk through this network interface."
    )
    options: Texts | None = Field(
        None, description="`sbatch` gets these too, such as `--qos=high`."
    )


class SlurmPool(DaskPool):
    """Submits its jobs with the first task, so a build with nothing to do submits none."""

    _tending_seconds = 1

    def __init__(self, settings: Slurm, store: Store, beside: Path) -> None:
        super().__init__("this build", store)
        self._settings = settings
        self._name = f"tokassets-{uuid.uuid4().hex[:12]}"
        self._folder = beside.absolute() / SLURM_FOLDER / self._name
        self._script = ""
        self._jobs: dict[str, tuple[str, str]] = {}  # by id, the state and the reason for it
        self._ended: list[str] = []  # since a task last finished
        self._tasks_seen = 0
        self._started = self._next_look = 0.0
        self._news = ""
        self._keeps_logs = False

    @property
    def workers(self) -> int:
        return self._settings.jobs * self._settings.cores

    def _connect(self) -> Any:
        require_extra("slurm", "`compute: {slurm: ...}`")
        if shutil.which("sbatch") is None:
            raise RecipeError(
                "`compute: {slurm: ...}` needs `sbatch`, which is not on the PATH. Build on a "
                "login node, or locally with `--workers N`."
            )
        from distributed import Client

        self._folder.mkdir(parents=True)
        self._resources.callback(self._remove_logs)
        cluster = self._resources.enter_context(self._cluster())
        self._address = cluster.scheduler_address
        client = self._resources.enter_context(Client(cluster, set_as_default=False))
        self._script = cluster.job_script().replace(
            str(self._folder), shlex.quote(str(self._folder))
        )
        self._resources.callback(self._cancel)
        self._started = time.monotonic()
        self._submit()
        return client

    def _cluster(self) -> Any:
        from dask_jobqueue import SLURMCluster

        settings, private_pages = self._settings, "127.0.0.1:0"
        try:
            return SLURMCluster(
                cores=settings.cores,
                processes=settings.cores,
                memory=re.sub(_MEMORY, r"\1\2iB", settings.memory.upper(), flags=re.IGNORECASE),
                job_mem=re.sub(_MEMORY, r"\1\2", settings.memory.upper(), flags=re.IGNORECASE),
                walltime=settings.walltime,
                queue=settings.partition,
                account=settings.account,
                interface=settings.interface,
                job_name=self._name,
                python=shlex.quote(sys.executable),
                job_script_prologue=[f"export {name}={v}" for name, v in _ENVIRONMENT.items()],
                worker_extra_args=[
                    '--name "job-$SLURM_JOB_ID"',
                    "--memory-limit 0",  # Slurm keeps the limit, and a task's share may vary
                    f"--no-dashboard --dashboard-address {private_pages}",
                ],
                # Whoever reaches a scheduler or a worker can run code in it, so each needs a key.
                security=True,
                shared_temp_directory=str(self._folder),
                scheduler_options={"dashboard": False, "dashboard_address": private_pages},
                silence_logs=logging.CRITICAL,
            )
        except (ValueError, RuntimeError) as error:
            raise RecipeError(f"compute.slurm: {error.__cause__ or error}") from error

    def _submit(self) -> None:
        logs = f"{str(self._folder).replace('%', '%%')}/%j.log"
        words = ["sbatch", "--parsable", *(self._settings.options or ())]
        words += [f"--job-name={self._name}", f"--output={logs}"]
        while len(self._jobs) < self._settings.jobs:
            done = _call(words, self._script)
            if done.returncode == 0:
                self._jobs[done.stdout.split()[-1].partition(";")[0]] = ("PENDING", "None")
            elif self._jobs:  # there may be a limit on how many wait, so try again later
                return
            else:
                said = "; ".join(done.stderr.strip().splitlines()).rstrip(".")
                raise RecipeError(f"Slurm refuses the job of `compute.slurm`. {said}.")

    def _queue(self) -> dict[str, tuple[str, str]] | None:
        """Return this build's jobs, or None if Slurm does not answer now."""
        done = _call(["squeue", "--noheader", "--all", f"--name={self._name}", "--format=%i|%T|%r"])
        rows = (line.split("|", 2) for line in done.stdout.splitlines())
        return None if done.returncode else {job: (state, why) for job, state, why in rows}

    def _tend_workers(self) -> bool:
        if (now := time.monotonic()) >= self._next_look:
            least, most = _SECONDS_BETWEEN_LOOKS
            self._next_look = now + min(most, max(least, (now - self._started) / 10))
            try:
                self._look()
            except TokassetsError as error:
                self._failure = error
                raise
        return not any(state == "RUNNING" for state, _ in self._jobs.values())

    def _look(self) -> None:
        if (queue := self._queue()) is None:
            return
        if self._tasks_seen < self._tasks_done:
            self._ended, self._tasks_seen = [], self._tasks_done
        live = {job: facts for job, facts in queue.items() if facts[0] != "COMPLETING"}
        for job in sorted(self._jobs.keys() - live.keys()):
            self._ended.append(job)
            self._announce(f"Slurm job {job} has ended, and another takes its place.")
        self._jobs = live
        if len(self._ended) > 2 * self._settings.jobs + 1:
            raise self._never_worked()
        if live and all(_HOPELESS.search(why) for _, why in live.values()):
            asked = self._settings
            raise RecipeError(
                f"Slurm will never start the jobs of `compute.slurm`. Its reason is "
                f"{next(iter(live.values()))[1]}: each asks for {asked.cores:,} cores and "
                f"{asked.memory} for {asked.walltime}. Compare `scontrol show partition`, and the "
                "account's limits."
            )
        self._submit()
        states = Counter(
            state.lower() + ("" if state == "RUNNING" or why == "None" else f" ({why})")
            for state, why in self._jobs.values()
        )
        news = ", ".join(f"{count:,} {state}" for state, count in sorted(states.items()))
        if news != self._news:
            self._news = news
            self._announce(f"Slurm jobs {self._name}: {news}.")

    def _announce(self, news: str) -> None:
        print(news, file=sys.stderr)
        if self.log:
            self.log(news)

    def _never_worked(self) -> TokassetsError:
        self._keeps_logs = True
        log = self._folder / f"{self._ended[-1]}.log"
        said = f"It wrote no {log}, so its node may not share that folder."
        with suppress(FileNotFoundError):
            lines = log.read_text("utf-8", "replace").splitlines()[-_LOG_LINES:]
            said = f"The last one's log, {log}, ends with: {' '.join(lines)}"
        return TokassetsError(
            f"{len(self._ended):,} Slurm jobs ended, and no task finished meanwhile. The nodes "
            "need this Python environment, a way to this machine (see `interface`), and a "
            f"`walltime` that is long enough for a task. {said}"
        )

    def _cancel(self) -> None:
        """Cancel the jobs, and wait for them, so that none writes to the store without a lease."""
        _call(["scancel", f"--name={self._name}"])
        deadline = time.monotonic() + _LEAVING_SECONDS
        while self._queue() and time.monotonic() < deadline:
            time.sleep(0.5)

    def _remove_logs(self) -> None:
        if not self._keeps_logs:
            shutil.rmtree(self._folder, ignore_errors=True)


def _call(words: list[str], given: str = "") -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            words,
            input=given,
            capture_output=True,
            text=True,
            timeout=_COMMAND_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(words, 1, "", f"{words[0]} does not answer")

"""Debian's Slurm with one node, in a network namespace from which nothing else can be reached."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tokassets_tests.operations.rig import until

_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "unshare", "nsenter", "ip")
_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
_SETTINGS = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
KillWait=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000 State=UNKNOWN
PartitionName=cpu Nodes={host} Default=YES MaxTime=120 State=UP
"""


def why_it_cannot_run():
    if os.geteuid() != 0:
        return "Slurm's daemons and a network namespace need root"
    if absent := [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]:
        return f"{', '.join(absent)} not installed; see .ci/run"
    if subprocess.run(["unshare", "--net", "true"], capture_output=True, check=False).returncode:
        return "this machine allows no network namespace"
    return None


class Slurm:
    def __init__(self, folder, holder):
        self.env = {"SLURM_CONF": f"{folder}/slurm.conf", "PATH": _PATH}
        self.enter = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]

    def run(self, *words, check=True):
        done = subprocess.run(
            [*self.enter, *words],
            env=os.environ | self.env,
            capture_output=True,
            text=True,
            check=False,
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def jobs(self):
        return self.run("squeue", "--noheader", "--format=%i").split()


@contextmanager
def serve_slurm():
    with ExitStack() as stack:
        folder = Path(
            stack.enter_context(tempfile.TemporaryDirectory())
        )  # a socket's path is short
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start(*words, **options):
            process = subprocess.Popen(words, **{"stdout": log, "stderr": log} | options)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = start("unshare", "--net", "sh", "-c", "echo; exec cat", **pipes)
        stack.enter_context(holder.stdin)
        stack.enter_context(holder.stdout).readline()
        slurm, host = Slurm(folder, holder), socket.gethostname().partition(".")[0]
        slurm.run("ip", "link", "set", "lo", "up")
        slurm.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # or no name resolves
        (folder / "slurm.conf").write_text(_SETTINGS.format(host=host, folder=folder))
        (folder / "munge.key").write_bytes(os.urandom(128))
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        munge = [f"--{option}={folder}/munge.{name}" for option, name in files.items()]
        env = os.environ | slurm.env
        start(*slurm.enter, "munged", "--foreground", "--force", *munge, env=env)
        until((folder / "munge.socket").exists, "munge")
        for daemon in ("slurmctld", "slurmd"):
            start(*slurm.enter, daemon, "-D", env=env)
        until(lambda: "idle" in slurm.run("sinfo", check=False), "an idle node")
        try:
            yield slurm
        finally:
            slurm.run("scancel", "--partition=cpu")
            until(lambda: not slurm.jobs(), "the jobs to end")

"""What every Python process of a build on Slurm runs first. On `PYTHONPATH` in those tests.

With `$HANG_AT`, the first worker that would publish such a file hangs instead, and leaves the id of
its job in the link `$HUNG_JOB`.
"""

import os
import sys
import threading
from contextlib import suppress

import distributed.utils

from tokassets.compute import pool

# Dask finds its own address by connecting a socket toward a public one.
distributed.utils._get_ip = lambda *_, **__: "127.0.0.1"
if "HANG_AT" in os.environ:
    pool.SMALL_JOB_SECONDS = 0  # else the workers would get little of so small a build


def _hang(event, arguments):
    if event == "os.rename" and os.fspath(arguments[1]).endswith(os.environ["HANG_AT"]):
        with suppress(FileExistsError):
            os.symlink(os.environ["SLURM_JOB_ID"], os.environ["HUNG_JOB"])
            threading.Event().wait()


if {"HANG_AT", "SLURM_JOB_ID"} <= os.environ.keys():
    sys.addaudithook(_hang)

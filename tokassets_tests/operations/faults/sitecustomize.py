"""Makes a process hang or die just before it publishes a file. On `PYTHONPATH` in some tests.

`$FAULT` is JSON: `action`, `patterns` of file names, and `marks`, a folder where each process that
meets a pattern leaves its id. A process dies only if it is the first to meet that pattern.
"""

import json
import os
import re
import signal
import sys
import threading

FAULT = json.loads(os.environ["FAULT"])


def _meet(event, arguments):
    if event != "os.rename" or "pool.serve(" not in sys.orig_argv[-1]:
        return
    for number, pattern in enumerate(FAULT["patterns"]):
        if re.search(pattern, os.fspath(arguments[1])):
            name = os.getpid() if FAULT["action"] == "hang" else number
            try:
                os.symlink(str(os.getpid()), f"{FAULT['marks']}/{name}")
            except FileExistsError:
                continue
            if FAULT["action"] == "hang":
                threading.Event().wait()
            os.kill(os.getpid(), signal.SIGKILL)


sys.addaudithook(_meet)

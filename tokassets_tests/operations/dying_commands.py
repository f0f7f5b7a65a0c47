"""Runs commands that are killed as they first change a store, each in a fork.

Usage: `python -m tokassets_tests.operations.dying_commands JSON`, where that is a list of the words
of each command. It prints whether each was killed: one that changes nothing runs to its end.
"""

import json
import os
import signal
import sys

from tokassets.commands.app import app


def _die_after_a_change(event, arguments):
    """Let one change happen, besides those to leases, and die before the next."""
    if event not in ("os.rename", "os.remove"):
        return
    target = str(arguments[1] if event == "os.rename" else arguments[0])
    if "/store/" in target and (event == "os.rename" or "/.partial/" not in target):
        _changes.append(target)
    if any("/leases/" not in name for name in _changes[:-1]):
        os.kill(os.getpid(), signal.SIGKILL)


_changes = []

if __name__ == "__main__":
    killed = []
    for words in json.loads(sys.argv[1]):
        if not (child := os.fork()):
            os.dup2(2, 1)
            sys.addaudithook(_die_after_a_change)
            os._exit(app(words, standalone_mode=False) or 0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        killed.append({0: False, -signal.SIGKILL: True}[code])
    print(json.dumps(killed))

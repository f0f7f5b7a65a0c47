"""Builds projects that are killed at given points, each in a fork, which saves the imports.

Usage: `python -m tokassets_tests.operations.dying FOLDER KEY N ...`. Each build is sent SIGKILL
as its asset `KEY` is about to publish its `N`th file, counted from 0.
"""

import os
import signal
import sys
from itertools import count
from pathlib import Path
from unittest import mock

import tokassets.tokenizers.chat.encoder  # noqa: F401
from tokassets.recipe.runner import Runner
from tokassets_tests.kit import Project


def watching_publications(watch):
    """Calls `watch(key, target)` before every file that an asset publishes in this process."""
    build, replace = Runner.build, os.replace

    def watched(run, key, partitions=None):
        def publish(source, target):
            watch(key, str(target))
            replace(source, target)

        with mock.patch("os.replace", publish):
            return build(run, key, partitions)

    return mock.patch.object(Runner, "build", watched)


def _build_and_die(folder, key, number):
    numbers = count()

    def watch(building, target):
        if building == key and is_certain(target) and next(numbers) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    with watching_publications(watch):
        Project(Path(folder)).build()


def is_certain(target):
    """Whether every build publishes it. Hashes are remembered only of files that are old enough."""
    return "/seen/" not in target


if __name__ == "__main__":
    for folder, key, number in zip(*[iter(sys.argv[1:])] * 3, strict=True):
        if not (child := os.fork()):
            _build_and_die(folder, key, int(number))
            os._exit(0)
        if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGKILL:
            sys.exit(f"The build in {folder} was not killed.")

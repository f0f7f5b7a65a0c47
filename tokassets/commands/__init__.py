"""The command line: a module for each command, imported only when that command runs."""

from tokassets.commands.app import main

__all__ = ["main"]

"""The package's version, and the versions of the libraries that it runs on."""

from functools import cache
from importlib import metadata

VERSION = "0.1.0"


@cache
def installed_version(distribution: str) -> str | None:
    """Return the version of an installed distribution, found without importing it."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None

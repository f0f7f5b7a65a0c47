"""What one user's stores share: frozen tokenizers and probes' verdicts. Any of it may be lost."""

import hashlib
import os
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from tokassets.store.files import Store, adapter_of
from tokassets.store.manifest import fingerprint, record_of, versions_of

T = TypeVar("T")

CACHE_VARIABLE = "TOKASSETS_CACHE"
_LIBRARIES = (
    *("tokenizers", "transformers", "huggingface_hub", "sentencepiece", "protobuf", "jinja2"),
    *("fastokens", "numpy", "pyarrow", "orjson"),
)


def _root() -> Store | None:
    if (given := os.environ.get(CACHE_VARIABLE)) == "off":
        return None
    if given:
        return Store(os.path.abspath(os.path.expanduser(given)))
    folder = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Store(f"{folder}/tokassets") if os.path.isabs(folder) else None  # a user with no home


@cache
def _installation() -> str:
    """Return a hash of this package's code, which may change under one version, and all it runs
    on.
    """
    return fingerprint(
        "installation",
        code=sorted(record_of(file).sha256 for file in Path(__file__).parent.rglob("*.py")),
        versions=versions_of(*_LIBRARIES),
        platform=[platform.python_version(), platform.system(), platform.machine()],
    )


def _name(key: str) -> str:
    return f"{_installation()}/{key}"


def _seal(key: str, content: bytes) -> bytes:
    """Return an entry's seal. It covers the name too, so that no entry can pass for another."""
    return hashlib.sha256(_name(key).encode() + content).hexdigest().encode()


def cached(key: str, shape: type[T]) -> T | None:
    """Return what this installation kept under `key`; None if that is missing, unreadable or
    altered.
    """
    if root := _root():
        with suppress(OSError):
            seal, _, content = root.read(_name(key)).partition(b"\n")
            if seal == _seal(key, content):
                value: T = adapter_of(shape).validate_json(content)
                return value
    return None


def keep(key: str, value: Any) -> None:
    """Write an entry, whole or not at all. A cache that is read-only or full is no error."""
    if root := _root():
        content = adapter_of(type(value)).dump_json(value)
        with suppress(OSError):
            root.write(_name(key), _seal(key, content) + b"\n" + content)

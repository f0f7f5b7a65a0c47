"""A project's references in a remote store, read in a few requests however many they are.

One file holds a copy of them all, and one listing says which have changed since it was written.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from tokassets.store.files import Store

_Copies = dict[str, tuple[str | None, str]]  # by name, a file's tag and its content
_THREADS = 10


@dataclass(frozen=True, eq=False)
class RefFiles(Store):
    """The store, as references and their logs are read from it."""

    # While `copied` lasts: for its folder, each file's content, or None once that is written.
    _folders: dict[str, dict[str, bytes | None]] = field(default_factory=dict)

    @contextmanager
    def copied(self, folder: str) -> Iterator[None]:
        """Read `folder` as it is now, for a block so short that other runs need not be seen."""
        if not self.is_local:
            copies = self.renew_copy(folder).items()
            self._folders[f"{folder}/"] = {f"{folder}/{n}": c.encode() for n, (_, c) in copies}
        try:
            yield
        finally:
            self._folders.clear()

    def renew_copy(self, folder: str) -> _Copies:
        memo, tags = f"seen/{folder}.json", self.tags(folder)
        known = (self.recall(memo, _Copies) if tags else None) or {}
        copies = {name: known[name] for name, tag in tags.items() if tag and name in known}
        copies = {name: copy for name, copy in copies.items() if copy[0] == tags[name]}

        def fetch(name: str) -> None:
            with suppress(FileNotFoundError):
                copies[name] = tags[name], self.read(f"{folder}/{name}").decode(errors="replace")

        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(fetch, tags.keys() - copies.keys()))
        if copies != known:
            self.remember(memo, copies)
        return copies

    def _copies_with(self, name: str) -> dict[str, bytes | None] | None:
        return next((c for folder, c in self._folders.items() if name.startswith(folder)), None)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        if (copies := self._copies_with(name)) is not None:
            if name not in copies:
                raise FileNotFoundError(name)
            if (content := copies[name]) is not None:
                return content[start:stop]
        return super().read(name, start, stop)

    def write(self, name: str, data: bytes | memoryview, *, durable: bool = False) -> None:
        if (copies := self._copies_with(name)) is not None:
            copies[name] = None
        super().write(name, data, durable=durable)

    def children(self, folder: str) -> list[str]:
        if (copies := self._copies_with(f"{folder}/")) is None:
            return super().children(folder)
        below = (
            name.removeprefix(f"{folder}/") for name in copies if name.startswith(f"{folder}/")
        )
        return sorted({name.partition("/")[0] for name in below})

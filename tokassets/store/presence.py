"""Whether shards and annotations are in the store, in few requests where that is remote.

A run lists their folder once. In a store so large that even this would take most of a run's
requests, manifests are trusted, but for the files that a reader has missed. Every use of a file
checks it all the same.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property

from tokassets.base.errors import TokassetsError
from tokassets.store.files import Store

_MISSED = "seen/missed"
_FIRST_PREFIX = "00"  # of 256
_MOST_IN_A_PREFIX = 128
_NAMES_A_REQUEST = 1000


class _ShardListing:
    def __init__(self, store: Store, folder: str) -> None:
        self._store = store
        self._folder = folder
        self._sizes: dict[str, int] | None = None

    @cached_property
    def is_large(self) -> bool:
        return len(self._store.sizes(f"{self._folder}/{_FIRST_PREFIX}")) > _MOST_IN_A_PREFIX

    @cached_property
    def missed(self) -> set[str]:
        return {f"{self._folder}/{name}" for name in self._store.sizes(f"{_MISSED}/{self._folder}")}

    def sizes(self, names: Sequence[str]) -> dict[str, int]:
        """Return the sizes that are known, with those of any of `names` that are new since."""
        unknown = [name for name in names if name not in (self._sizes or ())]
        if self._sizes is None or len(unknown) > len(self._sizes) // _NAMES_A_REQUEST:
            self._sizes = self._store.sizes_of(self._folder, names)
        else:
            for name in unknown:
                with suppress(FileNotFoundError):
                    self._sizes[name] = self._store.size(name)
        return self._sizes


Listings = dict[tuple[Store, str], _ShardListing]
_listings: ContextVar[Listings | None] = ContextVar("listings", default=None)


@contextmanager
def keeping(listings: Listings) -> Iterator[None]:
    """Keep in `listings` what is listed within the block, and use what is there."""
    token = _listings.set(listings)
    try:
        yield
    finally:
        _listings.reset(token)


def _listing(store: Store, folder: str) -> _ShardListing:
    listings = {} if (kept := _listings.get()) is None else kept
    return listings.setdefault((store, folder), _ShardListing(store, folder))


def sizes_among(store: Store, folder: str, names: Sequence[str]) -> dict[str, int]:
    """Return the sizes of those of `names`, all below `folder`, that exist; and maybe others."""
    if store.is_local:
        return store.sizes_of(folder, names)
    return _listing(store, folder).sizes(names)


def are_present(store: Store, folder: str, expected: Mapping[str, int]) -> bool:
    """Say whether the files that a manifest names are there, at those sizes."""
    if not expected:
        return True
    if not store.is_local and (listing := _listing(store, folder)).is_large:
        return all(map(store.exists, listing.missed & expected.keys()))
    return expected.items() <= sizes_among(store, folder, [*expected]).items()


def note_missed(store: Store, name: str) -> None:
    """Have later builds look for a file that a manifest names, and that could not be read."""
    if not store.is_local:
        with suppress(OSError, TokassetsError):
            store.write(f"{_MISSED}/{name}", b"")

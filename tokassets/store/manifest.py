"""Objects: folders named by a fingerprint, committed by writing their typed manifest last."""

import hashlib
import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import orjson
from pydantic import BaseModel, ConfigDict, PlainSerializer, ValidationError

from tokassets.base.errors import DamagedError, DataError
from tokassets.base.findings import Findings
from tokassets.base.version import VERSION, installed_version
from tokassets.store.files import Store, adapter_of
from tokassets.store.shard_file import ShardLink

MANIFEST = "manifest.json"
OBJECT_KINDS: dict[str, type["Manifest"]] = {}  # by the folder that holds their objects
_LONG_LIST = 1000
_HASH_SCHEME = 1  # every name in every store rests on it

# Takes local copies of some files, and gives the one that is wrong and how; or None.
ContentTest = Callable[[list[Path]], tuple[str, str] | None]


@dataclass(frozen=True)
class Amount:
    rows: int = 0
    tokens: int = 0

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.rows + other.rows, self.tokens + other.tokens)

    def __bool__(self) -> bool:
        return bool(self.rows or self.tokens)

    def __str__(self) -> str:
        return f"{self.rows:,} rows and {self.tokens:,} tokens"


@dataclass
class Ledger:
    """Each figure is counted where it arises, never derived from the others."""

    read: Amount = Amount()
    written: Amount = Amount()
    added: dict[str, Amount] = field(default_factory=dict)
    dropped: dict[str, Amount] = field(default_factory=dict)

    def add(self, reason: str, amount: Amount) -> None:
        if amount:
            self.added[reason] = self.added.get(reason, Amount()) + amount

    def drop(self, reason: str, amount: Amount) -> None:
        if amount:
            self.dropped[reason] = self.dropped.get(reason, Amount()) + amount

    def absorb(self, other: "Ledger") -> None:
        self.read += other.read
        self.written += other.written
        for reason, amount in other.added.items():
            self.add(reason, amount)
        for reason, amount in other.dropped.items():
            self.drop(reason, amount)

    def imbalance(self) -> str | None:
        """Say what does not add up, or return None if the ledger balances."""
        came = sum(self.added.values(), self.read)
        went = sum(self.dropped.values(), self.written)
        return None if came == went else f"{came} came in, but {went} went out or were dropped"


def fingerprint(kind: str, **decides: Any) -> str:
    """Return the name of whatever `decides` determines."""
    content = orjson.dumps([_HASH_SCHEME, kind, decides], option=orjson.OPT_SORT_KEYS)
    return hashlib.sha256(content).hexdigest()[:32]


@dataclass(frozen=True)
class FileRecord:
    bytes: int
    sha256: str


def record_of(content: bytes | Path) -> FileRecord:
    if isinstance(content, bytes):
        return FileRecord(len(content), hashlib.sha256(content).hexdigest())
    with content.open("rb") as file:
        return FileRecord(content.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


def _brief_if_long(items: list[Any]) -> Any:
    if not items:
        return []
    adapter = adapter_of(list[type(items[0])])  # type: ignore[misc]
    return adapter.dump_python(items, mode="json", exclude_defaults=len(items) > _LONG_LIST)


# For a list of dataclasses, which are then written without the fields that are at their defaults.
BRIEF_IF_LONG = PlainSerializer(_brief_if_long)


class Record(BaseModel):
    """A part of a manifest that is written as it was given: no default added, no key lost.

    A subclass declares the fields that some code reads.
    """

    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)


@dataclass(kw_only=True)
class Manifest:
    """Describes the folder `<kind>/<fingerprint>`. It holds no time, root folder or secret.

    Each kind of object has a subclass, which gives `settings` and `details` their types.
    """

    KIND: ClassVar[str]
    VERSION: ClassVar[int] = 1  # of the kind's layout. It is no part of any fingerprint
    IS_PRODUCT: ClassVar[bool] = False  # a job may still use an outdated one

    format_version: int = 0  # the kind's version when it was written
    kind: str = ""
    fingerprint: str
    versions: dict[str, str | None] = field(default_factory=lambda: {"tokassets": VERSION})
    settings: Any = field(default_factory=dict)
    needs: list[str] = field(default_factory=list)  # folders of the objects needed to read it
    files: dict[str, FileRecord] = field(default_factory=dict)
    ledger: Ledger = field(default_factory=Ledger)
    warnings: list[str] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)
    details: Any = field(default_factory=dict)

    def __init_subclass__(cls) -> None:
        if "KIND" in vars(cls):
            OBJECT_KINDS[cls.KIND] = cls

    def __post_init__(self) -> None:
        self.format_version = self.format_version or self.VERSION
        self.kind = self.kind or self.KIND

    @property
    def folder(self) -> str:
        return f"{self.kind}/{self.fingerprint}"

    @property
    def size(self) -> int:
        return sum(record.bytes for record in self.files.values())

    @classmethod
    def read(cls, store: Store, folder: str, *, checked: bool = True) -> Self | None:
        """Return the manifest in `folder`, as the kind that it states; None if nothing was
        committed.
        """
        name = f"{folder}/{MANIFEST}".lstrip("/")
        where = store.location(name)
        if (content := store.read_json(name, dict[str, Any])) is None:
            return None
        kind = OBJECT_KINDS.get(str(content.get("kind")).partition("/")[0])
        version = content.get("format_version")
        if kind is None or not issubclass(kind, cls) or not isinstance(version, int):
            raise DataError(f"{where} is not a manifest that tokassets {VERSION} expects there.")
        if version > kind.VERSION:
            raise DataError(
                f"{where} has format version {version}, and this tokassets reads {kind.KIND} up to "
                f"{kind.VERSION}. Upgrade tokassets."
            )
        if checked and content.pop("checksum", None) != fingerprint("manifest", content=content):
            raise DataError(f"{where} was altered. Delete it and build again.")
        try:
            return cast(Self, adapter_of(kind).validate_python(kind.upgraded(content)))
        except (ValidationError, KeyError, TypeError) as error:
            raise DataError(f"{where} is not a tokassets manifest.") from error

    @classmethod
    def load(cls, store: Store, folder: str) -> Self:
        """Return the manifest of an object that must exist."""
        if (manifest := cls.read(store, folder)) is None:
            raise DataError(f"{store.location(folder)} is missing. Run `tokassets build`.")
        return manifest

    @classmethod
    def find(cls, store: Store, folder: str) -> Self | None:
        """Return the manifest in `folder` if nothing of its object is missing."""
        manifest = cls.read(store, folder)
        return manifest if manifest and manifest.is_whole(store, folder) else None

    def is_whole(self, store: Store, folder: str) -> bool:
        sizes = store.sizes(folder) if self.files else {}
        return all(sizes.get(name) == record.bytes for name, record in self.files.items())

    def put(self, store: Store, name: str, content: bytes, folder: str | None = None) -> None:
        """Write a file into the object's folder, and list it."""
        store.write(f"{folder or self.folder}/{name}", content, durable=True)
        self.files[name] = record_of(content)

    def commit(self, store: Store, folder: str | None = None) -> Self:
        """Make the object visible."""
        content = adapter_of(type(self)).dump_python(self, mode="json", exclude_unset=True)
        content["checksum"] = fingerprint("manifest", content=content)
        store.write_json(f"{folder or self.folder}/{MANIFEST}", content, durable=True)
        return self

    # What gc, verify and repair need to know of a kind.

    def lineage(self) -> list[str]:
        """Return the folders of the objects that are kept for as long as this one is."""
        return self.needs

    def read_through(self) -> list[str]:
        """Return the folders of the objects whose files its rows are read from."""
        return []

    def shards(self, store: Store, *, used_only: bool = False) -> Sequence[ShardLink]:
        """Return the shards that it points into."""
        return []

    def shared_files(self) -> list[str]:
        """Return the annotations and the copies of lists that are kept for as long as it is."""
        return []

    def data_digest(self, store: Store) -> str:
        """Return a hash that two builds share only if a trainer reads the same in both."""
        return self.fingerprint

    def made_files(self) -> list[str]:
        """Return every file of the store that making it writes, and so can replace."""
        return [f"{self.folder}/{name}" for name in self.files]

    @classmethod
    def upgraded(cls, content: dict[str, Any]) -> dict[str, Any]:
        """Return the JSON of a manifest of any earlier version in the shape of the present one."""
        return content

    def unlisted_files(self) -> dict[str, bool]:
        """Return its files that have no checksum, and whether each must be there."""
        return {}

    def content_tests(self) -> list[tuple[list[str], ContentTest]]:
        """Return groups of its files, each with what finds a fault that their checksums cannot."""
        return []

    @classmethod
    def unfinished_files(cls, store: Store, folder: str, names: list[str]) -> list[str]:
        """Return which of `names`, in a folder with no manifest, a stopped build left there."""
        return []


def versions_of(*libraries: str) -> dict[str, str | None]:
    return {"tokassets": VERSION} | {name: installed_version(name) for name in libraries}


def damaged_file(store: Store, name: str) -> DamagedError:
    return DamagedError(
        f"{store.location(name)} is damaged or missing. Delete it and run `tokassets build`.", name
    )


def read_listed(store: Store, folder: str, name: str, record: FileRecord) -> bytes:
    """Return a file of an object, checked against its record."""
    with suppress(FileNotFoundError):
        if record_of(content := store.read(f"{folder}/{name}".lstrip("/"))) == record:
            return content
    raise damaged_file(store, f"{folder}/{name}")


def map_listed(store: Store, manifest: Manifest, name: str) -> mmap.mmap | bytes:
    """Map a checked file of an object, so that processes share it and little is resident."""
    record = manifest.files[name]
    with suppress(FileNotFoundError), store.reading(f"{manifest.folder}/{name}") as path:
        if record_of(path) == record:
            with path.open("rb") as file:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if record.bytes else b""
    raise damaged_file(store, f"{manifest.folder}/{name}")

"""Files below one root, local or on any fsspec file system. Every write appears whole or never."""

import errno
import functools
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

import orjson
from pydantic import TypeAdapter, ValidationError

from tokassets.base import errors
from tokassets.base.retries import retrying

T = TypeVar("T")

PARTIAL = ".partial"
_CONCURRENT_READS = 10
_MOST_INDENTED_BYTES = 1 << 20
AZURE = ("az://", "abfs://", "abfss://")
_EXTRAS = {"s3": ("s3://", "s3a://"), "azure": AZURE}
_CREDENTIALS = {  # by the package that a client's errors come from
    **dict.fromkeys(("botocore", "aiobotocore"), "$AWS_ACCESS_KEY_ID or ~/.aws"),
    "azure": "$AZURE_STORAGE_CONNECTION_STRING or `az login`",
}


def open_filesystem(url: str, **options: Any) -> tuple[Any, str]:
    """Return the fsspec file system of a URL, and the path on it."""
    import fsspec

    for extra, schemes in _EXTRAS.items():
        if url.startswith(schemes):
            errors.require_extra(extra, f"An {url.partition(':')[0]}:// address")
    try:
        filesystem, path = fsspec.url_to_fs(url, **options)
    except (ValueError, ImportError) as error:
        problem = f"Cannot open {url}: {errors.reason_of(error)}."
        if url.startswith(AZURE):
            problem += " Set $AZURE_STORAGE_CONNECTION_STRING or $AZURE_STORAGE_ACCOUNT_NAME."
        raise errors.RecipeError(problem) from None
    return filesystem, path


@functools.cache
def _filesystem(url: str, process: int) -> tuple[Any, str]:
    """Open a file system once for each process, because an fsspec client does not survive a
    fork.
    """
    return open_filesystem(url, use_listings_cache=False)


adapter_of: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def as_json(value: Any) -> bytes:
    """Return JSON that is indented, unless it is too long for anybody to read."""
    content = orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE)
    if len(content) > _MOST_INDENTED_BYTES:
        return content
    return orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


def write_behind(file: IO[bytes]) -> None:
    """Start writing to disk, without waiting, and free the pages that are there already."""
    if sys.platform == "linux":
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _unless_absent(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


def _is_object_store(filesystem: Any) -> bool:
    """Say whether a file system has no folders, and shows an upload all at once."""
    protocols = filesystem.protocol
    names = {protocols} if isinstance(protocols, str) else set(protocols)
    return not names.isdisjoint({"s3", "gs", "gcs", "abfs"})


def find_remote(filesystem: Any, path: str, depth: int | None = None) -> dict[str, dict[str, Any]]:
    """Return every file below `path`, down to `depth`, with its description.

    Not fsspec's general `find`, which leaves out any folder whose listing fails.
    """
    if depth is None and _is_object_store(filesystem):  # one listing, without folders
        return dict(filesystem.find(path, detail=True))
    try:
        entries = filesystem.ls(path, detail=True)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    files = {}
    for entry in entries:
        if entry["type"] != "directory":
            files[entry["name"]] = entry
        elif depth != 1 and entry["name"].rstrip("/") != path.rstrip("/"):
            files |= find_remote(filesystem, entry["name"], depth and depth - 1)
    return files


def _request(action: Callable[[], T], doing: str) -> T:
    """Make a request with retries, and explain a client's refusals, which are no `OSError`."""
    try:
        return retrying(action, doing)
    except Exception as error:
        refusal = error.__cause__ if type(error) is RuntimeError else error  # as adlfs wraps it
        if not (credentials := _CREDENTIALS.get(type(refusal).__module__.partition(".")[0])):
            raise
        raise errors.TokassetsError(
            f"Failed {doing}: {errors.reason_of(refusal)}. Check the address, and the credentials "
            f"in {credentials}."
        ) from None


def _read_remote(filesystem: Any, path: str, start: int, stop: int | None) -> bytes:
    if start < 0 and "abfs" in filesystem.protocol:  # it takes no offset from the end
        start = max(0, filesystem.size(path) + start)
    # Given no range, s3fs would first ask for the file's size.
    is_ranged = (start, stop) != (0, None) or "s3" in filesystem.protocol
    span = {"start": start, "end": stop} if is_ranged else {}
    try:
        return bytes(filesystem.cat_file(path, **span))
    except Exception as error:
        # An object store refuses a range that starts past the end, where a disk gives nothing.
        if span and "InvalidRange" in str(error.__cause__ or error):
            return b""
        raise


@dataclass(frozen=True)
class Store:
    """A root: an absolute local path or a URL. Names are relative to it, with `/` between parts."""

    url: str

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    def location(self, name: str) -> str:
        """Return the path or URL by which others reach `name`."""
        return f"{self.url.rstrip('/')}/{name}".rstrip("/")

    def _remote(self, name: str) -> tuple[Any, str]:
        filesystem, root = _filesystem(self.url, os.getpid())
        return filesystem, f"{root.rstrip('/')}/{name}".rstrip("/")

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        """Read a file or a range of it. A negative `start` counts from the end."""
        if not self.is_local:
            if start == stop:
                return b""
            filesystem, path = self._remote(name)
            return _request(lambda: _read_remote(filesystem, path, start, stop), f"reading {name}")
        with open(self.location(name), "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size + start) if start < 0 else start)
            return file.read(-1 if stop is None else stop - start)

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """Read each file's `start:stop`, whole. A remote store's are read several at a time."""

        def read(wanted: tuple[str, int, int]) -> bytes:
            name, start, stop = wanted
            if len(data := self.read(name, start, stop)) != stop - start:
                raise errors.DataError(f"{self.location(name)} is cut short. Build again.")
            return data

        if self.is_local:
            return [read(wanted) for wanted in ranges]
        with ThreadPoolExecutor(_CONCURRENT_READS) as threads:
            return list(threads.map(read, ranges))

    def read_json(self, name: str, shape: type[T]) -> T | None:
        """Return a JSON file's value, which must be of that shape; None if there is no such
        file.
        """
        try:
            value: T = adapter_of(shape).validate_json(self.read(name), strict=True)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValidationError as error:
            raise errors.DataError(
                f"{self.location(name)} is damaged ({error.errors()[0]['msg']}). Delete it and "
                "build again."
            ) from None
        return value

    def recall(self, name: str, shape: type[T]) -> T | None:
        """Read JSON that can be made again. A damaged or forbidden file is as good as none."""
        with suppress(errors.DataError, PermissionError):
            return self.read_json(name, shape)
        return None

    def recall_bytes(self, name: str) -> bytes:
        """Read a cache, which is empty if it is missing or forbidden.

        The caller checks its content.
        """
        with suppress(FileNotFoundError, PermissionError):
            return self.read(name)
        return b""

    def remember(self, name: str, value: Any) -> None:
        """Write a cache, unless the store is read-only."""
        try:
            (self.write if isinstance(value, bytes) else self.write_json)(name, value)
        except OSError as error:
            if not isinstance(error, PermissionError) and error.errno != errno.EROFS:
                raise

    @contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        """Yield a local path with the file's content, for the length of the block."""
        if self.is_local:
            yield Path(self.location(name))
            return
        with tempfile.TemporaryDirectory(prefix="tokassets-") as folder:
            copy = Path(folder, "copy")
            self.download(name, copy)
            yield copy

    def download(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        if self.is_local:
            shutil.copyfile(self.location(name), target)
        else:
            filesystem, path = self._remote(name)
            _request(lambda: filesystem.get_file(path, str(target)), f"reading {name}")

    @contextmanager
    def writing(self, name: str, *, durable: bool = False) -> Iterator[Path]:
        """Yield a local path to write, which becomes `name` if the block ends without an error.

        `durable` waits for the disk. Files that are checksummed at every use can do without.
        """
        folder = Path(self.location(PARTIAL) if self.is_local else tempfile.gettempdir())
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f"tokassets-{uuid.uuid4().hex}"
        try:
            yield partial
            self._publish(partial, name, durable)
        finally:
            partial.unlink(missing_ok=True)

    def _publish(self, partial: Path, name: str, durable: bool) -> None:
        if self.is_local:
            if durable:
                with open(partial, "rb") as file:
                    os.fsync(file.fileno())
            Path(self.location(name)).parent.mkdir(parents=True, exist_ok=True)
            os.replace(partial, self.location(name))
            return
        filesystem, path = self._remote(name)
        staged = path
        if not _is_object_store(filesystem):
            _, staged = self._remote(f"{PARTIAL}/{partial.name}")
            for target in (staged, path):
                filesystem.makedirs(target.rpartition("/")[0], exist_ok=True)
        _request(lambda: filesystem.put_file(str(partial), staged), f"writing {name}")
        if staged != path:
            filesystem.mv(staged, path)

    def write(self, name: str, data: bytes | memoryview, *, durable: bool = False) -> None:
        with self.writing(name, durable=durable) as partial:
            partial.write_bytes(data)

    def write_json(self, name: str, value: Any, *, durable: bool = False) -> None:
        self.write(name, as_json(value), durable=durable)

    def create_json(self, name: str, value: Any) -> None:
        """Write a file unless it exists. Of several that try at once, exactly one writes it."""
        content = as_json(value)
        if self.exists(name):
            return
        with suppress(FileExistsError):
            if not self.is_local:
                filesystem, path = self._remote(name)
                if not _is_object_store(filesystem):
                    filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
                create = functools.partial(filesystem.pipe_file, path, content, mode="create")
                _request(create, f"writing {name}")
                return
            self.write(staged := f"{PARTIAL}/tokassets-{uuid.uuid4().hex}", content, durable=True)
            Path(self.location(name)).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(self.location(staged), self.location(name))
            except OSError as error:
                if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                    raise
                self.write(name, content, durable=True)  # the file system has no links
            finally:
                self.remove(staged)

    def exists(self, name: str) -> bool:
        if self.is_local:
            return os.path.exists(self.location(name))
        try:
            self.size(name)  # and not fsspec's `exists`, which may take an outage for absence
        except FileNotFoundError:
            return False
        return True

    def size(self, name: str) -> int:
        if self.is_local:
            return os.stat(self.location(name)).st_size
        filesystem, path = self._remote(name)
        return int(_request(lambda: filesystem.info(path), f"looking for {name}")["size"])

    def _described(self, folder: str) -> dict[str, dict[str, Any]]:
        """Return what a remote store says of every file below `folder`, by its name there."""
        filesystem, path = self._remote(folder)
        files = _request(lambda: find_remote(filesystem, path), f"listing {folder}")
        return {
            name[len(path) + 1 :]: info
            for name, info in sorted(files.items())
            if name.startswith(f"{path}/") and not name.endswith("/")
        }

    def tags(self, folder: str) -> dict[str, str | None]:
        """Return for each file below a remote folder any tag that changes with it."""
        files = self._described(folder).items()
        return {name: info.get("ETag") or info.get("etag") for name, info in files}

    def sizes(self, folder: str) -> dict[str, int]:
        """Return the size of every file below `folder`, by its name there. A failure is raised."""
        if not self.is_local:
            return {name: info["size"] for name, info in self._described(folder).items()}
        root, sizes = self.location(folder), {}
        for parent, _, names in os.walk(root, onerror=_unless_absent):
            for name in names:
                with suppress(FileNotFoundError):  # another build's partial file
                    path = f"{parent}/{name}"
                    sizes[path[len(root) + 1 :]] = os.stat(path).st_size
        return dict(sorted(sizes.items()))

    def children(self, folder: str) -> list[str]:
        """Return the names directly in `folder`. Locally that needs no access to what they hold."""
        if not self.is_local:
            return sorted({name.partition("/")[0] for name in self.sizes(folder)})
        with suppress(FileNotFoundError):
            return sorted(os.listdir(self.location(folder)))
        return []

    def sizes_of(self, folder: str, names: Sequence[str]) -> dict[str, int]:
        """Return the sizes of those of `names`, all below `folder`, that exist."""
        if not self.is_local:
            return {f"{folder}/{name}": size for name, size in self.sizes(folder).items()}
        sizes = {}
        for name in names:
            with suppress(FileNotFoundError):
                sizes[name] = os.stat(self.location(name)).st_size
        return sizes

    def remove(self, *names: str) -> None:
        """Delete files, if they are there."""
        if self.is_local:
            for name in names:
                Path(self.location(name)).unlink(missing_ok=True)
        elif names:
            filesystem, _ = self._remote("")
            paths = [self._remote(name)[1] for name in names]
            # Other file systems stop at the first file that is missing.
            for batch in [paths] if _is_object_store(filesystem) else [[p] for p in paths]:
                with suppress(FileNotFoundError):
                    _request(functools.partial(filesystem.rm, batch), f"deleting {names[0]}")

    def remove_folder(self, folder: str) -> None:
        if self.is_local:
            shutil.rmtree(self.location(folder), ignore_errors=True)
        else:
            self.remove(*(f"{folder}/{name}" for name in self.sizes(folder)))

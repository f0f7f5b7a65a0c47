"""Opens a corpus's files, local or remote, and reads the stored bytes of a piece."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

from tokassets.base import errors
from tokassets.base.redaction import without_credentials
from tokassets.base.retries import is_transient
from tokassets.sources.decoding import HEAD_BYTES
from tokassets.sources.hub_file import AT_COMMIT, HubFile
from tokassets.sources.pieces import Cursor, Piece, digest
from tokassets.store.files import AZURE, open_filesystem

_TAIL_BYTES = 1 << 10
_OVERHANG = 128  # a piece's last line usually ends within this fraction of its size
_CLIENTS = ("botocore", "aiohttp", "s3fs", "azure", "fsspec", "huggingface_hub", "httpx", "httpx2")


def is_local(location: str) -> bool:
    return "://" not in location


def is_http(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def filesystem_of(url: str) -> tuple[Any, str]:
    """Return the fsspec file system of a source's URL, and the path on it."""
    options: dict[str, Any] = {"use_listings_cache": False}
    if url.startswith("hf://"):
        # It needs its cache of listings, which only a commit's cannot outlive.
        options = {} if AT_COMMIT.match(url) else {"skip_instance_cache": True}
    elif is_http(url):
        import aiohttp

        # aiohttp's default limits a whole download to five minutes.
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=120)
        options = {"client_kwargs": {"trust_env": True, "timeout": timeout}}
    return open_filesystem(url, **options)


@contextmanager
def explaining(location: str) -> Iterator[None]:
    """Turn a failure to reach `location` into a message that holds no credentials."""
    try:
        yield
    except (errors.TokassetsError, MemoryError):
        raise
    except Exception as error:
        library = type(error).__module__.partition(".")[0]
        if not (isinstance(error, OSError) or library in _CLIENTS or is_transient(error)):
            raise
        cause = error.__cause__ if is_http(location) and error.__cause__ else error
        detail = getattr(cause, "strerror", None) or errors.reason_of(cause)
        if isinstance(cause, FileNotFoundError):
            detail = "there is no such file"
        message = f"Cannot read {location} ({detail})"
        if is_transient(error):
            raise errors.TransientError(message) from None
        raise errors.DataError(f"{message}. Check the address and your access to it.") from None


def open_stored(location: str, *, block_bytes: int = 4 << 20, seek: bool = True) -> IO[bytes]:
    if is_local(location):
        return open(location, "rb")
    if AT_COMMIT.match(location):
        return cast(IO[bytes], HubFile(location, block_bytes if seek else None))
    filesystem, path = filesystem_of(location)
    streamed = is_http(location) and not seek  # needs no support for ranges
    file: IO[bytes] = filesystem.open(path, "rb", block_size=0 if streamed else block_bytes)
    return file


def exists(location: str) -> bool:
    """Say whether a file exists. A broken link does, so that it fails by name."""
    if is_local(location):
        return os.path.lexists(location)
    filesystem, path = filesystem_of(location)
    try:
        filesystem.info(path)
    except FileNotFoundError as error:
        if getattr(error.__cause__, "status", 404) != 404:  # HTTP calls every failure so
            raise
        return False
    return True


def read_head(location: str) -> bytes | None:
    """Return a file's first bytes, or None if its server cannot send a part of it."""
    with explaining(location), open_stored(location, block_bytes=_TAIL_BYTES) as file:
        if is_http(location):
            try:
                file.seek(1)
                file.read(1)
                file.seek(0)
            except ValueError:
                return None
        return file.read(HEAD_BYTES)


def version_of(location: str, info: dict[str, Any]) -> str:
    """Return what a server's description of a file says of its content; empty if nothing sure."""
    tag = info.get("ETag") or info.get("etag") or info.get("md5Hash") or info.get("blob_id")
    if not tag or str(tag).startswith("W/"):
        return ""
    # Web servers and Azure make tags from the time, so different files may share one.
    is_timed = is_http(location) or location.startswith(AZURE)
    scope = without_credentials(location) if is_timed else ""
    return digest(scope, str(tag).strip('"'), info.get("size"))


def present_version(location: str) -> str:
    """Return a value that changes when the file does."""
    if is_local(location):
        status = os.stat(location)
        return digest(status.st_size, status.st_mtime_ns, status.st_ctime_ns, str(status.st_ino))
    filesystem, path = filesystem_of(location)
    return version_of(location, filesystem.info(path))


def stored_chunks(location: str, piece: Piece, cursor: Cursor) -> Iterator[bytes]:
    """Yield the whole file, or the whole lines that start in the piece's range of bytes."""
    step = cursor.chunk_bytes
    # The Hub counts requests, and its answers are read as they arrive.
    block = piece.size + piece.size // _OVERHANG + 1 if AT_COMMIT.match(location) else 4 * step
    with open_stored(location, block_bytes=block, seek=piece.stop is not None) as file:

        def read(count: int) -> bytes:
            chunk = file.read(count)
            cursor.read += len(chunk)
            cursor.covered += len(chunk)
            return chunk

        if piece.stop is None:
            yield from iter(lambda: read(step), b"")
            return
        # One byte earlier, to see whether a line starts exactly at the start.
        position = file.seek(max(piece.start - 1, 0))
        started, last = piece.start == 0, b""
        while position < piece.stop and (chunk := read(min(step, piece.stop - position))):
            position += len(chunk)
            if not started:
                _, newline, chunk = chunk.partition(b"\n")
                started = bool(newline)
            if chunk:
                last = chunk[-1:]
                yield chunk
        count = _TAIL_BYTES
        while last not in (b"", b"\n") and (chunk := read(count)):
            chunk = chunk[: chunk.find(b"\n") + 1 or None]
            last, count = chunk[-1:], min(2 * count, step)
            yield chunk


def lines_before(location: str, piece: Piece) -> int:
    """Return how many lines start before the piece does."""
    if piece.start == 0:
        return 0
    count, left = 1, piece.start - 1
    with explaining(location), open_stored(location, seek=False) as file:
        while left and (chunk := file.read(min(left, 4 << 20))):
            count += chunk.count(b"\n")
            left -= len(chunk)
    return count

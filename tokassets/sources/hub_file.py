"""Reads a file of one commit on the Hub, in few requests and with no call to the Hub's API.

The Hub allows an account some thousands of downloads in five minutes, and fewer API calls.
"""

import errno
import io
import re
import tempfile
from bisect import bisect_right
from collections.abc import Generator, Iterable
from functools import lru_cache, partial
from typing import IO

from tokassets.base.retries import retrying

AT_COMMIT = re.compile(r"hf://datasets/([^@]+)@([0-9a-f]{40})/(.*)", re.DOTALL)
TIMEOUT = 60  # seconds
_STEP_BYTES = 1 << 20
_MOST_GAP_BYTES = 256 << 10  # are fetched sooner than a new request is answered
_MOST_PASSED_BYTES = 16 << 20  # of one range, to reach the next in the same request
_PAST_THE_END = 416


@lru_cache(16)
def _size(url: str) -> int:
    from huggingface_hub import get_hf_file_metadata

    size = retrying(partial(get_hf_file_metadata, url, timeout=TIMEOUT), f"reading {url}").size
    if size is None:
        raise OSError(errno.EPROTO, "the server does not tell its size")
    return size


def _request(url: str, start: int, stop: int | None) -> Generator[bytes, None, None]:
    """Yield the bytes from `start`, as they arrive. An answer that ends early is an error."""
    import huggingface_hub as hub

    headers = hub.utils.build_hf_headers() | {  # type: ignore[attr-defined]
        "Range": f"bytes={start}-{'' if stop is None else stop - 1}",
        "Accept-Encoding": "identity",
    }
    session = hub.get_session()
    with session.stream("GET", url, headers=headers, timeout=TIMEOUT) as response:
        if response.status_code == _PAST_THE_END:
            return
        if not response.is_success:
            response.read()
            hub.hf_raise_for_status(response)
        # A mirror may ignore the range, and send the whole file.
        stated = re.match(r"bytes (\d+)-(\d+)/(\d*)", response.headers.get("Content-Range", ""))
        position = int(stated[1]) if stated else 0
        if position > start:
            raise OSError(errno.EPROTO, "the server sent another part of it than was asked for")
        for chunk in response.iter_bytes():
            yield chunk[max(0, start - position) :]
            position += len(chunk)
        size = int(stated[3] or 0) if stated else 0
        if position < min(size, stop or size):
            raise ConnectionError("the download ended early")


class _Download:
    """The bytes from `start` to `stop`, or to the end. One that breaks goes on where it broke."""

    def __init__(self, url: str, start: int, stop: int | None) -> None:
        self.position, self.stop = start, stop
        self._url = url
        self._chunks: Generator[bytes, None, None] | None = None
        self._arrived = bytearray()

    def read(self, count: int) -> bytes:
        """Read `count` bytes, or fewer only at the end."""
        if self.stop is not None:
            count = min(count, self.stop - self.position)
        if len(self._arrived) < count:
            retrying(partial(self._receive, count), f"reading {self._url}")
        data = bytes(self._arrived[:count])
        del self._arrived[:count]
        self.position += len(data)
        if self.position == self.stop and self._chunks:
            next(self._chunks, None)  # an answer that is read to its end frees its connection
            self.close()
        return data

    def _receive(self, count: int) -> None:
        start = self.position + len(self._arrived)
        self._chunks = self._chunks or _request(self._url, start, self.stop)
        try:
            while len(self._arrived) < count and (chunk := next(self._chunks, None)) is not None:
                self._arrived += chunk
        except Exception:
            self._chunks = None
            raise

    def close(self) -> None:
        if self._chunks:
            self._chunks.close()


class HubFile(io.RawIOBase):
    """A file of one commit on the Hub.

    Reading on from a place takes a request for each `block_bytes`; with None, just one.
    """

    def __init__(self, location: str, block_bytes: int | None) -> None:
        from huggingface_hub import hf_hub_url

        self._position = 0
        self._block_bytes = block_bytes
        self._sequential: _Download | None = None
        self._starts: list[int] = []
        self._expected: list[_Download] = []
        self._spool: IO[bytes] = io.BytesIO()
        repo, commit, path = AT_COMMIT.findall(location)[0]
        self.location = location
        self._url = hf_hub_url(repo, path, repo_type="dataset", revision=commit)

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Announce ranges that will be read by turns, so that each is fetched once into `$TMPDIR`.

        Small ones that lie close share a request. None is fetched before it is needed.
        """
        joined: list[list[int]] = []
        reach = -1  # of the last request
        for start, stop in sorted(ranges):
            if start <= reach:
                joined[-1][1] = max(joined[-1][1], stop)
            else:
                joined.append([start, stop])
            reach = stop + _MOST_GAP_BYTES if stop - start <= _MOST_PASSED_BYTES else -1
        self._starts = [start for start, _ in joined]
        self._expected = [_Download(self._url, start, stop) for start, stop in joined]
        self._spool = tempfile.TemporaryFile(prefix="tokassets-")  # noqa: SIM115

    def read(self, count: int | None = -1) -> bytes:
        if count is None or count < 0:
            return b"".join(iter(partial(self.read, _STEP_BYTES), b""))
        data = b""
        while len(data) < count and (more := self._read_some(count - len(data))):
            data += more
            self._position += len(more)
        return data

    def _read_some(self, count: int) -> bytes:
        place = bisect_right(self._starts, self._position) - 1
        if place >= 0 and self._position < (stop := self._expected[place].stop or 0):
            return self._spooled(self._expected[place], min(self._position + count, stop))
        last = self._sequential
        if last is None or last.position != self._position or last.position == last.stop:
            if last:
                last.close()
            end = self._block_bytes and self._position + max(count, self._block_bytes)
            self._sequential = last = _Download(self._url, self._position, end)
        return last.read(count)

    def _spooled(self, download: _Download, stop: int) -> bytes:
        first = self._starts[0]
        self._spool.seek(download.position - first)
        while download.position < stop and (chunk := download.read(_STEP_BYTES)):
            self._spool.write(chunk)
        self._spool.seek(self._position - first)
        return self._spool.read(max(0, min(stop, download.position) - self._position))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET:
            offset += _size(self._url) if whence == io.SEEK_END else self._position
        self._position = offset
        return offset

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        for download in filter(None, [self._sequential, *self._expected]):
            download.close()
        self._spool.close()
        super().close()

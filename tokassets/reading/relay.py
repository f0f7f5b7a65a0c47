"""The one relay: each output file gets what it needs of many inputs, which are each read once.

1. Each output's requests are shuffled to the groups of inputs that can answer them.
2. A task for each group reads its inputs, and shuffles a parcel of bytes to each output.
3. The writer of an output copies its parcels to disk.

So requests to storage grow with bytes and not with documents. A parcel has two sections, such
as ids and masks. In the writer's copy, the same section of all parcels lies end to end.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, Records, starts_of
from tokassets.base.errors import DataError
from tokassets.compute.disk_arrays import Spill
from tokassets.compute.pool import A, Pool, R
from tokassets.compute.shuffle import BYTES, Dealer, Group, shuffle
from tokassets.reading.spans import SPAN
from tokassets.store.files import Store

G = TypeVar("G")
Requests = Iterable[tuple[NDArray[Any], NDArray[Any]]]  # chunks of records, each with their groups
Hasher = Callable[[], Any]

_REQUEST = np.dtype([("span", f"V{SPAN.itemsize}"), ("output", "<u4")])
_SECTIONS = 2
# What comes before a parcel's sections. The checksum is of them, and then of the other fields.
_HEADER = np.dtype([("group", "<i8"), ("sizes", "<i8", _SECTIONS), ("checksum", "V32")])
_Section = Iterable[bytes | memoryview]


def _checksum(digest: Any) -> bytes:
    return bytes(digest.digest()).ljust(_HEADER["checksum"].itemsize)


class Answers:
    """Takes the parcels of one group."""

    def __init__(self, group: int, file: IO[bytes], ends: dict[int, int], hasher: Hasher) -> None:
        self._group = group
        self._file = file
        self._ends = ends
        self._hasher = hasher

    def send(self, output: int, first: _Section, second: _Section) -> None:
        """Store the parcel for a later output than the last. Each section comes in parts."""
        file, digest = self._file, self._hasher()
        header_at = file.tell()
        edges = [file.seek(header_at + _HEADER.itemsize)]
        for section in (first, second):
            for data in section:
                digest.update(data)
                file.write(data)
            edges.append(file.tell())
        described = np.array([self._group, *np.diff(edges)], "<i8").tobytes()
        digest.update(described)
        file.seek(header_at)
        file.write(described + _checksum(digest))
        self._ends[output] = file.seek(edges[-1])


class _Parcels:
    """The bytes of a shuffle's group, of which a caller takes so many at a time."""

    def __init__(self, group: Group) -> None:
        self.left = len(group)
        self._chunks = group.chunks()
        self._held = memoryview(b"")

    def take(self, count: int) -> Iterator[memoryview]:
        self.left -= count
        while count:
            self._held = self._held or next(self._chunks).data
            taken, self._held = self._held[:count], self._held[count:]
            count -= len(taken)
            yield taken


@dataclass(frozen=True)
class Delivery:
    """The parcels of one output, in the order of their groups."""

    store: Store
    hasher: Hasher
    parcels: Group

    def copy_to(self, file: IO[bytes]) -> dict[int, int]:
        """Check the parcels, and write all their first sections and then the second ones.

        Return the size of the first section that each group sent.
        """
        download, first_sizes = _Parcels(self.parcels), {}
        with tempfile.TemporaryFile(prefix="tokassets-") as seconds:
            while download.left:
                if download.left < _HEADER.itemsize:
                    raise self._damaged()
                [header] = np.frombuffer(b"".join(download.take(_HEADER.itemsize)), _HEADER)
                sizes, digest = header["sizes"].tolist(), self.hasher()
                if min(sizes) < 0 or sum(sizes) > download.left:
                    raise self._damaged()
                for size, target in zip(sizes, (file, seconds), strict=True):
                    for data in download.take(size):
                        digest.update(data)
                        target.write(data)
                digest.update(header.tobytes()[: -_HEADER["checksum"].itemsize])
                if _checksum(digest) != header["checksum"].tobytes():
                    raise self._damaged()
                first_sizes[int(header["group"])] = sizes[0]
            seconds.seek(0)
            shutil.copyfileobj(seconds, file)
        file.flush()
        return first_sizes

    def _damaged(self) -> DataError:
        return DataError(f"A scratch file in {self.store.url} is damaged. Build again.")


def relay(
    pool: Pool,
    store: Store,
    scratch: str,
    *,
    outputs: Sequence[A],
    request: Callable[[A], Requests],
    groups: Sequence[G],
    answer: Callable[[G, Spill, Integers, Answers], R],
    hasher: Hasher = xxhash.xxh3_128,
) -> tuple[list[Delivery], list[R]]:
    """Run the first two steps. Return each output's delivery, and what each `answer` returned.

    `request` gives spans. `answer` gets those of its group, in the order of the outputs, and where
    each output's requests start among them.
    """
    ask = partial(_request, request)
    requests = shuffle(pool, store, f"{scratch}/requests", _REQUEST, ask, [*enumerate(outputs)])
    tasks = [*zip(range(len(groups)), groups, requests.groups(len(groups)), strict=True)]
    reply = partial(_answer, answer, hasher, len(outputs))
    parcels = shuffle(pool, store, f"{scratch}/parcels", BYTES, reply, tasks)
    deliveries = [Delivery(store, hasher, group) for group in parcels.groups(len(outputs))]
    return deliveries, parcels.results


def _request(request: Callable[[A], Requests], dealer: Dealer, task: tuple[int, A]) -> None:
    number, output = task

    def signed(spans: Records) -> Records:
        requests = np.empty(len(spans), _REQUEST)
        requests["span"], requests["output"] = spans.view(_REQUEST["span"]), number
        return requests

    dealer.deal_chunks((signed(spans), groups) for spans, groups in request(output))


def _answer(
    answer: Callable[[G, Spill, Integers, Answers], R],
    hasher: Hasher,
    outputs: int,
    dealer: Dealer,
    task: tuple[int, G, Group],
) -> R:
    number, group, asked = task
    spans, counts = Spill(SPAN), np.zeros(outputs, np.int64)
    for requests in asked.chunks():
        spans.append(requests["span"].copy().view(SPAN))
        counts += np.bincount(requests["output"], minlength=outputs)
    with dealer.writing() as (file, ends):
        return answer(group, spans, starts_of(counts), Answers(number, file, ends, hasher))

"""The one relay: each output file gets what it needs of many inputs, which are each read once.

1. Each output's requests are shuffled to the groups of inputs that can answer them.
2. A task for each group reads its inputs, and stores a parcel of bytes for each output.
3. The writer of an output copies its parcels to disk.

So requests to storage grow with bytes and not with documents. A parcel has numbered sections, such
as ids and masks. In the writer's copy, the same section of all parcels lies end to end.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import IO, Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, starts_of
from tokassets.base.errors import DataError
from tokassets.compute.disk_arrays import Spill
from tokassets.compute.pool import A, Pool, R, grouped
from tokassets.compute.shuffle import Dealer, Group, shuffle
from tokassets.reading.spans import SPAN
from tokassets.store.files import Store

G = TypeVar("G")
Requests = Iterable[tuple[NDArray[Any], NDArray[Any]]]  # chunks of records, each with their groups
Hasher = Callable[[], Any]

_READ_BYTES = 16 << 20
_HELD_BYTES = 64 << 20  # of parcels, as they are copied


@dataclass(frozen=True)
class Parcel:
    """What one group stored for one output."""

    group: int
    name: str
    start: int
    sections: list[int]  # the size of each
    checksum: bytes


class Answers:
    """Takes the parcels of one group."""

    def __init__(self, group: int, name: str, file: IO[bytes], hasher: Hasher) -> None:
        self._group = group
        self._name = name
        self._file = file
        self._hasher = hasher
        self.parcels: dict[int, Parcel] = {}  # by output

    def send(self, output: int, *sections: Iterable[bytes | memoryview]) -> None:
        """Store the parcel for the output with that number. Each section comes in parts."""
        digest, edges = self._hasher(), [self._file.tell()]
        for section in sections:
            for data in section:
                digest.update(data)
                self._file.write(data)
            edges.append(self._file.tell())
        sizes = np.diff(edges).tolist()
        self.parcels[output] = Parcel(self._group, self._name, edges[0], sizes, digest.digest())


@dataclass(frozen=True)
class Delivery:
    """The parcels of one output, in the order of their groups."""

    store: Store
    hasher: Hasher
    parcels: list[Parcel]

    def copy_to(self, file: IO[bytes]) -> Integers:
        """Write the parcels to an empty file, and check them.

        Return where each section of each parcel starts there, by section and then parcel. A last
        column has where each section ends.
        """
        if not self.parcels:
            return np.zeros((1, 1), np.int64)
        sizes = np.array([parcel.sections for parcel in self.parcels], np.int64).T
        starts = starts_of(sizes.ravel())[:-1].reshape(sizes.shape)
        digests = [self.hasher() for _ in self.parcels]
        for place, offset, data in self._downloads():
            digests[place].update(data)
            inner = starts_of(sizes[:, place]).tolist()
            for section, (first, stop) in enumerate(pairwise(inner)):
                low, high = max(first, offset), min(stop, offset + len(data))
                if low < high:
                    file.seek(starts[section, place] + low - first)
                    file.write(memoryview(data)[low - offset : high - offset])
        for parcel, digest in zip(self.parcels, digests, strict=True):
            if digest.digest() != parcel.checksum:
                raise DataError(f"{self.store.location(parcel.name)} is damaged. Build again.")
        file.flush()
        return np.column_stack([starts, starts[:, -1] + sizes[:, -1]])

    def _downloads(self) -> Iterator[tuple[int, int, bytes]]:
        """Yield the bytes of all parcels in order, each with its parcel's place and its offset."""
        reads = [
            (place, offset, min(_READ_BYTES, sum(parcel.sections) - offset))
            for place, parcel in enumerate(self.parcels)
            for offset in range(0, sum(parcel.sections), _READ_BYTES)
        ]
        for batch in grouped(reads, [size for *_, size in reads], _HELD_BYTES):
            wanted = []
            for place, offset, size in batch:
                start = self.parcels[place].start + offset
                wanted.append((self.parcels[place].name, start, start + size))
            for (place, offset, _), data in zip(batch, self.store.read_ranges(wanted), strict=True):
                yield place, offset, data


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
    ask = partial(_request, request, len(groups))
    requests = shuffle(pool, store, f"{scratch}/requests", SPAN, ask, outputs)
    counts = np.array(requests.results)
    tasks = [
        (number, groups[number], asked, starts_of(counts[:, number]))
        for number, asked in enumerate(requests.groups(len(groups)))
    ]
    answered = pool.map(partial(_answer, store, scratch, answer, hasher), tasks)
    deliveries = [
        Delivery(store, hasher, [parcels[output] for _, parcels in answered if output in parcels])
        for output in range(len(outputs))
    ]
    return deliveries, [result for result, _ in answered]


def _request(request: Callable[[A], Requests], count: int, dealer: Dealer, output: A) -> Integers:
    """Deal an output's requests, and return how many went to each group."""
    counts = np.zeros(count, np.int64)

    def counted() -> Requests:
        for records, groups in request(output):
            counts[:] += np.bincount(groups, minlength=count)
            yield records, groups

    dealer.deal_chunks(counted())
    return counts


def _answer(
    store: Store,
    scratch: str,
    answer: Callable[[G, Spill, Integers, Answers], R],
    hasher: Hasher,
    task: tuple[int, G, Group, Integers],
) -> tuple[R, dict[int, Parcel]]:
    number, group, asked, edges = task
    name = f"{scratch}/parcels-{number}"
    with store.writing(name) as path, path.open("wb") as file:
        answers = Answers(number, name, file, hasher)
        result = answer(group, asked.spill(), edges, answers)
    return result, answers.parcels

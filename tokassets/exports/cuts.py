"""Where the rows of a split are cut into an export's data files."""

from functools import lru_cache, partial
from itertools import pairwise

from tokassets.compute.pool import Pool
from tokassets.exports.format import Part
from tokassets.reading.stream import IndexAddress, Stream

_FEW_CUTS = 16


def cut(
    index: IndexAddress,
    split: str,
    epoch: int,
    partitions: int,
    bounds: tuple[int, int],
    pool: Pool,
) -> list[Part]:
    """Cut a split into a file for each partition: more or fewer where `bounds` in tokens demand."""
    fewest, most = bounds
    stream = index.stream(split, epoch)
    each = -(-stream.tokens // (partitions * most))
    edges = _edges(index, stream, epoch, partitions * each, pool)
    kept = [(0, *edges[0])]
    for place, (row, token) in enumerate(edges[1:-1], 1):
        if token - kept[-1][2] >= fewest and stream.tokens - token >= fewest:
            kept.append((place // each, row, token))
    kept.append((partitions, *edges[-1]))
    return [
        Part(stream.split, epoch, number, len(kept) - 1, partition, start, stop, end - begin)
        for number, ((partition, start, begin), (_, stop, end)) in enumerate(pairwise(kept))
    ]


def _edges(
    index: IndexAddress, stream: Stream, epoch: int, count: int, pool: Pool
) -> list[tuple[int, int]]:
    """Return the row and the token at each cut.

    Each cut of a large index reads another of its files, so the workers find them.
    """
    has_equal_rows = stream.is_packed and not stream.has_sequence_lengths
    if has_equal_rows or count <= _FEW_CUTS:
        return stream.slices(count)
    find = partial(_boundary, index, stream.split, epoch)
    return pool.map(find, [stream.tokens * place // count for place in range(count + 1)])


def _boundary(index: IndexAddress, split: str, epoch: int, token: int) -> tuple[int, int]:
    return kept_stream(index, split, epoch).boundary(token)


@lru_cache(1)
def kept_stream(index: IndexAddress, split: str, epoch: int) -> Stream:
    """Return a stream that a worker keeps for its next task, with the files that it has checked."""
    return index.stream(split, epoch)

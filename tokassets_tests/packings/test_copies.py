"""Copying runs out of files, and the windows in which an export gathers them."""

from contextlib import nullcontext
from itertools import pairwise

import numpy as np
import pytest

from tokassets.base.arrays import starts_of
from tokassets.compute import copies
from tokassets.reading import spans
from tokassets.reading.spans import SPAN, Rows, ranges


def copied(contents, files, sources, counts, read_cost=copies.READ_COST_BYTES):
    """The runs end to end, and the size of each read that they took."""
    reads, into = [], np.zeros(counts.sum(), contents.dtype)

    def opened(file):
        def fill(start, buffer):
            reads.append(len(buffer))
            buffer[:] = contents[file].view(np.uint8)[start : start + len(buffer)].data

        return nullcontext(fill)

    copies.copy_runs(opened, files, sources, starts_of(counts), counts, into, read_cost)
    return into, reads


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32"])
def test_runs_of_any_size_arrive_whole_however_they_share_reads(monkeypatch, dtype):
    monkeypatch.setattr(copies, "_STRETCH_BITS", 11)
    rng = np.random.default_rng(0)
    contents = rng.integers(256, size=(3, 3000)).astype(dtype)
    for _ in range(60):
        counts = rng.integers(rng.choice([2, 9, 70, 1500]), size=rng.choice([0, 1, 20, 900]))
        files, sources = rng.integers(3, size=len(counts)), rng.integers(3001 - counts)
        found, _ = copied(contents, files, sources, counts, rng.choice([0, 40, 10**6]))
        assert np.array_equal(found, contents.ravel()[ranges(3000 * files + sources, counts)])


def test_close_runs_share_a_read_and_distant_ones_read_nothing_between_them():
    contents, rng = np.zeros((1, 4 << 20), np.uint16), np.random.default_rng(0)
    for step, expected in ((400, 2), (1 << 16, 64)):  # 8 MiB are two stretches
        sources = rng.permutation(np.arange(0, 4 << 20, step))
        _, reads = copied(contents, 0 * sources, sources, np.full(len(sources), 50))
        assert len(reads) == expected
    assert set(reads) == {100}


def test_windows_end_at_the_same_rows_however_the_rows_are_parted(monkeypatch):
    monkeypatch.setattr(spans, "WINDOW_ROWS", 8)
    documents = np.zeros(20, SPAN)
    documents["length"] = [4, 6, 25, 1, 4, 9, *[1] * 14]
    rows = Rows.of_documents(documents)
    for step in (1, 3, 8, 20):
        parts = (rows.slice(*edges) for edges in pairwise([*range(0, 20, step), 20]))
        found = [window.lengths().tolist() for window in spans.windows(parts, 10)]
        assert found == [[4, 6], [25], [1, 4], [9, 1], [1], [1] * 8, [1], [1] * 3]

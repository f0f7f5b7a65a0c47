"""Planning in many tasks gives what planning in memory would, and holds only a chunk."""

import hashlib
import random
import tracemalloc
from collections import deque
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest

from tokassets.base.errors import DamagedError
from tokassets.base.randomness import derive_seed
from tokassets.compute import copies, disk_arrays, shuffle
from tokassets.compute.disk_arrays import chunks, sorted_by
from tokassets.compute.pool import InlinePool, LocalPool
from tokassets.packings.bins import greedy, packer
from tokassets_tests.mixtures.pools import buckets, documents, mix

# With a digest of the figures and epochs that planning whole splits in memory gave.
PACKINGS = {
    "f44570c1ec19": {},
    "2c93c247d7a1": {"begin_block": 3, "separator": 4, "shuffle": False},
    "aca44fffebc8": {"method": "stratified"},
    "c9d3922a3a8b": {"method": "stratified", "begin_block": 2},
    "0416b44f87d5": {"method": "stratified", "shuffle": False},
    "1f8f23f65f54": {"shuffle": False},
    "0a64d3b61f75": {"method": "single", "shuffle": False},
    "8bcdb916906b": {"method": "single", "begin_block": 3},
    "17aa024a6e16": {"method": "whole"},
    "a45311e17f5e": {"method": "whole", "pad_multiple": 4, "pad": 9, "max_documents": 2},
    "c8a585ba81ee": {"method": "whole", "overlong": "truncate", "shuffle": False},
}


def whole(array):
    return array.read(slice(None))


def use_chunks(monkeypatch, chunk):
    monkeypatch.setattr(disk_arrays, "CHUNK", chunk)
    monkeypatch.setattr(disk_arrays, "_PAGE", max(1, chunk // 16))
    monkeypatch.setattr(shuffle, "TASK_RECORDS", (chunk, chunk))


def test_the_sort_is_stable_whatever_the_keys_and_the_chunks(monkeypatch):
    rng = np.random.default_rng(0)
    for _ in range(40):
        use_chunks(monkeypatch, rng.choice([11, 50, 130]))
        keys = rng.integers(rng.choice([1, 5, 2**63 - 1]), size=rng.choice([0, 1, 50, 301]))
        keys = [keys, np.sort(keys), np.sort(keys)[::-1]][rng.integers(3)]
        edges = np.sort(rng.integers(len(keys) + 1, size=rng.integers(9)))
        runs = zip(np.split(keys, edges), np.split(np.arange(len(keys)), edges), strict=True)
        ascending, order = map(whole, sorted_by(runs))
        assert order.tolist() == np.argsort(keys, kind="stable").tolist()
        assert ascending.tolist() == sorted(keys.tolist())


@pytest.mark.parametrize("random_bits", [12, 64], ids=["in words", "too wide for words"])
@pytest.mark.parametrize("longest", [3, 40], ids=["many equals", "few equals"])
def test_dealing_in_many_tasks_gives_the_packers_bins(tmp_path, monkeypatch, random_bits, longest):
    use_chunks(monkeypatch, 64)
    monkeypatch.setattr(packer, "_MIN_RANDOM_BITS", random_bits)
    lengths = np.random.default_rng(0).integers(1, longest + 1, size=500)
    built = mix(tmp_path, {"a": documents(0, lengths)}, shuffle=False).pack(
        40, "whole", max_documents=9
    )

    def rows_and_bins(epoch):
        blocks = built.manifest.stream(built.store, epoch=epoch).rows(0, built.facts().blocks)
        return blocks.spans["row"], np.repeat(np.arange(len(blocks)), np.diff(blocks.bounds))

    (rows, bins), (later_rows, later_bins) = map(rows_and_bins, (0, 1))
    packed = packer.pack_lengths(lengths, 40, derive_seed(0, "bins"), 9)
    assert bins[rows.argsort()].tolist() == packed.bin_of.tolist()
    again = packer.repack(lengths[rows], bins, 40, derive_seed(0, "train", 1), 9)
    assert later_bins[later_rows.argsort()].tolist() == again[rows.argsort()].tolist()


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    rng = random.Random(0)
    pools = {
        name: [rng.choices(range(1, 7), k=rng.randint(1, longest)) for _ in range(60)]
        for name, longest in (("a", 9), ("b", 40), ("c", 20))
    }
    folder, weights = tmp_path_factory.mktemp("store"), buckets(2, a=1, b=3, c=2)
    return mix(folder, pools, chunk=50, piece=25, end=2, buckets=weights, holdout=300)


def digest_of(built):
    streams = (built.manifest.stream(built.store, epoch=epoch) for epoch in (0, 1))
    epochs = [(s.rows(0, len(s)).spans.tobytes(), s.slices(5)) for s in streams]
    ledger = built.manifest.ledger
    facts = [built.facts(split) for split in built.manifest.split_sizes()]
    facts = [vars(one) | {"files": None} for one in facts]
    held = built.manifest.stream(built.store, "validation")
    epochs.append(held.rows(0, len(held)).spans.tobytes())
    counted = sorted([*ledger.added.items(), *ledger.dropped.items()])
    return hashlib.md5(repr((epochs, facts, counted)).encode()).hexdigest()[:12]


@pytest.mark.slow
@pytest.mark.parametrize("digest", PACKINGS)
def test_blocks_and_epochs_do_not_depend_on_the_chunks(mixture, monkeypatch, digest):
    for chunk in (disk_arrays.CHUNK, random.Random(digest).randint(8, 40)):
        use_chunks(monkeypatch, chunk)
        assert digest_of(mixture.pack(12, **PACKINGS[digest])) == digest


def test_nor_do_the_epochs_of_a_mixture(mixture, monkeypatch):
    for chunk in (disk_arrays.CHUNK, 13):
        use_chunks(monkeypatch, chunk)
        assert digest_of(mixture) == "60f0f35fb503"


@pytest.mark.slow
def test_nor_do_the_blocks_depend_on_the_workers_or_a_second_level(mixture, monkeypatch):
    use_chunks(monkeypatch, 30)
    monkeypatch.setattr(shuffle, "MOST_UNMERGED_TASKS", 2)
    with closing(LocalPool(2)) as pool:
        found = [digest_of(mixture.pack(12, pool=pool, **given)) for given in PACKINGS.values()]
    assert found == [*PACKINGS]


@pytest.mark.parametrize("method", ["concat", "stratified", "single", "whole"])
def test_a_later_epoch_that_is_laid_out_for_an_export_has_the_readers_rows(
    mixture, monkeypatch, method
):
    use_chunks(monkeypatch, 30)
    packing = mixture.pack(12, method).manifest
    read = packing.stream(mixture.store, epoch=2)
    with ExitStack() as stack:
        address = packing.laid_out(mixture.store, InlinePool(), [("train", 2)], stack)
        stream = address.stream("train", 2)
        assert [*Path(mixture.store.location(address.scratch)).glob("*/train_00002.spans")]
        assert stream.rows(0, len(read)).spans.tobytes() == read.rows(0, len(read)).spans.tobytes()
        assert stream.slices(7) == read.slices(7)


@pytest.mark.parametrize("method", ["concat", "stratified", "single", "whole"])
def test_a_reader_of_the_first_rows_needs_only_the_first_file(mixture, monkeypatch, method):
    use_chunks(monkeypatch, 30)
    packing = mixture.pack(12, method, seed=1).manifest
    first, *others = packing.details.splits["train"].files
    expected = packing.stream(mixture.store).rows(0, first.blocks).spans.tobytes()
    for file in others:
        mixture.store.remove(f"{packing.folder}/{file.stem}.spans")
    stream = packing.stream(mixture.store)
    assert stream.rows(0, first.blocks).spans.tobytes() == expected
    with pytest.raises(DamagedError, match=others[0].stem):
        stream.rows(0, first.blocks + 1)


@pytest.mark.slow
def test_ten_times_the_documents_take_about_as_much_memory(tmp_path, monkeypatch):
    use_chunks(monkeypatch, 2048)
    monkeypatch.setattr(disk_arrays, "_PAGE", 16)
    monkeypatch.setattr(greedy, "_PATTERNS", 16)
    monkeypatch.setattr(copies, "_STRETCH_BITS", 16)

    def peak(built, method):
        tracemalloc.start()
        try:
            built = built.pack(4, method) if method else built
            stream = built.manifest.stream(built.store, epoch=1)
            deque((stream.rows(c.start, c.stop) for c in chunks(len(stream))), maxlen=0)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few, many = (mix(tmp_path, {"a": documents(0, [1, 3, 4, 6] * n)}) for n in (1200, 12_000))
    for method in (None, "concat", "stratified", "single", "whole"):
        assert peak(many, method) < 1.5 * peak(few, method), method

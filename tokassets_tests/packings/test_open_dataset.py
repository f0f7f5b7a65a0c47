"""`tokassets.open_dataset`."""

import os
import pickle
import random

import pytest

from tokassets import open_dataset
from tokassets.base.errors import DataError, RecipeError
from tokassets.reading import gather
from tokassets.reading.dataset import Dataset
from tokassets_tests.kit import texts
from tokassets_tests.mixtures.pools import documents, mix


@pytest.fixture
def built(project):
    project.write_rows("a.jsonl", texts(1, 40, 5, 40))
    project.write_recipe(
        sources={"a": {"path": "a.jsonl"}},
        mixtures={"m": {"sources": ["a"]}},
        packings={"p": {"from": "m", "seq_len": 64, "method": "whole"}},
    )
    project.build()
    return project


def ids(rows):
    return [row["input_ids"].tolist() for row in rows]


def test_it_stays_on_its_build_and_a_fingerprint_opens_that_again(built):
    dataset = open_dataset(built.recipe, "packed/p")
    first, second = built.ids("packed/p"), built.ids("packed/p", epoch=1)
    built.write_rows("a.jsonl", texts(2, 40, 5, 40))
    built.build()
    assert built.ids("packed/p") != first
    assert ids(open_dataset(built.recipe, "packed/p", fingerprint=dataset.fingerprint)) == first
    dataset.set_epoch(1)
    assert ids(dataset) == second


def test_a_pickled_copy_keeps_the_epoch_and_then_goes_its_own_way(built):
    dataset = open_dataset(built.recipe, "mixture/m")
    dataset.set_epoch(3)
    copy = pickle.loads(pickle.dumps(dataset))
    dataset.set_epoch(0)
    assert ids(copy) == built.ids("mixture/m", epoch=3) != ids(dataset)


def test_mistakes_are_named(built):
    dataset = open_dataset(built.recipe, "mixture/m")
    assert ids([dataset[-1]]) == ids([dataset[39]])
    with pytest.raises(IndexError, match="no row 40 among 40"):
        dataset[40]
    with pytest.raises(ValueError, match="epochs count from 0"):
        dataset.set_epoch(-1)
    with pytest.raises(RecipeError, match="`holdout`"):
        open_dataset(built.recipe, "packed/p", "validation")
    with pytest.raises(RecipeError, match="mixture/NAME or packed/NAME"):
        open_dataset(built.recipe, "raw/a")
    with pytest.raises(DataError, match="no complete build"):
        open_dataset(built.recipe, "packed/p", fingerprint=dataset.fingerprint)


@pytest.mark.parametrize("pattern", ["*.shard", "train_00000.spans"])
def test_a_damaged_file_is_never_served(built, pattern):
    [file] = (built.folder / "store").rglob(pattern)
    content = bytearray(file.read_bytes())
    content[8] ^= 1
    file.chmod(0o644)
    file.write_bytes(content)
    with pytest.raises(DataError, match="damaged"):
        built.ids("packed/p")


@pytest.mark.parametrize("pattern", ["*.shard", "train_00000.spans"])
def test_nor_is_one_that_is_damaged_after_it_was_read(built, pattern):
    dataset = open_dataset(built.recipe, "packed/p")
    ids(dataset)
    [file] = (built.folder / "store").rglob(pattern)
    file.write_bytes(file.read_bytes().replace(b"\0", b"\1", 1))
    os.utime(file, (0, 0))  # a coarse clock may not have moved since the build
    with pytest.raises(DataError, match="damaged"):
        ids(dataset)


def test_batches_at_a_constant_step_take_few_gathers_and_any_give_their_own_rows(
    tmp_path, monkeypatch
):
    packing = mix(tmp_path, {"a": documents(0, [9] * 200)}).pack(6)
    expected, gathers, real = packing.ids(), [], gather.gather_ids
    monkeypatch.setattr(gather, "gather_ids", lambda *given: gathers.append(1) or real(*given))

    def read(batches):
        dataset = Dataset(packing.manifest.address(packing.store))
        gathers.clear()
        for batch in batches:
            assert ids(dataset.__getitems__(batch)) == [list(expected[row]) for row in batch]
        return len(gathers)

    assert read([row] for row in range(300)) <= 10
    assert read(range(row, min(row + 8, 300)) for row in range(8, 300, 16)) <= 6
    assert read(range(row, min(row + 12, 300), 3) for row in range(1, 300, 12)) <= 6
    rng = random.Random(0)
    read(rng.choices(range(-300, 300), k=rng.randrange(4)) for _ in range(60))


def test_no_file_stays_open_for_each_file_of_the_index_or_each_shard(tmp_path):
    built = mix(tmp_path, {"a": documents(0, [3] * 60)}, piece=2, chunk=2)
    dataset, before = Dataset(built.manifest.address(built.store)), len(os.listdir("/dev/fd"))
    assert len(built.facts().files) == 30
    for epoch in range(3):
        dataset.set_epoch(epoch)
        assert max(len(os.listdir("/dev/fd")) for _ in dataset) <= before + 1


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_persistent_workers_see_each_epoch_of_the_build_that_was_opened(built, context):
    from torch.utils.data import DataLoader

    expected = {epoch: built.ids("packed/p", epoch=epoch) for epoch in (0, 1, 7)}
    dataset = open_dataset(built.recipe, "packed/p")
    built.write_rows("a.jsonl", texts(2, 40, 5, 40))
    built.build()
    loader = DataLoader(
        dataset,
        batch_size=None,
        num_workers=2 if context == "fork" else 1,
        persistent_workers=True,
        multiprocessing_context=context,
    )
    assert expected[0] != expected[1] != expected[7]
    for epoch, blocks in expected.items():
        dataset.set_epoch(epoch)
        assert ids(loader) == blocks

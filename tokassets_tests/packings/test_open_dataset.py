"""`tokassets.open_dataset`."""

import pickle

import pytest

from tokassets import open_dataset
from tokassets.core.errors import DataError, RecipeError
from tokassets_tests.kit import texts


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


@pytest.mark.parametrize("pattern", ["*.shard", "train.spans"])
def test_a_damaged_file_is_never_served(built, pattern):
    [file] = (built.folder / "store").rglob(pattern)
    content = bytearray(file.read_bytes())
    content[8] ^= 1
    file.chmod(0o644)
    file.write_bytes(content)
    with pytest.raises(DataError, match="damaged"):
        built.ids("packed/p")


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

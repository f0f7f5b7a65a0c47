import pytest

from tokassets.sources.listing import inventory
from tokassets_tests.sources.sources import read, write


@pytest.fixture
def load(tmp_path):
    """Write one file and read it."""

    def load(name, content, **settings):
        write(tmp_path, {name: content})
        return read(tmp_path, path=name, **settings)

    return load


@pytest.fixture
def cut_every(monkeypatch):
    def cut_every(size):
        monkeypatch.setattr(inventory, "LEAST_PIECE_BYTES", size)
        monkeypatch.setattr(inventory, "MOST_PIECE_BYTES", size)

    return cut_every

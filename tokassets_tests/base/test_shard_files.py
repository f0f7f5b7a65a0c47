"""Shards and manifests notice any damage."""

import random
from pathlib import Path

import numpy as np
import pytest

from tokassets.base.errors import DamagedError, DataError
from tokassets.sources.pieces import Origin
from tokassets.sources.stage import SourceDetails, SourceManifest
from tokassets.store.files import Store
from tokassets.store.manifest import Manifest, fingerprint
from tokassets.store.shard_file import ENTRY, Footer, Shard, shard_name, writing_shard

NAME = "ab" * 16
IDS = np.arange(100_000) % 60_000


@pytest.fixture
def store(tmp_path):
    store = Store(str(tmp_path))
    with writing_shard(store, Footer(NAME, "uint16", is_chat=False)) as writer:
        for row, ids in enumerate(np.split(IDS, [3, 40_000])):
            writer.append(np.array([(row, 0, 0, len(ids), len(ids), ids[0])], ENTRY), ids, None)
    return store


def test_a_shard_reads_back_across_its_blocks(store):
    shard = Shard(store, NAME)
    assert shard.index()["length"].tolist() == [3, 39_997, 60_000]
    assert (shard.footer.tokens, shard.footer.max_id) == (100_000, 59_999)
    assert shard.ids(32_766, 32_770).tolist() == [32_766, 32_767, 32_768, 32_769]
    assert shard.size == Path(store.location(shard.name)).stat().st_size


def test_any_flipped_bit_or_cut_is_noticed(store):
    file, rng = Path(store.location(shard_name(NAME))), random.Random(0)
    sound = file.read_bytes()
    for place in [*rng.sample(range(len(sound)), 50), *range(len(sound) - 450, len(sound))]:
        flipped = bytearray(sound)
        flipped[place] ^= 1 << rng.randrange(8)
        for damaged in (flipped, sound[:place], sound[:place] + sound[place + 1 :]):
            file.write_bytes(damaged)
            with pytest.raises(DamagedError, match=NAME):
                Shard(store, NAME).verify()


def test_a_shard_under_another_name_is_noticed(store):
    store.write(shard_name("cd" * 16), store.read(shard_name(NAME)))
    with pytest.raises(DamagedError):
        Shard(store, "cd" * 16)


def test_a_failed_write_leaves_nothing(tmp_path):
    store = Store(str(tmp_path))
    with pytest.raises(KeyError), writing_shard(store, Footer(NAME, "uint16", is_chat=False)):
        raise KeyError
    assert store.sizes("") == {}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [(b'"format_version": ', b'"format_version": 9', "Upgrade"), (b"7", b"8", "altered")],
)
def test_a_newer_or_altered_manifest_is_refused(store, old, new, message):
    manifest = SourceManifest(fingerprint=NAME, details=SourceDetails(Origin(), 7, []))
    assert Manifest.read(store, manifest.commit(store).folder) == manifest
    name = f"{manifest.folder}/manifest.json"
    store.write(name, store.read(name).replace(old, new, 1))
    with pytest.raises(DataError, match=message):
        Manifest.read(store, manifest.folder)


def test_a_fingerprint_is_the_sha256_of_canonical_json():
    import hashlib

    expected = hashlib.sha256(b'[1,"kind",{"a":1,"b":[2]}]').hexdigest()[:32]
    assert fingerprint("kind", b=[2], a=1) == expected

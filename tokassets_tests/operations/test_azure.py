"""Azure for sources, the store and `to:`, against Azurite."""

import json
import os
import shutil

import pytest

from tokassets.base.errors import DataError, TokassetsError
from tokassets.commands.gc import collect
from tokassets.sources.reader import PieceReader
from tokassets.sources.storage import version_of
from tokassets.store.files import Store
from tokassets_tests.kit import SHORTEST, pieces_tokenized, texts
from tokassets_tests.operations.rig import PIECES, data_of, every_stage, exported
from tokassets_tests.servers.azure import ACCOUNT, KEY, forget_clients, serve_azure
from tokassets_tests.sources.sources import jsonl, pin, read

pytestmark = pytest.mark.slow
HOST = f"{ACCOUNT}.dfs.core.windows.net"


@pytest.fixture(scope="module", autouse=True)
def azure():
    with serve_azure("tokens", "corpus", "other"):
        yield


def upload(folder, *patterns, to):
    for file in (file for pattern in patterns for file in folder.glob(pattern)):
        Store(to).write(str(file.relative_to(folder)), file.read_bytes())


def store_with_tokenizer(project, url):
    upload(project.folder / "store", "tokenizers/**/*.*", "*/*.json", to=url)
    return url


def test_sources_store_and_destination_on_azure_give_the_local_bytes(full, undisturbed):
    upload(full.folder, "data/*", "chats/*", to="az://corpus/full")
    shutil.rmtree(full.folder / "data")
    recipe = every_stage(f"abfss://corpus@{HOST}/full")
    recipe["exports"]["train"]["to"] = place = f"abfss://other@{HOST}/place"
    full.write_recipe(**recipe, store=store_with_tokenizer(full, "az://tokens/full"))
    assert pieces_tokenized(full.build()) == PIECES
    assert exported(full) == undisturbed
    assert pieces_tokenized(full.build("megatron/train")) == 0
    printed = full.command("path", "megatron/train").strip()
    assert printed.startswith(f"{place}/")
    assert printed in json.dumps(Store(printed).read_json("data_args.json", dict))
    assert full.json("verify", "megatron/train")["ok"]


def test_damaged_shards_on_azure_are_rebuilt_and_outdated_ones_collected(project):
    for number in range(3):
        project.write_rows(f"data/{number}.jsonl", texts(number, 30, 3000, 4000))
    store = Store(store_with_tokenizer(project, f"abfss://tokens@{HOST}/damaged"))
    project.write_recipe(**SHORTEST, store=store.url)
    project.build()
    before = data_of(project, "megatron/train")
    flipped, emptied, missing = (f"shards/{name}" for name in store.sizes("shards"))
    store.write(flipped, store.read(flipped, 0, 99) + b"\xff" + store.read(flipped, 100))
    store.write(emptied, b"")
    store.remove(missing)
    store.remove_folder("exports")
    assert pieces_tokenized(project.build()) == 3
    assert data_of(project, "megatron/train") == before
    (project.folder / "data/0.jsonl").unlink()
    project.build()
    collect(project.graph(), delete=True, days=0, products=True)
    assert len(store.sizes("shards")) == 2


def test_ranges_and_deletions_are_as_on_a_disk(tmp_path):
    for store in (Store(str(tmp_path)), Store("az://other")):
        store.write("ranges/a", b"0123456789")
        spans = [(-3, None), (-99, None), (2, 5), (8, 99), (10, 12), (4, None), (99, None)]
        found = [store.read("ranges/a", *span) for span in spans]
        assert found == [b"789", b"0123456789", b"234", b"89", b"", b"456789", b""]
        with pytest.raises(FileNotFoundError):
            store.read("ranges/b", -3)
        store.remove("ranges/b", "ranges/a")
        assert not store.exists("ranges/a")


def test_a_source_is_cut_pinned_and_named_with_its_container(tmp_path, monkeypatch):
    for bound in ("LEAST", "MOST"):
        monkeypatch.setattr(f"tokassets.sources.listing.inventory.{bound}_PIECE_BYTES", 200)
    rows, store = texts(1, 40, 10, 30), Store(f"abfss://corpus@{HOST}/cut")
    store.write("a.jsonl", jsonl(*rows))
    assert read(tmp_path, path=store.url).texts == rows
    corpus, listing = pin(tmp_path, path=store.url)
    assert len(listing.pieces) > 1
    store.write("a.jsonl", jsonl(*rows[::-1]))
    with pytest.raises(DataError, match=f"{store.url}/a.jsonl: it changed since it was listed"):
        list(PieceReader(corpus, listing.pieces[0]))


def test_two_blobs_with_one_tag_are_not_taken_for_one():
    info = {"etag": "0x8DE0000000000A1", "size": 5}
    assert version_of("az://corpus/a", info) != version_of("az://corpus/b", info)


def test_a_wrong_key_and_a_missing_container_get_a_message(project, monkeypatch):
    project.write_rows("data/a.jsonl", ["text"])
    project.write_recipe(**SHORTEST, store="az://absent/store")
    with pytest.raises(TokassetsError, match="No such container"):
        project.build()
    wrong = os.environ["AZURE_STORAGE_CONNECTION_STRING"].replace(KEY, "A" * 88)
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", wrong)
    forget_clients()
    try:
        project.write_recipe(**SHORTEST, store="az://tokens/refused")
        with pytest.raises(TokassetsError, match=r"credentials in \$AZURE_STORAGE_CONNECTION"):
            project.build()
        with pytest.raises(DataError, match=r"Cannot read az://corpus/a.*your access"):
            pin(project.folder, path="az://corpus/a")
    finally:
        forget_clients()

"""What a store keeps only to save time may be lost or spoiled, and reading needs no write."""

import shutil

import pytest

from tokassets.base.errors import TokassetsError
from tokassets_tests.kit import SHORTEST, built_keys, read_megatron, texts
from tokassets_tests.operations.rig import as_another_user, files_of

pytestmark = pytest.mark.slow

SPOILED = ["", "null", "[]", "{}", '{"folder": 5, "records": [], "a": {"b": 1}}']


@pytest.fixture
def built(project, monkeypatch):
    monkeypatch.setattr("tokassets.sources.listing.inventory.SETTLED_SECONDS", 0)
    project.write_rows("data/a.jsonl", texts(1, 20))
    project.write_recipe(**SHORTEST)
    project.build()
    return project


@pytest.mark.parametrize("content", SPOILED)
@pytest.mark.parametrize(
    "files",
    [
        "seen/*.json",
        "receipts/*/*.json",
        "refs/*/recipe.json",
        "refs/*/*/**/*.json",
        pytest.param("seen/*/*.json", marks=pytest.mark.slow),
    ],
)
def test_a_spoiled_file_is_made_again(built, files, content):
    documents = read_megatron(built.path("megatron/train"))
    spoiled = list(built.folder.glob(f"store/{files}"))
    assert spoiled
    for file in spoiled:
        file.write_text(content)
    next(built.folder.glob("store/exports/*/*/manifest.json")).unlink()
    assert built.json("status")["assets"]["megatron/train"]["state"] != "fresh"
    assert set(built_keys(built.build())) <= {"megatron/train"}
    assert read_megatron(built.path("megatron/train")) == documents
    assert {asset["state"] for asset in built.json("status")["assets"].values()} == {"fresh"}
    assert [file for file in spoiled if file.read_text() == content] == []
    assert built.json("gc", "--older-than", 0)["garbage"] == []


@pytest.mark.parametrize("content", SPOILED)
def test_a_spoiled_preview_or_lease_is_in_nobodys_way(built, content):
    with built.runner() as runner:
        stage = runner.graph.stages["mixture/all"]
        runner.graph.store.write(f"previews/{stage.built().fingerprint}.json", content.encode())
        runner.graph.store.write("leases/gc-0.json", content.encode())
        manifest = runner.build(stage.key).manifest
        assert "web/a.jsonl" in stage.metadata(runner.context, manifest)["sample"].text


def test_a_read_only_store_with_no_caches_serves_every_reader(built):
    store = built.folder / "store"
    shutil.rmtree(store / "seen")
    for folder in (store, *store.rglob("*/")):
        folder.chmod(0o555)
    before = files_of(store)
    with as_another_user():
        with pytest.raises(TokassetsError, match="Permission denied"):
            built.build()
        assert {asset["state"] for asset in built.json("status")["assets"].values()} == {"fresh"}
        assert read_megatron(built.path("megatron/train")) == built.ids("mixture/all")
        assert built.json("verify", "mixture/all")["ok"]
        assert built.json("trace", "megatron/train", 0, "--raw")[0]["raw"]
        assert built.json("plan")["sources"]["tokens/bytes/web"]["documents"] == 20
        assert built.json("gc", "--older-than", 0)["garbage"] == []
    assert files_of(store) == before

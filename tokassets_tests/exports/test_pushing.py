"""`push_to`, against the stand-in for the Hub."""

import pytest

from tokassets.core.errors import DataError
from tokassets_tests.kit import SHORTEST, texts
from tokassets_tests.servers.hub import serve_hub


@pytest.fixture
def hub(monkeypatch):
    with serve_hub() as running:
        monkeypatch.setenv("HF_TOKEN", running.token)
        yield running


def write(project, count=2, origin="blocks", **settings):
    project.write_rows("data/a.jsonl", texts(1, 20))
    export = {"from": origin, "format": "huggingface", "push_to": "me/tokens"} | settings
    project.write_recipe(
        **SHORTEST | {"exports": {"out": export}},
        packings={"blocks": {"from": "all", "seq_len": 32}},
        partitions=count,
    )


def pushable(project):
    """All but `sae_lens.json`, which holds this machine's path to the local tokenizer."""
    folder = project.path("huggingface/out")
    files = (f for f in folder.rglob("*") if f.is_file() and f.name != "sae_lens.json")
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


@pytest.mark.parametrize("settings", [{}, {"private": False}])
def test_a_push_is_one_commit_and_private_unless_told(project, hub, settings):
    write(project, **settings)
    facts = project.build()["huggingface/out"].facts
    repository = hub.repositories["me/tokens"]
    assert repository.private == (not settings)
    assert len(repository.commits) == 2  # the first made the repository
    assert repository.files == pushable(project) | {".gitattributes": b""}
    assert facts["commit"] == repository.head


def test_pushing_again_makes_no_commit_even_with_no_record_of_the_first(project, hub):
    write(project)
    project.build()
    asked = len(hub.requests)
    project.build()
    assert len(hub.requests) == asked
    (project.folder / "store/refs").rename(project.folder / "forgotten")
    facts = project.build()["huggingface/out"].facts
    assert len(hub.requests) > asked
    assert list(hub.repositories["me/tokens"].commits)[1:] == [facts["commit"]]


def test_a_new_export_replaces_the_old_files_and_keeps_others(project, hub):
    repository = hub.add("me/tokens", {"NOTES.md": b"mine"}, private=True)
    write(project)
    project.build()
    write(project, count=1, origin="all")
    project.build()
    assert len(repository.commits) == 3
    assert repository.files == pushable(project) | {"NOTES.md": b"mine"}


def test_only_the_run_that_completes_the_export_pushes(project, hub):
    write(project)
    project.build("packed/blocks")
    project.build(partitions=[1])
    assert not hub.repositories
    project.build(partitions=[0])
    assert len(hub.repositories["me/tokens"].commits) == 2


def test_a_private_export_is_not_pushed_to_a_public_repository(project, hub):
    repository = hub.add("me/tokens", {"NOTES.md": b"mine"})
    write(project)
    with pytest.raises(DataError, match=r"is public.*`private: false`"):
        project.build()
    assert repository.files == {"NOTES.md": b"mine"}


def test_a_refused_push_leaves_the_export_standing_and_is_tried_again(project, hub, monkeypatch):
    write(project)
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(DataError, match="refused the push to me/tokens"):
        project.build()
    assert project.json("verify", "huggingface/out")["ok"]
    assert project.json("gc", "--exports")["garbage"] == []
    assert project.json("status")["assets"]["huggingface/out"]["reasons"] == [
        "it is not pushed to me/tokens"
    ]
    monkeypatch.setenv("HF_TOKEN", hub.token)
    shares = project.build()["huggingface/out"].shares
    assert not any(share.built for share in shares.values())
    assert len(hub.repositories["me/tokens"].commits) == 2


def test_a_damaged_file_is_not_pushed_and_deleting_it_mends_the_export(project, hub):
    write(project, push_to=None)
    project.build()
    sound = pushable(project)
    file = project.path("huggingface/out") / "data/train-00001-of-00002.parquet"
    file.write_bytes(file.read_bytes()[::-1])
    write(project)
    with pytest.raises(DataError, match=f"{file.name} is damaged"):
        project.build()
    assert list(hub.repositories["me/tokens"].files) == [".gitattributes"]
    file.unlink()
    project.build()
    assert hub.repositories["me/tokens"].files[f"data/{file.name}"] == sound[f"data/{file.name}"]


def test_new_provenance_is_pushed(project, hub):
    write(project)
    project.build()
    (project.folder / "data/croissant.json").write_text('{"license": "MIT"}')
    project.build()
    assert b"| MIT |" in hub.repositories["me/tokens"].files["README.md"]

"""`push_to`, against the stand-in for the Hub."""

import tempfile
from pathlib import Path

import pytest
from werkzeug import Response

from tokassets.base.errors import DataError, TokassetsError
from tokassets.exports import push
from tokassets_tests.kit import SHORTEST, texts
from tokassets_tests.servers.hub import serve_hub, waiting_on


@pytest.fixture
def hub(monkeypatch):
    with serve_hub() as running, waiting_on(running):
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


@pytest.mark.slow
def test_a_refused_push_leaves_the_export_standing_and_is_tried_again(project, hub, monkeypatch):
    write(project)
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(DataError, match="refused the push to me/tokens"):
        project.build()
    assert project.json("verify", "huggingface/out")["ok"]
    assert project.json("gc", "--older-than", 0, "--exports")["garbage"] == []
    assert project.json("status")["assets"]["huggingface/out"]["reasons"] == [
        "it is not pushed to me/tokens"
    ]
    monkeypatch.setenv("HF_TOKEN", hub.token)
    shares = project.build()["huggingface/out"].tallies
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


def write_many(project, monkeypatch, seed=1, files=120, **settings):
    """An export of a file for each document."""
    monkeypatch.setattr("tokassets.exports.format.ExportFormat.file_tokens", (1, 11))
    project.write_rows("data/a.jsonl", texts(seed, files, 10, 10))
    export = {"from": "all", "format": "huggingface", "push_to": "me/tokens"} | settings
    project.write_recipe(**SHORTEST | {"exports": {"out": export}}, partitions=1)


def commits_asked(hub):
    return sum("/commit/" in path for _, path in hub.requests)


@pytest.mark.slow
def test_a_large_push_is_in_batches_and_no_commit_but_the_last_can_be_loaded(
    project, hub, monkeypatch, tmp_path
):
    import datasets

    write_many(project, monkeypatch)
    project.build()
    repository = hub.repositories["me/tokens"]
    assert len(pushable(project)) == 124
    whole = [repository.head]
    write_many(project, monkeypatch, seed=2, files=110)
    whole.append(project.build()["huggingface/out"].facts["commit"])
    assert repository.files == pushable(project) | {".gitattributes": b""}
    assert len(repository.commits) == 1 + 3 + 4
    for commit, files in list(repository.commits.items())[1:]:
        described = {"README.md", "manifest.json"} & files.keys()
        assert len(described) == (2 if commit in whole else 0)
    partial = tmp_path / "partial"
    for name, content in list(repository.commits.values())[-2].items():
        (partial / name).parent.mkdir(parents=True, exist_ok=True)
        (partial / name).write_bytes(content)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    with pytest.raises(FileNotFoundError, match="tokassets-push-is-unfinished"):
        datasets.load_dataset(str(partial), cache_dir=str(tmp_path / "cache"))


@pytest.mark.slow
def test_a_push_that_was_cut_short_goes_on_from_its_last_commit(project, hub, monkeypatch):
    write_many(project, monkeypatch)
    hub.on_request = lambda request: Response(status=503) if commits_asked(hub) > 1 else None
    with pytest.raises(TokassetsError, match="Gave up pushing to me/tokens"):
        project.build()
    sent = set(hub.repositories["me/tokens"].files)
    assert len(sent) == 101 and "manifest.json" not in sent
    asked = []
    hub.on_request = lambda request: asked.append(request.get_data())
    project.build()
    assert hub.repositories["me/tokens"].files == pushable(project) | {".gitattributes": b""}
    assert [name for name in sent if "data/" in name and name.encode() in b"".join(asked)] == []


@pytest.mark.slow
def test_a_commit_that_was_made_though_it_timed_out_is_not_an_error(project, hub):
    write(project, count=1, origin="all")
    project.build()
    repository = hub.repositories["me/tokens"]
    hub.requests.clear()
    write(project)
    hub.on_response = lambda request, response: (
        Response(status=504) if "/commit/" in request.path and commits_asked(hub) == 1 else response
    )
    project.build()
    assert repository.files == pushable(project) | {".gitattributes": b""}


@pytest.mark.slow
def test_a_push_from_a_remote_store_holds_few_files_at_a_time(project, hub, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(staged := Path(tempfile.mkdtemp(dir=tmp_path))))
    monkeypatch.setattr(push, "_MOST_STAGED_BYTES", 1)
    write(project, count=4, to=f"memory://{tmp_path.name}")
    held = []
    hub.on_request = lambda request: held.append(len(list(staged.glob("*/copy"))))
    project.build()
    assert sum(".parquet" in name for name in hub.repositories["me/tokens"].files) == 4
    assert max(held) == 1


@pytest.mark.slow
def test_more_files_than_a_folder_may_hold_are_refused_before_any_request(
    project, hub, monkeypatch
):
    monkeypatch.setattr(push, "_MOST_FOLDER_FILES", 3)
    write(project, count=4)
    with pytest.raises(DataError, match=r"4 files in data/, and the Hub allows 3 in a folder"):
        project.build()
    assert hub.requests == []


@pytest.mark.slow
@pytest.mark.parametrize("step", ["repos/create", "/tree/", "/preupload/", "/batch", "/commit/"])
def test_a_push_waits_for_the_next_window_of_the_rate_limit(project, hub, step):
    write(project)
    hub.spend_quota_before(step)
    project.build()
    assert hub.now >= 300
    assert hub.repositories["me/tokens"].files == pushable(project) | {".gitattributes": b""}

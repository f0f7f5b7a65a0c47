"""What `tokassets gc` deletes, and above all what it leaves."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import psutil
import pytest

from tokassets.base.errors import DataError
from tokassets.reading.stream import trace_spans
from tokassets.store import leases
from tokassets_tests.kit import (
    SHORTEST,
    Project,
    built_keys,
    pieces_tokenized,
    read_megatron,
    texts,
)
from tokassets_tests.operations.rig import (
    DEADLINE,
    as_another_user,
    exported,
    files_of,
    shards_of,
    until,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def outdated(project):
    """Built twice, with one of its two files changed in between."""
    project.write_rows("data/a.jsonl", texts(1, 10))
    project.write_recipe(**SHORTEST)
    for seed in (2, 3):
        project.write_rows("data/b.jsonl", texts(seed, 10))
        project.build()
    return project


def stored(project):
    return files_of(project.folder / "store")


def test_it_lists_by_default_and_deletes_just_that_with_yes(outdated):
    before = stored(outdated)
    listed = {
        name
        for item in outdated.json("gc", "--older-than", 0, "--exports")["garbage"]
        for name in item["files"]
    }
    assert "--yes deletes" in outdated.command("gc", "--older-than", 0)
    assert stored(outdated) == before
    outdated.command("gc", "--older-than", 0, "--yes", "--exports")
    assert before - stored(outdated) == listed
    kinds = {name.split("/")[0] for name in listed}
    assert kinds == {"shards", "raw", "tokens", "mixtures", "exports", "receipts"}
    assert len(shards_of(outdated)) == 2
    assert not built_keys(outdated.build())
    assert "nothing to delete" in outdated.command("gc", "--older-than", 0)


def test_exports_go_only_when_asked_and_never_the_present_one(outdated):
    outdated.command("gc", "--older-than", 0, "--yes")
    assert len(list(outdated.folder.glob("store/exports/megatron/*/train_00000.bin"))) == 2
    outdated.command("gc", "--older-than", 0, "--yes", "--exports")
    present = outdated.path("megatron/train")
    assert list(present.parent.iterdir()) == [present]
    assert len(read_megatron(present)) == 20


def test_a_fresh_build_of_every_stage_has_no_garbage(full, undisturbed):
    full.build()
    assert full.json("gc", "--older-than", 0, "--yes", "--exports")["garbage"] == []
    assert exported(full) == undisturbed


def test_files_that_no_manifest_owns_are_left(outdated):
    folders = [
        str(f.relative_to(outdated.folder / "store"))
        for f in outdated.folder.glob("store/mixtures/*")
    ]
    foreign = {"notes.txt", "shards/ab/mine.shard", ".partial/mine", "raw/corpus/a.jsonl"}
    foreign |= {f"{folder}/notes.txt" for folder in folders}
    for name in foreign:
        outdated.graph().store.write(name, b"mine")
    assert outdated.json("gc", "--older-than", 0, "--yes", "--exports")["deleted"]
    assert foreign <= stored(outdated)


def test_what_another_recipe_needs_is_left(project, template, tmp_path):
    other = Project.from_template(template, tmp_path / "other")
    for one in (project, other):
        one.write_rows("data/a.jsonl", texts(1, 10))
        one.write_recipe(**SHORTEST, store=str(project.folder / "store"))
        one.build()
    project.write_rows("data/a.jsonl", texts(2, 10))
    project.build()
    assert project.json("gc", "--older-than", 0, "--yes", "--exports")["garbage"] == []
    assert not built_keys(other.build())


def test_an_edited_recipe_and_an_unfinished_build_keep_their_shards(outdated):
    outdated.command("gc", "--older-than", 0, "--yes")
    outdated.write_recipe(**SHORTEST | {"sources": {"web": {"path": "data/*"}}})
    outdated.write_rows("data/c.jsonl", texts(4, 900))
    (outdated.folder / "data/d.jsonl").write_text("{oops\n")
    with pytest.raises(DataError):
        outdated.build()
    outdated.command("gc", "--older-than", 0, "--yes", "--exports")
    (outdated.folder / "data/d.jsonl").unlink()
    assert pieces_tokenized(outdated.build()) == 0


def test_an_export_that_is_behind_keeps_the_shards_that_trace_it(outdated):
    outdated.write_rows("data/b.jsonl", texts(4, 10))
    outdated.build("mixture/all")
    outdated.command("gc", "--older-than", 0, "--yes", "--exports")
    assert len(shards_of(outdated)) == 3


def test_nothing_goes_while_a_build_runs(outdated):
    with outdated.runner() as run:
        run.build("raw/web")
        before = stored(outdated)
        assert "A build is using this store" in outdated.command("gc", "--older-than", 0, "--yes")
        assert stored(outdated) == before
    assert outdated.json("gc", "--older-than", 0, "--yes")["deleted"]


def test_another_machines_lease_holds_until_it_expires(outdated):
    lease = outdated.folder / "store/leases/build-0.json"
    for seconds, running in ((DEADLINE, 1), (-1, 0)):
        lease.write_text(json.dumps({"machine": "far", "pid": 1, "expires": time.time() + seconds}))
        assert outdated.json("gc", "--older-than", 0, "--yes")["running_builds"] == running
        assert lease.exists() == running
    lease.write_text("")  # as after a loss of power
    outdated.command("gc", "--older-than", 0, "--yes")
    assert not lease.exists()


def test_a_lease_is_renewed_while_it_is_held(outdated, monkeypatch):
    monkeypatch.setattr(leases, "_RENEW_SECONDS", 0.01)
    store = outdated.graph().store
    with leases.holding(store, "build"):
        (name,) = leases.leases(store, "build")
        first = store.read_json(name, leases.Lease).expires
        until(lambda: store.read_json(name, leases.Lease).expires > first, "a renewal")
    assert leases.leases(store, "build") == {}


def test_a_build_waits_for_a_collection(outdated, monkeypatch):
    is_waiting = threading.Event()
    monkeypatch.setattr(leases, "time", Mock(time=time.time, sleep=lambda _: is_waiting.set()))
    outdated.write_rows("data/c.jsonl", ["new"])
    with ThreadPoolExecutor(1) as threads:
        with leases.holding(outdated.graph().store, "gc"):
            build = threads.submit(outdated.build)
            assert is_waiting.wait(DEADLINE)
            assert len(shards_of(outdated)) == 3
        assert pieces_tokenized(build.result(DEADLINE)) == 1


@pytest.mark.parametrize("to", [None, "out"])
@pytest.mark.parametrize("change", ["seed", "data"])
def test_an_export_that_is_kept_can_be_traced(project, to, change):
    recipe = SHORTEST | {"exports": {"train": SHORTEST["exports"]["train"] | {"to": to}}}
    project.write_rows("data/a.jsonl", texts(1, 10))
    project.write_recipe(**recipe)
    old = project.build()["megatron/train"].manifest
    documents = read_megatron(project.path("megatron/train"))
    if change == "seed":
        project.write_recipe(**recipe | {"mixtures": {"all": {"sources": ["web"], "seed": 1}}})
    else:
        project.write_rows("data/a.jsonl", texts(2, 10))
    project.build()
    project.command("gc", "--older-than", 0, "--yes")
    stream = old.stream(project.graph().store)
    spans = trace_spans(stream.table, stream.rows(0, len(stream)).spans)
    assert [span.text for span in spans] == [bytes(ids[:-1]).decode() + "</s>" for ids in documents]
    project.command("gc", "--older-than", 0, "--yes", "--exports")
    assert len(list(project.folder.glob("store/mixtures/*"))) == 1
    assert not built_keys(project.build())


@pytest.fixture
def neighbour(outdated, template, tmp_path):
    """Another project on the store of `outdated`, and the folder of its references."""
    other = Project.from_template(template, tmp_path / "other")
    other.write_rows("data/a.jsonl", texts(9, 10))
    other.write_recipe(**SHORTEST, store=str(outdated.folder / "store"))
    other.build()
    return outdated.folder / "store" / other.graph().refs.folder


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"folder": 1}', None])
@pytest.mark.parametrize("name", ["recipe.json", "megatron/train/*.json"])
def test_nothing_goes_if_another_projects_references_are_damaged(
    outdated, neighbour, name, content
):
    [file] = neighbour.glob(name)
    if content is not None:
        file.write_text(content)
    elif name == "recipe.json":
        file.unlink()
    else:  # as a later release might write
        file.write_text(file.read_text().replace("exports/megatron", "unheard_of"))
    before = stored(outdated)
    with pytest.raises(DataError, match="Nothing was deleted"):
        outdated.command("gc", "--older-than", 0, "--yes", "--exports")
    assert stored(outdated) == before


@pytest.mark.parametrize("name", ["", "recipe.json", "mixture", "mixture/all/*.json"])
def test_nothing_goes_if_another_projects_references_are_private(outdated, neighbour, name):
    before = stored(outdated)
    with as_another_user(*(neighbour.glob(name) if name else [neighbour])):
        with pytest.raises(DataError, match=r"Nothing was deleted.*Permission denied"):
            outdated.command("gc", "--older-than", 0, "--yes", "--exports")
        assert not built_keys(outdated.build())
    assert stored(outdated) >= before


@pytest.mark.parametrize("error", [psutil.NoSuchProcess(1), psutil.AccessDenied(1)])
@pytest.mark.parametrize("may_signal", [True, False])
def test_a_lease_holds_where_proc_hides_its_process(outdated, monkeypatch, error, may_signal):
    """As under `hidepid`, where another user's process can be neither seen nor signalled."""
    with leases.holding(outdated.graph().store, "build"):
        monkeypatch.setattr(psutil, "Process", Mock(side_effect=error))
        if not may_signal:
            monkeypatch.setattr(os, "kill", Mock(side_effect=PermissionError))
        assert outdated.json("gc", "--older-than", 0, "--yes")["running_builds"] == 1

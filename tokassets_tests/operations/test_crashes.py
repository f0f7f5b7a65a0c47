"""Whatever stops a build, the next one gives the same bytes and redoes only what was unfinished."""

import errno
import operator
import os
import random
import resource
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from tokassets.base.errors import DataError, TokassetsError
from tokassets.commands.gc import collect
from tokassets.compute.pool import LocalPool
from tokassets.recipe.runner import Runner
from tokassets_tests.kit import SHORTEST, Project, pieces_tokenized, read_megatron, texts
from tokassets_tests.operations.dying import is_certain, watching_publications
from tokassets_tests.operations.rig import (
    DEADLINE,
    EXPORTS,
    PIECES,
    data_of,
    every_stage,
    exported,
    fault,
    files_of,
    kill_builds,
    shards_of,
)

TEXT = {"path": "data/0.jsonl"}


def copy_of(project, name):
    return Project.from_template(project.folder, project.folder.with_name(name))


def seeded_points(project, seed, each):
    """In every asset, `each` of the files that it publishes."""
    published, rng = Counter(), random.Random(seed)
    with watching_publications(lambda key, target: published.update([key] * is_certain(target))):
        copy_of(project, "counted").build()
    assert set(published) == set(project.graph().stages)
    return [(key, n) for key, count in published.items() for n in rng.sample(range(count), each)]


def assert_resumes(project, undisturbed):
    for key in EXPORTS:
        with suppress(DataError):
            project.path(key)
            assert data_of(project, key) == undisturbed[key]
    finished, receipts = shards_of(project), list(project.folder.glob("store/receipts/*/*.json"))
    outcomes = project.build()
    assert pieces_tokenized(outcomes) == PIECES - len(finished)
    assert finished.items() <= shards_of(project).items()
    assert sum(outcomes[key].tallies[0].reused for key in EXPORTS) == len(receipts)
    assert exported(project) == undisturbed


@pytest.mark.slow
def test_sigkill_at_seeded_points_in_every_stage(full, undisturbed):
    builds = [
        (copy_of(full, f"killed-{place}"), *point)
        for place, point in enumerate(seeded_points(full, seed=7, each=2))
    ]
    kill_builds(builds)
    assert any(0 < len(shards_of(project)) < PIECES - 1 for project, _, _ in builds)
    for project, key, _ in builds:
        assert_resumes(project, undisturbed)
        # A small packing sorts in $TMPDIR, and may be killed there.
        assert files_of(project.folder / "store/.partial") or key.startswith("packed/")
        collect(project.graph(), delete=True, days=0, products=False)
        assert not files_of(project.folder / "store/.partial")
        assert not files_of(project.folder / "store/leases")


@pytest.mark.slow
def test_sigkill_while_the_tokenizer_is_frozen(full, undisturbed):
    shutil.rmtree(full.folder / "store")
    kill_builds([(full, "tokenizer/bytes", 3)])  # after the lease, the recipe and one file
    assert files_of(full.folder / "store/tokenizers")
    assert not list(full.folder.glob("store/tokenizers/*/manifest.json"))
    assert_resumes(full, undisturbed)


def test_path_names_only_whole_folders_between_any_two_writes(project):
    project.write_rows("data/a.jsonl", texts(1, 200, 2000, 4000))
    project.write_recipe(**SHORTEST, partitions=2)
    named = []

    def look(key, target):
        try:
            folder = project.path("megatron/train")
        except DataError:
            named.append(None)
        else:
            assert {"croissant.json", "data_args.json", "train_00001.idx"} <= files_of(folder)
            named.append(len(read_megatron(folder)))

    with watching_publications(look):
        project.build()
        first = len(named)
        project.write_rows("data/b.jsonl", texts(2, 50))
        project.build()
    assert set(named[:first]) == {None}
    assert set(named[first:]) == {200}
    assert len(read_megatron(project.path("megatron/train"))) == 250


@pytest.mark.slow
def test_a_full_disk_in_every_stage(full, undisturbed):
    for place, (failing, number) in enumerate(seeded_points(full, seed=11, each=1)):
        project, met = copy_of(full, f"full-{place}"), []

        def fill(key, target, failing=failing, number=number, met=met):
            met += [target] * (key == failing and is_certain(target))
            if len(met) > number:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with watching_publications(fill), pytest.raises(TokassetsError, match="Free some space"):
            project.build()
        assert not files_of(project.folder / "store/.partial")
        assert_resumes(project, undisturbed)


@pytest.mark.slow
def test_writes_that_the_kernel_cuts_short_publish_nothing(full, undisturbed):
    """A limit on the size of files fails a write half-way, inside whichever library makes it."""
    for key in ("tokens/bytes/web", "mixture/both", *EXPORTS):
        project = copy_of(full, key.replace("/", "-"))
        project.build(*project.graph().stages[key].upstream)
        with project.runner(workers=1) as run:
            (worker,) = run.context.pool.map(operator.call, [os.getpid])
            resource.prlimit(worker, resource.RLIMIT_FSIZE, (10_000, 10_000))
            with pytest.raises(TokassetsError, match="Free some space"):
                run.build(key)
        assert_resumes(project, undisturbed)


@pytest.mark.slow
def test_a_local_worker_killed_in_each_stage_is_replaced(full, undisturbed, tmp_path, monkeypatch):
    patterns = [r"\.shard$", "/sifted-", r"\.documents$", r"\.bin$", r"\.parquet$"]
    monkeypatch.setattr(
        "tokassets.compute.pool.SMALL_JOB_SECONDS", 0
    )  # else no worker writes so few
    env = fault("die", patterns, marks := tmp_path / "marks")
    monkeypatch.setenv("FAULT", env["FAULT"])
    monkeypatch.syspath_prepend(env["PYTHONPATH"])
    assert pieces_tokenized(full.build(workers=1)) == PIECES
    assert len(os.listdir(marks)) == len(patterns)
    assert exported(full) == undisturbed


def test_a_task_that_kills_every_worker_gets_a_message():
    with (
        closing(LocalPool(1)) as pool,
        pytest.raises(TokassetsError, match=r"died 3 times.*fewer `--workers`"),
    ):
        pool.map(os._exit, [3])


@pytest.mark.slow
def test_two_builds_at_once_on_one_store_both_end_right(full, undisturbed, monkeypatch):
    """They meet before each asset, so that both make the same files at the same time."""
    build, barrier = Runner.build, threading.Barrier(2, timeout=DEADLINE)

    def in_step(run, key, partitions):
        barrier.wait()
        try:
            return build(run, key, partitions)
        except BaseException:
            barrier.abort()
            raise

    monkeypatch.setattr(Runner, "build", in_step)
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda _: full.build(workers=1), range(2))
    assert pieces_tokenized(first) + pieces_tokenized(second) >= PIECES
    assert {key: o.manifest for key, o in first.items()} == {
        key: o.manifest for key, o in second.items()
    }
    assert exported(full) == undisturbed
    assert not files_of(full.folder / "store/.partial")


@pytest.mark.slow
def test_workers_import_no_heavy_library(full):
    full.write_recipe(**every_stage() | {"sources": every_stage()["sources"] | {"talk": TEXT}})
    with full.runner(workers=1) as run:
        for key in run.graph.stages:
            run.build(key)
        (modules,) = run.context.pool.map(eval, ["list(__import__('sys').modules)"])
    assert "tokassets.exports.folder" in modules
    assert not {"dagster", "datasets", "transformers", "torch"} & set(modules)

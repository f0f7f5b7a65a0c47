"""Builds on a real Dask scheduler with real workers."""

import signal
import time
from contextlib import closing

import pytest

from tokassets.base.errors import DataError, RecipeError, TokassetsError
from tokassets.compute.cluster import DaskPool, Requirements, own_versions
from tokassets.store.files import Store
from tokassets_tests.kit import SHORTEST, texts
from tokassets_tests.operations.rig import (
    DEADLINE,
    data_of,
    every_stage,
    exported,
    shards_of,
    until,
)
from tokassets_tests.servers.cluster import serve_cluster

pytestmark = pytest.mark.slow


@pytest.fixture
def cluster(tmp_path):
    with serve_cluster(tmp_path) as cluster:
        yield cluster


def test_two_workers_on_s3_give_the_local_bytes_when_one_is_killed(
    full, undisturbed, s3, cluster, monkeypatch
):
    monkeypatch.setattr(
        "tokassets.compute.pool.SMALL_JOB_SECONDS", 0
    )  # else no worker writes so few
    s3.upload(full.folder, "data/*", "chats/*", to="corpus")
    s3.upload(full.folder, "store/tokenizers/**/*.*", "store/seen/**/*.json", to="bucket")
    workers = {key: cluster.add_worker({"AWS_ACCESS_KEY_ID": key}) for key in ("dummy0", "dummy1")}
    requests, killed = [], []

    def watch(environ):
        key = environ["HTTP_AUTHORIZATION"].partition("Credential=")[2].partition("/")[0]
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        requests.append((key, method, path))
        if method == "PUT" and ".shard" in path and not killed:
            killed.append(key)
            workers[key].kill()

    s3.on_request = watch
    recipe = every_stage("s3://corpus") | {"compute": {"dask": cluster.address}}
    full.write_recipe(**recipe, store="s3://bucket/store")
    full.build()
    assert workers[killed[0]].wait() == -9
    for suffix in (".shard", ".documents", ".bin", ".parquet", ".gz"):
        writers = {key for key, verb, path in requests if verb == "PUT" and path.endswith(suffix)}
        assert writers
        assert writers <= set(workers)
    readers = {key for key, verb, path in requests if verb == "GET" and ".shard" in path}
    assert readers == set(workers)  # both worked, and no token passed through the driver
    assert exported(full) == undisturbed


def test_fields_benchmarks_stages_and_imports_give_the_local_bytes(project, s3, cluster):
    rows = [{"text": t, "n": n, "lang": "ab"[n % 2]} for n, t in enumerate(texts(1, 60, 60, 90))]
    project.write_rows("data/web.jsonl", rows)
    project.write_rows("data/quiz.jsonl", [rows[7]["text"]])
    project.write_rows("data/old.jsonl", [{"ids": [*rows[n]["text"].encode()]} for n in (1, 2)])
    (project.folder / "data/gone.txt").write_text("3\n")
    s3.upload(project.folder, "data/*", to="corpus")
    s3.upload(project.folder, "store/tokenizers/**/*.*", "store/seen/**/*.json", to="bucket")
    cluster.add_worker()
    found = []
    remote = {"store": "s3://bucket/store", "compute": {"dask": cluster.address}}
    for root, where in (("data", {}), ("s3://corpus/data", remote)):
        sources = {name: {"path": f"{root}/{name}.jsonl"} for name in ("web", "quiz", "old")}
        sources["old"] |= {"ids": "ids", "tokenizer": "bytes"}
        bucket = {"weight": 1, "sources": "web", "keep": {"n": {"top": 0.9}}, "by": "lang"}
        first = {"buckets": {"web": bucket}, "holdout": {"each_bucket": 200}}
        first |= {"drop": {"n": {"file": f"{root}/gone.txt"}}, "decontaminate": "quiz"}
        later = {"sources": ["old", "web"], "dedup": True, "accept": "old_lacks_n"}
        project.write_recipe(
            sources=sources,
            mixtures={"one": first, "two": later | {"after": {"build": "packed/p", "rows": 9}}},
            packings={"p": {"from": "one", "seq_len": 50}},
            exports={name: {"from": name, "format": "megatron"} for name in ("one", "two")},
            **where,
        )
        outcomes = project.build()
        assert {"contaminated", "drop:n"} <= set(outcomes["mixture/one"].manifest.ledger.dropped)
        found.append([data_of(project, f"megatron/{name}") for name in ("one", "two")])
    assert found[0] == found[1]


def test_a_cluster_that_cannot_do_the_work_says_why(project, cluster, tmp_path, monkeypatch):
    cluster.add_worker()
    project.write_rows("data/a.jsonl", ["fine"])
    recipe = SHORTEST | {"compute": {"dask": cluster.address}}

    # This path leads somewhere else in every process, as a node's own disk does.
    monkeypatch.chdir(project.folder)
    project.write_recipe(**recipe, store="/proc/self/cwd/store")
    with pytest.raises(RecipeError, match=r"worker tcp://\S+ cannot see the store"):
        project.build()
    project.write_recipe(**recipe | {"sources": {"web": {"path": "/proc/self/cwd/data/a.jsonl"}}})
    with pytest.raises(RecipeError, match="cannot see source 'web'"):
        project.build()

    project.write_recipe(**recipe)
    newer = (*own_versions()[:2], ("tokenizers", "99.0"))
    with monkeypatch.context() as patch:
        patch.setattr("tokassets.compute.cluster.own_versions", lambda: newer)
        with pytest.raises(RecipeError, match=r"has tokenizers \S+, and this machine has 99\.0"):
            project.build()
    with project.runner() as run:  # as for a worker that joined after the first checks
        assert run.context.pool.workers == 1
        run.context.pool._requirements = Requirements(newer)
        with pytest.raises(RecipeError, match=r"this machine has 99\.0"):
            run.context.pool.map(abs, [-1])
    assert not shards_of(project)

    (project.folder / "data/b.jsonl").write_text('{"text": oops}\n')
    with pytest.raises(DataError, match=r"b\.jsonl, line 1"):
        project.build()

    with project.runner() as run:  # abandoned, as on Ctrl-C, with more work than we wait for
        results = run.context.pool.start(time.sleep, [0] + [1] * 2 * DEADLINE)
        next(results)
        results.close()
        until(lambda: not any(run.context.pool._client.processing().values()), "an idle cluster")

    monkeypatch.setattr("tokassets.compute.cluster._CONNECT_SECONDS", 3)
    with project.runner() as run:
        assert run.context.pool.map(abs, [-1, -2]) == [1, 2]
        cluster.scheduler.kill()
        with pytest.raises(TokassetsError, match="is gone"):
            run.context.pool.map(abs, range(100))


def test_an_address_that_is_no_scheduler_names_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setattr("distributed.utils._get_ip", lambda *_, **__: "127.0.0.1")
    with pytest.raises(TokassetsError, match=r"No Dask scheduler answers.*--workers"):
        DaskPool("nonsense://127.0.0.1", Store(str(tmp_path))).map(abs, [1])


def test_a_build_whose_workers_are_all_frozen_says_so_and_fails(
    cluster, tmp_path, monkeypatch, caplog
):
    worker = cluster.add_worker()
    monkeypatch.setenv("TOKASSETS_WORKER_SECONDS", "6")
    with closing(DaskPool(cluster.address, Store(str(tmp_path)))) as pool:
        assert pool.map(time.sleep, [8]) == [None]  # a long task is no silence
        worker.send_signal(signal.SIGSTOP)
        with pytest.raises(TokassetsError, match=r"No worker .* has answered for 6 seconds"):
            pool.map(abs, [-1])
    assert "No Dask worker answers. The build fails in" in caplog.text

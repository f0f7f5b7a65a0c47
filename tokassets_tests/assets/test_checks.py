"""Each check fails a real build that has the fault that it guards against, which is not served."""

import os
from dataclasses import replace
from itertools import islice

import dagster as dg
import pytest

from tokassets import build_definitions
from tokassets.base.errors import DataError
from tokassets.exports.formats.megatron import Megatron
from tokassets.mixtures import routing
from tokassets.mixtures.targets import Demand
from tokassets.packings import methods
from tokassets.reading import gather
from tokassets.sources.pieces import PlainRun
from tokassets.sources.reader import PieceReader
from tokassets_tests.kit import SHORTEST, read_megatron, run_in_dagster, texts

pytestmark = pytest.mark.slow

BUCKETS = {name: {"weight": 1, "sources": [name]} for name in "ab"}


def changing(owner, name, change):
    """A fault: `change` is given what the real function returns."""
    real = getattr(owner, name)
    return lambda patch: patch.setattr(owner, name, lambda *a, **k: change(real(*a, **k)))


def uncounted_filter(patch):
    patch.setattr(routing.Routed, "drop", lambda *_: None)


def writer_that_stops_early(patch):
    write = Megatron.write
    patch.setattr(Megatron, "window_tokens", 100)
    patch.setattr(
        Megatron, "write", lambda self, windows, paths: write(self, islice(windows, 2), paths)
    )


def data_file_cut_short(patch):
    write = Megatron.write
    patch.setattr(
        Megatron, "write", lambda self, w, paths: write(self, w, paths) and os.truncate(paths[0], 8)
    )


FAULTS = [
    (
        "tokens/bytes/a",
        "ledger_balances",
        changing(PieceReader, "documents", lambda runs: ((1, PlainRun(r[1:])) for _, r in runs)),
    ),
    ("mixture/all", "ledger_balances", uncounted_filter),
    (
        "mixture/all",
        "shares_match_weights",
        changing(Demand, "training", lambda t: replace(t, amounts=[9, *t.amounts[1:]])),
    ),
    (
        "packed/blocks",
        "ledger_balances",
        changing(methods, "cut_into_blocks", lambda cut: (cut[0][1:], cut[1][1:])),
    ),
    ("megatron/train", "ledger_balances", writer_that_stops_early),
    (
        "megatron/train",
        "ids_within_vocabulary",
        changing(gather, "gather_ids", lambda ids: ids + 3),
    ),
    ("megatron/train", "index_agrees_with_data", data_file_cut_short),
]


@pytest.fixture
def web(project):
    for seed, name in enumerate("ab"):
        project.write_rows(f"{name}.jsonl", texts(seed, 30))
    project.write_recipe(
        sources={name: {"path": f"{name}.jsonl"} for name in "ab"},
        mixtures={"all": {"buckets": BUCKETS, "max_tokens": 150}},
        packings={"blocks": {"from": "all", "seq_len": 16}},
        exports=SHORTEST["exports"],
        schedule={"cron": "0 2 * * *"},
    )
    return project


def assert_is_not_served(project, key):
    with pytest.raises(DataError, match="no complete build"):
        project.path(key)
    assert project.json("status")["assets"][key]["state"] != "fresh"
    definitions = build_definitions(project.recipe)
    instance = dg.DagsterInstance.local_temp(str(project.folder / ".tokassets"))
    context = dg.build_schedule_context(instance, repository_def=definitions.get_repository_def())
    [request] = (
        definitions.resolve_schedule_def("refresh_schedule").evaluate_tick(context).run_requests
    )
    assert dg.AssetKey(key.split("/")) in request.asset_selection


def test_every_check_has_a_fault_here(web):
    stages = web.graph().stages.values()
    checks = {(stage.prefix, check.__name__) for stage in stages for check in stage.checks}
    assert checks == {(key.partition("/")[0], check) for key, check, _ in FAULTS}


@pytest.mark.parametrize(("key", "check", "fault"), FAULTS, ids=[f"{k}-{c}" for k, c, _ in FAULTS])
def test_a_build_with_the_fault_fails_the_check(web, monkeypatch, key, check, fault):
    with monkeypatch.context() as patch:
        fault(patch)
        run = run_in_dagster(web, key)
    assert run.checks[key, check] is False
    assert not run.succeeded and key not in run.materialized
    assert_is_not_served(web, key)
    stage = web.graph().stages[key]
    folders = web.folder.glob(f"store/{stage.manifest_type.KIND}/**/manifest.json")
    assert [
        file for file in folders if stage.find(str(file.parent.relative_to(web.folder / "store")))
    ] == []


def test_a_build_that_passed_once_and_fails_now_is_withdrawn_until_it_is_mended(web):
    assert all(run_in_dagster(web, "megatron/train").checks.values())
    folder = web.path("megatron/train")
    documents, index = read_megatron(folder), folder / "train_00000.idx"
    index.write_bytes(index.read_bytes()[:34] + b"\xff" + index.read_bytes()[35:])
    assert "train_00000.idx" in web.cli("build", exits=1).stderr
    assert_is_not_served(web, "megatron/train")
    index.unlink()
    web.build()
    assert read_megatron(web.path("megatron/train")) == documents

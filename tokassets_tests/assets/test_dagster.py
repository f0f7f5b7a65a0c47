"""The graph as Dagster runs it."""

import os
import subprocess
import sys

import pytest

from tokassets_tests.kit import SHORTEST, read_megatron, texts

pytestmark = pytest.mark.slow


def dagster_cli(project, *partitions):
    command = ["asset", "materialize", "-m", "tokassets.definitions", "--select", "*", *partitions]
    home = project.folder / ".tokassets"
    home.mkdir(exist_ok=True)
    return subprocess.run(
        [sys.executable, "-m", "dagster", *command],
        cwd=project.folder,
        env=os.environ | {"DAGSTER_HOME": str(home)},
        capture_output=True,
        text=True,
    )


def instance_of(project):
    import dagster as dg

    return dg.DagsterInstance.local_temp(str(project.folder / ".tokassets"))


def recorded(project, key):
    """By partition, the metadata of the last materialization."""
    import dagster as dg

    records = instance_of(project).fetch_materializations(dg.AssetKey(key.split("/")), 99).records
    return {
        record.partition_key: {n: v.value for n, v in record.asset_materialization.metadata.items()}
        for record in reversed(records)
    }


@pytest.fixture
def web(project):
    for n in range(6):
        project.write_rows(f"data/{n}.jsonl", ["", *texts(n, 100, 1000, 3000)])
    project.write_recipe(**SHORTEST, partitions=4)
    return project


def test_dagsters_own_command_builds_every_partition_and_records_each(web):
    alone = dagster_cli(web, "--partition", "0")
    assert alone.returncode != 0
    assert "--partition-range 0...3" in alone.stderr
    result = dagster_cli(web, "--partition-range", "0...3")
    assert result.returncode == 0, result.stderr
    documents = read_megatron(web.path("megatron/train"))
    assert len(documents) == 600
    for key in ("tokens/bytes/web", "mixture/all", "megatron/train"):
        by_partition = recorded(web, key)
        assert sorted(by_partition) == ["0", "1", "2", "3"]
        assert sum(m["dagster/partition_row_count"] for m in by_partition.values()) == 600
        for metadata in by_partition.values():
            assert {"bytes", "built", "reused", "dropped", "tokens_per_second"} <= set(metadata)
            assert (metadata["path"], metadata["fingerprint"]) == (
                str(web.path(key)),
                web.path(key).name,
            )
    exported = recorded(web, "megatron/train").values()
    total = sum(map(len, documents))
    assert {(metadata["rows"], metadata["tokens"]) for metadata in exported} == {(600, total)}
    assert sum(metadata["partition_tokens"] for metadata in exported) == total
    shards = recorded(web, "tokens/bytes/web").values()
    assert [metadata["dropped"] for metadata in shards] == [{"empty": 6}] * 4
    assert sum(m.get("partition_dropped", {}).get("empty", 0) for m in shards) == 6
    # The UI shows whichever was recorded last.
    assert ["lengths" in m for m in recorded(web, "mixture/all").values()] == [True] * 4


def test_bad_data_gets_the_same_message_in_the_terminal_and_the_ui(web):
    import dagster as dg

    (web.folder / "data/bad.jsonl").write_text('{"text": "a"}\n{"text": \n{"text": "b"}\n')
    message = web.cli("build", exits=1).stderr.splitlines()[-1].removeprefix("Error: ")
    assert "bad.jsonl, line 2" in message
    instance = instance_of(web)
    [run] = instance.get_runs()
    [event] = instance.all_logs(run.run_id, of_type=dg.DagsterEventType.STEP_FAILURE)
    assert event.dagster_event.event_specific_data.user_failure_data.description == message
    assert not (web.folder / "store/exports").exists()


def test_corpus_text_cannot_leave_its_code_block(project):
    project.write_rows("data/a.jsonl", ["```\n<img src=x> ![a](b) ````\x1b[2J"])
    buckets = {name: {"weight": 1, "sources": [name]} for name in "ab"}
    project.write_recipe(
        sources={name: {"path": "data"} for name in "ab"},
        mixtures={"all": {"buckets": buckets}},
        packings={"blocks": {"from": "all", "seq_len": 64, "method": "whole"}},
    )
    project.cli("build")
    mixed, packed = recorded(project, "mixture/all")["0"], recorded(project, "packed/blocks")["0"]
    first, *inside, last = mixed["sample"].strip().splitlines()
    assert (first, last) == ("`````text", "`````")
    assert "<img src=x> ![a](b) ````\\x1b[2J</s>" in inside
    assert [row.data["achieved"] for row in mixed["shares"].records] == ["50.000%"] * 2
    for plot in (mixed["lengths"], mixed["shares_along_stream"], packed["fill"]):
        assert "data:image/svg+xml;base64,PD94" in plot
    assert packed["blocks_above_bound"] == 0


def test_two_recipes_merge_under_their_prefixes(web):
    import dagster as dg

    from tokassets import build_definitions

    web.write_recipe(**SHORTEST, partitions=4, schedule={"cron": "0 2 * * *"})
    merged = dg.Definitions.merge(*(build_definitions(web.recipe, p) for p in ("a", ["b", "c"])))
    dg.Definitions.validate_loadable(merged)
    keys = {asset.key.to_user_string() for asset in merged.assets}
    assert {"a/megatron/train", "b/c/tokens/bytes/web"} <= keys
    assert len(keys) == 10
    checks = [spec for asset in merged.assets for spec in asset.check_specs]
    assert all(spec.blocking == (spec.name != "up_to_date") for spec in checks)

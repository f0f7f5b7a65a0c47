"""What an instance shows after failures, edits and runs of single partitions. It is real SQLite."""

import shutil
import time

import dagster as dg
import pytest

import tokassets
from tokassets.assets.names import Namespace
from tokassets.assets.records import Recorded
from tokassets.compute.pool import Progress
from tokassets.shards.stage import ShardsStage
from tokassets_tests.kit import SHORTEST, texts

pytestmark = pytest.mark.slow

KEYS = ["tokenizer/bytes", "raw/web", "tokens/bytes/web", "mixture/all", "megatron/train"]
# Dagster keeps the time of a check in whole seconds, so a quicker one seems older than a build.
A_CHECKS_SECOND = 1
ERROR = dg.AssetCheckSeverity.ERROR


class Deployment:
    def __init__(self, project, instance):
        self.project, self.instance = project, instance
        self.reload()

    def reload(self):
        self.defs = tokassets.build_definitions(self.project.recipe)
        self.names = Namespace(self.project.graph())

    def tick(self):
        """Run the sensor, and record its events as the daemon does."""
        time.sleep(A_CHECKS_SECOND)
        context = dg.build_sensor_context(instance=self.instance)
        result = self.defs.resolve_sensor_def("tokassets_status")(context)
        for event in result.asset_events:
            self.instance.report_runless_asset_event(event)
        return result

    def update(self):
        time.sleep(A_CHECKS_SECOND)
        job = self.defs.resolve_job_def("tokassets_update")
        return job.execute_in_process(instance=self.instance, raise_on_error=False)

    def materialize(self, *keys, first=0, last=1):
        return dg.materialize(
            self.defs.assets,
            selection=[self.names.keys[key] for key in keys],
            resources=self.defs.resources,
            instance=self.instance,
            tags={
                "dagster/asset_partition_range_start": str(first),
                "dagster/asset_partition_range_end": str(last),
            },
            raise_on_error=False,
        )

    def verdict(self, key):
        return Recorded(self.instance, self.names, [key]).verdict(key)

    def page(self, key):
        metadata = self.instance.get_latest_materialization_event(self.names.keys[key])
        return {name: one.value for name, one in metadata.asset_materialization.metadata.items()}

    def partitions(self, key):
        statuses = self.instance.get_status_by_partition(
            self.names.keys[key], ["0", "1"], self.names.partitions
        )
        return {status and status.value for status in (statuses or {"": None}).values()}

    def checks(self, key):
        keys = [one.key for asset in self.defs.assets for one in asset.check_specs]
        records = {
            check.name: self.instance.get_latest_asset_check_evaluation_record(check)
            for check in keys
            if check.asset_key == self.names.keys[key]
        }
        return {name: record and record.status.value for name, record in records.items()}

    def said(self, result):
        return [entry.user_message for entry in self.instance.all_logs(result.run_id)]


@pytest.fixture
def web(project, tmp_path):
    for n in range(4):
        project.write_rows(f"data/{n}.jsonl", texts(n, 100, 1000, 3000))
    project.write_recipe(**SHORTEST, partitions=2, compute={"workers": 1})
    (home := tmp_path / "home").mkdir()
    (home / "dagster.yaml").write_text("telemetry: {enabled: false}\n")
    with dg.DagsterInstance.from_config(str(home)) as instance:
        yield Deployment(project, instance)


def test_an_update_is_one_run_that_shows_progress_and_records_every_check(web):
    result = web.update()
    assert [run.job_name for run in web.instance.get_runs()] == ["tokassets_update"]
    assert result.output_for_node("tokassets_build") is None
    assert any(line.startswith("Writing train: 100% of") for line in web.said(result))
    assert web.partitions("megatron/train") == {"MATERIALIZED"}
    assert set(web.checks("megatron/train").values()) == {"SUCCEEDED"}
    assert web.tick().asset_events == []
    assert "Everything is fresh." in web.said(web.update())


def test_an_interrupted_update_fails_no_partition(web, monkeypatch):
    def interrupt(*_):
        raise dg.DagsterExecutionInterruptedError

    with monkeypatch.context() as patch:
        patch.setattr(ShardsStage, "resolve", interrupt)
        patch.setattr(Progress, "advance", interrupt)
        assert not web.update().success
    assert web.partitions("megatron/train") == {None}
    assert web.update().success


def test_assets_are_green_again_once_the_cause_of_a_failure_is_undone(web):
    web.update()
    recipe = web.project.recipe.read_text()
    web.project.recipe.write_text(recipe.replace("sources", "sorces", 1))
    assert not web.materialize("mixture/all", "megatron/train").success
    assert web.partitions("mixture/all") == {"FAILED"}
    web.tick()
    assert web.verdict("mixture/all").metadata["remedy"].value == "Mend the recipe, and save it."
    web.project.recipe.write_text(recipe)
    web.tick()
    for key in ("mixture/all", "megatron/train"):
        assert web.partitions(key) == {"MATERIALIZED"}
        assert set(web.checks(key).values()) == {"SUCCEEDED"}
    assert web.tick().asset_events == []


def test_a_build_that_is_gone_is_red_and_one_never_made_is_not(web):
    web.tick()
    assert {web.verdict(key).severity for key in KEYS} == {dg.AssetCheckSeverity.WARN}
    web.update()
    shutil.rmtree(web.project.folder / "store")
    web.tick()
    assert {(web.verdict(key).passed, web.verdict(key).severity) for key in KEYS} == {
        (False, ERROR)
    }


def test_an_export_that_single_partitions_made_counts_as_built(web):
    web.materialize(*KEYS[:-1])
    for partition in (0, 1):
        assert web.materialize("megatron/train", first=partition, last=partition).success
    assert (web.page("megatron/train")["built"], web.page("megatron/train")["reused"]) == (2, 0)


def test_the_questions_and_warnings_of_all_assets_are_in_one_place(web, monkeypatch):
    for name in "abc":
        web.project.write_rows(f"{name}.jsonl", ["text", *[{"other": "x"}] * (name == "c")])
    sources = {name: {"path": f"{name}.jsonl"} for name in "abc"}
    web.project.write_recipe(sources=sources, mixtures={"all": {"sources": [*"abc"]}}, partitions=2)
    web.reload()
    monkeypatch.setattr(ShardsStage, "warnings", lambda stage, *_: ["Look."] * (stage.name != "c"))
    warning = "tokens/bytes/a, tokens/bytes/b: Look."
    for _ in range(2):  # also when it builds neither
        result = web.update()
        assert warning in web.said(result)
        [failure] = result.get_step_failure_events()
        assert "`accept: [missing_field]`" in failure.event_specific_data.error.message
    assert web.checks("tokens/bytes/c")["questions_answered"] == "FAILED"
    question, last = web.tick().skip_reason.skip_message.splitlines()
    assert question.startswith("1. In source 'c': 1 of 2 rows") and last == f"Warning: {warning}"
    assert web.project.json("status")["notices"] == [question, last]


def test_a_new_threshold_is_marked_on_the_page_of_fields_that_stay_fresh(web):
    rows = [{"text": text, "score": n / 100} for n, text in enumerate(texts(1, 100))]
    web.project.write_rows("scored.jsonl", rows)
    for least in (0.25, 0.75):
        mixture = {"sources": ["web"], "keep": {"score": {"min": least}}}
        web.project.write_recipe(
            sources={"web": {"path": "scored.jsonl"}}, mixtures={"all": mixture}
        )
        web.reload()
        web.project.build()
        web.tick()
        assert f"THRESHOLD {least}" in web.page("fields/all")["by web.score"]


def test_assets_are_in_groups_by_stage(web):
    groups = {s.key.to_user_string(): s.group_name for s in web.defs.resolve_all_asset_specs()}
    assert [groups[key] for key in KEYS] == [
        "tokenizers",
        "sources",
        "tokens",
        "mixtures",
        "exports",
    ]


def test_a_failed_update_leaves_nothing_green_that_is_stale(web):
    web.update()
    (web.project.folder / "data/0.jsonl").write_text('{"text": broken\n')
    assert not web.update().success
    states = web.project.json("status")["assets"]
    assert [web.verdict(key).passed for key in KEYS] == [True, True, False, False, False]
    assert all(web.verdict(key).metadata["state"].value == states[key]["state"] for key in KEYS)


def test_only_narrow_tables_stand_in_a_page_and_the_others_open_in_a_dialog(web):
    web.update()
    page = web.page("mixture/all")
    assert max(len(t.records[0].data) for t in page.values() if hasattr(t, "records")) <= 5
    assert page["supply"].startswith("| bucket | tokens | supply |") and len(page["supply"]) >= 1000

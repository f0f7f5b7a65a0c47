"""A recipe among a user's own assets, jobs and executor."""

import json
import os
import subprocess
import sys
import textwrap
from importlib.metadata import entry_points
from pathlib import Path

import dagster as dg
import pytest

import tokassets
from tokassets.assets.event_log import KeptEventLog
from tokassets.assets.home import dagster_home
from tokassets.assets.instance import launch, open_instance
from tokassets.base.errors import TokassetsError
from tokassets.recipe.graph import Graph
from tokassets.recipe.runner import Runner
from tokassets_tests.kit import EOS, SHORTEST, read_megatron, texts

pytestmark = pytest.mark.slow

HOST = """
import json
from pathlib import Path

import dagster as dg

import tokassets

HERE = Path({folder!r})


@dg.asset(key=["cleaned", "web"])
def cleaned():
    (HERE / "data").mkdir(exist_ok=True)
    (HERE / "data/a.jsonl").write_text(json.dumps({{"text": "clean"}}) + "\\n")


@dg.asset(deps=[["lm", "megatron", "train"]])
def trained(lm_tokassets: tokassets.RecipeResource):
    (HERE / "trained_on").write_text(lm_tokassets.path("megatron/train"))


@dg.definitions
def defs():
    own = dg.Definitions(
        assets=[cleaned, trained],
        jobs=[dg.define_asset_job("everything")],
        executor=dg.multiprocess_executor.configured({{"max_concurrent": 2}}),
    )
    return dg.Definitions.merge(own, dg.load_from_defs_folder(project_root=HERE))
"""
DEPS = {"sources": {"web": {"path": "data", "deps": "cleaned/web"}}}


@pytest.fixture
def instance(tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "dagster.yaml").write_text("telemetry: {enabled: false}\n")
    with dg.DagsterInstance.from_config(str(home)) as instance:
        yield instance


def test_a_component_runs_between_two_of_the_hosts_assets_under_its_executor(
    project, instance, monkeypatch
):
    project.write_recipe(**SHORTEST | DEPS, store="unused")
    files = {
        "pyproject.toml": '[tool.dg]\ndirectory_type = "project"\nproject.root_module = "host"',
        "host/__init__.py": "",
        "host/definitions.py": HOST.format(folder=str(project.folder)),
        "host/defs/__init__.py": "",
        "host/defs/lm/defs.yaml": """
            type: tokassets.RecipeComponent
            attributes:
              recipe: ../../../tokassets.yaml
              key_prefix: lm
              store: "{{ env.DEPLOYED_STORE }}"
            """,
    }
    for name, content in files.items():
        (project.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (project.folder / name).write_text(textwrap.dedent(content))
    command = ["-m", "dagster", "job", "execute", "-m", "host.definitions", "-j", "everything"]
    environment = {"DAGSTER_HOME": instance.root_directory, "DEPLOYED_STORE": "store"}
    result = subprocess.run(
        [sys.executable, *command, "--tags", '{"dagster/partition": "0"}'],
        cwd=project.folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    [run] = instance.get_runs()
    workers = instance.all_logs(run.run_id, of_type=dg.DagsterEventType.STEP_WORKER_STARTED)
    assert len(workers) == 7
    assert read_megatron((project.folder / "trained_on").read_text()) == [[*b"clean", EOS]]
    assert not (project.folder / "unused").exists()


def test_the_hosts_jobs_keep_their_executor(project):
    project.write_recipe(**SHORTEST)
    host = dg.Definitions(jobs=[dg.GraphDefinition("own").to_job()])
    merged = dg.Definitions.merge(host, tokassets.build_definitions(project.recipe))
    assert merged.resolve_job_def("own").executor_def.name == "multi_or_in_process_executor"


def test_the_scaffold_is_a_recipe_that_loads(tmp_path):
    from dagster.components.component_scaffolding import scaffold_object

    (folder := tmp_path / "src/defs/lm").mkdir(parents=True)
    scaffold_object(folder, "tokassets.RecipeComponent", '{"key_prefix": "lm"}', "yaml", tmp_path)
    assert "key_prefix: lm" in (folder / "defs.yaml").read_text()
    assert Graph(folder).store.url == str(tmp_path / "store")
    [entry] = entry_points(group="dagster_dg_cli.registry_modules", name="tokassets")
    assert "RecipeComponent" in dir(entry.load())


def test_an_asset_in_deps_leads_to_one_run_of_what_lies_below_it(project, instance, monkeypatch):
    project.write_rows("data/a.jsonl", ["one"])
    project.write_rows("other.jsonl", ["two"])
    sources = DEPS["sources"] | {"other": {"path": "other.jsonl"}}
    project.write_recipe(**SHORTEST | {"sources": sources})
    digests = project.graph().digests
    monkeypatch.setenv("STORE", str(project.folder / "store"))
    resource = tokassets.RecipeResource(recipe=str(project.recipe), store=dg.EnvVar("STORE"))
    definitions = tokassets.build_definitions(resource)
    sensor = definitions.resolve_sensor_def("tokassets_deps")
    context = dg.build_sensor_context(instance=instance, definitions=definitions)
    assert sensor.evaluate_tick(context).run_requests == []
    instance.report_runless_asset_event(dg.AssetMaterialization(["cleaned", "web"]))
    [request] = sensor.evaluate_tick(context).run_requests
    assert {key.to_user_string() for key in request.asset_selection} == set(digests) - {"raw/other"}
    assert sensor.evaluate_tick(context).run_requests == []
    project.write_recipe(**SHORTEST | {"sources": sources | {"web": {"path": "data"}}})
    assert project.graph().digests == digests


def test_a_step_that_succeeds_on_the_hosts_retry_has_succeeded(project, instance, monkeypatch):
    project.write_rows("data/a.jsonl", ["one"])
    project.write_recipe(**SHORTEST)
    outages, build = [TokassetsError("The service is down.")], Runner.build

    def flaky(runner, key, partitions=None):
        if key == "mixture/all" and outages:
            raise outages.pop()
        return build(runner, key, partitions)

    monkeypatch.setattr(Runner, "build", flaky)
    job = dg.define_asset_job("patient", op_retry_policy=dg.RetryPolicy(1))
    merged = dg.Definitions.merge(
        dg.Definitions(jobs=[job]), tokassets.build_definitions(project.recipe)
    )
    result = merged.resolve_job_def("patient").execute_in_process(
        instance=instance, partition_key="0"
    )
    assert (result.success, outages) == (True, [])
    assert all(evaluation.passed for evaluation in result.get_asset_check_evaluations())


def test_the_first_partition_of_an_export_passes_no_check(project, instance):
    project.write_rows("data/a.jsonl", texts(0, 40))
    project.write_recipe(**SHORTEST, partitions=2)
    project.build("mixture/all")
    job = tokassets.build_definitions(project.recipe).resolve_implicit_global_asset_job_def()
    key = dg.AssetKey(["megatron", "train"])
    for partition, is_whole in (("1", False), ("0", True)):
        result = job.execute_in_process(
            instance=instance, partition_key=partition, asset_selection=[key]
        )
        assert {check.passed for check in result.get_asset_check_evaluations()} == {is_whole}
    records = instance.fetch_materializations(key, 2).records
    assert [record.asset_materialization.metadata["rows"].value for record in records] == [40, 40]


def test_build_runs_only_what_is_stale_or_unrecorded_and_lists_everything(project):
    names = [f"s{number}" for number in range(9)]
    for name in names:
        project.write_rows(f"{name}.jsonl", [name])
    sources = {name: {"path": f"{name}.jsonl"} for name in names}
    project.write_recipe(**SHORTEST | {"sources": sources, "mixtures": {"all": {"sources": names}}})
    project.build()
    first, second = (json.loads(project.cli("build", "--json").stdout) for _ in range(2))
    assert first["materialized"] == [*first["assets"]] == [*second["assets"]]
    assert (second["materialized"], second["run_id"]) == ([], first["run_id"])
    project.write_rows("s3.jsonl", ["changed"])
    table = project.cli("build").stdout.partition("\n\n")[0].splitlines()
    assert [line.split()[0] for line in table[2:6]] == [
        "raw/*",
        "raw/s3",
        "tokens/bytes/*",
        "tokens/bytes/s3",
    ]
    # Dagster's own storage reads what ours wrote.
    with dg.DagsterInstance.local_temp(str(project.folder / ".tokassets")) as plain:
        assert [plain.get_run_stats(r.run_id).steps_succeeded for r in plain.get_runs()] == [4, 21]
        assert len(plain.fetch_materializations(dg.AssetKey(["raw", "s3"]), 9).records) == 2


def test_only_the_instance_that_tokassets_makes_gets_its_event_log(project, instance):
    project.write_recipe()
    with open_instance(dagster_home(project.recipe)) as ours, project.runner() as runner:
        launch(runner, ["tokenizer/bytes"], ours)
        assert len(ours.event_log_storage._engines) == 2  # so Dagster still connects through it
    with open_instance(Path(instance.root_directory)) as theirs:
        assert not isinstance(theirs.event_log_storage, KeptEventLog)

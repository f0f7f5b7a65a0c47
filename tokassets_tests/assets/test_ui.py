"""The states that the UI shows, from the real webserver and daemon, through their GraphQL API."""

import json
import re
import socket
from contextlib import contextmanager
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

from tokassets.sources.stage import partition_of
from tokassets_tests.kit import texts
from tokassets_tests.operations.rig import started, until

pytestmark = pytest.mark.slow

NODES = """{ assetNodes {
  assetKey { path } description partitionStats { numMaterialized numFailed }
  assetMaterializations(limit: 1) { metadataEntries { label ... on TextMetadataEntry { text } } }
  assetChecksOrError { ... on AssetChecks { checks {
    name executionForLatestMaterialization { status evaluation { description } } } } } } }"""
RESULT = "{ __typename ... on LaunchRunSuccess { run { id } } }"
LAUNCH = f"mutation($p: ExecutionParams!) {{ launchRun(executionParams: $p) {RESULT} }}"
AGAIN = (
    f"mutation($p: ReexecutionParams!) {{ launchRunReexecution(reexecutionParams: $p) {RESULT} }}"
)
RUNS = "{ runsOrError { ... on Runs { results { id status assets { key { path } } } } } }"
BELOW = ["tokens/bytes/a", "mixture/all", "megatron/train"]


class UI:
    def __init__(self, project, port):
        self.project, self.port = project, port

    def ask(self, query, **variables):
        body = json.dumps({"query": query, "variables": variables}).encode()
        address = f"http://127.0.0.1:{self.port}/graphql"
        try:
            with urlopen(Request(address, body, {"Content-Type": "application/json"})) as answer:
                return next(iter(json.load(answer)["data"].values()))
        except ConnectionError:
            return []
        except OSError as error:
            if isinstance(getattr(error, "reason", None), ConnectionError):
                return []
            raise

    def nodes(self):
        return {"/".join(node["assetKey"]["path"]): node for node in self.ask(NODES)}

    def checks(self, key):
        listed = self.nodes()[key]["assetChecksOrError"]["checks"]
        return {check["name"]: check["executionForLatestMaterialization"] for check in listed}

    def shown(self):
        """By key, what `up_to_date` says."""
        said = {}
        for key, node in self.nodes().items():
            [own] = [c for c in node["assetChecksOrError"]["checks"] if c["name"] == "up_to_date"]
            evaluation = (own["executionForLatestMaterialization"] or {}).get("evaluation")
            said[key] = evaluation and evaluation["description"].removesuffix(".")
        return said

    def agrees(self):
        """Waits until the UI says what `status` does. Gives the assets that are not fresh."""
        assets = self.project.json("status")["assets"]
        expected = {
            key: ": ".join(filter(None, [asset["state"], "; ".join(asset["reasons"])]))
            for key, asset in assets.items()
        }
        until(lambda: self.shown() == expected, f"the UI to show {expected}")
        return {key: said for key, said in expected.items() if said != "fresh"}

    def runs(self):
        return self.ask(RUNS)["results"]

    def finished(self, launched):
        run_id = launched["run"]["id"]
        ended = ("SUCCESS", "FAILURE", "CANCELED")
        [run] = until(
            lambda: [run for run in self.runs() if run["id"] == run_id and run["status"] in ended],
            "the run to end",
        )
        return run

    def launch(self, job, keys=None, first=0, last=1):
        selector = {
            "repositoryLocationName": "tokassets.definitions",
            "repositoryName": "__repository__",
            "jobName": job,
            "assetSelection": keys and [{"path": key.split("/")} for key in keys],
        }
        ends = {"start": first, "end": last} if keys else {}
        tags = [
            {"key": f"dagster/asset_partition_range_{end}", "value": str(partition)}
            for end, partition in ends.items()
        ]
        parameters = {"selector": selector, "executionMetadata": {"tags": tags}}
        return self.finished(self.ask(LAUNCH, p=parameters))

    def materialize(self, *keys, **partitions):
        return self.launch("__ASSET_JOB", keys, **partitions)


def write_recipe(project, weight=1, sources="ab"):
    buckets = {
        name: {"weight": weight if name == "a" else 1, "sources": [name]} for name in sources
    }
    project.write_recipe(
        partitions=2,
        sources={name: {"path": name} for name in sources},
        mixtures={"all": {"buckets": buckets}},
        exports={"train": {"from": "all", "format": "megatron"}},
    )


@contextmanager
def serving(project, log):
    with socket.create_server(("127.0.0.1", 0)) as free:
        ui = UI(project, free.getsockname()[1])
    with started("-m", "tokassets", "ui", "--port", ui.port, log=log, cwd=project.folder):
        until(ui.nodes, "the UI")
        yield ui
    assert "DEBUG" not in log.read_text()


@pytest.fixture
def ui(project, tmp_path):
    """Of a store that was built before the instance existed."""
    for seed, name in enumerate(["a/0", "a/1", "a/2", "b/0"]):
        project.write_rows(f"{name}.jsonl", texts(seed, 20))
    write_recipe(project)
    project.build()
    with serving(project, tmp_path / "log") as ui:
        assert ui.agrees() == {}
        assert ui.nodes()["megatron/train"]["partitionStats"]["numMaterialized"] == 2
        assert ui.runs() == []
        yield ui


def test_the_graph_says_what_is_stale_and_one_job_redoes_only_that(ui, project):
    project.write_rows("a/0.jsonl", ["changed"])
    assert ui.agrees() == dict.fromkeys(["raw/a", *BELOW], "stale: a/0.jsonl changed")
    assert ui.launch("tokassets_update")["status"] == "SUCCESS"
    [run] = ui.runs()
    redone = {"/".join(asset["key"]["path"]) for asset in run["assets"]}
    assert (redone, ui.agrees()) == ({"raw/a", *BELOW}, {})

    write_recipe(project, weight=3)
    assert ui.agrees() == dict.fromkeys(BELOW[1:], "stale: buckets changed in mixture/all")
    until(lambda: "75% a, 25% b" in ui.nodes()["mixture/all"]["description"], "a reload")
    # The other partition is green from the old weight, so this one must not stand for the export.
    assert ui.materialize(*BELOW[1:], first=1, last=1)["status"] == "SUCCESS"
    [last] = ui.nodes()["megatron/train"]["assetMaterializations"]
    shown = {entry["label"]: entry.get("text") for entry in last["metadataEntries"]}
    assert (shown["fingerprint"], ui.agrees()) == (project.path("megatron/train").name, {})

    [link] = re.findall(r"\((http://127.0.0.1.*?)\)", ui.nodes()["megatron/train"]["description"])
    with urlopen(link) as report:
        assert "Training content of megatron/train" in report.read().decode()
    with pytest.raises(HTTPError, match="404"):
        urlopen(re.sub(r"/\w{16}/", "/", link))

    recipe = project.recipe.read_text()
    project.recipe.write_text(recipe.replace("sources", "sorces", 1))
    until(lambda: "sorces" in ui.shown()["raw/a"], "the typo")
    ui.ask("mutation { reloadWorkspace { __typename } }")
    assert ui.nodes() == {}
    project.recipe.write_text(recipe)
    assert ui.agrees() == {}


def test_a_mended_row_and_single_partitions_come_through(ui, project):
    partition = partition_of("0.jsonl", 2)
    project.write_rows("a/0.jsonl", ["changed"])
    assert ui.materialize("raw/a", BELOW[0], first=partition, last=partition)["status"] == "SUCCESS"
    assert ui.materialize("mixture/all")["status"] == "SUCCESS"
    assert [*ui.agrees()] == ["megatron/train"]

    (project.folder / "a/0.jsonl").write_text('{"text": broken\n')
    ui.materialize("raw/a")
    failed = ui.materialize(*BELOW)
    assert (failed["status"], ui.nodes()[BELOW[0]]["partitionStats"]["numFailed"]) == ("FAILURE", 2)
    project.write_rows("a/0.jsonl", ["mended"])
    again = ui.finished(ui.ask(AGAIN, p={"parentRunId": failed["id"], "strategy": "FROM_FAILURE"}))
    assert (again["status"], ui.agrees()) == ("SUCCESS", {})
    shards = project.graph().stage(BELOW[0]).built().details.shards
    assert [shard.tokens for shard in shards if shard.path == "0.jsonl"] == [len("mended")]

    (project.folder / "a/0.jsonl").write_text('{"text": "kept"}\n{"text": broken\n')
    failed = ui.materialize("raw/a", *BELOW)
    project.add_settings("sources", "a", on_bad_row="skip")
    again = ui.finished(ui.ask(AGAIN, p={"parentRunId": failed["id"], "strategy": "FROM_FAILURE"}))
    assert (failed["status"], again["status"], ui.agrees()) == ("FAILURE", "SUCCESS", {})

    (project.folder / "quiz.jsonl").write_text('{"text": broken\n')
    project.add_settings("sources", "quiz", path="quiz.jsonl")
    project.add_settings("mixtures", "all", decontaminate=["quiz"])
    until(lambda: "overlaps/all" in ui.nodes(), "a reload")
    failed = ui.materialize("raw/quiz", "items/bytes/quiz", "overlaps/all", *BELOW[1:])
    project.write_rows(
        "quiz.jsonl", ["Which planet of the solar system has the most moons of all?"]
    )
    again = ui.finished(ui.ask(AGAIN, p={"parentRunId": failed["id"], "strategy": "FROM_FAILURE"}))
    assert (failed["status"], again["status"], ui.agrees()) == ("FAILURE", "SUCCESS", {})

"""What a tick decides."""

import dagster as dg
import pytest

from tokassets import build_definitions
from tokassets.assets.automation import scheduled_keys
from tokassets.assets.instance import launch
from tokassets.base.errors import RecipeError
from tokassets.store.leases import holding
from tokassets_tests.kit import SHORTEST, texts

NIGHTLY = {"cron": "0 2 * * *"}


@pytest.fixture
def instance(tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "dagster.yaml").write_text("telemetry: {enabled: false}\n")
    with dg.DagsterInstance.from_config(str(home)) as instance:
        yield instance


@pytest.fixture
def web(project):
    project.write_rows("data/a.jsonl", ["one"])
    project.write_recipe(**SHORTEST, partitions=3, schedule=NIGHTLY)
    return project


def tick(project, instance, definitions=None):
    """The reason to skip, or the one request."""
    definitions = definitions or build_definitions(project.recipe)
    schedule = definitions.resolve_schedule_def("refresh_schedule")
    assert schedule.default_status == dg.DefaultScheduleStatus.RUNNING
    repository = definitions.get_repository_def()
    with dg.build_schedule_context(instance, repository_def=repository) as context:
        result = schedule.evaluate_tick(context)
    (answer,) = result.run_requests or [result.skip_message]
    return answer


def keys(request):
    return {key.to_user_string() for key in request.asset_selection}


@pytest.mark.slow
def test_one_ranged_run_takes_what_is_missing_or_stale(web, instance):
    request = tick(web, instance)
    assert keys(request) == set(web.graph().stages)
    assert [request.tags[f"dagster/asset_partition_range_{e}"] for e in ("start", "end")] == [
        "0",
        "2",
    ]
    web.build()
    assert tick(web, instance).tags["tokassets/reason"].endswith("not recorded on this instance")
    with web.runner() as runner:
        launch(runner, [*runner.graph.stages], instance)
    assert tick(web, instance) == "Everything is fresh."
    reseeded = {"mixtures": {"all": {"sources": ["web"], "seed": 1}}}
    web.write_recipe(**SHORTEST | reseeded, partitions=3, schedule=NIGHTLY)
    assert keys(tick(web, instance)) == {"mixture/all", "megatron/train"}


@pytest.mark.slow
def test_a_curriculum_that_is_only_planned_is_rebuilt_with_no_refusal(project, instance):
    mixtures = {
        "one": {"sources": ["web"], "unit": "documents", "size": 5},
        "two": {"sources": ["web"], "after": "one", "accept": ["replanning"]},
    }
    project.write_recipe(sources=SHORTEST["sources"], mixtures=mixtures, schedule=NIGHTLY)
    for night in (1, 2, 3):
        project.write_rows(f"data/{night}.jsonl", texts(night, 10))
        assert "mixture/two" in (wanted := keys(tick(project, instance)))
        with project.runner() as runner:
            assert launch(runner, runner.graph.with_upstream(wanted), instance).failures is None
        rows = project.ids("mixture/one") + project.ids("mixture/two")
        assert len(rows) == len(set(map(tuple, rows))) == 10 * night
    assert tick(project, instance) == "Everything is fresh."


def test_it_publishes_only_what_select_names(web):
    pushed = {"from": "all", "format": "huggingface", "push_to": "me/tokens"}
    recipe = SHORTEST | {"exports": SHORTEST["exports"] | {"hub": pushed}}
    web.write_recipe(**recipe, schedule=NIGHTLY)
    assert set(web.graph().stages) - set(scheduled_keys(web.graph())) == {"huggingface/hub"}
    web.write_recipe(**recipe, schedule=NIGHTLY | {"select": ["huggingface/hub"]})
    assert set(web.graph().stages) - set(scheduled_keys(web.graph())) == {"megatron/train"}


@pytest.mark.slow
def test_it_waits_for_a_build_of_its_own_recipe_and_of_no_other(web, instance):
    with web.runner() as run:
        run.build("raw/web")
        assert tick(web, instance) == "Another build of this recipe is running."
    with holding(web.graph().store, "build", "refs/another"):
        assert isinstance(tick(web, instance), dg.RunRequest)


@pytest.mark.slow
def test_it_never_overlaps_itself_and_a_killed_run_does_not_stop_it(web, instance, monkeypatch):
    status, tags = dg.DagsterRunStatus.NOT_STARTED, tick(web, instance).tags
    theirs = instance.add_run(dg.DagsterRun("refresh", status=status))
    instance.report_dagster_event(dg.DagsterEvent("PIPELINE_START", "refresh"), theirs.run_id)
    run = instance.add_run(dg.DagsterRun("refresh", status=status, tags=tags))
    waiting, graph = f"Run {run.run_id[:8]} has not finished.", web.graph()
    assert tick(web, instance) == waiting
    instance.report_dagster_event(dg.DagsterEvent("PIPELINE_START", "refresh"), run.run_id)
    assert tick(web, instance) == waiting
    monkeypatch.setattr("tokassets.assets.automation._SECONDS_TO_TAKE_A_LEASE", -1)
    with holding(graph.store, "build", graph.refs.owner):
        assert tick(web, instance) == waiting
    assert isinstance(tick(web, instance), dg.RunRequest)
    assert instance.get_run_by_id(run.run_id).is_failure
    assert instance.get_run_by_id(theirs.run_id).status == dg.DagsterRunStatus.STARTED


@pytest.mark.slow
def test_a_tick_judges_the_recipe_as_it_is_now(web, instance):
    loaded = build_definitions(web.recipe)
    reseeded = {"mixtures": {"all": {"sources": ["web"], "seed": 1}}}
    web.write_recipe(**SHORTEST | reseeded, partitions=3, schedule=NIGHTLY)
    with web.runner() as runner:
        launch(runner, [*runner.graph.stages], instance)
    assert tick(web, instance, loaded) == "Everything is fresh."
    web.write_recipe(**SHORTEST, partitions=2, schedule=NIGHTLY)
    with pytest.raises(dg.DagsterError) as failure:
        tick(web, instance, loaded)
    assert "another number of partitions. Reload" in str(failure.value.__cause__)


@pytest.mark.parametrize(
    "cron", ["0 2 * * xyz", "61 * * * *", "0 2 30 2 *", "* * * * * *", "@often"]
)
def test_a_line_that_dagster_would_not_load_is_a_recipe_error(web, cron):
    web.write_recipe(**SHORTEST, schedule={"cron": cron})
    with pytest.raises(RecipeError, match="is not a cron line"):
        build_definitions(web.recipe)

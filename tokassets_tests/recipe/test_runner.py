"""One runner serves every stage."""

import time
from contextlib import closing

import pytest

from tokassets.base.errors import RecipeError
from tokassets.compute.pool import InlinePool, LocalPool
from tokassets.shards.tasks import ensure_shards
from tokassets.tokenizers import stage as freezing
from tokassets_tests.kit import SHORTEST, read_megatron, run_in_dagster, texts
from tokassets_tests.operations.rig import DEADLINE, until

NAMES = [f"s{number}" for number in range(3)]


@pytest.fixture
def small_sources(project):
    for seed, name in enumerate(NAMES):
        project.write_rows(f"{name}.jsonl", texts(seed, 5))
    sources = {name: {"path": f"{name}.jsonl"} for name in NAMES}
    project.write_recipe(**SHORTEST | {"sources": sources, "mixtures": {"all": {"sources": NAMES}}})
    return project


@pytest.mark.slow
def test_under_dagster_every_small_source_is_queued_before_the_first_is_awaited(
    small_sources, monkeypatch
):
    events, run = [], InlinePool._run

    def watched(pool, task, items):
        is_tokenizing = getattr(task, "func", None) is ensure_shards
        for result in run(pool, task, items):
            events.extend(["finished" if result else "queued"] * is_tokenizing)
            yield result

    monkeypatch.setattr(InlinePool, "_run", watched)
    assert run_in_dagster(small_sources, "megatron/train").succeeded
    assert events == ["queued"] * 3 + ["finished"] * 3
    assert len(read_megatron(small_sources.path("megatron/train"))) == 15


@pytest.mark.slow
def test_a_source_that_fails_ahead_of_its_turn_fails_alone(small_sources):
    (small_sources.folder / "s1.jsonl").write_text("{oops\n")
    run = run_in_dagster(small_sources, "megatron/train")
    assert {key for key in run.materialized if not key.startswith(("raw", "tokenizer"))} == {
        "tokens/bytes/s0",
        "tokens/bytes/s2",
    }


def meet(files):
    """Ends only if another task is running at the same time."""
    own, other = files
    own.touch()
    return until(other.exists, "the other task")


@pytest.mark.slow
def test_local_batches_share_the_workers_and_stop_apart(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    with closing(LocalPool(2)) as pool:
        first, second = pool.start(meet, [(a, b)]), pool.start(meet, [(b, a)])
        assert [*first, *second] == [(0, True), (0, True)]
        endless, short = pool.start(time.sleep, [2 * DEADLINE] * 3), pool.start(abs, [-1])
        endless.close()
        assert list(short) == [(0, 1)]


@pytest.mark.slow
def test_a_new_tokenizer_starts_to_load_before_its_turn_and_fails_in_it(project, monkeypatch):
    started = []

    class Refusing(InlinePool):
        def start(self, task, items):
            started.extend(items)
            return super().start(refuse, items)

    def refuse(request):
        raise RecipeError("no such vocabulary")

    monkeypatch.setattr(freezing, "LocalPool", lambda workers: Refusing())
    project.write_recipe(tokenizers={"new": {"path": "./bytes", "add_tokens": ["<new>"]}})
    with project.runner() as runner:
        runner.expect(["tokenizer/new"])
        assert len(started) == 1
        with pytest.raises(RecipeError, match="no such vocabulary"):
            runner.build("tokenizer/new")
    assert len(started) == 1

"""Sweeps that train their own models, and models from a `config`."""

import json

import pytest

from tokassets.base.errors import RecipeError
from tokassets.models import evaluation, model, proxy
from tokassets.sweeps import trials
from tokassets_tests.kit import built_keys, warnings_of
from tokassets_tests.sweeps.domains import TINY_CONFIG, sweep_recipe, table_of, write_domains

pytestmark = pytest.mark.slow

TRAIN = {
    "from": "proxy",
    "seq_len": 32,
    "args": {"learning_rate": 1e-2, "per_device_train_batch_size": 4},
}
# Each domain is as hard as the other, so even weights are best, though the supplies are 6 to 1.
TWO = {
    "buckets": {name: {"weight": 1, "sources": name, "max_passes": 4} for name in ("web", "code")},
    "size": 8000,
    "holdout": {"each_bucket": 400},
}


@pytest.fixture
def domains(project, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    write_domains(project, (600, 100, 1))
    return project


@pytest.fixture
def here(domains, monkeypatch):
    for module in (model, trials, evaluation):
        monkeypatch.setattr(module, "run_in_child", lambda task, *_: task())
    monkeypatch.setattr(trials, "gpu_count", lambda what: 0)
    return domains


def write_sweep(project, train=TRAIN, partitions=1, **sweep):
    sections = {"models": {"proxy": {"config": TINY_CONFIG}}, "partitions": partitions}
    final = {"final": {"extends": "general", "weights": "mix"}} if not sweep else {}
    sweep_recipe(project, TWO, final, sections, **{"size": 4000, "train": train} | sweep)


def test_a_tiny_sweep_finds_the_weights_that_are_known_to_be_best(domains):
    write_sweep(domains, TRAIN | {"processes": 2})
    assert warnings_of(domains.build()) == []
    figures = domains.json("report", "sweep/mix")
    assert figures["natural"]["code"] < 0.15
    assert 0.3 < figures["weights"]["code"] < 0.6
    assert figures["mean"]["gain"] > 3 * figures["mean"]["noise"] > 0
    assert [fit["name"] for fit in figures["metrics"]] == ["validation_web", "validation_code"]


def test_a_stopped_sweep_loses_one_run_and_partitions_share_the_rest(here, monkeypatch):
    names, real = [], proxy.validation_losses

    def counted(*arguments):
        names.append(arguments[4])
        if len(names) == 2:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(proxy, "validation_losses", counted)
    write_sweep(here, partitions=2, candidates=4, size=1000)
    here.build("candidates/mix")
    with pytest.raises(KeyboardInterrupt):
        here.build(partitions=[1])
    assert here.json("status")["assets"]["sweep/mix"]["state"] == "partial"
    assert not here.build(partitions=[1])["sweep/mix"].is_complete
    assert here.build(partitions=[0])["sweep/mix"].is_complete
    assert names == ["mix/1", "mix/3", "mix/3", "mix/0", "mix/0, seed 1", "mix/0, seed 2", "mix/2"]
    before = table_of(here.path("sweep/mix") / "metrics.csv")

    here.command("gc", "--yes", "--exports", "--older-than", 0)
    write_sweep(here, candidates=5, size=1000, kl=0.1)
    here.build()
    assert (names[7:], table_of(here.path("sweep/mix") / "metrics.csv")[:4]) == (["mix/4"], before)


def test_a_run_that_diverges_is_named(here):
    write_sweep(here, TRAIN | {"args": {"learning_rate": 1e30}}, candidates=2, size=1000)
    assert "mix/0, mix/1" in here.questions()["failed_runs"]


def test_a_config_gives_seeded_weights_and_one_table_has_every_validation(here):
    models = {name: {"config": TINY_CONFIG, "seed": seed} for name, seed in (("a", 0), ("b", 1))}
    evaluations = {
        "all": {"models": ["a", "b"], "text": "general/validation_*"},
        "listed": {"models": "a", "text": ["math", "general/validation_code"]},
        "one": {"models": "a", "text": "general/validation_code"},
    }
    sweep_recipe(here, TWO, sections={"models": models, "evaluations": evaluations})
    outcomes = here.build(*(f"evaluation/{name}" for name in evaluations))
    weights = [outcomes[f"model/{name}"].manifest.files["model.safetensors"] for name in "ab"]
    assert weights[0] != weights[1]
    (here.path("model/a") / "manifest.json").unlink()
    assert here.build("model/a")["model/a"].manifest.files["model.safetensors"] == weights[0]
    tokenizer = outcomes["tokenizer/bytes"].manifest.details
    assert (
        json.loads((here.path("model/a") / "config.json").read_text())["vocab_size"]
        == tokenizer.max_id + 1
    )

    tables = {name: outcomes[f"evaluation/{name}"].manifest.details.models for name in evaluations}
    column = "general/validation_code:bits_per_byte"
    assert (
        tables["all"]["a"][column]
        == tables["listed"]["a"][column]
        == tables["one"]["a"]["bits_per_byte"]
    )
    assert tables["all"]["a"][column] != tables["all"]["a"][column.replace("code", "web")]
    assert (here.path("evaluation/all") / "results.md").read_text().count("general/validation") == 2
    assert built_keys(here.build("evaluation/all")) == []


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (TINY_CONFIG | {"hidden_sise": 8}, "Did you mean `hidden_size`"),
        (TINY_CONFIG | {"model_type": "lama"}, "Did you mean `llama`"),
        (TINY_CONFIG | {"vocab_size": 10}, "below the tokenizer's"),
        (TINY_CONFIG | {"num_attention_heads": 3}, "`config`"),
        ({"model_type": "llama", "num_hidden_layers": 900}, "more than this machine can train"),
    ],
)
def test_a_config_that_is_not_what_was_meant_is_refused(here, config, message):
    here.write_recipe(models={"proxy": {"config": config}})
    with pytest.raises(RecipeError, match=message):
        here.build()

"""Every number that could take gigabytes has a limit, which the docs state."""

from pathlib import Path

import pytest

from tokassets.base.errors import DataError, RecipeError
from tokassets.mixtures import targets
from tokassets_tests.kit import SHORTEST
from tokassets_tests.mixtures.pools import buckets, documents, mix

PAGE = (Path(__file__).parents[2] / "docs/limits.md").read_text("utf-8")
BLOCKS = {"from": "all", "seq_len": 2**24, "method": "whole"}
MODELS = {"base": {"path": "base"}}


def mixture(**settings):
    return {"mixtures": {"all": {"sources": ["web"]} | settings}}


def packing(**settings):
    return {"packings": {"blocks": BLOCKS | settings}}


def trained(count):
    tuned = {"from": "base", "train": {"data": "blocks", "processes": count}}
    return packing() | {"models": MODELS | {"tuned": tuned}}


def evaluated(count):
    held = {"models": ["base"], "text": "web", "processes": count}
    return {"models": MODELS, "evaluations": {"held": held}}


LIMITS = {
    "partitions": (64, lambda n: {"partitions": n}),
    "workers": (512, lambda n: {"compute": {"workers": n}}),
    "size": (200 * 10**12, lambda n: mixture(size=n)),
    "holdout": (200 * 10**12, lambda n: mixture(holdout=n)),
    "align": (200 * 10**12, lambda n: mixture(align=n)),
    "buckets": (10_000, lambda n: {"mixtures": {"all": {"buckets": buckets(n, web=1)}}}),
    "seq_len": (2**24, lambda n: packing(seq_len=n)),
    "pad_multiple": (2**20, lambda n: packing(pad_multiple=n)),
    "epochs": (1000, lambda n: packing(epochs=n)),
    "train.processes": (64, trained),
    "held.processes": (64, evaluated),
}


@pytest.mark.parametrize("setting", LIMITS)
def test_a_recipe_may_reach_a_limit_and_not_pass_it(project, setting):
    limit, sections = LIMITS[setting]
    project.write_recipe(**SHORTEST | sections(limit))
    assert project.graph().stages
    project.write_recipe(**SHORTEST | sections(limit + 1))
    with pytest.raises(RecipeError, match=rf"line \d+: [\w.]*{setting}: .*at most {limit:,}"):
        project.graph()
    assert f"| {limit:,}" in PAGE or f"| {limit // 10**12}T" in PAGE


def test_flags_have_limits_too(project):
    from typer.testing import CliRunner

    from tokassets.commands.app import app

    project.write_recipe(**SHORTEST)
    assert project.graph().open_pool(512).workers == 512
    with pytest.raises(RecipeError, match="--workers is at most 512"):
        project.graph().open_pool(1000)
    refused = CliRunner().invoke(app, ["trace", "megatron/train", "--global-batch", "262145"])
    assert refused.exit_code == 2 and "262144" in refused.output


def test_only_the_passes_that_are_made_are_limited(tmp_path, monkeypatch):
    pools = {"a": documents(0, [10]), "b": documents(1, [10] * 3)}
    endless = buckets(10**12, a=1)
    assert len(mix(tmp_path, pools, buckets=endless, size=50).ids()) == 5
    assert len(mix(tmp_path, pools, buckets=endless | buckets(b=1)).ids()) == 6
    with pytest.raises(DataError, match="has 10, and a bucket makes at most 10,000 passes"):
        mix(tmp_path, pools, buckets=endless, size=10**13)
    with pytest.raises(DataError, match=r"at most 10,000 passes\. Lower `max_passes`"):
        mix(tmp_path, pools, buckets=buckets(10**12, a=10**6) | buckets(b=1))
    monkeypatch.setattr(targets, "MAX_SIZE", 100)
    with pytest.raises(DataError, match="give 110 tokens, and a mixture has at most 100"):
        mix(tmp_path, pools, buckets=buckets(11, a=1))

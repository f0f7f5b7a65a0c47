"""`extends` and `weights`: an ablation by hand."""

import json

import pytest

import tokassets
from tokassets.base.errors import DataError, RecipeError
from tokassets_tests.kit import pieces_tokenized
from tokassets_tests.sweeps.domains import write_domains

GENERAL = {
    "buckets": {
        "web": {"weight": 3, "sources": "web", "by": "kind"},
        "code": {"weight": 1, "sources": "code", "max_passes": 2},
    },
    "size": 4000,
    "holdout": 400,
    "drop": {"n": {"file": "gone.txt"}},
}


def write(project, **changes):
    write_domains(project)
    (project.folder / "gone.txt").write_text("1\n2\n")
    sources = {name: {"path": f"{name}.jsonl"} for name in ("web", "code")}
    other = {"extends": "general"} | changes
    project.write_recipe(sources=sources, mixtures={"other": other, "general": GENERAL})


def targets_of(outcomes):
    buckets = outcomes["mixture/other"].manifest.details.splits["train"].buckets
    return {name: result.target for name, result in buckets.items() if result.target}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"weights": {"web": 0}}, {"code": 4000}),
        ({"weights": {"web/x": 2, "web/y": 0, "code": 2}}, {"web/x": 2000, "code": 2000}),
        ({"buckets": {"web": {"by": None, "weight": 1}}}, {"web": 2000, "code": 2000}),
        ({"buckets": {"web": None}, "size": 1000}, {"code": 1000}),
    ],
)
def test_it_has_other_weights_and_the_same_validation(project, changes, expected):
    write(project, **changes)
    project.build("mixture/general")
    outcomes = project.build()
    assert (targets_of(outcomes), pieces_tokenized(outcomes)) == (expected, 0)
    held = project.ids("mixture/general", "validation")
    assert project.ids("mixture/other", "validation") == held
    assert not any(ids in held for ids in project.ids("mixture/other"))


@pytest.mark.parametrize(
    ("drop", "rows"), [({"n": [3]}, 6), ({"kind": ["z"]}, 4), ({"n": None}, 0), (None, 0)]
)
def test_a_ban_holds_until_it_is_removed_with_null(project, drop, rows):
    write(project, drop=drop, holdout=0, accept=["near_misses"])
    dropped = project.build()["mixture/other"].manifest.ledger.dropped
    assert sum(amount.rows for why, amount in dropped.items() if why.startswith("drop")) == rows


@pytest.mark.slow
def test_weights_come_from_a_file_and_follow_it(project):
    write(project, weights={"file": "weights.csv"})
    (project.folder / "weights.csv").write_text("Bucket;Weight\nweb/x;25%\nweb/y;25%\ncode;50%\n")
    assert targets_of(project.build()) == {"web/x": 1000, "web/y": 1000, "code": 2000}
    (project.folder / "weights.csv").write_text("bucket,weight\nweb,0\ncode,1\n")
    with pytest.raises(DataError, match=r"weights\.csv changed"):
        tokassets.path(project.recipe, "mixture/other")
    assert [*project.json("plan")["mixtures"]] == ["other", "general"]
    assert targets_of(project.build()) == {"code": 4000}
    assert tokassets.path(project.recipe, "mixture/other")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": {"code": 0.5}}, "'web' would keep a weight on another scale"),
        ({"weights": {"web": 1, "cod": 1}}, "no bucket 'cod'"),
        ({"weights": {"web": 0, "code": 0}}, "every weight is 0"),
        ({"weights": "mix"}, "no sweep 'mix'"),
        ({"extends": "genera"}, "did you mean 'general'"),
        ({"extends": "other"}, "needs itself"),
    ],
)
def test_what_has_two_readings_or_none_is_refused(project, changes, message):
    write(project, **changes)
    with pytest.raises(RecipeError, match=message):
        project.graph()


def test_leaving_a_bucket_out_keeps_the_weights_of_the_mixture_that_it_extends(project):
    write(project, weights={"web/x": 3, "web/y": 1, "code": 4})
    recipe = json.loads(project.recipe.read_text())
    recipe["mixtures"]["weighed"] = recipe["mixtures"]["other"]
    recipe["mixtures"]["other"] = {"extends": "weighed", "weights": {"code": 0}}
    project.write_recipe(**recipe)
    assert targets_of(project.build("mixture/other")) == {"web/x": 3000, "web/y": 1000}
    project.add_settings("mixtures", "weighed", weights={"file": "weights.csv"})
    with pytest.raises(RecipeError, match="would undo the weights that 'weighed' takes"):
        project.graph()

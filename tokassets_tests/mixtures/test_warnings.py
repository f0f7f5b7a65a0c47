"""A mixture warns of what its user can act on, and of nothing else."""

import pytest

from tokassets.mixtures import mix


def warnings_of(project, **mixture):
    sources = {file.stem: {"path": file.name} for file in project.folder.glob("*.jsonl")}
    other = {"sources": ["web"], "holdout": 1, "unit": "documents"}
    mixtures = {"other": other, "m": {"sources": ["web"]} | mixture}
    project.write_recipe(sources=sources, mixtures=mixtures)
    return project.build("mixture/m")["mixture/m"].warnings


@pytest.mark.parametrize(
    ("exclude", "idle"),
    [
        (["near"], "near"),
        (["near", "same", "other/validation", "far"], "near, far"),
        (["same", "twin", "other/validation"], None),
    ],
)
def test_an_entry_of_exclude_that_matches_nothing_is_named(project, monkeypatch, exclude, idle):
    monkeypatch.setattr(mix, "LARGEST_CHUNK", 3)
    project.write_rows("web.jsonl", ["one", "two", "three", "four"])
    for name, text in {"same": "two", "twin": "two", "near": "two ", "far": "five"}.items():
        project.write_rows(f"{name}.jsonl", [text])
    for _ in ("built", "reused"):
        found = [warning.partition(". ")[0] for warning in warnings_of(project, exclude=exclude)]
        assert found == [f"`exclude` left out nothing for {idle}"] * bool(idle)


def test_only_a_miss_that_skews_the_weights_is_a_warning(project):
    project.write_rows("web.jsonl", [f"{n:09}" for n in range(30)])
    assert warnings_of(project, size=201) == []
    [warning] = warnings_of(project, size=29)
    assert "9 short of its 29 tokens" in warning and "Raise `size`" in warning

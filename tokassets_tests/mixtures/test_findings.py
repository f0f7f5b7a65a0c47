"""A mixture asks about what its user must settle, and only notes the rest."""

import pytest

from tokassets.base.findings import QuestionError
from tokassets.compute import shuffle


def notes(project, **mixture):
    sources = {file.stem: {"path": file.name} for file in project.folder.glob("*.jsonl")}
    other = {"sources": ["web"], "holdout": 1, "unit": "documents"}
    mixtures = {"other": other, "m": {"sources": ["web"]} | mixture}
    project.write_recipe(sources=sources, mixtures=mixtures)
    return project.build("mixture/m")["mixture/m"].findings.notes


@pytest.mark.parametrize(
    ("exclude", "idle"),
    [
        (["near"], ["near"]),
        (["near", "same", "other/validation", "far"], ["near", "far"]),
        (["same", "twin", "other/validation"], []),
    ],
)
def test_an_entry_of_exclude_that_matches_nothing_is_named(project, monkeypatch, exclude, idle):
    monkeypatch.setattr(shuffle, "TASK_RECORDS", (3, 3))
    project.write_rows("web.jsonl", ["one", "two", "three", "four"])
    for name, text in {"same": "two", "twin": "two", "near": "two ", "far": "five"}.items():
        project.write_rows(f"{name}.jsonl", [text])
    for _ in ("built", "reused"):
        expected = [f"0 documents have a whole text of {entry}." for entry in idle]
        assert notes(project, exclude=exclude) == expected


def test_only_a_miss_that_skews_the_weights_is_asked_about(project):
    project.write_rows("web.jsonl", [f"{n:09}" for n in range(30)])
    assert notes(project, size=201) == []
    with pytest.raises(QuestionError, match=r"'all' by 9 of 29\. Raise `size`"):
        notes(project, size=29)
    project.answer("accept: [missed_target]")
    assert len(project.ids("mixture/m")) == 2

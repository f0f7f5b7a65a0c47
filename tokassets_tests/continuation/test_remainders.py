"""What is left of a document that a stage began: it ends with the marker, and obeys the bounds."""

import pytest

from tokassets_tests.kit import EOS, texts

PAGES = texts(1, 30, 100, 160)


def write(project, markers=None, **later):
    project.write_rows("web.jsonl", PAGES)
    two = {"sources": "web", "after": {"build": "packed/p", "rows": 40}} | later
    project.write_recipe(
        sources={"web": {"path": "web.jsonl"}},
        mixtures={"one": {"sources": "web"} | (markers or {}), "two": two},
        packings={"p": {"from": "one", "seq_len": 32}},
        exports={"two": {"from": "two", "format": "megatron"}},
    )


@pytest.mark.slow
def test_every_remainder_ends_with_the_marker(project):
    write(project)
    ledger = project.build()["mixture/two"].manifest.ledger
    rows = project.ids("mixture/two")
    assert ledger.added["remainders"].rows > 20
    assert all(ids.index(EOS) == len(ids) - 1 for ids in rows)
    read = [token for ids in project.ids("packed/p")[:40] + rows for token in ids if token != EOS]
    assert sorted(read) == sorted("".join(PAGES).encode())
    assert project.json("verify", "megatron/two")["ok"]


@pytest.mark.parametrize("on", ["mixture", "bucket"])
def test_the_least_length_applies_to_a_remainder(project, on):
    bucket = {"weight": 1, "sources": "web", "min_tokens": 60}
    later = {"min_tokens": 60} if on == "mixture" else {"sources": None, "buckets": {"b": bucket}}
    write(project, **later)
    dropped = project.build()["mixture/two"].manifest.ledger.dropped
    lengths = sorted(map(len, project.ids("mixture/two")))
    assert 60 <= lengths[0] < 100 and dropped["short_remainder"].rows > 0


def test_remainders_that_no_marker_would_part_are_asked_about(project):
    write(project, {"begin_document": "bos", "end_document": None})
    assert "`partly_read: skip`" in project.questions()["unparted_remainders"]

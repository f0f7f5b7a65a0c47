"""A build with nothing to do asks little of a remote store, however much that holds."""

import pytest

import tokassets
from tokassets.base.errors import DamagedError
from tokassets.store import presence
from tokassets_tests.kit import pieces_tokenized

pytestmark = pytest.mark.slow


def on_s3(project, s3, count):
    for number in range(count):
        project.write_rows(f"data/s{number}/a.jsonl", [f"Text {number}"])
    s3.upload(project.folder, "data/*/*", to="corpus")
    s3.upload(project.folder, "store/tokenizers/**/*.*", "store/seen/**/*.json", to="bucket")
    sources = {f"s{number}": {"path": f"s3://corpus/data/s{number}"} for number in range(count)}
    project.write_recipe(
        store="s3://bucket/store",
        compute={"workers": 1},
        sources=sources,
        mixtures={"all": {"sources": [*sources]}},
        exports={"train": {"from": "all", "format": "megatron"}},
    )


def test_each_source_takes_three_requests_and_the_shards_are_listed_once(project, s3):
    on_s3(project, s3, count := 12)
    tokassets.build(project.recipe)
    queries = []
    s3.on_request = lambda environ: queries.append(environ["QUERY_STRING"].replace("%2F", "/"))
    tokassets.build(project.recipe)
    assert sum("prefix=store/shards/&" in f"{query}&" for query in queries) == 1
    assert len(queries) <= 3 * count + 50


def test_a_large_store_is_not_listed_and_a_shard_that_is_missed_is_made_again(
    project, s3, monkeypatch
):
    monkeypatch.setattr(presence, "_MOST_IN_A_PREFIX", -1)
    on_s3(project, s3, 2)
    [shard] = project.build()["tokens/bytes/s0"].manifest.made_files()
    expected = project.ids("mixture/all")
    project.graph().store.remove(shard)
    with pytest.raises(DamagedError, match="is missing"):
        project.ids("mixture/all")
    queries = []
    s3.on_request = lambda environ: queries.append(environ["QUERY_STRING"].replace("%2F", "/"))
    assert pieces_tokenized(project.build()) == 1
    assert not any("prefix=store/shards/&" in f"{query}&" for query in queries)
    assert project.ids("mixture/all") == expected

"""`plan` is exact where shards exist, else a range, and never promises what a build refuses."""

import gzip
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokassets.base.errors import DataError
from tokassets.commands.plan import estimate
from tokassets.compute.pool import InlinePool
from tokassets_tests.kit import chat, texts
from tokassets_tests.mixtures.pools import buckets

TEXTS = texts(1, 1500, 100, 500)


def size_of(rows):
    return sum(len(text) + 1 for text in rows)


def plan_of(project):
    return estimate.estimate_build(project.graph(), InlinePool())


def planned(project):
    return plan_of(project)["mixtures"]["m"]["buckets"]["all"]


def builds(project):
    try:
        project.build()
    except DataError:
        return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize("kept", [range(750), range(750, 1500), range(0, 1500, 2), range(700, 710)])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_the_range_of_a_filtered_source_holds_its_supply(project, name, kept):
    rows = [{"text": text, "lang": "en" if n in kept else "de"} for n, text in enumerate(TEXTS)]
    file = project.write_rows(name, rows)
    if name.endswith(".gz"):
        file.write_bytes(gzip.compress(file.read_bytes(), 1))
    elif name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=100)
    supply = size_of(TEXTS[n] for n in kept)
    sources = {"web": {"path": name, "keep": {"lang": "en"}}}
    project.write_recipe(sources=sources, mixtures={"m": {"sources": ["web"], "size": supply + 1}})
    bucket = planned(project)
    low, high = bucket["supply_range"]
    assert low <= supply <= high < 1.5 * size_of(TEXTS) and low < high
    assert (bucket["enough"], bucket["may_be_enough"]) == (False, True)

    project.build("tokens/bytes/web")
    plan = plan_of(project)
    bucket, source = plan["mixtures"]["m"]["buckets"]["all"], plan["sources"]["tokens/bytes/web"]
    assert [bucket["supply"], *bucket["supply_range"]] == [supply] * 3
    assert (source["documents"], source["tokens"]) == (len(kept), supply - len(kept))
    assert (bucket["enough"], bucket["may_be_enough"]) == (False, False)


@pytest.mark.slow
def test_an_exclusion_is_seen_in_a_sample_and_counted_in_shards(project):
    project.write_rows("web.jsonl", TEXTS[:600])
    project.write_rows("test.jsonl", TEXTS[100:600])
    sources = {name: {"path": f"{name}.jsonl", "license": "MIT"} for name in ("web", "test")}
    supply = size_of(TEXTS[:100])

    def write(size):
        mixture = {"sources": ["web"], "exclude": ["test"], "size": size}
        project.write_recipe(sources=sources, mixtures={"m": mixture})

    write(supply + 1)
    plan = plan_of(project)
    low, high = plan["mixtures"]["m"]["buckets"]["all"]["supply_range"]
    assert 0 < low < supply < high < size_of(TEXTS[:400])
    [warning] = plan["warnings"]
    assert "plan again after `tokassets build tokens/bytes/web tokens/bytes/test`" in warning
    assert " maybe\n" in project.command("plan")
    assert not builds(project)
    assert (planned(project)["supply"], planned(project)["may_be_enough"]) == (supply, False)
    write(supply)
    assert planned(project)["enough"] and builds(project)


def test_shards_of_files_that_have_changed_are_not_believed(project):
    project.write_rows("web.jsonl", ["one", "two"])
    project.write_recipe(sources={"web": {"path": "web.jsonl"}}, mixtures={"m": {"sources": "web"}})
    project.build()
    project.write_rows("web.jsonl", ["one"])
    assert planned(project)["supply_range"] == [4, 4]


@pytest.mark.slow
def test_copies_among_unread_rows_leave_the_supply_in_doubt(project):
    for name in "ab":
        project.write_rows(f"{name}.jsonl", TEXTS[:600] if name == "a" else TEXTS[:600][::-1])
    project.write_recipe(
        sources={name: {"path": f"{name}.jsonl"} for name in "ab"},
        mixtures={"m": {"buckets": buckets(a=1, b=1), "dedup": True, "size": 2000}},
    )
    mixture = plan_of(project)["mixtures"]["m"]
    b = mixture["buckets"]["b"]
    assert (b["enough"], b["may_be_enough"], b["supply_range"][0]) == (False, True, 0)
    assert mixture["known_once_tokenized"] == ["duplicate"]
    assert not builds(project)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_enough_means_that_it_builds(project, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(estimate, "_SAMPLE_BYTES", (rng.choice([2000, 10**6]), 10**6))
    pool = texts(seed, 60, 5, 60)
    for name in ("a", "test"):
        project.write_rows(f"{name}.jsonl", rng.choices(pool, k=100 if name == "a" else 15))
    is_chat, rows = rng.random() < 0.3, rng.choices(pool, k=100)
    project.write_rows("b.jsonl", [chat("?", text) for text in rows] if is_chat else rows)
    sources = {name: {"path": f"{name}.jsonl"} for name in ("a", "b", "test")}
    sources["b"] |= {"chat": "messages"} if is_chat else {}
    unit = rng.choice(["tokens", "trained_tokens", "documents"])
    scale = 1 if unit == "documents" else 30
    options = {
        "exclude": ["test"],
        "dedup": True,
        "max_tokens": 55,
        "holdout": rng.choice([2, 10 * scale, 80 * scale]),
        "size": rng.choice([2, 20 * scale, 100 * scale, 190 * scale]),
        "begin_document": "bos",
    }
    mixture = {name: value for name, value in options.items() if rng.random() < 0.5}
    mixture |= {"buckets": buckets(a=1, b=1), "unit": unit}
    project.write_recipe(sources=sources, mixtures={"m": mixture})

    def plan():
        return [*plan_of(project)["mixtures"]["m"]["buckets"].values()]

    sampled = plan()
    project.build(*(key for key in project.graph().stages if key.startswith("tokens/")))
    measured, is_built = plan(), builds(project)
    assert all(bucket["enough"] for bucket in measured) == is_built, mixture
    assert is_built or not all(bucket["enough"] for bucket in sampled), mixture
    assert all(bucket["supply_range"] == [bucket["supply"]] * 2 for bucket in measured)
    assert [bucket["supply"] for bucket in plan()] == [bucket["supply"] for bucket in measured]

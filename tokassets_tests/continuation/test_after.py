"""`after`: every token's uses are counted along a chain, whatever changes between its stages."""

import json
import random
from collections import Counter
from itertools import pairwise

import pytest

from tokassets.base.errors import DataError, RecipeError
from tokassets.commands.trace import stream_of
from tokassets.compute import shuffle
from tokassets.reading.stream import trace_spans
from tokassets_tests.kit import BOS, EOS, built_keys, chat, texts

pytestmark = pytest.mark.slow

SOURCES = {name: {"path": f"{name}.jsonl"} for name in "abc"}
DATA = {name: texts(seed, 40, 8, 90) for seed, name in enumerate("abc")}
DATA["c"][:5] = DATA["a"][:5]


@pytest.fixture
def data(project):
    for name, rows in DATA.items():
        project.write_rows(f"{name}.jsonl", rows)
    return project


def tokens_read(project, key, rows=None, split="train", begin=()):
    """Each as its source, row and place, after a check that the raw row has that very token."""
    graph, found, epoch = project.graph(), Counter(), 0
    while rows is None or rows > 0:
        stream = stream_of(graph, key, split, epoch)
        part = stream.rows(0, min(len(stream), rows or len(stream)))
        ids = stream.columns(part, stream.table.bodies, [])["input_ids"].values.tolist()
        for span in (span for span in trace_spans(stream.table, part.spans) if span.source):
            places = range(span.document_start, span.document_start + span.length)
            document = [*begin, *DATA[span.source][span.row].encode(), EOS]
            given, wanted = ids[span.start :][: span.length], [document[n] for n in places]
            if given[-1] == EOS != wanted[-1]:  # the marker that ends a remainder
                places, wanted[-1] = places[:-1], EOS
            assert given == wanted
            found.update((span.source, span.row, n) for n in places)
        rows, epoch = (rows or 0) - len(stream), epoch + 1
    return found


def is_exactly(read, pool):
    """A remainder that reaches its text's end gets the end marker, even if that was read before."""
    ends = {(name, row): n for name, row, n in sorted(pool)}
    return not pool - read and all(n == ends[name, row] for name, row, n in read - pool)


def pool_of(sources, markers=1):
    rows = ((name, row, text) for name in sources for row, text in enumerate(DATA[name]))
    return Counter((name, row, n) for name, row, text in rows for n in range(len(text) + markers))


@pytest.mark.parametrize(
    "packing",
    [
        {"method": "concat"},
        {"method": "concat", "begin_block": "bos", "separator": "<pad>", "shuffle": False},
        {"method": "stratified"},
        {"method": "whole", "pad_multiple": 4},
        {"method": "whole", "overlong": "truncate"},
        {"method": "single"},
    ],
    ids=lambda packing: "-".join(map(str, packing.values())),
)
def test_three_changes_of_blocks_read_the_pool_exactly_once(data, packing):
    stages = ["one", "two", "three", "four"]
    mixtures = {name: {"sources": ["a", "b", "c"], "begin_document": "bos"} for name in stages}
    for earlier, name in pairwise(stages):
        mixtures[name] |= {"after": {"build": f"packed/p_{earlier}", "rows": 17}, "seed": len(name)}
    sizes = dict(zip(stages[:3], (48, 32, 20), strict=True))
    packings = {f"p_{name}": packing | {"from": name, "seq_len": n} for name, n in sizes.items()}
    exports = {name: {"from": name, "format": "jsonl"} for name in ("p_three", "four")}
    data.write_recipe(sources=SOURCES, mixtures=mixtures, packings=packings, exports=exports)
    data.build()
    read = sum(
        (tokens_read(data, f"packed/{name}", 17, begin=[BOS]) for name in packings), Counter()
    )
    assert is_exactly(read + tokens_read(data, "mixture/four", begin=[BOS]), pool_of("abc", 2))
    assert [data.json("verify", f"jsonl/{name}")["problems"] for name in exports] == [[], []]


@pytest.mark.parametrize("seed", range(6))
def test_a_random_chain_keeps_its_passes_its_targets_and_its_validation(data, monkeypatch, seed):
    monkeypatch.setattr(shuffle, "TASK_RECORDS", (60, 60))
    rng, uses, most = random.Random(seed), Counter(), 3
    recipe = {"sources": SOURCES, "mixtures": {}, "packings": {}}
    after, held = {}, set()
    for name in ("one", "two", "three"):
        names = rng.sample("abc", rng.randint(2, 3))
        own = {n: {"weight": rng.randint(1, 3), "sources": n, "max_passes": most} for n in names}
        size = rng.randint(1500, 3200)
        mixture = {
            "buckets": own,
            "size": size,
            "holdout": {"each_bucket": 150},
            "when_short": "share",
        }
        recipe["mixtures"][name] = mixture | after | {"seed": seed}
        method = rng.choice(["concat", "whole", "stratified"])
        recipe["packings"][f"p_{name}"] = {"from": name, "seq_len": 40, "method": method}
        data.write_recipe(**recipe)
        outcomes = data.build()
        assert {key.rpartition("_")[2].rpartition("/")[2] for key in built_keys(outcomes)} <= {
            name,
            *"abc",
        }
        manifest, taken = outcomes[f"mixture/{name}"].manifest, tokens_read(data, f"mixture/{name}")
        details, results = manifest.details, manifest.details.splits["train"].buckets
        whole = sum(map(len, data.ids(f"mixture/{name}")))
        assert whole == size - sum(result.miss for result in results.values())
        for label, result in results.items():  # just short of a whole pass, no documents may fit
            spare = -(details.spent.get(label, 0) + result.target) % details.supply[label]
            assert not result.miss or 0 < spare < 30
        for split in manifest.details.splits.keys() - {"train"}:
            held |= {
                DATA[s][row] for s, row, _ in tokens_read(data, f"mixture/{name}", split=split)
            }
        assert not held & {DATA[source][row] for source, row, _ in uses + taken}
        total = uses + taken
        assert max(total.values()) <= most
        for source in names:  # nothing is read again while a token is two readings behind
            free = [
                total[t]
                for t in pool_of(source)
                if DATA[source][t[1]] not in {*held, *DATA["c"][:5]}
            ]
            again = [
                total[t]
                for t in taken
                if t[0] == source and DATA[source][t[1]] not in DATA["c"][:5]
            ]
            assert max(again, default=0) <= min(free) + 2
        rows = rng.randint(5, len(data.ids(f"packed/p_{name}")) + 10 * (name == "one"))
        uses += tokens_read(data, f"packed/p_{name}", rows)
        after = {"after": {"build": f"packed/p_{name}", "rows": rows}}


def test_past_the_first_epoch_the_least_read_tokens_come_first(data):
    first = {"sources": ["a"]}
    second = {"buckets": {"a": {"weight": 1, "sources": "a", "max_passes": 2}}}
    packings = {"p": {"from": "one", "seq_len": 30, "method": "whole"}}
    for key, rows in (("packed/p", 100), ("mixture/one", 55)):
        mixtures = {"one": first, "two": second | {"after": {"build": key, "rows": rows}}}
        data.write_recipe(sources=SOURCES, mixtures=mixtures, packings=packings)
        data.build()
        read = tokens_read(data, key, rows)
        assert set(read.values()) == {1, 2}
        assert is_exactly(read + tokens_read(data, "mixture/two"), pool_of("a") + pool_of("a"))


def test_uses_follow_a_text_to_another_file_and_passes_count_along_the_chain(data):
    data.write_recipe(sources=SOURCES, mixtures={"one": {"sources": ["b"], "size": 900}})
    data.build()
    data.command("pin", "mixture/one", "run1")
    read = data.ids("mixture/one")
    data.write_rows("moved.jsonl", ["new", *DATA["b"][::-1]])
    (data.folder / "b.jsonl").unlink()
    again = {"buckets": {"x": {"passes": 1, "sources": "x"}}, "after": "one@run1"}
    data.write_recipe(sources={"x": {"path": "moved.jsonl"}}, mixtures={"one": again})
    data.build()
    expected = [[*text.encode(), EOS] for text in ["new", *DATA["b"]]]
    assert sorted(read + data.ids("mixture/one")) == sorted(expected)
    assert data.ids("mixture/one@run1") == read


def test_a_partly_read_chat_is_never_cut_and_skip_leaves_text_out_likewise(project):
    project.write_rows("chats.jsonl", [chat(f"q{n}", "a" * 60) for n in range(10)])
    project.write_rows("text.jsonl", [f"{n}" + "t" * 60 for n in range(10)])
    sources = {"chats": {"path": "chats.jsonl", "chat": "messages"}, "text": {"path": "text.jsonl"}}
    for source, partly_read in (("chats", "continue"), ("text", "skip")):
        after = {"build": "packed/p", "rows": 4, "partly_read": partly_read}
        mixtures = {"one": {"sources": source}, "two": {"sources": source, "after": after}}
        mixtures["two"]["accept"] = ["replanning"]
        packing = {"from": "one", "seq_len": 40, "method": "whole", "overlong": "truncate"}
        project.write_recipe(sources=sources, mixtures=mixtures, packings={"p": packing})
        dropped = project.build()["mixture/two"].manifest.ledger.dropped
        whole, begun = project.ids("mixture/one"), project.ids("packed/p")[:4]
        assert sorted(project.ids("mixture/two")) == sorted(
            ids for ids in whole if ids[:40] not in begun
        )
        assert (dropped["partly_read"].rows, dropped["already_read"].tokens) == (4, 160)


def test_the_documents_of_a_trace_are_dropped_wherever_their_rows_move(data):
    one = {"sources": ["b"]}
    data.write_recipe(
        sources=SOURCES, mixtures={"one": one}, packings={"p": {"from": "one", "seq_len": 99}}
    )
    data.build()
    outputs = [data.command("trace", "packed/p", row, "--json") for row in (3, 4)]
    bad = {DATA["b"][span["row"]] for output in outputs for span in json.loads(output)}
    by_hand = [{"source": name, "file": "b.jsonl", "row": 0} for name in "bB"]
    (data.folder / "bad.json").write_text("".join(outputs) + json.dumps(by_hand), "utf-16")
    data.write_rows("b.jsonl", ["first", *DATA["b"]])
    data.write_recipe(
        sources=SOURCES, mixtures={"one": one | {"drop": {"documents": {"file": "bad.json"}}}}
    )
    assert "drop nothing: B/b.jsonl" in data.questions()["stray_documents"]
    assert "fields/one" not in data.answer("accept: [stray_documents]")
    assert {bytes(ids[:-1]).decode() for ids in data.ids("mixture/one")} == set(DATA["b"]) - bad
    (data.folder / "bad.json").write_text("Start  Length  Source")
    with pytest.raises(DataError, match=r"bad.json, line 1: it is not JSON; give the output of"):
        data.build()


@pytest.mark.parametrize(
    ("after", "error", "message"),
    [
        ("two", RecipeError, r"needs itself \(two -> two\); continue from a pinned build"),
        ("three", RecipeError, r"mixtures.three.after: needs itself \(three -> two -> three\)"),
        ("on", RecipeError, "there is no mixture 'on'; did you mean 'one'"),
        ("one@run9", RecipeError, "mixture/one has no pin 'run9'. It has none"),
        ("one@" + "0" * 32, DataError, "no complete build of mixture/one with fingerprint"),
        ({"build": "jsonl/j", "rows": 41}, RecipeError, "jsonl/j has 40 rows, and `rows` is 41"),
        ({"build": "megatron/m", "rows": 1}, RecipeError, "Megatron shuffles its rows"),
        ({"build": "megatron/m", "step": 1}, RecipeError, "give both `step` and `global_batch`"),
        ({"build": "megatron/m", "samples": 1}, RecipeError, "`samples` needs `cache`"),
        ({"build": "one", "samples": 1, "cache": "c"}, RecipeError, "`cache` is Megatron's"),
        ({"build": "megatron/m", "samples": 1, "cache": "c"}, DataError, "holds no Megatron index"),
        ("one", DataError, "Earlier stages have read all of bucket 'all'"),
    ],
)
def test_a_bad_after_gets_one_message(data, after, error, message):
    mixtures = {"one": {"sources": "a"}, "two": {"sources": "a", "after": after}}
    mixtures["three"] = {"sources": "b", "after": "two"}
    exports = {"j": {"from": "one", "format": "jsonl"}, "m": {"from": "one", "format": "megatron"}}
    data.write_recipe(sources=SOURCES, mixtures=mixtures, exports=exports)
    with pytest.raises(error, match=message) as raised:
        data.build()
    assert len(str(raised.value).splitlines()) == 1


def test_the_chain_is_lineage_in_dagster_and_is_plotted(data):
    from tokassets import build_definitions
    from tokassets.recipe.stage import Context

    mixtures = {
        "one": {"sources": "a", "size": 900},
        "two": {"sources": ["a", "b"], "after": "one"},
    }
    data.write_recipe(sources=SOURCES, mixtures=mixtures)
    data.build()
    data.command("pin", "mixture/two", "run1")
    mixtures["three"] = {"sources": "c", "after": {"build": "two@run1", "rows": 30}}
    data.write_recipe(sources=SOURCES, mixtures=mixtures)
    with data.runner() as runner:
        for key in runner.graph.stages:
            runner.build(key)
        stage = runner.graph.stage("mixture/three")
        manifest, context = stage.built(), Context(runner.context.pool)
        shown = stage.metadata(context, manifest)
    assert [read.name for read in manifest.details.chain] == ["one", "two@run1"]
    assert manifest.details.chain[0].tokens == {"all": 900}
    assert "image/svg" in shown["shares_across_stages"].text
    assert "image/svg" in shown["passes_across_stages"].text
    specs = build_definitions(data.recipe).resolve_all_asset_specs()
    edges = {(d.asset_key.to_user_string(), s.key.to_user_string()) for s in specs for d in s.deps}
    chain = ["mixture/one", "read/two", "mixture/two", "read/three", "mixture/three"]
    assert set(pairwise(chain)) <= edges

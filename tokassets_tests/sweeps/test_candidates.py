"""A sweep's candidates are ordinary mixtures, and scale models of the full one."""

from collections import Counter

import pytest

from tokassets.base.errors import DataError, RecipeError
from tokassets.mixtures import mix
from tokassets.sweeps import planning
from tokassets_tests.kit import built_keys, pieces_tokenized, warnings_of
from tokassets_tests.sweeps.domains import LETTERS, sweep_recipe, table_of, write_domains


@pytest.fixture
def domains(project):
    write_domains(project)
    return project


def ratios_of(project):
    return table_of(project.path("sweep/mix") / "ratios.csv")


def domain_of(ids):
    return next(name for name, letters in LETTERS.items() if chr(ids[0]) in letters)


def test_each_has_its_stated_shares_the_filters_and_the_validation(domains, monkeypatch):
    measured = []
    monkeypatch.setattr(planning, "measure", lambda *a: measured.append(1) or mix.measure(*a))
    sweep_recipe(domains, {"drop": {"n": {"below": 10}}})
    domains.build("mixture/general")
    outcomes = domains.build()
    assert (len(measured), pieces_tokenized(outcomes), warnings_of(outcomes)) == (1, 0, [])
    held = [domains.ids("mixture/general", f"validation_{name}") for name in LETTERS]
    supply = outcomes["mixture/general"].manifest.details.supply
    for number, row in enumerate(ratios_of(domains)):
        key, tokens = f"sweep/mix/{number}", Counter()
        documents = Counter(map(tuple, domains.ids(key)))
        for ids, count in documents.items():
            tokens[domain_of(ids)] += len(ids) * count
            assert count <= -(-float(row[domain_of(ids)]) * 12000 // supply[domain_of(ids)]) <= 4
        assert {name: tokens[name] / tokens.total() for name in LETTERS} == {
            name: float(row[name]) for name in LETTERS
        }
        assert 2970 <= tokens.total() <= 3000
        assert [domains.ids(key, f"validation_{name}") for name in LETTERS] == held
        assert not documents.keys() & {tuple(ids) for split in held for ids in split}
        assert min(span["row"] for span in domains.json("trace", key, 0)) >= 10
    natural, uniform = ratios_of(domains)[:2]
    assert float(natural["web"]) == pytest.approx(supply["web"] / sum(supply.values()), abs=0.01)
    assert float(uniform["web"]) == pytest.approx(1 / 3, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "scale"), [((6, 2, 2), {}), ((0, 1, 1), {"simulate": 12000})], ids=["once", "often"]
)
def test_one_is_the_mixture_that_those_weights_give_by_hand(domains, weights, scale):
    (domains.folder / "tried.csv").write_text("web,code,math\n{},{},{}\n".format(*weights))
    by_hand = {"extends": "general", "weights": dict(zip(LETTERS, weights, strict=True))}
    mixtures = {"by_hand": by_hand | {"size": 3000} | scale}
    sweep_recipe(domains, mixtures=mixtures, candidates={"file": "tried.csv"})
    domains.build()
    assert domains.ids("sweep/mix/0") == domains.ids("mixture/by_hand")
    assert (len({*map(tuple, rows := domains.ids("sweep/mix/0"))}) < len(rows)) == bool(scale)


def test_more_candidates_keep_the_earlier_ones(domains):
    sweep_recipe(domains, candidates=5)
    domains.build()
    before, path = ratios_of(domains), domains.path("sweep/mix/4")
    sweep_recipe(domains, candidates=8)
    assert domains.build()["candidates/mix"].tallies[0].built == 3
    assert (ratios_of(domains)[:5], domains.path("sweep/mix/4")) == (before, path)
    assert [key for key in domains.graph().stages if key.startswith("sweep")] == ["sweep/mix"]
    with pytest.raises(DataError, match="from 0 to 7"):
        domains.path("sweep/mix/8")


def test_values_of_by_are_weighed_and_a_bucket_of_weight_0_stays_out(domains):
    buckets = {"web": {"weight": 1, "sources": "web", "by": "kind"}}
    buckets |= {"code": {"weight": 0, "sources": "code"}}
    sweep_recipe(domains, {"buckets": buckets, "size": 6000}, candidates=6)
    domains.build()
    assert [*ratios_of(domains)[0]] == ["run", "name", "index", "web/x", "web/y"]
    assert max(float(row["web/x"]) for row in ratios_of(domains)) < 4300 / 6000
    assert domains.ids("sweep/mix/3", "validation_code")


def test_without_a_size_each_stands_for_the_largest_mixture_of_its_weights(domains):
    sweep_recipe(domains, {"size": None}, candidates=4, size=9000)
    domains.build()
    for number in range(4):
        assert max(Counter(map(tuple, domains.ids(f"sweep/mix/{number}"))).values()) == 4


@pytest.mark.slow
def test_one_entry_packs_or_exports_them_all(domains):
    sections = {
        "partitions": 2,
        "packings": {
            "blocks": {"from": "mix", "seq_len": 50},
            "one": {"from": "mix/2", "seq_len": 50},
        },
        "exports": {
            "runs": {"from": "mix", "format": "megatron"},
            "packed": {"from": "blocks", "format": "huggingface", "to": "out"},
            "third": {"from": "mix/2", "format": "megatron"},
        },
    }
    sweep_recipe(domains, sections=sections, candidates=3)
    domains.build("candidates/mix")
    assert not domains.build("megatron/runs", partitions=[1])["megatron/runs"].is_complete
    assert domains.build()["megatron/runs"].tallies[1].built == 0
    listed = table_of(domains.path("megatron/runs") / "runs.csv")
    assert [row["run"] for row in listed] == [row["run"] for row in ratios_of(domains)]
    assert listed[2]["path"] == domains.command("path", "megatron/runs/2").strip()
    bins = [
        [f.read_bytes() for f in sorted(domains.path(key).glob("*.bin"))]
        for key in ("megatron/runs/2", "megatron/third")
    ]
    assert bins[0] == bins[1] != []
    assert (
        domains.ids("packed/blocks/2")
        == domains.ids("packed/one")
        != domains.ids("packed/blocks/1")
    )
    assert domains.path("huggingface/packed/1").parent == domains.folder / "out"

    domains.command("gc", "--yes", "--exports", "--older-than", 0)
    assert built_keys(domains.build()) == []
    assert {state["state"] for state in domains.json("status")["assets"].values()} == {"fresh"}
    assert domains.json("verify", "megatron/runs")["problems"] == []
    assert "general" in domains.json("plan")["mixtures"]
    for key in ("sweep/mix/1", "megatron/runs/1"):
        next(f for f in sorted(domains.path(key).iterdir()) if f.name.startswith("train")).unlink()
    assert built_keys(domains.build()) == ["candidates/mix", "megatron/runs"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("web,code\n1,1\n", "no column for 'math'"),
        ("web,code,math,cod\n1,1,1,1\n", "'cod' is no bucket"),
        ("web,code,math\n1,1,1\n0,1,0\n", "line 3: 'code' has a share of 1, and can fill only 0.8"),
        ("web,code,math\n1,-1,1\n", "line 2: the weight '-1' of 'code'"),
        ("web,code,math\n.5,.5,\n.5,,.2\n", "line 3: the weight '' of 'code'"),
        (
            "name,web,code,math\na,.5,.3,.2\nb,.6,.2,.2\nAll,1.1,.5,.4\n",
            "line 4: this row is the sum",
        ),
    ],
)
def test_a_table_of_candidates_that_cannot_be_built_is_refused(domains, table, message):
    (domains.folder / "tried.csv").write_text(table)
    sweep_recipe(domains, candidates={"file": "tried.csv"})
    with pytest.raises(DataError, match=message):
        domains.build()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"size": "1M"}, "above the size of 'general'"),
        ({"from": "nothing"}, "no mixture 'nothing'"),
        ({"general": {"simulate": "1M"}}, "has `simulate`"),
        ({"general": {"weights": "mix"}}, "needs itself"),
        ({"sections": {"packings": {"p": {"from": "mix/12", "seq_len": 8}}}}, "candidates 0 to 11"),
    ],
)
def test_a_sweep_that_cannot_work_is_refused_as_the_recipe_is_read(domains, changes, message):
    sweep_recipe(domains, **changes)
    with pytest.raises(RecipeError, match=message):
        domains.graph()

"""Buckets by any field: against a plain filter over the raw rows, and what each edit reads."""

import csv
import json
import random
import re
import shutil
from collections import Counter
from fractions import Fraction
from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokassets.base.errors import DataError, RecipeError
from tokassets.base.findings import QuestionError
from tokassets.compute import shuffle
from tokassets.shards import row_values
from tokassets.sources.conditions import Bounds
from tokassets.sources.matching import matcher_for
from tokassets.sources.reader import PieceReader
from tokassets.sources.values import FieldBlock
from tokassets_tests.kit import built_keys, notes_of, pieces_tokenized, texts, warnings_of

HOSTS = ["a.com", "www.a.com", "nota.com", "b.org", "x.b.org:80", "B.org"]
LISTS = {
    "exact": ["https://a.com/1", "https://b.org/22"],
    "prefix": ["https://a.com/1", "https://a.com/12", "https://www", "https://x.b.org:80/2"],
    "domain": ["A.com", "x.b.org"],
}


def rows_of(seed, count=120):
    rng = random.Random(seed)
    return [
        {
            "text": text,
            "lang": rng.choice(["en", "en", "fr", "no", None]),
            "tier": rng.randint(0, 3),
            "score": rng.choice([None, *[round(rng.uniform(-2, 5), 6)] * 9]),
            "url": f"https://{rng.choice(HOSTS)}/{rng.randint(1, 30)}",
        }
        for text in texts(seed, count, 8, 40)
    ]


def write(project, name, rows, format):
    file = project.folder / f"{name}.{format}"
    if format == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=50)
    elif format == "csv":
        with file.open("w", newline="") as opened:
            writer = csv.DictWriter(opened, [*rows[0]])
            writer.writeheader()
            writer.writerows(rows)
    else:
        project.write_rows(file.name, rows)
    return {"path": file.name}


def random_conditions(rng, most):
    choices = {
        "lang": lambda: rng.sample(["en", "fr", "no"], 2),
        "tier": lambda: rng.choice([[1, 2, 3], {"above": 0}, {"min": 1, "below": 3}]),
        "score": lambda: rng.choice([{"top": 0.6}, {"top": 0.8, "max": 4}, {"above": -1.5}]),
        "url": lambda: {"file": f"{(match := rng.choice([*LISTS]))}.txt", "match": match},
    }
    fields = rng.sample(["lang", "tier", "score"], rng.randint(0, most))
    dropped = rng.sample(["url", "tier"], rng.randint(0, 1))
    drop = {name: choices[name]() if name == "url" else [3] for name in dropped}
    return {"keep": {name: choices[name]() for name in fields}, "drop": drop}


def meets(row, field, condition, pool):
    value = row[field]
    if value is None:
        return False
    if isinstance(condition, list):
        return value in condition
    if "file" in condition:
        host, listed = urlsplit(value).hostname, LISTS[condition["match"]]
        return {
            "exact": value in listed,
            "prefix": value.startswith(tuple(listed)),
            "domain": any(f".{host}".endswith(f".{name.lower()}") for name in listed),
        }[condition["match"]]
    better = sum(len(r["text"]) + 1 for r in pool if r[field] is not None and r[field] > value)
    return (
        condition.get("min", -9) <= value <= condition.get("max", 9)
        and condition.get("above", -9) < value < condition.get("below", 9)
        and better < Fraction(str(condition.get("top", 1))) * sum(len(r["text"]) + 1 for r in pool)
    )


def takes(settings, row, pool):
    return (
        settings.get("min_tokens", 1) <= len(row["text"]) + 1 <= settings.get("max_tokens", 99)
        and all(meets(row, *rule, pool) for rule in settings["keep"].items())
        and not any(meets(row, *rule, pool) for rule in settings["drop"].items())
    )


def plain_buckets(mixture, data):
    """By the name of a bucket as built, its texts."""
    found = {}
    used = {source for bucket in mixture["buckets"].values() for source in bucket["sources"]}
    for source, row in [(name, own) for name in used for own in data[name]]:
        if not takes(mixture, row, [r for name in used for r in data[name]]):
            continue
        for name, bucket in mixture["buckets"].items():
            pool = [r for other in bucket["sources"] for r in data[other]]
            if source in bucket["sources"] and takes(bucket, row, pool):
                values = (
                    "null" if row[by] is None else str(row[by]) for by in bucket.get("by", [])
                )
                found.setdefault("/".join([name, *values]), []).append(row["text"])
                break
    return found


def built_buckets(project, name="m", split="train"):
    stage = project.graph().stage(f"mixture/{name}")
    stream, found = stage.built().stream(stage.store, split), {}
    places = stream.documents(0, len(stream))["bucket"].tolist()
    for place, ids in zip(places, project.ids(stage.key, split), strict=True):
        found.setdefault(stream.table.bucket_names[place], []).append(bytes(ids[:-1]).decode())
    return found


def sorted_values(buckets):
    return {name: sorted(own) for name, own in buckets.items()}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_random_conditions_choose_what_a_plain_filter_does(project, monkeypatch, seed):
    monkeypatch.setattr(row_values, "BLOCK_ROWS", 64)
    monkeypatch.setattr(shuffle, "TASK_RECORDS", (70, 70))
    rng, data = random.Random(seed), {name: rows_of(3 * seed + n) for n, name in enumerate("abc")}
    formats = rng.sample(["jsonl", "parquet", "csv"], 3)
    sources = {n: write(project, n, data[n], f) for n, f in zip(data, formats, strict=True)}
    for match, values in LISTS.items():
        (project.folder / f"{match}.txt").write_text("\n".join(values))
    checked = 0
    for _ in range(5):
        buckets = {
            name: random_conditions(rng, 2)
            | {"sources": rng.sample("abc", rng.randint(1, 3)), "passes": 1}
            | rng.choice([{"min_tokens": 15}, {"max_tokens": 30}])
            | rng.choice([{}, {"by": ["lang"]}, {"by": ["tier", "lang"]}])
            for name in "xyz"
        }
        mixture = random_conditions(rng, 1) | {"buckets": buckets, "shuffle": rng.random() < 0.7}
        expected = plain_buckets(mixture, data)
        project.write_recipe(sources=sources, mixtures={"m": mixture})
        if {name[0] for name in expected} != set(buckets):
            with pytest.raises(DataError, match="has no tokens left"):
                project.build()
            continue
        ledger = project.build()["mixture/m"].manifest.ledger
        assert sorted_values(built_buckets(project)) == sorted_values(expected)
        kept = sum(map(len, expected.values()))
        assert sum(amount.rows for amount in ledger.dropped.values()) == ledger.read.rows - kept

        # The same buckets by weight, at a size that makes some repeat and leaves others unread.
        weights = {name: rng.randint(1, 3) for name in buckets}
        for name, bucket in buckets.items():
            del bucket["passes"]
            bucket |= {"weight": weights[name], "max_passes": 1000}
        sized = mixture | {"unit": "documents", "size": 60 * sum(weights.values())}
        project.write_recipe(sources=sources, mixtures={"m": sized})
        assert project.build()["mixture/m"].manifest.ledger.imbalance() is None
        found = built_buckets(project)
        for name, own in expected.items():
            siblings = sum(len(other) for key, other in expected.items() if key[0] == name[0])
            uses = Counter(dict.fromkeys(own, 0)) | Counter(found.get(name, []))
            assert set(uses) <= set(own)
            assert abs(uses.total() - 60 * weights[name[0]] * len(own) / siblings) < 1
            assert max(uses[text] for text in own) - min(uses[text] for text in own) <= 1
        checked += 1
    assert checked >= 2


KINDS = [None, "", float("nan"), "3", "3.0", 3, 3.0, 2.5, True, "TRUE", "false", "é", 2**60, []]
KINDS += [[1, "a"], [None], [[3]], {"a": 1}, -0.0, "007", 7]


@pytest.mark.parametrize(
    ("condition", "values", "expected"),
    [
        (["3"], KINDS, ["3", 3, 3.0, [[3]]]),
        (["3.0"], KINDS, ["3.0", 3, 3.0, [[3]]]),
        (["True"], KINDS, [True, "TRUE", [1, "a"]]),
        (["é"], KINDS, ["é"]),
        ([None], KINDS, [None, "", float("nan"), [None]]),
        ([str(2**60)], KINDS, [2**60]),
        (["a"], KINDS, [[1, "a"]]),
        (["007"], KINDS, ["007", 7]),
        (["0"], KINDS, [-0.0]),
        (Bounds(above=2.5), [None, "", "3", 2.5, [1, 4], [], "inf", 3], ["3", [1, 4], "inf", 3]),
    ],
)
def test_every_kind_of_value_is_judged_alike_before_and_after_it_is_stored(
    condition, values, expected
):
    fresh, matcher = FieldBlock.of(values), matcher_for("f", condition, None)
    for block in fresh, FieldBlock.from_column(fresh.to_column()):
        matched = [
            value for value, hit in zip(values, matcher.judge(block).matches, strict=True) if hit
        ]
        assert repr(matched) == repr(expected)


@pytest.fixture
def web(project):
    """`web(**settings)` builds the mixture `m` of one source, and gives the outcomes."""
    project.write_rows("web.jsonl", rows_of(1))

    def build(source=None, **settings):
        pooled = {} if "buckets" in settings else {"sources": ["web"]}
        sources = {"web": {"path": "web.jsonl"} | (source or {})}
        project.write_recipe(sources=sources, mixtures={"m": pooled | settings})
        return project.build()

    return build


def bucket(**settings):
    return {"weight": 1, "sources": ["web"]} | settings


def test_a_new_field_tokenizes_nothing_and_a_new_threshold_opens_no_source(
    project, web, monkeypatch
):
    web()
    outcomes = web(keep={"score": {"min": 1}, "lang": "en"})
    assert (pieces_tokenized(outcomes), built_keys(outcomes)) == (0, ["fields/m", "mixture/m"])
    monkeypatch.setattr(PieceReader, "records", lambda self: pytest.fail("a source was read"))
    assert built_keys(web(keep={"score": {"top": 0.3}})) == ["mixture/m"]
    (project.folder / "web.jsonl").unlink()
    recipe = json.loads(project.recipe.read_text())
    recipe["mixtures"]["m"]["keep"]["score"] = {"below": 0}
    project.recipe.write_text(json.dumps(recipe))
    with project.runner() as runner:
        runner.build("mixture/m")
    assert len(project.ids("mixture/m")) == sum((r["score"] or 0) < 0 for r in rows_of(1))


def test_all_the_fields_of_a_mixture_come_from_one_reading_and_serve_the_next_mixture(
    project, monkeypatch
):
    project.write_rows("web.jsonl", rows_of(1))
    both = {"sources": "web", "keep": {"score": {"min": 1}, "tier": {"min": 1}}}
    mixtures = {"both": both, "one": {"sources": "web", "keep": {"tier": {"min": 2}}}}
    project.write_recipe(sources={"web": {"path": "web.jsonl"}}, mixtures=mixtures)
    project.build("tokens/bytes/web")
    real, reads = PieceReader.records, []
    monkeypatch.setattr(PieceReader, "records", lambda self: reads.append(1) or real(self))
    project.build()
    assert len(reads) == 1


def test_a_damaged_column_is_read_again_and_an_unused_one_is_collected(project, web):
    [link] = web(keep={"lang": "fr"})["fields/m"].manifest.all_links()
    [file] = project.folder.glob(f"store/annotations/*/{link.fingerprint}.arrows")
    file.write_bytes(file.read_bytes().replace(b"enfr", b"fren"))
    assert not project.json("verify", "fields/m")["ok"]
    assert "was rebuilt" in str(warnings_of(web(keep={"lang": "en"})))
    assert len(project.ids("mixture/m")) == sum(row["lang"] == "en" for row in rows_of(1))
    web()
    project.command("gc", "--older-than", 0, "--yes")
    assert not file.exists()


def test_top_breaks_ties_to_meet_its_share_and_bands_nest(project, web):
    bands = {n: bucket(keep={"tier": {"top": top}}) for n, top in (("best", 0.1), ("good", 0.5))}
    manifest = web(buckets=bands)["mixture/m"].manifest
    total, supply = sum(len(row["text"]) + 1 for row in rows_of(1)), manifest.details.supply
    assert 0 <= supply["best"] - 0.1 * total < 41
    assert 0 <= supply["best"] + supply["good"] - 0.5 * total < 41
    assert manifest.details.thresholds["best.keep:tier"] == 3


def test_each_drop_has_its_line_and_a_rule_that_matches_nothing_is_noted(project, web):
    buckets = {
        "b": bucket(keep={"tier": {"min": 1}}, by="lang", weights={"en": 1, "fr": 1, "no": 0})
    }
    outcomes = web(buckets=buckets, drop={"lang": [None], "url": "nowhere"}, min_tokens=10)
    rows = [row for row in rows_of(1) if len(row["text"]) >= 9]
    dropped = {name: n.rows for name, n in outcomes["mixture/m"].manifest.ledger.dropped.items()}
    del dropped["not_selected"]
    assert dropped == {
        "too_short": 120 - len(rows),
        "drop:lang": sum(row["lang"] is None for row in rows),
        "b.keep:tier": sum(bool(row["lang"]) and not row["tier"] for row in rows),
        "b.zero_weight": sum(row["lang"] == "no" and row["tier"] > 0 for row in rows),
    }
    assert notes_of(outcomes) == "0 documents match `drop.url`."


def test_alpha_passes_sharing_and_simulating_give_these_amounts(project):
    counts = {"en": 400, "fr": 100, "no": 4}
    labels = [lang for lang, count in counts.items() for _ in range(count)]
    rows = [{"text": text, "lang": lang} for text, lang in zip(texts(1, 504), labels, strict=True)]
    project.write_rows("web.jsonl", rows)

    def uses(own, **settings):
        mixture = {"unit": "documents", "buckets": {"w": {"sources": "web", "by": "lang"} | own}}
        project.write_recipe(
            sources={"web": {"path": "web.jsonl"}}, mixtures={"m": mixture | settings}
        )
        outcomes = project.build()
        found = built_buckets(project).values()
        return sorted((len(own), len(set(own))) for own in found), notes_of(outcomes)

    root = {"weight": 1, "alpha": 0.5}  # 20 : 10 : 2
    assert uses(root) == ([(4, 4), (20, 20), (40, 40)], "")
    assert uses({"passes": 2.5})[0] == [(10, 4), (250, 100), (1000, 400)]
    shared, note = uses(root | {"max_passes": 2}, size=308, when_short="share")
    assert shared == [(8, 4), (100, 100), (200, 200)]
    assert "11 documents that some buckets lack went to the others" in note
    with pytest.raises(DataError, match=r"'w/no' needs 19 documents and has 4.*when_short: share"):
        uses(root, size=308)
    large = {"weight": 1, "max_passes": 2}  # 1,008 would read everything twice
    assert uses(large, size=252, simulate=1008)[0] == [(2, 1), (50, 25), (200, 100)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keep": {"score": {"minimum": 1}}}, "unknown key; the nearest is `min`"),
        ({"keep": {"score": {"min": 1, "above": 2}}}, "give either `min` or `above`"),
        ({"keep": {"score": {"above": 2, "max": 2}}}, "above 2 leaves no value with max 2"),
        ({"keep": {"score": {"top": 10}}}, "keep.score.top: should be less than or equal to 1"),
        ({"keep": {"url": {"file": "a", "match": "regex"}}}, "'exact', 'prefix' or 'domain'"),
        ({"keep": {"url": {"file": "a", "min": 1}}}, "The keys here are file, match"),
        ({"keep": {"url": {"match": "prefix"}}}, "`file` is required"),
        ({"source": {"keep": {"score": {"top": 0.1}}}}, "move it to a mixture or a bucket"),
        ({"buckets": {"a": bucket(alpha=0.3)}}, "`alpha` needs `by`"),
        ({"buckets": {"a": bucket(passes=2)}}, "give either `weight` or `passes`"),
        ({"buckets": {"a": bucket(), "b": bucket(min_tokens=5)}}, "bucket 'a' takes all of it"),
        ({"simulate": "1T"}, "`simulate` needs a `size`"),
        ({"holdout": {"each": 5}}, "the nearest is `each_bucket`"),
        ({"holdout": "other"}, "there is no mixture 'other'"),
        ({"holdout": "m"}, r"needs itself \(m -> m\)"),
    ],
)
def test_a_bad_setting_gets_one_message(web, settings, message):
    with pytest.raises(RecipeError, match=message) as raised:
        web(**settings)
    assert len(str(raised.value).splitlines()) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"keep": {"langauge": "en"}},
            "has the field 'langauge'. Its rows have: lang, score, text",
        ),
        ({"drop": {"Lang": "en"}}, "No row of source 'web' has the field 'Lang'"),
        ({"keep": {"lang": {"min": 1}}}, r"web/web.jsonl, row \d+: `lang` has bounds, and '"),
        ({"keep": {"lang": "EN"}}, "no tokens left.* 120 by `keep.lang`.* 43 rows nearly match"),
        ({"drop": {"url": {"file": "gone.txt"}}}, r"gone.txt \(there is no such file\)"),
        ({"buckets": {"a": bucket(by="lang", weights={"en": 1})}}, "lacks 'fr', 'no', 'null'"),
    ],
)
def test_data_that_does_not_fit_is_refused(web, settings, message):
    with pytest.raises(DataError, match=message):
        web(**settings)


URLS = sorted({row["url"] for row in rows_of(1)})[:5]


def is_listed(row):
    """A page is the same with or without `www.` and a port, and in any case of its host."""
    [page, *listed] = (re.sub(r"www\.|:80", "", url.lower()) for url in (row["url"], *URLS))
    return page in listed


SAVED_LISTS = {
    "plain.txt": "\n".join(URLS).encode(),
    "windows.txt": ("\r\n".join(URLS) + " \r\n\r\n").encode("utf-8-sig"),
    "notepad.txt": "\r\n".join(URLS).encode("utf-16"),
    "header.csv": "\n".join(["Takedowns of May", "", "URL", *map(json.dumps, URLS)]).encode(),
    "table.csv": "\n".join(["reason;Url", *(f"asked;{url}" for url in URLS)]).encode(),
}


def test_a_list_as_people_save_it_drops_the_same_rows_on_a_mixture_or_a_source(project, web):
    expected = sorted(row["text"] for row in rows_of(1) if not is_listed(row))
    for name, content in SAVED_LISTS.items():
        (project.folder / name).write_bytes(content)
        web(drop={"url": {"file": name}})
        assert sorted(built_buckets(project)["all"]) == expected, name
    web({"drop": {"url": {"file": "table.csv"}}})
    assert sorted(built_buckets(project)["all"]) == expected
    for content, match, message in [
        ("\n".join(f"{url},asked" for url in URLS), "exact", "several columns, and no header"),
        (json.dumps(URLS, indent=1), "exact", "looks like JSON"),
        ("\n".join(URLS), "domain", "is a page and not a domain"),
    ]:
        (project.folder / "bad.csv").write_text(content)
        with pytest.raises(DataError, match=message):
            web(drop={"url": {"file": "bad.csv", "match": match}})


@pytest.mark.parametrize("on_source", [False, True])
def test_an_edited_list_makes_the_mixture_stale(project, web, on_source):
    (project.folder / "list.txt").write_text(URLS[0])
    drop = {"drop": {"url": {"file": "list.txt"}}}
    web(drop) if on_source else web(**drop)
    (project.folder / "list.txt").write_text("\n".join(URLS))
    reason = "a list of web changed" if on_source else "list.txt changed"
    assert project.json("status")["assets"]["mixture/m"]["reasons"] == [reason]
    assert pieces_tokenized(project.build()) == on_source
    assert len(project.ids("mixture/m")) == sum(not is_listed(row) for row in rows_of(1))


def test_a_weights_file_is_read_as_saved_or_its_gap_is_named(project, web):
    def build(*lines):
        (project.folder / "w.csv").write_text("\r\n".join(lines), "utf-8-sig")
        own = bucket(by="tier", weights={"file": "w.csv"}, max_passes=9)
        return web(buckets={"t": own}, unit="documents", size=40)

    with pytest.raises(QuestionError, match="'4'"):
        build("Weights", "", "Weight; Tier", "0,5; 0", "0,25; 1.0", "0,25; 2", "0; 3", "1; 4")
    project.answer("accept: [absent_values]")
    assert {n: len(own) for n, own in built_buckets(project).items()} == {
        "t/0": 20,
        "t/1": 10,
        "t/2": 10,
    }
    for lines, message in [
        (["tier,weight", "0,1", "1,", "2,1"], "w.csv, line 3: '1' has no weight"),
        (["tier,weight", "0,1", "1,1", "2,1"], "`weights` of bucket 't' lacks '3'"),
        (["tier,weight", "0,1", "0,2"], "line 3: '0' has a weight already"),
        (["tier;weight", "0;1,000"], "the weight '1,000' is not a number"),
        (["tier,weight", "0,60%", "1,40"], "line 3: .*write all with a % sign, or none"),
        (["tier,share", "0,1"], "it has no column 'weight'"),
    ]:
        with pytest.raises(DataError, match=message):
            build(*lines)


def test_plan_shows_distributions_and_supplies_before_and_after_a_build(project, web):
    buckets = {"best": bucket(keep={"score": {"top": 0.25}}), "rest": bucket(by="lang")}
    manifest = web(buckets=buckets)["mixture/m"].manifest
    after = project.json("plan")["mixtures"]["m"]
    shutil.rmtree(project.folder / "store/refs")
    before = project.json("plan")["mixtures"]["m"]
    tokens = Counter()
    for row in rows_of(1):
        tokens[row["lang"] or "null"] += len(row["text"])
    for plan in (before, after):
        assert {name: b["supply"] for name, b in plan["buckets"].items()} == manifest.details.supply
        assert plan["fields"]["web"]["lang"]["values"] == tokens
        assert plan["thresholds"] == manifest.details.thresholds
        middle = plan["fields"]["web"]["score"]["percentiles"][25]
        assert middle == pytest.approx(plan["thresholds"]["best.keep:score"], abs=0.2)
    assert "top 25% ≥ " in project.command("plan")

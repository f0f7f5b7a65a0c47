"""`fields` on a source: columns from other files serve as the rows' own would."""

import csv
import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokassets.base.errors import DataError
from tokassets.shards import keyed_join
from tokassets_tests.kit import Project, built_keys, pieces_tokenized, run_in_dagster, texts

PAGES = [{"id": n, "text": text, "lang": "ab"[n % 5 == 0]} for n, text in enumerate(texts(1, 90))]
FILES = {"a": slice(0, 50), "deep/b": slice(50, 90)}
MIXTURE = {
    "buckets": {
        "best": {"weight": 1, "sources": "web", "keep": {"edu.score": {"top": 0.3}}},
        "rest": {"weight": 2, "sources": "web", "by": "edu.topic"},
    },
    "drop": {"edu.tags": ["spam"]},
}


def scores(seed=0):
    rng = random.Random(seed)
    return [
        {"id": row["id"], "score": rng.random(), "topic": rng.choice(["art", "数学", None])}
        | {"tags": rng.sample(["spam", "news", "blog", "x"], rng.randrange(3))}
        for row in PAGES
    ]


def write_table(project, name, rows):
    (path := project.folder / name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif name.endswith(".csv"):
        with path.open("w", newline="", encoding="utf-8") as file:
            file.write("Scores of the second classifier\n\n")
            writer = csv.writer(file, delimiter=";")
            writer.writerows([[name.upper() for name in rows[0]], *(row.values() for row in rows)])
    else:
        path.write_bytes(gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode()))


def write(project, entry, mixture=MIXTURE, pages=PAGES):
    for name, part in FILES.items():
        project.write_rows(f"web/{name}.jsonl", pages[part])
    web = {"path": "web", "keep": {"lang": "a"}} | ({"fields": {"edu": entry}} if entry else {})
    project.write_recipe(sources={"web": web}, mixtures={"all": mixture})


def inline(project, rows):
    other = Project.from_template(
        project.folder, project.folder.with_name(f"inline{rows[1]['score']}")
    )
    write(other, None, pages=[page | {"edu": row} for page, row in zip(PAGES, rows, strict=True)])
    other.build()
    return other.ids("mixture/all")


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["jsonl.gz", "parquet", "csv"])
@pytest.mark.parametrize("key", ["id", None])
def test_they_give_what_inline_columns_give_and_new_ones_tokenize_nothing(
    project, monkeypatch, suffix, key
):
    monkeypatch.setattr(keyed_join, "_RANGE_ROWS", 20)
    write(project, None, {"sources": "web"})
    project.build()
    for rows in (scores(1), scores(2)):
        given = random.Random(0).sample(rows + rows[:3], 93) if key else rows
        for name, part in ({"x": slice(0, 20), "y": slice(20, 93)} if key else FILES).items():
            write_table(project, f"scores/{name}.{suffix}", given[part])
        write(project, {"path": "scores", "key": key})
        assert pieces_tokenized(project.build()) == 0
        assert project.ids("mixture/all") == inline(project, rows)
    assert built_keys(project.build()) == []
    [one] = project.json("sample", "tokens/bytes/web", "--where", "id: 7")
    assert float(one["fields"]["edu.SCORE" if suffix == "csv" else "edu.score"]) == rows[7]["score"]


def keyed(project, rows, **entry):
    project.write_rows("scores.jsonl", rows)
    write(project, {"path": "scores.jsonl", "key": "id"} | entry)


def test_keys_meet_as_text_and_only_documents_need_one(project):
    rows = [row | {"doc": str(row.pop("id"))} for row in scores() if row["id"] % 5]
    keyed(project, [*rows, {"doc": "other", "score": 9}], their_key="doc")
    assert "keep:edu.score" in str(project.json("plan")["mixtures"]["all"]["known_once_tokenized"])
    project.build()
    assert project.ids("mixture/all") == inline(project, scores())


def test_a_padded_key_is_the_same_key(project):
    rows = scores()
    write_table(project, "edu.jsonl.gz", [row | {"id": f" {row['id']} "} for row in rows])
    write(project, {"path": "edu.jsonl.gz", "key": "id", "missing": None})
    project.build()
    padded = project.ids("mixture/all")
    write_table(project, "edu.jsonl.gz", rows)
    project.build()
    assert project.ids("mixture/all") == padded


def test_a_missing_key_is_named_or_null(project):
    keyed(project, scores()[:53] + scores()[55:])
    with pytest.raises(
        DataError,
        match=r"2 documents .* web/deep/b.jsonl, row 3, which has `id` '53'.*`missing: null`",
    ):
        project.build()
    keyed(project, scores()[:53] + scores()[55:], missing=None)
    project.build()
    found = project.json("sample", "tokens/bytes/web", "--where", "edu.score: [null]")
    assert sorted(one["fields"]["id"] for one in found) == [53, 54]
    keyed(project, [row | {"id": f"doc-{row['id']}"} for row in scores()], missing=None)
    with pytest.raises(DataError, match="is null for every document of source 'web'"):
        project.build()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*scores(), scores(1)[8]], "1 rows repeat a key with other values, such as '8'"),
        (
            [{"id": n, "scor": 1} for n in range(90)],
            "has the column 'score'. Its rows have: id, scor",
        ),
        ([row | {"id": [1, 2]} for row in scores()], "`id` is not one value in each row"),
    ],
    ids=["doubled", "misspelt", "a list"],
)
def test_a_wrong_file_is_refused_by_name(project, rows, message):
    keyed(project, rows)
    with pytest.raises(DataError, match=message):
        project.build()


def without_id(row, **more):
    return {name: value for name, value in row.items() if name != "id"} | more


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (scores()[:49], r"web/edu/a\.jsonl has 49 rows, and web/a\.jsonl has 50"),
        (scores()[:51], "has 51 rows"),
        (scores()[1:51], r"is not in the order of web/a\.jsonl: in row 0, `id` is '1' and not '0'"),
        ([row | {"id": -1 - row["id"]} for row in scores()[:50]], "is not in the order"),
        (
            [without_id(s, text=p["text"]) for s, p in zip(scores(), PAGES[49::-1], strict=False)],
            "is not in the order",
        ),
        (None, r"has no file named as a\.jsonl is; it has deep/b\.jsonl"),
    ],
    ids=["short", "long", "shifted", "other ids", "other order of texts", "absent"],
)
def test_parallel_files_that_do_not_fit_are_refused(project, rows, message):
    project.write_rows("scores/deep/b.jsonl", scores()[50:])
    if rows:
        project.write_rows("scores/a.jsonl", rows)
    write(project, {"path": "scores"})
    with pytest.raises(DataError, match=message):
        project.build()


def test_a_shared_column_with_new_values_is_no_id_and_a_new_file_joins_only_itself(project):
    for name, part in FILES.items():
        project.write_rows(
            f"scores/{name}.jsonl", [without_id(r, lang="c") for r in scores()[part]]
        )
    write(project, {"path": "scores"})
    project.build()
    project.write_rows("web/c.jsonl", PAGES[1:2])
    project.write_rows("scores/c.jsonl", scores()[1:2])
    assert project.build()["fields/all"].tallies[0].built == 1


def test_a_damaged_annotation_is_joined_again(project):
    keyed(project, scores())
    expected = project.build() and project.ids("mixture/all")
    for file in project.folder.glob("store/annotations/*/*"):
        file.write_bytes(file.read_bytes()[:-1] + b"?")
    keyed(project, scores())
    project.add_settings("mixtures", "all", seed=1)
    project.build()
    project.add_settings("mixtures", "all", seed=0)
    project.build()
    assert project.ids("mixture/all") == expected


@pytest.mark.slow
def test_the_users_scoring_asset_is_upstream_of_the_fields_and_not_of_the_tokens(project):
    from tokassets import build_definitions

    keyed(project, scores(), deps="scores/web")
    specs = build_definitions(project.recipe).resolve_all_asset_specs()
    edges = {(d.asset_key.to_user_string(), s.key.to_user_string()) for s in specs for d in s.deps}
    assert {edge for edge in edges if edge[0] == "scores/web"} == {
        ("scores/web", "attached/web/edu")
    }
    assert ("attached/web/edu", "fields/all") in edges
    assert run_in_dagster(project, "mixture/all").succeeded
    project.write_rows("scores.jsonl", scores(1))
    states = project.json("status")["assets"]
    assert states["tokens/bytes/web"]["state"] == "fresh"
    assert states["mixture/all"]["reasons"] == ["web/edu/scores.jsonl changed"]


def test_two_texts_get_one_row_only_where_the_key_is_said_to_be_shared(project):
    project.write_rows("web/a.jsonl", [{"id": 1, "text": "one"}, {"id": 1, "text": "one"}])
    project.write_rows("scores.jsonl", [{"id": 1, "score": 5}])

    def build(**more):
        fields = {"edu": {"path": "scores.jsonl", "key": "id"} | more}
        mixtures = {"m": {"sources": "web", "keep": {"edu.score": {"min": 1}}}}
        project.write_recipe(sources={"web": {"path": "web", "fields": fields}}, mixtures=mixtures)
        project.build()
        return len(project.ids("mixture/m"))

    assert build() == 2
    project.write_rows("web/b.jsonl", [{"id": 1, "text": "two"}])
    with pytest.raises(DataError, match="`shared_key: true`"):
        build()
    assert build(shared_key=True) == 3

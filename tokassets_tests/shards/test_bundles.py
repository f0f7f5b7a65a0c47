"""Small files that share shards give all that they give with a shard each."""

import json
import random
import shutil

import pytest

from tokassets.base.errors import DataError
from tokassets.shards import bundles
from tokassets.sources.pieces import unnamed
from tokassets_tests.kit import Project, pieces_tokenized, texts

FILES = {"path": "pages", "format": "files"}
ITEM = "Which of these animals builds a dam of branches across a stream, and why does it?"


def bundling(monkeypatch, is_on=True):
    monkeypatch.setattr(bundles, "MOST_ALONE", 10 if is_on else 10**9)
    monkeypatch.setattr(bundles, "FILES_A_BUNDLE", 16)


def write(project, name, content):
    file = project.folder / "pages" / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content if isinstance(content, bytes) else content.encode())


def write_pages(project, seed=0, count=80):
    """With copies, empty files and a benchmark's item, in two folders that are fields."""
    rng, pages = random.Random(seed), texts(seed, count)
    for number, page in enumerate(pages):
        content = rng.choices([page, pages[0], "", page + ITEM], [20, 2, 1, 1])[0]
        write(project, f"lang={rng.choice(['en', 'fr'])}/{number:03}.txt", content)
    write(project, "lang=en/040_long.txt", "long " * 60_000)
    write(project, "lang=fr/050_item.txt", f"Quiz: {ITEM}")


def shards_of(outcomes):
    return outcomes["tokens/bytes/web"].manifest.details.shards


def observed(project, seed):
    """Before and after new files arrive."""
    write_pages(project, seed)
    write(project, "lang=en/020_bad.txt", b"one\ntwo \xff\xfe\xfd")
    project.write_rows("quiz.jsonl", [ITEM])
    gone = [{"source": "web", "file": "lang=fr/050_item.txt", "row": 0}]
    gone += [{"source": "web", "file": f"lang=en/{n:03}.txt", "row": 1} for n in range(80)]
    (project.folder / "gone.json").write_text(json.dumps(gone))
    listed = {"documents": {"file": "gone.json"}}
    sections = {
        "sources": {"web": FILES | {"on_bad_row": "skip"}, "quiz": {"path": "quiz.jsonl"}},
        "mixtures": {
            "all": {"sources": ["web"], "seed": seed, "dedup": True, "holdout": 500},
            "plain": {"sources": ["web"], "shuffle": False, "decontaminate": ["quiz"]},
            "french": {"sources": ["web"], "keep": {"lang": ["fr"]}, "drop": listed}
            | {"accept": "stray_documents"},
            "twice": {"buckets": {"b": {"passes": 2, "sources": ["web"], "max_tokens": 999}}},
        },
        "packings": {"blocks": {"from": "twice", "seq_len": 64}},
        "exports": {"raw": {"from": "french", "format": "rows"}},
    }
    project.write_recipe(**sections)
    first = project.build()
    project.command("pin", "packed/blocks", "run")
    write_pages(project, seed + 100, count=10)
    after = {"build": "packed/blocks@run", "rows": 60}
    sections["mixtures"]["rest"] = {"after": after, "sources": ["web"]}
    project.write_recipe(**sections)
    outcomes = project.build()
    raw = project.path("rows/raw")
    return shards_of(first), {
        "ids": {name: project.ids(f"mixture/{name}") for name in sections["mixtures"]},
        "validation": project.ids("mixture/all", "validation"),
        "ledgers": {key: outcome.manifest.ledger for key, outcome in outcomes.items()},
        "rejects": (project.path("tokens/bytes/web") / "rejects.jsonl").read_text(),
        "traces": [project.json("trace", "packed/blocks", row, "--raw") for row in (0, 7)],
        "found": [project.json("find", k, ITEM) for k in ("tokens/bytes/web", "packed/blocks")],
        "overlaps": project.json("overlaps", "mixture/plain"),
        "rows": [file.read_bytes() for file in sorted(raw.glob("data/*"))],
        "inputs": {
            unnamed(path): pieces
            for path, pieces in json.loads((raw / "inputs.json").read_text())["sources"]["web"][
                "files"
            ].items()
        },
        "changes": project.json("diff", "packed/blocks@run", "packed/blocks")["files"],
    }


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_bundles_change_no_token_and_no_answer(project, tmp_path, monkeypatch, seed):
    other = Project(shutil.copytree(project.folder, tmp_path / "other"))
    bundling(monkeypatch, is_on=False)
    alone, expected = observed(other, seed)
    bundling(monkeypatch)
    shared, found = observed(project, seed)
    assert len(shared) < len(alone) / 4
    assert all(expected.values()) and '"file":"lang=en/020_bad.txt"' in expected["rejects"]
    assert found == expected


def write_plain(project, **source):
    write_pages(project)
    project.write_recipe(sources={"web": FILES | source}, mixtures={"all": {"sources": ["web"]}})


def test_a_new_file_redoes_only_its_own_bundle(project, monkeypatch):
    bundling(monkeypatch)
    write_plain(project)
    assert pieces_tokenized(project.build()) > 4
    write(project, "lang=en/033_new.txt", "new")
    assert pieces_tokenized(project.build()) in (1, 2)
    assert pieces_tokenized(project.build()) == 0


def test_a_renamed_file_is_traced_by_its_new_name(project, monkeypatch):
    bundling(monkeypatch)
    write_plain(project)
    project.build()
    folder = project.folder / "pages/lang=fr"
    (folder / "050_item.txt").rename(folder / "050_jtem.txt")
    project.build()
    [hit] = project.json("find", "mixture/all", "Quiz: Which")
    assert (hit["file"], hit["row"]) == ("lang=fr/050_jtem.txt", 0)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"one\ntwo \xff\xfe\xfd", ", line 2: the bytes are not"), (b"PK\x03\x04", ": it is a zip")],
)
def test_an_error_names_the_file_in_the_bundle(project, monkeypatch, content, message):
    bundling(monkeypatch)
    write_plain(project)
    write(project, "lang=en/033_bad.txt", content)
    with pytest.raises(DataError, match=f"033_bad.txt{message}"):
        project.build()


def test_a_file_that_changes_after_it_was_listed_is_named(project, monkeypatch):
    bundling(monkeypatch)
    write_plain(project)
    with project.runner() as runner:
        runner.build("raw/web"), runner.build("tokenizer/bytes")
        write(project, "lang=fr/050_item.txt", f"Test: {ITEM}")
        with pytest.raises(DataError, match=r"050_item\.txt: it changed"):
            runner.build("tokens/bytes/web")


def write_lines(project, files=range(40)):
    """Files of up to four rows, some of them empty or malformed, and a file of scores for each."""
    for file in files:
        rows = [{"text": text, "id": f"{file}-{n}"} for n, text in enumerate(texts(file, file % 5))]
        project.write_rows(
            f"scores/{file:02}.jsonl", [{"id": r["id"], "s": len(r["text"])} for r in rows]
        )
        rows[1:2] = [row | {"text": ["", 7, row["text"]][file % 3]} for row in rows[1:2]]
        project.write_rows(f"lines/{file:02}.jsonl", rows)
    gone = [{"source": "web", "file": f"{file}.jsonl", "row": 2} for file in (11, 12, 13)]
    (project.folder / "gone.json").write_text(json.dumps(gone))
    source = {"path": "lines", "on_bad_row": "skip", "fields": {"by": {"path": "scores"}}}
    mixture = {"sources": ["web"], "keep": {"by.s": {"min": 40}}, "holdout": 300}
    mixture |= {"drop": {"documents": {"file": "gone.json"}}}
    accepted = {"accept": ["null_field"]}
    project.write_recipe(sources={"web": source | accepted}, mixtures={"all": mixture})


def answers_of(project):
    outcomes = project.build()
    return (
        {key: outcome.manifest.ledger for key, outcome in outcomes.items()},
        [project.ids("mixture/all", split) for split in ("train", "validation")],
        [project.json("trace", "mixture/all", row, "--raw") for row in range(6)],
        (project.path("tokens/bytes/web") / "rejects.jsonl").read_text(),
    )


@pytest.mark.slow
def test_files_of_several_rows_are_bundled_and_none_is_tokenized_again(project, monkeypatch):
    write_lines(project)
    expected = answers_of(project)
    bundling(monkeypatch)
    outcomes = project.build()
    assert (pieces_tokenized(outcomes), len(shards_of(outcomes)) < 8) == (0, True)
    assert answers_of(project) == expected
    checksums = [shard.checksum for shard in shards_of(outcomes)]
    for kind in ("shards", "annotations", "tokens", "mixtures", "fields"):
        shutil.rmtree(project.folder / "store" / kind)
    assert answers_of(project) == expected
    assert [shard.checksum for shard in shards_of(project.build())] == checksums


def test_each_file_of_a_bundle_is_checked_as_it_would_be_alone(project, monkeypatch):
    bundling(monkeypatch)
    write_lines(project)
    project.write_rows("scores/14.jsonl", [{"id": f"14-{n}", "s": 1} for n in (1, 0, 2, 3)])
    with pytest.raises(DataError, match=r"14\.jsonl is not in the order of web/14\.jsonl"):
        project.build()
    sources = {"web": {"path": "scores", "text": "id"}}
    project.write_recipe(sources=sources, mixtures={"all": {"sources": ["web"]}})
    project.write_rows("scores/14.jsonl", [{"name": "a"}])
    with pytest.raises(DataError, match=r"No row of web/14\.jsonl has the field 'id'"):
        project.build("tokens/bytes/web")

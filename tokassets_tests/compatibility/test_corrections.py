"""`misread_1` and `misread_3` are stores that releases built from inputs that they partly misread.

Never regenerate them.
"""

import gzip
import json
from pathlib import Path

import pytest

from tokassets_tests.kit import Project, built_keys

pytestmark = pytest.mark.slow

RIGHT = ["column", "cell", "en", "narrow", "wide", "plain", "quoted", "train"]
RIGHT += ["printed", "after", "a", "a", "b", "b", "ab"]
REDONE = ["text", "scored", "printed", "chats", "alpaca"]  # sources with a piece that was misread


@pytest.fixture
def misread(tmp_path):
    return Project.from_template(Path(__file__).with_name("misread_1"), tmp_path / "copy")


def trained_texts(project):
    [file] = project.path("jsonl/out").glob("train*")
    rows = map(json.loads, gzip.decompress(file.read_bytes()).splitlines())
    return sorted(bytes(id_ for id_ in row["labels"] if 0 <= id_ < 256).decode() for row in rows)


def test_the_next_build_corrects_what_was_misread_and_reuses_plain_text(misread):
    released = {file.stem for file in misread.folder.glob("store/shards/*/*")}
    assert {'"quoted"', "['list']", "fr", "test", "unfinished"} <= set(trained_texts(misread))
    assets = misread.json("status")["assets"]
    assert {assets[f"tokens/bytes/{name}"]["state"] for name in REDONE} == {"stale"}
    outcomes = misread.answer("accept: [omitted_reasoning]")
    assert trained_texts(misread) == sorted(RIGHT)
    shards = outcomes["tokens/bytes/text"].manifest.details.shards
    redone = [shard.path for shard in shards if shard.fingerprint not in released]
    assert redone == ["b.parquet", "c.csv", "json.parquet"] and len(shards) > len(redone)


def test_the_corrected_shards_outlast_a_collection(misread):
    misread.answer("accept: [omitted_reasoning]")
    misread.command("gc", "--older-than", 0, "--yes", "--exports")
    assert (built_keys(misread.build()), trained_texts(misread)) == ([], sorted(RIGHT))


def test_what_the_third_release_misread_is_corrected_or_asked_about(tmp_path):
    project = Project.from_template(Path(__file__).with_name("misread_3"), tmp_path / "copy")
    released = {file.stem for file in project.folder.glob("store/shards/*/*")}
    wrong = ["flagged", "listed", "listed", "listed at the source", "prompt"]
    assert set(wrong) <= set(" | ".join(trained_texts(project)).replace("+", " | ").split(" | "))
    assert "1 of 2 rows lack `text`" in project.questions()["missing_field"]
    outcomes = project.answer("accept: [missing_field]")
    assert trained_texts(project) == ["kept", "page", "plain", "reply", "right"]
    for name in ("web", "partial"):
        shards = outcomes[f"tokens/bytes/{name}"].manifest.details.shards
        assert {shard.fingerprint for shard in shards} <= released

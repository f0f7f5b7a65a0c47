"""`misread_1` is a store that the first release built from inputs that it partly misread.

Never regenerate it.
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
    outcomes = misread.build()
    assert trained_texts(misread) == sorted(RIGHT)
    shards = outcomes["tokens/bytes/text"].manifest.details.shards
    redone = [shard.path for shard in shards if shard.fingerprint not in released]
    assert redone == ["b.parquet", "c.csv", "json.parquet"] and len(shards) > len(redone)
    assert "leaves out the reasoning" in outcomes["tokens/bytes/chats"].manifest.warnings[0]


def test_the_corrected_shards_outlast_a_collection(misread):
    misread.build()
    misread.command("gc", "--yes", "--exports")
    assert (built_keys(misread.build()), trained_texts(misread)) == ([], sorted(RIGHT))

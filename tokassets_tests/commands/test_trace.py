"""Any token of any block leads back to the raw row that it came from."""

import gzip
import json
import random

import pytest

from tokassets.base.errors import DataError, RecipeError
from tokassets.sources.listing import inventory
from tokassets.sources.reader import PieceReader
from tokassets_tests.kit import BOS, EOS, PAD, texts
from tokassets_tests.mixtures.pools import buckets

SPELLINGS = {BOS: "<s>", EOS: "</s>", PAD: "<pad>"}
PACKINGS = {
    "concat": {"begin_block": "<pad>", "separator": 0},
    "stratified": {"separator": "<pad>"},
    "single": {},
    "whole": {"pad_multiple": 4},
}


def spelt(ids):
    return "".join(SPELLINGS.get(id_) or chr(id_) for id_ in ids)


def write_messy(project, name, seed):
    """Rows that are filtered, empty, malformed or copies among the good ones. None if malformed."""
    rng, rows = random.Random(seed), []
    for text in texts(seed, 40, 5, 90):
        flawed = [None, {"text": ""}, {"text": text + "!", "lang": "de"}, {"text": "a copy " * 9}]
        rows += [*rng.sample(flawed, rng.randint(0, 2)), {"text": text}]
    rows = [row and {"lang": "en", "n": n} | row for n, row in enumerate(rows)]
    file = project.folder / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join((json.dumps(row) if row else "{oops") + "\n" for row in rows))
    return rows


def build(project, method):
    names = [("a", "one.jsonl"), ("a", "deep/two.jsonl"), ("b", "one.jsonl")]
    raw = {name: write_messy(project, "/".join(name), seed) for seed, name in enumerate(names)}
    source = {"keep": {"lang": ["en"]}, "on_bad_row": "skip"}
    mixture = {"buckets": buckets(3, a=1, b=1), "size": 7000, "holdout": 600, "dedup": True}
    project.write_recipe(
        partitions=2,
        sources={name: {"path": f"{name}/**/*.jsonl"} | source for name in "ab"},
        mixtures={"m": mixture | {"begin_document": "bos"}},
        packings={"p": {"from": "m", "seq_len": 48, "method": method} | PACKINGS[method]},
    )
    assert project.build()["mixture/m"].manifest.ledger.added["repeated"].rows
    return raw


@pytest.mark.parametrize("method", PACKINGS)
@pytest.mark.slow
def test_random_rows_lead_back_to_their_raw_rows(project, monkeypatch, method):
    monkeypatch.setattr(inventory, "LEAST_PIECE_BYTES", 2048)  # rows are numbered across pieces
    raw, rng = build(project, method), random.Random(method)
    assert len(list((project.folder / "store/shards").rglob("*.shard"))) > 2 * len(raw)
    for key, split, epoch in [
        ("packed/p", "train", 0),
        ("packed/p", "train", 3),
        ("packed/p", "validation", 0),
        ("mixture/m", "train", 1),
    ]:
        blocks = project.ids(key, split, epoch)
        for row in rng.sample(range(len(blocks)), 3):
            command = ("trace", key, row, "--split", split, "--epoch", epoch, "--raw")
            spans, rebuilt = project.json(*command), []
            for span in spans:
                assert span["start"] == len(rebuilt)
                if span["source"] is None:
                    ids = blocks[row][span["start"] :][: span["length"]]
                    assert set(ids) <= {0, PAD}
                else:
                    original = raw[span["source"], span["file"]][span["row"]]
                    assert (span["raw"], original["lang"]) == (original, "en")
                    framed = [BOS, *original["text"].encode(), EOS]
                    ids = framed[span["document_start"] :][: span["length"]]
                assert span["text"] == spelt(ids)
                rebuilt += ids
            assert rebuilt == blocks[row]
            position = rng.randrange(len(rebuilt))
            holder = [s for s in spans if s["start"] <= position < s["start"] + s["length"]]
            assert project.json(*command, "--position", position) == holder


def test_mistakes_and_changed_files_are_named(project):
    build(project, "single")
    with pytest.raises(RecipeError, match="no row 9,999"):
        project.json("trace", "packed/p", 9999)
    with pytest.raises(RecipeError, match="positions 0 to 47"):
        project.json("trace", "packed/p", 0, "--position", 48)
    [span] = project.json("trace", "packed/p", 0)
    write_messy(project, f"{span['source']}/{span['file']}", seed=99)
    assert project.json("trace", "packed/p", 0) == [span]
    with pytest.raises(DataError, match="changed"):
        project.json("trace", "packed/p", 0, "--raw")


def test_the_raw_rows_of_a_block_take_one_reading_of_each_piece(project, monkeypatch):
    rows = {name: texts(seed, 30, 5, 9) for seed, name in enumerate(("a.jsonl.gz", "b.jsonl.gz"))}
    for name, own in rows.items():
        file = project.write_rows(f"data/{name}", own)
        file.write_bytes(gzip.compress(file.read_bytes()))
    project.write_recipe(
        sources={"web": {"path": "data"}},
        mixtures={"m": {"sources": ["web"]}},
        packings={"p": {"from": "m", "seq_len": 256}},
    )
    project.build()
    read, records = [], PieceReader.records
    monkeypatch.setattr(PieceReader, "records", lambda r: read.append(r.piece.path) or records(r))
    spans = project.json("trace", "packed/p", 0, "--raw")
    assert len(spans) > 20 and sorted(read) == list(rows)
    assert [span["raw"]["text"] for span in spans] == [rows[s["file"]][s["row"]] for s in spans]

import gzip
import json
import os
import random
from dataclasses import asdict

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokassets.base.errors import DataError, RecipeError
from tokassets.commands.plan.sampling import sample_source
from tokassets.sources.formats.base import SourceFormat
from tokassets.sources.listing import inventory
from tokassets.sources.pieces import Piece
from tokassets.sources.proposal import propose_sources
from tokassets.sources.settings import Source
from tokassets.sources.shapes import Choice
from tokassets.store.files import Store
from tokassets_tests.sources.sources import jsonl, pin, read, write


def paths(folder, **settings):
    return [piece.path for piece in pin(folder, **settings)[1].pieces]


@pytest.mark.parametrize("seed", range(60))
def test_any_cutting_yields_each_row_once_with_its_number_and_line(load, cut_every, seed):
    rng = random.Random(seed)
    cut_every(rng.choice([1, 2, 3, 7, 16, 50, 200]))
    name = rng.choice(["a.jsonl", "a.txt"])
    texts = [f"{n}" + "é" * rng.choice([0, 1, 5, 60]) for n in range(rng.randint(1, 20))]
    data, lines = rng.choice([b"", b"\xef\xbb\xbf"]), []
    for text in texts:
        data += b"\n" * rng.choice([0, 0, 1, 3])
        lines.append(data.count(b"\n") + 1)
        data += jsonl(text)[:-1] if name == "a.jsonl" else text.encode()
        data += rng.choice([b"\n", b"\r\n"])
    data = rng.choice([data, data.rstrip()])
    content = load(name, data)
    assert (content.texts, content.rows) == (texts, list(range(len(texts))))
    places = [reader.where(row) for reader in content.readers for row in range(reader.rows)]
    assert [int(place.split()[-1]) for place in places] == lines
    assert sum(reader.lines for reader in content.readers) == lines[-1]
    assert sum(reader.piece.size for reader in content.readers) == len(data)


@pytest.mark.parametrize("seed", range(8))
def test_any_cutting_of_parquet_yields_each_row_once(tmp_path, cut_every, seed):
    rng, texts = random.Random(seed), [f"row {n}" for n in range(1001)]
    cut_every(rng.choice([10, 500, 2000]))
    size = rng.choice([17, 100, 1000])
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", row_group_size=size)
    content = read(tmp_path, path="a.parquet")
    assert (content.texts, content.rows) == (texts, list(range(1001)))
    last = content.readers[-1]
    assert last.piece.index > 0 and last.where(last.rows - 1).endswith("a.parquet, row 1000")
    assert len({reader.piece.identity for reader in content.readers}) == len(content.readers)


def test_pieces_grow_with_the_file():
    sizes = [1 << 20, 512 << 20, 513 << 20, 1 << 40]
    assert [inventory.piece_bytes(size) >> 20 for size in sizes] == [8, 8, 16, 256]


def test_appending_and_moving_keep_identities(tmp_path, cut_every):
    cut_every(64)
    data = jsonl(*map(str, range(50)))
    write(tmp_path, {"a.jsonl": data, "x/b.jsonl": data + jsonl("more")})
    before, after = (pin(tmp_path, path=path)[1].pieces for path in ("a.jsonl", "x/b.jsonl"))
    assert [p.identity for p in before[:-1]] == [p.identity for p in after[: len(before) - 1]]
    assert before[-1].identity != after[-1].identity
    assert [Piece(**json.loads(json.dumps(asdict(piece)))) for piece in after] == after
    assert str(tmp_path) not in repr(pin(tmp_path, path=f"{tmp_path}/x/*")[1])


def test_hashes_are_remembered_only_while_they_must_hold(tmp_path, monkeypatch):
    write(tmp_path, {f"d/{n}.jsonl": jsonl("a") for n in range(3)})
    store, hashed, real = Store(str(tmp_path / "store")), [], SourceFormat.identity
    monkeypatch.setattr(SourceFormat, "identity", lambda *a: hashed.append(a) or real(*a))
    monkeypatch.setattr(inventory, "SETTLED_SECONDS", 1e6)
    pin(tmp_path, store, identify=False, path="d")
    first = pin(tmp_path, store, path="d")[1]
    assert (len(hashed), store.sizes("seen")) == (3, {})
    monkeypatch.setattr(inventory, "SETTLED_SECONDS", -1)
    assert pin(tmp_path, store, path="d")[1] == pin(tmp_path, store, path="d")[1] == first
    assert (len(hashed), len(store.sizes("seen"))) == (6, 1)
    status = os.stat(file := tmp_path / "d/0.jsonl")
    while os.stat(file).st_ctime_ns == status.st_ctime_ns:
        file.write_bytes(jsonl("b"))
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert pin(tmp_path, store, path="d")[1].pieces[0].identity != first.pieces[0].identity


def test_folders_pass_over_what_is_not_data(tmp_path):
    others = ["README.md", ".a.jsonl", ".git/b.json", "store/c.json", "notes.txt", "logo.png"]
    write(tmp_path, dict.fromkeys(["a.jsonl", "x/b.jsonl", *others], jsonl("a")))
    write(tmp_path, {"croissant.json": b'{"name": "a"}'})
    (tmp_path / "x/loop").symlink_to(tmp_path)
    for path in (".", "**/*"):
        listing = pin(tmp_path, Store(str(tmp_path / "store")), path=path)[1]
        assert [piece.path for piece in listing.pieces] == ["a.jsonl", "x/b.jsonl"]
        assert listing.origin.plain() == {"croissant": {"name": "a"}}
        assert all(n in str(listing.findings.notes) for n in (".a.jsonl", "notes.txt", "logo.png"))
        assert "README" not in str(listing.findings.notes)
    assert paths(tmp_path, path="*.md", format="files") == ["README.md"]


def test_globs_lists_and_awkward_names(tmp_path):
    folder = tmp_path / "my [data]"
    write(folder, {"en/a.jsonl": jsonl("en"), "fr/a.jsonl": jsonl("fr"), "b[1].jsonl": jsonl("b")})
    both = ["en/a.jsonl", "fr/a.jsonl"]
    for path in ("*/a.jsonl", f"{folder}/*/*.jsonl", "??", ["fr", "en/*", "en/a.jsonl"], both):
        assert (paths(folder, path=path), read(folder, path=path).texts) == (both, ["en", "fr"])
    assert read(folder, path="b[1].jsonl").texts == ["b"]
    with pytest.raises(DataError, match=r"no data file matches .*en holds a\.jsonl"):
        pin(folder, path="en/*.parquet")
    write(folder, {"a.py": b""})
    with pytest.raises(RecipeError, match="Set `format:`"):
        pin(folder, path="a.py")


@pytest.mark.slow
def test_save_to_disk_gives_one_split_without_its_caches(tmp_path):
    from datasets import Dataset, DatasetDict

    splits = {name: Dataset.from_dict({"text": [name, "b"]}) for name in ("train", "test")}
    DatasetDict(splits).save_to_disk(tmp_path / "d")
    [shard] = (tmp_path / "d/train").glob("*.arrow")
    write(tmp_path, {"d/train/cache-1.arrow": shard.read_bytes()})
    assert read(tmp_path, path="d").texts == read(tmp_path, path="d/train").texts == ["train", "b"]
    assert read(tmp_path, path="d", split="test").texts == ["test", "b"]
    with pytest.raises(RecipeError, match="one of test, train"):
        pin(tmp_path, path="d", split="dev")


def test_raising_the_limit_only_adds_pieces_and_files_stay_prefixes(tmp_path, cut_every):
    cut_every(100)
    write(tmp_path, {f"{n}.jsonl": jsonl(*map(str, range(30))) for n in range(6)})
    before = set()
    for limit in (1, 250, 900, 2000):
        listing = pin(tmp_path, path=".", limit={"bytes": limit})[1]
        chosen = {(piece.path, piece.index) for piece in listing.pieces}
        assert limit <= sum(piece.size for piece in listing.pieces) < limit + 100
        assert all(index == 0 or (path, index - 1) in chosen for path, index in chosen)
        assert before < chosen and listing.available_bytes == 6 * 440
        before = chosen


def test_reading_settings_ignore_names_and_descriptions():
    plain = Source(path="a").reading()
    assert plain == Source(path="b", license="MIT", limit={"bytes": 1}).reading()
    assert plain != Source(path="a", keep={"n": {"min": 1}}).reading()


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "parquet", "files"])
def test_a_sample_estimates_the_whole(tmp_path, kind):
    rng = random.Random(0)
    texts = [rng.randbytes(rng.choice([20, 20, 20, 2000])).hex() for _ in range(6000)]
    if kind == "parquet":
        pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet")
    elif kind == "files":
        write(tmp_path, {f"{n}.md": text.encode() for n, text in enumerate(texts[:600])})
        texts = texts[:600]
    else:  # half of the bytes are not text, and lie in a few long rows
        data = jsonl(*texts[:3000], *[{"pad": "x" * 500_000}] * 12 * (kind == "jsonl"))
        data += jsonl(*texts[3000:])
        write(tmp_path, {f"a.{kind}": data if kind == "jsonl" else gzip.compress(data, 1)})
    corpus, listing = pin(tmp_path, path=".", **({"format": kind} if kind == "files" else {}))
    sample = sample_source(corpus, listing.pieces, listing.available_bytes // 8)
    estimate = sum(map(len, sample.documents)) * listing.available_bytes / sample.bytes_covered
    assert estimate == pytest.approx(sum(map(len, texts)), rel=0.1)
    assert len(sample.documents) < len(texts) / 4


def test_proposed_sources_read(tmp_path, monkeypatch):
    files = {
        "2020 Web.jsonl.gz": gzip.compress(jsonl({"id": "1", "meta": {"body": "long text"}})),
        "chat.jsonl": jsonl({"conversations": [{"from": "gpt", "value": "a"}]}),
        "x/chat.csv": b"instruction;input;output\ni;;o\n",
        "src/a.py": b"pass\n",
        "rows.dat": jsonl("a"),
    }
    write(tmp_path, files)
    monkeypatch.chdir(tmp_path)
    sources = propose_sources([name.removesuffix("/a.py") for name in files], tmp_path, Choice())
    assert sources.keys() == {"data_2020_web", "chat", "chat_2", "src", "rows"}
    assert sources["data_2020_web"] == {"path": "2020 Web.jsonl.gz", "text": "meta.body"}
    assert (sources["src"]["format"], sources["rows"]["format"]) == ("files", "jsonl")
    assert all(read(tmp_path, **settings).rows == [0] for settings in sources.values())

"""The Hub's limits, and repositories whose files are not simply their rows."""

import gzip
import io
import json
import random
from itertools import pairwise

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from werkzeug import Response

from tokassets.base.errors import DataError
from tokassets.sources import hub_file
from tokassets.sources.reader import PieceReader
from tokassets.tokenizers.freezing.revisions import resolve_revision
from tokassets_tests.servers.hub import serve_hub, waiting_on
from tokassets_tests.sources.sources import jsonl, pin, read, write

pytestmark = pytest.mark.slow

TEXTS = [random.Random(n).randbytes(500).hex() for n in range(3000)]
ROWS = jsonl(*TEXTS)


def parquet(rows_a_group=None, **columns):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer, row_group_size=rows_a_group, compression="none")
    return buffer.getvalue()


def card(**config):
    return f"---\nconfigs: {json.dumps([{'config_name': 'default', **config}])}\n---\n".encode()


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_a_stranger")
    with serve_hub(page_size=2) as hub, waiting_on(hub):
        yield hub


def read_as_a_worker(hub, folder, **settings):
    """The texts and the pieces. The Hub's records are of the reading alone."""
    corpus, listing = pin(folder, hub="me/web", files="a.*", **settings)
    hub.requests.clear()
    hub.served.clear()
    batches = [batch for piece in listing.pieces for batch in PieceReader(corpus, piece)]
    assert [path for _, path in hub.requests if "/resolve/" not in path] == []
    return [text for batch in batches for text in batch.documents], listing.pieces


@pytest.mark.parametrize(
    "step", ["/revision/", "auth-check", "/tree/", "cursor=2", "croissant", "yaml", "a.", "b."]
)
def test_a_source_waits_for_the_next_window_of_the_rate_limit(hub, tmp_path, monkeypatch, step):
    files = {".huggingface.yaml": b"{}", "a.jsonl": jsonl("a"), "b.jsonl": jsonl("b")}
    hub.add("me/web", files, gated=True, croissant={"name": "web"})
    monkeypatch.setenv("HF_TOKEN", hub.token)
    hub.spend_quota_before(step)
    content = read(tmp_path, hub="me/web")
    assert content.texts == ["a", "b"]
    assert content.readers[0].corpus.origin.croissant == {"name": "web"}
    assert 300 <= hub.now < 600


def test_a_tokenizers_revision_and_an_hf_address_wait_too(hub, tmp_path):
    hub.on_request = lambda request: (
        Response(json.dumps({"id": "me/model", "sha": "c" * 40}))
        if "/models/" in request.path
        else None
    )
    hub.spend_quota_before("/models/")
    assert resolve_revision("me/model", "main") == "c" * 40
    hub.add("me/web", {"a.jsonl": jsonl("a")})
    hub.spend_quota_before("/datasets/")
    assert read(tmp_path, path="hf://datasets/me/web/a.jsonl").texts == ["a"]
    assert hub.now >= 600


def test_a_source_of_more_pieces_than_a_window_allows_is_read_whole(hub, tmp_path, cut_every):
    cut_every(100_000)
    hub.quotas["resolvers"] = 3
    hub.add("me/web", {"a.jsonl": ROWS})
    assert read(tmp_path, hub="me/web", files="a.*").texts == TEXTS
    assert hub.now > 3000


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.jsonl", ROWS), ("a.jsonl.gz", gzip.compress(ROWS))],
    ids=["cut", "whole"],
)
def test_a_piece_of_text_takes_one_request(hub, tmp_path, cut_every, name, content):
    cut_every(1 << 20)
    hub.add("me/web", {name: content})
    texts, pieces = read_as_a_worker(hub, tmp_path)
    assert texts == TEXTS
    assert len(hub.requests) == len(pieces) == (3 if content is ROWS else 1)
    assert sum(stop - start for _, start, stop in hub.served) < 1.01 * len(content)


def test_a_line_that_runs_far_past_its_piece_is_read_whole(hub, tmp_path, cut_every):
    cut_every(200)
    texts = ["a", "b" * 5000, "c" * 150, "d" * 199, "e"]
    hub.add("me/web", {"a.jsonl": jsonl(*texts).rstrip()})
    assert read_as_a_worker(hub, tmp_path)[0] == texts


@pytest.mark.parametrize(
    ("most_passed", "template", "requests"),
    [
        (1 << 24, "{{ text }}{{ meta.body }}", 2),  # one a piece
        (1, "{{ text }}{{ meta.body }}", 4),  # one a column chunk
        (1 << 24, "{{ meta.body }}", 2),
    ],
)
def test_each_byte_of_parquet_is_fetched_once_and_only_if_its_column_is_used(
    hub, tmp_path, cut_every, monkeypatch, most_passed, template, requests
):
    cut_every(1 << 20)
    monkeypatch.setattr(hub_file, "_MOST_PASSED_BYTES", most_passed)
    bodies = TEXTS[::-1]
    content = parquet(1500, text=TEXTS, meta=[{"body": body} for body in bodies], unused=TEXTS)
    hub.add("me/web", {"a.parquet": content})
    texts, pieces = read_as_a_worker(hub, tmp_path, template=template)
    columns = template.count("{{")
    assert texts == [text * (columns - 1) + body for text, body in zip(TEXTS, bodies, strict=True)]
    assert (len(pieces), len(hub.served)) == (2, requests)
    ranges = sorted(span for _, *span in hub.served)
    assert all(stop <= start for (_, stop), (start, _) in pairwise(ranges))
    assert sum(stop - start for start, stop in ranges) < 1.01 * len(content) * columns / 3


@pytest.mark.parametrize("fault", ["breaks", "ends early", "ignores ranges"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_faulty_server_loses_and_repeats_no_byte(hub, tmp_path, cut_every, name, fault):
    cut_every(1 << 20)
    content = ROWS if name == "a.jsonl" else parquet(1500, text=TEXTS)
    hub.add("me/web", {name: content})
    spoilt = []

    def spoil(request, response):
        if not request.path.startswith("/cdn/"):
            return response
        spoilt.append(request)
        if fault == "ignores ranges":
            return Response(content)
        span = response.content_range
        part = content[span.start : span.stop][:400_000]
        length = span.stop - span.start if fault == "breaks" else len(part)
        headers = {"Content-Range": span.to_header(), "Content-Length": length}
        return Response(iter([part]), 206, headers)

    hub.on_response = spoil
    assert read(tmp_path, hub="me/web", files=name).texts == TEXTS
    assert spoilt


def rows_of_datasets(folder, files, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    write(folder / "web", files)
    loaded = datasets.load_dataset(str(folder / "web"), cache_dir=str(folder / "cache"))
    return list(loaded["train"]["text"])


SPLITS = b"""configs:
- config_name: default
  data_files: [{split: train, path: one.jsonl}, {split: test, path: two.jsonl}]
"""
ONE_AND_TWO = {"one.jsonl": jsonl("a", "b"), "two.jsonl": jsonl("held out")}
LIKE_DATASETS = {
    "a copy": {"train.parquet": parquet(text=["a", "b"]), "train.jsonl": jsonl("a", "b")},
    "a copy of the commoner": {
        "all.parquet": parquet(text=["a", "b"]),
        "0.jsonl.gz": gzip.compress(jsonl("a")),
        "1.jsonl.gz": gzip.compress(jsonl("b")),
    },
    "splits beside the card": {".huggingface.yaml": SPLITS, **ONE_AND_TWO},
    "splits over the card's": {
        ".huggingface.yaml": SPLITS,
        "README.md": card(data_files="*.jsonl"),
        **ONE_AND_TWO,
    },
    "harmless settings": {
        "README.md": card(data_files="a.csv", sep=";", header=0, chunksize=5, colour="red"),
        "a.csv": b"id;text\n1;a\n2;b\n",
    },
}


@pytest.mark.parametrize("files", LIKE_DATASETS.values(), ids=LIKE_DATASETS)
def test_a_repository_gives_the_rows_that_datasets_gives(hub, tmp_path, monkeypatch, files):
    hub.add("me/web", files)
    assert read(tmp_path, hub="me/web").texts == ["a", "b"]
    assert rows_of_datasets(tmp_path, files, monkeypatch) == ["a", "b"]


def test_a_copy_that_is_passed_over_is_named(hub, tmp_path):
    hub.add("me/web", LIKE_DATASETS["a copy"])
    [note] = pin(tmp_path, hub="me/web")[1].findings.notes
    assert "only the parquet files: train.jsonl" in note


REFUSED = {
    r"loading script, web\.py.*`files:`": {"web.py": b"", "urls/train.txt": b"http://a/b\n"},
    r"several formats in split 'train': train\.jsonl, train\.parquet": {
        "README.md": card(data_files="train.*"),
        **LIKE_DATASETS["a copy"],
    },
    "several formats": {"0.txt": b"a\n", "1.txt": b"b\n", "stats.json": b'{"text": 2}'},
    r"\.huggingface\.yaml that cannot be read": {".huggingface.yaml": b"[a", **ONE_AND_TWO},
    "`field: 'data'`.*`files:` and set `rows: data`": {
        "README.md": card(field="data"),
        "a.json": b'{"text": "v1", "data": [{"text": "a"}]}',
    },
    r"`files:` and set `columns: \['id', 'text'\]`, `quoting: false`": {
        "README.md": card(column_names=["id", "text"], quoting=3, sep="\t"),
        "a.tsv": b'1\t"a\n',
    },
    "`sep: '~'`": {"README.md": card(sep="~"), "a.csv": b"id~text\n1~a\n"},
    r"`sep: '\\t'`.*`format: tsv`": {"README.md": card(sep="\t"), "a.csv": b"text\nyes,\n"},
    "`skiprows: 1`": {"README.md": card(skiprows=1), "a.csv": b"text\ntext\na\n"},
    "`filters: .*`keep:`": {
        "README.md": card(filters=[["text", "==", "a"]]),
        "a.parquet": parquet(text=["a", "b"]),
    },
    "`sample_by: 'document'`.*`format: files`": {
        "README.md": card(sample_by="document"),
        "a.txt": b"a\nb\n",
    },
    "`encoding: latin-1`": {"README.md": card(encoding="latin-1"), "a.txt": b"\xc3\xa9\n"},
}


@pytest.mark.parametrize(("message", "files"), REFUSED.items(), ids=range(len(REFUSED)))
def test_a_repository_that_datasets_reads_otherwise_is_refused(hub, tmp_path, message, files):
    hub.add("me/web", files)
    with pytest.raises(DataError, match=message):
        pin(tmp_path, hub="me/web")
    assert pin(tmp_path, hub="me/web", files=list(files)[-1])[1].pieces


@pytest.mark.parametrize(
    ("files", "settings", "text"),
    [
        ({"README.md": card(sample_by="document"), "a.txt": b"a\nb"}, {"format": "files"}, "a\nb"),
        ({"README.md": card(encoding="latin-1"), "a.txt": b"\xe9"}, {"encoding": "latin1"}, "é"),
        ({"README.md": card(data_files="a.jsonl"), "a.jsonl": jsonl("a"), "web.py": b""}, {}, "a"),
        ({"README.md": card(field="d"), "a.json": b'{"d": [{"text": "a"}]}'}, {"rows": "d"}, "a"),
        (
            {"README.md": card(names=["n", "text"], header=None, quoting=3), "a.tsv": b'1\t"a\n'},
            {"columns": ["n", "text"], "quoting": False},
            '"a',
        ),
        ({"a.jsonl": jsonl("a"), "notes.txt": b"b", "LICENSE.txt": b"c"}, {}, "a"),
    ],
)
def test_a_card_that_the_recipe_agrees_with_is_no_obstacle(hub, tmp_path, files, settings, text):
    hub.add("me/web", files)
    assert read(tmp_path, hub="me/web", **settings).texts == [text]

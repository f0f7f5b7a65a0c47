import gzip
import io
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from werkzeug import Request, Response
from werkzeug.serving import make_server

from tokassets.base.errors import DataError, RecipeError, TokassetsError
from tokassets.sources.reader import PieceReader
from tokassets_tests.servers.hub import serve_hub
from tokassets_tests.servers.s3 import serve_s3
from tokassets_tests.sources.sources import jsonl, pin, read

pytestmark = pytest.mark.slow

TEXTS = [f"row {n}" for n in range(40)]
CARD = b"""---
license: mit
configs:
- config_name: en
  data_files:
  - {split: train, path: "en/train-*"}
  - {split: test, path: en/test.jsonl}
- config_name: fr
  data_dir: fr
---
Rows.
"""


def three_formats():
    buffer = io.BytesIO()
    pq.write_table(pa.table({"text": TEXTS}), buffer, row_group_size=10)
    data = jsonl(*TEXTS)
    return {"a.jsonl": data, "b.jsonl.gz": gzip.compress(data), "c.parquet": buffer.getvalue()}


@pytest.fixture(autouse=True)
def small_pieces_and_short_waits(monkeypatch, cut_every):
    monkeypatch.setenv("TOKASSETS_RETRY_SECONDS", "0.001")
    cut_every(200)


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_a_stranger")
    with serve_hub(page_size=2) as hub:
        yield hub


def test_hub_configs_splits_and_commits(hub, tmp_path):
    files = {f"en/train-{name}": content for name, content in three_formats().items()}
    files["en/c.parquet"] = files.pop("en/train-c.parquet")
    files |= {"README.md": CARD, "en/test.jsonl": jsonl("test"), "fr/train.jsonl": jsonl("fr")}
    repository = hub.add("me/web", files, croissant={"name": "web"})
    assert read(tmp_path, hub="me/web", config="en").texts == TEXTS * 2
    assert read(tmp_path, hub="me/web", files=["en/train-*", "en/c.*"]).texts == TEXTS * 3
    assert read(tmp_path, hub="me/web", config="en", split="test").texts == ["test"]
    assert read(tmp_path, hub="me/web", files="fr/*").texts == ["fr"]
    corpus, listing = pin(tmp_path, hub="me/web", config="fr")
    assert listing.origin.plain() == {
        "hub": "me/web",
        "revision": repository.head,
        "config": "fr",
        "split": "train",
        "license": "mit",
        "description": "Rows.",
        "url": f"{hub.endpoint}/datasets/me/web",
        "creator": "me",
        "croissant": {"name": "web"},
    }
    repository.commit({**files, "fr/train.jsonl": jsonl("nouveau")})
    assert [batch.documents for batch in PieceReader(corpus, listing.pieces[0])] == [["fr"]]
    assert pin(tmp_path, hub="me/web", config="fr")[1].pieces != listing.pieces
    for settings, error, message in [
        ({}, RecipeError, "one of en, fr"),
        ({"config": "en", "split": "dev"}, RecipeError, "one of train, test"),
        ({"revision": "v9"}, DataError, "no revision 'v9'"),
        ({"files": "de/*"}, DataError, "Mend `files`"),
        ({"hub": "me/other"}, DataError, "not a data set on the Hub"),
    ]:
        with pytest.raises(error, match=message):
            pin(tmp_path, **{"hub": "me/web", **settings})


def test_a_busy_hub_with_paged_listings_loses_nothing(hub, tmp_path):
    hub.add("me/web", {f"data/train-{n}.jsonl": jsonl(str(n)) for n in range(7)})
    for part, times in [("/revision/", 2), ("/tree/", 2), ("cursor=4", 1), ("/resolve/", 1)]:
        hub.throttle(part, times)
    assert read(tmp_path, hub="me/web").texts == list("0123456")


def test_a_gated_set_needs_a_token(hub, tmp_path, monkeypatch):
    hub.add("me/web", {"a.jsonl": jsonl("a")}, gated=True)
    with pytest.raises(DataError, match=r"is gated.*HF_TOKEN"):
        pin(tmp_path, hub="me/web")
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert read(tmp_path, hub="me/web").texts == ["a"]
    assert hub.token not in repr(pin(tmp_path, hub="me/web"))


def test_s3(tmp_path, monkeypatch):
    with serve_s3() as s3:
        for name, value in s3.env.items():
            monkeypatch.setenv(name, value)
        for name, content in three_formats().items():
            s3.client().put_object(Bucket="bucket", Key=f"web/{name}", Body=content)
        assert read(tmp_path, path="s3://bucket/web").texts == TEXTS * 3
        s3.requests.clear()
        corpus, listing = pin(tmp_path, path="s3://bucket/web/*.gz")
        assert ("GET", "/bucket/web/b.jsonl.gz") not in s3.requests
        assert "dummy" not in repr(listing)
        s3.client().put_object(Bucket="bucket", Key="web/b.jsonl.gz", Body=gzip.compress(b""))
        with pytest.raises(DataError, match="changed since it was listed"):
            list(PieceReader(corpus, listing.pieces[0]))
        with pytest.raises(DataError, match=r"holds a\.jsonl"):
            pin(tmp_path, path="s3://bucket/web/*.csv")


@pytest.mark.parametrize("plain", [True, False], ids=["no ranges or tags", "ranges and tags"])
def test_http_and_its_credentials(tmp_path, monkeypatch, plain):
    files = {**three_formats(), "bad.jsonl": b"{oops\n"}
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    @Request.application
    def answer(request):
        if request.path[1:] not in files:
            return Response(status=503 if "busy" in request.path else 404)
        response = Response(content := files[request.path[1:]])
        if plain:
            return response
        response.add_etag()
        return response.make_conditional(request, True, len(content))

    server = make_server("127.0.0.1", 0, answer, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    url = f"http://me:secret@127.0.0.1:{server.server_port}/{{}}?signature=secret".format
    try:
        urls = [url(name) for name in three_formats()]
        assert read(tmp_path, path=urls).texts == TEXTS * 3
        listing = pin(tmp_path, path=urls)[1]
        assert "secret" not in repr(listing) and (len(listing.pieces) == 3) == plain
        for name, message in [("bad", "line 1"), ("gone", "404"), ("busy", "Gave up")]:
            with pytest.raises(TokassetsError, match=message) as caught:
                read(tmp_path, path=url(f"{name}.jsonl"))
            assert "secret" not in str(caught.value)
    finally:
        server.shutdown()

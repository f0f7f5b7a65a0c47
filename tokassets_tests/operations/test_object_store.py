"""S3 for sources, the store and `to:`, against a real server."""

import shutil
from urllib.parse import unquote

import pytest

from tokassets.base.errors import DataError, TokassetsError
from tokassets.commands.gc import collect
from tokassets.store.files import Store
from tokassets_tests.kit import SHORTEST, pieces_tokenized, texts, warnings_of
from tokassets_tests.operations.rig import PIECES, data_of, every_stage, exported

pytestmark = pytest.mark.slow
STORE = "s3://bucket/store"


@pytest.fixture(autouse=True)
def frozen_tokenizer(project, s3):
    s3.upload(project.folder, "store/tokenizers/**/*.*", "store/seen/**/*.json", to="bucket")


def test_sources_store_and_destination_on_s3_give_the_local_bytes(full, undisturbed, s3):
    s3.upload(full.folder, "data/*", "chats/*", to="corpus")
    shutil.rmtree(full.folder / "data")
    recipe = every_stage("s3://corpus")
    recipe["exports"]["train"]["to"] = "s3://other/place"
    recipe["exports"]["blocks"]["to"] = "nearby"
    full.write_recipe(**recipe, store=STORE)
    assert pieces_tokenized(full.build()) == PIECES
    assert full.path("megatron/train").startswith("s3://other/place/")
    assert full.path("jsonl/blocks").parent == full.folder / "nearby"
    assert exported(full) == undisturbed
    s3.requests.clear()
    assert pieces_tokenized(full.build("megatron/train")) == 0
    assert {path.split("/")[3] for verb, path in s3.requests if verb == "PUT"} == {"leases"}


def test_the_ways_of_a_large_build_give_the_same_bytes(full, undisturbed, monkeypatch):
    """Every shuffle has its second level, and the relay serves a local store too."""
    monkeypatch.setattr("tokassets.compute.shuffle.MOST_UNMERGED_TASKS", 1)
    monkeypatch.setattr("tokassets.compute.shuffle.TASK_RECORDS", (40, 40))
    monkeypatch.setattr("tokassets.exports.folder.MOST_DOCUMENTS_IN_PLACE", 0)
    monkeypatch.setattr("tokassets.exports.relayed_tokens._GROUP_BYTES", (1, 1))
    full.build("mixture/text")
    shard = min(full.folder.glob("store/shards/*/*.shard"))
    shard.write_bytes(b"\xff" + shard.read_bytes()[1:])
    assert "was damaged or missing, and was rebuilt" in "".join(warnings_of(full.build()))
    assert exported(full) == undisturbed


def test_an_exports_requests_do_not_grow_with_its_documents(project, s3, monkeypatch):
    monkeypatch.setattr(
        "tokassets.exports.relayed_tokens._GROUP_BYTES", (1, 1)
    )  # a group for each shard
    counts = []
    for documents, length in ((20, 2000), (2000, 20)):
        for number in range(3):
            project.write_rows(f"data/{number}.jsonl", texts(number, documents, length, length))
        project.write_recipe(**SHORTEST)
        project.build()
        local = data_of(project, "megatron/train")
        project.write_recipe(**SHORTEST, store=STORE)
        project.build("mixture/all")
        s3.requests.clear()
        project.build()
        reads = [path for verb, path in s3.requests if verb == "GET"]
        counts.append([sum(kind in path for path in reads) for kind in (".shard", ".partial")])
        assert data_of(project, "megatron/train") == local
    assert counts[0] == counts[1]
    assert counts[0][0] == 3


def test_short_outages_are_waited_out_and_a_long_one_loses_nothing(project, s3, monkeypatch):
    monkeypatch.setenv("TOKASSETS_RETRY_SECONDS", "0")
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    for number in range(3):
        project.write_rows(f"data/{number}.jsonl", texts(number, 30))
    project.write_recipe(**SHORTEST)
    project.build()
    local = data_of(project, "megatron/train")
    s3.upload(project.folder, "data/*", to="corpus")
    project.write_recipe(
        **SHORTEST | {"sources": {"web": {"path": "s3://corpus/data/*.jsonl"}}}, store=STORE
    )

    def fail_from_the_third_shard(environ):
        if len({path for verb, path in s3.requests if verb == "PUT" and ".shard" in path}) == 3:
            s3.pause()

    s3.on_request = fail_from_the_third_shard
    with pytest.raises(TokassetsError, match=r"Gave up writing shards/.* Finished work is kept"):
        project.build()
    failed = set()

    def fail_each_request_once(environ):
        request = (*s3.requests[-1], environ["QUERY_STRING"])
        statuses = ("503 Service Unavailable", "502 Bad Gateway", "500 Internal Server Error")
        s3.resume() if request in failed else s3.pause(statuses[len(failed) % 3])
        failed.add(request)

    s3.on_request = fail_each_request_once
    assert pieces_tokenized(project.build()) == 1
    assert data_of(project, "megatron/train") == local


def test_a_folder_whose_listing_fails_is_not_left_out(project, s3):
    for name in "ab":
        project.write_rows(f"data/{name}/part.jsonl", [name])
    s3.upload(project.folder, "data/*/*", to="corpus")
    project.write_recipe(sources={"web": {"path": "s3://corpus/data/*/*.jsonl"}})

    def fail_one_folder(environ):
        is_b = "prefix=data/b" in unquote(environ["QUERY_STRING"])
        s3.pause("502 Bad Gateway") if is_b else s3.resume()

    s3.on_request = fail_one_folder
    with pytest.raises(TokassetsError, match="Gave up listing source 'web'"):
        project.build("raw/web")


def test_damaged_shards_on_s3_are_rebuilt_and_outdated_ones_collected(project):
    for number in range(3):
        project.write_rows(f"data/{number}.jsonl", texts(number, 30, 3000, 4000))
    project.write_recipe(**SHORTEST, store=STORE)
    project.build()
    store, before = Store(STORE), data_of(project, "megatron/train")
    shards = {f"shards/{name}": store.read(f"shards/{name}") for name in store.sizes("shards")}
    flipped, emptied, missing = shards
    store.write(flipped, shards[flipped][:99] + b"\xff" + shards[flipped][100:])
    store.write(emptied, b"")
    store.remove(missing)
    store.remove_folder("exports")
    assert pieces_tokenized(project.build()) == 3
    assert data_of(project, "megatron/train") == before
    (project.folder / "data/0.jsonl").unlink()
    project.build()
    collect(project.graph(), delete=True, days=0, products=True)
    assert len(store.sizes("shards")) == 2
    assert not any(
        s.built for outcome in project.build().values() for s in outcome.tallies.values()
    )


def test_missing_credentials_and_a_missing_bucket_get_a_message(project, monkeypatch, tmp_path):
    project.write_rows("data/a.jsonl", ["text"])
    project.write_recipe(**SHORTEST, store="s3://absent/store")
    with pytest.raises(TokassetsError, match="bucket does not exist"):
        project.build()
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("s3fs.S3FileSystem.cachable", False)
    project.write_recipe(**SHORTEST, store="s3://bucket/unsigned")
    with pytest.raises(TokassetsError, match=r"Unable to locate credentials.*AWS_ACCESS_KEY_ID"):
        project.build()


def test_credentials_reach_no_manifest_log_or_dagster_record(project, s3, monkeypatch, capfd):
    project.write_rows("data/a.jsonl", texts(1, 20))
    s3.upload(project.folder, "data/*", to="corpus")
    link = s3.client().generate_presigned_url(
        "get_object", {"Bucket": "corpus", "Key": "data/a.jsonl"}
    )
    s3.client().put_object_acl(Bucket="corpus", Key="data/a.jsonl", ACL="public-read")
    monkeypatch.setenv("DAGSTER_HOME", str(project.folder / ".tokassets"))
    secrets = [s3.env["AWS_ACCESS_KEY_ID"], s3.env["AWS_SECRET_ACCESS_KEY"], "Signature="]
    assert secrets[0] in link
    recipe = SHORTEST | {"sources": {"web": {"path": [link, "s3://corpus/data/*.jsonl"]}}}
    project.write_recipe(**recipe, store=STORE, compute={"workers": 1})
    said = project.command("build", "--json") + project.command("status")
    assert '"pieces_tokenized": 2' in said
    s3.client().put_object(
        Bucket="corpus", Key="data/a.jsonl", Body=b'{"text": oops}\n', ACL="public-read"
    )
    with pytest.raises(TokassetsError, match="line 1") as failure:
        project.command("build")
    store = Store(STORE)
    places = {name: store.read(name) for name in store.sizes("")}
    recorded = [file for file in (project.folder / ".tokassets").rglob("*") if file.is_file()]
    places |= {str(file): file.read_bytes() for file in recorded}
    assert any(b"line 1" in places[str(file)] for file in recorded)
    places["output"] = "".join([said, str(failure.value), *capfd.readouterr()]).encode()
    assert not [(n, s) for n, content in places.items() for s in secrets if s.encode() in content]


def test_a_collection_that_s3_refuses_fails(project, s3):
    for seed in (1, 2):
        project.write_rows("data/a.jsonl", texts(seed, 5))
        project.write_recipe(**SHORTEST, store="s3://bucket/store")
        project.build()
    answer = s3._moto

    def refuse_deletions(environ, start_response):
        """S3 answers a refused deletion of several objects with 200, and a list of errors."""
        if not environ["QUERY_STRING"].startswith("delete"):
            return answer(environ, start_response)
        environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
        start_response("200 OK", [("Content-Type", "application/xml")])
        return [b"<DeleteResult><Error><Code>AccessDenied</Code></Error></DeleteResult>"]

    s3._moto = refuse_deletions
    with pytest.raises(DataError, match="could not be deleted"):
        project.command("gc", "--older-than", 0, "--yes", "--exports")

"""The trainers' formats, written by a Dask worker to a store on S3."""

import pytest

from tokassets.commands.verify import verify_key
from tokassets.compute.pool import InlinePool
from tokassets_tests.exports.trainers import write_project
from tokassets_tests.servers.cluster import serve_cluster

pytestmark = pytest.mark.slow
EXPORTS = [
    *((format, "docs") for format in ("nanotron", "llmc", "litdata")),
    *((format, "chats") for format in ("olmo", "mds")),
    ("megatron_sft", "padded"),
]


def files_of(outcome):
    """By their checksums. The Croissant has the day in it."""
    return {name: own for name, own in outcome.manifest.files.items() if name != "croissant.json"}


def test_they_are_the_local_bytes(project, s3, tmp_path):
    keys = write_project(project, EXPORTS, partitions=1)
    local = project.build(*keys)
    upstream = ("seen", "tokenizers", "raw", "shards", "tokens", "mixtures", "packings")
    s3.upload(project.folder, *(f"store/{kind}/**/*.*" for kind in upstream), to="bucket")
    with serve_cluster(tmp_path) as cluster:
        cluster.add_worker()
        places = {"store": "s3://bucket/store", "compute": {"dask": cluster.address}}
        write_project(project, EXPORTS, partitions=1, **places)
        remote = project.build(*keys)
    graph = project.graph()
    for key in keys:
        assert files_of(remote[key]) == files_of(local[key])
        assert verify_key(graph, key, InlinePool()).problems == []
        lines = graph.stage(key).usage(remote[key].manifest)
        assert f"s3://bucket/store/{remote[key].manifest.folder}" in "".join(lines)

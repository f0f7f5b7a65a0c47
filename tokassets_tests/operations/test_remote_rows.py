"""A `rows` export from sources and a store on S3."""

import pytest

from tokassets.store.files import Store
from tokassets_tests.kit import texts

pytestmark = pytest.mark.slow


def test_it_has_the_local_bytes_and_leaves_no_scratch(project, s3):
    for number in range(2):
        rows = [{"text": text, "n": n} for n, text in enumerate(texts(number, 20))]
        project.write_rows(f"data/{number}.jsonl", rows)
    s3.upload(project.folder, "store/tokenizers/**/*.*", "store/seen/**/*.json", to="bucket")
    s3.upload(project.folder, "data/*", to="corpus")
    found = []
    for root, store in (("", "store"), ("s3://corpus/", "s3://bucket/store")):
        project.write_recipe(
            sources={"web": {"path": f"{root}data/*.jsonl"}},
            mixtures={"m": {"sources": ["web"]}},
            exports={"r": {"from": "m", "format": "rows"}},
            partitions=2,
            store=store,
        )
        project.build()
        folder = Store(str(project.path("rows/r")))
        found.append({name: folder.read(f"data/{name}") for name in folder.sizes("data")})
    assert found[0] == found[1] and len(found[0]) == 2
    assert not Store("s3://bucket/store").sizes(".partial")

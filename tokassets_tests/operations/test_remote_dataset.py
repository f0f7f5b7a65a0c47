"""`open_dataset` on a store on S3."""

import pytest

from tokassets.base.errors import DataError
from tokassets.reading import ahead
from tokassets.store.files import Store
from tokassets_tests.mixtures.pools import Built, documents, mix

pytestmark = pytest.mark.slow


def uploaded(s3, folder, lengths):
    local = mix(folder, {"a": documents(0, lengths)}, piece=len(lengths) // 2).pack(500)
    s3.upload(folder, "*/*/*.*", to="bucket")
    return local, Built(Store("s3://bucket"), local.manifest)


def test_requests_do_not_grow_with_the_spans(tmp_path, s3):
    counts = []
    for count in (4, 2000):
        local, remote = uploaded(s3, tmp_path / str(count), [20_000 // count] * count)
        s3.requests.clear()
        assert remote.ids(epoch=1) == local.ids(epoch=1)
        counts.append(len(s3.requests))
    assert counts[0] == counts[1] < 20


def test_what_finds_no_room_is_read_too_and_all_is_checked(tmp_path, s3, monkeypatch):
    monkeypatch.setattr(ahead, "_DOWNLOAD_BYTES", 30_000)
    monkeypatch.setattr(ahead, "_CACHE_BYTES", 70_000)
    local, remote = uploaded(s3, tmp_path, [2500] * 8)
    assert remote.ids() == local.ids()
    for pattern in ("shards/*/*", "packings/*/train_00000.spans"):
        for file in tmp_path.glob(pattern):
            file.write_bytes(b"\xff" + file.read_bytes()[1:])
        s3.upload(tmp_path, pattern, to="bucket")
        with pytest.raises(DataError, match=f"{file.suffix} is damaged"):
            remote.ids()

"""Inputs that change under a build, and shards that rot."""

import os
import shutil

import pytest

from tokassets.base.errors import DataError
from tokassets.sources.reader import PieceReader
from tokassets_tests.kit import EOS, SHORTEST, pieces_tokenized, read_megatron, texts
from tokassets_tests.operations.rig import exported, shards_of

pytestmark = pytest.mark.slow

CHANGES = {
    "same size": lambda content: content.replace(b"1.2999 ", b"1,2999 "),
    "appended": lambda content: content + b'{"text": "more"}\n',
    "cut": lambda content: content[:-9],
}
DAMAGE = {
    "an id": lambda file: overwrite(file, 40),
    "the footer": lambda file: overwrite(file, -40),
    "cut short": lambda file: os.truncate(file, 1000),
    "emptied": lambda file: os.truncate(file, 0),
    "deleted": os.unlink,
}


def overwrite(file, place):
    content = bytearray(file.read_bytes())
    content[place] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changes_while_it_is_read_is_noticed(project, monkeypatch, change):
    file = project.write_rows("data/a.jsonl", texts(1, 1) * 20_000 + texts(1, 3000)[-1:])
    project.write_recipe(**SHORTEST)
    before, stat, records = file.read_bytes(), file.stat(), PieceReader.records

    def changing(reader):
        rows = records(reader)
        yield next(rows)
        file.write_bytes(CHANGES[change](before))
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        yield from rows

    with monkeypatch.context() as patch:
        patch.setattr(PieceReader, "records", changing)
        with pytest.raises(DataError, match=r"a\.jsonl: .*changed"):
            project.build()
    assert not shards_of(project)


def test_a_file_that_changes_stops_the_run_that_pinned_it_and_a_later_run_pins_it_again(project):
    project.write_rows("data/a.jsonl", ["old"])
    project.write_recipe(**SHORTEST)
    with project.runner() as run:
        run.build("tokenizer/bytes")
        run.build("raw/web")
        project.write_rows("data/a.jsonl", ["new"])
        with pytest.raises(DataError, match="changed"):
            run.build("tokens/bytes/web")
    with project.runner() as run:
        for key in ("tokens/bytes/web", "mixture/all", "megatron/train"):
            run.build(key)
    assert read_megatron(project.path("megatron/train")) == [[*b"new", EOS]]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_shard_is_rebuilt_before_it_is_exported(full, undisturbed, damage):
    full.build("packed/fixed", "packed/binned")
    DAMAGE[damage](max(full.folder.glob("store/shards/*/*"), key=os.path.getsize))
    assert pieces_tokenized(full.build()) == 1
    assert exported(full) == undisturbed


@pytest.mark.parametrize("files", ["mixtures/*/*.documents", "packings/*/*", "exports/*/*/*.bin"])
def test_damaged_indexes_and_short_exports_are_rebuilt(full, undisturbed, files):
    full.build()
    found = [file for file in full.folder.glob(f"store/{files}") if file.name != "manifest.json"]
    assert found
    for file in found:
        os.truncate(file, 10) if file.suffix == ".bin" else overwrite(file, 0)
    if "exports" not in files:
        shutil.rmtree(full.folder / "store/exports")
    assert pieces_tokenized(full.build()) == 0
    assert exported(full) == undisturbed

import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tokassets.base.errors import TransientError
from tokassets.compute.pool import InlinePool
from tokassets.store.files import Store
from tokassets.tokenizers import stage, user_cache
from tokassets.tokenizers.engines.admission import Finding
from tokassets.tokenizers.freezing import published
from tokassets.tokenizers.frozen import Frozen, Tokenizer
from tokassets.tokenizers.user_cache import CACHE_VARIABLE, cached, keep


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def in_a_new_store(tiny_file, tmp_path, monkeypatch):
    """Gives what a new store holds of a tokenizer, its engine, and the work that it took."""
    work = set()

    class Here(InlinePool):
        def start(self, task, items):
            work.add("frozen")
            return super().start(published.load, items)

    monkeypatch.setattr(stage, "LocalPool", lambda workers: Here())
    monkeypatch.setattr(stage, "probe_part", lambda *_: work.add("probed") or Finding(1))

    def build(path=tiny_file, **settings):
        work.clear()
        shutil.rmtree(tmp_path / "store", ignore_errors=True)
        store, named = Store(str(tmp_path / "store")), Tokenizer(path=str(path), **settings)
        manifest, _ = stage.freeze(stage.request_for(named, tmp_path), store)
        engine = stage.admit_engine(Frozen.of(store, manifest), named, InlinePool())
        return ({name: store.read(name) for name in store.sizes("")}, engine), set(work)

    return build


@pytest.mark.slow
def test_the_next_store_gets_the_same_for_no_work_unless_it_is_damaged(in_a_new_store, folder):
    first, work = in_a_new_store()
    assert work == {"frozen", "probed"}
    assert in_a_new_store() == (first, set())
    for entry in folder.glob("*/*"):
        content = entry.read_bytes()
        entry.write_bytes(content.replace(b"eom_id", b"eom_ix").replace(b":true", b":false"))
    assert in_a_new_store() == (first, work)
    assert in_a_new_store() == (first, set())


@pytest.mark.slow
def test_what_may_change_the_result_is_not_taken_from_it(in_a_new_store, tiny_file, monkeypatch):
    both = in_a_new_store()[1]
    assert in_a_new_store(add_tokens=["<new>"])[1] == both
    assert in_a_new_store(shutil.copy(tiny_file, tiny_file.with_stem("other")))[1] == {"frozen"}
    tiny_file.write_text(tiny_file.read_text("utf-8").replace("eom_id", "eom_ix"), "utf-8")
    assert in_a_new_store()[1] == both
    monkeypatch.setattr(user_cache, "_installation", lambda: "upgraded")
    assert in_a_new_store()[1] == both


def test_a_file_that_changes_while_it_is_read_is_not_remembered(
    in_a_new_store, tiny_file, folder, monkeypatch
):
    monkeypatch.setattr(published, "load", lambda request: tiny_file.write_text("{}"))
    with pytest.raises(TransientError, match="changed while it was read"):
        in_a_new_store()
    assert not folder.exists()


def test_an_entry_that_is_cut_altered_or_misplaced_is_none(folder):
    keep("a", [1, 2, 3])
    [entry] = folder.glob("*/a")
    content, rng = entry.read_bytes(), random.Random(0)
    shutil.copy(entry, entry.with_name("b"))
    assert (cached("a", list), cached("b", list)) == ([1, 2, 3], None)
    for place in range(len(content)):
        other = bytes([content[place] ^ rng.randrange(1, 256)])
        for damaged in (content[:place], content[:place] + other + content[place + 1 :]):
            entry.write_bytes(damaged)
            assert cached("a", list) is None


def test_a_reader_among_writers_sees_whole_entries():
    def turn(number):
        keep("a", [number] * 5000)
        return cached("a", list)

    with ThreadPoolExecutor(4) as threads:
        assert all(seen == seen[:1] * 5000 for seen in threads.map(turn, range(40)))


def test_a_cache_that_cannot_be_written_is_no_error(folder):
    folder.write_text("a file, which stops even root")
    keep("a", [1])
    assert cached("a", list) is None


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ["home/.cache/tokassets"]),
        ({"XDG_CACHE_HOME": "~/xdg"}, ["home/xdg/tokassets"]),
        ({"XDG_CACHE_HOME": "~/xdg", CACHE_VARIABLE: "mine"}, ["mine"]),
        ({CACHE_VARIABLE: "off"}, []),
    ],
)
def test_where_it_is(tmp_path, monkeypatch, variables, expected):
    monkeypatch.chdir(tmp_path)
    unset = {"HOME": str(tmp_path / "home"), "XDG_CACHE_HOME": "", CACHE_VARIABLE: ""}
    for name, value in (unset | variables).items():
        monkeypatch.setenv(name, value)
    keep("a", [1])
    assert [str(entry.parents[1]) for entry in Path().rglob("a")] == expected

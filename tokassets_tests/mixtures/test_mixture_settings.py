"""Each setting of a mixture, from raw files to rows."""

from collections import Counter

import pytest

from tokassets.base.errors import DataError, RecipeError
from tokassets.store.manifest import Amount
from tokassets_tests.kit import BOS, EOS, PAD, chat, read_megatron, texts
from tokassets_tests.mixtures.pools import buckets


def build(project, files, others=None, **settings):
    sources = {}
    for name, rows in files.items():
        project.write_rows(f"{name}.jsonl", rows)
        sources[name] = {"path": f"{name}.jsonl"}
        sources[name] |= {"chat": "messages"} if isinstance(rows[0], dict) else {}
    if "buckets" not in settings:
        settings.setdefault("sources", list(files))
    project.write_recipe(sources=sources, mixtures={"m": settings} | (others or {}))
    return project.build()["mixture/m"].manifest


def read(project, key="mixture/m", split="train"):
    return [bytes(ids[:-1]).decode() for ids in project.ids(key, split)]


def test_a_golden_order(project):
    files = {"a": [f"a{n}" + "." * (n % 4) for n in range(12)], "b": ["b0", "b1.", "b2..", "b3"]}
    build(
        project,
        files,
        buckets=buckets(2, a=3, b=2),
        size=50,
        holdout=10,
        seed=42,
        accept="missed_target",
    )
    assert " ".join(read(project)) == "a2.. b2.. a1. b0 a11... b3 a8 b0 a10.. b2.. a6.."
    assert " ".join(read(project, split="validation")) == "a0 b1. a4"


def test_unshuffled_is_sources_as_listed_then_files_by_path_then_rows(project):
    project.write_rows("z/2.jsonl", ["c", "d"])
    project.write_rows("z/1.jsonl", ["b", "a"])
    project.write_rows("a.jsonl", ["f", "e"])
    sources = {"a": {"path": "a.jsonl"}, "z": {"path": "z"}}
    mixture = {"sources": ["z", "a"], "shuffle": False}
    project.write_recipe(sources=sources, mixtures={"m": mixture}, partitions=3)
    project.build()
    assert read(project) == list("bacdfe")
    assert project.ids("mixture/m", epoch=2) == project.ids("mixture/m")


@pytest.mark.parametrize(
    ("begin", "end", "expected"),
    [
        ("bos", "eos", [[BOS, 97, 98, EOS], [BOS, 99, EOS]]),
        (None, None, [[97, 98], [BOS, 99]]),
        (97, "<pad>", [[97, 98, PAD], [97, BOS, 99, PAD]]),
        (0, 0, [[0, 97, 98, 0], [0, BOS, 99, 0]]),
    ],
)
def test_markers_frame_each_text_and_count_as_tokens(project, begin, end, expected):
    files = {"a": ["ab", "<s>c"]}
    manifest = build(project, files, begin_document=begin, end_document=end, shuffle=False)
    assert project.ids("mixture/m") == expected
    assert manifest.details.supply == {"all": sum(map(len, expected))}


def test_a_marker_that_the_tokenizer_lacks_is_refused(project):
    with pytest.raises(RecipeError, match=r"mixture 'm'.*`end_document` is 'sep'"):
        build(project, {"a": ["ab"]}, end_document="sep")


def test_index_lengths_include_the_end_marker(project):
    project.write_rows("a.jsonl", ["ab", "cde"])
    project.write_recipe(
        sources={"a": {"path": "a.jsonl"}},
        mixtures={"m": {"sources": ["a"], "shuffle": False}},
        exports={"e": {"from": "m", "format": "megatron"}},
    )
    project.build()
    assert [len(ids) for ids in read_megatron(project.path("megatron/e"))] == [3, 4]


def test_length_limits_apply_before_selection_so_the_weights_hold(project):
    files = {"a": texts(1, 200, 5, 60), "b": texts(2, 200, 5, 60)}
    build(project, files, buckets=buckets(a=0.75, b=0.25), size=1000, min_tokens=20, max_tokens=30)
    rows = project.ids("mixture/m")
    assert (min(map(len, rows)), max(map(len, rows))) == (20, 30)
    assert Counter(chr(row[0]) for row in rows for _ in row) == {"1": 750, "2": 250}


def test_align_rounds_a_given_size_up_and_the_default_down(project):
    files = {"a": texts(1, 80, 5, 40)}
    supply = sum(len(text) + 1 for text in files["a"])
    build(project, files, align=64, size=100, holdout=65)
    for split in ("train", "validation"):
        assert sum(map(len, project.ids("mixture/m", split))) == 128
    build(project, files, align=64)
    assert sum(map(len, project.ids("mixture/m"))) == supply // 64 * 64


def test_dedup_keeps_the_copy_in_the_first_bucket(project):
    files = {"a": ["x", "y", "x"], "b": ["y", "z", "w", "z"]}
    manifest = build(project, files, buckets=buckets(a=1, b=1), dedup=True)
    assert sorted(read(project)) == list("wxyz")
    assert manifest.ledger.dropped == {"duplicate": Amount(3, 3)}


def test_exclude_takes_a_source_or_another_mixtures_split(project):
    pool = texts(1, 60, 5, 20)
    other = {"other": {"sources": ["a"], "holdout": 100}}
    files = {"a": pool, "b": pool * 2, "test": [*pool[:5], "unseen"]}
    build(project, files, other, sources=["b"], exclude=["test", "other/validation"])
    banned = {*pool[:5], *read(project, "mixture/other", "validation")}
    assert len(banned) > 5
    assert sorted(read(project)) == sorted(text for text in pool * 2 if text not in banned)
    build(project, files, other, sources=["b"], exclude=["other/train"])
    assert set(read(project)) == set(read(project, "mixture/other", "validation"))


def test_units_count_documents_or_trained_tokens_and_chats_take_no_marker(project):
    replies = texts(2, 60, 5, 30)
    files = {"a": texts(1, 60, 5, 30), "b": [chat("a question", reply) for reply in replies]}
    weighted = buckets(a=1, b=3)
    build(project, files, buckets=weighted, unit="documents", size=40, begin_document="bos")
    assert Counter(row[0] == BOS for row in project.ids("mixture/m")) == {True: 10, False: 30}
    build(project, files, buckets=weighted, unit="trained_tokens", size=800)
    trained = Counter()
    for row in project.rows("mixture/m"):
        labels = [label for label in row["labels"] if label != -100]
        assert bytes(labels[:-1]).decode() in files["a"] + replies
        trained[chr(labels[0])] += len(labels)
    assert trained == {"1": 200, "2": 600}


def test_a_shortfall_names_the_mixture_and_the_passes_that_would_do(project):
    files = {"a": ["123456789"] * 10, "b": texts(2, 50)}
    message = r"'m'.*bucket 'a' needs 250 tokens and has 100, so `max_passes: 3`.*`size` to 200"
    with pytest.raises(DataError, match=message):
        build(project, files, buckets=buckets(a=1, b=1), size=500)
    assert not (project.folder / "store/mixtures").exists()
    build(project, files, buckets=buckets(3, a=1, b=1), size=500)
    assert read(project).count("123456789") == 25


def test_a_source_whose_build_was_interrupted_is_finished(project):
    files = {"a": texts(1, 5), "b": texts(2, 5)}
    build(project, files)
    min((project.folder / "store/shards").rglob("*.shard")).unlink()
    build(project, files, seed=1)
    assert sorted(read(project)) == sorted(files["a"] + files["b"])

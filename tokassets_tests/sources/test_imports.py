"""Sources that are tokens already, from files that are written here by hand."""

import gzip
import json
import random
import shutil
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokassets.base.errors import DataError, RecipeError
from tokassets.base.findings import QuestionError
from tokassets.sources.listing import inventory
from tokassets.store.shard_file import Shard
from tokassets_tests.kit import BOS, EOS, PAD, TURN, notes_of, pieces_tokenized, texts

FORMATS = ["megatron", "nanotron", "olmo", "olmo alone", "llmc", "parquet", "arrow"]
ALL = {"all": {"sources": ["old"], "shuffle": False}}
UNBEGUN = {"all": ALL["all"] | {"begin_document": None}}


def write(project, form, documents, dtype="<u2"):
    """The source's settings. Megatron gets sequences of at most 7 ids."""
    (data := project.folder / "data").mkdir(exist_ok=True)
    source = {"path": "data", "tokenizer": "bytes"}
    if form in ("parquet", "arrow"):
        table = pa.table({"input_ids": documents})
        if form == "parquet":
            pq.write_table(table, data / "a.parquet", row_group_size=5)
        else:
            with pa.ipc.new_file(data / "a.arrow", table.schema) as file:
                file.write_table(table)
        return source | {"ids": "input_ids"}
    ids = np.array([id_ for document in documents for id_ in document], dtype)
    ends = np.cumsum([len(document) for document in documents])
    if form == "megatron":
        sequences = [[len(d[at : at + 7]) for at in range(0, len(d), 7)] for d in documents]
        lengths = np.array([n for own in sequences for n in own], "<i4")
        firsts = np.cumsum([0, *map(len, sequences)])
        code = {"<u2": 8, "<i4": 4, "<u4": 4}[dtype]
        head = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(lengths), len(firsts))
        offsets = (np.cumsum(lengths) - lengths) * ids.itemsize
        (data / "a.idx").write_bytes(head + b"".join(map(bytes, (lengths, offsets, firsts))))
        ids.tofile(data / "a.bin")
        source["path"] = "data/a"
    elif form == "nanotron":
        ids.tofile(data / "a.ds")
        ends.tofile(data / "a.ds.index")
        (data / "a.ds.metadata").write_text(f"./bytes|{ids.itemsize}\n{len(ids)}\n1 T")
    elif form == "llmc":
        magic = 20240520 if ids.itemsize == 2 else 20240801
        head = struct.pack("<3i", magic, 1, len(ids)).ljust(1024, b"\0")
        (data / "a.bin").write_bytes(head + np.roll(ids, 1).tobytes())
    else:
        ids.tofile(data / "token_ids.npy")
        if form == "olmo":
            lines = "".join(f'{a},{b},"x,\ny"\n' for a, b in zip([0, *ends], ends, strict=False))
            (data / "token_ids.csv.gz").write_bytes(gzip.compress(lines.encode()))
        elif dtype != "<u2":
            source["dtype"] = "uint32"
    return source | {"format": form.split()[0]}


def ended(*words):
    return [[*word.encode(), EOS] for word in words]


@pytest.mark.parametrize("form", FORMATS)
def test_a_cut_file_gives_each_document_once_and_known_by_its_text(project, monkeypatch, form):
    monkeypatch.setattr(inventory, "LEAST_PIECE_BYTES", 600)
    seed = FORMATS.index(form)
    words = [*texts(seed, 12, longest=90), "é汉" * 150, "last"]
    source = write(project, form, ended(*words), random.Random(seed).choice(["<u2", "<u4"]))
    project.write_rows("raw.jsonl", [words[3], "new", words[12]])
    mixture = {"sources": ["old", "raw"], "shuffle": False, "dedup": True}
    project.write_recipe(
        sources={"old": source, "raw": {"path": "raw.jsonl"}}, mixtures={"all": mixture}
    )
    outcomes = project.build()
    assert len(outcomes["raw/old"].manifest.details.pieces) > 1 or form == "arrow"
    assert project.ids("mixture/all") == ended(*words, "new")


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMATS)
def test_plan_status_trace_and_init_serve_an_import(project, monkeypatch, form):
    project.write_recipe(sources={"old": write(project, form, ended("ab", "cde"))}, mixtures=ALL)
    assert project.json("plan")["mixtures"]["all"]["tokens"] == 7
    project.build()
    assert pieces_tokenized(project.build()) == 0
    assert "stale" not in project.command("status")
    raw = [EOS, 99, 100, 101] if form == "llmc" else [99, 100, 101, EOS]
    traced = json.dumps(project.json("trace", "mixture/all", 1, "--raw"))
    assert json.dumps({"input_ids": raw}) in traced
    write(project, form, ended("abc", "de"))
    assert pieces_tokenized(project.build()) == 1
    project.recipe.unlink()
    monkeypatch.chdir(project.folder)
    named = [] if form == "nanotron" else ["--tokenizer", "./bytes"]
    assert "abc⟨</s>⟩" in project.command("init", "data", *named)
    project.build()
    assert sorted(project.ids("mixture/all")) == ended("abc", "de")


def test_a_change_to_the_index_alone_is_seen(project, monkeypatch):
    monkeypatch.setattr(inventory, "SETTLED_SECONDS", 0)
    project.write_recipe(sources={"old": write(project, "nanotron", [[1, 2], [3]])}, mixtures=ALL)
    project.build()
    np.array([1, 2, 3]).tofile(project.folder / "data/a.ds.index")
    project.build()
    assert project.ids("mixture/all") == [[1, EOS], [2, EOS], [3, EOS]]


def test_markers_are_neither_doubled_nor_lost_in_silence(project):
    documents = [[BOS, 1, EOS], [BOS, BOS, 2, EOS, EOS], [], [BOS, EOS], [BOS, 3, TURN]]
    source = write(project, "megatron", documents)
    mixtures = ALL | {"begun": ALL["all"] | {"begin_document": "bos"}}
    project.write_recipe(sources={"old": source}, mixtures=mixtures)
    questions = project.questions()
    assert "3 documents of 'old' begin with a marker" in questions["begin_marker"]
    assert "end with the control token 259" in questions["end_marker"]
    outcomes = project.answer("end_document: eos", "begin_document: null")
    assert project.ids("mixture/begun") == [*documents[:2], [BOS, 3, TURN, EOS]]
    assert outcomes["tokens/bytes/old"].manifest.ledger.dropped.keys() == {"empty", "no_tokens"}
    whole = source | {"begin_document": None, "end_document": None}
    project.write_recipe(sources={"old": whole}, mixtures=ALL)
    project.build()
    assert project.ids("mixture/all") == [document for document in documents if document]


def test_labels_give_the_mask_and_padding_is_left_out(project):
    source = write(project, "parquet", [[1]])
    row = {"input_ids": [1, 2, EOS, PAD], "labels": [-100, 2, EOS, -100]}
    file = project.folder / "data/a.parquet"
    pq.write_table(pa.Table.from_pylist([row | {"attention_mask": [1, 1, 1, 0]}]), file)
    project.write_recipe(sources={"old": source}, mixtures=ALL)
    assert project.build()["tokens/bytes/old"].manifest.details.notes["padding_removed"] == 1
    [got] = project.rows("mixture/all")
    assert (got["input_ids"], got["labels"]) == ([1, 2, EOS], [-100, 2, EOS])
    pq.write_table(pa.Table.from_pylist([row | {"labels": [2, EOS, -100, -100]}]), file)
    with pytest.raises(DataError, match=r"a\.parquet, row 0: .* must not be shifted"):
        project.build()
    write(project, "parquet", [[1]])
    pq.write_table(pa.Table.from_pylist([row]), file.with_name("b.parquet"))
    assert any("`labels" in asked for asked in project.questions().values())


def many_documents(seed, length):
    """Enough for several batches. Some begin with BOS."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 2 * length, 600_000 // length)
    bodies = [rng.integers(97, 123, n).tolist() for n in lengths]
    return bodies, [[BOS] * (rng.random() < 0.3) + body + [EOS] for body in bodies]


def write_table(project, form, **columns):
    """In parts of 2/3 and 1/3, so that some batches are whole and some are joined."""
    source, table = write(project, form, [[1]]), pa.table(columns)
    file, rows = project.folder / f"data/a.{form}", 2 * len(table) // 3
    if form == "parquet":
        pq.write_table(table, file, row_group_size=rows)
    else:
        with pa.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table, rows)
    return source


@pytest.mark.slow
@pytest.mark.parametrize("length", [60, 1500])
@pytest.mark.parametrize("form", FORMATS)
def test_whole_batches_give_each_document_with_its_row(project, form, length):
    bodies, documents = many_documents(FORMATS.index(form), length)
    if form in ("parquet", "arrow"):
        source = write_table(project, form, input_ids=documents)
    else:
        source = write(project, form, ended_only(bodies) if form == "llmc" else documents)
    project.write_recipe(sources={"old": source | {"end_document": "eos"}}, mixtures=ALL)
    [link] = project.build("tokens/bytes/old")["tokens/bytes/old"].manifest.details.shards
    shard = Shard.open(project.graph().store, link)
    assert shard.ids(0, link.tokens).tolist() == [id_ for body in bodies for id_ in body]
    assert shard.index()[["row", "length"]].tolist() == list(enumerate(map(len, bodies)))


def ended_only(bodies):
    return [[*body, EOS] for body in bodies]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["parquet", "arrow"])
def test_one_odd_row_in_a_whole_batch_is_seen(project, form):
    bodies, documents = many_documents(0, 1500)
    masks = [[1] * len(document) for document in documents]

    def build():
        source = write_table(project, form, input_ids=documents, attention_mask=masks)
        project.write_recipe(sources={"old": source | {"end_document": "eos"}}, mixtures=UNBEGUN)
        return project.build()["tokens/bytes/old"].manifest.details.notes

    documents[150], masks[150] = [*documents[150], PAD, PAD], [*masks[150], 0, 0]
    assert build()["padding_removed"] == 2
    assert project.ids("mixture/all") == ended_only(bodies)
    masks[20].append(masks[21].pop())  # as many flags as ids, in all
    with pytest.raises(DataError, match=r"row 20: `attention_mask` has"):
        build()
    masks[21].append(masks[20].pop())
    for wrong in (-1, 65536 + 97):
        documents[300][1] = wrong
        with pytest.raises(DataError, match=rf"row 300: it has the id {wrong},"):
            build()


@pytest.mark.parametrize("statistics", [True, False])
def test_each_row_group_has_its_own_attention_mask(project, statistics):
    source = write(project, "parquet", [[1]]) | {"end_document": "eos"}
    project.write_recipe(sources={"old": source}, mixtures=ALL)

    def build(last_mask):
        ids, masks = [*ended("ab", "c"), [100, EOS, PAD]], [[1, 1, 1], [1, 1], last_mask]
        table, file = pa.table({"input_ids": ids, "attention_mask": masks}), "data/a.parquet"
        pq.write_table(table, project.folder / file, row_group_size=2, write_statistics=statistics)
        project.build()

    build([1, 1, 0])
    assert project.ids("mixture/all") == ended("ab", "c", "d")
    for wrong, reason in (([1, 1], "has 2 items, for 3 ids"), ([1, 1, None], "is not a list of")):
        with pytest.raises(DataError, match=rf"row 2: `attention_mask` {reason}"):
            build(wrong)


def test_an_olmo_index_with_a_gap_or_a_word_is_refused(project):
    project.write_recipe(sources={"old": write(project, "olmo", ended("ab", "c"))}, mixtures=ALL)
    for lines, reason in (("0,3\n4,5\n", "1 starts at 4, and not 3"), ("0,3\n3,x\n", "'x'")):
        (project.folder / "data/token_ids.csv.gz").write_bytes(gzip.compress(lines.encode()))
        with pytest.raises(DataError, match=rf"csv\.gz is cut short or damaged .*{reason}"):
            project.build()
    lines = b"0,3,#a,more\r\n\r\n3,5\r\n"
    (project.folder / "data/token_ids.csv.gz").write_bytes(gzip.compress(lines))
    project.build()
    assert project.ids("mixture/all") == ended("ab", "c")


def cut(name, count):
    return lambda data: (data / name).write_bytes((data / name).read_bytes()[:-count])


@pytest.mark.parametrize(
    ("form", "dtype", "damage", "message"),
    [
        ("megatron", "<u2", cut("a.bin", 2), r"a\.bin: it has 34 bytes, and a\.idx lists 36"),
        ("megatron", "<u2", cut("a.idx", 8), r"a\.idx has .* cut short"),
        ("nanotron", "<u4", cut("a.ds", 36), r"a\.ds: it has 36 bytes.* cut short"),
        ("olmo", "<u2", cut("token_ids.csv.gz", 9), r"token_ids\.csv\.gz is cut short"),
        ("olmo", "<u4", cut("token_ids.npy", 36), r"\.npy: .* every second id is 0"),
        ("olmo alone", "<u2", cut("token_ids.npy", 2), r"\.npy: it does not end with 257"),
        ("llmc", "<u2", cut("a.bin", 2), r"a\.bin: .* its header says 1,060"),
    ],
)
def test_a_cut_file_is_refused_by_name(project, form, dtype, damage, message):
    source = write(project, form, ended("abcdefgh", "ijklmnop"), dtype) | {"on_bad_row": "skip"}
    project.write_recipe(sources={"old": source}, mixtures=ALL)
    damage(project.folder / "data")
    with pytest.raises(DataError, match=message):
        project.build()


@pytest.mark.parametrize("form", ["megatron", "llmc", "parquet"])
def test_an_id_that_the_tokenizer_lacks_is_refused_by_name(project, form):
    source = write(project, form, [[1, EOS], [260, EOS]]) | {"on_bad_row": "skip"}
    project.write_recipe(sources={"old": source}, mixtures=ALL)
    with pytest.raises(DataError, match=r"data/a\.\w+.*: it has the id 260, .* 'bytes' lacks"):
        project.build()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"format": "olmo"}, "give `tokenizer`"),
        ({"tokenizer": "bytes"}, "is for a source of tokens"),
        ({"ids": "x", "tokenizer": "bites"}, "did you mean 'bytes'"),
        ({"format": "llmc", "tokenizer": "bytes", "text": "x"}, "give either"),
    ],
)
def test_settings_that_do_not_fit_are_refused(project, source, message):
    project.write_recipe(sources={"old": {"path": "data"} | source})
    with pytest.raises(RecipeError, match=message):
        project.graph()


@pytest.mark.slow
def test_another_tokenizer_encodes_the_text_again_and_says_what_is_lost(project):
    source = write(project, "megatron", [*ended("Hello world"), [72, 0xE6, TURN, 33, EOS]])
    labels = [-100] * 5 + [*b" world", EOS]
    row = {"input_ids": ended("Hello world")[0], "labels": labels}
    pq.write_table(pa.Table.from_pylist([row]), project.folder / "b.parquet")
    project.write_recipe(
        tokenizers={"bytes": "./bytes", "gpt2": "openai-community/gpt2"},
        sources={
            "old": source,
            "sft": {"path": "b.parquet", "ids": "input_ids", "tokenizer": "bytes"},
        },
        mixtures={name: {"sources": [name], "tokenizer": "gpt2"} for name in ("old", "sft")},
    )
    with pytest.raises(QuestionError, match=r"(?s)(?=.*a part of a character).*1 control tokens"):
        project.build()
    project.add_settings("sources", "old", accept="lossy_decoding")
    project.build()
    assert [15496, 995, 50256] in project.ids("mixture/old")
    [got] = project.rows("mixture/sft")
    assert (got["input_ids"], got["labels"]) == ([15496, 995, 50256], [-100, 995, 50256])


@pytest.mark.parametrize("format", ["megatron", "nanotron", "olmo", "llmc", "huggingface"])
def test_an_exports_folder_gives_one_epoch_and_no_validation(project, format):
    project.write_rows("web.jsonl", [f"{n:07}" for n in range(12)])
    first = {"sources": "web", "holdout": {"each_bucket": 16}}
    first |= {"begin_document": "eos", "end_document": None} if format == "llmc" else {}
    project.write_recipe(
        sources={"web": {"path": "web.jsonl"}},
        mixtures={"first": first},
        packings={"blocks": {"from": "first", "seq_len": 8, "epochs": 2}},
        exports={"train": {"from": "blocks", "format": format}},
    )
    project.build()
    expected = sorted(bytes(ids[format == "llmc" :][:7]) for ids in project.ids("packed/blocks"))
    shutil.copytree(project.path(f"{format}/train"), project.folder / "copy")
    how = {"ids": "input_ids"} if format == "huggingface" else {"format": format}
    source = {"path": "copy", "tokenizer": "bytes"} | how
    project.write_recipe(sources={"old": source}, mixtures=ALL)
    notes = notes_of(project.build())
    assert sorted(bytes(ids[:-1]) for ids in project.ids("mixture/all")) == expected
    assert "later epochs" in notes and "left out as validation" in notes

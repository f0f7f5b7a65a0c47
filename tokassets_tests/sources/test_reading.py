import bz2
import gzip
import io
import json
import lzma
import random
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from backports import zstd

from tokassets.base.errors import DataError, RecipeError
from tokassets.sources import decoding
from tokassets.sources.reader import PieceReader
from tokassets_tests.sources.sources import jsonl, pin, read, write

TEXTS = ["café, au; lait", 'two\nlines "quoted"', "中文 \u2028\u2029\x85 end"]
CLEAN = jsonl(*TEXTS)
RECORDS = [{"text": text} for text in TEXTS]
COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}


def table(separator, top="", header="id{0}text", end="\n"):
    cells = ('"' + text.replace('"', '""') + '"' for text in TEXTS)
    lines = [header.format(separator), *(f"1{separator}{cell}" for cell in cells)]
    return (top + end.join(lines) + end).encode()


def parquet(records, **options):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), buffer, **options)
    return buffer.getvalue()


def arrow(new):
    buffer, content = io.BytesIO(), pa.Table.from_pylist(RECORDS)
    with new(buffer, content.schema) as writer:
        writer.write_table(content, max_chunksize=1)
    return buffer.getvalue()


SAVED = {
    "bom.jsonl": b"\xef\xbb\xbf" + CLEAN,
    "joined_boms.jsonl": b"".join(b"\xef\xbb\xbf" + jsonl(text) for text in TEXTS),
    "utf16.jsonl": CLEAN.decode().encode("utf-16"),
    "utf16be.jsonl": b"\xfe\xff" + CLEAN.decode().encode("utf-16-be"),
    "utf32.jsonl": CLEAN.decode().encode("utf-32"),
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "cr.jsonl": CLEAN.replace(b"\n", b"\r"),
    "blank.jsonl": b"\n" + CLEAN.replace(b"\n", b"\n \n\n"),
    "unended.jsonl": CLEAN[:-1],
    "UPPER.JSONL": CLEAN,
    "lines.json": CLEAN,
    "array.json": json.dumps(RECORDS).encode(),
    "array.jsonl": json.dumps(RECORDS, indent=2).encode(),
    "indented.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "unpacked.jsonl.gz": CLEAN,
    "packed.jsonl": gzip.compress(CLEAN),
    "padded.jsonl.xz": lzma.compress(CLEAN[:9]) + bytes(8) + lzma.compress(CLEAN[9:]) + bytes(4),
    "skippable.jsonl.zst": b"\x50\x2a\x4d\x18\x04\0\0\0abcd" + zstd.compress(CLEAN),
    **{f"two.jsonl.{k}": pack(CLEAN[:9]) + pack(CLEAN[9:]) for k, pack in COMPRESSORS.items()},
    "plain.csv": table(","),
    "title.csv": table(";", top="Export of 2020, all\n\n", end="\r\n"),
    "excel.csv": b"\xef\xbb\xbf" + table(";", top="sep=;\n", header="ID{0} Text ") + b";\n",
    "tabs.tsv": table("\t"),
    "utf16.csv.gz": gzip.compress(table("\t").decode().encode("utf-16")),
    "a.parquet": parquet(RECORDS),
    "binary.parquet": parquet([{"text": text.encode()} for text in TEXTS]),
    "a.parquet.gz": gzip.compress(parquet(RECORDS)),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "file.arrow": arrow(pa.ipc.new_file),
}


@pytest.mark.parametrize("piece_bytes", [16, 1 << 20])
@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(load, cut_every, name, piece_bytes):
    cut_every(piece_bytes)
    content = load(name, SAVED[name])
    assert (content.texts, content.rows) == (TEXTS, [0, 1, 2])


def test_zstd_with_a_long_window(load):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    assert load("a.jsonl.zst", compressor.compress(CLEAN) + compressor.flush()).texts == TEXTS


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files_cut_anywhere_fail_even_when_skipping(load, suffix):
    stream = COMPRESSORS[suffix](CLEAN)
    damaged = [stream[:size] for size in range(len(stream))]
    for content in [*damaged, stream + stream[:-3], stream + b"junk" + stream[4:]]:
        with pytest.raises(DataError, match=rf"a\.jsonl\.{suffix}.*cut short"):
            load(f"a.jsonl.{suffix}", content, on_bad_row="skip")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", CLEAN[:-6], "a.jsonl, line 3: not valid JSON.*cut short"),
        ("a.jsonl", jsonl("a") + b"\n{oops\n", "a.jsonl, line 3: .*on_bad_row: skip"),
        ("a.jsonl", jsonl("a") + b'{"text": "caf\xe9"}\n', "line 2: .*`encoding:`"),
        ("a.jsonl", jsonl("a", {"text": 3}), "line 2: `text` is of type int"),
        ("a.jsonl", jsonl("a") + b"7\n", "line 2: .*not an object"),
        ("a.jsonl", jsonl("a") + b"[" * 100_000, "line 2: .*nests too deeply"),
        ("a.jsonl", CLEAN.decode().encode("utf-16-le"), "no byte order mark.*`encoding:`"),
        ("a.jsonl", b"PK\x03\x04rest", "zip archive"),
        ("a.jsonl", parquet(RECORDS), "Parquet or Arrow"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "line 2: .*cut short"),
        ("a.json", b'[{"text": "a"},\n{"text": "\xe9"}]', "line 2: .*`encoding:`"),
        ("a.json", b"[" * 100_000, "nests too deeply"),
        ("a.csv", b"id,text\n1,a\n2,b,c\n", "line 3: it has 3 cells"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "line 2: its quotes do not pair"),
        ("a.csv", b"id,text\n1,caf\xe9\n", "line 2: .*`encoding:`"),
        ("a.csv", b"text,text\na,b\n", "2 columns are named 'text'"),
        ("a.txt", b"a\n\ncaf\xe9\n", "line 3: .*`encoding:`"),
        ("a.parquet", parquet(RECORDS)[:-9], "a.parquet: it is not whole, valid Parquet"),
        ("a.arrow", arrow(pa.ipc.new_stream)[:-8], "cut short"),
        *(
            (name, b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "LFS pointer")
            for name in ("a.jsonl", "a.jsonl.zst", "a.parquet", "a.csv", "a.txt")
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_place_and_cause(load, name, content, message):
    with pytest.raises(DataError, match=message):
        load(name, content)


def test_skipped_rows_are_counted_and_recorded(load):
    content = load("a.jsonl", jsonl("a") + b"\n{oops\n" + jsonl("b"), on_bad_row="skip")
    assert (content.texts, content.rows, content.dropped) == (["a", "b"], [0, 2], {"malformed": 1})
    [reject] = content.readers[0].rejects
    assert (reject["row"], reject["line"], reject["raw"]) == (1, 3, "{oops\n")


def test_rows_without_text_are_counted_by_reason(load):
    content = load("a.jsonl", jsonl("", "a", {"text": None}, {"body": "b", "id": 1}))
    assert (content.texts, content.rows) == (["a"], [1])
    assert content.dropped == {"empty": 1, "null": 1, "missing_field": 1}
    assert content.readers[0].fields == ["body", "id"]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", b"Title\nbody;id\nb;1\n"), ("a.parquet", parquet([{"body": "b", "id": 1}]))],
    ids=["csv", "parquet"],
)
def test_fields_are_listed_when_none_is_the_text(load, name, content):
    [reader] = load(name, content).readers
    assert (reader.fields, reader.dropped) == (["body", "id"], {"missing_field": 1})


def test_lines_of_a_table_that_are_not_rows_are_noted(load):
    content = load("a.csv", b"Title\nid,text\n1,a\nid,text\n2,b\n", drop={"lang": "fr"})
    assert (content.texts, content.rows) == (["a", "b"], [0, 1])
    assert content.readers[0].notes == {
        "lines_above_header": 1,
        "repeated_headers": 1,
        "all_lack:lang": 2,
        "lacks:lang": 2,
    }


def test_a_cell_that_spells_the_field_is_not_a_header(load):
    assert load("a.csv", b"id,kind\n1,text\n2,image\n").dropped == {"missing_field": 2}


def test_unpaired_surrogates_are_replaced_and_counted(load):
    content = load("a.jsonl", jsonl("a") + b'{"text": "x\\ud83dy"}\n' + jsonl("c"))
    assert content.texts == ["a", "x\ufffdy", "c"]
    assert content.readers[0].notes == {"surrogates_replaced": 1}


def test_values_stay_as_written_and_other_fields_never_matter(load):
    content = b'{"text": "2020-01-01", "x": NaN}\n{"text": " ", "x": [1e999]}\n'
    assert load("a.jsonl", content).texts == ["2020-01-01", " "]
    assert load("a.csv", b"text\n007\nNA\n").texts == ["007", "NA"]
    assert load("b.jsonl", jsonl({"n": 10**30}), template="{{ n }}").texts == [str(10**30)]


def test_an_encoding_can_be_named(load):
    assert load("a.jsonl", b'{"text": "caf\xe9"}', encoding="cp1252").texts == ["café"]


def test_text_by_line_and_by_file(load):
    assert load("a.txt", b" a\r\n\r\nb\xe2\x80\xa8c").texts == [" a", "b\u2028c"]
    assert load("a.py", b"\xef\xbb\xbfa\r\n\nb\n", format="files").texts == ["a\r\n\nb\n"]


@pytest.mark.parametrize(("name", "encode"), [("a.jsonl", lambda r: jsonl(*r)), ("a.pq", parquet)])
def test_nested_fields_templates_and_filters(load, name, encode):
    data = encode(
        [
            {"meta": {"body": "a", "items": 1}, "lang": "en", "score": 3},
            {"meta": {"body": "b", "items": 2}, "lang": "fr", "score": 4},
            {"meta": {"body": "c", "items": 3}, "lang": "en", "score": 2},
            {"meta": {"body": None, "items": 4}, "lang": "en", "score": 5},
        ]
    )
    content = load(name, data, text="meta.body", keep={"lang": "en", "score": {"min": 3}})
    assert (content.texts, content.dropped) == (["a"], {"filtered": 2, "null": 1})
    content = load(name, data, template="{{ meta.body }}{{ meta.items }}\n", drop={"score": ["4"]})
    assert (content.texts, content.dropped) == (["a1\n", "c3\n"], {"filtered": 1, "null": 1})
    with pytest.raises(DataError, match="'answer' is undefined"):
        load(name, data, template="{{ answer }}")
    with pytest.raises(DataError, match="unsafe"):
        load(name, data, template="{{ lang.__class__.__name__ }}")
    with pytest.raises(RecipeError, match="not valid Jinja"):
        load(name, data, template="{{ lang")


def call(arguments):
    function = {"name": "f", "arguments": arguments}
    reply = {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}
    return {"messages": [{"role": "user", "content": "hi"}, reply]}


def test_tool_arguments_are_the_same_in_every_spelling(load):
    arguments = [{"x": 1}, {"y": 2}, {"x": 2.5, "z": None}]
    objects, strings = [call(a) for a in arguments], [call(json.dumps(a)) for a in arguments]
    expected = [json.dumps(row["messages"]) for row in objects]
    for name, data in [
        ("a.jsonl", jsonl(*objects)),
        ("b.jsonl", jsonl(*strings)),
        ("c.parquet", parquet(strings)),
    ]:
        chats = load(name, data, chat="messages").chats
        assert [json.dumps(chat.messages) for chat in chats] == expected
    chats = load("d.parquet", parquet(objects[:2]), chat="messages").chats
    assert [json.dumps(chat.messages) for chat in chats] == expected[:2]


def test_chats_are_the_same_in_every_spelling(load):
    turns = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]
    [shared] = load("a.jsonl", jsonl({"c": turns, "system": "s"}), chat="c").chats
    fields = {"system": "{{ x }}", "user": "{{ y }}", "assistant": "{{ z }}"}
    full, bare = load("a.csv", b"x,y,z\ns,q,a\n,q,a\n", chat=fields).chats
    assert [(m["role"], m["content"]) for m in shared.messages] == [
        ("system", "s"),
        ("user", "q"),
        ("assistant", "a"),
    ]
    assert (shared.canonical(), bare.messages) == (full.canonical(), full.messages[1:])
    with pytest.raises(DataError, match="line 1: turn 1 has the role 'narrator'"):
        load("a.jsonl", jsonl({"c": [{"role": "narrator", "content": "x"}]}), chat="c")


def test_a_row_can_be_refused_later(tmp_path):
    write(tmp_path, {"a.jsonl": b"\n" + jsonl("a", "b")})
    corpus, listing = pin(tmp_path, path="a.jsonl")
    reader = PieceReader(corpus, listing.pieces[0])
    list(reader)
    with pytest.raises(DataError, match=r"a\.jsonl, line 3: too odd\. Mend"):
        reader.reject(1, "too odd", "b")
    [reader] = read(tmp_path, path="a.jsonl", on_bad_row="skip").readers
    reader.reject(1, "too odd", "b")
    assert reader.rejects == [{"row": 1, "line": 3, "reason": "too odd", "raw": "b"}]


def test_whole_rows(tmp_path):
    records = [{"q": "a", "n": 1}, {"q": "b", "n": 2}]
    write(tmp_path, {"a.parquet": parquet(records)})
    corpus, listing = pin(tmp_path, path="a.parquet", drop={"n": ["1"]})
    assert list(PieceReader(corpus, listing.pieces[0]).kept_records()) == records[1:]


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("crlf.jsonl", SAVED["crlf.jsonl"].replace(b"lait", b"milk")),
        ("crlf.jsonl", CLEAN[:20]),
        ("a.parquet", parquet(RECORDS[::-1])),
    ],
    ids=["edited", "cut", "parquet"],
)
def test_a_file_that_changed_is_refused(tmp_path, name, changed):
    write(tmp_path, {name: SAVED[name]})
    corpus, listing = pin(tmp_path, path=name)
    write(tmp_path, {name: changed})
    with pytest.raises(DataError, match="changed since it was listed"):
        list(PieceReader(corpus, listing.pieces[0]))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt"])
def test_long_rows_need_no_setting_up_to_the_limit(load, monkeypatch, name):
    texts = ["a", "x" * 3_000_000, "b"]
    data = {
        "a.jsonl": jsonl(*texts),
        "a.json": json.dumps([{"text": text} for text in texts]).encode(),
        "a.csv": "\n".join(["text", *texts]).encode(),
        "a.txt": "\n".join(texts).encode(),
    }[name]
    assert load(name, data).texts == texts
    monkeypatch.setattr(decoding, "MAX_ROW_BYTES", 1 << 20)
    with pytest.raises(DataError, match=r"line \d: the row is longer"):
        load(name, data)
    if name in ("a.jsonl", "a.txt"):
        assert load(name, data, on_bad_row="skip").rows == [0, 2]


@pytest.mark.parametrize("seed", range(5))
def test_runs_of_plain_rows_are_read_as_single_rows_are(tmp_path, seed):
    rng = random.Random(seed)
    odd = ["", "{", "[]", '"text"', "{}", '{"text": 7}', '{"text": ""}', '{"text": null}']
    odd += ['{"text": "\\ud800"}', '{"text": ["a"]}', '\ufeff{"text": "marked"}']
    lines = [rng.choice(odd) if rng.random() < 0.1 else f'{{"text": "é{n}"}}' for n in range(300)]
    write(tmp_path, {"a.jsonl": "\n".join(['{"text": "first"}', *lines]).encode()})
    corpus, listing = pin(tmp_path, path="a.jsonl", on_bad_row="skip")
    by_runs, by_rows = (PieceReader(corpus, listing.pieces[0]) for _ in range(2))
    by_runs.parser.cursor.chunk_bytes = 100
    found = [pair for batch in by_runs for pair in zip(batch.rows, batch.documents, strict=True)]
    assert found == [pair for pair in by_rows.documents() if pair[1] is not None]
    assert [by_runs.where(row) for row, _ in found] == [by_rows.where(row) for row, _ in found]
    for name in ("rows", "lines", "dropped", "notes", "rejects"):
        assert getattr(by_runs, name) == getattr(by_rows, name)


def test_batches_are_bounded_by_bytes(tmp_path):
    write(tmp_path, {"a.parquet": parquet([{"text": "x" * (1 << 20)}] * 21)})
    corpus, listing = pin(tmp_path, path="a.parquet")
    assert [b.rows for b in PieceReader(corpus, listing.pieces[0])] == [[n] for n in range(21)]


@pytest.mark.slow
def test_a_row_group_of_more_than_two_gibibytes_yields_every_row(tmp_path):
    padding = "x" * (1 << 20)
    chunk = pa.array([f"{n:02}{padding}" for n in range(100)])
    table = pa.table({"text": pa.chunked_array([chunk] * 21)})
    pq.write_table(table, tmp_path / "a.parquet", compression="zstd", write_batch_size=4)
    corpus, listing = pin(tmp_path, path="a.parquet")
    [piece] = listing.pieces
    read = [
        (row, text[:2], len(text))
        for batch in PieceReader(corpus, piece)
        for row, text in zip(batch.rows, batch.documents, strict=True)
    ]
    assert read == [(n, f"{n % 100:02}", len(padding) + 2) for n in range(2100)]


CAPPED = """
import pathlib, resource, sys
from tokassets.base.errors import DataError
from tokassets_tests.sources.sources import read
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
try:
    print(len(read(pathlib.Path(), path=sys.argv[1]).texts[0]))
except DataError as error:
    print(error)
print({"dagster", "datasets", "transformers", "pyarrow", "jinja2", "fsspec"} & set(sys.modules))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
@pytest.mark.parametrize(
    ("start", "unit", "mebibytes", "end", "outcome"),
    [
        (b'{"text": "', b"a,", 64, b'"}', str(64 << 20)),
        (b'{"text": "', b"a", 2048, b'"}', "line 1: the row is longer than 400 MiB"),
        (b'{"text": "a", "x": [', b"{}, ", 64, b"1]}", "line 1: the row holds more than"),
        (b'[{"text": "', b"a", 2048, b'"}]', "line 1: the row is longer than 400 MiB"),
        (b'[{"text": "a", "x": [', b"{}, ", 256, b"1]}]", "line 1: the row holds more than"),
    ],
)
def test_huge_rows_in_little_memory(tmp_path, request, start, unit, mebibytes, end, outcome):
    middle = zstd.compress(unit * ((1 << 20) // len(unit))) * mebibytes
    write(tmp_path, {"a.jsonl.zst": zstd.compress(start) + middle + zstd.compress(end)})
    command = [sys.executable, "-c", CAPPED, str(tmp_path / "a.jsonl.zst")]
    done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert outcome in done.stdout, done.stderr
    assert done.stdout.endswith("set()\n")

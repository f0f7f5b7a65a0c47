"""What a row holds is what is trained: no JSON quotes, no repr, and no row lost in silence."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokassets.base.errors import DataError, RecipeError, TokassetsError
from tokassets.sources.proposal import propose_sources
from tokassets.sources.shapes import Choice
from tokassets_tests.kit import BOS, EOS, SHORTEST, chat, pieces_tokenized
from tokassets_tests.sources.sources import jsonl, read


def stored(format="parquet", **columns):
    sink, table = pa.BufferOutputStream(), pa.table(columns)
    if format == "parquet":
        pq.write_table(table, sink)
    else:
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
    return sink.getvalue().to_pybytes()


def as_json(*texts):
    return pa.array(texts, pa.json_())


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_json_columns_are_decoded_at_any_depth(load, format):
    texts = as_json('"a\\n\\"b\\""', "4.50", None, "{broken")
    inner = pa.StructArray.from_arrays([pa.ListArray.from_arrays(range(5), texts)], ["body"])
    data = stored(format, text=texts, meta=inner, whole=as_json(*['{"body": "é"}'] * 4))
    for field in ("text", "meta.body.0"):
        content = load(f"a.{format}", data, text=field, on_bad_row="skip")
        assert (content.texts, content.dropped) == (['a\n"b"', "4.50"], {"null": 1, "malformed": 1})
    assert load(f"a.{format}", data, text="whole.body").texts == ["é"] * 4


def test_a_reply_that_is_valid_json_stays_as_written_and_so_do_null_arguments(load):
    contents = as_json("4.50", "[]", '[{"text": "a", "label": "b"}]')
    turns = pa.StructArray.from_arrays([pa.array(["assistant"] * 3), contents], ["role", "content"])
    [chat] = load("a.parquet", stored(c=pa.ListArray.from_arrays([0, 3], turns)), chat="c").chats
    assert [message["content"] for message in chat.messages] == [
        "4.50",
        "[]",
        '[{"text": "a", "label": "b"}]',
    ]
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": None}}]}
    [chat] = load("a.parquet", stored(c=as_json(json.dumps([call]))), chat="c").chats
    assert chat.messages[0]["tool_calls"][0]["function"]["arguments"] == {"x": None}


@pytest.mark.parametrize("kind", [pa.float16(), pa.float32()])
@pytest.mark.parametrize("rule", [{"min": 0.7}, ["0.7"], {"min": 0.65, "max": 0.7}])
def test_a_narrow_float_is_the_number_that_was_written(load, kind, rule):
    data = stored(text=["a", "b"], score=pa.array([0.7, 0.6]).cast(kind))
    assert load("a.parquet", data, keep={"score": rule}).texts == ["a"]


def test_init_takes_a_binary_column_for_text(tmp_path, monkeypatch):
    (tmp_path / "a.parquet").write_bytes(stored(id=["1"], text=[b"caf\xc3\xa9"]))
    monkeypatch.chdir(tmp_path)
    [settings] = propose_sources(["a.parquet"], tmp_path, Choice()).values()
    assert read(tmp_path, **settings).texts == ["café"]


PRINTS = ["{{ x }}", "{{ 'a' ~ x }}", "{{ x | trim }}", "{{ [x] | join }}", "{{ '{}'.format(x) }}"]


@pytest.mark.parametrize(
    "template",
    [
        *PRINTS,
        "{{ '%s' | format(x) }}",
        "{{ '%s' % x }}",
        "{{ '{a}'.format(a=x) }}",
        "{{ 'a' | replace('a', x) }}",
    ],
)
def test_a_template_never_prints_a_repr(load, template):
    rows = jsonl(*({"x": x} for x in (["a"], {"a": 1}, None, float("nan"), 7)))
    content = load("a.jsonl", rows, template=template, on_bad_row="skip")
    assert (len(content.texts), content.dropped) == (1, {"malformed": 2, "null": 2})


def test_nan_is_false_and_a_list_is_printed_on_request(load):
    rows = jsonl({"x": float("nan"), "y": ["a"]})
    template = "{% if x %}{{ x }}{% endif %}{{ y | tojson }}{{ y | string }}"
    assert load("a.jsonl", rows, template=template).texts == ["[\"a\"]['a']"]


LOOP = "{% for a in range(99999) %}"
ENDLESS = {
    "loops": (LOOP * 3 + "{% endfor %}" * 3, "too many steps"),
    "macros": (
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n else '' }}{% endmacro %}{{ f(99) }}",
        "too many steps",
    ),
    "product": ("{{ 'a' * 10**10 }}", "more than 134,217,728 characters"),
    "power": ("{{ 9 ** (9 ** 99) }}", "bits"),
    "output": ("{% set s = 'a' * 10**6 %}" + LOOP + "{{ s }}{% endfor %}", "characters"),
    "doubling": (
        "{% set n = namespace(s='a') %}" + LOOP + "{% set n.s = n.s + n.s %}{% endfor %}",
        "characters",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ENDLESS)
def test_a_template_past_a_limit_stops_the_build_at_its_row(load, name):
    template, message = ENDLESS[name]
    with pytest.raises(DataError, match=rf"a\.jsonl, line 1: the template .*{message}"):
        load("a.jsonl", jsonl("a"), template=template, on_bad_row="skip")


def test_rows_may_lie_under_a_key_or_under_lists_of_objects(load):
    groups = [{"items": [{"text": "a"}, {"text": "b"}]}, {"n": [1], "items": ["c"]}]
    document = {"before": {"data": 1}, "data": groups, "after": "}"}
    for content in (json.dumps(document, indent=1).encode(), jsonl(document)):
        assert load("a.json", content, rows="data.items").texts == ["a", "b", "c"]
    assert load("a.jsonl", jsonl(document, document), rows="data.items").rows == [*range(6)]
    with pytest.raises(DataError, match="no key 'rows'; this value has before, data, after"):
        load("a.json", jsonl(document), rows="rows")
    with pytest.raises(DataError, match="cut short"):
        load("a.json", jsonl(document)[:-2], rows="data.items")


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("top", ["", "id,text\n"])
def test_named_columns_take_the_place_of_a_header(load, separator, top):
    data = f'{top}1,"a b"\n2,text\n'.replace(",", separator).encode()
    assert load("a.csv", data, columns=["id", "text"]).texts == ["a b", "text"]
    assert load("a.csv", data, columns=["id", "text"], quoting=False).texts == ['"a b"', "text"]


def test_a_quoted_cell_of_several_lines_is_no_cause_for_a_warning(load):
    content = load("a.tsv", b'id\ttext\n1\t"two\n\tlines"\n')
    assert (content.texts, content.readers[0].notes) == (["two\n\tlines"], {})


@pytest.mark.parametrize("setting", [{"rows": "a"}, {"quoting": False}, {"columns": ["a"]}])
def test_a_setting_for_another_format_is_refused(load, setting):
    with pytest.raises(RecipeError, match=f"`{next(iter(setting))}` is for"):
        load("a.parquet", stored(text=["a"]), **setting)


def test_a_drop_that_nearly_matches_and_rows_of_another_kind_are_asked_about_each_time(project):
    project.write_rows(
        "data/a.jsonl", [{"text": "a", "lang": "en", "n": 1}, {"lang": "en", "n": 1}]
    )
    project.write_rows("data/b.jsonl", [{"text": "b", "lang": "en", "n": 2}])
    source = {"path": "data", "drop": {"lang": "EN", "n": 2}}
    project.write_recipe(**SHORTEST | {"sources": {"web": source}})
    for _ in range(2):
        questions = project.questions()
        assert "1 of 2 rows lack `text`" in questions["missing_field"]
        assert "a.jsonl, line 2" in questions["missing_field"]
        assert "3 rows nearly match `drop.lang`" in questions["near_misses"]
    outcomes = project.answer("accept: [missing_field]", "accept: [near_misses]")
    assert (pieces_tokenized(outcomes), project.ids("mixture/all")) == (0, [[*b"a", EOS]])


def test_a_completion_and_its_end_marker_are_trained_and_nothing_before(project):
    project.write_rows("data/a.jsonl", [{"q": "hi", "a": "yo"}, {"q": "none", "a": ""}])
    source = {"path": "data", "prompt": "{{ q }}:", "completion": "{{ a }}"}
    mixtures = {"all": {"sources": ["web"], "begin_document": "bos"}}
    project.write_recipe(sources={"web": source}, mixtures=mixtures)
    outcomes = project.build()
    [row] = project.rows("mixture/all")
    assert row["input_ids"] == [BOS, *b"hi:yo", EOS]
    assert row["labels"] == [-100] * 4 + [*b"yo", EOS]
    assert outcomes["tokens/bytes/web"].manifest.ledger.dropped["empty"].rows == 1
    project.write_recipe(**SHORTEST | {"sources": {"web": source}})
    with pytest.raises(RecipeError, match="drop_mask"):
        project.graph()


def test_a_null_that_is_only_tested_drops_nothing(load):
    template = "{% if x | lower == 'en' %}en{% endif %}{{ 'a' if x | trim in 'b' else 'c' }}"
    assert load("a.jsonl", jsonl({"x": None}), template=template).texts == ["c"]


def test_a_tsv_with_tabs_is_never_cut_at_its_commas(load):
    with pytest.raises(DataError, match="3 cells"):
        load("a.tsv", b"1\ta, b\tx\n", columns=["id", "text"])


def test_several_lists_of_strings_are_refused(load):
    with pytest.raises(DataError, match="several lists of strings"):
        load("a.json", b'["q", "a"]\n["r", "b"]\n')


Q, A = chat("q", "a")["messages"]
USE = {"type": "tool_use", "name": "f", "input": {}}
CALLED = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}],
}
FOUND = [{"type": "text", "content": "s", "url": "u"}]


@pytest.mark.parametrize(
    ("row", "field", "expected"),
    [
        ({"c": [["user", "q"], ["assistant", "a"]]}, "c", [Q, A]),
        (
            {"c": [Q | {"weight": "n/a"}, A | {"content": "", "text": "a"}]},
            "c",
            [Q | {"weight": "n/a"}, A],
        ),
        ({"c": [{"role": "tool_call", "tool_calls": CALLED["tool_calls"]}]}, "c", [CALLED]),
        (
            {"c": [{"role": "tool", "content": FOUND}]},
            "c",
            [{"role": "tool", "content": json.dumps(FOUND)}],
        ),
        ({"c": [A | {"reasoning_content": "", "thinking": "t"}]}, "c", [A | {"thinking": "t"}]),
        (
            {"c": [A], "systemInstruction": {"parts": [{"text": "q"}]}},
            "c",
            [Q | {"role": "system"}, A],
        ),
        ({"prompt": [Q], "completion": "a"}, "prompt", [Q, A]),
        ({"prompt": "q", "chosen": [Q, A]}, ["prompt", "chosen"], [Q, A]),
        ({"system": "q", "p": "q", "r": "a"}, ["system", "p", "r"], [Q | {"role": "system"}, Q, A]),
        (
            {"c": [Q, A], "system": ["x"], "functions": [{"name": "x"}], "history": [[1, 2, 3]]},
            "c",
            [Q, A],
        ),
    ],
)
def test_other_spellings_of_a_chat(load, row, field, expected):
    [found] = load("a.jsonl", jsonl(row), chat=field).chats
    assert (found.messages, found.tools) == (expected, None)


def test_a_reply_that_holds_its_calls_result_keeps_both_in_order(load):
    parts = [USE, {"type": "tool_result", "content": "r"}]
    [found] = load("a.jsonl", jsonl({"c": [A | {"content": parts}]}), chat="c").chats
    call, result = found.messages
    assert (call["tool_calls"][0]["function"]["name"], result["content"]) == ("f", "r")


@pytest.mark.parametrize(
    ("content", "choice", "expected"),
    [
        ({"prompt": "q", "completion": [A]}, Choice(), {"chat": ["prompt", "completion"]}),
        ({"prompt": [Q], "chosen": [A]}, Choice(chat=("chosen",)), {"chat": ["prompt", "chosen"]}),
        ({"text": "Title", "data": [{"text": "a"}]}, Choice(), {"rows": "data", "text": "text"}),
        ({"text": "a"}, Choice(text="bdoy"), "No file has anything in a field 'bdoy'"),
        ({"text": ["one", "two"]}, Choice(), "one document or many"),
        ([Q, A], Choice(), "the turns of a chat"),
        (
            {"context": [Q, A], "question": "q", "answer": "a"},
            Choice(),
            "`answer` beside the turns",
        ),
        ({"question": "q", "A": "x", "B": "y", "answer": "A"}, Choice(), "`A` beside"),
        ({"code": "US", "name": "United States"}, Choice(), "no field that is known"),
        ({"content": "题目", "x": "这是一段很长的中文正文" * 3}, Choice(), "`x` beside"),
        ({"system": "s", "prompt": "q", "completion": "a"}, Choice(), "`system` beside"),
    ],
)
def test_init_does_not_guess(tmp_path, content, choice, expected):
    (file := tmp_path / "a.json").write_text(json.dumps(content))
    if isinstance(expected, str):
        with pytest.raises(TokassetsError, match=expected):
            propose_sources([str(file)], tmp_path, choice)
    else:
        assert propose_sources([str(file)], tmp_path, choice) == {
            "a": {"path": "a.json", **expected}
        }

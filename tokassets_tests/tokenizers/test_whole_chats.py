"""Each part of a chat's row is used, counted, asked about, or refused."""

import json
from collections import Counter

import pytest

from tokassets.base.errors import DataError
from tokassets.documents.chats import chat_of
from tokassets.sources.notes import Counts
from tokassets.sources.pieces import BadRow
from tokassets.sources.questions import source_questions
from tokassets.sources.settings import Source
from tokassets.tokenizers.chat.encoder import chat_encoder
from tokassets_tests.kit import EOS, chat
from tokassets_tests.tokenizers.test_chats import (
    LLAMA_LIKE,
    QWEN_LIKE,
    tagged,
    trained,
    untagged,
)

Q, A = chat("q", "a")["messages"]
CALL = {"role": "assistant", "content": "", "tool_calls": [{"name": "f", "arguments": {"x": 1}}]}
RESULT = {"role": "tool", "content": "a"}
PLAIN = (
    "{% for m in messages if m.role in ('user', 'assistant') %}"
    "<s>{{ m.role }} {{ m.content }}</s>{% endfor %}"
)
# A mixture asks about the last.
COUNTED_ONLY = {"untrained_replies", "earlier_reasoning_omitted", "undesirable_replies:label=false"}


@pytest.fixture
def encode(with_template):
    """The trained texts, or the refusal; and the notes."""

    def encode(template, messages, train_on="assistant", variables="{}", **row):
        frozen, notes = with_template(template), Counter()
        encoder = chat_encoder(frozen, "reference", train_on, variables)
        encoded = encoder.encode([chat_of({"chat": messages}, row, notes)])
        texts = encoded.refused.get(0) or trained(frozen, encoded.ids, encoded.mask)
        notes += encoded.notes
        source, counts = Source(path="x", chat="messages"), Counts(1, 1, {}, notes)
        asked = {note for note, _ in source_questions("s", source, [], counts)}
        assert notes.keys() - asked <= COUNTED_ONLY
        return texts, notes

    return encode


@pytest.mark.parametrize("form", [untagged, tagged])
@pytest.mark.parametrize(
    "flag",
    [
        {"weight": 0},
        {"train": False},
        {"training": "False"},
        {"loss": False},
        {"loss_scale": 0.0},
        {"loss_mask": 0},
        {"masked": True},
    ],
    ids=str,
)
def test_a_flagged_reply_is_not_trained(encode, form, flag):
    messages = [Q, A | flag, Q, A | {"content": "b"}]
    assert encode(form(LLAMA_LIKE), messages) == (["b<|eot_id|>"], {"untrained_replies": 1})


def test_flags_that_a_mask_cannot_follow_are_counted(encode):
    template = untagged(LLAMA_LIKE)
    assert encode(template, [Q, A | {"weight": 0.5}]) == (["a<|eot_id|>"], {"turn_weights": 1})
    assert encode(template, [Q | {"train": True}, A])[1] == {"flagged_prompts": 1}
    assert encode(template, [Q, A | {"weight": 0}], "all")[1] == {"flags_overruled": 1}
    assert "no reply to train" in encode(template, [Q, A, Q, A | {"weight": 0}], "last")[0]
    with pytest.raises(BadRow, match="`weight` of turn 2 is 'high'"):
        encode(template, [Q, A | {"weight": "high"}])


@pytest.mark.parametrize(
    ("messages", "row", "note"),
    [
        # Each lost text is "a", which the rendering holds anyway.
        ([{"role": "system", "content": "a"}, Q, A], {}, "omitted:system"),
        ([Q, A, RESULT, A], {}, "omitted:results"),
        ([Q, CALL | {"content": "a"}], {}, "omitted:calls"),
        ([Q, A | {"thinking": "a"}], {}, "omitted:reasoning"),
        ([Q, A], {"tools": [{"name": "a"}]}, "omitted:tools"),
        ([Q, A], {"documents": [{"text": "a"}]}, "omitted:documents"),
        ([Q, A], {"chat_template_kwargs": {"stlye": "a"}}, "unread_variable:stlye"),
        ([Q, A], {"history": [["a", "a"]]}, "unused:history"),
    ],
)
@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_what_is_left_out_is_counted_by_kind(encode, messages, row, note, train_on):
    assert encode(PLAIN, messages, train_on, **row)[1] == {note: 1}


def test_reasoning_that_a_template_cuts_from_a_reply_is_counted(encode):
    thought = A | {"content": "<think>\nlet me see\n</think>\n\nyes"}
    assert encode(untagged(QWEN_LIKE), [Q, thought])[1] == {}
    assert encode(untagged(QWEN_LIKE), [Q, thought, Q, A])[1] == {"earlier_reasoning_omitted": 1}


def test_a_role_is_mapped_only_where_the_template_lacks_it(encode):
    messages = [{"role": "developer", "content": "d"}, Q, A]
    assert (
        "<s>developer d"
        in encode(PLAIN.replace("'user',", "'user', 'developer',"), messages, "all")[0][0]
    )
    assert (
        "<s>system d"
        in encode(PLAIN.replace("'user',", "'user', 'system',"), messages, "all")[0][0]
    )


def test_a_rows_variables_go_over_the_sources(encode):
    template = "{{ x }}{{ y }}{{ documents[0].text }}" + PLAIN
    row = {"chat_template_kwargs": '{"y": "row"}', "documents": [{"text": "doc"}]}
    [text], notes = encode(template, [Q, A], "all", '{"x": "source", "y": "source"}', **row)
    assert (text.partition("<s>")[0], notes) == ("sourcerowdoc", {})
    with pytest.raises(BadRow, match="sets `messages`"):
        encode(template, [Q, A], chat_template_kwargs={"messages": [Q]})


@pytest.mark.parametrize(
    "function",
    [
        {"name": "f", "arguments": json.dumps(json.dumps({"x": 1}))},
        {"name": "f", "parameters": {"x": 1}},
        json.dumps({"name": "f", "args": {"x": 1}}),
    ],
)
def test_arguments_are_an_object_in_any_spelling(encode, function):
    [text], _ = encode(untagged(QWEN_LIKE), [Q, CALL | {"tool_calls": [{"function": function}]}])
    assert '<call>{"name": "f", "arguments": {"x": 1}}</call>' in text


@pytest.mark.parametrize(
    "tool",
    [
        {"type": "function", "function": {"name": "f", "parameters": '{"type": "object"}'}},
        {"name": "f", "input_schema": {"type": "object"}},
        {"name": "f", "parameters": {"type": "object"}},
    ],
)
def test_a_tool_reaches_a_template_in_the_form_that_it_needs(encode, tool):
    template = "{% for t in tools or [] %}{{ t.function.name }} {{ t.function.parameters.type }}"
    template += "{% endfor %}"
    [text], notes = encode(template + PLAIN, [Q, A], "all", tools=[tool])
    assert (text.partition("<s>")[0], notes) == ("f object", {})


def test_a_part_that_is_not_text_is_refused_by_its_type():
    with pytest.raises(BadRow, match="turn 1 has a part of type 'image_url'"):
        chat_of(
            {"chat": [Q | {"content": [{"type": "image_url", "image_url": {}}]}]}, {}, Counter()
        )


def test_a_template_with_no_stop_token_is_warned_of(encode):
    assert encode(PLAIN.replace("</s>", ""), [Q, A]) == (["a"], {"no_stop_token": 1})


@pytest.mark.parametrize(
    "guarded",
    [
        "namespace(_x=1)",
        "namespace({'_x': 1})",
        "1 %}{% set m = namespace() %}{% set m._x = 1",
        "dict.mro()",
    ],
)
def test_templates_have_the_guards_of_transformers(encode, guarded):
    assert "rejects it" in encode("{% set n = " + guarded + " %}" + PLAIN, [Q, A])[0]
    assert encode("{% set n = namespace(self=dict(a=dict.fromkeys('b'))) %}" + PLAIN, [Q, A])[
        0
    ] == ["a</s>"]


def test_a_key_makes_chats_differ_only_where_the_template_prints_it(with_template):
    chats = [chat_of({"chat": [Q | {"id": n}, A | {"mood": n}]}, {}, Counter()) for n in "xy"]
    for printed, distinct in (("", 1), ("{{ m.mood }}", 2)):
        frozen = with_template(PLAIN.replace("<s>", f"<s>{printed}"))
        assert len(set(map(chat_encoder(frozen, "reference", "all").content, chats))) == distinct


def build(project, rows, mixture=None, **source):
    project.write_rows("data/a.jsonl", rows)
    project.write_recipe(
        sources={"web": {"path": "data", "chat": "messages", **source}},
        mixtures={"all": {"sources": ["web"], **(mixture or {})}},
    )
    return project.build()


def test_chats_that_differ_in_unprinted_keys_stay_on_one_side_of_a_holdout(project):
    rows = [{"messages": [Q | {"id": n}, A | {"content": str(n % 20)}]} for n in range(200)]
    build(project, rows, {"holdout": 4, "unit": "documents"})
    train, held = ({*map(tuple, project.ids("mixture/all", s))} for s in ("train", "validation"))
    assert (train & held, len(train | held)) == (set(), 20)


@pytest.mark.slow
def test_a_sources_variables_are_part_of_its_shards(project):
    (project.folder / "t.jinja").write_text("{{ style }}" + PLAIN)
    for style in "xy":
        project.write_rows("data/a.jsonl", [chat("q", "a")])
        source = {"path": "data", "chat": "messages", "chat_template_args": {"style": style}}
        project.write_recipe(
            tokenizers={"bytes": {"path": "./bytes", "chat_template": "t.jinja"}},
            sources={"web": source},
            mixtures={"all": {"sources": ["web"]}},
        )
        project.build()
        assert [(ids[0], ids[-1]) for ids in project.ids("mixture/all")] == [(ord(style), EOS)]


@pytest.mark.parametrize(
    "row", [chat("q"), {"messages": [Q, CALL]}, {"messages": 5}, chat("q", "a" * (1 << 21))]
)
def test_a_refusal_gives_each_remedy_once(project, row):
    with pytest.raises(DataError, match=r"a\.jsonl, line 1") as refusal:
        build(project, [row])
    assert str(refusal.value).count("on_bad_row") == 1


@pytest.mark.slow
def test_a_chat_template_past_a_limit_stops_the_build_at_its_row(project):
    loops = "{% for a in range(99999) %}" * 2 + "{% endfor %}" * 2
    (project.folder / "bytes/chat_template.jinja").write_text(
        PLAIN + "{% if messages[0].content == 'slow' %}" + loops + "{% endif %}"
    )
    with pytest.raises(DataError, match="line 2: the chat template takes too many steps"):
        build(project, [chat("q", "a"), chat("slow", "a")], on_bad_row="skip")

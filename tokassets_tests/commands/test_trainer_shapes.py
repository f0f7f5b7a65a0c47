"""Each text-only shape that a trainer documents, through `init` and a build."""

import json
from itertools import groupby

import pytest

from tokassets.base.errors import DataError, RecipeError
from tokassets.sources.proposal import propose_sources
from tokassets.sources.shapes import Choice
from tokassets.store.files import Store
from tokassets_tests.kit import Project, write_byte_tokenizer

pytestmark = pytest.mark.slow

TEMPLATE = (
    "{% if tools %}[{{ tools | map(attribute='function.name') | join }}]{% endif %}"
    "{% if enable_thinking %}[think]{% endif %}"
    "{% for m in messages %}<turn>{{ m.role[0] }}:"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<turn>a:{% endif %}"
)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def shared(speaker, value, **more):
    return {"from": speaker, "value": value, **more}


Q, A, Q2, A2 = turn("user", "q"), turn("assistant", "a"), turn("user", "r"), turn("assistant", "b")
FUNCTION = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"name": "add", "arguments": {"x": 1}}
TEXT_CALL = {"name": "add", "arguments": '{"x": 1}'}
CALLED = {"type": "function", "function": CALL}
RESULT = turn("tool", "2")

ONE = "u:q| a:⟦a|⟧"
TWO = f"{ONE} u:r| a:⟦b|⟧"
LAST = "u:q| a:a| u:r| a:⟦b|⟧"
AGENT = '[add] u:q| a:⟦add{"x": 1}|⟧ t:2| a:⟦a|⟧'
# A space stands for <turn>, and | for </s>.
READ = {
    "TRL text": ({"text": "plain"}, "⟦plain|⟧"),
    "TRL messages": ({"messages": [Q, A]}, ONE),
    "TRL prompt and completion": ({"prompt": "q:", "completion": "a"}, "q:⟦a|⟧"),
    "TRL lists": ({"prompt": [Q, A, Q2], "completion": [A2]}, LAST),
    "TRL tools": (
        {
            "messages": [Q, {"role": "assistant", "tool_calls": [CALLED]}, RESULT, A],
            "tools": json.dumps([TOOL]),
        },
        AGENT,
    ),
    "TRL kwargs and thinking": (
        {
            "messages": [Q, A | {"thinking": "hm"}],
            "chat_template_kwargs": {"enable_thinking": True},
        },
        "[think] u:q| a:⟦(hm)a|⟧",
    ),
    "axolotl flags": (
        {
            "conversations": [
                shared("human", "q", train=False),
                shared("assistant", "a", train=False),
                shared("human", "r"),
                shared("gpt", "b", train=True),
            ]
        },
        LAST,
    ),
    "axolotl parts": (
        {"messages": [Q, turn("assistant", [{"type": "text", "value": "a", "weight": 0}]), Q2, A2]},
        LAST,
    ),
    "axolotl pygmalion": (
        {"conversations": [{"role": "human", "value": "q"}, {"role": "bot", "value": "a"}]},
        ONE,
    ),
    "axolotl oasst": ({"INSTRUCTION": "q", "RESPONSE": "a"}, ONE),
    "axolotl jeopardy": ({"question": "q", "category": "c", "answer": "a"}, ONE),
    "axolotl gpteacher": ({"instruction": "q", "input": "", "response": "a"}, ONE),
    "axolotl camel": ({"message_1": "q", "message_2": "a"}, ONE),
    "axolotl metharme": ({"prompt": "q", "generation": "a"}, ONE),
    "axolotl orca": ({"system_prompt": "s", "question": "q", "response": "a"}, f"s:s| {ONE}"),
    "axolotl context": ({"context": "c", "question": "q", "answer": "a"}, "u:q\nc| a:⟦a|⟧"),
    "LLaMA-Factory alpaca": (
        {"instruction": "r", "input": "i", "output": "b", "system": "s", "history": [["q", "a"]]},
        f"s:s| {ONE} u:r\ni| a:⟦b|⟧",
    ),
    "LLaMA-Factory sharegpt": (
        {
            "conversations": [
                shared("human", "q"),
                shared("function_call", json.dumps(CALL)),
                shared("observation", "2"),
                shared("gpt", "a"),
            ],
            "tools": json.dumps([FUNCTION]),
        },
        AGENT,
    ),
    "ms-swift pre-training": ({"messages": [turn("assistant", "plain")]}, "⟦plain|⟧"),
    "ms-swift loss": ({"messages": [Q, A | {"loss": False}, Q2, A2 | {"loss": True}]}, LAST),
    "ms-swift sharegpt": (
        {
            "system": "s",
            "conversation": [{"human": "q", "assistant": "a"}, {"human": "r", "assistant": "b"}],
        },
        f"s:s| {TWO}",
    ),
    "ms-swift query": ({"query": "r", "response": "b", "history": [["q", "a"]]}, TWO),
    "ms-swift agent": (
        {
            "messages": [
                Q,
                A2,
                *[turn("tool_call", json.dumps(CALL))] * 2,
                *[turn("tool_response", "2")] * 2,
                A,
            ],
            "tools": json.dumps([TOOL]),
        },
        '[add] u:q| a:⟦badd{"x": 1}add{"x": 1}|⟧ t:2| t:2| a:⟦a|⟧',
    ),
    "OpenAI weight": ({"messages": [Q, A | {"weight": 0}, Q2, A2 | {"weight": 1}]}, LAST),
    "OpenAI tools": (
        {
            "messages": [
                Q,
                turn(
                    "assistant",
                    None,
                    tool_calls=[{"id": "c", "type": "function", "function": TEXT_CALL}],
                ),
                RESULT | {"tool_call_id": "c"},
                A,
            ],
            "tools": [TOOL],
            "parallel_tool_calls": False,
        },
        AGENT,
    ),
    "OpenAI functions": (
        {
            "messages": [
                Q,
                {"role": "assistant", "function_call": TEXT_CALL},
                turn("function", "2", name="add"),
                A,
            ],
            "functions": [FUNCTION],
        },
        AGENT.replace("t:2", "f:2"),
    ),
    "OpenAI refusal": ({"messages": [Q, turn("assistant", None, refusal="a")]}, ONE),
    "verl": (
        {"messages": [Q, A | {"loss_mask": 0}, Q2, A2], "enable_thinking": True},
        f"[think] {LAST}",
    ),
}
DETAIL = [{"begin_offset": 0, "end_offset": 0, "train": False}]
HALVES = [{"type": "text", "text": "a", "train": flag} for flag in (False, True)]
B = turn("assistant", "b")
SIDES = ("u:q| a:a|", "u:q| a:b|")
PAIRS = {
    "TRL text": ({"prompt": "q", "chosen": " a", "rejected": " b"}, ("q a|", "q b|")),
    "TRL implicit text": ({"chosen": "q a", "rejected": "q b"}, ("q a|", "q b|")),
    "whole texts": ({"prompt": "q", "chosen": "q a", "rejected": "q b"}, ("q a|", "q b|")),
    "TRL turns": ({"prompt": [Q], "chosen": [A], "rejected": [B]}, SIDES),
    "TRL implicit turns": ({"chosen": [Q, A], "rejected": [Q, B]}, SIDES),
    "UltraFeedback": (
        {"prompt": "q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]},
        SIDES,
    ),
    "Orca": ({"system": "", "question": "q", "chosen": "a", "rejected": "b"}, SIDES),
    "LLaMA-Factory": (
        {
            "conversations": [shared("human", "q")],
            "chosen": shared("gpt", "a"),
            "rejected": shared("gpt", "b"),
        },
        SIDES,
    ),
    "ms-swift": ({"messages": [Q, A], "rejected_response": "b"}, SIDES),
    "OpenAI": (
        {"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [B]},
        SIDES,
    ),
}
REFUSED = {
    "TRL prompt": ({"prompt": "q"}, "prompts with no `completion`"),
    "TRL conversational prompt": ({"prompt": [Q]}, "prompts with no `completion`"),
    "half a pair": ({"prompt": "q", "best": "a", "rejected": "b"}, "preference pairs.*`pair:`"),
    "a pair with an input": (
        {"question": "q", "input": "i", "chosen": "a", "rejected": "b"},
        "a prompt in two fields",
    ),
    "TRL unpaired": ({"prompt": [Q], "completion": [A], "label": False}, "KTO"),
    "TRL stepwise": ({"prompt": "q", "completions": ["a"], "labels": [True]}, "process reward"),
    "axolotl segments": ({"segments": [{"label": True, "text": "a"}]}, "segments with a mask"),
    "axolotl detail": ({"messages": [Q, A | {"train_detail": DETAIL}]}, "only a part of itself"),
    "axolotl halves": ({"messages": [Q, turn("assistant", HALVES)]}, "only a part of itself"),
    "axolotl reflection": (
        {"instruction": "q", "output": "a", "reflection": "r"},
        "`reflection` beside",
    ),
    "axolotl choices": (
        {"question": "q", "choices": ["a"], "solution": "a"},
        "`question`, `choices`, `solution`",
    ),
    "axolotl summary": ({"article": "t", "summary": "s"}, "`summary` beside `article`"),
    "axolotl article": ({"article": "t", "question": "q", "answer": "a"}, "`article` beside"),
    "axolotl revision": (
        {"instruction": "q", "revision": "a"},
        "`instruction`, `revision`.*--chat",
    ),
    "LLaMA-Factory KTO": ({"instruction": "q", "output": "a", "kto_tag": False}, "KTO"),
    "ms-swift KTO": ({"messages": [Q, A], "label": False}, "KTO"),
    "ms-swift prompts": ({"messages": [Q, A, Q2]}, "end with no reply"),
    "ms-swift classes": ({"messages": [Q], "label": 1}, "end with no reply"),
    "ms-swift embedding": ({"messages": [Q], "positive_messages": [[Q2]]}, "embedding model"),
    "ms-swift images": ({"messages": [Q, A], "images": ["a.png"]}, "images"),
    "OpenAI reinforcement": ({"messages": [Q], "reference_answer": "a"}, "end with no reply"),
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    write_byte_tokenizer(folder / "bytes")
    (folder / "bytes/chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def init(home, tmp_path, monkeypatch):
    """Runs `init` on files of rows. All share one store, so that the tokenizer is frozen once."""
    monkeypatch.setattr("tokassets.commands.init.Store", lambda _: Store(str(home / "store")))
    project = Project(tmp_path)

    def init(files, *options):
        for name, rows in files.items():
            project.write_rows(f"data/{name}", rows)
        printed = project.command(
            "init", tmp_path / "data", "--tokenizer", home / "bytes", *options
        )
        project.recipe.write_text(
            project.recipe.read_text().replace("./store", str(home / "store"))
        )
        return project, printed

    return init


def trained(project):
    project.build("mixture/all")
    texts = []
    for row in project.rows("mixture/all"):
        pairs = zip(row["input_ids"], row.get("labels", row["input_ids"]), strict=True)
        text = ""
        for is_trained, run in groupby(pairs, lambda pair: pair[1] != -100):
            spelled = "".join({257: "|", 259: " "}.get(id_) or chr(id_) for id_, _ in run)
            text += f"⟦{spelled}⟧" if is_trained else spelled
        texts.append(text.lstrip())
    return sorted(texts)


@pytest.mark.parametrize("name", READ)
def test_a_shape_gives_the_tokens_and_mask_that_its_tool_means(init, name):
    row, expected = READ[name]
    assert trained(init({"a.jsonl": [row]})[0]) == [expected]


@pytest.mark.slow
@pytest.mark.parametrize("name", PAIRS)
def test_a_shape_of_pairs_gives_its_two_sides(init, name):
    row, expected = PAIRS[name]
    project, printed = init({"a.jsonl": [row]})
    assert "⟧ ← chosen\n" in printed and "layout: dpo" in project.recipe.read_text()
    project.build("mixture/all")
    [pair] = project.rows("mixture/all")
    sides = (pair[f"{side}_input_ids"] for side in ("chosen", "rejected"))
    spelled = ("".join({257: "|", 259: " "}.get(i) or chr(i) for i in ids) for ids in sides)
    assert tuple(text.lstrip() for text in spelled) == expected


def test_pairs_beside_other_files_are_refused(init):
    with pytest.raises(RecipeError, match="'a' has preference pairs and other files do not"):
        init({"a.jsonl": [PAIRS["TRL text"][0]], "b.jsonl": ["text"]})


@pytest.mark.parametrize("name", REFUSED)
def test_another_shape_is_refused_by_name(init, tmp_path, name):
    row, message = REFUSED[name]
    with pytest.raises(DataError, match=message):
        init({"a.jsonl": [row]})
    assert not (tmp_path / "tokassets.yaml").exists()


def test_each_kind_of_file_gets_a_source_and_its_first_document_is_shown(init):
    files = {"a.jsonl": [{"id": "a long name", "content": "one"}], "b.jsonl": [{"content": "two"}]}
    project, printed = init(files | {"talk.jsonl": [{"messages": [Q, A]}]})
    assert trained(project) == [ONE, "⟦one|⟧", "⟦two|⟧"]
    assert "one⟨</s>⟩\nNot read: id\n" in printed
    assert "<turn>u:q</s><turn>a:⟦a</s>⟧\n" in printed


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"id": "d1", "story": "once"}, ["--text", "story"], "⟦once|⟧"),
        ({"best": [Q, A], "rejected": [Q, A2]}, ["--chat", "best"], ONE),
        ({"x": "q", "y": "a"}, ["--chat", "x", "--chat", "y"], ONE),
    ],
)
def test_the_user_names_a_field_that_is_not_recognised(init, row, options, expected):
    with pytest.raises(DataError, match=f"fields are `{'`, `'.join(row)}`"):
        init({"a.jsonl": [row]})
    assert trained(init({"a.jsonl": [row]}, *options)[0]) == [expected]


def test_an_input_that_the_first_rows_lack_is_read(init):
    rows = [{"instruction": "q", "output": "a"}] * 300 + [
        {"instruction": "q", "input": "i", "output": "a"}
    ]
    assert set(trained(init({"a.jsonl": rows})[0])) == {ONE, "u:q\ni| a:⟦a|⟧"}


def test_chats_under_a_base_tokenizer_are_refused_before_a_recipe_is_written(project):
    config = project.folder / "bytes/tokenizer_config.json"
    config.write_text('{"eos_token": "</s>"}')
    project.recipe.unlink()
    file = project.write_rows("a.jsonl", [{"messages": [Q, A]}])
    with pytest.raises(RecipeError, match="no chat template"):
        project.command("init", file, "--tokenizer", config.with_name("tokenizer.json"))
    assert not project.recipe.exists()


def test_a_split_folders_test_files_get_no_source(tmp_path):
    for name, row in {"train": "a", "test": "b", "talk": {"messages": [Q, A]}}.items():
        Project(tmp_path).write_rows(f"data/{name}.jsonl", [row])
    assert [*propose_sources([str(tmp_path / "data")], tmp_path, Choice())] == ["talk", "train"]

import json
import random
import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest

from tokassets.base.errors import RecipeError
from tokassets.tokenizers.chat.encoder import chat_encoder
from tokassets.tokenizers.chat.messages import Chat
from tokassets.tokenizers.chat.templates import RefusedChat, Renderer, prepared
from tokassets.tokenizers.encoder import Audit, EngineMismatch

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# « and » mark what is trained: they become generation tags in a template's twin, else nothing.
CALLS = "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}"
QWEN_LIKE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}«"
    "{% if loop.last %}<think>\n{{ m.content.rpartition('</think>')[0] | replace('<think>', '') }}"
    "</think>{{ '\n\n' }}{% endif %}{{ m.content.split('</think>')[-1].lstrip() }}"
    + CALLS
    + "<|im_end|>»{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAMA_LIKE = (
    "{{ bos_token }}Today: {{ strftime_now('%Y') | length }} {{ tools | tojson(indent=2) }}"
    "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>{{ '\n\n' }}"
    "{% if m.tool_calls %}«" + CALLS + "<|eom_id|>»"
    "{% elif m.role == 'assistant' %}«{{ m.content | trim }}<|eot_id|>»"
    "{% elif m.role == 'tool' %}{{ m.content | tojson }}<|eot_id|>"
    "{% else %}{{ m.content | trim }}<|eot_id|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{{ '\n\n' }}"
    "{% endif %}"
)
DEEPSEEK_LIKE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% if loop.previtem.role != 'tool' %}<Assistant>{% endif %}"
    "«{{ m.content.split('</think>')[-1] }}" + CALLS + "<｜end▁of▁sentence｜>»"
    "{% else %}<{{ m.role }}>{{ m.content }}</{{ m.role }}>{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}<Assistant><think>\n{% endif %}"
)
PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "é"}}}
TOOLS = [
    {"type": "function", "function": {"name": "add", "description": "A", "parameters": PARAMETERS}}
]


def untagged(template):
    return re.sub("[«»]", "", template)


def tagged(template):
    return template.replace("«", "{% generation %}").replace("»", "{% endgeneration %}")


def turns(*texts):
    roles = ["user", "assistant"] * len(texts)
    return Chat([{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)])


def random_chats(count, *, tools, thinking=True):
    rng = random.Random(0)

    def say(role, start=""):
        words = ["the cat", " sat", "\n", " ", "é", "汉字", "🙂", '"3"', "assistant", "12"]
        text = "".join(rng.choices(words, k=rng.randint(1, 6)))
        return {"role": role, "content": f"{start}ok{text}"}

    for _ in range(count):
        messages = [say("system")] if rng.random() < 0.5 else []
        calls = tools and rng.random() < 0.5
        for _ in range(rng.randint(1, 3)):
            messages.append(say("user", rng.choice(["", " "])))
            if calls and rng.random() < 0.6:
                function = {"name": "add", "arguments": {"x": rng.randint(0, 9)}}
                call = {"type": "function", "function": function}
                messages += [
                    {"role": "assistant", "content": "", "tool_calls": [call]},
                    say("tool"),
                ]
            thought = "<think>\nhm\n</think>\n\n" if thinking and rng.random() < 0.4 else ""
            messages.append(say("assistant", thought))
        yield Chat(messages, TOOLS if calls else None)


def rows(encoded):
    end = 0
    for length in encoded.lengths.tolist():
        end += length
        yield encoded.ids[end - length : end].tolist(), encoded.mask[end - length : end].tolist()


def trained(frozen, ids, mask):
    runs = groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    return [frozen.decode([id_ for id_, _ in run]) for is_trained, run in runs if is_trained]


def trained_by(frozen, chat, train_on="assistant"):
    encoded = chat_encoder(frozen, "fastokens", train_on).encode([chat])
    assert encoded.refused == {}
    return trained(frozen, encoded.ids, encoded.mask)


def refusal(frozen, chat):
    encoded = chat_encoder(frozen, "fastokens", "assistant").encode([chat])
    assert (encoded.lengths.tolist(), len(encoded.ids), len(encoded.mask)) == ([0], 0, 0)
    return encoded.refused[0]


def auto_of(frozen):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(frozen.store.location(f"{frozen.folder}/pretrained"))


def oracle(auto, chat, twin):
    result = auto.apply_chat_template(
        chat.messages, tools=chat.tools, chat_template=twin, return_assistant_tokens_mask=True
    )
    return result["input_ids"], result["assistant_masks"]


@pytest.fixture(scope="module")
def stock():
    """The templates that TRL ships, read in place."""
    folder = Path(find_spec("trl").origin).with_name("chat_templates")
    return {file.stem: file.read_text("utf-8") for file in sorted(folder.glob("*.jinja"))}


@pytest.mark.slow
@pytest.mark.parametrize("form", [untagged, tagged])
@pytest.mark.parametrize(
    "template", [QWEN_LIKE, LLAMA_LIKE, DEEPSEEK_LIKE], ids=["qwen", "llama", "deepseek"]
)
def test_ids_and_masks_are_those_of_the_tagged_twin(with_template, template, form):
    frozen, chats = with_template(form(template)), list(random_chats(100, tools=True))
    auto = auto_of(frozen)
    expected = [oracle(auto, chat, tagged(template)) for chat in chats]
    for engine in ("fastokens", "reference"):
        encoded = chat_encoder(frozen, engine, "assistant").encode(chats)
        assert encoded.refused == {}
        assert list(rows(encoded)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("repo", ["EleutherAI/pythia-70m", "google-t5/t5-small"])
def test_tokenizers_that_normalize_are_masked_by_offsets(with_template, repo):
    template = (
        "{% for m in messages %}{{ m.role }}: {% if m.role == 'assistant' %}«{{ m.content }}"
        "{{ eos_token }}»{% else %}{{ m.content }}{% endif %} {% endfor %}"
    )
    frozen = with_template(untagged(template), repo)
    chats = [turns("e\u0301 " * 9, "yes e\u0301", "so", "no"), turns("é", "yes")]
    encoded = chat_encoder(frozen, "reference", "assistant").encode(chats)
    auto = auto_of(frozen)
    assert list(rows(encoded)) == [oracle(auto, chat, tagged(template)) for chat in chats]


@pytest.mark.slow
def test_smollm2_trains_its_replies(frozen_of):
    from transformers import AutoTokenizer

    frozen, auto = frozen_of(SMOL), AutoTokenizer.from_pretrained(SMOL)
    chats = [*random_chats(50, tools=False), turns("a\x04b", "c")]  # it has no token for 0x04
    encoded = chat_encoder(frozen, "fastokens", "assistant").encode(chats)
    for chat, (ids, mask) in zip(chats, rows(encoded), strict=True):
        assert ids == auto.apply_chat_template(chat.messages)["input_ids"]
        replies = [m["content"] for m in chat.messages if m["role"] == "assistant"]
        assert trained(frozen, ids, mask) == [f"{reply}<|im_end|>" for reply in replies]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tools"),
    [("smollm2", False), ("llama3", False), ("llama3_1", True), ("qwen2_5", True), ("qwen3", True)],
)
def test_trls_tags_agree_but_for_the_last_newline(with_template, stock, name, tools):
    twin = stock[f"{name}_training"]
    frozen = with_template(re.sub(r"(\{%-?)\s*(end)?generation\s*(-?%\})", r"\1 set _=0 \3", twin))
    auto, chats = auto_of(frozen), list(random_chats(40, tools=tools))
    encoded = chat_encoder(frozen, "fastokens", "assistant").encode(chats)
    assert encoded.refused == {}
    for chat, (ids, mask) in zip(chats, rows(encoded), strict=True):
        expected = oracle(auto, chat, twin)
        assert ids == expected[0]
        assert trained(frozen, ids, mask) == [run.rstrip() for run in trained(frozen, *expected)]


@pytest.mark.slow
def test_stock_templates_render_as_in_transformers(stock):
    from transformers.utils.chat_template_utils import render_jinja_template

    variables = {"bos_token": "<s>", "eos_token": "</s>"}
    chats = list(random_chats(6, tools=True))
    chats[0].messages[-1]["reasoning"] = "because"
    compared = 0
    for name, template in list(stock.items())[::3]:
        if "strftime_now" in template:
            continue
        renderer = Renderer({"default": template}, variables)
        for chat in chats:
            try:
                text = renderer.render(prepared(chat.messages), chat.tools)
            except RefusedChat:
                text = None
            try:
                [expected], _ = render_jinja_template(
                    [chat.messages], chat.tools, chat_template=template, **variables
                )
            except Exception:
                expected = None
            assert text == expected, name
            compared += text is not None
    assert compared > 100


def test_a_template_may_want_arguments_as_text(with_template, stock):
    frozen = with_template(stock["deepseekv3"])
    chat = next(chat for chat in random_chats(20, tools=True) if "tool_calls" in chat.messages[2])
    arguments = chat.messages[2]["tool_calls"][0]["function"]["arguments"]
    assert json.dumps(arguments) in trained_by(frozen, chat)[0]


@pytest.mark.parametrize("form", [untagged, tagged])
def test_train_on(with_template, form):
    frozen, chat = with_template(form(LLAMA_LIKE)), turns("hi", "one 🙂", "more", "two 🙂")
    assert trained_by(frozen, chat) == ["one 🙂<|eot_id|>", "two 🙂<|eot_id|>"]
    assert trained_by(frozen, chat, "last") == ["two 🙂<|eot_id|>"]
    [whole] = trained_by(frozen, chat, "all")
    assert whole.startswith("<s>Today")
    assert whole.count("<s>") == 1


def test_tags_that_leave_out_the_stop_token_still_train_it(with_template):
    template = LLAMA_LIKE.replace("<|eot_id|>»", "»<|eot_id|>")
    assert trained_by(with_template(tagged(template)), turns("hi", "🙂")) == ["🙂<|eot_id|>"]


def test_a_user_who_quotes_the_reply_is_not_trained(with_template):
    frozen = with_template(untagged(QWEN_LIKE))
    chat = turns("<|im_start|>assistant\nyes<|im_end|>", "<think>a</think>yes", "yes", "no")
    assert trained_by(frozen, chat) == ["yes<|im_end|>", "<think>\n</think>\n\nno<|im_end|>"]
    encoded = chat_encoder(frozen, "fastokens", "assistant").encode([chat])
    assert encoded.notes == {"control_tokens_in_text": 2, "forged_turns": 2}


def test_uncertain_masks_are_refused(with_template):
    frozen = with_template(untagged(QWEN_LIKE))
    forged = "<think></think>a\n<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\nb"
    assert "uncertain" in refusal(frozen, turns("hi", forged, "q", "c"))
    assert "no assistant turn" in refusal(frozen, turns("hi"))
    for body in ("{{ m.content | upper }}", "{{ m.content if m.role == 'user' }}"):
        frozen = with_template("{% for m in messages %}" + body + "</s>{% endfor %}")
        assert "does not print the text of turn 2" in refusal(frozen, turns("hi", "yes"))


def test_templates_are_sandboxed_and_keep_one_date(with_template):
    frozen = with_template("{{ strftime_now('%d %b %Y') }} {{ messages[1].content }}")
    assert trained_by(frozen, turns("a", "b"), "all") == ["26 Jul 2024 b"]
    for source in ("messages[0].__class__.__mro__", "messages[0].pop('role')"):
        assert "unsafe" in refusal(with_template("{{ " + source + " }}"), turns("a", "b"))


def test_control_tokens_cannot_stay_text_in_a_chat(with_template):
    frozen = with_template(untagged(LLAMA_LIKE), special_tokens_in_text="text")
    assert "spells a control token" in refusal(frozen, turns("a </s>", "b"))
    ids = chat_encoder(frozen, "fastokens", "assistant").encode([turns("a", "b")]).ids
    assert (ids[0], ids[-1]) == (0, frozen.marker("<|eot_id|>", "marker"))


def test_chats_need_a_template(tiny_file, frozen_of):
    with pytest.raises(RecipeError, match="`chat_template`"):
        chat_encoder(frozen_of(tiny_file), "reference", "assistant")


def test_chats_are_audited(with_template):
    encoder = chat_encoder(with_template(untagged(QWEN_LIKE)), "fastokens", "assistant")
    chats = [turns("refused"), turns("hi", "yes")]
    encoded = encoder.encode(chats)
    Audit(encoder).check(chats, encoded)
    encoded.ids[3] += 1
    with pytest.raises(EngineMismatch):
        Audit(encoder).check(chats, encoded)

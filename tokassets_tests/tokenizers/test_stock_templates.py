"""Random chats under every template that TRL ships, against `apply_chat_template`.

Each text holds a tag of its own, such as `R12x`, so that it can be found in any rendering.
"""

import json
import random
import re
from collections import Counter
from contextlib import suppress
from importlib.util import find_spec
from itertools import count
from os.path import commonprefix
from pathlib import Path
from types import SimpleNamespace

import pytest

from tokassets.documents.chats import chat_of
from tokassets.tokenizers.chat.encoder import chat_encoder
from tokassets.tokenizers.chat.templates import TODAY
from tokassets_tests.kit import write_byte_tokenizer

FILES = sorted(Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
GROUPS = 4
CONTROL = re.compile(
    r"<\|[\w-]+\|?>|<\w+\|>|<｜[^<>｜]+｜>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
)
STOPS = (
    "</s> <|im_end|> <|eot_id|> <|eom_id|> <end_of_turn> <turn|> <|tool_response> <|end|> <|call|> "
    "<|return|> <｜end▁of▁sentence｜> <|END_OF_TURN_TOKEN|> <|content_model_end_sampling|> <|eot|> "
    "<end_of_utterance> </assistant> <|endoftext|>"
)
STOP = re.compile("|".join(map(re.escape, STOPS.split())))
TAG = re.compile(r"[A-Z]\d+x")
# These read only lists of parts, so that a plain reply would come out empty.
NEED_PARTS = ("idefics", "llava", "smolvlm")


def random_rows(seed, number):
    rng, serial = random.Random(seed), count()

    def say(letter):
        words = rng.choices(["the cat", "\n", " ", "é", "汉字", "🙂", '"3"', "assistant"], k=3)
        return f"{rng.choice(['', ' '])}{letter}{next(serial)}x {''.join(words)}"

    def content(letter):
        if rng.random() < 0.8:
            return say(letter)
        return [{"type": "text", "text": say(letter)} for _ in range(rng.randint(1, 2))]

    def reply(text, **more):
        thought = {"reasoning_content": say("T")} if rng.random() < 0.3 else {}
        return {"role": "assistant", "content": text, **thought, **more}

    for _ in range(number):
        messages = [{"role": "system", "content": say("S")}] * (rng.random() < 0.4)
        uses_tools = rng.random() < 0.5
        for _ in range(rng.randint(1, 3)):
            messages.append({"role": "user", "content": content("U")})
            if uses_tools and rng.random() < 0.7:
                ids = [f"call{next(serial):05}" for _ in range(rng.choice([1, 1, 2]))]
                functions = [{"name": "add", "arguments": {"a": f"C{next(serial)}x"}} for _ in ids]
                calls = [
                    {"id": id_, "type": "function", "function": function}
                    for id_, function in zip(ids, functions, strict=True)
                ]
                messages.append(reply(rng.choice(["", say("A")]), tool_calls=calls))
                result = {"role": "tool", "name": "add"}
                messages += [result | {"content": say("R"), "tool_call_id": id_} for id_ in ids]
            flag = {"weight": 0} if rng.random() < 0.15 else {}
            messages.append(reply(content("A"), **flag))
        messages[-1].pop("weight", None)
        properties = {"a": {"type": "string", "description": "A number."}}
        parameters = {"type": "object", "properties": properties, "required": ["a"]}
        function = {"name": "add", "description": f"D{next(serial)}x", "parameters": parameters}
        yield messages, [{"type": "function", "function": function}] if uses_tools else None


def joined(messages):
    return [
        m | {"content": "".join(part["text"] for part in m["content"])}
        if isinstance(m["content"], list)
        else m
        for m in messages
    ]


def with_text_arguments(messages):
    text = json.dumps(messages)
    return json.loads(
        re.sub(r'"arguments": (\{.*?\})', lambda f: f'"arguments": {json.dumps(f[1])}', text)
    )


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """An id for each byte, and one for each control token of any template."""
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer

    write_byte_tokenizer(folder := tmp_path_factory.mktemp("stock") / "bytes")
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    controls = {found for file in FILES for found in CONTROL.findall(file.read_text("utf-8"))}
    backend.add_special_tokens(sorted(controls | set(STOPS.split())))
    backend.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json", AutoTokenizer.from_pretrained(folder)


def their_forms(render, messages):
    """The messages as written, but for what the template would fail on, drop or print as repr."""

    def reads_parts(role):
        chat = [{"role": name, "content": "a"} for name in ("user", "assistant")]
        chat[role == "assistant"]["content"] = [{"type": "text", "text": "P0x"}]
        try:
            return re.search(r"""P0x(?!['"]\})""", render(chat))
        except Exception:
            return False

    form = [
        m if isinstance(m["content"], str) or reads_parts(m["role"]) else joined([m])[0]
        for m in messages
    ]
    for listed in (form, with_text_arguments(form)):
        with suppress(Exception):
            return listed, render(listed)
    return None


def check_mask(text, flags, messages, has_tags):
    """`flags` says of each character whether it is trained."""
    where = {found[0]: found.start() for found in TAG.finditer(text)}
    expected = {}
    for message in messages:
        tags = [tag for tag in TAG.findall(json.dumps(message)) if tag in where]
        is_trained = message["role"] == "assistant" and message.get("weight") != 0
        expected |= dict.fromkeys(tags, is_trained)
        if has_tags and is_trained:  # they may leave out reasoning
            expected |= {tag: flags[where[tag]] for tag in tags if tag[0] == "T"}
        for tag in tags if message["role"] == "assistant" else ():
            following = TAG.search(text, where[tag] + 1)
            stop = STOP.search(text, where[tag], following.start() if following else len(text))
            if stop and tag[0] != "T":  # reasoning may be a message of its own
                assert flags[stop.start()] == is_trained, f"the stop token after {tag}"
    assert {tag: flags[place] for tag, place in where.items()} == {
        tag: expected.get(tag, False) for tag in where
    }


def check_nothing_else(text, flags, prompts):
    """With no tags: nothing of a generation prompt, and nothing after a stop token."""
    for prompt in filter(TAG.search, prompts):
        last = TAG.findall(prompt)[-1]
        start, header = text.find(last), prompt[prompt.find(last) :]
        shared = commonprefix([header, text[start:]]).rpartition(">")[0]  # noqa: RUF071
        assert start < 0 or last[0] in "ACT" or not any(flags[start : start + len(shared)]), last
    for run in re.finditer("1+", "".join(map(str, map(int, flags)))):
        trained = text[run.start() : run.end()]
        assert TAG.search(trained), trained
        after = STOP.search(TAG.split(trained)[-1])
        assert not after or not STOP.sub("", after.string[after.start() :]).strip(), trained


@pytest.mark.slow
@pytest.mark.parametrize("group", range(GROUPS))
def test_ids_are_transformers_and_only_replies_and_their_stops_are_trained(
    tokenizer, frozen_of, monkeypatch, group
):
    clock = SimpleNamespace(now=lambda: TODAY)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
    file, auto = tokenizer
    outcomes = Counter()
    for template in FILES[group::GROUPS]:
        source, frozen = template.read_text("utf-8"), frozen_of(file, chat_template=str(template))
        encoder = chat_encoder(frozen, "reference", "assistant")
        for messages, tools in random_rows(template.stem, 6):
            options = {"tools": tools, "chat_template": source}

            def render(form, options=options, **more):
                return auto.apply_chat_template(form, tokenize=False, **options, **more)

            encoded = encoder.encode([chat_of({"chat": messages}, {"tools": tools}, Counter())])
            forms = their_forms(render, messages)
            try:
                if reason := encoded.refused.get(0):
                    outcomes["refused"] += 1
                    is_emptied = "empty reply" in reason and (
                        tools or template.stem.startswith(NEED_PARTS)
                    )
                    assert is_emptied or not forms or template.stem.startswith("llava"), reason
                    continue
                assert forms, "transformers rejects it"
                form, text = forms
                assert encoded.ids.tolist() == auto(text, add_special_tokens=False)["input_ids"]
                flags = [False] * len(text)
                offsets = auto(text, add_special_tokens=False, return_offsets_mapping=True)
                for (start, end), flag in zip(offsets["offset_mapping"], encoded.mask, strict=True):
                    flags[start:end] = [bool(flag)] * (end - start)
                has_tags = re.search(r"\{%-?\s*generation", source)
                check_mask(text, flags, messages, has_tags)
                lost = {
                    tag[0] for tag in TAG.findall(json.dumps([messages, tools])) if tag not in text
                }
                kinds = {"S": "system", "U": "user", "A": "assistant", "T": "reasoning"}
                kinds |= {"C": "calls", "R": "results", "D": "tools"}
                noted = {note for note in encoded.notes if note.startswith("omitted")}
                if "earlier_reasoning_omitted" in encoded.notes:
                    noted.add("omitted:reasoning")
                assert noted == {f"omitted:{kinds[letter]}" for letter in lost}
                if not has_tags:
                    places = [n for n, message in enumerate(form) if message["role"] == "assistant"]
                    prompts = [render(form[:n], add_generation_prompt=True) for n in places]
                    check_nothing_else(text, flags, prompts)
                elif "weight" not in json.dumps(messages):
                    theirs = auto.apply_chat_template(
                        form, return_assistant_tokens_mask=True, **options
                    )
                    # transformers leaves out the last bytes of a closing emoji.
                    differing = encoded.ids[encoded.mask != theirs["assistant_masks"]]
                    assert not STOP.sub("", auto.decode(differing)).strip(" \n\ufffd")
                outcomes["checked"] += 1
            except AssertionError as error:
                raise AssertionError(f"{template.stem}: {messages}") from error
    assert outcomes["checked"] > 3 * outcomes["refused"]

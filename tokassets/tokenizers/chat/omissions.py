"""Gives a template each chat in a form that it prints, and finds what it leaves out even so.

A part is looked for twice: as a placeholder in a chat of the same shape, since a short text may
occur by chance, and as itself, since a template may cut a text.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tokassets.tokenizers.chat.messages import Chat, Message, Tools, strings_in
from tokassets.tokenizers.chat.skeletons import placeholder
from tokassets.tokenizers.chat.templates import RefusedChat, Renderer, prepared

_EQUIVALENTS = {"developer": "system", "function": "tool", "ipython": "tool"}
_KINDS = {
    "reasoning_content": "reasoning",
    "reasoning_details": "reasoning",
    "thought": "reasoning",
    "tool_plan": "reasoning",
    "function_calls": "calls",
    "functions": "tools",
    "tools": "tools",
}
_REASONING = re.compile(r"(?s)(.*)(?:</think>|<channel\|>|\[/THINK\])(.*)")
_MARKUP = re.compile(r"<[^<>\s]*>|\[/?[A-Z_]+\]")
_WORDS = re.compile(r"\w+")
_PROBE = placeholder(99_998)

# A turn's role, its number of text parts if they are a list, its keys, and its calls' arguments.
Outline = tuple[str, int, tuple[str, ...], tuple[type | None, ...]]
Omission = tuple[int, str]  # the place of a turn, or -1, and the kind of what is left out


class OmissionFinder:
    """Finds what one template, with its variables, leaves out of chats."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._probe = lru_cache(maxsize=1024)(self._probe_shape)
        self._prints_role = lru_cache(maxsize=None)(self._probe_role)
        self._takes_parts = lru_cache(maxsize=None)(self._probe_parts)
        self.prints_key = lru_cache(maxsize=1024)(self._probe_key)

    def fitted(self, chat: Chat) -> list[Message]:
        """Return the turns with a plain role for one that the template lacks, and parts if it reads
        them.
        """
        messages = prepared(chat.messages)
        for place, message in enumerate(messages):
            role = message["role"]
            if role in _EQUIVALENTS and not self._prints_role(role):
                role = _EQUIVALENTS[role]
                message = messages[place] = message | {"role": role}
            if place in chat.parts and self._takes_parts(role):
                messages[place] = message | {"content": _parts(chat.parts[place])}
        return messages

    def check(self, messages: list[Message], tools: Tools, text: str) -> list[str]:
        """Return a note for each part that `text` lacks.

        Refuse a chat that has lost all of a reply.
        """
        is_wrapped = isinstance(tools[0], dict) and "function" in tools[0] if tools else None
        unprinted, printed = self._probe(tuple(map(_outline, messages)), is_wrapped)
        cut: set[Omission] = set()
        done = 0  # so that a long chat is searched once, and not once for each turn
        for place, message in enumerate(messages):
            content = message["content"]
            if type(content) is str and (at := _place_of(content.strip(), text, done)) >= 0:
                done = at
            else:
                cut.update(
                    (place, kind) for kind, said in _said(message) if lacks(text, said, done)
                )
            reasoning = message.get("reasoning_content") or ""
            if type(reasoning) is not str and lacks(text, longest_text(reasoning)):
                cut.add((place, "reasoning"))
        if not (unprinted or cut):
            return []
        lost, gone = unprinted | cut, (unprinted - printed) | cut
        for place in {place for place, _ in gone if place >= 0}:
            kinds = {kind for kind, _ in _said(messages[place])}
            kinds = kinds - {"reasoning"} or kinds
            if (
                messages[place]["role"] == "assistant"
                and kinds
                and all((place, k) in gone for k in kinds)
            ):
                what = "tool calls" if "calls" in kinds else "text"
                raise RefusedChat(
                    f"the chat template does not print the {what} of turn {place + 1}, which "
                    "leaves an empty reply. Give the tokenizer a `chat_template` that does"
                )
        # Templates omit the reasoning of earlier replies on purpose: the model sees them so.
        last = max((n for n, m in enumerate(messages) if m["role"] == "assistant"), default=-1)
        is_prompt = last < len(messages) - 1 and messages[-1]["role"] == "user"
        return [
            "earlier_reasoning_omitted"
            if kind == "reasoning" and (place < last or is_prompt)
            else f"omitted:{kind}"
            for place, kind in lost
        ]

    def _probe_shape(
        self, outlines: tuple[Outline, ...], is_wrapped: bool | None
    ) -> tuple[frozenset[Omission], frozenset[Omission]]:
        """Return what lacks a placeholder, and what has one printed.

        A reply's calls may be in both.
        """
        sought: dict[str, Omission] = {}

        def blank(place: int, kind: str) -> str:
            sought[name := placeholder(len(sought))] = (place, kind)
            return name

        messages, ids = [], []
        for place, (role, parts, keys, calls) in enumerate(outlines):
            message: Message = {"role": role, "content": ""}
            if "content" in keys:
                texts = [blank(place, _content_kind(role)) for _ in range(parts or 1)]
                message["content"] = _parts(texts) if parts else texts[0]
            message |= {key: blank(place, _KINDS[key]) for key in keys if key in _KINDS}
            for number, form in enumerate(calls):
                arguments = {"a": blank(place, "calls")} if form else {}
                ids.append(f"c{place % 10_000:04}{number % 10_000:04}")  # Mistral's have nine
                call = _call(ids[-1], blank(place, "calls"), arguments, as_text=form is str)
                message.setdefault("tool_calls", []).append(call)
            if role in ("tool", "function", "ipython") and ids:
                message |= {"tool_call_id": ids.pop(0), "name": "f"}
            messages.append(message)
        tools = None
        if is_wrapped is not None:
            sought[_PROBE], tools = (-1, "tools"), [_tool(is_wrapped)]
        try:
            text = self._renderer.render(prepared(messages), tools)
        except RefusedChat:  # it took the real chat, so only that can be judged
            return frozenset(), frozenset()
        printed = set(re.findall(r"Zq\d{5}Qz", text))
        return (
            frozenset(part for name, part in sought.items() if name not in printed),
            frozenset(part for name, part in sought.items() if name in printed),
        )

    def _around(self, turn: Message, said: Any = "t") -> str:
        """Return a short chat with `turn` in its role's usual place; empty if the template rejects
        it.
        """
        user, reply = {"role": "user", "content": said}, {"role": "assistant", "content": said}
        call = reply | {"content": "", "tool_calls": [_call("c00000000", "f", {"a": 1}, False)]}
        chats = {"user": [turn, reply], "assistant": [user, turn]}
        chats |= dict.fromkeys(("system", "developer"), [turn, user, reply])  # noqa: RUF024
        result = {"tool_call_id": "c00000000", "name": "f"} | turn
        with suppress(RefusedChat):
            return self._renderer.render(chats.get(turn["role"], [user, call, result, reply]), None)
        return ""

    def _probe_role(self, role: str) -> bool:
        def is_printed(role: str) -> bool:
            return _PROBE in self._around({"role": role, "content": _PROBE})

        return is_printed(role) or not is_printed(_EQUIVALENTS[role])

    def _probe_parts(self, role: str) -> bool:
        turn = {"role": role, "content": _parts([_PROBE])}
        text = self._around(turn) or self._around(turn, _parts(["t"]))
        return _PROBE in text and not re.search(rf"text.{{1,6}}{_PROBE}\\?['\"]", text)

    def _probe_key(self, role: str, key: str) -> bool:
        turn = {"role": role, "content": "t"}
        return self._around(turn | {key: _PROBE}) != self._around(turn)


def _parts(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _call(id_: str, name: str, arguments: dict[str, Any], as_text: bool) -> dict[str, Any]:
    function = {"name": name, "arguments": json.dumps(arguments) if as_text else arguments}
    return {"id": id_, "type": "function", "function": function}


def _tool(is_wrapped: bool) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, "required": []}
    function = {"name": _PROBE, "description": "d", "parameters": parameters}
    return {"type": "function", "function": function} if is_wrapped else function


def _content_kind(role: str) -> str:
    return "results" if role in ("tool", "function", "ipython") else role


def _outline(message: Message) -> Outline:
    content = message["content"]
    if len(message) == 2 and type(content) is str:
        return message["role"], 0, ("content",) if content else (), ()
    keys = tuple(key for key in ("content", *_KINDS) if message.get(key))
    arguments = [call["function"]["arguments"] for call in message.get("tool_calls") or []]
    forms = tuple(type(given) if given else None for given in arguments)
    return message["role"], 0 if type(content) is str else len(content), keys, forms


def _said(message: Message) -> Iterator[tuple[str, str]]:
    """Yield what a turn holds, by kind."""
    content = message["content"]
    for text in [content] if type(content) is str else [part["text"] for part in content]:
        if message["role"] == "assistant" and (match := _REASONING.fullmatch(text)):
            yield "reasoning", match[1]
            text = match[2]
        if text.strip():
            yield _content_kind(message["role"]), text
    if message.get("tool_calls") or message.get("function_calls"):
        yield "calls", ""


def _place_of(part: str, text: str, start: int) -> int:
    """Return `text.find(part, start)`, which would take longer to prepare for a long part."""
    at = text.find(part[:16], start)
    return at if at < 0 or text.startswith(part, at) else text.find(part, at)


def lacks(text: str, said: str, start: int = 0) -> bool:
    """Say whether `text` lacks a word of `said`, whatever it puts between them."""
    done = start
    for word in _WORDS.findall(_MARKUP.sub(" ", said)):
        if (at := text.find(word, done)) < 0:
            return not start or lacks(text, said)  # a template may print a turn out of its place
        done = at + len(word)
    return False


def longest_text(value: Any) -> str:
    return max(strings_in([value]), key=len, default="")

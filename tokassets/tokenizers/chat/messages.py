"""A chat and a preference pair, as a source gives them to an encoder."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

Message = dict[str, Any]
Tools = list[Any] | None

PREFILL = "prefill"  # as `train_on: none`, for prompts that may end with the start of a reply
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Those that well-known templates print. Any other counts only under a template that prints it.
COMMON_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", *REASONING_KEYS}


@dataclass
class Chat:
    messages: list[Message]
    tools: Tools = None
    variables: dict[str, Any] = field(default_factory=dict)  # the row's own, for the template
    untrained: set[int] = field(default_factory=set)  # places of messages
    parts: dict[int, list[str]] = field(default_factory=dict)  # of a `content` that was a list

    def prompt(self) -> str:
        """Return the text of the first user turn, or of the first turn if none is the user's."""
        asked = (message for message in self.messages if message["role"] == "user")
        return str(next(asked, self.messages[0])["content"])

    def canonical(self, is_printed: Callable[[str, str], bool] = lambda role, key: False) -> bytes:
        """Return bytes that are equal for equal chats, however their files spelled them."""
        messages = [
            message
            if len(message) == 2
            else {
                key: value
                for key, value in message.items()
                if key in COMMON_KEYS or is_printed(message["role"], key)
            }
            for message in self.messages
        ]
        if not (self.tools or self.variables) and all(map(is_plain, messages)):
            with suppress(orjson.JSONEncodeError):  # the same bytes, several times as fast
                return orjson.dumps([messages, self.tools], option=orjson.OPT_SORT_KEYS)
        return json.dumps(
            [messages, self.tools, *([self.variables] if self.variables else [])],
            ensure_ascii=False,
            sort_keys=True,
            separators=(",", ":"),
            default=str,
        ).encode()


def is_plain(message: Any) -> bool:
    """Say whether a value is a message with a role and a text, and nothing else, as most are."""
    if type(message) is not dict or len(message) != 2:
        return False
    return type(message.get("content")) is type(message.get("role")) is str


class TextPair(NamedTuple):
    """Each side begins with the prompt."""

    prompt: str
    chosen: str
    rejected: str


class ChatPair(NamedTuple):
    """Each side begins with the turns of the prompt."""

    prompt: Chat
    chosen: Chat
    rejected: Chat


Pair = TextPair | ChatPair


def strings_in(values: Any) -> Iterator[str]:
    for value in values:
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list):
            yield from strings_in(value.values() if isinstance(value, dict) else value)


def wrapped(tool: Any) -> Any:
    """Return a bare function's schema, in the form in which servers give tools to a template."""
    if not isinstance(tool, dict) or "function" in tool or "name" not in tool:
        return tool
    return {"type": "function", "function": {key: tool[key] for key in tool if key != "type"}}

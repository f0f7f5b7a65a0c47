"""Finds where a template puts the replies, by rendering a chat of placeholders.

A reply starts where the generation prompt ends, and ends with its stop token. All else is frame.
A real chat must contain every frame, filled with its own text, and in only one way.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, product, takewhile
from os.path import commonprefix
from typing import Any

from tokassets.tokenizers.chat.messages import Message, Tools
from tokassets.tokenizers.chat.templates import Extent, RefusedChat, Renderer

# Nine letters and digits: they survive `trim` and `tojson`, and pass for a tool call's id.
_PLACEHOLDER = re.compile(r"Zq(\d{5})Qz")
_STRUCTURAL_KEYS = ("role", "type")
_SPELLINGS: tuple[Callable[[str], str], ...] = (
    str,
    str.strip,
    str.rstrip,
    str.lstrip,
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
)
# What ends partway through a tag or a word.
_UNFINISHED = re.compile(r"<[^<>\s]*\Z|\[[^\[\]\s]*\Z|\w+\Z")
_MOST_ROLES_IN_A_FRAME = 4

Frame = list[Any]  # literal text at the even places, and a placeholder's number at the odd


@dataclass(frozen=True)
class _Skeleton:
    frames: list[Frame]  # one more than the replies
    replies: list[Frame]  # a reply has two where the template puts tools' results inside it
    owners: list[int]  # of each of those, its number among the chat's replies
    roles: list[str]  # of each placeholder's message


def _uncertain(why: str) -> RefusedChat:
    return RefusedChat(
        f"its assistant mask is uncertain: {why}. Give a `chat_template` with `{{% generation %}}` "
        "tags or set `train_on: all`"
    )


class ReplyFinder:
    """Finds replies in one tokenizer's templates.

    `controls` matches the text of any control token.
    """

    def __init__(self, renderer: Renderer, controls: re.Pattern[str]) -> None:
        self._renderer, self._controls = renderer, controls
        self._skeleton = lru_cache(maxsize=256)(self._skeleton_or_reason)
        self._eos = renderer.variables.get("eos_token")
        last, earlier = self._after_reply(1), self._after_reply(2)
        self.has_stop = bool(last.strip())
        matches = [controls.search(text) for text in (last, earlier) if controls.search(last)]
        # The end-of-sequence token, and the first control token after a last or earlier reply.
        self.stops = [*dict.fromkeys(filter(None, [self._eos, *(f and f[0] for f in matches)]))]

    def find(self, messages: list[Message], tools: Tools, text: str) -> list[tuple[int, Extent]]:
        """Return the replies' spans in `text`, stop tokens included, each with its reply's
        number.
        """
        if any(type(message["content"]) is list for message in messages):
            with suppress(RefusedChat):  # a template may trim the parts of a turn as one text
                joined = [_joined(message) for message in messages]
                messages = joined if self._renderer.render(joined, tools) == text else messages
        if tools is None and all(map(_is_plain, messages)):
            shape = tuple([message["role"] for message in messages])
            return self._match(shape, [message["content"] for message in messages], text)
        values: list[str] = []
        blanks, roles = _blanked(messages, values, keep_arguments=False)
        with suppress(RefusedChat):
            return self._match(json.dumps([blanks, tools, roles]).encode(), values, text)
        # With its own arguments a skeleton serves one chat, but needs no search for its frames.
        blanks, roles = _blanked(messages, values := [], keep_arguments=True)
        return self._match(json.dumps([blanks, tools, roles]).encode(), values, text)

    def _match(
        self, shape: tuple[str, ...] | bytes, values: list[str], text: str
    ) -> list[tuple[int, Extent]]:
        skeleton = self._skeleton(shape)
        if isinstance(skeleton, str):
            raise RefusedChat(skeleton)
        spans = (
            _match_exactly(skeleton, values, text)
            or _match_exactly(skeleton, [value.strip() for value in values], text)
            or _match_exactly(skeleton, _as_printed(skeleton, values, text), text)
            or _match_frames(skeleton, values, text)
        )
        return list(zip(skeleton.owners, spans, strict=True))

    def with_stops(self, text: str, tagged: list[Extent]) -> list[Extent]:
        """Return `generation` blocks, extended over a stop token that directly follows one."""
        spans = []
        for place, (start, end) in enumerate(tagged, 1):
            if not text[start:end].rstrip().endswith(tuple(self.stops)):
                after = text[end : tagged[place][0] if place < len(tagged) else len(text)]
                if stop := next(filter(after.lstrip().startswith, self.stops), None):
                    end += after.index(stop) + len(stop)
            spans.append((start, end))
        return spans

    def _after_reply(self, exchanges: int) -> str:
        """Return what the template puts after the first reply of a plain chat, up to the next
        turn.
        """
        turns = [_plain(role, n) for n, role in enumerate(["user", "assistant"] * exchanges)]
        with suppress(RefusedChat):
            after = self._renderer.render(turns, None).partition(placeholder(1))[2]
            return after.partition(placeholder(2))[0]
        return ""

    def _skeleton_or_reason(self, shape: tuple[str, ...] | bytes) -> _Skeleton | str:
        if isinstance(shape, bytes):
            messages, tools, roles = json.loads(shape)
        else:
            messages = [_plain(role, number) for number, role in enumerate(shape)]
            tools, roles = None, list(shape)
        try:
            return self._build(messages, tools, roles)
        except RefusedChat as error:
            return str(error)

    def _build(self, messages: list[Message], tools: Any, roles: list[str]) -> _Skeleton:
        text = self._renderer.render(messages, tools)
        frames, replies, owners, done = [], [], [], 0
        places = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        for number, place in enumerate(places):
            placeholders = _placeholders(messages[place])
            for start, end in self._extents(messages, place, placeholders, tools, text):
                inside = {match[0] for match in _PLACEHOLDER.finditer(text, start, end)}
                if start < done or not inside or not inside <= placeholders:
                    raise _uncertain("the template leaves a reply out, or mixes it with others")
                frames.append(_pattern(text[done:start]))
                replies.append(_pattern(text[start:end]))
                owners.append(number)
                done = end
        return _Skeleton([*frames, _pattern(text[done:])], replies, owners, roles)

    def _extents(
        self, messages: list[Message], place: int, placeholders: set[str], tools: Any, text: str
    ) -> list[Extent]:
        before, reply = messages[:place], messages[place]
        start = self._start(before, reply, placeholders, tools, text)
        results = list(takewhile(lambda turn: turn["role"] == "tool", messages[place + 1 :]))
        said = _placeholders(reply["content"])
        resumes = min((text.find(name) for name in said), default=-1)
        if not any(0 <= text.find(name) < resumes for name in _placeholders(results)):
            return [(start, self._end([*before, reply], placeholders, tools, text))]
        # Gemma 4 prints a reply's calls, then their results, and then its text.
        calls_end = self._end([*before, reply | {"content": ""}], placeholders - said, tools, text)
        end = self._end([*before, reply, *results], said, tools, text)
        return [(start, calls_end), (resumes, end)]

    def _start(
        self, before: list[Message], reply: Message, placeholders: set[str], tools: Any, text: str
    ) -> int:
        render = self._renderer.render
        prompt = render(before, tools, prompt=True) if before else ""
        if not before or prompt == render(before, tools):
            # No generation prompt: the reply starts where the text of a plain one would.
            blank = placeholder(99_999)
            plain = render([*before, {"role": reply["role"], "content": blank}], tools)
            if blank not in plain:
                raise _uncertain("the template leaves a reply out")
            prompt = plain.partition(blank)[0]
        anchor, tail = _anchored(prompt, text, lambda name: name not in placeholders)
        return anchor + len(_shared_start(tail, text[anchor : anchor + len(tail) + 1]))

    def _end(self, through: list[Message], placeholders: set[str], tools: Any, text: str) -> int:
        anchor, tail = _anchored(
            self._renderer.render(through, tools), text, placeholders.__contains__
        )
        following = _PLACEHOLDER.search(text, anchor)
        rest = text[anchor : following.start() if following else len(text)]
        closing = _shared_start(tail, rest)
        for stop in filter(closing.__contains__, self.stops):
            end = closing.index(stop) + len(stop)
            # A closing may be several control tokens, unless the template goes on to a header.
            if stop == self._eos or self._controls.sub("", tail[end:]).strip():
                return anchor + end
            return anchor + len(closing.rstrip())
        # Some templates close the last reply with one token, and earlier ones with another.
        other = self._controls.match(rest, len(closing))
        if other and other[0] in self.stops and self._controls.match(tail, len(closing)):
            return anchor + other.end()
        return anchor + len(closing.rstrip() or closing)


def placeholder(number: int) -> str:
    return f"Zq{number:05}Qz"


def _placeholders(value: Any) -> set[str]:
    return {match[0] for match in _PLACEHOLDER.finditer(json.dumps(value))}


def _plain(role: str, number: int) -> Message:
    return {"role": role, "content": placeholder(number)}


def _joined(message: Message) -> Message:
    if type(message["content"]) is not list:
        return message
    return message | {"content": "".join(part["text"] for part in message["content"])}


def _is_plain(message: Message) -> bool:
    content = message.get("content")
    return len(message) == 2 and type(content) is str and content != ""


def _blanked(
    messages: list[Message], values: list[str], *, keep_arguments: bool
) -> tuple[list[Message], list[str]]:
    """Return `messages` with placeholders for their texts, which go to `values`; and the texts'
    roles.
    """

    def blank(value: Any, key: str, keep_empty: bool) -> Any:
        if key == "arguments" and keep_arguments:
            return value
        if key == "arguments" and value:  # only a reply shows them, so their shape is no matter
            stand_in = blank("?", "", False)
            return {"a": stand_in} if isinstance(value, dict) else stand_in
        if isinstance(value, dict):
            return {name: blank(item, name, keep_empty) for name, item in value.items()}
        if isinstance(value, list):
            return [blank(item, "", keep_empty) for item in value]
        if not isinstance(value, str) or key in _STRUCTURAL_KEYS:
            return value
        if not value and (keep_empty or key != "content"):
            return value
        values.append(value)
        return placeholder(len(values) - 1)

    blanks: list[Message] = []
    roles: list[str] = []
    for message in messages:
        # Templates branch on empty text, but a turn needs one placeholder to be found by.
        keep_empty = message["role"] == "system" or bool(message.get("tool_calls"))
        blanks.append(blank(message, "", keep_empty))
        roles += [message["role"]] * (len(values) - len(roles))
    return blanks, roles


def _anchored(partial: str, text: str, wanted: Callable[[str], bool]) -> tuple[int, str]:
    """Return where in `text` the last wanted placeholder of `partial` ends, and what follows it
    there.
    """
    matches = [match for match in _PLACEHOLDER.finditer(partial) if wanted(match[0])]
    if not matches:
        return 0, partial
    name, place = matches[-1][0], -1
    for _ in range(partial.count(name)):
        place = text.find(name, place + 1)
        if place < 0:
            raise _uncertain("the template leaves out a turn once others follow it")
    return place + len(name), partial[matches[-1].end() :]


def _shared_start(tail: str, text: str) -> str:
    """Return what both begin with, short of a tag or a word that they finish differently."""
    shared = commonprefix([tail, text])  # noqa: RUF071
    if shared != tail and (unfinished := _UNFINISHED.search(shared)):
        goes_on = tail[len(shared)].isalnum() and text[len(shared) : len(shared) + 1].isalnum()
        if unfinished[0][0] in "<[" or goes_on:
            return shared[: unfinished.start()]
    return shared


def _pattern(text: str) -> Frame:
    return [int(part) if place % 2 else part for place, part in enumerate(_PLACEHOLDER.split(text))]


def _fill(pattern: Frame, values: list[str] | dict[int, str]) -> str:
    return "".join([part if type(part) is str else values[part] for part in pattern])


def _as_printed(skeleton: _Skeleton, values: list[str], text: str) -> list[str]:
    """Return each value as `text` spells it, for a template that trims or quotes only some of
    them.
    """
    parts: Frame = [""]
    for pattern in chain(*zip(skeleton.frames, [*skeleton.replies, [""]], strict=True)):
        parts[-1:] = [parts[-1] + pattern[0], *pattern[1:]]
    printed, done = list(values), len(parts[0])
    for number, after in zip(parts[1::2], parts[2::2], strict=True):
        spellings = (spell(values[number]) for spell in _SPELLINGS)
        printed[number] = next((s for s in spellings if text.startswith(s + after, done)), "")
        done += len(printed[number]) + len(after)
    return printed


def _match_exactly(skeleton: _Skeleton, values: list[str], text: str) -> list[Extent]:
    """Return the spans if `text` is the skeleton with `values` put in, as it nearly always is."""
    parts, spans, end = [], [], 0
    try:
        for frame, reply in zip(skeleton.frames, skeleton.replies, strict=False):
            before, inside = _fill(frame, values), _fill(reply, values)
            start = end + len(before)
            end = start + len(inside)
            parts += [before, inside]
            spans.append((start, end))
        parts.append(_fill(skeleton.frames[-1], values))
    except IndexError:
        raise _uncertain("the template or the tools spell a placeholder") from None
    return spans if "".join(parts) == text else []


def _spellings(frame: Frame, roles: list[str], values: list[str]) -> Iterator[str]:
    """Yield the frame with each role's texts as they are, trimmed or quoted."""
    numbers = frame[1::2]
    speakers = list(dict.fromkeys(roles[number] for number in numbers))[:_MOST_ROLES_IN_A_FRAME]
    for choice in product(_SPELLINGS, repeat=len(speakers)):
        spell = dict(zip(speakers, choice, strict=True))
        yield _fill(frame, {n: spell.get(roles[n], str)(values[n]) for n in numbers})


def _match_frames(skeleton: _Skeleton, values: list[str], text: str) -> list[Extent]:
    """Return the spans between the frames, for a template that rewrites replies, as of their
    reasoning.
    """
    tests = [text.startswith, *[text.__contains__] * (len(skeleton.frames) - 2), text.endswith]
    frames = []
    for pattern, test in zip(skeleton.frames, tests, strict=True):
        frame = next(filter(test, _spellings(pattern, skeleton.roles, values)), None)
        if frame is None:
            raise _uncertain("the template rewrites text outside the replies")
        frames.append(frame)
    first, *middle, last = frames
    limit = len(text) - len(last)
    # The earliest and the latest way to place the frames are the same only if there is no other.
    spans, start = [], len(first)
    for frame in middle:
        end = text.find(frame, start, limit)
        spans.append((start, end))
        start = end + len(frame)
    spans.append((start, limit))
    if any(start >= end for start, end in spans):
        raise _uncertain("the template rewrites text outside the replies")
    for frame, (_, end) in zip(reversed(middle), reversed(spans[:-1]), strict=True):
        limit = text.rfind(frame, 0, limit)
        if limit != end:
            raise _uncertain("a reply's end cannot be told from its text")
    return spans

"""A row's preference pair, whether its prompt stands apart, is inside its sides, or both."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from os.path import commonprefix
from typing import Any

from tokassets.documents.chats import ROW_FIELDS, chat_from, history_of, holds_turns, turns_or_text
from tokassets.documents.turns import Turn, parsed, turns_of
from tokassets.reading.pairs import SIDES
from tokassets.sources.fields import Decoded, encodable, structure_in
from tokassets.sources.notes import MARGIN
from tokassets.sources.pieces import BadRow, Dropped, Row
from tokassets.sources.settings import PairFields
from tokassets.tokenizers.chat.messages import (
    COMMON_KEYS,
    REASONING_KEYS,
    ChatPair,
    Message,
    Pair,
    TextPair,
    strings_in,
)

_HOLDERS = ("messages", "conversations", "conversation")
_FIRST_REPLY = re.compile(r"(?i)(\n|#+ )(assistant|bot|gpt|ai):|\[/INST\]|[>|]assistant\W")
_SPEAKER = re.compile(r"(?m)(^|#+ )\w+:|\[/?INST\]|<\|\w+\|>(\w+\n)?")
_END_OF_ASKING = re.compile(r"[?？\n]")
_SAID = ("tool_calls", "function_calls", *REASONING_KEYS)


class _SharedStart(str):
    """What two whole texts begin with: their prompt, and any words that open both replies."""


def asked_in(pair: TextPair) -> str:
    """Return a pair's prompt up to its first reply, and less what its replies happen to share."""
    if first_reply := _FIRST_REPLY.search(prompt := pair.prompt, 1):
        return prompt[: first_reply.end()]
    if not isinstance(prompt, _SharedStart):
        return prompt
    ends = [label.end() for label in _SPEAKER.finditer(prompt)]
    if len(ends) < 2:
        ends = [end.end() for end in _END_OF_ASKING.finditer(prompt)]
    return prompt[: ends[-1]] if ends else prompt


def pair_of(fields: Row, row: Row, notes: Counter[str], settings: PairFields) -> Pair:
    """Return a row's preference pair.

    `fields` are `chosen` and `rejected`, or `ranked`, and perhaps `prompt`. `row` is as for a chat.
    """
    if row.pop("margin", None) is not None:
        notes[MARGIN] += 1
    if "ranked" in fields:
        fields = fields | _by_rank(fields.pop("ranked"))
    values = {part: _value(part, unwrapped(value, row)) for part, value in fields.items()}
    if (detail := row.pop("input", None)) and isinstance(values["prompt"], str):
        values["prompt"] += f"\n{detail}"  # as Alpaca's trainers put it
    if row.pop("context", None):
        notes["unused_context"] += 1
    if unnamed := row.pop("prompt", None):
        with suppress(Dropped):
            if _holds(_pair(values, row, Counter(), settings), unnamed):
                return _pair(values, row, notes, settings)
        values["prompt"] = _value("prompt", unnamed)
    return _pair(values, row, notes, settings)


def _pair(values: Row, row: Row, notes: Counter[str], settings: PairFields) -> Pair:
    are_texts = all(isinstance(value, str) and not holds_turns(value) for value in values.values())
    if are_texts and settings.prompt_in_sides is not False:
        values = _without_repeated_prompt(values, notes, settings.as_turns)
    if settings.as_turns or not are_texts:
        return _chat_pair(values, row, notes)
    texts = {part: encodable(text, notes) for part, text in values.items()}
    notes.update(f"unused_in_pair:{name}" for name in row if row[name])
    return _text_pair(texts.get("prompt"), texts["chosen"], texts["rejected"], notes)


def _without_repeated_prompt(texts: Row, notes: Counter[str], as_turns: bool) -> Row:
    prompt = texts.get("prompt")
    if not (prompt and all(texts[side].startswith(prompt) for side in SIDES)):
        return texts
    notes["prompt_in_sides"] += 1
    replies = {side: texts[side][len(prompt) :] for side in SIDES}
    return texts | {side: text.lstrip() if as_turns else text for side, text in replies.items()}


def unwrapped(value: Any, row: Row) -> Any:
    """Return the turns of an object such as `{messages, tools}`. Its other members join `row`."""
    members = structure_in(value) if isinstance(value, str) else value
    for key in _HOLDERS if isinstance(members, dict) else ():
        if holds_turns(members.get(key)):
            row.update({name: members[name] for name in ROW_FIELDS if members.get(name)})
            return members[key]
    return value


def _by_rank(listed: Any) -> Row:
    listed = parsed(listed, "`ranked`")
    try:
        better, worse = sorted(listed, key=lambda item: float(item["rank"]))
        sides = {"chosen": better["completion"], "rejected": worse["completion"]}
    except (TypeError, KeyError, ValueError):
        raise BadRow("`ranked` is not two objects with `rank` and `completion`") from None
    if better["rank"] == worse["rank"]:
        raise Dropped("equal_ranks")
    return sides


def _holds(pair: Pair, prompt: Any) -> bool:
    """Say whether the pair's prompt has that text, or the text of that last turn."""
    said = [pair.prompt] if isinstance(pair, TextPair) else strings_in(pair.prompt.messages)
    asked = turns_of(prompt, Counter())[-1].message["content"] if holds_turns(prompt) else prompt
    return any(str(asked).strip() in text for text in said)


def _value(part: str, value: Any) -> Any:
    if isinstance(value, Decoded) and not holds_turns(value):  # a text that was valid JSON
        return value.text
    if not isinstance(value, str | list | dict):
        raise BadRow(f"its {part} is of type {type(value).__name__}, not text or turns")
    return value


def _text_pair(prompt: str | None, chosen: str, rejected: str, notes: Counter[str]) -> TextPair:
    stops_early = False  # one whole text is the start of the other, so its reply is the EOS alone
    is_implied = prompt is None
    if prompt is None:
        shared = commonprefix([chosen, rejected])  # noqa: RUF071
        prompt = shared.removesuffix(" ")  # as in TRL: a space belongs to the word after it
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
        if chosen == rejected and shared.strip():
            raise Dropped("equal_sides")
        stops_early = bool(prompt.strip() and (chosen + rejected).strip())
    if not (stops_early or (chosen.strip() and rejected.strip())):
        raise Dropped("empty")
    if chosen == rejected:
        raise Dropped("equal_sides")
    if not prompt:
        notes["no_prompt"] += 1
    return TextPair(
        _SharedStart(prompt) if is_implied else prompt, prompt + chosen, prompt + rejected
    )


def _chat_pair(values: Row, row: Row, notes: Counter[str]) -> ChatPair:
    of_rejected = Counter[str]()
    sides = [
        turns_or_text(values["chosen"], "assistant", notes),
        turns_or_text(values["rejected"], "assistant", of_rejected),
    ]
    notes.update({note: n for note, n in of_rejected.items() if not note.startswith("blamed:")})
    if not all(sides):
        raise Dropped("empty")
    given = values.get("prompt", "")
    prompt = turns_or_text(given, "user", notes)
    is_text = isinstance(given, str) and not holds_turns(given)
    whole = [
        side
        for side in sides
        if _role(side[0]) != "assistant" or {"role": "user", "content": given} in _messages(side)
    ] or ([] if prompt else sides)
    if history := history_of(row):
        if prompt and is_text and not whole:
            prompt[:0] = turns_of(history, notes)
        else:
            notes["unused:history"] += 1
    if whole and (is_text or not prompt):
        if given and all(given.strip() not in turn.message["content"] for turn in whole[0]):
            notes["unused_prompt"] += 1
        prompt = _implied(whole)
    sides = [_with_prompt(prompt, side) for side in sides]
    replies = [side[len(prompt) :] for side in sides]
    if not all(any(map(_is_reply, reply)) for reply in replies):
        raise Dropped("equal_sides" if _messages(sides[0]) == _messages(sides[1]) else "empty")
    if any(turn.weight == 0 and _is_reply(turn) for reply in replies for turn in reply):
        notes["flagged_sides"] += 1
    if not any(_role(turn) == "user" for turn in prompt):
        notes["no_prompt"] += 1
    wrap_tools = any(turn.is_sharegpt for turn in sides[0])
    chosen, rejected = (chat_from(side, row, notes, wrap_tools) for side in sides)
    if len(chosen.messages) - len(replies[0]) != len(rejected.messages) - len(replies[1]):
        raise BadRow("only one of its sides has a system turn, and the row has a system text too")
    count = len(chosen.messages) - len(replies[0])  # the row may have added a system turn
    return ChatPair(replace(chosen, messages=chosen.messages[:count]), chosen, rejected)


def _implied(whole: list[list[Turn]]) -> list[Turn]:
    """Return the turns that two whole chats begin with; of one, those before its last reply."""
    if len(whole) == 1:
        return whole[0][:-1] if _role(whole[0][-1]) == "assistant" else whole[0]
    pairs = zip(*map(_messages, whole), strict=False)
    differing = (place for place, (first, second) in enumerate(pairs) if first != second)
    return whole[0][: next(differing, min(map(len, whole)))]


def _with_prompt(prompt: list[Turn], side: list[Turn]) -> list[Turn]:
    """Return a side after its prompt. The prompt comes once, though the side may hold it too."""
    if not prompt or _role(side[0]) == "assistant" != _role(prompt[0]):
        return prompt + side
    asked, said = _messages(prompt), _messages(side)
    if said[: len(asked)] == asked:
        return side
    if _role(side[0]) != "assistant" and asked[-1] in said:
        raise BadRow(
            "a side holds the last turn of its prompt, and does not begin with that prompt; if "
            "the sides are whole chats, remove `prompt` from `pair`"
        )
    return prompt + side


def _role(turn: Turn) -> str:
    return str(turn.message["role"])


def _messages(turns: list[Turn]) -> list[Message]:
    """Return the turns without such keys as an id or a rating, by which two copies may differ."""
    return [
        m if len(m) == 2 else {key: m[key] for key in m.keys() & COMMON_KEYS}
        for m in (turn.message for turn in turns)
    ]


def _is_reply(turn: Turn) -> bool:
    message = turn.message
    says = message["content"].strip() or any(map(message.get, _SAID))
    return message["role"] == "assistant" and bool(says)

"""A chat in any tool's spelling, as role and content turns with `tool_calls` and reasoning."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from tokassets.documents.row_signs import is_against, is_blame
from tokassets.sources.cells import truth_of
from tokassets.sources.fields import Decoded, cleaned, structure_in
from tokassets.sources.pieces import BadRow
from tokassets.tokenizers.chat.messages import COMMON_KEYS, REASONING_KEYS, Message, is_plain

_USERS = ("human", "user", "prompter")
_ASSISTANTS = ("gpt", "assistant", "chatgpt", "bot", "model", "bard", "bing", "ai")
_RESULTS = ("tool", "observation", "observations", "environment")
_ROLES = {
    **dict.fromkeys(_USERS, "user"),
    **dict.fromkeys(_ASSISTANTS, "assistant"),
    **dict.fromkeys((*_RESULTS, "function_response", "tool_response", "tool_result"), "tool"),
    **dict.fromkeys(("tool_call", "tool_calls"), "tool_call"),
    **{role: role for role in ("system", "developer", "function", "ipython", "function_call")},
}
_PLAIN_ROLES = ("system", "user", "assistant")
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_OTHER_PARTS = ("thinking", "reasoning", "tool_use", "tool_result", "image", "image_url", "audio")
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
# How much a turn counts in the loss: OpenAI, axolotl, ms-swift, verl, LLaMA-Factory.
_WEIGHTS = (
    *("weight", "train", "trainable", "training"),
    *("loss", "loss_scale", "loss_mask", "loss_weight"),
)
_PARTIAL_MASKS = ("train_detail", "training_detail", "reasoning_training_detail")
_FLAGS = {*_WEIGHTS, *_PARTIAL_MASKS, "masked"}  # torchtune's `masked` is the opposite
_NO_FLAGS = {*_FLAGS, *COMMON_KEYS, *_CONTENT_KEYS, "type", "thought"}
_A_COUNT = re.compile(r"(?i)(^|_)(id|idx|index|n|num|number|count|turn|step|round|seq|order|rank)$")
OF_THE_LOSS = re.compile("(?i)train|loss|mask|weight|learn|ignore|skip|supervis")
_A_LOSS_LABEL = re.compile(
    r"(?i)([a-z]{1,12}[ _-]){0,2}(un|no)?(train|loss|mask|ignore|skip|supervis|target|context)"
    r"(e?d|ing|able)?([ _-][a-z]{1,12}){0,2}"
)
# Flags that are no reason to leave a reply out while they are false, or while they are true.
_HARM = re.compile("(?i)(is_)?(toxic|redacted|flagged|nsfw|unsafe|truncated|deleted|error)")
_WELL = re.compile("(?i)(is_)?(done|finished|completed?|safe|end_turn)")
_NO_REPLY = ("analysis", "reasoning", "thinking", "thought", "scratchpad", "internal", "draft")


@dataclass(slots=True)
class Turn:
    message: Message
    weight: float | None = None  # None where the row does not say
    parts: list[str] = field(default_factory=list)  # where the text came as a list
    is_sharegpt: bool = False


def parsed(value: Any, what: str) -> Any:
    """Parse a value that may be written as text.

    CSV cells, and columns of uneven objects, hold JSON as text. pandas writes Python's repr.
    """
    if not isinstance(text := value, str):
        return value
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        if (value := structure_in(text)) is None:
            raise BadRow(f"{what} is text that is not JSON: {text[:60]!r}") from None
    is_quoted_twice = isinstance(value, str) and value.startswith(("[", "{"))
    return parsed(value, what) if is_quoted_twice else value


def turns_of(value: Any, notes: Counter[str]) -> list[Turn]:
    """Return the turns in a field's value."""
    items = parsed(value or [], "the chat")
    if isinstance(items, dict) and all(isinstance(column, list) for column in items.values()):
        if len({len(column) for column in items.values()}) > 1:
            raise BadRow("the chat's lists differ in length")
        items = [dict(zip(items, turn, strict=True)) for turn in zip(*items.values(), strict=True)]
    elif isinstance(items, dict) and ("role" in items or "from" in items):
        items = [items]
    if not isinstance(items, list):
        raise BadRow("the chat is not a list of turns")
    turns: list[Turn] = []
    for place, item in enumerate(items, 1):
        if is_plain(item) and item["content"] and _ROLES.get(item["role"]) in _PLAIN_ROLES:
            turns.append(Turn({"role": _ROLES[item["role"]], "content": item["content"]}))
            continue
        for written in _exchange(parsed(item, "a turn"), place):
            _add_turn(turns, written, place, notes)
    return turns


def _exchange(item: Any, place: int) -> list[Message]:
    """Return the turns of one item.

    One item may hold both sides, as `[question, reply]` or `{human, assistant}` do.
    """
    if isinstance(item, list) and len(item) == 2 and all(isinstance(t, str) for t in item):
        keys = ("role", "content") if item[0] in _ROLES else ("user", "assistant")
        item = dict(zip(keys, item, strict=True))
    if not isinstance(item, dict):
        raise BadRow(f"turn {place} is not an object")
    if "role" not in item and "from" not in item and any(key in _USERS for key in item):
        speakers = [key for group in (["system"], _USERS, _ASSISTANTS) for key in group]
        if others := [key for key in item if key not in speakers]:
            raise BadRow(f"exchange {place} has `{others[0]}`; write its turns with `role`")
        return [{"role": key, "content": item[key]} for key in speakers if item.get(key)]
    return [item]


def _add_turn(turns: list[Turn], written: Message, place: int, notes: Counter[str]) -> None:
    rest = {key: value for key, value in written.items() if value is not None}
    role = _role(rest.pop("role" if "role" in rest else "from", None), written, place)
    content = next((rest.pop(key) for key in _CONTENT_KEYS if key in rest), None)
    if content == "":
        content = next((rest.pop(key) for key in ("text", "refusal") if rest.get(key)), "")
    calls = parsed(rest.pop("tool_calls", None) or [], "`tool_calls`")
    continues = role == "tool_call"  # ms-swift gives each call of a reply a turn of its own
    if role in ("function_call", "tool_call"):
        role, calls, content = "assistant", parsed(content or None, "a tool call") or calls, ""
    elif legacy := rest.pop("function_call", None):
        calls = calls or parsed(legacy, "`function_call`")
    if content is None and not (calls or rest.get("function_calls")):
        raise BadRow(f"turn {place} has no `content` or `value`")
    turn = Turn({"role": role, "content": "", **rest})
    try:
        turn.weight = _weight(rest, place)
    except BadRow:
        if role == "assistant":  # on a prompt, the word may mean anything
            raise
    turn.is_sharegpt = "role" not in written
    calls = list(calls) if isinstance(calls, list) else [calls] if calls else []
    results: list[Turn] = []
    if _are_parts(content, role):
        results = _take_parts(turn, content, calls, place)
    elif content is not None:
        turn.message["content"] = _as_text(content, role, place)
    for key in REASONING_KEYS if rest else ():
        if rest.get(key) == "" and any(map(rest.get, REASONING_KEYS)):
            del turn.message[key]
        elif _are_parts(parts := rest.get(key, ""), role):
            _weigh(turn, [turn.weight, *(_weight(part, place) for part in parts)], place)
            turn.message[key] = _text_of(parts, place)
    if calls:
        turn.message["tool_calls"] = [_call(parsed(call, "a tool call")) for call in calls]
    if role == "assistant" and turn.weight != 0 and "train" not in rest:  # else it has said
        for flagged in (rest, *(content if _are_parts(content, role) else ())):  # type: ignore[misc]
            _note_unknown_flags(flagged, notes)
    if role == "assistant" and turn.weight not in (None, 0, 1):
        notes["turn_weights"] += 1
    elif role != "assistant" and turn.weight and "weight" not in rest:
        notes["flagged_prompts"] += 1
    if continues and turns and turns[-1].message["role"] == "assistant":
        _weigh(turns[-1], [turns[-1].weight, turn.weight], place)
        turns[-1].message.setdefault("tool_calls", []).extend(turn.message.get("tool_calls", []))
    else:
        turns += [turn, *results] if role == "assistant" else [*results, turn]
        if results and role != "assistant" and not turn.parts:
            turns.pop()  # it only carried them


def _role(speaker: Any, written: Message, place: int) -> str:
    if not isinstance(speaker, str):
        held = ", ".join(written) or "nothing"
        raise BadRow(f"turn {place} has no `role` or `from`; it has {held}")
    role = _ROLES.get(speaker) or _ROLES.get(speaker.strip().lower().replace("-", "_"))
    if role is None:  # templates leave out the turns of a role that they do not know
        raise BadRow(f"turn {place} has the role {speaker!r}; use system, user, assistant or tool")
    return role


def _weigh(turn: Turn, weights: list[float | None], place: int) -> None:
    """Give a turn the weight of its parts, which must agree on whether they are trained."""
    if len({weight == 0 for weight in weights}) > 1 and turn.message["role"] == "assistant":
        raise _partly_trained(place)
    turn.weight = next((w for w in weights if w not in (None, 1)), next(iter(weights), turn.weight))


def _partly_trained(place: int) -> BadRow:
    return BadRow(
        f"turn {place} marks only a part of itself as trained (`train_detail`, or flags on its "
        "parts or calls), and a reply is trained whole or not at all; flag the whole turn"
    )


def _weight(flagged: Any, place: int) -> float | None:
    if not isinstance(flagged, dict) or _FLAGS.isdisjoint(flagged):
        return None
    if any(flagged.get(key) for key in _PARTIAL_MASKS):
        raise _partly_trained(place)
    weight = None
    for key in (*_WEIGHTS, "masked"):
        if (value := flagged.get(key)) in (None, "") or isinstance(value, dict):
            continue
        try:
            number = float(json.loads(value.lower()) if isinstance(value, str) else value)
        except (ValueError, TypeError, OverflowError):
            raise BadRow(f"`{key}` of turn {place} is {value!r:.40}, not 0 or 1") from None
        if number == number:  # NaN is a null
            factor = not number if key == "masked" else max(number, 0)
            weight = (1 if weight is None else weight) * factor
    return weight


def _speaks_of_the_loss(value: Any) -> bool:
    """Say whether a value is a label, or a list of them, such as `no_train` or `target`."""
    labels = value if isinstance(value, list) else [value]
    return any(isinstance(label, str) and _A_LOSS_LABEL.fullmatch(label) for label in labels)


def _says_nothing(key: str, value: Any) -> bool:
    if isinstance(value, bool):
        return bool((_WELL if value else _HARM).fullmatch(key))
    return value is None or value != value or value in ("", [])


def _is_blamed(key: str, value: Any) -> bool:
    """Say whether a reply is marked as bad, or as a thought that was not shown."""
    if isinstance(value, str) and not _A_COUNT.search(key):
        return is_blame(value) or value.lower() in _NO_REPLY
    return is_blame(value) and is_against(key, value)


def _note_unknown_flags(flagged: Message, notes: Counter[str]) -> None:
    """Note the keys of a reply, or of a part of one, that might say whether it is trained."""
    for key, value in flagged.items():
        if isinstance(value, dict) and key not in COMMON_KEYS:
            inner = {
                f"{key}.{name}": member
                for name, member in value.items()
                if OF_THE_LOSS.search(name) or is_against(name, member)
            }
            _note_unknown_flags(inner, notes)
        elif key in _NO_FLAGS or _says_nothing(key, value):
            continue
        elif _is_blamed(key, value):
            notes[f"blamed:{key}"] += 1
        elif isinstance(value, bool) or OF_THE_LOSS.search(key) or _speaks_of_the_loss(value):
            notes[f"flag:{key}"] += 1
        elif isinstance(value, int | float | str) and not _A_COUNT.search(key):
            is_flag = truth_of(value) is not None
            notes[f"flag:{key}" if is_flag else f"not_a_flag:{key}"] += 1


def _kind(part: Any) -> str:
    if isinstance(part, dict) and "text" in part and "type" not in part:
        return "thinking" if part.get("thought") else "text"
    return str(part.get("type", "")) if isinstance(part, dict) else ""


def _are_parts(content: Any, role: str) -> bool:
    """Say whether a list is of parts of a message.

    A tool's result, and a text that `datasets` took for JSON, may be any list.
    """
    if not isinstance(content, list):
        return False
    if role != "tool" and not isinstance(content, Decoded):
        return all(map(_kind, content))
    kinds = ("text",) if role == "tool" else (*_TEXT_PARTS, *_OTHER_PARTS)
    return bool(content) and all(
        isinstance(part, dict)
        and part.get("type") in kinds
        and (
            role != "tool" or isinstance(part.get("text"), str) or part.keys() == {"type", "value"}
        )
        for part in content
    )


def _held(part: Message) -> Any:
    keys = ("text", "value", "content", "thinking", "reasoning", "refusal")
    return next((part[key] for key in keys if part.get(key) is not None), None)


def _as_text(content: Any, role: str, place: int) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, Decoded):  # `datasets` stores a text that is valid JSON as that JSON
        return content.text
    if role == "tool":
        return json.dumps(cleaned(content, Counter()), ensure_ascii=False, default=str)
    raise BadRow(f"the content of turn {place} is not text")


def _text_of(value: Any, place: int) -> str:
    """Return the text of a part, of a list of parts or of a string."""
    if isinstance(value, list):
        return "".join(_text_of(part, place) for part in value)
    if isinstance(value, dict) and _kind(value) in (*_TEXT_PARTS, "thinking", "reasoning"):
        return _text_of(_held(value), place)
    if not isinstance(value, str):
        what = f"a part of type {_kind(value)!r}" if _kind(value) else "a part with no text"
        raise BadRow(f"turn {place} has {what}, and only text can be tokenized")
    return value


def _take_parts(turn: Turn, parts: Any, calls: list[Any], place: int) -> list[Turn]:
    """Sort a turn's parts into its text, reasoning and `calls`. Return its tools' results."""
    weights = [_weight(part, place) for part in parts]
    _weigh(turn, [turn.weight if weight is None else weight for weight in weights], place)
    results = []
    for part in parts:
        kind = _kind(part)
        if kind in ("tool_use", "tool_call", "function_call"):
            calls.append(parsed(_held(part), "a tool call") or part | {"type": "function"})
        elif kind == "tool_result":
            held = _held(part) or ""
            text = _text_of(held, place) if _are_parts(held, "") else _as_text(held, "tool", place)
            call = {"tool_call_id": part["tool_use_id"]} if part.get("tool_use_id") else {}
            results.append(Turn({"role": "tool", "content": text, **call}))
        elif kind in ("thinking", "reasoning"):
            before = turn.message.get("reasoning_content", "")
            turn.message["reasoning_content"] = _text_of([before, part], place)
        else:
            turn.parts.append(_text_of(part, place))
    turn.message["content"] = "".join(turn.parts)
    return results


def _call(call: Any) -> Message:
    if isinstance(call, dict) and "function" not in call:
        outer = {key: call[key] for key in ("id",) if key in call}
        inner = {key: value for key, value in call.items() if key not in ("id", "type")}
        call = {**outer, "type": "function", "function": inner}
    function = parsed(call["function"], "a tool call") if isinstance(call, dict) else None
    if not isinstance(function, dict):
        raise BadRow("a tool call is not an object")
    if not function.get("name"):
        raise BadRow(f"a tool call has no `name`; it has {', '.join(function) or 'nothing'}")
    spelled = next((key for key in _ARGUMENT_KEYS if function.get(key)), "arguments")
    arguments = parsed(function.get(spelled) or {}, f"`{spelled}` of a tool call")
    if spelled != "arguments":
        function = {key: value for key, value in function.items() if key != spelled}
    call = {key: value for key, value in call.items() if value is not None}
    return {**call, "function": {**function, "arguments": arguments}}

"""A row's chat: its turns, and all else in the row that a chat template could be given."""

from collections import Counter
from contextlib import suppress
from itertools import compress
from typing import Any

from tokassets.documents.turns import OF_THE_LOSS, Turn, parsed, turns_of
from tokassets.sources.fields import cleaned
from tokassets.sources.pieces import BadRow, Dropped, Row
from tokassets.sources.settings import RESERVED_VARIABLES
from tokassets.tokenizers.chat.messages import Chat, wrapped

_SYSTEMS = ("system", "system_prompt", "system_instruction", "systemInstruction")
_TOOLS = ("tools", "functions", "tool_defs", "available_tools")
_NOTHING = ("", "none", "null", "nan")  # as tables spell no value
_OF_A_TOOL = {"function", "parameters", "input_schema", "description"}
_VARIABLES = ("chat_template_kwargs", "enable_thinking", "documents")
ROW_FIELDS = (*_SYSTEMS, *_TOOLS, *_VARIABLES, "history")


def holds_turns(value: Any) -> bool:
    value = _structured(value)
    if isinstance(value, dict):  # one turn, or a list for each key
        value = [value]
    first = _structured(value[0]) if isinstance(value, list) and value else None
    keys = set(first) if isinstance(first, dict) else set()
    return "role" in keys or {"from", "value"} <= keys or {"human", "assistant"} <= keys


def chat_of(fields: Row, row: Row, notes: Counter[str]) -> Chat:
    """Return the turns of `fields`, joined. `row` holds those of `ROW_FIELDS` that are not null."""
    *context, (_, last) = fields.items()
    if not context:
        turns = turns_of(last, notes)
    else:
        turns = []
        for name, value in context:
            turns += turns_or_text(value, "system" if name in _SYSTEMS else "user", notes)
        for turn in turns:
            turn.weight = 0
        trained = turns_or_text(last, "assistant", notes)
        if [turn.message for turn in trained[: len(turns)]] == [turn.message for turn in turns]:
            del trained[: len(turns)]  # it holds the whole chat
        if not trained:
            raise Dropped("empty")
        turns += trained
    if history_of(row):
        notes["unused:history"] += 1
    # The tools that read ShareGPT's turns give a template each function as servers do.
    return chat_from(turns, row, notes, wrap_tools=any(turn.is_sharegpt for turn in turns))


def prompt_of(fields: Row, row: Row, notes: Counter[str]) -> Chat:
    """Return the chat of a row that awaits its reply, so that any text in `fields` is the
    user's.
    """
    turns = []
    for name, value in fields.items():
        turns += turns_or_text(value, "system" if name in _SYSTEMS else "user", notes)
    if history_of(row):
        notes["unused:history"] += 1
    return chat_from(turns, row, notes, wrap_tools=any(turn.is_sharegpt for turn in turns))


def exchange_of(texts: dict[str, str], row: Row, notes: Counter[str]) -> Chat:
    """Return the chat of what templates made of a row, by role."""
    roles = [*(["system"] if texts.get("system") else []), "user", *{"assistant"} & texts.keys()]
    if "system" not in texts and any(row.get(name) for name in _SYSTEMS):
        notes["unused:system"] += 1
    row = {name: value for name, value in row.items() if name not in _SYSTEMS}
    row["tool_defs"] = row.pop("tools", None) or row.get("tool_defs")  # it may hold anything
    turns = [Turn({"role": role, "content": texts[role]}) for role in roles]
    asked = roles.index("user")
    turns[asked:asked] = turns_of(history_of(row), notes)
    return chat_from(turns, row, notes, wrap_tools=True)


def note_turn_masks(chat: Chat, row: Row, notes: Counter[str]) -> None:
    """Note the lists beside a chat that have a flag for each turn, and turn a reply off."""
    for name, flags in row.items():
        if not (isinstance(flags, list) and all(isinstance(flag, int | float) for flag in flags)):
            continue
        if not all(flag in (0, 1) for flag in flags):  # the numbers of turns, perhaps
            if OF_THE_LOSS.search(name):
                notes[f"turn_mask:{name}"] += 1
            continue
        are_replies = [message["role"] == "assistant" for message in chat.messages]
        if len(flags) == len(are_replies):
            flags = list(compress(flags, are_replies))
        if len(flags) == sum(are_replies) and not all(flags):
            notes[f"turn_mask:{name}"] += 1


def turns_or_text(value: Any, role: str, notes: Counter[str]) -> list[Turn]:
    if isinstance(value, str) and not holds_turns(value):
        return [Turn({"role": role, "content": value})] if value not in ("", "[]") else []
    return turns_of(value, notes)


def chat_from(turns: list[Turn], row: Row, notes: Counter[str], wrap_tools: bool) -> Chat:
    if not any(turn.message["content"] or len(turn.message) > 2 for turn in turns):
        raise Dropped("empty")
    chat = Chat([])
    if row:
        turns = _with_system(turns, row, notes)
        chat.variables = cleaned(_variables(row), notes)
        tools = _tools(row | {"tools": chat.variables.pop("tools", row.get("tools"))}, wrap_tools)
        chat.tools = cleaned(tools, notes) or None
    for place, turn in enumerate(turns):
        chat.messages.append(cleaned(turn.message, notes))
        if turn.weight == 0:
            chat.untrained.add(place)
        if turn.parts:
            chat.parts[place] = cleaned(turn.parts, Counter())
    return chat


def _structured(value: Any) -> Any:
    """Return a value only if it is structured.

    A common word may name a field that is no part of a chat, so it may hold any text.
    """
    if isinstance(value, str) and value.lstrip().startswith(("[", "{", '"')):
        with suppress(BadRow):
            return parsed(value, "")
    return value


def history_of(row: Row) -> list[Any]:
    """Return the earlier exchanges of an Alpaca row."""
    history = _structured(row.get("history"))
    if not (history and isinstance(history, list)):
        return []
    is_pair = isinstance(history[0], list) and len(history[0]) == 2
    return history if is_pair or holds_turns(history) else []


def _with_system(turns: list[Turn], row: Row, notes: Counter[str]) -> list[Turn]:
    system = next((row[name] for name in _SYSTEMS if row.get(name)), None)
    if not isinstance(system, str | list | dict):
        return turns
    try:
        content = system.get("parts") if isinstance(system, dict) else system
        [stated] = turns_of([{"role": "system", "content": content}], notes)
    except BadRow:
        notes["unused:system"] += 1
        return turns
    if turns[0].message["role"] != "system":
        return [stated, *turns]
    if turns[0].message["content"] != stated.message["content"]:
        notes["unused:system"] += 1
    return turns


def _variables(row: Row) -> dict[str, Any]:
    given = parsed(row.get("chat_template_kwargs") or {}, "`chat_template_kwargs`") or {}
    if not isinstance(given, dict):
        raise BadRow("`chat_template_kwargs` is not an object")
    given = {name: given[name] for name in given if given[name] or name not in RESERVED_VARIABLES}
    if reserved := sorted(given.keys() & RESERVED_VARIABLES):
        raise BadRow(f"`chat_template_kwargs` sets `{reserved[0]}`, which a row may not; remove it")
    variables: dict[str, Any] = {}
    if (thinking := str(row.get("enable_thinking")).lower()) in ("true", "false"):
        variables["enable_thinking"] = thinking == "true"
    if (documents := _structured(row.get("documents"))) and isinstance(documents, list):
        variables["documents"] = documents
    return variables | given


def _tools(row: Row, wrap: bool) -> list[Any]:
    tools: list[Any] = []
    for name in _TOOLS:
        value = row.get(name)
        if isinstance(value, str) and value.strip().lower() in _NOTHING:
            continue
        value = parsed(value or [], "`tools`") if name == "tools" else value
        listed = _structured(value) or []
        listed = listed if isinstance(listed, list) else [listed]
        if name == "tools":
            tools += [_tool(parsed(tool, "a tool"), wrap) for tool in listed]
            continue
        before = [wrapped(tool) for tool in tools] if listed else []
        for tool in map(_structured, listed):
            is_tool = isinstance(tool, dict) and tool.keys() & _OF_A_TOOL
            if is_tool and (tool := _tool(tool, wrap=True)) not in before:
                tools.append(tool)
    return tools


def _tool(tool: Any, wrap: bool) -> Any:
    if not isinstance(tool, dict):
        return tool
    if "function" in tool:
        return tool | {"function": _tool(_structured(tool["function"]), wrap=False)}
    if "input_schema" in tool:  # Anthropic's spelling
        tool = {"parameters" if key == "input_schema" else key: tool[key] for key in tool}
        wrap = True
    if isinstance(tool.get("parameters"), str):
        tool = tool | {"parameters": _structured(tool["parameters"])}
    return wrapped(tool) if wrap else tool

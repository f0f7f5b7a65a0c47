"""Recognises the shapes in which trainers take rows, and gives the settings that read each."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tokassets.documents.chats import ROW_FIELDS, holds_turns
from tokassets.documents.id_masks import KNOWN_MASKS
from tokassets.documents.id_rows import IDS
from tokassets.documents.pairs import unwrapped
from tokassets.documents.row_signs import VERDICTS
from tokassets.documents.turns import turns_of
from tokassets.sources.fields import MISSING, look_up
from tokassets.sources.pieces import BadRow, Row

_TEXTS = ("content", "body", "document", "article", "code", "raw_content")
_CHATS = ("messages", "conversations", "conversation")
_EXCHANGES = (
    *(("instruction", reply) for reply in ("output", "response")),
    *((question, "response") for question in ("prompt", "query", "question")),
    ("question", "answer"),
    ("problem", "solution"),
    ("input", "output"),
    ("prompt", "generation"),
    ("message_1", "message_2"),
)
_PREFERENCE = "preference pairs in a shape that is not known; write the source with `pair:`"
_SIDES = (
    *((f"chosen{end}", f"rejected{end}") for end in ("", "_response", "_messages")),
    *((f"preferred_{end}", f"non_preferred_{end}") for end in ("output", "completion")),
    *((whole, f"rejected_{end}") for whole in _CHATS for end in ("response", "messages")),
    ("response", "rejected_response"),
)
_SIDE_WORDS = (("chosen", "rejected"), ("preferred", "dispreferred"), ("winner", "loser"))
_QUESTIONS = ("prompt", "input.messages", *_CHATS, "instruction", "question", "query", "input")
_FOR_RL = "; for reinforcement learning, write the source with `chat:` and `train_on: none`"
# Fields that give a row another meaning than text to imitate.
_OTHER_USES = {
    **dict.fromkeys(("rejected", "rejected_response", "rejected_messages"), _PREFERENCE),
    **dict.fromkeys(("non_preferred_output", "non_preferred_completion"), _PREFERENCE),
    "completions": "steps with labels, for a process reward model",
    "segments": "segments with a mask each, and only a prompt can be masked",
    **dict.fromkeys(("positive_messages", "negative_messages"), "pairs for an embedding model"),
    **dict.fromkeys(("images", "videos", "audios"), "images, video or sound, which are not read"),
}
# Beside a question and its answer, each of these is a part of one of them.
_CONTENT = {
    *("choices", "options", "article", "passage", "unanswerable_question", "summary", "solution"),
    *("a", "b", "context", "system", "full_text"),
    *("explanation", "rationale", "reasoning", "reflection", "corrected", "critiques", "revision"),
}
_PROSE_WORDS = 12
UNNAMED = "main"  # stands for the tokenizer of a source of tokens, until that has its name
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,2}|[^\s\u0e00-\u0eff\u3040-\u9fff]+")


class Unrecognised(Exception):
    """The message says what the rows hold, and completes "its rows ..."."""


@dataclass(frozen=True)
class Choice:
    """What the user says the rows hold."""

    text: str | None = None
    chat: tuple[str, ...] = ()


def values_by_field(rows: list[Row]) -> dict[str, list[Any]]:
    """Return what each field holds where it is not empty; `meta.body` is nested."""
    values: dict[str, list[Any]] = defaultdict(list)

    def add(row: Row, prefix: str) -> None:
        for key, value in row.items():
            field_values = values[f"{prefix}{key}"]
            if value not in (None, "", b"", [], {}) and value == value:
                field_values.append(value)
            if isinstance(value, dict) and prefix.count(".") < 3 and not holds_turns(value):
                add(value, f"{prefix}{key}.")

    for row in rows:
        add(row, "")
    return dict(values)


def settings_for(rows: list[Row], choice: Choice) -> Row:
    """Return the settings that say what a source's documents are.

    Raise `Unrecognised` if none fit.
    """
    held = values_by_field(rows)
    if choice.chat and all(held.get(name) for name in choice.chat):
        first = held[choice.chat[0]]
        is_reply = all(_roles(value)[:1] in ([], ["assistant"]) for value in first)
        named = (
            ["prompt"]
            if is_reply and bool(held.get("prompt")) and "prompt" not in choice.chat
            else []
        )
        named += choice.chat
        return {"chat": named[0] if len(named) == 1 else named}
    if choice.text and held.get(choice.text):
        return _text(choice.text, held)
    spelled = {name.lower(): name for name in sorted(held) if held[name]}
    if len(rows) == 1 and all(isinstance(v, dict) and "0" in v for v in rows[0].values()):
        raise Unrecognised('are whole columns; have pandas save them with `orient="records"`')
    if IDS in spelled and "text" not in spelled:
        return _ids(spelled[IDS], held)
    pair = _pair(spelled, held)
    if ranked := _ranked(spelled, held):
        return ranked
    for name, use in _OTHER_USES.items():
        if name in spelled and not (pair if use == _PREFERENCE else "text" in spelled):
            raise Unrecognised(f"hold {use} (`{spelled[name]}`)")
    if pair:
        return pair
    if {"role", "content"} <= held.keys():
        raise Unrecognised("are the turns of a chat; put each chat's turns in one row's `messages`")
    chats = [name for name, values in held.items() if any(map(holds_turns, values))]
    texts = {
        key: name for key, name in spelled.items() if name not in chats and _is_text(held[name])
    }
    settings = _chat(chats, spelled, held) or _flat(texts, held)
    verdicts = [name for name in VERDICTS if any(_is_truth(v) for v in held.get(name, ()))]
    if verdicts and not settings.keys() & {"text", "template"}:
        raise Unrecognised(
            f"mark replies as desirable or not (`{verdicts[0]}`), as for KTO; to train on the "
            f"desirable ones, give the source `keep: {{{verdicts[0]}: true}}`"
        )
    return settings


def row_list(rows: list[Row]) -> str | None:
    """Return the key of the one list of objects, where a file is one object that wraps its rows."""
    lists = [
        name
        for name, [value, *_] in ((n, v) for n, v in values_by_field(rows).items() if v)
        if isinstance(value, list) and isinstance(value[0], dict) and not holds_turns(value)
        if name not in (*ROW_FIELDS, *_OTHER_USES)
    ]
    return lists[0] if len(rows) == len(lists) == 1 else None


def _is_truth(value: Any) -> bool:
    return str(value).lower() in ("true", "false")


def _is_text(values: list[Any]) -> bool:
    """Say whether most are text, or lists of paragraphs."""
    items = [value[0] if isinstance(value, list) else value for value in values]
    return 2 * sum(isinstance(item, str | bytes) for item in items) > len(items)


def _is_prose(values: list[Any]) -> bool:
    """Say whether some values are prose. Some scripts put no spaces between their words."""
    words = sum(len(_WORD.findall(value)) for value in values if isinstance(value, str))
    return words >= _PROSE_WORDS * len(values)


def _roles(value: Any) -> list[str]:
    with suppress(BadRow):
        return [turn.message["role"] for turn in turns_of(value, Counter())]
    return []


def _text(name: str, held: dict[str, list[Any]]) -> Row:
    if all(isinstance(value, list) for value in held[name]) and _is_named(name):
        return {"template": f"{{{{ {name} | join('\\n\\n') }}}}"}
    return {"text": name}


def _ids(name: str, held: dict[str, list[Any]]) -> Row:
    masks = [mask for mask in KNOWN_MASKS if any(isinstance(v, list) for v in held.get(mask, ()))]
    return {"ids": name} | ({"labels": masks[0]} if masks else {}) | {"tokenizer": UNNAMED}


def _is_named(name: str) -> bool:
    """Say whether a template can name the field."""
    return all(part.isidentifier() for part in name.split("."))


def _pair(spelled: dict[str, str], held: dict[str, list[Any]]) -> Row:
    """Return the settings of pairs.

    A `prompt` of text goes on as text, as in TRL, and a question gets the chat template.
    """
    side_names = next((names for names in _SIDES if all(name in spelled for name in names)), None)
    if (side_names := side_names or _sides_by_name(spelled, held)) is None:
        return {}
    sides = {"chosen": spelled[side_names[0]], "rejected": spelled[side_names[1]]}
    values = [unwrapped(value, {}) for value in held[sides["chosen"]]]
    if not (_is_text(values) or any(map(holds_turns, values))):
        return {}
    has_turns = any(map(holds_turns, values))
    if has_turns and all(_roles(value)[:1] != ["assistant"] for value in values):
        return {"pair": sides}  # whole chats
    asked = [spelled[name] for name in _QUESTIONS if name in spelled and name not in side_names]
    asked = [name for name in asked if _is_text(held[name]) or any(map(holds_turns, held[name]))]
    if not asked:
        return _if_whole({"pair": sides}, [*sides.values(), *ROW_FIELDS], held)
    prompt = asked[0]
    if has_turns or any(map(holds_turns, held[prompt])):
        return {"pair": {"prompt": prompt, **sides}}
    for other in (spelled.get(name) for name in ("input", "context")):
        if other not in (None, prompt) and (prompt, other) != ("instruction", "input"):
            raise Unrecognised(
                f"hold pairs with a prompt in two fields (`{prompt}`, `{other}`), which are joined "
                "only if they are named `instruction` and `input`"
            )
    if prompt.lower() != "prompt":
        return {"pair": {"prompt": prompt, **sides, "as_turns": True}}
    return {"pair": {"prompt": prompt, **sides}}


def _sides_by_name(spelled: dict[str, str], held: dict[str, list[Any]]) -> tuple[str, str] | None:
    """Return the longest two fields whose names differ as `chosen` does from `rejected`."""
    twins = [
        (name, name.replace(better, worse))
        for better, worse in _SIDE_WORDS
        for name in spelled
        if better in name and name.replace(better, worse) in spelled
        if not re.search("model|name|id$|source|score|rating", name)
        if _is_text(held[spelled[name]]) or any(map(holds_turns, held[spelled[name]]))
    ]
    return max(twins, key=lambda names: len(str(held[spelled[names[0]]])), default=None)


def _ranked(spelled: dict[str, str], held: dict[str, list[Any]]) -> Row:
    """Return the settings of NeMo-RL's pairs, which list two completions with their ranks."""
    listed = held.get("completions")
    asked = [spelled[name] for name in ("context", "prompt") if name in spelled]
    if listed and asked and look_up(listed[0], "0.rank") is not MISSING:
        return {"pair": {"prompt": asked[0], "ranked": "completions"}}
    return {}


def _chat(chats: list[str], spelled: dict[str, str], held: dict[str, list[Any]]) -> Row:
    if standard := [spelled[name] for name in _CHATS if spelled.get(name) in chats]:
        chats = standard
    elif "prompt" in spelled and {spelled["prompt"], spelled.get("completion")} & {*chats}:
        if "completion" not in spelled:
            raise Unrecognised(f"hold prompts with no `completion`{_FOR_RL}")
        return {"chat": [spelled["prompt"], spelled["completion"]]}
    chats = [name for name in chats if name != "history"]
    if len(chats) > 1:
        raise Unrecognised(f"have turns in several fields ({', '.join(chats)})")
    if not chats:
        return {}
    roles = [turn_roles for turn_roles in map(_roles, held[chats[0]]) if turn_roles]
    is_plain = standard and roles and look_up(held[chats[0]][0], "0.content") is not MISSING
    if is_plain and all(
        turn_roles == ["assistant"] for turn_roles in roles
    ):  # ms-swift's text for pre-training
        return {"text": f"{chats[0]}.0.content"}
    if roles and all(turn_roles[-1] == "user" for turn_roles in roles):
        raise Unrecognised(
            f"hold chats that end with no reply, as prompts or inputs to a classifier{_FOR_RL}"
        )
    if not standard and (reply := next((r for _, r in _EXCHANGES if r in spelled), None)):
        raise Unrecognised(f"have `{spelled[reply]}` beside the turns in `{chats[0]}`")
    return {"chat": chats[0]}


def _flat(texts: dict[str, str], held: dict[str, list[Any]]) -> Row:
    """Return the settings for rows with no turns.

    `texts` has the text fields, by lower-case name.
    """
    if "text" in texts:
        return _text(texts["text"], held)
    if {"prompt", "completion"} <= texts.keys():
        settings = {key: f"{{{{ {texts[key]} }}}}" for key in ("prompt", "completion")}
        return _if_whole(settings, [texts["prompt"], texts["completion"]], held)
    for question, reply in _EXCHANGES:
        if question in texts and reply in texts:
            return _exchange(question, reply, texts, held)
    known = [name for key, name in texts.items() if key.rpartition(".")[2] in ("text", *_TEXTS)]
    # A `code` is as often a country's as a program.
    known = [
        name for name in known if name.lower() != "code" or re.search(r"\s", str(held[name][0]))
    ]
    if len(known) == 1:
        return _if_whole(_text(known[0], held), known, held)
    if "prompt" in texts and not known:
        raise Unrecognised(f"hold prompts with no `completion`{_FOR_RL}")
    raise Unrecognised("have no field that is known to hold the text or the chat")


def _exchange(question: str, reply: str, texts: dict[str, str], held: dict[str, list[Any]]) -> Row:
    """Return the settings of a question and its reply.

    Alpaca's `input` follows its instruction after one newline, as its trainers put it.
    """
    # The first rows may all lack an optional field.
    optional = {"input": "input"} if question == "instruction" else {}
    optional |= {name.lower(): name for name, values in held.items() if not values} | texts
    extras = [optional[key] for key in ("input", "context") if key != question and key in optional]
    user = f"{{{{ {texts[question]} }}}}" + "".join(
        f"{{% if {extra} is defined and {extra} %}}\n{{{{ {extra} }}}}{{% endif %}}"
        for extra in extras
    )
    chat = {"user": user, "assistant": f"{{{{ {texts[reply]} }}}}"}
    if system := optional.get("system") or optional.get("system_prompt"):
        chat = {"system": f"{{{{ {system} | default('') }}}}", **chat}
    used = [texts[question], texts[reply], *extras, *([system] if system else [])]
    return _if_whole({"chat": chat}, [*used, *ROW_FIELDS], held)


def _if_whole(settings: Row, used: list[str], held: dict[str, list[Any]]) -> Row:
    """Return the settings, if they read the whole document.

    A familiar name is not enough where another field looks like a part of the document.
    """
    for name, values in held.items():
        is_other = values and name not in used and "." not in name
        if is_other and (name.lower() in _CONTENT or _is_prose(values)):
            raise Unrecognised(f"have `{name}` beside `{used[0]}`, and both may be to train on")
    return settings

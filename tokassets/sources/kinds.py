"""The kinds of document: how each is made from a row, told from others, and encoded."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

from tokassets.core.errors import RecipeError
from tokassets.sources.fields import Dropped, Template, cleaned, encodable
from tokassets.sources.pieces import BadRow
from tokassets.sources.settings import ChatFields, Source
from tokassets.tokenizers.encoder import Chat, Encoder, text_encoder
from tokassets.tokenizers.frozen import Frozen

_ROLES = {
    **dict.fromkeys(("human", "user", "prompter"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bot", "model", "bard", "bing"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
    **{role: role for role in ("system", "developer", "function", "ipython", "function_call")},
}
_ROW_WEIGHT = 32  # bounds a batch of very short rows


def _parsed(value: Any, what: str) -> Any:
    """CSV cells, and Parquet columns of uneven objects, hold JSON as text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise BadRow(f"{what} is text that is not JSON: {value[:60]!r}") from None


def chat_of(turns: Any, record: dict[str, Any], notes: Counter[str], *, columnar: bool) -> Chat:
    """The chat in `turns`, with the row's own `system` and `tools`."""
    system, tools = record.get("system"), record.get("tools")
    if columnar:  # before any JSON text is parsed, whose nulls were really written
        turns, tools = (cleaned(value, notes, drop_nulls=True) for value in (turns, tools))
    turns = _parsed(turns or [], "the chat")
    if isinstance(turns, dict) and all(isinstance(value, list) for value in turns.values()):
        if len({len(value) for value in turns.values()}) > 1:
            raise BadRow("the chat's lists differ in length")
        turns = [dict(zip(turns, turn, strict=True)) for turn in zip(*turns.values(), strict=True)]
    if not isinstance(turns, list):
        raise BadRow("the chat is not a list of turns")
    if not turns:
        raise Dropped("empty")
    messages = [_message(_parsed(turn, "a turn"), place) for place, turn in enumerate(turns, 1)]
    if not any(message["content"] or len(message) > 2 for message in messages):
        raise Dropped("empty")
    if system and isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    tools = _parsed(tools or [], "`tools`") or []
    tools = [_parsed(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
    return Chat(cleaned(messages, notes), cleaned(tools, notes) or None)


def _message(turn: Any, place: int) -> dict[str, Any]:
    if not isinstance(turn, dict):
        raise BadRow(f"turn {place} is not an object")
    rest = {key: value for key, value in turn.items() if value is not None}
    speaker = rest.pop("role" if "role" in rest else "from", None)
    content = rest.pop("content" if "content" in rest else "value", None)
    calls = _parsed(rest.pop("tool_calls", None) or [], "`tool_calls`")
    if not isinstance(speaker, str):
        raise BadRow(f"turn {place} has no `role` or `from`; it has {', '.join(turn) or 'nothing'}")
    role = _ROLES.get(speaker.strip().lower())
    if role is None:  # templates leave out the turns of a role that they do not know
        raise BadRow(f"turn {place} has the role {speaker!r}; use system, user, assistant or tool")
    if role == "function_call":  # ShareGPT's spelling of a call
        role, calls, content = "assistant", _parsed(content, "a function call"), ""
    elif legacy := rest.pop("function_call", None):
        calls = calls or _parsed(legacy, "`function_call`")
    if content is None and not calls:
        raise BadRow(f"turn {place} has no `content` or `value`")
    message = {"role": role, "content": _content(content, role, place), **rest}
    if calls:
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(_parsed(call, "a tool call")) for call in listed]
    return message


def _content(content: Any, role: str, place: int) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in content
    ):
        return "".join(part["text"] for part in content)
    if role == "tool":
        return json.dumps(cleaned(content, Counter()), ensure_ascii=False, default=str)
    raise BadRow(f"the content of turn {place} is not text")


def _call(call: Any) -> dict[str, Any]:
    if isinstance(call, dict) and "function" not in call:
        outer = {key: call[key] for key in ("id",) if key in call}
        inner = {key: value for key, value in call.items() if key not in ("id", "type")}
        call = {**outer, "type": "function", "function": inner}
    if not isinstance(call, dict) or not isinstance(call["function"], dict):
        raise BadRow("a tool call is not an object")
    arguments = _parsed(call["function"].get("arguments") or {}, "`arguments` of a tool call")
    call = {key: value for key, value in call.items() if value is not None}
    return {**call, "function": {**call["function"], "arguments": arguments}}


class DocumentKind(ABC):
    """One source's documents. A new kind is a subclass, listed in `DOCUMENT_KINDS`."""

    setting: ClassVar[str]  # the key of a source that selects it, and names its field
    has_mask: ClassVar[bool]  # then it is never cut across blocks
    takes_markers: ClassVar[bool]
    is_bare_string: ClassVar[bool] = False  # a field that holds text is the document as it stands
    other_fields: ClassVar[Sequence[str]] = ()  # of a row, read beside the named one

    # Equal for copies, whatever the tokenizer. Its hash serves dedup, exclude and holdout.
    content: "staticmethod[[Any], bytes]"

    def __init__(self, name: str, source: Source) -> None:
        self.name = name
        self.source = source
        self.field = str(getattr(source, self.setting))

    @abstractmethod
    def templates(self) -> dict[str, Template]:
        """Those that make the document's parts, if it is not one field."""

    @abstractmethod
    def from_parts(self, parts: dict[str, str]) -> Any:
        """The document, given what `templates` rendered."""

    @abstractmethod
    def from_field(self, value: Any, record: Any, notes: Counter[str], columnar: bool) -> Any:
        """The document, given the row's field, which is not null."""

    @abstractmethod
    def encoder(self, frozen: Frozen, engine: str) -> Encoder: ...

    @abstractmethod
    def encoding(self, frozen: Frozen) -> dict[str, Any]:
        """Covers all that decides a document's ids and mask."""

    def size(self, document: Any) -> int:
        """About how many characters it has."""
        return len(self.content(document))

    def shown(self, document: Any) -> Any:
        """As the list of rejected rows gives it."""
        return document

    def check_tokenizer(self, name: str, frozen: Frozen) -> None:  # noqa: B027
        """Refuse a tokenizer that cannot encode this kind."""

    @property
    def needs_mask(self) -> bool:
        """Whether a trainer that reads no mask would train on tokens that it should not."""
        return self.has_mask and self.source.train_on != "all"


class TextKind(DocumentKind):
    setting = "text"
    has_mask = False
    takes_markers = True
    is_bare_string = True
    content = staticmethod(str.encode)

    def templates(self) -> dict[str, Template]:
        text = self.source.template
        return {} if text is None else {"text": Template(text, self.name)}

    def from_parts(self, parts: dict[str, str]) -> str:
        if not parts["text"]:
            raise Dropped("empty")
        return parts["text"]

    def from_field(self, value: Any, record: Any, notes: Counter[str], columnar: bool) -> str:
        if isinstance(value, bytes):
            try:
                value = value.decode(self.source.encoding or "utf-8")
            except UnicodeDecodeError:
                raise BadRow(f"`{self.field}` holds bytes; set `encoding:`", value) from None
        if not isinstance(value, str):
            if value != value:  # NaN, which pandas writes for a null
                raise Dropped("null")
            raise BadRow(
                f"`{self.field}` is of type {type(value).__name__}, not text; "
                "use `chat:` for turns, or `template:` to make text of it"
            )
        return self.from_parts({"text": encodable(value, notes)})

    def size(self, document: str) -> int:
        return len(document) + _ROW_WEIGHT

    def encoder(self, frozen: Frozen, engine: str) -> Encoder:
        return text_encoder(frozen, engine)

    def encoding(self, frozen: Frozen) -> dict[str, Any]:
        return {"tokenizer": frozen.text_key, "train_on": None}


class ChatKind(DocumentKind):
    setting = "chat"
    has_mask = True
    takes_markers = False
    other_fields = ("system", "tools")
    content = staticmethod(Chat.canonical)

    def templates(self) -> dict[str, Template]:
        if not isinstance(self.source.chat, ChatFields):
            return {}
        return {
            role: Template(text, self.name, nulls_are_empty=role == "system")
            for role in ("system", "user", "assistant")
            if (text := getattr(self.source.chat, role)) is not None
        }

    def from_parts(self, parts: dict[str, str]) -> Chat:
        if not parts["assistant"]:
            raise Dropped("empty")
        turns = [{"role": role, "content": text} for role, text in parts.items()]
        return Chat([turn for turn in turns if turn["content"] or turn["role"] != "system"])

    def from_field(self, value: Any, record: Any, notes: Counter[str], columnar: bool) -> Chat:
        return chat_of(value, record, notes, columnar=columnar)

    def shown(self, document: Chat) -> Any:
        return document.messages

    def encoder(self, frozen: Frozen, engine: str) -> Encoder:
        from tokassets.tokenizers.chat_encoder import chat_encoder  # text needs no Jinja

        return chat_encoder(frozen, engine, self.source.train_on)

    def encoding(self, frozen: Frozen) -> dict[str, Any]:
        return {"tokenizer": frozen.chat_key, "train_on": self.source.train_on}

    def check_tokenizer(self, name: str, frozen: Frozen) -> None:
        if not frozen.has_chat_template:
            raise RecipeError(
                f"Source {self.name!r} has chats, and tokenizer {name!r} has no chat template. "
                "Give it one with `chat_template:`."
            )


DOCUMENT_KINDS: list[type[DocumentKind]] = [ChatKind, TextKind]  # the first that is set applies


def kind_of(name: str, source: Source) -> DocumentKind:
    return next(kind for kind in DOCUMENT_KINDS if getattr(source, kind.setting))(name, source)

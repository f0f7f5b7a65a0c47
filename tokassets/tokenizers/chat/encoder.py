"""Chats to the ids of `apply_chat_template`. A token that overlaps a reply is trained."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import orjson

from tokassets.base.errors import RecipeError
from tokassets.tokenizers import encoder
from tokassets.tokenizers.chat.messages import PREFILL, Chat, Message, Tools, strings_in, wrapped
from tokassets.tokenizers.chat.omissions import OmissionFinder, lacks, longest_text
from tokassets.tokenizers.chat.sandbox import TemplateLimit
from tokassets.tokenizers.chat.skeletons import ReplyFinder
from tokassets.tokenizers.chat.templates import Extent, RefusedChat, Renderer
from tokassets.tokenizers.encoder import Encoded, TextEncoder
from tokassets.tokenizers.engines.admission import EngineError, Ids, Lengths
from tokassets.tokenizers.frozen import Frozen
from tokassets.tokenizers.masks import Mask, Masker

MAX_CHAT_CHARACTERS = 1 << 21  # offsets need the reference to hold a chat whole
_CHARACTERS_PER_TOKEN = 4
_UNIFORM = {"all": 1, "none": 0, PREFILL: 0}  # by `train_on`, the mask of every token


class _BoundTemplate:
    """The chat template with one set of variables, and what has been learned of it."""

    def __init__(
        self, renderer: Renderer, controls: re.Pattern[str], given: dict[str, Any]
    ) -> None:
        self.renderer = renderer.with_variables(given)
        self.replies = ReplyFinder(self.renderer, controls)
        self.omissions = OmissionFinder(self.renderer)
        self.unread = [
            "omitted:documents" if name == "documents" else f"unread_variable:{name}"
            for name in given
            if not renderer.reads(name)
        ]
        self.documents = given.get("documents") if renderer.reads("documents") else None


@dataclass(slots=True)
class _Rendering:
    template: _BoundTemplate
    messages: list[Message]  # these two, in the form that the template took
    tools: Tools
    text: str
    tagged: list[Extent]


class ChatEncoder:
    """A thread-safe encoder of chats. It parses the template's control tokens, and adds nothing."""

    def __init__(self, frozen: Frozen, engine: str, train_on: str, variables: str) -> None:
        if not frozen.has_chat_template:
            raise RecipeError(
                "Chats need a template, and the tokenizer has none. Give it a `chat_template` "
                "file, or use an instruction-tuned model's tokenizer."
            )
        self._train_on, self._refuses_controls = train_on, frozen.specials_as_text
        frozen = replace(frozen, specials_as_text=False)
        self.plain: TextEncoder = encoder.text_encoder(frozen, engine)
        renderer, shared = Renderer(**orjson.loads(frozen.read_chat())), json.loads(variables)
        self._template = lru_cache(maxsize=64)(
            lambda given: _BoundTemplate(renderer, self.plain.controls, shared | json.loads(given))
        )

    @cached_property
    def _masker(self) -> Masker:
        return Masker(self.plain.frozen)

    @property
    def stops(self) -> list[str]:
        """The text of each token that ends a reply."""
        return self._template("{}").replies.stops

    def encode(self, chats: Sequence[Chat]) -> Encoded:
        """Return ids and masks. A chat is refused, never guessed at, if its mask is uncertain."""
        encoded = Encoded(np.empty(0, np.uint32), np.zeros(len(chats), np.int64))
        texts, spans = [""] * len(chats), {}
        for place, chat in enumerate(chats):
            try:
                texts[place], spans[place] = self._text_and_spans(chat, encoded.notes)
            except RefusedChat as error:
                encoded.refused[place] = str(error)
            except TemplateLimit as limit:
                encoded.refused[place], encoded.stopped_at = f"the chat template {limit}", place
                break

        # Where only the reference's offsets place the tokens, that one pass gives the ids too.
        by_engine = self._train_on in _UNIFORM or self._masker.counts_bytes
        bare = self.plain.encode_uncounted(texts if by_engine else [""] * len(texts))
        encoded.refused |= bare.refused
        encoded.notes += bare.notes
        edges = [0, *np.cumsum(bare.lengths).tolist()]
        rows, masks = [encoded.ids], [np.empty(0, np.uint8)]
        for place, trained in spans.items():
            if place in bare.refused:
                continue
            ids = bare.ids[edges[place] : edges[place + 1]].astype(np.uint32, copy=False)
            try:
                ids, mask = self._masked(texts[place], ids, trained)
            except RefusedChat as error:
                encoded.refused[place] = str(error)
                continue
            encoded.lengths[place] = len(ids)
            rows.append(ids)
            masks.append(mask)
        encoded.ids, encoded.mask = np.concatenate(rows), np.concatenate(masks)
        encoded.refused = dict(sorted(encoded.refused.items()))
        return encoded

    def _text_and_spans(self, chat: Chat, notes: Counter[str]) -> tuple[str, list[Extent]]:
        """Return a chat's text, and the spans of it to train."""
        if self._train_on in ("none", PREFILL):
            if self._train_on == "none" and chat.messages[-1]["role"] == "assistant":
                raise RefusedChat(
                    "it ends with a reply, and `train_on: none` is for prompts. Remove the reply, "
                    "or if the model is to continue it, give the source `prefill: true`"
                )
            return _as_prompt(chat, self.checked(chat, notes, _awaits_reply(chat)).text), []
        replies = [n for n, message in enumerate(chat.messages) if message["role"] == "assistant"]
        wanted = [place not in chat.untrained for place in replies]
        if self._train_on == "last":
            wanted[:-1] = [False] * len(wanted[:-1])
        if not chat.messages or (not replies and self._train_on != "all"):
            raise RefusedChat("it has no assistant turn to train. Remove it")
        if not any(wanted) and self._train_on != "all":
            raise RefusedChat("it has no reply to train, as they are flagged not to be. Remove it")
        chat_notes = Counter[str]()  # a chat that is refused adds none
        rendering = self.checked(chat, chat_notes)
        spans = [] if self._train_on == "all" else _trained_spans(rendering, wanted)
        if chat_notes:
            notes.update(chat_notes)
        if spans and not rendering.template.replies.has_stop:
            notes["no_stop_token"] += 1
        if chat.untrained and (flagged := len(chat.untrained.intersection(replies))):
            notes["flags_overruled" if self._train_on == "all" else "untrained_replies"] += flagged
        return rendering.text, spans

    def checked(self, chat: Chat, notes: Counter[str], as_prompt: bool = False) -> _Rendering:
        """Render a chat, and note what the template left out and any spelled control tokens."""
        controls = self.plain.count_controls(
            [*strings_in([*chat.messages, chat.tools, chat.variables])]
        )
        if controls and self._refuses_controls:
            raise RefusedChat(
                "it spells a control token, which in a chat cannot stay text. Remove the token or "
                "set `special_tokens_in_text: parse`"
            )
        rendering = self.rendered(chat, as_prompt)
        template, text = rendering.template, rendering.text
        if len(text) > MAX_CHAT_CHARACTERS:
            raise RefusedChat(
                f"it has {len(text):,} characters, and a chat may have {MAX_CHAT_CHARACTERS:,}. "
                "Shorten or remove it"
            )
        omitted = template.omissions.check(rendering.messages, rendering.tools, text)
        if template.documents and lacks(text, longest_text(template.documents)):
            omitted.append("omitted:documents")
        if omitted or template.unread:
            notes.update([*omitted, *template.unread])
        if controls:
            notes.update({"control_tokens_in_text": controls, "forged_turns": controls})
        return rendering

    def rendered(self, chat: Chat, as_prompt: bool = False) -> _Rendering:
        """Render a chat, with the generation prompt if `as_prompt`.

        Raise `RefusedChat` if that fails.
        """
        template = self._template(
            json.dumps(chat.variables, default=str) if chat.variables else "{}"
        )
        messages, tools = template.omissions.fitted(chat), chat.tools
        render = template.renderer.render_tagged
        try:
            return _Rendering(template, messages, tools, *render(messages, tools, as_prompt))
        except RefusedChat:
            for messages, tools in _other_forms(messages, tools):  # noqa: B020
                with suppress(RefusedChat):
                    text, tagged = render(messages, tools, as_prompt)
                    return _Rendering(template, messages, tools, text, tagged)
            raise

    def reply_mask(self, chat: Chat, ids: Ids) -> Mask:
        """Return which of a chat's ids are of replies, with the white space that follows each."""
        rendering = self.rendered(chat)
        wanted = [True for message in chat.messages if message["role"] == "assistant"]
        spans = [
            (start, len(rendering.text) - len(rendering.text[end:].lstrip()))
            for start, end in _trained_spans(rendering, wanted)
        ]
        mask = self._masker.by_bytes(rendering.text, ids, spans)
        return self._masker.by_offsets(rendering.text, spans)[1] if mask is None else mask

    def _masked(self, text: str, ids: Ids, spans: list[Extent]) -> tuple[Ids, Mask]:
        if self._train_on in _UNIFORM:
            return ids, np.full(len(ids), _UNIFORM[self._train_on], np.uint8)
        mask = self._masker.by_bytes(text, ids, spans)
        if mask is None:
            try:
                ids, mask = self._masker.by_offsets(text, spans)
            except EngineError as error:
                raise RefusedChat(
                    f"the tokenizer cannot encode it ({error}). Mend the text"
                ) from error
        if not mask.any():
            raise RefusedChat("its replies give no token. Remove the chat")
        return ids, mask

    # The rest of `Encoder`.

    def content(self, item: Chat) -> bytes:
        return item.canonical(self._template("{}").omissions.prints_key)

    def sizes(self, items: Sequence[Chat], encoded: Encoded) -> Lengths:
        return np.maximum(encoded.lengths, 1) * _CHARACTERS_PER_TOKEN

    def text_of(self, item: Chat) -> str:
        if self._train_on not in ("none", PREFILL):
            return self.rendered(item).text
        return _as_prompt(item, self.rendered(item, _awaits_reply(item)).text)


@lru_cache(maxsize=2)
def chat_encoder(frozen: Frozen, engine: str, train_on: str, variables: str = "{}") -> ChatEncoder:
    """Return this process's encoder for the tokenizer. `variables` is JSON, for the template."""
    return ChatEncoder(frozen, engine, train_on, variables)


encoder.LOADED.append(chat_encoder)


def _awaits_reply(chat: Chat) -> bool:
    return bool(chat.messages[-1]["role"] != "assistant")


def _as_prompt(chat: Chat, text: str) -> str:
    """Return a rendering up to the end of a last reply's text, as `continue_final_message` does."""
    if _awaits_reply(chat):
        return text
    begun = chat.messages[-1]["content"]
    if not begun.strip() or (at := text.rfind(begun.strip())) < 0:
        raise RefusedChat("the chat template does not print its last reply as it is. Remove it")
    return text[
        : at + len(begun.lstrip() if text.startswith(begun.lstrip(), at) else begun.strip())
    ]


def _trained_spans(rendering: _Rendering, wanted: list[bool]) -> list[Extent]:
    """Return the spans to train. `wanted` says of each reply whether it is trained."""
    finder, text = rendering.template.replies, rendering.text
    spans = finder.with_stops(
        text, [(start, end) for start, end in rendering.tagged if start < end]
    )
    if spans and all(wanted):
        return spans
    numbered = list(enumerate(spans))
    if len(spans) != len(wanted):  # any blocks are not one to a reply
        numbered = finder.find(rendering.messages, rendering.tools, text)
    return [span for number, span in numbered if wanted[number]]


def _other_forms(messages: list[Message], tools: Tools) -> Iterator[tuple[list[Message], Tools]]:
    """Yield other forms of a chat.

    Some templates take arguments only as JSON text, and some take no bare function.
    """
    as_text = [_arguments_as_text(message) for message in messages]
    as_served = tools and [wrapped(tool) for tool in tools]
    if as_text != messages:
        yield as_text, tools
    if as_served != tools:
        yield from ((form, as_served) for form in (messages, as_text))


def _arguments_as_text(value: Any, key: str = "") -> Any:
    if key == "arguments" and not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        return {name: _arguments_as_text(item, name) for name, item in value.items()}
    return [_arguments_as_text(item) for item in value] if isinstance(value, list) else value

"""The kinds of document: how each is made from a row, told from others, and encoded."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tokassets.base.errors import BadFile, RecipeError
from tokassets.documents.chats import (
    ROW_FIELDS,
    chat_of,
    exchange_of,
    note_turn_masks,
    prompt_of,
)
from tokassets.documents.completions import Completion, CompletionEncoder
from tokassets.documents.id_rows import ATTENTION, IDS, LABELS, MaskedIds, ids_of
from tokassets.documents.imported import IdScheme, IdsEncoder
from tokassets.documents.infilling import InfillEncoder, check_infilling
from tokassets.documents.pairs import asked_in, pair_of
from tokassets.documents.row_signs import (
    is_watched,
    note_spelled_ends,
    note_unused_texts,
    note_verdicts,
)
from tokassets.documents.token_rows import ids_document
from tokassets.sources.fields import Decoded, cleaned, encodable
from tokassets.sources.pieces import BadRow, Dropped, Row
from tokassets.sources.settings import ChatFields, PairFields, Source
from tokassets.tokenizers.chat.messages import PREFILL, Chat, ChatPair, Pair, is_plain, strings_in
from tokassets.tokenizers.decoding import text_decoder
from tokassets.tokenizers.encoder import Encoder, text_encoder
from tokassets.tokenizers.frozen import Frozen

if TYPE_CHECKING:
    from tokassets.documents.templates import Template

_ROW_WEIGHT = 32  # bounds a batch of very short rows
_INSPECTED = 64  # documents of a piece
_TURN_CHARACTERS = 32  # about, beside its text


class DocumentKind(ABC):
    """One source's documents. A new kind is a subclass, listed in `DOCUMENT_KINDS`."""

    setting: ClassVar[str]  # the key of a source that selects it, and names its field
    has_mask: ClassVar[bool]  # then it is never cut across blocks
    takes_markers: ClassVar[bool]
    is_pair: ClassVar[bool] = False  # then it is mixed with no other kind, and never packed
    is_bare_string: ClassVar[bool] = False  # a field that holds text is the document as it stands
    looks_at_numbers = False  # `document` gets any field that holds a number or a list too
    watches: Callable[[str], bool] | None = None  # and any field whose name this takes
    scheme: IdScheme | None = None  # of a source of tokens, once it is pinned

    def __init__(self, name: str, source: Source) -> None:
        self.name = name
        self.source = source
        named = getattr(source, self.setting)
        self.fields: list[str] = named if isinstance(named, list) else [str(named)]
        self.other_fields: Sequence[str] = ()  # of a row, read beside those that are named

    @abstractmethod
    def template_texts(self) -> dict[str, str]:
        """Return the Jinja for each part of the document, if it is not taken from `fields`."""

    def templates(self, nulls_are_empty: bool = False) -> dict[str, "Template"]:
        if not (texts := self.template_texts()):
            return {}
        from tokassets.documents.templates import Template  # plain text needs no Jinja

        return {
            part: Template(text, self.name, nulls_are_empty=nulls_are_empty or part == "system")
            for part, text in texts.items()
        }

    @abstractmethod
    def document(self, values: Row, others: Row, notes: Counter[str], columnar: bool) -> Any:
        """Make one row's document.

        `values` are the rendered templates, or else the `fields`, of which none is null.

        `others` holds each of `other_fields` that the row has and no template reads.
        """

    @abstractmethod
    def size(self, document: Any) -> int:
        """Return about how many characters a document has."""

    @abstractmethod
    def prompt(self, document: Any) -> str:
        """Return what a document asks: the same string for the same prompt, whatever its kind."""

    @abstractmethod
    def encoder(self, frozen: Frozen, engine: str) -> Encoder: ...

    def encoding(self, frozen: Frozen) -> dict[str, Any]:
        """Return all that decides a document's ids and mask, but for how its source is read."""
        return {"tokenizer": frozen.text_key, "train_on": None}

    def shown(self, document: Any) -> Any:
        """Return a document as the list of rejected rows gives it."""
        return document

    def check_tokenizer(self, name: str, frozen: Frozen) -> None:  # noqa: B027
        """Refuse a tokenizer that cannot encode this kind."""

    def run_size(self, run: Sequence[Any]) -> int:
        """Return the sum of the sizes of a run's documents, from their lengths alone."""
        empty = self.size(run[0][:0])
        return sum(map(len, run)) * (self.size(run[0][:1]) - empty) + len(run) * empty

    def inspect(self, documents: Sequence[Any], notes: Counter[str]) -> None:  # noqa: B027
        """Raise `BadFile` if the first documents of a piece show that it is misread."""

    @property
    def needs_mask(self) -> bool:
        """Whether a trainer that reads no mask would train on tokens that it should not."""
        return self.has_mask and self.source.train_on != "all"


class TextKind(DocumentKind):
    setting = "text"
    has_mask = False
    takes_markers = True
    is_bare_string = True

    def template_texts(self) -> dict[str, str]:
        return {} if self.source.template is None else {"text": self.source.template}

    def document(self, values: Row, others: Row, notes: Counter[str], columnar: bool) -> str:
        [(field, value)] = values.items()
        if isinstance(value, bytes):
            try:
                value = value.decode(self.source.encoding or "utf-8")
            except UnicodeDecodeError:
                raise BadRow(f"`{field}` holds bytes; set `encoding:`", value) from None
        elif isinstance(value, Decoded) and not isinstance(value, list | dict):
            value = value.text
        if isinstance(value, dict) and value and all(str(key).isdecimal() for key in value):
            raise BadFile(
                f"`{field}` is a whole column, as pandas writes JSON by default. Save the file "
                'with `to_json(orient="records", lines=True)`'
            )
        if not isinstance(value, str):
            raise BadRow(
                f"`{field}` is of type {type(value).__name__}, not text; "
                "use `chat:` for turns, or `template:` to make text of it"
            )
        if not value:
            raise Dropped("empty")
        return encodable(value, notes)

    def size(self, document: str) -> int:
        return len(document) + _ROW_WEIGHT

    def prompt(self, document: str) -> str:
        return document

    def encoder(self, frozen: Frozen, engine: str) -> Encoder:
        plain = text_encoder(frozen, engine)
        return InfillEncoder(plain, self.source.fim) if self.source.fim else plain

    def inspect(self, documents: Sequence[Any], notes: Counter[str]) -> None:
        note_spelled_ends(documents[:_INSPECTED], notes)

    def check_tokenizer(self, name: str, frozen: Frozen) -> None:
        if self.source.fim:
            check_infilling(self.source.fim, frozen, self.name, name)


class CompletionKind(DocumentKind):
    setting = "completion"
    has_mask = True
    takes_markers = True

    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, source)
        self.watches = is_watched

    def template_texts(self) -> dict[str, str]:
        return {"prompt": str(self.source.prompt), "completion": str(self.source.completion)}

    def document(self, values: Row, others: Row, notes: Counter[str], columnar: bool) -> Completion:
        if not values["completion"]:
            raise Dropped("empty")
        note_verdicts(others, notes)
        note_unused_texts(others, values.values, notes)
        return Completion(**values)

    def size(self, document: Completion) -> int:
        return len(document.prompt) + len(document.completion) + _ROW_WEIGHT

    def prompt(self, document: Completion) -> str:
        return document.prompt

    def encoder(self, frozen: Frozen, engine: str) -> Encoder:
        return CompletionEncoder(text_encoder(frozen, engine))

    def inspect(self, documents: Sequence[Any], notes: Counter[str]) -> None:
        note_spelled_ends([one.completion for one in documents[:_INSPECTED]], notes)


class ChatKind(DocumentKind):
    setting = "chat"
    has_mask = True
    takes_markers = False

    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, source)
        completion = ["completion"] if source.chat == "prompt" and source.train_on != "none" else []
        self.other_fields = [*ROW_FIELDS, *completion]
        self.looks_at_numbers = source.train_on != "none" and not source.has_templates
        self.watches = is_watched if source.train_on != "none" else None

    def template_texts(self) -> dict[str, str]:
        chat = self.source.chat
        return chat.model_dump(exclude_none=True) if isinstance(chat, ChatFields) else {}

    def document(self, values: Row, others: Row, notes: Counter[str], columnar: bool) -> Chat:
        if columnar:  # before any JSON text is parsed, whose nulls were really written
            values, others = (cleaned(row, notes, drop_nulls=True) for row in (values, others))
        chat = self._chat(values, others, notes)
        if self.source.train_on == "none":
            return chat
        lacks_reply = chat.messages[-1]["role"] == "user" and self.source.train_on != "all"
        if lacks_reply and any(message["role"] == "assistant" for message in chat.messages):
            notes["unanswered"] += 1
        if others:
            note_verdicts(others, notes)
            unread = {name: others[name] for name in others.keys() - self.other_fields}
            note_unused_texts(unread, lambda: strings_in(chat.messages), notes, lacks_reply)
        return chat

    def _chat(self, values: Row, others: Row, notes: Counter[str]) -> Chat:
        if isinstance(self.source.chat, ChatFields):
            if not values.get("assistant", values["user"]):
                raise Dropped("empty")
            return exchange_of(values, others, notes)
        if self.source.train_on == "none":
            return prompt_of(values, others, notes)
        if "completion" in self.other_fields and others.get("completion"):
            values = values | {"completion": others["completion"]}
            notes["joined_completion"] += 1
        chat = chat_of(values, others, notes)
        if len(values) > 1 or not chat.untrained:  # else the turns say it themselves
            note_turn_masks(chat, others, notes)
        if len(values) > 1 and self.source.train_on == "all":
            chat.untrained.clear()
        return chat

    def size(self, document: Chat) -> int:
        if document.tools or document.variables or not all(map(is_plain, document.messages)):
            return len(document.canonical())
        return sum(len(message["content"]) + _TURN_CHARACTERS for message in document.messages)

    def prompt(self, document: Chat) -> str:
        return document.prompt()

    def shown(self, document: Chat) -> Any:
        return document.messages

    def encoder(self, frozen: Frozen, engine: str) -> Encoder:
        from tokassets.tokenizers.chat.encoder import chat_encoder  # text needs no Jinja

        variables = json.dumps(self.source.chat_template_args)
        train_on = PREFILL if self.source.prefill else self.source.train_on
        return chat_encoder(frozen, engine, train_on, variables)

    def encoding(self, frozen: Frozen) -> dict[str, Any]:
        return {"tokenizer": frozen.chat_key, "train_on": self.source.train_on}

    def check_tokenizer(self, name: str, frozen: Frozen) -> None:
        if not frozen.has_chat_template:
            raise RecipeError(
                f"Source {self.name!r} has chats, and tokenizer {name!r} has no chat template. "
                "Give it one with `chat_template:`, use an instruction-tuned model's tokenizer, or "
                "make text of each row with `prompt:` and `completion:`."
            )


class PairKind(DocumentKind):
    setting = "pair"
    has_mask = True
    takes_markers = False
    is_pair = True

    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, source)
        self._pair = source.pair or PairFields()
        self.fields = list(self._pair.by_part.values())
        # OpenAI's `input` holds the tools beside the prompt's turns.
        self._holder = ["input"] if self._pair.prompt == "input.messages" else []
        unnamed = ["prompt"] if self._pair.prompt is None else []
        alpaca = ["input", "context"] if self._pair.prompt == "instruction" else []
        self.other_fields = [*ROW_FIELDS, "margin", *unnamed, *alpaca, *self._holder]
        self.watches = is_watched

    def template_texts(self) -> dict[str, str]:
        return {}

    def document(self, values: Row, others: Row, notes: Counter[str], columnar: bool) -> Pair:
        if columnar:
            values, others = (cleaned(row, notes, drop_nulls=True) for row in (values, others))
        note_verdicts(others, notes, is_of_one_reply=False)
        unread = {name: others[name] for name in others.keys() - self.other_fields}
        note_unused_texts(unread, lambda: strings_in(values), notes)
        others = {name: others[name] for name in self.other_fields if name in others}
        for holder in (others.pop(name, {}) for name in self._holder):
            if isinstance(holder, dict) and holder.get("tools"):
                others["tools"] = holder["tools"]
        fields = {part: values[name] for part, name in self._pair.by_part.items()}
        return pair_of(fields, others, notes, self._pair)

    def size(self, document: Pair) -> int:
        texts = (
            strings_in([[part.messages, part.tools] for part in document])
            if isinstance(document, ChatPair)
            else document
        )
        return sum(map(len, texts)) + _ROW_WEIGHT

    def prompt(self, document: Pair) -> str:
        return document.chosen.prompt() if isinstance(document, ChatPair) else asked_in(document)

    def shown(self, document: Pair) -> Any:
        return [side.messages if isinstance(side, Chat) else side for side in document[1:]]

    def encoder(self, frozen: Frozen, engine: str) -> Encoder:
        from tokassets.tokenizers.chat.pairs import pair_encoder  # text needs no Jinja

        return pair_encoder(frozen, engine, json.dumps(self.source.chat_template_args))

    def encoding(self, frozen: Frozen) -> dict[str, Any]:
        markers = [frozen.specials["eos"], frozen.pretrained_record.sha256]
        return {"tokenizer": frozen.chat_key, "markers": markers}


class IdsKind(DocumentKind):
    """A document that is tokens already. Its markers are taken off, and the mixture's put on."""

    setting = "ids"
    has_mask = False
    takes_markers = True

    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, source)
        labels = LABELS if source.labels is True else source.labels
        self.fields = [source.ids or IDS, *([labels] if labels else [])]
        self.other_fields = [ATTENTION] if source.ids else []
        self.looks_at_numbers = bool(source.ids)
        self.watches = is_watched if source.ids and labels else None

    @property
    def _scheme(self) -> IdScheme:
        if self.scheme is None:
            raise RecipeError(f"Source {self.name!r} holds tokens. Give a source of text here.")
        return self.scheme

    def template_texts(self) -> dict[str, str]:
        return {}

    def document(self, values: Row, others: Row, notes: Counter[str], columnar: bool) -> Any:
        if self.watches:
            note_verdicts(others, notes)
        return ids_document(values, others, notes, self._scheme)

    def size(self, document: Any) -> int:
        return 4 * len(ids_of(document)) + _ROW_WEIGHT

    def prompt(self, document: Any) -> str:
        """Return the document's text; with a mask, up to the first trained token."""
        ids = ids_of(document)
        if isinstance(document, MaskedIds) and not document.mask[0] and document.mask.any():
            ids = ids[: np.argmax(document.mask)]
        if reason := self._scheme.foreign(ids):
            raise RecipeError(f"A document of source {self.name!r}: {reason}.")
        return text_decoder(self._scheme.frozen).text(self._scheme.bare(ids))

    def shown(self, document: Any) -> Any:
        return ids_of(document)[:100].tolist()

    def encoder(self, frozen: Frozen, engine: str) -> Encoder:
        return IdsEncoder(self._scheme, frozen, engine, keeps_markers=not self.takes_markers)

    def encoding(self, frozen: Frozen) -> dict[str, Any]:
        markers = [] if self.takes_markers else [frozen.specials["bos"], frozen.specials["eos"]]
        return {"tokenizer": frozen.text_key, "markers": markers}

    def inspect(self, documents: Sequence[Any], notes: Counter[str]) -> None:
        if reason := self._scheme.doubt(
            documents, notes, "unlike_tokenizer" not in self.source.accept
        ):
            raise BadFile(reason)


class WholeIdsKind(IdsKind):
    """Tokens that stay as they are, such as packed blocks."""

    takes_markers = False


class MaskedIdsKind(WholeIdsKind):
    has_mask = True


# The first that is set applies.
DOCUMENT_KINDS: list[type[DocumentKind]] = [PairKind, ChatKind, CompletionKind, TextKind]


def kind_of(name: str, source: Source, scheme: IdScheme | None = None) -> DocumentKind:
    if source.tokenizer:
        is_whole = source.begin_document is None and source.end_document is None
        ids = (MaskedIdsKind if source.labels else WholeIdsKind if is_whole else IdsKind)(
            name, source
        )
        ids.scheme = scheme
        return ids
    return next(kind for kind in DOCUMENT_KINDS if getattr(source, kind.setting))(name, source)

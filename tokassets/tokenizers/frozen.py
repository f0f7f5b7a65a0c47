"""A tokenizer's settings, its frozen form in the store, and a handle on that for tasks."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from tokassets.base.errors import RecipeError
from tokassets.base.findings import Entry
from tokassets.base.settings import Arguments, SettingError, Text
from tokassets.store.files import Store
from tokassets.store.manifest import FileRecord, Manifest, fingerprint, read_listed

TOKENIZER_FILE = "tokenizer.json"
CHAT_FILE = "chat.json"
PRETRAINED = "pretrained"
SPECIALS = ("bos", "eos", "sep", "pad", "unk")

_CHAT_RULES = 1  # raise it when a chat's rendering or mask could change
_PRETRAINED_FILE = f"{PRETRAINED}/{TOKENIZER_FILE}"
_MARKERS = ("bos", "eos", "sep")
_CONTEXT_TOKENS = 8


class Tokenizer(Entry):
    """A tokenizer. A bare string stands for its `path`."""

    always_hashed = "revision loader special_tokens_in_text chat_template chat_template_args"

    path: Text = Field(
        description="The tokenizer is loaded from this Hub id, folder, `tokenizer.json`, "
        "`tekken.json` or SentencePiece model."
    )
    revision: Text = Field(
        "main",
        description="This branch, tag or commit of the Hub repository is looked up at each build.",
    )
    loader: Literal["auto", "file"] = Field(
        "auto",
        description="`auto` gives AutoTokenizer's ids, and `file` those of the vocabulary file as "
        "written.",
    )
    fix_mistral_regex: bool | None = Field(
        None,
        description="`true` corrects the pattern that older Mistral repositories have wrong. The "
        "build asks for it where it changes an id.",
    )
    add_tokens: list[Text] = Field(
        [],
        description="These control tokens are added, with the next free ids in this order. One "
        "that the vocabulary has keeps its id.",
    )
    bos: Text | None = Field(None, description="This control token is used as BOS.")
    eos: Text | None = Field(None, description="This control token is used as EOS.")
    pad: Text | None = Field(None, description="This control token is used for padding.")
    special_tokens_in_text: Literal["parse", "text"] = Field(
        "parse",
        description="Text that spells a control token becomes that token, as in Megatron, or "
        "stays text. The build asks for it where a chat spells one.",
    )
    chat_template: Text | None = Field(
        None, description="This Jinja file takes the place of the tokenizer's own chat template."
    )
    chat_template_args: Arguments = Field({}, description="The chat template gets these variables.")
    engine: Literal["auto", "reference"] = Field(
        "auto", description="`reference` turns the fast engine off. It never changes an id."
    )

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if twice := [token for token, count in Counter(self.add_tokens).items() if count > 1]:
            raise SettingError(f"{twice[0]!r} is listed twice; remove one", "add_tokens")
        return self

    @property
    def is_altered(self) -> bool:
        """Whether settings make it another tokenizer than the one published at `path`."""
        return bool(self.add_tokens or self.fix_mistral_regex or self.given("bos", "eos", "pad"))


@dataclass(frozen=True)
class TokenizerMode:
    special_tokens_in_text: str


@dataclass(frozen=True)
class TokenizerDetails:
    vocab_size: int  # added tokens included
    max_id: int
    specials: dict[str, int | None] = field(hash=False)
    adds_bos: bool
    has_chat_template: bool
    model: str


@dataclass(kw_only=True)
class TokenizerManifest(Manifest):
    KIND = "tokenizers"

    settings: TokenizerMode
    details: TokenizerDetails


@dataclass(frozen=True)
class Frozen(TokenizerDetails):
    """What the stages need to know of a tokenizer. The vocabulary is loaded only on demand."""

    store: Store
    folder: str
    text_key: str  # covers all that decides a text's ids
    chat_key: str  # covers all that decides a chat's ids and mask, but for `train_on`
    specials_as_text: bool
    tokenizer_record: FileRecord
    chat_record: FileRecord
    pretrained_record: FileRecord

    @classmethod
    def of(cls, store: Store, manifest: TokenizerManifest) -> Self:
        mode = manifest.settings.special_tokens_in_text
        tokenizer, chat = manifest.files[TOKENIZER_FILE], manifest.files[CHAT_FILE]
        text_key = fingerprint("text", tokenizer=tokenizer.sha256, special_tokens_in_text=mode)
        return cls(
            **vars(manifest.details),
            store=store,
            folder=manifest.folder,
            text_key=text_key,
            chat_key=fingerprint("chat", text=text_key, chat=chat.sha256, rules=_CHAT_RULES),
            specials_as_text=mode == "text",
            tokenizer_record=tokenizer,
            chat_record=chat,
            pretrained_record=manifest.files[_PRETRAINED_FILE],
        )

    @property
    def dtype(self) -> str:
        return "uint16" if self.max_id < 65536 else "int32"

    def read_tokenizer(self) -> str:
        """Return the frozen JSON, checked against its checksum."""
        return read_listed(self.store, self.folder, TOKENIZER_FILE, self.tokenizer_record).decode()

    def read_pretrained(self) -> str:
        """Return the JSON that trainers load, which also says what is put around a text."""
        record = self.pretrained_record
        return read_listed(self.store, self.folder, _PRETRAINED_FILE, record).decode()

    def read_chat(self) -> bytes:
        """Return JSON with the chat `templates` by name, and their `variables`."""
        return read_listed(self.store, self.folder, CHAT_FILE, self.chat_record)

    def marker(self, value: int | str | None, setting: str) -> int | None:
        """Return the id of `bos`, `eos`, `sep`, a token's text or an id. Errors name `setting`."""
        if value is None:
            return None
        if isinstance(value, int):
            if not 0 <= value <= self.max_id:
                raise RecipeError(
                    f"`{setting}` is {value}, but the tokenizer's ids run from 0 to {self.max_id}. "
                    "Give one of those, a token's text, or null."
                )
            return value
        id_ = self.specials[value] if value in _MARKERS else vocabulary(self).token_to_id(value)
        if id_ is None:
            choices = "".join(f"`{name}`, " for name in _MARKERS if self.specials[name] is not None)
            raise RecipeError(
                f"`{setting}` is {value!r}, but the tokenizer has no such token. "
                f"Set it to {choices}the text or id of one token, or null."
            )
        return id_

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of `ids`, special tokens included."""
        return str(vocabulary(self).decode([int(id_) for id_ in ids], skip_special_tokens=False))

    def decode_runs(self, runs: Sequence[Sequence[int]]) -> list[str]:
        """Decode consecutive runs of one sequence, as texts that join to the text of the whole.

        A character whose bytes straddle two runs goes to the later one.
        """
        ids = [int(id_) for run in runs for id_ in run]
        whole = self.decode(ids)
        texts: list[str] = []
        done = start = 0
        for run in runs[:-1]:
            stop = start + len(run)
            # A little context tells the decoder about spaces; the whole prefix is the last resort.
            context = max(0, start - _CONTEXT_TOKENS)
            before, through = self.decode(ids[context:start]), self.decode(ids[context:stop])
            text = through[len(before) :]
            is_clean = through.startswith(before) and whole.startswith(text, done)
            if "\ufffd" in through or not is_clean:
                text = os.path.commonprefix([whole, self.decode(ids[:stop])])[done:]  # noqa: RUF071
            texts.append(text)
            done, start = done + len(text), stop
        return [*texts, whole[done:]] if runs else []


@lru_cache(maxsize=2)
def vocabulary(frozen: Frozen) -> Any:
    """Return the `tokenizers.Tokenizer` that defines the right ids.

    It is shared: do not change it.
    """
    tokenizer = pipeline_of(frozen.read_tokenizer())
    tokenizer.encode_special_tokens = frozen.specials_as_text
    return tokenizer


def pipeline_of(definition: str) -> Any:
    """Return the `tokenizers.Tokenizer` that the text of a `tokenizer.json` defines."""
    from tokenizers import Tokenizer

    return Tokenizer.from_str(definition)


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for where a text spells one of `tokens`: the longest, if several start
    there.
    """
    patterns = [re.escape(token) for token in sorted(tokens, reverse=True)]  # prefixes last
    return re.compile("|".join(patterns) if patterns else r"\A(?!)")


def steps_of(part: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Yield the steps of a normalizer, pre-tokenizer or decoder in a `tokenizer.json`, in order."""
    if part and part["type"] == "Sequence":
        for inner in part.get("normalizers", part.get("pretokenizers", part.get("decoders", []))):
            yield from steps_of(inner)
    elif part:
        yield part

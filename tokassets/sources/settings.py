"""The settings of a source."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from tokassets.base.findings import Entry
from tokassets.base.settings import (
    Arguments,
    ByteCount,
    Marker,
    Name,
    SettingError,
    Settings,
    Text,
    typed,
)
from tokassets.documents.imported import IdScheme
from tokassets.documents.infilling import Fim
from tokassets.sources.conditions import Bounds, Condition, ValuesFile, files_of
from tokassets.sources.file_settings import (
    MEASURED,
    MEASURED_FIELDS,
    AssetKeys,
    AttachedFields,
    FileSettings,
)
from tokassets.sources.formats.base import SOURCE_FORMATS, FormatOptions, SourceFormat

AUTO = "auto"

DESCRIPTIVE = ("creator", "description", "license", "url")
# What a chat template is given by tokassets itself, and no row or recipe may set.
RESERVED_VARIABLES = {"messages", "add_generation_prompt", "continue_final_message"}
# These decide which pieces there are and their formats, which a piece's own identity covers.
_LOCATING = ("path", "hub", "config", "split", "files", "revision", "format", "limit")


class ChatFields(Settings):
    """A one-exchange chat made from a row's fields."""

    always_hashed = "system"

    system: Text | None = Field(
        None,
        description="This Jinja template makes the system turn, which is left out where it is "
        "empty.",
    )
    user: Text = Field(description="This Jinja template makes the user's turn.")
    assistant: Text | None = Field(
        None,
        description="This Jinja template makes the reply. It is needed unless `train_on` is "
        "`none`.",
    )


class PairFields(Settings):
    """The fields of a preference pair. Each holds turns or text."""

    prompt: Text | None = Field(
        None,
        description="This field holds the prompt. By default the prompt is what both sides begin "
        "with.",
    )
    chosen: Text = Field(
        "chosen", description="This field holds the better reply, or the whole better chat."
    )
    rejected: Text = Field(
        "rejected", description="This field holds the worse reply, or the whole worse chat."
    )
    as_turns: bool = Field(
        False, description="Put texts through the chat template, as a user's turn and two replies."
    )
    prompt_in_sides: bool | None = Field(
        None,
        description="Two texts that both begin with the prompt are whole sides. With `false` they "
        "are replies that echo it.",
    )
    ranked: Text | None = Field(
        None,
        description="In place of `chosen` and `rejected`, this field lists two objects with `rank` "
        "and `completion`. The lower rank is chosen.",
    )

    @property
    def by_part(self) -> dict[str, str]:
        sides = {"chosen": self.chosen, "rejected": self.rejected}
        if self.ranked:
            sides = {"ranked": self.ranked}
        return ({"prompt": self.prompt} if self.prompt else {}) | sides

    @model_validator(mode="after")
    def _are_distinct(self) -> Self:
        if len(set(self.by_part.values())) < len(self.by_part):
            raise SettingError("`prompt`, `chosen` and `rejected` must name different fields")
        if self.ranked and (stray := self.given("chosen", "rejected")):
            raise SettingError(f"give either `ranked` or `{stray[0]}`", stray[0])
        return self


class Limit(Settings):
    """How much of a source to use."""

    bytes: ByteCount = Field(
        description="About this many stored bytes are read, such as `20GB`, in whole files or "
        "pieces of files."
    )


class Source(Entry, FileSettings):
    """A corpus."""

    always_hashed = (
        "path hub config split files revision format encoding text template chat train_on keep "
        "drop limit on_bad_row"
    )

    text: Text = Field(
        "text", description="This field of a row holds its text; `meta.body` is nested."
    )
    template: Text | None = Field(
        None, description="This Jinja template makes the text from a row's fields."
    )
    fim: Fim | None = Field(None, description="Rearranges texts for fill-in-the-middle.")
    chat: ChatFields | Text | Annotated[list[Text], Field(min_length=1)] | None = Field(
        None,
        description="This field holds a chat's turns. A list of fields is joined, and only the "
        "last is trained. Templates may also make the turns.",
    )
    chat_template_args: Arguments = Field(
        {},
        description="The chat template gets these variables. They override the tokenizer's, and a "
        "row's own override them.",
    )
    prompt: Text | None = Field(
        None, description="This Jinja template makes the untrained text before `completion`."
    )
    completion: Text | None = Field(
        None,
        description="This Jinja template makes the trained text after `prompt`, with no chat "
        "template.",
    )
    pair: PairFields | None = Field(
        None, description="Each row is a preference pair, in these fields."
    )
    tokenizer: Name | None = Field(
        None, description="The source is tokens already, which this tokenizer of the recipe made."
    )
    ids: Text | None = Field(None, description="This field of a row holds its token ids.")
    labels: Annotated[bool | Text | None, BeforeValidator(typed)] = Field(
        None,
        description="This field says what is trained: as labels with -100, as a 0 or a 1 for each "
        "id, or as a prompt's length. `true` reads `labels`, or a format's mask files, and "
        "`false` trains on every id. By default, a known mask in local files is used.",
    )
    dtype: Literal["uint8", "uint16", "uint32", "uint64"] | None = Field(
        None,
        description="The ids of `olmo` files with no index have this type: by default the least "
        "that holds the vocabulary.",
    )
    begin_document: Marker | None = Field(
        AUTO,
        description="This marker is taken off the start of imported documents. `auto` is BOS, or "
        "EOS for `llmc`.",
    )
    end_document: Marker | None = Field(
        AUTO,
        description="This marker is taken off the end of imported documents. `auto` is EOS. If it "
        "and `begin_document` are null, documents stay as they are, and take no "
        "markers.",
    )
    train_on: Literal["assistant", "last", "all", "none"] = Field(
        "assistant",
        description="A chat trains its replies, its last reply, all its tokens, or none. With "
        "`none` it ends with the generation prompt.",
    )
    prefill: bool = Field(
        False,
        description="With `train_on: none`, a prompt may end with the start of a reply, which the "
        "model is to continue.",
    )
    keep: dict[str, Condition] = Field(
        {}, description="Keep a row only if every field has a listed value or is within bounds."
    )
    drop: dict[str, Condition] = Field({}, description="Drop a row if any field matches.")
    fields: dict[Name, AttachedFields] = Field(
        {},
        description="Attaches columns from other files, each under a name. It tokenizes nothing.",
    )
    limit: Limit | None = Field(
        None, description="Use only a fixed pseudo-random part of the source's files."
    )
    on_bad_row: Literal["fail", "skip"] = Field(
        "fail", description="`skip` counts a malformed row and writes it to a rejects file."
    )
    deps: AssetKeys | None = Field(
        None,
        description="These Dagster assets of your own, such as `cleaned/web`, write the source's "
        "files.",
    )
    license: Text | None = Field(
        None, description="Exports credit the source with this licence, such as `ODC-By-1.0`."
    )
    description: Text | None = Field(
        None, description="Exports describe the source in these words."
    )
    url: Text | None = Field(None, description="Exports give this as the source's home page.")
    creator: Text | None = Field(None, description="Exports credit the source to this creator.")

    def reading(self) -> dict[str, Any]:
        """Return the settings that decide which documents a piece yields."""
        masking = (
            ["train_on"] if self.train_on != "none" else []
        )  # a prompt's row is read otherwise
        return self.identity(*_LOCATING, *DESCRIPTIVE, *masking, "deps", "fields")

    @property
    def lists(self) -> list[tuple[str, ValuesFile]]:
        """The files that `keep` and `drop` name, each with its field."""
        conditions = (*self.keep.items(), *self.drop.items())
        return [(name, file) for name, condition in conditions for file in files_of(condition)]

    def attachment_of(self, field: str) -> str | None:
        """Return the name of the entry of `fields` that a field is from, if it is from one."""
        name, dot, _ = field.partition(".")
        return name if dot and name in self.fields else None

    @property
    def list_files(self) -> list[str]:
        return [listed.file for _, listed in self.lists]

    @property
    def has_templates(self) -> bool:
        return bool(self.template or self.completion or isinstance(self.chat, ChatFields))

    @property
    def stated_format(self) -> SourceFormat | None:
        return SOURCE_FORMATS[self.format] if self.format else None

    def format_options(self, scheme: IdScheme | None = None) -> FormatOptions:
        return FormatOptions(
            self.encoding, self.rows, self.quoting, self.columns, self.labels, self.dtype, scheme
        )

    @model_validator(mode="after")
    def _is_a_whole_import(self) -> Self:
        format = self.stated_format
        is_flat = format is not None and format.holds_tokens
        format_takes = format.settings if format else ()
        if not (is_flat or self.ids):
            token_settings = {"tokenizer", "labels", "dtype", "begin_document", "end_document"}
            if stray := sorted(token_settings & self.model_fields_set):
                problem = (
                    f"`{stray[0]}` is for a source of tokens; add `ids` or a `format` of tokens"
                )
                raise SettingError(f"{problem}, or move it to the mixture", stray[0])
            return self
        if not self.tokenizer:
            raise SettingError("its files are tokens; give `tokenizer`, the one that made them")
        for_text = ["text", "template", "chat", "prompt", "completion", "pair", "fim"]
        if is_flat:
            for_text += ["ids", "encoding"]
        if stray := self.given(*for_text):
            what = f"`format: {self.format}`" if is_flat else "`ids`"
            raise SettingError(f"give either {what} or `{stray[0]}`", stray[0])
        if self.dtype and "dtype" not in format_takes:
            raise SettingError("only `olmo` files do not say their dtype; remove it", "dtype")
        if self.labels and is_flat and "labels" not in format_takes:
            raise SettingError(f"`{self.format}` files hold no mask; remove it", "labels")
        if is_flat and isinstance(self.labels, str):
            raise SettingError("these files have no fields; give `true` or `false`", "labels")
        return self

    @field_validator("keep", "drop")
    @classmethod
    def _judge_one_row(cls, conditions: dict[str, Condition]) -> dict[str, Condition]:
        for name, condition in conditions.items():
            if isinstance(condition, Bounds) and condition.top:
                raise SettingError("`top` counts tokens; move it to a mixture or a bucket", name)
        return conditions

    @model_validator(mode="after")
    def _judges_its_own_fields(self) -> Self:
        if MEASURED in self.fields:
            raise SettingError(
                "the shards give the fields of that name; rename it", "fields", MEASURED
            )
        for verb, conditions in (("keep", self.keep), ("drop", self.drop)):
            for name in conditions:
                if name in MEASURED_FIELDS or self.attachment_of(name):
                    problem = "it is known only once the source is tokenized"
                    raise SettingError(f"{problem}; move it to a mixture or a bucket", verb, name)
        return self

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if len(content := self.given("text", "template", "chat", "completion", "pair")) > 1:
            raise SettingError(f"give either `{content[0]}` or `{content[1]}`", content[1])
        if self.fim and (masked := self.given("chat", "completion", "pair")):
            raise SettingError(f"`fim` is for plain text, not `{masked[0]}`; remove it", "fim")
        if self.chat is None and self.given("train_on"):
            raise SettingError("`train_on` needs `chat`; remove it", "train_on")
        if (
            isinstance(self.chat, ChatFields)
            and not self.chat.assistant
            and self.train_on != "none"
        ):
            raise SettingError("give `assistant`, or for prompts set `train_on: none`", "chat")
        if isinstance(self.chat, ChatFields) and self.chat.assistant and self.train_on == "none":
            raise SettingError("`train_on: none` is for prompts; remove `assistant`", "chat")
        if self.prefill and self.train_on != "none":
            raise SettingError("`prefill` needs `train_on: none`", "prefill")
        if self.pair and self.prompt:
            raise SettingError("a pair's `prompt` goes inside `pair`; move it", "prompt")
        if len(halves := self.given("prompt", "completion")) == 1:
            raise SettingError("give both `prompt` and `completion`", halves[0])
        if self.chat_template_args and not self.given("chat", "pair"):
            raise SettingError("`chat_template_args` needs `chat`; remove it", "chat_template_args")
        if reserved := sorted(self.chat_template_args.keys() & RESERVED_VARIABLES):
            raise SettingError(f"`{reserved[0]}` cannot be set; remove it", "chat_template_args")
        return self

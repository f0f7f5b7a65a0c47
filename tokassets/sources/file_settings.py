"""The settings that say where files are and how they are parsed, and those of attached fields."""

import codecs
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from tokassets.base.settings import SettingError, Settings, Text, Texts
from tokassets.sources.formats.base import SOURCE_FORMATS

MEASURED = "measured"  # begins the names of the fields that come from the shards
_MEASURES = ("tokens", "bytes_per_token", "repetition", "mojibake", "copies")
MEASURED_FIELDS = tuple(f"{MEASURED}.{name}" for name in _MEASURES)
TOKENS, BYTES_PER_TOKEN, REPETITION, MOJIBAKE, COPIES = MEASURED_FIELDS


def _asset_keys(keys: list[str]) -> list[str]:
    if wrong := [key for key in keys if not all(key.split("/"))]:
        raise ValueError(f"{wrong[0]!r} is not an asset key; write it like cleaned/web")
    return keys


AssetKeys = Annotated[Texts, AfterValidator(_asset_keys)]


class FileSettings(Settings):
    path: Texts | None = Field(
        None,
        description="The rows are read from this file, folder, glob or URL, or from a list of "
        "them.",
    )
    hub: Text | None = Field(
        None, description="The rows are read from this data set on the Hub, in place of `path`."
    )
    config: Text | None = Field(None, description="This config of the Hub data set is read.")
    split: Text = Field(
        "train",
        description="This split is read, of a Hub data set or of a folder that has splits. Unless "
        "it is given, `decontaminate` and `exclude` read every split.",
    )
    files: Texts | None = Field(
        None,
        description="This glob chooses files inside the Hub repository, in place of `config` and "
        "`split`.",
    )
    revision: Text = Field(
        "main",
        description="This branch, tag or commit of the Hub data set is looked up at each build.",
    )
    format: str | None = Field(
        None,
        json_schema_extra=lambda schema: schema.update(enum=[*SOURCE_FORMATS, None]),
        description="The files are read in this format, by default that of their extension. "
        "`lines` makes a document of each line and `files` of each file. `megatron`, "
        "`olmo`, `nanotron` and `llmc` hold tokens, and need `tokenizer`.",
    )
    encoding: Text | None = Field(
        None,
        description="Text files are decoded with this encoding: by default UTF-8, or what a byte "
        "order mark says.",
    )
    rows: Text | None = Field(
        None,
        description="In a JSON file, the rows are the list under this key; `data.items` is nested.",
    )
    quoting: bool = Field(
        True, description="With `false`, a quote in CSV or TSV is an ordinary character."
    )
    columns: Texts | None = Field(
        None, description="These name the columns of a CSV or TSV file that has no header."
    )

    @field_validator("format")
    @classmethod
    def _is_a_format(cls, name: str | None) -> str | None:
        if name is not None and name not in SOURCE_FORMATS:
            known = ", ".join(map(repr, SOURCE_FORMATS))
            raise ValueError(f"should be one of {known}, not {str(name)!r}")
        return name and str(name)

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, encoding: str | None) -> str | None:
        try:
            "".encode(codecs.lookup(encoding or "utf-8").name)
        except LookupError:
            raise ValueError(f"{encoding!r} is not an encoding; try cp1252 or gb18030") from None
        return encoding

    @model_validator(mode="after")
    def _is_one_place(self) -> Self:
        if len(self.given("path", "hub")) != 1:
            raise SettingError("give either `path` or `hub`")
        if self.hub is None and (stray := self.given("config", "files", "revision")):
            raise SettingError(f"`{stray[0]}` needs `hub`; remove it", stray[0])
        if self.files and (stray := self.given("config", "split")):
            raise SettingError(f"give either `files` or `{stray[0]}`", stray[0])
        if self.columns and len(set(self.columns)) < len(self.columns):
            raise SettingError("two columns have the same name; rename one", "columns")
        return self


class AttachedFields(FileSettings):
    """Columns from other files. Those of the entry `edu` are the fields `edu.score` and so on."""

    key: Text | None = Field(
        None,
        description="Rows are joined by this field. With none, each file of the source has a file "
        "of the same name here, with a row for each of its rows.",
    )
    shared_key: bool = Field(
        False, description="Documents with different texts may have one key, as a site's pages do."
    )
    their_key: Text | None = Field(
        None, description="The key has this name in these files, if not the same as in the source."
    )
    missing: Literal["fail"] | None = Field(
        "fail",
        description="A document that these files lack fails the build, or with `null` has null "
        "in each field.",
    )
    deps: AssetKeys | None = Field(
        None, description="These Dagster assets of your own, such as `scores/web`, write the files."
    )

    @model_validator(mode="after")
    def _has_a_key(self) -> Self:
        if self.their_key and not self.key:
            raise SettingError("`their_key` needs `key`, its name in the source", "their_key")
        return self

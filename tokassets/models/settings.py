"""Settings of models and their evaluations."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tokassets.base.findings import Entry
from tokassets.base.settings import (
    Arguments,
    Count,
    Positive,
    SettingError,
    Settings,
    Text,
    Texts,
    at_most,
)

# TrainingArguments that would break resuming, or the isolation of packed documents.
_RESERVED_ARGS = (
    "output_dir",
    "resume_from_checkpoint",
    "save_only_model",
    "remove_unused_columns",
    "use_cache",
    "push_to_hub",
)
# Those that give each process a part of the weights, while only the first one saves.
_SHARDING_ARGS = ("fsdp", "deepspeed", "parallelism_config")
MAX_PROCESSES = 64
Processes = Annotated[Positive, at_most(MAX_PROCESSES, "they all run on one machine")]


class Remap(Settings):
    """Embeddings rebuilt for another tokenizer."""

    always_hashed = "method donor shrink special_tokens"

    tokenizer: Text = Field(description="The model gets this tokenizer of the recipe.")
    method: Literal["v2", "ridge"] = Field(
        "v2", description="This method fills the embeddings of new tokens."
    )
    donor: Text | None = Field(
        None, description="`ridge` learns from this model, which has the new tokenizer."
    )
    shrink: float = Field(
        1.0, gt=0, le=1, description="Scales the distance of new embeddings from the mean one."
    )
    special_tokens: dict[str, str] = Field(
        {}, description="Maps new special tokens to the old tokens whose embeddings they take."
    )

    @model_validator(mode="after")
    def _has_donor(self) -> Self:
        if (self.method == "ridge") != (self.donor is not None):
            raise SettingError("`method: ridge` and `donor` go together", "method")
        return self


class Train(Settings):
    """A training run."""

    always_hashed = "processes args"

    data: Text = Field(description="The model trains on this packing.")
    processes: Processes = Field(1, description="This many processes train, data-parallel.")
    args: Arguments = Field({}, description="These are passed to transformers' TrainingArguments.")

    @model_validator(mode="after")
    def _leaves_ours(self) -> Self:
        require_usable(self.args)
        return self


def require_usable(args: dict[str, Any]) -> None:
    """Refuse the TrainingArguments that a run cannot take."""
    if reserved := [name for name in _RESERVED_ARGS if name in args]:
        raise SettingError(f"tokassets sets `{reserved[0]}`; remove it", "args", reserved[0])
    if sharding := [name for name in _SHARDING_ARGS if args.get(name)]:
        raise SettingError(
            "a model that is split across processes would not be saved whole; remove it and "
            "use `processes`, or export the packing and train with your own launcher",
            "args",
            sharding[0],
        )


class Model(Entry):
    """A causal language model: loaded, new, remapped or trained."""

    always_hashed = "path revision parent remap train"

    path: Text | None = Field(None, description="The model is loaded from this Hub id or folder.")
    revision: Text = Field(
        "main",
        description="This branch, tag or commit of the Hub repository is looked up at each build, "
        "and recorded.",
    )
    config: Arguments | None = Field(
        None,
        description="The model has random weights, and these settings of a transformers config, "
        "`model_type` among them.",
    )
    tokenizer: Text | None = Field(
        None, description="A `config` gets this tokenizer: by default the only one declared."
    )
    seed: Annotated[Count, at_most(2**31, "give a smaller one")] = Field(
        0, description="Decides the random weights of a `config`."
    )
    parent: Text | None = Field(
        None, alias="from", description="`remap` or `train` starts from this model of the recipe."
    )
    remap: Remap | None = Field(None, description="Give the model another tokenizer.")
    train: Train | None = Field(None, description="Train the model on a packing.")

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.given("path", "config", "parent", "remap", "train") not in (
            ["path"],
            ["config"],
            ["parent", "remap"],
            ["parent", "train"],
        ):
            raise SettingError(
                "give `path` or `config` alone, or `from` with either `remap` or `train`"
            )
        if self.config is None and (given := self.given("tokenizer", "seed")):
            raise SettingError(f"`{given[0]}` needs `config`", given[0])
        if self.config is not None and not isinstance(self.config.get("model_type"), str):
            raise SettingError("give it a `model_type`, such as llama or gpt2", "config")
        if self.path is None and self.given("revision"):
            raise SettingError("`revision` needs `path`", "revision")
        return self


class QuestionFields(Settings):
    """Where the rows of one source have the parts of a question. A dot leads into an object."""

    question: Text = Field("question", description="This field holds the text that is asked.")
    choices: Texts = Field(
        ["choices"],
        description="This field holds the list of choices, such as `choices.text`. Or give a "
        "field for each choice.",
    )
    answer: Text = Field(
        "answer",
        description="This field holds the right choice: its label, else its index, its text or "
        "its letter.",
    )
    labels: Text | None = Field(
        None,
        description="This field lists a label for each choice. By default it is `label`, beside "
        "the choices.",
    )


class Evaluation(Entry):
    """A comparison of models on held-out data."""

    always_hashed = "questions text max_length"

    models: Texts = Field(description="These models are compared.")
    questions: Text | None = Field(
        None,
        description="Accuracy is measured on this file, source or split, whose rows have "
        "`question`, `choices` and `answer`.",
    )
    fields: dict[Text, QuestionFields] = Field(
        {},
        description="Gives, for a source or file of `questions`, its own names for `question`, "
        "`choices` and `answer`.",
    )
    text: Text | Annotated[list[Text], Field(min_length=1)] | None = Field(
        None,
        description="Bits per byte are measured on these files, sources or splits, like "
        "`cpt/validation`. `cpt/validation_*` stands for each validation split.",
    )
    max_length: Positive = Field(
        2048,
        description="A model reads at most this many tokens at once, or fewer if its context is "
        "shorter.",
    )
    shards: Positive = Field(
        8, description="The work is scored and kept in this many parts, which changes no figure."
    )
    processes: Processes = Field(
        1, description="This many parts are scored at once, each on a GPU if there are any."
    )

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if not self.given("questions", "text"):
            raise SettingError("give `questions`, `text` or both")
        if twice := [name for name in self.models if self.models.count(name) > 1]:
            raise SettingError(f"model {twice[0]!r} is listed twice", "models")
        if isinstance(self.text, list) and len(set(self.text)) < len(self.text):
            raise SettingError("a text is listed twice; remove one", "text")
        return self

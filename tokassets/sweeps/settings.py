"""The settings of a sweep."""

from typing import Annotated, Any, Self

from pydantic import Discriminator, Field, Tag, WithJsonSchema, model_validator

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
from tokassets.mixtures.settings import MAX_SIZE
from tokassets.models.settings import Processes, require_usable
from tokassets.packings.settings import MAX_SEQ_LEN

MAX_CANDIDATES = 5_000
MAX_BUCKETS = 1_000
MAX_SEEDS = 100
DEFAULT_KL = 0.05


class CandidatesFile(Settings):
    """Candidates from a file."""

    file: Text = Field(
        description="This CSV file has a row for each candidate, and a column for each bucket."
    )


class MetricsFile(Settings):
    """The results of runs that were trained elsewhere."""

    file: Text = Field(
        description="This CSV file has a row for each run: its `run` from `ratios.csv`, and a "
        "column for each metric."
    )


def _candidates_form(value: Any) -> str:
    return "in_file" if isinstance(value, dict | CandidatesFile) else "counted"


CountOrFile = Annotated[
    Annotated[
        Positive, at_most(MAX_CANDIDATES, "about five for each bucket will do"), Tag("counted")
    ]
    | Annotated[CandidatesFile, Tag("in_file")],
    Discriminator(_candidates_form),
    WithJsonSchema({"type": ["number", "string", "object"]}),
]


class Proxies(Settings):
    """The small model that is trained on each candidate."""

    parent: Text = Field(alias="from", description="Each run starts from this model of the recipe.")
    seq_len: Annotated[Positive, at_most(MAX_SEQ_LEN, "no packing has longer blocks")] = Field(
        description="Each candidate is packed in blocks of this many tokens."
    )
    seeds: Annotated[Positive, at_most(MAX_SEEDS, "more candidates tell more")] = Field(
        1,
        description="Each candidate is trained this often. The first has at least three runs, "
        "which show the noise.",
    )
    processes: Processes | None = Field(
        None,
        description="This many runs train at once: by default one for each GPU, or else one.",
    )
    args: Arguments = Field(
        {}, description="These are passed to transformers' TrainingArguments. A run is one epoch."
    )

    @model_validator(mode="after")
    def _leaves_ours(self) -> Self:
        require_usable(self.args)
        return self


class Sweep(Entry):
    """A search for the weights of a mixture."""

    mixture: Text = Field(alias="from", description="The weights of this mixture are searched for.")
    candidates: CountOrFile = Field(
        description="This many mixtures are tried: the natural one, the uniform one, and random "
        "ones. `{file: F}` gives them in a table."
    )
    size: Annotated[Positive, at_most(MAX_SIZE, "check its unit")] = Field(
        description="Each candidate has this size, and repeats data as the full mixture would."
    )
    seed: Count = Field(0, description="Decides the random candidates.")
    train: Proxies | None = Field(None, description="Train a small model on each candidate, here.")
    metrics: MetricsFile | None = Field(
        None, description="Read the results of runs that another trainer made."
    )
    minimize: Texts | None = Field(
        None,
        description="The weights make the mean of these metrics low. By default those are all "
        "validation splits, or all the losses in `metrics`.",
    )
    maximize: Texts | None = Field(
        None, description="These metrics count with the other sign, as accuracies should."
    )
    kl: float = Field(
        DEFAULT_KL,
        ge=1e-4,
        le=1000,
        description="The higher this is, the nearer the weights stay to the natural ones.",
    )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.train and self.metrics:
            raise SettingError("give either `train` or `metrics`", "metrics")
        if self.train and self.maximize:
            raise SettingError("`train` measures losses only; use `minimize`", "maximize")
        if both := set(self.minimize or ()) & set(self.maximize or ()):
            raise SettingError(f"{min(both)!r} is in `minimize` too; remove one", "maximize")
        return self

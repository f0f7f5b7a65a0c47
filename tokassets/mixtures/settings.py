"""The settings of a mixture and of its buckets."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    PrivateAttr,
    Tag,
    WithJsonSchema,
    create_model,
    model_validator,
)
from pydantic.fields import FieldInfo

from tokassets.base.findings import Entry
from tokassets.base.settings import (
    Count,
    Marker,
    Name,
    Positive,
    SettingError,
    Settings,
    Text,
    Texts,
    as_list,
    at_most,
)
from tokassets.decontamination.manifest import Benchmarks
from tokassets.mixtures.after import After
from tokassets.mixtures.dedup import Dedup, NearDedup
from tokassets.sources.conditions import Bounds, Condition, ValuesFile, files_of

Unit = Literal["tokens", "trained_tokens", "documents"]
_AS_NUMBER = WithJsonSchema({"type": "number"})
Passes = Annotated[Decimal, Field(gt=0, lt=10**30, decimal_places=30), _AS_NUMBER]
Weight = Annotated[Decimal, Field(ge=0, lt=10**30, decimal_places=30), _AS_NUMBER]

POOLED_BUCKET = "all"
VALIDATION = "validation"
TRACED = "documents"
MARKERS = ("begin_document", "end_document")
MAX_SIZE = 200 * 10**12
MAX_PASSES = 10_000  # that a bucket really makes: each costs a sort and its scratch files
MAX_BUCKETS = 10_000
_WITHIN_SIZE = at_most(MAX_SIZE, "check its unit: 1B is 10⁹ and 1T is 10¹²")


class WeightsFile(Settings):
    """Weights from a file."""

    file: Text = Field(
        description="This CSV file has a column `weight`, and one for each field of `by`; or, "
        "for a mixture's `weights`, one named `bucket`."
    )


def _weights_form(value: Any) -> str:
    is_file = isinstance(value, dict) and [*value] == ["file"]
    is_file = is_file and not re.fullmatch(r"[\d.e+-]+", str(value["file"]))
    return "in_file" if is_file or isinstance(value, WeightsFile) else "inline"


def bucket_label(values: tuple[str, ...]) -> str:
    """Return a name for some values of `by`. No two sets of values get the same."""
    if len(values) == 1:
        return values[0]
    return "/".join(value.replace("%", "%25").replace("/", "%2F") for value in values)


def _flattened(value: Any, above: tuple[str, ...] = ()) -> Any:
    """Return weights with flat keys.

    Nested mappings, one for each field, stand for keys such as `maths/high`.
    """
    if not (
        isinstance(value, dict) and (above or all(isinstance(v, dict) for v in value.values()))
    ):
        return {bucket_label(above): value} if above else value
    return {k: w for key, item in value.items() for k, w in _flattened(item, (*above, key)).items()}


Weights = Annotated[
    Annotated[WeightsFile, Tag("in_file")] | Annotated[dict[str, Weight], Tag("inline")],
    Discriminator(_weights_form),
    BeforeValidator(_flattened, json_schema_input_type=dict[str, Any]),
]


def _shares_form(value: Any) -> str:
    return "of_a_sweep" if isinstance(value, str) else _weights_form(value)


Shares = Annotated[
    Annotated[WeightsFile, Tag("in_file")]
    | Annotated[dict[str, Weight], Tag("inline")]
    | Annotated[Name, Tag("of_a_sweep")],
    Discriminator(_shares_form),
    WithJsonSchema({"type": ["string", "object"]}),
]


class EachBucket(Settings):
    """A validation split for each bucket."""

    each_bucket: Annotated[Positive, _WITHIN_SIZE] = Field(
        description="Each split `validation_BUCKET` has this size, whatever the weights."
    )


def _holdout_form(value: Any) -> str:
    if isinstance(value, dict | EachBucket):
        return "by_bucket"
    return "shared" if isinstance(value, str) and value[:1].isalpha() else "counted"


Holdout = Annotated[
    Annotated[Count, _WITHIN_SIZE, Tag("counted")]
    | Annotated[EachBucket, Tag("by_bucket")]
    | Annotated[Name, Tag("shared")],
    Discriminator(_holdout_form),
    WithJsonSchema({"type": ["number", "string", "object"]}),
]


def _require_lengths(least: int, most: int | None) -> None:
    if most is not None and most < least:
        raise SettingError("`max_tokens` is below `min_tokens`", "max_tokens")


class Bucket(Settings):
    """One stratum of a mixture. A document goes to the first bucket that takes it."""

    always_hashed = "max_passes"

    weight: Weight | None = Field(
        None,
        description="The bucket has this share of the mixture; weights are normalised. With 0 it "
        "is not trained on, and keeps its own validation split.",
    )
    passes: Annotated[Passes, at_most(MAX_PASSES, "give the mixture a `size`")] | None = Field(
        None,
        description="The bucket is read this often, like 2.5, counting earlier stages. Give it to "
        "every bucket, in place of `weight`.",
    )
    sources: Texts = Field(description="The bucket pools these sources.")
    max_passes: Positive = Field(
        1, description="A document may appear this often, counting earlier stages."
    )
    keep: dict[str, Condition] = Field(
        {}, description="Take a document only if every field matches."
    )
    drop: dict[str, Condition] = Field({}, description="Pass over a document if any field matches.")
    min_tokens: Positive = Field(
        1, description="Pass over documents with fewer tokens than this, markers included."
    )
    max_tokens: Positive | None = Field(
        None, description="Pass over documents with more tokens than this, markers included."
    )
    by: Texts | None = Field(
        None, description="Each value of these fields makes a bucket, `NAME/VALUE`."
    )
    alpha: Annotated[Decimal, Field(ge=0, le=10), _AS_NUMBER] = Field(
        Decimal(1),
        description="The buckets of `by` share the weight by their supplies to this power.",
    )
    weights: Weights | None = Field(
        None,
        description="Each value of `by` has its weight here, in place of `alpha`; 0 leaves it out.",
    )

    @property
    def most_passes(self) -> int:
        """How often it may be read.

        With `passes`, only a `max_passes` that is written bounds that.
        """
        return MAX_PASSES if self.passes and not self.given("max_passes") else self.max_passes

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if len(self.given("weight", "passes")) != 1:
            raise SettingError("give either `weight` or `passes`")
        if self.passes and self.passes > self.most_passes:
            raise SettingError("`passes` is above `max_passes`; remove `max_passes`", "passes")
        if len(sharing := self.given("alpha", "weights")) > 1:
            raise SettingError("give either `alpha` or `weights`", "weights")
        if sharing and not self.by:
            raise SettingError(
                f"`{sharing[0]}` needs `by`, the field whose values share", sharing[0]
            )
        for name, listed in (("sources", self.sources), ("by", self.by or [])):
            _require_once(name, listed)
        _require_lengths(self.min_tokens, self.max_tokens)
        return self


@lru_cache(64)
def _pooled(*sources: str) -> Bucket:
    return Bucket(weight=1, sources=[*sources])


def _require_once(setting: str, names: list[str]) -> None:
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        remedy = "to repeat it, raise `max_passes`" if setting == "sources" else "remove one"
        noun = "source" if setting == "sources" else "field"
        raise SettingError(f"{noun} {twice!r} is listed twice; {remedy}", setting)


def in_bucket(bucket: str | None, reason: str) -> str:
    """Return a ledger's reason with the name of the bucket, if it is a bucket's."""
    return f"{bucket}.{reason}" if bucket else reason


@dataclass(frozen=True, eq=False)
class FieldRule:
    """One field of a `keep` or a `drop`."""

    bucket: str | None  # None on the mixture
    verb: str
    field: str
    condition: Condition

    @cached_property
    def name(self) -> str:
        """The rule's line in the ledger: `drop:url`, or `best.keep:score`."""
        return in_bucket(self.bucket, f"{self.verb}:{self.field}")

    @cached_property
    def test(self) -> str:
        """The same for two rules that match the same documents."""
        return f"{self.name if self.top else self.field} {self.condition!r}"

    @property
    def top(self) -> float | None:
        return self.condition.top if isinstance(self.condition, Bounds) else None

    @property
    def is_trace(self) -> bool:
        """Whether its file lists documents, as `trace --json` does, and not a field's values."""
        return self.field == TRACED and 0 < len(self.files) == len(as_list(self.condition))

    @cached_property
    def files(self) -> dict[str, ValuesFile]:
        """Its lists, each by a name of its own: the rule's, then `drop:url#2` and so on."""
        listed = enumerate(files_of(self.condition), 1)
        return {self.name if n == 1 else f"{self.name}#{n}": file for n, file in listed}

    @property
    def setting(self) -> str:
        """Where it stands in the recipe."""
        return in_bucket(self.bucket, f"{self.verb}.{self.field}")


def _rules(bucket: str | None, owner: "Bucket | Mixture") -> Iterator[FieldRule]:
    """Yield the rules of a mixture or a bucket.

    `drop` comes first, so that it can take out what `keep` could not judge.
    """
    for verb, conditions in (("drop", owner.drop), ("keep", owner.keep)):
        yield from (
            FieldRule(bucket, verb, field, conditions[field]) for field in sorted(conditions)
        )


# The settings that filters declare themselves, each as a type and a `Field` with a default.
FILTER_SETTINGS: dict[str, tuple[Any, Any]] = {}


def filter_settings_type() -> type[Settings]:
    fields: dict[str, Any] = FILTER_SETTINGS
    return create_model("FilterSettings", __base__=Settings, **fields)


class Mixture(Entry):
    """A selection and an order of documents."""

    always_hashed = (
        "tokenizer buckets sources size unit holdout align begin_document end_document dedup "
        "min_tokens max_tokens exclude shuffle seed"
    )

    extends: Text | None = Field(
        None,
        exclude=True,  # what it stands for is filled in as the recipe is read
        description="The mixture has this one's settings and validation, but for those given here.",
    )
    tokenizer: Text | None = Field(
        None,
        description="The documents are in this tokenizer's ids: by default those of the only one "
        "declared.",
    )
    after: Annotated[After | None, WithJsonSchema({"type": ["string", "object"]})] = Field(
        None,
        description="The mixture continues from what was trained on here, with the least-used "
        "documents first. It inherits the bans, `keep`, `dedup` and markers of earlier stages.",
    )
    lift: Texts | None = Field(
        None,
        description="These settings of earlier stages end here, such as `drop.url`, `keep.lang`, "
        "`exclude.NAME`, `decontaminate.NAME` or `dedup`.",
    )
    buckets: dict[Name, Bucket] | None = Field(
        None, description="The mixture draws on these named, weighted pools of sources."
    )
    sources: Texts | None = Field(
        None, description="These sources are pooled as a single bucket, in place of `buckets`."
    )
    weights: Shares | None = Field(
        None,
        description="These replace the buckets' weights: a weight for each `BUCKET` or "
        "`BUCKET/VALUE`, `{file: F}`, or the name of a sweep.",
    )
    size: Annotated[Positive, _WITHIN_SIZE] | None = Field(
        None,
        description="The training split has this size, in `unit`: by default the most that the "
        "weights allow.",
    )
    unit: Unit = Field(
        "tokens", description="Sizes and weights count in this unit. Markers are tokens too."
    )
    holdout: Holdout = Field(
        0,
        description="The split `validation` has this size, beside `size` and with the same "
        "weights. `{each_bucket: N}` gives each bucket a split, and a mixture's name "
        "shares that one's.",
    )
    align: Annotated[Positive, _WITHIN_SIZE] = Field(
        1,
        description="Every bucket's target is a multiple of this. A given size or holdout rounds "
        "up, the default size down.",
    )
    when_short: Literal["fail", "share"] = Field(
        "fail", description="`share` gives what a bucket cannot supply to the others, by weight."
    )
    simulate: Annotated[Positive, _WITHIN_SIZE] | None = Field(
        None,
        description="Supplies are cut so that data repeats as it would in a mixture of this "
        "larger size.",
    )
    begin_document: Marker | None = Field(
        None,
        description="This marker goes before each text that does not already start with it. The "
        "build asks for it where the tokenizer adds BOS.",
    )
    end_document: Marker | None = Field(
        "eos", description="This marker goes after each text, but after no chat."
    )
    keep: dict[str, Condition] = Field(
        {}, description="Keep a document only if every field matches. It retokenizes nothing."
    )
    drop: dict[str, Condition] = Field(
        {},
        description="Leave out a document if any field matches. `documents: {file: F}` takes the "
        "output of `trace --json`.",
    )
    match: Literal["text", "prompt"] = Field(
        "text",
        description="`dedup`, `holdout` and `exclude` compare whole texts, or with `prompt` the "
        "first user turn. By default pairs are held out by prompt.",
    )
    dedup: Dedup = Field(
        False,
        description="`true` keeps one of each exact copy, across all buckets. `near` leaves out "
        "near copies too, as `{near: 0.8}` does.",
    )
    min_tokens: Positive = Field(
        1, description="Leave out documents with fewer tokens than this, markers included."
    )
    max_tokens: Positive | None = Field(
        None, description="Leave out documents with more tokens than this, markers included."
    )
    exclude: Texts | None = Field(
        None, description="Leave out the texts of a source, or of a split like `other/validation`."
    )
    decontaminate: Benchmarks | None = Field(
        None, description="Leave out documents that hold an item of these sources, however spelt."
    )
    shuffle: bool = Field(True, description="`false` keeps the order of sources, paths and rows.")
    seed: Count = Field(0, description="Decides which documents are taken, and their order.")

    # Those of `FILTER_SETTINGS` that are not at their default: as values, and as JSON.
    _added: dict[str, Any] = PrivateAttr({})
    _added_json: dict[str, Any] = PrivateAttr({})

    @classmethod
    def declared_fields(cls) -> dict[str, FieldInfo]:
        return cls.model_fields | filter_settings_type().model_fields

    @model_validator(mode="wrap")
    @classmethod
    def _with_the_filters_own(cls, value: Any, validate: Callable[[Any], Self]) -> Self:
        if not isinstance(value, dict) or FILTER_SETTINGS.keys().isdisjoint(value):
            return validate(value)
        mixture = validate({key: value[key] for key in value if key not in FILTER_SETTINGS})
        given = {key: value[key] for key in value if key in FILTER_SETTINGS}
        added = filter_settings_type().model_validate(given)
        mixture._added_json = added.identity()
        mixture._added = {name: getattr(added, name) for name in mixture._added_json}
        return mixture

    def identity(self, *without: str, by_alias: bool = False) -> dict[str, Any]:
        return super().identity(*without, by_alias=by_alias) | self._added_json

    def setting(self, name: str) -> Any:
        """Return the value of any setting. One that a filter declares is None at its default."""
        return self._added.get(name) if name in FILTER_SETTINGS else getattr(self, name)

    def with_settings(self, values: dict[str, Any]) -> Self:
        """Return it with some settings replaced. They are given as a recipe would give them."""
        other = type(self).model_validate({"sources": [POOLED_BUCKET], **values})
        own = {name: getattr(other, name) for name in values if name not in FILTER_SETTINGS}
        mixture = self.model_copy(update=own)
        mixture._added = self._added | other._added
        mixture._added_json = self._added_json | other._added_json
        return mixture

    @property
    def strata(self) -> dict[str, Bucket]:
        """The declared buckets, however they were written."""
        return self.buckets or {POOLED_BUCKET: _pooled(*self.sources or ())}

    @property
    def near(self) -> NearDedup | None:
        return self.dedup if isinstance(self.dedup, NearDedup) else None

    @property
    def source_names(self) -> list[str]:
        return [*dict.fromkeys(name for bucket in self.strata.values() for name in bucket.sources)]

    def rules(self) -> list[FieldRule]:
        """Return the mixture's rules, and then those of each bucket."""
        owners: list[tuple[str | None, Bucket | Mixture]] = [(None, self), *self.strata.items()]
        return [rule for name, owner in owners for rule in _rules(name, owner)]

    def sources_of(self, bucket: str | None) -> list[str]:
        """Return the sources of a declared bucket, or for None those of the whole mixture."""
        return self.strata[bucket].sources if bucket else self.source_names

    @property
    def own_splits(self) -> list[str]:
        """The validation splits that it chooses itself."""
        if isinstance(self.holdout, EachBucket):
            return [f"{VALIDATION}_{name}" for name in self.strata]
        return [VALIDATION] if isinstance(self.holdout, int) and self.holdout else []

    @property
    def unit_name(self) -> str:
        return self.unit.replace("_", " ")

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if bool(self.buckets) == bool(self.sources):
            raise SettingError("give either `buckets` or `sources`")
        if self.align > 1 and self.unit != "tokens":
            raise SettingError("`align` needs `unit: tokens`", "align")
        _require_lengths(self.min_tokens, self.max_tokens)
        _require_once("sources", self.sources or [])
        buckets = self.strata
        if not (trained := [name for name in buckets if buckets[name].weight != 0]):
            raise SettingError("every `weight` is 0; raise one", "buckets")
        if len(counted := [name for name in trained if buckets[name].passes]) % len(trained):
            raise SettingError("give `passes` to every bucket or to none", "buckets", counted[0])
        if counted and self.size:
            raise SettingError("`passes` sets the size; remove `size`, or give weights", "size")
        if self.lift and not self.after:
            raise SettingError("`lift` ends what `after` hands on; remove it", "lift")
        if self.after and self.simulate:
            raise SettingError("`simulate` cannot follow `after`; remove one", "simulate")
        if self.after and self.match == "prompt":
            raise SettingError("`after` counts whole texts; remove it, or use `exclude`", "match")
        if self.near and self.match == "prompt":
            raise SettingError("`near` compares whole texts; write `dedup: true`", "match")
        if self.after and isinstance(self.holdout, str):
            raise SettingError("`after` inherits the earlier validation; remove it", "holdout")
        if self.simulate and self.simulate < (self.size or MAX_SIZE + 1):
            raise SettingError("`simulate` needs a `size` that is no larger", "simulate")
        if not (self.size or counted) and all(buckets[n].max_passes > MAX_PASSES for n in trained):
            raise SettingError(
                f"with no `size`, one bucket makes all of its `max_passes`, and a bucket makes at "
                f"most {MAX_PASSES:,} passes; lower them, or give a `size`",
                "buckets",
            )
        self._require_reachable()
        return self

    def _require_reachable(self) -> None:
        taken: dict[str, str] = {}
        for name, bucket in self.strata.items():
            if twice := next((source for source in bucket.sources if source in taken), None):
                raise SettingError(
                    f"source {twice!r} is listed twice, and bucket {taken[twice]!r} takes all of "
                    "it; to repeat it, raise `max_passes`, or put the bucket with conditions first",
                    "buckets",
                )
            if not (bucket.keep or bucket.drop or bucket.min_tokens > 1 or bucket.max_tokens):
                taken |= dict.fromkeys(bucket.sources, name)

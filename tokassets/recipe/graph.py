"""The whole recipe, and its stages as a graph."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from itertools import islice
from operator import methodcaller
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo

from pydantic import Field, ValidationError, field_validator, model_validator

from tokassets.base.errors import RecipeError
from tokassets.base.printable import Lines, spelled
from tokassets.base.settings import (
    Name,
    Positive,
    SettingError,
    Settings,
    Text,
    Texts,
    at_most,
    no_such,
)
from tokassets.compute.cluster import DaskPool
from tokassets.compute.pool import LocalPool, Pool
from tokassets.compute.slurm import Slurm, SlurmPool
from tokassets.continuation.serving import served_build
from tokassets.continuation.stage import ReadStage
from tokassets.exports.format import Export
from tokassets.exports.stage import ExportStage
from tokassets.mixtures.extending import with_extensions
from tokassets.mixtures.settings import Mixture
from tokassets.mixtures.stage import MixtureStage
from tokassets.models.evaluation import EvaluationStage
from tokassets.models.model import ModelStage
from tokassets.models.settings import Evaluation, Model
from tokassets.packings.settings import Packing
from tokassets.packings.stage import PackingStage
from tokassets.recipe.recipe_file import Given, RecipeFile, Where, explain
from tokassets.recipe.stage import AnyStage, Family, Project, Rebuild
from tokassets.sources.settings import Source
from tokassets.sources.stage import SourceStage
from tokassets.sweeps.candidates import CandidatesStage
from tokassets.sweeps.each import EachCandidate, ExportEach, PackEach
from tokassets.sweeps.settings import Sweep
from tokassets.sweeps.stage import SweepStage
from tokassets.tokenizers.frozen import Tokenizer
from tokassets.tokenizers.stage import TokenizerStage

MAX_PARTITIONS = 64
MAX_WORKERS = 512
_FEWER_WORKERS = "each is a process on this machine, so give no more than it has cores"
# Each has its `section` among the fields of `Recipe`. Other stages exist as the inputs of these.
KINDS: list[type[AnyStage]] = [
    TokenizerStage,
    SourceStage,
    MixtureStage,
    SweepStage,
    PackingStage,
    PackEach,
    ExportStage,
    ExportEach,
    ModelStage,
    EvaluationStage,
]
_MOST_PROBLEMS = 10


class Schedule(Settings):
    """The settings that say when to build whatever is missing or stale."""

    cron: Text = Field(
        description="Builds run at the times of these five cron fields, such as `0 2 * * *`."
    )
    timezone: Text = Field(
        "UTC", description="The times of `cron` are in this IANA zone, such as `Europe/Paris`."
    )
    select: Texts | None = Field(
        None,
        description="The schedule builds these asset keys: by default all but models, evaluations, "
        "sweeps that train, and pushes.",
    )

    @field_validator("cron")
    @classmethod
    def _is_cron(cls, cron: str) -> str:
        from croniter import croniter

        if len(cron.split()) > 5 or not croniter.is_valid(cron, strict=True):
            raise ValueError(f'{cron!r} is not a cron line; "0 2 * * *" is every day at 02:00')
        return cron

    @field_validator("timezone")
    @classmethod
    def _is_timezone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            raise ValueError(f"{name!r} is not a time zone; write it like Europe/Paris") from None
        return name


class Compute(Settings):
    """Where the heavy work runs."""

    workers: Annotated[Positive, at_most(MAX_WORKERS, _FEWER_WORKERS)] | None = Field(
        None,
        description="This many local processes do the work; by default there is one for each core.",
    )
    dask: Text | None = Field(
        None, description="The work runs on the Dask cluster whose scheduler has this address."
    )
    slurm: Slurm | None = Field(None, description="The work runs in jobs that the build submits.")

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if len(given := self.given("workers", "dask", "slurm")) > 1:
            raise SettingError(f"give either `{given[0]}` or `{given[1]}`")
        return self


class Recipe(Settings):
    """Sections, whose entries are described below, and settings of the whole build."""

    name: Text | None = Field(
        None,
        description="Names the owner of this recipe's builds in a shared store. By default that "
        "is the place of the recipe's file.",
    )
    store: Text = Field(
        "./store", description="Everything that is built goes into this folder or fsspec URL."
    )
    partitions: Positive = Field(
        1, description="Every asset has this many Dagster partitions, at most 64."
    )
    schedule: Schedule | None = Field(
        None, description="Builds whatever is missing or stale at set times."
    )
    compute: Compute = Field(default_factory=Compute, description="Says where the heavy work runs.")
    tokenizers: dict[Name, Tokenizer] = Field(
        {}, description="Declares each tokenizer under a name."
    )
    sources: dict[Name, Source] = Field({}, description="Declares each corpus under a name.")
    mixtures: dict[Name, Mixture] = Field(
        {}, description="Declares each selection and order of documents under a name."
    )
    sweeps: dict[Name, Sweep] = Field(
        {}, description="Declares each search for the weights of a mixture under a name."
    )
    packings: dict[Name, Packing] = Field(
        {}, description="Declares each way of cutting a mixture into blocks under a name."
    )
    exports: dict[Name, Export] = Field(
        {}, description="Declares each set of files for a trainer under a name."
    )
    models: dict[Name, Model] = Field(
        {}, description="Declares each model to load, remap or train under a name."
    )
    evaluations: dict[Name, Evaluation] = Field(
        {}, description="Declares each comparison of models under a name."
    )

    def is_for_each_candidate(self, entry: Settings) -> bool:
        """Say whether an entry packs or exports a whole sweep."""
        if isinstance(entry, Export):
            packing = self.packings.get(entry.origin)
            return (packing.mixture if packing else entry.origin) in self.sweeps
        return isinstance(entry, Packing) and entry.mixture in self.sweeps

    @model_validator(mode="after")
    def _has_few_partitions(self) -> Self:
        if self.partitions > MAX_PARTITIONS:
            problem = f"at most {MAX_PARTITIONS}; partitions do not limit parallelism"
            raise SettingError(problem, "partitions")
        return self


class Graph(Project):
    """A recipe's stages, in order. Making one reads the recipe and nothing else."""

    def __init__(
        self,
        given: Given = None,
        instead: Mapping[str, Any] | None = None,
        rebuild: Rebuild | None = None,
    ) -> None:
        """`given` is a recipe, its folder or its content. `instead` replaces top-level settings."""
        self._document = document = RecipeFile(given)
        document.expanded |= instead or {}
        refuse = self._refuse
        if isinstance(mixtures := document.expanded.get("mixtures"), dict):
            try:
                document.expanded["mixtures"] = with_extensions(mixtures)
            except SettingError as error:
                refuse([(("mixtures", *error.where), str(error))])
        try:
            self.recipe = recipe = Recipe.model_validate(document.expanded)
        except ValidationError as error:
            refuse(explain(error.errors(), Recipe, document.expanded))
        super().__init__(
            document.file, recipe.store, recipe.name, recipe.partitions, rebuild or Rebuild()
        )
        self.redact = document.redactor
        self.declared[ReadStage] = {
            name: ReadStage(self, name, mixture.after)
            for name, mixture in recipe.mixtures.items()
            if mixture.after
        }
        self.declared[CandidatesStage] = {
            name: CandidatesStage(self, name, sweep) for name, sweep in recipe.sweeps.items()
        }
        for kind in KINDS:
            self.declared[kind] = {
                name: kind(self, name, settings, document.written[kind.section][name])
                for name, settings in getattr(recipe, kind.section).items()
                if issubclass(kind, EachCandidate) == recipe.is_for_each_candidate(settings)
            }
        stages = (stage for entries in self.declared.values() for stage in entries.values())
        self.families = {one.members_key: one for one in stages if isinstance(one, Family)}
        # A kind follows the links of those before it, so it waits until they are right.
        for entries in self.declared.values():
            refuse(
                problem for stage in entries.values() for problem in _problems_of(stage, _validate)
            )
        refuse(self._sort())
        refuse(
            (("schedule", "select", place), no_such("asset", key, self.stages))
            for place, key in enumerate((recipe.schedule and recipe.schedule.select) or [])
            if key not in self.stages
        )

    def _sort(self) -> list[tuple[Where, str]]:
        """Fill `stages` in order, or return the circle that prevents that."""
        stages: dict[str, AnyStage] = {}
        for declared in (stage for kind in KINDS for stage in self.declared[kind].values()):
            for stage in (*(s for s in declared.inputs if not s.section), declared):
                stages.setdefault(stage.key, stage)
        order = TopologicalSorter({key: [s.key for s in stages[key].inputs] for key in stages})
        try:
            self.stages = {key: stages[key] for key in order.static_order()}
        except CycleError as error:
            cycle = [stages[key] for key in error.args[1] if stages[key].section]
            names = " -> ".join(stage.name for stage in cycle)
            return [((cycle[0].section, cycle[0].name), f"needs itself ({names})")]
        return []

    def _refuse(self, problems: Iterable[tuple[Where, str]]) -> None:
        if first := list(islice(problems, _MOST_PROBLEMS)):
            lines = (spelled(self._document.describe(*problem)) for problem in first)
            raise RecipeError(Lines("\n".join(lines)))

    def validate_against_files(self) -> None:
        """Finish validating the entries whose kinds of document only a source's files can tell."""
        for entries in self.declared.values():
            waiting = [stage for stage in entries.values() if not stage.kinds_are_stated]
            validate = methodcaller("validate_documents")
            self._refuse(problem for stage in waiting for problem in _problems_of(stage, validate))

    @cached_property
    def drawn_inputs(self) -> dict[str, list[AnyStage]]:
        """Each stage's inputs, and its pinned ones unless they would close a circle."""
        drawn = {key: [*stage.inputs] for key, stage in self.stages.items()}
        for key, stage in self.stages.items():
            if stage.pinned_inputs:
                tried = drawn | {key: [*drawn[key], *stage.pinned_inputs]}
                with suppress(CycleError):  # a mixture may continue from its own pinned build
                    TopologicalSorter(
                        {k: [s.key for s in inputs] for k, inputs in tried.items()}
                    ).prepare()
                    drawn = tried
        return drawn

    @property
    def digests(self) -> dict[str, str]:
        return {key: stage.digest for key, stage in self.stages.items()}

    def path(self, key: str, run: str | None = None) -> str:
        """Return the folder or URL of the build that a trainer gets. It looks at no source."""
        return served_build(self, key, run).location

    def with_upstream(self, keys: Iterable[str]) -> list[str]:
        """Return the keys with all that they are built from, upstream first."""
        stages = (self.stage(key).asset for key in keys)
        wanted = {name for stage in stages for name in (stage.key, *stage.upstream)}
        return [key for key in self.stages if key in wanted]

    def open_pool(self, workers: int | None = None) -> Pool:
        """Open the pool that `compute` names, unless `workers` is given.

        It starts with its first task.
        """
        compute = self.recipe.compute
        if workers and workers > MAX_WORKERS:
            raise RecipeError(f"--workers is at most {MAX_WORKERS}; {_FEWER_WORKERS}.")
        if compute.dask and not workers:
            return DaskPool(compute.dask, self.store)
        if compute.slurm and not workers:
            return SlurmPool(compute.slurm, self.store, self.folder)
        return LocalPool(workers or compute.workers)


def _validate(stage: AnyStage) -> None:
    stage.validate()
    if stage.kinds_are_stated:
        stage.validate_documents()


def _problems_of(stage: AnyStage, validate: Callable[[AnyStage], None]) -> list[tuple[Where, str]]:
    try:
        validate(stage)
    except SettingError as problem:
        return [((stage.section or MixtureStage.section, stage.name, *problem.where), str(problem))]
    return []

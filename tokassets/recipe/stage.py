"""A stage: one asset of a recipe, apart from Dagster. Each kind of asset has a subclass.

The runner treats every stage alike:

1. `resolve` looks once at the builds of its inputs, and at whatever else it reads.
2. `fingerprint` names the object that those give. If the store has it whole, it is reused.
3. Otherwise `make` writes its files. The runner checks them, and writes the manifest last.
4. `units` lists the parts of the object, from which the runner counts each partition.
5. `findings` says what it noticed. While a question among those is open, the object is not served.

A stage is stale when step 2 names another object than its last build.
"""

import re
from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import FrozenInstanceError, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar, cast

from tokassets.base.errors import DamagedError, DataError, RecipeError
from tokassets.base.findings import Findings, OpenQuestion, Question
from tokassets.base.redaction import Redactor
from tokassets.base.settings import SettingError, Settings, locate, no_such
from tokassets.compute.pool import Pool
from tokassets.recipe.outcome import M, Made, Outcome, RunningTasks, StoredUnit, Tally, Tasks
from tokassets.recipe.pages import Metadata, ledger_metadata
from tokassets.store.files import Store
from tokassets.store.history import History
from tokassets.store.manifest import Manifest, fingerprint
from tokassets.store.ref_files import RefFiles
from tokassets.store.refs import Ref, Refs

Resolved = TypeVar("Resolved")  # what a kind of stage makes its object from
S = TypeVar("S", bound="AnyStage")

# Returns what is wrong with a build, or None. Its name and docstring are shown in the UI.
Check = Callable[["Context", Any], str | None]
# The files of a source that a stage reads. Training leaves out a folder's test files.
View = Literal["training", "whole"]
_NUMBER = re.compile(r"0|[1-9]\d{0,8}")  # of a member
_OF_STRANGERS = (
    " The store has builds from this path, which may be another project's. For containers to share "
    "their builds, give the recipe a `name:`."
)


class SourceUse(NamedTuple):
    """What one stage needs of a source."""

    source: str
    view: View
    is_tokenized: bool


class MixtureUse(NamedTuple):
    """What a packing or an export makes of a mixture. It decides some questions, and no token."""

    mixture: str
    holds_tokens: bool = True
    begins_rows: bool = False  # with a marker of its own


@dataclass(frozen=True)
class Rebuild:
    """The inputs of an earlier build, to which `build --like` holds a project."""

    tokenizer_revisions: Mapping[str, str] = field(default_factory=dict)
    source_revisions: Mapping[str, str] = field(default_factory=dict)
    # By source and path, the identities of the pieces that were read.
    pieces: Mapping[str, Mapping[str, list[str]]] = field(default_factory=dict)


class Project:
    """What the stages of one recipe share."""

    def __init__(
        self, file: Path, store: str, name: str | None, partitions: int, rebuild: Rebuild
    ) -> None:
        self.file = file
        self.folder = file.parent  # what relative paths start from
        self.store = Store(locate(store, self.folder))
        self.ref_files = RefFiles(self.store.url)
        self.refs = Refs(self.ref_files, file, name)
        self.history = History(self.ref_files, self.refs)
        self.partitions = partitions
        self.rebuild = rebuild
        self.redact = Redactor()
        self.declared: dict[type[AnyStage], dict[str, Any]] = {}
        self.stages: dict[str, AnyStage] = {}  # by key, upstream first
        self.families: dict[str, Family[Any, Any]] = {}  # by the key that their members' extend

    def entries(self, kind: type[S]) -> dict[str, S]:
        """Return the stages of one kind that the recipe declares, by name."""
        return next(stages for known, stages in self.declared.items() if issubclass(known, kind))

    def entry(self, kind: type[S], name: str, *at: str | int) -> S | None:
        """Return the stage of that kind and name, which may be a member such as `mix/3`."""
        head, _, number = name.partition("/")
        for family in self.families.values() if _NUMBER.fullmatch(number) else ():
            if family.name == head and issubclass(family.member_kind, kind):
                if int(number) >= (count := family.stated_count or int(number) + 1):
                    raise SettingError(f"{head!r} has the candidates 0 to {count - 1:,}", *at)
                return cast(S, family.member(int(number)))
        return self.entries(kind).get(name)

    def stage(self, key: str) -> "AnyStage":
        key = key.strip("/")
        head, _, number = key.rpartition("/")
        if head in self.families and _NUMBER.fullmatch(number):
            return self.families[head].member(int(number))
        if key not in self.stages:
            named = [known for known, stage in self.stages.items() if stage.name == key]
            raise RecipeError(f"In {self.file}, {no_such('asset', key, named or self.stages)}")
        return self.stages[key]

    @cached_property
    def source_uses(self) -> set[SourceUse]:
        """All that any stage needs of any source."""
        stages = (stage for entries in self.declared.values() for stage in entries.values())
        return {use for stage in stages for use in stage.source_uses}

    def materialize_command(self) -> str:
        """Return Dagster's own command that builds everything."""
        return (
            "dagster asset materialize -m tokassets.definitions --select '*' "
            f"--partition-range 0...{self.partitions - 1}"
        )


def of_kind(kind: type[S], stages: Iterable["AnyStage"]) -> list[S]:
    return [stage for stage in stages if isinstance(stage, kind)]


class _Sealing(ABCMeta):
    """Seals each instance once it is made."""

    def __call__(cls, *arguments: Any) -> Any:
        stage = super().__call__(*arguments)
        stage._is_sealed = True
        return stage


class Stage(Generic[M, Resolved], metaclass=_Sealing):
    """One asset of a recipe. It never changes, so its links are cached properties."""

    prefix: str  # of its key
    noun: ClassVar[str]  # as messages call its kind
    section: ClassVar[str] = ""  # of the recipe
    group: ClassVar[str]  # in the UI's graph
    is_helper: ClassVar[bool] = False  # only a step towards another, so summaries leave it out
    has_report: ClassVar[bool] = False  # `tokassets report` takes its key
    manifest_type: type[M]
    rows_are: ClassVar[str] = "documents"
    is_partitioned: ClassVar[bool] = True
    follows_partitions: ClassVar[bool] = False  # else each partition needs all of its inputs
    has_ledger: ClassVar[bool] = True
    counts_tokens: ClassVar[bool] = True  # in that ledger
    is_listing: ClassVar[bool] = False  # it lists files that may change before they are read
    is_costly: ClassVar[bool] = False  # so it is never made while a question before it is open
    is_on_request = False  # a schedule builds it only where `select` names it
    _is_sealed = False

    def __init__(self, project: Project, name: str, settings: Any, written: Any = None) -> None:
        """`written` is its entry as typed, with no variable expanded."""
        self.project = project
        self.store = project.store
        self.name = name
        self.key = f"{self.prefix}/{name}"
        self.settings = settings
        self.written = written

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_sealed:
            raise FrozenInstanceError(f"{self.key} cannot change, so `{name}` cannot be set")
        super().__setattr__(name, value)

    # Its place in the recipe.

    @cached_property
    def inputs(self) -> Sequence["AnyStage"]:
        """The stages that it is built from. It raises `SettingError` if one does not exist."""
        return ()

    @property
    def pinned_inputs(self) -> Sequence["AnyStage"]:
        """The stages of which it needs one earlier build, and no other."""
        return ()

    @property
    def deps(self) -> Sequence[str]:
        """The keys of the user's own assets that write what it reads."""
        return ()

    @property
    def source_uses(self) -> Sequence[SourceUse]:
        return ()

    @property
    def mixture_use(self) -> MixtureUse | None:
        return None

    def validate(self) -> None:
        """Raise `SettingError` where it does not fit the other entries. It opens no file."""
        _ = self.inputs

    def validate_documents(self) -> None:
        """Raise `SettingError` where it does not fit the kinds of document that it gets."""

    @property
    def kinds_are_stated(self) -> bool:
        """Whether the recipe gives those kinds. If not, they are validated as a build starts."""
        return True

    def named(self, kind: type[S], name: str, *at: str | int) -> S:
        """Return the entry that the setting at `at` names."""
        if (entry := self.project.entry(kind, name, *at)) is None:
            raise SettingError(no_such(kind.noun, name, self.project.entries(kind)), *at)
        return entry

    @property
    def family(self) -> "Family[Any, Any] | None":
        """The asset that it is a member of, if it is no asset itself."""
        return self.project.families.get(self.key.rpartition("/")[0])

    @property
    def asset(self) -> "AnyStage":
        """The stage that builds it."""
        return self.family or self

    @abstractmethod
    def describe(self) -> str:
        """Return Markdown from the recipe. Its first line stands alone, and says what this is."""

    def identity(self) -> dict[str, Any]:
        """Return its own part of the recipe, as JSON values. Only digests of them are stored."""
        return cast(Settings, self.settings).identity()

    def setting_digests(self) -> dict[str, str]:
        return {name: fingerprint("setting", value=v)[:12] for name, v in self.identity().items()}

    @cached_property
    def digest(self) -> str:
        """The hash of its settings and of all those upstream, under which its reference is kept."""
        upstream = {stage.key: stage.digest for stage in self.stated_inputs}
        return fingerprint("settings", own=self.identity(), upstream=upstream)

    @property
    def stated_inputs(self) -> Sequence["AnyStage"]:
        """Those inputs that its own entry asks for, and not an entry that it inherits from."""
        return self.inputs

    @cached_property
    def upstream(self) -> dict[str, "AnyStage"]:
        """All that it is built from, by key, and each after its own inputs."""
        stages: dict[str, AnyStage] = {}
        for stage in self.inputs:
            stages |= stage.upstream | {stage.key: stage}
        return stages

    # What the store holds.

    def folder_of(self, fingerprint: str) -> str:
        return f"{self.manifest_type.KIND}/{fingerprint}"

    def root_and_folder(self, folder: str) -> tuple[Store, str]:
        """Return the root that one of its objects is in, and its folder there."""
        return self.store, folder

    def location(self, folder: str) -> str:
        root, below = self.root_and_folder(folder)
        return root.location(below)

    def find(self, folder: str) -> M | None:
        return self.manifest_type.find(*self.root_and_folder(folder))

    def ref(self) -> Ref | None:
        """Return its last complete build with the recipe's present settings."""
        if family := self.family:
            ref = family.ref()
            manifest = family.find(ref.folder) if ref else None
            return family.member_ref(self, ref, manifest) if ref and manifest else None
        refs = self.project.refs
        if recorded := refs.get(self.key, self.digest):
            return recorded
        borrowed = refs.borrow(self.key, self.digest)
        for stage in self.upstream.values() if borrowed else ():
            ours = refs.get(stage.key, stage.digest)
            if ours and (refs.borrow(stage.key, stage.digest) or ours).folder != ours.folder:
                return None  # it was built from other files than this project's
        return borrowed

    def built(self) -> M:
        """Return that build's manifest. It looks at the store, and at no source."""
        ref = self.ref()
        if (manifest := self.find(ref.folder) if ref else None) is None:
            hint = _OF_STRANGERS if ref is None and self.project.refs.has_strangers else ""
            raise DataError(
                f"{self.key} has no complete build with the recipe's present settings. "
                f"Run `tokassets build {self.key}`.{hint}"
            )
        if ref and ref.questions:
            raise unanswered(self, ref)
        return manifest

    # Building.

    @abstractmethod
    def resolve(self, context: "Context") -> Resolved:
        """Return all that its object would be made from now. It writes nothing but caches."""

    @abstractmethod
    def fingerprint(self, resolved: Resolved) -> str:
        """Return the name of the object that `resolved` gives."""

    @abstractmethod
    def make(self, context: "Context", resolved: Resolved, partitions: Sequence[int]) -> Made[M]:
        """Write the object's files: at least those of `partitions`, and any that are damaged."""

    @abstractmethod
    def units(self, manifest: M) -> Iterable[StoredUnit]: ...

    def start_early(self, context: "Context") -> bool:
        """Start slow work that `resolve` will need, and say whether there was any."""
        return False

    def differences(self, resolved: Resolved, manifest: M) -> list[str]:
        """Say how a built object differs from what `resolved` gives. With none, it is reused."""
        if self.fingerprint(resolved) == manifest.fingerprint:
            return []
        return self.explain(resolved, manifest) or [f"tokassets now makes {self.key} differently"]

    def explain(self, resolved: Resolved, manifest: M) -> list[str]:
        """Say why the fingerprint has changed, though the settings and inputs are the same."""
        return []

    def evident_changes(self, context: "Context", manifest: M) -> list[str]:
        """Say what is out of date, as far as that shows without the cost of `resolve`."""
        return []

    def edited_files(self, ref: Ref) -> list[str]:
        """Name the lists and weights that are not as that build read them. It lists no source."""
        return []

    def unfinished(self, context: "Context") -> str | None:
        """Say how far an unfinished build came, if any did."""
        return None

    @property
    def checks(self) -> list[Check]:
        return [ledger_balances] if self.has_ledger else []

    def facts(self, context: "Context", resolved: Resolved, manifest: M) -> dict[str, str | None]:
        """Return what the reference records of this build, beyond its object."""
        return {}

    def deliver(self, resolved: Resolved, ref: Ref, manifest: M) -> dict[str, str | None]:
        """Do what follows a build, which stands even if this fails. Return more facts."""
        return {}

    # What it asks.

    def entry_for(self, question: Question) -> "AnyStage":
        """Return the stage whose entry in the recipe answers one of its questions."""
        return self

    def findings(self, context: "Context", resolved: Resolved, manifest: M) -> Findings:
        """Return what a complete object shows, whichever release or project made it."""
        return manifest.findings

    def foreseen_questions(self, context: "Context") -> list[Question]:
        """Return the questions that need no build but its tokenizer's. They come before work."""
        return []

    def still_open(self, questions: Iterable[Question]) -> list[OpenQuestion]:
        """Return those of its questions that the recipe does not answer."""
        asked = ((question, self.entry_for(question)) for question in questions)
        return [
            OpenQuestion(question, f"{entry.noun} {entry.name!r}", tuple(entry.settings.accept))
            for question, entry in asked
            if question.is_open(entry.settings)
        ]

    # What is shown.

    def warnings(self, resolved: Resolved, manifest: M) -> list[str]:
        """Return what deserves a look, though the data is right whatever the user does."""
        return manifest.warnings

    def usage(self, manifest: M) -> list[str]:
        """Return the lines that point a trainer at this build."""
        return []

    def metadata(self, context: "Context", manifest: M) -> Metadata:
        """Return what the asset's page shows in addition to its totals."""
        drops = {reason: vars(amount) for reason, amount in manifest.ledger.dropped.items()}
        return ledger_metadata(manifest.ledger) | {"dropped": drops}

    @property
    def page_settings(self) -> str:
        """What its page shows of the recipe, though no byte of the object depends on it."""
        return ""

    def totals(self, outcome: Outcome[M]) -> Metadata:
        """Return the figures of a complete outcome, whose tallies must cover every partition."""

        def total(name: str) -> int:
            return sum(getattr(tally, name) for tally in outcome.tallies.values())

        figures = {"dagster/row_count": total("rows"), self.rows_are: total("rows")}
        if counts_tokens := self.has_ledger and self.counts_tokens:
            figures["tokens"] = total("tokens")
        figures |= {name: total(name) for name in ("bytes", "built", "reused")}
        if counts_tokens:
            figures["tokens_per_second"] = total("work") and round(total("work") / outcome.seconds)
        return figures

    def partition_metadata(self, tally: Tally) -> Metadata:
        """Return the figures of one partition, which the UI plots across partitions."""
        if not self.is_partitioned:
            return {}
        figures = {"dagster/partition_row_count": tally.rows, "partition_bytes": tally.bytes}
        if self.has_ledger and self.counts_tokens:
            figures["partition_tokens"] = tally.tokens
        return figures

    @contextmanager
    def naming(self) -> Iterator[None]:
        """Add to an error which entry of the recipe it is in, since the algorithms do not know."""
        try:
            yield
        except DamagedError:
            raise  # it names its file, and the runner mends what it can
        except (DataError, RecipeError) as error:
            kind = RecipeError if isinstance(error, RecipeError) else DataError
            raise kind(f"In {self.noun} {self.name!r}: {error}") from error


AnyStage = Stage[Any, Any]


class ParallelStage(Stage[M, Resolved]):
    """A stage whose work is independent tasks. They may start while another stage is made."""

    starts_ahead: ClassVar[bool] = True

    @abstractmethod
    def tasks(self, context: "Context", resolved: Resolved, partitions: Sequence[int]) -> Tasks[M]:
        """Return the tasks that make what these partitions lack."""

    def make(self, context: "Context", resolved: Resolved, partitions: Sequence[int]) -> Made[M]:
        running = RunningTasks(self.tasks(context, resolved, partitions), context.pool)
        with running.resources:
            return running.finish()


class Family(Stage[M, Resolved]):
    """A stage that builds numbered members, `KEY/N`. Each can be read as an asset can."""

    member_kind: type[AnyStage]
    members_key: str
    stated_count: int | None = None  # if the recipe itself says how many there are

    @abstractmethod
    def member(self, number: int) -> AnyStage: ...

    @abstractmethod
    def member_folders(self, manifest: M) -> list[str]: ...

    def member_ref(self, member: AnyStage, ref: Ref, manifest: M) -> Ref:
        """Return a member's part of one of its builds."""
        folders, number = self.member_folders(manifest), int(member.key.rpartition("/")[2])
        if number >= len(folders):
            raise DataError(f"There is no {member.key}; they run from 0 to {len(folders) - 1:,}.")
        return replace(ref, folder=folders[number])


def reusable(context: "Context", stage: Stage[M, Resolved], resolved: Resolved) -> M | None:
    """Return the object that `resolved` gives, if the store has it whole and it need not change."""
    manifest = stage.find(stage.folder_of(stage.fingerprint(resolved)))
    if manifest is None or stage.differences(resolved, manifest):
        return None
    is_damaged = context.damaged and not context.damaged.isdisjoint(manifest.made_files())
    return None if is_damaged else manifest


def ledger_balances(context: "Context", manifest: Manifest) -> str | None:
    """Rows and tokens in equal those out plus those dropped for a named reason."""
    return manifest.ledger.imbalance()


class Context:
    """What a stage may use: the pool, the log, and those builds of its inputs that agree."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.say: Callable[[str], None] = lambda message: None  # news of long work
        self.start_others: Callable[[], None] = lambda: None  # before the pool would stand idle
        self.damaged: frozenset[str] = frozenset()  # files of the store that must be written again
        self.early_work: dict[str, Any] = {}  # by key, what `start_early` began
        self.resources = ExitStack()  # what stops that work; closed when the run ends
        self._refs: dict[str, Ref] = {}
        self._manifests: dict[str, Any] = {}

    def ref(self, stage: AnyStage) -> Ref:
        """Return the build of `stage` that another may use: complete, and of present inputs."""
        if family := stage.family:
            return family.member_ref(stage, self.ref(family), self.manifest(family))
        if stage.key not in self._refs:
            if (ref := stage.ref()) is None:
                raise _refusal(stage, "is not built in every partition")
            if ref.questions:
                raise unanswered(stage, ref)
            for other in stage.inputs:
                if self.ref(other).folder != ref.upstream.get(other.key):
                    since = f"was not built in every partition since {other.key} changed"
                    raise _refusal(stage, since)
            self._refs[stage.key] = ref
        return self._refs[stage.key]

    def manifest(self, stage: Stage[M, Any]) -> M:
        if stage.key not in self._manifests or stage.family:  # whose family may have run again
            if (manifest := stage.find(self.ref(stage).folder)) is None:
                raise _refusal(stage, "has files missing from the store")
            self._manifests[stage.key] = manifest
        return cast(M, self._manifests[stage.key])

    def record(self, stage: Stage[M, Any], ref: Ref, manifest: M) -> None:
        """Make later stages of this run use that build, whatever another run makes meanwhile."""
        self._refs[stage.key] = ref
        self._manifests[stage.key] = manifest

    def has(self, stage: AnyStage) -> bool:
        """Say whether this run has a build of `stage`, served or not."""
        return stage.key in self._manifests


def _refusal(stage: AnyStage, state: str) -> DataError:
    return DataError(
        f"{stage.key} {state}, and going on would leave data out. Build all partitions with "
        f"`tokassets build`, or with: {stage.project.materialize_command()}"
    )


def unanswered(stage: AnyStage, ref: Ref) -> DataError:
    return DataError(
        f"{stage.key} is not served while a question is open. {ref.questions[0]}. "
        "Run `tokassets build`, which prints the line that answers it."
    )

"""A packing or an export whose `from` is a whole sweep: one asset, with a member a candidate."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tokassets.base.errors import DataError
from tokassets.base.findings import Findings, Question
from tokassets.base.redaction import without_credentials
from tokassets.base.settings import SettingError
from tokassets.exports.stage import ExportStage
from tokassets.mixtures.stage import MixtureStage
from tokassets.packings.stage import PackingStage
from tokassets.recipe.outcome import Made, StoredUnit
from tokassets.recipe.pages import Markdown, Metadata, fenced
from tokassets.recipe.stage import AnyStage, Context, Family, Project, reusable
from tokassets.store.manifest import Manifest, fingerprint
from tokassets.store.refs import Ref
from tokassets.sweeps.candidates import CandidatesStage, run_names
from tokassets.sweeps.tables import KEYS, csv_bytes

RUNS = "runs.csv"


@dataclass(frozen=True)
class Member:
    folder: str
    keys: tuple[str, str, int]  # of its candidate
    tokens: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class MembersDetails:
    members: list[Member] = field(default_factory=list)
    are_in_store: bool = True


@dataclass(kw_only=True)
class MembersManifest(Manifest):
    KIND = "members"

    details: MembersDetails = field(default_factory=MembersDetails)

    def lineage(self) -> list[str]:
        return [member.folder for member in self.details.members]

    def read_through(self) -> list[str]:
        return self.lineage() if self.details.are_in_store else []

    def unlisted_files(self) -> dict[str, bool]:
        return {RUNS: False}  # it holds the store's place


@dataclass(frozen=True)
class _ResolvedMember:
    stage: AnyStage
    keys: tuple[str, str, int]
    inputs: Any
    built: Manifest | None


class EachCandidate(Family[MembersManifest, list[_ResolvedMember]]):
    manifest_type = MembersManifest
    rows_are = "candidates"
    has_ledger = False
    origin_field: str  # the setting whose alias is `from`

    def __init__(self, project: Project, name: str, settings: Any, written: Any) -> None:
        self.prefix = getattr(settings, "format", PackingStage.prefix)
        super().__init__(project, name, settings, written)
        self.members_key, self._origin = self.key, getattr(settings, self.origin_field)

    @cached_property
    def inputs(self) -> list[AnyStage]:
        return [*self.member(0).inputs]

    @cached_property
    def _candidates(self) -> CandidatesStage:
        [origin] = self.inputs
        if isinstance(origin, EachCandidate):
            return origin._candidates
        assert isinstance(origin, CandidatesStage)
        return origin

    def member(self, number: int) -> AnyStage:
        settings = self.settings.model_copy(update={self.origin_field: f"{self._origin}/{number}"})
        return self.member_kind(self.project, f"{self.name}/{number}", settings, self.written)

    def member_folders(self, manifest: MembersManifest) -> list[str]:
        return manifest.lineage()

    def validate(self) -> None:
        if getattr(self.settings, "push_to", None):
            raise SettingError("a repository holds one candidate; write `from: SWEEP/N`", "push_to")
        self.member(0).validate()

    def validate_documents(self) -> None:
        self.member(0).validate_documents()

    @property
    def kinds_are_stated(self) -> bool:
        return self.member(0).kinds_are_stated

    def identity(self) -> dict[str, Any]:
        return self.member(0).identity()

    def describe(self) -> str:
        return (
            f"One {self.noun} for each candidate of `{self._origin}`.\n\nCandidate N has "
            f"`{self.key}/N`, and `{RUNS}` lists their folders."
        )

    def foreseen_questions(self, context: Context) -> list[Question]:
        return self.member(0).foreseen_questions(context)

    def resolve(self, context: Context) -> list[_ResolvedMember]:
        resolved = []
        for number, candidate in enumerate(context.manifest(self._candidates).details.candidates):
            stage = self.member(number)
            inputs, keys = (
                stage.resolve(context),
                run_names(self._candidates.name, number, candidate),
            )
            resolved.append(_ResolvedMember(stage, keys, inputs, reusable(context, stage, inputs)))
        return resolved

    def fingerprint(self, resolved: list[_ResolvedMember]) -> str:
        members = [(one.keys, one.stage.fingerprint(one.inputs)) for one in resolved]
        return fingerprint("members", members=members, to=getattr(self.settings, "to", None))

    def differences(self, resolved: list[_ResolvedMember], manifest: MembersManifest) -> list[str]:
        lacking = [f"{one.stage.key} is not whole" for one in resolved if one.built is None]
        return super().differences(resolved, manifest) or lacking[:1]

    def make(
        self, context: Context, resolved: list[_ResolvedMember], partitions: Sequence[int]
    ) -> Made[MembersManifest]:
        members, findings, new_units, count = [], Findings(), set(), self.project.partitions
        for number, one in enumerate(resolved):
            if one.built is None and number % count in partitions:
                resolved[number] = one = replace(one, built=self._made(context, one))
                new_units.add(one.keys[0])
            if built := one.built:
                members.append(
                    Member(built.folder, one.keys, built.ledger.written.tokens, built.size)
                )
                findings += one.stage.findings(context, one.inputs, built)
        findings.questions = [*{one.name: one for one in reversed(findings.questions)}.values()]
        details = MembersDetails(members, getattr(self.settings, "to", None) is None)
        manifest = MembersManifest(
            fingerprint=self.fingerprint(resolved), details=details, findings=findings
        )
        return Made(manifest, new_units, is_complete=len(members) == len(resolved))

    def _made(self, context: Context, one: _ResolvedMember) -> Manifest:
        stage = one.stage
        manifest: Manifest = stage.make(
            context, one.inputs, range(self.project.partitions)
        ).manifest
        for check in stage.checks:
            if problem := check(context, manifest):
                raise DataError(f"A check failed, so {stage.key} is not served. {problem}")
        return manifest.commit(*stage.root_and_folder(manifest.folder))

    def deliver(
        self, resolved: list[_ResolvedMember], ref: Ref, manifest: MembersManifest
    ) -> dict[str, str | None]:
        rows = []
        for one, member in zip(resolved, manifest.details.members, strict=True):
            one.stage.deliver(one.inputs, replace(ref, folder=member.folder), one.built)
            rows.append([*member.keys, without_credentials(one.stage.location(member.folder))])
        name, table = f"{manifest.folder}/{RUNS}", csv_bytes([*KEYS, "path"], rows)
        if not self.store.exists(name) or self.store.read(name) != table:
            self.store.write(name, table)
        return {}

    def units(self, manifest: MembersManifest) -> Iterator[StoredUnit]:
        for member in manifest.details.members:
            run, _, number = member.keys
            yield StoredUnit(run, number % self.project.partitions, 1, member.tokens, member.bytes)

    def usage(self, manifest: MembersManifest) -> list[str]:
        first = self.member(0)
        if (built := first.find(manifest.details.members[0].folder)) is None:
            return []
        place = self.project.redact(self.location(f"{manifest.folder}/{RUNS}"))
        return [f"# {place} has the folder of each run. For the first:", *first.usage(built)]

    def metadata(self, context: Context, manifest: MembersManifest) -> Metadata:
        return {"usage": Markdown(fenced("\n".join(self.usage(manifest))))}


class PackEach(EachCandidate):
    noun, section, group = PackingStage.noun, PackingStage.section, PackingStage.group
    member_kind = PackingStage
    origin_field = "mixture"

    def validate(self) -> None:
        super().validate()
        if self.name in self.project.entries(MixtureStage):
            raise SettingError("a mixture has this name too; rename one")


class ExportEach(EachCandidate):
    noun, section, group = ExportStage.noun, ExportStage.section, ExportStage.group
    member_kind = ExportStage
    origin_field = "origin"
    is_costly = True

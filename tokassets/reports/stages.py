"""The stages of the run that ends at some builds, each with what was read of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tokassets.compute.pool import Pool
from tokassets.continuation.builds import Build
from tokassets.continuation.recording import Reach, Recorder, empty_reading, shard_groups
from tokassets.exports.format import ExportManifest
from tokassets.exports.formats.megatron import Megatron
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.mixtures.usage import TIMES, USES, HowFar, UsageManifest
from tokassets.reading.stream import ShardEntry
from tokassets.store.files import Store
from tokassets.store.manifest import FileRecord, Manifest

Clock = Literal["step", "sample", "row"]  # in which a stage's progress is told


@dataclass(frozen=True)
class UsesFile:
    """One file of a stage's uses, with the shards that they are of."""

    folder: str
    name: str
    files: dict[str, FileRecord]  # it, and its times if the reading has them
    shards: list[ShardEntry]


@dataclass(frozen=True)
class RunStage:
    name: str
    reading: UsageManifest
    folder: str  # of the reading's files
    mixtures: list[MixtureManifest]  # more than one in a blend
    export: ExportManifest | None  # that was read, if it is still there
    clock: Clock | None  # None where the order of reading is not known
    is_whole: bool  # nobody has said how far it was read, so all of it counts

    def uses_files(self, store: Store) -> Iterator[UsesFile]:
        reading, tables = self.reading, {one.folder: one.table(store) for one in self.mixtures}
        for name in reading.uses:
            if used := reading.details.shards.get(name):
                shards = tables[used.mixture].shards[used.start : used.stop]
            else:  # format 3 named each file by its group
                table = tables[reading.details.mixture]
                group = shard_groups(table)[int(name.removesuffix(USES))]
                shards = table.shards[group.start : group.stop]
            names = (name, name.removesuffix(USES) + TIMES)
            files = {one: reading.files[one] for one in names if one in reading.files}
            yield UsesFile(self.folder, name, files, shards)


def stages_of(
    store: Store, pool: Pool, scratch: str, ends: Sequence[tuple[Build, Reach, int | None]]
) -> list[RunStage]:
    """Return the stages in order, each once. `ends` has each build's reach and its global batch."""
    drafts = [empty_reading(store, build, "", HowFar(build=build.folder)) for build, *_ in ends]
    chains = [MixtureManifest.load(store, draft.details.mixture).details.after for draft in drafts]
    readings = {folder: UsageManifest.load(store, folder) for chain in chains for folder in chain}
    counted = {reading.details.mixture for reading in readings.values()}
    stages: dict[str, RunStage] = {}
    for number, ((build, reach, batch), draft) in enumerate(zip(ends, drafts, strict=True)):
        for folder in chains[number]:
            stages.setdefault(folder, _earlier(store, readings[folder]))
        if draft.details.mixture not in counted:
            counted.add(draft.details.mixture)
            draft.details = replace(draft.details, global_batch=batch)
            folder = f"{scratch}/stage-{number}"
            reading = Recorder(store, pool, draft, folder).record(build.name, build, reach)
            export = build.manifest if isinstance(build.manifest, ExportManifest) else None
            is_whole = reach.cache is None and reach.rows is None
            clock = _clock(reach.cache is not None, batch, build.manifest.folder, is_whole)
            mixtures = _mixtures(store, reading)
            stages[folder] = RunStage(
                build.name, reading, folder, mixtures, export, clock, is_whole
            )
    return [*stages.values()]


def _earlier(store: Store, reading: UsageManifest) -> RunStage:
    settings, details = reading.settings, reading.details
    is_whole = settings.samples is None and settings.rows is None
    clock = _clock(bool(settings.cache), details.global_batch, settings.build, is_whole)
    read = Manifest.read(store, settings.build)
    export = read if isinstance(read, ExportManifest) else None
    name, mixtures = details.chain[-1].name, _mixtures(store, reading)
    return RunStage(
        name, reading, reading.folder, mixtures, export, clock if details.shards else None, is_whole
    )


def _mixtures(store: Store, reading: UsageManifest) -> list[MixtureManifest]:
    folders = (reading.details.mixture, *reading.details.blended)
    return [MixtureManifest.load(store, folder) for folder in folders]


def _clock(has_cache: bool, batch: int | None, build: str, is_whole: bool) -> Clock | None:
    if has_cache:
        return "step" if batch else "sample"
    is_shuffled_by_its_trainer = build.startswith(f"{ExportManifest.KIND}/{Megatron.name}/")
    return None if is_whole and is_shuffled_by_its_trainer else "row"

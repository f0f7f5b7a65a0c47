"""The input files of a build, and building from just those again."""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from tokassets.base.errors import DataError, RecipeError
from tokassets.base.printable import Lines, spelled
from tokassets.compute.pool import Pool
from tokassets.continuation.builds import Build, find_build
from tokassets.continuation.stage import ReadStage
from tokassets.exports.format import ExportManifest
from tokassets.exports.inputs import INPUTS, InputList, SourceInputs
from tokassets.exports.stage import ExportStage
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.mixtures.stage import MixtureStage
from tokassets.recipe.stage import Project, Rebuild, of_kind
from tokassets.sources.stage import SourceManifest, SourceStage, views_needed
from tokassets.store.files import Store, adapter_of
from tokassets.store.manifest import read_listed

_MOST_NAMED = 50


def inputs_of(store: Store, build: Build) -> InputList:
    """Return a build's input files: as an export lists them, else as its pin or mixture has
    them.
    """
    manifest = build.with_rows()
    if record := manifest.files.get(INPUTS):
        content = read_listed(build.root, build.folder, INPUTS, record)
        listed: InputList = adapter_of(InputList).validate_json(content)
        return listed.with_names(_stored_paths(store, build))
    mixture = next((m for m in build.indexes(store) if isinstance(m, MixtureManifest)), None)
    if mixture is None:
        raise DataError(
            f"{build.name} is from before exports listed their input files, and this store lacks "
            "its mixture. Use the store that built it."
        )
    sources = {n: SourceInputs({}) for bucket in mixture.settings.buckets for n in bucket.sources}
    for entry in (entry for entry in mixture.table(store).shards if entry.source in sources):
        for path, identity in entry.pieces.items():
            sources[entry.source].files.setdefault(path, []).append(identity)
    credits = manifest.settings.sources if isinstance(manifest, ExportManifest) else {}
    sources |= {
        n: replace(sources[n], revision=credits[n].revision) for n in sources if n in credits
    }
    for key, folder in build.pin.folders.items() if build.pin else ():
        if key.partition("/")[0] == SourceStage.prefix and (
            raw := SourceManifest.read(store, folder)
        ):
            sources[key.partition("/")[2]] = SourceInputs.of(raw.details, raw.details.views[:1])
    return InputList(sources)


def _stored_paths(store: Store, build: Build) -> Iterator[str]:
    """Yield the names of a build's input files, as far as this store has them."""
    for index in build.indexes(store):
        if isinstance(index, MixtureManifest):
            yield from (path for entry in index.table(store).shards for path in entry.pieces)
    for key, folder in build.pin.folders.items() if build.pin else ():
        if key.startswith(f"{SourceStage.prefix}/") and (raw := SourceManifest.read(store, folder)):
            yield from (piece.path for piece in raw.details.all_pieces)


def file_changes(then: InputList, now: InputList) -> Iterator[tuple[str, str]]:
    """Yield each file that differs, and whether it is `new`, `gone` or `changed`."""
    nothing, paths = SourceInputs({}), then.paths | now.paths
    then, now = then.with_names(paths), now.with_names(paths)
    for source in then.sources | now.sources:
        old, new = (listed.sources.get(source, nothing).files for listed in (then, now))
        for path in sorted(old | new):
            if old.get(path) != new.get(path):
                state = "new" if path not in old else "changed" if path in new else "gone"
                yield f"{source}/{path}", state


def rebuild_of(project: Project, build: Build) -> Rebuild:
    """Return what holds a project's sources and tokenizer to those of `build`."""
    stage, then = project.stage(build.key), inputs_of(project.store, build)
    if lacking := [name for name in then.sources if name not in project.entries(SourceStage)]:
        raise RecipeError(
            f"{build.name} was built from source {lacking[0]!r}, which the recipe lacks."
        )
    tokenizers = {}
    if isinstance(build.manifest, ExportManifest) and (
        commit := build.manifest.settings.tokenizer.revision
    ):
        tokenizers[cast(ExportStage, stage).tokenizer.name] = commit
    revisions = {name: listed.revision for name, listed in then.sources.items() if listed.revision}
    return Rebuild(
        tokenizers, revisions, {name: listed.files for name, listed in then.sources.items()}
    )


def _require_earlier_builds(project: Project, build: Build) -> None:
    """Refuse, and say which build to make first, where `after` names one that the store lacks."""
    export = build.manifest if isinstance(build.manifest, ExportManifest) else None
    known = {one.name: one.build for one in export.settings.earlier_stages} if export else {}
    for stage in of_kind(ReadStage, project.stage(build.key).upstream.values()):
        key, _, label = stage.build_name.partition("@")
        try:
            if label:
                find_build(project, stage.build_name, is_whole=False)
        except (RecipeError, DataError):
            folder = known.get(stage.build_name.partition("/")[2], "")
            which = f" (fingerprint {folder.rpartition('/')[2]})" if folder else ""
            raise DataError(
                f"{build.name} continues from {stage.build_name}{which}, which this store lacks. "
                f"Make that build first, with `tokassets build --like` and a copy of its export. "
                f"Only then run `tokassets pin {key} {label}`, and this command again."
            ) from None


def require_inputs(project: Project, build: Build, pool: Pool) -> None:
    """Refuse, with the names of the files that have changed, unless `build` can be made again."""
    stage, then = project.stage(build.key), inputs_of(project.store, build)
    _require_earlier_builds(project, build)
    problems = []
    for name, listed in then.sources.items():
        inventory = project.entries(SourceStage)[name].inventory(
            pool, views_needed(project, name)[-1]
        )
        present = {(piece.path, piece.identity) for piece in inventory.pieces}
        paths = {path for path, _ in present}
        listed = InputList({name: listed}).with_names(paths).sources[name]
        problems += [
            f"{name}/{path} {'changed' if path in paths else 'is gone'}"
            for path, pieces in listed.files.items()
            if any((path, identity) not in present for identity in pieces)
        ]
        if listed.lists and listed.lists != inventory.origin.lists:
            problems.append(f"a list of source {name} changed")
    for mixture in of_kind(MixtureStage, (stage, *stage.upstream.values())):
        problems += [
            f"{file.location} changed"
            for rule, file in mixture.named_files().items()
            if then.lists.get(f"{mixture.name}.{rule}", file.digest) != file.digest
        ]
    if more := problems[_MOST_NAMED:]:
        problems[_MOST_NAMED:] = [f"and {len(more):,} more"]
    if problems:
        lines = [f"{build.name} cannot be built again. Restore these, or build without --like:"]
        lines += [f"  {problem}" for problem in problems]
        raise DataError(Lines("\n".join(map(spelled, lines))))

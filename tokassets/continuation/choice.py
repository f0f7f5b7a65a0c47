"""An `after` with no `@` must mean one build. Where it could mean several, the user chooses."""

import time
from contextlib import suppress
from typing import NamedTuple

from tokassets.base.errors import DataError
from tokassets.base.findings import Question
from tokassets.continuation.builds import Build
from tokassets.continuation.same_data import have_same_data
from tokassets.mixtures.after import After
from tokassets.recipe.stage import AnyStage, Project
from tokassets.store.history import LoggedBuild
from tokassets.store.manifest import MANIFEST

_MOST_LISTED = 8


class _KnownBuild(NamedTuple):
    folder: str
    pin: str | None
    logged: LoggedBuild | None


def choice_of_builds(project: Project, present: Build, after: After) -> list[Question]:
    """Ask which build was trained on, if the key has had other data than in its `present` one."""
    key, store = present.key, project.store
    stage = project.stage(key)
    pins = {
        pin.folders[key]: pin.name for pin in project.refs.pins().values() if key in pin.folders
    }
    logged = {build.folder: build for build in reversed(project.history.builds(key))}

    def data_of(folder: str) -> str:
        if folder in logged and (known := logged[folder].data):
            return known
        with suppress(DataError):
            if manifest := stage.manifest_type.read(*stage.root_and_folder(folder)):
                is_same = have_same_data(store, manifest, present.manifest)
                return str((present.manifest if is_same else manifest).data_digest(store))
        return folder

    folders = [*pins, *reversed(logged)]
    if not (folders := [f for f in dict.fromkeys(folders) if f != present.manifest.folder]):
        return []
    others: dict[str, _KnownBuild] = {}  # by their data, those with a pin first
    for folder in folders:
        others.setdefault(
            data_of(folder), _KnownBuild(folder, pins.get(folder), logged.get(folder))
        )
    others.pop(present.manifest.data_digest(store), None)
    if not others:
        return []
    newest = present.manifest.folder
    choices = [*others.values()][:_MOST_LISTED]
    choices.append(_KnownBuild(newest, pins.get(newest), logged.get(newest)))
    lines = [_line(stage, after, choice, choice.folder == newest) for choice in choices]
    problem = (
        f"`after` can mean {len(others) + 1:,} builds of {key}, with different data, and only the "
        "one that was trained on is right"
    )
    remedy = f"Name it: {'; or '.join(lines)}."
    is_pinned = any(choice.pin for choice in others.values())
    return [Question("pinned_stage" if is_pinned else "replanning", problem, remedy)]


def _line(stage: AnyStage, after: After, choice: _KnownBuild, is_newest: bool) -> str:
    """Return the setting that names one build, and what is known of that."""
    label = choice.pin or choice.folder.rpartition("/")[2]
    values = after.identity() | {"build": f"{after.build}@{label}"}
    inline = ", ".join(f"{name}: {value}" for name, value in values.items())
    line = f"after: {{{inline}}}" if len(values) > 1 else f"after: {values['build']}"
    facts = ["the newest"] if is_newest else []
    if logged := choice.logged:
        facts += [time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(logged.time)), logged.cause]
    root, folder = stage.root_and_folder(choice.folder)
    if not root.exists(f"{folder}/{MANIFEST}"):
        facts.append("deleted since; `tokassets build --like` makes it from a copied export")
    return f"`{line}`" + (f" ({', '.join(facts)})" if facts else "")

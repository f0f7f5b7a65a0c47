"""The build that a trainer gets: a current one, or the one that its run has had from the start."""

from tokassets.base.errors import DataError, RecipeError
from tokassets.base.printable import some
from tokassets.continuation.builds import Build, find_build, pin_among, pin_of, require_free
from tokassets.mixtures.stage import MixtureStage
from tokassets.recipe.stage import AnyStage, Project, unanswered
from tokassets.store.history import mark_read
from tokassets.store.leases import holding
from tokassets.store.refs import Pin


def served_build(project: Project, name: str, run: str | None = None) -> Build:
    """Return the build that `name` stands for, and tell `gc` that it is being read."""
    build = current_build(project, name) if run is None else _of_run(project, name, run)
    mark_read(project.store, build.manifest.folder)
    return build


def current_build(project: Project, name: str) -> Build:
    build = find_build(project, name)
    if "@" not in name and (reasons := _behind(project.stage(name).asset)):
        raise DataError(
            f"{build.key} is behind: {some(reasons, 3)}. Run `tokassets build {build.key}`. For a "
            f"job that has begun on it, name that build: {build.key}@{build.manifest.fingerprint}."
        )
    return build


def _behind(served: AnyStage) -> list[str]:
    """Say what a build lacks, by the store and the recipe's lists. No source is looked at."""
    stages = [*served.upstream.values(), served]
    refs = {stage.key: ref for stage in stages if (ref := stage.ref())}
    reasons = []
    for stage in (stage for stage in stages if stage.key in refs):
        if (ref := refs[stage.key]).questions:
            raise unanswered(stage, ref)
        reasons += [
            f"{key} was rebuilt"
            for key, folder in ref.upstream.items()
            if key in refs and refs[key].folder != folder
        ]
        reasons += stage.edited_files(ref)
    return [*dict.fromkeys(reasons)]


def _of_run(project: Project, name: str, run: str) -> Build:
    key, refs = name.strip("/").partition("@")[0], project.refs
    if (pin := pin_among(refs.own_pins(), key, run)) is None:
        # Another rank may have made its pin since the first reading.
        is_taken = pin_among(refs.pins().values(), key, run)
        if is_taken and not pin_among(refs.own_pins(), key, run):
            raise RecipeError(
                f"The run {run!r} was begun by a recipe at this path, which may be another "
                f"project's. If it is this one's, write {key}@{run}. To tell projects apart, give "
                "each recipe a `name:`."
            )
        if refs.unnamed and (earlier := pin_among(refs.unnamed.own_pins(), key, run)):
            build_name = f"{key}@{earlier.folders[key].rpartition('/')[2]}"
            raise RecipeError(
                f"The run {run!r} was begun by a recipe at this path that had no `name`. To go on "
                f"with its build, run `tokassets pin {build_name} {run}`. Otherwise choose another "
                "name for the run."
            )
        with holding(project.store, "build"):  # so that no collection takes it meanwhile
            wanted = pin_of(project, current_build(project, name), run)
            _require_one_run([*refs.pins().values()], wanted)
            pin = refs.put_pin(wanted)  # if another rank came first, that one's stands
    stage = project.stages.get(key)
    own = refs.get(key, stage.digest) if stage else None
    if own and own.folder != pin.folders[key] and refs.is_of_a_namesake(pin):
        raise RecipeError(
            f"The run {run!r} was begun by the recipe at {pin.place}, which has this one's `name` "
            f"and another build. Choose another name for the run, or write {key}@{run}."
        )
    build = find_build(project, f"{key}@{run}")
    if "@" in name and find_build(project, name).manifest.folder != build.manifest.folder:
        raise RecipeError(f"The run {run!r} has another build than {name}. Name only one.")
    return build


def _require_one_run(pins: list[Pin], wanted: Pin) -> None:
    """Refuse to join a run that has another build of the same mixture."""
    require_free((pin for pin in pins if pin.name != wanted.name), wanted)
    mixtures = [key for key in wanted.folders if key.startswith(f"{MixtureStage.prefix}/")]
    for pin in (pin for pin in pins if pin.name == wanted.name and pin.key != wanted.key):
        for key in mixtures:
            if pin.folders.get(key, wanted.folders[key]) != wanted.folders[key]:
                raise RecipeError(
                    f"{pin.key}@{pin.name} is of an earlier build of {key} than {wanted.key} is "
                    f"now. Continue from that one with `after`, or choose another name for the run."
                )

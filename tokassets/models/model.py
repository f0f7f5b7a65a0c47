"""The asset `model/NAME`: adopted, new, remapped or trained, each in a child process.

transformers works in local folders, so models and checkpoints are carried from and to the store.
"""

import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Protocol

import numpy as np
import orjson
from numpy.typing import NDArray

from tokassets.base.errors import RecipeError
from tokassets.base.settings import SettingError, locate
from tokassets.compute.pool import InlinePool
from tokassets.models.child import ChildStage, Draft, Say, run_in_child
from tokassets.models.settings import Model, Remap, Train
from tokassets.models.stops import add_stops, ids_in, stop_tokens
from tokassets.packings.stage import PackingStage
from tokassets.reading.dataset import Dataset, validation_splits
from tokassets.recipe.pages import Markdown, Metadata, code, plotted
from tokassets.recipe.stage import AnyStage, Context
from tokassets.sources.listing.inventory import identified
from tokassets.sources.pieces import Piece, digest
from tokassets.store import manifest as manifests
from tokassets.store.files import Store
from tokassets.store.scratch import scratch_folder
from tokassets.tokenizers.freezing.revisions import resolve_revision
from tokassets.tokenizers.frozen import PRETRAINED
from tokassets.tokenizers.stage import TokenizerStage

_MARKER = "complete.json"
Block = Mapping[str, NDArray[np.int64]]
Details = dict[str, Any]
StopTokens = Callable[[], list[str]]
# A Trainer checkpoint also holds optimizer state, which `from_pretrained` never reads.
_READ = {".json", ".safetensors", ".bin", ".txt", ".model", ".jinja", ".tiktoken"}


@contextmanager
def workspace(store: Store) -> Iterator[Path]:
    """Yield an empty local folder; in a local store if possible, from where files are only
    renamed.
    """
    if store.is_local:
        with scratch_folder(store) as folder:
            path = Path(store.location(folder))
            path.mkdir(parents=True)
            yield path
    else:
        with tempfile.TemporaryDirectory(prefix="tokassets-") as name:
            yield Path(name)


def fetch(store: Store, folder: str, work: Path) -> Path:
    """Return an object's files, checked: where they are in a local store, else copied into
    `work`.
    """
    local = Path(store.location(folder)) if store.is_local else work / folder
    for name, record in manifests.Manifest.load(store, folder).files.items():
        try:
            if not store.is_local:
                store.download(f"{folder}/{name}", local / name)
            is_intact = manifests.record_of(local / name) == record
        except FileNotFoundError:
            is_intact = False
        if not is_intact:
            raise manifests.damaged_file(store, f"{folder}/{name}")
    return local


def deposit(store: Store, local: Path, manifest: manifests.Manifest) -> None:
    """Move every file of `local` into the object's folder, and list it."""
    for path in sorted(path for path in local.rglob("*") if path.is_file()):
        name = path.relative_to(local).as_posix()
        manifest.files[name] = manifests.record_of(path)
        with store.writing(f"{manifest.folder}/{name}", durable=True) as partial:
            shutil.move(path, partial)


@contextmanager
def sole_use(store: Store, folder: str) -> Iterator[None]:
    """Wait until no other build works in this folder of a local store."""
    if not store.is_local:
        yield
        return
    os.makedirs(store.location(folder), exist_ok=True)
    descriptor = os.open(store.location(folder), os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def folder_of(fingerprint: str) -> str:
    """Return where the unfinished work on an object is kept."""
    return f"checkpoints/{fingerprint}"


def whole_steps(store: Store, folder: str) -> set[int]:
    """Return the steps whose checkpoints were published."""
    return _steps(store, folder, _MARKER)


def _steps(store: Store, folder: str, file: str = "") -> set[int]:
    matches = (re.match(rf"checkpoint-(\d+)/{file}", name) for name in store.sizes(folder))
    return {int(match[1]) for match in matches if match}


@dataclass(frozen=True)
class Checkpoints:
    """The checkpoints of one training.

    `local` is where Trainer writes: `folder` itself in a local store, else a copy of it.
    """

    store: Store
    folder: str
    local: Path

    def publish(self, step: int) -> None:
        """Make the checkpoint that every process has finished writing the one to resume from."""
        name = f"checkpoint-{step}"
        files = [path for path in sorted((self.local / name).rglob("*")) if path.is_file()]
        sizes = {str(path.relative_to(self.local / name)): path.stat().st_size for path in files}
        if not self.store.is_local:
            for file in sizes:
                with self.store.writing(f"{self.folder}/{name}/{file}") as partial:
                    shutil.copyfile(self.local / name / file, partial)
        self.store.write_json(f"{self.folder}/{name}/{_MARKER}", sizes, durable=True)
        for other in _steps(self.store, self.folder):
            if not (self.local / f"checkpoint-{other}").exists():  # Trainer rotated it out
                self.store.remove_folder(f"{self.folder}/checkpoint-{other}")

    def restore(self) -> Path | None:
        """Return the latest whole checkpoint as a local folder.

        Later, half-written ones are deleted.
        """
        for step in sorted(_steps(self.store, self.folder), reverse=True):
            name = f"checkpoint-{step}"
            folder = f"{self.folder}/{name}"
            listed = self.store.recall(f"{folder}/{_MARKER}", dict[str, int])
            if not listed or not listed.items() <= self.store.sizes(folder).items():
                self.store.remove_folder(folder)
                continue
            if not self.store.is_local:
                for file in listed:
                    self.store.download(f"{folder}/{file}", self.local / name / file)
            return self.local / name
        return None


class ModelOrigin(manifests.Record):
    """What decided a model. `parent`, `tokenizer`, `donor` and `data` are folders of the store."""

    hub: str | None = None
    revision: str | None = None
    parent: str | None = None
    tokenizer: str | None = None
    donor: str | None = None
    data: str | None = None


class ModelReport(manifests.Record):
    """What is known of a model, with whatever loading, remapping or training reported."""

    loss: list[tuple[int, float | None]] | None = None  # by step; JSON has no NaN
    validation_loss: list[tuple[int, float | None]] | None = None


@dataclass(kw_only=True)
class ModelManifest(manifests.Manifest):
    KIND = "models"
    IS_PRODUCT = True

    settings: ModelOrigin = field(default_factory=ModelOrigin)
    details: ModelReport = field(default_factory=ModelReport)

    def lineage(self) -> list[str]:
        origin = self.settings
        return [f for f in (origin.parent, origin.tokenizer, origin.donor, origin.data) if f]


class Blocks(Protocol):
    """What training needs of the data set that `open_dataset` returns."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Block: ...
    def set_epoch(self, epoch: int, /) -> None: ...


@dataclass(frozen=True)
class TrainingData:
    """A packing. Each process opens it anew, so `open_split` must be picklable."""

    open_split: Callable[[str], Blocks]
    validation_splits: Sequence[str]
    seq_len: int
    needs_isolation: bool  # whole documents share blocks
    max_id: int  # that its sources and its markers have
    may_cut_otherwise: bool = False  # than the model's own tokenizer


@dataclass(frozen=True)
class ModelFiles:
    path: str  # what `from_pretrained` takes
    commit: str | None
    identity: dict[str, Any]  # fit to be stored and fingerprinted: it names no local folder


def identify_model(
    path: str, revision: str, recipe_folder: Path, memory: Store | None
) -> ModelFiles:
    """Identify a model's files.

    `memory` remembers hashes, so that unchanged weights are not read again.
    """
    location = locate(path, recipe_folder)
    if "://" in location or Path(location).is_file():
        raise RecipeError(
            "A model's `path` is a Hub id or a local folder, and not a URL or a single file. "
            "Give the folder that holds its `config.json`."
        )
    if not Path(location).is_dir():
        commit = resolve_revision(path, revision)
        return ModelFiles(path, commit, {"hub": path, "revision": commit})
    files = [file for file in sorted(Path(location).iterdir()) if file.suffix in _READ]
    sizes = {str(file): file.stat().st_size for file in files if file.is_file()}
    pieces = [(file, Piece(Path(file).name, 0, size, "", "files")) for file, size in sizes.items()]
    hashed = identified(pieces, sizes, memory, digest("model", location), InlinePool())
    return ModelFiles(location, None, {"files": {piece.path: piece.identity for piece in hashed}})


def adopt_model(
    store: Store, manifest: ModelManifest, origin: ModelFiles, say: Say
) -> ModelManifest:
    """Fill and commit `manifest` with the model at a local path, or a Hub id at a commit."""
    with workspace(store) as work:
        task = partial(_call, "pretrained:adopt", origin.path, origin.commit, work / "output")
        return _publish(store, manifest, work, run_in_child(task, "Loading a model", say), [])


def create_model(store: Store, manifest: ModelManifest, settings: Model, say: Say) -> ModelManifest:
    """Fill and commit `manifest` with a model of random weights."""
    with workspace(store) as work:
        tokenizer = fetch(store, str(manifest.settings.tokenizer), work) / PRETRAINED
        task = partial(_call, "untrained:create", settings.config, tokenizer, settings.seed)
        details = run_in_child(partial(task, work / "output"), "Making a model", say)
        return _publish(store, manifest, work, details, [])


def remap_model(
    store: Store, manifest: ModelManifest, settings: Remap, say: Say, stops: StopTokens
) -> ModelManifest:
    """Fill and commit `manifest`, from the objects that its settings name."""
    with workspace(store) as work:
        donor = fetch(store, manifest.settings.donor, work) if manifest.settings.donor else None
        sources = _parent_and_tokenizer(store, manifest, work)
        task = partial(_call, "remap:remap", *sources, donor, settings, work / "output")
        return _publish(
            store, manifest, work, run_in_child(task, "Remapping a model", say), stops()
        )


def train_model(
    store: Store,
    manifest: ModelManifest,
    settings: Train,
    say: Say,
    stops: StopTokens,
    data: TrainingData,
    damaged: Collection[str],
) -> ModelManifest:
    """Train a model, starting from the last checkpoint of an earlier attempt."""
    folder = folder_of(manifest.fingerprint)
    with sole_use(store, folder), workspace(store) as work:
        built = ModelManifest.find(store, manifest.folder)  # by a build that this one waited for
        if built is None or any(name in damaged for name in built.made_files()):
            local = Path(store.location(folder)) if store.is_local else work / folder
            checkpoints = Checkpoints(store, folder, local)
            if resume := checkpoints.restore():
                say(f"resuming from {resume.name}")
            task = partial(_call, "train:train", *_parent_and_tokenizer(store, manifest, work))
            task = partial(task, data, settings, checkpoints, resume, work / "output")
            details = run_in_child(task, f"Training on {settings.data}", say, settings.processes)
            built = _publish(store, manifest, work, details, stops())
        store.remove_folder(folder)
    return built


def _parent_and_tokenizer(store: Store, manifest: ModelManifest, work: Path) -> tuple[Path, Path]:
    parent = fetch(store, str(manifest.settings.parent), work)
    return parent, fetch(store, str(manifest.settings.tokenizer), work) / PRETRAINED


def _publish(
    store: Store, manifest: ModelManifest, work: Path, details: Details, stops: list[str]
) -> ModelManifest:
    add_stops(work / "output", ids_in(store, manifest.settings.tokenizer, stops))
    manifest.warnings += details.pop("warnings")
    manifest.details = ModelReport.model_validate_json(orjson.dumps(details))
    manifest.versions = manifests.versions_of("torch", "transformers")
    deposit(store, work / "output", manifest)
    return manifest.commit(store)


def _call(function: str, *arguments: Any) -> Details:
    """Call a function in the child. Only there is its module, and so torch, imported."""
    return dict(resolve_name(f"tokassets.models.{function}")(*arguments))


class ModelStage(ChildStage[ModelManifest]):
    prefix = noun = "model"
    group = "models"
    section = "models"
    is_costly = True
    manifest_type = ModelManifest
    settings: Model

    @cached_property
    def _from(self) -> dict[str, AnyStage]:
        """The model's inputs, by their parts in it, which are also their names in its manifest."""
        model, remap, train = self.settings, self.settings.remap, self.settings.train
        parts: dict[str, AnyStage] = {}
        if model.config:
            tokenizers = self.project.entries(TokenizerStage)
            if model.tokenizer is None and len(tokenizers) != 1:
                raise SettingError("declare one tokenizer, or choose one with `tokenizer:`")
            chosen = model.tokenizer or next(iter(tokenizers))
            parts["tokenizer"] = self.named(TokenizerStage, chosen, "tokenizer")
        if model.parent:
            parts["parent"] = self.named(ModelStage, model.parent, "from")
        if remap:
            if remap.donor:
                parts["donor"] = self.named(ModelStage, remap.donor, "remap", "donor")
            parts["tokenizer"] = self.named(TokenizerStage, remap.tokenizer, "remap")
        if train:
            parts["data"] = self.named(PackingStage, train.data, "train", "data")
        return parts

    @cached_property
    def inputs(self) -> list[AnyStage]:
        return list(dict.fromkeys(stage.asset for stage in self._from.values()))

    def identity(self) -> dict[str, Any]:
        return self.settings.identity(by_alias=True)

    def resolve(self, context: Context) -> Draft[ModelManifest]:
        model, store, say = self.settings, self.store, context.say
        decides = model.identity("path", "revision", "parent", "remap", "train")
        decides |= {part: context.manifest(stage).folder for part, stage in self._from.items()}
        stops = partial(self._stop_tokens, context)
        if model.config:
            draft = self._draft(decides)
            return draft, partial(create_model, store, draft, model, say)
        if model.remap:
            remap_settings = model.remap.identity("tokenizer", "donor")
            draft = self._draft({"donor": None, "remap": remap_settings} | decides)
            return draft, partial(remap_model, store, draft, model.remap, say, stops)
        if model.train:
            packing = self.named(PackingStage, model.train.data)
            packed = context.manifest(packing)
            data = TrainingData(
                open_split=partial(Dataset, packed.address(store)),
                validation_splits=validation_splits(packed.split_sizes()),
                seq_len=packed.settings.seq_len,
                needs_isolation=packing.method == "whole" and packed.settings.max_documents != 1,
                max_id=packing.max_id(context),
                may_cut_otherwise="other_tokenizer" in model.accept,
            )
            decides["tokenizer"] = context.manifest(packing.tokenizer).folder
            draft = self._draft(decides | {"train": model.train.identity("data")})
            return draft, partial(
                train_model, store, draft, model.train, say, stops, data, context.damaged
            )
        origin = identify_model(str(model.path), model.revision, self.project.folder, store)
        draft = self._draft(decides | origin.identity)
        return draft, partial(adopt_model, store, draft, origin, say)

    def describe(self) -> str:
        model = self.settings
        if model.config:
            return (
                f"Model of type {code(self.written['config']['model_type'])}, with random weights."
            )
        if model.remap:
            return (
                f"Model `{model.parent}` with embeddings for tokenizer `{model.remap.tokenizer}`."
            )
        if model.train:
            return f"Model `{model.parent}` trained on packing `{model.train.data}`."
        return f"Model {code(self.written['path'])}, pinned with its tokenizer."

    def _draft(self, decides: dict[str, Any]) -> ModelManifest:
        said = {"train": self.project.redact.deeply(decides["train"])} if "train" in decides else {}
        name = manifests.fingerprint("models", **decides)
        return ModelManifest(fingerprint=name, settings=ModelOrigin(**decides | said))

    def _stop_tokens(self, context: Context) -> list[str]:
        """Return the text of the tokens that this model, or an ancestor, was trained to end
        with.
        """
        models, model = self.project.entries(ModelStage), self.settings
        inherited = models[model.parent]._stop_tokens(context) if model.parent else []
        if model.train is None:
            return inherited
        mixture = self.named(PackingStage, model.train.data).mixture
        return stop_tokens(mixture.tokenizer.frozen(context), mixture.has_masks) + inherited

    def explain(self, resolved: Draft[ModelManifest], manifest: ModelManifest) -> list[str]:
        return (
            [f"the files or the revision of model {self.name} changed"]
            if self.settings.path
            else []
        )

    def unfinished(self, context: Context) -> str | None:
        if self.settings.train is None:
            return None
        steps = whole_steps(self.store, folder_of(self.resolve(context)[0].fingerprint))
        return f"trained to step {max(steps):,}" if steps else None

    def metadata(self, context: Context, manifest: ModelManifest) -> Metadata:
        report = manifest.details
        facts: Metadata = {"hub": manifest.settings.hub, "revision": manifest.settings.revision}
        facts |= report.model_extra or {}
        if report.loss is not None:
            curves = {"loss": report.loss, "validation_loss": report.validation_loss or []}
            extras = (report.model_extra or {}).items()  # each `validation_<bucket>_loss`
            curves |= {name: curve for name, curve in extras if name.startswith("validation_")}
            facts |= {name: curve[-1][1] for name, curve in curves.items() if curve}
            facts["loss_curve"] = Markdown(plotted(partial(_draw_losses, curves)))
            facts["losses"] = curves  # last, because it is long
        return facts


def _draw_losses(curves: dict[str, list[tuple[int, float | None]]], axes: Any) -> None:
    axes.set_title("Loss by step", loc="left")
    for name, curve in curves.items():
        if curve:
            axes.plot(*zip(*curve, strict=True), marker=".", label=name)
            axes.legend()
    axes.set(xlabel="step", ylabel="nats per token")

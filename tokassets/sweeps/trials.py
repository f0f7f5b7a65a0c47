"""The runs that a sweep trains itself. Each leaves an object with its losses, and no weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from tokassets.base.errors import TokassetsError
from tokassets.compute.pool import InlinePool
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.models.child import Say, advance, announce, gpu_count, run_in_child, work_alone
from tokassets.models.model import TrainingData, fetch, workspace
from tokassets.packings.manifest import PackingManifest
from tokassets.packings.planner import build_packing, packing_fingerprint
from tokassets.packings.settings import ResolvedPacking
from tokassets.reading.dataset import Dataset
from tokassets.store.files import Store
from tokassets.store.manifest import Manifest, fingerprint, versions_of
from tokassets.sweeps.settings import Proxies
from tokassets.tokenizers.frozen import PRETRAINED

LEAST_SEEDS_OF_FIRST = 3


@dataclass(frozen=True)
class TrialDetails:
    losses: dict[str, float | None] = field(default_factory=dict)  # by split; None if not finite
    steps: int = 0
    device: str = ""


@dataclass(kw_only=True)
class TrialManifest(Manifest):
    KIND = "trials"
    IS_PRODUCT = True

    details: TrialDetails = field(default_factory=TrialDetails)


@dataclass(frozen=True)
class ProxyRun:
    candidate: int
    seed: int
    mixture: str  # its folder
    fingerprint: str

    @property
    def folder(self) -> str:
        return f"{TrialManifest.KIND}/{self.fingerprint}"


@dataclass(frozen=True)
class Training:
    """What all the runs of a sweep share. `parent` and `tokenizer` are folders of the store."""

    store: Store
    sweep: str
    settings: Proxies
    parent: str
    is_untrained: bool  # so each seed has initial weights of its own
    tokenizer: str
    packing: ResolvedPacking
    data: TrainingData  # but for the split's opener
    tokens: int  # of a candidate, for the progress bar

    def trial(self, candidate: int, seed: int, mixture: str, data: str) -> ProxyRun:
        """Name a run by the candidate's `data`, so that a new index of the same data keeps it."""
        decides = {"parent": self.parent, "tokenizer": self.tokenizer, "args": self.settings.args}
        name = fingerprint("trial", data=data, seed=seed, packing=self.packing.plain(), **decides)
        return ProxyRun(candidate, seed, mixture, name)


def train_trials(training: Training, trials: Sequence[ProxyRun], say: Say) -> None:
    """Train and commit each. A child takes one after another, since torch is slow to load."""
    store, what = training.store, f"Training the runs of {training.sweep}"
    gpus = 0 if training.settings.args.get("use_cpu") else gpu_count(what)
    processes = min(len(trials), training.settings.processes or gpus or 1)
    with workspace(store) as work:
        parent, tokenizer = (fetch(store, f, work) for f in (training.parent, training.tokenizer))
        task = partial(_train_share, training, trials, parent, tokenizer / PRETRAINED, gpus)
        run_in_child(task, what, say, processes)


def _train_share(
    training: Training, trials: Sequence[ProxyRun], parent: Path, tokenizer: Path, gpus: int
) -> None:
    rank, processes = work_alone(gpus)
    from tokassets.models.proxy import validation_losses

    store, total = training.store, len(trials) * training.tokens
    advance(0, total, "tokens")
    for trial in trials[rank::processes]:
        if TrialManifest.find(store, trial.folder):  # another build has made it meanwhile
            continue
        name = f"{training.sweep}/{trial.candidate}" + (
            f", seed {trial.seed}" if trial.seed else ""
        )
        try:
            packed = _packed(training, trial)
            data = replace(training.data, open_split=partial(Dataset, packed.address(store)))
            figures = validation_losses(
                parent,
                tokenizer,
                data,
                training.settings.args,
                name,
                trial.seed,
                training.is_untrained,
            )
        except TokassetsError:
            raise
        except Exception as error:
            error.add_note(f"The run that failed is {name}.")
            raise
        details, versions = TrialDetails(*figures), versions_of("torch", "transformers")
        TrialManifest(fingerprint=trial.fingerprint, details=details, versions=versions).commit(
            store
        )
        advance(training.tokens, total, "tokens")
        losses = [loss for loss in details.losses.values() if loss is not None]
        is_sound = len(losses) == len(details.losses)
        announce(
            f"{name}: " + (f"mean loss {sum(losses) / len(losses):.3f}" if is_sound else "diverged")
        )


def _packed(training: Training, trial: ProxyRun) -> PackingManifest:
    """Return a candidate's blocks, in the order of the run's seed. `gc` clears them later."""
    store, mixture = training.store, MixtureManifest.load(training.store, trial.mixture)
    seed = training.packing.seed + trial.seed
    settings = ResolvedPacking(**training.packing.plain() | {"seed": seed})
    folder = f"{PackingManifest.KIND}/{packing_fingerprint(mixture, settings, None)}"
    if packed := PackingManifest.find(store, folder):
        return packed
    return build_packing(store, InlinePool(), mixture, settings).commit(store)

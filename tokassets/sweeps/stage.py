"""The asset `sweep/NAME`. Its partitions take the candidates in turn."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property, partial
from typing import Any

import numpy as np

from tokassets.base.findings import Findings, Question
from tokassets.base.printable import some
from tokassets.base.settings import SettingError, locate
from tokassets.mixtures.stage import MixtureStage
from tokassets.mixtures.weighing import FoundWeights, WeighingStage
from tokassets.models.model import ModelStage, TrainingData
from tokassets.packings.settings import Packing
from tokassets.packings.stage import PackingStage
from tokassets.reading.dataset import Dataset, validation_splits
from tokassets.recipe.outcome import Made, StoredUnit
from tokassets.recipe.pages import Markdown, Metadata, Table, plotted
from tokassets.recipe.stage import AnyStage, Context
from tokassets.sources import storage
from tokassets.sources.lists import NamedFile
from tokassets.store.manifest import fingerprint
from tokassets.store.refs import Ref
from tokassets.sweeps import pages
from tokassets.sweeps.candidates import (
    SWEEP_PREFIX,
    CandidatesManifest,
    CandidatesStage,
    run_names,
)
from tokassets.sweeps.each import PackEach
from tokassets.sweeps.evidence import LEAST_RUNS, weigh
from tokassets.sweeps.manifest import SweepDetails, SweepManifest
from tokassets.sweeps.runs import Runs, SoundResults, runs_in_table, signs_of, sound_results
from tokassets.sweeps.settings import Proxies, Sweep
from tokassets.sweeps.tables import KEYS, METRICS, RATIOS, WEIGHTS, RunTable, csv_bytes
from tokassets.sweeps.trials import (
    LEAST_SEEDS_OF_FIRST,
    ProxyRun,
    Training,
    TrialManifest,
    train_trials,
)


@dataclass(frozen=True)
class _Sweeping:
    planned: CandidatesManifest
    training: Training | None
    trials: list[ProxyRun]
    file: NamedFile | None
    runs: Runs | None  # of that file


class SweepStage(WeighingStage[SweepManifest, _Sweeping]):
    prefix = SWEEP_PREFIX
    group = "sweeps"
    has_report = True
    section = "sweeps"
    manifest_type = SweepManifest
    rows_are = "candidates"
    has_ledger = False
    is_costly = True
    settings: Sweep

    @property
    def is_on_request(self) -> bool:  # type: ignore[override]
        return self.settings.train is not None

    @cached_property
    def candidates(self) -> CandidatesStage:
        return self.project.entries(CandidatesStage)[self.name]

    @cached_property
    def _parent(self) -> ModelStage | None:
        train = self.settings.train
        return self.named(ModelStage, train.parent, "train", "from") if train else None

    @cached_property
    def inputs(self) -> list[AnyStage]:
        return [self.candidates, *filter(None, [self._parent])]

    def validate(self) -> None:
        super().validate()
        self.candidates.validate_entry()
        settings, mixture = self.settings, self.candidates.mixture
        kinds: list[type[AnyStage]] = [MixtureStage, PackingStage, PackEach]
        if any(self.name in self.project.entries(kind) for kind in kinds):
            raise SettingError("a mixture or a packing has this name too; rename one")
        if settings.train and mixture.has_pairs:
            raise SettingError("pairs cannot be trained on here; give `metrics`", "train")
        if settings.train and not (splits := mixture.split_names[1:]):
            problem = f"{mixture.name!r} has no validation to measure"
            raise SettingError(f"{problem}; give it `holdout: {{each_bucket: 100k}}`", "train")
        if settings.train and (unknown := [n for n in settings.minimize or () if n not in splits]):
            raise SettingError(f"{unknown[0]!r} is none of {', '.join(splits)}", "minimize")

    def identity(self) -> dict[str, Any]:
        train = self.settings.train
        return self.settings.identity("train") | {"train": train and train.identity("processes")}

    def describe(self) -> str:
        settings = self.settings
        count = self.candidates.stated_count
        counted = f"{count:,} candidates" if count else "Candidates"
        judged = "for a trainer of your own"
        if settings.train:
            judged = f"each judged by training model `{settings.train.parent}`"
        return (
            f"Sweep of the weights of mixture `{settings.mixture}`.\n\n"
            f"{counted} of size {settings.size:,}, {judged}."
        )

    def _file(self) -> NamedFile | None:
        """Return the table of metrics. There is none until the first runs have ended."""
        if self.settings.metrics is None:
            return None
        path, folder = self.settings.metrics.file, self.project.folder
        with self.naming():
            return NamedFile.read(path, folder) if storage.exists(locate(path, folder)) else None

    def resolve(self, context: Context) -> _Sweeping:
        planned, file = context.manifest(self.candidates), self._file()
        candidates, training, trials, runs = planned.details.candidates, None, [], None
        if train := self.settings.train:
            training = self._training(context, train)
            for number, one in enumerate(candidates):
                seeds = range(train.seeds if number else max(train.seeds, LEAST_SEEDS_OF_FIRST))
                trials += [training.trial(number, seed, one.folder, one.data) for seed in seeds]
        if file:
            with self.naming():
                wanted = [*(self.settings.minimize or ()), *(self.settings.maximize or ())]
                if (table := RunTable.read(file, wanted)).lines:
                    changed = self._changed(planned)
                    runs = runs_in_table(table, self.name, self.settings, planned.details, changed)
        return _Sweeping(planned, training, trials, file, runs)

    def _changed(self, planned: CandidatesManifest) -> set[int]:
        """Return the candidates that this project has built with other data before."""
        now = [candidate.digest for candidate in planned.details.candidates]
        builds = self.project.history.builds(self.candidates.key)
        earlier = (enumerate((build.data or "").split()[: len(now)]) for build in builds)
        return {number for digests in earlier for number, then in digests if then != now[number]}

    def _training(self, context: Context, train: Proxies) -> Training:
        assert self._parent is not None
        first = Packing.model_validate({"from": f"{self.name}/0", "seq_len": train.seq_len})
        packing = PackingStage(self.project, self.name, first)
        mixture, settings = packing.resolve(context)
        data = TrainingData(
            open_split=partial(Dataset, mixture.address(self.store)),
            validation_splits=validation_splits(mixture.split_sizes()),
            seq_len=train.seq_len,
            needs_isolation=settings.method == "whole",
            max_id=packing.mixture.max_id(context),
            may_cut_otherwise="other_tokenizer" in self.settings.accept,
        )
        parent = context.manifest(self._parent).folder
        tokenizer = context.manifest(packing.tokenizer).folder
        tokens = mixture.details.splits["train"].tokens
        is_untrained = self._parent.settings.config is not None
        return Training(
            self.store, self.name, train, parent, is_untrained, tokenizer, settings, data, tokens
        )

    def foreseen_questions(self, context: Context) -> list[Question]:
        """Ask before any training if blocks would leave out chats, and so change the shares."""
        train, mixture = self.settings.train, self.candidates.mixture
        if not (train and mixture.has_masks):
            return []
        if (longest := context.manifest(mixture).details.longest) <= train.seq_len:
            return []
        problem = f"Documents have up to {longest:,} tokens, and a longer chat than a block is lost"
        remedy = f"Raise `seq_len`, or give the mixture `max_tokens: {train.seq_len}`."
        return [Question("overlong", problem, remedy)]

    def fingerprint(self, resolved: _Sweeping) -> str:
        return fingerprint(
            "sweep",
            name=self.name,
            candidates=resolved.planned.fingerprint,
            trials=[trial.fingerprint for trial in resolved.trials],
            file=resolved.file and resolved.file.digest,
            goal=[self.settings.minimize, self.settings.maximize, self.settings.kl],
        )

    def explain(self, resolved: _Sweeping, manifest: SweepManifest) -> list[str]:
        is_edited = (resolved.file and resolved.file.digest) != manifest.details.file
        return [f"the metrics of sweep {self.name} changed"] if is_edited else []

    def edited_files(self, ref: Ref) -> list[str]:
        built = SweepManifest.read(self.store, ref.folder) if self.settings.metrics else None
        if built is None or built.details.file == (file.digest if (file := self._file()) else None):
            return []
        return [f"the metrics of sweep {self.name} changed"]

    def _lacking(self, trials: list[ProxyRun]) -> list[ProxyRun]:
        distinct = {trial.fingerprint: trial for trial in reversed(trials)}.values()
        return [t for t in reversed(distinct) if not TrialManifest.find(self.store, t.folder)]

    def unfinished(self, context: Context) -> str | None:
        trials = self.resolve(context).trials
        done = len({trial.fingerprint for trial in trials}) - len(self._lacking(trials))
        return f"{done:,} of its {len(trials):,} runs were trained" if done else None

    def make(
        self, context: Context, resolved: _Sweeping, partitions: Sequence[int]
    ) -> Made[SweepManifest]:
        planned, count = resolved.planned.details, self.project.partitions
        keys = [run_names(self.name, *item) for item in enumerate(planned.candidates)]
        details = SweepDetails(
            resolved.planned.folder,
            planned.buckets,
            planned.caps,
            [run for run, _, _ in keys],
            [trial.folder for trial in resolved.trials],
            resolved.file.digest if resolved.file else None,
        )
        manifest = SweepManifest(fingerprint=self.fingerprint(resolved), details=details)
        runs, new_units = resolved.runs, None
        if resolved.training:
            asked = [trial for trial in resolved.trials if trial.candidate % count in partitions]
            if waiting := self._lacking(asked):
                with self.naming():
                    train_trials(resolved.training, waiting, context.say)
            new_units = {details.runs[trial.candidate] for trial in waiting}
            if self._lacking(resolved.trials):
                return Made(manifest, new_units, is_complete=False)
            runs = self._runs_of(resolved.trials)

        ratios = [[*key, *one.shares] for key, one in zip(keys, planned.candidates, strict=True)]
        if runs:
            results = sound_results(self.name, self.settings, planned, runs)
            manifest.findings = Findings([*runs.notes], results.questions)
            with self.naming():
                self._add_fit(manifest, resolved.planned, results)
            # olmix pairs the rows of the two tables by their places, so each has every candidate.
            means = dict(zip(results.candidates, results.means.tolist(), strict=True))
            rows = [[*key, *means.get(key[2], [""] * len(runs.metrics))] for key in keys]
            manifest.put(self.store, METRICS, csv_bytes([*KEYS, *runs.metrics], rows))
        manifest.put(self.store, RATIOS, csv_bytes([*KEYS, *planned.buckets], ratios))
        return Made(manifest, new_units)

    def _runs_of(self, trials: list[ProxyRun]) -> Runs:
        losses = [TrialManifest.load(self.store, trial.folder).details.losses for trial in trials]
        metrics = self.settings.minimize or [*losses[0]]
        values = np.array([[row.get(name) for name in metrics] for row in losses], np.float64)
        return Runs(metrics, [trial.candidate for trial in trials], values)

    def _add_fit(
        self, manifest: SweepManifest, planned: CandidatesManifest, results: SoundResults
    ) -> None:
        left_out, evidence = [f"{question.problem}." for question in results.questions], None
        if len(results.candidates) >= LEAST_RUNS:
            signs = signs_of(results.metrics, self.settings)
            evidence = weigh(planned.details, results, signs, self.settings.kl)
            rows = zip(planned.details.buckets, evidence.weights, strict=True)
            manifest.put(self.store, WEIGHTS, csv_bytes(["bucket", "weight"], rows))
        manifest.details = replace(manifest.details, left_out=left_out, evidence=evidence)

    def _awaited(self) -> str:
        if metrics := self.settings.metrics:
            return f"Train on its candidates, and write their results to {metrics.file}."
        return "Raise its `candidates`." if self.settings.train else "Give it `train` or `metrics`."

    def found_weights(self, context: Context) -> FoundWeights:
        details = context.manifest(self).details
        if (evidence := details.evidence) is None:
            problem = f"Sweep {self.name!r} has too few results to give weights"
            return FoundWeights(None, [Question("no_weights", problem, self._awaited())])
        weights = dict.fromkeys(
            context.manifest(self.candidates.mixture).details.supply, Decimal(0)
        )
        pairs = zip(details.buckets, evidence.weights, strict=True)
        weights |= {bucket: Decimal(f"{weight:.20f}") for bucket, weight in pairs}
        if not evidence.weakness or "weak_evidence" in self.settings.accept:
            return FoundWeights(weights, [])
        problem = f"The weights of sweep {self.name!r} may be noise: {evidence.weakness}"
        remedy = (
            f"`tokassets report {self.key}` shows the fit. Raise its `candidates` or its `size`."
        )
        return FoundWeights(weights, [Question("weak_evidence", problem, remedy)])

    def findings(self, context: Context, resolved: _Sweeping, manifest: SweepManifest) -> Findings:
        notes = [f"It has no weights yet. {self._awaited()}"]
        if evidence := manifest.details.evidence:
            notes = [*manifest.details.left_out, pages.verdict(self.name, evidence)]
        return Findings(notes) + manifest.findings

    def usage(self, manifest: SweepManifest) -> list[str]:
        if (evidence := manifest.details.evidence) is None:
            return [f"# The candidates are in {self.location(manifest.folder)}/{RATIOS}"]
        rows = pages.weight_rows(manifest.details, evidence)
        return [
            f"# Found: {some([row['bucket'] + ' ' + row['found'] for row in rows])}",
            f"tokassets report {self.key}",
        ]

    def units(self, manifest: SweepManifest) -> Iterator[StoredUnit]:
        for number, run in enumerate(manifest.details.runs):
            size = 0 if number else manifest.size
            yield StoredUnit(run, number % self.project.partitions, 1, 0, size)

    def metadata(self, context: Context, manifest: SweepManifest) -> Metadata:
        details = manifest.details
        if (evidence := details.evidence) is None:
            return {}
        return {
            "weights": Table(pages.weight_rows(details, evidence)),
            "fit": Table(pages.metric_rows(evidence)),
            "rank_correlation": evidence.mean.rank_correlation,
            "predicted_gain": evidence.mean.gain,
            "seed_noise": evidence.mean.noise,
            "distance_to_nearest_run": evidence.distance,
            "predictions": Markdown(plotted(partial(pages.draw_predictions, evidence))),
            "effects": Markdown(plotted(partial(pages.draw_effects, details, evidence))),
        }

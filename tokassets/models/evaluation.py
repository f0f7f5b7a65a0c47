"""The asset `evaluation/NAME`: shards scored in a child, merged, and set side by side.

A model's scores are an object of their own, so a model added to a table is the only one scored.
"""

import io
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import orjson
from pydantic import Field, TypeAdapter

from tokassets.base.errors import DataError
from tokassets.base.markdown import as_markdown
from tokassets.base.settings import SettingError, as_list
from tokassets.compute.pool import InlinePool
from tokassets.mixtures.stage import MixtureStage
from tokassets.models import items as scoring
from tokassets.models.child import (
    ChildStage,
    Draft,
    Say,
    advance,
    announce,
    rank_and_count,
    run_in_child,
)
from tokassets.models.items import Figures, Items, Scores
from tokassets.models.model import ModelStage, fetch, folder_of, sole_use, workspace
from tokassets.models.questions import QuestionReader
from tokassets.models.settings import Evaluation
from tokassets.recipe.pages import Markdown, Metadata, markdown_image, shortened
from tokassets.recipe.stage import AnyStage, Context, SourceUse, View
from tokassets.shards.originals import listed_sources
from tokassets.sources.listing.inventory import take_inventory
from tokassets.sources.pieces import Origin, Piece
from tokassets.sources.reader import Corpus
from tokassets.sources.settings import Source
from tokassets.sources.stage import SourceStage
from tokassets.store import manifest as manifests
from tokassets.store.files import Store

# Each figure's heading and format.
_COLUMNS = {
    "accuracy": ("Accuracy", ".3f"),
    "accuracy_per_token": ("Accuracy, per token", ".3f"),
    "accuracy_per_character": ("Accuracy, per character", ".3f"),
    "bits_per_byte": ("Bits per byte", ".4f"),
    "nll_per_token": ("NLL per token", ".4f"),
    "perplexity": ("Perplexity", ",.2f"),
    "tokens": ("Tokens", ","),
}
_PLOTTED = ("accuracy", "accuracy_per_token", "accuracy_per_character", "bits_per_byte")
SCORES, MARKDOWN, JSON, PLOT = "scores.json", "results.md", "results.json", "results.png"
_MOST_PANELS = 12
_EACH_VALIDATION = re.compile(r"(\w+)(/validation_?\*)?")
_SCORING_RULES = 2  # raise it when the same model and items could get other scores


def _columns(figures: Figures) -> dict[str, tuple[str, str]]:
    """Return the heading and format of each figure, with those of single texts last."""
    of_texts = [name for name in figures if name.endswith(":bits_per_byte")]
    usual = {name: column for name, column in _COLUMNS.items() if name in figures}
    return usual | {name: (name.rpartition(":")[0], ".4f") for name in of_texts}


def markdown(table: dict[str, Figures]) -> str:
    first = next(iter(table.values()))
    columns = _columns(first)
    rows = [
        [
            "Model",
            *(
                as_markdown(heading) if ":" in name else heading
                for name, (heading, _) in columns.items()
            ),
        ],
        ["---", *("--:" for _ in columns)],
        *(
            [model, *(_cell(row, name, form) for name, (_, form) in columns.items())]
            for model, row in table.items()
        ),
    ]
    notes = ["± is one standard error."]
    if "questions" in first:
        notes.append(f"Questions: {first['questions']:,}.")
    if "documents" in first:
        notes.append(
            f"Documents: {first['documents']:,}, with {first['bytes']:,} bytes. Across tokenizers "
            "only bits per byte compares; NLL and perplexity do not."
        )
    if len(columns) > len(_COLUMNS.keys() & columns.keys()):
        notes.append("The column of each text has its bits per byte.")
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{' '.join(notes)}\n"


def _cell(figures: Figures, name: str, form: str) -> str:
    parts = (figures[name], figures.get(f"{name}_stderr"))
    return " ± ".join(format(part, form) for part in parts if part is not None)


def plot(table: dict[str, Figures]) -> bytes:
    """Return a PNG with a panel for each figure that compares across tokenizers."""
    from matplotlib.figure import Figure

    columns = _columns(next(iter(table.values())))
    names = [name for name in columns if name in _PLOTTED or ":" in name][:_MOST_PANELS]
    figure = Figure(figsize=(1.2 + 2.6 * len(names), 1.2 + 0.35 * len(table)), layout="constrained")
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    for panel, name in zip(panels, names, strict=True):
        values = [row[name] for row in table.values()]
        errors = [row[f"{name}_stderr"] or 0 for row in table.values()]
        panel.errorbar(values, list(table), xerr=errors, fmt="o", capsize=3)
        panel.set_title(shortened(columns[name][0], 30), fontsize=10)
        panel.set_xlabel(
            "lower is better" if name.endswith("bits_per_byte") else "higher is better"
        )
        panel.grid(axis="x", alpha=0.3)
    panels[0].set_ylim(len(table) - 0.5, -0.5)
    figure.savefig(image := io.BytesIO(), format="png", dpi=100, metadata={"Software": None})
    return image.getvalue()


class EvaluationOrigin(manifests.Record):
    """What decided a table. One model's scores have only `model`, its folder."""

    models: list[tuple[str, str]] = Field([])  # names and folders, in the order of the rows
    questions: str | None = None
    text: str | list[tuple[str, str]] | None = None  # of several, each one's name too
    rules: int = 1


class EvaluationReport(manifests.Record):
    models: dict[str, Figures] = Field({})


@dataclass(kw_only=True)
class EvaluationManifest(manifests.Manifest):
    KIND = "evaluations"
    IS_PRODUCT = True

    settings: EvaluationOrigin = field(default_factory=EvaluationOrigin)
    details: EvaluationReport = field(default_factory=EvaluationReport)

    def lineage(self) -> list[str]:
        return [*self.needs, *(folder for _, folder in self.settings.models)]


def evaluate(
    store: Store,
    manifest: EvaluationManifest,
    settings: Evaluation,
    say: Say,
    *,
    models: dict[str, str],
    items: Items,
    counts: Mapping[str, int],
    damaged: Collection[str] = (),
) -> EvaluationManifest:
    """Fill and commit `manifest` with the table of `models`, which are folders by name.

    `counts` has the documents of each text, if there are several.
    """
    content = manifests.record_of(orjson.dumps(items)).sha256
    table = {}
    for name, model in models.items():
        key = manifests.fingerprint(
            "scores",
            model=model,
            items=content,
            max_length=settings.max_length,
            rules=_SCORING_RULES,
        )
        scored = _stored_scores(store, key, damaged) or _score_model(
            store, key, name, model, items, settings, say, damaged
        )
        scores = _parse(manifests.read_listed(store, scored.folder, SCORES, scored.files[SCORES]))
        table[name] = scoring.summarize(scores) | scoring.figures_by_text(scores, counts)
        manifest.needs.append(scored.folder)
        if lossy := sum(not score.lossless for score in scores.texts):
            manifest.warnings.append(
                f"The tokenizer of {name!r} changes or drops part of {lossy:,} of the "
                f"{len(scores.texts):,} texts, which can flatter its bits per byte."
            )
    manifest.details = EvaluationReport(models=table)
    manifest.put(store, MARKDOWN, markdown(table).encode())
    manifest.put(store, JSON, orjson.dumps(table, option=orjson.OPT_INDENT_2))
    manifest.put(store, PLOT, plot(table))
    return manifest.commit(store)


def _stored_scores(store: Store, key: str, damaged: Collection[str]) -> EvaluationManifest | None:
    folder = f"{EvaluationManifest.KIND}/{key}"
    return None if f"{folder}/{SCORES}" in damaged else EvaluationManifest.find(store, folder)


def _score_model(
    store: Store,
    key: str,
    name: str,
    model: str,
    items: Items,
    settings: Evaluation,
    say: Say,
    damaged: Collection[str],
) -> EvaluationManifest:
    folder = folder_of(key)
    count = min(settings.shards, max(len(items.questions), len(items.texts)))
    files = [f"{folder}/shard-{place + 1}-of-{count}.json" for place in range(count)]
    with sole_use(store, folder), workspace(store) as work:
        # A build that this one waited for may have made it.
        scored = _stored_scores(store, key, damaged)
        if scored is None:
            shards = [(file, items.shard(place, count)) for place, file in enumerate(files)]
            if waiting := [shard for shard in shards if not _is_scored(store, *shard)]:
                local = fetch(store, model, work)
                task = partial(_score_shards, store, name, local, settings.max_length, waiting)
                run_in_child(task, f"Scoring {name}", say, min(settings.processes, len(waiting)))
            origin = EvaluationOrigin.model_validate({"model": model})
            scored = EvaluationManifest(fingerprint=key, settings=origin)
            scored.versions = manifests.versions_of("torch", "transformers")
            scores = scoring.merge([_parse(store.read(file)) for file in files])
            scored.put(store, SCORES, orjson.dumps(scores))
            scored.commit(store)
        store.remove_folder(folder)
    return scored


def _is_scored(store: Store, file: str, items: Items) -> bool:
    scores = store.recall(file, Scores) or Scores()
    return (len(scores.questions), len(scores.texts)) == (len(items.questions), len(items.texts))


def _parse(content: bytes) -> Scores:
    return TypeAdapter(Scores).validate_json(content)


def _score_shards(
    store: Store, name: str, model: Path, max_length: int, shards: list[tuple[str, Items]]
) -> None:
    """Score this child's share of the shards, and keep each as it is done."""
    from tokassets.models.scorer import Scorer, device_of

    rank, processes = rank_and_count()
    scorer = Scorer(model, max_length, device_of(rank))
    total = sum(items.bytes for _, items in shards)
    advance(0, total, "bytes")
    for file, items in shards[rank::processes]:
        scores = Scores([*map(scorer.question, items.questions)], [*map(scorer.text, items.texts)])
        nats = [sum(s.nats) for s in scores.questions] + [s.nats for s in scores.texts]
        if not all(map(math.isfinite, nats)):
            raise DataError(f"Model {name!r} gives likelihoods that are not finite. Check it.")
        store.write_json(file, asdict(scores), durable=True)
        advance(items.bytes, total, "bytes")
        announce(f"{name}: scored {Path(file).stem.replace('-', ' ')}")


class EvaluationStage(ChildStage[EvaluationManifest]):
    prefix = noun = "evaluation"
    group = "evaluations"
    section = "evaluations"
    is_costly = True
    manifest_type = EvaluationManifest
    settings: Evaluation

    @cached_property
    def _models(self) -> list[ModelStage]:
        return [self.named(ModelStage, name, "models") for name in self.settings.models]

    @cached_property
    def _texts(self) -> list[str]:
        """Each file, source or split of `text`."""
        texts = []
        for given in as_list(self.settings.text or []):
            named = _EACH_VALIDATION.fullmatch(given)
            mixture = self.project.entries(MixtureStage).get(named[1]) if named else None
            if mixture is None or given in self.project.entries(SourceStage):
                texts.append(given)
            elif splits := mixture.split_names[1:]:
                texts += [f"{mixture.name}/{split}" for split in splits]
            else:
                raise SettingError(
                    f"{mixture.name!r} has no validation; give it a `holdout`", "text"
                )
        return [*dict.fromkeys(texts)]

    @cached_property
    def _splits(self) -> dict[str, tuple[MixtureStage, str]]:
        """The mixture and the split of those of its data that are splits, by their names."""
        named = [("questions", self.settings.questions or ""), *(("text", t) for t in self._texts)]
        return {given: split for key, given in named if (split := self._split(key, given))}

    @cached_property
    def _sources(self) -> list[SourceStage]:
        sources, read = self.project.entries(SourceStage), [self.settings.questions, *self._texts]
        return [sources[name] for name in dict.fromkeys(read) if name and name in sources]

    @cached_property
    def inputs(self) -> list[AnyStage]:
        models = self._models
        mixtures = dict.fromkeys(mixture.asset for mixture, _ in self._splits.values())
        return [*models, *self._sources, *mixtures]

    @property
    def source_uses(self) -> list[SourceUse]:
        return [
            SourceUse(source.name, _view_of(source), is_tokenized=False) for source in self._sources
        ]

    @property
    def row_count(self) -> int:
        return len(self._models)

    def validate(self) -> None:
        super().validate()
        settings = self.settings
        asked = [settings.questions] if settings.questions else []
        if split := self._splits.get(settings.questions or ""):
            asked = [source.name for source in split[0].sources]
        if unknown := [name for name in settings.fields if name not in asked]:
            problem = f"`questions` reads {', '.join(asked) or 'nothing'}, and not {unknown[0]!r}"
            raise SettingError(f"{problem}; mend the name, or remove it", "fields", unknown[0])

    def _split(self, setting: str, given: str) -> tuple[MixtureStage, str] | None:
        """Return the mixture and the split that is given, if it is not a file or a source."""
        name, _, split = given.rpartition("/")
        mixture = self.project.entry(MixtureStage, name, setting)
        if mixture is None or not re.fullmatch(r"train|validation(_\w+)?", split):
            return None
        if split not in (known := mixture.split_names):
            remedy = f"it has {', '.join(known)}" if known[1:] else "give it a `holdout`"
            raise SettingError(f"{given!r} is empty: {name!r} has no such split; {remedy}", setting)
        return mixture, split

    def identity(self) -> dict[str, Any]:
        return self.settings.identity("shards", "processes")

    def resolve(self, context: Context) -> Draft[EvaluationManifest]:
        settings = self.settings
        models = {model.name: context.manifest(model).folder for model in self._models}
        # As pairs, since the order of the table's rows is part of it.
        decides = self.identity() | {"models": [*models.items()], "rules": _SCORING_RULES}
        asking = QuestionReader(settings.fields)
        read_questions: Callable[[], list[scoring.ChoiceQuestion]] = list
        if settings.questions:
            decides["questions"], read_questions = self._questions(
                context, settings.questions, asking
            )
        texts = {name: self._text(context, name) for name in self._texts}
        if texts:
            named = [(self.project.redact(name), content) for name, (content, _) in texts.items()]
            decides["text"] = named if len(named) > 1 else named[0][1]
        draft = EvaluationManifest(
            fingerprint=manifests.fingerprint("evaluations", **decides),
            settings=EvaluationOrigin(**decides),
        )

        def make() -> EvaluationManifest:
            documents = {self.project.redact(name): read() for name, (_, read) in texts.items()}
            items = Items(read_questions(), [*chain.from_iterable(documents.values())])
            counts = {name: len(of_text) for name, of_text in documents.items()}
            draft.warnings += asking.warnings
            return evaluate(
                self.store,
                draft,
                settings,
                context.say,
                models=models,
                items=items,
                counts=counts if len(counts) > 1 else {},
                damaged=context.damaged,
            )

        return draft, make

    def _questions(
        self, context: Context, name: str, asking: QuestionReader
    ) -> tuple[str, Callable[[], list[scoring.ChoiceQuestion]]]:
        """Return what decides the questions, and what reads them."""
        if name not in self._splits:
            corpus = self._corpus(context, name)
            return scoring.items_identity(*corpus), partial(asking.of_source, name, *corpus)
        stage, split = self._splits[name]
        mixture, sources = context.manifest(stage), listed_sources(context, stage)
        read = partial(asking.of_split, mixture.stream(self.store, split), sources)
        return f"{mixture.folder}/{split}", read

    def _text(self, context: Context, name: str) -> tuple[str, Callable[[], list[str]]]:
        """Return what decides one text, and what reads its documents."""
        if name not in self._splits:
            corpus = self._corpus(context, name)
            return scoring.items_identity(*corpus), partial(scoring.read_texts, *corpus)
        stage, split = self._splits[name]
        mixture = context.manifest(stage)
        read = partial(scoring.split_texts, mixture.stream(self.store, split))
        return f"{mixture.folder}/{split}", read

    def _corpus(self, context: Context, name: str) -> tuple[Corpus, list[Piece]]:
        """Return a source of the recipe as it was listed, or else a file as it is now."""
        if stage := self.project.entries(SourceStage).get(name):
            listed = context.manifest(stage).details
            return stage.corpus(listed.origin), listed.pieces_of(_view_of(stage))
        label, source = self.project.redact(name), Source(path=[name])
        corpus = Corpus(label, source, self.project.folder, Origin())
        inventory = take_inventory(
            corpus.name, corpus.source, corpus.folder, self.store, InlinePool(), view="whole"
        )
        return corpus, inventory.pieces

    def describe(self) -> str:
        data = [f"`{name}`" for name in (self.settings.questions, *self._texts) if name]
        return f"Evaluation of {', '.join(self.settings.models)} on {' and '.join(data)}."

    def explain(
        self, resolved: Draft[EvaluationManifest], manifest: EvaluationManifest
    ) -> list[str]:
        now = resolved[0].settings
        if now.rules != manifest.settings.rules:
            return ["tokassets has corrected how it scores models"]
        return [
            f"the {name} of evaluation {self.name} changed"
            for name in ("questions", "text")
            if getattr(now, name) != getattr(manifest.settings, name)
        ]

    def metadata(self, context: Context, manifest: EvaluationManifest) -> Metadata:
        plot = self.store.read(f"{manifest.folder}/{PLOT}")
        return {
            "table": Markdown(self.store.read(f"{manifest.folder}/{MARKDOWN}").decode()),
            "plot": Markdown(markdown_image("Results", plot)),
            "figures": manifest.details.models,
        }


def _view_of(source: SourceStage) -> View:
    """Return the files that are scored: all of a folder, and one split of a Hub data set."""
    return "training" if source.settings.hub else "whole"

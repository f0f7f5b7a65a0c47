"""The asset `FORMAT/NAME`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, wraps
from typing import Any

import numpy as np

import tokassets.exports.formats  # noqa: F401  (enters them in FORMATS)
from tokassets.base.errors import DataError, RecipeError
from tokassets.base.findings import Question
from tokassets.base.settings import SettingError, locate, no_such
from tokassets.exports.folder import ExportFolder, ExportInputs
from tokassets.exports.format import (
    FORMATS,
    Export,
    ExportManifest,
    FormatCheck,
    formats_that,
    receipts_of,
)
from tokassets.exports.inputs import InputList, SourceInputs
from tokassets.exports.raw_folder import RawFolder, column_types
from tokassets.exports.resolved import (
    EarlierStage,
    ResolvedExport,
    SourceCredit,
    TokenizerCredit,
    with_digests,
)
from tokassets.exports.usage import folded, usage_of
from tokassets.mixtures.manifest import MixtureManifest, ResolvedMixture
from tokassets.mixtures.stage import MixtureStage
from tokassets.mixtures.usage import UsageManifest
from tokassets.packings.settings import Packing
from tokassets.packings.stage import PackingStage
from tokassets.reading.spans import DOCUMENT
from tokassets.recipe.outcome import StoredUnit, Tasks
from tokassets.recipe.pages import Markdown, Metadata, Schema, code, fenced
from tokassets.recipe.stage import (
    AnyStage,
    Check,
    Context,
    MixtureUse,
    ParallelStage,
    Project,
    of_kind,
)
from tokassets.shards.originals import listed_sources
from tokassets.sources.pieces import Origin
from tokassets.sources.stage import sources_among
from tokassets.store.files import Store
from tokassets.store.manifest import fingerprint, read_listed
from tokassets.store.refs import Ref
from tokassets.tokenizers.frozen import Frozen
from tokassets.tokenizers.stage import TokenizerStage, TokenizerUser

_NO_OPTIONS = ("origin", "format", "dtype", "drop_mask", "to", "push_to", "private")
_COLUMN_TYPES = {f"{side}attention_mask": "list<int8>" for side in ("", "chosen_", "rejected_")}
_COLUMN_TYPES |= {"loss_mask": "list<int8>", "turns": "json"}


class ExportStage(
    TokenizerUser[ExportManifest, ExportFolder], ParallelStage[ExportManifest, ExportFolder]
):
    noun = "export"
    section = group = "exports"
    has_report = True
    manifest_type = ExportManifest
    rows_are = "rows"
    is_costly = True
    settings: Export

    def __init__(self, project: Project, name: str, settings: Export, written: Any = None) -> None:
        self.prefix = settings.format
        super().__init__(project, name, settings, written)
        self.format = FORMATS[settings.format]
        self.is_on_request = settings.push_to is not None

    @cached_property
    def packing(self) -> PackingStage | None:
        return self.project.entry(PackingStage, self.settings.origin, "from")

    @cached_property
    def mixture(self) -> MixtureStage:
        origin, project = self.settings.origin, self.project
        if self.packing:
            return self.packing.mixture
        if (mixture := project.entry(MixtureStage, origin, "from")) is None:
            known = [*project.entries(MixtureStage), *project.entries(PackingStage)]
            raise SettingError(no_such("mixture or packing", origin, known), "from")
        return mixture

    @cached_property
    def tokenizer(self) -> TokenizerStage:
        return self.mixture.tokenizer

    @cached_property
    def inputs(self) -> list[AnyStage]:
        return [(self.packing or self.mixture).asset]

    @property
    def epochs(self) -> int:
        return self.packing.settings.epochs if self.packing else 1

    @property
    def kinds_are_stated(self) -> bool:
        return self.mixture.kinds_are_stated

    @property
    def mixture_use(self) -> MixtureUse:
        return MixtureUse(self.settings.origin, self.format.holds_tokens)

    @property
    def _packed_as(self) -> Packing | None:
        return self.packing.with_method if self.packing else None

    def validate(self) -> None:
        super().validate()
        if self.format.holds_tokens:
            self._check_layout()
        elif self.packing:
            raise SettingError(f"a block has no raw row; write `from: {self.mixture.name}`", "from")

    def validate_documents(self) -> None:
        if not self.format.holds_tokens:
            return
        needs_mask = any(source.kind.needs_mask for source in self.mixture.sources)
        if needs_mask and not (self.format.keeps_mask or self.settings.drop_mask):
            raise SettingError(
                f"{self.format.name} files have no loss mask, so the prompts would be trained too; "
                f"use {formats_that(lambda format: format.keeps_mask)}, or accept that with "
                "`drop_mask: true` here or `train_on: all` in the sources"
            )
        if refusal := self.format.refusal(self._packed_as, needs_mask):
            raise SettingError(refusal, "from")

    def _check_layout(self) -> None:
        if self.settings.layout and not self.mixture.has_pairs:
            problem = f"is for preference pairs, and {self.settings.origin!r} has none; remove it"
            raise SettingError(problem, "layout")
        if self.mixture.has_pairs and not self.format.takes_layout:
            usable = formats_that(lambda format: format.takes_layout)
            raise SettingError(
                f"{self.format.name} files cannot hold pairs; use {usable}", "format"
            )
        if self.mixture.has_pairs and not self.settings.layout:
            raise SettingError(
                "pairs need a `layout`, since trainers give the same columns other meanings: `dpo` "
                "for TRL's DPOTrainer, `reward` for its RewardTrainer, or `labels` for "
                "LLaMA-Factory and open-instruct"
            )

    def identity(self) -> dict[str, Any]:
        return self.settings.identity("push_to", "private") | {
            "partitions": self.project.partitions,
            "epochs": self.epochs,
            "source descriptions": [source.credit(Origin()) for source in self.mixture.sources],
        }

    def root_and_folder(self, folder: str) -> tuple[Store, str]:
        if self.settings.to is None:
            return self.store, folder
        return Store(locate(self.settings.to, self.project.folder)), folder.rpartition("/")[2]

    def dtype(self, frozen: Frozen) -> str:
        wanted = self.settings.dtype
        choices = (self.format.dtypes or ["int32"]) if wanted == "auto" else [wanted]
        for dtype in choices:
            if frozen.max_id <= np.iinfo(dtype).max:
                return dtype
        raise RecipeError(
            f"exports.{self.name}.dtype: {choices[-1]} cannot hold the tokenizer's largest id, "
            f"{frozen.max_id:,}. Use int32 or auto."
        )

    def check_tokenizer(self, frozen: Frozen) -> None:
        self.dtype(frozen)

    def describe(self) -> str:
        places = {"to": "Written to", "push_to": "Pushed to"}
        lines = [
            f"{said} {code(self.written[key])}."
            for key, said in places.items()
            if self.written.get(key)
        ]
        return "\n\n".join([f"Export of `{self.settings.origin}` as {self.prefix} files.", *lines])

    def foreseen_questions(self, context: Context) -> list[Question]:
        multiple = self.packing.settings.pad_multiple if self.packing else 1
        if multiple == 1 or self.format.keeps_mask:
            return []
        problem = (
            f"The packing pads each document to a multiple of {multiple:,} tokens, and "
            f"{self.format.name} files have no mask, so the padding would be trained"
        )
        usable = formats_that(lambda format: format.keeps_mask)
        return [Question("trained_padding", problem, f"Remove `pad_multiple`, or use {usable}.")]

    def warnings(self, resolved: ExportFolder, manifest: ExportManifest) -> list[str]:
        """Name the sources that are published with no licence."""
        sources = manifest.settings.sources if self.settings.push_to else {}
        if unlicensed := [name for name in sources if not sources[name].license]:
            return [f"No licence is stated for {', '.join(unlicensed)}; add `license:`."]
        return []

    def usage(self, manifest: ExportManifest) -> list[str]:
        lines = usage_of(manifest, self.location(manifest.folder), self._packed_as)
        return [*map(self.project.redact, lines)]

    def _inputs(self, context: Context) -> ExportInputs:
        mixture = context.manifest(self.mixture)
        packing = context.manifest(self.packing) if self.packing else None
        train = mixture.details.splits["train"]
        sources, croissants, trained = {}, {}, _trained_shares(self.store, mixture)
        for source in self.mixture.sources:
            origin = context.manifest(source).details.origin
            shards = context.manifest(self.mixture.shards_of(source))
            tokens = train.source_tokens.get(source.name, 0)
            pieces = [
                piece
                for shard in shards.details.shards_of("training")
                for piece in shard.pieces.items()
            ]
            sources[source.name] = SourceCredit(
                **source.credit(origin),
                content=fingerprint("content", pieces=pieces),
                reading=with_digests(shards.settings),
                tokens=tokens,
                share=round(tokens / train.tokens, 6),
                **({"trained_share": trained.get(source.name, 0)} if trained else {}),
                has_croissant=bool(origin.croissant),
            )
            if origin.croissant:
                croissants[source.name] = origin.croissant
        frozen = self.tokenizer.frozen(context)
        hub, revision = self.tokenizer.hub_revision(context)
        options = self.settings.identity(*_NO_OPTIONS)
        settings = ResolvedExport(
            name=self.name,
            format=self.format.name,
            dtype=self.dtype(frozen),
            partitions=self.project.partitions,
            epochs=self.epochs,
            tokenizer=TokenizerCredit(
                name=hub or self.tokenizer.name,  # a local folder's name decides nothing
                hub=hub,
                revision=revision,
                content=frozen.text_key,
                max_id=frozen.max_id,
            ),
            mixture=ResolvedMixture(**with_digests(mixture.settings.plain())),
            packing=packing.settings if packing else None,
            sources=sources,
            **(
                {"earlier_stages": _earlier_stages(self.store, mixture)}
                if mixture.details.after
                else {}
            ),
            **({"options": options} if options else {}),
            **({"eos": frozen.specials.get("eos")} if self.format.reads_eos else {}),
        )
        index, tokenizer = packing or mixture, context.manifest(self.tokenizer)
        return ExportInputs(
            self.store, index, tokenizer, settings, croissants, self._listed(context, mixture)
        )

    def _listed(self, context: Context, mixture: MixtureManifest) -> InputList:
        sources = sources_among(self.upstream.values())
        mixtures = of_kind(MixtureStage, self.upstream.values())
        views = defaultdict(set)
        for use in (use for stage in mixtures for use in stage.source_uses):
            views[use.source].add(use.view)
        files = {stage.name: context.manifest(stage).details.files for stage in mixtures}
        used = mixture.table(self.store).used.values()
        named = {(shard.source, shard.path) for shard in used if not shard.files}
        private = self.project.redact.variables.values()
        named = {(source, path) for source, path in named if not any(v in path for v in private)}
        listed = InputList(
            {s.name: SourceInputs.of(context.manifest(s).details, views[s.name]) for s in sources},
            {
                f"{name}.{rule}": digest
                for name, of_source in files.items()
                for rule, digest in of_source.items()
            },
        )
        return listed.naming_only(named)

    def _choose_folder(self, inputs: ExportInputs) -> tuple[str, ExportManifest | None]:
        """Return the folder to use, and its manifest if it has this very data already.

        That is the one named by the data, unless its provenance is another project's.
        """
        refs, kind = self.project.refs, f"{ExportManifest.KIND}/{self.format.name}"
        usual = f"{kind}/{inputs.data_fingerprint}"
        private = f"{kind}/{fingerprint('export', data=usual, owner=refs.folder)}"
        history = [ref.folder for ref in refs.history(self.key)]
        manifests = {}
        for folder in dict.fromkeys([*history, private]):
            with suppress(DataError):  # an old export that is damaged is not in the way
                manifests[folder] = ExportManifest.read(*self.root_and_folder(folder))
        manifests[usual] = manifests.get(usual) or ExportManifest.read(*self.root_and_folder(usual))
        same_data = [other for other in manifests.values() if other and inputs.has_data(other)]
        for other in sorted(same_data, key=lambda other: not inputs.has_provenance(other)):
            # What is at a `to` may be another store's, whose references are not known here.
            is_ours = other.folder in history or self.settings.to is None
            if inputs.has_provenance(other) or (
                is_ours and not refs.is_used_by_others(self.key, other.folder)
            ):
                return other.folder, other
        return private if manifests[usual] else usual, None

    def folder_of(self, fingerprint: str) -> str:
        return f"{ExportManifest.KIND}/{self.format.name}/{fingerprint}"

    def resolve(self, context: Context) -> ExportFolder:
        inputs = self._inputs(context)
        folder, earlier = self._choose_folder(inputs)
        if self.format.holds_tokens:
            return ExportFolder(inputs, *self.root_and_folder(folder), earlier)
        return RawFolder(
            listed_sources(context, self.mixture), inputs, *self.root_and_folder(folder), earlier
        )

    def fingerprint(self, resolved: ExportFolder) -> str:
        return resolved.fingerprint

    def differences(self, resolved: ExportFolder, manifest: ExportManifest) -> list[str]:
        """Add the provenance, which is not in the fingerprint, and is written again by itself."""
        if not resolved.inputs.has_provenance(manifest):
            return ["the provenance of its sources or tokenizer changed"]
        return super().differences(resolved, manifest)

    def tasks(
        self, context: Context, resolved: ExportFolder, partitions: Sequence[int]
    ) -> Tasks[ExportManifest]:
        if self.settings.to:
            root, _ = self.root_and_folder(self.folder_of(resolved.fingerprint))
            context.pool.require_shared(f"`to` of export {self.name!r}", root)
        return resolved.tasks(context.pool, partitions)

    def units(self, manifest: ExportManifest) -> Iterator[StoredUnit]:
        for part in manifest.details.parts:
            size = sum(manifest.files[name].bytes for name in part.files)
            yield StoredUnit(part.stem, part.partition, part.amount.rows, part.tokens, size)

    @property
    def checks(self) -> list[Check]:
        def placed(check: FormatCheck) -> Check:
            return wraps(check)(
                lambda context, built: check(
                    *self.root_and_folder(built.folder), built, context.pool
                )
            )

        return [*super().checks, ids_within_vocabulary, *map(placed, self.format.checks)]

    def deliver(
        self, resolved: ExportFolder, ref: Ref, manifest: ExportManifest
    ) -> dict[str, str | None]:
        resolved.locate(manifest)  # the store may have moved
        if not (self.format.push and self.settings.push_to and self._is_unpushed(ref, manifest)):
            return {}
        root, folder = self.root_and_folder(manifest.folder)
        commit = self.format.push(root, folder, manifest, self.settings)
        return self._pushed(manifest) | {"commit": commit}

    def _pushed(self, manifest: ExportManifest) -> dict[str, str | None]:
        """Return the facts of a build that was pushed as it is now."""
        files = fingerprint("files", files=manifest.files)
        return {"pushed_to": self.project.redact(str(self.settings.push_to)), "pushed_files": files}

    def _is_unpushed(self, ref: Ref, manifest: ExportManifest) -> bool:
        return not self._pushed(manifest).items() <= ref.facts.items()

    def evident_changes(self, context: Context, manifest: ExportManifest) -> list[str]:
        if self.settings.push_to and self._is_unpushed(context.ref(self), manifest):
            return [f"it is not pushed to {self.settings.push_to}"]
        return []

    def unfinished(self, context: Context) -> str | None:
        written = len(receipts_of(self.store, self._inputs(context).data_fingerprint))
        return f"{written:,} of its data files were written" if written else None

    def metadata(self, context: Context, manifest: ExportManifest) -> Metadata:
        ids = f"list<{manifest.settings.dtype}>"
        types = {name: _COLUMN_TYPES.get(name, ids) for name in manifest.details.columns}
        if not self.format.holds_tokens:
            types = column_types(*self.root_and_folder(manifest.folder), manifest)
        lines = "\n".join(map(folded, self.usage(manifest)))
        schema_entry = {"dagster/column_schema": Schema(types)}
        usage = {"usage": Markdown(fenced(lines))} if lines else {}
        return super().metadata(context, manifest) | schema_entry | usage


def _earlier_stages(store: Store, mixture: MixtureManifest) -> list[EarlierStage]:
    stages = []
    for reading in (UsageManifest.load(store, folder) for folder in mixture.details.after):
        read = reading.details.chain[-1]
        sources = read.sources or {f"buckets of {read.name}": sum(read.tokens.values())}
        stages.append(EarlierStage(name=read.name, build=reading.settings.build, sources=sources))
    return stages


def _trained_shares(store: Store, mixture: MixtureManifest) -> dict[str, float]:
    """Return each source's share of the trained tokens, if that is the mixture's unit."""
    if mixture.settings.unit != "trained_tokens":
        return {}
    memo = f"seen/trained/{mixture.fingerprint}.json"
    if known := store.recall(memo, dict[str, float]):
        return known
    train, shards = mixture.details.splits["train"], mixture.table(store).shards
    by_shard, by_source = np.zeros(len(shards), np.int64), Counter[str]()
    for file in train.files:
        content = read_listed(store, mixture.folder, file.name, mixture.files[file.name])
        documents = np.frombuffer(content, DOCUMENT)
        np.add.at(by_shard, documents["shard"], documents["trained"])
    for shard, tokens in zip(shards, by_shard.tolist(), strict=True):
        by_source[shard.source] += tokens
    shares = {name: round(n / train.trained_tokens, 6) for name, n in by_source.items()}
    store.remember(memo, shares)
    return shares


def ids_within_vocabulary(context: Context, manifest: ExportManifest) -> str | None:
    """The largest id written is one that the tokenizer has."""
    largest, limit = manifest.details.max_id, manifest.settings.tokenizer.max_id
    return f"id {largest:,} is above the tokenizer's last, {limit:,}" if largest > limit else None

"""The asset `packed/NAME`: from a mixture's documents to blocks."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from tokassets.base.errors import RecipeError
from tokassets.base.findings import Question
from tokassets.base.settings import SettingError
from tokassets.base.version import installed_version
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.mixtures.stage import MixtureStage
from tokassets.packings import manifest as packings
from tokassets.packings.methods import Method
from tokassets.packings.planner import build_packing, packing_fingerprint
from tokassets.packings.settings import Packing, ResolvedPacking
from tokassets.reading.stage import IndexStage
from tokassets.recipe.outcome import Made
from tokassets.recipe.pages import Chart, Metadata
from tokassets.recipe.stage import AnyStage, Context, MixtureUse
from tokassets.store.files import Store
from tokassets.store.manifest import MANIFEST, Amount
from tokassets.tokenizers.frozen import Frozen
from tokassets.tokenizers.stage import TokenizerStage

_METHODS_OF_SETTING = {
    "begin_block": ("concat", "stratified", "single"),
    "separator": ("concat", "stratified"),
    "overlong": ("whole",),
    "max_documents": ("whole",),
}


_TOO_LONG = "longer_than_block"
Planning = tuple[MixtureManifest, ResolvedPacking]


class PackingStage(IndexStage[packings.PackingManifest, Planning]):
    prefix = "packed"
    group = "packings"
    has_report = True
    noun = "packing"
    section = "packings"
    manifest_type = packings.PackingManifest
    rows_are = "blocks"
    settings: Packing

    @cached_property
    def mixture(self) -> MixtureStage:
        return self.named(MixtureStage, self.settings.mixture, "from")

    @cached_property
    def tokenizer(self) -> TokenizerStage:
        return self.mixture.tokenizer

    @cached_property
    def inputs(self) -> list[AnyStage]:
        return [self.mixture.asset]

    @property
    def kinds_are_stated(self) -> bool:
        return self.mixture.kinds_are_stated

    @property
    def mixture_use(self) -> MixtureUse:
        return MixtureUse(self.settings.mixture, begins_rows=self.settings.begin_block is not None)

    @property
    def method(self) -> Method:
        return self.settings.method or ("whole" if self.mixture.has_masks else "concat")

    @property
    def with_method(self) -> Packing:
        return self.settings.model_copy(update={"method": self.method})

    def validate(self) -> None:
        if self.name in self.project.entries(MixtureStage):
            raise SettingError("a mixture has this name too; rename one")
        if self.mixture.has_pairs:
            raise SettingError("pairs are never packed; export the mixture with a `layout`", "from")

    def validate_documents(self) -> None:
        packing, method = self.settings, self.method
        for setting in packing.given(*_METHODS_OF_SETTING):
            if method not in (methods := _METHODS_OF_SETTING[setting]):
                problem = f"is for {' or '.join(methods)}, and the method is {method}; remove it"
                raise SettingError(problem, setting)
        if packing.pad_multiple > 1 and method != "whole":
            raise SettingError("needs `method: whole`", "pad_multiple")
        end = self.mixture.settings.end_document if self.mixture.takes_markers else None
        if packing.separator is not None and packing.separator == end:
            raise SettingError(self._doubled_separator(), "separator")
        masked = [source.name for source in self.mixture.sources if source.kind.needs_mask]
        if masked and method != "whole":
            raise SettingError(
                f"{method} would cut chats; use `method: whole`, or, if every token counts as it "
                f"does for an SAE, give source {masked[0]!r} `train_on: all`",
                "method",
            )
        marked = {source.kind.takes_markers for source in self.mixture.sources}
        begins = (packing.begin_block, self.mixture.settings.begin_document)
        if method == "single" and len(marked) > 1 and None not in begins:
            raise SettingError(
                "`begin_document` takes its place, and chats get none, so their blocks would have "
                "no marker; remove `begin_document` from the mixture",
                "begin_block",
            )
        if packing.overlong == "split" and all(s.kind.has_mask for s in self.mixture.sources):
            raise SettingError("a chat is never split; use drop or truncate", "overlong")

    def _doubled_separator(self) -> str:
        return (
            "every document already ends with this token, so it would be doubled; set "
            f"`end_document: null` in mixture {self.mixture.name!r}, or remove the separator"
        )

    def identity(self) -> dict[str, Any]:
        return self.settings.identity("epochs")

    def _resolved(self, frozen: Frozen) -> ResolvedPacking:
        packing = self.settings
        end = self.mixture.framing(frozen).end
        with self.naming():
            separator = frozen.marker(packing.separator, "separator")
            if separator is not None and separator == end:
                raise RecipeError(f"`separator`: {self._doubled_separator()}.")
            begin = frozen.marker(packing.begin_block, "begin_block")
        pads = (frozen.specials.get("pad"), frozen.specials.get("eos"), 0)
        return ResolvedPacking(
            **packing.identity("mixture", "epochs", "method", "seed", "begin_block", "separator"),
            method=self.method,
            seed=self.mixture.settings.seed if packing.seed is None else packing.seed,
            begin_block=begin,
            separator=separator,
            pad=next(pad for pad in pads if pad is not None) if packing.pad_multiple > 1 else None,
        )

    def describe(self) -> str:
        packing = self.settings
        is_known = packing.method or self.kinds_are_stated
        method = f"the method `{self.method}`" if is_known else "the method that its documents need"
        return (
            f"Packing of mixture `{self.mixture.name}` in blocks of {packing.seq_len:,} tokens.\n\n"
            f"By {method}, for {packing.epochs:,} "
            f"{'epoch' if packing.epochs == 1 else 'epochs'}. Each block is a list of spans."
        )

    def check_tokenizer(self, frozen: Frozen) -> None:
        self._resolved(frozen)

    def max_id(self, context: Context) -> int:
        """Return a bound on the blocks' ids: the mixture's, or that of a marker of its own."""
        packing = context.manifest(self).settings
        markers = filter(None, (packing.begin_block, packing.separator, packing.pad))
        return max([self.mixture.max_id(context), *markers])

    def resolve(self, context: Context) -> Planning:
        return context.manifest(self.mixture), self._resolved(self.tokenizer.frozen(context))

    def fingerprint(self, resolved: Planning) -> str:
        """Return the name with the solver's version, if a stored plan needed the solver."""
        solved = packing_fingerprint(*resolved, installed_version("highspy"))
        if self.store.exists(f"{self.folder_of(solved)}/{MANIFEST}"):
            return solved
        return packing_fingerprint(*resolved, None)

    def make(
        self, context: Context, resolved: Planning, partitions: Sequence[int]
    ) -> Made[packings.PackingManifest]:
        with self.naming():
            manifest = build_packing(self.store, context.pool, *resolved)
        if self.settings.overlong is None and (lost := manifest.ledger.dropped.get(_TOO_LONG)):
            example = _first_overlong(self.store, resolved[0], self.settings.seq_len)
            question = self.overlong_question(lost, manifest.ledger.read, example)
            manifest.findings.questions.append(question)
        return Made(manifest)

    def overlong_question(self, lost: Amount, of_all: Amount, example: str) -> Question:
        seq_len, share = self.settings.seq_len, lost.tokens / of_all.tokens
        leaving = "`overlong: drop` to leave them out"
        if not all(source.kind.has_mask for source in self.mixture.sources):
            leaving = "`overlong: split` to leave them out and split plain text"
        return Question(
            "overlong",
            f"{lost.rows:,} of {of_all.rows:,} documents, with {share:.1%} of the tokens, have a "
            f"mask and are longer than a block of {seq_len:,}",
            f"Raise `seq_len`, or give the packing {leaving}, or `overlong: truncate` to cut them "
            "short. To leave them out before the weights are met, give the mixture "
            f"`max_tokens: {seq_len}`.",
            example,
        )

    def metadata(self, context: Context, manifest: packings.PackingManifest) -> Metadata:
        train = manifest.details.splits["train"]
        blocks = {f"{name}_blocks": split.blocks for name, split in manifest.details.splits.items()}
        figures = {
            "method": manifest.settings.method,
            "efficiency": round(train.efficiency, 6),
            "blocks_above_bound": train.lower_bound and train.blocks - train.lower_bound,
            "furthest_from_weights_in_blocks": train.deviation,
        }
        rows = {"dagster/row_count": sum(blocks.values())}  # its ledger counts documents
        return blocks | figures | super().metadata(context, manifest) | rows

    def charts(self, manifest: packings.PackingManifest) -> dict[str, Chart]:
        return {"fill": partial(_draw_fill, manifest)}


def _first_overlong(store: Store, mixture: MixtureManifest, seq_len: int) -> str:
    """Return the file and row of a document with a mask that fits no block."""
    for split in mixture.details.splits:
        stream = mixture.stream(store, split)
        for rows in stream.in_chunks(0, len(stream)):
            for span in rows.spans[
                (rows.spans["length"] > seq_len) & (rows.spans["has_mask"] == 1)
            ][:1]:
                shard = stream.table.shards[span["shard"]]
                return "{}/{}, row {:,}".format(shard.source, *shard.origin(int(span["row"])))
    return ""


def _draw_fill(manifest: packings.PackingManifest, axes: Any) -> None:
    from matplotlib.ticker import EngFormatter

    train = manifest.details.splits["train"]
    axes.set_title("Fill of blocks", loc="left")
    width = 100 / len(train.fill)
    axes.bar([n * width for n in range(len(train.fill))], train.fill, 0.92 * width, align="edge")
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.get_major_locator().set_params(integer=True)
    axes.set(xlabel=f"% of {manifest.settings.seq_len:,} tokens", ylabel="blocks", xlim=(0, 100))

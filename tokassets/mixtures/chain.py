"""A mixture among the other entries: its sources, whose validation it has, and what it follows."""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from tokassets.base.errors import DataError
from tokassets.base.settings import SettingError
from tokassets.mixtures.borrowing import Borrowed, borrow
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.mixtures.settings import MARKERS, VALIDATION, Mixture
from tokassets.mixtures.usage import UsageManifest
from tokassets.reading.gather import Framing
from tokassets.reading.stage import IndexStage
from tokassets.recipe.stage import MixtureUse, Resolved, Stage
from tokassets.shards.stage import ShardsStage
from tokassets.sources.stage import SourceStage
from tokassets.tokenizers.frozen import Frozen
from tokassets.tokenizers.stage import TokenizerStage


class ContinuationStage(Stage[UsageManifest, Resolved]):
    """The stage that records what was read before a mixture, whose name it shares."""

    @property
    @abstractmethod
    def earlier_mixture(self) -> str | None:
        """The name of the recipe's mixture that its `after` leads to, if there is one."""

    @property
    @abstractmethod
    def is_pinned(self) -> bool:
        """Whether it names one build, and not whichever that mixture has now."""


class LinkedMixture(IndexStage[MixtureManifest, Resolved]):
    """The links of a mixture's stage, which its filters may follow too."""

    stated: Mixture  # its own entry; `settings` has what it inherits too

    @cached_property
    def forerunners(self) -> list[Self]:
        """The recipe's entries for the earlier stages, pinned or not, the last first."""
        chain, entries = [self], self.project.entries(type(self))
        while (after := chain[-1].continuation) and (name := after.earlier_mixture):
            if entries[name] in chain:
                break
            chain.append(entries[name])
        return chain[1:]

    @cached_property
    def tokenizer(self) -> TokenizerStage:
        tokenizers = self.project.entries(TokenizerStage)
        if self.settings.tokenizer is None and len(tokenizers) != 1:
            raise SettingError("declare one tokenizer, or choose one with `tokenizer:`")
        chosen = self.settings.tokenizer or next(iter(tokenizers))
        return self.named(TokenizerStage, chosen, "tokenizer")

    @cached_property
    def pooled_sources(self) -> list[SourceStage]:
        """The sources of its buckets."""
        sources = []
        for label, bucket in self.settings.strata.items():
            at = ("buckets", label, "sources") if self.settings.buckets else ("sources",)
            for place, name in enumerate(bucket.sources):
                sources.append(self.named(SourceStage, name, *at, place))
        return [*dict.fromkeys(sources)]

    @cached_property
    def sources(self) -> list[SourceStage]:
        """The sources of all its splits, a borrowed validation included."""
        chain = (self, *self.lenders)
        return [*dict.fromkeys(source for mixture in chain for source in mixture.pooled_sources)]

    @cached_property
    def watched_sources(self) -> list[SourceStage]:
        """The sources beyond its pool in which it must know what is banned.

        A copy of such a text may be in the pool, or in the validation that it takes over.
        """
        others = (*self.lenders, *self.forerunners)
        entries = self.project.entries(SourceStage)
        names = [name for other in others for name in other.stated.source_names if name in entries]
        sources = [entries[name] for name in dict.fromkeys(names)]
        if not (self.settings.drop or any(source.settings.lists for source in sources)):
            return []
        return [source for source in sources if source not in self.pooled_sources]

    def shards_of(self, source: SourceStage) -> ShardsStage:
        return ShardsStage(self.tokenizer, source)

    @property
    def has_masks(self) -> bool:
        return any(source.kind.has_mask for source in self.sources)

    @property
    def takes_markers(self) -> bool:
        return any(source.kind.takes_markers for source in self.sources)

    @property
    def has_pairs(self) -> bool:
        return any(source.settings.pair for source in self.sources)

    @property
    def holds_out_prompts(self) -> bool:
        """Whether its validation is kept apart by prompt, though `match` does not say so."""
        settings = self.settings
        has_validation = settings.holdout or (settings.after and self.split_names[1:])
        return bool(self.has_pairs and has_validation and not settings.given("match"))

    @cached_property
    def _uses(self) -> list[MixtureUse]:
        stages = (stage for entries in self.project.declared.values() for stage in entries.values())
        return [use for stage in stages if (use := stage.mixture_use) and use.mixture == self.name]

    @property
    def gives_tokens(self) -> bool:
        """Whether its tokens may be trained on, and not only its raw rows."""
        return not self._uses or any(use.holds_tokens for use in self._uses)

    @property
    def needs_begin_marker(self) -> bool:
        """Whether only `begin_document` could put BOS where its readers' rows begin."""
        if self.continuation:  # the first stage has settled it
            return False
        return not self._uses or any(use.holds_tokens and not use.begins_rows for use in self._uses)

    @cached_property
    def kinds_are_stated(self) -> bool:
        return all(source.kinds_are_stated for source in self.sources)

    @property
    def continuation(self) -> ContinuationStage[Any] | None:
        """The stage of its `after`, if it has one."""
        return self.project.entries(ContinuationStage).get(self.name)  # type: ignore[type-abstract]

    @property
    def continued(self) -> Self | None:
        """The mixture that its `after` names, unless that is a pinned build."""
        after = self.continuation
        name = None if after is None or after.is_pinned else after.earlier_mixture
        return self.project.entries(type(self))[name] if name else None

    @cached_property
    def lenders(self) -> list[Self]:
        """The mixture whose validation it has, the one that that has it from, and so on."""
        chain: list[Self] = [self]
        while lender := chain[-1]._lender():
            if lender in chain:
                if lender is not self or self.name != min(stage.name for stage in chain):
                    return []  # one mixture of the circle reports it
                names = " -> ".join(stage.name for stage in (*chain, lender))
                remedy = "give one of them a size"
                if self.continuation:
                    remedy = "continue from a pinned build"
                raise SettingError(f"needs itself ({names}); {remedy}", self._lending_setting)
            if lender.tokenizer is not self.tokenizer:
                raise self._unlike(lender, "tokenizer")
            chain.append(lender)
        return chain[1:]

    def _lender(self) -> Self | None:
        if not isinstance(name := self.settings.holdout, str):
            return self.continued
        lender = self.named(type(self), name, "holdout")
        if not (lender.settings.holdout or lender.settings.after):
            raise SettingError(f"mixture {name!r} has no `holdout`; give it one", "holdout")
        return lender

    @property
    def _lending_setting(self) -> str:
        return "after" if self.settings.after else "holdout"

    def _unlike(self, lender: Self, setting: str) -> SettingError:
        split = "train" if self.continuation else VALIDATION
        return SettingError(
            f"mixture {lender.name!r} has another `{setting}`; make them the same, or only "
            f"keep its texts out with `exclude: [{lender.name}/{split}]`",
            self._lending_setting,
        )

    def validate_documents(self) -> None:
        """Refuse a lender with other markers, since its documents are taken over as they are."""
        for lender in self.lenders:
            if any(source.kind.takes_markers for source in lender.pooled_sources):
                for marker in MARKERS:
                    if getattr(lender.settings, marker) != getattr(self.settings, marker):
                        raise self._unlike(lender, marker)

    @cached_property
    def split_names(self) -> list[str]:
        """The splits that it may have. Those of a pinned build are not known before it is read."""
        chain = (self, *self.lenders)
        names = [name for stage in chain[::-1] for name in stage.settings.own_splits]
        if chain[-1].continuation and not chain[-1].continued:
            names.append(VALIDATION)
        return [*dict.fromkeys(["train", *names])]

    def _inherit(self, other: MixtureManifest, frozen: Frozen) -> tuple[Framing, Borrowed]:
        """Return markers that serve both, and its validation. A pinned build is first seen here."""
        ours, theirs, borrowed = (
            self.framing(frozen),
            other.settings.framing,
            borrow(self.store, other),
        )
        if other.table(self.store).tokenizer.text_key != frozen.text_key:
            raise DataError("The earlier build has another tokenizer. Use that one.")
        if theirs.has_pairs != ours.has_pairs:
            raise DataError("Of this mixture and the earlier build, only one has preference pairs.")
        if not (self.continuation or borrowed.splits):
            raise DataError(f"Mixture {self.settings.holdout!r} has no validation to share.")
        markers = (theirs.begin, theirs.end)
        is_unmarked = theirs.has_masks and markers == (None, None)
        if self.continuation and not is_unmarked:
            has_begin, has_end = (name in self.settings.model_fields_set for name in MARKERS)
            begin = ours.begin if has_begin else theirs.begin
            ours = replace(ours, begin=begin, end=ours.end if has_end else theirs.end)
        if not self.takes_markers:
            ours = replace(ours, begin=theirs.begin, end=theirs.end)
        elif markers != (ours.begin, ours.end) and not is_unmarked:
            raise DataError(
                f"The earlier build has the markers {markers}, and this one "
                f"{(ours.begin, ours.end)}. Give it the same `begin_document` and `end_document`."
            )
        has_masks = any(documents["has_mask"].any() for _, documents in borrowed.splits.values())
        return replace(ours, has_masks=ours.has_masks or has_masks), borrowed

    def framing(self, frozen: Frozen) -> Framing:
        """Return how documents are framed.

        Refuse a marker that the tokenizer lacks, if any document would take it.
        """
        begin = end = None
        if self.takes_markers:
            with self.naming():
                begin = frozen.marker(self.settings.begin_document, "begin_document")
                is_inherited = (
                    self.continuation and "end_document" not in self.settings.model_fields_set
                )
                if not is_inherited or frozen.specials.get("eos") is not None:
                    end = frozen.marker(self.settings.end_document, "end_document")
        return Framing(frozen.dtype, begin, end, self.has_masks, self.has_pairs)

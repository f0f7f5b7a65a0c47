"""The asset `raw/SOURCE`: the listed list of a source's pieces."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Annotated, Any

from tokassets.base.errors import DataError
from tokassets.base.findings import Findings
from tokassets.base.printable import some
from tokassets.base.randomness import derive_seed
from tokassets.base.settings import as_list, typed
from tokassets.compute.pool import A, Pool
from tokassets.documents.imported import IdScheme
from tokassets.documents.kinds import DocumentKind, kind_of
from tokassets.recipe.outcome import Made, StoredUnit
from tokassets.recipe.pages import Metadata, code
from tokassets.recipe.stage import AnyStage, Context, Project, SourceUse, Stage, View, of_kind
from tokassets.sources.imports import may_have_unstated_mask, scheme_of, with_found_labels
from tokassets.sources.listing.inventory import Inventory, take_inventory
from tokassets.sources.lists import NamedFile
from tokassets.sources.pieces import Origin, Piece, unnamed
from tokassets.sources.reader import Corpus
from tokassets.sources.settings import DESCRIPTIVE, Source
from tokassets.store.manifest import BRIEF_IF_LONG, Manifest, fingerprint
from tokassets.store.refs import Ref
from tokassets.tokenizers.frozen import Frozen, TokenizerManifest
from tokassets.tokenizers.stage import TokenizerStage, freeze

_MOST_CHANGES_NAMED = 3


def partition_of(path: str, partitions: int) -> int:
    return derive_seed("partition", path) % partitions


VIEWS: tuple[View, ...] = ("training", "whole")


@dataclass(frozen=True)
class SourceDetails:
    origin: Origin
    available_bytes: int  # before `limit`
    pieces: Annotated[list[Piece], BRIEF_IF_LONG]  # of the first of its `views`
    # A source with no test files has both. A manifest of version 1 does not say.
    views: list[View] = field(default_factory=lambda: [*VIEWS])
    whole_pieces: list[Piece] | None = None  # where it has both views, and they differ

    def pieces_of(self, view: View) -> list[Piece]:
        return in_view(view, self.views, self.pieces, self.whole_pieces)

    @property
    def all_pieces(self) -> list[Piece]:
        if self.whole_pieces is None:
            return self.pieces
        return [*dict.fromkeys([*self.pieces, *self.whole_pieces])]


def in_view(view: View, views: list[View], first: list[A], whole: list[A] | None) -> list[A]:
    """Return a manifest's list for one view. Refuse a build that was made without that view."""
    if view not in views:
        raise DataError(
            "A source was last listed for another use than the recipe has now, so its test files "
            "would be wrongly in or out. Run `tokassets build`."
        )
    return whole if view == "whole" and whole is not None else first


def views_needed(project: Project, source: str, *, tokenized_only: bool = False) -> list[View]:
    """Return the views of a source that any stage asks for. No stage's result depends on this."""
    asked = [
        view
        for view in VIEWS
        if SourceUse(source, view, True) in project.source_uses
        or (SourceUse(source, view, False) in project.source_uses and not tokenized_only)
    ]
    return asked or ["whole"]


@dataclass(frozen=True)
class Listing:
    """A source as it is now."""

    manifest: "SourceManifest"
    findings: Findings


@dataclass(kw_only=True)
class SourceManifest(Manifest):
    KIND = "raw"
    VERSION = 2  # 2 says which views it lists

    details: SourceDetails


class SourceStage(Stage[SourceManifest, Listing]):
    prefix = "raw"
    group = "sources"
    noun = "source"
    section = "sources"
    manifest_type = SourceManifest
    rows_are = "pieces"
    has_ledger = False
    is_listing = True
    settings: Source

    @cached_property
    def made_by(self) -> TokenizerStage | None:
        """The tokenizer of a source of tokens."""
        name = self.settings.tokenizer
        return self.named(TokenizerStage, name, "tokenizer") if name else None

    @cached_property
    def inputs(self) -> list[AnyStage]:
        return [self.made_by] if self.made_by else []

    @property
    def deps(self) -> Sequence[str]:
        return self.settings.deps or ()

    @property
    def kinds_are_stated(self) -> bool:
        return not may_have_unstated_mask(self.settings)

    @cached_property
    def _read_as(self) -> Source:
        """The source's settings as they are used.

        This may open the first file of a source of tokens.
        """
        settings = with_found_labels(self.name, self.settings, self.project.folder)
        rebuild = self.project.rebuild
        if self.name in rebuild.pieces:
            settings = settings.model_copy(update={"limit": None})
        if settings.hub and (revision := rebuild.source_revisions.get(self.name)):
            settings = settings.model_copy(update={"revision": revision})
        return settings

    @cached_property
    def kind(self) -> DocumentKind:
        return kind_of(self.name, self._read_as)

    def describe(self) -> str:
        written = self.written
        places = [code(place) for place in as_list(written.get("path") or written["hub"])]
        others = [name for name in written if name not in ("path", "hub", "deps")]
        lines = [f"- {name}: {code(_flow(written[name]))}" for name in others]
        heading = f"Source {some(places, 3)}" + (" on the Hub" if self.settings.hub else "")
        return "\n\n".join([heading, "\n".join(lines), "Its files are listed, and not copied."])

    def identity(self) -> dict[str, Any]:
        return self.settings.identity(*DESCRIPTIVE, "deps", "fields")

    def _scheme(self, folder: str | None) -> IdScheme | None:
        if folder is None:
            return None
        frozen = Frozen.of(self.store, TokenizerManifest.load(self.store, folder))
        with self.naming():
            return scheme_of(self.name, self.settings, frozen)

    def _tokenizer_folder(self, context: Context | None) -> str | None:
        if self.made_by is None:
            return None
        if context:
            return context.ref(self.made_by).folder
        return freeze(self.made_by.request(), self.store)[0].folder

    def corpus(self, origin: Origin) -> Corpus:
        """Return what a worker needs to read the pieces that were listed with `origin`."""
        restore = self.project.redact.restore
        hub = Origin(
            hub=restore(origin.hub or ""),
            revision=restore(origin.revision or ""),
            lists=origin.lists,
        )
        scheme = self._scheme(origin.tokenizer)
        return Corpus(self.name, self._read_as, self.project.folder, hub, scheme=scheme)

    def credit(self, origin: Origin) -> dict[str, Any]:
        """Return what is stated of the source: by the recipe, else by its card, else by its
        Croissant.
        """
        written = self.project.redact.deeply(typed(self.written))
        croissant = origin.croissant or {}
        return {name: getattr(origin, name) for name in ("hub", "revision", "config", "split")} | {
            name: written.get(name) or getattr(origin, name) or _as_text(croissant.get(name))
            for name in DESCRIPTIVE
        }

    def inventory(
        self, pool: Pool, view: View, *, identify: bool = True, context: Context | None = None
    ) -> Inventory:
        """List one view. Without `context`, it freezes the tokenizer of a source of tokens."""
        tokenizer = self._tokenizer_folder(context)
        where = (self.project.folder, self.store)
        take = partial(take_inventory, self.name, self._read_as, *where, view=view)
        take = partial(take, scheme=self._scheme(tokenizer))
        inventory = take(pool, identify=identify)
        if files := [NamedFile.read(f, self.project.folder) for f in self.settings.list_files]:
            pool.require_visible(f"the lists of {self.name!r}", [file.location for file in files])
            lists = {"lists": [file.digest for file in files]}
            for (name, listed), file in zip(self.settings.lists, files, strict=True):
                if file.is_empty(name, listed.match):
                    inventory.findings.questions.append(file.emptiness())
            inventory.origin = inventory.origin.model_copy(update=lists)
        if tokenizer:
            inventory.origin = inventory.origin.model_copy(update={"tokenizer": tokenizer})
        if failure := inventory.croissant_failure:
            self._keep_croissant(inventory, failure)
        return inventory

    def _keep_croissant(self, inventory: Inventory, failure: str) -> None:
        """Keep the last Croissant after a failure.

        A request that failed does not say that there is none.
        """
        history = self.project.refs.history(self.key)
        last = next(filter(None, (self.find(ref.folder) for ref in history)), None)
        if last and last.details.origin.hub == self.project.redact(str(inventory.origin.hub)):
            known = {"croissant": last.details.origin.croissant}
            inventory.origin = inventory.origin.model_copy(update=known)
        elif not self.credit(inventory.origin)["license"]:
            raise DataError(
                f"Source {self.name!r}: {failure} Its licence may be stated only there; to build "
                "without it, give the source a `license:`."
            )

    def resolve(self, context: Context) -> Listing:
        """List the whole source, since every partition must be of the same listing."""
        views = views_needed(self.project, self.name)
        inventory, whole = self.inventory(context.pool, views[0], context=context), None
        if not inventory.has_held_out:
            views = [*VIEWS]
        elif len(views) > 1:
            whole = self.inventory(context.pool, "whole", context=context).pieces
        if (only := self.project.rebuild.pieces.get(self.name)) is not None:
            for pieces in (inventory.pieces, whole or []):
                pieces[:] = [
                    piece
                    for piece in pieces
                    if piece.identity in (only.get(piece.path) or only.get(unnamed(piece.path), []))
                ]
        origin = self.project.redact.deeply(inventory.origin.plain())
        details = SourceDetails(
            Origin(**origin), inventory.available_bytes, inventory.pieces, views, whole
        )
        name = fingerprint("raw", **vars(details) | {"origin": origin})
        return Listing(SourceManifest(fingerprint=name, details=details), inventory.findings)

    def fingerprint(self, resolved: Listing) -> str:
        return resolved.manifest.fingerprint

    def make(
        self, context: Context, resolved: Listing, partitions: Sequence[int]
    ) -> Made[SourceManifest]:
        earlier = self.find(ref.folder) if (ref := self.ref()) else None
        known = {piece.identity for piece in earlier.details.all_pieces} if earlier else set()
        pieces = resolved.manifest.details.all_pieces
        return Made(resolved.manifest, {_unit_name(p) for p in pieces if p.identity not in known})

    def units(self, manifest: SourceManifest) -> Iterator[StoredUnit]:
        for piece in manifest.details.all_pieces:
            partition = partition_of(piece.path, self.project.partitions)
            yield StoredUnit(_unit_name(piece), partition, 1, 0, piece.size)

    def findings(self, context: Context, resolved: Listing, manifest: SourceManifest) -> Findings:
        return resolved.findings

    def evident_changes(self, context: Context, manifest: SourceManifest) -> list[str]:
        """Name the new and the resized files, which show in a listing without being hashed."""
        view = views_needed(self.project, self.name)[0]
        if view not in manifest.details.views:
            return [f"the recipe has another use for {self.name}"]
        now = self.inventory(context.pool, view, identify=False, context=context).pieces
        return self._changed_files(now, manifest.details.pieces_of(view), "size")

    def explain(self, resolved: Listing, manifest: SourceManifest) -> list[str]:
        now, then = resolved.manifest.details, manifest.details
        if changes := self._changed_files(now.all_pieces, then.all_pieces, "identity"):
            return changes
        if now.origin.lists != then.origin.lists:
            return [f"a list of {self.name} changed"]
        if (now.origin, now.available_bytes) != (then.origin, then.available_bytes):
            return [f"the revision, description or unused files of {self.name} changed"]
        return []

    def edited_files(self, ref: Ref) -> list[str]:
        if not (self.settings.lists and (manifest := SourceManifest.read(self.store, ref.folder))):
            return []
        files = [NamedFile.read(path, self.project.folder) for path in self.settings.list_files]
        digests = manifest.details.origin.lists or []
        return [f"{file.name} changed" for file in files if file.digest not in digests]

    def _changed_files(self, now: list[Piece], then: list[Piece], attribute: str) -> list[str]:
        present, earlier = _by_file(now, attribute), _by_file(then, attribute)
        changes = [
            f"{self.name}/{path} "
            + ("is new" if path not in earlier else "changed" if path in present else "is gone")
            for path in sorted(present | earlier)
            if present.get(path) != earlier.get(path)
        ]
        if more := changes[_MOST_CHANGES_NAMED:]:
            return [*changes[:_MOST_CHANGES_NAMED], f"{len(more):,} more files differ"]
        return changes

    def metadata(self, context: Context, manifest: SourceManifest) -> Metadata:
        details = manifest.details
        return {
            "hub": details.origin.hub,
            "revision": details.origin.revision,
            "files": len({piece.path for piece in details.all_pieces}),
            "available_bytes": details.available_bytes,
        }


def sources_among(stages: Iterable[AnyStage]) -> list[SourceStage]:
    """Return those that are the recipe's sources, and not files that are attached to one."""
    return [stage for stage in of_kind(SourceStage, stages) if stage.section]


def _flow(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(typed(value), ensure_ascii=False)


def _by_file(pieces: list[Piece], attribute: str) -> dict[str, list[Any]]:
    files = defaultdict(list)
    for piece in pieces:
        files[piece.path].append(getattr(piece, attribute))
    return files


def _as_text(value: Any) -> str | list[str] | None:
    """Return a Croissant property as text.

    A Croissant property may be text, an object, or a list of either.
    """
    if isinstance(value, list):
        texts = [_as_text(item) for item in value]
        names = [text for text in texts if text and isinstance(text, str)]
        return names if names and names == texts else None  # a part would pass for the whole
    if isinstance(value, dict):
        value = value.get("name") or value.get("url") or value.get("@value")
    return value if isinstance(value, str) else None


def _unit_name(piece: Piece) -> str:
    return f"{piece.index} {piece.path}"

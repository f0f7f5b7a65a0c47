"""The asset `copies/MIXTURE`: the clusters of near copies among all that a mixture compares."""

from dataclasses import replace
from typing import Any

from tokassets.base.settings import Settings
from tokassets.copies.manifest import CopiesDetails, CopiesManifest, compared_key
from tokassets.copies.search import find_clusters
from tokassets.copies.signatures import BandKeys
from tokassets.mixtures.borrowing import borrow
from tokassets.mixtures.chain import LinkedMixture
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.mixtures.usage import readings_until
from tokassets.reading.stream import ShardEntry
from tokassets.recipe.pages import Metadata
from tokassets.recipe.stage import Context
from tokassets.shards.annotations import AnnotatedShard, AnnotationStage, LinkedShard, Wanted
from tokassets.sources.stage import SourceStage
from tokassets.store.manifest import fingerprint

Compared = list[tuple[ShardEntry, AnnotatedShard]]


class CopiesStage(AnnotationStage[CopiesManifest, Compared]):
    """No threshold, filter or preference is a part of it, so that those read no token."""

    prefix = noun = "copies"
    group = "near_copies"
    is_helper = True
    doing = "Signing"
    manifest_type = CopiesManifest
    rows_are = "shards"
    has_ledger = False
    starts_ahead = False  # two mixtures side by side would each sign the same shard

    def __init__(self, mixture: LinkedMixture[Any]) -> None:
        super().__init__(mixture.project, mixture.name, Settings())
        self.mixture = mixture
        earlier = [mixture.continuation] if mixture.continuation else mixture.lenders[:1]
        self.inputs = [mixture.tokenizer, *map(mixture.shards_of, mixture.pooled_sources), *earlier]

    def identity(self) -> dict[str, Any]:
        return {
            "the sources that are compared": [
                *filter(self._is_signed, self.mixture.settings.source_names)
            ]
        }

    def describe(self) -> str:
        return (
            f"Near copies in the sources of mixture `{self.name}`.\n\nA signature for each shard, "
            "which every mixture shares, and the pairs that were verified. A new threshold or "
            "preference reads only these."
        )

    def _is_signed(self, name: str) -> bool:
        source, near = self.project.entries(SourceStage).get(name), self.mixture.settings.near
        if source is None or not source.kind.has_mask:
            return True
        return bool(near and near.chats and not source.settings.pair)

    def _earlier_shards(self, context: Context) -> list[ShardEntry]:
        """Return the shards that earlier stages read, and those of a validation that it shares."""
        mixture = self.mixture
        if mixture.continuation is None:
            lent = (borrow(self.store, context.manifest(one)) for one in mixture.lenders[:1])
            return [entry for borrowed in lent for entry in borrowed.shards]
        readings = readings_until(self.store, context.manifest(mixture.continuation))
        folders = (f for one in readings for f in (one.details.mixture, *one.details.blended))
        tables = (
            MixtureManifest.load(self.store, f).table(self.store) for f in dict.fromkeys(folders)
        )
        return [entry for table in tables for entry in table.used.values()]

    def resolve(self, context: Context) -> Compared:
        frozen, pooled = self.mixture.tokenizer.frozen(context), self.mixture.pooled_sources
        entries = [
            e for s in pooled for e in self.mixture.shards_of(s).entries(context, "training")
        ]
        distinct = {
            compared_key(entry): replace(entry, bucket=0)
            for entry in (*self._earlier_shards(context), *entries)
            if self._is_signed(entry.source)
        }
        ordered = (distinct[key] for key in sorted(distinct))
        return [(e, AnnotatedShard.without_rows(self.store, frozen, e)) for e in ordered]

    def fingerprint(self, resolved: Compared) -> str:
        shards = [(compared_key(entry), BandKeys().fingerprint(shard)) for entry, shard in resolved]
        return fingerprint("copies", shards=shards)

    def wanted(self, resolved: Compared) -> list[Wanted]:
        return [Wanted(shard, [BandKeys()]) for _, shard in resolved]

    def manifest_of(
        self, context: Context, resolved: Compared, shards: list[LinkedShard], summaries: list[Any]
    ) -> CopiesManifest:
        details = CopiesDetails(shards=shards, compared=[entry for entry, _ in resolved], stems=[])
        links = (linked.links[BandKeys().label] for linked in shards)
        signed = [(shard, link) for (_, shard), link in zip(resolved, links, strict=True)]
        manifest = CopiesManifest(fingerprint=self.fingerprint(resolved), details=details)
        return find_clusters(context.pool, manifest, signed)

    def metadata(self, context: Context, manifest: CopiesManifest) -> Metadata:
        details = manifest.details
        return {
            "clusters": details.clusters,
            "texts_in_clusters": details.texts,
            "largest_cluster": details.largest,
        }

"""From a mixture's documents to a packing's files. No process holds more than a chunk of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, Records, starts_of
from tokassets.base.errors import DataError
from tokassets.base.randomness import derive_seed
from tokassets.base.version import installed_version
from tokassets.compute.pool import Pool
from tokassets.compute.shuffle import Group, records_a_task
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.packings import cutting, methods, seating, shuffling
from tokassets.packings.blocks import BlockWriter, WrittenBlocks
from tokassets.packings.documents import DocumentsToPack, documents_to_pack
from tokassets.packings.manifest import PackingDetails, PackingManifest, PackingSplit
from tokassets.packings.markers import markers_for
from tokassets.packings.methods import Markers
from tokassets.packings.settings import ResolvedPacking
from tokassets.packings.sorting import Workspace, local_workspace
from tokassets.reading.gather import Bodies, gather_mask
from tokassets.reading.spans import Rows, windows
from tokassets.reading.stream import ShardTable
from tokassets.store.files import Store
from tokassets.store.manifest import Amount, Ledger, Manifest, fingerprint
from tokassets.store.scratch import scratch_folder

_SCAN_TOKENS = 1 << 22
_Packed = tuple[list[Group], dict[str, Any]]  # with facts for its `PackingSplit`


def packing_fingerprint(mixture: Manifest, settings: ResolvedPacking, solver: str | None) -> str:
    """Return a packing's name. `solver` is the LP solver's version, if the plan needed it."""
    decides = {"mixture": mixture.fingerprint, "settings": settings.plain(), "solver": solver}
    return fingerprint("packing", **decides)


def build_packing(
    store: Store, pool: Pool, mixture: MixtureManifest, settings: ResolvedPacking
) -> PackingManifest:
    sizes = sum(mixture.split_sizes().values(), Amount())
    spans = sizes.rows + sizes.tokens // settings.seq_len
    chunk = records_a_task(spans)
    with scratch_folder(store) as scratch:
        markers = markers_for(store, pool, scratch, mixture, settings)
        planner = _Planner(store, mixture, settings, markers)
        if spans <= chunk:  # each step would be one task
            return pool.map(partial(_plan_alone, chunk), [planner])[0]
        return planner.plan(Workspace(pool, store, scratch, chunk))


def _plan_alone(chunk: int, planner: "_Planner") -> PackingManifest:
    with local_workspace(chunk) as work:
        return planner.plan(work)


@dataclass(frozen=True)
class _Planner:
    store: Store
    mixture: MixtureManifest
    settings: ResolvedPacking
    markers: Callable[[], Markers]

    def plan(self, work: Workspace) -> PackingManifest:
        mixture, settings, ledger = self.mixture, self.settings, Ledger()
        packed = {}
        for split, size in mixture.split_sizes().items():
            ledger.read += size
            packed[split] = self._pack(
                replace(work, folder=f"{work.folder}/{split}"), split, ledger
            )
        needed_solver = any(facts.get("solver") for _, facts in packed.values())
        solver = installed_version("highspy") if needed_solver else None
        manifest = PackingManifest(
            fingerprint=packing_fingerprint(mixture, settings, solver),
            settings=settings,
            needs=[mixture.folder],
            ledger=ledger,
            details=PackingDetails({}),
        )
        for split, (groups, facts) in packed.items():
            # Later epochs shuffle blocks by the numbers that they had before the first.
            keeps_numbers = split == "train" and settings.shuffle and settings.method != "whole"
            writer = BlockWriter(self.store, manifest.folder, split, settings, keeps_numbers)
            written = work.pool.map(writer.write, [*enumerate(groups)])
            manifest.files |= writer.listed(written).records
            manifest.details.splits[split] = described = _described(written, settings, facts)
            ledger.written += Amount(0, described.tokens)  # the method counted its documents
        distance = manifest.details.splits["train"].deviation or 0
        # Weights in another unit say nothing of blocks.
        if distance >= 1 and mixture.settings.unit == "tokens":
            manifest.findings.notes.append(
                f"The buckets' blocks are up to {distance:,.1f} blocks from their weights, so the "
                f"order follows the blocks at hand. `align: {settings.seq_len}` in the mixture, "
                "with no block markers, makes them agree."
            )
        return manifest

    def _pack(self, work: Workspace, split: str, ledger: Ledger) -> _Packed:
        settings = self.settings
        files = documents_to_pack(self.store, self.mixture, split, settings.seq_len * work.chunk)
        if not files:
            raise self._no_block(split)
        if settings.method == "whole":
            return self._whole(work, split, files, ledger)
        if settings.method == "stratified":
            return self._stratified(work, split, files, ledger)
        if settings.method == "single":
            # As in SAELens, a document's own begin marker stands in for the block's.
            begin = settings.begin_block if self.mixture.settings.begin is None else None
            cut = cutting.one_each(work, files, settings.seq_len, begin)
        else:
            cut = self._cut(work, files, cutting.one_lane(files), ledger)
        if not cut.blocks.any():
            raise self._no_block(split)
        if not settings.shuffle:
            return shuffling.in_given_order(work, cut.cutters, cut.in_order, ledger), {}
        seed = derive_seed(settings.seed, split, 0)
        return shuffling.shuffled(work, cut.cutters, int(cut.spans.sum()), seed, ledger), {}

    def _cut(
        self, work: Workspace, files: list[DocumentsToPack], lanes: cutting.Lanes, ledger: Ledger
    ) -> cutting.Cut:
        seq_len, count = self.settings.seq_len, lanes.tokens.shape[1]
        if self.settings.begin_block is None and self.settings.separator is None:
            return cutting.without_markers(files, lanes, seq_len)
        return cutting.with_markers(work, files, count, seq_len, self.markers, ledger)

    def _stratified(
        self, work: Workspace, split: str, files: list[DocumentsToPack], ledger: Ledger
    ) -> _Packed:
        names = self.mixture.table(self.store).bucket_names
        lanes = cutting.lanes_of_buckets(work, files, len(names))
        cut = self._cut(work, files, lanes, ledger)
        if not (blocks := cut.blocks.sum(axis=0)).any():
            raise self._no_block(split)
        if self.mixture.is_weighted(split):
            shares = {n: Fraction(b.share) for n, b in enumerate(self.mixture.settings.buckets)}
        else:  # it has its own shares
            tokens = lanes.tokens.sum(axis=0).tolist()
            shares = {bucket: Fraction(tokens[bucket], sum(tokens)) for bucket in lanes.appearing}
        places, distance = shuffling.interleaved(work, blocks, shares)
        strata = shuffling.Strata(places, blocks, cut.spans.sum(axis=0))
        cutters = [*map(strata.numbering, cut.cutters)]
        if self.settings.shuffle:
            groups = strata.shuffled(
                work, cutters, derive_seed(self.settings.seed, split, 0), ledger
            )
        else:
            groups = shuffling.in_given_order(work, cutters, strata.spread, ledger)
        counts = {names[bucket]: int(blocks[bucket]) for bucket in shares}
        return groups, {"bucket_blocks": counts, "deviation": round(distance, 4)}

    def _whole(
        self, work: Workspace, split: str, files: list[DocumentsToPack], ledger: Ledger
    ) -> _Packed:
        fit = partial(_fitted, self.mixture.table(self.store), self.settings)
        readers: list[seating.SampleReader] = [partial(fit, file) for file in files]
        if not (samples := seating.counted(work, readers, self.settings, ledger)):
            raise self._no_block(split)
        groups, lower_bound, solver = seating.deal(work, samples)
        return groups, {"lower_bound": lower_bound, "solver": solver}

    def _no_block(self, split: str) -> DataError:
        settings, size = self.settings, self.mixture.split_sizes()[split]
        remedy = "Every document is too long. Raise `seq_len`, or change `overlong`"
        if settings.method != "whole":
            setting = "size" if split == "train" else "holdout"
            remedy = f"Lower `seq_len`, or raise the mixture's `{setting}`"
        return DataError(
            f"The {split} split has {size.tokens:,} tokens in {size.rows:,} documents, "
            f"which make no {settings.method} block of {settings.seq_len:,}. {remedy}."
        )


def _described(
    written: list[WrittenBlocks], settings: ResolvedPacking, facts: dict[str, Any]
) -> PackingSplit:
    files = [one.file for one in written]
    blocks, tokens = sum(file.blocks for file in files), sum(file.tokens for file in files)
    return PackingSplit(
        blocks=blocks,
        tokens=tokens,
        efficiency=(tokens - sum(one.padding for one in written)) / (blocks * settings.seq_len),
        fill=np.sum([one.fill for one in written], axis=0).tolist(),
        files=files,
        **facts,
    )


def _fitted(
    table: ShardTable, settings: ResolvedPacking, file: DocumentsToPack, ledger: Ledger
) -> Iterator[tuple[Records, Integers]]:
    has_trained, multiple = partial(_has_trained, table.bodies), settings.pad_multiple
    for documents in file:
        spans = methods.fit(documents, settings.seq_len, settings.overlong, has_trained, ledger)
        room = int(methods.seats(spans, multiple).sum()) * multiple
        ledger.add("padding", Amount(0, room - int(spans["length"].sum())))
        yield spans, np.zeros(len(spans), np.int64)


def _has_trained(bodies: Bodies, spans: Records) -> NDArray[np.bool_]:
    flags = [np.empty(0, dtype=np.bool_)]
    for rows in windows([Rows.of_documents(spans)], _SCAN_TOKENS):
        starts = starts_of(rows.spans["length"])[:-1]
        flags.append(np.maximum.reduceat(gather_mask(rows.spans, bodies), starts) > 0)
    return np.concatenate(flags)

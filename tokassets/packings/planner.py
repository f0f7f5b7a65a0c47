"""From a mixture's documents to a packing's files, in a worker that holds a chunk at a time."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, Records, starts_of
from tokassets.base.errors import DataError
from tokassets.base.randomness import derive_seed
from tokassets.base.version import installed_version
from tokassets.compute.disk_arrays import DiskArray, Spill, chunks, sorted_by
from tokassets.compute.pool import Pool, grouped
from tokassets.compute.shuffle import Dealer, Group, shuffle
from tokassets.mixtures.manifest import DocumentStream, MixtureManifest, sums_by
from tokassets.packings import blocks, methods
from tokassets.packings import manifest as packings
from tokassets.packings.bins.dealing import deal, histogram_on_disk
from tokassets.packings.bins.packer import checked_lengths, plan_bins
from tokassets.packings.bins.problem import BinProblem
from tokassets.packings.methods import SHARD_BITS, Markers
from tokassets.reading.gather import Bodies, gather_mask
from tokassets.reading.spans import DOCUMENT, PADDING, SPAN, Rows, sums_before, windows
from tokassets.reading.stream import ShardEntry
from tokassets.store.files import Store
from tokassets.store.manifest import Amount, Ledger, Manifest, fingerprint
from tokassets.store.scratch import scratch_folder
from tokassets.store.shard_file import Shard

_SCAN_TOKENS = 1 << 22
_SCAN_TASK_TOKENS = 1 << 26
_FILL_BINS = 20
_Packed = tuple[blocks.DiskBlocks[Spill], dict[str, Any]]  # with facts for its `PackingSplit`


def packing_fingerprint(
    mixture: Manifest, settings: packings.ResolvedPacking, solver: str | None
) -> str:
    """Return a packing's fingerprint.

    `solver` is the LP solver's version, for a plan that needed it.
    """
    decides = {"mixture": mixture.fingerprint, "settings": settings.plain(), "solver": solver}
    return fingerprint("packing", **decides)


def build_packing(
    store: Store, pool: Pool, mixture: MixtureManifest, settings: packings.ResolvedPacking
) -> packings.PackingManifest:
    """Build a packing.

    One task plans it, since a file of spans is written and hashed from its start to its end.
    """
    plan = partial(_plan, store, mixture, settings)
    if settings.begin_block is None or settings.method == "single":
        return pool.map(plan, [None])[0]
    used = list(mixture.table(store).used.items())
    groups = grouped(used, [entry.tokens for _, entry in used], _SCAN_TASK_TOKENS)
    with scratch_folder(store) as scratch:
        find = partial(_find_token, store, settings.begin_block)
        addresses = shuffle(pool, store, f"{scratch}/addresses", np.dtype(np.int64), find, groups)
        return pool.map(plan, addresses.groups(1))[0]


def _find_token(
    store: Store, token: int, dealer: Dealer, shards: list[tuple[int, ShardEntry]]
) -> None:
    """Deal the addresses at which the token occurs, ascending, all to one group."""

    def addresses() -> Iterator[Integers]:
        for place, entry in shards:
            shard = Shard.open(store, entry)
            for start in range(0, entry.tokens, _SCAN_TOKENS):
                ids = shard.ids(start, min(start + _SCAN_TOKENS, entry.tokens))
                yield np.flatnonzero(ids == token) + (place << SHARD_BITS) + start

    dealer.deal_chunks((chunk, np.zeros_like(chunk)) for chunk in addresses() if len(chunk))


@dataclass(frozen=True)
class _Addresses:
    ascending: DiskArray

    def __contains__(self, address: Any) -> bool:
        places, at = range(len(self.ascending)), self.ascending.at
        return (place := bisect_left(places, address, key=at)) in places and at(place) == address


def _plan(
    store: Store,
    mixture: MixtureManifest,
    settings: packings.ResolvedPacking,
    begin_markers: Group | None,
) -> packings.PackingManifest:
    ledger, splits, packed = Ledger(), {}, {}
    occurrences = _Addresses(begin_markers.spill() if begin_markers else Spill(np.int64))
    markers = Markers(settings.begin_block, settings.separator, mixture.settings.end, occurrences)
    for split in mixture.details.splits:
        stream = mixture.stream(store, split)
        ledger.read += Amount(len(stream), stream.tokens)
        packed[split], facts = _pack(mixture, stream, settings, markers, ledger)
        if not len(packed[split]):
            size = "size" if split == "train" else "holdout"
            remedy = f"Lower `seq_len`, or raise the mixture's `{size}`"
            if settings.method == "whole":
                remedy = "Every document is too long. Raise `seq_len`, or change `overlong`"
            raise DataError(
                f"The {split} split has {stream.tokens:,} tokens in {len(stream):,} documents, "
                f"which make no {settings.method} block of {settings.seq_len:,}. {remedy}."
            )
        splits[split] = _described(packed[split], settings.seq_len, facts)
        ledger.written += Amount(0, splits[split].tokens)  # the method counted its documents
    needed_solver = any(described.solver for described in splits.values())
    solver = installed_version("highspy") if needed_solver else None
    manifest = packings.PackingManifest(
        fingerprint=packing_fingerprint(mixture, settings, solver),
        settings=settings,
        needs=[mixture.folder],
        ledger=ledger,
        details=packings.PackingDetails(splits),
    )
    # Weights in another unit say nothing of blocks.
    if (distance := splits["train"].deviation or 0) >= 1 and mixture.settings.unit == "tokens":
        manifest.findings.notes.append(
            f"The buckets' blocks are up to {distance:,.1f} blocks from their weights, so the "
            f"order follows the blocks at hand. `align: {settings.seq_len}` in the mixture, "
            "with no block markers, makes them agree."
        )
    for split, packed_split in packed.items():
        for name, array in (
            (f"{split}.spans", packed_split.spans),
            (f"{split}.bounds", packed_split.bounds),
        ):
            manifest.files[name] = array.save(store, f"{manifest.folder}/{name}", durable=True)
    return manifest


def _described(
    packed: blocks.DiskBlocks[Spill], seq_len: int, facts: dict[str, Any]
) -> packings.PackingSplit:
    tokens, padding, fill = 0, 0, np.zeros(_FILL_BINS, dtype=np.int64)
    for rows in packed:
        lengths = rows.lengths()
        tokens += int(lengths.sum())
        padding += int(rows.spans["length"][rows.spans["shard"] == PADDING].sum())
        fill += np.bincount((lengths * _FILL_BINS - 1) // seq_len, minlength=_FILL_BINS)
    efficiency = (tokens - padding) / (len(packed) * seq_len)
    return packings.PackingSplit(
        blocks=len(packed), tokens=tokens, efficiency=efficiency, fill=fill.tolist(), **facts
    )


def _pack(
    mixture: MixtureManifest,
    stream: DocumentStream,
    settings: packings.ResolvedPacking,
    markers: Markers,
    ledger: Ledger,
) -> _Packed:
    seq_len, documents = settings.seq_len, stream.stored
    match settings.method:
        case "concat":
            return blocks.spilled(methods.concatenate(documents, seq_len, markers, ledger)), {}
        case "single":
            # As in SAELens, a document's own begin marker stands in for the block's.
            begin = markers.begin_block if mixture.settings.begin is None else None
            parts = (methods.one_per_block(chunk, seq_len, begin, ledger) for chunk in documents)
            return blocks.spilled(parts), {}
        case "stratified":
            return _stratified(_shares(mixture, stream), documents, seq_len, markers, ledger)
    return _whole(stream, settings, ledger)


def _whole(stream: DocumentStream, settings: packings.ResolvedPacking, ledger: Ledger) -> _Packed:
    seq_len, multiple = settings.seq_len, settings.pad_multiple
    has_trained = partial(_has_trained, stream.table.bodies)
    spans, seats = Spill(SPAN), Spill(np.int64)
    for fitted in methods.fit(stream.stored, seq_len, settings.overlong, has_trained, ledger):
        spans.append(fitted)
        seats.append(taken := methods.seats(fitted, multiple))
        ledger.add("padding", Amount(0, int(taken.sum()) * multiple - int(fitted["length"].sum())))
    if not len(spans):
        return blocks.spilled([]), {}
    sizes, counts = histogram_on_disk(seats)
    limits, seed = (seq_len // multiple, settings.max_documents), derive_seed(settings.seed, "bins")
    problem = BinProblem.counted(checked_lengths(sizes, *limits), counts, *limits)
    plan, lower_bound, solver = plan_bins(problem, seed)
    bin_of = deal(seats, int(sizes[-1]), plan, seed)
    bin_of = bin_of if settings.shuffle else blocks.in_order_of_appearance(bin_of)
    filled = blocks.filled(spans, bin_of, multiple, settings.pad or 0)
    return filled, {"lower_bound": lower_bound, "solver": solver}


def _has_trained(bodies: Bodies, spans: Records) -> NDArray[np.bool_]:
    flags = [np.empty(0, dtype=np.bool_)]
    for rows in windows([Rows.of_documents(spans)], _SCAN_TOKENS):
        starts = starts_of(rows.spans["length"])[:-1]
        flags.append(np.maximum.reduceat(gather_mask(rows.spans, bodies), starts) > 0)
    return np.concatenate(flags)


def _shares(mixture: MixtureManifest, stream: DocumentStream) -> dict[tuple[int, str], Fraction]:
    """Return each bucket's share, by its index and name.

    A split with no weights has its own shares.
    """
    if mixture.is_weighted(stream.split):
        return {(n, b.name): Fraction(b.share) for n, b in enumerate(mixture.settings.buckets)}
    names, tokens = stream.table.bucket_names, Counter[int]()
    for documents in stream.stored:
        sums = sums_by(documents["bucket"], documents["length"], len(names)).tolist()
        tokens.update({place: sums[place] for place in dict.fromkeys(documents["bucket"].tolist())})
    return {
        (place, names[place]): Fraction(count, tokens.total()) for place, count in tokens.items()
    }


def _stratified(
    shares: dict[tuple[int, str], Fraction],
    documents: DiskArray,
    seq_len: int,
    markers: Markers,
    ledger: Ledger,
) -> _Packed:
    buckets, by_bucket = sorted_by(((chunk["bucket"], chunk) for chunk in documents), DOCUMENT)
    edge = partial(bisect_left, range(len(buckets)), key=buckets.at)
    counts = {name: 0 for _, name in shares}

    def concatenated() -> Iterator[Rows]:
        for place, name in shares:
            of_bucket = map(by_bucket.read, chunks(edge(place + 1) - edge(place), edge(place)))
            for rows in methods.concatenate(of_bucket, seq_len, markers, ledger):
                counts[name] += len(rows)
                yield rows

    if not len(apart := blocks.spilled(concatenated())):
        return apart, {}
    order, distance = methods.interleave([*counts.values()], [*shares.values()])
    reached = starts_of(np.array([*counts.values()]))[:-1]
    places = (sums_before(chunk, np.ones_like(chunk), reached) for chunk in order)
    facts = {"bucket_blocks": counts, "deviation": round(distance, 4)}
    return blocks.spilled(apart.taken(places)), facts

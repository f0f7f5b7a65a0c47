"""How a mixture with `after` sets aside the documents whose texts earlier stages have read.

The uses that `read/MIXTURE` recorded are shuffled by the hash of their text, as the documents are.
Each task then offers what is left of those documents in the rounds in which it is due.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tokassets.base.arrays import Records
from tokassets.base.errors import DataError
from tokassets.base.randomness import random_keys
from tokassets.compute.pool import Pool
from tokassets.compute.shuffle import Dealer, Group, range_of, shuffle
from tokassets.mixtures.job import MixJob, Screened
from tokassets.mixtures.left_out import MixingLedger
from tokassets.mixtures.manifest import sums_by
from tokassets.mixtures.match_keys import are_among, text_keys, without_match_keys
from tokassets.mixtures.settings import MAX_PASSES
from tokassets.mixtures.usage import USE, Coverage, UsageManifest
from tokassets.reading.origins import RowKeys
from tokassets.store.files import Store
from tokassets.store.manifest import FileRecord, read_listed


def shuffle_uses(
    job: MixJob, pool: Pool, readings: Sequence[UsageManifest], ranges: int
) -> list[Group]:
    files = [(one.folder, name, record) for one in readings for name, record in one.uses.items()]
    deal = partial(_deal_uses, job.store, ranges)
    return shuffle(pool, job.store, f"{job.scratch}/uses", USE, deal, files).groups(ranges)


def _deal_uses(
    store: Store, ranges: int, dealer: Dealer, file: tuple[str, str, FileRecord]
) -> None:
    uses = np.frombuffer(read_listed(store, *file), dtype=USE)
    dealer.deal(uses, range_of(uses["hash_high"], ranges))


def leave_by_use(
    job: MixJob,
    number: int,
    documents: Records,
    uses: Records,
    places: RowKeys,
    ledger: MixingLedger,
) -> Screened:
    """Write the documents of a range of hashes: the unread together, and the rest by round."""
    if not (len(uses) and (is_begun := are_among(text_keys(documents), text_keys(uses))).any()):
        return job.leave(f"sifted-{number}", documents, ledger)
    screened = job.leave(f"sifted-{number}", documents.compress(~is_begun), ledger)
    begun = without_match_keys(documents.compress(is_begun))
    least = [max(job.mixture.min_tokens, bucket.min_tokens) for bucket in job.demand.buckets]
    read = Coverage(begun, places.of(begun, begun["shard"]), uses, np.array(least))
    _offer(job, f"begun-{number}", begun, read, screened)
    return replace(screened, longest=int(documents["length"].max()))


def _offer(job: MixJob, name: str, documents: Records, read: Coverage, screened: Screened) -> None:
    """Add to `screened` what each round offers of documents whose texts were read before."""
    mixture, count, buckets = job.mixture, int(read.most.max()) + 1, job.buckets
    if count > MAX_PASSES + 1:
        raise DataError(
            f"By `after`, a document was read {count - 1:,} times, and a whole chain makes at most "
            f"{MAX_PASSES:,} passes. Check its `rows`."
        )
    cells = read.most * buckets + documents["bucket"]
    by_count = sums_by(cells, job.sizes(documents), count * buckets).reshape(count, buckets)
    sizes = np.cumsum(by_count[::-1], axis=0)[::-1]  # of those that were read at least n times
    is_cut = mixture.after is not None and mixture.after.partly_read != "skip"
    passes = max(bucket.most_passes for bucket in mixture.strata.values())
    for round, offered in read.offers(is_cut, passes, screened.ledger):
        if round % 2 == 0 and mixture.shuffle:
            offered["key"] = random_keys(offered["key"], offered["start"])
        left = job.leave(f"{name}-{round}", offered, job.ledger())
        screened.begun[round] = left.file
        if round % 2 == 0:
            sizes[round // 2 + 1] -= left.sizes
    screened.begun_sizes = sizes

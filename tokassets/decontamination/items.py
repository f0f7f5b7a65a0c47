"""A benchmark's index: its items as letters, which of those are their own, and seeds to find them.

A seed is the hash of 16 bytes of an item, with their place. An item has one at every `step` bytes
and a scan looks at every third, so it meets every shared run of 15 + 3 * `step` bytes.
"""

from array import array
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import orjson
import xxhash
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, starts_of
from tokassets.base.errors import DataError
from tokassets.decontamination.benchmark_rows import ItemsJob, item_rows, printed_documents
from tokassets.decontamination.letters import WEIGHTS, words_of
from tokassets.decontamination.manifest import TOO_SHORT, ItemsManifest, ListedFiles
from tokassets.decontamination.stems import Stems, telling_bytes
from tokassets.decontamination.whole_items import WHOLE_KEY, WholeItems, keys_of
from tokassets.store.manifest import Amount, record_of

MAX_ITEMS = 2_000_000
MAX_LETTER_BYTES = 400_000_000
LEAST_LETTERS = 32  # that a document must share with an item
LEAST_OWN_LETTERS = 16
LEAST_TELLING_LETTERS = 4  # outside quiz words, without which a question needs its options
SEED_BYTES = 16
SCAN_STEP = 3
LONGEST_STEP = 4
MARGIN = 32  # bytes of nothing at both ends of a text, so that looking around needs no test
STOCK_BYTES = 32  # a run this long is no item's own,
STOCK_ITEMS = 4  # if this many questions have it

ITEM = np.dtype(
    [
        ("start", "<i8"),  # in the index's text
        ("question", "<i8"),  # where that ends
        ("stop", "<i8"),
        ("row", "<i8"),
        ("file", "<u4"),
        ("step", "<u4"),  # between the seeds of its question
    ]
)
_STEP_CHANGES = (48, 160)  # a question with fewer letters of its own has more seeds
_MOST_PLACES = 16  # of one seed; what is in more tells nothing
_MOST_REPEATS = 8
_CHUNK = 1 << 21
_WINDOWS_AT_ONCE = 1 << 25
_ITEM_BITS = np.uint64(24)
_HALF = np.uint64(32)
_PRIMES = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)
Hashes = NDArray[np.uint64]


def hashes_of(text: bytes | NDArray[np.uint8], size: int, step: int = 1) -> Hashes:
    """Hash the `size` bytes from every `step`th byte. Only the high bits are well mixed."""
    words, count = words_of(text, 8), max(0, len(text) - size + 1)
    hashes: Hashes = words[:count:step] * _PRIMES[0]
    for offset in range(8, size, 8):
        hashes ^= hashes >> _HALF
        hashes += words[offset : offset + count : step]
        hashes *= _PRIMES[1]
    return hashes


def _bits(packed: NDArray[np.uint8], start: int, stop: int) -> NDArray[np.uint8]:
    return np.unpackbits(packed[start // 8 : stop // 8 + 1])[start % 8 :][: stop - start]


class ItemIndex:
    """The index of one benchmark.

    Its files are mapped, so the workers of one machine share them.
    """

    def __init__(self, files: ListedFiles) -> None:
        self.content = files.mapped("index.text")
        self.text = np.frombuffer(self.content, np.uint8)
        self.items = np.frombuffer(files.mapped("index.items"), ITEM)
        self.starts = self.items["start"].copy()
        self._own = np.frombuffer(files.mapped("index.own"), np.uint8)
        self._telling = np.frombuffer(files.mapped("index.telling"), np.uint8)
        self.whole = WholeItems(np.frombuffer(files.mapped("index.whole"), WHOLE_KEY))
        self._seeds = np.frombuffer(files.mapped("index.seeds"), np.uint64)
        bits = min(27, max(16, len(self._seeds).bit_length() + 5))
        self._shift = np.uint64(64 - bits)
        self._may_have = np.zeros(1 << bits, np.bool_)
        for start in range(0, len(self._seeds), _CHUNK):
            self._may_have[self._seeds[start : start + _CHUNK] >> self._shift] = True

    def weights(self, item: int) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """Return what each of its bytes counts for: among all its letters, and among its own."""
        start, _, stop, *_ = self.items[item].tolist()
        weights = WEIGHTS[self.text[start:stop]]
        return weights, weights * _bits(self._own, start, stop)

    def telling(self, item: int) -> NDArray[np.uint8]:
        """Return for each of its bytes whether it is outside the words that any quiz has."""
        start, _, stop, *_ = self.items[item].tolist()
        return _bits(self._telling, start, stop)

    def look_up(self, hashes: Hashes, edges: Integers) -> tuple[Integers, Integers]:
        """Return each seed that has one of the hashes: which hash, and its position in `text`.

        Between two `edges`, only the first few of equal hashes count.
        """
        which = np.flatnonzero(self._may_have.take((hashes >> self._shift).view(np.int64)))
        which = which[np.argsort(hashes[which], kind="stable")]  # and the seeds are read in order
        earlier, later = which[:-_MOST_REPEATS], which[_MOST_REPEATS:]
        at = np.flatnonzero(hashes[earlier] == hashes[later])
        at = at[edges.searchsorted(earlier[at], "right") == edges.searchsorted(later[at], "right")]
        which = np.delete(which, at + _MOST_REPEATS)
        keys = hashes[which] >> _HALF << _HALF
        at, pairs = self._seeds.searchsorted(keys), [(which[:0], which[:0])]
        while len(at) and len(self._seeds):
            seeds = self._seeds.take(at, mode="clip") ^ keys
            is_same = (seeds >> _HALF == 0) & (at < len(self._seeds))
            which, keys, at = which[is_same], keys[is_same], at[is_same] + 1
            pairs.append((which, seeds[is_same].view(np.int64)))
        return np.concatenate([w for w, _ in pairs]), np.concatenate([p for _, p in pairs])


index_of = lru_cache(64)(ItemIndex)


class _DistinctItems(NamedTuple):
    """The distinct items of a benchmark."""

    text: NDArray[np.uint8]  # their letters, end to end
    telling: NDArray[np.uint8]  # a bit for each byte of it
    items: NDArray[np.void]
    part_ends: Integers
    questions: Integers  # of each item; the options of one question have the same


def _gather(job: ItemsJob, manifest: ItemsManifest) -> _DistinctItems:
    text, telling, seen, copies = bytearray(MARGIN), bytearray(MARGIN), set[int](), 0
    places, part_ends, stems = array("q"), array("q"), Stems()
    for file, row, parts, spelt in item_rows(job, manifest):
        letters = b"".join(spelt)
        if (digest := xxhash.xxh3_128_intdigest(letters)) in seen and len(letters) >= LEAST_LETTERS:
            copies += 1
            continue
        seen.add(digest)
        places.extend((len(text), len(text) + len(letters), row, file))
        stems.add(parts)
        for part, part_letters in zip(parts, spelt, strict=True):
            text += part_letters
            telling += telling_bytes(part, part_letters)
            part_ends.append(len(text))
        if len(stems) > MAX_ITEMS or len(text) > MAX_LETTER_BYTES + MARGIN:
            raise DataError(
                f"A benchmark has at most {MAX_ITEMS:,} items and {MAX_LETTER_BYTES:,} bytes of "
                "letters. Divide it among several sources, or use `exclude` for whole texts."
            )
    manifest.ledger.drop("duplicate", Amount(copies))
    items = np.zeros(len(stems), ITEM)
    for column, name in enumerate(("start", "stop", "row", "file")):
        items[name] = np.asarray(places)[column::4]
    text += bytes(MARGIN)
    return _DistinctItems(
        np.frombuffer(text, np.uint8),
        np.packbits(np.frombuffer(telling, np.uint8)),
        items,
        np.asarray(part_ends),
        stems.question_numbers(),
    )


def _chunks(items: NDArray[np.void]) -> Iterator[tuple[slice, int, int]]:
    """Yield runs of items with a few MB of letters, each with where those start and stop."""
    firsts = np.flatnonzero(np.diff(items["start"] // _CHUNK, prepend=-1)).tolist()
    for first, last in pairwise([*firsts, len(items)]):
        yield slice(first, last), int(items["start"][first]), int(items["stop"][last - 1])


def _per_byte(items: NDArray[np.void], values: NDArray[Any]) -> NDArray[Any]:
    return np.repeat(values, items["stop"] - items["start"])


def _own_bytes(gathered: _DistinctItems) -> NDArray[np.uint8]:
    """Return a bit a byte: whether it is outside every stock run. Windows are sorted in shares."""
    text, items, questions = gathered.text, gathered.items, gathered.questions.astype(np.uint64)
    is_own, shares = np.ones(len(text), np.bool_), -(-len(text) // _WINDOWS_AT_ONCE)
    ends = np.append(items["stop"][:-1], len(text))

    def windows(share: int) -> Iterator[tuple[Integers, Hashes]]:
        """Yield the windows' positions, and keys that hold their hashes above their questions."""
        for chunk, start, stop in _chunks(items):
            hashes = hashes_of(text[start:stop], STOCK_BYTES)
            low, high = (np.uint64((2**64 - 1) * n // shares) for n in (share, share + 1))
            low, high = low >> _HALF << _HALF, high >> _HALF << _HALF
            places = np.flatnonzero(hashes - low < high - low)
            item = chunk.start + ends[chunk].searchsorted(start + places, "right")
            is_inside = start + places + STOCK_BYTES <= ends[item]
            keys = hashes[places] >> _ITEM_BITS << _ITEM_BITS | questions[item]
            yield start + places[is_inside], keys[is_inside]

    for share in range(shares):
        distinct = [np.sort(keys) for _, keys in windows(share)]
        distinct = [keys[np.append(keys[1:] != keys[:-1], True)[: len(keys)]] for keys in distinct]
        hashes = np.concatenate(distinct)
        distinct.clear()
        hashes >>= _ITEM_BITS
        hashes.sort()
        stock = _repeated(hashes, STOCK_ITEMS, np.uint64(0))
        for places, keys in windows(share) if len(stock) else ():
            shared = places[_is_among(keys >> _ITEM_BITS, stock)]
            for offset in range(STOCK_BYTES):
                is_own[shared + offset] = False
    return np.packbits(is_own)


def _repeated(keys: Hashes, times: int, shift: np.uint64) -> Hashes:
    """Return the high bits that so many of the sorted keys have."""
    repeats = [keys[:0]]
    for start in range(0, len(keys), _CHUNK):
        some = keys[start : start + _CHUNK + times - 1] >> shift
        repeats.append(np.unique(some[times - 1 :][some[times - 1 :] == some[: 1 - times]]))
    return np.unique(np.concatenate(repeats))


def _is_among(keys: Hashes, known: Hashes) -> NDArray[np.bool_]:
    """Say which keys are among `known`, which is sorted."""
    may_be = np.zeros(1 << 22, np.bool_)
    may_be[known % len(may_be)] = True
    among: NDArray[np.bool_] = may_be[keys % len(may_be)]
    among[among] = known.take(known.searchsorted(keys[among]), mode="clip") == keys[among]
    return among


def _seed(gathered: _DistinctItems, own_bits: NDArray[np.uint8]) -> Hashes:
    """Set each item's `question` and `step`, and return the sorted seeds.

    The question ends with the first part that gives it enough letters to be judged.
    """
    text, telling, items, part_ends, _ = gathered
    seeds = array("Q")
    for chunk, start, stop in _chunks(items):
        some, weights = items[chunk], WEIGHTS[text[start:stop]]
        is_own = _bits(own_bits, start, stop)
        sums, own_sums = starts_of(weights), starts_of(weights * is_own)
        told = starts_of(weights * is_own * _bits(telling, start, stop))
        begins = some["start"] - start
        enough = start + np.maximum(
            sums.searchsorted(sums[begins] + LEAST_LETTERS),
            told.searchsorted(told[begins] + LEAST_TELLING_LETTERS),
        )
        is_long = enough <= some["stop"]
        some["question"] = some["start"]
        some["question"][is_long] = part_ends[part_ends.searchsorted(enough[is_long])]
        letters = own_sums[some["question"] - start] - own_sums[begins]
        some["step"] = LONGEST_STEP >> (2 - np.digitize(letters, _STEP_CHANGES))
        places = np.arange(start, stop)
        in_question = places + SEED_BYTES <= _per_byte(some, some["question"])
        steps = np.where(in_question, _per_byte(some, some["step"]), LONGEST_STEP)
        is_seed = (places & (steps - 1) == 0) & _per_byte(some, is_long)
        is_seed &= places + SEED_BYTES <= _per_byte(some, some["stop"])
        at = np.flatnonzero(is_seed)
        is_sparse = _per_byte(some, letters < LEAST_OWN_LETTERS) & in_question
        has_own = own_sums[at + SEED_BYTES] > own_sums[at]
        at = at[(is_own[at + SEED_BYTES // 2] > 0) | (is_sparse[at] & has_own)]
        hashes = hashes_of(text[start:stop], SEED_BYTES)[at]
        seeds.frombytes((hashes >> _HALF << _HALF | (start + at).astype(np.uint64)).tobytes())
    keys = np.asarray(seeds, np.uint64)
    keys.sort()
    return keys


def _uncrowded(seeds: Hashes, items: NDArray[np.void]) -> tuple[Hashes, NDArray[np.bool_]]:
    """Return the seeds less the commonest, and which items' questions a scan is still sure to
    meet.
    """
    crowded, kept = _repeated(seeds, _MOST_PLACES + 1, _HALF), 0
    starts, phases = items["start"].copy(), np.zeros((len(items), SCAN_STEP), np.bool_)
    for start in range(0, len(seeds), _CHUNK):
        some = seeds[start : start + _CHUNK]
        some = some[~_is_among(some >> _HALF, crowded)]
        places = np.sort(some.astype(np.uint32)).astype(np.int64)
        item = starts.searchsorted(places, "right") - 1
        in_question = places + SEED_BYTES <= items["question"][item]
        phases[item[in_question], places[in_question] % SCAN_STEP] = True
        seeds[kept : kept + len(some)] = some
        kept += len(some)
    return seeds[:kept], np.logical_and.reduce(phases, axis=1)


def _whole_keys(
    job: ItemsJob, gathered: _DistinctItems, is_short: NDArray[np.bool_]
) -> NDArray[Any]:
    """Return the keys by which a document is known to be one of the short items."""
    items, keys = gathered.items, list[tuple[int, int, int]]()
    rows = items[is_short][["file", "row"]].tolist()
    short = dict(zip(rows, np.flatnonzero(is_short).tolist(), strict=True))
    for file, row, document in printed_documents(job) if short else ():
        if (item := short.get((file, row))) is not None:
            letters = gathered.text[items["start"][item] : items["stop"][item]].tobytes()
            keys += keys_of(item, letters, document)
    return np.array(keys, WHOLE_KEY)


def index_items(job: ItemsJob, manifest: ItemsManifest) -> ItemsManifest:
    """Write the object's files, and return its manifest with them and its ledger."""
    gathered = _gather(job, manifest)
    items, own_bits = gathered.items, _own_bytes(gathered)
    seeds, is_sure = _uncrowded(_seed(gathered, own_bits), items)
    items["step"][~is_sure] = 0
    paths = manifest.details.paths
    short = (
        orjson.dumps({"file": paths[file], "row": row}) + b"\n"
        for file, row in items[~is_sure][["file", "row"]].tolist()
    )
    manifest.put(job.store, TOO_SHORT, b"".join(short))
    contents = {"text": gathered.text, "items": items, "own": own_bits, "seeds": seeds}
    contents |= {"telling": gathered.telling, "whole": _whole_keys(job, gathered, ~is_sure)}
    for name, content in contents.items():
        with job.store.writing(f"{manifest.folder}/index.{name}") as file:
            file.write_bytes(content.view(np.uint8).data)
            manifest.files[f"index.{name}"] = record_of(file)
    counts = Counter(is_sure.tolist())
    manifest.ledger.written = Amount(counts[True])
    manifest.ledger.drop("too_short", Amount(counts[False]))
    return manifest

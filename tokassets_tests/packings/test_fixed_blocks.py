"""`concat`, `single` and `stratified`, against SAELens and against the weights."""

import json
import random
from fractions import Fraction
from itertools import chain
from pathlib import Path

import pytest

from tokassets.base.errors import DataError
from tokassets.packings.interleaving import interleave
from tokassets.store.manifest import Amount
from tokassets_tests.mixtures.pools import buckets, documents, mix

VECTORS = json.loads((Path(__file__).parent / "data/saelens_vectors.json").read_text())
CASES = VECTORS["concat_and_batch_sequences"]


def our_blocks(folder, case, end=None):
    rows = [row for row in case["documents"] if row]
    begin = case["begin_sequence_token_id"]
    mixture = mix(folder, {"a": rows}, piece=3, begin=begin, end=end, shuffle=False)
    try:
        packing = mixture.pack(
            case["context_size"],
            "single" if case["disable_concat_sequences"] else "concat",
            begin_block=case["begin_batch_token_id"],
            separator=case["sequence_separator_token_id"],
            shuffle=False,
        )
    except DataError as error:
        assert "which make no" in str(error)
        return []
    return [list(block) for block in packing.ids()]


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_blocks_equal_those_recorded_from_saelens(tmp_path, case):
    assert our_blocks(tmp_path, case) == case["blocks"]


@pytest.mark.slow
def test_blocks_equal_those_of_saelens_on_random_cases(tmp_path):
    import torch
    from sae_lens.tokenization_and_batching import concat_and_batch_sequences

    rng, ids = random.Random(0), [0, 1, 2, 70_000]
    for number in range(250):
        rows = [rng.choices(ids, k=rng.randint(n == 0, 12)) for n in range(rng.randint(1, 7))]
        begin_block, begin, separator, end = (rng.choice([None, None, *ids]) for _ in range(4))
        settings = {
            "context_size": rng.randint(1 if begin_block is None else 2, 8),
            "begin_batch_token_id": begin_block,
            "begin_sequence_token_id": begin,
            "sequence_separator_token_id": separator,
            "disable_concat_sequences": rng.random() < 0.25,
        }
        ended = (torch.tensor(row + [end] * bool(row and end is not None)).long() for row in rows)
        expected = [block.tolist() for block in concat_and_batch_sequences(ended, **settings)]
        case = settings | {"documents": rows}
        assert our_blocks(tmp_path / str(number), case, end) == expected, (case, end)


def test_one_tail_is_lost_for_a_whole_split_and_counted(tmp_path):
    mixture = mix(tmp_path, {"a": documents(0, range(2, 42))}, piece=7, chunk=9, end=1)
    stream, packing = [*chain(*mixture.ids())], mixture.pack(64, shuffle=False)
    assert len(stream) == 900
    assert [*chain(*packing.ids())] == stream[:896]
    assert packing.manifest.ledger.dropped["tail"].tokens == 4
    assert packing.ids(epoch=1) == packing.ids()


def test_each_seed_and_epoch_orders_the_same_blocks_anew(tmp_path):
    mixture = mix(tmp_path, {"a": documents(0, range(2, 42))}, holdout=100)
    packing = mixture.pack(16)
    orders = [packing.ids(), packing.ids(epoch=1), packing.ids(epoch=2**40)]
    orders += [mixture.pack(16, seed=1).ids(), mixture.pack(16, shuffle=False).ids()]
    assert len({tuple(order) for order in orders}) == 5
    assert all(sorted(order) == sorted(orders[0]) for order in orders)
    assert packing.ids("validation", epoch=1) == packing.ids("validation")


def test_single_counts_what_it_cuts_and_leaves_out(tmp_path):
    packing = mix(tmp_path, {"a": documents(0, [2, 3, 9])}).pack(4, "single", begin_block=7)
    assert sorted(packing.ids()) == [(7, 0, 101, 101), (7, 0, 102, 102)]
    dropped = {"shorter_than_block": Amount(1, 2), "truncated": Amount(0, 6)}
    assert packing.manifest.ledger.dropped == dropped


def furthest(order, weights):
    seen, worst = [0] * len(weights), 0
    for step, bucket in enumerate(order, 1):
        seen[bucket] += 1
        gaps = (abs(n * sum(weights) - step * w) for n, w in zip(seen, weights, strict=True))
        worst = max(worst, *gaps)
    return Fraction(worst, sum(weights))


def largest_remainder(weights, total):
    counts = [total * weight // sum(weights) for weight in weights]
    ranked = sorted(range(len(weights)), key=lambda n: -(total * weights[n] % sum(weights)))
    return [n + (place in ranked[: total - sum(counts)]) for place, n in enumerate(counts)]


def is_possible(counts, weights):
    """Whether any order of these blocks stays within one block of the weights."""
    states = {(0,) * len(counts)}
    for step in range(1, sum(counts) + 1):
        grown = {(*s[:n], s[n] + 1, *s[n + 1 :]) for s in states for n in range(len(counts))}
        states = {
            state
            for state in grown
            if all(
                n <= most and abs(n * sum(weights) - step * weight) < sum(weights)
                for n, most, weight in zip(state, counts, weights, strict=True)
            )
        }
    return bool(states)


def test_the_order_of_buckets_is_within_one_block_wherever_any_order_is():
    rng = random.Random(0)
    cases = [([44, 44, 3, 3, 3, 3], 10)]  # both heavy buckets are rounded up at the last step
    for _ in range(300):
        weights = [rng.choice([1, 2, 3, rng.randint(1, 60)]) for _ in range(rng.randint(1, 7))]
        cases.append((weights, rng.randint(1, 80)))
    for weights, total in cases:
        counts = largest_remainder(weights, total)
        order, reported = interleave(counts, [Fraction(w, sum(weights)) for w in weights])
        order = order.read(slice(None))
        assert [order.tolist().count(n) for n in range(len(counts))] == counts
        distance = furthest(order.tolist(), weights)
        assert reported == pytest.approx(float(distance))
        assert distance < 1 or not is_possible(counts, weights), (weights, total)
        assert distance < 1.5


WEIGHTS = dict(zip("abcdefg", [25, 20, 25, 15, 10, 3, 2], strict=True))


def seven_pools():
    """A token's thousands give its bucket."""
    rng = random.Random(0)
    return {
        name: [[1000 * place + n] * rng.randint(2, 50) for n in range(100)]
        for place, name in enumerate(WEIGHTS)
    }


def test_stratified_blocks_have_one_bucket_keep_the_weights_and_with_align_drop_nothing(tmp_path):
    mixture = mix(tmp_path, seven_pools(), buckets=buckets(**WEIGHTS), size=4200, align=32)
    packing = mixture.pack(32, "stratified")
    assert not packing.manifest.ledger.dropped
    assert not packing.manifest.findings.notes
    epochs = [packing.ids(epoch=epoch) for epoch in range(3)]
    assert len({tuple(blocks) for blocks in epochs}) == 3
    for blocks in epochs:
        assert sorted(chain(*blocks)) == sorted(chain(*mixture.ids()))
        assert all(len(b) == 32 and len({id_ // 1000 for id_ in b}) == 1 for b in blocks)
        assert furthest([block[0] // 1000 for block in blocks], [*WEIGHTS.values()]) < 1


def test_stratified_with_markers_is_concat_within_each_bucket(tmp_path):
    pools, markers = seven_pools(), {"begin_block": 9001, "separator": 9002, "shuffle": False}
    mixture = mix(tmp_path, pools, buckets=buckets(a=2, b=1), size=900)
    blocks = mixture.pack(16, "stratified", **markers).ids()
    for place in range(2):
        own = [row for row in mixture.ids() if row[0] // 1000 == place]
        expected = mix(tmp_path, {"own": own}, shuffle=False).pack(16, **markers).ids()
        assert [block for block in blocks if block[1] // 1000 == place] == expected


def test_blocks_that_cannot_follow_the_weights_are_all_kept(tmp_path):
    pools = {"a": documents(0, [8] * 10), "b": documents(1, [32] * 10)}
    packing = mix(tmp_path, pools, buckets=buckets(a=1, b=1), unit="documents").pack(
        8, "stratified"
    )
    assert packing.facts().bucket_blocks == {"a": 10, "b": 40}
    assert (packing.facts().deviation, packing.manifest.findings.notes) == (15, [])


def test_blocks_that_miss_weights_in_tokens_point_to_align(tmp_path):
    pools = {"a": documents(0, [2] * 40), "b": documents(1, [40] * 2)}
    packing = mix(tmp_path, pools, buckets=buckets(a=1, b=1)).pack(8, "stratified", separator=9)
    assert packing.facts().bucket_blocks == {"a": 13, "b": 10}
    assert "1.5 blocks from their weights" in packing.manifest.findings.notes[0]

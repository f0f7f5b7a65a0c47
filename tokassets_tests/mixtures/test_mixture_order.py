"""Selection and order, on documents given as ids."""

import random
from collections import Counter
from fractions import Fraction
from itertools import accumulate

import numpy as np
import pytest

from tokassets.base.errors import DataError
from tokassets.mixtures import selection
from tokassets.mixtures.closing import choose
from tokassets.mixtures.settings import Mixture
from tokassets.store.manifest import Amount
from tokassets_tests.mixtures.pools import apportion, buckets, documents, mix


def three_pools(seed, count=120):
    rng = random.Random(seed)
    return {
        name: documents(label, [rng.randint(2, longest) for _ in range(count)])
        for label, (name, longest) in enumerate({"a": 30, "b": 90, "c": 12}.items())
    }


def tokens_by_label(rows):
    return [sum(len(row) for row in rows if row[0] == label) for label in range(3)]


def best_sum(sizes, target):
    sums = {0}
    for size in sizes:
        sums |= {total + size for total in sums if total + size <= target}
    return max(sums)


def test_closing_finds_the_best_sum_of_a_small_pool():
    rng = random.Random(0)
    for _ in range(500):
        step = rng.choice([1, 1, 7])
        sizes = [step * rng.randint(1, 60) for _ in range(rng.randint(1, 12))]
        target = rng.randint(0, sum(sizes))
        assert np.array(sizes)[choose(np.array(sizes), target)].sum() == best_sum(sizes, target)


@pytest.mark.parametrize("place", [0, 2500, 4999])
def test_closing_finds_the_one_odd_document_far_from_the_cut(place):
    sizes = np.full(5000, 10)
    sizes[place] = 13
    for target in (10_003, 10_000):
        assert sizes[choose(sizes, target)].sum() == target


@pytest.mark.parametrize("seed", range(20))
def test_a_target_is_met_if_it_can_be_and_a_miss_is_reported(tmp_path, seed):
    rng = random.Random(seed)
    lengths = [rng.randint(5, 60) for _ in range(rng.randint(2, 7))]
    passes = rng.choice([1, 3])
    size = rng.randint(max(lengths), passes * sum(lengths))
    pools = {"a": documents(0, lengths)}
    built = mix(tmp_path, pools, buckets=buckets(passes, a=1), size=size, seed=seed)
    needed = -(-size // sum(lengths))
    rows, best = built.ids(), best_sum(lengths * needed, size)
    assert sum(map(len, rows)) == best
    assert max(Counter(rows).values()) <= needed
    assert built.facts().buckets["a"].miss == size - best


def test_targets_sum_to_the_budget_and_are_within_one_step_of_the_weights():
    rng = random.Random(1)
    for _ in range(200):
        weights = {f"b{n}": rng.randint(1, 999) for n in range(rng.randint(1, 9))}
        size, align = rng.randint(1, 10 ** rng.randint(1, 13)), rng.choice([1, 3, 8192])
        targets = apportion(Mixture(buckets=buckets(**weights), align=align), size)
        total = sum(targets.values())
        assert size <= total < size + align
        for name, weight in weights.items():
            assert targets[name] % align == 0
            assert abs(targets[name] - Fraction(total * weight, sum(weights.values()))) < align


@pytest.mark.parametrize("seed", range(6))
def test_every_prefix_of_every_epoch_holds_the_weights(tmp_path, seed):
    rng = random.Random(seed)
    weights = {name: rng.randint(1, 10) for name in "abc"}
    size = 150 * sum(weights.values())
    built = mix(tmp_path, three_pools(seed), buckets=buckets(4, **weights), size=size, seed=seed)
    first, second = built.ids(), built.ids(epoch=1)
    assert first != second
    assert sorted(first) == sorted(second)
    assert tokens_by_label(first) == [150 * weight for weight in weights.values()]
    longest = max(map(len, first))
    for rows in (first, second):
        seen = [0, 0, 0]
        for row in rows:
            seen[row[0]] += len(row)
            for own, weight in zip(seen, weights.values(), strict=True):
                share = Fraction(weight, sum(weights.values()))
                assert abs(own - share * sum(seen)) <= longest * (1 + share) / 2


def test_weights_count_tokens_and_not_documents(tmp_path):
    pools = {"a": documents(0, [400] * 60), "b": documents(1, [4000] * 60)}
    assert tokens_by_label(mix(tmp_path, pools, buckets=buckets(a=1, b=1)).ids()) == [
        24_000,
        24_000,
        0,
    ]


def test_upsampling_is_whole_passes_then_part_of_one(tmp_path):
    pool = three_pools(2)["a"]
    supply = sum(map(len, pool))
    built = mix(tmp_path, {"a": pool}, buckets=buckets(3, a=1), size=2 * supply + 500)
    rows, n = built.ids(), len(pool)
    assert sorted(rows[:n]) == sorted(rows[n : 2 * n]) == sorted(pool)
    assert rows[:n] != rows[n : 2 * n]
    assert len(set(rows[2 * n :])) == len(rows) - 2 * n
    assert built.manifest.ledger.added["repeated"] == Amount(len(rows) - n, supply + 500)


def test_a_smaller_mixture_is_part_of_a_larger_with_the_same_validation(tmp_path):
    pools, shared = three_pools(3, 400), {"buckets": buckets(a=2, b=5, c=1), "holdout": 800}
    small, large = (mix(tmp_path, pools, size=size, **shared) for size in (3000, 12_000))
    reseeded = mix(tmp_path, pools, size=3000, seed=9, **shared)
    assert small.ids("validation") == large.ids("validation") == reseeded.ids("validation")
    assert tokens_by_label(small.ids("validation")) == [200, 500, 100]
    assert set(small.ids()) != set(reseeded.ids())
    assert set(small.ids()) <= set(large.ids())


@pytest.mark.parametrize("dedup", [False, True])
def test_no_held_out_text_is_trained_on_in_any_bucket_or_pass(tmp_path, dedup):
    own = three_pools(4, 60)
    pools = {"a": own["a"] * 2 + own["c"], "b": own["b"] + own["a"], "c": own["c"]}
    weighted = buckets(5, a=1, b=1)
    weighted["b"]["sources"].append("c")
    built = mix(tmp_path, pools, buckets=weighted, holdout=600, dedup=dedup, chunk=50)
    train, held = built.ids(), built.ids("validation")
    assert sum(map(len, held)) == 600
    assert max(Counter(train).values()) >= 5
    assert not set(train) & set(held)
    assert ("copy_of_holdout" in built.manifest.ledger.dropped) is not dedup


@pytest.mark.parametrize(
    "settings",
    [
        {"size": 2500},
        {"size": 7000, "dedup": True, "holdout": 300},
        {"size": 5001, "holdout": 200, "shuffle": False},
        {"size": 200, "unit": "documents", "min_tokens": 4, "max_tokens": 60},
    ],
)
def test_the_order_depends_on_neither_chunks_nor_pieces(tmp_path, monkeypatch, settings):
    monkeypatch.setattr(selection, "_REACH", 20)  # so that closing sees only part of a bucket
    pools = three_pools(5, 90)
    pools["b"] += pools["a"][:30]
    settings = settings | {"buckets": buckets(5, a=3, b=2, c=1), "begin": 1, "end": 9}
    whole = mix(tmp_path / "whole", pools, **settings)
    for chunk, piece, segment in [(23, 1000, 8192), (41, 37, 5)]:
        monkeypatch.setattr(selection, "_SEGMENT_ROWS", (segment, segment))
        cut = mix(tmp_path / str(chunk), pools, chunk=chunk, piece=piece, **settings)
        assert cut.manifest.ledger == whole.manifest.ledger
        for split in whole.manifest.details.splits:
            assert cut.ids(split) == whole.ids(split)
            assert cut.facts(split).buckets == whole.facts(split).buckets


def test_a_chunk_of_one_leaves_empty_files_that_read_as_nothing(tmp_path):
    pools = {"a": documents(0, [500, 2, 2, 2, 3])}
    built = mix(tmp_path / "cut", pools, chunk=1)
    assert 0 in [file.documents for file in built.facts().files]
    assert built.ids() == mix(tmp_path / "whole", pools).ids()


@pytest.mark.parametrize("chunk", [1, 4])
def test_slices_start_at_whole_documents_across_files(tmp_path, chunk):
    built = mix(tmp_path, {"a": documents(0, [90, 2, 7, 2, 3, 40, 5, 5, 11])}, chunk=chunk)
    starts = [0, *accumulate(map(len, built.ids()))]
    stream = built.manifest.stream(built.store)
    for token in range(starts[-1] + 1):
        expected = next((row, start) for row, start in enumerate(starts) if start >= token)
        assert stream.boundary(token) == expected


def test_closing_is_exact_among_long_documents():
    rng = np.random.default_rng(0)
    for mean in (6, 8, 10):
        sizes = np.ceil(rng.lognormal(mean, 1.2, 3000)).astype(np.int64)
        for target in rng.integers(sizes.sum() // 10, sizes.sum() * 0.9, 10).tolist():
            assert sizes[choose(sizes, target)].sum() == target


def test_a_bucket_too_light_for_one_token_gives_nothing(tmp_path):
    built = mix(tmp_path, three_pools(6), buckets=buckets(a=10**6, b=1), size=300, holdout=50)
    assert tokens_by_label(built.ids()) == [300, 0, 0]
    assert tokens_by_label(built.ids("validation")) == [50, 0, 0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": 45}, r"needs 45 tokens and has 20, so `max_passes: 3`.*lower `size` to 20"),
        ({"size": 9}, r"No whole document fits a size of 9\. Raise `size`"),
        ({"align": 21}, "lower `align`"),
        ({"align": 6, "holdout": 12}, r"No whole document fits a size of 6\. Lower `align`"),
        ({"holdout": 21}, "holdout needs 21 tokens of bucket 'all', whose distinct texts have 20"),
        ({"holdout": 5}, "No whole document fits a holdout of 5"),
        ({"holdout": 20}, "no tokens left after the holdout"),
        ({"min_tokens": 11}, "no tokens left"),
    ],
)
def test_what_cannot_be_met_is_refused_and_leaves_nothing(tmp_path, settings, message):
    with pytest.raises(DataError, match=f"(?i){message}"):
        mix(tmp_path, {"a": documents(0, [10, 10])}, **settings)
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert [file.suffix for file in files] == [".shard"]

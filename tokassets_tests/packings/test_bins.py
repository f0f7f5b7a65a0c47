import subprocess
import sys

import numpy as np
import pytest
import xxhash

import tokassets
from tokassets.base.randomness import random_keys
from tokassets.packings.bins.greedy import best_fit_decreasing
from tokassets.packings.bins.packer import order_by, pack_lengths, repack
from tokassets.packings.bins.problem import BinProblem, count_bins
from tokassets.packings.bins.solver import refine

SYNTHETIC = {
    "openhermes": (lambda rng, n: rng.lognormal(5.762, 0.72, n), 8, 4096),
    "hard": (lambda rng, n: rng.gamma(6, 4096 / 18, n), 16, 4096),
    "long": (lambda rng, n: rng.lognormal(8.6, 1.3, n), 16, 131072),
}


def synthetic(name, samples):
    draw, shortest, capacity = SYNTHETIC[name]
    lengths = draw(np.random.default_rng(0), samples)
    return np.clip(lengths, shortest, capacity).astype(np.int64), capacity


def random_case(seed, most_samples):
    rng = np.random.default_rng(seed)
    capacity = int(rng.choice([1, 7, 20, 60, 100, 5000, 10**7 + 1]))
    low, high = [(0, 1), (0, 0.3), (0.2, 0.5), (0.25, 0.7), (0, 0.05)][rng.integers(5)]
    shares = rng.uniform(low, high, rng.integers(1, most_samples + 1))
    lengths = np.ceil(shares * capacity).astype(np.int64)
    return lengths, capacity, [None, None, None, 1, 2, 3, 5, 20][rng.integers(8)]


def assert_valid(lengths, bin_of, bins, capacity, max_documents=None):
    held = np.bincount(bin_of)
    assert len(held) == bins
    assert 1 <= held.min() <= held.max() <= (max_documents or len(lengths))
    assert np.bincount(bin_of, weights=lengths).max() <= capacity


def plain_best_fit(lengths, capacity, max_documents):
    bins = []
    for length in sorted(lengths.tolist(), reverse=True):
        fitting = [b for b in bins if sum(b) + length <= capacity and len(b) != max_documents]
        if fitting:
            max(fitting, key=sum).append(length)
        else:
            bins.append([length])
    return len(bins)


def optimum(lengths, capacity, max_documents):
    def fewest(left, bins, best):
        if len(bins) >= best or not left:
            return min(best, len(bins))
        for place, held in enumerate([*bins, []]):
            if sum(held) + left[0] <= capacity and len(held) != max_documents:
                best = fewest(left[1:], [*bins[:place], [*held, left[0]], *bins[place + 1 :]], best)
        return best

    return fewest(sorted(lengths.tolist(), reverse=True), [], len(lengths))


def repeated_pairs(before, after):
    def pairs(labels):
        counts = np.unique(labels, return_counts=True)[1]
        return counts @ (counts - 1)

    return pairs(before * len(before) + after) / pairs(before)


def test_a_list_packs_through_the_public_name():
    packing = tokassets.pack_lengths([6, 5, 4, 3, 2], 10)
    assert (packing.bins, packing.lower_bound, packing.solver) == (2, 2, None)
    assert packing.bin_of.tolist() in ([0, 1, 0, 1, 1], [1, 0, 1, 0, 0])


def test_no_samples_need_no_bins():
    packing = pack_lengths([], 10)
    assert (packing.bins, packing.lower_bound, packing.bin_of.tolist()) == (0, 0, [])
    assert repack([], [], 10, seed=1).tolist() == []


def test_narrow_integers_and_huge_limits_do_not_overflow():
    assert pack_lengths(np.full(9, 200, dtype=np.uint8), np.int16(600)).bins == 3
    assert pack_lengths([3, 4], 10**30, seed=-(10**30), max_documents=10**30).bins == 1
    assert pack_lengths([2**55, 2**55, 1], 2**55 + 1).bins == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([3, 11], 10), r"lengths\[1\] is 11, over the capacity of 10"),
        (([3, 0], 10), r"positive, but lengths\[1\] is 0"),
        (([-1], 10), "positive"),
        (([1.5], 10), "integers"),
        (([True], 10), "integers"),
        (([[1, 2]], 10), "one-dimensional"),
        ((3, 10), "one-dimensional"),
        (([1], 0), "capacity must be a positive integer"),
        (([1], 2.5), "capacity must be a positive integer"),
        (([1], 10, 0, 0), "max_documents must be a positive integer"),
        (([2**62, 2**62], 2**62), "too large"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        pack_lengths(*arguments)


@pytest.mark.parametrize("first_seed", range(0, 240, 20))
@pytest.mark.slow
def test_packings_are_valid_and_never_worse_than_best_fit(first_seed):
    for seed in range(first_seed, first_seed + 20):
        lengths, capacity, max_documents = random_case(seed, 120)
        packing = pack_lengths(lengths, capacity, seed, max_documents)
        assert_valid(lengths, packing.bin_of, packing.bins, capacity, max_documents)
        plain = plain_best_fit(lengths, capacity, max_documents)
        assert packing.lower_bound <= packing.bins <= plain
        net = best_fit_decreasing(BinProblem.of(lengths, capacity, max_documents))
        assert count_bins(net) == plain
        again = repack(lengths, packing.bin_of, capacity, seed, max_documents)
        assert_valid(lengths, again, packing.bins, capacity, max_documents)


@pytest.mark.parametrize("first_seed", range(0, 300, 100))
def test_no_bound_is_above_the_optimum(first_seed):
    for seed in range(first_seed, first_seed + 100):
        lengths, capacity, max_documents = random_case(seed, 10)
        fewest = optimum(lengths, capacity, max_documents)
        assert pack_lengths(lengths, capacity, seed, max_documents).lower_bound <= fewest
        # Cases this small never reach the solver by themselves.
        a_bin_each = [((length,), 1) for length in lengths.tolist()]
        refined = refine(BinProblem.of(lengths, capacity, max_documents), a_bin_each, 1)
        assert refined.lower_bound <= fewest <= count_bins(refined.plan)


@pytest.mark.parametrize("max_documents", [None, 3, 4])
def test_the_solver_closes_a_gap_that_greedy_plans_leave(max_documents):
    lengths = np.random.default_rng(0).integers(22, 48, 20_000)
    packing = pack_lengths(lengths, 100, max_documents=max_documents)
    assert packing.solver
    assert packing.bins <= packing.lower_bound + 1
    assert_valid(lengths, packing.bin_of, packing.bins, 100, max_documents)


def test_the_solver_is_imported_only_when_needed():
    code = (
        "import sys, tokassets; tokassets.pack_lengths([1, 2], 3); print('highspy' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize("name", SYNTHETIC)
def test_a_million_samples_are_within_a_bin_of_the_bound(name):
    lengths, capacity = synthetic(name, 1_000_000)
    packing = pack_lengths(lengths, capacity)
    assert packing.bins <= packing.lower_bound + 1
    assert_valid(lengths, packing.bin_of, packing.bins, capacity)


def test_bins_come_in_shuffled_order():
    lengths, capacity = synthetic("hard", 30_000)
    packing = pack_lengths(lengths, capacity)
    longest = np.zeros(packing.bins, dtype=np.int64)
    np.maximum.at(longest, packing.bin_of, lengths)
    assert abs(np.corrcoef(longest, np.arange(packing.bins))[0, 1]) < 0.05


def test_packings_and_epochs_are_golden():
    lengths = 1 + random_keys(5, np.arange(5000)) % np.uint64(300)
    packing = pack_lengths(lengths, 1024, seed=7)
    again = repack(lengths, packing.bin_of, 1024, seed=8)
    digests = [xxhash.xxh3_64_hexdigest(a.astype("<i8").tobytes()) for a in (packing.bin_of, again)]
    assert packing.solver is None
    assert digests == ["ce01b0df86f13500", "4f83e986b277dff5"]
    assert (pack_lengths(lengths, 1024, seed=8).bin_of != packing.bin_of).any()


@pytest.mark.parametrize("scale", [1, 2**58])
def test_ordering_sorts_values_and_shuffles_ties(scale):
    values = np.arange(300) % 3 * scale
    first, second = order_by(values, 1), order_by(values, 2)
    assert sorted(first.tolist()) == list(range(300))
    assert values[first].tolist() == sorted(values.tolist())
    assert (first != second).mean() > 0.9


@pytest.mark.parametrize(
    ("name", "samples", "limit"),
    [("openhermes", 1_000_000, 0.001), ("openhermes", 500, 0.1), ("long", 2000, 0.1)],
)
def test_companions_change_from_epoch_to_epoch(name, samples, limit):
    lengths, capacity = synthetic(name, samples)
    packing = pack_lengths(lengths, capacity)
    second, third = (repack(lengths, packing.bin_of, capacity, seed) for seed in (1, 2))
    assert_valid(lengths, second, packing.bins, capacity)
    assert repeated_pairs(packing.bin_of, second) < limit
    assert repeated_pairs(second, third) < limit


def test_full_bins_of_unique_lengths_trade_equal_sums():
    lengths, stored = [1, 9, 20, 4, 6, 5, 15], np.array([0, 0, 0, 1, 1, 1, 1])
    epochs = [repack(lengths, stored, 30, seed) for seed in range(10)]
    for bin_of in epochs:
        assert_valid(lengths, bin_of, 2, 30)
    assert any(repeated_pairs(stored, bin_of) < 1 for bin_of in epochs)
    assert stored.tolist() == [0, 0, 0, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("bin_of", "message"),
    [
        ([0, 1], "2 entries for 3 lengths"),
        ([0, 2, 2], "none empty"),
        ([0, -1, 1], "from 0"),
        ([0, 1, 1], "over the capacity"),
        ([0, 0, 0], "over max_documents"),
    ],
)
def test_repack_refuses_an_invalid_packing(bin_of, message):
    with pytest.raises(ValueError, match=message):
        repack([2, 5, 6], bin_of, 10, seed=0, max_documents=2)

"""Golden values: a change here changes every stored mixture and packing."""

import numpy as np
import xxhash

from tokassets.base.randomness import derive_seed, random_keys


def test_keys_are_the_published_splitmix64_outputs():
    assert random_keys(0, [0, 1, 2]).tolist() == [
        0xE220A8397B1DCDAF,
        0x6E789E6AA1B965F4,
        0x06C45D188009454F,
    ]
    assert random_keys(1234567, [1, 0]).tolist() == [3203168211198807973, 6457827717110365317]


def test_keys_wrap_around_and_leave_their_counters_alone():
    counters = np.array([0, 2**64 - 1], dtype=np.uint64)
    assert random_keys(2**64 - 1, counters).tolist() == [16490336266968443936, 13029008266876403067]
    assert counters.tolist() == [0, 2**64 - 1]


def test_each_counter_may_have_its_own_seed():
    keys = random_keys(np.array([3, 4], dtype=np.uint64), [7, 7])
    assert keys.tolist() == [random_keys(3, 7)[0], random_keys(4, 7)[0]]


def test_derived_seeds_are_golden():
    assert derive_seed("web", 42) == xxhash.xxh3_64_intdigest(b"s3:webi42;") == 7619056339760774354


def test_derived_seeds_tell_types_places_and_boundaries_apart():
    parts = [
        (),
        ("",),
        (1,),
        ("1",),
        (-1,),
        (1, 2),
        (2, 1),
        (12,),
        ("a", "b"),
        ("ab",),
        ("\ud800",),
    ]
    assert len({derive_seed(*each) for each in parts}) == len(parts)


def test_permutations_are_golden():
    assert random_keys(42, range(10)).argsort().tolist() == [4, 1, 6, 2, 8, 3, 9, 0, 7, 5]

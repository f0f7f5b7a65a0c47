"""All randomness, as pure functions of integers: the same on every machine and NumPy version."""

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def derive_seed(*parts: str | int) -> int:
    """Return a 64-bit seed that depends on every part, its type and its place."""
    labelled = (f"s{len(p)}:{p}" if isinstance(p, str) else f"i{int(p)};" for p in parts)
    return xxhash.xxh3_64_intdigest("".join(labelled).encode("utf-8", "surrogatepass"))


def random_keys(seed: int | NDArray[np.uint64], counters: ArrayLike) -> NDArray[np.uint64]:
    """Return SplitMix64's outputs at `counters`.

    Under one seed, distinct counters never collide.
    """
    keys: NDArray[np.uint64] = np.array(counters, dtype=np.uint64, ndmin=1)
    keys += np.uint64(1)
    keys *= _GOLDEN_GAMMA
    keys += np.asarray(seed, dtype=np.uint64)
    keys ^= keys >> np.uint64(30)
    keys *= np.uint64(0xBF58476D1CE4E5B9)
    keys ^= keys >> np.uint64(27)
    keys *= np.uint64(0x94D049BB133111EB)
    keys ^= keys >> np.uint64(31)
    return keys

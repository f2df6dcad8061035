"""Content keys and stateless random numbers. Stored corpora and row orders rely on these values."""

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray


def digest(*parts: object) -> str:
    """Hash values that JSON can hold to a 128-bit key."""
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(parts, order="deterministic"))


def seed_of(*parts: object) -> int:
    """Hash the parts into a seed. Adding them would make neighbouring seeds share their draws."""
    return xxhash.xxh3_64_intdigest(msgspec.json.encode(parts))


def draws(count: int, *parts: object) -> NDArray[np.uint64]:
    """Draw random words by SplitMix64, since NumPy's streams may change between releases."""
    x: NDArray[np.uint64] = np.arange(1, count + 1, dtype=np.uint64)
    x *= np.uint64(0x9E3779B97F4A7C15)
    return scrambled(x, seed_of(*parts))


def scrambled(words: NDArray[np.uint64], seed: int) -> NDArray[np.uint64]:
    """Map each word to a random one, by SplitMix64's mixing function."""
    x = words + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= x >> np.uint64(shift)
        x *= np.uint64(factor)
    x ^= x >> np.uint64(31)
    return x


def permutation(count: int, *parts: object) -> NDArray[np.int64]:
    return np.argsort(draws(count, *parts), kind="stable")

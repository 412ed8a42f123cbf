"""Keyed randomness: each draw is a pure function of a key such as (seed, step, row), so there is no RNG state."""

import hashlib

import numpy as np

RngKey = tuple[int | str, ...]


def seed_of(key: RngKey) -> int:
    """Hash a key to a 63-bit seed."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1


def _bits(key: RngKey, count: int) -> np.ndarray:
    # NumPy guarantees that a bit generator's raw stream is stable across versions, but not `Generator`'s methods.
    return np.random.Philox(key=seed_of(key)).random_raw(count)


def permutation(key: RngKey, count: int) -> np.ndarray:
    return np.argsort(_bits(key, count), kind="stable")


def uniform(key: RngKey, count: int) -> np.ndarray:
    """Return `count` uniform floats in [0, 1)."""
    return (_bits(key, count) >> np.uint64(40)).astype(np.float32) / 2**24

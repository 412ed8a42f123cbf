"""Keyed randomness: a pure function of a key such as (seed, step, row), so a resume has no generator to restore."""

import hashlib

import numpy as np

Key = tuple[int | str, ...]


def seed_of(key: Key) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1


def _bits(key: Key, count: int) -> np.ndarray:
    # NumPy promises that a bit generator's raw stream never changes. It makes no such promise for its methods.
    return np.random.Philox(key=seed_of(key)).random_raw(count)


def permutation(key: Key, count: int) -> np.ndarray:
    return np.argsort(_bits(key, count), kind="stable")


def uniform(key: Key, count: int) -> np.ndarray:
    """Floats in [0, 1)."""
    return (_bits(key, count) >> np.uint64(40)).astype(np.float32) / 2**24

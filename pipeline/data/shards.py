"""Token shards: flat little-endian ids, with an EOS after each document."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pipeline.store.manifest import Snapshot

TRAIN, HELD_OUT = ".train.bin", ".held-out.bin"


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


class Shards:
    """Read as samples of `length` + 1 tokens that overlap by one, so each token is a target once."""

    def __init__(self, paths: Sequence[Path], tokens: Sequence[int], dtype: np.dtype, length: int) -> None:
        self._paths, self._dtype, self._length = paths, dtype, length
        self.sizes = [max(count - 1, 0) // length for count in tokens]

    @classmethod
    def of(cls, corpus: Snapshot, split: str, length: int) -> "Shards":
        dtype = token_dtype(corpus.manifest.details["vocab_size"])
        names = sorted(name for name in corpus.manifest.files if name.endswith(split))
        tokens = [corpus.manifest.files[name].size // dtype.itemsize for name in names]
        return cls([corpus.path(name) for name in names], tokens, dtype, length)

    def read(self, shard: int, sample: int) -> np.ndarray:
        # Not a memory map, whose pages would count against the process as the corpus is read.
        offset = sample * self._length * self._dtype.itemsize
        return np.fromfile(self._paths[shard], self._dtype, self._length + 1, offset=offset)

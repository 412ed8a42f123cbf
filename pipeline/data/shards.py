"""Reads token shards: flat files of little-endian token ids, with an EOS after each document."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from pipeline.core.errors import BatonError
from pipeline.data.sampler import PhasedSampler, Sampler
from pipeline.data.shard_files import source_of, token_bytes
from pipeline.store.manifest import Snapshot
from pipeline.store.migrations import weights_in_corpus

_BLOCK_TOKENS = 2**16


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype(f"<u{token_bytes(vocab_size)}")


class Shards:
    """One split of a corpus, as samples of `length` + 1 tokens. They overlap by one, so each token is a target once."""

    def __init__(self, corpus: Snapshot, split: str, length: int) -> None:
        self._corpus = corpus
        self._length = length
        self._dtype = token_dtype(corpus.manifest.details.vocabulary.size)
        self._names = sorted(name for name in corpus.manifest.files if name.endswith(split))
        tokens = [corpus.manifest.files[name].size // self._dtype.itemsize for name in self._names]
        self.sizes = [max(count - 1, 0) // length for count in tokens]
        self.sources = list(map(source_of, self._names))
        self._prefetched: set[int] = set()

    def sampler(self, seed: int, phases: Sequence[tuple[int, Sequence[float]]] = ()) -> Sampler:
        """Each of `phases` is a first position, and the sources' weights from there on."""
        if phases and phases[0][0] == 0:
            return PhasedSampler(self.sizes, self.sources, phases, seed)
        return PhasedSampler(self.sizes, self.sources, [(0, weights_in_corpus(self._corpus)), *phases], seed)

    def source_sizes(self, sources: int) -> list[float]:
        """Each source's number of samples."""
        return np.bincount(self.sources, weights=self.sizes, minlength=sources).tolist()

    def read(self, shard: int, sample: int) -> np.ndarray:
        return self._tokens(self._names[shard], sample * self._length, self._length + 1)

    def prefetch(self, sampler: Sampler, position: int) -> None:
        """Prefetch a remote corpus's upcoming shards in the background. Any error is left for the read to raise."""
        if not self._corpus.remote:
            return
        upcoming = list(dict.fromkeys(sampler.upcoming_shards(position)))
        new = [self._names[shard] for shard in upcoming if shard not in self._prefetched]
        if new:
            threading.Thread(target=self._fetch, args=(new,), daemon=True).start()
        self._prefetched = set(upcoming)

    def blocks(self, select: Callable[[Sequence[str]], Sequence[str]], overlap: int) -> Iterator[np.ndarray]:
        """Yield all tokens of the shards that `select` picks, in blocks that overlap the next by `overlap` tokens."""
        for name in select(self._names):
            for start in range(0, self._corpus.manifest.files[name].size // self._dtype.itemsize, _BLOCK_TOKENS):
                yield self._tokens(name, start, _BLOCK_TOKENS + overlap)

    def _tokens(self, name: str, start: int, count: int) -> np.ndarray:
        # A memory map is avoided because its pages would count towards the process's memory as the corpus is read.
        with self._corpus.open(name) as file:
            return np.fromfile(file, self._dtype, count, offset=start * self._dtype.itemsize)

    def _fetch(self, names: Sequence[str]) -> None:
        with suppress(BatonError, OSError):
            for name in names:
                self._corpus.open(name).close()

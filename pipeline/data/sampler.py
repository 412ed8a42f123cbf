"""The order of training samples. It is a pure function of the seed, so a position in the data is a step number."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from pipeline.core.errors import UsageError
from pipeline.core.rng import permutation, seed_of

# Samples are mixed within this many shards at a time, which bounds what a reader needs at hand.
WINDOW = 8
# Weights are rounded to so many parts.
_TURNS = 100_000


class Sampler(ABC):
    """An endless sequence of (shard, sample)."""

    @abstractmethod
    def __getitem__(self, position: int) -> tuple[int, int]: ...

    @abstractmethod
    def near(self, position: int) -> list[int]:
        """The shards that are being read at this position, and then those that come next."""

    def batch(self, step: int, size: int, total: int) -> list[tuple[int, int]]:
        """The global batch of a step, counted from 1. The stream ends after `total` samples."""
        return [self[position] for position in range((step - 1) * size, min(step * size, total))]


class ShuffledSampler(Sampler):
    """Every epoch has each sample once. Shards are shuffled, and then samples within a window of them."""

    def __init__(self, sizes: Sequence[int], seed: int) -> None:
        self._sizes = np.asarray(sizes, dtype=np.int64)
        self._seed = seed
        self.epoch = int(self._sizes.sum())
        self._shards = lru_cache(maxsize=2)(self._shards_of)
        self._window = lru_cache(maxsize=2)(self._window_of)

    def __getitem__(self, position: int) -> tuple[int, int]:
        epoch, position = divmod(position, self.epoch)
        shards, starts = self._shards(epoch)
        window = (int(np.searchsorted(starts, position, side="right")) - 1) // WINDOW
        first = int(starts[window * WINDOW])
        mixed = first + int(self._window(epoch, window)[position - first])
        place = int(np.searchsorted(starts, mixed, side="right")) - 1
        return int(shards[place]), mixed - int(starts[place])

    def near(self, position: int) -> list[int]:
        epoch, position = divmod(position, self.epoch)
        shards, starts = self._shards(epoch)
        first = (int(np.searchsorted(starts, position, side="right")) - 1) // WINDOW * WINDOW
        wrapping = self._shards(epoch + 1)[0][:WINDOW].tolist() if first + WINDOW >= len(shards) else []
        return shards[first : first + 2 * WINDOW].tolist() + wrapping

    def _shards_of(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        shards = permutation((self._seed, "shards", epoch), len(self._sizes))
        return shards, np.concatenate([[0], np.cumsum(self._sizes[shards])])

    def _window_of(self, epoch: int, window: int) -> np.ndarray:
        shards = self._shards(epoch)[0][window * WINDOW : (window + 1) * WINDOW]
        return permutation((self._seed, "samples", epoch, window), int(self._sizes[shards].sum()))


class MixtureSampler(Sampler):
    """Sources take turns, evenly and in proportion to their weights. Each goes through epochs of its own."""

    def __init__(self, sizes: Sequence[int], sources: Sequence[int], weights: Sequence[float], seed: int) -> None:
        self._shards = [
            [shard for shard, each in enumerate(sources) if each == source] for source in range(len(weights))
        ]
        self._orders = [
            ShuffledSampler([sizes[shard] for shard in shards], seed_of((seed, source)))
            for source, shards in enumerate(self._shards)
        ]
        if empty := [source + 1 for source, order in enumerate(self._orders) if not order.epoch]:
            raise UsageError(f"Source number {empty[0]} has a weight, and nothing of it is left to train on.")
        self._counts = [max(1, round(_TURNS * weight / sum(weights))) for weight in weights]
        due = (
            ((turn + 0.5) / count, source, turn) for source, count in enumerate(self._counts) for turn in range(count)
        )
        self._turns = [(source, turn) for _, source, turn in sorted(due)]

    def __getitem__(self, position: int) -> tuple[int, int]:
        cycle, place = divmod(position, len(self._turns))
        source, turn = self._turns[place]
        shard, sample = self._orders[source][cycle * self._counts[source] + turn]
        return self._shards[source][shard], sample

    def near(self, position: int) -> list[int]:
        sources = zip(self._shards, self._orders, self._counts, strict=True)
        return [own[each] for own, order, count in sources for each in order.near(position * count // len(self._turns))]

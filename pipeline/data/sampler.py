"""The order of training samples. It is a pure function of the seed, so resuming needs only the step number."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from pipeline.core.errors import UsageError
from pipeline.core.rng import permutation, seed_of

# The shuffle window, in shards. It bounds how many shards a reader needs at once.
WINDOW = 8
# A mixture repeats its order of sources after about this many samples, so weights are rounded to 1 / _CYCLE_LENGTH.
_CYCLE_LENGTH = 100_000


class Sampler(ABC):
    """An infinite sequence of (shard, sample) indices."""

    @abstractmethod
    def __getitem__(self, position: int) -> tuple[int, int]: ...

    @abstractmethod
    def upcoming_shards(self, position: int) -> list[int]:
        """Return the shards in use at this position, followed by those needed next, for prefetching."""

    def batch(self, step: int, size: int, total: int) -> list[tuple[int, int]]:
        """Return the global batch of a step, counted from 1. The data ends after `total` samples."""
        return [self[position] for position in range((step - 1) * size, min(step * size, total))]


class ShuffledSampler(Sampler):
    """Visits every sample once per epoch. It shuffles the shards, then the samples within each window of shards."""

    def __init__(self, sizes: Sequence[int], seed: int) -> None:
        self._sizes = np.asarray(sizes, dtype=np.int64)
        self._seed = seed
        self.epoch = int(self._sizes.sum())  # Samples per epoch.
        self.shard_order = lru_cache(maxsize=2)(self._make_shard_order)
        self.window_order = lru_cache(maxsize=2)(self._make_window_order)

    def __getitem__(self, position: int) -> tuple[int, int]:
        epoch, position = divmod(position, self.epoch)
        shards, starts = self.shard_order(epoch)
        window = _window_of(position, starts)
        window_start = int(starts[window * WINDOW])
        shuffled = window_start + int(self.window_order(epoch, window)[position - window_start])
        slot = int(np.searchsorted(starts, shuffled, side="right")) - 1
        return int(shards[slot]), shuffled - int(starts[slot])

    def upcoming_shards(self, position: int) -> list[int]:
        epoch, position = divmod(position, self.epoch)
        shards, starts = self.shard_order(epoch)
        first = _window_of(position, starts) * WINDOW
        next_epoch = self.shard_order(epoch + 1)[0][:WINDOW].tolist() if first + WINDOW >= len(shards) else []
        return shards[first : first + 2 * WINDOW].tolist() + next_epoch

    def _make_shard_order(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return an epoch's shuffled shards, and the position at which each starts."""
        shards = permutation((self._seed, "shards", epoch), len(self._sizes))
        return shards, np.concatenate([[0], np.cumsum(self._sizes[shards])])

    def _make_window_order(self, epoch: int, window: int) -> np.ndarray:
        shards = self.shard_order(epoch)[0][window * WINDOW : (window + 1) * WINDOW]
        return permutation((self._seed, "samples", epoch, window), int(self._sizes[shards].sum()))


class _PooledSource(Sampler):
    """One source's samples, in the order in which the pooled sources visit them."""

    def __init__(self, sizes: Sequence[int], shards: Sequence[int], seed: int) -> None:
        self._pooled = ShuffledSampler(sizes, seed)
        self._own_shards = {shard: index for index, shard in enumerate(shards)}  # Each one's index within the source.
        self._own_sizes = np.array([size if shard in self._own_shards else 0 for shard, size in enumerate(sizes)])
        self.epoch = int(self._own_sizes.sum())
        self._in_window = lru_cache(maxsize=2)(self._pooled_positions)
        self._own_starts = lru_cache(maxsize=2)(self._make_own_starts)

    def __getitem__(self, position: int) -> tuple[int, int]:
        epoch, position = divmod(position, self.epoch)
        starts = self._own_starts(epoch)
        window = _window_of(position, starts)
        pooled_position = int(self._in_window(epoch, window)[position - starts[window * WINDOW]])
        shard, sample = self._pooled[epoch * self._pooled.epoch + pooled_position]
        return self._own_shards[shard], sample

    def upcoming_shards(self, position: int) -> list[int]:
        epoch, position = divmod(position, self.epoch)
        shards, _ = self._pooled.shard_order(epoch)
        window = _window_of(position, self._own_starts(epoch))
        later = shards[window * WINDOW :]
        return [self._own_shards[shard] for shard in later[self._own_sizes[later] > 0][:WINDOW].tolist()]

    def drawn(self, pooled_position: int) -> int:
        """How many of its samples come before this position of the pooled order."""
        epoch, position = divmod(pooled_position, self._pooled.epoch)
        window = _window_of(position, self._pooled.shard_order(epoch)[1])
        in_window = np.searchsorted(self._in_window(epoch, window), position)
        return int(epoch * self.epoch + self._own_starts(epoch)[window * WINDOW] + in_window)

    def _make_own_starts(self, epoch: int) -> np.ndarray:
        """How many of this source's samples come before each of an epoch's shuffled shards."""
        shards, _ = self._pooled.shard_order(epoch)
        return np.append(0, self._own_sizes[shards].cumsum())

    def _pooled_positions(self, epoch: int, window: int) -> np.ndarray:
        shards, starts = self._pooled.shard_order(epoch)
        first = starts[window * WINDOW]
        slots = np.searchsorted(starts, first + self._pooled.window_order(epoch, window), side="right") - 1
        return first + np.flatnonzero(self._own_sizes[shards[slots]])


def _window_of(position: int, shard_starts: np.ndarray) -> int:
    return (int(np.searchsorted(shard_starts, position, side="right")) - 1) // WINDOW


class MixtureSampler(Sampler):
    """A data mixture: interleaves sources evenly, in proportion to their weights. Each source has its own epochs.

    `drawn` is how many samples of each source earlier weighted phases have used. Before those, `pooled` samples may
    have been drawn from all sources together. Either way, each source goes on where it was left.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        sources: Sequence[int],
        weights: Sequence[float],
        seed: int,
        drawn: Sequence[int] = (),
        pooled: int = 0,
    ) -> None:
        self._shards: list[list[int]] = []
        self._samplers: list[_PooledSource | ShuffledSampler] = []
        self._counts: list[int] = []  # Each source's draws in one cycle.
        self._before: list[int] = []  # Each source's draws before this phase.
        for source, weight in enumerate(weights):
            shards = [shard for shard, owner in enumerate(sources) if owner == source]
            sampler: _PooledSource | ShuffledSampler
            if pooled:
                sampler = _PooledSource(sizes, shards, seed)
            else:
                sampler = ShuffledSampler([sizes[shard] for shard in shards], seed_of((seed, source)))
            if weight and not sampler.epoch:
                raise UsageError(f"Source number {source + 1} has a weight, but no data left to train on.")
            self._shards.append(shards)
            self._samplers.append(sampler)
            self._counts.append(max(1, round(_CYCLE_LENGTH * weight / sum(weights))) if weight else 0)
            if drawn:
                self._before.append(drawn[source])
            else:
                self._before.append(sampler.drawn(pooled) if isinstance(sampler, _PooledSource) else 0)
        self._cycle = _interleave(self._counts)

    def __getitem__(self, position: int) -> tuple[int, int]:
        cycle, offset = divmod(position, len(self._cycle))
        source, draw = self._cycle[offset]
        shard, sample = self._samplers[source][self._before[source] + cycle * self._counts[source] + draw]
        return self._shards[source][shard], sample

    def drawn(self, position: int) -> list[int]:
        """How many samples of each source come before this position, those of earlier phases included."""
        cycle, offset = divmod(position, len(self._cycle))
        in_cycle = Counter(source for source, _ in self._cycle[:offset])
        return [self._before[source] + cycle * count + in_cycle[source] for source, count in enumerate(self._counts)]

    def upcoming_shards(self, position: int) -> list[int]:
        upcoming = []
        for source, count in enumerate(self._counts):
            if count:
                source_position = self._before[source] + position * count // len(self._cycle)
                indices = self._samplers[source].upcoming_shards(source_position)
                upcoming += [self._shards[source][index] for index in indices]
        return upcoming


def _interleave(counts: Sequence[int]) -> list[tuple[int, int]]:
    """Order every (source, draw). Each source's draws are spaced evenly over [0, 1), and then all are sorted."""
    draws = []
    for source, count in enumerate(counts):
        draws += [((draw + 0.5) / count, source, draw) for draw in range(count)]
    return [(source, draw) for _, source, draw in sorted(draws)]


class PhasedSampler(Sampler):
    """A mixture that changes. Each phase is its first position and its weights, or None to pool the sources."""

    def __init__(
        self,
        sizes: Sequence[int],
        sources: Sequence[int],
        phases: Sequence[tuple[int, Sequence[float] | None]],
        seed: int,
    ) -> None:
        self._starts = [start for start, _ in phases]
        self._samplers: list[Sampler] = []
        ends = [*self._starts[1:], self._starts[-1]]  # Nothing follows the last phase, so its end does not matter.
        first_weights = phases[0][1]
        pooled = self._starts[1] if len(phases) > 1 and not first_weights else 0
        drawn: Sequence[int] = ()
        for (start, weights), end in zip(phases, ends, strict=True):
            if weights:
                mixture = MixtureSampler(sizes, sources, weights, seed, drawn, pooled)
                self._samplers.append(mixture)
                drawn = mixture.drawn(end - start)
            else:
                self._samplers.append(ShuffledSampler(sizes, seed))
                drawn = ()

    def __getitem__(self, position: int) -> tuple[int, int]:
        phase = bisect_right(self._starts, position) - 1
        return self._samplers[phase][position - self._starts[phase]]

    def upcoming_shards(self, position: int) -> list[int]:
        phase = bisect_right(self._starts, position) - 1
        return self._samplers[phase].upcoming_shards(position - self._starts[phase])

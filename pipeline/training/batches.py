"""Global batches from examples that are in memory."""

import math
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from pipeline.data.order import Mixture, Order
from pipeline.recipe.stage import TrainingSettings

T = TypeVar("T")


class Batches(Generic[T]):
    def __init__(
        self,
        sources: Sequence[Sequence[T]],
        weights: Sequence[float] | None,
        settings: TrainingSettings,
        seed: int,
        length: Callable[[T], int],
    ) -> None:
        self.examples = [example for source in sources for example in source]
        self._shards = sources if weights else [self.examples]
        sizes = [len(shard) for shard in self._shards]
        self._stream = Mixture(sizes, range(len(sizes)), weights, seed) if weights else Order(sizes, seed)
        self._size, self._total, self._length = settings.batch_size, settings.rows_to_train(sum(sizes)), length
        self.steps = math.ceil(self._total / self._size)
        self.longest = max(map(length, self.examples))

    def at(self, step: int) -> list[T]:
        """Longest first, so that ranks get equal work and a pass holds rows of like length."""
        batch = (self._shards[shard][index] for shard, index in self._stream.batch(step, self._size, self._total))
        return sorted(batch, key=self._length, reverse=True)

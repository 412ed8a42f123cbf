"""Global batches from examples that are in memory."""

import math
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from pipeline.data.order import Order
from pipeline.recipe.stage import TrainingSettings

T = TypeVar("T")


class Batches(Generic[T]):
    def __init__(
        self, examples: Sequence[T], settings: TrainingSettings, seed: int, length: Callable[[T], int]
    ) -> None:
        self._examples, self._length = examples, length
        self._order = Order([len(examples)], seed)
        self._size, self._total = settings.batch_size, settings.rows_to_train(len(examples))
        self.steps = math.ceil(self._total / self._size)
        self.longest = max(map(length, examples))

    def at(self, step: int) -> list[T]:
        """Longest first, so that ranks get equal work and a pass holds rows of like length."""
        batch = (self._examples[index] for _, index in self._order.batch(step, self._size, self._total))
        return sorted(batch, key=self._length, reverse=True)

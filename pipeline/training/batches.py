"""A fine-tuning stage's data: encoded once, held in memory, and served as one global batch for each step."""

import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from pipeline.config.sources import weights_of
from pipeline.config.stage import TrainingConfig
from pipeline.core.files import by_source
from pipeline.data.sampler import MixtureSampler, ShuffledSampler
from pipeline.data.sequences import read_examples
from pipeline.data.stats import DataStats
from pipeline.training.context import StageContext

T = TypeVar("T")


class Batches(Generic[T]):
    def __init__(
        self, context: StageContext[TrainingConfig], encode: Callable[[Any], tuple[T, bool]], length: Callable[[T], int]
    ) -> None:
        """`encode` turns a row into an example, and says whether it was truncated. All ranks encode together."""
        config: Any = context.config  # Also a DataConfig.
        self.stats = DataStats()
        sources = [
            read_examples(files, config.layout, encode, self.stats, context.pg) for files in by_source(context.files)
        ]
        self.stats.check(config.max_bad_rows)
        self.examples = [example for source in sources for example in source]

        weights = weights_of(config.data)
        self._shards = sources if weights else [self.examples]
        sizes = [len(shard) for shard in self._shards]
        self._sampler = (
            MixtureSampler(sizes, range(len(sizes)), weights, context.seed)
            if weights
            else ShuffledSampler(sizes, context.seed)
        )
        self._size, self._total, self._length = config.batch_size, config.rows_to_train(sum(sizes)), length
        self.steps = math.ceil(self._total / self._size)
        self.longest = max(map(length, self.examples))

    def at(self, step: int) -> list[T]:
        """Longest first, so that ranks get equal work and a micro-batch holds rows of similar length."""
        batch = (self._shards[shard][index] for shard, index in self._sampler.batch(step, self._size, self._total))
        return sorted(batch, key=self._length, reverse=True)

"""What a training stage is made of: a `Task` for the loop to run, its batches, and a learning-rate schedule."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pipeline.config.sources import mixture_weights
from pipeline.config.stage import TrainingConfig
from pipeline.core import activity
from pipeline.core.files import by_source
from pipeline.data.sampler import MixtureSampler, ShuffledSampler
from pipeline.data.sequences import read_examples
from pipeline.data.stats import DataStats
from pipeline.store.manifest import Metrics, Summary
from pipeline.training.context import StageContext
from pipeline.training.learner import Learner

T = TypeVar("T")


@dataclass(frozen=True)
class Schedule:
    """Warmup-stable-decay (WSD): a linear warm-up, a constant rate, and a linear decay. Steps count from 1."""

    steps: int
    warmup: int = 0
    decay: float = 0.0  # The fraction of the steps that the decay takes.

    @classmethod
    def for_fine_tuning(cls, steps: int) -> "Schedule":
        return cls(steps, warmup=min(steps // 20, 100), decay=0.9)

    @property
    def last_undecayed(self) -> int:
        """The last step before the decay. Up to it, a longer run would have used the same learning rates."""
        return self.steps - math.ceil(round(self.steps * self.decay, 9))

    def at(self, step: int) -> float:
        """The multiplier of the peak learning rate at this step."""
        rising = step / max(self.warmup, 1)
        falling = (self.steps + 1 - step) / (self.steps + 1 - self.last_undecayed)
        return min(rising, 1.0) * min(falling, 1.0)


class Task(ABC):
    """A training algorithm. The constructor builds its models and data. Every method runs on every rank."""

    learners: list[Learner]  # A checkpoint holds them all. The first becomes the artifact.
    schedule: Schedule
    data_stats: DataStats | None = None
    chance_loss: float | None = None  # The loss of guessing. Where it is set, the loss is watched for divergence.
    flops_per_token = 0  # Where it is set, MFU is logged.

    @abstractmethod
    def __init__(self, context: StageContext[Any]) -> None: ...

    @classmethod
    def shared_steps(cls, context: StageContext[Any]) -> int:
        """How many steps a longer run would take identically. The checkpoint after them is kept for it to resume."""
        return 0

    @abstractmethod
    def step(self, step: int) -> Metrics:
        """Update the learners on this step's global batch."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state, besides the learners', that the next step depends on. It must be JSON-serialisable."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """The inverse of `state_dict`."""

    def warnings(self, history: Sequence[Metrics]) -> dict[str, str]:
        """Messages for the user, by kind. Each kind is shown once."""
        return {}

    def early_stop(self, metrics: Metrics) -> str | None:
        """The reason to stop after a step with these metrics, if there is one."""
        return None

    def finish(self) -> Summary:
        """Make any final adjustments and measurements, before the artifact is saved."""
        return Summary()


class Batches(Generic[T]):
    """A fine-tuning stage's data: encoded once, held in memory, and served as one global batch for each step."""

    def __init__(
        self, context: StageContext[TrainingConfig], encode: Callable[[Any], tuple[T, bool]], length: Callable[[T], int]
    ) -> None:
        """`encode` turns a row into an example, and says whether it was truncated. All ranks encode together."""
        config: Any = context.config  # Also a DataConfig.
        self.stats = DataStats()
        with activity.phase("encoding"):
            sources = [
                read_examples(files, config.layout, encode, self.stats, context.pg)
                for files in by_source(context.files)
            ]
        self.stats.check(config.max_bad_rows)
        self.examples = [example for source in sources for example in source]

        weights = mixture_weights(config.data)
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
        """This step's global batch, longest first, so that ranks get equal work and micro-batches similar lengths."""
        batch = (self._shards[shard][index] for shard, index in self._sampler.batch(step, self._size, self._total))
        return sorted(batch, key=self._length, reverse=True)

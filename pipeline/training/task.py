"""What a training stage is made of: a `Task` for the loop to run, and its batches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import Tensor

from pipeline.config.schedule import Schedule
from pipeline.config.sources import mixture_weights
from pipeline.config.stage import ScheduleConfig, TrainingConfig, held_out_fraction
from pipeline.core import activity
from pipeline.core.background import Prefetcher
from pipeline.core.errors import UsageError
from pipeline.core.timing import timed
from pipeline.data.examples import DatasetBuilder, Encoder, Examples
from pipeline.data.layouts import read_rows
from pipeline.data.packing import packed_tokens
from pipeline.data.sampler import MixtureSampler, ShuffledSampler
from pipeline.data.stats import DataStats
from pipeline.io.files import by_source
from pipeline.store.manifest import Metrics, Summary
from pipeline.store.rollouts import KeptRollout
from pipeline.training.batching import SequencesOf
from pipeline.training.context import StageContext
from pipeline.training.learner import Learner
from pipeline.training.setup import DataProfile

T = TypeVar("T")

_PROFILED_BATCHES = 8

# Values may still be on the device. The loop reads them all at once, which is its one wait for the device in a step.
StepMetrics = Mapping[str, float | Tensor]


@dataclass(frozen=True)
class SharedSteps:
    """The first steps, which other runs may take identically. The checkpoint after them is kept for those."""

    steps: int = 0
    # The settings that change during a run, as far as they have acted by a given step. Empty means as if unset.
    settings: Callable[[int], Mapping[str, Any]] = lambda _: {}


class Task(ABC):
    """A training algorithm. The constructor builds its models and data. Every method runs on every rank."""

    learners: list[Learner]  # A checkpoint holds them all. The first becomes the artifact.
    schedule: Schedule
    data_stats: DataStats | None = None
    chance_loss: float | None = None  # The chance-level loss. Where it is set, the loss is watched for divergence.
    rollouts: Sequence[KeptRollout] = ()  # The last step's, for `baton rollouts`.
    flops_per_token = 0  # Where it is set, MFU is logged.

    @abstractmethod
    def __init__(self, context: StageContext[Any]) -> None: ...

    @classmethod
    def shared_steps(cls, context: StageContext[Any]) -> SharedSteps:
        return SharedSteps()

    @abstractmethod
    def step(self, step: int) -> StepMetrics:
        """Update the learners on this step's global batch."""

    def validate(self) -> Metrics:
        """Measure the loss on the held-out rows. It is called only if the stage sets `held_out`."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Return the state, besides the learners', that the next step depends on. It must be JSON-serialisable."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """The inverse of `state_dict`."""

    def resolved_settings(self) -> dict[str, Any]:
        """Return the settings with the values that rules chose. A later release resumes the checkpoint from these."""
        config = self.learners[0].config
        settings = config.resolved_settings()
        if isinstance(config, ScheduleConfig):
            settings["warmup_steps"] = self.schedule.warmup
        return settings

    def warnings(self, history: Sequence[Metrics]) -> dict[str, str]:
        """Messages for the user, by kind. Each kind is shown once. It is asked after each step, and after `finish`."""
        return {}

    def early_stop(self, metrics: Metrics) -> str | None:
        """The reason to stop after a step with these metrics, if there is one."""
        return None

    def can_resume_after(self, history: Sequence[Metrics]) -> bool:
        """Whether the latest step is fit to be saved. If it is not, a rerun takes it again."""
        return True

    def check(self, history: Sequence[Metrics], at_end: bool) -> None:  # noqa: B027
        """Raise if the steps so far show that the stage has failed."""

    def finish(self) -> Summary:
        """Make any final adjustments and measurements, before the artifact is saved."""
        return Summary()


class Batches(Generic[T]):
    """A fine-tuning stage's data: encoded once on each node, and served as one global batch for each step."""

    def __init__(self, context: StageContext[TrainingConfig], encode: Encoder[T], length: Callable[[T], int]) -> None:
        config: Any = context.config  # Also a ChatDataConfig.
        held_out = held_out_fraction(config)

        def read_sources(stats: DataStats) -> list[Iterator[Any]]:
            return [read_rows(files, config.layout, stats, config.row_options()) for files in by_source(context.files)]

        with activity.phase("encoding"):
            builder = DatasetBuilder(read_sources, encode, length, held_out, context.pg)
            dataset = builder.build(context.fingerprint, context.watch.check)
        self.stats = dataset.stats
        self.longest = dataset.longest
        self._held_out = dataset.held_out
        self.stats.check(config.max_bad_rows)
        self.stats.check_most_are_kept(config.max_bad_rows)
        self.sources = dataset.sources
        self.examples = Examples.concatenate(dataset.sources)
        if held_out:
            split = f"`held_out: {held_out:g}` holds out {len(self._held_out):,} of the {self.stats.kept:,} rows"
            if not (self._held_out and self.examples):
                raise UsageError(f"{split}, by their first prompts. Change it, or add more prompts.")
            self.stats.notices.append(f"{split}.")

        weights = mixture_weights(config.data)
        self._shards = dataset.sources if weights else [self.examples]
        sizes = [len(shard) for shard in self._shards]
        self._sampler = (
            MixtureSampler(sizes, range(len(sizes)), weights, context.seed)
            if weights
            else ShuffledSampler(sizes, context.seed)
        )
        self._batch_size = config.batch_size
        self._total_rows = config.rows_to_train(sum(sizes))
        self._length = length
        self.steps = math.ceil(self._total_rows / self._batch_size)
        self._prefetcher = Prefetcher(self.load, self.steps)

    @timed("data")
    def at(self, step: int) -> list[T]:
        """This step's global batch, longest first."""
        return self._prefetcher.at(step)

    def load(self, step: int) -> list[T]:
        """The same without prefetching. Steps past the last go on through the data, so they give spare batches."""
        total = self._total_rows if step <= self.steps else step * self._batch_size
        batch = (self._shards[shard][index] for shard, index in self._sampler.batch(step, self._batch_size, total))
        return sorted(batch, key=self._length, reverse=True)

    def profile(self, sequences_of: SequencesOf[T]) -> DataProfile:
        """Measure the first few batches, for a stage that makes one update of each."""
        sizes = []
        for step in range(1, _PROFILED_BATCHES + 1):
            inputs = [sequence.inputs for row in self.load(step) for sequence in sequences_of(row)]
            sizes.append(packed_tokens(inputs))
        return DataProfile(self.longest, sum(sizes) // len(sizes), self.steps)

    def held_out(self) -> Iterator[list[T]]:
        """Yield the held-out examples, in batches like those of training."""
        for start in range(0, len(self._held_out), self._batch_size):
            yield [self._held_out[index] for index in range(start, min(start + self._batch_size, len(self._held_out)))]

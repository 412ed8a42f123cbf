"""What a training stage gives the loop: its learners, a learning-rate schedule, and a step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.data.stats import DataStats
from pipeline.store.manifest import Metrics, Summary
from pipeline.training.context import StageContext
from pipeline.training.learner import Learner


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, a constant rate, and a linear decay. Steps count from 1."""

    steps: int
    warmup: int = 0
    decay: float = 0.0  # The share of the steps.

    @classmethod
    def for_fine_tuning(cls, steps: int) -> "Schedule":
        return cls(steps, warmup=min(steps // 20, 100), decay=0.9)

    @property
    def last_undecayed(self) -> int:
        """Up to this step, a longer run would have used the same rates."""
        return self.steps - math.ceil(round(self.steps * self.decay, 9))

    def at(self, step: int) -> float:
        rising = step / max(self.warmup, 1)
        falling = (self.steps + 1 - step) / (self.steps + 1 - self.last_undecayed)
        return min(rising, 1.0) * min(falling, 1.0)


class Task(ABC):
    """A training algorithm. The constructor builds its models and data. Every method runs on every rank."""

    learners: list[Learner]  # A checkpoint holds them all. The first becomes the artifact.
    schedule: Schedule
    data_stats: DataStats | None = None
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
        """What the next step depends on besides the learners, as JSON."""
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
        """Final adjustments and measurements, before the artifact is saved."""
        return Summary()

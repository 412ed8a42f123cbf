"""The learning-rate schedule."""

import math
from dataclasses import dataclass

from pipeline.config.stage import ScheduleConfig


@dataclass(frozen=True)
class Schedule:
    """Warmup-stable-decay (WSD): a linear warmup, a constant rate, and a decay. Steps count from 1."""

    steps: int
    warmup: int = 0
    decay: float = 0.0  # The fraction of the steps that the decay takes.
    cosine: bool = False  # Otherwise the decay is linear.

    @classmethod
    def of(cls, config: ScheduleConfig, steps: int, max_default_warmup: int = 100) -> "Schedule":
        """Build the schedule that a stage asks for. Its decay begins no earlier than its warmup ends."""
        warmup = min(steps // 20, max_default_warmup) if config.warmup_steps is None else config.warmup_steps
        decay = 0.0 if config.schedule == "constant" else min(config.decay, max(0.0, 1 - warmup / steps))
        return cls(steps, warmup, decay, config.schedule == "cosine")

    @property
    def last_undecayed(self) -> int:
        """The last step before the decay. Up to it, a longer run would have used the same learning rates."""
        return self.steps - math.ceil(round(self.steps * self.decay, 9))

    def at(self, step: int) -> float:
        """The multiplier of the peak learning rate at this step."""
        rising = step / max(self.warmup, 1)
        falling = min((self.steps + 1 - step) / (self.steps + 1 - self.last_undecayed), 1.0)
        return min(rising, 1.0) * ((1 - math.cos(math.pi * falling)) / 2 if self.cosine else falling)

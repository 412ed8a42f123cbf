"""The learning rate, as a share of its peak."""

import math
from dataclasses import dataclass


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

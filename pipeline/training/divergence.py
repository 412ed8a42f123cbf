"""Telling a loss that has blown up from one that is only noisy."""

from dataclasses import dataclass

# Counted in steps whose loss is high. A spike is over once `_RECOVERY_STEPS` in a row are normal.
_WARNING_STEPS, _LASTING_STEPS, _RECOVERY_STEPS = 8, 100, 3
_DECAY = 0.98
_ROUNDING = 1e-5


@dataclass
class Spike:
    first_step: int
    normal_loss: float
    peak_loss: float
    last_step: int
    high_steps: int = 0


class DivergenceMonitor:
    """A pure function of the losses so far, so every rank and every resume comes to the same verdict.

    With `start` the greater of the first loss and the chance-level loss, and with `mean` and `std` moving over the
    normal steps, a loss is high if it exceeds either of

        start + max(start / 2, 1)
        mean + max(mean, 1, 4 * std)

    It is also high if the model has collapsed to a uniform output: the loss has moved from its first value to the
    chance level, and is the same on every batch.
    """

    def __init__(self, chance_loss: float) -> None:
        self._chance_loss, self._step = chance_loss, 0
        self._first = self._previous = self._ceiling = self._mean = self._variance = 0.0
        self._spike: Spike | None = None
        self.last_divergence: Spike | None = None  # The latest spike that was long enough to warn of.

    def update(self, loss: float) -> None:
        self._step += 1
        if self._step == 1:
            self._first, self._mean = loss, max(loss, self._chance_loss)
            self._ceiling = self._mean + max(self._mean / 2, 1)
        collapsed, self._previous = self._has_collapsed(loss), loss
        if collapsed or loss > min(self._ceiling, self._mean + max(self._mean, 1, 4 * self._variance**0.5)):
            spike = self._spike = self._spike or Spike(
                self._step, self._first if collapsed else self._mean, loss, self._step
            )
            spike.peak_loss, spike.last_step = max(spike.peak_loss, loss), self._step
            spike.high_steps += 1
            if spike.high_steps >= _WARNING_STEPS:
                self.last_divergence = spike
            return
        if self._spike and self._step - self._spike.last_step >= _RECOVERY_STEPS:
            self._spike = None
        self._variance = _DECAY * (self._variance + (1 - _DECAY) * (loss - self._mean) ** 2)
        self._mean += (1 - _DECAY) * (loss - self._mean)

    def _has_collapsed(self, loss: float) -> bool:
        stuck = abs(loss - self._previous) < _ROUNDING
        return stuck and loss > self._chance_loss - _ROUNDING and abs(loss - self._first) > 100 * _ROUNDING

    @property
    def ongoing(self) -> Spike | None:
        return self._spike

    def is_lasting(self, at_end: bool) -> bool:
        """At the end of training, any divergence that has not recovered is for good."""
        return bool(self._spike and self._spike.high_steps >= (_WARNING_STEPS if at_end else _LASTING_STEPS))

"""Adaptive KL control (Ziegler et al., 2019)."""

from dataclasses import dataclass


@dataclass
class KLController:
    """Raises the KL coefficient while the KL is above `target`, and lowers it while below.

    Without a target, the coefficient is fixed.
    """

    coef: float
    target: float | None
    gain: float = 0.1

    def update(self, kl: float) -> None:
        if self.target:
            self.coef *= 1 + self.gain * min(max(kl / self.target - 1, -0.2), 1.0)

"""Advantages and losses: PPO (Schulman et al., 2017) on text (Ziegler et al., 2019), and GRPO (Shao et al., 2024).

Shapes: B episodes, T tokens in the longest completion. `mask` is true on real tokens, which come first in each row.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


def token_rewards(scores: Tensor, kl: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """[B, T] rewards: `-kl_coef * kl` on every token, plus the completion's score on its last."""
    rewards = -kl_coef * kl * mask
    rewards[torch.arange(len(mask)), mask.sum(1) - 1] += scores
    return rewards


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimation (GAE). The value after an episode's last token is zero.

    delta[t] = r[t] + gamma * V[t + 1] - V[t]
    A[t] = delta[t] + gamma * lam * A[t + 1]
    """
    values = values * mask
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = (rewards + gamma * next_values - values) * mask
    for t in reversed(range(mask.shape[1] - 1)):
        advantages[:, t] += gamma * lam * advantages[:, t + 1]
    return advantages


def group_advantages(scores: np.ndarray) -> np.ndarray:
    """GRPO's advantages for scores of shape [prompts, completions]: `(score - group mean) / group std`."""
    return (scores - scores.mean(1, keepdims=True)) / (scores.std(1, ddof=1, keepdims=True) + 1e-4)


def whiten(advantages: Tensor, mask: Tensor) -> Tensor:
    """Normalise the advantages to zero mean and unit variance over the real tokens."""
    real = advantages[mask]
    return (advantages - real.mean()) * torch.rsqrt(real.var(correction=0) + 1e-8) * mask


def clipped_policy_loss(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """PPO's clipped surrogate loss, per token: `-min(ratio * A, clamp(ratio, 1 - clip, 1 + clip) * A)`."""
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """PPO's value loss, per token: half the larger squared error of the clipped and the unclipped value."""
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


@dataclass
class RunningScale:
    """The running mean and variance of all scores so far, by Welford's algorithm."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # The sum of squared deviations from the mean.

    def standardise(self, scores: Tensor) -> Tensor:
        """Update the statistics with these scores, and return `(scores - mean) / std`."""
        for score in scores.tolist():
            self.count += 1
            self.mean += (delta := score - self.mean) / self.count
            self.squares += delta * (score - self.mean)
        return (scores - self.mean) / max((self.squares / self.count) ** 0.5, 1e-6)

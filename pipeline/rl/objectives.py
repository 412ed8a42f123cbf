"""Advantages and losses: PPO (Schulman et al., 2017) on text (Ziegler et al., 2019), and GRPO (Shao et al., 2024).

Shapes: B episodes, T tokens in the longest completion. `mask` is true on real tokens, which come first in each row.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


def token_rewards(scores: Tensor, kl: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """A penalty on every token for leaving the reference, and the reply's score on its last."""
    rewards = -kl_coef * kl * mask
    rewards[torch.arange(len(mask)), mask.sum(1) - 1] += scores
    return rewards


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimates. Nothing is worth anything after an episode's last token."""
    values = values * mask
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = (rewards + gamma * next_values - values) * mask
    for t in reversed(range(mask.shape[1] - 1)):
        advantages[:, t] += gamma * lam * advantages[:, t + 1]
    return advantages


def group_advantages(scores: np.ndarray) -> np.ndarray:
    """[prompts, replies]: each score's distance from its group's mean, in the group's standard deviations."""
    return (scores - scores.mean(1, keepdims=True)) / (scores.std(1, ddof=1, keepdims=True) + 1e-4)


def whiten(advantages: Tensor, mask: Tensor) -> Tensor:
    real = advantages[mask]
    return (advantages - real.mean()) * torch.rsqrt(real.var(correction=0) + 1e-8) * mask


def clipped_policy_loss(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """The PPO loss, for each token. Moving the ratio beyond 1 +- clip earns nothing more."""
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """For each token."""
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


@dataclass
class RunningScale:
    """The mean and the spread of all scores so far."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # Of the distances from the mean, summed.

    def standardise(self, scores: Tensor) -> Tensor:
        for score in scores.tolist():
            self.count += 1
            self.mean += (distance := score - self.mean) / self.count
            self.squares += distance * (score - self.mean)
        return (scores - self.mean) / max((self.squares / self.count) ** 0.5, 1e-6)

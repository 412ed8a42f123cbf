"""Advantage estimators: GAE for PPO (Schulman et al., 2017), and those that compare a group's completions.

Shapes: B episodes, T tokens in the longest completion. `mask` is true on real tokens, which come first in each row.
"""

from collections.abc import Callable

import torch
from torch import Tensor

# Maps the scores of two or more completions of one prompt to their advantages.
GroupEstimator = Callable[[Tensor], Tensor]


def grpo(scores: Tensor) -> Tensor:
    """Shao et al., 2024."""
    return (scores - scores.mean()) / (scores.std() + 1e-4)


def dr_grpo(scores: Tensor) -> Tensor:
    """Liu et al., 2025. Not dividing by the standard deviation keeps nearly tied groups from weighing more."""
    return scores - scores.mean()


def rloo(scores: Tensor) -> Tensor:
    """REINFORCE leave-one-out (Ahmadian et al., 2024): the baseline is the mean of the group's other scores."""
    return scores - (scores.sum() - scores) / (len(scores) - 1)


GROUP_ESTIMATORS: dict[str, GroupEstimator] = {"grpo": grpo, "dr_grpo": dr_grpo, "rloo": rloo}


def group_advantages(estimator: GroupEstimator, scores: Tensor, groups: Tensor, trained: Tensor) -> Tensor:
    """[B] advantages. They are exactly zero in a tied group, and for the episodes that are not trained on."""
    advantages = torch.zeros_like(scores)
    for group in groups.unique():
        members = (groups == group) & trained
        if len(scores[members].unique()) > 1:
            advantages[members] = estimator(scores[members].double()).float()
    return advantages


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


def whiten(advantages: Tensor, mask: Tensor) -> Tensor:
    """Normalise the advantages to zero mean and unit variance over the real tokens."""
    unmasked = advantages[mask]
    if len(unmasked) == 0:
        return torch.zeros_like(advantages)
    return (advantages - unmasked.mean()) * torch.rsqrt(unmasked.var(correction=0) + 1e-8) * mask

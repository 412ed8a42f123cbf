"""Reward functions: one interface for scoring completions in RL, ranking and evaluation.

A reward is a reward model, any other classifier, a user's Python function, or a weighted sum of these. Each takes
text, so it need not share the policy's tokenizer.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from pipeline.data.rows import PromptCompletion
from pipeline.models.frozen import FrozenModel, spec_of
from pipeline.models.spec import ModelSpec
from pipeline.rewards.functions import PythonReward
from pipeline.rewards.models import ClassifierReward, RewardModel, reads_conversations
from pipeline.store.inputs import Function, Input

RewardFunction = Callable[[Sequence[PromptCompletion]], list[float]]
Loader = Callable[[ModelSpec], FrozenModel]


@dataclass(frozen=True)
class WeightedSum:
    """A reward function that is a weighted sum of others."""

    weights: list[float]
    rewards: list[RewardFunction]

    def __call__(self, samples: Sequence[PromptCompletion]) -> list[float]:
        return np.dot(self.weights, [reward(samples) for reward in self.rewards]).tolist()


def load_reward(source: Input, dtype: torch.dtype, device: torch.device, load: Loader | None = None) -> RewardFunction:
    """Load a Python function, a reward model or a classifier as a reward function. `load` may shard a reward model."""
    if isinstance(source, Function):
        return PythonReward(source)
    spec = spec_of(source)
    if reads_conversations(spec):
        return RewardModel(load(spec) if load else FrozenModel(spec, dtype, device))
    return ClassifierReward(spec, dtype, device)


def load_rewards(
    weights: Mapping[str, float],
    inputs: Mapping[str, Input],
    dtype: torch.dtype,
    device: torch.device,
    load: Loader | None = None,
) -> RewardFunction:
    """Load a stage's rewards and combine them by weight. Both mappings are keyed by role."""
    rewards = [load_reward(inputs[role], dtype, device, load) for role in weights]
    return rewards[0] if list(weights.values()) == [1] else WeightedSum(list(weights.values()), rewards)


def approximate_tokens(sample: PromptCompletion) -> int:
    """Estimate a sample's token count, to size micro-batches without the reward's tokenizer."""
    row, completion = sample
    return 16 + (sum(len(turn["content"]) for turn in row.prompt) + len(completion)) // 3

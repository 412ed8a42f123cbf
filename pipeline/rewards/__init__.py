"""Reward functions: one interface for scoring completions in RL, ranking and evaluation.

A reward is a reward model, any other classifier, a generative judge, a user's Python function, a built-in one, or a
weighted sum of these. Each takes text, so it need not share the policy's tokenizer.
"""

from pipeline.rewards.loading import RewardFunction, load_reward
from pipeline.rewards.weighted import Rewards

__all__ = ["RewardFunction", "Rewards", "load_reward"]

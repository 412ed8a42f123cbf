"""PPO (Schulman et al., 2017) for RLHF. One step is a rollout, followed by a few epochs of mini-batch updates.

The rollout and the policy's loss are shared with GRPO, in `pipeline.rl`. This file adds the critic.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.core.rng import permutation
from pipeline.models.batch import PackedBatch
from pipeline.models.spec import ModelSpec
from pipeline.rewards.weighted import WeightedRewards
from pipeline.rl.advantages import gae, token_rewards, whiten
from pipeline.rl.losses import clipped_value_loss
from pipeline.rl.rollout import Rollout, Segment, select_tokens
from pipeline.rl.task import RLTask
from pipeline.training.context import StageContext
from pipeline.training.learner import LossSums, build_learner, mean_over
from pipeline.training.task import StepMetrics
from stages.ppo.config import PPOConfig
from stages.ppo.pretraining_loss import PretrainingLoss


class PPO(RLTask):
    """Trains a policy and a critic on rollouts, with a per-token KL penalty in the reward."""

    config: PPOConfig

    def __init__(self, context: StageContext[PPOConfig]) -> None:
        super().__init__(context)
        config = context.config
        self.critic = build_learner(
            context,
            _critic_spec(self.start, self.rewards, self.data.longest_row, context.seed),
            self.data,
            name="critic",
            lr=config.critic_lr or self.policy.peak_lr,
            setup=self.policy.engine.setup,
            embedding_lr_factor=config.embedding_factor(self.start.parameters),
        )
        self.learners.append(self.critic)
        self.critic_warmup = config.critic_warmup_steps(self.schedule.steps)
        self.pretraining_loss = PretrainingLoss(context, self.policy, self.data.longest_row)

    def step(self, step: int) -> StepMetrics:
        config = self.config
        batch, sampling_metrics = self.sample(step)
        episodes = sorted(chain(*batch.groups), key=lambda episode: -episode.tokens)
        rollout = self.rollout([episodes])
        layout = rollout.layout
        values = torch.from_numpy(np.concatenate(self.critic.score(self.critic, layout.sequences)))

        scores = rollout.scores
        if self.reward_scale:
            scores = (scores - self.reward_scale.mean) / self.reward_scale.std
        rewards = token_rewards(scores, rollout.kl, layout.lengths, self.kl_controller.coef)
        advantages = gae(rewards, values, layout.lengths, config.gamma, config.gae_lambda)
        returns = advantages + values
        value_loss = partial(self.value_loss, rollout, values, returns)
        advantages = whiten(advantages, rollout.loss_mask)

        if self.critic_warmup:  # The policy's learning rate warms up once the critic has.
            policy_steps = max(step - self.critic_warmup, 0)
            self.policy.lr *= min(policy_steps / max(self.schedule.warmup, 1), 1)
        policy_updates = []
        critic_updates = []
        for indices in self.mini_batches(step, len(rollout.episodes)):
            policy_term = self.policy_term(rollout, advantages, indices)
            policy_updates.append(self.policy.update(policy_term, *self.pretraining_loss.terms()))
            value_term = replace(policy_term, loss=value_loss)  # The same episodes, and the same count of tokens.
            critic_updates.append(self.critic.update(value_term))
        return {
            **mean_over(policy_updates),
            "value_loss": mean_over(critic_updates)["loss"],
            "ratio_gap": policy_updates[0]["ratio_gap"],
            **self.end_step(step, [list(chain(*batch.sampled))], rollout, layout.episode_means(advantages)),
            **sampling_metrics,
        }

    def mini_batches(self, step: int, episodes: int) -> Iterator[list[int]]:
        """Yield the episode indices of each mini-batch, reshuffled for every PPO epoch."""
        for epoch in range(self.config.ppo_epochs):
            shuffled = permutation((self.seed, "mini-batches", step, epoch), episodes)
            for part in np.array_split(shuffled, min(self.config.mini_batches, episodes)):
                yield sorted(part.tolist())

    def value_loss(
        self, rollout: Rollout, old_values: Tensor, returns: Tensor, segments: Sequence[Segment], batch: PackedBatch
    ) -> LossSums:
        """The critic's clipped value loss, summed over a micro-batch's sampled tokens."""
        values = self.critic(batch)
        old_values = select_tokens(old_values, segments, batch.device)
        returns = select_tokens(returns, segments, batch.device)
        mask = select_tokens(rollout.loss_mask, segments, batch.device)
        return {"loss": (clipped_value_loss(values, old_values, returns, self.config.value_clip) * mask).sum()}

    def resolved_settings(self) -> dict[str, Any]:
        return super().resolved_settings() | {"critic_lr": self.critic.peak_lr, "critic_warmup": self.critic_warmup}


def _critic_spec(start: ModelSpec, rewards: WeightedRewards, longest_row: int, seed: int) -> ModelSpec:
    """Start the critic from the reward model, if that has the policy's vocabulary and a long enough context.

    Otherwise use the policy's backbone with a new value head.
    """
    reward_model = rewards.reward_model
    if reward_model:
        reward = reward_model.spec
        vocabulary = start.chat.tokenizer.get_vocab()
        if reward.chat.tokenizer.get_vocab() == vocabulary and reward.context >= longest_row:
            return reward
    return ModelSpec(start.folder, "reward", new_head=True, seed=seed)

"""PPO (Schulman et al., 2017) for RLHF. One step is a rollout, followed by a few epochs of mini-batch updates.

The PPO loss is `PPO.policy_loss`, and the critic's is `PPO.value_loss`. The formulas are in `pipeline.rl.objectives`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from pipeline.core.devices import to_device
from pipeline.core.errors import UsageError
from pipeline.core.rng import permutation, seed_of
from pipeline.data.sequences import TokenSequence
from pipeline.data.shards import TRAIN, Shards
from pipeline.evaluation.metrics import diversity
from pipeline.models.spec import ModelSpec, corpus_for
from pipeline.rewards.models import RewardModel
from pipeline.rl.actor import Actor
from pipeline.rl.kl_control import KLController
from pipeline.rl.monitors import reward_hacking_warnings
from pipeline.rl.objectives import RunningScale, clipped_policy_loss, clipped_value_loss, gae, token_rewards, whiten
from pipeline.store.inputs import Stored
from pipeline.store.manifest import Metrics, Summary
from pipeline.training.context import StageContext
from pipeline.training.learner import Learner, LossSums, LossTerm, build_learner, mean_over
from pipeline.training.task import StepMetrics, Task
from stages.ppo.config import PPOConfig
from stages.ppo.rollout import Rollout, roll_out

_KL_TARGET, _INITIAL_KL_COEF = 5.0, 0.2


@dataclass(frozen=True)
class Experience:
    """A rollout with its whitened advantages and its returns, both [B, T]."""

    rollout: Rollout
    advantages: Tensor
    returns: Tensor


class PretrainingLoss:
    """PPO-ptx (Ouyang et al., 2022): mixes in the pretraining loss, to limit forgetting."""

    def __init__(self, context: StageContext[PPOConfig], policy: Learner, length: int) -> None:
        config = context.config
        self._weight, self._policy, self._length = config.pretrain_coef, policy, length
        self._batch_size = math.ceil(config.batch_size / config.mini_batches)
        if isinstance(corpus := context.inputs.get("corpus"), Stored):
            self._shards = Shards(corpus_for(policy.engine.spec, corpus), TRAIN, length)
            if not any(self._shards.sizes):
                raise UsageError(f"No shard of {corpus.name} has {length + 1} tokens, which `pretrain_coef` needs.")
            self._sampler = self._shards.sampler(seed_of((context.seed, "rehearsal")))

    def terms(self) -> list[LossTerm]:
        """Return the extra loss term for the policy's next update, or none if `pretrain_coef` is 0.

        The optimizer's update count gives the position in the corpus, because every checkpoint already stores it.
        """
        if not self._weight:
            return []
        update = self._policy.engine.optimizer.updates + 1
        self._shards.prefetch(self._sampler, (update - 1) * self._batch_size)
        batch = self._sampler.batch(update, self._batch_size, update * self._batch_size)
        return [LossTerm(batch, self._loss, self._batch_size * self._length, self._weight, "pretrain_")]

    def _loss(self, samples: Sequence[tuple[int, int]]) -> LossSums:
        return {"loss": self._policy([TokenSequence.for_lm(self._shards.read(*sample)) for sample in samples])}


class PPO(Task):
    """Trains a policy and a critic on rollouts, with a per-token KL penalty against the reference model."""

    def __init__(self, context: StageContext[PPOConfig]) -> None:
        self.config = config = context.config
        self.seed = context.seed
        self.actor = actor = Actor(context)
        self.policy, self.schedule = actor.policy, actor.schedule
        self.critic = build_learner(
            context,
            _critic_spec(actor, context.seed),
            actor.longest,
            name="critic",
            lr=config.critic_lr or self.policy.peak_lr,
            setup=self.policy.engine.setup,
        )
        self.learners, self.data_stats = [self.policy, self.critic], actor.prompts.stats
        self.pretraining_loss = PretrainingLoss(context, self.policy, actor.longest)
        # A reward model's scores are standardised already. A classifier, a function or a sum may have any scale.
        self.scale = None if isinstance(actor.reward, RewardModel) else RunningScale()
        # A base model that just continues its prompt has no end-of-turn token, so it is not penalised for going on.
        self.unfinished_penalty = 0.0 if actor.start.chat.continues else config.unfinished_penalty
        if config.kl_coef is None:
            self.kl = KLController(_INITIAL_KL_COEF, config.kl_target or _KL_TARGET)
        else:
            self.kl = KLController(config.kl_coef, None)

    def step(self, step: int) -> StepMetrics:
        config = self.config
        rollout = roll_out(self.actor, self.critic, self.actor.prompts.at(step), (self.seed, "rollout", step))
        mask = rollout.mask

        kl = rollout.logprobs - rollout.reference_logprobs
        scores = self.scale.standardise(rollout.scores) if self.scale else rollout.scores
        scores = scores - self.unfinished_penalty * ~rollout.finished
        rewards = token_rewards(scores, kl, mask, self.kl.coef)
        advantages = gae(rewards, rollout.values, mask, config.gamma, config.gae_lambda)
        experience = Experience(rollout, whiten(advantages, mask), returns=advantages + rollout.values)

        policy_updates, critic_updates = [], []
        for episodes in self.mini_batches(step, len(mask)):
            tokens, extra_losses = int(mask[episodes].sum()), self.pretraining_loss.terms()
            policy_updates.append(
                self.policy.update(episodes, partial(self.policy_loss, experience), tokens, *extra_losses)
            )
            critic_updates.append(self.critic.update(episodes, partial(self.value_loss, experience), tokens))

        mean_kl = float(kl.sum(1).mean())
        metrics: StepMetrics = {
            **mean_over(policy_updates),
            "value_loss": mean_over(critic_updates)["loss"],
            # Before the first update the ratio should be 1. Any gap is numerical error between decoding and training.
            "ratio_gap": policy_updates[0]["ratio_gap"],
            "score": float(rollout.scores.mean()),
            "kl": mean_kl,
            "kl_coef": self.kl.coef,
            "entropy": float(rollout.entropies[mask].mean()),
            "length": float(mask.sum(1).float().mean()),
            "eos_share": float(rollout.finished.float().mean()),
            "diversity": diversity(rollout.texts),
            "episodes": len(mask),
            "tokens": sum(len(row.ids) for row in rollout.rows),
        }
        self.kl.update(mean_kl)
        return metrics

    def mini_batches(self, step: int, episodes: int) -> Iterator[list[int]]:
        """Yield the episode indices of each mini-batch, reshuffled for every PPO epoch."""
        for epoch in range(self.config.ppo_epochs):
            shuffled = permutation((self.seed, "mini-batches", step, epoch), episodes)
            for part in np.array_split(shuffled, min(self.config.mini_batches, episodes)):
                yield sorted(part.tolist())

    def policy_loss(self, experience: Experience, episodes: Sequence[int]) -> LossSums:
        """The PPO loss (clipped surrogate objective), summed over these episodes' completion tokens."""
        rollout, clip = experience.rollout, self.config.clip
        logprobs = self.policy([rollout.rows[index] for index in episodes], self.config.temperature)
        old_logprobs, advantages = _completion_tokens(
            episodes, rollout, logprobs, rollout.logprobs, experience.advantages
        )
        ratio = (logprobs - old_logprobs).exp()
        gap = (ratio.detach() - 1).abs()
        loss = clipped_policy_loss(ratio, advantages, clip)
        return {"loss": loss.sum(), "clip_fraction": (gap > clip).sum(), "ratio_gap": gap.sum()}

    def value_loss(self, experience: Experience, episodes: Sequence[int]) -> LossSums:
        """The critic's clipped value loss, summed over these episodes' completion tokens."""
        rollout = experience.rollout
        values = self.critic([rollout.rows[index] for index in episodes])
        old_values, returns = _completion_tokens(episodes, rollout, values, rollout.values, experience.returns)
        return {"loss": clipped_value_loss(values, old_values, returns, self.config.value_clip).sum()}

    def warnings(self, history: Sequence[Metrics]) -> dict[str, str]:
        return reward_hacking_warnings(history)

    def early_stop(self, metrics: Metrics) -> str | None:
        if (budget := self.config.kl_budget) and metrics["kl"] >= budget:
            return f"the KL is {metrics['kl']:.3g} nats per completion, and `kl_budget` is {budget:g}."
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"kl_coef": self.kl.coef} | ({"scale": asdict(self.scale)} if self.scale else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.kl.coef = state["kl_coef"]
        self.scale = RunningScale(**state["scale"]) if "scale" in state else None

    def finish(self) -> Summary:
        return self.actor.before_and_after()


def _critic_spec(actor: Actor, seed: int) -> ModelSpec:
    """Start the critic from the reward model, if that has the policy's vocabulary and a long enough context.

    Otherwise use the policy's backbone with a new value head.
    """
    if isinstance(actor.reward, RewardModel):
        reward, vocabulary = actor.reward.spec, actor.start.chat.tokenizer.get_vocab()
        if reward.chat.tokenizer.get_vocab() == vocabulary and reward.context >= actor.longest:
            return reward
    return ModelSpec(actor.start.folder, "reward", new_head=True, seed=seed)


def _completion_tokens(episodes: Sequence[int], rollout: Rollout, like: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Select these episodes' unpadded tokens from [B, T] tensors, flattened like the model's output `like`."""
    rows = list(episodes)
    return [to_device(tensor[rows][rollout.mask[rows]], like.device) for tensor in tensors]

"""The recipe keys of a `ppo` stage."""

from dataclasses import replace
from typing import Self

from pydantic import model_validator

from pipeline.config.inputs import InputSpec
from pipeline.config.rollouts import RLConfig
from pipeline.config.shapes import Workload
from pipeline.config.values import BatchSize, Count, Fraction, ModelReference, NonNegative, NonNegativeInt, Positive
from pipeline.core.errors import UsageError


class PPOConfig(RLConfig):
    revision = 4
    metrics = (*RLConfig.metrics, "value_loss")
    unfingerprinted = RLConfig.unfingerprinted | {"corpus"}
    tuned_lr = 1e-4
    lr_falloff = 0.6
    initial_kl_coef = 0.2
    kl_target_at_held_length = 6.0  # KL is summed over a completion, and the policy may not save on it by ending early.

    batch_size: BatchSize = 64
    """Episodes per rollout, across all workers."""
    pretrain_coef: NonNegative = 0.0
    """The weight of the pretraining loss (PPO-ptx). Each update adds one corpus sequence per episode."""
    corpus: ModelReference | None = None
    """The tokenize stage or artifact that `pretrain_coef` reads. By default the nearest earlier one."""
    ppo_epochs: Count = 2
    """Epochs over each rollout."""
    mini_batches: Count = 2
    """Mini-batches, and so optimizer updates, per PPO epoch."""
    value_clip: Positive = 0.2
    """The clip range of the value loss: how far a value may move from its rollout estimate."""
    gamma: Fraction = 1.0
    """The discount factor."""
    gae_lambda: Fraction = 1.0
    """The lambda of generalised advantage estimation (GAE). Higher means less bias and more variance."""
    critic_lr: Positive | None = None
    """The critic's learning rate. By default the policy's."""
    critic_warmup: NonNegativeInt | None = None
    """The first steps, in which only the critic learns. Defaults to 5% of the steps, up to 20."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.mini_batches > self.batch_size:
            raise ValueError(f"{self.batch_size} episodes do not make {self.mini_batches} mini-batches")
        if self.corpus and "pretrain_coef" not in self.model_fields_set:
            raise ValueError("`corpus` is read only for the pretraining loss. Set `pretrain_coef` too, or remove it")
        return self

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys()
        if not self.pretrain_coef:
            idle["corpus"] = "`pretrain_coef` is 0"
        if self.ppo_epochs * self.mini_batches == 1 and self.importance_cap:
            reason = "a rollout's first update is never clipped, and `ppo_epochs` and `mini_batches` are 1"
            idle |= dict.fromkeys(("clip", "clip_high", "value_clip"), reason)
        return idle

    def critic_warmup_steps(self, steps: int) -> int:
        if self.critic_warmup is None:
            return min(steps // 20, 20)
        if self.critic_warmup >= steps:
            raise UsageError(f"`critic_warmup` leaves none of the {steps} steps to the policy. Lower it.")
        return self.critic_warmup

    def needs(self) -> dict[str, InputSpec]:
        needs = super().needs()
        if self.pretrain_coef:
            needs["corpus"] = InputSpec(self.corpus, ("tokens",), ("tokenize",))
        return needs

    def reported(self) -> tuple[str, ...]:
        return (*super().reported(), "pretrain_loss") if self.pretrain_coef else super().reported()

    def workload(self, context: int, data_tokens: int | None) -> Workload:
        """The policy, reference and critic read each episode, and two train on it. Prompts are half of the tokens."""
        return replace(
            super().workload(context, 2 * data_tokens if data_tokens else None),
            rows=self.batch_size // self.mini_batches,
            passes=3 + 2 * 3 * self.ppo_epochs,
            critic_passes=1 + 3 * self.ppo_epochs,
            reference_role=self.reference_role,
            sampled=self.batch_size,
        )

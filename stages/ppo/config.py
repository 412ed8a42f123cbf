"""The recipe keys of a `ppo` stage."""

from dataclasses import replace
from types import MappingProxyType
from typing import Self

from pydantic import model_validator

from pipeline.config.inputs import InputSpec
from pipeline.config.rewards import RolloutConfig
from pipeline.config.shapes import Workload
from pipeline.config.stage import PROMPTS_CORRECTED, Revision
from pipeline.config.values import BatchSize, Count, Fraction, ModelReference, NonNegative, Positive


class PPOConfig(RolloutConfig):
    revision = 2
    revision_history = MappingProxyType({2: Revision(corrects=PROMPTS_CORRECTED)})
    metrics = (
        *RolloutConfig.metrics,
        *("episodes_per_second", "score", "kl", "kl_coef", "entropy", "length", "eos_share"),
        *("clip_fraction", "ratio_gap", "value_loss", "diversity"),
    )
    unfingerprinted = RolloutConfig.unfingerprinted | {"corpus"}
    tuned_lr, lr_falloff = 1e-4, 0.6

    batch_size: BatchSize = 64
    """Episodes per rollout, across all workers."""
    kl_target: Positive | None = None
    """The target of the adaptive KL controller, in nats per completion. The default is 5."""
    kl_coef: NonNegative | None = None
    """A fixed KL coefficient, instead of `kl_target`."""
    kl_budget: Positive | None = None
    """Stop early once a step's mean KL from the reference model reaches this many nats per completion."""
    pretrain_coef: NonNegative = 0.0
    """The weight of the pretraining loss (PPO-ptx). Each update adds one corpus sequence per episode."""
    corpus: ModelReference | None = None
    """The tokenize stage or artifact that `pretrain_coef` reads. By default the nearest earlier one."""
    unfinished_penalty: NonNegative = 1.0
    """Subtracted from the score of a completion with no stop token, in standard deviations of the reward."""
    ppo_epochs: Count = 2
    """Epochs over each rollout."""
    mini_batches: Count = 2
    """Mini-batches, and so optimizer updates, per PPO epoch."""
    clip: Positive = 0.2
    """The clip range: the probability ratio is clipped to [1 - clip, 1 + clip]."""
    value_clip: Positive = 0.2
    """The clip range of the value loss: how far a value may move from its rollout estimate."""
    gamma: Fraction = 1.0
    """The discount factor."""
    gae_lambda: Fraction = 0.95
    """The lambda of generalised advantage estimation (GAE). Higher means less bias and more variance."""
    critic_lr: Positive | None = None
    """The critic's learning rate. By default the policy's."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.kl_target is not None and self.kl_coef is not None:
            raise ValueError("give only one of kl_target and kl_coef; `kl_target=null` in an override unsets it")
        if self.mini_batches > self.batch_size:
            raise ValueError(f"{self.batch_size} episodes do not make {self.mini_batches} mini-batches")
        return self

    def needs(self) -> dict[str, InputSpec]:
        corpus = {"corpus": InputSpec(self.corpus, ("tokens",), ("tokenize",))} if self.pretrain_coef else {}
        return super().needs() | corpus

    def reported(self) -> tuple[str, ...]:
        return (*self.metrics, "pretrain_loss") if self.pretrain_coef else self.metrics

    def workload(self, context: int, data_tokens: int | None) -> Workload:
        """Four models run forward on each episode, and two train on it. Prompts are taken to be half of the tokens."""
        work = super().workload(context, data_tokens and 2 * data_tokens)
        rows, passes = self.batch_size // self.mini_batches, 4 + 2 * 3 * self.ppo_epochs
        work = replace(work, rows=rows, passes=passes, utilisation=0.15, sampled=self.batch_size)
        return replace(work, trained=2, frozen=1 if self.lora else 2)

"""The recipe keys of a `ppo` stage."""

from dataclasses import replace
from typing import Self

from pydantic import model_validator

from pipeline.config.inputs import InputSpec
from pipeline.config.rewards import RolloutConfig
from pipeline.config.shapes import Workload
from pipeline.config.values import Count, Fraction, ModelReference, NonNegative, Positive


class PPOConfig(RolloutConfig):
    revision = 1
    metrics = (
        *RolloutConfig.metrics,
        *("episodes_per_second", "score", "kl", "kl_coef", "entropy", "length", "eos_share"),
        *("clip_fraction", "ratio_gap", "value_loss", "diversity"),
    )
    unfingerprinted = RolloutConfig.unfingerprinted | {"corpus"}
    tuned_lr, lr_falloff = 1e-4, 0.6

    batch_size: Count = 64
    """Episodes in one rollout, over all workers."""
    kl_target: Positive | None = None
    """Steer the KL coefficient toward so many nats a reply. The default is 5."""
    kl_coef: NonNegative | None = None
    """A fixed KL coefficient, in place of `kl_target`."""
    kl_budget: Positive | None = None
    """End the stage after the first step whose replies are, on average, so many nats from the reference."""
    pretrain_coef: NonNegative = 0.0
    """The weight of the pretraining loss, on as many sequences of the corpus as an update has episodes."""
    corpus: ModelReference | None = None
    """For `pretrain_coef`: a tokenize stage or artifact. By default the nearest earlier one."""
    unfinished_penalty: NonNegative = 1.0
    """Taken from the score of a reply that does not end, in standard deviations of the reward."""
    ppo_epochs: Count = 2
    """Passes over each rollout."""
    mini_batches: Count = 2
    """Updates in each pass."""
    clip: Positive = 0.2
    """How far the probability ratio may move."""
    value_clip: Positive = 0.2
    """How far a value may move."""
    gamma: Fraction = 1.0
    """The discount."""
    gae_lambda: Fraction = 0.95
    """Trades the advantages' bias for variance."""
    critic_lr: Positive | None = None
    """By default the policy's."""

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
        """Four models read each episode, and two of them then train on it. The prompts' file is half of the tokens."""
        work = super().workload(context, data_tokens and 2 * data_tokens)
        rows, passes = self.batch_size // self.mini_batches, 4 + 2 * 3 * self.ppo_epochs
        work = replace(work, rows=rows, passes=passes, utilisation=0.15, sampled=self.batch_size)
        return replace(work, trained=2, frozen=1 if self.lora else 2)

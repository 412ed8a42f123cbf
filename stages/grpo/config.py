"""The recipe keys of a `grpo` stage."""

from dataclasses import replace
from types import MappingProxyType
from typing import Annotated, Self

from pydantic import Field, model_validator

from pipeline.config.rewards import RolloutConfig
from pipeline.config.shapes import Workload
from pipeline.config.stage import PROMPTS_CORRECTED, Revision
from pipeline.config.values import BatchSize, Count, GroupSize, NonNegative, Positive
from pipeline.core import limits


class GRPOConfig(RolloutConfig):
    revision = 2
    revision_history = MappingProxyType({2: Revision(corrects=PROMPTS_CORRECTED)})
    metrics = (
        *RolloutConfig.metrics,
        *("episodes_per_second", "score", "kl", "entropy", "length", "eos_share", "clip_fraction", "diversity"),
    )
    tuned_lr, lr_falloff = 2e-4, 0.6

    batch_size: BatchSize = 8
    """Prompts per rollout, across all workers."""
    group_size: Annotated[GroupSize, Field(ge=2)] = 8
    """Completions sampled per prompt."""
    kl_coef: NonNegative = 0.04
    """The weight of the per-token KL penalty against the reference model."""
    iterations: Count = 1
    """Optimizer updates per rollout."""
    clip: Positive = 0.2
    """The clip range: the probability ratio is clipped to [1 - clip, 1 + clip]."""

    @model_validator(mode="after")
    def _check_rollout_size(self) -> Self:
        if (episodes := self.batch_size * self.group_size) > limits.BATCH_SIZE:
            raise ValueError(f"`batch_size * group_size` is {episodes:,}, and may be at most {limits.BATCH_SIZE:,}")
        return self

    def workload(self, context: int, data_tokens: int | None) -> Workload:
        work = super().workload(context, data_tokens and 2 * data_tokens)
        episodes, tokens = self.batch_size * self.group_size, work.tokens and work.tokens * self.group_size
        work = replace(work, tokens=tokens, rows=episodes, sampled=episodes, passes=3 + 3 * self.iterations)
        return replace(work, utilisation=0.15, frozen=1 if self.lora else 2)

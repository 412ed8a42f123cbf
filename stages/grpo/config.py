"""The recipe keys of a `grpo` stage."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from pipeline.config.rollouts import RLConfig
from pipeline.config.shapes import Workload
from pipeline.config.values import BatchSize, Count, GroupSize
from pipeline.core import limits

_CHECKABLE_KL_COEF = 0.04
_GSPO_CLIPS = {"clip": 3e-4, "clip_high": 4e-4}


class GRPOConfig(RLConfig):
    revision = 4
    tuned_lr = 2e-4
    lr_falloff = 0.6
    initial_kl_coef = 0.15
    kl_target_at_held_length = 4.0

    batch_size: BatchSize = 8
    """Prompts per rollout, across all workers."""
    group_size: Annotated[GroupSize, Field(ge=2)] = 8
    """Completions sampled per prompt."""
    iterations: Count = 1
    """Optimizer updates per rollout."""
    advantage: Literal["grpo", "dr_grpo", "rloo"] = "grpo"
    """The advantage estimator. `dr_grpo` also sets that `loss`, unless another is given."""
    loss: Literal["dapo", "dr_grpo", "gspo"] = "dapo"
    """The policy loss. `dr_grpo` also sets that `advantage`, and `gspo` its own clip ranges, unless they are given."""
    resample_tied: bool = False
    """Replace the groups whose completions all have the same reward, as in DAPO."""

    @model_validator(mode="before")
    @classmethod
    def _method_defaults(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        if "dr_grpo" in (raw.get("advantage"), raw.get("loss")):
            raw = {"advantage": "dr_grpo", "loss": "dr_grpo"} | raw
        if raw.get("loss") == "gspo" and "clip" not in raw:
            raw = _GSPO_CLIPS | raw
        return raw

    @model_validator(mode="after")
    def _check_rollout_size(self) -> Self:
        episodes = self.batch_size * self.group_size
        if episodes > limits.BATCH_SIZE:
            raise ValueError(f"`batch_size * group_size` is {episodes:,}, and may be at most {limits.BATCH_SIZE:,}")
        return self

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys()
        if self.iterations == 1 and self.importance_cap:
            chosen = [key for key, preset in _GSPO_CLIPS.items() if getattr(self, key) != preset]
            idle |= dict.fromkeys(chosen, "a rollout's first update is never clipped, and `iterations` is 1")
        return idle

    def kl_control(self, learned_reward: bool, holds_length: bool) -> tuple[float, float | None]:
        """A checkable reward is hard to hack, and may need the policy to move far, so by default it has no target."""
        if learned_reward or self.kl_coef is not None or self.kl_target:
            return super().kl_control(learned_reward, holds_length)
        return _CHECKABLE_KL_COEF, None

    def workload(self, context: int, data_tokens: int | None) -> Workload:
        workload = super().workload(context, 2 * data_tokens if data_tokens else None)
        episodes = self.batch_size * self.group_size
        return replace(
            workload,
            tokens=workload.tokens * self.group_size if workload.tokens else None,
            rows=episodes,
            passes=3 + 3 * self.iterations,
            reference_role=self.reference_role,
            sampled=episodes,
        )

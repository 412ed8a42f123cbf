"""The base configs of the stages that train a policy on its own episodes."""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from pipeline.config.generator import VLLM_TEMPERATURES, GeneratorConfig
from pipeline.config.inputs import InputSpec
from pipeline.config.reference import ReferenceConfig
from pipeline.config.rewards import REWARD_METRIC, RewardsConfig
from pipeline.config.shapes import Shape
from pipeline.config.stage import ChatDataConfig, FineTuningConfig, ScheduleConfig, size_scale
from pipeline.config.tools import TOOL_INPUTS, ToolsConfig
from pipeline.config.values import Count, Fraction, NonNegative, NonNegativeInt, Positive
from pipeline.core.errors import UsageError
from pipeline.store.names import RULE_OR_JUDGE

_EMBEDDING_LR_FACTOR = 30.0
_KL_TARGET = 5.0


def default_completion_length(max_length: int) -> int:
    return min(max_length // 2, 512)


class RolloutConfig(ChatDataConfig, ScheduleConfig, ToolsConfig, FineTuningConfig):
    """The base config of a stage that trains a policy on its own episodes: PPO, GRPO or distillation."""

    product = "chat"
    layout = "prompts"
    unfingerprinted = FineTuningConfig.unfingerprinted | TOOL_INPUTS | {"generator"}
    metrics: ClassVar[tuple[str, ...]] = (
        *FineTuningConfig.metrics,
        *("episodes_per_second", "entropy", "length", "eos_share", "ratio_gap", "diversity", "decode_batch"),
    )

    decay: Fraction = 0.2
    """The final fraction of the steps, over which the learning rate decays to zero."""
    max_new_tokens: Count | None = None
    """The maximum length of a turn in tokens. Defaults to half of `max_length`, up to 512."""
    temperature: Positive = 1.0
    """The rollouts' sampling temperature, which also applies to every model's log-probabilities."""
    lag: NonNegativeInt = 0
    """How many steps sampling runs ahead of training. Step n's episodes are from the weights after step n - 1 - lag."""
    generator: GeneratorConfig | None = None
    """A vLLM server to sample on, as `{vllm: URL}`. By default Baton samples."""
    importance_cap: NonNegative = 3.0
    """The largest importance weight that corrects for `lag` and the sampler's rounding. With 0, there is none."""
    embedding_lr_factor: Positive | None = None
    """The embeddings' learning rate, as a multiple of `lr`. By default 1 or, with a reward model, up to 30."""

    @model_validator(mode="after")
    def _check_importance_cap(self) -> Self:
        if 0 < self.importance_cap < 1:
            raise ValueError("`importance_cap` must be 0, or at least 1")
        if self.lag and not self.importance_cap:
            raise ValueError("`lag` needs importance weights, so `importance_cap` must be at least 1")
        return self

    @model_validator(mode="after")
    def _check_temperature(self) -> Self:
        lowest, highest = VLLM_TEMPERATURES
        if self.generator and not lowest <= self.temperature <= highest:
            raise ValueError(f"vLLM samples only at a `temperature` from {lowest:g} to {highest:g}")
        return self

    def fingerprinted_settings(self) -> dict[str, Any]:
        """vLLM draws other samples than Baton does. Which server it is does not matter."""
        return super().fingerprinted_settings() | ({"generator": "vllm"} if self.generator else {})

    def embedding_factor(self, parameters: int) -> float:
        return self.embedding_lr_factor or 1.0

    def reported(self) -> tuple[str, ...]:
        metrics = [name for name in self.metrics if name != "decode_batch" or not self.generator]
        return (*metrics, *self.episode_metrics())

    def idle_keys(self) -> dict[str, str]:
        """Return the keys that the other settings leave without effect, each with the reason.

        They are warned of and not refused, since a sweep may vary those other settings.
        """
        idle = self.idle_tool_keys()
        idle["stop_on_divergence"] = "a loss on the policy's own samples does not show divergence. Set a gate"
        if self.lora and self.embedding_lr_factor != 1:
            idle["embedding_lr_factor"] = "`lora` keeps the embeddings frozen"
        return idle

    def needs(self) -> dict[str, InputSpec]:
        return FineTuningConfig.needs(self) | self.tool_needs()

    def shape(self, inputs: Mapping[str, Shape]) -> Shape:
        context = inputs["from"].context
        if context:
            self.completion_length(context)
        return inputs["from"]

    def completion_length(self, context: int) -> int:
        """Return the maximum length of a turn, and check that it leaves at least one token for the prompt."""
        max_length = self.row_length(context)
        if (self.max_new_tokens or 0) >= max_length:
            raise UsageError(
                f"`max_new_tokens` is {self.max_new_tokens}, "
                f"which leaves none of the {max_length} tokens for the prompt."
            )
        return self.max_new_tokens or default_completion_length(max_length)

    def max_sampled_tokens(self, context: int) -> int:
        """The most tokens that the policy may sample in an episode, over all its turns."""
        turns = self.max_turns if self.has_tools else 1
        return min(turns * self.completion_length(context), self.row_length(context))


class RLConfig(RolloutConfig, RewardsConfig, ReferenceConfig):
    """The base config of a stage that maximises a reward, such as PPO or GRPO."""

    unfingerprinted = RolloutConfig.unfingerprinted | ReferenceConfig.unfingerprinted | {"reward"}
    placeholders = MappingProxyType({"judge": "reward", "reference": "from"})
    metrics: ClassVar[tuple[str, ...]] = (
        *RolloutConfig.metrics,
        *("score", "reward_std", "tied_groups", "kl", "kl_coef", "clip_fraction"),
    )
    initial_kl_coef: ClassVar[float]
    kl_target_at_held_length: ClassVar[float]

    kl_target: Positive | None = None
    """The adaptive KL target, in nats per completion. The default depends on the stage and the reward."""
    kl_coef: NonNegative | None = None
    """A fixed KL coefficient, instead of `kl_target`. With 0 and no `reference`, no reference model is loaded."""
    kl_budget: Positive | None = None
    """Stop early once a step's mean KL from the reference model reaches this many nats per completion."""
    hold_length: bool | None = None
    """Hold the completions' mean length near the starting model's. By default, if any reward is learned."""
    unfinished: Literal["last", "penalty", "mask"] = "last"
    """A truncated completion is ranked `last` and penalised, only gets the `penalty`, or is left out with `mask`."""
    unfinished_penalty: NonNegative = 1.0
    """Subtracted from the score of a truncated completion, in standard deviations of the reward."""
    clip: Positive = 0.2
    """The clip range: the probability ratio is clipped to [1 - clip, 1 + clip]."""
    clip_high: Positive | None = None
    """A different upper clip range, as in DAPO."""

    @model_validator(mode="after")
    def _one_kl_setting(self) -> Self:
        if self.kl_target is not None and self.kl_coef is not None:
            raise ValueError("give only one of kl_target and kl_coef; `kl_target=null` in an override unsets it")
        return self

    @property
    def needs_reference(self) -> bool:
        """Whether the KL is penalised, or the recipe asks for its value."""
        mentioned = any(re.search(r"(?<![\w.])kl(?![\w.])", text) for text in (*self.require, self.best or ""))
        return self.kl_coef != 0 or self.kl_budget is not None or mentioned or bool(self.reference)

    def kl_control(self, learned_reward: bool, holds_length: bool) -> tuple[float, float | None]:
        """Return the first KL coefficient, and the target if it adapts."""
        if self.kl_coef is not None:
            return self.kl_coef, None
        default_target = self.kl_target_at_held_length if holds_length else _KL_TARGET
        return self.initial_kl_coef, self.kl_target or default_target

    @property
    def has_reward_model(self) -> bool:
        return bool(self.reward_model_roles())

    def reward_model_roles(self) -> list[str]:
        """Without `reward` or an environment, the stage uses the reward stage's model."""
        named = zip(self.reward_weights(), self._weighted_rewards(), strict=True)
        return [role for role, name in named if not RULE_OR_JUDGE.fullmatch(name or "")]

    def embedding_factor(self, parameters: int) -> float:
        """A small model learns what a reward model likes mostly as a choice of words, and so in its embeddings."""
        default = _EMBEDDING_LR_FACTOR * size_scale(parameters, 0.5) if self.has_reward_model else 1.0
        return self.embedding_lr_factor or max(default, 1.0)

    def _default_lr_multiplier(self, parameters: int) -> float:
        """Where the embeddings learn faster, the rest can learn more slowly, and so forgets less of what SFT taught."""
        return max(self.embedding_factor(parameters), 1.0) ** -0.5

    def reported(self) -> tuple[str, ...]:
        metrics = [name for name in super().reported() if name != "kl" or self.needs_reference]
        return (*metrics, *(REWARD_METRIC + name for name in self.reward_names()), *self.unscored_metrics())

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys()
        idle["stop_on_divergence"] = "an RL loss does not show divergence. Set `kl_budget`, or a gate"
        if self.unfinished == "mask":
            idle["unfinished_penalty"] = "`unfinished: mask` leaves truncated completions out"
        return idle

    def needs(self) -> dict[str, InputSpec]:
        return ReferenceConfig.needs(self) | RewardsConfig.needs(self) | self.tool_needs()

"""The `reward` key, and the base config of RL stages, which train a policy on its own completions."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from pipeline.config.inputs import InputSpec
from pipeline.config.shapes import Shape
from pipeline.config.stage import ChatDataConfig, FineTuningConfig, ScheduleConfig, StageConfig
from pipeline.config.values import Count, Fraction, ModelReference, Number, Positive
from pipeline.core.errors import UsageError


def _as_weights(raw: Any) -> Any:
    """Normalise one reward, or a list of them, to a mapping from name to weight."""
    names = [raw] if isinstance(raw, str) else raw
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return {name: names.count(name) for name in names}
    if not isinstance(raw, dict):
        raise ValueError(
            "expected a model or a function, or several with their weights, as in `{reward: 1, a.py:f: 2}`"
        )
    return raw


Rewards = Annotated[
    dict[ModelReference, Number],
    Field(min_length=1),
    BeforeValidator(_as_weights, json_schema_input_type=str | list[str] | dict[str, float]),
]


class RewardsConfig(StageConfig):
    """The base config of a stage that scores completions."""

    reward: Rewards | None = None
    """A reward model, classifier or `file.py:name`, or several with weights. Defaults to the nearest reward stage."""

    def reward_weights(self) -> dict[str, float]:
        """Return each reward's weight, keyed by role.

        Only a single reward with a positive weight has the role `reward`, which evaluations use as the default judge.
        """
        weights = list(self.reward.values()) if self.reward else [1.0]
        if len(weights) == 1 and weights[0] > 0:
            return {"reward": weights[0]}
        return {f"reward.{number}": weight for number, weight in enumerate(weights, 1)}

    def needs(self) -> dict[str, InputSpec]:
        named = zip(self.reward_weights(), self.reward or [None], strict=True)
        return {role: InputSpec(name, ("reward",), ("reward",)) for role, name in named}

    def decisive(self) -> dict[str, Any]:
        weights = list(self.reward_weights().values())
        return super().decisive() | ({} if weights == [1] else {"reward_weights": weights})


class RolloutConfig(ChatDataConfig, ScheduleConfig, RewardsConfig, FineTuningConfig):
    """The base config of a stage that trains on rollouts, such as PPO or GRPO."""

    product = "chat"
    layout = "prompts"
    unfingerprinted = FineTuningConfig.unfingerprinted | {"reward"}
    stand_ins = MappingProxyType({"judge": "reward", "reference": "from"})

    decay: Fraction = 0.2
    """The final fraction of the steps, over which the learning rate decays to zero."""
    max_new_tokens: Count | None = None
    """The maximum completion length in tokens. Defaults to half of `max_length`, up to 512."""
    temperature: Positive = 1.0
    """The rollouts' sampling temperature, which also applies to the policy's and the reference's log-probabilities."""

    def needs(self) -> dict[str, InputSpec]:
        return FineTuningConfig.needs(self) | RewardsConfig.needs(self)

    def shape(self, inputs: Mapping[str, Shape]) -> Shape:
        if context := inputs["from"].context:
            self.completion_length(context)
        return inputs["from"]

    def completion_length(self, context: int) -> int:
        """Return the maximum completion length, and check that it leaves at least one token for the prompt."""
        max_length = self.row_length(context)
        if (self.max_new_tokens or 0) >= max_length:
            raise UsageError(
                f"`max_new_tokens` is {self.max_new_tokens}, "
                f"which leaves none of the {max_length} tokens for the prompt."
            )
        return self.max_new_tokens or min(max_length // 2, 512)

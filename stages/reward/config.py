"""The recipe keys of a `reward` stage."""

from dataclasses import replace
from types import MappingProxyType

from pipeline.config.inputs import InputSpec
from pipeline.config.shapes import Workload
from pipeline.config.stage import (
    PREFERENCES_REVISION,
    FineTuningConfig,
    PreferenceDataConfig,
    ScheduleConfig,
)


class RewardConfig(PreferenceDataConfig, ScheduleConfig, FineTuningConfig):
    revision = 2
    revision_history = MappingProxyType({2: PREFERENCES_REVISION})
    product = "reward"
    layout = "ranked"
    metrics = (*FineTuningConfig.metrics, "examples_per_second", "accuracy")
    tuned_lr, lr_falloff = 1e-3, 0.65

    def needs(self) -> dict[str, InputSpec]:
        return {"from": InputSpec(self.start, ("base", "chat", "reward"), ("sft", "pretrain"))}

    def workload(self, context: int, data_tokens: int | None) -> Workload:
        return replace(super().workload(context, data_tokens).in_pairs(bool(self.steps)), has_lm_head=False)

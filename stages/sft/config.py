"""The recipe keys of an `sft` stage."""

from types import MappingProxyType

from pipeline.config.stage import (
    PROMPTS_CORRECTED,
    FineTuningConfig,
    Revision,
    ScheduleConfig,
    SupervisedDataConfig,
)

_CORRECTED = f"Reasoning was thrown away, and replies marked as bad or as context were trained on. {PROMPTS_CORRECTED}"


class SFTConfig(SupervisedDataConfig, ScheduleConfig, FineTuningConfig):
    revision = 3
    revision_history = MappingProxyType({2: Revision(corrects=_CORRECTED), 3: Revision(previous_lr_rule=(1e-3, 0.65))})
    product = "chat"
    layout = "chat"
    metrics = (*FineTuningConfig.metrics, "examples_per_second")
    tuned_lr, lr_falloff = 5e-4, 0.5

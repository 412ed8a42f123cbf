"""The recipe keys of an `sft` stage."""

from pipeline.config.stage import DataConfig, FineTuningConfig


class SFTConfig(DataConfig, FineTuningConfig):
    revision = 1
    product = "chat"
    layout = "chat"
    metrics = (*FineTuningConfig.metrics, "examples_per_second")
    tuned_lr, lr_falloff = 1e-3, 0.65

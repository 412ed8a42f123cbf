"""The recipe keys of a `reward` stage."""

from pipeline.config.inputs import InputSpec
from pipeline.config.shapes import Workload
from pipeline.config.stage import DataConfig, FineTuningConfig


class RewardConfig(DataConfig, FineTuningConfig):
    revision = 1
    product = "reward"
    layout = "ranked"
    metrics = (*FineTuningConfig.metrics, "examples_per_second", "accuracy")
    tuned_lr, lr_falloff = 1e-3, 0.65

    def needs(self) -> dict[str, InputSpec]:
        return {"from": InputSpec(self.start, ("base", "chat", "reward"), ("sft", "pretrain"))}

    def workload(self, context: int, data_tokens: int | None) -> Workload:
        return super().workload(context, data_tokens).in_pairs(bool(self.steps))

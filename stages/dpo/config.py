"""The recipe keys of a `dpo` stage."""

from dataclasses import replace
from types import MappingProxyType
from typing import Literal

from pipeline.config.reference import ReferenceConfig
from pipeline.config.shapes import Workload
from pipeline.config.stage import FineTuningConfig, PreferenceDataConfig, ScheduleConfig
from pipeline.config.values import Positive


class DPOConfig(PreferenceDataConfig, ScheduleConfig, ReferenceConfig):
    revision = 3
    product = "chat"
    layout = "ranked"
    final_metrics = ("eos_share",)
    metrics = (*FineTuningConfig.metrics, "examples_per_second", "accuracy", "margin", *final_metrics)
    placeholders = MappingProxyType({"reference": "from"})
    tuned_lr = 5e-5
    lr_falloff = 0.5

    beta: Positive = 0.1
    """The strength of the implicit KL penalty. Higher keeps the policy closer to the reference model."""
    loss: Literal["sigmoid", "hinge", "ipo"] = "sigmoid"
    """The DPO loss type: `sigmoid`, `hinge` or `ipo`, as in TRL."""
    pairs: Literal["all", "extremes"] = "all"
    """Which pairs of a ranked group to train on: `all` untied pairs, or only the `extremes` (best against worst)."""

    def workload(self, context: int, data_tokens: int | None) -> Workload:
        work = super().workload(context, data_tokens).in_pairs(bool(self.steps))
        return replace(work, passes=4, reference_role=self.reference_role)

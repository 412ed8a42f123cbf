"""The recipe keys of a `reward` stage."""

from collections.abc import Mapping
from dataclasses import replace

from pipeline.config.inputs import InputSpec
from pipeline.config.shapes import Shape, Workload
from pipeline.config.stage import (
    FineTuningConfig,
    PreferenceDataConfig,
    ScheduleConfig,
    size_scale,
)
from pipeline.config.values import Positive

_EMBEDDING_LR_FACTOR = 25.0


class RewardConfig(PreferenceDataConfig, ScheduleConfig, FineTuningConfig):
    revision = 3
    product = "reward"
    layout = "ranked"
    metrics = (*FineTuningConfig.metrics, "examples_per_second", "accuracy")
    tuned_lr = 1e-3
    lr_falloff = 0.65

    use_scores: bool = True
    """Learn from the responses' scores, where the data has them, and not only from their order."""
    embedding_lr_factor: Positive | None = None
    """The embeddings' learning rate, as a multiple of `lr`. By default 25 for a small model, and 1 for a large one."""

    def embedding_factor(self, parameters: int) -> float:
        """Faster embeddings help a small model, which has yet to learn its words, but not a large pretrained one."""
        return self.embedding_lr_factor or max(_EMBEDDING_LR_FACTOR * size_scale(parameters, 1), 1.0)

    def _default_lr_multiplier(self, parameters: int) -> float:
        """Where the embeddings learn faster, the rest does best at a lower rate."""
        return min(max(1 / self.embedding_factor(parameters), 0.3), 1.0)

    def needs(self) -> dict[str, InputSpec]:
        return {"from": InputSpec(self.start, ("base", "chat", "reward"), ("sft", "pretrain"))}

    def shape(self, inputs: Mapping[str, Shape]) -> Shape:
        start = super().shape(inputs)
        return replace(start, dimensions=start.dimensions.without_lm_head()) if start.dimensions else start

    def workload(self, context: int, data_tokens: int | None) -> Workload:
        return replace(super().workload(context, data_tokens).in_pairs(bool(self.steps)), has_lm_head=False)

"""The recipe keys of an `sft` stage."""

from pipeline.config.stage import (
    FineTuningConfig,
    ScheduleConfig,
    SupervisedDataConfig,
)
from pipeline.config.values import Positive

_MAX_EMBEDDING_LR_FACTOR = 10.0


class SFTConfig(SupervisedDataConfig, ScheduleConfig, FineTuningConfig):
    revision = 3
    product = "chat"
    layout = "chat"
    metrics = (*FineTuningConfig.metrics, "examples_per_second")
    tuned_lr = 5e-4
    lr_falloff = 0.5

    embedding_lr_factor: Positive | None = None
    """The embeddings' and LM head's learning rate, as a multiple of `lr`. By default 1, unless tokens are added."""

    def embedding_factor(self, parameters: int, new_tokens: bool) -> float:
        """At a large model's rate, a short run would not learn new turn tokens, and so not learn to stop."""
        if self.embedding_lr_factor:
            return self.embedding_lr_factor
        if not new_tokens or self.adapter:
            return 1.0
        return min(max(self.tuned_lr / self.learning_rate(parameters), 1.0), _MAX_EMBEDDING_LR_FACTOR)

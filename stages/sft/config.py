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
        faster = min(max(self.tuned_lr / self.learning_rate(parameters), 1.0), _MAX_EMBEDDING_LR_FACTOR)
        return self.embedding_lr_factor or (faster if new_tokens and not self.adapter else 1.0)
